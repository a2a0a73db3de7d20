"""Random tensors for a problem, in its own layouts. They come from a generator of their own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial, singledispatch
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedact.ir import Add
from fusedact.ir.backward import Named
from fusedact.ir.layout import Layout
from fusedact.ops.base import Argument, Op, Problem
from fusedact.ops.lora import Lora
from fusedact.ops.norm_base import RUNNING, Norm
from fusedact.ops.rms_norm import RMSNorm

Run = Callable[..., Any]  # from an op's arguments to its result, or to a tuple of its results


class Distribution(NamedTuple):
    """Shapes standard normal noise into each kind of operand."""

    input: Callable[[Tensor], Tensor]  # of a product
    weight: Callable[[Tensor, int], Tensor]  # it is given the terms in each of the product's sums
    scale: Callable[[Tensor], Tensor]  # or a slope
    term: Callable[[Tensor], Tensor]  # what is added, or is activated as it is


NORMAL = Distribution(Tensor.clone, lambda noise, depth: noise / math.sqrt(depth), Tensor.clone, Tensor.clone)

_EXACT_TERMS = 256  # a sum of this many signs stays far below 256, up to which even bfloat16 holds every integer
_GRID = 1 / 4  # the terms are multiples of it, and so are the activations' usual kinks and jumps
_SCALES = (-1.0, 2.0)  # with 1, a kernel that left out a scalar could pass


def _sparse_weight(noise: Tensor, depth: int) -> Tensor:
    terms = min(depth, _EXACT_TERMS)
    uniform = torch.erf(noise.abs() / math.sqrt(2))
    return noise.sign() * (uniform <= terms / depth) / 2 ** math.ceil(math.log2(terms) / 2)


# A pre-activation is exact in any dtype and order of summing, so every correct kernel is on the same side of a kink.
EXACT = Distribution(
    input=Tensor.sign,
    weight=_sparse_weight,
    scale=lambda noise: torch.where(noise < 0, *_SCALES),
    term=lambda noise: noise.sign() * (noise.abs() * 1.5 / _GRID).ceil() * _GRID,
)


def _positive(centre: float) -> Distribution:
    def around(centre: float, noise: Tensor) -> Tensor:
        return (1 + noise.tanh() / 2) * centre

    operand = partial(around, centre)
    return Distribution(operand, lambda noise, depth: around(1 / depth, noise), operand, operand)


# For activations with a limited domain. The pre-activations lie between 0 and 1, as asin and log need, or above 1.
POSITIVE = _positive(0.2), _positive(4.0)


class Sample(NamedTuple):
    problem: Problem
    named: dict[str, Argument]  # the operands that are present, and the numbers
    grads: Named  # of the results

    def arguments(self) -> list[Argument]:
        """For one call, which gets its own copies of the operands that it writes to."""
        op = self.problem.op
        copies = {name: _cast(self.named[name], self.named[name].dtype) for name in op.updated if name in self.named}
        return [copies.get(name, self.named.get(name)) for name in op.arguments]

    def step(self, run: Run) -> Callable[[], Named]:
        """A function that returns the results, and under each operand's name the gradient that the problem needs."""
        arguments, results = self.arguments(), self.problem.op.results
        leaves = {name: self.named[name] for name in self.problem.wanted}

        def step() -> Named:
            with torch.set_grad_enabled(bool(leaves)):
                returned = run(*arguments)
            outcome = dict(zip(results, returned if len(results) > 1 else [returned]))
            if leaves:
                outputs, grads = [outcome[name] for name in self.grads], list(self.grads.values())
                outcome.update(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), grads)))
            return outcome

        return step

    def to(self, dtype: torch.dtype) -> Sample:
        """With the same strides."""

        def cast(layout: Layout) -> Layout:
            return layout.to(dtype) if layout.dtype.is_floating_point else layout

        layouts = tuple(layout and cast(layout) for layout in self.problem.layouts)
        problem = self.problem._replace(layouts=layouts, outputs=tuple(map(cast, self.problem.outputs)))
        operands = {name: _cast(self.named[name], layout.dtype) for name, layout in problem.operands.items()}
        return Sample(problem, self.named | operands, {name: grad.to(dtype) for name, grad in self.grads.items()})


def draw(
    problem: Problem, distribution: Distribution, seed: int = 0, grads: Mapping[str, Layout] | None = None
) -> Sample:
    """The results' gradients have the layouts `grads`, or else the results' own."""
    op, generator = problem.op, torch.Generator(problem.device).manual_seed(seed)

    def noise(count: int) -> Tensor:
        return torch.randn(count, dtype=torch.float32, device=problem.device, generator=generator)

    def tensor(layout: Layout, shaped: Callable[[Tensor], Tensor]) -> Tensor:
        return _viewed(shaped(noise(_extent(layout))), layout)

    named: dict[str, Argument] = dict(op.numbers)
    named |= {name: tensor(layout, _shaping(problem, distribution, name)) for name, layout in problem.operands.items()}
    named |= particular(op, problem, noise)
    for name in problem.wanted:
        named[name].requires_grad_()
    grads = {name: problem.written[name] for name in op.results} if grads is None else grads
    return Sample(problem, named, {name: tensor(layout, NORMAL.term) for name, layout in grads.items()})


def in_domain(problem: Problem, preferred: Distribution) -> Distribution:
    """`preferred`, unless PyTorch's results on it are not all finite and those on positive data are."""
    unfused = problem.op.unfused(problem)
    for distribution in (preferred, *POSITIVE):
        if all(result.isfinite().all() for result in draw(problem, distribution).step(unfused)().values()):
            return distribution
    return preferred


