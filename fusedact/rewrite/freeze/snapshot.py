"""Copies of the operands of one layer that stay the same from call to call, prepared once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedact.backends.vendor.layers import can_fold
from fusedact.backends.vendor.packed import PackedWeight
from fusedact.ops.layer import Layer
from fusedact.policy.frozen import should_fold
from fusedact.rewrite.freeze.watch import Watch
from fusedact.rewrite.patterns.norm import Statistics, fold
from fusedact.rewrite.patterns.parts import Operands
from fusedact.rewrite.patterns.step import compute_dtype


class Snapshot:
    """Stands in for a layer's constants while `watch` finds them unchanged. It holds none of the model's memory."""

    def __init__(self, watch: Watch, constants: Operands, smallest_rank: int = 0) -> None:
        """A snapshot that only packs the weight has no plain copy of it among its `constants`."""
        self.watch, self.constants = watch, constants
        self.smallest_rank = smallest_rank  # of an input. A scale that is in the weight would add axes to a smaller one
        self.packed: PackedWeight | None = None

    @staticmethod
    def unfolded(watch: Watch, constants: Operands) -> Snapshot:
        return Snapshot(watch, {name: _copy(value) for name, value in constants.items() if name != "weight"})

    @staticmethod
    def folded(watch: Watch, constants: Operands, layer: Layer, stages: Sequence[str]) -> Snapshot | None:
        """With the scales of `stages` multiplied into the weight and the bias. None if they are too large for that."""
        weight, copies = constants["weight"], Snapshot.unfolded(watch, constants).constants
        exact, bias, rank = torch.promote_types(weight.dtype, torch.float32), copies["bias"], 0
        scale = weight.new_ones(layer.channels(weight, weight), dtype=exact)  # the input has no say in the channels
        for stage in stages:
            factor = copies.pop(stage)
            if stage == "output_norm":
                copies["output_scale"], copies["output_residual"] = fold(None, *factor)
            elif stage == "norm":
                scale, bias = fold(bias, *factor)
            else:
                rank, factor = max(rank, factor.dim()), factor.flatten() if factor.dim() else factor
                scale, bias = scale * factor, None if bias is None else bias.to(exact) * factor
        if not can_fold(scale):
            return None
        # empty_like keeps the strides of a 1x1 kernel, from which a convolution takes its output's layout.
        copies["weight"] = torch.empty_like(weight).copy_(layer.scaled(weight, scale))
        copies["bias"] = None if bias is None else bias.to(weight.dtype)
        return Snapshot(watch, copies, rank)

    def operands(self, variables: Operands) -> Operands:
        """Those of the fused op, in a call with these."""
        operands = variables | self.constants
        if "output_residual" in self.constants:  # a norm's shift, which in float32 would widen the result
            operands["output_residual"] = operands["output_residual"].to(compute_dtype(operands["input"]))
        return operands


def foldable(layer: Layer, stages: Sequence[str], constants: Operands) -> list[str]:
    """The stages at the start that multiply each channel by a constant, and a norm after the activation."""
    found, weight = [], constants["weight"]
    for stage in dict.fromkeys(stages):
        if stage == "permute":  # the operands that follow one have been permuted back
            continue
        is_scale = stage in ("scale", "output_scale") and _is_per_channel(layer, weight, constants.get(stage))
        if not ((stage == "norm" or is_scale) and should_fold(stage, weight)):
            break
        found.append(stage)
    return [*found, "output_norm"] if "output_norm" in stages else found


def _is_per_channel(layer: Layer, weight: Tensor, factor: Tensor | None) -> bool:
    channels, axis = layer.channels(weight, weight), -1 - layer.spatial_dims
    if factor is None or channels is None or (factor.dim() > 0 and factor.device != weight.device):
        return False
    return factor.numel() == 1 or (factor.dim() >= -axis and factor.shape[axis] == factor.numel() == channels)


def _copy(value: object) -> object:
    """Kernels ask for write access to what they read, which would look like a change to the model's own tensors."""
    if isinstance(value, Statistics):
        return Statistics._make(map(_copy, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
