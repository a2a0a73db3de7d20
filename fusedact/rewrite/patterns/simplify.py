"""Exact rewrites that bring a graph into the form that the matcher reads."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusedact.rewrite.capture.facts import dtype_of
from fusedact.rewrite.capture.operations import DROPOUTS, arguments, mutates
from fusedact.rewrite.patterns.nodes import between, cast_to, is_number, is_pure, only_user, operation, reads
from fusedact.rewrite.patterns.norm import arithmetic_batch_norm


def transposed_linear(input: Tensor, weight: Tensor, bias: Tensor, flatten: str) -> Tensor:
    """A linear layer whose weight is (in, out), as in GPT-2. `flatten` is "view" or "reshape"."""
    rows = getattr(input, flatten)(-1, input.size(-1))
    return torch.addmm(bias, rows, weight).view(*input.shape[:-1], weight.size(1))


def simplify(graph: Graph) -> list[Node]:
    """Simplify in place, and return the calls that were dropped for doing nothing."""
    dropped = []
    for node in list(graph.nodes):
        if _is_idle_dropout(node) or _is_idle_cast(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
            dropped.append(node)
        elif _returns_what_it_mutates(node):  # `x.relu_(); f(x)` is `f(x.relu_())`
            node.args[0].replace_all_uses_with(node, node.__lt__)
        elif operation(node) == "addmm":
            _restore_linear(node)
        elif operation(node) == "add":
            _restore_batch_norm(node)
    for node in reversed(graph.nodes):
        if not node.users and _only_describes(node):
            graph.erase_node(node)
    return dropped


def _is_idle_dropout(node: Node) -> bool:
    if operation(node) not in DROPOUTS or not node.args:
        return False
    given = arguments(node, ("input", "p", "training"))
    if is_number(given["p"]) and not 0 <= given["p"] <= 1:  # PyTorch refuses it, in eval mode too
        return False
    return given["p"] == 0 or given.get("training") is False


def _is_idle_cast(node: Node) -> bool:
    """Whether it casts a sum to the dtype that it has, as LoRA layers do. Asking about other casts would add guards."""
    if not isinstance(dtype := cast_to(node), torch.dtype) or not isinstance(total := node.args[0], Node):
        return False
    return operation(total) == "add" and dtype_of(total) is dtype


def _returns_what_it_mutates(node: Node) -> bool:
    # Not `+=`, which rebinds where its operand turns out to be a number.
    if not (mutates(node) and node.args and isinstance(node.args[0], Node)) or "out" in node.kwargs:
        return False
    return node.op == "call_method" or node.target.__module__ != "_operator"


def _only_describes(node: Node) -> bool:
    if "reads" in node.meta or mutates(node):
        return False
    size = node.target is operator.getitem and isinstance(node.meta.get("example_value"), (int, torch.SymInt))
    return bool(node.op == "get_attr" or node.meta.get("metadata") or reads(node) or size)


def _restore_batch_norm(result: Node) -> None:
    """Turn the arithmetic of `arithmetic_batch_norm`, after a convolution, into one call."""
    nodes: set[Node] = set()

    def operands(node: Any, *names: str) -> tuple[Any, ...]:
        if operation(node) not in names or mutates(node) or node.kwargs:
            return ()
        nodes.add(node)
        return node.args

    try:
        product, shift = operands(result, "add")
        input, scale = operands(product, "mul")
        gain, root = operands(scale, "mul")
        (total,) = operands(root, "rsqrt")
        variance, eps = operands(total, "add")
        offset, scaled_mean = operands(shift, "sub")
        mean, factor = operands(scaled_mean, "mul")
    except ValueError:
        return
    views = [operands(node, "reshape", "view") for node in (mean, variance, gain, offset)]
    if operation(input) != "conv2d" or factor is not scale or not isinstance(eps, (int, float)):
        return
    inner = sorted(nodes - {result})
    private = all(nodes.issuperset(node.users) for node in inner)
    if private and all(view[1:] == (1, -1, 1, 1) for view in views) and all(map(is_pure, between(inner[0], result))):
        result.op, result.target = "call_function", arithmetic_batch_norm
        result.args = (input, *(view[0] for view in views), eps)
        for node in reversed(inner):
            result.graph.erase_node(node)


def _restore_linear(product: Node) -> None:
    """Turn `addmm(bias, x.view(-1, k), weight).view(*x.shape[:-1], n)` into one call."""
    if product.kwargs or mutates(product) or len(product.args) != 3:
        return
    bias, rows, weight = product.args
    result = only_user(product)
    if result is None or len(product.users) > 1 or not {operation(rows), operation(result)} <= {"view", "reshape"}:
        return
    assert isinstance(rows, Node)
    input: Any = rows.args[0]
    if (
        len(rows.users) == 1
        and all(map(is_pure, between(product, result)))
        and _keeps_leading_axes(input, rows, result)
    ):
        result.op, result.target, result.kwargs = "call_function", transposed_linear, {}
        result.args = (input, weight, bias, operation(rows))
        product.graph.erase_node(product)
        product.graph.erase_node(rows)


def _keeps_leading_axes(input: Node, rows: Node, result: Node) -> bool:
    if "example_value" in result.meta:  # Dynamo's graphs know their shapes
        from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

        before, flat, after = (tuple(node.meta["example_value"].shape) for node in (input, rows, result))
        return statically_known_true(sym_eq((*before[:-1], before[-1]), (*after[:-1], flat[-1])))

    def is_size(node: Any, index: Any) -> bool:
        if operation(node) == "getitem":
            whole = node.args[0]
            return node.args[1] == index and reads(whole) == "shape" and whole.args in ((input,), (input, "shape"))
        return operation(node) == "size" and node.args == (input, index)

    shape: Any = result.args[1] if len(result.args) == 2 else None
    flattens = len(rows.args) == 3 and rows.args[1] == -1 and is_size(rows.args[2], -1)
    if not (flattens and operation(shape) == "add"):
        return False
    leading, last = shape.args
    return is_size(leading, slice(None, -1)) and isinstance(last, tuple) and len(last) == 1
