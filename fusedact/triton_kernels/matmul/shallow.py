"""A matmul for so small a K that moving the output is most of the work: 1x1 convolutions and narrow layers."""

from __future__ import annotations

from fusedact.language import jit, tl
from fusedact.triton_kernels.common.epilogue import Program, evaluate, read, reduce
from fusedact.triton_kernels.common.tile import Tile, multiple
from fusedact.triton_kernels.matmul.tiled import fetch


@jit
def matmul_shallow(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    b2_desc: None,
    operand_desc: tl.tensor_descriptor,
    out0_desc: tl.tensor_descriptor,
    out1_desc: tl.tensor_descriptor,
    out2_desc: None,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    sizes: tl.tuple,
    B_TRANSPOSED: tl.constexpr,
    FETCHED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program keeps the weights of its columns in shared memory, and walks down the rows.

    K is unrolled, so the loop that Triton pipelines is the one over tiles. That fetches `operand_desc`, the operand at
    position FETCHED, whole tiles ahead of its use. It is launched as the ping-pong kernel is, but takes no gated layer.
    """
    pid_n = tl.program_id(0)
    first_n = pid_n * BLOCK_N
    cols = first_n.to(INDEX) + tl.arange(0, BLOCK_N)
    weights: tl.tuple = ()
    for step in tl.static_range(STEPS):
        weights = weights + (fetch(b_desc, 0, step * BLOCK_K, first_n, B_TRANSPOSED),)
    for pid_m in tl.range(tl.program_id(1), tl.cdiv(sizes.M, BLOCK_M), tl.num_programs(1), num_stages=STAGES):
        first_m = pid_m * BLOCK_M
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in tl.static_range(STEPS):
            acc = tl.dot(a_desc.load([first_m, step * BLOCK_K]), weights[step], acc)
        rows = first_m.to(INDEX) + tl.arange(0, BLOCK_M)
        tile = Tile(rows, cols, rows < sizes.M, cols < multiple(sizes.N, 8), pid_m, pid_n, (first_m, first_n))
        if operand_desc is None:
            values = read(operands, program, tile)
        else:
            values = read(operands, program, tile, FETCHED, operand_desc.load([first_m, first_n]))
        reduce(sums, program, tile, evaluate((acc,), tile, (out0_desc, out1_desc), values, program))
