"""The convolutions, plain and transposed, along one to three axes: which kernel runs each, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact.backends.vendor import mkl, onednn
from fusedact.backends.vendor.kernels import AS_MATMUL
from fusedact.backends.vendor.problem import Geometry, VendorProblem, channels_last_order
from fusedact.ir.backward import MAX_LAYOUTS
from fusedact.ir.graph import EpilogueGraph
from fusedact.ir.layout import Layout
from fusedact.ops.base import Forward, Means, Problem, Shape, conform
from fusedact.ops.convolution_geometry import ConvolutionGeometry
from fusedact.ops.layer import FactorGradients, Shaped
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import RULES, Choice
from fusedact.triton_kernels.convolution.dense import plan_1x1, plan_convolution
from fusedact.triton_kernels.convolution.depthwise import plan_depthwise, plan_input_gradient
from fusedact.triton_kernels.convolution.depthwise_weight import plan_weight_gradient
from fusedact.triton_kernels.convolution.window import Window

_Gradient = Callable[[Tensor, Tensor], Tensor]  # of one factor, from the product's gradient and the other factor


class Convolution(ConvolutionGeometry):
    precision_flag = "conv"

    def _symmetric(self, input: Sequence[int], weight: Sequence[int]) -> tuple[list[int], list[int] | None]:
        """The padding that a vendor's kernel can do, and F.pad's argument for the rest."""
        sides = self.padding(input, weight)
        if all([before == after for before, after in sides]):  # noqa: C419
            return [before for before, _ in sides], None
        common = [min(before, after) for before, after in sides]
        return common, [zeros - both for axis, both in zip(sides[::-1], common[::-1]) for zeros in axis]

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        input, weight = factors
        padding, rest = self._symmetric(input.shape, weight.shape)
        stride, dilation, groups = self.stride, self.dilation, self.group_count(input.shape)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.spatial_dims - 1]
        if rest is None and not self._overruns(weight.shape, padding):
            return lambda x, w, bias: convolve(x, w, bias, stride, padding, dilation, groups)

        def prepared(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            x = x if rest is None else F.pad(x, rest)
            if x.is_cpu and self._overruns(w.shape, padding):
                return convolve(self._sampled(x), w, bias, groups=groups)
            return convolve(x, w, bias, stride, padding, dilation, groups)

        return prepared

    @property
    def suits_onednn(self) -> bool:
        """It takes no output padding that reaches the stride."""
        return all([extra < step for extra, step in zip(self.output_padding, self.stride)])  # noqa: C419

    def _overruns(self, weight: Sequence[int], padding: Sequence[int]) -> bool:
        """Whether a CPU must apply the stride apart from the filter, to avoid a fault in oneDNN."""
        return onednn.overruns(weight, self.stride, padding) and self.suits_onednn

    def _sampled(self, images: Tensor) -> Tensor:
        """The pixels that a 1x1 filter touches, in the same memory format."""
        leading = [1] * (images.dim() - len(self.stride))
        sampled = images[tuple([slice(None, None, step) for step in (*leading, *self.stride)])]
        channels_last = images.dim() == 4 and images.stride(1) == 1
        return sampled.clone(memory_format=torch.channels_last) if channels_last else sampled

    def _window(self, problem: Problem) -> Window:
        input, weight = problem.factors
        before = tuple(zeros for zeros, _ in self.padding(input.shape, weight.shape))
        return Window(self.stride, before, self.dilation)

    def matrices(self, problem: Problem) -> tuple[Layout, Layout] | None:
        """Where the convolution is a matmul: the pixels that it reads, and the weight as (out, in)."""
        input, weight = problem.factors
        if math.prod(weight.shape[2:]) > 1 or self.group_count(input.shape) > 1:
            return None
        points = self._window(problem).points(input, problem.result)
        return None if points is None else (points, weight.permute(0, 1))

    @property
    def has_window_kernels(self) -> bool:
        """Whether Triton kernels run every filter. They see images, of which a sequence is one with a single row."""
        return self.spatial_dims <= 2 and not self.transposed

    def _is_depthwise(self, problem: Problem) -> bool:
        input, weight = problem.factors
        return self.has_window_kernels and weight.shape[1] == 1 and self.group_count(input.shape) > 1

    def triton(self, problem: Problem, gpu: Gpu, choice: Choice = RULES) -> Forward:
        if self.has_window_kernels or self.matrices(problem) is not None:
            return super().triton(problem, gpu, choice)
        return self.library(problem, gpu)

    def kernel(self, problem: Problem, epilogue: EpilogueGraph, gpu: Gpu, choice: Choice) -> Kernel:
        (input, weight), window = problem.factors, self._window(problem)
        if (matrices := self.matrices(problem)) is not None:
            return plan_1x1(*matrices, window.dims(epilogue.output), epilogue, gpu, problem.tf32, choice)
        if self._is_depthwise(problem):
            return plan_depthwise(input, weight, window, epilogue)
        groups = self.group_count(input.shape)
        return plan_convolution(input, weight, window, groups, epilogue, gpu, problem.tf32, choice)

    def vendor_problem(self, problem: Problem) -> VendorProblem | None:
        input, weight = problem.factors
        padding, rest = self._symmetric(input.shape, weight.shape)
        if self.transposed or rest is not None or len(input.shape) != len(weight.shape) or input.numel == 0:
            return None
        geometry = Geometry(self.stride, padding, self.dilation, self.group_count(input.shape))
        return VendorProblem(problem.device, input, weight, problem.result, problem.training, geometry)

    def factor_gradients(self, problem: Problem, means: Means) -> FactorGradients:
        if means.route == "triton" and self._is_depthwise(problem) and problem.result.numel:
            return _each(*self._depthwise_gradients(problem))
        if self.gradient_kernel(problem, means) == AS_MATMUL:
            return _each(*self._matmul_gradients(problem))
        input, weight = problem.factors
        return partial(self._pytorch_gradients, input, weight)

    def _matmul_gradients(self, problem: Problem) -> tuple[_Gradient, _Gradient]:
        """With eager's strides even along axes of size 1: DDP expects them, and they decide later layers' format."""
        input, weight = problem.factors
        matmuls = mkl.Matmuls.between(input, problem.result)
        order = channels_last_order(len(input.shape)) if self.is_channels_last(input, weight) else None
        d_input, d_weight = (Layout.dense(factor.shape, factor.dtype, order) for factor in (input, weight))
        return (
            lambda dz, w: conform(matmuls.input_gradient(dz, w), d_input),
            lambda dz, x: conform(matmuls.weight_gradient(dz, x), d_weight),
        )

    def _depthwise_gradients(self, problem: Problem) -> tuple[_Gradient, _Gradient]:
        def planned(plan: Callable[..., _Gradient], gradient: Layout) -> _Gradient:
            for_layouts = lru_cache(MAX_LAYOUTS)(lambda *layouts: plan(*layouts, self._window(problem), gradient))
            return lambda dz, other: for_layouts(Layout.of(dz), Layout.of(other))(dz, other)

        input, weight = problem.factors
        d_input = input.like()
        if self.spatial_dims == 1:  # as in PyTorch, a sequence's gradient lies as the result does
            d_input = Layout.dense(input.shape, input.dtype, problem.result.order)
        return planned(plan_input_gradient, d_input), planned(plan_weight_gradient, weight.like())

    def _pytorch_gradients(
        self, x: Layout, w: Layout, dz: Tensor, input: Tensor | None, weight: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        wants_input, wants_weight = weight is not None, input is not None
        if not wants_input and not wants_weight:
            return None, None
        # Of a factor that was not saved, PyTorch reads only the shape and memory format.
        padding, rest = self._symmetric(x.shape, w.shape)
        if input is None:
            added = [abs(after - before) for before, after in self.padding(x.shape, w.shape)]
            padded = [size + zeros for size, zeros in zip(x.shape[-len(added) :], added)]
            input = Layout.dense((*x.shape[: -len(added)], *padded), x.dtype, x.order).empty(dz.device)
        elif rest is not None:
            input = F.pad(input, rest)
        weight = w.like().empty(dz.device) if weight is None else weight
        unbatched = len(x.shape) < len(w.shape)
        if unbatched:
            dz, input = dz[None], input[None]

        backward, groups = torch.ops.aten.convolution_backward, self.group_count(x.shape)
        apart = wants_weight and dz.is_cpu and self._overruns(w.shape, padding)
        geometry = self.stride, padding, self.dilation, self.transposed, self.output_padding, groups
        mask = [wants_input, wants_weight and not apart, False]
        d_input, d_weight, _ = backward(dz, input, weight, None, *geometry, mask)
        if apart:
            sampled = (self._sampled(dz), input) if self.transposed else (dz, self._sampled(input))
            ones, zeros = [1] * self.spatial_dims, [0] * self.spatial_dims
            unstrided = ones, zeros, ones, self.transposed, zeros, groups
            _, d_weight, _ = backward(*sampled, weight, None, *unstrided, [False, True, False])
        if wants_input:
            d_input = d_input if rest is None else F.pad(d_input, [-side for side in rest])
            d_input = d_input[0] if unbatched else d_input
        return d_input if wants_input else None, d_weight if wants_weight else None

    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        _, weight = problem.factors
        if self._is_depthwise(problem):
            return "depthwise", math.prod(weight.shape[1:])
        is_1x1 = math.prod(weight.shape[2:]) == 1 and self.groups == 1
        return "1x1 convolution" if is_1x1 else "convolution", math.prod(weight.shape[1:])


def _each(of_input: _Gradient, of_weight: _Gradient) -> FactorGradients:
    return lambda dz, input, weight: (
        None if weight is None else of_input(dz, weight),
        None if input is None else of_weight(dz, input),
    )


class TransposedConvolution(Convolution):
    """Its weight is (in, out / groups, *kernel)."""

    transposed = True
    defaults: ClassVar[Mapping[str, int]] = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        _, weight = factors
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self.spatial_dims - 1]
        padding = [zeros for zeros, _ in self.sides]
        geometry = self.stride, padding, self.output_padding, self.groups, self.dilation
        if not self._overruns(weight.shape, padding):
            return lambda x, w, bias: convolve(x, w, bias, *geometry)

        def prepared(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            if not x.is_cpu:
                return convolve(x, w, bias, *geometry)
            # A filter of ones spreads the pixels out, and needs no gradient.
            z, channels = convolve(x, w, groups=self.groups), self.channels(x, w)
            z = convolve(z, z.new_ones(channels, 1, *w.shape[2:]), None, self.stride, 0, self.output_padding, channels)
            return z if bias is None else z + self.aligned(bias)

        return prepared

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        for_each_input = scale.reshape(self.groups, -1).repeat_interleave(weight.shape[0] // self.groups, dim=0)
        return weight * for_each_input.view(*weight.shape[:2], *[1] * self.spatial_dims)

    def matrices(self, problem: Problem) -> tuple[Layout, Layout] | None:
        input, weight = problem.factors
        keeps_pixels = set(self.stride) == {1} and set(self.sides) == {(0, 0)} and not any(self.output_padding)
        if math.prod(weight.shape[2:]) > 1 or self.groups > 1 or not keeps_pixels:
            return None
        return input, weight.permute(1, 0)

    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        """Each element of the input is multiplied by one row of the weight, and spread over a larger output."""
        kind, row = super().arithmetic(problem)
        input, _ = problem.factors
        read, written = (math.prod(layout.shape[-1 - self.spatial_dims :]) for layout in (input, problem.result))
        return kind, row * read / written


class Conv1d(Convolution):
    name, spatial_dims = "conv1d", 1


class Conv2d(Convolution):
    name, spatial_dims = "conv2d", 2


class Conv3d(Convolution):
    name, spatial_dims = "conv3d", 3


class ConvTranspose1d(TransposedConvolution):
    name, spatial_dims = "conv_transpose1d", 1


class ConvTranspose2d(TransposedConvolution):
    name, spatial_dims = "conv_transpose2d", 2


class ConvTranspose3d(TransposedConvolution):
    name, spatial_dims = "conv_transpose3d", 3


class DepthwiseConv2d(Conv2d):
    """Its groups follow from the input, and its field `groups` is 0."""

    name = "depthwise_conv2d"

    def group_count(self, input: Sequence[int]) -> int:
        return input[-3]

    def check_channels(self, input: Shape, weight: Shape) -> None:
        channels = self.group_count(input)
        if weight[1] != 1 or weight[0] % channels != 0:
            raise self.mismatch(input, weight, f"the weight must be ({channels} channels * multiplier, 1, kh, kw)")


TORCH_CONVOLUTIONS: dict[str, type[Convolution]] = {
    op.name: op for op in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
CONVOLUTIONS: list[type[Convolution]] = [*TORCH_CONVOLUTIONS.values(), DepthwiseConv2d]
