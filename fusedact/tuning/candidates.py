"""The back ends' candidates as functions that `tune` and the benchmark can race."""

from __future__ import annotations

from fusedact.autograd.function import runner
from fusedact.backends import listing
from fusedact.backends.candidate import Name
from fusedact.ops.base import Problem
from fusedact.policy.decision import Decision, gpu_for
from fusedact.policy.plan import Plan
from fusedact.policy.samples import Run
from fusedact.triton_kernels.common.tiling import EXPERIMENTAL

UNFUSED = Name("unfused")


def candidates(problem: Problem, *, experimental: bool = False) -> list[Name]:
    """The forwards of the fused routes. Of several names for the same kernels and tiles, the first stays."""
    gpu = gpu_for(problem)
    distinct: dict[object, Name] = {}
    listed = [each for route in ("library", "triton") for each in listing.forwards(problem, route, gpu)]
    for candidate in sorted(listed, key=lambda each: (each.name.kernel is None, each.name.block is None)):
        if experimental or candidate.name.kernel not in EXPERIMENTAL:
            name = candidate.name
            distinct.setdefault(candidate.plan().description if name.route == "triton" else name, name)
    return list(distinct.values())


def with_each_backward(problem: Problem, forward: Name) -> list[Name]:
    """That forward with each kernel for the gradients, if there is a choice."""
    if not problem.training or forward == UNFUSED:
        return []
    listed = [each.name for each in listing.backwards(problem, forward, gpu_for(problem))]
    names = [forward._replace(gradient_kernel=name.gradient_kernel) for name in listed if name.passes == forward.passes]
    return names if len(names) > 1 else []


def planned(problem: Problem, winner: Name) -> Run:
    if winner == UNFUSED:
        return problem.op.unfused(problem)
    return runner(Plan(problem, Decision(winner.route, "it is a candidate", winner), forced=True))
