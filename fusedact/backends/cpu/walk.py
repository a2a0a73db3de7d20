"""The kernel that walks an epilogue's graph over a box of its output, one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fusedact.backends.cpu.code import FLOAT, Cell, Var
from fusedact.backends.cpu.language import Function
from fusedact.backends.cpu.launch import Number, Task
from fusedact.backends.cpu.memory import Piece, Pointer, pieces

LANES = 16  # floats, which make a line of the cache. Longer vectors waste more at the end of a short row

Argument = Pointer | Var | None  # what came as a tensor, as a number, or not at all


class Spacing(Enum):
    """Of a tensor's elements along a row of the output."""

    SAME = auto()
    ADJACENT = auto()
    STRIDED = auto()


class Instruction(NamedTuple):
    function: Function
    sources: tuple[int, ...]


class Program(NamedTuple):
    """The tensors are those that the graph reads, then the `own` ones of `row`, then the stores, and then the sums.

    The values are numbered: first those that are read, and then the instructions' results.
    """

    row: Callable[..., None]  # writes the code of one row, from a `Row` and the own tensors along it
    own: int
    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]
    sums: tuple[int, ...]
    returns: tuple[int, ...]
    spacings: tuple[Spacing, ...]
    kind: str  # of the arithmetic


class Axis(NamedTuple):
    """One loop over the output."""

    size: Number
    strides: tuple[Number, ...]  # of each tensor
    block: Number = 1  # a task's share of `size`
    blocks: Number = 1
    jumps: tuple[Number, ...] = ()  # of each tensor from block to block, beyond its strides: to other partial sums


class Line:
    """One argument along a row of the output."""

    def __init__(self, argument: Pointer | Var, spacing: Spacing, stride: Var) -> None:
        self._argument, self.is_constant = argument, spacing is Spacing.SAME
        self._stride = stride if spacing is Spacing.STRIDED else None

    @property
    def start(self) -> Pointer:
        assert isinstance(self._argument, Pointer)
        return self._argument

    def first(self) -> Var:
        return self._argument if isinstance(self._argument, Var) else self._argument.load()

    def load(self, piece: Piece, mask: Var | None) -> Var:
        return self._at(piece.position).load(piece.lanes, mask, self._stride)

    def store(self, piece: Piece, x: Var, mask: Var | None) -> None:
        self._at(piece.position).store(x, mask, self._stride)

    def _at(self, position: Var) -> Pointer:
        return self.start + (position if self._stride is None else position * self._stride)


class Row:
    """The graph along one row, or along a task's part of it. It may be walked several times, and written once."""

    def __init__(
        self, program: Program, lines: Sequence[Line], bounds: tuple[Var, Var], params: Sequence[Sequence[Var]]
    ) -> None:
        self._program, self._params, (self._start, self.stop) = program, params, bounds
        code, kind = self.stop.code, program.kind
        self.lanes = LANES if kind == FLOAT else code.target.lanes
        self.zero, reads = code.constant(0.0, kind, self.lanes), len(lines) - len(program.stores) - len(program.sums)
        self._stored, self._summed = lines[reads:][: len(program.stores)], lines[reads:][len(program.stores) :]
        self._read = {x: Cell(self.spread(x.first()) if x.is_constant else self.zero) for x in lines[:reads]}
        self._totals = {line: Cell(self.zero) for line in self._summed if line.is_constant}

    def spread(self, scalar: Var) -> Var:
        return scalar.to(self._program.kind).splat(self.lanes)

    def walk(self) -> Iterator[tuple[Piece, list[Var]]]:
        """Each piece, with the products and the loads there."""
        for piece in pieces(self._start, self.stop, self.lanes):
            for mask in piece.masks():
                for line, cell in self._read.items():
                    if not line.is_constant:
                        cell.set(line.load(piece, mask).to(self._program.kind))
            yield piece, [cell.get() for cell in self._read.values()]

    def evaluate(self, read: Sequence[Var]) -> list[Var]:
        """All values. LLVM drops those that nothing uses."""
        values = list(read)
        for (function, sources), params in zip(self._program.instructions, self._params):
            values.append(function(*[values[source] for source in sources], *map(self.spread, params)))
        return values

    def returned(self, values: Sequence[Var]) -> list[Var]:
        return [values[number] for number in self._program.returns]

    def write(self, piece: Piece, values: Sequence[Var]) -> None:
        """The stores and the sums."""
        for mask in piece.masks():
            for line, number in zip(self._stored, self._program.stores):
                line.store(piece, values[number], mask)
            for line, number in zip(self._summed, self._program.sums):
                if line.is_constant:
                    self._totals[line].add(values[number] if mask is None else mask.select(values[number], 0.0))
                else:
                    line.store(piece, line.load(piece, mask) + values[number], mask)

    def finish(self) -> None:
        for line, total in self._totals.items():
            line.start.store(line.first() + total.get().reduce("fadd"))


def graph_kernel(task: Task, numbers: tuple, *arguments: Argument, program: Program) -> None:
    axes, params = numbers
    code, index, bounds = task.code, task.number, list[tuple[Var, Var]]()
    for axis in reversed(axes):
        index, block = index // axis.blocks, index % axis.blocks
        bounds.insert(0, (block * axis.block, (block * axis.block + axis.block).at_most(axis.size)))
        arguments = _moved(arguments, block, axis.jumps)

    def loops(arguments: Sequence[Argument], depth: int) -> None:
        if depth == len(axes) - 1:
            return _row(program, arguments, axes[depth].strides, bounds[depth], params)
        for position in code.range(*bounds[depth]):
            loops(_moved(arguments, position, axes[depth].strides), depth + 1)

    loops(arguments, 0)


def _moved(arguments: Sequence[Argument], count: Var, strides: Sequence[Var]) -> tuple[Argument, ...]:
    return tuple(x + count * stride if isinstance(x, Pointer) else x for x, stride in zip(arguments, strides))


def _row(
    program: Program,
    arguments: Sequence[Argument],
    strides: Sequence[Var],
    bounds: tuple[Var, Var],
    params: Sequence[Sequence[Var]],
) -> None:
    along = zip(arguments, program.spacings, strides)
    lines = [None if x is None else Line(x, spacing, stride) for x, spacing, stride in along]
    written = len(lines) - len(program.stores) - len(program.sums)
    of_graph = [line for line in (*lines[: written - program.own], *lines[written:]) if line]
    row = Row(program, of_graph, bounds, params)
    program.row(row, *lines[written - program.own : written])
    row.finish()
