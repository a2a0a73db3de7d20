"""A GPU's defaults. The vendor's product and one pass of ours moves fewer bytes than eager on any GPU.

Our own product kernels run only where a committed run shows them winning, or where they move half the bytes. No rule
assumes how efficient a kernel is: times here are lower bounds, from the datasheets' peak rates.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fusedact.backends.candidate import Forward, Name
from fusedact.backends.triton import candidates as triton
from fusedact.ir.layout import VECTOR_BYTES, Layout, nbytes, suggests_channels_last
from fusedact.ops.base import Problem, Work
from fusedact.ops.convolution import Convolution
from fusedact.policy.rule import Evidence, RouteRule
from fusedact.triton_kernels.common.launch import Gpu

H200 = "nvidia-h200-routes.csv"


class Rates(NamedTuple):
    flops: float  # a second
    bytes: float  # a second


# For each SM in 16 bits, by compute capability: the A100, RTX 3090, RTX 4090, H100 SXM, B200, RTX 5090 and MI300X.
_PEAKS = {
    ("nvidia", 80): Rates(312e12 / 108, 2.04e12 / 108),
    ("nvidia", 86): Rates(71e12 / 82, 0.94e12 / 82),
    ("nvidia", 89): Rates(165e12 / 128, 1.01e12 / 128),
    ("nvidia", 90): Rates(989e12 / 132, 3.35e12 / 132),
    ("nvidia", 100): Rates(2250e12 / 148, 8e12 / 148),
    ("nvidia", 120): Rates(210e12 / 170, 1.79e12 / 170),
    ("amd", 0): Rates(1307e12 / 304, 5.3e12 / 304),
}
_TF32_RATE, _FLOAT32_RATE = 1 / 2, 1 / 15  # of the 16-bit rate, on the A100 and H100

# Host seconds, which only keep small calls unfused. PyTorch's launches are estimates. Ours adds what our Python and
# Triton's launcher take over the stub driver of `benchmarks.host_time`.
_PRODUCT_LAUNCH, _POINTWISE_LAUNCH, _TRITON_LAUNCH = 14e-6, 7e-6, 11e-6
_PYTHON_BACKWARD = 60e-6  # what a Function's Python costs over autograd's own nodes, forward and backward together

_PRICE_OF_MEMORY = 1.02  # the most time that a training call may take to keep fewer tensors

# In hidden elements. A block's backward epilogue leaves the tensor cores idle while it loads and sums: on an H200,
# cuBLAS and one pass are faster for large blocks. Up to here, the launch that it saves counts more.
LARGEST_BACKWARD_EPILOGUE = 2**22


def _is_linear_layer(problem: Problem, work: Work) -> bool:
    is_one_matrix = work.kind == "matmul" and work.products == 1 and len(problem.factors[1].shape) == 2
    return is_one_matrix and all(map(_has_whole_vectors, problem.factors))


def _is_channels_last(problem: Problem) -> bool:
    input = problem.factors[0]
    return len(input.shape) == 4 and suggests_channels_last(input) and suggests_channels_last(problem.result)


def _is_1x1(problem: Problem, work: Work) -> bool:
    return (
        work.kind == "1x1 convolution" and _is_channels_last(problem) and all(map(_has_whole_vectors, problem.factors))
    )


def _is_stem(problem: Problem, work: Work) -> bool:
    return work.kind == "convolution" and _is_channels_last(problem) and problem.factors[0].shape[1] <= 3


def _is_unstrided_depthwise(problem: Problem, work: Work) -> bool:
    if work.kind != "depthwise" or not isinstance(problem.op, Convolution) or not _is_channels_last(problem):
        return False
    input, weight = problem.factors
    is_common = input.shape[1] == weight.shape[0] and max(weight.shape[2:]) <= 5 and _has_whole_vectors(input)
    return is_common and set(problem.op.geometry.stride) == {1}


def _on_an_h200(*rows: str) -> Evidence:
    return Evidence(H200, rows, "triton_us", "library_us", dtype=torch.bfloat16)


# For Hopper and 16 bits, where the vendor's kernel would need a pass after it.
HOPPER_RULES = (
    RouteRule(
        "our matmul kernel won such layers on an H200",
        _is_linear_layer,
        _on_an_h200("BERT 16384x768 to 3072", "ViT-L 8192x1024 to 4096", "NeRF 262144x256 to 256"),
    ),
    RouteRule(
        "our matmul kernel won such 1x1 convolutions on an H200",
        _is_1x1,
        _on_an_h200(
            "MobileNetV2 1x1/1 16 to 96 at 64x112x112, NHWC", "EfficientNet-B0 1x1/1 80 to 480 at 64x14x14, NHWC"
        ),
    ),
    RouteRule(
        "our kernel won convolutions of three channels on an H200",
        _is_stem,
        _on_an_h200("ResNet-50 7x7/2 3 to 64 at 64x224x224, NHWC", "MobileNetV2 3x3/2 3 to 32 at 64x224x224, NHWC"),
    ),
    RouteRule(
        "our kernel won such depthwise convolutions on an H200",
        _is_unstrided_depthwise,
        _on_an_h200(
            "MobileNetV2 3x3/1 depthwise 144 at 64x56x56, NHWC", "EfficientNet-B0 5x5/1 depthwise 240 at 64x28x28, NHWC"
        ),
    ),
)


def route(problem: Problem, work: Work, gpu: Gpu, library: Forward) -> tuple[str, str]:
    """The route, and the reason for it. `library` is the best of that route."""
    if not work.tail_ops and not work.output_ops:
        return "unfused", "fusing would save no work"
    if work.kind == "lora":
        return _adapters_route(problem, gpu, library)
    share = _share_of_eagers_time(problem, work, gpu, library)
    if share > (_PRICE_OF_MEMORY if problem.training and work.saves_memory else 1):
        return "unfused", "the call is so small that fusing would only add host time"
    if not problem.op.has_products:
        return "triton", "our kernels move fewer bytes than PyTorch's ops"
    if not library.passes:
        return "library", "the vendor's kernel has the whole epilogue"
    if (kernel := triton.kernel(problem, gpu)) is not None:
        if (gpu.vendor, gpu.capability, problem.dtype.itemsize) == ("nvidia", 90, 2):
            for rule in HOPPER_RULES:
                if rule.applies(problem, work):
                    return "triton", rule.reason
        on_chip = any(tiling.kernel == "two_layers" for tiling in kernel.tilings)
        moved, peak = work.bytes - 2 * work.tail_bytes * on_chip, peak_rates(problem._replace(tf32=False), gpu)
        is_bound_by_memory = work.flops / peak.flops <= work.bytes / peak.bytes
        has_wide_loads = bool(kernel.tilings) and all(tiling.vectorized for tiling in kernel.tilings)
        has_wide_loads = has_wide_loads and all(map(_has_whole_vectors, problem.factors))
        if is_bound_by_memory and has_wide_loads and 2 * moved <= work.bytes + 2 * work.tail_bytes:
            return "triton", "it is bound by memory, and our kernel moves at most half the bytes"
    return "library", "the vendor's product and one pass move no more bytes than PyTorch's ops"


def _adapters_route(problem: Problem, gpu: Gpu, library: Forward) -> tuple[str, str]:
    """No call is too small: the launches that it saves outweigh its Python. The thin product is bound by memory."""
    kernel = triton.kernel(problem, gpu) if library.passes else None
    if kernel is not None and kernel.tilings and all(tiling.vectorized for tiling in kernel.tilings):
        return "triton", "our kernel for the adapter's product moves at most half the bytes"
    return "library", "the adapter's product adds to the base's in place"


def prefers_own_gradients(problem: Problem, forward: Name, *, forced: bool) -> bool:
    """Whether backward runs a product in our kernels: a block's first, or a depthwise convolution's two."""
    work = problem.op.work(problem)
    if work.products == 1:
        return forced  # no GPU run has compared them with cuDNN's
    return forward.kernel is not None or work.tail_bytes <= LARGEST_BACKWARD_EPILOGUE * problem.dtype.itemsize


def peak_rates(problem: Problem, gpu: Gpu) -> Rates:
    """Of the whole GPU, in the problem's precision."""
    peak = _PEAKS[max(key for key in _PEAKS if key[0] == gpu.vendor and key[1] <= gpu.capability)]
    precision = 1 if problem.dtype != torch.float32 else _TF32_RATE if problem.tf32 else _FLOAT32_RATE
    return Rates(peak.flops * precision * gpu.multiprocessors, peak.bytes * gpu.multiprocessors)


