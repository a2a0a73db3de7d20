"""Dense and grouped convolution as an implicit GEMM: each tile gathers its own patches, and im2col never exists."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.binding import Binding, Kernel, Prepared
from fusedact.triton_kernels.common.epilogue import Program, finish
from fusedact.triton_kernels.common.launch import Gpu, Launch, cdiv
from fusedact.triton_kernels.common.render import footprint, offset_type
from fusedact.triton_kernels.common.tile import Tile, View, offsets, remainder, view_of
from fusedact.triton_kernels.common.tiling import Choice, MatmulShape, matmul_tiling
from fusedact.triton_kernels.convolution.window import (
    Dims,
    Image,
    Window,
    along,
    gather,
    image_of,
    is_channels_last,
    on_copied_weight,
)
from fusedact.triton_kernels.matmul.plan import plan_matmul
from fusedact.triton_kernels.matmul.tiled import pick_tile


@dataclass(frozen=True)
class Filter:
    """Known at compile time, which turns the divisions that find a patch's taps into multiplications."""

    in_channels: int  # of one group
    out_channels: int
    height: int
    width: int


@jit
def convolution_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    operands: tl.tuple,
    sums: tl.tuple,
    program: Program,
    image: Image,
    weight_view: View,
    pixels: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    FILTER: tl.constexpr,
    VERTICAL: tl.constexpr,
    HORIZONTAL: tl.constexpr,
    CHANNELS_FASTEST: tl.constexpr,
    PIXEL_AXIS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A tile is pixels by channels, or with PIXEL_AXIS 1, channels by pixels: its rows are contiguous either way."""
    C: tl.constexpr = FILTER.in_channels
    OUT_C: tl.constexpr = FILTER.out_channels
    TAPS: tl.constexpr = FILTER.height * FILTER.width
    group, pid_p, pid_c = pick_tile(tl.program_id(0).to(INDEX), tl.cdiv(pixels, BLOCK_P), tl.cdiv(OUT_C, BLOCK_C))
    offs_p = pid_p * BLOCK_P + tl.arange(0, BLOCK_P)
    offs_c = pid_c * BLOCK_C + tl.arange(0, BLOCK_C)
    mask_p, mask_c = offs_p < pixels, offs_c < OUT_C
    offs_c += group * OUT_C

    n = along(offs_p // out_width // out_height, PIXEL_AXIS)
    top = along(offs_p // out_width % out_height * VERTICAL.stride - VERTICAL.padding, PIXEL_AXIS)
    left = along(offs_p % out_width * HORIZONTAL.stride - HORIZONTAL.padding, PIXEL_AXIS)
    x_ptr, w_ptr = inputs
    w_ptr += along(offsets(offs_c, weight_view.rows, weight_view.row_unit), 1 - PIXEL_AXIS)
    if PIXEL_AXIS == 0:
        acc = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    else:
        acc = tl.zeros((BLOCK_C, BLOCK_P), tl.float32)
    for first_k in range(0, C * TAPS, BLOCK_K):
        # K runs over taps and channels together, so that three channels waste no more of a block than 64 do.
        offs_k = (first_k + tl.arange(0, BLOCK_K)).to(INDEX)
        mask_k = offs_k < C * TAPS
        if CHANNELS_FASTEST:
            tap, channel = offs_k // C, offs_k % C
        else:
            tap, channel = remainder(offs_k, TAPS), offs_k // TAPS
        row = top + along(tap // FILTER.width * VERTICAL.dilation, 1 - PIXEL_AXIS)
        col = left + along(tap % FILTER.width * HORIZONTAL.dilation, 1 - PIXEL_AXIS)
        mask = along(mask_p, PIXEL_AXIS) & along(mask_k, 1 - PIXEL_AXIS)
        x = gather(x_ptr, image, n, along(group * C + channel, 1 - PIXEL_AXIS), row, col, mask)
        w_offsets = along(offsets(offs_k, weight_view.cols, weight_view.col_unit), PIXEL_AXIS)
        w = tl.load(w_ptr + w_offsets, along(mask_c, 1 - PIXEL_AXIS) & along(mask_k, PIXEL_AXIS), 0.0)
        if PIXEL_AXIS == 0:
            acc = tl.dot(x, w, acc, input_precision="ieee")
        else:
            acc = tl.dot(w, x, acc, input_precision="ieee")

    if PIXEL_AXIS == 0:
        tile = Tile(offs_p, offs_c, mask_p, mask_c, pid_p, pid_c, ())
    else:
        tile = Tile(offs_c, offs_p, mask_c, mask_p, pid_c, pid_p, ())
    finish((acc,), tile, outputs, operands, sums, program)


def plan_1x1(points: Layout, weight: Layout, dims: Dims, epilogue: EpilogueGraph, gpu: Gpu, choice: Choice) -> Kernel:
    """A weight of (out, in) at each of the input's `points`, along any number of axes, on the matmul kernels."""
    batch, channel, spatial = dims
    multiply = partial(plan_matmul, epilogue=epilogue, gpu=gpu, choice=choice)
    if is_channels_last(epilogue.output, channel):
        return multiply(points.permute(*batch, *spatial, channel), [weight.permute(1, 0)], col_dims=[channel])
    images = points.permute(*batch, None, channel, *spatial)
    return Prepared(multiply(weight, [images], col_dims=spatial), lambda x, w: (w, x))


