"""A matmul's tensors as its kernels see them: batches of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import VECTOR_BYTES, Layout
from fusedact.language import tl
from fusedact.triton_kernels.common.descriptors import Geometry
from fusedact.triton_kernels.common.tile import Axes


class Sizes(NamedTuple):
    batches: int
    M: int
    N: int
    K: int
    steps: int  # K blocks for each program


class Batch(NamedTuple):
    """From a matrix's number to its place in its tensor."""

    axes: Axes
    unit: tl.constexpr  # divides every stride


class Matrices(NamedTuple):
    """A tensor as a batch of matrices."""

    layout: Layout
    batch: Sequence[int]
    rows: Sequence[int]
    cols: Sequence[int]

    def sizes(self) -> list[int]:
        return [math.prod(self.layout.shape[dim] for dim in dims) for dims in (self.batch, self.rows, self.cols)]

    def batch_offsets(self) -> Batch:
        axes = self.layout.axes(self.batch)
        return Batch(axes, tl.constexpr(self.layout.vector(*(stride for _, stride in axes))))

    @property
    def transposed(self) -> bool:
        rows, cols = self.layout.axes(self.rows), self.layout.axes(self.cols)
        return bool(rows) and rows[0][1] == 1 and not (cols and cols[0][1] == 1)

    def descriptor_axes(self) -> list[tuple[int, int]] | None:
        """A TMA descriptor's (size, stride) pairs, outermost first, or None if the hardware cannot describe it."""
        batch, rows, cols = map(self.layout.axes, (self.batch, self.rows, self.cols))
        if not self.layout.aligned or len(batch) > 1 or len(rows) != 1 or len(cols) != 1:
            return None
        *outer, inner = [*batch, *cols, *rows] if self.transposed else [*batch, *rows, *cols]
        aligned = all(stride * self.layout.dtype.itemsize % VECTOR_BYTES == 0 for _, stride in outer)
        addressable = all(size < 2**31 for size, _ in (*outer, inner))
        return [*outer, inner] if aligned and addressable and inner[1] == 1 else None

    def geometry(self, rows: int, cols: int) -> Geometry:
        """For blocks of `rows` by `cols` of one matrix. The operand must have `descriptor_axes`."""
        shape, strides = zip(*self.descriptor_axes() or ())
        block = (cols, rows) if self.transposed else (rows, cols)
        return Geometry(shape, strides, (1,) * (len(shape) - 2) + block)


def full_operands(epilogue: EpilogueGraph, result: Matrices) -> dict[int, Matrices]:
    """The epilogue's operands that vary along both the rows and the columns, by position."""
    operands = [result._replace(layout=layout) for layout in epilogue.loaded]
    return {
        position: operand
        for position, operand in enumerate(operands)
        if operand.layout.axes(operand.rows) and operand.layout.axes(operand.cols)
    }
