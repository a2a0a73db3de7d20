"""The kernels with which a CPU runs backends/norms.py."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.backends.cpu.code import DOUBLE, Cell, Var
from fusedact.backends.cpu.launch import CPU, Launch, Number, Task
from fusedact.backends.cpu.memory import Pointer
from fusedact.backends.cpu.pointwise import VectorPass
from fusedact.backends.norms import NormKernels
from fusedact.ir.graph import EpilogueGraph, Load, Pass, Product, Sum
from fusedact.ir.layout import Layout
from fusedact.triton_kernels.norm.statistics import Pooling, Statistics


class Groups(NamedTuple):
    """How the statistics are shared."""

    samples: Number
    channels: Number
    pool: Number  # the channels in a group
    count: Number  # the elements in a group


def statistics_kernel(
    task: Task,
    numbers: tuple,
    x: Pointer,
    sums: Pointer,
    squares: Pointer,
    momentum: Var,
    eps: Var,
    means: Pointer,
    rstds: Pointer,
    running_mean: Pointer | None,
    running_var: Pointer | None,
) -> None:
    """A task merges the channels of one group. Their sums are of the distances from each channel's first element."""
    groups, (by_sample, by_channel), running_strides = numbers
    code, first = task.code, task.number * groups.pool
    x += first // groups.channels * by_sample + first % groups.channels * by_channel
    origin, count = x.load().to(DOUBLE), groups.count / groups.pool.to(DOUBLE)
    total, total_of_squares = Cell(origin.like(0.0)), Cell(origin.like(0.0))
    for member in code.range(0, groups.pool):
        shift, own = (x + member * by_channel).load().to(DOUBLE) - origin, (sums + (first + member)).load()
        total.add(own + count * shift)
        total_of_squares.add((squares + (first + member)).load() + shift * (2.0 * own + count * shift))
    offset = total.get() / groups.count
    mean, variance = origin + offset, (total_of_squares.get() / groups.count - offset * offset).call("maximum", 0.0)
    for member in code.range(first, first + groups.pool):
        (means + member).store(mean)
        (rstds + member).store(1.0 / (variance + eps).call("sqrt"))
    unbiased = variance * groups.count / (groups.count - 1.0)
    for running, stride, value in zip((running_mean, running_var), running_strides, (mean, unbiased)):
        assert running is not None
        place = running + task.number * stride
        place.store(place.load().to(DOUBLE) * (1.0 - momentum) + value * momentum)


def plan_statistics(input: Layout, statistics: Layout, pool: int, running_strides: tuple[int, ...]) -> Statistics:
    """One read, with sums in float64. Measuring from an element of the input keeps a large mean from cancelling."""
    samples, channels, *_ = statistics.shape
    distance, wide = Product() - Load("first", input._replace(shape=statistics.shape)), statistics.to(torch.float64)
    graph = EpilogueGraph(input.like(), [], [Sum(distance, wide), Sum(distance * distance, wide)])
    measure = VectorPass([input], graph, dtype=torch.float64)
    groups = Groups(samples, channels, pool, float(input.numel // statistics.numel * pool))
    numbers, size = (groups, input.strides[:2], running_strides), statistics.numel
    merge = Launch(statistics_kernel, numbers, tasks=size // pool, elements=size, writes=4)

    def run(
        x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        mean, rstd = statistics.empty(CPU), statistics.empty(CPU)
        merge(x, *measure((x,), (x,)), momentum, eps, mean, rstd, running_mean, running_var)
        return mean, rstd

    return run


def pooling_kernel(task: Task, numbers: tuple, weight: Pointer | None, *arrays: Pointer) -> None:
    """A task takes one group's channels in every sample. `arrays` are two of sums, two of means and two of totals."""
    (groups, by_weight), code = numbers, task.code
    first, zero = task.number * groups.pool, code.constant(0.0, DOUBLE)
    for sums, means, totals in arrays[0::2], arrays[1::2]:
        for sample in code.range(0, groups.samples):
            row, total = sample * groups.channels, Cell(zero)
            for channel in code.range(first, first + groups.pool):
                term = (sums + (row + channel)).load().to(DOUBLE)
                total.add(term if weight is None else term * (weight + channel * by_weight).load().to(DOUBLE))
            for channel in code.range(first, first + groups.pool):
                (means + (row + channel)).store(total.get() / groups.count)
        for channel in code.range(first, first + groups.pool):
            total = Cell(zero)
            for sample in code.range(0, groups.samples):
                total.add((sums + (sample * groups.channels + channel)).load().to(DOUBLE))
            (totals + channel).store(total.get())


def plan_pooling(
    summing: Pass, statistics: Layout, pool: int, count: int, weight: Layout | None, dtype: torch.dtype
) -> Pooling:
    samples, channels, *_ = statistics.shape
    numbers = Groups(samples, channels, pool, float(count)), weight.strides[0] if weight else 0
    launch = Launch(pooling_kernel, numbers, tasks=channels // pool, elements=statistics.numel, writes=4)
    total = Layout.dense((channels,), dtype)

    def run(sums: tuple[Tensor, Tensor], weight: Tensor | None) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        means, totals = (statistics.empty(CPU), statistics.empty(CPU)), (total.empty(CPU), total.empty(CPU))
        launch(weight, *sums, *means, *totals)
        return means, totals

    return run


KERNELS = NormKernels(VectorPass, plan_statistics, plan_pooling, "vector pass", stores_gradient=True)
