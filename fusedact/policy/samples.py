"""Random tensors for a problem, in its own layouts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.ir.layout import Layout
from fusedact.ops.base import Problem
from fusedact.policy.timing import as_step

Run = Callable[..., Tensor]  # from an op's tensors to its result

# Shapes standard normal noise into an operand's values. The second argument is the product's depth if it is a weight.
Distribution = Callable[[Tensor, int | None], Tensor]

# A sum of this many signs stays far below 256, up to which even bfloat16 holds every integer.
_EXACT_TERMS = 256


def normal(noise: Tensor, depth: int | None) -> Tensor:
    return noise if depth is None else noise / math.sqrt(depth)


def exact(noise: Tensor, depth: int | None) -> Tensor:
    """Signs, and sparse weights of a power of two, so that a pre-activation is exact in any dtype and order of summing.

    Every correct kernel is then on the same side of an activation's kinks and jumps.
    """
    if depth is None:
        return noise.sign()
    terms = min(depth, _EXACT_TERMS)
    uniform = torch.erf(noise.abs() / math.sqrt(2))
    return noise.sign() * (uniform <= terms / depth) / 2 ** math.ceil(math.log2(terms) / 2)


def _around(centre: float, noise: Tensor, depth: int | None) -> Tensor:
    return (1 + noise.tanh() / 2) * (centre if depth is None else 1 / depth)


# For activations with a limited domain. The pre-activations lie between 0 and 1, as asin and log need, or above 1.
POSITIVE: tuple[Distribution, ...] = (partial(_around, 0.2), partial(_around, 4.0))


class Sample(NamedTuple):
    tensors: list[Tensor | None]
    dy: Tensor
    numbers: tuple[float, ...] = ()

    def step(self, run: Run) -> Callable[[], list[Tensor]]:
        """A function that returns the result, and then the gradients that the problem needs."""
        leaves = [tensor for tensor in self.tensors if tensor is not None and tensor.requires_grad]
        return as_step(partial(run, *self.tensors, *self.numbers), leaves, self.dy)

    def to(self, dtype: torch.dtype) -> Sample:
        tensors = [t if t is None else t.detach().to(dtype).requires_grad_(t.requires_grad) for t in self.tensors]
        return Sample(tensors, self.dy.to(dtype), self.numbers)


def draw(problem: Problem, distribution: Distribution, seed: int = 0) -> Sample:
    generator = torch.Generator(problem.device).manual_seed(seed)

    def tensor(layout: Layout, distribution: Distribution, depth: int | None = None) -> Tensor:
        offset = 0 if layout.aligned else 1
        noise = torch.randn(layout.span + offset, dtype=torch.float32, device=problem.device, generator=generator)
        values = distribution(noise, depth).to("cpu" if layout.on_host else problem.device, layout.dtype)
        return values.as_strided(layout.shape, layout.strides, offset).detach()

    op, depth = problem.op, _depth(problem)
    _, *weights = op.factors
    tensors: list[Tensor | None] = []
    for name, layout, needs_grad in zip(op.operands, problem.layouts, problem.needs_grad):
        values = tensor(layout, distribution, depth if name in weights else None) if layout else None
        tensors.append(values if values is None else values.requires_grad_(needs_grad))
    return Sample(tensors, tensor(problem.result, normal), tuple(op.numbers.values()))


def in_domain(problem: Problem, preferred: Distribution) -> Distribution:
    """`preferred`, unless PyTorch's results on it are not all finite and those on positive data are."""
    unfused = problem.op.unfused(problem)
    for distribution in (preferred, *POSITIVE):
        if all(result.isfinite().all() for result in draw(problem, distribution).step(unfused)()):
            return distribution
    return preferred


def _depth(problem: Problem) -> int | None:
    """The terms in each sum of the problem's first product, or None if it has no product."""
    work = problem.op.work(problem)
    if work.kind == "pointwise":
        return None
    if work.kind == "matmul":
        input, *_ = problem.factors
        return max(1, input.shape[-1])
    return max(1, round(work.flops / 2 / problem.result.numel))
