"""A method whose decorators cannot be traced keeps them: copies of them run around a plan of its body."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

BODY = ".__wrapped__"  # after a method's name, it stands for the function under the decorators


def _holds(cell: CellType, value: Any) -> bool:
    with contextlib.suppress(ValueError):  # the cell is empty
        return cell.cell_contents is value
    return False


def _wrapped(function: Any) -> FunctionType | None:
    """What a wrapper made with `functools.wraps` calls, if its closure holds that."""
    inner = getattr(function, "__wrapped__", None)
    if not (isinstance(function, FunctionType) and isinstance(inner, FunctionType)):
        return None
    return inner if any(_holds(cell, inner) for cell in function.__closure__ or ()) else None


def undecorated(function: Any) -> Any:
    while inner := _wrapped(function):
        function = inner
    return function


def redecorated(function: Any, body: Callable[..., Any], itself: Callable[..., Any] | None = None) -> Any:
    """Copies of the function's wrappers, around `body`. They share all their other state with the originals.

    Where the outermost refers to itself, its copy refers to `itself`: transformers' layers checkpoint only in the
    wrapper that is their class's `forward`.
    """
    if (inner := _wrapped(function)) is None:
        return body
    replacements = [(inner, redecorated(inner, body)), (function, itself or function)]
    cells = tuple(
        next((CellType(new) for old, new in replacements if _holds(cell, old)), cell) for cell in function.__closure__
    )
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    for name in ("__kwdefaults__", "__qualname__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


class StandIn:
    """Calls `call`, and has the attributes of `function`: a decorator may look an argument up in its `__code__`."""

    def __init__(self, function: FunctionType, call: Callable[..., Any]) -> None:
        self._function, self._call = function, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)
