"""A persistent matmul for Hopper whose epilogues run while the tensor cores work.

One warp issues every TMA load. Two warpgroups take alternate tiles and take turns at the tensor cores, so that one's
epilogue runs under the other's main loop. It is written in Gluon, whose names change between Triton's releases, so
only the plan that uses it imports this module.

A gated layer's two weights are loaded next to each other, so that one MMA makes both of a tile's products.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedact.triton_kernels.common.epilogue import Program, evaluate, read, reduce
from fusedact.triton_kernels.common.tile import Tile, column_slice, multiple
from fusedact.triton_kernels.matmul.tiled import pick_tile

# Each has been renamed since Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret  # noqa: SLF001

# Registers for each thread. The producer's warp gives up its share, so that a consumer holds a tile and its epilogue.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(240), gl.constexpr(24)
LAUNCH_REGISTERS = 168  # the mean over the three warpgroups, which is what the launch asks for


def shared_layout(block_shape: Sequence[int]) -> gl.NVMMASharedLayout:
    """How a block of 16-bit elements lies in shared memory."""
    return gl.NVMMASharedLayout.get_default_for(list(block_shape), gl.float16)


class Ring(NamedTuple):
    """The barriers of a ring of buffers. Its use number `count` is of slot `count % slots`, in lap `count // slots`."""

    full: Any
    empty: Any


class Shared(NamedTuple):
    """What the producer and the consumers exchange in shared memory."""

    a_blocks: Any
    b_blocks: Any  # for a gated layer, the two weights' blocks alternate
    b_joined: Any  # the same memory, with a block for each step
    steps: Ring  # a slot holds one step's blocks of a and b
    operand_slices: Any
    tiles: Any  # a Ring, whose slot holds the slices of one tile of the fetched operand, or () if there is none
    turns: Any  # a barrier for each consumer, which opens when the tensor cores are its own


class Staged(NamedTuple):
    """An output as a target for `tile.store`: a slice goes to shared memory, and from there by TMA."""

    write: Any
    desc: Any
    buffers: Any  # the consumer's stores take these in rotation
    slot: Any


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=1)
    return barriers


@gluon.jit
def _buffers(desc: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(desc.dtype, [COUNT, desc.block_shape[0], desc.block_shape[1]], desc.layout)


@gluon.jit
def _claim(ring: Ring, count: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """Wait until a slot is free, and announce the bytes that will fill it. A new barrier passes a wait for parity 1."""
    SLOTS: gl.constexpr = ring.full.shape[0]
    slot = count % SLOTS
    mbarrier.wait(ring.empty.index(slot), (count // SLOTS & 1) ^ 1)
    mbarrier.expect(ring.full.index(slot), BYTES)
    return slot


@gluon.jit
def _receive(ring: Ring, count: gl.tensor) -> gl.tensor:
    SLOTS: gl.constexpr = ring.full.shape[0]
    slot = count % SLOTS
    mbarrier.wait(ring.full.index(slot), count // SLOTS & 1)
    return slot


@gluon.jit
def _own_tiles(sizes: gl.tuple, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.cdiv(sizes.M, BLOCK_M) * gl.cdiv(sizes.N, BLOCK_N) - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _place(number: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tuple:
    """(pid_m, pid_n) of this program's tile with this number."""
    index = gl.program_id(0) + number * gl.num_programs(0)
    _, pid_m, pid_n = pick_tile(index, gl.cdiv(sizes.M, BLOCK_M), gl.cdiv(sizes.N, BLOCK_N))
    return pid_m, pid_n


