"""The step that a back end supplies for a cross-entropy: from rows of a product to their losses and their gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from fusedact.ir.backward import Named
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import Epilogue


class RowTask(NamedTuple):
    """What is the same in every call of one step."""

    epilogue: Epilogue  # from `z` to the logits, in float32. An operand is one value, or one for each class
    wanted: Mapping[str, Layout]  # the epilogue's operands that need a gradient, each in float32
    ignore_index: int
    label_smoothing: float


class Rows(NamedTuple):
    """The tensors of one call. All but `z` are contiguous, and all but `z` and `target` are float32."""

    z: Tensor  # (rows, classes)
    target: Tensor  # (rows,). A label may be any int64, so a step must never read at an unchecked one
    statistics: Tensor  # (rows, 2): the largest logit, and the log of the sum of exp(logit - largest)
    losses: Tensor | None  # (rows,). Written with the statistics, and 0 if ignored. With None, those are read
    upstream: Tensor | None = None  # (rows,): the losses' gradients, 0 if ignored. With None, there is no gradient
    overwrites: bool = False  # the gradient of `z` takes its place


# From the rows and the epilogue's operands to the gradients: of `z`, under the epilogue's source, and the wanted ones.
RowStep = Callable[[Rows, Mapping[str, Tensor]], Named]
RowPlanner = Callable[[RowTask], RowStep]
