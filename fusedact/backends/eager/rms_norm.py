"""RMSNorm as PyTorch's ops. Its own `F.rms_norm` does not give back rstd, and on a CPU it has a pass more."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedact.backends.candidate import Forward
from fusedact.ir.layout import conform
from fusedact.ops.base import Argument, Problem
from fusedact.ops.norm_base import RSTD
from fusedact.ops.rms_norm import RMSNorm


def forward(op: RMSNorm, problem: Problem) -> Forward:
    width, written = op.width(problem.result.shape), problem.written

    def run(*arguments: Argument) -> Sequence[Tensor]:
        *_, eps = arguments
        operands = op.named(arguments)
        input = operands["input"].float()
        rstd = torch.linalg.vector_norm(input, dim=op.dims, keepdim=True).square_().div_(width).add_(eps).rsqrt_()
        values = op.values(problem, operands | {RSTD: rstd}, input * rstd)
        return [conform(values[name].to(layout.dtype), layout) for name, layout in written.items()]

    return Forward(run, "PyTorch's ops")
