"""bias_activation and apply_activation: layers without a weight, whose epilogue starts from their input."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.ir import Activate, Add, Epilogue, Operand
from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.ops.base import Means, Problem, Shape
from fusedact.ops.layer import FactorGradients, Shaped, layer_operands
from fusedact.ops.layer_library import LibraryLayer
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.pointwise import plan_pointwise
from fusedact.triton_kernels.common.tiling import Choice


class Pointwise(LibraryLayer):
    autocasts = has_products = False

    def __init__(self, name: str, input: str) -> None:
        self.name, self.factors = name, (input,)
        self.epilogue = Epilogue(Add("bias"), Activate("prelu_weight"), source=input)
        self.operands = layer_operands(input, "weight", "bias", self.epilogue)

    def product_shape(self, *factors: Shape) -> Shape:
        return factors[0]

    def product_layout(self, epilogue: Epilogue, *factors: Layout) -> Layout:
        return factors[0].like()

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        return lambda input, weight, bias: input

    def channels(self, *factors: Shaped) -> int | None:
        return None

    def kernel(self, problem: Problem, epilogue: EpilogueGraph, gpu: Gpu, choice: Choice) -> Kernel:
        return plan_pointwise(problem.factors, epilogue)

    def factor_gradients(self, problem: Problem, means: Means) -> FactorGradients:
        return lambda dz, input, weight: (dz, None)

    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        return "pointwise", 0


class ApplyActivation(Pointwise):
    def problem(
        self,
        activation: Activation,
        layouts: Sequence[Layout | None],
        needs_grad: Sequence[bool],
        device: torch.device,
        tf32: bool,
    ) -> Problem:
        if activation.definition.finer is not None and self.named(layouts)["x"].dtype != torch.float32:
            activation = Activation(activation.definition.finer, activation.values)
        return super().problem(activation, layouts, needs_grad, device, tf32)

    def reference(self, activation: Activation, *operands: Operand) -> Tensor:
        x = self.named(operands)["x"]
        if x.dtype == torch.bool and activation.name in ("relu", "relu6"):  # TensorFlow.js's rule; PyTorch refuses
            return x.to(torch.int32)
        return super().reference(activation, *operands)


BIAS_ACTIVATION, APPLY_ACTIVATION = Pointwise("bias_activation", "input"), ApplyActivation("apply_activation", "x")
