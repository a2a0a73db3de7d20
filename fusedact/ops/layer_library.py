"""A layer's library route: a vendor's kernel does as many of the first stages as it can, and the rest follow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.backends.vendor.kernels import (
    PYTORCH,
    PYTORCH_ONLY,
    Selector,
    Selectors,
    forward_kernels,
    gradient_kernels,
)
from fusedact.backends.vendor.problem import VendorKernel
from fusedact.ir import LINEAR, Activate, Add, Operand, Scale
from fusedact.ir.in_place import plan_passes
from fusedact.ops.base import Forward, Means, Problem, conform, picker
from fusedact.ops.layer import Layer
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.pointwise import plan_pointwise

# A scale's norm, up to which it is folded into the weight. A much larger scale can overflow single terms of a sum, to
# infinities of both signs, and the sum is then NaN where scaling it afterwards gives a number or an infinity.
_LARGEST_FOLDED_SCALE = 2.0**24


class Prefix(NamedTuple):
    """The first `length` stages of an epilogue, in the terms of a vendor's kernel."""

    length: int
    bias: str | None = None
    residual: str | None = None
    activation: Activation = LINEAR


class LibraryLayer(Layer):
    """A layer whose product PyTorch or a vendor has a kernel for."""

    def bind(self, kernel: VendorKernel) -> VendorKernel:
        """The kernel for a weight in this op's own orientation."""
        return kernel

    def gradient_kernel(self, problem: Problem, means: Means) -> str:
        """The name of the kernel for the gradients of the input and the weight."""
        if means.route != "library" or (product := self.vendor_problem(problem)) is None:
            return PYTORCH
        return means.selectors.gradient_kernel(product, gradient_kernels(product))

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        """`weight` with a per-channel scale folded in."""
        return weight * scale.view(-1, *[1] * (weight.dim() - 1))

    def library(self, problem: Problem, gpu: Gpu | None, selectors: Selectors = PYTORCH_ONLY) -> Forward:
        unfolded = _plan(self, problem, gpu, selectors.kernel, folded=0)
        scale = None if gpu is not None else _foldable_scale(self, problem)
        if scale is None:
            return unfolded
        folded, position = _plan(self, problem, gpu, selectors.kernel, folded=1), self.operands.index(scale)

        def run(*operands: Tensor) -> Sequence[Tensor]:
            if not can_fold(operands[position]):
                return unfolded.run(*operands)
            input, weight, *rest = operands
            return folded.run(input, self.scaled(weight, operands[position]), *rest)

        return Forward(run, folded.description)


def can_fold(scale: Tensor) -> bool:
    """Whether these per-channel values are safe to multiply into a weight. On a GPU, it waits for the result."""
    return torch.linalg.vector_norm(scale).item() <= _LARGEST_FOLDED_SCALE


def _foldable_scale(layer: LibraryLayer, problem: Problem) -> str | None:
    """Scaling small weights is cheaper than a pass over a large output. In 16 bits it would cost accuracy."""
    epilogue = problem.epilogue
    if problem.device.type != "cpu" or problem.dtype != torch.float32 or epilogue.source in problem.written:
        return None
    first = epilogue.stages[0] if epilogue.stages else None
    if not isinstance(first, Scale) or not layer.per_channel(first.name, problem.operands):
        return None
    _, weight = problem.factors
    return first.name if 2 * weight.numel <= problem.result.numel else None


def _prefixes(layer: LibraryLayer, problem: Problem, folded: int) -> Iterator[Prefix]:
    """Each start of the epilogue that has the form `activation(product + bias + residual)`, from the shortest on.

    The first `folded` stages are in the weight already. A prefix hides no value that backward needs.
    """
    operands, y, prefix = problem.operands, problem.result, Prefix(folded)
    stages = problem.epilogue.stages[folded:]
    if layer.starts_with_bias(stages, operands) and operands[layer.bias].dtype == problem.dtype:
        prefix = Prefix(folded + 1, layer.bias)
    yield prefix
    for input, stage, _ in problem.epilogue.links[prefix.length :]:
        if input in problem.written or prefix.activation != LINEAR:
            return
        if isinstance(stage, Activate) and not stage.operands:
            prefix = prefix._replace(length=prefix.length + 1, activation=stage.activation)
        elif isinstance(stage, Add) and stage.promotes and prefix.residual is None:
            residual = operands[stage.name]
            if (residual.shape, residual.strides, residual.dtype) != (y.shape, y.strides, problem.dtype):
                return
            prefix = prefix._replace(length=prefix.length + 1, residual=stage.name)
        else:
            return
        yield prefix


