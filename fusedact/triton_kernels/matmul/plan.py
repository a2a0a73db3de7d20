"""From the layouts of a matmul's operands to a launch of one of its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.errors import KernelFailure
from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.triton_kernels.common.binding import Binding, Kernel, Tensors
from fusedact.triton_kernels.common.launch import Gpu, Launch, cdiv
from fusedact.triton_kernels.common.pointwise import plan_pointwise
from fusedact.triton_kernels.common.render import footprint, offset_type
from fusedact.triton_kernels.common.tile import view_of
from fusedact.triton_kernels.common.tiling import RULES, Choice, MatmulShape, Tiling, matmul_tiling
from fusedact.triton_kernels.matmul.matrices import Matrices, Sizes
from fusedact.triton_kernels.matmul.tiled import matmul_pointer
from fusedact.triton_kernels.matmul.tma_plan import MOST_OUTPUTS, can_stream, plan_pingpong, plan_shallow, plan_tma
from fusedact.trust import UncheckedKernel


def plan_matmul(
    a: Layout,
    bs: Sequence[Layout],
    epilogue: EpilogueGraph,
    gpu: Gpu,
    *,
    col_dims: Sequence[int] | None = None,
    choice: Choice = RULES,
) -> Kernel:
    """`a @ b` for each of `bs`, then `epilogue`. `choice` overrides the tile rules.

    The output's columns are `col_dims`, by default the last dimension, and the others are its rows. `a` is (*rows, K)
    and each `b` is (*rows, K, *columns), both up to broadcasting. Nothing may be empty.
    """
    output = epilogue.output
    col_dims = [len(output.shape) - 1] if col_dims is None else col_dims
    row_dims = [dim for dim in range(len(output.shape)) if dim not in col_dims]
    row_shape, col_shape = ([output.shape[dim] for dim in dims] for dims in (row_dims, col_dims))
    rank, K = len(row_dims), a.shape[-1]
    a, bs = a.expand((*row_shape, K)), [b.expand((*row_shape, K, *col_shape)) for b in bs]
    # Row dimensions along which b stays the same belong to one tall matrix; the ones before them are the batch.
    first_row = max((dim + 1 for dim in range(rank) if bs[0].strides[dim]), default=0)
    batch, rows = range(first_row), range(first_row, rank)
    inputs = [Matrices(a, batch, rows, [rank])] + [
        Matrices(b, batch, [rank], range(rank + 1, len(b.shape))) for b in bs
    ]
    result = Matrices(output, row_dims[:first_row], row_dims[first_row:], col_dims)

    batches, M, N = result.sizes()
    narrowest = output.to(a.dtype)
    describable = all(operand.descriptor_axes() for operand in (*inputs, result._replace(layout=narrowest)))
    describable = describable and len(epilogue.stores) <= MOST_OUTPUTS
    shape = MatmulShape(
        batches,
        M,
        N,
        K,
        itemsize=a.dtype.itemsize,
        epilogue=footprint(epilogue, row_dims, col_dims),
        products=len(bs),
        tma=gpu.has_tma and describable and not result.transposed and a.dtype != torch.float32,
        vectorized=all(operand.layout.vectorizes for operand in inputs),
        splittable=len(bs) == 1 and not epilogue.sums,
        streams=can_stream(inputs, result, epilogue),
    )
    tiling = matmul_tiling(shape, gpu, choice)
    if tiling.kernel == "pingpong":
        general = partial(plan_matmul, a, bs, epilogue, gpu, col_dims=col_dims, choice=Choice("tma"))
        return _FirstThatRuns(partial(plan_pingpong, inputs, result, epilogue, tiling, gpu), general)
    if tiling.kernel != "pointer":
        plan = plan_shallow if tiling.kernel == "shallow" else plan_tma
        return plan(inputs, result, epilogue, tiling, gpu)
    if tiling.splits == 1:
        return _plan_pointer(inputs, result, epilogue, tiling)

    stacked = Layout((tiling.splits, *output.shape), (output.numel, *output.strides), torch.float32)
    partials = _plan_pointer(inputs, result, EpilogueGraph.plain(stacked), tiling)
    return _SplitK(partials, plan_pointwise([output.to(torch.float32)], epilogue, terms=tiling.splits))


class _FirstThatRuns:
    """A Gluon kernel, or a plain one if that fails to compile: in Gluon, an activation cannot call `tl.zeros`."""

    def __init__(self, plan_preferred: Callable[[], Kernel], plan_other: Callable[[], Kernel]) -> None:
        self._plan_other: Callable[[], Kernel] | None = plan_other
        try:
            self._take(plan_preferred())
        except KernelFailure as failure:
            self._give_up(failure)

    def _take(self, kernel: Kernel) -> None:
        self._kernel, self.name, self.tilings = kernel, kernel.name, kernel.tilings

    def _give_up(self, failure: KernelFailure) -> None:
        if self._plan_other is None or isinstance(failure, UncheckedKernel):
            raise failure
        self._take(self._plan_other())
        self._plan_other = None

    def __call__(self, inputs: Tensors, operands: Tensors) -> list[Tensor]:
        try:
            return self._kernel(inputs, operands)
        except KernelFailure as failure:
            self._give_up(failure)
            return self._kernel(inputs, operands)


class _SplitK(NamedTuple):
    partials: Binding
    total: Binding

    @property
    def name(self) -> str:
        return f"split-K {self.partials.name}"

    @property
    def tilings(self) -> tuple[Tiling, ...]:
        return self.partials.tilings

    def __call__(self, inputs: Tensors, operands: Tensors) -> list[Tensor]:
        return self.total(tuple(self.partials(inputs, ())), operands)


def _plan_pointer(inputs: list[Matrices], result: Matrices, epilogue: EpilogueGraph, tiling: Tiling) -> Binding:
    a, b, *_ = inputs
    (batches, M, N), K = result.sizes(), a.sizes()[2]
    blocks = batches * cdiv(M, tiling.m), cdiv(N, tiling.n)
    row_dims, col_dims = [*result.batch, *result.rows], result.cols
    if tiling.splits > 1:  # the splits are stacked along a new first dimension
        row_dims, col_dims = [0, *(dim + 1 for dim in row_dims)], [dim + 1 for dim in col_dims]
    binding = Binding(epilogue, row_dims, col_dims, blocks)
    launch = Launch(
        matmul_pointer,
        (math.prod(blocks), tiling.splits),
        binding.program,
        tuple(view_of(operand.layout, operand.rows, operand.cols) for operand in inputs),
        a.batch_offsets(),
        b.batch_offsets(),
        Sizes(batches, M, N, K, cdiv(cdiv(K, tiling.k), tiling.splits)),
        # M varies from call to call, so it is specialised on only where it sets the width of a's loads.
        M_UNIT=a.layout.vector(M) if a.transposed else 1,
        N_UNIT=a.layout.vector(N),
        K_UNIT=a.layout.vector(K),
        BLOCK_M=tiling.m,
        BLOCK_N=tiling.n,
        BLOCK_K=tiling.k,
        EVEN_K=K % tiling.k == 0,
        INDEX=offset_type(epilogue, *(operand.layout for operand in inputs)),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return binding.bind("pointer kernel", launch, tiling)
