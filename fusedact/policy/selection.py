"""Applies the table of default rules, and lets a tuned winner override it."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from fusedact.backends.vendor.kernels import ONEDNN, ONEDNN_FUSED, PYTORCH, Selectors, forward_kernels
from fusedact.backends.vendor.problem import VendorProblem
from fusedact.ir.layout import Layout
from fusedact.ops.base import Problem, Work
from fusedact.policy.cache import Winner
from fusedact.policy.defaults import KERNEL_RULES, ROUTE_RULES, avoided_ops, may_change_format, packed_linear_kernel
from fusedact.policy.rule import KernelRule, this_processor


def selectors(winner: Winner | None = None) -> Selectors:
    """The winner's kernels where they can run, and otherwise the rules'."""
    winner = winner or Winner("library")
    return Selectors(
        partial(_select, winner.kernel, gradients=False),
        partial(_select, winner.second_kernel, gradients=False),
        partial(_select, winner.gradient_kernel, gradients=True),
    )


def _select(tuned: str | None, product: VendorProblem, names: Collection[str], *, gradients: bool) -> str:
    if tuned is not None and (tuned == PYTORCH or tuned in names):
        return tuned
    if tuned == ONEDNN_FUSED and ONEDNN in names:  # a gated block's two branches share a name, and `up` has no post-op
        return ONEDNN
    rule = kernel_rule(product, names, gradients=gradients)
    return PYTORCH if rule is None else next(name for name in rule.kernels if name in names)


def kernel_rule(product: VendorProblem, names: Collection[str], *, gradients: bool) -> KernelRule | None:
    """The first rule that applies, of those with a kernel among the `names` that can run."""
    for rule in KERNEL_RULES:
        relevant = (rule.gradients if gradients else rule.forward) and rule.processor in (None, this_processor())
        if relevant and any(name in names for name in rule.kernels) and rule.applies(product):
            return rule
    return None


def frozen_linear_kernel(input: Layout, weight: Layout) -> str:
    return packed_linear_kernel(input, weight, this_processor())


def route_on_cpu(problem: Problem, work: Work) -> tuple[str, str]:
    """The route, and the reason for it."""
    if may_change_format(problem):
        return "unfused", "PyTorch may not keep channels_last_3d here, and a fused route would"
    product = problem.op.vendor_problem(problem)
    faster = product and kernel_rule(product, forward_kernels(product), gradients=False)
    if faster and faster.takes_route:
        return "library", "it has a faster matmul than PyTorch's default on this processor"
    for rule in ROUTE_RULES:
        if rule.applies(problem, work):
            return "library", rule.reason
    if avoided_ops(problem, work) <= 0:
        return "unfused", "fusing would save no work"
    return "unfused", "the output is too small for fusing to repay its overhead"
