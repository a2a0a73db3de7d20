"""The kernels with a packed weight, which only a frozen model can use, as functions that `tune` can race."""

from __future__ import annotations

from functools import lru_cache

from torch import Tensor

from fusedact.backends.candidate import Name
from fusedact.backends.vendor import packed
from fusedact.ops.base import Problem
from fusedact.policy.samples import Run


def packed_candidates(problem: Problem, winner: Name) -> dict[Name, Run]:
    """Each under the name of the `winner` for all other callers, with the kernel for a frozen model added."""
    return {winner._replace(frozen_kernel=kernel): _packing_once(problem, kernel) for kernel in packed.kernels(problem)}


def _packing_once(problem: Problem, kernel: str) -> Run:
    factors, taken = problem.op.picker(["weight", "bias"]), problem.op.picker(packed.taken(problem))

    @lru_cache(1)
    def forward(weight: Tensor, bias: Tensor | None) -> packed.Function:
        planned = packed.PackedWeight(problem, weight, bias).plan(problem, kernel, weight, overwrite=False)
        assert planned is not None  # a new weight has room for its first format
        return planned.run

    return lambda *operands: forward(*factors(operands))(*taken(operands))
