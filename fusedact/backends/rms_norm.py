"""RMSNorm as one kernel each way, for any back end that can run an epilogue's graph on whole rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from fusedact.backends.candidate import Forward
from fusedact.ir import PRODUCT, RESULT
from fusedact.ir.backward import MAX_LAYOUTS, EpilogueBackward, GradientGraph, Named, walk_back
from fusedact.ir.graph import EpilogueGraph, Load, Pass, Product, Renderer, Store, Value
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import forward_graph
from fusedact.ops.base import Argument, Backward, Problem
from fusedact.ops.norm_base import RSTD
from fusedact.ops.rms_norm import RMSNorm


class RMSKernels(NamedTuple):
    """How a back end plans its kernels. The integer says how many of the last axes make a row."""

    # From the input's layout. The kernel's inputs are the input, a contiguous rstd to write or None, and eps. The
    # graph's product is the normalised input.
    forward: Callable[[Layout, int, EpilogueGraph], Pass]
    # From the layouts of dy and dx. The kernel's inputs are dy, which is the graph's product, and the dx to write.
    # After its sums, the graph returns the gradient of the normalised input, that input, and rstd.
    backward: Callable[[Layout, Layout, int, EpilogueGraph], Pass]
    pointwise: Renderer


def forward(kernels: RMSKernels, op: RMSNorm, problem: Problem) -> Forward:
    (input,), statistics = problem.factors, problem.written.get(RSTD)
    loads: dict[str, Value] = {name: Load(name, layout) for name, layout in problem.operands.items()}
    stored = {name: layout for name, layout in problem.written.items() if name != RSTD}
    graph = forward_graph(op.values(problem, loads, Product()), stored)
    kernel, loaded = kernels.forward(input, op.axes, graph), op.picker(graph.operands)

    def run(*arguments: Argument) -> Sequence[Tensor]:
        x, *_, eps = arguments
        rstd = None if statistics is None else statistics.empty(x.device)
        values = kernel((x, rstd, eps), loaded(arguments))  # type: ignore[arg-type]
        return values if rstd is None else [*values, rstd]

    return Forward(run, "row kernel")


def backward(kernels: RMSKernels, op: RMSNorm, problem: Problem) -> Backward:
    if "input" not in problem.wanted:
        return EpilogueBackward(problem.epilogue, problem.wanted).rendered(kernels.pointwise)
    reads = op.saved(problem)

    @lru_cache(MAX_LAYOUTS)
    def planned(dy: Layout, *layouts: Layout) -> Callable[[Tensor, Named], Named]:
        return _plan(kernels, op, problem, dy, {name: Load(name, layout) for name, layout in zip(reads, layouts)})

    def run(saved: Named, grads: Named) -> Named:
        dy = grads[RESULT]
        return planned(Layout.of(dy), *[Layout.of(saved[name]) for name in reads])(dy, saved)

    return run


def _plan(
    kernels: RMSKernels, op: RMSNorm, problem: Problem, dy: Layout, saved: dict[str, Value]
) -> Callable[[Tensor, Named], Named]:
    wanted = problem.wanted
    dx_layout, normalized = wanted.pop("input").like(), saved["input"] * saved[RSTD]
    gradients = dict(walk_back(op.values(problem, saved, normalized), Product(), [PRODUCT, *wanted], {}))
    of_operands = GradientGraph(gradients, wanted, problem.result, given=Store(Product(), dy.dtype))
    returns = gradients[PRODUCT], normalized, saved[RSTD]
    graph = EpilogueGraph(problem.result, of_operands.graph.stores, of_operands.graph.sums, returns=returns)
    kernel, operands = kernels.backward(dy, dx_layout, op.axes, graph), graph.operands

    def run(dy: Tensor, saved: Named) -> Named:
        dx = dx_layout.empty(dy.device)
        results = kernel((dy, dx), tuple([saved[name] for name in operands]))
        return of_operands.name([*results, dy]) | {"input": dx}

    return run