def _share_of_eagers_time(problem: Problem, work: Work, gpu: Gpu, library: Forward) -> float:
    """A call takes as long as the GPU or the host, whichever is the slower."""
    peak, products = peak_rates(problem, gpu), work.products * problem.op.has_products
    directions = 3 if problem.training else 1  # backward has two products for each of forward's

    def seconds(tail_passes: int, output_passes: int, launch: float, python: float) -> float:
        # A pass reads and writes its tensor, and in backward it reads two and writes one.
        sweeps = 5 if problem.training else 2
        moved = sweeps * (tail_passes * work.tail_bytes + output_passes * nbytes(problem.result))
        if work.kind == "norm":  # its statistics read the input, and backward's sums read two tensors
            moved += work.tail_bytes * directions
        card = max(work.flops / peak.flops, work.bytes / peak.bytes) * directions * bool(products) + moved / peak.bytes
        passes = (tail_passes + output_passes) * (2 if problem.training else 1)
        return max(card, _PRODUCT_LAUNCH * products * directions + launch * passes + python)

    own_kernels = int(work.kind == "norm")  # PyTorch normalises in a pass before the epilogue's
    eager = seconds(work.tail_ops + own_kernels, work.output_ops, _POINTWISE_LAUNCH, 0)
    has_pass = int(library.passes > 0 or problem.training or not products)
    return seconds(has_pass, int(work.output_ops > 0), _TRITON_LAUNCH, _PYTHON_BACKWARD * problem.training) / eager


def _has_whole_vectors(layout: Layout) -> bool:
    """Whether a kernel can read it 16 bytes at a time."""
    units = [size if stride == 1 else stride for size, stride in zip(layout.shape, layout.strides) if size > 1]
    return layout.aligned and 1 in layout.strides and layout.vector(*units) * layout.dtype.itemsize == VECTOR_BYTES
