"""What a rule declares about one stage of a chain, and the call that the stages fill in at run time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from fusedact.ops.layer import Layer
from fusedact.rewrite.patterns.misses import Miss

Operands = dict[str, Any]  # a fused op's arguments by name: tensors, numbers, the activation and a norm's statistics


def is_dense(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_nested and value.layout is torch.strided


@dataclass(slots=True)
class Draft:
    """A call of a fused op, as far as its stages have been bound."""

    operands: Operands
    input_dtype: torch.dtype  # after autocast
    dtype: torch.dtype  # of the running value in the original code
    fused_dtype: torch.dtype  # of the running value in the fused op. The two must agree in the end
    rank: int
    channels_first: bool = False  # the op takes a 1-D operand as per channel
    layer: Layer | None = None
    axes: Sequence[int] | None = None  # how the original code has permuted the running value

    def channels(self) -> int | None:
        """How many outputs the layer has, if they lie along dimension 1, where BatchNorm and PReLU work."""
        input, weight = self.operands["input"], self.operands["weight"]
        if self.layer is None or not input.dim() == weight.dim() == self.layer.spatial_dims + 2:
            return None
        return self.layer.channels(input, weight)

    def aligned(self, operand: object) -> Tensor | None:
        """A view that the op broadcasts as the original code broadcast `operand`, if there is one."""
        if not is_dense(operand):
            return None
        if self.axes is None:
            return operand[None] if self.channels_first and operand.dim() == 1 else operand
        if operand.dim() > self.rank:
            return None
        padded = operand[(None,) * (self.rank - operand.dim())] if operand.dim() < self.rank else operand
        return padded.permute([self.axes.index(axis) for axis in range(self.rank)]) if operand.dim() else operand


class Part(ABC):
    """The nodes that compute one stage. Each subclass is a rule: it finds the stage, and hands it to the fused op.

    A graph need not know shapes or dtypes. So `find` looks at the nodes, and `bind` checks the values of `arguments`
    in each call. The nodes are gone by then, so whatever `bind` must know of them is read in the constructor.
    """

    stage: ClassVar[str]
    follows: ClassVar[str | None] = None  # the stage that must come right before it
    needs: ClassVar[tuple[str, ...]] = ()  # it is of use only if one of these stages comes later
    ends_chain: ClassVar[bool] = False  # it is one of the stages that come after the activation
    keeps_shape: ClassVar[bool] = True
    finishes = False  # `finish` may change the result

    def __init__(self, nodes: Sequence[Node], **arguments: Argument) -> None:
        self.nodes, self.arguments = tuple(nodes), arguments

    def __str__(self) -> str:
        """Its name in a chain's pattern."""
        return self.stage

    @classmethod
    @abstractmethod
    def find(cls, z: Node) -> Iterator[Part | Miss]:
        """Each way in which the graph applies this stage to `z`, the best first."""

    @abstractmethod
    def bind(self, draft: Draft, *values: Any) -> bool:
        """Add the stage to the call. Return False where the fused op would mean something else."""

    def finish(self, output: Tensor, *values: Any) -> Tensor:
        """Give the fused op's result the axes and strides that the original code gave it."""
        return output

    def outline(self, z: Tensor, *values: Any) -> Tensor:
        """A tensor with the shape and dtype that the stage makes of those of `z`. Neither has any values."""
        return z
