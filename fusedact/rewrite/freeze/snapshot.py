"""The operands of one layer that stay the same from call to call, prepared once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedact.activations import resolve
from fusedact.backends.vendor.packed import PackedLayer
from fusedact.ops.layer_library import LibraryLayer, can_fold
from fusedact.rewrite.freeze.watch import Watch
from fusedact.rewrite.patterns.norm import Statistics, fold
from fusedact.rewrite.patterns.parts import Operands
from fusedact.rewrite.patterns.step import compute_dtype

Held = Sequence[tuple[str, Tensor]]  # the model's tensors, each with the name of the operand that it goes into


class Snapshot:
    """Stands in for `constants`, for as long as `watch` finds the model's tensors unchanged.

    What is not copied is read from the model's own memory in each call, so only its layout is watched.
    """

    def __init__(self, layer: LibraryLayer, stages: Sequence[str], held: Held, constants: Operands) -> None:
        self.layer = layer
        self.smallest_rank = 0  # of an input. A scale that is now in the weight would add axes to a smaller one
        self._held = [(name, tensor.detach()) for name, tensor in held]
        self._exact = torch.promote_types(constants["weight"].dtype, torch.float32)
        self._constants: Operands = {name: self._as_tensor(value) for name, value in constants.items()}
        self._channels = layer.channels(constants["weight"], constants["weight"])  # the input has no say in it
        self._packed: PackedLayer | None = None

        folded = self._foldable(stages)
        products = [stage for stage in stages if stages.count(stage) > 1]  # several scales, which arrive as one
        self._copied = {*folded, *products, "output_norm", *(("weight", "bias") if folded else ())}
        self.watch = self._watch()
        self.is_usable = not folded or self._fold(folded)
        if not self.is_usable:
            self._copied.clear()
            self.watch = self._watch()
        elif "output_norm" in constants:
            gain, shift = _scale_and_shift(None, self._constants.pop("output_norm"))
            self._constants |= {"output_scale": gain, "output_residual": shift}

    def operands(self, variables: Operands) -> Operands:
        """Those of the fused op, in a call with these."""
        operands = variables | self._constants
        if "output_residual" in self._constants:  # a norm's shift, which in float32 would widen the result
            operands["output_residual"] = operands["output_residual"].to(compute_dtype(operands["input"]))
        return operands

    def packed(self) -> PackedLayer:
        """For kernels that copy the weight and the bias. Call `watch_weights` before one of them runs."""
        if self._packed is None:
            weight, activation = self._constants["weight"], resolve(self._constants.get("activation"))
            self._packed = PackedLayer(weight, self._constants["bias"], self._channels, activation)
        return self._packed

    def watch_weights(self) -> None:
        if "weight" not in self._copied:
            self._copied |= {"weight", "bias"}
            self.watch = self._watch()

    def _watch(self) -> Watch:
        return Watch.of_all(Watch.of(tensor, values=name in self._copied) for name, tensor in self._held)

    def _as_tensor(self, value: object) -> object:
        if isinstance(value, (int, float)):
            return torch.tensor(value, dtype=self._exact, device="cpu")
        return value.detach() if isinstance(value, Tensor) else value

    def _foldable(self, stages: Sequence[str]) -> list[str]:
        """The stages that go into the weight: those at the start that multiply each channel by a constant."""
        found = []
        for stage in dict.fromkeys(stages):
            if stage == "norm" or (stage in ("scale", "output_scale") and self._should_fold(stage)):
                found.append(stage)
            elif stage != "permute":  # the operands that follow one have been permuted back
                break
        return found

    def _should_fold(self, stage: str) -> bool:
        weight, factor = self._constants["weight"], self._constants.get(stage)
        # A layer scale starts at 1e-5 or so, which would leave nothing of a float16 weight.
        if factor is None or weight.dtype == torch.float16:
            return False
        if stage == "output_scale" and not weight.is_cpu:  # it is free in a GPU's kernel, and not worth a copy
            return False
        channels, axis = self._channels, -1 - self.layer.spatial_dims
        if channels is None or (factor.dim() > 0 and factor.device != weight.device):
            return False
        return factor.numel() == 1 or (factor.dim() >= -axis and factor.shape[axis] == factor.numel() == channels)

    def _fold(self, stages: Sequence[str]) -> bool:
        """Multiply their scales into copies of the weight and the bias, unless they are too large for that."""
        constants = self._constants
        weight, bias = constants["weight"], constants["bias"]
        scale = weight.new_ones(self._channels, dtype=self._exact)
        for stage in stages:
            factor = constants.pop(stage)
            if stage == "norm":
                scale, bias = _scale_and_shift(bias, factor)
                continue
            self.smallest_rank = max(self.smallest_rank, factor.dim())
            factor = factor.flatten() if factor.dim() else factor
            scale, bias = scale * factor, None if bias is None else bias.to(self._exact) * factor
        if not scale.is_meta and not can_fold(scale):
            return False
        # empty_like keeps the strides of a 1x1 kernel, from which a convolution takes its output's layout.
        constants["weight"] = torch.empty_like(weight).copy_(self.layer.scaled(weight, scale))
        constants["bias"] = None if bias is None else bias.to(weight.dtype)
        return True


def _scale_and_shift(bias: Tensor | None, norm: Statistics) -> tuple[Tensor, Tensor]:
    """From copies: a Triton kernel asks for write access to what it reads, which would look like a change."""
    copies = Statistics._make(value.detach().clone() if isinstance(value, Tensor) else value for value in norm)
    return fold(None if bias is None else bias.clone(), *copies)
