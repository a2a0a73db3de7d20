"""What the convolution kernels share: a sliding window's geometry, and reading an image through its padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedact.triton_kernels.language import jit, tl
from fusedact.triton_kernels.layout import Layout
from fusedact.triton_kernels.tile import multiple


class Window(NamedTuple):
    """Each field is (vertical, horizontal). The padding after the image follows from the output's size."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    def points(self, input: Layout, output: Layout) -> Layout | None:
        """The view of `input` that a 1x1 filter reads, or None if it also reads padding."""
        sizes = zip(input.shape[-2:], output.shape[-2:], self.stride)
        if any(self.padding) or any((out - 1) * stride >= size for size, out, stride in sizes):
            return None
        strides = [a * b for a, b in zip(input.strides[-2:], self.stride)]
        return input._replace(shape=(*input.shape[:-2], *output.shape[-2:]), strides=(*input.strides[:-2], *strides))


class Stencil(NamedTuple):
    """Which inputs make a strip. Forward and the input's gradient differ only in this."""

    advance: int  # input rows from one strip to the next
    terms: Sequence[Sequence[int | None]]  # [row of the strip][filter row]: the input row, from the strip's start
    columns: tuple[int, int, int, int]  # a, b, c, d: output column x and filter column t read (a x + b t + c) / d
    fan_out: int  # output channels that read one input channel
    fan_in: int  # input channels that one output channel sums

    @staticmethod
    def forward(window: Window, height: int, strip: int, multiplier: int) -> Stencil:
        """For filters of this height."""
        (stride_h, stride_w), (top, left), (dilation_h, dilation_w) = window
        terms = [[i * stride_h + tap * dilation_h - top for tap in range(height)] for i in range(strip)]
        return Stencil(strip * stride_h, terms, (stride_w, dilation_w, -left, 1), multiplier, 1)

    @staticmethod
    def backward(window: Window, height: int, strip: int, multiplier: int) -> Stencil:
        """The input's gradient as a gather from dz, where a scatter would need atomics."""
        (stride_h, stride_w), (top, left), (dilation_h, dilation_w) = window
        advance = max(1, strip // stride_h)
        reach = [[i + top - tap * dilation_h for tap in range(height)] for i in range(advance * stride_h)]
        terms = [[None if row % stride_h else row // stride_h for row in rows] for rows in reach]
        return Stencil(advance, terms, (1, -dilation_w, left, stride_w), 1, multiplier)


class Image(NamedTuple):
    height: Any
    width: Any
    stride_n: Any
    stride_c: Any
    stride_h: Any
    stride_w: Any
    unit: Any  # divides every stride but the channels'


def image_of(layout: Layout) -> Image:
    stride_n, stride_c, stride_h, stride_w = layout.expand((1, *layout.shape)).strides[-4:]
    unit = layout.vector(stride_n, stride_h, stride_w) if stride_c == 1 else 1
    return Image(layout.shape[-2], layout.shape[-1], stride_n, stride_c, stride_h, stride_w, tl.constexpr(unit))


def output_dims(layout: Layout) -> tuple[list[int], int, int, int]:
    """The batch dimension, if there is one, and those of the channels, the height and the width."""
    channel = len(layout.shape) - 3
    return list(range(channel)), channel, channel + 1, channel + 2


def is_channels_last(layout: Layout) -> bool:
    return layout.strides[-3] == 1 and layout.shape[-3] > 1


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