def _plan(layer: LibraryLayer, problem: Problem, gpu: Gpu | None, select: Selector, folded: int) -> Forward:
    prefixes = list(_prefixes(layer, problem, folded))
    longest, product = prefixes[-1], layer.vendor_problem(problem)
    interpreted = gpu is not None and problem.device.type == "cpu"  # oneDNN must not stand in for a GPU's kernels
    if product is not None and not interpreted:
        bias, residual = (problem.operands[name] if name else None for name in (longest.bias, longest.residual))
        product = product._replace(bias=bias, residual=residual, activation=longest.activation)
        kernels = forward_kernels(product)
        if gpu is not None:  # a pass that has to run anyway does the whole epilogue
            count = len(problem.epilogue.stages)
            kernels = {name: kernel for name, kernel in kernels.items() if _taken(kernel, prefixes).length == count}
        if kernel := kernels.get(select(product, kernels)):
            return _then_in_place(layer, problem, layer.bind(kernel), _taken(kernel, prefixes))
    if gpu is not None:
        return _then_one_pass(layer, problem)
    op = layer.product(*problem.factors)
    plain = VendorKernel(lambda input, weight, bias, _: op(input, weight, bias), "PyTorch's kernel")
    return _then_in_place(layer, problem, plain, prefixes[0])


def _taken(kernel: VendorKernel, prefixes: Sequence[Prefix]) -> Prefix:
    """The prefix that the kernel runs."""
    if kernel.activates:
        return prefixes[-1]
    return next(prefix for prefix in prefixes if (prefix.residual is not None) == kernel.adds_residual)


def _then_in_place(layer: LibraryLayer, problem: Problem, vendor: VendorKernel, prefix: Prefix) -> Forward:
    epilogue, written = problem.epilogue.after(prefix.length), problem.written
    layouts = layer.value_layouts(problem.epilogue, problem.operands)
    passes = plan_passes(epilogue, layouts, preserved={*written, *problem.operands})
    kernel, source, y = vendor.run, epilogue.source, problem.result
    input, weight, *_ = layer.operands
    arguments = layer.picker([input, weight, prefix.bias, prefix.residual])

    # A kernel leaves the caches cold, and a line of Python then takes a microsecond. So the usual case is kept short.
    def finished(*operands: Operand) -> Sequence[Tensor]:
        return [conform(kernel(*arguments(operands)), y)]

    def copied(*operands: Operand) -> Sequence[Tensor]:
        return [y.empty(problem.device).copy_(kernel(*arguments(operands)))]

    if not passes:
        return Forward(copied if source in problem.operands else finished, vendor.description)

    steps = [(each.run, layer.aligned_picker(problem, each.operands), each.target, each.output) for each in passes]

    def run(*operands: Operand) -> Sequence[Tensor]:
        z = kernel(*arguments(operands))
        values = {source: z}
        for apply, pick, target, name in steps:
            z = values[name] = apply(z, target, *pick(operands))
        return [conform(values[name], layout) for name, layout in written.items()]

    return Forward(run, f"{vendor.description}, finished in place")


def _then_one_pass(layer: LibraryLayer, problem: Problem) -> Forward:
    source, factors = problem.epilogue.source, problem.factors
    is_input = source in problem.operands
    product, bare = layer.product(*factors), factors[0] if is_input else problem.result.to(problem.dtype)
    stored = {name: layout for name, layout in problem.written.items() if name != source}
    graph = layer.graph(problem, stored)
    one_pass, loaded = plan_pointwise([bare], graph), layer.picker(graph.operands)
    # The pass overwrites the product, unless backward needs that or the outputs are of a wider dtype.
    reusable = [position for position, layout in enumerate(stored.values()) if layout.dtype == bare.dtype]
    overwrite = reusable[-1] if reusable and not is_input and source not in problem.written else None
    in_order = picker([*stored, source], problem.output_names)

    def run(*operands: Tensor) -> Sequence[Tensor]:
        input, weight, *_ = operands
        z = input if is_input else conform(product(input, weight, None), bare)
        return in_order((*one_pass((z,), loaded(operands), overwrite), z))

    return Forward(run, "PyTorch's kernel, then one Triton pass", passes=1)
