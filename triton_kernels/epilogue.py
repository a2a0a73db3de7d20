"""What happens to a tile of products before it leaves the registers. Every kernel ends in one of these.

An epilogue is handed its float32 `products` (two where the layer is gated), and tuples of `outputs` to write,
`operands` to read and `sums` to reduce into, in which None marks what this call does without.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fusedact.triton_kernels.language import jit, tl
from fusedact.triton_kernels.tile import Tile, load, store, tile_mask


class Program(NamedTuple):
    """The kernel argument that says which epilogue runs, with which activation, on which layouts."""

    run: Any
    forward: Any
    backward: Any
    params: Any
    recompute: Any  # the derivative is a function of the activation's output, but its input was saved
    output: Any  # the View that all outputs share
    operands: Any  # a View for each
    sums: Any  # a Reduction for each


class Reduction(NamedTuple):
    axis: Any  # 0 sums a tile's rows and 1 its columns; None leaves all summing to the host
    stride: Any  # from one tile's partial sums to the next's


@jit
def reduce(ptr: tl.tensor, how: Reduction, program: Program, tile: Tile, value: tl.tensor) -> None:
    """Write this tile's own partial sums: atomics would add them in a different order on every run."""
    if how.axis is None:
        store(ptr, program.output, tile, value)
    else:
        partial = tl.sum(tl.where(tile_mask(tile), value, 0.0), how.axis)
        if how.axis == 0:
            tl.store(ptr + tile.row_block * how.stride + tile.cols, partial, tile.col_mask)
        else:
            tl.store(ptr + tile.col_block * how.stride + tile.rows, partial, tile.row_mask)


@jit
def _parameters(program: Program, operands: tl.tuple, tile: Tile) -> tl.tuple:
    """The activation's parameters: numbers, or PReLU's slope, which is a layer's last operand."""
    if operands[3] is None:
        params = program.params
    else:
        params = (load(operands[3], program.operands[3], tile),)
    return params


@jit
def _load_saved(operands: tl.tuple, INDEX: tl.constexpr, program: Program, tile: Tile, like: tl.tensor) -> tl.tensor:
    # The select, never true, pins the loaded tile to the accumulator's register layout. Without it the compiler
    # evaluates the activation twice, in two layouts, and spills.
    return tl.where(tile.row_block < 0, like, load(operands[INDEX], program.operands[INDEX], tile))


@jit
def layer_forward(
    products: tl.tuple, tile: Tile, outputs: tl.tuple, operands: tl.tuple, sums: tl.tuple, program: Program
) -> None:
    """Operands: scale, bias, residual, slope. Outputs: the result, the pre-activation, the bare product."""
    z = products[0]
    store(outputs[2], program.output, tile, z)
    if operands[0] is not None:
        z *= load(operands[0], program.operands[0], tile)
    if operands[1] is not None:
        z += load(operands[1], program.operands[1], tile)
    if operands[2] is not None:
        z += load(operands[2], program.operands[2], tile)
    store(outputs[1], program.output, tile, z)
    store(outputs[0], program.output, tile, program.forward(z, *_parameters(program, operands, tile)))


@jit
def layer_backward(
    products: tl.tuple, tile: Tile, outputs: tl.tuple, operands: tl.tuple, sums: tl.tuple, program: Program
) -> None:
    """The product is dy. Operands: what forward saved, scale, forward's bare product, slope.

    Outputs: the gradient of forward's product, the activation's output rebuilt.
    Sums: the gradients of scale, bias, residual and slope.
    """
    dy = products[0]
    params = _parameters(program, operands, tile)
    saved = dy
    if operands[0] is not None:
        saved = _load_saved(operands, 0, program, tile, dy)
    if outputs[1] is not None:
        store(outputs[1], program.output, tile, program.forward(saved, *params))
    if sums[3] is not None:
        reduce(sums[3], program.sums[3], program, tile, tl.where(saved > 0, 0.0, dy * saved))
    if program.recompute:
        saved = program.forward(saved, *params)
    dz = program.backward(dy, saved, *params)
    if sums[0] is not None:
        reduce(sums[0], program.sums[0], program, tile, dz * load(operands[2], program.operands[2], tile))
    for i in tl.static_range(1, 3):
        if sums[i] is not None:
            reduce(sums[i], program.sums[i], program, tile, dz)
    if operands[1] is not None:
        dz *= load(operands[1], program.operands[1], tile)
    store(outputs[0], program.output, tile, dz)


@jit
def gated_forward(
    products: tl.tuple, tile: Tile, outputs: tl.tuple, operands: tl.tuple, sums: tl.tuple, program: Program
) -> None:
    """The products are gate and up. Operands: their biases. Outputs: activation(gate) * up, gate, up."""
    gate, up = products
    if operands[0] is not None:
        gate += load(operands[0], program.operands[0], tile)
    if operands[1] is not None:
        up += load(operands[1], program.operands[1], tile)
    store(outputs[1], program.output, tile, gate)
    store(outputs[2], program.output, tile, up)
    store(outputs[0], program.output, tile, program.forward(gate, *program.params) * up)


@jit
def gated_backward(
    products: tl.tuple, tile: Tile, outputs: tl.tuple, operands: tl.tuple, sums: tl.tuple, program: Program
) -> None:
    """The product is the gradient of activation(gate) * up. Operands: gate, up.

    Outputs: the gradient of gate, the gradient of up, activation(gate) * up rebuilt. Sums: both biases' gradients.
    """
    dy = products[0]
    gate = _load_saved(operands, 0, program, tile, dy)
    y = program.forward(gate, *program.params)
    store(outputs[1], program.output, tile, dy * y)
    if sums[1] is not None:
        reduce(sums[1], program.sums[1], program, tile, dy * y)
    if operands[1] is not None:  # it is not kept where only up's gradient is needed
        up = _load_saved(operands, 1, program, tile, dy)
        store(outputs[2], program.output, tile, y * up)
        if program.recompute:
            gate = y
        d_gate = program.backward(dy * up, gate, *program.params)
        store(outputs[0], program.output, tile, d_gate)
        if sums[0] is not None:
            reduce(sums[0], program.sums[0], program, tile, d_gate)
