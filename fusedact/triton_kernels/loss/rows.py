"""The rows of a cross-entropy in one kernel: their epilogue, their losses and their gradient.

A program walks along its rows twice. The first walk finds their statistics, with a running maximum. The second writes
the gradient. A label is only ever compared with the columns' numbers, so a bad one cannot cause a stray read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from fusedact.ir.backward import MAX_LAYOUTS, GradientGraph, Named, walk_back
from fusedact.ir.graph import EpilogueGraph, Product
from fusedact.ir.layout import Layout, layout_of
from fusedact.ir.rows import Rows, RowStep, RowTask
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Binding
from fusedact.triton_kernels.common.epilogue import Program, evaluate, read, reduce
from fusedact.triton_kernels.common.launch import Launch, cdiv, power_of_two
from fusedact.triton_kernels.common.render import numbers, offset_type
from fusedact.triton_kernels.common.tile import Tile, View, load, multiple, view_of

_TILE_ELEMENTS, _WARPS = 4096, 8
_NARROWEST = 64
_ROW_DIMS, _COL_DIMS = [0], [1]


@jit
def _logits(z: tl.tensor, tile: Tile, operands: tl.tuple, program: Program, PRODUCTS: tl.constexpr) -> tl.tensor:
    """The program stores nothing, so the compiler drops all that it computes from its second product."""
    if PRODUCTS == 1:
        products: tl.tuple = (z,)
    else:
        products = (z, z)
    return evaluate(products, tile, (), operands, program)[0]


@jit(do_not_specialize=["M", "ignore_index"])
def cross_entropy_kernel(
    z_ptr: tl.tensor,
    target_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    of_logits: Program,
    of_gradients: Program,
    view: View,
    M: tl.tensor,
    N: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    N_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Without `losses_ptr` the first walk is left out, and without `upstream_ptr` the second."""
    PRODUCTS: tl.constexpr = 1 if upstream_ptr is None else 2
    pid = tl.program_id(0).to(INDEX)
    rows = pid * BLOCK_M + tl.arange(0, BLOCK_M)
    target = tl.load(target_ptr + rows, rows < M, 0)
    label = tl.where((target >= 0) & (target < N), target, -1).to(INDEX)[:, None]

    if losses_ptr is None:
        largest = tl.load(statistics_ptr + 2 * rows, rows < M, 0.0)
        log_sum = tl.load(statistics_ptr + 2 * rows + 1, rows < M, 0.0)
    else:
        largest = tl.full((BLOCK_M,), -3.4028234663852886e38, tl.float32)  # finite, so that -inf can be shifted by it
        total = tl.zeros((BLOCK_M,), tl.float32)
        expected = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)  # the logits, weighted by the target's distribution
        for block in range(tl.cdiv(N, BLOCK_N)):
            cols = (block * BLOCK_N + tl.arange(0, BLOCK_N)).to(INDEX)
            tile = Tile(rows, cols, rows < M, cols < multiple(N, N_UNIT), pid, block, ())
            z = tl.broadcast_to(load(z_ptr, view, tile), (BLOCK_M, BLOCK_N))
            logits = _logits(z, tile, read(operands, of_logits, tile), of_logits, PRODUCTS)
            if smoothing is None:
                expected += tl.where(cols[None, :] == label, logits, 0.0)
            else:
                share = tl.where(cols[None, :] == label, 1.0 - smoothing, 0.0) + smoothing / N
                expected += tl.where(tile.col_mask[None, :], logits * share, 0.0)
            logits = tl.where(tile.col_mask[None, :], logits, float("-inf"))
            larger = tl.maximum(largest, tl.max(logits, 1))
            total = total * tl.exp(largest - larger) + tl.sum(tl.exp(logits - larger[:, None]), 1)
            largest = larger
        log_sum = tl.log(total)
        losses = log_sum + (largest - tl.sum(expected, 1))
        tl.store(losses_ptr + rows, tl.where(target == ignore_index, 0.0, losses), rows < M)
        tl.store(statistics_ptr + 2 * rows, largest, rows < M)
        tl.store(statistics_ptr + 2 * rows + 1, log_sum, rows < M)

    if upstream_ptr is not None:
        upstream = tl.load(upstream_ptr + rows, rows < M, 0.0)[:, None]
        for block in range(tl.cdiv(N, BLOCK_N)):
            cols = (block * BLOCK_N + tl.arange(0, BLOCK_N)).to(INDEX)
            tile = Tile(rows, cols, rows < M, cols < multiple(N, N_UNIT), pid, block, ())
            z = tl.broadcast_to(load(z_ptr, view, tile), (BLOCK_M, BLOCK_N))
            loaded = read(operands, of_gradients, tile)
            logits = _logits(z, tile, loaded, of_logits, PRODUCTS)
            probabilities = tl.exp(logits - largest[:, None] - log_sum[:, None])
            if smoothing is None:
                share = tl.where(cols[None, :] == label, 1.0, 0.0)
            else:
                share = tl.where(cols[None, :] == label, 1.0 - smoothing, 0.0) + smoothing / N
            d_logits = (probabilities - share) * upstream
            reduce(sums, of_gradients, tile, evaluate((z, d_logits), tile, outputs, loaded, of_gradients))


