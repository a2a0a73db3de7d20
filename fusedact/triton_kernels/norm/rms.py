"""RMSNorm's two kernels. A tile is whole rows, so each tensor is read once, and every sum has a fixed order."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Binding
from fusedact.triton_kernels.common.epilogue import Program, evaluate, finish, read, reduce
from fusedact.triton_kernels.common.launch import Launch, cdiv, power_of_two
from fusedact.triton_kernels.common.render import offset_type
from fusedact.triton_kernels.common.sums import summed_axis
from fusedact.triton_kernels.common.tile import Tile, View, load, multiple, store, tile_mask, view_of
from fusedact.triton_kernels.common.tiling import WIDE_SUMMING_PROGRAMS

# Backward holds four values for each element. With 16 elements that fits the 128 registers of a thread in 16 warps.
_PER_WARP, _FEWEST_WARPS, _MOST_WARPS = 16 * 32, 4, 16
WIDEST_ROW = _PER_WARP * _MOST_WARPS


@jit
def _rows(
    block: tl.tensor, M: tl.tensor, N: tl.tensor, N_UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> Tile:
    rows, cols = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N).to(block.dtype)
    return Tile(rows, cols, rows < M, cols < multiple(N, N_UNIT), block, block * 0, ())


@jit
def _row_means(value: tl.tensor, tile: Tile, N: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tile_mask(tile), value, 0.0), 1) / N


@jit
def rms_norm_kernel(
    x_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    eps: tl.tensor,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    x_view: View,
    M: tl.tensor,
    N: tl.tensor,
    N_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`rstd_ptr` is None where backward will not need it."""
    tile = _rows(tl.program_id(0).to(INDEX), M, N, N_UNIT, BLOCK_M, BLOCK_N)
    x = tl.broadcast_to(load(x_ptr, x_view, tile), (BLOCK_M, BLOCK_N))
    rstd = tl.rsqrt(_row_means(x * x, tile, N) + eps)
    if rstd_ptr is not None:
        tl.store(rstd_ptr + tile.rows, rstd, tile.row_mask)
    finish((x * rstd[:, None],), tile, outputs, operands, sums, program)


@jit
def rms_norm_backward_kernel(
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    dy_view: View,
    dx_view: View,
    M: tl.tensor,
    N: tl.tensor,
    steps: tl.tensor,
    N_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program walks down `steps` tiles, and adds up what it has to sum before it reduces once.

    After the values to sum, the epilogue returns the gradient of the normalised input, that input, and rstd.
    """
    pid = tl.program_id(0).to(INDEX)
    totals: tl.tuple = ()
    for _ in tl.static_range(len(sums)):
        totals = totals + (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),)

    for step in range(steps):
        tile = _rows(pid + step * tl.num_programs(0).to(INDEX), M, N, N_UNIT, BLOCK_M, BLOCK_N)
        dy = tl.broadcast_to(load(dy_ptr, dy_view, tile), (BLOCK_M, BLOCK_N))
        values = evaluate((dy,), tile, outputs, read(operands, program, tile), program)
        updated: tl.tuple = ()
        for i in tl.static_range(len(sums)):
            updated = updated + (totals[i] + tl.where(tile.row_mask[:, None], values[i], 0.0),)
        totals = updated

        gradient, normalized, rstd = values[len(sums)], values[len(sums) + 1], values[len(sums) + 2]
        slope = _row_means(gradient * normalized, tile, N)
        store(dx_ptr, dx_view, tile, (gradient - normalized * slope[:, None]) * rstd)

    reduce(sums, program, _rows(pid, M, N, N_UNIT, BLOCK_M, BLOCK_N), totals)


class _Matrix(NamedTuple):
    """The output as M rows of N elements, and its tiles."""

    dims: tuple[range, range]  # those of the rows, and those of the columns
    M: int
    N: int
    tiles: int
    constants: dict[str, Any]


def _matrix(epilogue: EpilogueGraph, axes: int, *tensors: Layout) -> _Matrix:
    shape = epilogue.output.shape
    dims = range(len(shape) - axes), range(len(shape) - axes, len(shape))
    M, N = math.prod(shape[:-axes]), math.prod(shape[-axes:])
    block_n = power_of_two(N, 1, WIDEST_ROW)
    warps = max(_FEWEST_WARPS, block_n // _PER_WARP)
    block_m = power_of_two(M, 1, warps * _PER_WARP // block_n)
    index = offset_type(epilogue, *tensors) if M < 2**30 else tl.int64  # the last step may start far past M
    constants = {"N_UNIT": math.gcd(N, 8), "BLOCK_M": block_m, "BLOCK_N": block_n, "INDEX": index, "num_warps": warps}
    return _Matrix(dims, M, N, cdiv(M, block_m), constants)


def _bound(binding: Binding, launch: Launch) -> Binding:
    def run(device: torch.device, own: tuple[Any, ...], *of_epilogue: Any) -> None:
        launch(device, *own, *of_epilogue)

    return binding.bind("row kernel", run)


def plan_forward(input: Layout, axes: int, epilogue: EpilogueGraph) -> Binding:
    """A row is the last `axes` axes. The kernel's inputs are the input, a contiguous rstd to write or None, and eps."""
    dims, M, N, tiles, constants = _matrix(epilogue, axes, input)
    binding = Binding(epilogue, *dims)
    launch = Launch(rms_norm_kernel, (tiles,), binding.program, view_of(input, *dims), M, N, **constants)
    return _bound(binding, launch)


def plan_backward(dy: Layout, dx: Layout, axes: int, epilogue: EpilogueGraph) -> Binding:
    """The kernel's inputs are dy, and the dx to write."""
    dims, M, N, tiles, constants = _matrix(epilogue, axes, dy, dx)
    sums_down = {summed_axis(each.target, epilogue.output, dims) for each in epilogue.sums} == {0}
    steps = cdiv(tiles, WIDE_SUMMING_PROGRAMS * _FEWEST_WARPS // constants["num_warps"]) if sums_down else 1
    programs = cdiv(tiles, steps)
    binding = Binding(epilogue, *dims, blocks=(programs, 1))
    views = view_of(dy, *dims), view_of(dx, *dims)
    launch = Launch(rms_norm_backward_kernel, (programs,), binding.program, *views, M, N, steps, **constants)
    return _bound(binding, launch)
