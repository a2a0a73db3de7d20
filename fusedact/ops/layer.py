"""activation(scale * product(input, weight) + bias + residual), for any product."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.ops.base import Forward, Layouts, Op, Problem, Work, conform, nbytes, promoted
from fusedact.ops.epilogue import LINEAR, activate, kernel_epilogue
from fusedact.triton_kernels.epilogue import layer_forward
from fusedact.triton_kernels.launch import Gpu
from fusedact.triton_kernels.layout import Layout
from fusedact.triton_kernels.pointwise import plan_pointwise
from fusedact.triton_kernels.stage import Epilogue, Kernel
from fusedact.triton_kernels.tiling import Block

INPUT, WEIGHT, BIAS, SCALE, RESIDUAL, SLOPE = range(6)


class Layer(Op):
    """A family adds a product; the epilogue, its routes and its gradients are shared.

    The hidden outputs are the pre-activation and the bare product. Scale's gradient needs the latter, since scale can
    be 0 and cannot be divided out.
    """

    operands: ClassVar[tuple[str, ...]] = ("input", "weight", "bias", "scale", "residual", "prelu_weight")
    factors: ClassVar[tuple[int, ...]] = (INPUT, WEIGHT)

    @abstractmethod
    def product_shape(self, input: Sequence[int], weight: Sequence[int]) -> tuple[int, ...]: ...

    @abstractmethod
    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """PyTorch's own op. `bias` is one that `per_channel` accepts."""

    @abstractmethod
    def per_channel(self, operand: Sequence[int], weight: Sequence[int]) -> bool:
        """Whether an operand of this shape has one value for each output channel, as `product` wants its bias."""

    @abstractmethod
    def kernel(self, problem: Problem, epilogue: Epilogue, gpu: Gpu, block: Block) -> Kernel: ...

    @abstractmethod
    def gradients(self, problem: Problem, route: str, dz: Tensor, input: Any, weight: Any) -> tuple[Any, Any]:
        """The needed gradients of input and weight. Each factor is None unless the other one's gradient is needed."""

    @abstractmethod
    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        """The kind of kernel, and the multiply-adds for each element of the output."""

    def product_layout(self, activation: Activation, layouts: Layouts, shape: Sequence[int]) -> Layout:
        return Layout.dense(shape, layouts[INPUT].dtype)

    def vendor(self, problem: Problem, activation: Activation, residual: bool) -> Forward | None:
        """A vendor kernel of (input, weight, bias, residual) that also does this much of the epilogue, if any does."""
        return None

    def shape(self, shapes: Sequence[Any]) -> tuple[int, ...]:
        output = self.product_shape(shapes[INPUT], shapes[WEIGHT])
        for index in range(BIAS, SLOPE + 1):
            self.check_broadcast(self.operands[index], shapes[index], output)
        return output

    def outputs(self, activation: Activation, layouts: Layouts, needs_grad: Sequence[bool]) -> Layouts:
        shape = self.product_shape(layouts[INPUT].shape, layouts[WEIGHT] and layouts[WEIGHT].shape)
        product = self.product_layout(activation, layouts, shape)
        y = promoted(product, layouts[RESIDUAL])
        keeps_z = any(needs_grad) and activation.saves == "input"
        return y, y if keeps_z else None, product if needs_grad[SCALE] else None

    def preactivation(self, input: Tensor, weight: Tensor, bias: Any, scale: Any, residual: Any) -> Tensor:
        if bias is None and scale is None:
            z = self.product(input, weight)
        elif scale is None and weight is not None and self.per_channel(bias.shape, weight.shape):
            z = self.product(input, weight, bias if bias.dtype == input.dtype else bias.to(input.dtype))
        else:
            z = self.product(input, weight)
            z = z if scale is None else z * scale
            z = (z if bias is None else z + bias).to(input.dtype)
        return z if residual is None else z + residual

    def reference(self, activation: Activation, *tensors: Any) -> Tensor:
        input, weight, bias, scale, residual, slope = tensors
        return activate(activation, self.preactivation(input, weight, bias, scale, residual), slope)

    def triton(self, problem: Problem, gpu: Gpu, block: Block = None) -> Forward:
        if problem.layouts[INPUT].numel == 0:  # the product is all zeros, and no kernel needs a case for that
            return self.library(problem, gpu)
        kernel = self.kernel(problem, _forward_epilogue(problem), gpu, block)

        def run(input: Tensor, weight: Any, bias: Any, scale: Any, residual: Any, slope: Any) -> Sequence[Any]:
            return kernel((input,) if weight is None else (input, weight), (scale, bias, residual, slope))

        return Forward(run, kernel.name)

    def library(self, problem: Problem, gpu: Gpu | None) -> Forward:
        _, weight, bias, scale, residual, slope = problem.layouts
        y, z, product = problem.outputs
        # Scaling small weights is cheaper than a pass over a large output. In 16 bits it would cost accuracy.
        folds = gpu is None and scale is not None and product is None and problem.dtype == torch.float32
        folds = folds and self.per_channel(scale.shape, weight.shape) and 2 * weight.numel <= y.numel
        takes_bias = weight is not None and (scale is None or folds)
        takes_bias = takes_bias and (bias is None or self.per_channel(bias.shape, weight.shape))
        whole_residual = residual is not None and residual[:3] == y[:3] and y.dtype == problem.dtype
        if takes_bias and z is None and slope is None and (residual is None or whole_residual):
            vendor = self.vendor(problem, problem.activation, whole_residual)
            if vendor is not None:
                return self._chain(problem, vendor, folds, True, whole_residual, None)
        if gpu is not None:
            return self._then_one_pass(problem)

        vendor = self.vendor(problem, LINEAR, True) if takes_bias and whole_residual else None
        takes_residual = vendor is not None
        vendor = vendor or self.vendor(problem, LINEAR, False)
        vendor = vendor or Forward(lambda input, weight, bias, _: self.product(input, weight, bias), "PyTorch's kernel")
        return self._chain(problem, vendor, folds, takes_bias, takes_residual, _finish_in_place)

    def _chain(
        self, problem: Problem, vendor: Forward, folds: bool, takes_bias: bool, takes_residual: bool, finish: Any
    ) -> Forward:
        output, dtype = problem.outputs[0], problem.dtype

        def run(input: Tensor, weight: Any, bias: Any, scale: Any, residual: Any, slope: Any) -> Sequence[Any]:
            if folds:
                weight, scale = self.scaled(weight, scale), None
            inner_bias = None
            if takes_bias and bias is not None:
                inner_bias, bias = bias.to(dtype), None
            z = vendor.run(input, weight, inner_bias, residual if takes_residual else None)
            if finish is None:
                return conform(z, output), None, None
            return finish(problem, z, z is not input, bias, scale, None if takes_residual else residual, slope)

        return Forward(run, vendor.description + ("" if finish is None else ", finished in place"))

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        """`weight` with a per-channel scale folded in."""
        return weight * scale.reshape(-1, *[1] * (weight.dim() - 1))

    def _then_one_pass(self, problem: Problem) -> Forward:
        y, z, product = problem.outputs
        epilogue = _forward_epilogue(problem)._replace(dtypes=(y.dtype, z and z.dtype, None))
        # The pass overwrites the product, unless backward needs that or the result is of a wider dtype.
        reusable = product is None and y.dtype == problem.dtype and problem.layouts[WEIGHT] is not None
        overwrite = (0 if z is None else 1) if reusable else None
        passes: Callable[[Layout], Any] = lru_cache(lambda layout: plan_pointwise([layout], epilogue))

        def run(input: Tensor, weight: Any, bias: Any, scale: Any, residual: Any, slope: Any) -> Sequence[Any]:
            u = self.product(input, weight)
            u = u if u is input else conform(u, y.to(u.dtype))
            outputs = passes(Layout.of(u))((u,), (scale, bias, residual, slope), overwrite)
            return outputs[0], outputs[1], product and u

        return Forward(run, "PyTorch's kernel, then one Triton pass")

    def work(self, problem: Problem) -> Work:
        kind, depth = self.arithmetic(problem)
        y, (_, _, bias, scale, residual, _) = problem.outputs[0], problem.layouts
        adds_bias = bias is not None and (kind != "matmul" or scale is not None)  # only addmm fuses it
        tail_ops = adds_bias + (scale is not None) + (residual is not None) + (problem.activation != LINEAR)
        return Work(kind, 2 * depth * y.numel, nbytes(*problem.layouts, *problem.outputs), nbytes(y), tail_ops)


