"""Runs kernels beside PyTorch on random data, and says what is wrong with them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedact.backends.candidate import PYTORCH, Forward
from fusedact.backends.eager import candidates as eager
from fusedact.ir.backward import Named
from fusedact.ir.layout import Layout
from fusedact.ops.base import Backward, Problem
from fusedact.policy import samples
from fusedact.policy.comparison import Bound, difference
from fusedact.policy.samples import Sample
from fusedact.policy.shrinking import ladder, resized

# The error allowed, as a share of a tensor's largest value and of its norm. In 16 bits it is eight roundings. In
# float32 it leaves room for a sum over a million rows in any order, and is a quarter of one rounding to TF32.
TOLERANCE = {torch.float32: 2**-13, torch.float16: 2**-8, torch.bfloat16: 2**-5}

# The largest of a few sums can be near zero by chance, and is then no measure of their terms. More samples give it one.
FEW_ELEMENTS, SAMPLES_FOR_FEW = 16, 4

Name = TypeVar("Name", bound=Hashable)
Outcome = Callable[[Sample], Named]  # outputs under their own names, and gradients under their operands'


class Trial(NamedTuple):
    """One problem on which a kernel could be checked."""

    rehearse: Callable[[], object]  # asks for the same kernels as `fault`, at little cost
    fault: Callable[[], str | None]


def of_forward(problems: Iterable[Problem], plan: Callable[[Problem], Forward]) -> Iterator[Trial]:
    """From the smallest on. They compare what backward will read and the running statistics, beside the results."""

    def rehearse(problem: Problem, forward: Forward) -> None:
        operands = [layout and samples.zeros(layout, problem.device) for layout in problem.layouts]
        forward.run(*operands, *problem.op.numbers.values())

    def fault(problem: Problem, forward: Forward) -> str | None:
        return faults(problem, {None: partial(_outputs, forward)}, _exact_outputs, _eager_outputs).get(None)

    # The problems are a call's chunks, if it has any. Their ladders are climbed side by side.
    for rung in filter(None, chain.from_iterable(zip_longest(*map(ladder, problems)))):
        forward = plan(rung)
        yield Trial(partial(rehearse, rung, forward), partial(fault, rung, forward))


def of_backward(
    problem: Problem, plan: Callable[[Problem], Backward], saved: Mapping[str, Tensor], grads: Mapping[str, Tensor]
) -> Iterator[Trial]:
    """From the smallest on, for tensors laid out as these are. What is saved comes from a forward in PyTorch alone."""

    def like(tensors: Mapping[str, Tensor], rung: Problem) -> dict[str, Layout]:
        shapes = rung.operands | rung.written
        return {name: resized(Layout.of(tensor), shapes[name].shape) for name, tensor in tensors.items()}

    def rehearse(rung: Problem, backward: Backward) -> None:
        layouts = like(saved, rung), like(grads, rung)
        backward(*[{name: samples.zeros(layout, rung.device) for name, layout in each.items()} for each in layouts])

    def fault(rung: Problem, backward: Backward) -> str | None:
        def gradients(sample: Sample) -> Named:
            values = sample.named | _eager_outputs(sample)
            read = {name: _in_layout(values[name], layout) for name, layout in like(saved, rung).items()}
            return {name: each for name, each in backward(read, dict(sample.grads)).items() if name in rung.wanted}

        tolerance = max(TOLERANCE.get(tensor.dtype, 0) for tensor in (*saved.values(), *grads.values()))
        return faults(rung, {None: gradients}, grads=like(grads, rung), tolerance=tolerance).get(None)

    for rung in ladder(problem):
        backward = plan(rung)
        yield Trial(partial(rehearse, rung, backward), partial(fault, rung, backward))


def _in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor.detach() if Layout.of(tensor) == layout else samples.laid_out(tensor, layout)


def _outputs(forward: Forward, sample: Sample) -> Named:
    op, arguments = sample.problem.op, sample.arguments()
    outputs = dict(zip(sample.problem.output_names, forward.run(*arguments)))
    return outputs | {name: tensor for name, tensor in op.named(arguments).items() if name in op.updated}


def _eager_outputs(sample: Sample) -> Named:
    candidates = eager.forwards(sample.problem)
    plain = next(each for each in candidates if {each.name.kernel, each.name.second_kernel} <= {PYTORCH, None})
    return _outputs(plain.plan(), sample)


def _exact_outputs(sample: Sample) -> Named:
    """The reference gives only the results."""
    problem = sample.problem
    results = _exact_step(sample._replace(problem=problem._replace(needs_grad=(False,) * len(problem.needs_grad))))
    has_more = len(problem.outputs) > len(results) or problem.op.updated
    return _eager_outputs(sample.to(torch.float32)) | results if has_more else results


def _exact_step(sample: Sample) -> Named:
    problem = sample.problem
    wide = sample.to(torch.float64 if problem.dtype == torch.float32 else torch.float32)
    return wide.step(partial(problem.op.reference, problem.activation))()


def _eager_step(sample: Sample) -> Named:
    return sample.step(sample.problem.op.unfused(sample.problem))()


def faults(
    problem: Problem,
    runs: Mapping[Name, Outcome],
    exact: Outcome = _exact_step,
    eager: Outcome = _eager_step,
    *,
    grads: Mapping[str, Layout] | None = None,
    tolerance: float = 0.0,
) -> dict[Name, str]:
    """What is wrong with each run that errs by more than its dtype's tolerance, and by more than twice `eager`'s error.

    `exact` is PyTorch's ops in a wider dtype. Elements that are not finite in PyTorch are outside the activation's
    domain or the dtype's range, and do not count. If there are any, the runs are compared on other data too.
    """
    few = any(layout.numel < FEW_ELEMENTS for layout in (*problem.outputs, *problem.wanted.values()))
    tf32 = problem.tf32 and problem.device.type == "cuda"  # it has float16's precision
    tolerance = max(tolerance, TOLERANCE[torch.float16] if tf32 else 0, TOLERANCE[problem.dtype])
    found: dict[Name, str] = {}
    for distribution in (samples.EXACT, *samples.POSITIVE):
        allowed: dict[str, Bound] = defaultdict(Bound)
        errors: dict[tuple[Name, str], Bound] = defaultdict(Bound)
        for seed in range(SAMPLES_FOR_FEW if few else 1):
            sample = samples.draw(problem, distribution, seed, grads)
            targets = _targets(sample, exact, eager, tolerance, allowed)
            for key, run in runs.items():
                for name, got in run(sample).items():
                    errors[key, name] |= targets[name].error(got)
        for (key, name), error in errors.items():
            if excess := error.excess(allowed[name]):
                found.setdefault(key, f"{label(problem, name)} {excess}")
        if len(found) == len(runs) or not any(target.undefined.any() for target in targets.values()):
            break
    return found


def label(problem: Problem, name: str) -> str:
    """For a name in an outcome."""
    if name in problem.wanted:
        return f"the gradient of {name}"
    return "the result" if (name,) == problem.op.results else f"the tensor {name!r}"


class _Target(NamedTuple):
    expected: Tensor
    undefined: Tensor

    def error(self, got: Tensor) -> Bound:
        error = difference(got, self.expected, ignore=self.undefined)
        return Bound(error.element, error.norm)


def _targets(
    sample: Sample, exact: Outcome, eager: Outcome, tolerance: float, allowed: dict[str, Bound]
) -> dict[str, _Target]:
    """It also widens `allowed` to what this sample allows."""
    problem, expected, targets = sample.problem, exact(sample), {}
    for name, own in eager(sample).items():
        undefined = ~(own.isfinite() & (expected[name].abs() < torch.finfo(own.dtype).max / 2))
        targets[name] = _Target(expected[name].detach(), undefined)
        error, share = difference(own, expected[name], ignore=undefined), max(tolerance, TOLERANCE[own.dtype])
        allowed[name] |= Bound(share * error.expected_element, share * error.expected_norm)
        allowed[name] |= Bound(2 * error.element, 2 * error.norm)
        if any(0 in grad.stride() for grad in sample.grads.values()):
            # From a gradient that is the same everywhere, a norm's may cancel to nothing but their terms' roundings.
            roundings = TOLERANCE[torch.float32] * math.sqrt(problem.result.numel)
            allowed[name] |= Bound(roundings / math.sqrt(own.numel()), roundings)
    if problem.op.numbers and problem.dtype == torch.float32:
        # This moves a norm's normalised values by a few roundings, which near a pole of `tan` moves the result far.
        nudged = {name: sample.named[name] * (1 + 2**-16) for name in problem.op.numbers}
        for name, moved in exact(sample._replace(named=sample.named | nudged)).items():
            allowed[name] |= targets[name].error(moved)
    return targets
