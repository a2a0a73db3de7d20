"""matmul and linear."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact.errors import ArgumentValueError
from fusedact.ir import Epilogue
from fusedact.ir.layout import Layout
from fusedact.ops.base import Problem, Shape
from fusedact.ops.layer import EPILOGUE, FactorGradients, Layer, Shaped, layer_operands

Mm = Callable[[Tensor, Tensor], Tensor]  # `torch.mm`, or a vendor's


class Matmul(Layer):
    """`input @ weight`, or for a linear layer, whose weight is (out_features, in_features), `input @ weight.T`."""

    def __init__(
        self, name: str, input: str, weight: str, bias: str, epilogue: Epilogue, *, is_linear: bool = True
    ) -> None:
        self.name, self.input, self.weight, self.is_linear = name, input, weight, is_linear
        self.factors, self.epilogue = (input, weight), epilogue
        self.operands = layer_operands(input, weight, bias, epilogue)

    def right(self, weight: Layout) -> Layout:
        """The weight's layout as the right factor, (..., K, N)."""
        return weight.permute(*reversed(range(len(weight.shape)))) if self.is_linear else weight

    def rows(self, weight: Tensor) -> Tensor:
        """A weight matrix as (N, K)."""
        return weight if self.is_linear else weight.mT

    def product_shape(self, *factors: Shape) -> Shape:
        return _linear_shape(*factors) if self.is_linear else _matmul_shape(*factors)

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        return F.linear if self.is_linear else _matmul

    def channels(self, *factors: Shaped) -> int | None:
        _, weight = factors
        return weight.shape[0 if self.is_linear else 1] if len(weight.shape) == 2 else None

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        return self.rows(super().scaled(self.rows(weight), scale))

    def factor_gradients(self, problem: Problem, mm: Mm = torch.mm) -> FactorGradients:
        """`mm` serves a weight that is one matrix."""
        a, b = problem.factors

        def of_matrix(dz: Tensor, input: Tensor | None, weight: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
            d_input = None if weight is None else input_gradient(mm, dz, self.rows(weight))
            return d_input, None if input is None else self.rows(weight_gradient(mm, dz, input, row_major))

        if len(b.shape) == 2:
            row_major = self.right(b).strides[0] == 1
            return of_matrix

        # Vectors become matrices, and each gradient is summed over the batch dimensions that its factor lacks.
        a_shape = a.shape if len(a.shape) > 1 else (1, *a.shape)
        b_shape = b.shape if len(b.shape) > 1 else (*b.shape, 1)

        def of_batches(dz: Tensor, input: Tensor | None, weight: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
            dz = dz if len(b.shape) > 1 else dz.unsqueeze(-1)
            dz = dz if len(a.shape) > 1 else dz.unsqueeze(-2)
            return (
                None if weight is None else (dz @ weight.reshape(b_shape).mT).sum_to_size(a_shape).reshape(a.shape),
                None if input is None else (input.reshape(a_shape).mT @ dz).sum_to_size(b_shape).reshape(b.shape),
            )

        return of_batches

    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        return "matmul", problem.factors[0].shape[-1]


def _linear_shape(input: Shape, weight: Shape) -> Shape:
    if len(input) == 0 or len(weight) not in (1, 2) or input[-1] != weight[-1]:
        raise ArgumentValueError(
            f"linear: input {tuple(input)} and weight {tuple(weight)} do not fit: "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    return (*input[:-1], *weight[:-1])


def _matmul_shape(input: Shape, weight: Shape) -> Shape:
    def mismatch(cause: str) -> ArgumentValueError:
        return ArgumentValueError(f"matmul: cannot multiply input {tuple(input)} by other {tuple(weight)}: {cause}")

    if len(input) == 0 or len(weight) == 0:
        raise mismatch("both need at least one dimension")
    if input[-1] != weight[-2 if len(weight) > 1 else 0]:
        raise mismatch("the inner sizes differ")
    rank = max(len(input), len(weight), 2) - 2
    left, right = [(1,) * (rank - len(shape[:-2])) + tuple(shape[:-2]) for shape in (input, weight)]
    if any([a != 1 and b != 1 and a != b for a, b in zip(left, right)]):  # noqa: C419
        raise mismatch("the batch dimensions do not broadcast")
    batch = [b if a == 1 else a for a, b in zip(left, right)]
    return (*batch, *input[-2:-1], *weight[1:][-1:])


def _matmul(input: Tensor, other: Tensor, bias: Tensor | None) -> Tensor:
    return torch.matmul(input, other) if bias is None else F.linear(input, other.mT, bias)


def input_gradient(mm: Mm, dz: Tensor, weight: Tensor) -> Tensor:
    """For a weight of (N, K)."""
    return mm(as_matrix(dz), weight).reshape(*dz.shape[:-1], weight.shape[1])


def weight_gradient(mm: Mm, dz: Tensor, input: Tensor, row_major: bool) -> Tensor:
    """(N, K), laid out like the weight, so that autograd need not copy it."""
    dz, input = as_matrix(dz), as_matrix(input)
    return mm(dz.mT, input) if row_major else mm(input.mT, dz).mT


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


LINEAR_OP = Matmul("linear", "input", "weight", "bias", EPILOGUE)
MATMUL = Matmul("matmul", "input", "other", "bias", EPILOGUE, is_linear=False)
