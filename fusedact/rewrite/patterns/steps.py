"""The step for each kind of chain, and how it takes the chain's place in the graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.fx import Node

from fusedact import compat, functional
from fusedact.compat import is_plain
from fusedact.dispatch import dispatch
from fusedact.errors import ArgumentValueError
from fusedact.ops.convolution import Convolution
from fusedact.ops.layer import Layer
from fusedact.policy.chains import already_in_place, no_faster_convolution, too_small_to_fold
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.capture.operations import mutates
from fusedact.rewrite.patterns.blocks import BLOCK_OPERANDS
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import fused_layer
from fusedact.rewrite.patterns.lora_step import LORA_OPS, LoraStep
from fusedact.rewrite.patterns.loss import LossStep
from fusedact.rewrite.patterns.norm import fold
from fusedact.rewrite.patterns.outline import Outline
from fusedact.rewrite.patterns.parts import Draft, Operands, Part
from fusedact.rewrite.patterns.rms_norm import RMSNormStep
from fusedact.rewrite.patterns.rules import ExpressionPart, FoldedNormPart
from fusedact.rewrite.patterns.step import Attempt, Step, StepValues, compute_dtype, observer

__all__ = ["LayerStep", "Step", "observer", "step_for", "substitute"]


class LayerStep(Step):
    """A linear layer, matmul or convolution with its epilogue."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        (layer,) = chain.layers
        self.geometry, self.transposed, self._accepts = layer.geometry, layer.transposed, layer.accepts
        self._outputs_axis = int(layer.transposed or chain.op == "matmul" or "transpose" in chain.op)  # of the weight
        # A norm written as arithmetic computes its scale and shift in eager too, so folding it costs nothing more.
        norms = [part for part in chain.parts if isinstance(part, FoldedNormPart)]
        folded: list[Part] = [part for part in norms if not part.is_arithmetic]
        folded += [part for part in chain.parts if part.stage == "scale" and layer.bias is not None]
        self._folds = bool(folded)
        self._without_folds = [each for each in self._attempts if not any(part in folded for part, _ in each.parts)]

    @functools.cached_property
    def layer(self) -> Layer:
        """Made in the first call, where a geometry that is in error falls back to PyTorch's own message."""
        return fused_layer(self.op, self.geometry)

    def worthwhile(self, values: StepValues) -> Sequence[Attempt]:
        attempts = super().worthwhile(values)
        if not (attempts and self._folds):
            return attempts
        if reason := too_small_to_fold(values[0], self.growth(values)):
            return self._without_folds or self.decline(reason)
        return attempts

    def _growth(self, input: Tensor, weight: Tensor) -> float:
        growth = weight.shape[self._outputs_axis] / input.shape[1 if self.geometry else -1]
        if not isinstance(self.layer, Convolution):
            return growth
        strides = math.prod(self.layer.geometry.stride)
        return growth * strides if "transpose" in self.op else growth / strides

    def draft(self, operands: Operands) -> Draft | None:
        input, weight, bias, layer = operands["input"], operands["weight"], operands["bias"], self.layer
        if not self._accepts(input, weight, bias):
            return None
        if self.geometry and bias is not None and bias.shape != (layer.channels(input, weight),):
            return None  # the fused op would broadcast it
        if self.transposed:
            operands["weight"] = weight.t()
        rank = len(layer.product_shape(input.shape, weight.shape)) if self.op == "matmul" else input.dim()
        dtype = compute_dtype(input)
        return Draft(operands, dtype, dtype, dtype, rank, layer.spatial_dims > 0, layer)

    def call(self, operands: Operands) -> Tensor:
        if self._folds or "norm" in operands or "output_norm" in operands:
            operands = self.folded(operands)
        weight_name = self.layer.factors[-1]  # matmul calls it "other"
        operands[weight_name] = operands["weight"]
        return dispatch(self.layer, operands.get("activation"), tuple(map(operands.get, self.layer.operands)))

    def folded(self, operands: Operands) -> Operands:
        """The operands as the op takes them: it knows no norms, and it scales the product before it adds the bias."""
        operands, factor = dict(operands), operands.get("scale")
        scale, bias = fold(operands["bias"], *operands.pop("norm")) if "norm" in operands else (None, operands["bias"])
        if factor is not None:
            if bias is not None and not _distributes(factor, compute_dtype(operands["input"])):
                raise ArgumentValueError("the scale cannot be applied to the product and the bias separately")
            align = self.layer.aligned if isinstance(factor, Tensor) and factor.dim() else lambda operand: operand
            scale = factor if scale is None else align(scale) * factor
            bias = None if bias is None else align(bias.float() if bias.element_size() < 4 else bias) * factor
        if "output_norm" in operands:
            gain, shift = fold(None, *operands.pop("output_norm"))
            # A float32 output_residual would widen the result.
            operands |= {"output_scale": gain, "output_residual": shift.to(compute_dtype(operands["input"]))}
        return operands | {"scale": scale, "bias": bias}


