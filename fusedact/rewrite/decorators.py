"""A method whose decorators cannot be traced keeps them: copies of them run around a plan of its body."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from fusedact.rewrite.bytecode import is_only_compared

BODY = ".__wrapped__"  # after a method's name, it stands for the function under the decorators


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False


def _wrapped(function: Any) -> FunctionType | None:
    """What a wrapper made with `functools.wraps` calls, if its closure holds that and a copy would act the same."""
    inner = getattr(function, "__wrapped__", None)
    if not (inspect.isfunction(function) and inspect.isfunction(inner)):
        return None
    if hasattr(function, "_torchdynamo_orig_callable"):  # torch.compile must be given the function itself
        return None
    code, found = function.__code__, None
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        if _holds(cell, inner):
            found = inner
        elif _holds(cell, function) and not is_only_compared(code, name):  # it may keep state on itself
            return None
    return found


def undecorated(function: Any) -> Any:
    while inner := _wrapped(function):
        function = inner
    return function


def redecorated(function: Any, body: Any, new_body: Callable[..., Any], itself: Any = None) -> Any:
    """Copies of the function's wrappers, with `new_body` in place of `body`. They share all their other state.

    Where the outermost refers to itself, its copy refers to `itself`: transformers' layers checkpoint only in the
    wrapper that is their class's `forward`.
    """
    if function is body:
        return new_body
    if (inner := _wrapped(function)) is None:
        return function
    cells = list(function.__closure__)
    for index, cell in enumerate(cells):
        if _holds(cell, inner):
            cells[index] = CellType(redecorated(inner, body, new_body))
        elif itself is not None and _holds(cell, function):
            cells[index] = CellType(itself)
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, (*cells,))
    for name in ("__kwdefaults__", "__qualname__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


def stand_in(function: FunctionType, call: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `call`, and otherwise passes for `function`: a decorator may read its `__code__`, or count on it."""

    forwarded = ("__getattribute__", "__setattr__", "__delattr__", "__hash__", "__repr__")
    namespace: dict[str, Any] = {name: getattr(function, name) for name in forwarded}
    namespace |= {"__call__": staticmethod(call), "__eq__": lambda self, other: other is self or other is function}
    return type("StandIn", (), namespace)()
