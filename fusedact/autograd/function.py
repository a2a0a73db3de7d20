"""The Functions: they save what an op names, and choose between its fused backward and its differentiable one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedact import compat
from fusedact.ir import RESULT
from fusedact.ir.backward import Named
from fusedact.ops.base import Argument, Means, Op, Problem
from fusedact.ops.block import Block
from fusedact.ops.gating import GatedActivation
from fusedact.policy.plan import Plan
from fusedact.policy.routing import is_plain

Context = Any  # autograd's `ctx`, which takes any attribute
Gradients = Sequence[Tensor | None]


class FusedFunction(torch.autograd.Function):
    """`apply(plan, *arguments)` returns the op's result and then its hidden outputs.

    Whatever forward computes for backward is an output, so that it has a history when backward is differentiated.
    """

    @staticmethod
    def forward(ctx: Context, plan: Plan, *arguments: Argument) -> tuple[Tensor, ...]:
        outputs = plan.forward(*arguments)
        ctx.plan = plan
        save(ctx, plan.pick_saved((*arguments, *outputs)), outputs[0])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # Compiled autograd would trace the planning and the launches, which Dynamo cannot follow.
        run = torch.compiler.disable(_backward) if _is_compiled_autograd(ctx) else _backward
        return run(ctx, grads)


def _backward(ctx: Context, grads: Gradients) -> tuple[Tensor | None, ...]:
    plan: Plan = ctx.plan
    saved, dy = restore(ctx, plan.saved), first_order(grads)
    if dy is not None and is_plain(dy) and not compat.dispatch_mode_count():
        gradients = plan.backward(saved, dy)
    else:
        gradients = differentiable_gradients(plan.problem, saved, grads)
    return None, *map(gradients.get, plan.arguments)


def _is_compiled_autograd(ctx: Context) -> bool:
    """It passes a stand-in for the context."""
    return not isinstance(ctx, torch.autograd.function.BackwardCFunction)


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
    return GatedActivationFunction if isinstance(op, GatedActivation) else FusedLayerFunction


def runner(plan: Plan) -> Callable[..., Tensor]:
    """The plan as a function from the op's arguments to its result."""
    # Function.apply's own Python only serves torch.func, whose calls never have a plan.
    apply = super(torch.autograd.Function, _function_of(plan.problem.op)).apply  # type: ignore[misc]
    run = partial(apply, plan) if plan.problem.training else plan.forward
    return lambda *arguments: run(*arguments)[0]


def first_order(grads: Gradients) -> Tensor | None:
    """The result's gradient, if nothing differentiates this backward and it is not part of a double backward."""
    dy, *hidden = grads
    differentiated = torch.is_grad_enabled() or compat.may_be_transformed()
    return None if differentiated or any(grad is not None for grad in hidden) else dy


def differentiable_gradients(problem: Problem, saved: Named, grads: Gradients) -> Named:
    named = {name: grad for name, grad in zip(problem.output_names, grads) if grad is not None}
    if not named:
        return {}
    if RESULT not in named:
        named[RESULT] = problem.result.empty(problem.device).zero_()
    return problem.op.backward(problem, Means())(saved, named)


# A checkpoint that is recomputed on the other side of `options` pairs the saved tensors of two different graphs. With
# square shapes its own check would not notice, and the gradients would be wrong. So a tensor of a shape that plain
# PyTorch ops do not save goes first.
_MARKER_SHAPE = (1,) * 7


def save(ctx: Context, tensors: Sequence[Tensor], result: Tensor) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(_marker(result.dtype, result.device) if type(result) is Tensor else None, *tensors)


def restore(ctx: Context, names: Sequence[str]) -> Named:
    """The saved tensors, in a dictionary that is their last owner unless the graph is retained."""
    marker, *saved = ctx.saved_tensors
    if not _is_compiled_autograd(ctx):
        compat.clear_saved_tensors(ctx)
    if marker is not None and marker.shape != _MARKER_SHAPE:
        raise RuntimeError("A checkpointed fusedact call was recomputed on another route than its forward took")
    return dict(zip(names, saved))


@cache
def _marker(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like the other saved tensors, so that hooks which compress them can take it too."""
    with torch.inference_mode(False), compat.modes_disabled():
        return torch.ones(_MARKER_SHAPE, dtype=dtype, device=device)
