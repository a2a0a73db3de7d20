"""The autograd core of every single-layer op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fusedact.autograd.function import FusedFunction
from fusedact.autograd.rules import Wanted, add, epilogue_gradients
from fusedact.ops.base import Problem
from fusedact.ops.layer import BIAS, INPUT, RESIDUAL, SCALE, SLOPE, WEIGHT
from fusedact.triton_kernels.launch import Gpu


class FusedLayerFunction(FusedFunction):
    """linear, matmul, conv2d, depthwise_conv2d, bias_activation and apply_activation.

    Backward makes one pass for dz and the gradients of the epilogue's operands, then asks the op for its own.
    """

    @staticmethod
    def keep(problem: Problem, tensors: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        input, weight, bias, scale, residual, slope = tensors
        y, z, product = outputs
        saved = {"input": input if z is None else z, "output": y, "nothing": None}[problem.activation.saves]
        if _recomputes(problem):
            return input, weight, saved, scale, product, slope, bias, residual
        needs = problem.needs_grad
        return input if needs[WEIGHT] else None, weight if needs[INPUT] else None, saved, scale, product, slope

    @staticmethod
    def gradients(
        problem: Problem, route: str, gpu: Gpu | None, saved: Sequence[Any], grads: Sequence[Any]
    ) -> Sequence[Any]:
        op: Any = problem.op
        input, weight, point, scale, product, slope, *rest = saved
        dy, dz, d_product = grads
        needs = problem.needs_grad
        if gpu is None and _recomputes(problem):
            point = op.preactivation(input, weight, rest[0], scale, rest[1])

        wanted = _wanted(problem) if gpu is None else _cached_wanted(problem)
        du, d_scale, d_bias, d_residual, d_slope = epilogue_gradients(
            problem.activation, gpu, wanted, dy, point, op.aligned(scale), product, op.aligned(slope), extra_dz=dz
        )
        d_input = d_weight = None
        if du is not None:
            factors = input if needs[WEIGHT] else None, weight if needs[INPUT] else None
            d_input, d_weight = op.gradients(problem, route, add(du, d_product), *factors)
        sums = zip((d_bias, d_scale, d_residual, d_slope), problem.layouts[BIAS:])
        return d_input, d_weight, *[d if d is None or d.shape == own.shape else d.reshape(own.shape) for d, own in sums]


def _wanted(problem: Problem) -> Wanted:
    op: Any = problem.op
    needs = problem.needs_grad
    sums = [op.aligned(problem.layouts[index]) if needs[index] else None for index in (SCALE, BIAS, RESIDUAL, SLOPE)]
    return Wanted(problem.outputs[0].to(problem.dtype) if needs[INPUT] or needs[WEIGHT] else None, *sums)


_cached_wanted = lru_cache(1024)(_wanted)  # not for a traced problem, whose symbolic sizes have no hash


def _recomputes(problem: Problem) -> bool:
    """A user's activation that saves no input has only a Triton derivative. Without it, backward needs z again."""
    return problem.activation.definition.gradient is None and problem.activation.saves != "input"
