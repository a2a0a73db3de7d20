"""Read-only stand-ins for the modules, functions and other objects that traced code can reach."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn, Protocol

import torch

from fusedact.rewrite.capture.marks import ABSENT, declaration
from fusedact.rewrite.capture.operations import OPERATORS
from fusedact.rewrite.capture.recorder import Args, Kwargs, Recorder
from fusedact.rewrite.capture.refusal import Cause, Untraceable

_CONSTANTS = {type(None), type(...), bool, int, float, complex, str, bytes, range, torch.Size}
_CONSTANTS |= {torch.dtype, torch.device, torch.memory_format, torch.layout}
SINGLETONS = (type, ModuleType, FunctionType, BuiltinFunctionType, enum.Enum)  # guarded by identity, not by type


def is_constant(value: object) -> bool:
    """Whether traced code may have the value itself: it cannot change, and its methods are none of the model's."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return type(value) in _CONSTANTS or (type(value).__module__ == "numpy" and isinstance(value, numbers.Number))


@dataclass
class Origin:
    """An object, the source that yields it when the variant runs, and its dotted name under the traced module."""

    value: Any
    source: str
    path: str
    method: tuple[Shadow, Shadow] | None = None  # the function and its `self`, for a bound method


class World(Protocol):
    """Decides what reading or calling a shadow means."""

    recorder: Recorder
    call: Callable[[Shadow, Args, Kwargs], object]

    def attribute(self, owner: Shadow, name: str) -> Any: ...


class StandIn:
    """Stands for an object that exists before the call."""

    def __init__(self, world: World, found: Origin) -> None:
        object.__setattr__(self, "_world", world)
        object.__setattr__(self, "_origin", found)

    def __repr__(self) -> str:
        return world_of(self).recorder.unknown_text()

    def __format__(self, spec: str) -> str:
        return repr(self)


def origin(stand_in: StandIn) -> Origin:
    return object.__getattribute__(stand_in, "_origin")


def world_of(stand_in: StandIn) -> World:
    return object.__getattribute__(stand_in, "_world")


def real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(real, value))
    return origin(value).value if is_stand_in(value) else value


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), StandIn)  # `isinstance` would ask a shadow for its `__class__`


class Shadow(StandIn):
    """Shows no attribute of its own, since any name could hide one of the real object's."""

    def __getattribute__(self, name: str) -> Any:
        return world_of(self).attribute(self, name)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return world_of(self).call(self, args, kwargs)

    def __bool__(self) -> bool:
        name = next((name for name in ("__bool__", "__len__") if _defines(self, name)), None)
        return name is None or bool(_special(name)(self))

    def __reversed__(self) -> Iterator[object]:
        if _defines(self, "__reversed__"):
            return _special("__reversed__")(self)
        return (self[index] for index in reversed(range(len(self))))  # type: ignore[index]

    def __eq__(self, other: object) -> bool:
        return _singleton(self) == real(other)

    def __hash__(self) -> int:
        return hash(_singleton(self))


def _defines(shadow: Shadow, name: str) -> bool:
    return declaration(type(real(shadow)), name) is not ABSENT


def _singleton(shadow: Shadow) -> object:
    if not isinstance(real(shadow), SINGLETONS):
        raise Untraceable(Cause.VALUE, f"compares a {type(real(shadow)).__name__}")
    return real(shadow)


def _special(name: str) -> Callable[..., Any]:
    def method(self: Shadow, *args: object) -> object:
        if not isinstance(declaration(type(real(self)), name), FunctionType):
            raise Untraceable(Cause.CALL, f"calls {type(real(self)).__name__}.{name}")
        return getattr(self, name)(*args)

    return method


def _refuse_operator(self: StandIn, other: object) -> NoReturn:
    raise Untraceable(Cause.VALUE, f"applies an operator to a {type(real(self)).__name__}")


for _name in ("__contains__", "__getitem__", "__iter__", "__len__"):
    setattr(Shadow, _name, _special(_name))
for _name in OPERATORS:
    setattr(StandIn, f"__{_name}__", _refuse_operator)
    setattr(StandIn, f"__r{_name}__", _refuse_operator)
