"""What the convolution kernels share: a sliding window's geometry, and reading an image through its padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Kernel, Prepared
from fusedact.triton_kernels.common.launch import Launch
from fusedact.triton_kernels.common.tile import multiple


class Dims(NamedTuple):
    """A tensor's dimensions by their parts in a convolution."""

    batch: list[int]  # empty for an unbatched tensor
    channel: int
    spatial: list[int]


# What a kernel knows at compile time is a dataclass, because Triton takes a tuple apart into run-time arguments.
@dataclass(frozen=True)
class WindowAxis:
    stride: int
    padding: int
    dilation: int


class Window(NamedTuple):
    """Each field has an item for each spatial axis. The padding after an axis follows from the output's size."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def dims(self, layout: Layout) -> Dims:
        rank = len(layout.shape)
        channel = rank - 1 - len(self.stride)
        return Dims(list(range(channel)), channel, list(range(channel + 1, rank)))

    def images(self, layout: Layout) -> Layout:
        """The same memory as (batch, channels, height, width), which is what kernels see. A sequence is one row."""
        batch, channel, spatial = self.dims(layout)
        return layout.permute(batch[0] if batch else None, channel, *[None, *spatial][-2:])

    @property
    def planar(self) -> Window:
        """The window over `images`."""
        return Window((1, *self.stride)[-2:], (0, *self.padding)[-2:], (1, *self.dilation)[-2:])

    @property
    def vertical(self) -> WindowAxis:
        return WindowAxis(*(height for height, _ in self.planar))

    @property
    def horizontal(self) -> WindowAxis:
        return WindowAxis(*(width for _, width in self.planar))

    def points(self, input: Layout, output: Layout) -> Layout | None:
        """The view of `input` that a 1x1 filter reads, or None if it also reads padding."""
        shape, strides = list(input.shape), list(input.strides)
        for dim, stride, padding in zip(self.dims(input).spatial, self.stride, self.padding):
            if padding or (output.shape[dim] - 1) * stride >= shape[dim]:
                return None
            shape[dim], strides[dim] = output.shape[dim], strides[dim] * stride
        return input._replace(shape=tuple(shape), strides=tuple(strides))


@dataclass(frozen=True)
class Columns:
    """Output column x and filter column t read input column (x * stride + t * dilation + start) / spacing, if whole."""

    stride: int
    dilation: int
    start: int
    spacing: int = 1


class Stencil(NamedTuple):
    """Which inputs make a strip. Forward and the input's gradient differ only in this."""

    advance: int  # input rows from one strip to the next
    terms: Sequence[Sequence[int | None]]  # [row of the strip][filter row]: the input row, from the strip's start
    columns: Columns
    fan_out: int  # output channels that read one input channel
    fan_in: int  # input channels that one output channel sums

    @staticmethod
    def forward(window: Window, height: int, strip: int, multiplier: int) -> Stencil:
        """For filters of this height."""
        (stride_h, stride_w), (top, left), (dilation_h, dilation_w) = window.planar
        terms = [[i * stride_h + tap * dilation_h - top for tap in range(height)] for i in range(strip)]
        return Stencil(strip * stride_h, terms, Columns(stride_w, dilation_w, -left), multiplier, 1)

    @staticmethod
    def backward(window: Window, height: int, strip: int, multiplier: int) -> Stencil:
        """The input's gradient as a gather from dz, where a scatter would need atomics."""
        (stride_h, stride_w), (top, left), (dilation_h, dilation_w) = window.planar
        advance = max(1, strip // stride_h)
        reads = [[i + top - tap * dilation_h for tap in range(height)] for i in range(advance * stride_h)]
        terms = [[None if row % stride_h else row // stride_h for row in rows] for rows in reads]
        return Stencil(advance, terms, Columns(1, -dilation_w, left, spacing=stride_w), 1, multiplier)


class Image(NamedTuple):
    height: int
    width: int
    stride_n: int
    stride_c: int
    stride_h: int
    stride_w: int
    unit: tl.constexpr  # divides every stride but the channels'


def image_of(images: Layout) -> Image:
    _, _, height, width = images.shape
    stride_n, stride_c, stride_h, stride_w = images.expand(images.shape).strides  # 0 along an axis of size 1
    unit = images.vector(stride_n, stride_h, stride_w) if stride_c == 1 else 1
    return Image(height, width, stride_n, stride_c, stride_h, stride_w, tl.constexpr(unit))


def is_channels_last(layout: Layout, channel: int = 1) -> bool:
    return layout.strides[channel] == 1 and layout.shape[channel] > 1


def on_copied_weight(kernel: Kernel, layout: Layout) -> Kernel:
    """For a kernel that was planned for a weight of this layout, and not for the caller's."""
    return Prepared(kernel, lambda input, weight: (input, layout.empty(weight.device).copy_(weight)))


def summed_in_parts(launch: Launch, partials: Layout, total: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """A weight's gradient, of which `launch` writes the partial sums."""

    def run(dz: Tensor, input: Tensor) -> Tensor:
        sums = partials.empty(dz.device)
        launch(dz.device, dz, input, sums)
        return total(sums)

    return run


@jit
def along(vector: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`vector` laid along this axis of a tile."""
    return tl.expand_dims(vector, 1 - AXIS)


@jit
def gather(
    ptr: tl.tensor, image: Image, n: tl.tensor, channel: tl.tensor, row: tl.tensor, col: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The image at these coordinates, which broadcast to a tile, and zero outside it."""
    pixel = n * multiple(image.stride_n, image.unit)
    pixel = pixel + row * multiple(image.stride_h, image.unit) + col * multiple(image.stride_w, image.unit)
    inside = (row >= 0) & (row < image.height) & (col >= 0) & (col < image.width)
    return tl.load(ptr + (pixel + channel * image.stride_c), mask & inside, 0.0)
