"""What a candidate must pass before it is timed: it runs, it repeats its own bits, and it matches the reference."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from fusedact.backends.candidate import Name
from fusedact.errors import KernelFailure
from fusedact.ir.backward import Named
from fusedact.ops.base import Problem
from fusedact.policy.checking import Mismatch
from fusedact.policy.samples import Run, Sample
from fusedact.policy.trials import faults, label

REPEATS = 3


def passing(problem: Problem, candidates: Mapping[Name, Run], sample: Sample) -> dict[Name, Run]:
    """The candidates that pass, with a warning for each of the others. `sample` is the data for the repeats."""
    remaining = dict(candidates)

    def reject(winner: Name, fault: str) -> None:
        del remaining[winner]
        warnings.warn(f"tune left out the candidate '{winner}' for {problem}: {fault}", RuntimeWarning, stacklevel=4)

    # Where PyTorch's own gradient kernel sums in no fixed order, so does a candidate that calls the same kernel.
    excused = _unrepeatable(sample.step(problem.op.unfused(problem)))
    for winner, run in candidates.items():
        try:
            varying = [name for name in _unrepeatable(sample.step(run)) if name not in excused]
        except RuntimeError as error:
            if isinstance(error.__cause__, Mismatch):
                reject(winner, str(error.__cause__))
            elif isinstance(error.__cause__, KernelFailure):  # a tile that does not fit this GPU is no fault
                del remaining[winner]
            else:
                reject(winner, f"it raised {error!r}")
        else:
            if varying:
                reject(winner, f"{label(problem, varying[0])} differs from one run to the next")

    outcomes = {winner: partial(_outcome, run) for winner, run in remaining.items()}
    for winner, fault in faults(problem, outcomes).items():
        reject(winner, fault)
    return remaining


def _outcome(run: Run, sample: Sample) -> Named:
    return sample.step(run)()


def _unrepeatable(step: Callable[[], Named]) -> list[str]:
    first = step()
    varying: list[str] = []
    for _ in range(REPEATS - 1):
        varying += [name for name, again in step().items() if not torch.equal(_bits(first[name]), _bits(again))]
    return varying


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(torch.int32 if tensor.dtype == torch.float32 else torch.int16)