@gluon.jit
def _produce(
    a_desc: tma.tensor_descriptor,
    b_desc: tma.tensor_descriptor,
    b2_desc: tma.tensor_descriptor,
    operand_desc: tma.tensor_descriptor,
    shared: Shared,
    sizes: gl.tuple,
    B_TRANSPOSED: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = a_desc.block_shape[0]
    PRODUCTS: gl.constexpr = shared.b_blocks.shape[0] // shared.a_blocks.shape[0]
    STEP_BYTES: gl.constexpr = a_desc.block_type.nbytes + PRODUCTS * b_desc.block_type.nbytes
    for number in range(_own_tiles(sizes, BLOCK_M, BLOCK_N)):
        pid_m, pid_n = _place(number, sizes, BLOCK_M, BLOCK_N)
        row, col = pid_m * BLOCK_M, pid_n * BLOCK_N
        for step in range(sizes.steps):
            slot = _claim(shared.steps, number * sizes.steps + step, STEP_BYTES)
            full, k = shared.steps.full.index(slot), step * a_desc.block_shape[1]
            async_load(a_desc, [row, k], full, shared.a_blocks.index(slot))
            if b2_desc is not None:
                async_load(b_desc, [col, k], full, shared.b_blocks.index(2 * slot))
                async_load(b2_desc, [col, k], full, shared.b_blocks.index(2 * slot + 1))
            elif B_TRANSPOSED:
                async_load(b_desc, [col, k], full, shared.b_blocks.index(slot))
            else:
                async_load(b_desc, [k, col], full, shared.b_blocks.index(slot))
        if operand_desc is not None:
            WIDTH: gl.constexpr = operand_desc.block_shape[1]
            SLICES: gl.constexpr = BLOCK_N // WIDTH
            held = _claim(shared.tiles, number, operand_desc.block_type.nbytes * SLICES)
            for i in gl.static_range(SLICES):
                target = shared.operand_slices.index(held * SLICES + i)
                async_load(operand_desc, [row, col + i * WIDTH], shared.tiles.full.index(held), target)


@gluon.jit
def _multiply(
    shared: Shared,
    number: gl.tensor,
    steps: gl.tensor,
    ME: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> gl.tensor:
    acc = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16]))
    # The turns are needed for correctness too: a wait knows only a lap's parity, so nobody may wait two laps ahead.
    mbarrier.wait(shared.turns.index(ME), (number // 2 & 1) ^ (1 - ME))
    previous = 0
    for step in range(steps):
        slot = _receive(shared.steps, number * steps + step)
        b = shared.b_joined.index(slot)
        if B_TRANSPOSED:
            b = b.permute((1, 0))
        pending = warpgroup_mma(shared.a_blocks.index(slot), b, acc, is_async=True)
        acc = warpgroup_mma_wait(1, deps=(pending,))  # it is still being written: only the step before has finished
        mbarrier.arrive(shared.steps.empty.index(previous), pred=step > 0)
        previous = slot
    mbarrier.arrive(shared.turns.index(1 - ME))
    acc = warpgroup_mma_wait(0, deps=(acc,))
    mbarrier.arrive(shared.steps.empty.index(previous))
    return acc


@gluon.jit
def _write(target: Staged, tile: Tile, value: gl.tensor) -> None:
    value = value.to(target.desc.dtype)
    buffer = target.buffers.index(target.slot)
    tma.store_wait(target.buffers.shape[0] - 1)  # the store that last used this buffer has left it
    barrier()  # only the thread that issued a store can wait for it
    buffer.store(value)
    fence_async_shared()
    barrier()
    async_store(target.desc, tile.corner, buffer)


@gluon.jit
def _consume(
    out0_desc: tma.tensor_descriptor,
    out1_desc: tma.tensor_descriptor,
    out2_desc: tma.tensor_descriptor,
    operands: gl.tuple,
    sums: gl.tuple,
    program: Program,
    shared: Shared,
    staging: gl.shared_memory_descriptor,
    sizes: gl.tuple,
    ME: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    FETCHED: gl.constexpr,
    BLOCK_N: gl.constexpr,
    INDEX: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = out0_desc.block_shape[0]
    WIDTH: gl.constexpr = out0_desc.block_shape[1]
    SLICES: gl.constexpr = BLOCK_N // WIDTH
    PRODUCTS: gl.constexpr = shared.b_blocks.shape[0] // shared.a_blocks.shape[0]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    gl.assume(sizes.steps > 0)
    for number in range(ME, _own_tiles(sizes, BLOCK_M, BLOCK_N), 2):
        acc = _multiply(shared, number, sizes.steps, ME, B_TRANSPOSED, BLOCK_M, PRODUCTS * BLOCK_N)
        pid_m, pid_n = _place(number, sizes, BLOCK_M, BLOCK_N)
        rows = pid_m.to(INDEX) * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))
        if FETCHED >= 0:
            held = _receive(shared.tiles, number)
        for i in gl.static_range(SLICES):
            first_n = pid_n * BLOCK_N + i * WIDTH
            cols = first_n.to(INDEX) + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
            row_block, col_block, corner = pid_m.to(INDEX), pid_n.to(INDEX) * SLICES + i, (pid_m * BLOCK_M, first_n)
            tile = Tile(rows, cols, rows < sizes.M, cols < multiple(sizes.N, 8), row_block, col_block, corner)
            if FETCHED >= 0:
                fetched = shared.operand_slices.index(held * SLICES + i).load(LAYOUT)
                values = read(operands, program, tile, FETCHED, fetched)
            else:
                values = read(operands, program, tile)
            products: gl.tuple = ()
            for j in gl.static_range(PRODUCTS):
                product = column_slice(acc, j * SLICES + i, PRODUCTS * SLICES)
                products = products + (gl.convert_layout(product, LAYOUT, assert_trivial=True),)
            # A tuple that holds a function can be passed, but not assigned.
            summands = evaluate(
                products,
                tile,
                (
                    Staged(_write, out0_desc, staging, i % 2 if out1_desc is None else 0),
                    Staged(_write, out1_desc, staging, 1),
                    Staged(_write, out2_desc, staging, 2),
                ),
                values,
                program,
            )
            reduce(sums, program, tile, summands)
        if FETCHED >= 0:  # every warp had read the operand before the barriers of the last store
            mbarrier.arrive(shared.tiles.empty.index(held))
    tma.store_wait(0)


@gluon.jit
def matmul_pingpong(
    a_desc: tma.tensor_descriptor,
    b_desc: tma.tensor_descriptor,
    b2_desc: tma.tensor_descriptor,
    operand_desc: tma.tensor_descriptor,
    out0_desc: tma.tensor_descriptor,
    out1_desc: tma.tensor_descriptor,
    out2_desc: tma.tensor_descriptor,
    operands: gl.tuple,
    sums: gl.tuple,
    program: Program,
    sizes: gl.tuple,
    B_TRANSPOSED: gl.constexpr,
    FETCHED: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    HELD: gl.constexpr,
    INDEX: gl.constexpr,
) -> None:
    """`operand_desc` is the operand at position FETCHED, if there is one with a value for every element.

    Shared memory holds HELD of its tiles. That is an even number, so that each slot has one consumer.
    """
    a_blocks = _buffers(a_desc, STAGES)
    if b2_desc is None:
        b_blocks = _buffers(b_desc, STAGES)
        b_joined = b_blocks
    else:  # a block's rows are one swizzle wide, so two blocks in a row are one of twice the height
        b_blocks = _buffers(b_desc, 2 * STAGES)
        DEPTH: gl.constexpr = b_desc.block_shape[1]
        b_joined = reinterpret(b_blocks, b_desc.dtype, [STAGES, 2 * BLOCK_N, DEPTH], b_desc.layout)
    steps, turns = Ring(_barriers(STAGES), _barriers(STAGES)), _barriers(2)
    if operand_desc is None:
        shared = Shared(a_blocks, b_blocks, b_joined, steps, (), (), turns)
    else:
        slices = _buffers(operand_desc, HELD * BLOCK_N // operand_desc.block_shape[1])
        shared = Shared(a_blocks, b_blocks, b_joined, steps, slices, Ring(_barriers(HELD), _barriers(HELD)), turns)
    STAGED: gl.constexpr = 2 if out2_desc is None else 3
    staging0, staging1 = _buffers(out0_desc, STAGED), _buffers(out0_desc, STAGED)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (out0_desc, out1_desc, out2_desc, operands, sums, program, shared, staging0, sizes,
                        0, B_TRANSPOSED, FETCHED, BLOCK_N, INDEX)),
            (_consume, (out0_desc, out1_desc, out2_desc, operands, sums, program, shared, staging1, sizes,
                        1, B_TRANSPOSED, FETCHED, BLOCK_N, INDEX)),
            (_produce, (a_desc, b_desc, b2_desc, operand_desc, shared, sizes, B_TRANSPOSED, BLOCK_N)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )  # fmt: skip
