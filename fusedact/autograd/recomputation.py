"""Lets a checkpoint's recomputation stop before an op's last product.

A non-reentrant checkpoint stops recomputing once it has every tensor that backward reads. PyTorch's matmul saves its
operands before it runs, so one that ends the region is skipped. A Function saves only after its forward has returned.
During a recomputation an op is therefore two Functions: one that saves, and then one that runs the last product. They
save the same tensors as the single Function does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fusedact.autograd.function import FusedFunction
from fusedact.autograd.saving import Context, save
from fusedact.backends.candidate import Halves
from fusedact.ir import RESULT
from fusedact.ir.backward import Named
from fusedact.ops.base import Argument
from fusedact.policy.plan import Plan

Run = Callable[..., Tensor]


class _Save(torch.autograd.Function):
    """It has the op's whole backward. In place of the result, it returns a tensor of that shape that nothing reads."""

    @staticmethod
    def forward(ctx: Context, computed: Named, plan: Plan, *arguments: Argument) -> tuple[Tensor, ...]:
        problem, ctx.plan = plan.problem, plan
        shape, dtype = problem.result.shape, problem.result.dtype
        placeholder = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=problem.device)
        outputs = [placeholder if name == RESULT else computed[name] for name in problem.output_names]
        save(ctx, problem.op, plan.saved, plan.pick_saved((*arguments, *outputs)), placeholder)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *FusedFunction.backward(ctx, *grads)


class _Finish(torch.autograd.Function):
    """It computes the result, and hands the result's gradient to the placeholder."""

    @staticmethod
    def forward(ctx: Context, placeholder: Tensor, finish: Callable[[], Tensor]) -> Tensor:
        return finish()

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *grads, None


def stopping_early(run: Run, plan: Plan, halves: Halves) -> Run:
    """`run` for a recomputation, which may skip the last product. The `halves` are called only if the op has them."""
    problem = plan.problem
    needed = {name for name in problem.written if name in plan.saved}

    def whole_op_last(*arguments: Argument) -> Tensor:
        placeholder, *_ = _Save.apply({}, plan, *arguments)
        return _Finish.apply(placeholder, partial(run, *arguments))

    def last_layer_last(*arguments: Argument) -> Tensor:
        with torch.no_grad():
            computed = halves.first(*arguments)
        placeholder, *_ = _Save.apply(computed, plan, *arguments)
        hidden, *_ = computed.values()
        return _Finish.apply(placeholder, partial(halves.last, hidden, *arguments))

    if plan.copied or not plan.saved or not problem.op.has_products or len(problem.op.results) > 1:
        return run
    if not needed:
        return whole_op_last
    return last_layer_last if needed.issubset(problem.op.first_outputs(problem)) else run
