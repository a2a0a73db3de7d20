"""Run every op forward and backward through the Triton kernels, and compare with PyTorch."""

from __future__ import annotations

import argparse
import contextlib

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

import fusedact
from fusedact.bench.accuracy import against_float64, on_the_triton_route
from fusedact.bench.case import Case, block, convolution, head_and_loss, linear, lora, norm, other_convolution, rms_norm
from fusedact.bench.harness import machine
from fusedact.language import UNUSABLE
from fusedact.triton_kernels.common.tiling import RULES, Choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def cases(gpu: bool) -> list[Case]:
    """All the activations are smooth, because at a kink one rounding can flip a whole gradient."""
    rows = 8192 if gpu else 256  # enough tiles for the persistent kernel
    return [
        linear("linear", rows, 128, 256, "gelu"),
        linear("linear", 4, 2048, 30, "tanh"),
        Case("matmul 3x50x33 by 33x21", "matmul", "elu", {"input": (3, 50, 33), "other": (33, 21), "bias": (21,)}),
        Case("bias_activation 70x90", "bias_activation", "mish", {"input": (70, 90), "bias": (90,)}),
        convolution("conv2d", 2, 10, 16, 24, 3, 1, "silu", channels_last=True, residual=True),
        convolution("depthwise_conv2d", 2, 10, None, 16, 3, 2, "silu", channels_last=True),
        convolution("depthwise_conv2d", 2, 10, None, 16, 3, 1, "silu", channels_last=False),
        other_convolution("dense", "conv1d", (2, 8, 40), 16, 7, 1, "silu"),
        other_convolution("depthwise", "conv1d", (2, 4, 72), 4, 5, 1, "silu", groups=4),
        other_convolution("dense", "conv3d", (2, 4, 3, 5, 5), 8, 3, 1, "gelu"),
        other_convolution("dense", "conv_transpose1d", (2, 8, 20), 4, 8, 4, "elu"),
        other_convolution("dense", "conv_transpose2d", (2, 8, 5, 5), 4, 4, 2, "tanh"),
        other_convolution("dense", "conv_transpose3d", (2, 8, 3, 4, 4), 16, 1, 1, "silu"),
        norm("training", (4, 24, 6, 6), "silu", channels_last=True, residual=True),
        norm("3 groups,", (2, 12, 5, 7), "gelu", channels_last=False, groups=3),
        rms_norm(70, 90, "silu"),
        lora("lora_linear", rows, 128, 256, 16, "gelu"),
        block("mlp", rows, 64, 256, "gelu_tanh"),
        block("gated_mlp", rows, 64, 256, "silu", gated=True),
        head_and_loss("linear_cross_entropy", 24, 32, 4500, cap=2),
        Case("gated_activation 70x90", "gated_activation", "gelu", {"gate": (70, 90), "up": (70, 90)}),
    ]


def _rows(gpu: bool) -> list[tuple[Case, Choice, bool]]:
    """Each case, the kernel to ask for, and whether it trains. A GPU that lacks a kernel runs its usual one."""
    rows = 8192 if gpu else 256
    return [
        *((case, RULES, True) for case in cases(gpu)),
        (linear("linear", rows, 96, 264, "silu"), Choice("shallow"), True),
        (block("mlp", rows, 96, 136, "gelu"), Choice("two_layers"), False),
    ]


def run(arguments: argparse.Namespace) -> int:
    if UNUSABLE is not None:
        raise RuntimeError(f"check runs the Triton kernels. {UNUSABLE}")
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    errors = [Column(header, justify="right") for header in ("output", "gradients")]
    table, failed = Table("op", "kernels", *errors, "", box=box.SIMPLE_HEAD), 0
    with contextlib.nullcontext() if gpu else fusedact.testing.interpreted():
        for case, choice, training in _rows(gpu):
            with on_the_triton_route(choice):
                accuracy = against_float64(case, device, torch.float16, training)
            failed += not accuracy.passed
            figures = f"{accuracy.output:.1e}", f"{accuracy.gradients:.1e}" if training else ""
            table.add_row(case.name, ", ".join(accuracy.kernels), *figures, "ok" if accuracy.passed else "MISMATCH")

    console = Console(highlight=False, markup=False, width=None if Console().is_terminal else 120)
    console.print(", ".join(f"{key} {value}" for key, value in machine(device).items()))
    console.print(
        "The kernels ran on the GPU." if gpu else "There is no GPU, so the kernels ran in Triton's interpreter."
    )
    console.print(table)
    console.print(
        f"{failed} ops differ from PyTorch." if failed else "Every op matches PyTorch (float16 against float64)."
    )
    return int(failed > 0)
