"""A traced activation inside a kernel: each primitive with its derivative, and the backward that follows from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from fusedact import compat
from fusedact.activations import bind
from fusedact.activations.expression import PRIMITIVES, Expression
from fusedact.ir.graph import Activated, Apply, Primitive, Value


class Derived(NamedTuple):
    value: Value
    gradients: Callable[[Value], Sequence[Value]] = lambda dy: ()  # those of the first sources, from its own


def _constant(number: float) -> Value:
    return Apply(Primitive.CONSTANT, (), (number,))


def _applying(primitive: Primitive) -> Callable[..., Value]:
    return lambda *sources: Apply(primitive, sources)


_ZERO, _ONE = _constant(0.0), _constant(1.0)
_select, _divide, _power = map(_applying, (Primitive.SELECT, Primitive.DIVIDE, Primitive.POWER))
_greater, _at_least, _equal = map(_applying, (Primitive.GREATER, Primitive.AT_LEAST, Primitive.EQUAL))


def _activated(name: str, z: Value, *params: float) -> Derived:
    activation = bind(name, params).as_result  # the form from which PyTorch takes the gradient
    y = Apply(Activated(activation.definition), (z,), params)

    def gradients(dy: Value) -> list[Value]:
        point = {"input": z, "output": y, "nothing": dy}[activation.saves]
        return [Apply(Activated(activation.definition, backward=True), (dy, point), params)]

    return Derived(y, gradients)


def _quotient(a: Value, b: Value) -> Derived:
    y = _divide(a, b)
    return Derived(y, lambda dy: (_divide(dy, b), _ZERO - dy * _divide(y, b)))


def _any_power(a: Value, b: Value) -> Derived:
    y, log = _power(a, b), _activated("log", a).value
    by_base = b * _power(a, b - _ONE)
    by_exponent = _select(_ZERO, y * log, _equal(a, _ZERO) * _at_least(b, _ZERO))
    return Derived(y, lambda dy: (_select(_ZERO, dy * by_base, _equal(b, _ZERO)), dy * by_exponent))


_POWERS = {2.0: "square", 0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}


def _whole_power(a: Value, exponent: float) -> Derived:
    lower = math.prod([a] * (int(exponent) - 2), start=a)
    return Derived(lower * a, lambda dy: [dy * (_constant(exponent) * lower)])


@cache
def _shares(name: str, bound_is_number: bool) -> list[list[float]]:
    """Each source's share of the gradient at a tie and at NaN. For the clamps, that depends on PyTorch's version."""
    with torch.inference_mode(False), torch.enable_grad(), compat.modes_disabled(), compat.autograd_enabled():
        a, b = (torch.tensor(each, device="cpu", requires_grad=True) for each in ([0.0, math.nan], [0.0, 0.0]))
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):  # and not a checkpoint's
            y = PRIMITIVES[name](a, 0.0 if bound_is_number else b)
        return [each.tolist() for each in torch.autograd.grad(y.sum(), (a, b), materialize_grads=True)]


def _extremum(name: str, a: Value, b: Value) -> Derived:
    is_larger = name in ("maximum", "clamp_min")
    y = Apply(Primitive.MAXIMUM if is_larger else Primitive.MINIMUM, (a, b))
    wins = [_greater(a, b), _greater(b, a)] if is_larger else [_greater(b, a), _greater(a, b)]

    def gradient(dy: Value, source: int) -> Value:
        shares = _shares(name, isinstance(b, Apply) and b.function is Primitive.CONSTANT)[source]
        at_tie, at_nan = ({0.0: _ZERO, 1.0: dy}.get(share, dy * _constant(share)) for share in shares)
        return _select(dy, _select(_ZERO, _select(at_tie, at_nan, _equal(a, b)), wins[1 - source]), wins[source])

    return Derived(y, lambda dy: (gradient(dy, 0), gradient(dy, 1)))


# A condition is 1 or 0. Gradients select and never multiply by one, so that an infinite gradient gives no NaN.
_RULES: dict[str, Callable[..., Derived]] = {
    "add": lambda a, b: Derived(a + b, lambda dy: (dy, dy)),
    "sub": lambda a, b: Derived(a - b, lambda dy: (dy, _ZERO - dy)),
    "mul": lambda a, b: Derived(a * b, lambda dy: (dy * b, dy * a)),
    "div": _quotient,
    "pow": _any_power,
    "where": lambda c, a, b: Derived(_select(a, b, c), lambda dy: (dy, _select(dy, _ZERO, c), _select(_ZERO, dy, c))),
    **{name: partial(_extremum, name) for name in ("maximum", "minimum", "clamp_min", "clamp_max")},
    "detach": Derived,
    "gt": lambda a, b: Derived(_greater(a, b)),
    "lt": lambda a, b: Derived(_greater(b, a)),
    "ge": lambda a, b: Derived(_at_least(a, b)),
    "le": lambda a, b: Derived(_at_least(b, a)),
    "eq": lambda a, b: Derived(_equal(a, b)),
    "ne": lambda a, b: Derived(_ONE - _equal(a, b)),
    "and": lambda a, b: Derived(a * b),
    "or": lambda a, b: Derived(_select(a, b, a)),
    "invert": lambda a: Derived(_ONE - a),
}


def _derived(operation: str, sources: Sequence[Any]) -> Derived:
    first, last = sources[0], sources[-1]
    if operation not in _RULES:
        return _activated(operation, *sources)
    if operation == "pow" and last in _POWERS:
        return _activated(_POWERS[last], first)
    if operation == "pow" and last in range(3, 9):
        return _whole_power(first, last)
    return _RULES[operation](*[source if isinstance(source, Value) else _constant(source) for source in sources])


class Lowered:
    """An expression on a kernel's values."""

    def __init__(self, expression: Expression, z: Value, tensors: Sequence[Value]) -> None:
        values, self._steps = expression.inputs(z, tensors), []
        for term in expression.terms:
            derived = _derived(term.operation, [values[source] for source in term.sources])
            self.result = values[term.name] = derived.value
            self._steps.append((term, derived))

    def gradients(self, dy: Value) -> dict[str, Value]:
        """Of every value that has one. A kernel computes only those that it stores or sums."""
        last, _ = self._steps[-1]
        gradients = {last.name: dy}
        for term, derived in reversed(self._steps):
            if term.name not in gradients:
                continue
            for source, gradient in zip(term.sources, derived.gradients(gradients[term.name])):
                gradients[source] = gradients[source] + gradient if source in gradients else gradient
        return gradients
