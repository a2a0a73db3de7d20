"""One rule for each stage that can follow a layer or a norm."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from fusedact.activations import Activation, Definition
from fusedact.activations.expression import TENSORS, Kind, Unfusable, as_activation
from fusedact.ir.layout import Layout
from fusedact.ops.convolution import Convolution
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.capture.operations import mutates
from fusedact.rewrite.patterns.expressions import Found, expressions
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.misses import Miss, MissKind
from fusedact.rewrite.patterns.nodes import (
    FUSED_NORMS,
    is_number,
    is_upstream,
    norm_arguments,
    only_user,
    operation,
    stands_for_number,
    users,
    uses_fixed_statistics,
)
from fusedact.rewrite.patterns.norm import Statistics, arithmetic_batch_norm
from fusedact.rewrite.patterns.parts import Draft, Part, is_dense
from fusedact.rewrite.patterns.spelling import Spelling, spellings

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max

# A GPU's autocast runs these in float32, unless they work in place. It leaves `r * r` as it is.
_WIDENED_BY_AUTOCAST = {"pow", "square", "relu_squared", "softplus", "rsqrt", "reciprocal"}
_WIDENED_BY_AUTOCAST |= {"exp", "expm1", "log", "log1p", "tan", "asin", "acos", "sinh", "cosh"}


class FoldedNormPart(Part):
    """BatchNorm with fixed statistics, which becomes the layer's scale and bias."""

    stage = "norm"

    def __init__(self, node: Node) -> None:
        given = norm_arguments(node)
        super().__init__([node], **{f"{self.stage}.{name}": given[name] for name in Statistics._fields})
        self.is_arithmetic = node.target is arithmetic_batch_norm

    def __str__(self) -> str:
        return "batch_norm"

    @classmethod
    def find(cls, z: Node) -> Iterator[Part | Miss]:
        for user in users(z):
            if uses_fixed_statistics(user) and norm_arguments(user)["input"] is z:
                yield cls(user)

    def bind(self, draft: Draft, *values: Any) -> bool:
        draft.operands[self.stage] = statistics = Statistics(*values)
        kinds, shape = {(tensor.shape, tensor.dtype) for tensor in statistics.tensors}, (draft.channels(),)
        # PyTorch's norm takes float32 beside any input. Arithmetic would promote the result.
        fits = kinds == {(shape, draft.dtype)} or (kinds == {(shape, torch.float32)} and not self.is_arithmetic)
        return fits and not _gives_transposed_series(draft)


def _gives_transposed_series(draft: Draft) -> bool:
    """A 1-D convolution can put its channels last. PyTorch's norm would then give a contiguous result."""
    layer, input, weight = draft.layer, draft.operands["input"], draft.operands["weight"]
    if not isinstance(layer, Convolution) or layer.spatial_dims != 1:
        return False
    return layer.is_channels_last(input.device, Layout.shaped_like(input), Layout.shaped_like(weight))


class OutputNormPart(FoldedNormPart):
    """The same after the activation, where it becomes `output_scale` and `output_residual`."""

    stage, follows, ends_chain = "output_norm", "activation", True

    def bind(self, draft: Draft, *values: Any) -> bool:
        """An operand can give its own order of the axes to the running value, which PyTorch's norm would undo."""
        operands = [each for each in map(draft.operands.get, ("scale", "residual")) if isinstance(each, Tensor)]
        return all(map(_has_memory_format, operands)) and super().bind(draft, *values)


class _BinaryPart(Part):
    """Arithmetic between the running value and one operand."""

    keeps_shape = False

    def __init__(self, node: Node, operand: Argument) -> None:
        super().__init__([node], **{self.stage: operand})
        self.in_place = mutates(node)
        self.finishes = isinstance(operand, Node) and node.args[0] is operand  # the first operand sets the layout

    def result_dtype(self, dtype: torch.dtype, operand: Tensor) -> torch.dtype:
        if self.in_place:
            return operand.dtype if self.finishes else dtype
        return torch.promote_types(dtype, operand.dtype) if operand.dim() else dtype

    def finish(self, output: Tensor, *values: Any) -> Tensor:
        (operand,) = values
        if self.in_place and self.finishes and operand.shape != output.shape:
            return operand.add_(output)  # PyTorch's own error: a sum in place cannot enlarge its target
        if not isinstance(operand, Tensor) or operand.stride() == output.stride() or _same_order(operand, output):
            return output
        return (operand.detach() + output.detach()).copy_(output)

    def outline(self, z: Tensor, *values: Any) -> Tensor:
        (operand,) = values
        if not isinstance(operand, Tensor):
            return z
        z, _ = torch.broadcast_tensors(z, operand.detach())
        return z.new_empty((), dtype=self.result_dtype(z.dtype, operand)).expand(z.shape)


