"""Depthwise convolution and both its gradients, for contiguous sequences without a stride.

A window that is shifted by a tap is not aligned, so it cannot be loaded as a vector. Here a thread loads the aligned
vectors that its windows overlap, and takes them apart into *phases*: phase p holds element p of every vector. A tap
then only picks a register. Each program works on one channel, and a tile is the batch by the length.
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
from fusedact.triton_kernels.common.epilogue import Program, finish
from fusedact.triton_kernels.common.launch import Launch, cdiv, index_type
from fusedact.triton_kernels.common.render import offset_type
from fusedact.triton_kernels.common.sums import plan_total
from fusedact.triton_kernels.common.tile import Tile, View, multiple, pointers, view_of
from fusedact.triton_kernels.common.tiling import PROGRAMS, sequence_tile
from fusedact.triton_kernels.convolution.window import Stencil, Window, summed_in_parts

MOST_TAPS, MOST_VECTORS = 32, 10  # that fit in a thread's registers


@dataclass(frozen=True)
class TapOffsets:
    """What one vector of the output reads."""

    phases: int  # the elements of a vector
    shifts: tuple[int, ...]  # the start of each vector to load, from the start of the output's
    terms: tuple[tuple[int, ...], ...]  # [tap][phase of the output]: which of the loaded phases it multiplies


def pick_offsets(input: Layout, weight: Layout, window: Window, stencil: Stencil, output: Layout) -> TapOffsets | None:
    """Where these kernels apply. For the input's gradient, `input` is dz."""
    columns, taps, phases = stencil.columns, weight.shape[-1], input.vector()
    contiguous = all(layout.strides[-1] == 1 and layout.shape[-1] > 1 for layout in (input, output))
    one_to_one = columns.stride == columns.spacing == stencil.fan_in == stencil.fan_out == 1
    if len(window.stride) > 1 or not contiguous or not one_to_one:
        return None
    reads = [[columns.start + tap * columns.dilation + phase for phase in range(phases)] for tap in range(taps)]
    vectors = sorted({position // phases for row in reads for position in row})
    if taps > MOST_TAPS or len(vectors) > MOST_VECTORS:
        return None
    terms = tuple(tuple(vectors.index(each // phases) * phases + each % phases for each in row) for row in reads)
    return TapOffsets(phases, tuple(vector * phases for vector in vectors), terms)


@jit
def _load_phases(
    ptr: tl.tensor, view: View, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, PHASES: tl.constexpr
) -> tl.tuple:
    return _split(tl.load(pointers(ptr, view, rows, cols), mask, 0.0).to(tl.float32), PHASES)


@jit
def _split(tile: tl.tensor, PHASES: tl.constexpr) -> tl.tuple:
    """Up to eight phases. No data moves, since a thread holds whole vectors."""
    phases: tl.tuple = (tile,)
    for bit in tl.static_range(3):
        if PHASES >> bit > 1:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for i in tl.static_range(len(phases)):
                even, odd = phases[i].reshape(tile.shape[0], tile.shape[1] >> (bit + 1), 2).split()
                evens, odds = evens + (even,), odds + (odd,)
            phases = evens + odds
    return phases


@jit
def _join(phases: tl.tuple) -> tl.tensor:
    for _ in tl.static_range(3):
        if len(phases) > 1:
            pairs: tl.tuple = ()
            for i in tl.static_range(len(phases) // 2):
                pairs = pairs + (tl.interleave(phases[i], phases[i + len(phases) // 2]),)
            phases = pairs
    return phases[0]


@jit
def _load_windows(
    ptr: tl.tensor,
    view: View,
    rows: tl.tensor,
    row_mask: tl.tensor,
    cols: tl.tensor,
    length: tl.tensor,
    OFFSETS: tl.constexpr,
) -> tl.tuple:
    loaded: tl.tuple = ()
    for i in tl.static_range(len(OFFSETS.shifts)):
        shifted = cols + OFFSETS.shifts[i]
        mask = row_mask[:, None] & ((shifted >= 0) & (shifted < length))[None, :]
        loaded = loaded + _load_phases(ptr, view, rows, shifted, mask, OFFSETS.phases)
    return loaded


@jit
def sequence_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    x_view: View,
    stride_channel: tl.tensor,
    stride_tap: tl.tensor,
    shape: tl.tuple,
    x_length: tl.tensor,
    UNIT: tl.constexpr,
    X_UNIT: tl.constexpr,
    OFFSETS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`shape` is the output's. UNIT divides the output's length, and X_UNIT the input's."""
    x_ptr, w_ptr = inputs
    batch, channels, length = shape
    pid, tiles_n = tl.program_id(0).to(INDEX), tl.cdiv(length, BLOCK_N)
    pid_m, channel, pid_n = pid // tiles_n // channels, pid // tiles_n % channels, pid % tiles_n
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, mask_m = offs_m * channels + channel, offs_m < batch
    x = _load_windows(x_ptr, x_view, rows, mask_m, offs_n, multiple(x_length, X_UNIT), OFFSETS)

    PHASES: tl.constexpr = OFFSETS.phases
    accs: tl.tuple = ()
    for _ in tl.static_range(PHASES):
        accs = accs + (tl.zeros(x[0].shape, tl.float32),)
    for tap in tl.static_range(len(OFFSETS.terms)):
        weight = tl.load(w_ptr + channel * stride_channel + tap * stride_tap).to(tl.float32)
        updated: tl.tuple = ()
        for phase in tl.static_range(PHASES):
            updated = updated + (accs[phase] + x[OFFSETS.terms[tap][phase]] * weight,)
        accs = updated
    tile = Tile(rows, offs_n, mask_m, offs_n < multiple(length, UNIT), pid_m, pid_n, ())
    finish((_join(accs),), tile, outputs, operands, sums, program)


@jit
def sequence_weight_kernel(
    dz_ptr: tl.tensor,
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    dz_view: View,
    x_view: View,
    shape: tl.tuple,
    x_length: tl.tensor,
    UNIT: tl.constexpr,
    X_UNIT: tl.constexpr,
    OFFSETS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`shape` is dz's. Grid axis 0 is the channel, and axis 1 shares out that channel's tiles."""
    batch, channels, length = shape
    TAPS: tl.constexpr = len(OFFSETS.terms)
    PHASES: tl.constexpr = OFFSETS.phases
    channel, tiles_n = tl.program_id(0).to(INDEX), tl.cdiv(length, BLOCK_N)
    accs: tl.tuple = ()
    for _ in tl.static_range(TAPS):
        accs = accs + (tl.zeros((BLOCK_M, BLOCK_N // PHASES), tl.float32),)
    for tile in range(tl.program_id(1), tl.cdiv(batch, BLOCK_M) * tiles_n, tl.num_programs(1)):
        offs_m = (tile // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M)).to(INDEX)
        first_n = (tile % tiles_n).to(INDEX) * BLOCK_N
        offs_n, starts = first_n + tl.arange(0, BLOCK_N), first_n + tl.arange(0, BLOCK_N // PHASES)[None, :] * PHASES
        rows, mask_m = offs_m * channels + channel, offs_m < batch
        mask = mask_m[:, None] & (offs_n < multiple(length, UNIT))[None, :]
        dz = _load_phases(dz_ptr, dz_view, rows, offs_n, mask, PHASES)
        x = _load_windows(x_ptr, x_view, rows, mask_m, offs_n, multiple(x_length, X_UNIT), OFFSETS)
        updated: tl.tuple = ()
        for tap in tl.static_range(TAPS):
            acc = accs[tap]
            for phase in tl.static_range(PHASES):
                # A masked element of dz would turn an infinite input into NaN.
                acc = tl.where(starts + phase < length, acc + dz[phase] * x[OFFSETS.terms[tap][phase]], acc)
            updated = updated + (acc,)
        accs = updated

    for tap in tl.static_range(TAPS):
        tl.store(partials_ptr + (tl.program_id(1) * channels + channel) * TAPS + tap, tl.sum(accs[tap]))


def _sequences(window: Window, *layouts: Layout) -> list[Layout]:
    """Each as (batch, channels, length)."""
    return [window.images(layout).permute(0, 1, 3) for layout in layouts]


def plan_sequence(
    input: Layout, weight: Layout, window: Window, offsets: TapOffsets, epilogue: EpilogueGraph
) -> Kernel:
    dims = window.dims(epilogue.output)
    input, output = _sequences(window, input, epilogue.output)
    batch, channels, length = output.shape
    block_m, block_n = sequence_tile(batch, length, offsets.phases, vectors=2)
    binding = Binding(epilogue, [*dims.batch, dims.channel], dims.spatial)
    launch = Launch(
        sequence_kernel,
        (cdiv(batch, block_m) * channels * cdiv(length, block_n),),
        binding.program,
        view_of(input, [0, 1], [2]),
        weight.strides[0],
        weight.strides[-1],
        output.shape,
        input.shape[-1],
        UNIT=input.vector(length),
        X_UNIT=input.vector(input.shape[-1]),
        OFFSETS=offsets,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=offset_type(epilogue, input, weight),
        num_warps=4,
        num_stages=1,
    )
    return binding.bind(f"sequence kernel, tiles of {block_m}x{block_n}", launch)


def plan_sequence_weight(
    dz: Layout, input: Layout, window: Window, offsets: TapOffsets, d_weight: Layout
) -> Callable[[Tensor, Tensor], Tensor]:
    dz, input = _sequences(window, dz, input)
    batch, channels, length = dz.shape
    block_m, block_n = sequence_tile(batch, length, offsets.phases, vectors=1)
    tiles = cdiv(batch, block_m) * cdiv(length, block_n)
    shares = min(cdiv(PROGRAMS, channels), cdiv(tiles, 8))  # fewer tiles would not repay a program's final sums
    partials = Layout.dense((shares, *d_weight.shape), torch.float32)
    total = plan_total(partials, d_weight)
    launch = Launch(
        sequence_weight_kernel,
        (channels, shares),
        view_of(dz, [0, 1], [2]),
        view_of(input, [0, 1], [2]),
        dz.shape,
        input.shape[-1],
        UNIT=input.vector(length),
        X_UNIT=input.vector(input.shape[-1]),
        OFFSETS=offsets,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=index_type(dz.span, input.span, partials.numel),
        num_warps=4,
        num_stages=1,
    )
    return summed_in_parts(launch, partials, total)
