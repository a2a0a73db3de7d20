"""The one list of what can run a problem on a route: each back end's candidates, from the most fused to the least."""

from __future__ import annotations

from collections.abc import Iterator

from fusedact.backends.candidate import TRITON, VECTOR, Candidate, Forward, Name
from fusedact.backends.cpu import candidates as cpu
from fusedact.backends.eager import candidates as eager
from fusedact.backends.triton import candidates as triton
from fusedact.ops.base import Backward, Problem
from fusedact.triton_kernels.common.launch import Gpu


def forwards(problem: Problem, route: str, gpu: Gpu | None) -> Iterator[Candidate[Forward]]:
    """`gpu` is where Triton kernels run, if they can."""
    if gpu is not None and problem.result.numel:
        yield from triton.forwards(problem, route, gpu)
    if route == "library":
        if gpu is None and cpu.can_run(problem):
            yield from cpu.forwards(problem)
        yield from eager.forwards(problem)


def backwards(problem: Problem, forward: Name, gpu: Gpu | None) -> Iterator[Candidate[Backward]]:
    """Every forward saves the same tensors, so any of these can follow it."""
    if gpu is not None and problem.result.numel and forward.passes == TRITON:
        yield from triton.backwards(problem, forward, gpu)
    if forward.passes == VECTOR:
        yield from cpu.backwards(problem)
    yield from eager.backwards(problem)