def _forward_epilogue(problem: Problem) -> Epilogue:
    _, _, bias, scale, residual, slope = problem.layouts
    dtypes = tuple(layout and layout.dtype for layout in problem.outputs)
    return kernel_epilogue(
        layer_forward, problem.activation, problem.outputs[0], dtypes, (scale, bias, residual, slope)
    )


def _finish_in_place(
    problem: Problem, z: Tensor, owned: bool, bias: Any, scale: Any, residual: Any, slope: Any
) -> tuple[Any, ...]:
    """The epilogue as PyTorch ops that overwrite `z` wherever it is `owned` and backward does not need it."""
    y_layout, z_layout, product_layout = problem.outputs
    product = None
    if product_layout is not None:
        product, owned = conform(z, product_layout), False
    if scale is not None or bias is not None:
        out = z if owned else y_layout.to(z.dtype).empty(z.device)
        if scale is None:
            z = torch.add(z, bias, out=out)
        else:
            z = torch.mul(z, scale, out=out) if bias is None else torch.addcmul(bias, z, scale, out=out)
        owned = True
    if residual is not None:
        z = z.add_(residual) if owned and z.dtype == y_layout.dtype else z + residual
        owned = True
    y = activate(problem.activation, z, slope, inplace=owned and z_layout is None)
    if y is z and (not owned or z_layout is not None):
        y = y.clone()
    return conform(y, y_layout), z_layout and conform(z, z_layout), product
