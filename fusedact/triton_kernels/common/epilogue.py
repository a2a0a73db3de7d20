"""What happens to a tile of products before it leaves the registers. Every kernel ends in `evaluate`.

An epilogue reaches a kernel as a short list of instructions, which the compiler unrolls. They work on numbered float32
values: first the kernel's products (two where the layer is gated), then the operands, then each instruction's result.
render.py writes the list on the host.

Triton 3.6 shapes this file in three ways. A tuple that holds a function can be passed but not assigned, `len` fails on
such a tuple and on one that holds None, and a function cannot return None inside a tuple.
"""

from __future__ import annotations

from typing import NamedTuple

from fusedact.language import JitFunction, jit, tl
from fusedact.triton_kernels.common.tile import Tile, View, load, store


class Instruction(NamedTuple):
    """The next value is `function(*sources, *params)`."""

    function: JitFunction
    sources: tuple[tl.constexpr, ...]  # the numbers of earlier values
    params: tuple[float, ...]  # known only at run time, so that a new slope or bound needs no compilation
    owner: tuple[tl.constexpr, ...] = ()  # tells apart users' activations that share a function, so each is checked


class Reduction(NamedTuple):
    axis: tl.constexpr | None  # 0 sums a tile's rows and 1 its columns; None leaves all summing to the host
    stride: int  # from one tile's partial sums to the next's


class Program(NamedTuple):
    """The kernel argument that says what the epilogue computes, and on which layouts."""

    instructions: tuple[Instruction, ...]
    stored: tuple[tl.constexpr, ...]  # the number of the value that each output receives
    returned: tuple[tl.constexpr, ...]  # the numbers of the values that `evaluate` returns
    output: View  # which all outputs share
    operands: tuple[View, ...]
    sums: tuple[Reduction, ...]


@jit
def read(
    operands: tl.tuple, program: Program, tile: Tile, FETCHED: tl.constexpr = -1, fetched: tl.tensor = None
) -> tl.tuple:
    """A kernel that has fetched one operand's tile ahead of time passes that operand's position, and the tile."""
    values: tl.tuple = ()
    for i in tl.static_range(len(operands)):
        if i == FETCHED:
            values = values + (fetched.to(tl.float32),)
        else:
            values = values + (load(operands[i], program.operands[i], tile),)
    return values


@jit
def evaluate(products: tl.tuple, tile: Tile, outputs: tl.tuple, operands: tl.tuple, program: Program) -> tl.tuple:
    """Run the instructions on `operands` as `read` loaded them, and store each output once, as soon as it is known.

    A backward epilogue returns the values to sum, which the kernel passes to `reduce`, at once or after adding up those
    of several tiles. A block's first epilogue can return the hidden layer, which the kernel then multiplies again.
    """
    values = products + operands
    for i in tl.static_range(len(products)):
        _store(outputs, program, tile, products[i], i)
    COUNT: tl.constexpr = program.instructions.__len__()
    for i in tl.static_range(COUNT):
        value = _execute(program.instructions[i], values)
        _store(outputs, program, tile, value, len(values))
        values = values + (value,)
    return _pick(values, program.returned)


@jit
def _execute(instruction: Instruction, values: tl.tuple) -> tl.tensor:
    return instruction.function(*_pick(values, instruction.sources), *instruction.params)


@jit
def _pick(values: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    picked: tl.tuple = ()
    for i in tl.static_range(len(numbers)):
        picked = picked + (values[numbers[i]],)
    return picked


@jit
def _store(outputs: tl.tuple, program: Program, tile: Tile, value: tl.tensor, NUMBER: tl.constexpr) -> None:
    for i in tl.static_range(len(program.stored)):
        if program.stored[i] == NUMBER:
            store(outputs[i], program.output, tile, value)


@jit
def reduce(sums: tl.tuple, program: Program, tile: Tile, values: tl.tuple) -> None:
    """Write this tile's own partial sums: atomics would add them in a different order on every run."""
    for i in tl.static_range(len(sums)):
        _reduce(sums[i], program.sums[i], program, tile, values[i])


@jit
def _reduce(ptr: tl.tensor, how: Reduction, program: Program, tile: Tile, value: tl.tensor) -> None:
    if how.axis is None:
        store(ptr, program.output, tile, value)
    elif how.axis == 1:
        partial = tl.sum(tl.where(tile.col_mask[None, :], value, 0.0), 1)
        tl.store(ptr + tile.col_block * how.stride + tile.rows, partial, tile.row_mask)
    else:
        partial = tl.sum(tl.where(tile.row_mask[:, None], value, 0.0), 0)
        tl.store(ptr + tile.row_block * how.stride + tile.cols, partial, tile.col_mask)


@jit
def finish(
    products: tl.tuple, tile: Tile, outputs: tl.tuple, operands: tl.tuple, sums: tl.tuple, program: Program
) -> None:
    """The whole epilogue of one tile."""
    reduce(sums, program, tile, evaluate(products, tile, outputs, read(operands, program, tile), program))
