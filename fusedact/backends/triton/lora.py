"""A layer with an adapter: the vendor's kernel for the base, and ours for `lora_b`, with the sum in its epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusedact.backends.candidate import PYTORCH, Forward
from fusedact.backends.triton.layers import ONE_PASS
from fusedact.backends.vendor import lora as vendor_lora
from fusedact.ir.graph import EpilogueGraph, Load, Product, Value
from fusedact.ir.sequence import forward_graph
from fusedact.ops.base import Problem, picker
from fusedact.ops.lora import Lora, low_layout
from fusedact.ops.lora_backward import BASE, LOW
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import Choice
from fusedact.triton_kernels.matmul.plan import plan_matmul


def kernel(op: Lora, problem: Problem, gpu: Gpu, choice: Choice) -> Kernel | None:
    if not all(factor.numel for factor in problem.factors):
        return None
    b = op.last_layer.right(problem.operands["lora_b"])
    return plan_matmul(low_layout(problem.operands), [b], _graph(op, problem), gpu, choice=choice)


def forward(op: Lora, problem: Problem, planned: Kernel) -> Forward:
    names = [BASE, LOW, *op.operands]
    factors, loaded = picker(names, [LOW, "lora_b"]), picker(names, _graph(op, problem).operands)

    def launch_update(base: Tensor, low: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        tensors = base, low, *operands
        return planned(factors(tensors), loaded(tensors))

    base = next(each for each in vendor_lora.bases(op, problem, ONE_PASS) if each.name.kernel in (PYTORCH, None))
    return vendor_lora.join(op, problem, ONE_PASS, base.plan(), Forward(launch_update, planned.name))


def _graph(op: Lora, problem: Problem) -> EpilogueGraph:
    last, rest = op.last(problem), op.after_sum(problem)
    operands = {BASE: last.result.to(last.dtype), **problem.operands}
    update: Value = Product()
    if "lora_bias" in operands:
        update = update + Load("lora_bias", operands["lora_bias"])
    total = Load(BASE, operands[BASE]) + update * Load("scaling", operands["scaling"])
    return forward_graph(rest.trace(operands, **{rest.source: total}), last.written)
