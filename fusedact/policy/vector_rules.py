"""Where a CPU takes our vector kernels by default. `tune` can pick them for any problem that they can run."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import torch

from fusedact.backends.candidate import VECTOR
from fusedact.backends.cpu import candidates as cpu
from fusedact.backends.cpu import target
from fusedact.backends.cpu.walk import LANES
from fusedact.backends.problem import VendorProblem
from fusedact.ops.base import Problem, Work
from fusedact.policy.rule import EPYC_AVX512, Evidence, KernelRule, RouteRule

SMALLEST_BYTES = 2**20  # of a tensor whose passes repay the Python of a fused op in training
_SMALLEST_PASS_BYTES = 2**18  # where that is paid in any case. A smaller one would not repay compiling
_SMALLEST_DEPTHWISE, _SMALLEST_3X3_CHANNELS_LAST, _SMALLEST_ONE_TAP = 2**20, 2**23, 2**24  # multiply-adds


def are_default() -> bool:
    """They have run only on x86-64 under Linux. Dynamo traces this."""
    return sys.platform == "linux" and target.HOST in (target.AVX2, target.AVX512)


def prefers_passes(problem: Problem) -> bool:
    """On the library route, over PyTorch's ops in place."""
    work = problem.op.work(problem)
    # In inference, one stage is one pass in place too. Backward joins it with sums, and a norm with its own pass.
    has_more = work.tail_ops + (problem.training or work.kind in ("norm", "loss")) >= 2
    has_faster_product = _has_faster_depthwise(problem, work) or _has_faster_one_tap(problem, work)
    return has_faster_product or (has_more and _fills_vectors(problem, work, _SMALLEST_PASS_BYTES))


def _fills_vectors(problem: Problem, work: Work, smallest: int) -> bool:
    is_large = are_default() and work.tail_bytes >= smallest
    return is_large and cpu.can_run(problem) and cpu.row_length(problem) >= LANES


def _saves_passes(problem: Problem, work: Work) -> bool:
    """Blocks and adapters take more Python, and have their own rules unless their activation is a traced one."""
    passes = work.tail_ops + (work.kind in ("norm", "loss"))
    is_single = work.products == 1 and work.kind != "lora"
    is_traced = problem.activation.definition.gradient is None
    return passes >= 2 and (is_single or is_traced) and _fills_vectors(problem, work, SMALLEST_BYTES)


def _is_large_depthwise(product: VendorProblem) -> bool:
    is_large = product.dtype == torch.float32 and product.multiply_adds >= _SMALLEST_DEPTHWISE
    return are_default() and is_large and not product.is_one_tap


def _has_a_faster_forward(product: VendorProblem) -> bool:
    """oneDNN reorders contiguous images. In channels_last, it is as fast as ours only with a stride."""
    if not _is_large_depthwise(product) or product.geometry is None:
        return False
    return not product.writes_channels_last or set(product.geometry.stride) == {1}


def suits_depthwise(multiply_adds: int, taps: int, stride: int, *, channels_last: bool, both_gradients: bool) -> bool:
    """Whether the gain of our kernels repays a fused op's Python. oneDNN is at its best on 3x3 in channels_last."""
    if not channels_last:
        return multiply_adds >= _SMALLEST_DEPTHWISE
    smallest = _SMALLEST_3X3_CHANNELS_LAST if taps <= 9 else _SMALLEST_DEPTHWISE
    return multiply_adds >= smallest and (both_gradients or stride == 1)


def _has_faster_depthwise(problem: Problem, work: Work) -> bool:
    if work.kind != "depthwise" or not cpu.can_run(problem) or (product := cpu.depthwise_product(problem)) is None:
        return False
    assert product.geometry is not None
    how = {"channels_last": product.writes_channels_last, "both_gradients": cpu.needs_both_gradients(problem)}
    suits = suits_depthwise(product.multiply_adds, product.depth, max(product.geometry.stride), **how)
    return suits and _is_large_depthwise(product)


def suits_one_tap(input: Sequence[int], dtype: torch.dtype, outputs: int) -> bool:
    """Smaller images waste lanes, and oneDNN's reordering of them costs little. Our threads divide only the pixels."""
    batch, inputs, *sizes = input
    pixels = batch * math.prod(sizes)
    is_large = math.prod(sizes) >= 14 * 14 and pixels * inputs * outputs >= _SMALLEST_ONE_TAP
    return are_default() and dtype == torch.float32 and is_large and pixels >= 512 * torch.get_num_threads()


def _is_large_one_tap(product: VendorProblem) -> bool:
    return product.is_one_tap and suits_one_tap(product.input.shape, product.dtype, product.out_features)


def _has_faster_one_tap(problem: Problem, work: Work) -> bool:
    if work.kind != "1x1 convolution" or not cpu.can_run(problem):
        return False
    return (product := cpu.one_tap_product(problem)) is not None and _is_large_one_tap(product)


_ONE_TAP = (
    "MobileNetV2 1x1/1 16 to 96 at 8x112x112, NCHW",
    "MobileNetV2 1x1/1 24 to 144 at 8x56x56, NCHW",
    "MobileNetV2 1x1/1 384 to 64 at 8x14x14 + skip, NCHW",
    "ResNet-50 1x1/1 128 to 512 at 8x28x28 + skip, NCHW",
)
_CONTIGUOUS, _CHANNELS_LAST = (
    (
        f"EfficientNet-B0 3x3/1 depthwise 32 at 8x112x112, {format}",
        f"EfficientNet-B0 5x5/1 depthwise 240 at 8x28x28, {format}",
    )
    for format in ("NCHW", "NHWC")
)
_NORMS = (
    "EfficientNet-B0 batch_norm of 8x144x56x56, NHWC",
    "EfficientNet-B0 batch_norm of 8x144x56x56, NCHW",
    "UNet group_norm of 2x320x64x64, NHWC",
    "UNet group_norm of 2x320x64x64, NCHW",
)

KERNEL_RULES = (
    KernelRule((VECTOR,), _is_large_one_tap, Evidence(EPYC_AVX512, _ONE_TAP, training=True), gradients=True),
    KernelRule((VECTOR,), _has_a_faster_forward, Evidence(EPYC_AVX512, (*_CONTIGUOUS, *_CHANNELS_LAST))),
    KernelRule(
        (VECTOR,),
        _is_large_depthwise,
        Evidence(EPYC_AVX512, _CHANNELS_LAST, training=True),
        forward=False,
        gradients=True,
    ),
)

ROUTE_RULES = (
    RouteRule(
        "our 1x1 kernels are faster than PyTorch's on contiguous images",
        _has_faster_one_tap,
        Evidence(EPYC_AVX512, _ONE_TAP),
    ),
    RouteRule(
        "our depthwise kernels are faster than PyTorch's",
        _has_faster_depthwise,
        Evidence(EPYC_AVX512, (*_CONTIGUOUS, *_CHANNELS_LAST), training=True),
    ),
    RouteRule(
        "one vector pass does the work of several",
        _saves_passes,
        Evidence(EPYC_AVX512, (*_NORMS, "Llama gating of 1024x2816"), training=True),
    ),
)
