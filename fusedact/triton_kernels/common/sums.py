"""From the partial sums that a kernel's programs write to a gradient of the operand's own shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.epilogue import Reduction
from fusedact.triton_kernels.common.launch import Launch, cdiv, index_type, power_of_two

Dims = Sequence[Sequence[int]]  # the dimensions that make a kernel's rows, and those that make its columns


class PlannedSum(NamedTuple):
    reduction: Reduction
    partials: Layout
    target: Layout
    finish: Callable[[Tensor], Tensor]


def summed_axis(target: Layout, output: Layout, dims: Dims) -> int | None:
    """The longer of the kernel's two axes along which `target` is broadcast, if there is one."""
    varying = Layout.dense(target.shape, target.dtype).expand(output.shape)
    summable = [axis for axis in (0, 1) if not varying.axes(dims[axis]) and target.numel != output.numel]
    return max(summable, key=lambda axis: math.prod(output.shape[dim] for dim in dims[axis]), default=None)


def plan_sum(
    target: Layout, output: Layout, dims: Dims, blocks: tuple[int, int], sample_dims: Sequence[int] = ()
) -> PlannedSum:
    axis = summed_axis(target, output, dims)
    if axis is None:
        partials = output.to(target.dtype if target.numel == output.numel else torch.float32)
        return PlannedSum(Reduction(None, 0), partials, target, plan_total(partials, target))
    summed, kept = dims[axis], dims[1 - axis]
    shape = [blocks[axis], *(1 if dim in summed else size for dim, size in enumerate(output.shape))]
    partials = Layout.dense(shape, torch.float32, [0, *(dim + 1 for dim in (*sample_dims, *summed, *kept))])
    return PlannedSum(
        Reduction(tl.constexpr(axis), partials.strides[0]), partials, target, plan_total(partials, target)
    )


@jit(do_not_specialize_on_alignment=["M"])
def total_kernel(
    partials_ptr: tl.tensor,
    total_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    cols = tl.program_id(0).to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, M, BLOCK_M):
        rows = (first + tl.arange(0, BLOCK_M)).to(INDEX)[:, None]
        total += tl.load(partials_ptr + rows * N + cols, (rows < M) & (cols < N), 0.0)
    tl.store(total_ptr + cols, tl.sum(total, 0).to(total_ptr.dtype.element_ty), cols < N)


def is_stack(partials: Layout, target: Layout) -> bool:
    """Whether the dense `partials` are whole contiguous targets, laid end to end."""
    whole = Layout.dense(target.shape, target.dtype).expand(partials.shape)
    return whole.axes(partials.order)[:1] == ((target.numel, 1),)


def plan_total(partials: Layout, target: Layout) -> Callable[[Tensor], Tensor]:
    """`sum_to_size` and a cast, which are one launch where `partials` is a stack of targets."""
    result = Layout.dense(target.shape, target.dtype)
    M, N = partials.numel // result.numel, result.numel
    if not is_stack(partials, target) or not 1 < M <= 2**14:  # a taller stack needs its rows shared among programs
        return lambda partials: partials.sum_to_size(target.shape).to(target.dtype)
    block_m = power_of_two(M, 64, 1024)
    block_n = max(8, 2048 // block_m)
    launch = Launch(
        total_kernel, (cdiv(N, block_n),), M, N, BLOCK_M=block_m, BLOCK_N=block_n, INDEX=index_type(partials.numel)
    )

    def run(partials: Tensor) -> Tensor:
        total = result.empty(partials.device)
        launch(partials.device, partials, total)
        return total

    return run