class BareConvolutionStep(LayerStep):
    """A depthwise or 1x1 convolution with nothing to fuse, as before a BatchNorm that trains."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        (layer,) = chain.layers
        self._stride = layer.own_kernel_stride or 1

    def worthwhile(self, values: StepValues) -> Sequence[Attempt]:
        input, weight = values[:2]
        reason = no_faster_convolution(input, weight, self._stride)
        return self.decline(reason) if reason else self._attempts


def _distributes(factor: Tensor | float, dtype: torch.dtype) -> bool:
    """Whether `z * factor + bias * factor` surely equals `(z + bias) * factor`. Where they overflow, it may be NaN."""
    limit = math.sqrt(torch.finfo(dtype).max) if dtype.is_floating_point else 0
    if not isinstance(factor, Tensor):
        return abs(factor) <= limit
    if not (factor.is_cpu and is_plain(factor)):  # reading it would wait for the GPU, or break a compiled graph
        return False
    with compat.modes_disabled():
        return bool((factor.detach().abs() <= limit).all())


class BlockStep(Step):
    """An MLP or a gated MLP."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        self._function = getattr(functional, chain.op)
        self._layers, self._middle = list(zip(BLOCK_OPERANDS[chain.op], chain.layers)), chain.middle
        self._outputs_axis = int(chain.layers[0].transposed)

    def _growth(self, input: Tensor, weight: Tensor) -> float:
        return weight.shape[self._outputs_axis] / input.shape[-1]

    def draft(self, operands: Operands) -> Draft | None:
        for (weight, bias), layer in self._layers:
            if not layer.accepts(operands["input"], operands[weight], operands[bias]):
                return None
            if layer.transposed:
                operands[weight] = operands[weight].t()
        dtype = compute_dtype(operands["input"])
        draft = Draft(operands, dtype, dtype, dtype, operands["input"].dim())
        if isinstance(self._middle, ExpressionPart):
            return draft if self._middle.bind_in_head(draft, in_block=True) else None
        operands["activation"] = self.activation
        return draft

    def call(self, operands: Operands) -> Tensor:
        if "output_residual" in operands:  # a block has one residual, which comes last
            operands["residual"] = operands.pop("output_residual")
        return self._function(**operands)


class GateStep(Step):
    """`activation(gate) * up`."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        self._middle = chain.middle

    def draft(self, operands: Operands) -> Draft | None:
        gate = operands["input"]
        draft = Draft(operands, gate.dtype, gate.dtype, gate.dtype, gate.dim())
        return draft if self._middle is not None and self._middle.bind(draft) else None

    def call(self, operands: Operands) -> Tensor:
        return functional.gated_activation(operands["input"], operands["up"], activation=self.activation)


class PassStep(Step):
    """An expression that follows no layer."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        self._middle = cast(ExpressionPart, chain.middle)

    def draft(self, operands: Operands) -> Draft | None:
        input = operands["input"]
        draft = Draft(operands, input.dtype, input.dtype, input.dtype, input.dim())
        return draft if self._middle.bind_in_head(draft, in_block=False) else None

    def call(self, operands: Operands) -> Tensor:
        return functional.apply_activation(operands["input"], operands["activation"])


