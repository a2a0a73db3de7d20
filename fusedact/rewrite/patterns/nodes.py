"""What a node of an fx graph does, however it is spelled: as a function, a method or an operator."""

from __future__ import annotations

from typing import Any, Literal, TypeGuard

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import Argument

from fusedact.activations.expression import ALIASES
from fusedact.rewrite.capture.operations import (
    CASTS,
    DROPOUTS,
    REORDERING,
    RESHAPING,
    SPLITS,
    arguments,
    family_name,
    mutates,
    tensor_inputs,
)
from fusedact.rewrite.patterns.norm import arithmetic_batch_norm

FUSED_NORMS = ("batch_norm", "group_norm", "instance_norm")

_MAX_STEPS = 12  # that a search follows through the graph
_FACTORIES = {"empty", "ones", "zeros", "rand", "new_empty", "new_ones", "new_zeros"}
_MASK_ARITHMETIC = {"bernoulli", "uniform", "floor", "add", "mul", "div"}
_MAY_ALIAS = {*CASTS, *DROPOUTS, *REORDERING, *RESHAPING, *SPLITS, "to", "type_as", "getitem", "getattr"} - {"clone"}


def operation(node: Any) -> str | None:
    """The name of the node's operation, the same in and out of place. None for code that could do anything."""
    if not isinstance(node, Node):
        return None
    name = "batch_norm" if node.target is arithmetic_batch_norm else family_name(node)
    return ALIASES.get(name, name) or None


def is_pure(node: Node) -> bool:
    """Whether other work may be moved across this node."""
    return reads_no_values(node) or (operation(node) is not None and not mutates(node) and not updates_state(node))


def reads_no_values(node: Node) -> bool:
    """Whether the node neither reads nor writes any tensor that existed before it, other than a mask in the making."""
    if node.op in ("placeholder", "get_attr") or "reads" in node.meta or node.meta.get("metadata") or reads(node):
        return True
    return _makes_mask(node)


def _makes_mask(node: Node) -> bool:
    """Whether the node helps to compute a new tensor from sizes and random numbers alone, as drop-path does."""
    for _ in range(_MAX_STEPS):
        if operation(node) in _FACTORIES:
            return "out" not in node.kwargs
        if operation(node) not in _MASK_ARITHMETIC or len(tensor_inputs(node)) != 1:
            return False
        (source,) = tensor_inputs(node)
        if mutates(node) and only_user(source) is not node:
            return False
        node = source
    return False


def owner(node: Argument) -> Argument:
    """The earliest node whose memory this one may share. For an in-place operation, that is what it overwrites."""
    while isinstance(node, Node) and node.args and (mutates(node) or operation(node) in _MAY_ALIAS):
        node = node.kwargs.get("out", node.args[0])
    return node


def updates_state(node: Node) -> bool:
    """Whether the node writes to a weight or a buffer, although it is not spelled as an in-place operation."""
    if operation(node) in ("embedding", "embedding_bag"):
        return arguments(node).get("max_norm") is not None
    given = norm_arguments(node)
    return given.get("running_mean") is not None and given["training"] is not False


def norm_arguments(node: Node) -> dict[str, Any]:
    """A norm's arguments under the names of `F.batch_norm` and `F.group_norm`. Empty for any other node."""
    if (name := operation(node)) not in FUSED_NORMS:
        return {}
    if name == "group_norm":
        defaults = {"input": None, "num_groups": None, "weight": None, "bias": None, "eps": 1e-5}
        return defaults | arguments(node, list(defaults))
    given = arguments(node, ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"))
    return given | {"training": given.get("use_input_stats", given.get("training", False))}


def uses_fixed_statistics(node: Node) -> bool:
    """Whether the node is a BatchNorm in eval mode."""
    given = norm_arguments(node)
    return operation(node) == "batch_norm" and given["training"] is False and given["running_mean"] is not None


def reads(node: Node) -> Literal["rank", "shape", "type"] | None:
    """What the node reads of a tensor, if it is no more than its rank, its shape, or those and its dtype and device."""
    if "reads" in node.meta:
        return node.meta["reads"]
    name = node.args[1] if node.target is getattr else operation(node)
    if name in ("dim", "ndim", "ndimension"):
        return "rank"
    if name in ("size", "shape", "numel"):
        return "shape"
    return "type" if name in ("dtype", "device", "new_empty", "new_ones", "new_zeros") else None


def users(node: Node) -> list[Node]:
    """The nodes that need this one's values."""
    return [user for user in node.users if not reads(user)]


def only_user(node: Node) -> Node | None:
    found = users(node)
    return found[0] if len(found) == 1 else None


def is_weight(node: Any) -> bool:
    """Whether the node is a tensor that the model holds, in our graphs or in Dynamo's."""
    return isinstance(node, Node) and (
        node.op == "get_attr" or isinstance(node.meta.get("example_value"), nn.Parameter)
    )


def is_from_weights(node: Argument, depth: int = 4) -> bool:
    """Whether the node is a weight, or a few steps of arithmetic on weights, such as `1 + weight.float()`."""
    if not isinstance(node, Node) or is_weight(node):
        return is_weight(node)
    sources = node.all_input_nodes if depth and operation(node) else []
    return bool(sources) and all(is_from_weights(source, depth - 1) for source in sources)


def transposed(node: Argument) -> Argument:
    """The `x` of `x.T` or `x.t()`."""
    if not isinstance(node, Node) or mutates(node):
        return None
    return node.args[0] if operation(node) == "t" or (node.target is getattr and node.args[1] in ("T", "mT")) else None


def cast_to(node: Node) -> Argument:
    """If the node may do no more than change a dtype: that dtype, or the node that computes it or has it."""
    name, given = operation(node), [*node.args[1:], *node.kwargs.values()]
    if name in CASTS and not given and node.op == "call_method":
        return CASTS[name]
    if name in ("to", "type", "type_as") and len(given) == 1 and isinstance(given[0], (torch.dtype, Node)):
        return given[0]
    return None


def is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)


def stands_for_number(value: object) -> bool:
    """Whether it is a number, or the node of one that changes between calls."""
    return is_number(value) or (isinstance(value, Node) and "number" in value.meta)


def is_upstream(source: Node, node: Node) -> bool:
    """Whether `node` was computed from `source`, which is no weight, in a few steps."""
    frontier = {node}
    for _ in range(_MAX_STEPS):
        frontier = {each for later in frontier for each in later.all_input_nodes if each >= source}
        if source in frontier:
            return not is_weight(source)
    return False


def between(first: Node, last: Node) -> list[Node]:
    found = []
    while first is not last and (first := first.next) is not last:
        found.append(first)
    return found
