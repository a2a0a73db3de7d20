"""What a candidate must pass before it is timed: it runs, it repeats its own bits, and it matches the reference."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from fusedact.ops.base import Problem
from fusedact.policy import samples
from fusedact.policy.cache import Winner
from fusedact.policy.comparison import difference
from fusedact.policy.samples import Distribution, Run, Sample
from fusedact.triton_kernels.common.launch import KernelFailure

# The error allowed in any one element, as a share of its tensor's largest value. In 16 bits it is eight roundings. In
# float32 it leaves room for a sum over a million rows in any order, and is a quarter of one rounding to TF32.
TOLERANCE = {torch.float32: 2**-13, torch.float16: 2**-8, torch.bfloat16: 2**-5}
REPEATS = 3

# The largest of a few sums can be near zero by chance, and is then no measure of their terms. More samples give it one.
FEW_ELEMENTS, SAMPLES_FOR_FEW = 16, 4


def passing(problem: Problem, candidates: Mapping[Winner, Run], sample: Sample) -> dict[Winner, Run]:
    """The candidates that pass, with a warning for each of the others. `sample` is the data for the repeats."""
    remaining = dict(candidates)

    def reject(winner: Winner, fault: str) -> None:
        del remaining[winner]
        warnings.warn(f"tune left out the candidate '{winner}' for {problem}: {fault}", RuntimeWarning, stacklevel=4)

    # Where PyTorch's own gradient kernel sums in no fixed order, so does a candidate that calls the same kernel.
    excused = _unrepeatable(problem, sample.step(problem.op.unfused(problem)))
    for winner, run in candidates.items():
        try:
            varying = [name for name in _unrepeatable(problem, sample.step(run)) if name not in excused]
        except RuntimeError as error:
            if isinstance(error.__cause__, KernelFailure):  # a tile that does not fit this GPU is no fault
                del remaining[winner]
            else:
                reject(winner, f"it raised {error!r}")
        else:
            if varying:
                reject(winner, f"{varying[0]} differs from one run to the next")

    for distribution in dict.fromkeys([samples.exact, samples.in_domain(problem, samples.exact)]):
        for winner, fault in _mismatches(problem, remaining, distribution).items():
            reject(winner, fault)
    return remaining


def _result_names(problem: Problem) -> list[str]:
    return ["the result", *(f"the gradient of {name}" for name in problem.wanted)]


def _unrepeatable(problem: Problem, step: Callable[[], list[Tensor]]) -> list[str]:
    names, first = _result_names(problem), step()
    varying: list[str] = []
    for _ in range(REPEATS - 1):
        varying += [name for name, a, b in zip(names, first, step()) if not torch.equal(_bits(a), _bits(b))]
    return varying


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(torch.int32 if tensor.dtype == torch.float32 else torch.int16)


def _mismatches(problem: Problem, candidates: Mapping[Winner, Run], distribution: Distribution) -> dict[Winner, str]:
    """The reference is PyTorch's ops in a wider dtype. A candidate may err by the tolerance, or twice as much as eager.

    Elements that are not finite in PyTorch are outside the activation's domain or the dtype's range, and do not count.
    """
    wide = torch.float64 if problem.dtype == torch.float32 else torch.float32
    reference, unfused = partial(problem.op.reference, problem.activation), problem.op.unfused(problem)
    few = any(layout.numel < FEW_ELEMENTS for layout in (problem.result, *problem.wanted.values()))

    names = _result_names(problem)
    allowed = dict.fromkeys(names, 0.0)
    errors = {winner: dict.fromkeys(names, 0.0) for winner in candidates}
    for seed in range(SAMPLES_FOR_FEW if few else 1):
        sample = samples.draw(problem, distribution, seed)
        expected = dict(zip(names, sample.to(wide).step(reference)()))
        undefined = {}
        for name, eager in zip(names, sample.step(unfused)()):
            undefined[name] = ~(eager.isfinite() & expected[name].isfinite())
            own = difference(eager, expected[name], ignore=undefined[name])
            allowed[name] = max(allowed[name], _tolerance(problem, eager) * own.expected_element, 2 * own.element)
        for winner, run in candidates.items():
            for name, result in zip(names, sample.step(run)()):
                error = difference(result, expected[name], ignore=undefined[name]).element
                errors[winner][name] = max(errors[winner][name], error)
    return {
        winner: f"{name} is off by {error:.2g}, and {allowed[name]:.2g} is allowed"
        for winner in candidates
        for name, error in reversed(errors[winner].items())  # so that the first fault is the one that stays
        if error > allowed[name]
    }


def _tolerance(problem: Problem, result: Tensor) -> float:
    tf32 = problem.tf32 and problem.device.type == "cuda"  # it has float16's precision
    return max(TOLERANCE[problem.dtype], TOLERANCE[result.dtype], TOLERANCE[torch.float16] if tf32 else 0)
