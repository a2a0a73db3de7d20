"""A norm on a back end's kernels. Forward is a reduction and a pass. Backward is a pass that sums, and one for dx."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.backends.candidate import Forward
from fusedact.errors import KernelFailure
from fusedact.ir import PRODUCT, RESULT, Values
from fusedact.ir.backward import MAX_LAYOUTS, GradientGraph, Named, walk_back
from fusedact.ir.graph import Apply, EpilogueGraph, Load, Primitive, Product, Renderer, Store, Sum, Value
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import forward_graph
from fusedact.ops.base import Argument, Backward, Problem, fitted, picker
from fusedact.ops.norm_base import AFFINE, MEAN, RSTD, RUNNING, Norm, input_gradient, normalize, reaches_norm, tail
from fusedact.triton_kernels.norm.statistics import Pooling, Statistics

Run = Callable[..., Sequence[Tensor]]
Gradients = Callable[[Tensor, Named], Named]  # from dy and the saved tensors

_EPS = Load("eps", Layout((), (), torch.float32))  # the kernel is handed the number itself
_AVERAGE, _SLOPE = "average", "slope"


class NormKernels(NamedTuple):
    """What a back end brings to a norm."""

    render: Renderer
    # From the layouts of the input and of the statistics, the channels in a group and the running statistics' strides.
    statistics: Callable[[Layout, Layout, int, tuple[int, ...]], Statistics]
    # From the pass whose last two sums it gets, the statistics' layout, the channels and the elements in a group, the
    # weight's layout and the dtype of its gradient.
    pooling: Callable[..., Pooling]
    pass_name: str
    stores_gradient: bool = False  # writing the activation's gradient costs less than computing it twice


def forward(kernels: NormKernels, op: Norm, problem: Problem) -> Forward:
    (input,), operands = problem.factors, op.all_aligned(problem.operands)
    statistics = op.statistics_layout(input)
    mean: Value = Load(MEAN, statistics)
    rstd: Value = Load(RSTD, statistics)
    if op.measures:
        measure, description = _measured(kernels, op, problem), f"moments kernel, then {kernels.pass_name}"
    else:
        mean, variance = (Load(name, operands[name]) for name in RUNNING)
        rstd = Apply(Primitive.RSTD, (variance, _EPS))
        measure, description = _copied(kernels, op, problem), kernels.pass_name

    stored = {name: layout for name, layout in problem.written.items() if name not in (MEAN, RSTD)}
    graph = forward_graph(problem.epilogue.trace(operands, product=normalize(Product(), mean, rstd)), stored)
    one_pass = kernels.render([input], graph)
    loaded = picker([*op.arguments, MEAN, RSTD], graph.operands)

    def run(*arguments: Argument) -> Sequence[Tensor]:
        measured = measure(*arguments)
        values = one_pass(arguments[:1], loaded((*arguments, *measured)))
        return [*values, *measured] if MEAN in problem.output_names else values

    updated = [name for name in op.updated if name in operands]
    return Forward(_undoing(run, op, updated) if updated else run, description)


def _measured(kernels: NormKernels, op: Norm, problem: Problem) -> Run:
    """MEAN and RSTD of the input, which also move the running statistics."""
    (input,), operands = problem.factors, problem.operands
    strides = tuple(operands[name].strides[0] for name in RUNNING if name in operands)
    statistics = kernels.statistics(input, op.statistics_layout(input), op.pool(input.shape), strides)
    pick: Callable[..., Sequence[Argument]] = op.picker(
        ["input", *([*RUNNING, "momentum"] if strides else [None] * 3), "eps"]
    )
    return lambda *arguments: statistics(*pick(arguments))


def _copied(kernels: NormKernels, op: Norm, problem: Problem) -> Run:
    """MEAN and RSTD from the running statistics, if backward will need them."""
    if MEAN not in problem.written:
        return lambda *arguments: ()
    stores = [Store(Product(0), torch.float32), Store(Apply(Primitive.RSTD, (Product(1), _EPS)), torch.float32)]
    graph = EpilogueGraph(problem.written[MEAN], stores)
    kernel = kernels.render([op.aligned(problem.operands[name]) for name in RUNNING], graph)
    running, eps = op.picker(RUNNING), op.picker(["eps"])
    return lambda *arguments: kernel(running(arguments), eps(arguments))


def _undoing(run: Run, op: Norm, updated: Sequence[str]) -> Run:
    """A kernel can fail to compile after an earlier one has moved the statistics, and the call then starts again."""
    pick, proven = op.picker(updated), set[torch.device]()

    def cautious(*arguments: Argument) -> Sequence[Tensor]:
        device = arguments[0].device
        if device in proven:
            return run(*arguments)
        copies = [tensor.clone() for tensor in pick(arguments)]
        try:
            outputs = run(*arguments)
        except KernelFailure:
            for tensor, copy in zip(pick(arguments), copies):
                tensor.data.copy_(copy)
            raise
        proven.add(device)
        return outputs

    return cautious


def backward(kernels: NormKernels, op: Norm, problem: Problem) -> Backward:
    if not reaches_norm(problem.wanted):
        return op.tail_only(problem, op.tail_backward(problem).rendered(kernels.render))
    # Computing the result again costs less than reading it, unless that would take the residual.
    reads = [name for name in op.saved(problem) if name != RESULT or "residual" in problem.operands]
    plan = _two_passes if op.measures and "input" in problem.wanted else _one_pass
    wanted = problem.wanted

    @lru_cache(MAX_LAYOUTS)
    def planned(dy: Layout, *layouts: Layout) -> Gradients:
        return plan(kernels, op, problem, dy, op.all_aligned(dict(zip(reads, layouts))))

    def run(saved: Named, grads: Named) -> Named:
        dy = grads[RESULT]
        gradients = planned(Layout.of(dy), *[Layout.of(saved[name]) for name in reads])(dy, saved)
        return fitted({name: gradients[name] for name in wanted}, wanted)

    return run


def _loads(saved: Mapping[str, Layout]) -> dict[str, Value]:
    return {name: Load(name, layout) for name, layout in saved.items()}


def _values(problem: Problem, saved: Mapping[str, Layout]) -> Values[Value]:
    loads = _loads(saved)
    return Values(problem.epilogue, loads | {PRODUCT: normalize(loads["input"], loads[MEAN], loads[RSTD])})


def _gradient_graph(
    gradients: Mapping[str, Value], wanted: Mapping[str, Layout], output: Layout, dy: Layout
) -> GradientGraph:
    return GradientGraph(gradients, wanted, output, given=Store(Product(), dy.dtype))


def _one_pass(kernels: NormKernels, op: Norm, problem: Problem, dy: Layout, saved: Mapping[str, Layout]) -> Gradients:
    """No gradient flows through the statistics."""
    values, wanted = _values(problem, saved), op.all_aligned(problem.wanted)
    gradients = dict(walk_back(values, Product(), [PRODUCT if name == "input" else name for name in wanted], {}))
    if "input" in wanted:
        gradients["input"] = gradients[PRODUCT] * values[RSTD]
    return _gradient_graph(gradients, wanted, problem.result, dy).in_one_pass(kernels.render, dy)


def _two_passes(kernels: NormKernels, op: Norm, problem: Problem, dy: Layout, saved: Mapping[str, Layout]) -> Gradients:
    """The input's gradient needs two sums over the whole group, and they are the gradients of the bias and weight."""
    (input,), output, rest = problem.factors, problem.result, tail(problem.epilogue)
    values, statistics = _values(problem, saved), problem.written[MEAN]
    wanted = {name: op.aligned(layout) for name, layout in problem.wanted.items() if name in rest.operands}
    of_rest = values.of(rest) if op.recomputes_tail(problem) else Values(rest, _loads(saved))
    gradients = dict(walk_back(of_rest, Product(), [rest.source, *wanted], {}))
    dz, normalized = gradients[rest.source], values[PRODUCT]

    of_tail = _gradient_graph(gradients, wanted, output, dy)
    sums = [*of_tail.graph.sums, Sum(dz, statistics), Sum(dz * normalized, statistics)]
    # A full-size residual's gradient is dz. Otherwise dz is computed again, or else kept where dx will replace it.
    is_residuals = "residual" in wanted and wanted["residual"].shape == output.shape and dz != Product()
    is_costly = not problem.activation.definition.cheap and dz != Product()
    is_kept = kernels.stores_gradient and is_costly and not is_residuals and input.dtype == torch.float32
    kept = [Store(dz, input.dtype)] if is_kept else []
    first_graph = EpilogueGraph(output, [*kept, *of_tail.graph.stores], sums)
    first_pass = kernels.render([dy], first_graph)
    dtype = next((saved[name].dtype for name in AFFINE if name in saved), torch.float32)
    pool, count = op.pool(input.shape), op.count(input.shape)
    pooling = kernels.pooling(first_pass, statistics, pool, count, saved.get("weight"), dtype)

    source = dy
    if is_residuals or is_kept:
        dz, source = Product(), output.to(wanted["residual"].dtype if is_residuals else input.dtype)
    gradient = dz * values["weight"] if "weight" in saved else dz
    dx = input_gradient(gradient, normalized, values[RSTD], Load(_AVERAGE, statistics), Load(_SLOPE, statistics))
    second_graph = EpilogueGraph(output, [Store(dx, input.dtype)])
    second_pass = kernels.render([source], second_graph)
    first_operands, second_operands = first_graph.operands, second_graph.operands

    def run(dy: Tensor, saved: Named) -> Named:
        *results, sums, weighted_sums = first_pass((dy,), tuple([saved[name] for name in first_operands]))
        source = results.pop(0) if is_kept else dy
        gradients = of_tail.name([*results, dy])
        (average, slope), (gradients["bias"], gradients["weight"]) = pooling((sums, weighted_sums), saved.get("weight"))
        known, source = saved | {_AVERAGE: average, _SLOPE: slope}, gradients["residual"] if is_residuals else source
        operands = tuple([known[name] for name in second_operands])
        (gradients["input"],) = second_pass((source,), operands, 0 if is_kept else None)
        return gradients

    return run
