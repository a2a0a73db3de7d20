"""The Functions of the two-layer blocks and of gated_activation."""

from __future__ import annotations

from collections.abc import Sequence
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
from fusedact.triton_kernels.launch import Gpu
from fusedact.triton_kernels.layout import Layout, layout_of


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
        operands = tuple(map(layout_of, saved))
        epilogue = rules.gated_epilogue(problem.activation, problem.outputs[0], wanted, operands, (None, None))
        return rules.pointwise_kernel(Layout.of(dy), epilogue)((dy,), saved)[:2]


class FusedBlockFunction(FusedFunction):
    """mlp and gated_mlp.

    On the Triton route, the kernel for `dy @ down_weight` applies the derivative, sums the first biases' gradients and
    rebuilds the second layer's input, all in its epilogue.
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
    def gradients(
        problem: Problem, route: str, gpu: Gpu | None, saved: Sequence[Any], grads: Sequence[Any]
    ) -> Sequence[Any]:
        input, gate_weight, up_weight, down_weight, hidden, gate, up = saved
        needs = problem.needs_grad
        wanted = [layout if needed else None for layout, needed in zip(problem.layouts, needs)]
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
            middle = _fused_middle(problem, route, gpu, wanted, dy, down_weight, hidden, gate, up)
        else:
            middle = _unfused_middle(
                problem, wanted, add(input_gradient(route, dy, down_weight), grads[1]), saved, grads
            )
        d_gate, d_up, rebuilt, result[GATE_BIAS], result[UP_BIAS] = middle
        finish_weight(DOWN_WEIGHT, dy, hidden if rebuilt is None else rebuilt)
        del middle, rebuilt
        finish_weight(GATE_WEIGHT, d_gate, input)
        finish_weight(UP_WEIGHT, d_up, input)
        if needs[INPUT]:
            result[INPUT] = input_gradient(route, d_gate, gate_weight)
            if up_weight is not None:
                result[INPUT] = torch.addmm(as_matrix(result[INPUT]), as_matrix(d_up), up_weight).reshape(
                    dy.shape[:-1] + up_weight.shape[1:]
                )
        return result


def _gated_needs(needs: Sequence[bool]) -> tuple[bool, bool, bool]:
    return any(needs[:UP_WEIGHT]), needs[INPUT] or needs[UP_WEIGHT] or needs[UP_BIAS], needs[DOWN_WEIGHT]


def _fused_middle(
    problem: Problem,
    route: str,
    gpu: Gpu,
    wanted: list[Any],
    dy: Tensor,
    weight: Tensor,
    hidden: Any,
    gate: Any,
    up: Any,
) -> Sequence[Any]:
    """gate's and up's gradients, the rebuilt hidden layer, and both biases' gradients."""
    activation, needs, gated = problem.activation, problem.needs_grad, problem.layouts[UP_WEIGHT] is not None
    output = Layout.dense((*dy.shape[:-1], weight.shape[1]), dy.dtype)
    operands: tuple[Any, ...]
    if gated:
        operands, biases = (gate, up), (wanted[GATE_BIAS], wanted[UP_BIAS])
        epilogue = rules.gated_epilogue(
            activation, output, _gated_needs(needs), tuple(map(layout_of, operands)), biases
        )
    else:
        saved = gate if gate is not None or activation.saves == "nothing" else hidden
        operands, rebuild = (saved, None, None, None), gate is not None and needs[DOWN_WEIGHT]
        first, layouts = Wanted(output, bias=wanted[GATE_BIAS]), tuple(map(layout_of, operands))
        epilogue = rules.layer_epilogue(activation, output, first, layouts, gate is not None, rebuild)

    if route == "triton":
        kernel = rules.matmul_kernel(Layout.of(dy), Layout.of(weight), epilogue, gpu, problem.tf32)
        results = kernel((dy, weight), operands)
    else:
        dh = input_gradient(route, dy, weight)
        stage = rules.pointwise_kernel(output, epilogue)
        results = stage((dh,), operands, 0 if epilogue.dtypes[0] else None)
    return results if gated else (results[0], None, results[1], results[4], None)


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
