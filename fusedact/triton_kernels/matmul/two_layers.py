"""Both layers of a narrow block in one kernel. The hidden layer exists only in registers, a few columns at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Binding, Tensors
from fusedact.triton_kernels.common.epilogue import Program, evaluate, finish, read
from fusedact.triton_kernels.common.launch import Launch, cdiv
from fusedact.triton_kernels.common.render import offset_type
from fusedact.triton_kernels.common.tile import Tile, View, pointers, view_of
from fusedact.triton_kernels.common.tiling import Tiling, pieces


class Views(NamedTuple):
    x: View  # rows by input channels
    gate: View  # input channels by hidden channels
    up: View | None  # None for a plain block
    down: View  # hidden channels by output channels


@jit
def _channels(PIECES: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """The channels of one piece. Tiles are powers of two, so 96 channels are one piece of 64 and one of 32."""
    return tl.arange(PIECES[INDEX][0], PIECES[INDEX][1])


@jit
def _expand(
    xs: tl.tuple, weight_ptr: tl.tensor, view: View, hidden: Tile, IN: tl.constexpr, IN_PIECES: tl.constexpr
) -> tl.tensor:
    """One of the first layer's products, for the columns of the tile `hidden`."""
    acc = tl.zeros((hidden.rows.shape[0], hidden.cols.shape[0]), tl.float32)
    for i in tl.static_range(len(xs)):
        channels = _channels(IN_PIECES, i)
        mask = (channels < IN)[:, None] & hidden.col_mask[None, :]
        acc = tl.dot(xs[i], tl.load(pointers(weight_ptr, view, channels, hidden.cols), mask, 0.0), acc)
    return acc


@jit
def two_layers_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    down_ptr: tl.tensor,
    first_operands: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    program: Program,
    M: tl.tensor,
    views: Views,
    first: Program,
    IN: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUT: tl.constexpr,
    IN_PIECES: tl.constexpr,
    OUT_PIECES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`up_ptr` is None in a plain block. The epilogue `first` returns the hidden layer, and `program` is the last."""
    pid_m = tl.program_id(0).to(INDEX)
    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    xs: tl.tuple = ()
    for i in tl.static_range(len(IN_PIECES)):
        channels = _channels(IN_PIECES, i)
        mask = (rows < M)[:, None] & (channels < IN)[None, :]
        xs = xs + (tl.load(pointers(x_ptr, views.x, rows, channels), mask, 0.0),)
    accs: tl.tuple = ()
    for i in tl.static_range(len(OUT_PIECES)):
        accs = accs + (tl.zeros((BLOCK_M, OUT_PIECES[i][1] - OUT_PIECES[i][0]), tl.float32),)

    for pid_h in range(tl.cdiv(HIDDEN, BLOCK_H)):
        cols = pid_h * BLOCK_H + tl.arange(0, BLOCK_H)
        if HIDDEN % BLOCK_H == 0:
            inside = tl.full((BLOCK_H,), True, tl.int1)
        else:
            inside = cols < HIDDEN
        tile = Tile(rows, cols, rows < M, inside, pid_m, pid_h, ())
        products: tl.tuple = (_expand(xs, gate_ptr, views.gate, tile, IN, IN_PIECES),)
        if up_ptr is not None:
            products = products + (_expand(xs, up_ptr, views.up, tile, IN, IN_PIECES),)
        hidden = evaluate(products, tile, (), read(first_operands, first, tile), first)[0]
        # Past the last column the activation may be infinite, and a zero weight would make NaN of that.
        hidden = tl.where(inside[None, :], hidden, 0.0).to(xs[0].dtype)
        updated: tl.tuple = ()
        for i in tl.static_range(len(OUT_PIECES)):
            outer = _channels(OUT_PIECES, i)
            down = tl.load(pointers(down_ptr, views.down, cols, outer), inside[:, None] & (outer < OUT)[None, :], 0.0)
            updated = updated + (tl.dot(hidden, down, accs[i]),)
        accs = updated

    for i in tl.static_range(len(OUT_PIECES)):
        finished = _channels(OUT_PIECES, i)
        finish((accs[i],), Tile(rows, finished, rows < M, finished < OUT, pid_m, i, ()), outputs, operands, (), program)


def plan_two_layers(
    x: Layout, weights: Sequence[Layout], first: EpilogueGraph, last: EpilogueGraph, tiling: Tiling
) -> Binding:
    """`weights` are gate's, up's if there is one, and down's, each (out, in).

    The planned kernel's inputs are x, the weights, and then the operands of `first`.
    """
    row_dims, col_dims = range(len(x.shape) - 1), [len(x.shape) - 1]
    rows, inner, hidden, outer = math.prod(x.shape[:-1]), x.shape[-1], first.output.shape[-1], last.output.shape[-1]
    gate, *up, down = (view_of(weight, [1], [0]) for weight in weights)
    binding = Binding(last, row_dims, col_dims)
    launch = Launch(
        two_layers_kernel,
        (cdiv(rows, tiling.m),),
        binding.program,
        rows,
        Views(view_of(x, row_dims, col_dims), gate, up[0] if up else None, down),
        Binding(first, row_dims, col_dims).program,
        IN=inner,
        HIDDEN=hidden,
        OUT=outer,
        IN_PIECES=pieces(inner),
        OUT_PIECES=pieces(outer),
        BLOCK_M=tiling.m,
        BLOCK_H=tiling.n,
        INDEX=offset_type(last, x, *first.loaded),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )

    def launch_unpacked(device: torch.device, inputs: Tensors, outputs: Tensors, operands: Tensors, _: Tensors) -> None:
        x, gate, *rest = inputs
        up_weight, down, *first_operands = rest if up else (None, *rest)
        launch(device, x, gate, up_weight, down, tuple(first_operands), outputs, operands)

    return binding.bind("two-layer kernel", launch_unpacked, tiling)
