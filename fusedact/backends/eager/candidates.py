"""What runs without a kernel of ours. It takes every problem, so it is the last resort of every other back end."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from fusedact.backends import losses
from fusedact.backends.candidate import IN_PLACE, Candidate, Forward, Name
from fusedact.backends.eager import norms, rms_norm
from fusedact.backends.eager.passes import InPlace
from fusedact.backends.eager.rows import plan_rows
from fusedact.backends.vendor import candidates as vendor
from fusedact.ops.base import Backward, Problem
from fusedact.ops.loss import Loss
from fusedact.ops.norm_base import Norm
from fusedact.ops.rms_norm import RMSNorm

_NAME = Name("library", passes=IN_PLACE)


def forwards(problem: Problem) -> Iterator[Candidate[Forward]]:
    if isinstance(problem.op, Norm):
        yield Candidate(_NAME, partial(norms.forward, problem.op, problem))
    elif isinstance(problem.op, Loss):
        yield losses.forward(problem.op, problem, _NAME, plan_rows)
    elif isinstance(problem.op, RMSNorm):
        yield Candidate(_NAME, partial(rms_norm.forward, problem.op, problem))
    else:
        yield from vendor.forwards(problem, InPlace())


def backwards(problem: Problem) -> Iterator[Candidate[Backward]]:
    if isinstance(problem.op, Norm):
        yield Candidate(_NAME, partial(norms.backward, problem.op, problem))
    elif isinstance(problem.op, Loss):
        yield losses.backward(problem.op, problem, _NAME, plan_rows)
    elif isinstance(problem.op, RMSNorm):
        yield Candidate(_NAME, partial(problem.op.backward, problem))
    else:
        yield from vendor.backwards(problem, InPlace())
