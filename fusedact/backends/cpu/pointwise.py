"""An epilogue's graph in one pass over tensors of any layout.

A task is a box of the output, and has partial sums of its own. The boxes follow from the shape alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedact.backends.cpu.code import DOUBLE, FLOAT, Cell, Var
from fusedact.backends.cpu.language import lowered
from fusedact.backends.cpu.launch import CPU, Launch, Task
from fusedact.backends.cpu.memory import Pointer, pieces
from fusedact.backends.cpu.walk import LANES, Axis, Instruction, Program, Row, Spacing, graph_kernel
from fusedact.ir.graph import EpilogueGraph, Product, Tensors
from fusedact.ir.layout import Layout
from fusedact.triton_kernels.common.launch import cdiv
from fusedact.triton_kernels.common.render import function_of

NUMBER = Layout((), (), torch.float32)  # of an argument that is no tensor

_TASK_ELEMENTS = 2**14
# The rows that go into one partial sum. Fewer would write too many partials, and more would lose accuracy.
_FEWEST_TERMS, _MOST_TERMS = 64, 512
_FEWEST_AXES = 3  # a tensor with fewer gets axes of size 1, so that a batch of one needs no kernel of its own
_SPACINGS = {0: Spacing.SAME, 1: Spacing.ADJACENT}


def pointwise_row(row: Row) -> None:
    for piece, read in row.walk():
        row.write(piece, row.evaluate(read))


class VectorPass:
    """The `Pass` of a CPU. With `dtype` float64, the graph may only add, subtract and multiply.

    Any other `row` gets whole rows along the last axis, and may read or write its `own` arguments along them.
    """

    def __init__(
        self,
        inputs: Sequence[Layout],
        graph: EpilogueGraph,
        *,
        dtype: torch.dtype = torch.float32,
        row: Callable[..., None] = pointwise_row,
        own: Sequence[Layout] = (),
    ) -> None:
        self._outputs, self._dtype = [graph.output.to(store.dtype) for store in graph.stores], dtype
        targets, whole_rows = [each.target.like() for each in graph.sums], row is not pointwise_row
        axes = merged_axes(graph.output, [*inputs, *graph.loaded, *own, *self._outputs, *targets], whole_rows)
        axes = [Axis(1, (0,) * len(axes[0].strides))] * (_FEWEST_AXES - len(axes)) + axes
        axes, parts = _divided(axes, targets, whole_rows)
        self._sums = [(count * target.numel, plan_total(count, target)) for count, target in zip(parts, targets)]

        number = [*map(Product, range(len(inputs))), *graph.loads, *graph.applied].index
        program = Program(
            row,
            len(own),
            tuple(Instruction(lowered(function_of(x)), tuple(map(number, x.sources))) for x in graph.applied),
            stores=tuple(number(each.value) for each in graph.stores),
            sums=tuple(number(each.value) for each in graph.sums),
            returns=tuple(map(number, graph.returns[len(graph.sums) :])),
            spacings=tuple(_SPACINGS.get(stride, Spacing.STRIDED) for stride in axes[-1].strides),
            kind=DOUBLE if dtype == torch.float64 else FLOAT,
        )
        self._launch = Launch(
            graph_kernel,
            (tuple(axes), tuple(tuple(map(float, value.params)) for value in graph.applied)),
            tasks=math.prod(axis.blocks for axis in axes) if graph.output.numel else 0,
            elements=graph.output.numel,
            writes=len(own) + len(graph.stores) + len(graph.sums),
            program=program,
        )

    def __call__(
        self,
        inputs: Tensors,
        operands: Tensors,
        overwrite: int | None = None,
        own: Sequence[Tensor | float | None] = (),
    ) -> list[Tensor]:
        outputs = [inputs[0] if i == overwrite else layout.empty(CPU) for i, layout in enumerate(self._outputs)]
        partials = [torch.zeros(size, dtype=self._dtype, device=CPU) for size, _ in self._sums]
        self._launch(*inputs, *operands, *own, *outputs, *partials)
        return outputs + [total(each) for (_, total), each in zip(self._sums, partials)]


def merged_axes(output: Layout, layouts: Sequence[Layout], whole_rows: bool = False) -> list[Axis]:
    """The fewest loops that walk every tensor in the output's order, from the outermost. The last is the row."""
    expanded, last = [layout.expand(output.shape) for layout in layouts], len(output.shape) - 1
    each = [Axis(size, tuple(layout.strides[dim] for layout in expanded)) for dim, size in enumerate(output.shape)]
    axes: list[Axis] = []
    for axis in [each[dim] for dim in output.order if each[dim].size > 1 and not (whole_rows and dim == last)]:
        continues = bool(axes) and axes[-1].strides == tuple(axis.size * stride for stride in axis.strides)
        axes.append(axis._replace(size=axis.size * axes.pop().size) if continues else axis)
    return [*axes, each[last]] if whole_rows else axes or [Axis(1, (0,) * len(layouts))]


def _divided(axes: Sequence[Axis], sums: Sequence[Layout], whole_rows: bool) -> tuple[list[Axis], list[int]]:
    """The axes with their blocks, and how many partials each sum has. The sums are the last of the tensors."""
    divided: list[Axis] = []
    first = len(axes[0].strides) - len(sums)
    parts, terms = [1] * len(sums), [1] * len(sums)
    for axis in reversed(axes):
        shared = [i for i, stride in enumerate(axis.strides[first:]) if not stride]
        room = max(1, _TASK_ELEMENTS // math.prod(each.block for each in divided))
        if divided and shared:
            room = min(max(room, _FEWEST_TERMS // min(terms[i] for i in shared)), _MOST_TERMS)
        elif not divided and whole_rows:
            room = axis.size
        blocks = cdiv(axis.size, room)
        block = cdiv(axis.size, blocks) if divided else min(axis.size, room)  # a row's blocks end with whole vectors
        jumps = [0] * len(axis.strides)
        for i in shared:
            jumps[first + i] = parts[i] * sums[i].numel
            parts[i], terms[i] = parts[i] * blocks, terms[i] * block
        divided.insert(0, axis._replace(block=block, blocks=blocks, jumps=tuple(jumps)))
    return divided, parts


def total_kernel(task: Task, numbers: tuple[Var, Var], partials: Pointer, total: Pointer) -> None:
    (parts, size), code, start = numbers, task.code, task.number * LANES
    for piece in pieces(start, (start + LANES).at_most(size), LANES):
        for mask in piece.masks():
            cell = Cell(code.constant(0.0, DOUBLE, LANES))
            for part in code.range(0, parts):
                cell.add((partials + (part * size + start)).load(LANES, mask).to(DOUBLE))
            (total + start).store(cell.get(), mask)


def plan_total(parts: int, target: Layout) -> Callable[[Tensor], Tensor]:
    """Adds up `parts` dense targets that are laid end to end, in order and in float64."""
    size = target.numel
    launch = Launch(total_kernel, (parts, size), tasks=cdiv(size, LANES), elements=parts * size, writes=1)

    def run(partials: Tensor) -> Tensor:
        total = target.empty(CPU)
        launch(partials, total)
        return total

    return run
