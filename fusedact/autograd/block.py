"""The Functions of the two-layer blocks and of gated_activation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedact.autograd import rules
from fusedact.autograd.function import FusedFunction
from fusedact.autograd.rules import Wanted, add
from fusedact.ops.base import Problem
from fusedact.ops.epilogue import LINEAR, activate
from fusedact.ops.matmul import as_matrix, input_gradient, weight_gradient
from fusedact.ops.mlp import DOWN_BIAS, DOWN_WEIGHT, GATE_BIAS, GATE_WEIGHT, INPUT, RESIDUAL, UP_BIAS, UP_WEIGHT
from fusedact.policy import cost
from fusedact.triton_kernels.launch import Gpu
from fusedact.triton_kernels.layout import Layout, layout_of
from fusedact.triton_kernels.matmul_plan import plan_matmul
from fusedact.triton_kernels.pointwise import plan_pointwise
from fusedact.triton_kernels.stage import Stage


class GatedActivationFunction(FusedFunction):
    """gated_activation. It saves gate and up, and not activation(gate)."""

    @staticmethod
    def keep(problem: Problem, tensors: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        return tensors[0], tensors[1] if problem.needs_grad[0] else None

    @staticmethod
    def gradients(
        problem: Problem, route: str, gpu: Gpu | None, saved: Sequence[Any], grads: Sequence[Any]
    ) -> Sequence[Any]:
        (dy,), wanted = grads, (*problem.needs_grad, False)
        if gpu is None:
            return rules.gate_gradients(problem.activation, dy, saved[0], saved[1], wanted)[:2]
        return _plan_gating(problem, gpu, Layout.of(dy), *map(layout_of, saved))((dy,), saved)[:2]


@lru_cache(1024)
def _plan_gating(problem: Problem, gpu: Gpu, dy: Layout, *operands: Any) -> Stage:
    wanted = (*problem.needs_grad, False)
    epilogue = rules.gated_epilogue(problem.activation, problem.outputs[0], wanted, operands, (None, None))
    return plan_pointwise([dy], epilogue)


class FusedBlockFunction(FusedFunction):
    """mlp and gated_mlp.

    One epilogue applies the derivative, sums the first biases' gradients and rebuilds the second layer's input. It is
    a pass after `dy @ down_weight`, or for a small block on the Triton route, part of that matmul.
    """

    @staticmethod
    def keep(problem: Problem, tensors: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        needs = problem.needs_grad
        return (
            tensors[INPUT] if needs[GATE_WEIGHT] or needs[UP_WEIGHT] else None,
            tensors[GATE_WEIGHT] if needs[INPUT] else None,
            tensors[UP_WEIGHT] if needs[INPUT] else None,
            tensors[DOWN_WEIGHT] if any(needs[:DOWN_WEIGHT]) else None,
            *outputs[1:],
        )

    @staticmethod
    def gradients(problem: Problem, route: str, gpu: Gpu | None, saved: Any, grads: Sequence[Any]) -> Sequence[Any]:
        input, gate_weight, up_weight, down_weight, hidden, gate, up = saved
        needs, wanted = problem.needs_grad, _wanted(problem)
        result: list[Any] = [None] * len(needs)

        def finish_weight(index: int, dz: Tensor, input: Tensor) -> None:
            if needs[index]:
                result[index] = weight_gradient(route, dz, input, problem.layouts[index].strides[1] == 1)

        last = Wanted(problem.outputs[0].to(problem.dtype), bias=wanted[DOWN_BIAS], residual=wanted[RESIDUAL])
        dy, _, result[DOWN_BIAS], result[RESIDUAL], _ = rules.epilogue_gradients(LINEAR, gpu, last, grads[0])
        if down_weight is None:
            finish_weight(DOWN_WEIGHT, dy, hidden)
            return result

        dy = dy.contiguous()  # once, for both of the matmuls that read it
        if gpu is not None and down_weight.numel():
            layouts = map(layout_of, (dy, down_weight, hidden, gate, up))
            middle = _plan_middle(problem, route, gpu, *layouts)(dy, down_weight, hidden, gate, up)
        else:
            middle = _unfused_middle(
                problem, wanted, add(input_gradient(route, dy, down_weight), grads[1]), saved, grads
            )
        saved.clear()  # frees the hidden-size tensors before the weights' gradients are allocated
        del gate, up
        d_gate, d_up, rebuilt, result[GATE_BIAS], result[UP_BIAS] = middle
        finish_weight(DOWN_WEIGHT, dy, hidden if rebuilt is None else rebuilt)
        del middle, rebuilt, hidden
        finish_weight(GATE_WEIGHT, d_gate, input)
        if needs[INPUT]:
            result[INPUT] = input_gradient(route, d_gate, gate_weight)
        del d_gate
        finish_weight(UP_WEIGHT, d_up, input)
        if needs[INPUT] and up_weight is not None:
            total = as_matrix(result[INPUT])
            total = torch.addmm(total, as_matrix(d_up), up_weight, out=None if route == "unfused" else total)
            result[INPUT] = total.reshape(result[INPUT].shape)
        return result


def _wanted(problem: Problem) -> list[Any]:
    return [layout if needed else None for layout, needed in zip(problem.layouts, problem.needs_grad)]


def _gated_needs(needs: Sequence[bool]) -> tuple[bool, bool, bool]:
    return any(needs[:UP_WEIGHT]), needs[INPUT] or needs[UP_WEIGHT] or needs[UP_BIAS], needs[DOWN_WEIGHT]


@lru_cache(1024)
def _plan_middle(
    problem: Problem, route: str, gpu: Gpu, dy: Layout, weight: Layout, hidden: Any, gate: Any, up: Any
) -> Callable[..., Sequence[Any]]:
    """From those five tensors to gate's and up's gradients, the rebuilt hidden layer, and both biases' gradients."""
    activation, needs, wanted = problem.activation, problem.needs_grad, _wanted(problem)
    output, gated = Layout.dense((*dy.shape[:-1], weight.shape[1]), dy.dtype), problem.layouts[UP_WEIGHT] is not None
    reads_hidden = not gated and gate is None and activation.saves != "nothing"
    if gated:
        biases = wanted[GATE_BIAS], wanted[UP_BIAS]
        epilogue = rules.gated_epilogue(activation, output, _gated_needs(needs), (gate, up), biases)
    else:
        operands, first = (hidden if reads_hidden else gate, None, None, None), Wanted(output, bias=wanted[GATE_BIAS])
        rebuild = gate is not None and needs[DOWN_WEIGHT]
        epilogue = rules.layer_epilogue(activation, output, first, operands, gate is not None, rebuild)
    kernel: Any
    one_kernel = route == "triton" and output.numel <= cost.LARGEST_BACKWARD_EPILOGUE
    if one_kernel:
        kernel = plan_matmul(dy, [weight], epilogue, gpu, tf32=problem.tf32)
    else:
        kernel = plan_pointwise([output], epilogue)

    def run(dy: Tensor, weight: Tensor, hidden: Any, gate: Any, up: Any) -> Sequence[Any]:
        operands = (gate, up) if gated else (hidden if reads_hidden else gate, None, None, None)
        if one_kernel:
            results = kernel((dy, weight), operands)
        else:
            results = kernel((input_gradient(route, dy, weight),), operands, 0 if epilogue.dtypes[0] else None)
        return results if gated else (results[0], None, results[1], results[4], None)

    return run


def _unfused_middle(
    problem: Problem, wanted: list[Any], dh: Tensor, saved: Sequence[Any], grads: Sequence[Any]
) -> Sequence[Any]:
    activation, needs, (hidden, gate, up) = problem.activation, problem.needs_grad, saved[4:]
    if problem.layouts[UP_WEIGHT] is not None:
        d_gate, d_up, rebuilt = rules.gate_gradients(activation, dh, gate, up, _gated_needs(needs))
    else:
        d_gate = rules.activation_gradient(activation, dh, hidden if gate is None else gate, None, gate is not None)
        del dh
        d_up, rebuilt = None, activate(activation, gate) if gate is not None and needs[DOWN_WEIGHT] else None
    d_gate, d_up = add(d_gate, grads[2]), add(d_up, grads[3])
    biases = [wanted[index] and rules.reduce(dz, wanted[index]) for index, dz in ((GATE_BIAS, d_gate), (UP_BIAS, d_up))]
    return d_gate, d_up, rebuilt, *biases
