"""Switches Triton's interpreter on for ordinary `@triton.jit` kernels, and repairs it where it differs from a GPU.

These are Triton's private interfaces, as of 3.6 to 3.9. Each function yields (owner, attribute, replacement).
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fusedact.triton_kernels.common.launch import INTERPRETED
from fusedact.triton_kernels.matmul import tiled as matmul

Patches = Iterator[tuple[Any, str, Any]]
Builder = interpreter.InterpreterBuilder

_interpreted_twin = functools.cache(interpreter.InterpretedFunction)


def switches() -> Patches:
    patch_language = interpreter._patch_lang
    with contextlib.suppress(ImportError):  # or Triton imports Gluon during a launch, and it keeps the patched names
        importlib.import_module("triton.experimental.gluon")

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> object:
        if kernel.is_gluon():
            raise NotImplementedError("Triton's interpreter cannot run Gluon")
        with np.errstate(all="ignore"):  # masked lanes and the unselected side of a `where` overflow freely
            _interpreted_twin(kernel.fn).run(*args, **kwargs)
        return INTERPRETED

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        # InterpretedFunction.__call__ would patch triton.language for good.
        return _interpreted_twin(function.fn).rewrite()(*args, **kwargs)

    def patch_all_of_language(_: Any) -> Any:
        scope = patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))  # 3.6 with numpy 2.4
        return scope

    yield interpreter, "_patch_lang", patch_all_of_language
    # The check for overflowing integers takes half of the interpreter's time, and only a debug build reads its result.
    yield interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
    yield JITFunction, "run", launch
    yield JITFunction, "__call__", call
    yield matmul, "stagger", lambda cycles: None  # it only waits, in assembly that the interpreter cannot run
    for name, method in list(vars(tl.tensor).items()):
        if isinstance(method, JITFunction):  # x.sum() and the like
            yield tl.tensor, name, functools.partialmethod(lambda x, f, *a, **k: call(f, x, *a, **k), method)


def _widen(handle: Any) -> Any:
    """numpy has no bfloat16, so the interpreter holds its bits in integers, and would compute on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(data: Any, dtype: Any) -> Any:
    if dtype != tl.bfloat16:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    return interpreter.TensorHandle(torch.tensor(data.astype(np.float32)).bfloat16().view(torch.uint16).numpy(), dtype)


def bfloat16_repairs() -> Patches:
    dot, binary_op = Builder.create_dot, Builder.binary_op

    def widened_binary_op(builder: Any, a: Any, b: Any, op: Any) -> Any:
        if a.dtype.scalar != tl.bfloat16:
            return binary_op(builder, a, b, op)
        result = op(_widen(a).data, _widen(b).data)
        return _narrow(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def cast(builder: Any, x: Any, dtype: Any, rounding: Any = None) -> Any:
        return _narrow(_widen(x).data, dtype.scalar)

    yield Builder, "binary_op", widened_binary_op
    yield Builder, "cast_impl", cast
    yield Builder, "create_fp_to_fp", cast
    yield Builder, "get_bf16", lambda builder, value: _narrow(np.array([value]), tl.bfloat16)
    yield Builder, "create_dot", lambda builder, a, b, *rest: dot(builder, _widen(a), _widen(b), *rest)


# libdevice's functions return None in the interpreter. These have the same name in PyTorch.
_LIBDEVICE = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow erf erfc erfinv lgamma floor ceil trunc copysign "
_LIBDEVICE += "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"


def math_repairs() -> Patches:
    def from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
        def apply(x: Any, *others: Any) -> Any:
            arguments = [torch.tensor(arg.handle.data) if isinstance(arg, tl.tensor) else arg for arg in (x, *others)]
            return tl.tensor(interpreter.TensorHandle(function(*arguments).numpy(), x.dtype), x.type)

        apply.__module__ = libdevice.__name__  # or Triton refuses to hash a function that calls it
        return apply

    for name in _LIBDEVICE.split():
        yield libdevice, name, from_torch(getattr(torch, name))
    yield libdevice, "rint", from_torch(torch.round)
    # A GPU's plain maximum and minimum drop NaN, and 3.6's interpreter would hide that.
    yield Builder, "create_maxnumf", lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    yield Builder, "create_minnumf", lambda builder, a, b: builder.binary_op(a, b, np.fmin)