def zeros(layout: Layout, device: torch.device) -> Tensor:
    return _viewed(torch.zeros(_extent(layout), dtype=layout.dtype, device="cpu" if layout.on_host else device), layout)


def laid_out(values: Tensor, layout: Layout) -> Tensor:
    """A copy in this layout. Along a dimension that is broadcast, the first value stands for all."""
    tensor, own = zeros(layout, values.device), tuple(slice(None if stride else 1) for stride in layout.strides)
    tensor[own] = values.detach()[own]
    return tensor


def _extent(layout: Layout) -> int:
    """One element more leaves room to start off alignment."""
    return max(0, layout.span) + (not layout.aligned)


def _viewed(flat: Tensor, layout: Layout) -> Tensor:
    flat = flat.to("cpu" if layout.on_host else flat.device, layout.dtype)
    return flat.as_strided(layout.shape, layout.strides, int(not layout.aligned)).detach()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A new leaf in the same layout, which `Tensor.to` would not keep."""
    layout = Layout.of(tensor)._replace(aligned=not tensor.storage_offset())
    flat = tensor.detach().as_strided((_extent(layout),), (1,), 0)
    return _viewed(flat.to(dtype, copy=True), layout.to(dtype)).requires_grad_(tensor.requires_grad)


def _shaping(problem: Problem, distribution: Distribution, name: str) -> Callable[[Tensor], Tensor]:
    op = problem.op
    input, *weights = op.factors
    if name in op.integers:  # they pick among the product's columns
        *_, columns = op.product_shape(*[factor.shape for factor in problem.factors])
        return lambda noise: (noise.abs() * 2**20).long() % columns
    if name in weights:
        return lambda noise: distribution.weight(noise, _depth(problem))
    if name == input:
        return distribution.input if weights else distribution.term
    scales = any(name in stage.operands and not isinstance(stage, Add) for stage in op.epilogue.stages)
    return distribution.scale if scales else distribution.term


def _depth(problem: Problem) -> int:
    """The terms in each sum of the problem's first product."""
    work = problem.op.work(problem)
    if work.kind in ("matmul", "loss"):
        input, *_ = problem.factors
        return max(1, input.shape[-1])
    return max(1, round(work.flops / 2 / problem.result.numel))


@singledispatch
def particular(op: Op, problem: Problem, noise: Callable[[int], Tensor]) -> dict[str, Argument]:
    """The arguments that a family of ops draws by a rule of its own. `noise` gives so many standard normal values."""
    return {}


@particular.register
def _of_lora(op: Lora, problem: Problem, noise: Callable[[int], Tensor]) -> dict[str, Argument]:
    """The adapter adds an eighth of one input to each output, so the sum is as exact as the base's result."""
    operands, drawn = problem.operands, {}
    for name, value in ("lora_a", 1.0), ("lora_b", 0.25):
        matrix = noise(operands[name].numel).view(operands[name].shape)
        drawn[name] = laid_out(
            (matrix == matrix.amax(1, keepdim=True)) * value if matrix.numel() else matrix, operands[name]
        )
    return drawn | {"scaling": zeros(operands["scaling"], problem.device).fill_(0.5)}


@particular.register
def _of_norm(op: Norm, problem: Problem, noise: Callable[[int], Tensor]) -> dict[str, Argument]:
    """Each group has a mean and a spread of its own, and its elements lie that far to either side, in equal numbers.

    A normalised value cannot be exact. But there are only a few, so `eps` can keep all of them far from the kinks.
    """
    (input,), operands = problem.factors, problem.operands
    statistics, pool, count = op.statistics_shape(input.shape), op.pool(input.shape), op.count(input.shape)
    groups = math.prod(statistics) // pool
    mean, spread = EXACT.term(noise(groups)), EXACT.scale(noise(groups)).abs()
    half = torch.where(noise(groups * (count // 2)) < 0, -1, 1).to(mean.dtype).view(groups, count // 2)
    signs = torch.cat([half, -half, half.new_full((groups, count % 2), -1)], dim=1)
    order = sorted(range(len(input.shape)), key=lambda dim: statistics[dim] == 1 and dim != 1)  # the groups' dims first
    values = (mean[:, None] + spread[:, None] * signs).view([input.shape[dim] for dim in order])
    values = values.permute([order.index(dim) for dim in range(len(order))])

    running = dict(zip(RUNNING, (-mean, spread) if op.measures else (mean, spread**2)))
    drawn = {name: laid_out(each, operands[name]) for name, each in running.items() if name in operands}
    imbalance = count % 2 / count if op.measures else 0
    return {**drawn, "input": laid_out(values, input), "eps": _eps_clear_of_kinks(imbalance)}


@particular.register
def _of_rms_norm(op: RMSNorm, problem: Problem, noise: Callable[[int], Tensor]) -> dict[str, Argument]:
    """Signs, times a spread for each row, so that there are as few normalised values as for the other norms."""
    (input,) = problem.factors
    signs = torch.where(noise(input.numel) < 0, -1, 1).view(-1, op.width(input.shape))
    values = signs * EXACT.scale(noise(len(signs)))[:, None]
    return {"input": laid_out(values.view(input.shape), input), "eps": _eps_clear_of_kinks(0)}


def _eps_clear_of_kinks(imbalance: float) -> float:
    """For signs whose mean is `-imbalance`."""

    def clearance(eps: float) -> float:
        rstds = [spread / math.sqrt(spread**2 * (1 - imbalance**2) + eps) for spread in map(abs, _SCALES)]
        values = [(sign + imbalance) * rstd * scale for sign in (-1, 1) for rstd in rstds for scale in _SCALES]
        return min(abs(math.remainder(value, _GRID)) for value in values)

    return max((step / 64 for step in range(1, 128)), key=clearance)
