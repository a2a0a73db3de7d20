"""The gradient of a depthwise convolution's filters, summed in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fusedact.ir.layout import Layout
from fusedact.language import jit, tl
from fusedact.triton_kernels.common.launch import Launch, cdiv, index_type
from fusedact.triton_kernels.common.sums import plan_total
from fusedact.triton_kernels.common.tile import multiple
from fusedact.triton_kernels.common.tiling import PROGRAMS, depthwise_tile
from fusedact.triton_kernels.convolution.sequence import pick_offsets, plan_sequence_weight
from fusedact.triton_kernels.convolution.sliding import pick_slide, plan_sliding_weight
from fusedact.triton_kernels.convolution.window import (
    Image,
    Stencil,
    Window,
    along,
    gather,
    image_of,
    is_channels_last,
    summed_in_parts,
)

MOST_TAPS = 9  # for one program: each has an accumulator of its own


@jit
def depthwise_weight_kernel(
    dz_ptr: tl.tensor,
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    dz_image: Image,
    x_image: Image,
    pixels: tl.tensor,
    channels: tl.tensor,
    steps: tl.tensor,
    UNIT: tl.constexpr,
    FILTER_H: tl.constexpr,
    FILTER_W: tl.constexpr,
    VERTICAL: tl.constexpr,
    HORIZONTAL: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    TAPS: tl.constexpr,
    PIXEL_AXIS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program sums `steps` blocks of pixels, for a block of channels and TAPS of the filter's taps."""
    AREA: tl.constexpr = FILTER_H * FILTER_W
    pid, tap_groups, channel_blocks = tl.program_id(0).to(INDEX), tl.cdiv(AREA, TAPS), tl.cdiv(channels, BLOCK_C)
    first_tap, chunk = pid % tap_groups * TAPS, pid // tap_groups // channel_blocks
    offs_c = pid // tap_groups % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    mask_c = offs_c < multiple(channels, UNIT)
    channel = along(offs_c, 1 - PIXEL_AXIS)

    accs: tl.tuple = ()
    for _ in tl.static_range(TAPS):
        accs = accs + ((along(tl.zeros((BLOCK_P,), tl.float32), PIXEL_AXIS) + tl.zeros(channel.shape, tl.float32)),)
    for step in range(steps):
        offs_p = along((chunk * steps + step) * BLOCK_P + tl.arange(0, BLOCK_P), PIXEL_AXIS)
        mask = (offs_p < pixels) & along(mask_c, 1 - PIXEL_AXIS)
        line, col = offs_p // dz_image.width, offs_p % dz_image.width
        n, row = line // dz_image.height, line % dz_image.height
        dz = gather(dz_ptr, dz_image, n, channel, row, col, mask).to(tl.float32)
        updated: tl.tuple = ()
        for i in tl.static_range(TAPS):
            x_row = row * VERTICAL.stride + (first_tap + i) // FILTER_W * VERTICAL.dilation - VERTICAL.padding
            x_col = col * HORIZONTAL.stride + (first_tap + i) % FILTER_W * HORIZONTAL.dilation - HORIZONTAL.padding
            x = gather(x_ptr, x_image, n, channel // MULTIPLIER, x_row, x_col, mask)
            updated = updated + (accs[i] + dz * x.to(tl.float32),)
        accs = updated

    for i in tl.static_range(TAPS):
        target = partials_ptr + (chunk * channels + offs_c) * AREA + first_tap + i
        tl.store(target, tl.sum(accs[i], PIXEL_AXIS), mask_c & (first_tap + i < AREA))


def plan_weight_gradient(
    dz: Layout, input: Layout, window: Window, d_weight: Layout, *, general: bool = False
) -> Callable[[Tensor, Tensor], Tensor]:
    channels, _, height, width = window.images(d_weight).shape
    if not general and (slide := pick_slide(input, d_weight, window, dz)):
        stencil = Stencil.forward(window, height, cdiv(slide.rows, window.planar.stride[0]), 1)
        return plan_sliding_weight(dz, input, window, stencil, d_weight, slide)
    multiplier = channels // window.images(input).shape[1]
    if not general and (
        offsets := pick_offsets(input, d_weight, window, Stencil.forward(window, height, 1, multiplier), dz)
    ):
        return plan_sequence_weight(dz, input, window, offsets, d_weight)
    dz, input = window.images(dz), window.images(input)
    pixels = dz.numel // channels
    channels_last = is_channels_last(input) or is_channels_last(dz)
    if channels_last:
        vectorized = is_channels_last(input) and input.vectorizes and multiplier == 1
        block_p, block_c = depthwise_tile(pixels, channels, dz.vector(channels) if vectorized else 2)
    else:
        block_c, block_p = depthwise_tile(channels, pixels, 2)
    tap_groups = cdiv(height * width, MOST_TAPS)
    per_chunk = tap_groups * cdiv(channels, block_c)
    steps = max(8, cdiv(cdiv(pixels, block_p) * per_chunk, PROGRAMS))  # fewer would not repay the final sums
    partials = Layout.dense((cdiv(pixels, steps * block_p), *d_weight.shape), torch.float32)
    launch = Launch(
        depthwise_weight_kernel,
        (partials.shape[0] * per_chunk,),
        image_of(dz),
        image_of(input),
        pixels,
        channels,
        min(steps, cdiv(pixels, block_p)),
        UNIT=math.gcd(channels, 8),
        FILTER_H=height,
        FILTER_W=width,
        VERTICAL=window.vertical,
        HORIZONTAL=window.horizontal,
        MULTIPLIER=multiplier,
        TAPS=cdiv(height * width, tap_groups),
        PIXEL_AXIS=0 if channels_last else 1,
        BLOCK_P=block_p,
        BLOCK_C=block_c,
        INDEX=index_type(dz.span, 2 * dz.numel, input.span, partials.numel),
        num_warps=4,
        num_stages=1,
    )

    total = plan_total(partials, d_weight)
    return summed_in_parts(launch, partials, total)
