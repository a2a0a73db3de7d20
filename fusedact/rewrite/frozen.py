"""The steps of `fuse(model, freeze=True)`: BatchNorm folded into the weight, and the weight packed, once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from fusedact.activations import resolve
from fusedact.dispatch import dispatch
from fusedact.library import packed
from fusedact.policy.device import STAND_INS
from fusedact.policy.options import STATE, Call, log
from fusedact.rewrite.chains import Chain
from fusedact.rewrite.nodes import is_weight
from fusedact.rewrite.norm import fold
from fusedact.rewrite.steps import LayerStep, Step, step_for

# A packed weight suits one input size and is a copy. Further sizes use the folded weight as it is.
_MAX_PACKINGS = 4
_PACKERS: dict[str, Callable[..., packed.Kernel | None]] = {"linear": packed.pack_linear, "conv2d": packed.pack_conv2d}


@dataclass
class _Snapshot:
    stamp: list[Any]
    sources: list[Tensor]  # kept alive, so that no other tensor can take an address in the stamp
    weight: Tensor
    bias: Tensor | None
    kernels: dict[Any, packed.Kernel | None] = field(default_factory=dict)


class _RefuseBackward(torch.autograd.Function):
    """Lets a caller forget `no_grad`, but not take a missing gradient for zero."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], *operands: Any) -> Tensor:
        return run().detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "Cannot backpropagate through a model that fuse(model, freeze=True) made a snapshot for inference. "
            "Call fusedact.unfuse(model), or fuse it again without freeze"
        )


def _may_use_onednn(input: Tensor) -> bool:
    if not input.is_cpu or input.is_nested or input.layout != torch.strided or torch.is_autocast_enabled("cpu"):
        return False
    return STATE.route == "library" or (STATE.route == "auto" and "cpu" not in STAND_INS)


class FrozenStep(LayerStep):
    _snapshot: _Snapshot | None = None

    def _too_small_to_fold(self, input: Tensor, weight: Tensor) -> bool:
        return False

    def apply(self, input: Tensor, residual: Any, slope: Any, weight: Tensor, bias: Any, *norm: Any) -> Tensor:
        operands = (input, residual, slope, weight, bias, *norm)
        # torch.func and dispatch modes need ops that they know, and forward-mode AD a derivative.
        if _are_functorch_transforms_active() or _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
            return super().apply(*operands)
        if torch.is_grad_enabled():
            return _RefuseBackward.apply(lambda: self.apply(*operands), *operands)

        sources = [tensor for tensor in (weight, bias, *norm[:-1]) if tensor is not None]
        stamp = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in sources]
        if (snapshot := self._snapshot) is None or snapshot.stamp != stamp:
            folded = self._fold(weight.detach(), bias, *norm)
            snapshot = self._snapshot = _Snapshot(stamp, [tensor.detach() for tensor in sources], *folded)

        if slope is None and _may_use_onednn(input):
            key = input.shape, input.stride(), input.dtype, residual is None or (residual.shape, residual.dtype)
            if key not in snapshot.kernels and len(snapshot.kernels) < _MAX_PACKINGS:
                layer = (snapshot.weight, snapshot.bias, resolve(self.activation), *self.geometry)
                snapshot.kernels[key] = _PACKERS[self.op](input, residual, *layer)
            if kernel := snapshot.kernels.get(key):
                if STATE.logs:
                    log(Call(self.op, resolve(self.activation).name, "library", "oneDNN, with a packed weight", None))
                return kernel(input, residual)
        return dispatch(self.layer, self.activation, (input, snapshot.weight, snapshot.bias, None, residual, slope))

    @staticmethod
    def _fold(weight: Tensor, bias: Any, *norm: Any) -> tuple[Tensor, Tensor | None]:
        if norm[0] is None:
            return weight, None if bias is None else bias.detach()
        scale, bias = fold(bias, *norm)
        scaled = weight * scale.view(-1, *[1] * (weight.dim() - 1))
        # empty_like keeps the strides of a 1x1 kernel, from which a convolution takes its output's layout.
        return torch.empty_like(weight).copy_(scaled), bias.to(weight.dtype)


def frozen_step_for(chain: Chain) -> Step:
    """A frozen step where the chain is one layer whose weights the model holds, as opposed to computes."""
    step = step_for(chain)
    held = all(is_weight(operand) for operand in step.operands(chain) if isinstance(operand, torch.fx.Node))
    return FrozenStep(chain) if chain.op in _PACKERS and held else step
