"""The functions that the tracer evaluates itself: Python's builtins, and a few of PyTorch's."""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
import sys
import warnings
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedact import compat
from fusedact.rewrite.capture.branches import Warned, require_in_time
from fusedact.rewrite.capture.lines import MAX_LINES
from fusedact.rewrite.capture.recorder import UNKNOWN_TEXT
from fusedact.rewrite.capture.refusal import Cause, Untraceable, callers
from fusedact.rewrite.capture.shadows import Shadow, real
from fusedact.rewrite.capture.state import Missing, State
from fusedact.rewrite.capture.symbols import Method, Symbol, compute, known, record

_PURE: list[Callable[..., object]] = [abs, all, any, bool, dict, divmod, enumerate, float, int, list, map, max, min]
_PURE += [next, pow, reversed, round, slice, sorted, str, sum, tuple, zip, itertools.chain, itertools.islice]
_PURE += [operator.index, operator.add, operator.mul, torch.Size, torch.device]


def _pure(function: Callable[..., object], state: State, /, *args: object, **kwargs: object) -> object:
    if any(type(value) is Symbol for value in args):
        return compute(function, args, kwargs)
    return function(*args, **kwargs)


def _len(state: State, value: Any) -> object:
    if type(value) is not Symbol:
        return len(value)
    node = value._node
    is_shape = (node.target, node.args[1:]) in ((getattr, ("shape",)), ("size", ())) and not node.kwargs
    rank = known(Symbol(state.recorder, node.args[0], "value"), "ndim") if is_shape else None  # type: ignore[arg-type]
    return compute(len, (value,)) if rank is None else rank


# A builtin that consumes an iterator runs no line of Python that could be counted. So none may be endless.


def _range(state: State, *args: object) -> object:
    numbers = _pure(range, state, *args)
    if type(numbers) is range and numbers[MAX_LINES:]:
        raise Untraceable(Cause.LENGTH, "loops too long to be traced")
    return numbers


def _repeat(state: State, value: object, times: int) -> object:
    return iter([value for _ in _range(state, operator.index(times))])  # type: ignore[attr-defined]


def _iter(state: State, values: object) -> object:
    return _pure(iter, state, values)


def _finfo(state: State, dtype: Any) -> object:
    if type(dtype) is not Symbol:
        return torch.finfo(dtype)
    info = compute(torch.finfo, (dtype,))
    return SimpleNamespace(**{name: compute(getattr, (info, name)) for name in ("min", "max", "eps", "tiny", "bits")})


def _isinstance(state: State, value: object, classes: object) -> bool:
    if type(value) is Method:
        value.refuse()
    options = real(classes) if type(classes) is tuple else (real(classes),)
    if type(value) is not Symbol:
        return isinstance(real(value), options)
    if "class" in value._node.meta:
        return issubclass(value._node.meta["class"], options)
    facts = state.recorder.facts_of(value._node)
    is_tensor = value._kind == "tensor" or facts.dtype is not None
    if is_tensor and issubclass(Tensor, options):
        return True
    if is_tensor and all(issubclass(cls, (tuple, list, dict, str, numbers.Number)) for cls in options):
        return False
    if value._kind == "metadata" and options == (Tensor,):
        return False
    raise Untraceable(Cause.VALUE, "asks for the type of a computed value")


def _getattr(state: State, owner: object, name: str, *default: object) -> object:
    if type(owner) is not Shadow:
        raise Untraceable(Cause.VALUE, "looks up an attribute of a computed value")
    try:
        return state.attribute(owner, name)
    except Missing:
        if not default:
            raise
        return default[0]


def _hasattr(state: State, owner: object, name: str) -> bool:
    return _getattr(state, owner, name, Missing) is not Missing


class _Super:
    def __init__(self, state: State, *explicit: Any) -> None:
        frame = next(callers(sys._getframe()))[0]
        cls, owner = explicit or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        order = type(real(owner)).__mro__
        self._found = state, owner, order[order.index(real(cls)) + 1 :]

    def __getattribute__(self, name: str) -> Shadow:
        state, owner, order = object.__getattribute__(self, "_found")
        cls = next((cls for cls in order if name in vars(cls)), object)
        if not isinstance(vars(cls).get(name), FunctionType):
            raise Untraceable(Cause.READ, f"reads super().{name}")
        return state.method(owner, cls, name)


def _assert(state: State, condition: object, message: str) -> None:
    state.recorder.past.formatted -= message.count(UNKNOWN_TEXT)
    if type(condition) is Symbol:
        require_in_time(state.recorder.check(condition._node, True))
    elif not condition:
        raise Untraceable(Cause.ERROR, f"fails an assertion: {message}")


def _warn(state: State, *args: object, **kwargs: object) -> NoReturn:
    raise Warned(Cause.CALL, "calls warnings.warn")


_INTRINSICS: dict[object, Callable[..., object]] = {
    **{function: functools.partial(_pure, function) for function in _PURE},
    # Variants run in eager mode only, so these are False whenever it matters.
    **dict.fromkeys([*compat.JIT_QUERIES, torch.compiler.is_compiling], lambda state: False),
    torch.is_grad_enabled: lambda state: record(state.recorder, torch.is_grad_enabled, (), kind="metadata"),
    torch.is_tensor: lambda state, value: _isinstance(state, value, Tensor),
    torch.finfo: _finfo,
    compat.log_api_usage: lambda state, event: None,
    compat.traceable_assert: _assert,
    warnings.warn: _warn,
    itertools.repeat: _repeat,
    isinstance: _isinstance,
    getattr: _getattr,
    hasattr: _hasattr,
    super: _Super,
    range: _range,
    iter: _iter,
    len: _len,
}


def find(function: object) -> Callable[..., object] | None:
    """How to evaluate `function`, given the state and then its arguments."""
    if isinstance(function, BuiltinFunctionType) and function.__module__ == "math":
        return functools.partial(_pure, function)
    return _INTRINSICS.get(function) if isinstance(function, (BuiltinFunctionType, FunctionType, type)) else None
