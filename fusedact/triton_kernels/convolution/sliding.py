"""Depthwise convolution and both its gradients, for channels_last images and filters that fit in registers.

A thread keeps a few channels of one column, and slides down it. It loads each input row once, a step ahead of its use,
and holds the filter and the output rows that are still unfinished.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Binding, Kernel
from fusedact.triton_kernels.common.epilogue import Program, evaluate, read
from fusedact.triton_kernels.common.launch import Launch, cdiv, index_type
from fusedact.triton_kernels.common.render import offset_type
from fusedact.triton_kernels.common.sums import plan_total
from fusedact.triton_kernels.common.tile import Tile, View, column_slice, multiple, pointers, remainder, view_of
from fusedact.triton_kernels.common.tiling import PROGRAMS, Slide, chunk_strips, sliding_tile
from fusedact.triton_kernels.convolution.window import (
    Columns,
    Image,
    Stencil,
    Window,
    gather,
    image_of,
    is_channels_last,
    summed_in_parts,
)


@dataclass(frozen=True)
class Schedule:
    """Step s loads the input rows from `first + s * advance`, which finishes strip s of the output."""

    first: int
    advance: int
    strip: int  # output rows
    lag: int  # the steps before its own that add to a strip
    top: int  # the step that loads the image's first row
    taps: tuple[tuple[int, ...], ...]  # [loaded row][unfinished output row]: the filter row that joins them, or -1
    columns: Columns

    @staticmethod
    def of(stencil: Stencil) -> Schedule:
        rows = [row for terms in stencil.terms for row in terms if row is not None]
        first, strips = max(rows) + 1 - stencil.advance, (max(rows) - min(rows)) // stencil.advance + 1
        unfinished = [(k * stencil.advance, list(terms)) for k in range(strips) for terms in stencil.terms]
        taps = tuple(
            tuple(terms.index(row - shift) if row - shift in terms else -1 for shift, terms in unfinished)
            for row in range(first, first + stencil.advance)
        )
        return Schedule(
            first, stencil.advance, len(stencil.terms), strips - 1, -first // stencil.advance, taps, stencil.columns
        )


@jit
def _load_rows(
    ptr: tl.tensor,
    image: Image,
    place: tl.tuple,
    step: tl.tensor,
    wanted: tl.tensor,
    SCHEDULE: tl.constexpr,
    FILTER_W: tl.constexpr,
) -> tl.tuple:
    """What `step` reads, by row and then by filter column."""
    n, channel, x, mask = place
    pixels: tl.tuple = ()
    ADVANCE: tl.constexpr = SCHEDULE.advance
    COLUMNS: tl.constexpr = SCHEDULE.columns
    for i in tl.static_range(ADVANCE):
        row = SCHEDULE.first + step * ADVANCE + i
        for tap in tl.static_range(FILTER_W):
            col = x * COLUMNS.stride + tap * COLUMNS.dilation + COLUMNS.start
            reads = mask & (col % COLUMNS.spacing == 0) & wanted
            pixels = pixels + (gather(ptr, image, n, channel, row, col // COLUMNS.spacing, reads),)
    return pixels


@jit
def _steps(chunk: tl.tensor, strips: tl.tensor, height: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tuple:
    """The first step that adds to this chunk of strips, its first strip, and its end."""
    first = chunk * strips
    start = tl.minimum(first, tl.maximum(first - SCHEDULE.lag, SCHEDULE.top))
    return start, first, tl.minimum(first + strips, tl.cdiv(height, SCHEDULE.strip))


@jit
def _load_filters(ptr: tl.tensor, view: View, channels: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """A row of float32 for each tap. They are loaded as one block, since a filter's taps are what lies together."""
    COUNT: tl.constexpr = 16 if TAPS <= 16 else 32
    taps = tl.arange(0, COUNT)
    block = tl.load(pointers(ptr, view, channels, taps), mask[:, None] & (taps < TAPS)[None, :])
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights = weights + (column_slice(block, tap, COUNT).reshape(channels.shape[0]).to(tl.float32)[None, :],)
    return weights


