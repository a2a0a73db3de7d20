"""matmul and linear."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact.backends.vendor import onednn
from fusedact.backends.vendor.kernels import ONEDNN
from fusedact.backends.vendor.problem import VendorKernel, VendorProblem
from fusedact.errors import ArgumentValueError
from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.ops.base import Means, Problem, Shape
from fusedact.ops.layer import EPILOGUE, FactorGradients, Shaped, layer_operands
from fusedact.ops.layer_library import LibraryLayer
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import Choice
from fusedact.triton_kernels.matmul.plan import plan_matmul

Mm = Callable[[Tensor, Tensor], Tensor]  # `torch.mm`, or a vendor's


class Matmul(LibraryLayer):
    name = "matmul"
    operands = layer_operands("input", "other", "bias", EPILOGUE)
    factors: tuple[str, ...] = ("input", "other")

    def right(self, weight: Layout) -> Layout:
        """The weight's layout as the right factor, (..., K, N)."""
        return weight

    def rows(self, weight: Tensor) -> Tensor:
        """A weight matrix as (N, K)."""
        return weight.mT

    def product_shape(self, *factors: Shape) -> Shape:
        input, weight = factors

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

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        return _matmul

    def channels(self, *factors: Shaped) -> int | None:
        _, weight = factors
        return weight.shape[1] if len(weight.shape) == 2 else None

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        return self.rows(super().scaled(self.rows(weight), scale))

    def _matrices(self, problem: Problem) -> tuple[Layout, Layout]:
        input, weight = problem.factors
        return input, self.right(weight)

    def kernel(self, problem: Problem, epilogue: EpilogueGraph, gpu: Gpu, choice: Choice) -> Kernel:
        a, b = self._matrices(problem)
        col_dims = None if len(b.shape) > 1 else ()
        if len(a.shape) > 1 and len(b.shape) > 1:
            b = b.permute(*range(len(b.shape) - 2), None, -2, -1)  # the same for every row of a
        return plan_matmul(a, [b], epilogue, gpu, tf32=problem.tf32, col_dims=col_dims, choice=choice)

    def vendor_problem(self, problem: Problem) -> VendorProblem | None:
        input, weight = self._matrices(problem)
        if len(weight.shape) != 2 or input.numel == 0 or weight.numel == 0:
            return None
        return VendorProblem(problem.device, input, weight.permute(1, 0), problem.result, problem.training)

    def bind(self, kernel: VendorKernel) -> VendorKernel:
        run = kernel.run
        return kernel._replace(run=lambda input, weight, bias, residual: run(input, weight.mT, bias, residual))

    def gradient_matmul(self, problem: Problem, means: Means) -> Mm:
        """For a weight that is one matrix."""
        return onednn.mm if self.gradient_kernel(problem, means) == ONEDNN else torch.mm

    def factor_gradients(self, problem: Problem, means: Means) -> FactorGradients:
        a, b = problem.factors

        def of_matrix(dz: Tensor, input: Tensor | None, weight: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
            d_input = None if weight is None else input_gradient(mm, dz, self.rows(weight))
            return d_input, None if input is None else self.rows(weight_gradient(mm, dz, input, row_major))

        if len(b.shape) == 2:
            mm, row_major = self.gradient_matmul(problem, means), self.right(b).strides[0] == 1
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


class Linear(Matmul):
    name = "linear"
    operands, factors = LibraryLayer.operands, LibraryLayer.factors

    def right(self, weight: Layout) -> Layout:
        return weight.permute(*reversed(range(len(weight.shape))))

    def rows(self, weight: Tensor) -> Tensor:
        return weight

    def bind(self, kernel: VendorKernel) -> VendorKernel:
        return kernel

    def product_shape(self, *factors: Shape) -> Shape:
        input, weight = factors
        if len(input) == 0 or len(weight) not in (1, 2) or input[-1] != weight[-1]:
            raise ArgumentValueError(
                f"linear: input {tuple(input)} and weight {tuple(weight)} do not fit: "
                "they must be (..., in_features) and (out_features, in_features)"
            )
        return (*input[:-1], *weight[:-1])

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        return F.linear

    def channels(self, *factors: Shaped) -> int | None:
        _, weight = factors
        return weight.shape[0] if len(weight.shape) == 2 else None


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


MATMUL, LINEAR_OP = Matmul(), Linear()
