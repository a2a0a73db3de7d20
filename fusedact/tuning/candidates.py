"""The ways to run a problem, each under the name that the tuning cache would store for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from fusedact.backends.vendor.kernels import PYTORCH, Selector, Selectors
from fusedact.backends.vendor.problem import VendorProblem
from fusedact.dispatch import runner
from fusedact.ops.base import Means, Problem
from fusedact.policy.cache import Winner
from fusedact.policy.decision import Decision, kernel_target
from fusedact.policy.plan import Plan
from fusedact.policy.samples import Run
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import BLOCKS, EXPERIMENTAL, KERNELS, Tiling

UNFUSED = Winner("unfused")


def candidates(problem: Problem, *, experimental: bool = False) -> list[Winner]:
    """Those of the fused routes."""
    gpu = kernel_target(problem.device, problem.activation, problem.training)
    if not isinstance(gpu, Gpu):
        return _library(problem, None)
    return _library(problem, gpu) + _triton(problem, gpu, experimental)


def planned(problem: Problem, winner: Winner) -> Run:
    if winner == UNFUSED:
        return problem.op.unfused(problem)
    return runner(Plan(problem, Decision(winner.route, "it is a candidate", winner), forced=True))


def combined(ranking: Iterable[Winner]) -> Winner | None:
    """The library route with the best kernel for each part, if it has several. `ranking` is from the fastest on."""
    best = Winner("library")
    for winner in ranking:
        if winner.route == "library":
            best = best._replace(
                kernel=best.kernel or winner.kernel,
                second_kernel=best.second_kernel or winner.second_kernel,
                gradient_kernel=best.gradient_kernel or winner.gradient_kernel,
            )
    parts = [name for name in (best.kernel, best.second_kernel, best.gradient_kernel) if name]
    return best if len(parts) > 1 else None


def _library(problem: Problem, gpu: Gpu | None) -> list[Winner]:
    """Each names one part's kernel and leaves the others to the rules. Every combination would take too long."""
    first: list[str] = []
    second: list[str] = []
    gradients: list[str] = []
    listeners = Selectors(_noting(first), _noting(second), _noting(gradients))
    problem.op.library(problem, gpu, listeners)
    if problem.training:
        problem.op.backward(problem, Means("library", gpu, selectors=listeners))
    winners = [Winner("library", kernel=name) for name in first]
    winners += [Winner("library", second_kernel=name) for name in second]
    winners += [Winner("library", gradient_kernel=name) for name in gradients]
    return list(dict.fromkeys(winners)) or [Winner("library")]


def _noting(offered: list[str]) -> Selector:
    """Notes the kernels that can run, wherever there is a choice."""

    def select(product: VendorProblem, names: Collection[str]) -> str:
        if names:
            offered.extend([PYTORCH, *names])
        return PYTORCH

    return select


def _triton(problem: Problem, gpu: Gpu, experimental: bool) -> list[Winner]:
    if problem.op.triton(problem, gpu).passes:  # without a kernel for the product, it is the library route again
        return []
    kernels = [name for name in KERNELS if experimental or name not in EXPERIMENTAL]
    named = [Winner("triton", kernel, block) for kernel in kernels for block in KERNELS[kernel]]
    if problem.training and problem.op.work(problem).products > 1:
        # A named kernel also runs a block's backward, where the rules may prefer a vendor's matmul and a pass.
        unnamed = [Winner("triton", block=block) for block in (None, *BLOCKS)]
        return _distinct(problem, gpu, named) + _distinct(problem, gpu, unnamed)
    return _distinct(problem, gpu, [*named, Winner("triton")])


def _distinct(problem: Problem, gpu: Gpu, winners: Iterable[Winner]) -> list[Winner]:
    """A kernel or tile that does not apply gives some other candidate's plan, and is left out."""
    distinct: dict[tuple[Tiling, ...], Winner] = {}
    for winner in winners:
        tilings = problem.op.triton(problem, gpu, winner.choice).tilings
        if winner.kernel is None or (tilings and tilings[0].kernel == winner.kernel):
            distinct.setdefault(tilings, winner)
    return list(distinct.values())
