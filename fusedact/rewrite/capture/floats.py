"""The stand-in for a float that changes between calls, such as a LoRA strength or a drop-path rate."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from fusedact.rewrite.capture.shadows import Origin, StandIn, World, is_constant, origin, real, world_of

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Changing(StandIn):
    """It is an operand of tensor operations and of arithmetic. A comparison guards its answer, and not the value."""

    def __getattribute__(self, name: str) -> NoReturn:
        raise AttributeError(name)

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        world_of(self).recorder.guards.equal(origin(self).source, real(self))
        return real(self)

    def __hash__(self) -> int:
        return hash(float(self))


def changing(world: World, value: float, source: str) -> Changing:
    return Changing(world, Origin(value, world.recorder.guards.variable(source), ""))


def _operator(name: str, reflected: bool = False) -> Callable[[Changing, object], object]:
    function, sign = getattr(operator, name), (_ARITHMETIC | _COMPARISONS)[name]

    def method(self: Changing, other: Any) -> object:
        if type(other) not in (Changing, float, int):
            if not is_constant(other):
                return NotImplemented
            return function(other, float(self)) if reflected else function(float(self), other)
        operands, guards = (other, self) if reflected else (self, other), world_of(self).recorder.guards
        if name == "truediv" and not operands[1]:  # the test leaves a guard
            raise ZeroDivisionError("float division by zero")
        left, right = (origin(each).source if type(each) is Changing else guards.constant(each) for each in operands)
        result, source = function(*real(operands)), f"{left} {sign} {right}"
        if name in _ARITHMETIC:
            return changing(world_of(self), result, source)
        guards.require(source if result else f"not {source}")
        return result

    return method


for _name in _ARITHMETIC | _COMPARISONS:
    setattr(Changing, f"__{_name}__", _operator(_name))
for _name in _ARITHMETIC:
    setattr(Changing, f"__r{_name}__", _operator(_name, reflected=True))
