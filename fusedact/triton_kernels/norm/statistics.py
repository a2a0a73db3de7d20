"""The reductions of a norm: each channel's moments, their merging into statistics, and backward's pooled sums.

A large pass leaves partial results as (parts, samples, channels), and a small kernel pools those that share their
statistics: all parts, and a group of neighbouring channels. BatchNorm has one "sample", and groups of one channel.
Every sum has a fixed order, so results repeat bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.launch import Launch, cdiv, index_type, power_of_two
from fusedact.triton_kernels.common.tile import Tile, View, load, multiple, view_of
from fusedact.triton_kernels.common.tiling import WIDE_SUMMING_PROGRAMS, moments_tile

# BatchNorm walks smaller images of an NCHW batch as one, since their partial results would rival them in size.
_SMALLEST_IMAGE_APART = 128


class Partials(NamedTuple):
    """The sizes of an array of partial results."""

    parts: int
    samples: int
    channels: int
    pool: int  # the channels in a group


@jit
def _merged(count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Chan's formula down the rows. `squares` is the sum of squared distances from `mean`, which does not cancel."""
    total = tl.sum(count, 0)
    rough = tl.sum(count * mean, 0) / total
    distance = mean - rough[None, :]
    correction = tl.sum(count * distance, 0) / total  # makes up for the rounding of a sum of large means
    squares = tl.sum(squares + count * distance * distance, 0) - total * correction * correction
    return total, rough + correction, squares


