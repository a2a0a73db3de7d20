"""Launches of the matmul kernels that move their tiles by TMA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusedact.errors import KernelFailure
from fusedact.ir.graph import EpilogueGraph
from fusedact.language import JitFunction
from fusedact.triton_kernels.common.binding import Binding, Tensors
from fusedact.triton_kernels.common.descriptors import Geometry
from fusedact.triton_kernels.common.launch import Gpu, Launch, cdiv
from fusedact.triton_kernels.common.render import offset_type
from fusedact.triton_kernels.common.tiling import Tiling
from fusedact.triton_kernels.matmul.matrices import Matrices, Sizes, full_operands
from fusedact.triton_kernels.matmul.shallow import matmul_shallow
from fusedact.triton_kernels.matmul.tiled import matmul_tma

MOST_OUTPUTS = 3  # the descriptors that a kernel has for them


def plan_tma(inputs: list[Matrices], result: Matrices, epilogue: EpilogueGraph, tiling: Tiling, gpu: Gpu) -> Binding:
    (batches, M, N), K = result.sizes(), inputs[0].sizes()[2]
    tiles_m, tiles_n = batches * cdiv(M, tiling.m), cdiv(N, tiling.n)
    binding = Binding(epilogue, [*result.batch, *result.rows], result.cols, (tiles_m, tiles_n * tiling.slices))
    output = result.geometry(tiling.m, tiling.n // tiling.slices)
    launch = Launch(
        matmul_tma,
        (min(gpu.multiprocessors * tiling.residents, tiles_m * tiles_n),),
        binding.program,
        Sizes(batches, M, N, K, cdiv(K, tiling.k)),
        descriptors={
            "a_desc": inputs[0].geometry(tiling.m, tiling.k),
            "b_desc": inputs[1].geometry(tiling.k, tiling.n),
            "b2_desc": inputs[-1].geometry(tiling.k, tiling.n),
            "out0_desc": output,
            "out1_desc": output,
            "out2_desc": output,
        },
        A_TRANSPOSED=inputs[0].transposed,
        B_TRANSPOSED=inputs[1].transposed,
        B2_TRANSPOSED=inputs[-1].transposed,
        BATCHED=batches > 1,
        BLOCK_M=tiling.m,
        BLOCK_N=tiling.n,
        BLOCK_K=tiling.k,
        SLICES=tiling.slices,
        FLATTEN=len(inputs) == 2,  # with two accumulators in a flattened loop, ptxas serialises every HGMMA
        STAGGERED=tiling.kernel == "staggered",
        INDEX=offset_type(epilogue),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    no_inputs, no_outputs = _absent(inputs, epilogue)

    def launch_unpacked(device: torch.device, inputs: Tensors, outputs: Tensors, *rest: Tensors) -> None:
        launch(device, *inputs, *no_inputs, *outputs, *no_outputs, *rest)

    return binding.bind(
        "staggered TMA kernel" if tiling.kernel == "staggered" else "TMA kernel", launch_unpacked, tiling
    )


def _absent(inputs: list[Matrices], epilogue: EpilogueGraph) -> tuple[tuple[None, ...], tuple[None, ...]]:
    """What a launch passes for the inputs' and the outputs' descriptors that it does not use."""
    return (None,) * (3 - len(inputs)), (None,) * (MOST_OUTPUTS - len(epilogue.stores))


def can_stream(inputs: list[Matrices], result: Matrices, epilogue: EpilogueGraph) -> bool:
    """Whether the shallow and ping-pong kernels apply, given that `matmul_tma` does.

    They take 16-bit matrices without a batch, write the result and at most one more output for each product, and fetch
    one operand of the epilogue by TMA. A gated layer's weights must lie as `nn.Linear`'s do.
    """
    (a, *bs), fetched = inputs, full_operands(epilogue, result).values()
    if result.sizes()[0] > 1 or a.transposed or a.layout.dtype.itemsize != 2:
        return False
    if len(bs) > 1 and (fetched or not all(b.transposed for b in bs)):
        return False
    if len(fetched) > 1 or not all(operand.descriptor_axes() and not operand.transposed for operand in fetched):
        return False
    dtypes = {*(store.dtype for store in epilogue.stores), *(operand.layout.dtype for operand in fetched)}
    return 1 <= len(epilogue.stores) <= 1 + len(bs) and dtypes == {a.layout.dtype}


def plan_shallow(
    inputs: list[Matrices], result: Matrices, epilogue: EpilogueGraph, tiling: Tiling, gpu: Gpu
) -> Binding:
    (_, M, N), K = result.sizes(), inputs[0].sizes()[2]
    tiles_n = cdiv(N, tiling.n)
    programs_m = min(cdiv(M, tiling.m), max(1, gpu.multiprocessors * tiling.residents // tiles_n))
    constants = {"BLOCK_M": tiling.m, "BLOCK_K": tiling.k, "STEPS": cdiv(K, tiling.k)}
    grid = tiles_n, programs_m
    return _plan_streaming("shallow kernel", matmul_shallow, grid, inputs, result, epilogue, tiling, constants)


def plan_pingpong(
    inputs: list[Matrices], result: Matrices, epilogue: EpilogueGraph, tiling: Tiling, gpu: Gpu
) -> Binding:
    try:
        from fusedact.triton_kernels.matmul import pingpong
    except (ImportError, AttributeError) as error:
        raise KernelFailure(f"This Triton's Gluon lacks what the ping-pong kernel needs: {error}") from error

    _, M, N = result.sizes()
    grid = (min(gpu.multiprocessors, cdiv(M, tiling.m) * cdiv(N, tiling.n)),)
    constants = {"HELD": tiling.held, "maxnreg": pingpong.LAUNCH_REGISTERS}

    def with_layout(geometry: Geometry) -> Geometry:
        return geometry._replace(layout=pingpong.shared_layout(geometry.block_shape))

    kernel = pingpong.matmul_pingpong
    return _plan_streaming("ping-pong kernel", kernel, grid, inputs, result, epilogue, tiling, constants, with_layout)


def _plan_streaming(
    name: str,
    kernel: JitFunction,
    grid: tuple[int, ...],
    inputs: list[Matrices],
    result: Matrices,
    epilogue: EpilogueGraph,
    tiling: Tiling,
    constants: dict[str, Any],
    adapt: Callable[[Geometry], Geometry] = lambda geometry: geometry,
) -> Binding:
    (a, b, *_), (_, M, N), K = inputs, result.sizes(), inputs[0].sizes()[2]
    blocks, width = (cdiv(M, tiling.m), cdiv(N, tiling.n) * tiling.slices), tiling.n // tiling.slices
    binding = Binding(epilogue, [*result.batch, *result.rows], result.cols, blocks)
    position, fetched = next(iter(full_operands(epilogue, result).items()), (-1, result))
    geometries = {
        "a_desc": a.geometry(tiling.m, tiling.k),
        "b_desc": b.geometry(tiling.k, tiling.n),
        "b2_desc": inputs[-1].geometry(tiling.k, tiling.n),
        "operand_desc": fetched.geometry(tiling.m, width),
        "out0_desc": result.geometry(tiling.m, width),
        "out1_desc": result.geometry(tiling.m, width),
        "out2_desc": result.geometry(tiling.m, width),
    }
    launch = Launch(
        kernel,
        grid,
        binding.program,
        Sizes(1, M, N, K, cdiv(K, tiling.k)),
        descriptors={parameter: adapt(geometry) for parameter, geometry in geometries.items()},
        B_TRANSPOSED=b.transposed,
        FETCHED=position,
        BLOCK_N=tiling.n,
        STAGES=tiling.stages,
        INDEX=offset_type(epilogue),
        num_warps=tiling.warps,
        **constants,
    )
    no_inputs, no_outputs = _absent(inputs, epilogue)

    def launch_unpacked(
        device: torch.device, inputs: Tensors, outputs: Tensors, operands: Tensors, sums: Tensors
    ) -> None:
        operand = operands[position] if position >= 0 else None
        launch(device, *inputs, *no_inputs, operand, *outputs, *no_outputs, operands, sums)

    return binding.bind(name, launch_unpacked, tiling)
