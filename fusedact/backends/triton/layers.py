"""A layer as one kernel of ours, and the gradients of a depthwise convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from torch import Tensor

from fusedact.backends.candidate import TRITON, Candidate, Forward, Name
from fusedact.backends.rendered import OnePass
from fusedact.ir.backward import MAX_LAYOUTS
from fusedact.ir.layout import Layout
from fusedact.ops.base import Backward, Problem
from fusedact.ops.convolution import Convolution
from fusedact.ops.layer import Layer, each_gradient
from fusedact.ops.matmul import Matmul
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.pointwise import plan_pointwise
from fusedact.triton_kernels.common.tiling import RULES, Choice
from fusedact.triton_kernels.convolution.dense import plan_1x1, plan_convolution
from fusedact.triton_kernels.convolution.depthwise import plan_depthwise, plan_input_gradient
from fusedact.triton_kernels.convolution.depthwise_weight import plan_weight_gradient
from fusedact.triton_kernels.convolution.window import Window
from fusedact.triton_kernels.matmul.plan import plan_matmul

ONE_PASS = OnePass(TRITON, "then one Triton pass", plan_pointwise)
GENERAL_DEPTHWISE = "depthwise"  # the kernels for any depthwise convolution, where others might serve


def kernel(layer: Layer, problem: Problem, gpu: Gpu, choice: Choice = RULES) -> Kernel | None:
    """None where we have no kernel for the product.

    None of them uses TF32: Triton truncates the operands to it, which biases the result towards zero.
    """
    if not all(factor.numel for factor in problem.factors):
        return None
    graph = layer.graph(problem, problem.written)
    if not layer.has_products:
        return plan_pointwise(problem.factors, graph)
    if isinstance(layer, Matmul):
        a, weight = problem.factors
        b = layer.right(weight)
        col_dims = None if len(b.shape) > 1 else ()
        if len(a.shape) > 1 and len(b.shape) > 1:
            b = b.permute(*range(len(b.shape) - 2), None, -2, -1)  # the same for every row of a
        return plan_matmul(a, [b], graph, gpu, col_dims=col_dims, choice=choice)
    if not isinstance(layer, Convolution):
        return None

    (input, weight), window = problem.factors, _window(layer, problem)
    if (matrices := _matrices(layer, problem)) is not None:
        return plan_1x1(*matrices, window.dims(graph.output), graph, gpu, choice)
    if layer.is_depthwise(problem):
        return plan_depthwise(input, weight, window, graph, general=choice.kernel == GENERAL_DEPTHWISE)
    if layer.spatial_dims > 2 or layer.kind.transposed:
        return None
    return plan_convolution(input, weight, window, layer.group_count(input.shape), graph, gpu, choice)


def forward(layer: Layer, problem: Problem, planned: Kernel) -> Forward:
    factors, loaded = layer.picker(layer.factors), layer.picker(layer.graph(problem, problem.written).operands)

    def launch_layer(*operands: Tensor) -> list[Tensor]:
        return planned(factors(operands), loaded(operands))

    return Forward(launch_layer, planned.name)


def backwards(layer: Layer, problem: Problem) -> Iterator[Candidate[Backward]]:
    if isinstance(layer, Convolution) and layer.is_depthwise(problem):
        for name in TRITON, GENERAL_DEPTHWISE:
            plan = partial(_depthwise_backward, layer, problem, general=name == GENERAL_DEPTHWISE)
            yield Candidate(Name("triton", gradient_kernel=name, passes=TRITON), plan)


def _window(layer: Convolution, problem: Problem) -> Window:
    input, weight = problem.factors
    before = tuple(zeros for zeros, _ in layer.geometry.padding(input.shape, weight.shape))
    return Window(layer.geometry.stride, before, layer.geometry.dilation)


def _matrices(layer: Convolution, problem: Problem) -> tuple[Layout, Layout] | None:
    """Where the convolution is a matmul: the pixels that it reads, and the weight as (out, in)."""
    (input, weight), geometry = problem.factors, layer.geometry
    if math.prod(weight.shape[2:]) > 1 or layer.group_count(input.shape) > 1:
        return None
    if layer.kind.transposed:
        keeps_pixels = set(geometry.stride) == {1} and set(geometry.sides) == {(0, 0)}
        return (input, weight.permute(1, 0)) if keeps_pixels and not any(geometry.output_padding) else None
    points = _window(layer, problem).points(input, problem.result)
    return None if points is None else (points, weight.permute(0, 1))


def _depthwise_backward(layer: Convolution, problem: Problem, *, general: bool) -> Backward:
    (input, weight), window = problem.factors, _window(layer, problem)

    def planned(plan: Callable[..., Callable[..., Tensor]], gradient: Layout) -> Callable[[Tensor, Tensor], Tensor]:
        for_layouts = lru_cache(MAX_LAYOUTS)(lambda *layouts: plan(*layouts, window, gradient, general=general))
        return lambda dz, other: for_layouts(Layout.of(dz), Layout.of(other))(dz, other)

    d_input = input.like()
    if layer.spatial_dims == 1:  # as in PyTorch, a sequence's gradient lies as the result does
        d_input = Layout.dense(input.shape, input.dtype, problem.result.order)
    of_factors = each_gradient(planned(plan_input_gradient, d_input), planned(plan_weight_gradient, weight.like()))
    return layer.backward(problem, ONE_PASS.backward(layer.epilogue_backward(problem)), of_factors)
