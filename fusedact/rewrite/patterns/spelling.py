"""Recognise an activation, whether it is one call or spelled out as arithmetic.

Arithmetic is compared in a normal form, never by trying numbers: no sample tells a GELU that is clipped far out from a
GELU, or a straight-through ReLU from a ReLU.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedact.activations import Activation, activation, bind
from fusedact.activations.expression import built_in
from fusedact.rewrite.capture.operations import mutates
from fusedact.rewrite.patterns.nodes import is_number, operation, users

_MAX_NODES = 16  # GPT-2's GELU takes 8
_MAX_POWER = 4


@dataclass
class Spelling:
    activation: Activation
    nodes: list[Node]
    prelu_weight: Node | None = None


class _Form:
    """A polynomial, with real coefficients, in the pre-activation and in functions of such polynomials."""

    def __init__(self, terms: dict[tuple[str, ...], float]) -> None:
        self.terms = terms

    @staticmethod
    def of(value: _Form | float) -> _Form:
        return value if isinstance(value, _Form) else _Form({(): value})

    def __add__(self, other: _Form | float) -> _Form:
        terms = defaultdict(float, self.terms)
        for factors, coefficient in _Form.of(other).terms.items():
            terms[factors] += coefficient  # a term that cancels stays, with 0: inf - inf does not vanish
        return _Form(terms)

    def __mul__(self, other: _Form | float) -> _Form:
        terms: dict[tuple[str, ...], float] = defaultdict(float)
        for left, a in self.terms.items():
            for right, b in _Form.of(other).terms.items():
                terms[tuple(sorted(left + right))] += a * b
        return _Form(terms)

    def into(self, function: Activation | str) -> _Form:
        function = activation(function) if isinstance(function, str) else function
        return _Form({(f"{function.name}{function.values}[{self}]",): 1.0})

    def __str__(self) -> str:
        # Models write sqrt(2 / pi) to ten digits. Nine are more than float32 has.
        return " + ".join(f"{self.terms[factors]:.9g}{factors}" for factors in sorted(self.terms))


_Z = _Form({("z",): 1.0})
_SPELLINGS = {
    str(form): name
    for name, form in [
        ("gelu", _Z * 0.5 * ((_Z * math.sqrt(0.5)).into("erf") + 1)),
        ("gelu_tanh", _Z * 0.5 * (((_Z + _Z * _Z * _Z * 0.044715) * math.sqrt(2 / math.pi)).into("tanh") + 1)),
        ("quick_gelu", _Z * (_Z * 1.702).into("sigmoid")),
        ("silu", _Z * _Z.into("sigmoid")),
        ("mish", _Z * _Z.into("softplus").into("tanh")),
        ("hardsigmoid", (_Z + 3).into("relu6") * (1 / 6)),
        ("hardswish", _Z * (_Z + 3).into("relu6") * (1 / 6)),
        ("hardswish", _Z * _Z.into("hardsigmoid")),
        ("relu_squared", _Z.into("relu") * _Z.into("relu")),
        ("square", _Z * _Z),
    ]
}


def _called(node: Node) -> Activation | None:
    """The activation that this one node applies to its first argument."""
    found = built_in(operation(node) or "", node.args[1:], node.kwargs)
    return found and bind(found.name, found.values, mutates(node))


def _form(node: Node, forms: dict[Node, _Form]) -> _Form | None:
    name = operation(node)
    if not node.args or not all(source in forms for source in node.all_input_nodes):
        return None
    if name != "square" and (called := _called(node)):
        return forms[node.args[0]].into(called)  # type: ignore[index]
    if node.kwargs or not all(isinstance(value, Node) or is_number(value) for value in node.args):
        return None
    values: list[Any] = [forms[value] if isinstance(value, Node) else value for value in node.args]
    first, second = _Form.of(values[0]), 2 if name == "square" else values[-1]
    if len(values) != (1 if name == "square" else 2):
        return None
    if name in ("add", "sub"):
        return first + _Form.of(second) * (1 if name == "add" else -1)
    if name == "mul":
        return first * second
    if name == "div" and is_number(second) and second != 0:
        return first * (1 / second)
    if name in ("pow", "square") and is_number(second) and second in range(2, _MAX_POWER + 1):
        return math.prod([first] * (int(second) - 1), start=first)
    return None


def spellings(z: Node) -> list[Spelling]:
    """Every activation of `z` that the graph computes, the longest first. Others may read its intermediate values."""
    found = []
    forms, ancestors = {z: _Z}, {z: set[Node]()}
    frontier = set(users(z))
    while frontier and len(ancestors) <= _MAX_NODES:
        frontier.remove(node := min(frontier))
        if operation(node) == "prelu" and len(node.args) == 2 and node.args[0] is z is not node.args[1]:
            found.append(Spelling(activation("prelu"), [node], node.args[1]))  # type: ignore[arg-type]
        if (form := _form(node, forms)) is None or len(form.terms) > _MAX_NODES:
            continue
        forms[node] = form
        ancestors[node] = {node}.union(*(ancestors[source] for source in node.all_input_nodes))
        frontier.update(users(node))
        if mutates(node):
            forms.pop(node.args[0], None)  # type: ignore[arg-type]
        name = _SPELLINGS.get(str(form))
        spelled = activation(name) if name else _called(node) if node.all_input_nodes == [z] else None
        if spelled:
            found.append(Spelling(spelled, sorted(ancestors[node])))
    return found[::-1]