def _same_order(operand: Tensor, output: Tensor) -> bool:
    """Whether the axes along which the operand is not broadcast lie in memory as the output's do."""
    axes = zip(operand.shape, operand.stride(), output.stride()[-operand.dim() :])
    strides = [(own, other) for size, own, other in axes if size != 1 and own != 0]
    return all(bool(a < c) == bool(b < d) for (a, b), (c, d) in itertools.combinations(strides, 2))


def _applied(z: Node, *names: str) -> Iterator[tuple[Node, Argument]]:
    """The only user of `z` and its other operand, if it is one of these binary operations."""
    node = only_user(z)
    if node is not None and operation(node) in names and not node.kwargs and len(node.args) == 2:
        yield from ((node, operand) for operand in node.args if operand is not z)


class ScalePart(_BinaryPart):
    """A multiplication by a number or a tensor, or a division by a number."""

    stage = "scale"
    needs: ClassVar[tuple[str, ...]] = ("activation",)

    def __init__(self, node: Node, operand: Argument) -> None:
        super().__init__(node, operand)
        self._divides = operation(node) == "div"

    @classmethod
    def find(cls, z: Node) -> Iterator[Part | Miss]:
        for node, factor in _applied(z, "mul", "div"):
            if node.args[0] is not z and (mutates(node) or operation(node) == "div"):
                continue
            if operation(node) == "div":
                if stands_for_number(factor) and factor != 0:
                    yield cls(node, factor)
            # In squeeze-and-excitation, it is `z` that scales the larger tensor from which it was computed.
            elif stands_for_number(factor) or (isinstance(factor, Node) and not is_upstream(factor, z)):
                yield cls(node, factor)

    def bind(self, draft: Draft, *values: Any) -> bool:
        (factor,) = values
        if self._divides:
            factor = 1 / factor
        if is_number(factor):
            if not abs(factor) <= _LARGEST_FLOAT32:  # `0 / 1e-40` is 0, but in float32 `0 * 1e40` is NaN
                return False
        elif (factor := draft.aligned(factor)) is not None and factor.dtype in (draft.input_dtype, torch.float32):
            draft.dtype = self.result_dtype(draft.dtype, factor)
        else:
            return False
        earlier = draft.operands.get(self.stage)
        draft.operands[self.stage] = factor if earlier is None else earlier * factor
        return draft.dtype.is_floating_point


class OutputScalePart(ScalePart):
    stage, needs, ends_chain = "output_scale", (), True


class ResidualPart(_BinaryPart):
    """A sum with another tensor."""

    stage = "residual"

    @classmethod
    def find(cls, z: Node) -> Iterator[Part | Miss]:
        for node, addend in _applied(z, "add"):
            if isinstance(addend, Node) and not stands_for_number(addend):
                shared = mutates(node) and node.args[0] is addend and not _is_private(addend)
                yield Miss(MissKind.SHARED_SUM, node) if shared else cls(node, addend)

    def bind(self, draft: Draft, *values: Any) -> bool:
        residual = draft.operands[self.stage] = draft.aligned(*values)
        if residual is None or residual.dim() == 0:
            return False
        if self.finishes and not draft.channels_first and not _is_row_major(residual):
            return False  # to copy a matmul's result into the residual's layout would cost more than the sum
        draft.dtype = self.result_dtype(draft.dtype, residual)
        draft.fused_dtype = torch.promote_types(draft.fused_dtype, residual.dtype)
        return True


def _is_row_major(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size != 1 and stride != 0]
    return all(bool(outer >= inner) for outer, inner in itertools.pairwise(strides))


def _has_memory_format(tensor: Tensor) -> bool:
    return _is_row_major(tensor) or (tensor.dim() > 3 and _is_row_major(tensor.movedim(1, -1)))


def _is_private(node: Node) -> bool:
    """Whether the node makes a new tensor that only one other node sees."""
    return only_user(node) is not None and (LayerNode.at(node) is not None or operation(node) in FUSED_NORMS)


class OutputResidualPart(ResidualPart):
    stage, ends_chain = "output_residual", True


class ActivationPart(Part):
    """An activation, as one call or as arithmetic."""

    stage = "activation"

    def __init__(self, spelling: Spelling) -> None:
        slope = {} if spelling.prelu_weight is None else {"prelu_weight": spelling.prelu_weight}
        super().__init__(spelling.nodes, **slope)
        self.activation = spelling.activation
        self._may_widen = not _WIDENED_BY_AUTOCAST.isdisjoint([self.activation.name, *map(operation, self.nodes)])

    def __str__(self) -> str:
        return str(self.activation)

    @classmethod
    def find(cls, z: Node) -> Iterator[Part | Miss]:
        yield from map(cls, spellings(z))
        yield from map(ExpressionPart, expressions(z))

    def bind(self, draft: Draft, *values: Any) -> bool:
        draft.operands["activation"] = self.activation
        input = draft.operands["input"]
        if self._may_widen and draft.dtype.itemsize < 4 and not input.is_cpu and autocast_dtype(input) is not None:
            return False  # the result's dtype depends on the spelling
        return all(self._bind_slope(draft, slope) for slope in values) if values else True

    @staticmethod
    def _bind_slope(draft: Draft, slope: Tensor) -> bool:
        draft.operands["prelu_weight"] = slope
        # Autocast narrows PReLU's input, as it does a layer's. Without it, PReLU takes one dtype.
        dtype = autocast_dtype(draft.operands["input"]) or slope.dtype
        if slope.dim() > 1 or not dtype == draft.dtype == draft.input_dtype:
            return False
        return slope.numel() == 1 or (draft.channels_first if draft.layer is None else draft.channels() is not None)


