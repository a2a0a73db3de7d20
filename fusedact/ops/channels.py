"""What layers and norms share: an epilogue whose operands broadcast to the product, where a 1-D one is per channel."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import Tensor

from fusedact.ir import Epilogue
from fusedact.ir.layout import Layout
from fusedact.ops.base import Op, Picker, Problem, Shape

S = TypeVar("S", Tensor, Layout)


class ChannelOp(Op):
    spatial_dims: int = 0  # how many of the output's dimensions follow its channels

    @abstractmethod
    def product_shape(self, *factors: Shape) -> Shape:
        """The shape, or an ArgumentValueError that quotes the factors' shapes."""

    def product_layout(self, epilogue: Epilogue, *factors: Layout) -> Layout:
        return Layout.dense(self.product_shape(*[factor.shape for factor in factors]), factors[0].dtype)

    def aligned(self, operand: S) -> S:
        """An epilogue's operand, so that it broadcasts to the output: a 1-D one is per channel."""
        if not self.spatial_dims or len(operand.shape) != 1:
            return operand
        if isinstance(operand, Tensor):
            return operand.view(operand.shape[0], *[1] * self.spatial_dims)
        return operand.permute(0, *[None] * self.spatial_dims)

    def all_aligned(self, operands: Mapping[str, S]) -> dict[str, S]:
        return {name: self.aligned(operand) for name, operand in operands.items()}

    def aligned_picker(self, problem: Problem, names: Sequence[str]) -> Picker:
        """`picker` for operands that PyTorch's ops will broadcast."""
        pick, layouts = self.picker(names), [problem.operands[name] for name in names]
        if all(self.aligned(layout) == layout for layout in layouts):
            return pick
        return lambda operands: tuple([self.aligned(operand) for operand in pick(operands)])

    def value_layouts(self, epilogue: Epilogue, operands: Mapping[str, Layout]) -> dict[str, Layout]:
        """Those of the product, the result and the values between them."""
        return epilogue.layouts(self.product_layout(epilogue, *[operands[name] for name in self.factors]), operands)

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        output = self.product_shape(*[shapes[name] for name in self.factors])
        for name, shape in shapes.items():
            if name not in self.factors:
                self.check_broadcast(name, shape, output, self.spatial_dims if len(shape) == 1 else 0)


def must_recompute(problem: Problem) -> bool:
    """A user's activation that saves no input has only a Triton derivative. Without Triton, backward needs z again."""
    return problem.activation.definition.gradient is None and problem.activation.saves != "input"
