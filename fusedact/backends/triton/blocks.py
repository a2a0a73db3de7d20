"""A block on our matmul kernels, with its middle in their epilogues."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from fusedact.backends.candidate import PYTORCH, TRITON, Candidate, Forward, Name
from fusedact.backends.triton import layers
from fusedact.backends.vendor import blocks as vendor_blocks
from fusedact.backends.vendor import layers as vendor_layers
from fusedact.ir import LINEAR, Values
from fusedact.ir.backward import MAX_LAYOUTS, GradientGraph, Named
from fusedact.ir.graph import EpilogueGraph, Load, Product, Value, pinned
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import forward_graph
from fusedact.ops.base import Backward, Problem
from fusedact.ops.block import Block, hidden_layout
from fusedact.ops.block_backward import HIDDEN
from fusedact.triton_kernels.common.binding import Kernel
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import Choice, two_layer_tiling
from fusedact.triton_kernels.matmul.plan import plan_matmul
from fusedact.triton_kernels.matmul.two_layers import plan_two_layers


def kernel(block: Block, problem: Problem, gpu: Gpu, choice: Choice) -> Kernel | None:
    """The kernel of the first layers, or of the whole of a narrow block that keeps nothing of hidden size."""
    if not all(factor.numel for factor in problem.factors):
        return None
    (input, *weights), last = problem.factors, block.last(problem)
    rows, width = math.prod(input.shape[:-1]), max(input.shape[-1], problem.result.shape[-1])
    fits = problem.outputs == last.outputs and input.dtype.itemsize == 2 and all(x.vectorizes for x in problem.factors)
    if fits and (tiling := two_layer_tiling(rows, width, block.gated, gpu, choice)):
        return plan_two_layers(input, weights, *_both_graphs(block, problem), tiling)
    first_weights = [block.down.right(weight) for weight in weights[:-1]]
    return plan_matmul(input, first_weights, _first_graph(block, problem), gpu, choice=choice)


def forward(block: Block, problem: Problem, gpu: Gpu, planned: Kernel) -> Forward:
    is_whole = planned.tilings[0].kernel == "two_layers"
    if is_whole:
        first, second = _both_graphs(block, problem)
        inputs, loaded = block.picker([*block.factors, *first.operands]), block.picker(second.operands)
    else:
        inputs, loaded = block.picker(block.factors[:-1]), block.picker(_first_graph(block, problem).operands)

    def launch_block(*operands: Tensor) -> list[Tensor]:
        return planned(inputs(operands), loaded(operands))

    if is_whole:
        return Forward(launch_block, planned.name, hidden_on_chip=True)
    return vendor_blocks.join(block, problem, Forward(launch_block, planned.name), _second_layer(block, problem, gpu))


def backwards(block: Block, problem: Problem, gpu: Gpu, choice: Choice) -> Iterator[Candidate[Backward]]:
    if all(factor.numel for factor in problem.factors):
        name = Name("triton", gradient_kernel=TRITON, passes=TRITON)
        yield Candidate(name, partial(_backward, block, problem, gpu, choice))


def _second_layer(block: Block, problem: Problem, gpu: Gpu) -> Forward:
    """cuBLAS is the faster where it leaves nothing to fuse."""
    last = block.last(problem)
    candidates = vendor_layers.forwards(block.down, last, layers.ONE_PASS)
    by_vendor = next(each for each in candidates if each.name.kernel in (PYTORCH, None)).plan()
    if by_vendor.passes and (ours := layers.kernel(block.down, last, gpu)):
        return layers.forward(block.down, last, ours)
    return by_vendor


def _trace_first(block: Block, problem: Problem) -> Values[Value]:
    """The values inside a kernel that has a product for each branch."""
    operands, results = problem.operands, {}
    for index, (branch, layer) in enumerate(block.branches.items()):
        epilogue = layer.epilogue.select(LINEAR, operands)
        results[branch] = epilogue.trace(operands, product=Product(index))[epilogue.result]
    return block.middle(problem.activation).trace(operands, **results)


def _first_graph(block: Block, problem: Problem) -> EpilogueGraph:
    return forward_graph(_trace_first(block, problem), block.first_outputs(problem))


def _both_graphs(block: Block, problem: Problem) -> tuple[EpilogueGraph, EpilogueGraph]:
    last = block.last(problem)
    first = EpilogueGraph(hidden_layout(problem), [], returns=[_trace_first(block, problem)[HIDDEN]])
    return first, block.down.graph(last, last.written)


def _backward(block: Block, problem: Problem, gpu: Gpu, choice: Choice) -> Backward:
    """The middle is the epilogue of `dy @ down_weight`."""
    middle = block.middle_backward(problem, owns_dy=True)

    @lru_cache(MAX_LAYOUTS)
    def planned(dy: Layout, weight: Layout, *kept: Layout) -> Callable[[Tensor, Tensor, Named], Named]:
        values = {name: pinned(Load(name, layout)) for name, layout in zip(middle.reads, kept)}
        graph = GradientGraph(dict(middle.walk(Product(), values, {})), middle.wanted, hidden_layout(problem))
        matmul = plan_matmul(dy, [weight], graph.graph, gpu, choice=choice)
        return lambda dy, weight, saved: graph.name(matmul((dy, weight), graph.pick(saved)))

    def run(dy: Tensor, weight: Tensor, saved: Named, grads: Named) -> Named:
        layouts = [Layout.of(tensor) for tensor in (dy, weight, *[saved[name] for name in middle.reads])]
        return planned(*layouts)(dy, weight, saved)

    return vendor_blocks.backward(block, problem, layers.ONE_PASS, torch.mm, run)
