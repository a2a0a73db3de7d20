"""Depthwise convolution and its input's gradient, computed directly: there is too little arithmetic for tensor cores.

A program computes a strip of output rows, and loads each input row once for all the rows of the strip that it reaches.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Binding, Kernel
from fusedact.triton_kernels.common.epilogue import Program, finish
from fusedact.triton_kernels.common.launch import Launch, cdiv
from fusedact.triton_kernels.common.render import offset_type
from fusedact.triton_kernels.common.tile import Tile, multiple, remainder
from fusedact.triton_kernels.common.tiling import STRIP, depthwise_tile
from fusedact.triton_kernels.convolution.sequence import pick_offsets, plan_sequence
from fusedact.triton_kernels.convolution.sliding import pick_slide, plan_sliding
from fusedact.triton_kernels.convolution.window import (
    Image,
    Stencil,
    Window,
    gather,
    image_of,
    is_channels_last,
    on_copied_weight,
)

# Where they lie, a thread's filters take four times as many loads as its pixels. From this many outputs on, that
# costs more than a launch that copies the filters with their channels contiguous. Filters over five rows tall are
# always copied, because gathering them would spill.
REPACK_FROM = 2**20


class FilterStrides(NamedTuple):
    channel: int
    row: int
    col: int
    unit: tl.constexpr  # divides the last two


@jit
def depthwise_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    image: Image,
    w_strides: FilterStrides,
    shape: tl.tuple,
    UNIT: tl.constexpr,
    FILTER_H: tl.constexpr,
    FILTER_W: tl.constexpr,
    ADVANCE: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    FAN_IN: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNROLL: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A tile's columns are the contiguous axis, channels or width. Its rows are the batch, strips and the other."""
    x_ptr, w_ptr = inputs
    batch, channels, height, width = shape
    strips = tl.cdiv(height, len(TERMS))
    if CHANNELS_LAST:
        across, N = width, multiple(channels, UNIT)
    else:
        across, N = channels, multiple(width, UNIT)
    pid = tl.program_id(0).to(INDEX)
    pid_m, pid_n = pid // tl.cdiv(N, BLOCK_N), pid % tl.cdiv(N, BLOCK_N)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    n = offs_m // (strips * across)
    mask_m, mask_n = n < batch, offs_n < N
    if CHANNELS_LAST:
        strip, x = remainder(offs_m // width, strips), remainder(offs_m, width)
        channel, channel_mask, col = offs_n[None, :], mask_n[None, :], x[:, None]
        first_row, row_step = (n * height + strip * len(TERMS)) * width + x, width
    else:
        strip, c = remainder(offs_m, strips), remainder(offs_m // strips, channels)
        channel, channel_mask, col = c[:, None], mask_m[:, None], offs_n[None, :]
        first_row, row_step = (n * channels + c) * height + strip * len(TERMS), 1

    accs: tl.tuple = ()
    for _ in tl.static_range(len(TERMS)):
        accs = accs + (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),)
    for step in tl.range(FAN_IN * FILTER_W, loop_unroll_factor=UNROLL):
        tap = step % FILTER_W
        source = channel
        if FAN_IN > 1:
            source = channel * FAN_IN + step // FILTER_W
        source_col = col * COLUMNS.stride + tap * COLUMNS.dilation + COLUMNS.start
        mask = mask_m[:, None] & mask_n[None, :] & (source_col % COLUMNS.spacing == 0)
        column_ptr = w_ptr + source * w_strides.channel + tap * multiple(w_strides.col, w_strides.unit)
        weights: tl.tuple = ()
        pixels: tl.tuple = ()
        for i in tl.static_range(FILTER_H):
            weight = tl.load(column_ptr + i * multiple(w_strides.row, w_strides.unit), channel_mask)
            weights = weights + (weight.to(tl.float32),)
        for i in tl.static_range(len(ROWS)):
            row = strip[:, None] * ADVANCE + ROWS[i]
            pixel = gather(x_ptr, image, n[:, None], source // FAN_OUT, row, source_col // COLUMNS.spacing, mask)
            pixels = pixels + (pixel.to(tl.float32),)
        updated: tl.tuple = ()
        for i in tl.static_range(len(TERMS)):
            acc = accs[i]
            for j in tl.static_range(FILTER_H):
                if TERMS[i][j] >= 0:
                    acc += pixels[TERMS[i][j]] * weights[j]
            updated = updated + (acc,)
        accs = updated

    for i in tl.static_range(len(TERMS)):
        tile = Tile(
            first_row + i * row_step, offs_n, mask_m & (strip * len(TERMS) + i < height), mask_n, pid_m, pid_n, ()
        )
        finish((accs[i],), tile, outputs, operands, sums, program)


def plan_depthwise(
    input: Layout, weight: Layout, window: Window, epilogue: EpilogueGraph, *, general: bool = False
) -> Kernel:
    """Along one axis or two. With `general`, on the kernel that takes every layout, even where another one applies."""
    stencil, row_stride = _stencil(Stencil.forward, input, weight, window), window.planar.stride[0]
    if not general and (slide := pick_slide(input, weight, window, epilogue.output)):
        return plan_sliding(input, weight, window, stencil(cdiv(slide.rows, row_stride)), epilogue, slide)
    if not general and (offsets := pick_offsets(input, weight, window, stencil(1), epilogue.output)):
        return plan_sequence(input, weight, window, offsets, epilogue)
    # At a large stride, output rows share few input rows.
    return _plan(input, weight, window, stencil(_strip(window) if row_stride <= 2 else 1), epilogue)


def plan_input_gradient(
    dz: Layout, weight: Layout, window: Window, d_input: Layout, *, general: bool = False
) -> Callable[[Tensor, Tensor], Tensor]:
    stencil, store = _stencil(Stencil.backward, d_input, weight, window), EpilogueGraph.plain(d_input)
    if not general and (slide := pick_slide(dz, weight, window, d_input)):
        kernel = plan_sliding(dz, weight, window, stencil(slide.rows), store, slide)
    elif not general and (offsets := pick_offsets(dz, weight, window, stencil(1), d_input)):
        kernel = plan_sequence(dz, weight, window, offsets, store)
    else:
        kernel = _plan(dz, weight, window, stencil(_strip(window)), store)
    return lambda dz, weight: kernel((dz, weight), ())[0]


def _stencil(
    direction: Callable[..., Stencil], input: Layout, weight: Layout, window: Window
) -> Callable[[int], Stencil]:
    """As a function of a strip's rows."""
    filters, _, height, _ = window.images(weight).shape
    return partial(direction, window, height, multiplier=filters // window.images(input).shape[1])


def _strip(window: Window) -> int:
    """A sequence has only one row."""
    return STRIP if len(window.stride) == 2 else 1


def _plan(input: Layout, filters: Layout, window: Window, stencil: Stencil, epilogue: EpilogueGraph) -> Kernel:
    input, weight, output = map(window.images, (input, filters, epilogue.output))
    batch, channels, height, width = output.shape
    # A transposed sequence has a contiguous result. Each tap reads the input again, so its loads come first.
    channels_last = is_channels_last(input) or is_channels_last(output)
    repacks = channels_last and (output.numel >= REPACK_FROM or weight.shape[2] > 5) and weight.strides[0] != 1
    if repacks:
        filters = Layout.dense(filters.shape, filters.dtype, [*range(1, len(filters.shape)), 0])
        weight = window.images(filters)
    N, across = (channels, width) if channels_last else (width, channels)
    M = batch * cdiv(height, len(stencil.terms)) * across
    vectorized = is_channels_last(input) and input.vectorizes and stencil.fan_in * stencil.fan_out == 1
    block_m, block_n = depthwise_tile(M, N, input.vector(N) if vectorized else 2, len(stencil.terms))
    rows = sorted({row for terms in stencil.terms for row in terms if row is not None})
    dims = window.dims(epilogue.output)
    col_dim = dims.channel if channels_last else dims.spatial[-1]
    stride_c, _, stride_h, stride_w = weight.strides
    binding = Binding(epilogue, [dim for dim in range(len(epilogue.output.shape)) if dim != col_dim], [col_dim])
    launch = Launch(
        depthwise_kernel,
        (cdiv(M, block_m) * cdiv(N, block_n),),
        binding.program,
        image_of(input),
        FilterStrides(stride_c, stride_h, stride_w, tl.constexpr(weight.vector(stride_h, stride_w))),
        output.shape,
        UNIT=math.gcd(N, 8),
        FILTER_H=weight.shape[2],
        FILTER_W=weight.shape[3],
        ADVANCE=stencil.advance,
        ROWS=tuple(rows),
        TERMS=tuple(tuple(-1 if row is None else rows.index(row) for row in terms) for terms in stencil.terms),
        COLUMNS=stencil.columns,
        FAN_OUT=stencil.fan_out,
        FAN_IN=stencil.fan_in,
        CHANNELS_LAST=channels_last,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        UNROLL=weight.shape[3] if len(rows) * weight.shape[3] <= 18 else 1,
        INDEX=offset_type(epilogue, input, weight),
        num_warps=4,
        num_stages=1,
    )
    binding.bind(f"depthwise kernel, tiles of {block_m}x{block_n}", launch)
    return on_copied_weight(binding, filters) if repacks else binding
