"""Runs a block on a few of its rows at a time, so that its hidden tensor stays small.

Each chunk frees its hidden tensor before the next asks for one of the same size, so the allocator hands out one buffer
again and again. On a CPU that buffer stays in the cache, and its pages are mapped only once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fusedact.backends.candidate import Forward
from fusedact.ir import Operand
from fusedact.ir.layout import VECTOR_BYTES, Layout
from fusedact.ops.base import Problem, Shape
from fusedact.triton_kernels.common.launch import cdiv


class Chunk(NamedTuple):
    """A box of the result: one start and one size for each of its dimensions but the last."""

    starts: Shape
    sizes: Shape

    def within(self, layout: Layout) -> tuple[Layout, int]:
        """The part of a tensor that broadcasts to the result's rows, and the offset of its first element."""
        shape, offset = list(layout.shape), 0
        for dim in range(-2, -len(shape) - 1, -1):
            if shape[dim] > 1:
                shape[dim] = self.sizes[dim + 1]
                offset += self.starts[dim + 1] * layout.strides[dim]
        aligned = layout.aligned and offset * layout.dtype.itemsize % VECTOR_BYTES == 0
        return layout._replace(shape=tuple(shape), aligned=aligned), offset


def chunks(shape: Shape, most_rows: int) -> list[Chunk]:
    """Boxes of about equal size that cover `shape`. They keep the inner dimensions whole where those fit."""
    sizes: list[int] = []
    for size in reversed(shape):
        room = max(1, most_rows // math.prod(sizes))
        sizes.insert(0, cdiv(size, cdiv(size, room)))
    starts = itertools.product(*[range(0, size, step) for size, step in zip(shape, sizes)])
    return [Chunk(start, tuple(min(n, size - i) for i, n, size in zip(start, sizes, shape))) for start in starts]


def in_chunks(problem: Problem, most_rows: int, plan: Callable[[Problem], Forward]) -> Forward:
    """The forward of a block that needs no gradients. `plan` gives the forward of one chunk."""
    op, result = problem.op, problem.result
    _, *weights = op.factors
    forwards: dict[tuple[Layout | None, ...], Forward] = {}
    steps = []
    for chunk in chunks(result.shape[:-1], most_rows):
        parts = {name: chunk.within(layout) for name, layout in problem.operands.items() if name not in weights}
        parts = {name: (part, offset) for name, (part, offset) in parts.items() if part != problem.operands[name]}
        layouts = op.arrange(**problem.operands | {name: part for name, (part, _) in parts.items()})
        if layouts not in forwards:
            smaller = op.problem(problem.activation, layouts, problem.needs_grad, problem.device, problem.tf32)
            forwards[layouts] = plan(smaller)
        steps.append((forwards[layouts].run, op.arrange(**parts), chunk.within(result)))

    def run(*operands: Operand) -> Sequence[Tensor]:
        y = result.empty(problem.device)
        for forward, parts, destination in steps:
            (rows,) = forward(*[_view(operand, *part) if part else operand for operand, part in zip(operands, parts)])
            _view(y, *destination).copy_(rows)
            del rows  # or the next chunk could not have its memory
        return [y]

    first, *_ = forwards.values()
    return first._replace(run=run, description=f"{len(steps)} chunks of rows, each by {first.description}")


def _view(tensor: Operand, layout: Layout, offset: int) -> Tensor:
    assert tensor is not None
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + offset)
