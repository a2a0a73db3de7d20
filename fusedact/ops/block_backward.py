"""A block's backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from fusedact.ir import PRODUCT, RESULT, Values
from fusedact.ir.backward import MAX_LAYOUTS, GradientGraph, Named, summed, walk_back
from fusedact.ir.graph import Load, Product, Value, pinned
from fusedact.ir.layout import Layout
from fusedact.ir.stage import T
from fusedact.ops.base import Means, Problem
from fusedact.ops.block import HIDDEN, INPUT, Block, Projection, hidden_layout
from fusedact.ops.gating import GATE, UP
from fusedact.ops.matmul import as_matrix, input_gradient, weight_gradient
from fusedact.triton_kernels.common.pointwise import plan_pointwise
from fusedact.triton_kernels.matmul.plan import plan_matmul


class BlockBackward:
    """The second layer's epilogue comes first, then the middle, and then the gradients of the weights and the input.

    The middle is one epilogue. It applies the activation's derivative, sums the first biases' gradients and rebuilds
    the second layer's input. It is a pass after `dy @ down_weight`, or on the Triton route, may be part of that matmul.
    """

    def __init__(self, block: Block, problem: Problem, means: Means) -> None:
        self.block, self.problem, self.means, self.wanted = block, problem, means, problem.wanted
        self.last = block.down.epilogue_backward(block.last(problem))
        self.middle = block.middle(problem.activation, owns_gradient=means.route != "unfused")
        self.branches = block.trained_branches(self.wanted)
        self.kept = [name for name in (GATE, UP, HIDDEN) if name in problem.written]
        self.middle_results = self._middle_results()
        layers = [*block.branches.values(), block.down]
        self.mm = {layer: layer.gradient_matmul(layer.within(problem), means) for layer in layers}
        self._planned_middle = lru_cache(MAX_LAYOUTS)(self._plan_middle)

    def _middle_results(self) -> dict[str, Layout]:
        """GATE and UP stand for those values' gradients, and HIDDEN for the rebuilt value."""
        layers, wanted = self.block.branches, self.wanted
        multiplied = [branch for branch in layers if INPUT in wanted or layers[branch].weight in wanted]
        rebuilt = [HIDDEN] if self.block.down.weight in wanted and HIDDEN not in self.kept else []
        whole = [name for name in (GATE, HIDDEN, UP) if name in (*multiplied, *rebuilt)]
        biases = {layer.bias: wanted[layer.bias] for layer in layers.values() if layer.bias in wanted}
        return dict.fromkeys(whole, hidden_layout(self.problem)) | biases

    def __call__(self, saved: Named, grads: Named) -> Named:
        block, gpu = self.block, self.means.gpu
        if gpu is None:
            gradients = self.last.in_pytorch(grads[RESULT], saved, extra=grads)
        else:
            gradients = self.last.in_triton(grads[RESULT], saved)
        if PRODUCT not in gradients:
            return gradients
        dy = gradients.pop(PRODUCT)

        def finish_weight(layer: Projection, dz: Tensor, input: Tensor) -> None:
            row_major = self.wanted[layer.weight].strides[1] == 1
            gradients[layer.weight] = weight_gradient(self.mm[layer], dz, input, row_major)

        middle = {HIDDEN: saved[HIDDEN]} if HIDDEN in saved else {}
        if self.branches:
            dy = dy.contiguous()  # once, for both of the matmuls that read it
            weight = saved[block.down.weight]
            if gpu is None or not weight.numel():
                middle |= self._middle_in_pytorch(dy, weight, saved, grads)
            else:
                layouts = [Layout.of(tensor) for tensor in (dy, weight, *[saved[name] for name in self.kept])]
                middle |= self._planned_middle(*layouts)(dy, weight, saved)
        for name in self.kept:  # free the hidden-size tensors before the weights' gradients are allocated
            del saved[name]

        if block.down.weight in self.wanted:
            finish_weight(block.down, dy, middle[HIDDEN])
        middle.pop(HIDDEN, None)
        for branch, layer in block.branches.items():
            if layer.weight in self.wanted:
                finish_weight(layer, middle[branch], saved[INPUT])
            if INPUT in self.wanted:
                gradients[INPUT] = self._add_input_gradient(layer, gradients.get(INPUT), middle[branch], saved)
            middle.pop(branch, None)
        return gradients | middle  # what remains are the biases' gradients

    def _add_input_gradient(self, layer: Projection, earlier: Tensor | None, dz: Tensor, saved: Named) -> Tensor:
        weight = saved[layer.weight]
        if earlier is None:
            return input_gradient(self.mm[layer], dz, weight)
        total = as_matrix(earlier)
        total = torch.addmm(total, as_matrix(dz), weight, out=None if self.means.route == "unfused" else total)
        return total.reshape(earlier.shape)

    def _walk_middle(self, d_hidden: T, kept: Mapping[str, T], extra: Mapping[str, T]) -> Iterator[tuple[str, T]]:
        values = Values(self.middle, kept)
        gradients = walk_back(values, d_hidden, self.branches, extra)
        del d_hidden  # the walk frees it
        for branch, gradient in gradients:
            yield branch, gradient
            yield self.block.branches[branch].bias, gradient
        if HIDDEN in self.middle_results:
            yield HIDDEN, values[HIDDEN]

    def _middle_in_pytorch(self, dy: Tensor, weight: Tensor, saved: Named, grads: Named) -> Named:
        d_hidden = input_gradient(self.mm[self.block.down], dy, weight)
        gradients = self._walk_middle(d_hidden + grads[HIDDEN] if HIDDEN in grads else d_hidden, saved, grads)
        del d_hidden
        return summed(gradients, self.middle_results)

    def _plan_middle(self, dy: Layout, weight: Layout, *kept: Layout) -> Callable[[Tensor, Tensor, Named], Named]:
        means, hidden = self.means, hidden_layout(self.problem)
        gpu, choice, mm = means.gpu, means.choice, self.mm[self.block.down]
        in_matmul = means.route == "triton" and (
            choice.kernel is not None or hidden.numel <= means.largest_matmul_epilogue
        )
        loads = map(Load, self.kept, kept)
        values: dict[str, Value] = {load.name: pinned(load) if in_matmul else load for load in loads}
        gradients = dict(self._walk_middle(Product(), values, {}))
        planned = GradientGraph(gradients, self.middle_results, hidden, stored=[GATE, UP, HIDDEN])
        if gpu is not None and in_matmul:
            matmul = plan_matmul(dy, [weight], planned.graph, gpu, tf32=self.problem.tf32, choice=choice)
            return lambda dy, weight, saved: planned.name(matmul((dy, weight), planned.pick(saved)))

        one_pass, overwrite = plan_pointwise([hidden], planned.graph), 0 if GATE in self.middle_results else None
        return lambda dy, weight, saved: planned.name(
            one_pass((input_gradient(mm, dy, weight),), planned.pick(saved), overwrite)
        )
