"""Logits that wait for their reader.

They note casts, slices, scales and soft caps, and a cross-entropy of them runs as one fused op. For any other reader
they become real, by the model's own operations in their own order.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact import compat
from fusedact.errors import ArgumentError
from fusedact.functional.losses import cross_entropy, linear_cross_entropy
from fusedact.ops.base import FUSED_DTYPES
from fusedact.policy.routing import autocast_dtype

Function = Callable[..., Any]

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_CASTS = {Tensor.float, Tensor.to, Tensor.contiguous}
_PRODUCTS = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_QUOTIENTS = {Tensor.div, Tensor.__truediv__, torch.div}
_TANHS = {Tensor.tanh, torch.tanh}


class Recipe(NamedTuple):
    """The arguments of `linear_cross_entropy` that make the logits. Without a weight, `input` is the logits."""

    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float | None = None
    activation: str | None = None
    output_scale: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.input.shape[:-1], self.input.shape[-1] if self.weight is None else self.weight.shape[0])

    def times(self, factor: float) -> Recipe:
        if self.activation is not None:
            return self._replace(output_scale=factor if self.output_scale is None else factor * self.output_scale)
        bias = None if self.bias is None else self.bias.float() * factor
        return self._replace(scale=factor if self.scale is None else factor * self.scale, bias=bias)

    def loss(self, target: Tensor, **settings: Any) -> Tensor:
        if self.weight is None:
            return cross_entropy(self.input, target, **settings)
        return linear_cross_entropy(target=target, **self._asdict(), **settings)


class Family:
    """Some logits and those made from them. They become real together, so that an edit of one reaches its views."""

    def __init__(self) -> None:
        self.members: list[weakref.ref[Deferred]] = []  # each after those that it is made from
        self.is_real = self.has_loss = False
        self.grad_enabled = torch.is_grad_enabled()

    def realize(self) -> None:
        """Compute those that are still in use."""
        if self.is_real:
            return
        for member in self.members:
            if (logits := member()) is not None:
                sources = [each.value if type(each) is Deferred else each for each in logits.sources]
                with _as_created(self):
                    logits.value = logits.compute(*sources)
        self.is_real = True


@contextmanager
def _as_created(family: Family) -> Iterator[None]:
    """A head's operands were cast when it was called, and the reader may be in any mode, even below autograd."""
    with compat.autograd_enabled(), torch.set_grad_enabled(family.grad_enabled), compat.autocast_disabled():
        yield


class _History(torch.autograd.Function):
    """Makes deferred logits. Its backward serves the readers that they cannot intercept, such as another Function."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, dtype: torch.dtype, compute: Function, *sources: Tensor) -> Tensor:
        ctx.compute, ctx.sources = compute, sources
        return compat.wrapper_subclass(Deferred, recipe.shape, dtype=dtype, device=recipe.input.device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        sources, differentiable = tuple(map(real, ctx.sources)), torch.is_grad_enabled()
        _, gradients = torch.autograd.functional.vjp(ctx.compute, sources, grads, create_graph=differentiable)
        return None, None, None, *gradients


class Deferred(Tensor):
    """It stands for `compute(*sources)`, which is also what `recipe` gives, up to rounding."""

    recipe: Recipe
    family: Family
    compute: Function
    sources: Sequence[Tensor]
    value: Tensor  # once the family is real

    @classmethod
    def __torch_function__(
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and type(logits := args[0]) is Deferred and not logits.family.is_real:
            if function in _METADATA:
                with compat.torch_functions_disabled():
                    return function(*args, **kwargs)
            if torch.is_grad_enabled() == logits.family.grad_enabled:
                take = _loss if function is F.cross_entropy else _stage
                if (result := take(function, logits, args[1:], kwargs)) is not None:
                    return result
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = compat.tree_map_only(Deferred, real, (args, kwargs or {}))
        return function(*args, **kwargs)


def real(tensor: Tensor) -> Tensor:
    if type(tensor) is not Deferred:
        return tensor
    tensor.family.realize()
    return tensor.value


def can_defer(tensor: object) -> bool:
    """Whether a tensor may be a head's operand, or the logits."""
    if not isinstance(tensor, Tensor) or not compat.is_plain(tensor) or compat.may_be_transformed():
        return False
    return tensor.dtype in FUSED_DTYPES and tensor.dim() > 0 and tensor.numel() > 0


