"""What is declared about one stage of an epilogue."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from fusedact.activations import Activation
from fusedact.ir.graph import Value
from fusedact.ir.layout import Layout

Operand = Tensor | None  # an argument of an op. None is one that the call does without
Factor = Tensor | float | None  # the argument for a stage that `takes_number`

# A stage's formulas are written once. On tensors they are PyTorch ops, and on Values they build a kernel's epilogue.
T = TypeVar("T", Tensor, Value)
T_co = TypeVar("T_co", covariant=True)


class Saved(Protocol[T_co]):
    """What a stage's gradients can read, if the stage said that it `needs` it."""

    @property
    def input(self) -> T_co: ...

    @property
    def output(self) -> T_co: ...

    @property
    def operands(self) -> Sequence[T_co]: ...

    @property
    def operand(self) -> T_co: ...


class Needs(NamedTuple):
    """Which of `Saved` forward must keep."""

    input: bool = False
    output: bool = False
    operand: bool = False


class Stage(ABC):
    """An elementwise function of the running value `z` and of its operands, which broadcast to `z`."""

    name: str
    operands: tuple[str, ...]  # their names. Most stages have one, and are named for it
    passes = 1  # the pointwise kernels that plain PyTorch runs for it

    # An operand has the factors' dtype or is float32, and leaves the result's dtype alone. One that promotes may have
    # any dtype, is never cast by autocast, and widens the result as in PyTorch.
    promotes = False
    # In PyTorch, a float32 operand widens `z`. A run of such stages is rounded once, at its end.
    defers_rounding = False
    # Where backward has this stage's input, it computes the output again, and forward does not keep both.
    recomputed = False
    # The operand may be a Python number. It travels as a scalar tensor on the CPU, and a kernel gets it by value.
    takes_number = False

    def __init__(self, operand: str) -> None:
        self.name, self.operands = operand, (operand,)

    def select(self, activation: Activation, operands: Container[str]) -> Stage | None:
        """The stage as it runs in a call with this activation and these operands, or None if the call skips it."""
        return self if self.name in operands else None

    def is_wanted(self, wanted: Container[str]) -> bool:
        """Whether one of its operands is among those that need a gradient."""
        return any(name in wanted for name in self.operands)

    @abstractmethod
    def forward(self, z: T, *operands: T) -> T: ...

    @abstractmethod
    def in_place(self, z: Tensor, target: Layout | None, *operands: Tensor) -> Tensor:
        """`forward`, overwriting `z`. Where `z` must stay as it is, `target` is the layout of a new tensor."""

    @abstractmethod
    def needs(self, input_gradient: bool, operand_gradient: bool) -> Needs:
        """What these gradients read. At least one of them is asked for."""

    @abstractmethod
    def input_gradient(self, dy: T, saved: Saved[T]) -> T: ...

    @abstractmethod
    def operand_gradient(self, dy: T, saved: Saved[T]) -> T:
        """In the shape of `dy`. The caller sums it over the axes along which the operand was broadcast."""

    def gradients(self, dy: T, saved: Saved[T], wanted: Sequence[str]) -> Iterator[T]:
        """Those of the `wanted` operands, and then the input's, if the caller goes on."""
        if wanted:
            yield self.operand_gradient(dy, saved)
        yield self.input_gradient(dy, saved)

    def result_layout(self, z: Layout, layouts: Mapping[str, Layout]) -> Layout:
        """As everywhere in PyTorch, a scalar tensor does not promote a larger one."""
        if not self.promotes or (z.shape and not layouts[self.name].shape):
            return z
        return z.to(torch.promote_types(z.dtype, layouts[self.name].dtype))


def destination(z: Tensor, target: Layout | None) -> Tensor:
    """The `out` argument for `Stage.in_place`."""
    return z if target is None else target.empty(z.device)
