"""Reading and writing tiles of any strided tensor, seen as a matrix.

A kernel numbers its output's elements by a flat row and a flat column, each of which may stand for several dimensions.
A View turns those numbers into one tensor's offsets. Its structure is known at compile time, so a scalar, a value per
column, a value per row and a full matrix each get their own code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusedact.ir.layout import Layout
from fusedact.language import jit, tl

Axes = tuple[tuple[int, int], ...]


class View(NamedTuple):
    rows: Axes  # (size, stride) pairs, innermost first; empty if all rows are the same
    cols: Axes
    row_unit: tl.constexpr  # divides every row stride
    col_unit: tl.constexpr
    # len(rows), as a constant. Triton 3.6 tells a function's versions apart by their arguments' leaves, and would
    # reuse the code for a view whose axes are shared differently between rows and columns.
    row_axes: tl.constexpr


def view_of(layout: Layout, row_dims: Sequence[int], col_dims: Sequence[int]) -> View:
    rows, cols = layout.axes(row_dims), layout.axes(col_dims)

    def unit(axes: Axes, across: Axes) -> tl.constexpr:
        contiguous = bool(across) and across[0][1] == 1
        return tl.constexpr(layout.vector(*(stride for _, stride in axes)) if contiguous else 1)

    return View(rows, cols, unit(rows, cols), unit(cols, rows), tl.constexpr(len(rows)))


class Tile(NamedTuple):
    """The part of the output that an epilogue is handed."""

    rows: tl.tensor
    cols: tl.tensor
    row_mask: tl.tensor
    col_mask: tl.tensor
    row_block: tl.tensor  # the tile's place among the tiles, which is where its partial sums go
    col_block: tl.tensor
    corner: tl.tuple  # the coordinates of its first element in a TMA descriptor; empty for outputs that are pointers


@jit
def multiple(count: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """`count`, which the host found divisible by UNIT, in a form that shows the compiler so.

    Triton notices only multiples of 16 and ignores hints on arguments: it would load 24 channels two bytes at a time.
    """
    return count // UNIT * UNIT


@jit
def remainder(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`index % size`, for a result that may be divided again, as a tile's rows are by `offsets`.

    If both divisors are multiples of 4, say, Triton before 3.9 takes every remainder of a remainder for one too. It
    then widens loads that are not aligned.
    """
    return tl.multiple_of(index % size, 1)


@jit
def offsets(index: tl.tensor, axes: tl.tuple, UNIT: tl.constexpr) -> tl.tensor:
    total = index * 0
    for i in tl.static_range(len(axes)):
        if i == len(axes) - 1:
            total += index * multiple(axes[i][1], UNIT)
        else:
            total += index % axes[i][0] * multiple(axes[i][1], UNIT)
            index = index // axes[i][0]
    return total


@jit
def pointers(ptr: tl.tensor, view: View, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return ptr + offsets(rows, view.rows, view.row_unit)[:, None] + offsets(cols, view.cols, view.col_unit)[None, :]


@jit
def tile_mask(tile: Tile) -> tl.tensor:
    return tile.row_mask[:, None] & tile.col_mask[None, :]


@jit
def load(ptr: tl.tensor, view: View, tile: Tile) -> tl.tensor:
    """A float32 value that broadcasts to the tile. In place of a pointer, a scalar may come as its value."""
    if not (isinstance(ptr, tl.tensor) and ptr.dtype.is_ptr()):
        value = tl.cast(ptr, tl.float32)
    elif len(view.rows) == 0 and len(view.cols) == 0:
        value = tl.load(ptr)
    elif len(view.rows) == 0:
        value = tl.load(ptr + offsets(tile.cols, view.cols, view.col_unit), tile.col_mask)[None, :]
    elif len(view.cols) == 0:
        value = tl.load(ptr + offsets(tile.rows, view.rows, view.row_unit), tile.row_mask)[:, None]
    else:
        value = tl.load(pointers(ptr, view, tile.rows, tile.cols), tile_mask(tile))
    return value.to(tl.float32)


@jit
def store(target: tl.tensor, view: View, tile: Tile, value: tl.tensor) -> None:
    """Round `value` and write it.

    The target is a pointer, a descriptor, or a named tuple that brings its own function `write`.
    """
    if isinstance(target, tl.tensor):
        tl.store(pointers(target, view, tile.rows, tile.cols), value.to(target.dtype.element_ty), tile_mask(tile))
    elif isinstance(target, tl.tensor_descriptor):
        target.store(tile.corner, value.to(target.dtype).reshape(target.block_shape))
    else:
        target.write(target, tile, value)


@jit
def column_slice(block: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Slice INDEX of COUNT, which is at most 32. Halving an accumulator moves no data: a thread holds part of each."""
    for bit in tl.static_range(4, -1, -1):
        if COUNT >> bit > 1:
            block = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()[(INDEX >> bit) & 1]
    return block
