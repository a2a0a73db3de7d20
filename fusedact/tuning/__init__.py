"""`tune`: check and time every way to run recorded problems on this machine, and store the winners."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from rich.console import Console
from rich.progress import track

from fusedact.backends.vendor.packed import UNPACKED
from fusedact.ops.base import Problem
from fusedact.policy import cache, samples
from fusedact.policy.cache import Name
from fusedact.policy.decision import kernel_target, unsupported
from fusedact.policy.options import Call
from fusedact.policy.samples import Run, Sample
from fusedact.policy.timing import race
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.tuning.candidates import UNFUSED, candidates, planned, with_each_backward
from fusedact.tuning.checks import passing
from fusedact.tuning.frozen import packed_candidates

SECONDS = 0.1  # for each candidate
MARGIN = 1.02  # unfused must beat a fused route by more than noise, since the fused one never takes more memory


def tune(calls: Iterable[Call], *, experimental: bool = False) -> None:
    """Time the problems that `fusedact.record()` logged, and store the fastest route, kernels and tile for each.

    The route "auto" uses the winners from then on, in every process on this machine. Calls that needed gradients are
    timed forward and backward. The data is random: your tensors and the random number generators are left alone.

    A candidate that does not match PyTorch's result, or does not repeat its own bits, loses with a RuntimeWarning.

    Args:
        calls: The list that `record()` yields. A problem that occurs several times is tuned once.
        experimental: Also try the kernels that no GPU run has proved yet. A fault in one may hang the process.

    Raises:
        TypeError: `calls` holds something other than recorded calls, or `experimental` is not a bool.
        RuntimeError: It is called inside `testing.interpreted()`, where times mean nothing.

    Example:
        >>> x, weight = torch.randn(8, 16), torch.randn(32, 16)
        >>> with fusedact.record() as calls:
        ...     y = fusedact.linear(x, weight, activation="relu")
        >>> fusedact.tune(calls)
        >>> "tune" in fusedact.should_fuse(0, "relu", calls[0].problem).reason
        True
    """
    if not isinstance(experimental, bool):
        raise TypeError(f"experimental must be True or False, got {experimental!r}")
    calls = list(calls)
    if not all(isinstance(call, Call) for call in calls):
        raise TypeError("tune takes the list of calls that fusedact.record() yields")
    recorded = [call.problem for call in calls if call.problem is not None]
    problems = {
        (problem.device, cache.problem_key(problem)): problem
        for problem in recorded
        if problem.result.numel and problem.device.type != "meta" and not unsupported(problem.device, problem.floating)
    }
    for problem in track(problems.values(), "Tuning", console=Console(stderr=True), transient=True):
        target = kernel_target(problem.device, problem.activation, problem.training)
        if isinstance(target, Gpu) and problem.device.type == "cpu":
            raise RuntimeError("Interpreted kernels cannot be tuned: their times say nothing about any machine")
        with torch.inference_mode(False), torch.autocast(problem.device.type, enabled=False):
            cache.store({problem: _winner(problem, experimental)})


def _winner(problem: Problem, experimental: bool) -> Name:
    sample = samples.draw(problem, samples.in_domain(problem, samples.NORMAL))

    def ranked(names: Iterable[Name]) -> list[Name]:
        fused = passing(problem, {name: planned(problem, name) for name in names}, sample)
        return _ranking(problem, {UNFUSED: planned(problem, UNFUSED)} | fused, sample)

    ranking = ranked(candidates(problem, experimental=experimental))
    best_fused = next((name for name in ranking if name != UNFUSED), UNFUSED)
    if backwards := with_each_backward(problem, best_fused):
        ranking = ranked(backwards)
    best = ranking[0]
    if packed := passing(problem, packed_candidates(problem, best), sample):
        unpacked = {best._replace(frozen_kernel=UNPACKED): planned(problem, best)}
        return _ranking(problem, unpacked | packed, sample)[0]
    return best


def _ranking(problem: Problem, runs: Mapping[Name, Run], sample: Sample) -> list[Name]:
    """From the fastest on."""
    timings = race({winner: sample.step(run) for winner, run in runs.items()}, problem.device, SECONDS)
    return sorted(timings, key=lambda winner: max(timings[winner]) * (MARGIN if winner == UNFUSED else 1))