class NormStep(Step):
    """A CPU runs PyTorch's norm and then the other stages in place. A model that does the same has no time to gain."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        self._is_in_place = all(map(mutates, chain.nodes[1:]))
        self._may_keep_less = self.activation is not None and self.activation.saves == "input"

    def worthwhile(self, values: StepValues) -> Sequence[Attempt]:
        attempts = super().worthwhile(values)
        keeps_less = self._may_keep_less and torch.is_grad_enabled()
        if attempts and self._is_in_place and (reason := already_in_place(values[0], keeps_less)):
            return self.decline(reason)
        return attempts


class BatchNormStep(NormStep):
    """BatchNorm that is not folded into a layer: it trains, or follows none."""

    def draft(self, operands: Operands) -> Draft | None:
        input = operands["input"]
        return Draft(operands, input.dtype, input.dtype, input.dtype, input.dim(), channels_first=True)

    def call(self, operands: Operands) -> Tensor:
        return functional.batch_norm(**operands)


class GroupNormStep(NormStep):
    """Off the CPU and under autocast, PyTorch's GroupNorm has a float32 result."""

    def draft(self, operands: Operands) -> Draft | None:
        input = operands["input"]
        widens = not input.is_cpu and autocast_dtype(input) is not None
        parameters = [operands[name] for name in ("weight", "bias") if isinstance(operands[name], Tensor)]
        if not (widens or input.is_cpu) and any(each.dtype != input.dtype for each in parameters):
            return None  # only a CPU's kernel is sure to take mixed dtypes
        dtype = torch.promote_types(input.dtype, torch.float32) if widens else input.dtype
        return Draft(operands, dtype, dtype, dtype, input.dim(), channels_first=True)

    def call(self, operands: Operands) -> Tensor:
        return functional.group_norm(**operands)


class InstanceNormStep(NormStep):
    """InstanceNorm without running statistics, which is GroupNorm with a group for each channel."""

    def draft(self, operands: Operands) -> Draft | None:
        input = operands["input"]
        if math.prod(input.shape[2:]) < 2:  # InstanceNorm refuses what GroupNorm would take
            return None
        if input.element_size() < 4 and not input.is_cpu and autocast_dtype(input) is not None:
            return None  # autocast would widen GroupNorm, and does not widen InstanceNorm
        return Draft(operands, input.dtype, input.dtype, input.dtype, input.dim(), channels_first=True)

    def call(self, operands: Operands) -> Tensor:
        input = operands.pop("input").contiguous()  # as PyTorch does, whose result is contiguous in any case
        return functional.group_norm(input, input.size(1), **operands)


_STEPS: dict[str, type[Step]] = {
    "mlp": BlockStep,
    "gated_mlp": BlockStep,
    "gated_activation": GateStep,
    "apply_activation": PassStep,
    **dict.fromkeys(LORA_OPS, LoraStep),
    "batch_norm": BatchNormStep,
    "group_norm": GroupNormStep,
    "instance_norm": InstanceNormStep,
    "cross_entropy": LossStep,
    "rms_norm": RMSNormStep,
}


def step_for(chain: Chain) -> Step:
    return _STEPS.get(chain.op, BareConvolutionStep if chain.is_bare else LayerStep)(chain)


def substitute(chain: Chain, step: Step) -> None:
    """Turn the chain's last node into a call of `step`. Other chains refer to that node, so it must stay."""
    graph, outlines = chain.output.graph, {}
    for node, reader in chain.readers():
        if chain.input_stands_in(node, reader):
            reader.replace_input_with(node, cast(Node, chain.input))
            continue
        known = chain.prefix(sum(part.nodes[-1] <= node for part in chain.parts))
        if known.output not in outlines:
            with graph.inserting_after(known.output):
                outlines[known.output] = graph.call_function(Outline(known), tuple(Step.arguments(known)))
            outlines[known.output].meta.update(scope=known.output.meta.get("scope", ()), metadata=True)
        reader.replace_input_with(node, outlines[known.output])
    output = chain.output
    output.args, output.kwargs = tuple(step.arguments(chain)), {}
    output.op, output.target = "call_function", step
    for node in reversed(chain.nodes[:-1]):
        graph.erase_node(node)
