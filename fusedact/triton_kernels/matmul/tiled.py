"""The two matmul kernels. Their inputs are `a` and one `b`, or two for a gated layer, which share each read of `a`.

float32 is never multiplied as TF32, because Triton truncates the factors to it, which biases the result towards zero.
"""

from __future__ import annotations

from fusedact.language import jit, tl
from fusedact.triton_kernels.common.epilogue import Program, finish
from fusedact.triton_kernels.common.tile import Tile, column_slice, multiple, offsets, pointers
from fusedact.triton_kernels.matmul.matrices import Batch

GROUP_M = tl.constexpr(8)


@jit
def pick_tile(index: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tl.tuple:
    """(batch, pid_m, pid_n), walking GROUP_M rows of tiles at a time, so that concurrent tiles share operands in L2."""
    batch, index = index // (tiles_m * tiles_n), index % (tiles_m * tiles_n)
    first_m, index = index // (GROUP_M * tiles_n) * GROUP_M, index % (GROUP_M * tiles_n)
    height = tl.minimum(tiles_m - first_m, GROUP_M)
    return batch, first_m + index % height, index // height


@jit
def matmul_pointer(
    inputs: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    views: tl.tuple,
    a_batch: Batch,
    b_batch: Batch,
    sizes: tl.tuple,
    M_UNIT: tl.constexpr,
    N_UNIT: tl.constexpr,
    K_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile a program, for any strides on any card. Grid axis 1 splits K, and each split has its own output rows."""
    M, N, K = multiple(sizes.M, M_UNIT), multiple(sizes.N, N_UNIT), multiple(sizes.K, K_UNIT)
    tiles_m = tl.cdiv(M, BLOCK_M)
    batch, pid_m, pid_n = pick_tile(tl.program_id(0).to(INDEX), tiles_m, tl.cdiv(N, BLOCK_N))
    split = tl.program_id(1).to(INDEX)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < M, offs_n < N

    first_k = split * sizes.steps * BLOCK_K
    steps = tl.minimum(sizes.steps, tl.cdiv(K - first_k, BLOCK_K)).to(tl.int32)
    tl.assume(steps > 0)  # or the compiler emits a second epilogue for K = 0, and serialises the tensor cores
    a_ptr = inputs[0] + offsets(batch, a_batch.axes, a_batch.unit)
    b_ptr = inputs[1] + offsets(batch, b_batch.axes, b_batch.unit)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    acc2 = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        offs_k = first_k + step * BLOCK_K + tl.arange(0, BLOCK_K)
        mask_a, mask_b = mask_m[:, None], mask_n[None, :]
        if not EVEN_K:
            mask_a, mask_b = mask_a & (offs_k < K)[None, :], mask_b & (offs_k < K)[:, None]
        a = tl.load(pointers(a_ptr, views[0], offs_m, offs_k), mask_a, 0.0)
        b = tl.load(pointers(b_ptr, views[1], offs_k, offs_n), mask_b, 0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
        if len(inputs) == 3:
            b2 = tl.load(pointers(inputs[2], views[2], offs_k, offs_n), mask_b, 0.0)
            acc2 = tl.dot(a, b2, acc2, input_precision="ieee")

    rows = (split * sizes.batches + batch) * M + offs_m
    tile = Tile(rows, offs_n, mask_m, mask_n, batch * tiles_m + pid_m, pid_n, ())
    if len(inputs) == 3:
        finish((acc, acc2), tile, outputs, operands, sums, program)
    else:
        finish((acc,), tile, outputs, operands, sums, program)


@jit
def fetch(
    desc: tl.tensor_descriptor, batch: tl.tensor, row: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        row, col = col, row
    if len(desc.block_shape) == 3:
        block = desc.load([batch, row, col]).reshape(desc.block_shape[1], desc.block_shape[2])
    else:
        block = desc.load([row, col])
    if TRANSPOSED:
        block = block.T
    return block


@jit
def stagger(cycles: tl.tensor) -> None:
    """Hold back an SM's second program of four warps, so that its epilogues fall under the first one's main loops."""
    SPIN: tl.constexpr = """{
        .reg .b32 warp, start, waited; .reg .pred again;
        mov.u32 $0, 0; mov.u32 warp, %warpid; mov.u32 start, %clock;
        SPIN: mov.u32 waited, %clock; sub.u32 waited, waited, start;
        setp.lt.u32 again, waited, $1; setp.ge.and.u32 again, warp, 4, again; @again bra SPIN;
    }"""
    tl.inline_asm_elementwise(SPIN, "=r,r", [cycles], tl.int32, is_pure=False, pack=1)


@jit
def matmul_tma(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    b2_desc: tl.tensor_descriptor,
    out0_desc: tl.tensor_descriptor,
    out1_desc: tl.tensor_descriptor,
    out2_desc: tl.tensor_descriptor,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    sizes: tl.tuple,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    B2_TRANSPOSED: tl.constexpr,
    BATCHED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    FLATTEN: tl.constexpr,
    STAGGERED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Persistent: a program for each SM walks the tiles, and loads the next one during this one's epilogue.

    The descriptors are arguments of their own because Triton 3.6 cannot launch a tuple of them.
    """
    M, N = sizes.M, multiple(sizes.N, 16 * 8 // a_desc.dtype.primitive_bitwidth)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tl.assume(sizes.steps > 0)
    WIDTH: tl.constexpr = BLOCK_N // SLICES
    if STAGGERED:  # by one tile's main loop: an SM of Hopper does 2,048 multiply-adds a cycle
        stagger(sizes.steps * (BLOCK_M * BLOCK_N * BLOCK_K // 2048))
    # The epilogue counts the tiles for itself: sharing the loads' index would tie it to their pipeline stage.
    finished = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), sizes.batches * tiles_m * tiles_n, tl.num_programs(0), flatten=FLATTEN):
        batch, pid_m, pid_n = pick_tile(index, tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        acc2 = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(sizes.steps):
            a = fetch(a_desc, batch, pid_m * BLOCK_M, step * BLOCK_K, A_TRANSPOSED)
            acc = tl.dot(a, fetch(b_desc, batch, step * BLOCK_K, pid_n * BLOCK_N, B_TRANSPOSED), acc)
            if b2_desc is not None:
                acc2 = tl.dot(a, fetch(b2_desc, batch, step * BLOCK_K, pid_n * BLOCK_N, B2_TRANSPOSED), acc2)

        finished += tl.num_programs(0)
        batch, pid_m, pid_n = pick_tile(finished, tiles_m, tiles_n)
        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        rows, row_block = batch.to(INDEX) * M + offs_m, batch.to(INDEX) * tiles_m + pid_m
        # A slice at a time: the buffer that stages the stores shrinks, which leaves room for another pipeline stage.
        for i in tl.static_range(SLICES):
            first_n = pid_n * BLOCK_N + i * WIDTH
            offs_n = first_n.to(INDEX) + tl.arange(0, WIDTH)
            if BATCHED:
                corner: tl.tuple = (batch, pid_m * BLOCK_M, first_n)
            else:
                corner = (pid_m * BLOCK_M, first_n)
            if b2_desc is None:
                products: tl.tuple = (column_slice(acc, i, SLICES),)
            else:
                products = (column_slice(acc, i, SLICES), column_slice(acc2, i, SLICES))
            tile = Tile(rows, offs_n, offs_m < M, offs_n < N, row_block, pid_n.to(INDEX) * SLICES + i, corner)
            finish(products, tile, (out0_desc, out1_desc, out2_desc), operands, sums, program)
