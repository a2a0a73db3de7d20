"""Tile sizes, from rules alone: nothing is timed when an op is called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusedact.triton_kernels.common.launch import Gpu, cdiv, power_of_two

TileShape = tuple[int, int] | None  # a matmul tile's rows and columns
TILES = [(128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32)]

# The names that a `Choice` can hold, each with the tiles that `tune` tries for it.
KERNELS: dict[str, Sequence[TileShape]] = {
    "pointer": TILES,
    "tma": TILES,
    "shallow": [None],
    "two_layers": [None],
    "pingpong": [None],
    "staggered": [None],
}
# These wait for barriers or a clock by hand, so a fault hangs the process. Only `tune(experimental=True)` tries them.
EXPERIMENTAL: frozenset[str] = frozenset({"pingpong", "staggered"})


class Choice(NamedTuple):
    """A kernel and its tile. Whichever is None, or cannot run the problem, is left to the rules."""

    kernel: str | None = None
    block: TileShape = None


RULES = Choice()


class Footprint(NamedTuple):
    """What an epilogue asks of a kernel, in bytes for each element of a tile."""

    stored: int  # outputs of one dtype share a staging buffer
    loaded: int  # of the operands that have a value for every element
    cheap: bool  # the activation needs few enough registers to stand beside the largest accumulator


class MatmulShape(NamedTuple):
    batches: int
    M: int
    N: int
    K: int
    itemsize: int
    epilogue: Footprint
    products: int = 1  # accumulators a tile: two for a gated layer
    tma: bool = False  # descriptors can describe every operand
    vectorized: bool = True  # loads can be asynchronous copies; otherwise every element passes through a register
    splittable: bool = False  # the epilogue can run in a second pass, on the sum of partial products
    streams: bool = False  # with `tma`, the shallow and ping-pong kernels apply too

    @property
    def tensor_cores(self) -> bool:
        return self.itemsize == 2


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warps: int
    splits: int = 1  # of K
    slices: int = 0  # in which the TMA kernel runs a tile's epilogue; 0 picks the pointer kernel
    residents: int = 1  # the TMA kernel's programs for each SM
    fill: float = 1.0  # the share of the tiles that lies inside the output
    vectorized: bool = True
    kernel: str = "pointer"
    held: int = 0  # the tiles of an epilogue's operand that the ping-pong kernel fetches ahead

    def __str__(self) -> str:
        return f"tiles of {self.m}x{self.n}x{self.k}"


# Enough to fill any card. They are fixed, so that sums have the same order on all of them.
PROGRAMS = 1024
SUMMING_PROGRAMS = 768  # each runs for the whole pass, so they must be one wave: an H100 holds six on each of 132 SMs
WIDE_SUMMING_PROGRAMS = 512  # and four where they take up to 128 registers, as a norm's do


def pointwise_tile(
    M: int,
    N: int,
    summed: set[int | None],
    terms: int = 1,
    samples: int = 1,
    vectors: int = 0,
    is_long: bool = False,
    transposes: bool = False,
) -> tuple[int, int, int | None]:
    """Rows and columns for four warps, and each program's tiles if it has several. `summed` has each sum's axis.

    Summing across threads costs more than the rest of a tile's work, so a sum down the rows does it once, at the end.
    Each of the `samples` has M rows. `vectors` counts the operands that have a value for each column. An
    epilogue that `is_long` keeps so many values for each element that a thread has registers for only eight. A pass
    `transposes` if an input is contiguous down the rows, so that a flat tile would use little of each line it loads.
    """
    # Several such operands outweigh the tensor in a flat tile, and past 64 columns they go through shared memory.
    if summed == {0}:
        many = vectors > 1
        block_n = _snug(N, 64 if many else 128, 16)
        block_m = power_of_two(M, 1, (1024 if is_long else 2048) // block_n)
        programs = WIDE_SUMMING_PROGRAMS if many else SUMMING_PROGRAMS
        return block_m, block_n, cdiv(cdiv(M, block_m), max(1, programs // (samples * cdiv(N, block_n))))
    if vectors > 2 and not summed and terms == 1 and M >= 32 and not is_long:
        block_n = _snug(N, 64, 16)
        return power_of_two(M, 1, 4096 // block_n), block_n, None
    elements = 4096 if summed else 512 if terms > 1 else 2048
    if is_long:
        elements = min(elements, 1024)
    block_n = _snug(N, 64 if (0 in summed or transposes) and M >= 64 else elements, 64)
    return power_of_two(M, 1, elements // block_n), block_n, None


def moments_tile(M: int, N: int, channels_inside: bool) -> tuple[int, int]:
    """Pixels and channels for four warps. With the pixels innermost, a warp has its own channels, and sums alone."""
    if channels_inside:
        block_n = _snug(N, 128, 16)
        return power_of_two(M, 1, 2048 // block_n), block_n
    block_m = _snug(M, 2048 // power_of_two(N, 1, 8), 64)
    return block_m, power_of_two(N, 1, 2048 // block_m)


STRIP = 4  # output rows for each depthwise program: a 3x3 filter then loads 4.5 pixels an output, not 9


def depthwise_tile(M: int, N: int, vector: int, strip: int = STRIP) -> tuple[int, int]:
    """Rows and columns for four warps, at one `vector` of elements a thread, and fewer for a taller strip."""
    elements = 128 * power_of_two(vector * STRIP // strip, 1, vector)
    block_n = _snug(N, 64, 16)
    return power_of_two(M, 1, elements // block_n), block_n


class Slide(NamedTuple):
    """A sliding depthwise kernel's tile, for four warps."""

    m: int  # columns of the images
    n: int  # channels
    rows: int  # that a step reads or writes, whichever is more


