"""Which route is faster: a small model of arithmetic, memory traffic and launch cost.

Each constant names its source. None of the GPU ones was measured by this project; `tune` overrides the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusedact.ops.base import Problem, Work
from fusedact.triton_kernels.launch import Gpu
from fusedact.triton_kernels.tiling import Tiling


class Rates(NamedTuple):
    flops: float  # a second, in 16 bits
    bytes: float  # a second


# For each SM, by compute capability: the vendors' peak figures for the A100, RTX 3090, RTX 4090, H100 SXM, B200,
# RTX 5090 and MI300X, of which a kernel is assumed to reach 80% in arithmetic and 90% in bandwidth.
_PEAKS = {
    ("nvidia", 80): Rates(312e12 / 108, 2.04e12 / 108),
    ("nvidia", 86): Rates(71e12 / 82, 0.94e12 / 82),
    ("nvidia", 89): Rates(165e12 / 128, 1.01e12 / 128),
    ("nvidia", 90): Rates(989e12 / 132, 3.35e12 / 132),
    ("nvidia", 100): Rates(2250e12 / 148, 8e12 / 148),
    ("nvidia", 120): Rates(210e12 / 170, 1.79e12 / 170),
    ("amd", 0): Rates(1307e12 / 304, 5.3e12 / 304),
}
TF32_RATE, FLOAT32_RATE = 1 / 2, 1 / 15  # of the 16-bit rate, on the A100 and H100: the same datasheets

# Host seconds. The first two are the Triton project's published figures for a directly called kernel, without and with
# TMA descriptors, plus an allocation. The others are round assumptions, of the order that they have on a CPU.
TRITON_LAUNCH, TMA_LAUNCH = 9e-6, 20e-6
TORCH_LAUNCH = 7e-6
PYTHON_BACKWARD = 60e-6  # what a Function's Python costs over autograd's own nodes, forward and backward together

# The share of a pointwise pass's time that an epilogue still costs, since it does not overlap the tensor cores:
# gelu's 13 instructions an element (counted in SASS), of the 39 that an H100 can run in one pass's time.
EPILOGUE_SHARE = 1 / 3

# On a CPU, the tails from which working in place repays the library route's Python. In training it saves only one
# allocation, so that has to be one that the C library maps afresh. Measured on two AMD EPYC cores with AVX2.
CPU_INFERENCE_TAIL = 2**20
CPU_TRAINING_TAIL = 2**24
CPU_BLOCK_FLOPS = 5e8  # from here on a block's Python costs under 5%


def fastest(problem: Problem, gpu: Gpu | None) -> tuple[str, str]:
    """The route, and the reason for it."""
    work = problem.op.work(problem)
    definition = problem.activation.definition
    if problem.outputs[0].numel == 0:
        return "unfused", "the output is empty"
    if gpu is None and problem.training and definition.gradient is None:
        return "unfused", f"without Triton, backward would have to compute {definition.name} again"
    if problem.device.type == "cpu":
        return _on_cpu(problem, work)
    if gpu is None:
        if work.saves_memory and problem.training:
            return "library", "it keeps less for backward"
        return "unfused", "there is no kernel to fuse with"
    seconds = _gpu_seconds(problem, work, gpu)
    route = min(seconds, key=lambda route: seconds[route])
    estimates = ", ".join(f"{name} {time * 1e6:.0f} us" for name, time in seconds.items())
    return route, f"modelled, not measured: {estimates}"


def _on_cpu(problem: Problem, work: Work) -> tuple[str, str]:
    if work.faster_vendor:
        return "library", "oneDNN's matmul is faster than PyTorch's default on this processor"
    if (
        problem.training
        and work.saves_memory
        and (work.flops >= CPU_BLOCK_FLOPS or work.tail_bytes >= CPU_TRAINING_TAIL)
    ):
        return "library", "it keeps less for backward"
    # The ops whose new tensor is avoided. One must make the result, and training may need the pre-activation as well.
    keeps_z = problem.training and problem.activation.saves == "input"
    avoided = work.tail_ops - (work.kind == "pointwise") - keeps_z
    if avoided <= 0:
        return "unfused", "fusing would save no work"
    if avoided >= 2 and not problem.training:
        return "library", f"it does the work of {avoided} pointwise ops in fewer"
    if avoided * work.tail_bytes < (CPU_TRAINING_TAIL if problem.training else CPU_INFERENCE_TAIL):
        return "unfused", "the output is too small for fusing to repay its overhead"
    return "library", f"it avoids {avoided * work.tail_bytes / 2**20:.0f} MiB of intermediate tensors"


def _gpu_seconds(problem: Problem, work: Work, gpu: Gpu) -> dict[str, float]:
    """Each route takes as long as the card or the host, whichever is the slower. Ties go to the first."""
    known = [key for key in _PEAKS if key[0] == gpu.vendor and key[1] <= gpu.capability]
    peak = _PEAKS[max(known)]
    precision = 1 if problem.dtype != torch.float32 else TF32_RATE if problem.tf32 else FLOAT32_RATE
    rate, bandwidth = 0.8 * peak.flops * precision * gpu.multiprocessors, 0.9 * peak.bytes * gpu.multiprocessors
    arithmetic, traffic, sweep = work.flops / rate, work.bytes / bandwidth, work.tail_bytes / bandwidth
    vendor = max(arithmetic, traffic)
    products = 0 if work.kind == "pointwise" else work.products
    fused_pass = min(1, work.tail_ops)

    epilogue = 2 * sweep * EPILOGUE_SHARE * (problem.activation.name != "linear" and work.kind != "pointwise")
    tilings = problem.op.triton(problem, gpu).tilings
    card = {
        "unfused": (vendor if products else 0) + 2 * sweep * work.tail_ops,
        "triton": max(arithmetic / _efficiency(problem, work, gpu, tilings) + epilogue, traffic),
        "library": vendor + 2 * sweep * fused_pass * bool(products),
    }
    host = {
        "unfused": TORCH_LAUNCH * (products + work.tail_ops),
        "triton": sum(map(_launch_seconds, tilings)) or TRITON_LAUNCH,
        "library": TORCH_LAUNCH * products + TRITON_LAUNCH,
    }
    if problem.training:
        # In sweeps over the tail: each of eager's ops reads two tensors and writes one, and a bias reads one more. The
        # fused pass does all of that in three, and a block's matmul epilogue in one.
        sweeps = {"unfused": 3 * work.tail_ops + 1, "triton": 1 if work.products > 1 else 3, "library": 3}
        for route in card:
            card[route] += 2 * vendor * bool(products) + sweep * (sweeps[route] if work.tail_ops else 1)
            host[route] += TORCH_LAUNCH * (2 * products + 1) + (
                TORCH_LAUNCH * work.tail_ops if route == "unfused" else PYTHON_BACKWARD
            )
    if tilings and problem.tf32 and gpu.has_tf32(problem.dtype):
        del card["triton"]  # it truncates its operands to TF32, which biases the result towards zero
    return {route: max(card[route], host[route]) for route in card}


def _launch_seconds(tiling: Tiling) -> float:
    return TMA_LAUNCH if tiling.slices else TRITON_LAUNCH * (2 if tiling.splits > 1 else 1)


def _efficiency(problem: Problem, work: Work, gpu: Gpu, tilings: Sequence[Tiling]) -> float:
    """Our kernels' arithmetic rate, as a share of the vendor's. Those without tiles are bound by memory."""
    return min((tiling.fill * _kernel_efficiency(problem, work, gpu, tiling) for tiling in tilings), default=1.0)


def _kernel_efficiency(problem: Problem, work: Work, gpu: Gpu, tiling: Tiling) -> float:
    if problem.dtype == torch.float32:
        return 0.6  # assumed: plain FFMA from a compiler, against the vendor's hand-scheduled kernels
    if not tiling.vectorized:
        return 0.2  # assumed: every element is a load of its own, through a register
    if work.kind == "convolution":
        return 0.8  # PyTorch's published 0.74 to 0.86 for a Triton implicit GEMM in channels_last
    if gpu.vendor == "nvidia" and gpu.capability == 90 and tiling.slices:
        return (
            1.0 if problem.layouts[0].shape[-1] >= 1024 else 0.92
        )  # the Triton project's, for a persistent TMA kernel
    if gpu.vendor == "nvidia" and gpu.capability < 90:
        return 0.9  # assumed, from the Triton tutorial's near parity with cuBLAS on the A100
    return 0.76  # the Triton project's figure for a plain tiled kernel on Hopper, assumed for the other cards
