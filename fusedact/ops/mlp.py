"""mlp and gated_mlp: a block's forward on each route."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from fusedact.backends.vendor.kernels import CUBLASLT, PYTORCH_ONLY, Selectors
from fusedact.ir import LINEAR, Operand, Values
from fusedact.ir.graph import EpilogueGraph, Product, Value
from fusedact.ir.sequence import forward_graph
from fusedact.ops.base import Backward, Forward, Halves, Means, Problem, picker
from fusedact.ops.block import HIDDEN, Block, hidden_layout
from fusedact.ops.block_backward import BlockBackward
from fusedact.ops.gating import GATE, GATED_ACTIVATION, UP
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import RULES, Choice, two_layer_tiling
from fusedact.triton_kernels.matmul.plan import plan_matmul
from fusedact.triton_kernels.matmul.two_layers import plan_two_layers


class Mlp(Block):
    """A forward has two parts. The first goes from the block's operands to `first_outputs`, and `down` is the last."""

    def triton(self, problem: Problem, gpu: Gpu, choice: Choice = RULES) -> Forward:
        if not all(factor.numel for factor in problem.factors):
            return self.library(problem, None)
        if forward := self._in_one_kernel(problem, gpu, choice):
            return forward
        # cuBLAS is the faster where it leaves nothing to fuse.
        last = self.down.library(self.last(problem), gpu, Selectors.always(CUBLASLT))
        last = self.down.triton(self.last(problem), gpu) if last.passes else last
        return self._join(problem, self._first_in_triton(problem, gpu, choice), last)

    def library(self, problem: Problem, gpu: Gpu | None, selectors: Selectors = PYTORCH_ONLY) -> Forward:
        first = (self._gated_by_vendor if self.gated else self._plain_by_vendor)(problem, gpu, selectors)
        return self._join(problem, first, self.down.library(self.last(problem), gpu, selectors.for_second_layer))

    def backward(self, problem: Problem, means: Means) -> Backward:
        return BlockBackward(self, problem, means)

    def _trace_first(self, problem: Problem) -> Values[Value]:
        """The values inside a kernel that has a product for each branch."""
        operands, results = problem.operands, {}
        for index, (branch, layer) in enumerate(self.branches.items()):
            epilogue = layer.epilogue.select(LINEAR, operands)
            results[branch] = epilogue.trace(operands, product=Product(index))[epilogue.result]
        return Values(self.middle(problem.activation), results)

    def _first_in_triton(self, problem: Problem, gpu: Gpu, choice: Choice) -> Forward:
        graph = forward_graph(self._trace_first(problem), self.first_outputs(problem))
        input, *weights, _ = problem.factors
        kernel = plan_matmul(input, list(map(self.down.right, weights)), graph, gpu, tf32=problem.tf32, choice=choice)
        factors, loaded = self.picker(self.factors[:-1]), self.picker(graph.operands)
        return Forward(lambda *operands: kernel(factors(operands), loaded(operands)), kernel.name, kernel.tilings)

    def _plain_by_vendor(self, problem: Problem, gpu: Gpu | None, selectors: Selectors) -> Forward:
        layer = self.branches[GATE]
        own = layer.within(problem, problem.activation)
        if GATE in problem.written:
            own = own.writing(own.epilogue.links[-1].input, own.result)
        forward, pick = layer.library(own, gpu, selectors), self.picker(layer.operands)
        return forward._replace(run=lambda *operands: forward.run(*pick(operands)))

    def _gated_by_vendor(self, problem: Problem, gpu: Gpu | None, selectors: Selectors) -> Forward:
        gate_layer, up_layer, hidden = self.branches[GATE], self.branches[UP], hidden_layout(problem)
        keeps_gate, count = GATE in problem.written, len(self.first_outputs(problem))
        early = gpu is None and not keeps_gate  # on a CPU and without a backward, the vendor can apply the activation
        of_gate = gate_layer.library(
            gate_layer.within(problem, problem.activation if early else LINEAR), gpu, selectors
        )
        of_up = up_layer.library(up_layer.within(problem), gpu, selectors)
        pick_gate, pick_up = self.picker(gate_layer.operands), self.picker(up_layer.operands)
        gating = GATED_ACTIVATION.problem(problem.activation, [hidden] * 2, [False] * 2, problem.device, problem.tf32)
        in_pytorch, kernel = GATED_ACTIVATION.library(gating, None), gpu and GATED_ACTIVATION.kernel(gating)

        def run(*operands: Operand) -> Sequence[Tensor]:
            (gate,), (up,) = of_gate.run(*pick_gate(operands)), of_up.run(*pick_up(operands))
            if early:
                return [gate.mul_(up)]
            (gated,) = kernel((gate, up), (), None if keeps_gate else 0) if kernel else in_pytorch.run(gate, up)
            return (gated, gate, up)[:count]

        return Forward(run, of_gate.description, passes=1)

    def _join(self, problem: Problem, first: Forward, last: Forward) -> Forward:
        first_names, last_names = list(self.first_outputs(problem)), self.last(problem).output_names
        after_hidden = self.picker([name for name in self.down.operands if name != HIDDEN])
        in_order = picker([*first_names, *last_names], problem.output_names)

        def run(*operands: Operand) -> Sequence[Tensor]:
            hidden, *branches = first.run(*operands)
            return in_order((hidden, *branches, *last.run(hidden, *after_hidden(operands))))

        halves = Halves(
            first=lambda *operands: dict(zip(first_names, first.run(*operands))),
            last=lambda hidden, *operands: last.run(hidden, *after_hidden(operands))[0],
        )
        description = f"{first.description}; then {last.description}"
        return Forward(run, description, first.tilings + last.tilings, first.passes, halves=halves)

    def _in_one_kernel(self, problem: Problem, gpu: Gpu, choice: Choice) -> Forward | None:
        """Both layers at once, for a narrow block that keeps nothing of hidden size for backward."""
        (input, *weights), last = problem.factors, self.last(problem)
        if problem.outputs != last.outputs or input.dtype.itemsize != 2:
            return None
        rows, outer = math.prod(input.shape[:-1]), problem.result.shape[-1]
        tiling = two_layer_tiling(rows, max(input.shape[-1], outer), self.gated, gpu, choice)
        if tiling is None or not all(factor.vectorizes for factor in problem.factors):
            return None
        first = EpilogueGraph(hidden_layout(problem), [], returns=[self._trace_first(problem)[HIDDEN]])
        second = self.down.graph(last, last.written)
        kernel = plan_two_layers(input, weights, first, second, tiling)
        inputs, loaded = self.picker([*self.factors, *first.operands]), self.picker(second.operands)
        return Forward(lambda *operands: kernel(inputs(operands), loaded(operands)), kernel.name, kernel.tilings)


MLP = Mlp("mlp", {GATE: ("weight1", "bias1")}, down=("weight2", "bias2"))
GATED_MLP = Mlp(
    "gated_mlp", {GATE: ("gate_weight", "gate_bias"), UP: ("up_weight", "up_bias")}, down=("down_weight", "down_bias")
)
