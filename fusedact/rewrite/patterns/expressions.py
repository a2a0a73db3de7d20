"""Recognise any elementwise expression of one value, whose other operands are numbers and the model's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from fusedact.activations.expression import MAX_TERMS, Expression, Symbol, Unfusable, applied
from fusedact.rewrite.capture.operations import ARITHMETIC, CASTS, mutates, tensor_inputs
from fusedact.rewrite.patterns.nodes import is_from_weights, operation, reads, stands_for_number, users

_WEIGHT_STEPS = 8  # `1 / (beta[None, :, None].exp() + 1e-9)` and the like
_JUMPS = {"floor", "ceil", "round", "sign", "eq", "ne"}
_AFFINE = {"add", "sub", "mul", "div", "neg"}
_SHRINKING = {"mean", "sum", "var", "std", "norm", "amax", "amin", "arange", "linspace"}


class Found(NamedTuple):
    nodes: list[Node]
    expression: Expression
    tensors: list[Any]  # the nodes of its operands


def expressions(z: Node) -> list[Found]:
    """Those that are not affine, and whose intermediate values nothing else reads. The longest is first."""
    found = []
    for node, symbol, nodes in _walk(z):
        is_closed = all(nodes.issuperset(each.users) for each in nodes - {node})
        if isinstance(symbol, Symbol) and is_closed and not all(is_affine(each, {z, *nodes}) for each in nodes):
            with contextlib.suppress(Unfusable):
                found.append(Found(sorted(nodes), *Expression.of(symbol)))
    return found[::-1]


def refusals(z: Node) -> Iterator[tuple[Node, str]]:
    """The nodes at which the expressions of `z` end, each with the cause."""
    return ((node, cause) for node, cause, _ in _walk(z) if isinstance(cause, str))


def is_affine(node: Node, inside: set[Node]) -> bool:
    """Whether it only scales or shifts one of these values."""
    positions = [index for index, each in enumerate(node.args) if isinstance(each, Node) and each in inside]
    return operation(node) in _AFFINE and len(positions) == 1 and (operation(node) != "div" or positions == [0])


def may_be_large(node: Node) -> bool:
    """False for what is surely no layer's worth of values: sizes, weights, statistics and tables of positions."""
    if node.meta.get("metadata") or reads(node) or is_from_weights(node, _WEIGHT_STEPS):
        return False
    while operation(node) in {*ARITHMETIC, *CASTS, "to", "getitem"} and len(sources := tensor_inputs(node)) == 1:
        (node,) = sources
    return operation(node) not in _SHRINKING


def _is_held(node: Node) -> bool:
    """Whether it comes from the weights. Dynamo's graphs do not mark buffers, so there any vector counts."""
    example = node.meta.get("example_value")
    is_vector = isinstance(example, Tensor) and len([size for size in example.shape if size != 1]) < 2
    return is_vector or is_from_weights(node, _WEIGHT_STEPS)


def _walk(z: Node) -> Iterator[tuple[Node, Symbol | str, set[Node]]]:
    """Each node that reads an elementwise function of `z`: its symbol or why it has none, and the nodes up to it."""
    symbols, ancestors, frontier = {z: Symbol()}, {z: set[Node]()}, set(users(z))
    while frontier:
        frontier.remove(node := min(frontier))
        nodes = {node}.union(*(ancestors.get(source, ()) for source in node.all_input_nodes))
        try:
            if len(symbols) > MAX_TERMS:
                raise Unfusable(f"has more than {MAX_TERMS} ops")
            symbols[node], ancestors[node] = _symbol(node, z, symbols), nodes
        except Unfusable as cause:
            yield node, str(cause), nodes
        else:
            yield node, symbols[node], nodes
            frontier.update(users(node))


def _symbol(node: Node, z: Node, symbols: dict[Node, Symbol]) -> Symbol:
    name = operation(node)
    if name is None or node.target in (min, max):  # Python's own compare whole tensors
        raise Unfusable("calls code that is not one of PyTorch's ops")
    if mutates(node):
        raise Unfusable(f"calls `{name}` in place")
    if name in _JUMPS and node.all_input_nodes != [z]:
        raise Unfusable(f"calls `{name}` on a value that a kernel would round differently")

    def source(value: Any) -> Any:
        return symbols.get(value, value) if isinstance(value, Node) else value

    symbol = applied(name, list(map(source, node.args)), {key: source(each) for key, each in node.kwargs.items()})
    for operand in node.all_input_nodes:
        # A float that changes between calls becomes a tensor, for which only arithmetic has the same gradients.
        is_held = name in _AFFINE if stands_for_number(operand) else _is_held(operand)
        if operand not in symbols and not is_held:
            raise Unfusable(f"calls `{name}` with a value that comes neither from its input nor from the weights")
    return symbol
