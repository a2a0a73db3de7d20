"""The rows of a cross-entropy in one kernel: their epilogue, their losses and their gradient.

A label is only ever compared with the columns' numbers, so a bad one cannot cause a stray read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from fusedact.backends.cpu.code import DOUBLE, FLOAT, INT32, Cell, Var
from fusedact.backends.cpu.functions import exp, log, maximum
from fusedact.backends.cpu.launch import CPU
from fusedact.backends.cpu.memory import Piece
from fusedact.backends.cpu.pointwise import NUMBER, VectorPass
from fusedact.backends.cpu.walk import Line, Row
from fusedact.ir.backward import MAX_LAYOUTS, GradientGraph, Named, walk_back
from fusedact.ir.graph import EpilogueGraph, Product
from fusedact.ir.layout import Layout
from fusedact.ir.rows import Rows, RowStep, RowTask


def cross_entropy_row(
    row: Row,
    targets: Line,
    statistics: Line,
    losses: Line | None,
    upstream: Line | None,
    ignored: Line,
    smoothing: Line | None,
) -> None:
    """The graph's products are z and the logits' gradient, and it returns the logits."""
    target, classes = targets.first(), row.stop.to(FLOAT)
    label = ((target >= 0) & (target < row.stop)).select(target, -1).cast("trunc", INT32).splat(row.lanes)
    smooth = classes.like(0.0) if smoothing is None else smoothing.first().to(FLOAT)

    def logits() -> Iterator[tuple[Piece, list[Var], Var]]:
        for piece, read in row.walk():
            (x,) = row.returned(row.evaluate(read))
            yield piece, read, x

    if losses is not None:
        largest = Cell(row.zero.like(-math.inf))
        for piece, _, x in logits():
            largest.set(maximum(largest.get(), piece.where(x, -math.inf)))
        statistics.start.store(shift := largest.get().reduce("fmax"))
        exponentials, total, of_label = Cell(row.zero.to(DOUBLE)), Cell(row.zero.to(DOUBLE)), Cell(row.zero)
        for piece, _, x in logits():
            shifted = x - row.spread(shift)
            exponentials.add(piece.where(exp(shifted), 0.0).to(DOUBLE))
            of_label.set((piece.columns == label).select(shifted, of_label.get()))
            total.add(piece.where(shifted, 0.0).to(DOUBLE))
        (statistics.start + 1).store(log_sum := log(exponentials.get().reduce("fadd").to(FLOAT)))
        expected = of_label.get().reduce("fadd")
        if smoothing is not None:
            expected = expected * (1.0 - smooth) + total.get().reduce("fadd").to(FLOAT) / classes * smooth
        losses.start.store((target.to(DOUBLE) == ignored.first()).select(0.0, log_sum - expected))

    if upstream is not None:
        shift, log_sum = row.spread(statistics.first()), row.spread((statistics.start + 1).load())
        for piece, (z, _, *loads), x in logits():
            share = (piece.columns == label).select(row.spread(1.0 - smooth), 0.0) + row.spread(smooth / classes)
            gradient = (exp(x - shift - log_sum) - share) * row.spread(upstream.first())
            row.write(piece, row.evaluate([z, gradient, *loads]))


def plan_rows(task: RowTask) -> RowStep:
    """A launch is planned when its layouts are first seen: a head's last chunk is shorter than the others."""
    planned, names = lru_cache(MAX_LAYOUTS)(partial(_plan, task)), task.epilogue.operands

    def run(rows: Rows, operands: Mapping[str, Tensor]) -> Named:
        layouts = [Layout.shaped_like(operands[name]) for name in names]
        step = planned(Layout.shaped_like(rows.z), rows.losses is not None, rows.upstream is not None, *layouts)
        return step(rows, operands)

    return run


def _plan(task: RowTask, z: Layout, measures: bool, differentiates: bool, *operands: Layout) -> RowStep:
    """`measures` only tells apart launches with and without losses."""
    epilogue, (count, _), output = task.epilogue, z.shape, Layout.dense(z.shape, z.dtype)
    values = epilogue.trace(dict(zip(epilogue.operands, operands)))
    wanted = {epilogue.source: output, **task.wanted} if differentiates else {}
    if not count:
        return lambda *_: {name: layout.empty(CPU).zero_() for name, layout in wanted.items()}
    gradients = GradientGraph(dict(walk_back(values, Product(1), wanted, {})), wanted, output)
    graph = EpilogueGraph(output, gradients.graph.stores, gradients.graph.sums, returns=[values[epilogue.result]])
    one, two = (Layout((count, 1), (width, 1), torch.float32) for width in (1, 2))  # values for each row
    kernel = VectorPass([z, z], graph, row=cross_entropy_row, own=[one, two, one, one, NUMBER, NUMBER])
    numbers = task.ignore_index, task.label_smoothing or None

    def run(rows: Rows, operands: Mapping[str, Tensor]) -> Named:
        own = rows.target, rows.statistics, rows.losses, rows.upstream, *numbers
        loaded = tuple([operands[name] for name in graph.operands])
        return gradients.name(kernel((rows.z, rows.z), loaded, 0 if rows.overwrites else None, own))

    return run