def sliding_tile(channels: int, taps: int) -> Slide:
    vector, n = 4 if taps <= 12 else 2, _snug(channels, 64, 16)
    return Slide(128 * vector // n, n, 2)


def sequence_tile(batch: int, length: int, phases: int, vectors: int) -> tuple[int, int]:
    """Rows and columns for four warps, at so many `vectors` of `phases` elements a thread."""
    elements = 128 * vectors * phases
    block_n = max(_snug(length, elements, 32 * phases), phases)
    return power_of_two(batch, 1, elements // block_n), block_n


def chunk_strips(height: int, strip: int, tiles: int) -> int:
    """The strips for each program: fewer until the card is full, but seven rows or more, to repay its start."""
    return cdiv(cdiv(height, strip), max(1, min(cdiv(PROGRAMS, tiles), height // 7)))


def pieces(width: int) -> tuple[tuple[int, int], ...]:
    """The (start, end) of one or two ranges that cover `width`. Each is a power of two long, and at least 16."""
    first = power_of_two(width, 16, width * 2)
    second = power_of_two(width - first // 2, 16, first)
    return ((0, first),) if second >= first // 2 else ((0, first // 2), (first // 2, first // 2 + second))


def _snug(count: int, high: int, low: int) -> int:
    """A block size up to `high`, halved as far as `low` while much of the last block would be empty."""
    block = power_of_two(count, 1, high)
    while block > low and cdiv(count, block) * block > 1.15 * count:
        block //= 2
    return block


def matmul_tiling(shape: MatmulShape, gpu: Gpu, choice: Choice = RULES) -> Tiling:
    """The likely fastest of the tilings that fit this card, or the chosen one if that fits."""
    kernel = choice.kernel or (None if choice.block else _likely_kernel(shape, gpu))
    streaming = {"shallow": _shallow_tiling, "pingpong": _pingpong_tiling}.get(kernel or "")
    best = (streaming and shape.tma and shape.streams and streaming(shape, gpu)) or _general_tiling(shape, gpu, choice)
    if kernel == "staggered" and best.kernel == "tma" and best.residents == 2 and gpu.capability == 90:
        best = best._replace(kernel=kernel)
    covered = cdiv(shape.M, best.m) * best.m * cdiv(shape.N, best.n) * best.n
    return best._replace(fill=shape.M * shape.N / covered, vectorized=shape.vectorized)


def _likely_kernel(shape: MatmulShape, gpu: Gpu) -> str | None:
    """The shallow kernel, where waiting for the epilogue's operand is a large part of the TMA kernel's time.

    On an H200, that kernel takes 100 us for 200704x64 to 256 with a residual, whose bytes cuDNN moves in 77.
    """
    enough_tiles = cdiv(shape.M, 64) * cdiv(shape.N, 128) >= 8 * gpu.multiprocessors  # to fill each program's pipeline
    widens = shape.epilogue.loaded and shape.K <= 128 and shape.N >= 2 * shape.K
    return "shallow" if widens and enough_tiles and gpu.capability == 90 else None


def _general_tiling(shape: MatmulShape, gpu: Gpu, choice: Choice) -> Tiling:
    """For the pointer kernel or the TMA kernel."""
    shape = shape._replace(tma=False) if choice.kernel == "pointer" else shape
    tallest, widest = power_of_two(shape.M, 16, 128), power_of_two(shape.N, 16, 256)
    shapes = dict.fromkeys((min(m, tallest), min(n, widest)) for m, n in TILES)
    tilings = [tiling for m, n in shapes if (tiling := _tiling(m, n, shape, gpu))]
    wanted = choice.block and (min(choice.block[0], tallest), min(choice.block[1], widest))
    return min(tilings, key=lambda tiling: ((tiling.m, tiling.n) != wanted, _estimate(tiling, shape, gpu)))


def _shallow_tiling(shape: MatmulShape, gpu: Gpu) -> Tiling | None:
    """Shared memory holds the weights, the stages of the input and of the fetched operand, and the outputs."""
    if shape.K > 256 or shape.products > 1:
        return None
    m, n, k = 64, power_of_two(shape.N, 16, 128), max(_snug(shape.K, 64, 32), 16)
    depth = cdiv(shape.K, k) * k
    for stages in (3, 2):
        memory = 2 * depth * (n + stages * m) + m * n * (stages * shape.epilogue.loaded + 2 * shape.epilogue.stored)
        if residents := min(2, gpu.shared_memory // (memory + 1024)):
            return Tiling(m, n, k, stages, 4, slices=1, residents=residents, kernel="shallow")
    return None


def _pingpong_tiling(shape: MatmulShape, gpu: Gpu) -> Tiling | None:
    if gpu.capability != 90:
        return None
    if shape.products > 1:
        return Tiling(128, 64, 64, 5, 4, slices=2, kernel="pingpong")
    stages, held = (5, 0) if not shape.epilogue.loaded else (2, 4) if shape.K <= 128 else (4, 2)
    return Tiling(128, 128, 64, stages, 4, slices=4 if held else 2, kernel="pingpong", held=held)


def two_layer_tiling(rows: int, width: int, gated: bool, gpu: Gpu, choice: Choice) -> Tiling | None:
    """For both layers of a 16-bit block in one kernel, if they fit and it is chosen. `n` counts hidden channels.

    `width` is that of the block's input or output, whichever is more. Past 128 the block is bound by arithmetic and
    not by its hidden tensor, so only `tune` tries it.
    """
    hopper = gpu.vendor == "nvidia" and gpu.capability == 90
    likely = choice == RULES and width <= 128 and 2 * rows >= 128 * gpu.multiprocessors
    if not likely and not (choice.kernel == "two_layers" and width <= (192 if hopper else 128)):
        return None
    # Before Hopper, the tensor cores take the weights from registers, which leaves fewer for the hidden tile.
    n = 64 if hopper and (width <= 128 or not gated) else 32
    return Tiling(128, n, pieces(width)[-1][1], 2, 8, kernel="two_layers")


def _estimate(tiling: Tiling, shape: MatmulShape, gpu: Gpu) -> float:
    """Whole waves of tiles, times a tile's arithmetic, its loads, which weigh more as it shrinks, and its epilogue."""
    tiles = shape.batches * cdiv(shape.M, tiling.m) * cdiv(shape.N, tiling.n) * tiling.splits
    width = tiling.n * shape.products
    # On an H200, two programs on an SM hide a fifth of each other's loads and a third of each other's epilogues.
    loads, stores = (52, 180) if tiling.residents > 1 else (64, 256)
    main_loop = shape.K / tiling.splits * (tiling.m * width + loads * (tiling.m + width))
    epilogue = stores * (tiling.m * width + 1024) * (2 if tiling.splits > 1 else 1)
    return cdiv(tiles, gpu.multiprocessors) * (main_loop + epilogue)


def _tiling(m: int, n: int, shape: MatmulShape, gpu: Gpu) -> Tiling | None:
    area = m * n * shape.products
    tiles = shape.batches * cdiv(shape.M, m) * cdiv(shape.N, n)
    k = power_of_two(shape.K, 16, _depth(area, shape, gpu))
    splits = _splits(tiles, cdiv(shape.K, k), gpu) if shape.splittable else 1
    # Descriptors cost host time, which pays once the tiles occupy most of the card.
    tma = shape.tma and m >= 64 and n >= 32 and 2 * tiles > gpu.multiprocessors
    if area > _largest_area(shape, gpu, tma):
        return None

    stage_bytes = (m + n * shape.products) * k * shape.itemsize
    warps = 8 if area >= 128 * 128 or (area >= 128 * 64 and m == 128) or not shape.vectorized else 4
    if tma:
        # Two tiles share an SM where they can, so that one's epilogue overlaps the other's main loop.
        paired = area <= 128 * 64 or (area == 128 * 128 and gpu.capability == 90 and _is_light(shape))
        for residents in (2, 1) if paired else (1,):
            slices, staging = _slices(m, n, shape, residents)
            stages = (gpu.shared_memory // residents - staging - 1024) // stage_bytes
            if stages >= 3:
                most = 4 if area >= 128 * 256 else 5
                return Tiling(
                    m, n, k, min(stages, most), 4 if residents > 1 else warps, 1, slices, residents, kernel="tma"
                )
        return None
    # AMD's pipeline is built for two stages. On NVIDIA's cards, leave room for a second block where there is any.
    wanted = 2 if gpu.vendor == "amd" else 3 if area >= 128 * 128 or not shape.tensor_cores else 4
    stages = min(wanted, (gpu.shared_memory - 1024) // stage_bytes)
    return Tiling(m, n, k, stages, warps, splits) if stages >= min(wanted, 3) else None


def _depth(area: int, shape: MatmulShape, gpu: Gpu) -> int:
    """The most K for one step: 128 bytes, and twice that where a small tile would keep too few bytes in flight."""
    if not shape.tensor_cores:
        return 16
    if not shape.vectorized:
        return 32
    deep = area <= 64 * 64 and shape.K >= 1024 and gpu.shared_memory > 2**17
    return (256 if deep else 128) // shape.itemsize


def _largest_area(shape: MatmulShape, gpu: Gpu, tma: bool) -> int:
    """The accumulator elements that leave enough registers for the loads and the epilogue."""
    if tma:
        roomy = gpu.capability == 90 and shape.epilogue.cheap and shape.epilogue.stored <= 4
        return 128 * 256 if roomy else 128 * 128
    if not shape.vectorized or not shape.tensor_cores or shape.epilogue.loaded:
        return 128 * 64
    return 128 * 128


def _splits(tiles: int, k_blocks: int, gpu: Gpu) -> int:
    """Enough splits of K to occupy the idle SMs, each at least four blocks deep and none of them empty."""
    splits = max(1, min(gpu.multiprocessors // tiles, k_blocks // 4))
    return cdiv(k_blocks, cdiv(k_blocks, splits))


def _is_light(shape: MatmulShape) -> bool:
    stored, loaded, cheap = shape.epilogue
    return cheap and stored == 2 and not loaded and shape.products == 1


def _slices(m: int, n: int, shape: MatmulShape, residents: int) -> tuple[int, int]:
    """How many column slices the epilogue takes, and the shared memory that one slice needs.

    Storing a 128x256 tile in halves leaves room for four stages of the main loop, where a whole one leaves three.
    """
    stored, loaded, cheap = shape.epilogue
    # A costly activation needs the registers of a narrower slice.
    slices, budget = 1, 32768 if cheap and (residents == 1 or loaded) else 16384
    while n // slices > 32 and m * n // slices * (stored + loaded) * shape.products > budget:
        slices *= 2
    return slices, m * n // slices * (stored + loaded)
