"""A stand-in for a value that fusion removes, for the code that asks about its shape, dtype or device.

Drop-path is such code: it draws a mask in the shape and dtype of a layer's result, and then multiplies the two.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor

from fusedact.errors import ArgumentError
from fusedact.rewrite.capture.codegen import compile_nodes
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import fused_layer
from fusedact.rewrite.patterns.parts import is_dense
from fusedact.rewrite.patterns.step import PLAIN, Step, StepValues, compute_dtype, parts_with_positions


class Outline:
    """From the values of `Step.arguments` to a tensor like the chain's result, which takes one element of memory."""

    __name__ = "outline"

    def __init__(self, chain: Chain) -> None:
        last, operands = chain.layers[-1], list(chain.operands.values())
        self._op, self._geometry, self._transposed = last.op, last.geometry, last.transposed
        self._input, self._weight = operands.index(chain.input), operands.index(last.weight)
        self._parts = parts_with_positions(chain)
        self._original = compile_nodes(Step.arguments(chain), chain.nodes)

    def __call__(self, *values: Any) -> Tensor:
        if PLAIN.issuperset(map(type, values)):
            with contextlib.suppress(ArgumentError):
                if (outline := self._outline(values)) is not None:
                    return outline
        return self._original(values)  # the value itself, or PyTorch's own error

    def _outline(self, values: StepValues) -> Tensor | None:
        input, weight = values[self._input], values[self._weight]
        if not (is_dense(input) and is_dense(weight) and input.is_floating_point()):
            return None
        if self._op != "linear":
            shape = fused_layer(self._op, self._geometry).product_shape(input.shape, weight.shape)
        elif weight.dim() == 2:  # in a block, the input is that of the first layer and the weight that of the last
            shape = (*input.shape[:-1], weight.size(int(self._transposed)))
        else:
            return None
        z = input.new_empty((), dtype=compute_dtype(input)).expand(shape)
        for part, position in self._parts:
            z = part.outline(z, *values[position])
        return z
