"""Layers without a weight, whose epilogue starts from their input: activations, with a bias or with gating."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.activations.expression import Kind, Z, probe
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import Activate, Add, Epilogue, Operand, Scale, Stage
from fusedact.ir.layout import Layout
from fusedact.ops.base import Problem, Shape, Work
from fusedact.ops.layer import FactorGradients, Layer, Shaped, layer_operands

GATE, UP = "gate", "up"


class Pointwise(Layer):
    autocasts = has_products = False

    def __init__(self, name: str, input: str, *stages: Stage) -> None:
        self.name, self.factors = name, (input,)
        self.epilogue = Epilogue(*stages, source=input)
        self.operands = layer_operands(input, "weight", "bias", self.epilogue)

    def takes_number(self, name: str) -> bool:
        return False

    def check(self, activation: Activation, operands: Sequence[object]) -> None:
        if UP in self.operands:
            _check_gating(dict(zip(self.operands, operands)))
        super().check(activation, operands)

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        if UP in shapes and shapes[GATE] != shapes[UP]:
            raise ArgumentValueError(f"{self.name}: gate {shapes[GATE]} and up {shapes[UP]} must have the same shape")
        super().check_shapes(shapes)

    def product_layout(self, epilogue: Epilogue, device: torch.device, *factors: Layout) -> Layout:
        return factors[0].like()

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        return lambda input, weight, bias: input

    def channels(self, *factors: Shaped) -> int | None:
        return None

    def reference(self, activation: Activation, *operands: Operand) -> Tensor:
        x = self.named(operands).get("x")
        if x is not None and x.dtype == torch.bool and activation.name in ("relu", "relu6"):
            return x.to(torch.int32)  # TensorFlow.js's rule for apply_activation. PyTorch refuses
        return super().reference(activation, *operands)

    def copied(self, problem: Problem) -> list[str]:
        source = self.epilogue.source
        reads_input = source in self.saved(problem) and "prelu_weight" not in problem.operands
        is_activated = reads_input and isinstance(problem.epilogue.stages[0], Activate)
        return [source] if is_activated and not _keeps_input(problem.activation) else []

    def factor_gradients(self, problem: Problem) -> FactorGradients:
        return lambda dz, input, weight: (dz, None)

    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        return "pointwise", 0

    def work(self, problem: Problem) -> Work:
        """Gating computes the activation again in backward, where PyTorch keeps both its input and its output."""
        return super().work(problem)._replace(saves_memory=UP in self.operands and problem.activation.saves == "input")


def _check_gating(operands: Mapping[str, object]) -> None:
    gate, up = operands[GATE], operands[UP]
    if not isinstance(up, Tensor):
        raise ArgumentTypeError(f"gated_activation: up must be a tensor, got {type(up).__name__}")
    if isinstance(gate, Tensor) and up.dtype != gate.dtype:
        raise ArgumentTypeError(f"gated_activation: up is {up.dtype}, but must have the dtype of gate, {gate.dtype}")


@lru_cache(256)
def _keeps_input(activation: Activation) -> bool:
    """Whether PyTorch's ops for it keep their input for backward. `relu(z) ** 2`, for one, does not."""
    definition = activation.definition
    if definition.keeps_input is not None:
        return definition.keeps_input
    if definition.gradient is None and (definition.derive is None or activation.lacks_kernel(True)):
        return False  # a user's function may hold tensors of any device and shape
    z = Kind(torch.float32, is_scalar=False, requires_grad=True)
    _, kept = probe(lambda z: definition.reference(z, *activation.values), [z], torch.device("cpu"))
    return Z in kept


BIAS_ACTIVATION = Pointwise("bias_activation", "input", Add("bias"), Activate("prelu_weight"))
APPLY_ACTIVATION = Pointwise("apply_activation", "x", Add("bias"), Activate("prelu_weight"))
GATED_ACTIVATION = Pointwise("gated_activation", GATE, Activate(), Scale(UP))