@jit(do_not_specialize_on_alignment=["steps"])
def moments_kernel(
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    view: View,
    stride_image: tl.tensor,
    images: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    steps: tl.tensor,
    stride_moment: tl.tensor,
    IMAGE_UNIT: tl.constexpr,
    M_UNIT: tl.constexpr,
    N_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program walks down `steps` tiles of one image's M pixels and N channels, with Welford's update in each lane."""
    pid = tl.program_id(0).to(INDEX)
    part, pid_n = pid // tl.cdiv(N, BLOCK_N), pid % tl.cdiv(N, BLOCK_N)
    x_ptr += part % images * multiple(stride_image, IMAGE_UNIT)
    cols = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)

    count = tl.zeros((BLOCK_M, 1), tl.float32)
    mean, squares = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in tl.range(steps, loop_unroll_factor=4):  # one tile's loads alone would not keep the memory busy
        rows = (part // images * steps + step) * BLOCK_M + tl.arange(0, BLOCK_M)
        tile = Tile(rows, cols, rows < multiple(M, M_UNIT), cols < multiple(N, N_UNIT), part, pid_n, ())
        x = tl.where(tile.row_mask[:, None], load(x_ptr, view, tile), mean)
        distance = x - mean
        mean += distance * (1.0 / (step + 1))
        squares += distance * (x - mean)
        count += tile.row_mask[:, None].to(tl.float32)

    moments = _merged(tl.broadcast_to(count, (BLOCK_M, BLOCK_N)), mean, squares)
    for i in tl.static_range(3):
        tl.store(moments_ptr + i * stride_moment + part * N + cols, moments[i], cols < N)


@jit
def _own_groups(pid: tl.tensor, sizes: Partials, BLOCK_G: tl.constexpr) -> tl.tuple:
    """A program's sample, and the first channel of each of its groups."""
    blocks = tl.cdiv(sizes.channels // sizes.pool, BLOCK_G)
    return pid // blocks, (pid % blocks * BLOCK_G + tl.arange(0, BLOCK_G)) * sizes.pool


@jit
def _members(
    first: tl.tensor, sample: tl.tensor, groups: tl.tensor, sizes: Partials, BLOCK_P: tl.constexpr
) -> tl.tuple:
    """The offsets, channels and mask of BLOCK_P of each group's partial results, one group to a column."""
    members = (first + tl.arange(0, BLOCK_P))[:, None].to(groups.dtype)
    part, channels = members // sizes.pool, groups[None, :] + members % sizes.pool
    mask = (part < sizes.parts) & (groups[None, :] < sizes.channels)
    return (part * sizes.samples + sample) * sizes.channels + channels, channels, mask


@jit
def _spread(
    ptr: tl.tensor, value: tl.tensor, sample: tl.tensor, groups: tl.tensor, sizes: Partials, BLOCK_P: tl.constexpr
) -> None:
    """Write each group's value for each of its channels, so that the pointwise kernel loads it like a bias."""
    for first in range(0, sizes.pool, BLOCK_P):
        members = (first + tl.arange(0, BLOCK_P))[:, None]
        mask = (members < sizes.pool) & (groups[None, :] < sizes.channels)
        values = tl.broadcast_to(value[None, :], mask.shape).to(ptr.dtype.element_ty)
        tl.store(ptr + sample * sizes.channels + groups[None, :] + members, values, mask)


@jit
def _move(ptr: tl.tensor, mask: tl.tensor, value: tl.tensor, momentum: tl.tensor) -> None:
    moved = (1.0 - momentum) * tl.load(ptr, mask).to(tl.float32) + momentum * value
    tl.store(ptr, moved.to(ptr.dtype.element_ty), mask)


@jit
def statistics_kernel(
    moments_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_var_ptr: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    sizes: Partials,
    stride_moment: tl.tensor,
    running_strides: tl.tuple,
    BLOCK_P: tl.constexpr,
    BLOCK_G: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The running statistics may be None, and `momentum` with them."""
    sample, groups = _own_groups(tl.program_id(0).to(INDEX), sizes, BLOCK_G)
    count = tl.zeros((BLOCK_P, BLOCK_G), tl.float32)
    mean, squares = count, count
    for first in range(0, sizes.parts * sizes.pool, BLOCK_P):
        offs, _, mask = _members(first, sample, groups, sizes, BLOCK_P)
        added = tl.load(moments_ptr + offs, mask, 0.0)
        distance = tl.load(moments_ptr + stride_moment + offs, mask, 0.0) - mean
        shift = distance * (added / tl.maximum(count + added, 1.0))
        squares += tl.load(moments_ptr + 2 * stride_moment + offs, mask, 0.0) + count * shift * distance
        count, mean = count + added, mean + shift

    total, center, spread = _merged(count, mean, squares)
    _spread(mean_ptr, center, sample, groups, sizes, BLOCK_P)
    _spread(rstd_ptr, 1.0 / tl.sqrt_rn(spread / total + eps), sample, groups, sizes, BLOCK_P)
    if running_mean_ptr is not None:
        _move(running_mean_ptr + groups * running_strides[0], groups < sizes.channels, center, momentum)
        _move(running_var_ptr + groups * running_strides[1], groups < sizes.channels, spread / (total - 1), momentum)


@jit
def _pool(
    sums_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    stride_weight: tl.tensor,
    pooled_ptr: tl.tensor,
    scale: tl.tensor,
    pid: tl.tensor,
    sizes: Partials,
    BLOCK: tl.constexpr,
) -> None:
    """`scale` times each group's total, in which a channel counts by its weight if there is one."""
    BLOCK_P: tl.constexpr = BLOCK[0]
    BLOCK_G: tl.constexpr = BLOCK[1]
    sample, groups = _own_groups(pid, sizes, BLOCK_G)
    total = tl.zeros(BLOCK, tl.float32)
    for first in range(0, sizes.parts * sizes.pool, BLOCK_P):
        offs, channels, mask = _members(first, sample, groups, sizes, BLOCK_P)
        sums = tl.load(sums_ptr + offs, mask, 0.0)
        if weight_ptr is not None:
            sums *= tl.load(weight_ptr + channels * stride_weight, mask, 0.0).to(tl.float32)
        total += sums
    _spread(pooled_ptr, tl.sum(total, 0) * scale, sample, groups, sizes, BLOCK_P)


@jit
def pooling_kernel(
    sums_ptrs: tl.tuple,
    weight_ptr: tl.tensor,
    means_ptrs: tl.tuple,
    totals_ptrs: tl.tuple,
    stride_weight: tl.tensor,
    share: tl.tensor,
    by_group: Partials,
    by_channel: Partials,
    group_programs: tl.tensor,
    GROUP_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """For each array of sums, the first programs write the groups' weighted means, and the rest channels' totals."""
    pid = tl.program_id(0).to(INDEX)
    for i in tl.static_range(len(sums_ptrs)):
        if tl.program_id(1) == i:
            if pid < group_programs:
                _pool(sums_ptrs[i], weight_ptr, stride_weight, means_ptrs[i], share, pid, by_group, GROUP_BLOCK)
            else:
                _pool(sums_ptrs[i], None, 0, totals_ptrs[i], 1.0, pid - group_programs, by_channel, CHANNEL_BLOCK)


def _pooling_tile(sizes: Partials) -> tuple[tuple[int, int], int]:
    """The members and the groups in a tile, and the count of programs."""
    members, groups = power_of_two(sizes.parts * sizes.pool, 1, 256), sizes.channels // sizes.pool
    across = power_of_two(groups, 1, max(8, 512 // members))
    return (members, across), sizes.samples * cdiv(groups, across)


# From the input, the running statistics, the momentum and eps, to the mean and the rstd.
Statistics = Callable[[Tensor, Tensor | None, Tensor | None, float | None, float], tuple[Tensor, Tensor]]


def plan_statistics(input: Layout, statistics: Layout, pool: int, running_strides: tuple[int, ...]) -> Statistics:
    """`statistics` is the layout of both results: (1, channels, 1, ...), or with a row for each sample."""
    (batch, channels, *sizes), samples = input.shape, statistics.shape[0]
    pixels = list(range(2, len(input.shape)))
    channels_inside = input.strides[1] == 1 and channels > 1
    apart = samples > 1 or (not channels_inside and math.prod(sizes) >= _SMALLEST_IMAGE_APART)
    images, row_dims = (batch, pixels) if apart else (1, [0, *pixels])
    row_dims = [dim for dim in input.order if dim in row_dims]
    M = math.prod(input.shape[dim] for dim in row_dims)

    block_m, block_n = moments_tile(M, channels, channels_inside)
    across = images * cdiv(channels, block_n)
    steps = cdiv(cdiv(M, block_m), max(1, WIDE_SUMMING_PROGRAMS // across))
    chunks = cdiv(M, block_m * steps)
    partials = Partials(chunks * images // samples, samples, channels, pool)
    moments = Layout.dense((3, chunks * images, channels), torch.float32)
    index = index_type(input.span, moments.numel, 2 * M, 256 * samples * channels + moments.numel)
    measure = Launch(
        moments_kernel,
        (chunks * across,),
        view_of(input, row_dims, [1]),
        input.strides[0],
        images,
        M,
        channels,
        steps,
        moments.strides[0],
        IMAGE_UNIT=input.vector(input.strides[0]),
        M_UNIT=math.gcd(M, 8),
        N_UNIT=math.gcd(channels, 8),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=index,
    )
    (block_p, block_g), programs = _pooling_tile(partials)
    merge = Launch(
        statistics_kernel,
        (programs,),
        partials,
        moments.strides[0],
        running_strides,
        BLOCK_P=block_p,
        BLOCK_G=block_g,
        INDEX=index,
    )

    def run(
        x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        device = x.device
        measured, mean, rstd = moments.empty(device), statistics.empty(device), statistics.empty(device)
        measure(device, x, measured)
        merge(device, measured, mean, rstd, running_mean, running_var, momentum, eps)
        return mean, rstd

    return run


# From two stacks of partial sums and the weight, to the two weighted means and the two totals for each channel.
Pooling = Callable[[tuple[Tensor, Tensor], Tensor | None], tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]]


def plan_pooling(
    parts: int, statistics: Layout, pool: int, count: int, weight: Layout | None, dtype: torch.dtype
) -> Pooling:
    """A stack is `parts` arrays like `statistics`. A mean is over `count` elements, and the totals have `dtype`."""
    samples, channels, *_ = statistics.shape
    by_group, by_channel = Partials(parts, samples, channels, pool), Partials(parts * samples, 1, channels, 1)
    (group_block, group_programs), (channel_block, channel_programs) = map(_pooling_tile, (by_group, by_channel))
    total = Layout.dense((channels,), dtype)
    launch = Launch(
        pooling_kernel,
        (group_programs + channel_programs, 2),
        weight.strides[0] if weight else 0,
        1 / count,
        by_group,
        by_channel,
        group_programs,
        GROUP_BLOCK=group_block,
        CHANNEL_BLOCK=channel_block,
        INDEX=index_type((parts + 256) * statistics.numel),
    )

    def run(sums: tuple[Tensor, Tensor], weight: Tensor | None) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        device = sums[0].device
        means, totals = (statistics.empty(device), statistics.empty(device)), (total.empty(device), total.empty(device))
        launch(device, sums, weight, means, totals)
        return means, totals

    return run
