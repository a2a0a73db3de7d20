"""Runs a user's function on a tensor without memory, to learn which primitives it applies.

Whatever does not depend on that tensor runs as usual. So work on the parameters alone is done by PyTorch, with its own
history, and a function that is traced in every call needs no guards.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import re
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedact import compat
from fusedact.activations.expression import ALIASES, MAX_TERMS, Expression, Symbol, Unfusable, applied

_RANDOM = re.compile("rand|dropout|bernoulli|^normal$|multinomial|poisson|gumbel|rrelu")
_REFLECTED = {f"__r{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}
_QUERIES = {"shape", "size", "dim", "ndim", "numel", "device", "is_cuda", "is_cpu"}
_WRITING_METHODS = {"append", "extend", "update", "setdefault", "print"}


def trace(
    function: Callable[[Tensor], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> tuple[Expression, list[Tensor]]:
    """The expression and its tensors. It raises Unfusable before the function has changed or drawn anything."""
    _check_code(function)
    return _Tracer(shape, dtype, device, answers=True).run(function)


def deriving(reference: Callable[..., Tensor]) -> Callable[[tuple[float, ...]], Expression | str]:
    """A definition's `derive`. It must hold for any input, so the reference may not ask about that."""

    @lru_cache(256)
    def derive(values: tuple[float, ...]) -> Expression | str:
        try:
            _check_code(reference)
            with torch.inference_mode(False), torch.enable_grad(), compat.modes_disabled():
                tracer = _Tracer((1,), torch.float32, torch.device("cpu"), answers=False)
                expression, tensors = tracer.run(lambda z: reference(z, *values))
        except Unfusable as reason:
            return str(reason)
        return "holds a tensor, which only a function that is passed as the activation may" if tensors else expression

    return derive


def _check_code(function: Callable[..., Tensor]) -> None:
    functions: list[Any] = [function, MethodType(type(function).__call__, function)]
    if isinstance(function, nn.Module):
        if any(compat.GLOBAL_HOOKS) or any(map(compat.has_hooks, function.modules())):
            raise Unfusable("has hooks, which must see real tensors")
        functions = [module.forward for module in function.modules()]
    for each in functions:  # the list grows by their helpers, whose effects a trace that gives up would repeat too
        if hasattr(each, "__code__"):
            if effect := _side_effect(each.__code__):
                raise Unfusable(f"has a side effect: {effect}")
            functions += [helper for helper in _helpers(each) if helper not in functions]


def _helpers(function: Any) -> list[Any]:
    """The Python functions that it names: globals, those of its closure, and its object's methods."""
    names, owner = function.__code__.co_names, getattr(function, "__self__", None)
    named = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            named.append(cell.cell_contents)
    methods = [vars(base).get(name) for base in type(owner).__mro__ for name in names] if owner is not None else []
    named += [MethodType(each, owner) for each in methods if inspect.isfunction(each)]
    functions = [each for each in named if isinstance(each, FunctionType | MethodType)]
    return [each for each in functions if str(each.__module__).partition(".")[0] not in ("torch", "fusedact")]


@lru_cache(256)
def _side_effect(code: CodeType) -> str | None:
    for each in dis.get_instructions(code):
        is_nonlocal = each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        if is_nonlocal or each.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"):
            return f"it assigns to `{each.argval or 'an item'}`"
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and each.argval in _WRITING_METHODS:
            return f"it calls `{each.argval}`"
    return None


class _Tracer(TorchFunctionMode):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *, answers: bool) -> None:
        """`answers` says whether the function may read the input's shape, dtype and device."""
        super().__init__()
        self._hollow = tuple(shape), [0] * len(shape), dtype, device
        self._answers, self._modes = answers, self._present_modes()
        self._symbols: dict[int, Symbol] = {}  # by the id of their stand-in
        self._stand_ins: list[Tensor] = []
        self._refusal: str | None = None  # kept here, since the function may catch the error

    def run(self, function: Callable[[Tensor], Tensor]) -> tuple[Expression, list[Tensor]]:
        self._stand_in(Symbol())
        try:
            with self:
                result = self._symbols.get(id(function(self._stand_ins[0])))
        except Exception as error:  # one that is the function's own fault comes again when it runs on real tensors
            raise Unfusable(self._refusal or f"cannot be traced: {error}") from None
        references = list(map(weakref.ref, self._stand_ins))
        self._stand_ins.clear()
        if any(reference() is not None for reference in references):
            raise Unfusable("has a side effect: it keeps a value that it computed")
        if result is None or self._refusal:
            raise Unfusable(self._refusal or "returns no tensor that depends on its input")
        return Expression.of(result)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Unfusable as reason:
            self._refusal = self._refusal or str(reason)
            raise

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if _RANDOM.search(name):
            raise Unfusable(f"calls `{name}`, which draws random numbers")
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place or name.startswith("__set") or kwargs.get("inplace") or kwargs.get("out") is not None:
            raise Unfusable(f"calls `{name}`, which writes in place")
        given = [self._symbols.get(id(each), each) for each in args]
        named = {key: self._symbols.get(id(each), each) for key, each in kwargs.items()}
        if not any(isinstance(each, Symbol) for each in (*given, *named.values())):
            return func(*args, **kwargs)  # a stand-in inside a list makes this raise

        if self._answers and (name in _QUERIES or (name == "dtype" and args[0] is self._stand_ins[0])):
            return func(*args, **kwargs)
        if self._answers and name in ("reshape", "view") and not kwargs and self._is_own_shape(args[1:]):
            return args[0]
        if self._present_modes() != self._modes or not inspect.isroutine(func):
            raise Unfusable(f"calls `{name}` as a custom op, in an autograd Function, or under a mode of its own")
        if len(self._stand_ins) > MAX_TERMS:
            raise Unfusable(f"has more than {MAX_TERMS} ops, and `{name}` is one too many")
        if name in _REFLECTED:
            name, given = _REFLECTED[name], given[::-1]
        name = name.strip("_").removeprefix("special_")
        return self._stand_in(applied(ALIASES.get(name, name), given, named))

    def _stand_in(self, symbol: Symbol) -> Tensor:
        self._stand_ins.append(tensor := compat.hollow_tensor(*self._hollow))
        self._symbols[id(tensor)] = symbol
        return tensor

    def _is_own_shape(self, sizes: Sequence[Any]) -> bool:
        shape, *_ = self._hollow
        sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
        return len(sizes) == len(shape) and all(size in (own, -1) for size, own in zip(sizes, shape))

    @staticmethod
    def _present_modes() -> tuple[bool, bool]:
        """An autograd Function runs its forward without gradients, and has a backward that no trace would see."""
        return torch.is_grad_enabled(), compat.is_any_autocast_enabled()