def plan_convolution(
    input: Layout,
    weight: Layout,
    window: Window,
    groups: int,
    epilogue: EpilogueGraph,
    gpu: Gpu,
    choice: Choice,
) -> Kernel:
    """Along one axis or two."""
    batch, channel, spatial = window.dims(epilogue.output)
    input, output = window.images(input), window.images(epilogue.output)
    channels_fastest = is_channels_last(input)
    # Shifted windows are not aligned along the width, so only channels can be loaded as vectors.
    vectorized = channels_fastest and input.vectorizes and weight.shape[1] % 8 == 0
    repacks = vectorized and not is_channels_last(weight)  # PyTorch too copies a weight into its input's format
    packed = Layout.dense(weight.shape, weight.dtype, [0, *range(2, len(weight.shape)), 1])
    weight = window.images(packed if repacks else weight)
    channels_last = is_channels_last(output)
    filter = Filter(weight.shape[1], weight.shape[0] // groups, *weight.shape[2:])
    pixel_dims, pixels, K = [*batch, *spatial], output.numel // weight.shape[0], math.prod(weight.shape[1:])
    dims = (pixel_dims, [channel]) if channels_last else ([channel], pixel_dims)
    sizes = (pixels, filter.out_channels) if channels_last else (filter.out_channels, pixels)
    shape = MatmulShape(groups, *sizes, K, input.dtype.itemsize, footprint(epilogue, *dims), vectorized=vectorized)
    tiling = matmul_tiling(shape, gpu, choice)
    block_p, block_c = (tiling.m, tiling.n) if channels_last else (tiling.n, tiling.m)

    binding = Binding(epilogue, *dims)
    launch = Launch(
        convolution_kernel,
        (groups * cdiv(pixels, block_p) * cdiv(filter.out_channels, block_c),),
        binding.program,
        image_of(input),
        view_of(weight, [0], [2, 3, 1] if channels_fastest else [1, 2, 3]),
        pixels,
        *output.shape[-2:],
        FILTER=filter,
        VERTICAL=window.vertical,
        HORIZONTAL=window.horizontal,
        CHANNELS_FASTEST=channels_fastest,
        PIXEL_AXIS=0 if channels_last else 1,
        BLOCK_P=block_p,
        BLOCK_C=block_c,
        BLOCK_K=tiling.k,
        INDEX=offset_type(epilogue, input, weight),
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    binding.bind("implicit GEMM kernel", launch, tiling)
    return on_copied_weight(binding, packed) if repacks else binding
