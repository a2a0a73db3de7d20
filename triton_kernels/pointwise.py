"""An epilogue on its own, in one pass over tensors that are already in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusedact.triton_kernels.epilogue import Program
from fusedact.triton_kernels.language import jit, tl
from fusedact.triton_kernels.launch import Launch, cdiv
from fusedact.triton_kernels.layout import Layout
from fusedact.triton_kernels.stage import Epilogue, Stage
from fusedact.triton_kernels.tile import Tile, load, multiple, view_of
from fusedact.triton_kernels.tiling import pointwise_tile


@jit
def pointwise_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    views: tl.tuple,
    terms: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    N_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    pid = tl.program_id(0).to(INDEX)
    pid_m, pid_n = pid // tl.cdiv(N, BLOCK_N), pid % tl.cdiv(N, BLOCK_N)
    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = Tile(rows, cols, rows < M, cols < multiple(N, N_UNIT), pid_m, pid_n, ())

    value = tl.broadcast_to(load(inputs[0], views[0], tile), (BLOCK_M, BLOCK_N))
    if len(terms) > 0:
        term_ptr = inputs[0]
        for _ in range(terms[0] - 1):
            term_ptr += multiple(terms[1], N_UNIT)
            value += load(term_ptr, views[0], tile)
    if len(inputs) == 1:
        products: tl.tuple = (value,)
    else:
        products = (value, tl.broadcast_to(load(inputs[1], views[1], tile), (BLOCK_M, BLOCK_N)))
    program.run(products, tile, outputs, operands, sums, program)


def plan_pointwise(inputs: Sequence[Layout], epilogue: Epilogue, terms: int = 1) -> Stage:
    """Run `epilogue` on `inputs`, or with `terms`, on the sum of that many dense first inputs laid end to end."""
    output = epilogue.output
    inputs = [layout.expand(output.shape) for layout in inputs]
    # The columns are as many of the innermost dimensions as every tensor walks with a single stride.
    order, layouts = output.order, [*inputs, *epilogue.broadcast]
    split = next(i for i in range(len(order) + 1) if all(len(layout.axes(order[i:])) <= 1 for layout in layouts))
    row_dims, col_dims = order[:split], order[split:]
    M, N = (math.prod(output.shape[dim] for dim in dims) for dims in (row_dims, col_dims))

    block_m, block_n, warps = pointwise_tile(M, N, reduces=any(epilogue.sums))
    blocks = cdiv(M, block_m), cdiv(N, block_n)
    stage = Stage(epilogue, row_dims, col_dims, blocks)
    launch = Launch(
        pointwise_kernel,
        (math.prod(blocks),),
        stage.program,
        tuple(view_of(layout, row_dims, col_dims) for layout in inputs),
        (terms, output.numel) if terms > 1 else (),
        M,
        N,
        N_UNIT=math.gcd(N, 8),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=epilogue.index_type(*inputs),
        num_warps=warps,
    )
    return stage.bind("pointwise kernel", launch)