def of_logits(logits: Tensor) -> Deferred:
    """For logits that are in memory: only what stands between them and their loss is deferred."""
    return _deferred(Family(), Recipe(logits), logits.dtype, lambda logits: logits, logits)


def of_head(input: Tensor, weight: Tensor, bias: Tensor | None) -> Deferred:
    """For `F.linear`. The model may go on to edit its input, so that is copied."""
    dtype = autocast_dtype(input) or input.dtype
    operands = [input.to(dtype, copy=True), *[each.to(dtype) for each in (weight, bias) if each is not None]]
    return _deferred(Family(), Recipe(*operands), dtype, F.linear, *operands)  # type: ignore[arg-type]


def _deferred(family: Family, recipe: Recipe, dtype: torch.dtype, compute: Function, *sources: Tensor) -> Deferred:
    logits: Deferred = _History.apply(recipe, dtype, compute, *sources)
    logits.family, logits.recipe, logits.compute, logits.sources = family, recipe, compute, sources
    family.members.append(weakref.ref(logits))
    return logits


def _stage(function: Function, logits: Deferred, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Deferred | None:
    """`function(logits, *args, **kwargs)`, if it can wait too."""
    recipe, dtype = logits.recipe, logits.dtype
    if any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return None
    is_of_head, number = recipe.weight is not None, args[0] if len(args) == 1 and not kwargs else None
    if function in _CASTS:
        cast = function(recipe.input.new_empty((0,) * logits.dim(), dtype=dtype), *args, **kwargs)
        if cast.device != logits.device or cast.dtype not in (dtype, torch.float32):
            return None
        dtype = cast.dtype
    elif function in _RESHAPES:
        shaped = function(torch.empty(logits.shape, dtype=dtype, device="meta"), *args, **kwargs)
        if shaped.shape[-1:] != logits.shape[-1:] or shaped.dtype != dtype:
            return None
        recipe = recipe._replace(input=recipe.input.reshape(*shaped.shape[:-1], recipe.input.shape[-1]))
    elif function is Tensor.__getitem__ and _picks_rows(args[0], logits.dim()):
        recipe = recipe._replace(input=recipe.input[args[0]])
    elif is_of_head and function in _PRODUCTS | _QUOTIENTS and isinstance(number, int | float) and number:
        recipe = recipe.times(number if function in _PRODUCTS else 1 / number)
    elif is_of_head and function in _TANHS and recipe.activation is None:
        recipe = recipe._replace(activation="tanh")
    else:
        return None
    return _deferred(logits.family, recipe, dtype, lambda source: function(source, *args, **kwargs), logits)


def _picks_rows(index: object, rank: int) -> bool:
    index = index if isinstance(index, tuple) else (index,)
    if not index or not all(each is ... or type(each) in (slice, int) for each in index):
        return False
    return index[-1] in (..., slice(None)) or (... not in index and len(index) < rank)


def _loss(function: Function, logits: Deferred, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """`F.cross_entropy`, which hands on all but its target by name. PyTorch gets what the ops do not take."""
    (target,), settings = args, dict(kwargs)
    unsupported = [settings.pop(name, None) for name in ("weight", "size_average", "reduce")]
    if logits.dim() != 2 or any(each is not None for each in unsupported) or not compat.is_plain(target):
        return None
    dtype = logits.dtype if autocast_dtype(logits.recipe.input) is None else torch.float32
    try:
        with compat.autocast_disabled():
            loss = logits.recipe.loss(target, **settings)
    except ArgumentError:
        return None
    logits.family.has_loss = True
    return loss.to(dtype)
