"""Which route is faster. On a GPU it is a small model of arithmetic, memory traffic and launch cost.

Each constant names its source. "Measured" ones are from an H200 in bfloat16. `tune` overrides the model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusedact.ops.base import Forward, Problem, Work, nbytes
from fusedact.policy import selection
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import Tiling


class Rates(NamedTuple):
    flops: float  # a second, in 16 bits
    bytes: float  # a second


# For each SM, by compute capability: the vendors' peak figures for the A100, RTX 3090, RTX 4090, H100 SXM, B200,
# RTX 5090 and MI300X, of which a kernel reaches 80% in arithmetic and 90% in bandwidth: measured, 78% and 87%.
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

# Host seconds for a launch and its allocation, less the lookup that every route pays. PyTorch's are estimates: about
# half of what was measured on a host whose cores were all busy. Ours are its pointwise launch, and what our Python and
# Triton's launcher take beyond a tiny relu on a CPU. That is measured over the stub driver of `benchmarks.host_time`.
PRODUCT_LAUNCH, POINTWISE_LAUNCH = 14e-6, 7e-6
TRITON_LAUNCH, TMA_LAUNCH = POINTWISE_LAUNCH + 4e-6, POINTWISE_LAUNCH + 5.5e-6
PYTHON_BACKWARD = 60e-6  # what a Function's Python costs over autograd's own nodes, forward and backward together
KERNEL_START = 2.5e-6  # on the card, measured: what a second small kernel adds

# Measured, as shares of a pointwise pass's time. An epilogue with transcendentals overlaps the tensor cores in part.
EPILOGUE_SHARE = 0.4
BROADCAST_PASS = 2.5  # eager adds a convolution's bias, or multiplies by a scale, with narrow loads

# In hidden elements. A block's backward epilogue leaves the tensor cores idle while it loads and sums: measured on
# large blocks, cuBLAS and one pass take 0.65 to 0.95 of its time. Up to here, the launch that it saves counts more.
LARGEST_BACKWARD_EPILOGUE = 2**22

# A block in inference goes through its rows in chunks. On a CPU, a narrow block's chunk should stay in the cache, yet
# have enough rows to repay the packing of the weights. Any other chunk is only there to bound memory. It is so large
# that packing costs a CPU little, and that a GPU's launches are hidden.
CPU_CHUNK_BYTES, CPU_CHUNK_ROWS, CPU_WIDE_CHUNK_ROWS = 2**20, 512, 2048  # all for each thread
CPU_NARROW_WIDTH = 128
GPU_CHUNK_BYTES = 2**30
GPU_CHUNK_SECONDS = 100e-6  # modelled for a Llama block on an H100: each matmul ends in a half-empty wave of tiles
GPU_CHUNK_COST = 0.02  # the most that chunks may add to a block's time


def fastest(problem: Problem, gpu: Gpu | None) -> tuple[str, str]:
    """The route, and the reason for it."""
    work = problem.op.work(problem)
    definition = problem.activation.definition
    if problem.outputs[0].numel == 0:
        return "unfused", "the output is empty"
    if gpu is None and problem.training and definition.gradient is None:
        return "unfused", f"without Triton, backward would have to compute {definition.name} again"
    if problem.device.type == "cpu":
        return selection.route_on_cpu(problem, work)
    if gpu is None:
        if work.saves_memory and problem.training:
            return "library", "it keeps less for backward"
        return "unfused", "there is no kernel to fuse with"
    seconds = _gpu_seconds(problem, work, gpu)
    route = min(seconds, key=lambda route: seconds[route])
    estimates = ", ".join(f"{name} {time * 1e6:.0f} us" for name, time in seconds.items())
    return route, f"modelled, not measured: {estimates}"


def chunk_rows(problem: Problem, whole: Forward, gpu: Gpu | None) -> int | None:
    """The most rows in one chunk, or None if the call should run whole."""
    work = problem.op.work(problem)
    if work.products < 2 or problem.training or not work.tail_bytes or _keeps_hidden_on_chip(whole.tilings):
        return None
    rows = math.prod(problem.result.shape[:-1])
    row_bytes = int(work.tail_bytes) // rows
    if gpu is None:
        fewest = CPU_CHUNK_ROWS if problem.result.shape[-1] <= CPU_NARROW_WIDTH else CPU_WIDE_CHUNK_ROWS
        most = torch.get_num_threads() * max(fewest, CPU_CHUNK_BYTES // row_bytes)
        return most if problem.device.type == "cpu" and rows >= 2 * most else None
    most, (rate, bandwidth) = max(1, GPU_CHUNK_BYTES // row_bytes), _rates(problem, gpu)
    added = 2 * nbytes(problem.result) / bandwidth + rows / most * GPU_CHUNK_SECONDS  # a copy joins the chunks' results
    return most if rows >= 2 * most and added <= GPU_CHUNK_COST * work.flops / rate else None


def _keeps_hidden_on_chip(tilings: Sequence[Tiling]) -> bool:
    return any(tiling.kernel == "two_layers" for tiling in tilings)


def _rates(problem: Problem, gpu: Gpu) -> Rates:
    """What a good kernel reaches on the whole GPU, in the problem's precision."""
    peak = _PEAKS[max(key for key in _PEAKS if key[0] == gpu.vendor and key[1] <= gpu.capability)]
    precision = 1 if problem.dtype != torch.float32 else TF32_RATE if problem.tf32 else FLOAT32_RATE
    return Rates(0.8 * peak.flops * precision * gpu.multiprocessors, 0.9 * peak.bytes * gpu.multiprocessors)


