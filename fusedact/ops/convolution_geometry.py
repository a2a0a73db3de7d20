"""A convolution's arguments, and the shape and memory format of its result, for any number of spatial axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedact.backends.vendor.problem import channels_last_order, suggests_channels_last
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import Epilogue
from fusedact.ir.layout import Layout
from fusedact.ops.base import Shape, untraced
from fusedact.ops.layer import Shaped
from fusedact.ops.layer_library import LibraryLayer

SAME = -1  # a padding that follows from the input's size

Sides = tuple[int, int]  # the zeros before and after one axis
Self = TypeVar("Self", bound="ConvolutionGeometry")

_AXIS_NAMES = {1: ("length", "k"), 2: ("height, width", "kh, kw"), 3: ("depth, height, width", "kd, kh, kw")}


@dataclass(frozen=True)
class ConvolutionGeometry(LibraryLayer):
    """Each tuple has one item for each spatial axis. Dynamo traces everything here but the layout."""

    transposed: ClassVar[bool] = False
    # The arguments that follow `bias` in PyTorch's function, in its order.
    defaults: ClassVar[Mapping[str, int]] = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}

    stride: tuple[int, ...]
    sides: tuple[Sides, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...]  # zeros unless it is transposed

    @classmethod
    def of(cls: type[Self], *arguments: object, **named: object) -> Self:
        """From the arguments that `defaults` lists."""
        if is_dynamo_compiling() or named or not all(map(_is_safe_key, arguments)):
            return _parse(cls, *arguments, **named)
        return _cached_parse(cls, *arguments)

    @classmethod
    def of_pytorch(cls: type[Self], *arguments: object, **named: object) -> Self:
        """`of`, without the paddings that PyTorch refuses: one for each side, and "same" with a stride."""
        op = cls.of(*arguments, **named)
        padding = (dict(zip(cls.defaults, arguments)) | named).get("padding")
        if _is_by_side(padding) or (op.pads_to_same and set(op.stride) != {1}):
            raise ArgumentValueError(
                f"PyTorch's {op.name} does not take the padding {padding!r} at the stride {op.stride}"
            )
        return op

    @property
    def geometry(self) -> list[int]:
        """The keys of stored tuning caches hold this order."""
        sides = [zeros for axis in self.sides for zeros in axis]
        return [*self.stride, *sides, *self.dilation, self.groups, *(self.output_padding if self.transposed else ())]

    @classmethod
    def from_geometry(cls: type[Self], geometry: Sequence[int]) -> Self:
        items, axes = iter(geometry), range(cls.spatial_dims)
        return cls(
            stride=tuple(next(items) for _ in axes),
            sides=tuple((next(items), next(items)) for _ in axes),
            dilation=tuple(next(items) for _ in axes),
            groups=next(items),
            output_padding=tuple(next(items, 0) for _ in axes),
        )

    @property
    def pads_to_same(self) -> bool:
        return (SAME, SAME) in self.sides

    def group_count(self, input: Sequence[int]) -> int:
        return self.groups

    def channels(self, *factors: Shaped) -> int:
        _, weight = factors
        return weight.shape[1] * self.groups if self.transposed else weight.shape[0]

    def padding(self, input: Sequence[int], weight: Sequence[int]) -> Sequence[Sides]:
        """The zeros around each axis. A transposed convolution crops its output by as much."""
        if not self.pads_to_same:
            return self.sides
        padding, sizes = [], untraced(input)[-self.spatial_dims :]
        for size, extent, stride in zip(sizes, self._extents(untraced(weight)), self.stride):
            total = cast(int, torch.sym_max(extent - 1 - (size - 1) % stride, 0))  # or a SymInt, while tracing
            padding.append((total // 2, total - total // 2))
        return padding

    def _extents(self, weight: Sequence[int]) -> list[int]:
        """The sizes of the dilated kernel."""
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(weight[2:], self.dilation)]

    def product_shape(self, *factors: Shape) -> Shape:
        input, weight = factors
        self._check_arguments(input, weight)
        self.check_channels(input, weight)
        if self.transposed:
            return (*input[: -1 - self.spatial_dims], weight[1] * self.groups, *self._enlarged_sizes(input, weight))
        return (*input[: -1 - self.spatial_dims], weight[0], *self._reduced_sizes(input, weight))

    def mismatch(self, input: Shape, weight: Shape, cause: str) -> ArgumentValueError:
        return ArgumentValueError(f"{self.name}: input {tuple(input)} and weight {tuple(weight)} do not fit: {cause}")

    def _check_arguments(self, input: Shape, weight: Shape) -> None:
        axes = self.spatial_dims
        if len(input) not in (axes + 1, axes + 2) or len(weight) != axes + 2:
            sizes, taps = _AXIS_NAMES[axes]
            channels = "channels, out / groups" if self.transposed else "out, channels / groups"
            raise self.mismatch(input, weight, f"they must be ([batch,] channels, {sizes}) and ({channels}, {taps})")
        groups = self.group_count(input)
        if min(*self.stride, *self.dilation, groups) < 1:
            cause = f"stride {self.stride}, dilation {self.dilation} and groups {groups} must be positive"
            raise self.mismatch(input, weight, cause)
        if any([size == 0 for size in (*weight, *input[-axes:])]):  # noqa: C419
            raise self.mismatch(input, weight, "only the batch may be empty")

    def check_channels(self, input: Shape, weight: Shape) -> None:
        channels, groups = input[-1 - self.spatial_dims], self.groups
        taken, out = (weight[0], weight[1] * groups) if self.transposed else (weight[1] * groups, weight[0])
        if channels % groups != 0 or out % groups != 0:
            cause = f"{groups} groups must divide {channels} input and {out} output channels"
            raise self.mismatch(input, weight, cause)
        if channels != taken:
            raise self.mismatch(input, weight, f"in {groups} groups the weight takes {taken} channels, not {channels}")

    def _reduced_sizes(self, input: Shape, weight: Shape) -> list[int]:
        sizes, extents = input[-self.spatial_dims :], self._extents(weight)
        padded = [size + before + after for size, (before, after) in zip(sizes, self.padding(input, weight))]
        if any([extent > size for extent, size in zip(extents, padded)]):  # noqa: C419
            cause = f"the dilated kernel {tuple(extents)} is larger than the padded input {tuple(padded)}"
            raise self.mismatch(input, weight, cause)
        return [(size - extent) // stride + 1 for size, extent, stride in zip(padded, extents, self.stride)]

    def _enlarged_sizes(self, input: Shape, weight: Shape) -> list[int]:
        limits = [max(stride, dilation) for stride, dilation in zip(self.stride, self.dilation)]
        if any([extra >= limit for extra, limit in zip(self.output_padding, limits)]):  # noqa: C419
            cause = f"output_padding {self.output_padding} must be less than stride {self.stride} or dilation"
            raise self.mismatch(input, weight, f"{cause} {self.dilation} on each axis")
        axes = zip(input[-self.spatial_dims :], self.stride, self._extents(weight), self.sides, self.output_padding)
        sizes = [(size - 1) * stride + extent - sum(sides) + extra for size, stride, extent, sides, extra in axes]
        if any([size < 1 for size in sizes]):  # noqa: C419
            raise self.mismatch(input, weight, f"the padding crops the output to the size {tuple(sizes)}")
        return sizes

    def is_channels_last(self, input: Layout, weight: Layout) -> bool:
        """Whether PyTorch convolves these in that format."""
        # It makes a sequence contiguous first, and has no channels-last format for an unbatched input.
        input_counts = self.spatial_dims > 1 and len(input.shape) == self.spatial_dims + 2
        return (input_counts and suggests_channels_last(input)) or suggests_channels_last(weight)

    def product_layout(self, epilogue: Epilogue, *factors: Layout) -> Layout:
        input, weight = factors
        shape, axes = self.product_shape(input.shape, weight.shape), self.spatial_dims
        channels_last = self.is_channels_last(input, weight)
        # Where both formats are the same memory, eager's pointwise ops give their result the contiguous strides.
        pointwise = any(stage.name != self.bias for stage in epilogue.stages)
        if not channels_last or (pointwise and (shape[-1 - axes] == 1 or all(size == 1 for size in shape[-axes:]))):
            return Layout.dense(shape, input.dtype)
        return Layout.dense(shape, input.dtype, channels_last_order(len(shape), channel=len(shape) - 1 - axes))


_ONLY_INTEGERS = frozenset([int]).issuperset


def _is_safe_key(value: object) -> bool:
    """To a cache, 2.0 and 2 are the same."""
    return type(value) is int or type(value) is str or (type(value) is tuple and _ONLY_INTEGERS(map(type, value)))


def _parse(cls: type[Self], *arguments: object, **named: object) -> Self:
    given = {"output_padding": 0, **cls.defaults, **dict(zip(cls.defaults, arguments)), **named}

    def integers(name: str) -> tuple[int, ...]:
        return tuple([_integer(name, value) for value in _repeated(name, given[name], cls.spatial_dims)])

    padding, output_padding = given["padding"], integers("output_padding")
    if cls.transposed and (isinstance(padding, str) or _is_by_side(padding)):
        raise ArgumentTypeError(f"{cls.name}: padding must be one integer, or one for each axis, got {padding!r}")
    if min(output_padding) < 0:
        raise ArgumentValueError(f"output_padding must not be negative, got {given['output_padding']}")
    sides, groups = _sides(padding, cls.spatial_dims), _integer("groups", given["groups"])
    return cls(integers("stride"), sides, integers("dilation"), groups, output_padding)


_cached_parse = lru_cache(256)(_parse)


def _is_by_side(padding: object) -> bool:
    return isinstance(padding, (tuple, list)) and any([isinstance(axis, (tuple, list)) for axis in padding])  # noqa: C419


def _sides(padding: object, axes: int) -> tuple[Sides, ...]:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ArgumentValueError(f"padding must be 'same', 'valid' or numbers, got {padding!r}")
        return ((SAME, SAME) if padding == "same" else (0, 0),) * axes
    sides = []
    for axis in _repeated("padding", padding, axes):
        before, after = [_integer("padding", zeros) for zeros in _repeated("an axis of padding", axis, 2)]
        if before < 0 or after < 0:
            raise ArgumentValueError(f"padding must not be negative, got {padding}")
        sides.append((before, after))
    return tuple(sides)


def _repeated(name: str, value: object, count: int) -> Sequence[object]:
    """`count` values, of which one may stand for all."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(values) not in (1, count):
        raise ArgumentValueError(f"{name} must be one value{f' or {count}' if count > 1 else ''}, got {value}")
    return values * (count // len(values))


def _integer(name: str, value: object) -> int:
    if type(value) is int:
        return value
    fractional = isinstance(value, Tensor) and value.is_floating_point()  # every tensor has __index__
    if fractional or isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise ArgumentTypeError(f"{name} must be made of integers, got {value!r}")
    return int(value)