@jit
def sliding_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    image: Image,
    weight_view: View,
    shape: tl.tuple,
    strips: tl.tensor,
    UNIT: tl.constexpr,
    FILTER_H: tl.constexpr,
    FILTER_W: tl.constexpr,
    SCHEDULE: tl.constexpr,
    SAME_OPERANDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A tile is columns of the batch's images by channels. Grid axis 1 cuts the height into chunks of `strips`."""
    batch, channels, height, width = shape
    STRIP: tl.constexpr = SCHEDULE.strip
    LAG: tl.constexpr = SCHEDULE.lag
    pid = tl.program_id(0).to(INDEX)
    x_ptr, w_ptr = inputs
    pid_m, pid_n = pid // tl.cdiv(channels, BLOCK_N), pid % tl.cdiv(channels, BLOCK_N)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    n, x = offs_m // width, remainder(offs_m, width)
    mask_m, mask_n = n < batch, offs_n < multiple(channels, UNIT)
    place = n[:, None], offs_n[None, :], x[:, None], mask_m[:, None] & mask_n[None, :]
    start, first, end = _steps(tl.program_id(1).to(INDEX), strips, height, SCHEDULE)
    pixels = _load_rows(x_ptr, image, place, start, start < end, SCHEDULE, FILTER_W)
    weights = _load_filters(w_ptr, weight_view, offs_n, mask_n, FILTER_H * FILTER_W)
    if SAME_OPERANDS:
        values = read(operands, program, Tile(offs_m, offs_n, mask_m, mask_n, pid_m, pid_n, ()))

    zero = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    unfinished: tl.tuple = ()
    for _ in tl.static_range(LAG * STRIP):
        unfinished = unfinished + (zero,)
    for step in range(start, end):
        ahead = _load_rows(x_ptr, image, place, step + 1, step + 1 < end, SCHEDULE, FILTER_W)
        carried: tl.tuple = ()
        for i in tl.static_range((LAG + 1) * STRIP):
            acc = zero
            if i < len(unfinished):
                acc = unfinished[i]
            for j in tl.static_range(len(pixels)):
                if SCHEDULE.taps[j // FILTER_W][i] >= 0:
                    acc += pixels[j].to(tl.float32) * weights[SCHEDULE.taps[j // FILTER_W][i] * FILTER_W + j % FILTER_W]
            if i >= STRIP:
                carried = carried + (acc,)
            else:
                y = step * STRIP + i
                mask = mask_m & (step >= first) & (y < height)
                tile = Tile((n * height + y) * width + x, offs_n, mask, mask_n, pid_m, pid_n, ())
                if SAME_OPERANDS:
                    evaluate((acc,), tile, outputs, values, program)
                else:
                    evaluate((acc,), tile, outputs, read(operands, program, tile), program)
        unfinished, pixels = carried, ahead


@jit
def _load_strip(
    ptr: tl.tensor, image: Image, place: tl.tuple, strip: tl.tensor, wanted: tl.tensor, STRIP: tl.constexpr
) -> tl.tuple:
    n, channel, x, mask = place
    rows: tl.tuple = ()
    for i in tl.static_range(STRIP):
        rows = rows + (gather(ptr, image, n, channel, strip * STRIP + i, x, mask & wanted),)
    return rows


@jit
def sliding_weight_kernel(
    dz_ptr: tl.tensor,
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    dz_image: Image,
    x_image: Image,
    batch: tl.tensor,
    channels: tl.tensor,
    strips: tl.tensor,
    UNIT: tl.constexpr,
    FILTER_H: tl.constexpr,
    FILTER_W: tl.constexpr,
    SCHEDULE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Forward's walk, with the filter's and the output's parts exchanged. Grid axis 2 shares out the columns."""
    STRIP: tl.constexpr = SCHEDULE.strip
    LAG: tl.constexpr = SCHEDULE.lag
    ADVANCE: tl.constexpr = SCHEDULE.advance
    offs_n = tl.program_id(0).to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < multiple(channels, UNIT)
    start, first, end = _steps(tl.program_id(1).to(INDEX), strips, dz_image.height, SCHEDULE)
    end_row = tl.minimum(end * STRIP, dz_image.height)

    accs: tl.tuple = ()
    for _ in tl.static_range(FILTER_H * FILTER_W):
        accs = accs + (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),)
    for pid_m in range(tl.program_id(2), tl.cdiv(batch * dz_image.width, BLOCK_M), tl.num_programs(2)):
        offs_m = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(INDEX)[:, None]
        n = offs_m // dz_image.width
        place = n, offs_n[None, :], offs_m % dz_image.width, (n < batch) & mask_n[None, :]
        pixels = _load_rows(x_ptr, x_image, place, start, start < end, SCHEDULE, FILTER_W)
        dzs: tl.tuple = ()
        for k in tl.static_range(LAG + 1):
            dzs = dzs + _load_strip(dz_ptr, dz_image, place, start + k, (start + k >= first) & (start + k < end), STRIP)
        for step in range(start, end):
            ahead = _load_rows(x_ptr, x_image, place, step + 1, step + 1 < end, SCHEDULE, FILTER_W)
            fresh = _load_strip(dz_ptr, dz_image, place, step + LAG + 1, step + LAG + 1 < end, STRIP)
            updated: tl.tuple = ()
            for tap in tl.static_range(FILTER_H * FILTER_W):
                acc = accs[tap]
                for j in tl.static_range(ADVANCE):
                    for i in tl.static_range(len(dzs)):
                        if SCHEDULE.taps[j][i] == tap // FILTER_W:
                            term = pixels[j * FILTER_W + tap % FILTER_W].to(tl.float32) * dzs[i].to(tl.float32)
                            row = step * STRIP + i  # a masked row of dz would turn an infinite pixel into NaN
                            acc = tl.where((row >= first * STRIP) & (row < end_row), acc + term, acc)
                updated = updated + (acc,)
            accs, pixels, dzs = updated, ahead, dzs[STRIP:] + fresh

    stack = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(INDEX)
    for tap in tl.static_range(FILTER_H * FILTER_W):
        tl.store(partials_ptr + (stack * channels + offs_n) * (FILTER_H * FILTER_W) + tap, tl.sum(accs[tap], 0), mask_n)


def pick_slide(input: Layout, weight: Layout, window: Window, output: Layout) -> Slide | None:
    """The tile, where these kernels apply."""
    (input, weight, output), window = map(window.images, (input, weight, output)), window.planar
    channels, _, height, width = weight.shape
    taps = height * width
    if not (is_channels_last(input) and is_channels_last(output) and input.shape[1] == output.shape[1]):
        return None
    if taps > 25 or max(height, width) > 7 or max(*window.stride, window.dilation[0]) > 2:
        return None  # the filter and the unfinished rows would not fit in registers
    return sliding_tile(channels, taps)


def plan_sliding(
    input: Layout, weight: Layout, window: Window, stencil: Stencil, epilogue: EpilogueGraph, slide: Slide
) -> Kernel:
    dims = window.dims(epilogue.output)
    input, weight, output = map(window.images, (input, weight, epilogue.output))
    batch, channels, height, width = output.shape
    binding = Binding(epilogue, [*dims.batch, *dims.spatial], [dims.channel])
    tiles = cdiv(batch * width, slide.m) * cdiv(channels, slide.n)
    strips = chunk_strips(height, len(stencil.terms), tiles)
    launch = Launch(
        sliding_kernel,
        (tiles, cdiv(height, strips * len(stencil.terms))),
        binding.program,
        image_of(input),
        view_of(weight, [0], [2, 3]),
        output.shape,
        strips,
        UNIT=input.vector(channels),
        FILTER_H=weight.shape[2],
        FILTER_W=weight.shape[3],
        SCHEDULE=Schedule.of(stencil),
        SAME_OPERANDS=not any(view.rows for view in binding.program.operands),
        BLOCK_M=slide.m,
        BLOCK_N=slide.n,
        INDEX=offset_type(epilogue, input, weight),
        num_warps=4,
        num_stages=1,
    )
    return binding.bind(f"sliding depthwise kernel, tiles of {slide.m}x{slide.n}", launch)


def plan_sliding_weight(
    dz: Layout, input: Layout, window: Window, stencil: Stencil, d_weight: Layout, slide: Slide
) -> Callable[[Tensor, Tensor], Tensor]:
    dz, input, weight = map(window.images, (dz, input, d_weight))
    batch, channels, height, width = dz.shape
    tiles_m, tiles_n = cdiv(batch * width, slide.m), cdiv(channels, slide.n)
    strips = chunk_strips(height, len(stencil.terms), tiles_m * tiles_n)
    chunks = cdiv(height, strips * len(stencil.terms))
    shares = cdiv(tiles_m, cdiv(tiles_m * tiles_n * chunks, PROGRAMS))
    partials = Layout.dense((shares * chunks, *d_weight.shape), torch.float32)
    total = plan_total(partials, d_weight)
    launch = Launch(
        sliding_weight_kernel,
        (tiles_n, chunks, shares),
        image_of(dz),
        image_of(input),
        batch,
        channels,
        strips,
        UNIT=input.vector(channels),
        FILTER_H=weight.shape[2],
        FILTER_W=weight.shape[3],
        SCHEDULE=Schedule.of(stencil),
        BLOCK_M=slide.m,
        BLOCK_N=slide.n,
        INDEX=index_type(dz.span, input.span, partials.numel),
        num_warps=4,
        num_stages=1,
    )
    return summed_in_parts(launch, partials, total)
