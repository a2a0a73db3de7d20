"""An epilogue on its own, in one pass over tensors that are already in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Binding
from fusedact.triton_kernels.common.epilogue import Program, evaluate, finish, read, reduce
from fusedact.triton_kernels.common.launch import Launch, cdiv
from fusedact.triton_kernels.common.render import is_long, offset_type
from fusedact.triton_kernels.common.sums import summed_axis
from fusedact.triton_kernels.common.tile import Tile, load, multiple, view_of
from fusedact.triton_kernels.common.tiling import pointwise_tile

_MOST_SAMPLES = 2**16 - 1  # a grid's second axis is no longer
_FEWEST_ROWS = 4  # in a sample that has tiles of its own


class SampleStride(NamedTuple):
    """From one sample to the next, in one tensor."""

    stride: int
    unit: tl.constexpr  # divides it


class Terms(NamedTuple):
    """The tensors, laid end to end, whose sum is the first input."""

    number: int
    stride: int


# A version for multiples of 16 steps would be no faster, and only a huge problem could check it.
@jit(do_not_specialize_on_alignment=["steps"])
def pointwise_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    views: tl.tuple,
    terms: tl.tuple,
    samples: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    steps: tl.tensor,
    N_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """With `steps`, a program walks down that many tiles, and adds up what it has to sum before it reduces once.

    `samples` is empty, or has the first four arguments' SampleStrides. Grid axis 1 then counts the samples.
    """
    if len(samples) > 0:
        sample = tl.program_id(1).to(INDEX)
        inputs, outputs = _at_sample(inputs, samples[0], sample), _at_sample(outputs, samples[1], sample)
        operands, sums = _at_sample(operands, samples[2], sample), _at_sample(sums, samples[3], sample)
    pid = tl.program_id(0).to(INDEX)
    pid_m, pid_n = pid // tl.cdiv(N, BLOCK_N), pid % tl.cdiv(N, BLOCK_N)
    cols = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    col_mask = cols < multiple(N, N_UNIT)
    if steps is None:
        rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        tile = Tile(rows, cols, rows < M, col_mask, pid_m, pid_n, ())
        finish(_products(inputs, views, terms, tile, N_UNIT), tile, outputs, operands, sums, program)
    else:
        totals: tl.tuple = ()
        for _ in tl.static_range(len(sums)):
            totals = totals + (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),)
        programs_m = tl.num_programs(0).to(INDEX) // tl.cdiv(N, BLOCK_N)
        for step in range(steps):
            rows = (pid_m + step * programs_m) * BLOCK_M + tl.arange(0, BLOCK_M)
            tile = Tile(rows, cols, rows < M, col_mask, pid_m, pid_n, ())
            products = _products(inputs, views, terms, tile, N_UNIT)
            values = evaluate(products, tile, outputs, read(operands, program, tile), program)
            updated: tl.tuple = ()
            for i in tl.static_range(len(sums)):
                updated = updated + (totals[i] + tl.where(rows[:, None] < M, values[i], 0.0),)
            totals = updated
        lanes = tl.arange(0, BLOCK_M)
        reduce(sums, program, Tile(lanes, cols, lanes >= 0, col_mask, pid_m, pid_n, ()), totals)


@jit
def _at_sample(ptrs: tl.tuple, strides: tl.tuple, sample: tl.tensor) -> tl.tuple:
    moved: tl.tuple = ()
    for i in tl.static_range(len(ptrs)):
        if isinstance(ptrs[i], tl.tensor) and ptrs[i].dtype.is_ptr():
            moved = moved + (ptrs[i] + sample * multiple(strides[i].stride, strides[i].unit),)
        else:
            moved = moved + (ptrs[i],)
    return moved


@jit
def _products(inputs: tl.tuple, views: tl.tuple, terms: tl.tuple, tile: Tile, N_UNIT: tl.constexpr) -> tl.tuple:
    shape: tl.constexpr = (tile.rows.shape[0], tile.cols.shape[0])
    value = tl.broadcast_to(load(inputs[0], views[0], tile), shape)
    if len(terms) > 0:
        for term in tl.range(1, terms.number, loop_unroll_factor=4):
            value += load(inputs[0] + tl.cast(term, tl.int64) * multiple(terms.stride, N_UNIT), views[0], tile)
    if len(inputs) == 1:
        products: tl.tuple = (value,)
    else:
        products = (value, tl.broadcast_to(load(inputs[1], views[1], tile), shape))
    return products


def plan_pointwise(inputs: Sequence[Layout], epilogue: EpilogueGraph, terms: int = 1) -> Binding:
    """Run `epilogue` on `inputs`, or with `terms`, on the sum of that many dense first inputs laid end to end."""
    output = epilogue.output
    inputs = [layout.expand(output.shape) for layout in inputs]
    # The columns are as many of the innermost dimensions as every tensor walks with a single stride.
    order, layouts = output.order, [*inputs, *epilogue.broadcast]
    split = next(i for i in range(len(order) + 1) if all(len(layout.axes(order[i:])) <= 1 for layout in layouts))
    sample_dims = _sample_dims(epilogue.broadcast, order[:split], order[split:])
    row_dims, col_dims = order[len(sample_dims) : split], order[split:]
    samples, M, N = (math.prod(output.shape[dim] for dim in dims) for dims in (sample_dims, row_dims, col_dims))

    axes = {summed_axis(each.target, output, (row_dims, col_dims)) for each in epilogue.sums}
    vectors = sum(_varies_by_column_only(layout, row_dims, col_dims) for layout in epilogue.loaded)
    transposes = any(_is_transposed(layout, row_dims, col_dims) for layout in [*inputs, *epilogue.loaded])
    block_m, block_n, steps = pointwise_tile(M, N, axes, terms, samples, vectors, is_long(epilogue), transposes)
    blocks = cdiv(M, block_m * (steps or 1)), cdiv(N, block_n)
    binding = Binding(epilogue, row_dims, col_dims, blocks, sample_dims)
    tensors = inputs, binding.outputs, epilogue.loaded, [plan.partials for plan in binding.sums]
    launch = Launch(
        pointwise_kernel,
        (math.prod(blocks), samples),
        binding.program,
        tuple(view_of(layout, row_dims, col_dims) for layout in inputs),
        Terms(terms, output.numel) if terms > 1 else (),
        tuple(_sample_strides(each, sample_dims[-1] - len(order)) for each in tensors) if sample_dims else (),
        M,
        N,
        steps,
        N_UNIT=math.gcd(N, 8),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=offset_type(epilogue, *inputs) if M < 2**30 else tl.int64,  # the last step may start far past M
        num_warps=4,
    )
    return binding.bind("pointwise kernel", launch)


def _is_transposed(layout: Layout, row_dims: Sequence[int], col_dims: Sequence[int]) -> bool:
    rows, cols = ([stride for _, stride in layout.axes(dims)] for dims in (row_dims, col_dims))
    return rows[:1] == [1] and max(cols, default=0) > 1


def _varies_by_column_only(layout: Layout, row_dims: Sequence[int], col_dims: Sequence[int]) -> bool:
    return bool(layout.axes(col_dims)) and not layout.axes(row_dims)


def _sample_dims(layouts: Sequence[Layout], row_dims: Sequence[int], col_dims: Sequence[int]) -> Sequence[int]:
    """The outermost of the rows' dimensions, if some tensor has one row for each of its samples.

    GroupNorm's statistics are such tensors. With tiles inside one sample, they load and sum as a bias does.
    """
    shape = layouts[0].shape
    count = next((index + 1 for index, dim in enumerate(row_dims) if shape[dim] > 1), 0)
    outer, inner = row_dims[:count], row_dims[count:]
    if not count or shape[outer[-1]] > _MOST_SAMPLES or math.prod(shape[dim] for dim in inner) < _FEWEST_ROWS:
        return []
    return outer if any(x.axes(outer) and _varies_by_column_only(x, inner, col_dims) for x in layouts) else []


def _sample_strides(layouts: Sequence[Layout], dim: int) -> tuple[SampleStride, ...]:
    return tuple(
        SampleStride(layout.strides[dim], tl.constexpr(layout.vector(layout.strides[dim]))) for layout in layouts
    )
