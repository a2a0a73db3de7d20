"""Find an activation that is a model's own arithmetic. This is a guess, on which no rewrite depends."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch.fx import Node

from fusedact.activations import TABLE
from fusedact.rewrite.capture.operations import CASTS, DROPOUTS, NORMS, REORDERING, RESHAPING, RESIZING, SPLITS
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.nodes import is_from_weights, operation, reads, users
from fusedact.rewrite.patterns.spelling import spellings

_MAX_NODES = 32
_LINEAR = {"add", "sub", "neg", "clone", "detach", "to", "type", "type_as", "zeros_like", "ones_like", *CASTS}
_LINEAR |= {"where", "masked_fill"}  # given a fixed mask. A comparison that computes the mask is not linear
_CARRIERS = _LINEAR | NORMS | DROPOUTS | REORDERING | RESHAPING | RESIZING | SPLITS | {"mul", "div", "cat", "getitem"}
_SAFEGUARDS = {"clamp", "nan_to_num"}  # alone, these keep a value finite, as Whisper does in float16
_UNTAGGED = {"ndtr", "log_ndtr"}  # pointwise, although PyTorch does not tag them so


class Formula(NamedTuple):
    """Pointwise operations on one value and on constants, which together are not linear in that value."""

    nodes: list[Node]
    first_nonlinear: Node
    is_own: bool  # no activation that fuse knows accounts for it


def formula_of(z: Node) -> Formula | None:
    """The formula of `z` whose result the model passes on. One that is only summed up is a statistic, or a loss."""
    nodes, nonlinear = [z], list[Node]()
    curved: set[Node] = set()  # the nonlinear nodes, and those computed from them
    frontier = set(users(z))
    while frontier and len(nodes) <= _MAX_NODES:
        frontier.remove(node := min(frontier))
        if not _is_pointwise(node) or not all(each in nodes or _is_constant(each) for each in node.all_input_nodes):
            continue
        if not _is_linear(node, nodes):
            nonlinear.append(node)
        if node in nonlinear or not curved.isdisjoint(node.all_input_nodes):
            curved.add(node)
        nodes.append(node)
        frontier.update(users(node))
    if not any(_takes_a_result(user) for node in curved for user in users(node) if user not in nodes):
        return None
    if len(nodes) == 2 and operation(nodes[1]) in _SAFEGUARDS:
        return None
    if users(z) == nodes[1:2] != nonlinear[:1]:  # a scale or a shift comes first, and the formula starts after it
        return None
    is_known = any(set(nonlinear) <= set(spelling.nodes) for spelling in spellings(z))
    return Formula(nodes[1:], nonlinear[0], is_own=not is_known)


def carries_values(node: Node) -> bool:
    """Whether the node's result is still a layer's output, and not a statistic of it."""
    return "child" in node.meta or operation(node) in _CARRIERS or "pool" in (operation(node) or "")


def _takes_a_result(node: Node) -> bool:
    return node.op == "output" or LayerNode.at(node) is not None or carries_values(node)


def _is_constant(node: Node) -> bool:
    return is_from_weights(node) or reads(node) is not None


def _is_linear(node: Node, variables: list[Node]) -> bool:
    varying = [isinstance(value, Node) and value in variables for value in node.args]
    if operation(node) == "mul":
        return sum(varying) == 1
    return not any(varying[1:]) if operation(node) == "div" else operation(node) in _LINEAR


def _is_pointwise(node: Node) -> bool:
    name = operation(node)
    if name in ("max", "min"):  # of two tensors, and not along an axis
        return len(node.all_input_nodes) == 2
    return name is not None and name != "linear" and (name in _LINEAR | _UNTAGGED or name in TABLE or _is_tagged(name))


@functools.cache
def _is_tagged(name: str) -> bool:
    found = (getattr(torch.ops.aten, each, None) for each in (name, f"special_{name}"))
    overloads = (getattr(op, overload) for op in found if op is not None for overload in op.overloads())
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
