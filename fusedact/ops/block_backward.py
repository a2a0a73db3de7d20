"""A block's backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from fusedact.ir import PRODUCT, Epilogue, Values
from fusedact.ir.backward import EpilogueBackward, Named, walk_back
from fusedact.ir.layout import Layout
from fusedact.ir.stage import T
from fusedact.ops.base import Backward
from fusedact.ops.matmul import Matmul, Mm, as_matrix, input_gradient, weight_gradient

INPUT, HIDDEN = "input", "hidden"

# From the second layer's product's gradient, its weight, the saved tensors and the hidden outputs' gradients.
Middle = Callable[[Tensor, Tensor, Named, Named], Named]


class MiddleBackward(EpilogueBackward):
    """Applies the activation's derivative, sums the first biases' gradients and rebuilds the second layer's input."""

    owns_dy = True

    def __init__(
        self,
        epilogue: Epilogue,
        wanted: Mapping[str, Layout],
        reads: Iterable[str],
        branches: Sequence[str],
        biases: Mapping[str, str],
    ) -> None:
        """`branches` are the values that need a gradient. `biases` has the name of the bias in each, if it has one."""
        super().__init__(epilogue, wanted, reads)
        self.branches, self.biases = branches, biases

    def walk(self, dy: T, saved: Mapping[str, T], extra: Mapping[str, T]) -> Iterator[tuple[str, T]]:
        values = Values(self.epilogue, saved)
        gradients = walk_back(values, dy, self.branches, extra)
        del dy  # the walk frees it
        for branch, gradient in gradients:
            yield branch, gradient
            if branch in self.biases:
                yield self.biases[branch], gradient
        if HIDDEN in self.wanted:
            yield HIDDEN, values[HIDDEN]


class BlockKernels(NamedTuple):
    """What a back end brings to a block's backward."""

    epilogue: Backward  # the second layer's
    middle: Middle
    mm: Mm
    addmm: Callable[[Tensor, Tensor, Tensor], Tensor]  # it may overwrite its first argument


def after_matmul(mm: Mm, of_middle: Backward) -> Middle:
    """The middle as a pass of its own, after `dy @ down_weight`."""

    def run(dy: Tensor, weight: Tensor, saved: Named, grads: Named) -> Named:
        if HIDDEN in grads:
            return of_middle(saved, grads | {HIDDEN: input_gradient(mm, dy, weight) + grads[HIDDEN]})
        return of_middle(saved, grads | {HIDDEN: input_gradient(mm, dy, weight)})

    return run


def block_gradients(
    kernels: BlockKernels,
    branches: Mapping[str, Matmul],
    down: Matmul,
    wanted: Mapping[str, Layout],
    kept: Sequence[str],
    saved: Named,
    grads: Named,
) -> Named:
    """`branches` are the first layers whose results need a gradient, and `kept` the saved tensors of hidden size."""
    gradients = kernels.epilogue(saved, grads)
    if PRODUCT not in gradients:
        return gradients
    dy = gradients.pop(PRODUCT)

    def finish_weight(layer: Matmul, dz: Tensor, input: Tensor) -> None:
        gradients[layer.weight] = weight_gradient(kernels.mm, dz, input, wanted[layer.weight].strides[1] == 1)

    middle = {HIDDEN: saved[HIDDEN]} if HIDDEN in saved else {}
    if branches:
        dy = dy.contiguous()  # once, for both of the matmuls that read it
        middle |= kernels.middle(dy, saved[down.weight], saved, grads)
    for name in kept:  # free the hidden-size tensors before the weights' gradients are allocated
        del saved[name]

    if down.weight in wanted:
        finish_weight(down, dy, middle[HIDDEN])
    middle.pop(HIDDEN, None)
    for branch, layer in branches.items():
        if layer.weight in wanted:
            finish_weight(layer, middle[branch], saved[INPUT])
        if INPUT in gradients:
            total = kernels.addmm(as_matrix(gradients[INPUT]), as_matrix(middle[branch]), saved[layer.weight])
            gradients[INPUT] = total.reshape(wanted[INPUT].shape)
        elif INPUT in wanted:
            gradients[INPUT] = input_gradient(kernels.mm, middle[branch], saved[layer.weight])
        middle.pop(branch, None)
    return gradients | middle  # what remains are the gradients of the biases and the activation's tensors
