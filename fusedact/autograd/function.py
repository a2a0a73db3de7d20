"""The Functions: they save what an op names, and choose between its fused backward and its differentiable one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedact import compat
from fusedact.autograd.saving import Context, is_compiled_autograd, restore, save
from fusedact.ir.backward import Named
from fusedact.ops.base import Argument, Op, Problem
from fusedact.ops.block import Block
from fusedact.ops.pointwise import GATED_ACTIVATION
from fusedact.policy.plan import Plan

Gradients = Sequence[Tensor | None]


class FusedFunction(torch.autograd.Function):
    """`apply(plan, *arguments)` returns the op's results and then its hidden outputs.

    Whatever forward computes for backward is an output, so that it has a history when backward is differentiated. For
    the same reason, the copies that backward reads of some operands are made outside, and follow the op's arguments.
    """

    @staticmethod
    def forward(ctx: Context, plan: Plan, *arguments: Argument) -> tuple[Tensor, ...]:
        outputs = plan.forward(*arguments[: len(plan.arguments)])
        ctx.plan = plan
        save(ctx, plan.problem.op, plan.saved, plan.pick_saved((*arguments, *outputs)), outputs[0])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # Compiled autograd would trace the planning and the launches, which Dynamo cannot follow.
        run = torch.compiler.disable(_backward) if is_compiled_autograd(ctx) else _backward
        return run(ctx, grads)


def _backward(ctx: Context, grads: Gradients) -> tuple[Tensor | None, ...]:
    plan: Plan = ctx.plan
    saved, of_results = restore(ctx), first_order(plan.problem, grads)
    if of_results and all(map(compat.is_plain, of_results.values())) and not compat.dispatch_mode_count():
        if plan.spent and (compat.keeps_graph() or is_compiled_autograd(ctx)):
            saved |= {name: saved[name].clone() for name in plan.spent}
        gradients = plan.backward(saved, of_results)
    else:
        gradients = differentiable_gradients(plan.problem, saved, grads)
    if plan.may_share_gradients and not torch.is_grad_enabled():
        unshare(gradients, grads)
    return None, *map(gradients.get, plan.arguments), *[None] * len(plan.copied)


def unshare(gradients: Named, grads: Gradients) -> None:
    """Copy each gradient that is another tensor over the same memory as one of `grads` or as another gradient.

    Autograd would adopt both as `.grad`, and then add to both. One tensor that is returned twice, it copies by itself.
    """
    owners = {grad.untyped_storage(): grad for grad in grads if grad is not None and compat.has_storage(grad)}
    for name, gradient in gradients.items():
        if compat.has_storage(gradient) and owners.setdefault(gradient.untyped_storage(), gradient) is not gradient:
            gradients[name] = gradient.clone()


class FusedLayerFunction(FusedFunction):
    """What `linear`, `matmul`, the convolutions, the norms, `bias_activation` and `apply_activation` apply.

    Example:
        >>> x = torch.ones(2, 2, requires_grad=True)
        >>> with fusedact.options(route="library"):
        ...     type(fusedact.linear(x, x, activation="gelu").grad_fn).__name__
        'FusedLayerFunctionBackward'
    """


class FusedBlockFunction(FusedFunction):
    """What `mlp` and `gated_mlp` apply.

    Example:
        >>> x = torch.ones(2, 2, requires_grad=True)
        >>> with fusedact.options(route="library"):
        ...     type(fusedact.gated_mlp(x, x, x, x).grad_fn).__name__
        'FusedBlockFunctionBackward'
    """


class GatedActivationFunction(FusedFunction):
    """What `gated_activation` applies.

    Example:
        >>> x = torch.ones(2, 2, requires_grad=True)
        >>> with fusedact.options(route="library"):
        ...     type(fusedact.gated_activation(x, x).grad_fn).__name__
        'GatedActivationFunctionBackward'
    """


def _function_of(op: Op) -> type[FusedFunction]:
    if isinstance(op, Block):
        return FusedBlockFunction
    return GatedActivationFunction if op.name == GATED_ACTIVATION.name else FusedLayerFunction


def runner(plan: Plan) -> Callable[..., Any]:
    """The plan as a function from the op's arguments to its result, or to a tuple of several."""
    # Function.apply's own Python only serves torch.func, whose calls never have a plan.
    apply = super(torch.autograd.Function, _function_of(plan.problem.op)).apply  # type: ignore[misc]
    run, count = partial(apply, plan) if plan.problem.training else plan.forward, len(plan.problem.op.results)
    results = 0 if count == 1 else slice(count)
    if not plan.copied:
        return lambda *arguments: run(*arguments)[results]
    copied = plan.problem.op.picker(plan.copied)
    return lambda *arguments: run(*arguments, *[operand.clone() for operand in copied(arguments)])[results]


def first_order(problem: Problem, grads: Gradients) -> Named | None:
    """The results' gradients, if each has one, nothing differentiates this backward and it is not part of a second."""
    results = problem.op.results
    if torch.is_grad_enabled() or compat.may_be_transformed():
        return None
    named = {name: grad for name, grad in zip(problem.output_names, grads) if grad is not None}
    return named if tuple(named) == results else None


def differentiable_gradients(problem: Problem, saved: Named, grads: Gradients) -> Named:
    named = {name: grad for name, grad in zip(problem.output_names, grads) if grad is not None}
    if not named:
        return {}
    for name in problem.op.results:
        if name not in named:
            named[name] = problem.written[name].empty(problem.device).zero_()
    return problem.op.backward(problem)(saved, named)
