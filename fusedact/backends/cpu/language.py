"""`tl` and `libdevice` for a CPU. An activation's Triton function runs on `Var`s, with these names in their place."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from fusedact.backends.cpu import functions
from fusedact.backends.cpu.code import FLOAT, Code, Var
from fusedact.backends.cpu.target import AVX2
from fusedact.language import JitFunction, libdevice, tl

Function = Callable[..., Var]

_ELEMENTARY = "sqrt exp exp2 expm1 log log1p erf erfc sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_INTRINSICS = {"abs": "fabs", "rint": "roundeven"} | {x: x for x in ("ceil", "floor", "trunc", "copysign", "fma")}


def _intrinsic(name: str) -> Function:
    return lambda x, *others: x.call(name, *others)


def _keeping_nan(bounded: Function) -> Function:
    """In either argument, as PyTorch does."""

    def function(a: Var | float, b: Var | float, propagate_nan: object = None) -> Var:
        if isinstance(a, Var) and isinstance(b, Var):
            return b.is_nan.select(b, bounded(a, b))
        return bounded(a, b) if isinstance(a, Var) else bounded(b, a)

    return function


_NAMES = SimpleNamespace(
    **{name: getattr(functions, name) for name in _ELEMENTARY.split()},
    **{name: _intrinsic(intrinsic) for name, intrinsic in _INTRINSICS.items()},
    where=Var.select,
    maximum=_keeping_nan(functions.maximum),
    minimum=_keeping_nan(functions.minimum),
    clamp=lambda x, low, high, propagate_nan=None: functions.minimum(functions.maximum(x, low), high),
    div_rn=lambda a, b: a / b,
    sqrt_rn=functions.sqrt,
    rsqrt=lambda x: 1.0 / functions.sqrt(x),
    sigmoid=lambda x: 1.0 / (1.0 + functions.exp(-x)),
    log2=lambda x: functions.log(x) * (1 / math.log(2)),
    zeros_like=lambda x: x.like(0.0),
    float32=FLOAT,
    PropagateNan=SimpleNamespace(ALL=None, NONE=None),
)
_NAMES.math = _NAMES


def lowered(function: JitFunction) -> Function:
    """The same bytecode among other names. Without Triton, a kernel's function is a plain one already."""
    return _lowered(getattr(function, "fn", function))


@cache
def _lowered(function: FunctionType) -> Function:
    code, scope = function.__code__, function.__globals__
    names = {name: _stand_in(scope[name]) for name in code.co_names if name in scope}
    closure = tuple(CellType(_stand_in(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(code, names, None, function.__defaults__, closure)


def _stand_in(value: Any) -> Any:
    if value is tl or value is libdevice:
        return _NAMES
    if isinstance(getattr(value, "fn", value), FunctionType):
        return lowered(value)
    return getattr(value, "value", value)  # of a constexpr


@cache
def can_lower(function: JitFunction, arguments: int) -> bool:
    """A user's function may use more of Triton than is here."""
    x = Code(AVX2).constant(0.0, FLOAT, AVX2.lanes)
    try:
        return lowered(function)(*[x] * arguments).type == x.type
    except Exception:
        return False
