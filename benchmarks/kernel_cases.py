"""At least one case for every Triton kernel, forward and backward on the Triton route, against float64.

`python -m benchmarks.kernel_cases NAME` runs the small form of one case, which is what compute-sanitizer watches.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fusedact
from benchmarks import turns
from benchmarks.job import ERROR, MISMATCH, SKIPPED, Job, Result
from benchmarks.sources import kernel_digests
from fusedact.bench.accuracy import against_float64, on_the_triton_route
from fusedact.bench.case import (
    Case,
    LossCase,
    block,
    convolution,
    head_and_loss,
    linear,
    lora,
    norm,
    other_convolution,
    rms_norm,
)
from fusedact.policy.device import describe, stand_in
from fusedact.triton_kernels.common.tiling import RULES, Choice
from fusedact.triton_kernels.norm.fold import plan_fold

LIMIT, TURN_LIMIT = 240, 60  # in seconds; the first turn loads cuBLAS and cuDNN, maybe from a cold disk
EXPERIMENTAL_LIMIT, EXPERIMENTAL_TURN_LIMIT = 90, 30


@dataclass(frozen=True)
class KernelCase:
    name: str
    kernels: tuple[str, ...]  # the case fails unless it launches all of these
    layer: Case  # its activation must be smooth, because at a kink one rounding can flip a whole gradient
    dtype: torch.dtype = torch.bfloat16
    training: bool = True
    choice: Choice = RULES  # pins forward's kernel or tile, where the rules would or might pick another
    capabilities: range | None = None  # the NVIDIA GPUs that can run it, where not every GPU can
    experimental: bool = False  # it gets a process of its own and short limits, after the other cases


class Fold(Case):
    """BatchNorm's folding, which no op exposes. A kernel that no route reaches can have a case in the same way."""

    @property
    def fused(self) -> Callable[..., Tensor]:
        def run(bias: Tensor, mean: Tensor, deviation: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
            scale, shift = (torch.empty_like(mean, dtype=torch.float32) for _ in range(2))
            plan_fold(len(mean), 0.1)(mean.device, bias, mean, deviation.abs(), gain, offset, scale, shift)
            return torch.stack([scale, shift])

        return run

    @property
    def eager(self) -> Callable[..., Tensor]:
        def run(bias: Tensor, mean: Tensor, deviation: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
            scale = gain / (deviation.abs() + 0.1).sqrt()
            return torch.stack([scale, (bias - mean) * scale + offset])

        return run


def cases(full: bool) -> list[KernelCase]:
    """Full sizes take several waves on a GPU. Small ones reach the same kernels on a GPU of four SMs."""
    rows, batch, size = (16411, 16, 38) if full else (300, 2, 10)  # none is a whole number of tiles
    depth, width = (768, 1032) if full else (64, 136)
    half, with_tma = torch.float16, range(90, 1000)
    tma = partial(KernelCase, kernels=("matmul_tma",), choice=Choice("tma"), capabilities=with_tma)
    shallow = partial(KernelCase, kernels=("matmul_shallow",), choice=Choice("shallow"), capabilities=with_tma)
    two_layers = partial(KernelCase, kernels=("two_layers_kernel",), choice=Choice("two_layers"), training=False)
    pingpong = partial(
        KernelCase,
        kernels=("matmul_pingpong",),
        choice=Choice("pingpong"),
        capabilities=range(90, 91),
        experimental=True,
    )

    def conv(inner: int | None, outer: int, taps: int, stride: int, channels_last: bool = True) -> Case:
        return convolution("", batch, size, inner, outer, taps, stride, "silu", channels_last=channels_last)

    def sequence(length: int, taps: int) -> Case:
        channels = 72 if full else 2
        return other_convolution("", "conv1d", (batch + 1, channels, length), channels, taps, 1, "silu", channels)

    batched = Case("", "matmul", "tanh", {"input": (3, rows // 3, 33), "other": (3, 33, 21), "bias": (21,)})
    skip = convolution("", batch, size, 32, 40, 3, 1, "silu", channels_last=True, residual=True)
    expansion = convolution("", batch, size, 64, 264, 1, 1, "silu", channels_last=True, residual=True)
    bias = Case("", "bias_activation", "mish", {"input": (rows, width), "bias": (width,)})
    gated = Case("", "gated_activation", "gelu", {"gate": (rows, 90), "up": (rows, 90)})
    fold = Fold("", "fold", "linear", dict.fromkeys(["bias", "mean", "deviation", "gain", "offset"], (300,)))
    images = batch, 40, size, size
    norms = "moments_kernel", "statistics_kernel", "pointwise_kernel", "pooling_kernel"
    by_rows = "rms_norm_kernel", "rms_norm_backward_kernel"
    sliding, strips = ("sliding_kernel", "sliding_weight_kernel"), ("depthwise_kernel", "depthwise_weight_kernel")
    loss, (tokens, classes) = ("cross_entropy_kernel",), (2100, 32008) if full else (9, 4104)
    logits = LossCase("", "cross_entropy", "linear", {"input": (tokens, classes + 1)})
    phases = "sequence_kernel", "sequence_weight_kernel"
    return [
        KernelCase("sliding 3x3", sliding, conv(None, 72, 3, 1)),
        KernelCase("sliding 3x3, stride 2", sliding, conv(None, 40, 3, 2), half),
        KernelCase("sliding 5x5", sliding, conv(None, 24, 5, 1)),
        KernelCase("depthwise 3x3, NCHW", strips, conv(None, 24, 3, 2, channels_last=False)),
        KernelCase("depthwise 7x7", strips, conv(None, 16, 7, 1), half),
        KernelCase("sequence, 31 taps", phases, sequence(4 * size * batch, 31)),
        KernelCase("sequence, 4 taps, unaligned", phases, sequence(rows + 1, 4), half),
        KernelCase("convolution 3x3 with a skip", ("convolution_kernel",), skip),
        KernelCase("convolution 3x3, NCHW", ("convolution_kernel",), conv(3, 24, 3, 2, channels_last=False), half),
        tma("TMA linear", layer=linear("", rows, depth, width, "gelu")),
        tma("TMA linear, inference", layer=linear("", rows, depth, width, "silu"), training=False),
        tma("TMA MLP", layer=block("", rows, 64, 248, "gelu_tanh"), dtype=half),
        tma("TMA gated MLP", layer=block("", rows, 64, 248, "silu", gated=True)),
        shallow("shallow linear", layer=linear("", rows, 96, 392, "gelu")),
        shallow("shallow 1x1 with a skip", layer=expansion, dtype=half, training=False),
        two_layers("two layers", layer=block("", rows, 96, 392, "gelu")),
        two_layers("two layers, gated", layer=block("", rows, 64, 248, "silu", gated=True), dtype=half),
        two_layers("two layers, wide", layer=block("", rows, 192, 136, "silu"), capabilities=range(90, 91)),
        pingpong("ping-pong linear", layer=linear("", rows, depth, width, "gelu")),
        pingpong("ping-pong MLP", layer=block("", rows, 72, 248, "gelu_tanh")),
        pingpong("ping-pong gated MLP", layer=block("", rows, 136, 248, "silu", gated=True)),
        tma(
            "staggered linear",
            layer=linear("", rows, depth, width, "gelu"),
            training=False,
            choice=Choice("staggered", (128, 64)),
            capabilities=range(90, 91),
            experimental=True,
        ),
        pingpong("ping-pong 1x1 with a skip", layer=expansion, dtype=half, training=False),
        tma("TMA adapter", layer=lora("", rows, depth, width, 16, "gelu")),
        KernelCase("adapter of rank 4", ("matmul_pointer",), lora("", rows, depth, width, 4, "silu"), half),
        KernelCase("pointer matmul", ("matmul_pointer",), batched, half),
        KernelCase(
            "pointer matmul, split K",
            ("matmul_pointer", "pointwise_kernel"),  # in inference, only a split needs the second
            linear("", 4, 4096 if full else 2048, 30, "tanh"),
            training=False,
        ),
        KernelCase("bias and activation", ("pointwise_kernel", "total_kernel"), bias),
        KernelCase("gated activation", ("pointwise_kernel",), gated, half),
        KernelCase("BatchNorm with a skip", norms, norm("", images, "silu", channels_last=True, residual=True)),
        KernelCase("BatchNorm, NCHW", norms, norm("", images, "gelu", channels_last=False), half),
        KernelCase("GroupNorm", norms, norm("", images, "silu", channels_last=True, groups=4)),
        KernelCase("GroupNorm, NCHW", norms, norm("", images, "silu", channels_last=False, groups=8), half),
        KernelCase("head and loss", loss, head_and_loss("", tokens, depth, classes)),
        KernelCase("head and loss, capped", loss, head_and_loss("", rows, depth, 200, cap=2), half),
        KernelCase("loss on unaligned logits", loss, logits),
        KernelCase("RMSNorm", by_rows, rms_norm(rows // 2, 2304)),
        KernelCase("RMSNorm of short rows with a skip", by_rows, rms_norm(rows, 90, "silu", residual=True), half),
        KernelCase("BatchNorm folding", ("fold_kernel",), fold, half, training=False),
    ]


def job(step: str, case: KernelCase, device: torch.device) -> Job:
    digests = kernel_digests()
    limit, turn_limit = (EXPERIMENTAL_LIMIT, EXPERIMENTAL_TURN_LIMIT) if case.experimental else (LIMIT, TURN_LIMIT)
    return Job(
        step,
        case.name,
        partial(check, case, device),
        limit=limit,
        turn_limit=turn_limit if device.type == "cuda" else math.inf,
        memory=2**31,
        process=None if case.experimental else "checks",
        late=case.experimental,
        facts={"kernels": {name: digests[name] for name in case.kernels}},
    )


def check(case: KernelCase, device: torch.device) -> Result:
    """A row that passes names every kernel that was launched. Any other keeps its job's: those that the case is for."""
    interpreted = device.type == "cpu"
    turns.take(turns.Turn.SHARED)
    with fusedact.testing.interpreted() if interpreted else contextlib.nullcontext(), on_the_triton_route(case.choice):
        gpu = describe(device)
        if isinstance(gpu, str):
            return Result(SKIPPED, gpu)
        if case.capabilities is not None and (gpu.vendor != "nvidia" or gpu.capability not in case.capabilities):
            return Result(SKIPPED, "this kernel is not for this GPU's architecture")
        if interpreted and "matmul_pingpong" in case.kernels:
            return Result(SKIPPED, "Triton's interpreter cannot run Gluon")
        accuracy = against_float64(case.layer, device, case.dtype, case.training)

    errors = {name: f"{getattr(accuracy, name):.1e}" for name in ("output", "gradients", "element")}
    if missing := [name for name in case.kernels if name not in accuracy.kernels]:
        cause = f"it did not launch {', '.join(missing)}, but only {', '.join(accuracy.kernels) or 'PyTorch ops'}"
        return Result(ERROR, cause, {"errors": errors, "kernels": {}})
    if not accuracy.passed:
        listed = ", ".join(f"{name} {error}" for name, error in errors.items())
        return Result(MISMATCH, f"its errors against float64 are: {listed}", {"errors": errors})
    digests = kernel_digests()
    return Result(facts={"errors": errors, "kernels": {name: digests[name] for name in accuracy.kernels}})


def main() -> int:
    small = {case.name: case for case in cases(full=False)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernel_cases", description=__doc__)
    parser.add_argument("name", choices=small)
    case = small[parser.parse_args().name]
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    gpu = describe(device)
    with contextlib.nullcontext() if isinstance(gpu, str) else stand_in("cuda", gpu._replace(multiprocessors=4)):
        result = check(case, device)
    print(f"{result.status}: {result.cause or result.facts['errors']}")
    return int(result.status in (ERROR, MISMATCH))


if __name__ == "__main__":
    sys.exit(main())