def plan_rows(task: RowTask) -> RowStep:
    """A launch is planned when its layouts are first seen: a head's last chunk is shorter than the others."""
    planned, names = lru_cache(MAX_LAYOUTS)(partial(_plan, task)), task.epilogue.operands

    def run(rows: Rows, operands: Mapping[str, Tensor]) -> Named:
        vectors = tuple(map(layout_of, (rows.target, rows.statistics, rows.losses, rows.upstream)))
        layouts = [Layout.of(operands[name]) for name in names]
        return planned(Layout.of(rows.z), vectors, rows.upstream is not None, *layouts)(rows, operands)

    return run


def _plan(task: RowTask, z: Layout, vectors: object, differentiates: bool, *operands: Layout) -> RowStep:
    """`vectors` only tells apart the launches that Triton specialises differently."""
    epilogue, (M, N) = task.epilogue, z.shape
    output = Layout.dense(z.shape, z.dtype)
    values = epilogue.trace(dict(zip(epilogue.operands, operands)))
    wanted = {epilogue.source: output, **task.wanted} if differentiates else {}
    gradients = GradientGraph(dict(walk_back(values, Product(1), wanted, {})), wanted, output)
    logits = values[epilogue.result]
    graph = EpilogueGraph(output, gradients.graph.stores, gradients.graph.sums, returns=[logits])

    block_n = power_of_two(N, _NARROWEST, _TILE_ELEMENTS)
    block_m = _TILE_ELEMENTS // block_n
    binding = Binding(graph, _ROW_DIMS, _COL_DIMS, (cdiv(M, block_m), cdiv(N, block_n)))
    launch: Callable[..., None] = Launch(
        cross_entropy_kernel,
        (cdiv(M, block_m),),
        binding.program._replace(stored=(), returned=numbers(graph, [logits])),
        binding.program,
        view_of(z, _ROW_DIMS, _COL_DIMS),
        M,
        N,
        task.ignore_index,
        task.label_smoothing or None,
        N_UNIT=math.gcd(N, 8),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=offset_type(graph, z, Layout.dense((M, 2), torch.float32)),
        num_warps=_WARPS,
    )
    kernel = binding.bind("cross-entropy kernel", lambda device, inputs, *rest: launch(device, *inputs, *rest))

    def run(rows: Rows, operands: Mapping[str, Tensor]) -> Named:
        inputs = rows.z, rows.target, rows.statistics, rows.losses, rows.upstream
        loaded = tuple([operands[name] for name in graph.operands])
        return gradients.name(kernel(inputs, loaded, 0 if rows.overwrites else None))  # type: ignore[arg-type]

    return run if M else lambda rows, _: {name: layout.empty(rows.z.device) for name, layout in wanted.items()}
