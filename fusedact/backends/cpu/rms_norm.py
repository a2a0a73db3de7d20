"""The kernels with which a CPU runs backends/rms_norm.py. Each walks a row twice, and finds it in the cache."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedact.backends.cpu.code import FLOAT, Cell
from fusedact.backends.cpu.pointwise import NUMBER, VectorPass
from fusedact.backends.cpu.walk import Line, Row
from fusedact.backends.rms_norm import RMSKernels
from fusedact.ir.graph import EpilogueGraph, Pass, Tensors
from fusedact.ir.layout import Layout


def rms_norm_row(row: Row, rstds: Line | None, eps: Line) -> None:
    squares = Cell(row.zero)
    for piece, (x, *_) in row.walk():
        squares.add(piece.where(x * x, 0.0))
    rstd = 1.0 / (squares.get().reduce("fadd") / row.stop.to(FLOAT) + eps.first().to(FLOAT)).call("sqrt")
    if rstds is not None:
        rstds.start.store(rstd)
    for piece, (x, *loads) in row.walk():
        row.write(piece, row.evaluate([x * row.spread(rstd), *loads]))


def rms_norm_gradient_row(row: Row, dx: Line) -> None:
    total = Cell(row.zero)
    for piece, read in row.walk():
        gradient, normalized, _ = row.returned(row.evaluate(read))
        total.add(piece.where(gradient * normalized, 0.0))
    slope = row.spread(total.get().reduce("fadd") / row.stop.to(FLOAT))
    for piece, read in row.walk():
        values = row.evaluate(read)
        gradient, normalized, rstd = row.returned(values)
        row.write(piece, values)
        for mask in piece.masks():
            dx.store(piece, (gradient - normalized * slope) * rstd, mask)


def _first_is_read(kernel: VectorPass) -> Pass:
    """The other inputs are the row's own arguments."""

    def run(inputs: Tensors, operands: Tensors, overwrite: int | None = None, /) -> list[Tensor]:
        return kernel(inputs[:1], operands, overwrite, inputs[1:])

    return run


def plan_forward(input: Layout, axes: int, graph: EpilogueGraph) -> Pass:
    """For rows along one axis."""
    rstd = Layout.dense((*input.shape[:-1], 1), torch.float32)
    return _first_is_read(VectorPass([input], graph, row=rms_norm_row, own=[rstd, NUMBER]))


def plan_backward(dy: Layout, dx: Layout, axes: int, graph: EpilogueGraph) -> Pass:
    return _first_is_read(VectorPass([dy], graph, row=rms_norm_gradient_row, own=[dx]))


KERNELS = RMSKernels(plan_forward, plan_backward, VectorPass)
