"""A norm without Triton: PyTorch's kernels for the norm itself, and the tail in place."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedact.backends.candidate import Forward
from fusedact.ir import RESULT
from fusedact.ir.backward import Named
from fusedact.ir.in_place import plan_passes
from fusedact.ir.layout import Layout, conform
from fusedact.ops.base import Argument, Backward, Problem, fitted
from fusedact.ops.norm_base import AFFINE, MEAN, RSTD, Norm, NormArguments, reaches_norm, tail

# In standard deviations. PyTorch's CPU kernels lose accuracy as the mean grows: in channels_last, GroupNorm subtracts
# sums of squares, and its result is noise at 1,000. An input whose mean is further from zero is centred first.
_LARGEST_MEAN = 8.0


def forward(op: Norm, problem: Problem) -> Forward:
    rest, written = tail(problem.epilogue), problem.written
    product, given = op.product_layout(problem.device, problem.operands), op.norm_picker()
    passes = plan_passes(rest, problem.epilogue.layouts(product, problem.operands), preserved=written)
    steps = [(each.run, op.aligned_picker(problem, each.operands), each.target, each.output) for each in passes]

    def run(*arguments: Argument) -> Sequence[Tensor]:
        z, mean, rstd = _normalized(op, given(arguments), product)
        values = {rest.source: z, RESULT: z, MEAN: mean, RSTD: rstd}
        for apply, pick, target, name in steps:
            z = values[name] = apply(z, target, *pick(arguments))
        return [conform(values[name], layout) for name, layout in written.items()]

    return Forward(run, "PyTorch's kernel, finished in place")


def _normalized(op: Norm, given: NormArguments, product: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """With the weight and the bias, and then MEAN and RSTD. The kernels work in their parameters' precision."""
    input, shape = _dense(given.input, product), op.statistics_shape(product.shape)
    if not product.numel:
        zeros = input.new_zeros(shape, dtype=torch.float32)
        return product.empty(input.device), zeros, zeros.clone()
    bias = None if given.bias is None else _parameter(given.bias)
    running_mean, running_var = (None if x is None else x.float() for x in (given.running_mean, given.running_var))
    wide = NormArguments(
        input, _weight(given.weight, input), bias, running_mean, running_var, given.momentum, given.eps
    )
    z, mean, rstd = op.native(wide)
    for own, copy in (given.running_mean, running_mean), (given.running_var, running_var):
        if op.measures and own is not None and copy is not None and own is not copy:
            own.data.copy_(copy)  # PyTorch leaves their versions alone too, since its own backward saves them
    mean = mean.view(shape)
    if _is_far_from_zero(op, mean, rstd.view(shape)):
        z, offset, rstd = op.native(wide._replace(input=input - mean, running_mean=None, running_var=None))
        mean = mean + offset.view(shape)
    return _dense(z, product), mean, rstd.view(shape)


def backward(op: Norm, problem: Problem) -> Backward:
    rest, wanted, of_tail = tail(problem.epilogue), problem.wanted, op.tail_backward(problem).in_pytorch
    if not reaches_norm(wanted) or not problem.result.numel:
        return op.backward(problem)
    product, recomputes = op.product_layout(problem.device, problem.operands), op.recomputes(problem)
    of_norm = [name in wanted for name in ("input", *AFFINE)]

    def run(saved: Named, grads: Named) -> Named:
        input, mean, rstd = _dense(saved["input"], product), saved[MEAN], saved[RSTD]
        weight, values = _weight(saved.get("weight"), input), op.all_aligned(saved)
        if _is_far_from_zero(op, mean, rstd):
            input, mean = input - mean, torch.zeros_like(mean)
        if recomputes:
            scale = rstd * op.aligned(weight)
            shift = torch.addcmul(values["bias"].float(), mean, scale, value=-1) if "bias" in values else -mean * scale
            values[rest.source] = _scaled_and_shifted(input, scale, shift).to(product.dtype)
        gradients = of_tail(values, grads)
        del values  # the pre-activation's memory can hold the input's gradient
        dz = _dense(gradients.pop(rest.source), product.to(input.dtype))
        of_factors = op.named(op.native_gradients(dz, input, weight, mean, rstd, of_norm))
        return fitted(gradients | {name: of_factors[name] for name in of_factors if name in wanted}, wanted)

    return run


def _dense(tensor: Tensor, layout: Layout) -> Tensor:
    return conform(tensor.to(layout.dtype), layout)


def _weight(weight: Tensor | None, input: Tensor) -> Tensor:
    """Without a float32 weight, the kernels would round the statistics to the input's dtype."""
    return input.new_ones(input.shape[1], dtype=torch.float32) if weight is None else _parameter(weight)


def _parameter(vector: Tensor) -> Tensor:
    """Some CPU kernels ignore its stride: BatchNorm's backward in channels_last, and PyTorch 2.11's GroupNorm."""
    return vector.float().contiguous()


def _is_far_from_zero(op: Norm, mean: Tensor, rstd: Tensor) -> bool:
    return op.measures and mean.is_cpu and bool(((mean * rstd).abs_() > _LARGEST_MEAN).any())


def _scaled_and_shifted(input: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """BatchNorm's kernel is the faster where it applies. On a CPU, addcmul has no vector loop for two scalars."""
    by_sample = scale.shape[0] > 1
    if by_sample and not input.is_contiguous():
        return torch.addcmul(shift, input, scale)
    channels, scale, shift = input.view(1, scale.numel(), -1) if by_sample else input, scale.view(-1), shift.view(-1)
    z, _, _ = torch.native_batch_norm(
        channels, scale, shift, torch.zeros_like(scale), torch.ones_like(scale), False, 0, 0
    )
    return z.view_as(input) if by_sample else z
