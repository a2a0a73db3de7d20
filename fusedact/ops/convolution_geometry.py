"""A convolution's arguments, and the sizes of its result, for any number of spatial axes. Dynamo traces all of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, cast

import torch
from torch import Tensor

from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ops.base import untraced

SAME = -1  # a padding that follows from the input's size

Sides = tuple[int, int]  # the zeros before and after one axis


class ConvolutionGeometry(NamedTuple):
    """Each tuple has one item for each spatial axis."""

    stride: tuple[int, ...]
    sides: tuple[Sides, ...]
    dilation: tuple[int, ...]
    groups: int  # 0 stands for one group for each channel of the input
    output_padding: tuple[int, ...]  # zeros unless the convolution is transposed

    @property
    def pads_to_same(self) -> bool:
        return (SAME, SAME) in self.sides

    def padding(self, input: Sequence[int], weight: Sequence[int]) -> Sequence[Sides]:
        """The zeros around each axis. A transposed convolution crops its output by as much."""
        if not self.pads_to_same:
            return self.sides
        padding, sizes = [], untraced(input)[-len(self.stride) :]
        for size, extent, stride in zip(sizes, self.extents(untraced(weight)), self.stride):
            total = cast(int, torch.sym_max(extent - 1 - (size - 1) % stride, 0))  # or a SymInt, while tracing
            padding.append((total // 2, total - total // 2))
        return padding

    def symmetric_padding(self, input: Sequence[int], weight: Sequence[int]) -> tuple[list[int], list[int] | None]:
        """The padding that a vendor's kernel can do, and F.pad's argument for the rest."""
        sides = self.padding(input, weight)
        if all([before == after for before, after in sides]):  # noqa: C419
            return [before for before, _ in sides], None
        common = [min(before, after) for before, after in sides]
        return common, [zeros - both for axis, both in zip(sides[::-1], common[::-1]) for zeros in axis]

    def traced_padding(self, input: Sequence[Any], weight: Sequence[int]) -> list[Any]:
        """F.pad's argument for "same" under torch.jit.trace, where sizes are tensors and the trace must follow them."""
        axes = zip(input[-len(self.stride) :], self.extents(untraced(weight)), self.stride)
        totals = [(extent - 1 - (size - 1) % stride).clamp(min=0) for size, extent, stride in axes]
        return [zeros for total in reversed(totals) for zeros in (total // 2, total - total // 2)]

    def extents(self, weight: Sequence[int]) -> list[int]:
        """The sizes of the dilated kernel."""
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(weight[2:], self.dilation)]

    @property
    def suits_onednn(self) -> bool:
        """It takes no output padding that reaches the stride."""
        return all([extra < step for extra, step in zip(self.output_padding, self.stride)])  # noqa: C419

    def overruns(self, weight: Sequence[int], padding: Sequence[int]) -> bool:
        """Whether a CPU must apply the stride apart from the filter, or oneDNN could write past its workspace.

        Its weight gradient does so for a strided 1x1 filter in channels_last, where the input has less than one block
        of channels, or the output has if the convolution is transposed. Volumes take another kernel.
        https://github.com/uxlfoundation/oneDNN/issues/6035
        """
        is_strided_1x1 = tuple(weight[2:]) in ((1,), (1, 1)) and max(self.stride) > 1 and not any(padding)
        return is_strided_1x1 and weight[1] < 16 and self.suits_onednn


def parse(given: Mapping[str, object], axes: int) -> ConvolutionGeometry:
    """From the arguments of PyTorch's functions, by name."""

    def integers(name: str) -> tuple[int, ...]:
        return tuple([_integer(name, value) for value in _repeated(name, given.get(name, 0), axes)])

    output_padding = integers("output_padding")
    if min(output_padding) < 0:
        raise ArgumentValueError(f"output_padding must not be negative, got {given['output_padding']}")
    sides, groups = _sides(given["padding"], axes), _integer("groups", given["groups"])
    return ConvolutionGeometry(integers("stride"), sides, integers("dilation"), groups, output_padding)


def is_by_side(padding: object) -> bool:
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