def _gpu_seconds(problem: Problem, work: Work, gpu: Gpu) -> dict[str, float]:
    """Each route takes as long as the card or the host, whichever is the slower. Ties go to the first."""
    rate, bandwidth = _rates(problem, gpu)
    arithmetic, traffic, sweep = work.flops / rate, work.bytes / bandwidth, work.tail_bytes / bandwidth
    products = 0 if work.kind == "pointwise" else work.products
    vendor, one_pass = max(arithmetic, traffic) * bool(products), 2 * sweep + KERNEL_START
    epilogue = 2 * sweep * EPILOGUE_SHARE * (not problem.activation.definition.cheap and bool(products))

    in_triton = problem.op.triton(problem, gpu)
    tilings = in_triton.tilings
    passes = problem.op.library(problem, gpu, selection.selectors()).passes
    whole_block = _keeps_hidden_on_chip(tilings)
    ours = arithmetic / _efficiency(problem, work, gpu, tilings) + epilogue
    card = {
        "unfused": vendor + one_pass * work.tail_ops + 2 * sweep * (BROADCAST_PASS - 1) * work.broadcast_ops,
        "library": vendor + (one_pass * passes or epilogue / 2),
        "triton": max(ours, traffic - 2 * sweep * whole_block),
    }
    vendors_products = products > 1 and len(tilings) == 1 and not whole_block  # a block's second layer
    host = {
        "unfused": PRODUCT_LAUNCH * products + POINTWISE_LAUNCH * (work.tail_ops + work.statistics_kernels),
        "library": PRODUCT_LAUNCH * products + TRITON_LAUNCH * passes,
        "triton": (sum(map(_launch_seconds, tilings)) or TRITON_LAUNCH * in_triton.launches)
        + PRODUCT_LAUNCH * vendors_products,
    }
    card = {route: seconds + KERNEL_START * work.statistics_kernels for route, seconds in card.items()}
    # After a block, eager runs each op on the result, and the library route runs them all in one pass.
    output_pass = 3 * nbytes(problem.result) / bandwidth + KERNEL_START
    card["unfused"] += output_pass * work.output_ops
    host["unfused"] += POINTWISE_LAUNCH * work.output_ops
    card["library"] += output_pass * bool(work.output_ops)
    host["library"] += TRITON_LAUNCH * bool(work.output_ops)
    if problem.training:
        # In sweeps over the tail: each of eager's ops reads two tensors and writes one, and a bias reads one more. The
        # fused pass does all of that in three.
        sweeps = {"unfused": 3 * work.tail_ops + 1, "triton": 3, "library": 3}
        for route in card:
            card[route] += 2 * vendor + sweep * (sweeps[route] if work.tail_ops else 1)
            host[route] += PRODUCT_LAUNCH * 2 * products + POINTWISE_LAUNCH
            host[route] += POINTWISE_LAUNCH * work.tail_ops if route == "unfused" else PYTHON_BACKWARD
    if in_triton.passes:
        del card["triton"]  # we have no kernel for this product, so the route does the library route's work
    elif work.kind == "norm":
        del card["library"]  # no vendor's norm has an epilogue, so the route does the Triton route's work
    elif tilings and problem.tf32 and gpu.has_tf32(problem.dtype):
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
            1.0 if problem.factors[0].shape[-1] >= 1024 else 0.92
        )  # the Triton project's, for a persistent TMA kernel
    if gpu.vendor == "nvidia" and gpu.capability < 90:
        return 0.9  # assumed, from the Triton tutorial's near parity with cuBLAS on the A100
    return 0.76  # the Triton project's figure for a plain tiled kernel on Hopper, assumed for the other cards
