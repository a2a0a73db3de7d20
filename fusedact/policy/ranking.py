"""Ranks what the back ends list: a tuned winner first, and then by the default rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

from fusedact.backends import listing
from fusedact.backends.candidate import IN_PLACE, PYTORCH, TRITON, VECTOR, Candidate, Forward, Name, Planned
from fusedact.backends.problem import VendorProblem
from fusedact.ops.base import Backward, Problem
from fusedact.policy import defaults, gpu_rules, vector_rules
from fusedact.policy.defaults import ROUTE_RULES, SMALLEST_ADAPTED_BYTES, avoided_ops
from fusedact.policy.rule import KernelRule, this_processor
from fusedact.triton_kernels.common.launch import Gpu

KERNEL_RULES = *vector_rules.KERNEL_RULES, *defaults.KERNEL_RULES


def default_route(problem: Problem, gpu: Gpu | None) -> tuple[str, str]:
    """The route where nothing is tuned or forced, and the reason for it."""
    work, definition = problem.op.work(problem), problem.activation.definition
    if problem.result.numel == 0:
        return "unfused", "the output is empty"
    if gpu is not None:
        (best, *_) = forwards(problem, "library", gpu, Name("library"))
        if best.name.passes != TRITON:
            return "unfused", "we have no kernel for these shapes"
        return gpu_rules.route(problem, work, gpu, best.plan())
    for rule in vector_rules.ROUTE_RULES:
        if rule.applies(problem, work):
            return "library", rule.reason
    if problem.training and definition.gradient is None:
        return "unfused", f"without a kernel, backward would have to compute {definition.name} again"
    if problem.device.type != "cpu":
        keeps_less = work.saves_memory and problem.training
        return (
            ("library", "it keeps less for backward") if keeps_less else ("unfused", "there is no kernel to fuse with")
        )

    best = next(forwards(problem, "library", None, Name("library")))
    last = (best.second_product, best.name.second_kernel) if best.second_product else (best.product, best.name.kernel)
    if (faster := deciding_rule(*last)) and faster.takes_route:
        return "library", "it has a faster matmul than PyTorch's default on this processor"
    if work.kind == "lora" and work.tail_bytes >= SMALLEST_ADAPTED_BYTES:
        return "library", "the adapter's product adds to the base's in place"
    for rule in ROUTE_RULES:
        if rule.applies(problem, work):
            return "library", rule.reason
    if avoided_ops(problem, work) <= 0:
        return "unfused", "fusing would save no work"
    return "unfused", "the output is too small for fusing to repay its overhead"


def forwards(problem: Problem, route: str, gpu: Gpu | None, tuned: Name) -> Iterator[Candidate[Forward]]:
    """The best, and then what to fall back on. The library route also serves where we have no kernel of our own."""
    if route == "triton":
        own = listing.forwards(problem, route, gpu)
        if by_rules := next(own, None):
            if tuned.kernel or tuned.block:
                named = (each for each in own if (each.name.kernel, each.name.block) == (tuned.kernel, tuned.block))
                yield next(named, by_rules)
            else:
                yield by_rules

    def rank(candidate: Candidate[Forward]) -> tuple[object, ...]:
        name = candidate.name
        first, second = _rank(candidate.product, name.kernel), _rank(candidate.second_product, name.second_kernel)
        return name.kernel != tuned.kernel, first, name.second_kernel != tuned.second_kernel, second

    passes = tuned.passes
    if passes is None and gpu is None:
        passes = VECTOR if vector_rules.prefers_passes(problem) else IN_PLACE
    yield from (min(group, key=rank) for group in _by_passes(listing.forwards(problem, "library", gpu), passes))


def backwards(
    problem: Problem, forward: Name, gpu: Gpu | None, tuned: Name, *, forced: bool
) -> Iterator[Candidate[Backward]]:
    """The best after this forward, and then what to fall back on."""

    def rank(candidate: Candidate[Backward]) -> tuple[object, ...]:
        name = candidate.name.gradient_kernel
        is_preferred = name == TRITON and gpu_rules.prefers_own_gradients(problem, forward, forced=forced)
        return name != tuned.gradient_kernel, not is_preferred, _rank(candidate.product, name, gradients=True)

    for group in _by_passes(listing.backwards(problem, forward, gpu), forward.passes):
        best = min(group, key=rank)
        yield best
        if best.name.route == "triton":  # PyTorch's gradients, after the same passes
            yield from (each for each in group if each.name.gradient_kernel == PYTORCH)


def _by_passes(candidates: Iterable[Candidate[Planned]], preferred: str | None) -> list[list[Candidate[Planned]]]:
    """A group for each back end, with the preferred one first."""
    groups = {passes: list(group) for passes, group in groupby(candidates, lambda each: each.name.passes)}
    return [groups[passes] for passes in sorted(groups, key=lambda passes: passes != preferred)]


def _rank(product: VendorProblem | None, kernel: str | None, *, gradients: bool = False) -> tuple[int, int]:
    """By the first rule that picks the kernel. PyTorch's comes after those, and before any that no rule picks."""
    rule = deciding_rule(product, kernel, gradients=gradients)
    if rule is None:
        return len(KERNEL_RULES), kernel != PYTORCH
    return KERNEL_RULES.index(rule), rule.kernels.index(kernel)


def deciding_rule(product: VendorProblem | None, kernel: str | None, *, gradients: bool = False) -> KernelRule | None:
    """The first rule that picks this kernel for this product."""
    for rule in KERNEL_RULES:
        relevant = (rule.gradients if gradients else rule.forward) and rule.processor in (None, this_processor())
        if product is not None and relevant and kernel in rule.kernels and rule.applies(product):
            return rule
    return None