class ExpressionPart(ActivationPart):
    """Any other elementwise expression. Its kernels depend on the dtypes, so `bind` makes the call's activation."""

    keeps_shape = False

    def __init__(self, found: Found, spelled: Activation | None = None) -> None:
        """`spelled` is the built-in activation that it equals."""
        Part.__init__(self, found.nodes, **dict(zip(TENSORS, found.tensors)))
        self._expression, self._spelled = found.expression, spelled
        self._changing = list(map(stands_for_number, found.tensors))
        self.activation = spelled or Activation(Definition("expression", found.expression.evaluate), ())  # for reports

    def __str__(self) -> str:
        operations = dict.fromkeys(term.operation for term in self._expression.terms)
        return str(self._spelled or f"expression({', '.join(operations)})")

    def bind(self, draft: Draft, *values: Any, in_block: bool = False) -> bool:
        input, tensors = draft.operands["input"], []
        for value, changes in zip(values, self._changing):
            if changes and type(value) is float and abs(value) <= _LARGEST_FLOAT32:
                value = torch.full((), value, dtype=torch.float32, device=input.device)
            elif not is_dense(value) or not _leaves_order(value, draft):
                return False
            tensors.append(value)
        is_trained = any(isinstance(each, Tensor) and each.requires_grad for each in draft.operands.values())
        z = Kind(draft.dtype, draft.rank == 0, is_trained and torch.is_grad_enabled())
        try:
            activation = as_activation(self._expression, tensors, z, input.device, in_block=in_block)
        except Unfusable:
            return False
        if draft.dtype != draft.fused_dtype:
            return False
        definition = activation.definition
        is_same = not definition.widens and (definition.keeps_input or not z.requires_grad)
        draft.operands["activation"] = self._spelled if self._spelled and is_same else activation
        if definition.widens:
            draft.dtype = draft.fused_dtype = torch.float32
        return True

    def bind_in_head(self, draft: Draft, *, in_block: bool) -> bool:
        """`bind`, where its arguments are among those of the chain's head."""
        return self.bind(draft, *[draft.operands.pop(name) for name in self.arguments], in_block=in_block)

    def outline(self, z: Tensor, *values: Any) -> Tensor:
        return z.expand(torch.broadcast_shapes(z.shape, *[each.shape for each in values if isinstance(each, Tensor)]))


def _leaves_order(operand: Tensor, draft: Draft) -> bool:
    """Whether the result surely lies in memory as `z` does. An operand with two long axes has a say in that."""
    is_row_major = not draft.channels_first and operand.is_contiguous() and draft.operands["input"].is_contiguous()
    return is_row_major or len([size for size in operand.shape if size != 1]) < 2


class PermutePart(Part):
    """A change of the axes' order, as between ConvNeXt's MLP and its layer scale. Later operands are permuted back."""

    stage, needs, ends_chain = "permute", ("output_scale", "output_residual"), True
    keeps_shape, finishes = False, True

    def __init__(self, node: Node, axes: list[int]) -> None:
        super().__init__([node])
        self.axes = axes

    @classmethod
    def find(cls, z: Node) -> Iterator[Part | Miss]:
        node = only_user(z)
        if node is not None and operation(node) == "permute" and not node.kwargs and len(node.args) > 1:
            _, first, *rest = node.args
            given = [*first, *rest] if isinstance(first, (tuple, list)) else [first, *rest]
            axes = [axis % len(given) for axis in given if type(axis) is int and -len(given) <= axis < len(given)]
            if sorted(axes) == list(range(len(given))):
                yield cls(node, axes)

    def bind(self, draft: Draft, *values: Any) -> bool:
        draft.axes = self.axes
        return len(self.axes) == draft.rank

    def finish(self, output: Tensor, *values: Any) -> Tensor:
        return output.permute(self.axes)

    def outline(self, z: Tensor, *values: Any) -> Tensor:
        return z.permute(self.axes)


# A chain takes any of these, in this order. A rule that is listed again can apply again: layer scale, then drop-path.
PART_ORDER: tuple[type[Part], ...] = (
    FoldedNormPart,
    ScalePart,
    ResidualPart,
    ActivationPart,
    OutputScalePart,
    PermutePart,
    OutputScalePart,
    OutputScalePart,
    OutputScalePart,
    OutputResidualPart,
    OutputNormPart,
)
