"""A layer's bias and the eval-mode BatchNorm after it, as the scale and bias of an epilogue."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedact import compat
from fusedact.dispatch import signature
from fusedact.ops.base import FUSED_DTYPES
from fusedact.policy.device import STAND_INS, describe
from fusedact.policy.options import STATE
from fusedact.policy.plan import tolerate
from fusedact.triton_kernels.common.launch import Gpu, KernelFailure, Launch
from fusedact.triton_kernels.norm.fold import plan_fold


class Statistics(NamedTuple):
    """An eval-mode BatchNorm's arguments, in the order in which `fold` takes them."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self if isinstance(value, Tensor)]


def arithmetic_batch_norm(
    input: Tensor, running_mean: Tensor, running_var: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """BatchNorm as detectors' `FrozenBatchNorm2d` layers write it. Unlike PyTorch's, it broadcasts and promotes."""
    mean, variance, gain, offset = (each.reshape(1, -1, 1, 1) for each in (running_mean, running_var, weight, bias))
    scale = gain * (variance + eps).rsqrt()
    return input * scale + (offset - mean * scale)


def fold(bias: Any, mean: Tensor, variance: Tensor, gain: Any, offset: Any, eps: float) -> tuple[Tensor, Tensor]:
    tensors = bias, mean, variance, gain, offset
    on_a_card = STAND_INS or (mean.is_cuda and all(tensor is None or tensor.is_cuda for tensor in tensors))
    if on_a_card and not compat.dispatch_mode_count() and (key := signature(tensors)):
        launches = _launches(eps, torch.is_grad_enabled(), STATE.route, STATE.epoch, *key)
        if launches:
            scale, shift = torch.empty_like(mean, dtype=torch.float32), torch.empty_like(mean, dtype=torch.float32)
            try:
                launches[0](mean.device, *tensors, scale, shift)
                return scale, shift
            except KernelFailure as failure:
                tolerate(failure, forced=STATE.route == "triton")
                launches.clear()
    if variance.element_size() < 4:
        mean, variance = mean.float(), variance.float()
    scale = (variance + eps).rsqrt() if gain is None else gain / (variance + eps).sqrt()
    mean = mean if bias is None else mean - bias
    return scale, -mean * scale if offset is None else torch.addcmul(offset, mean, scale, value=-1)


@lru_cache(1024)
def _launches(eps: float, grad_enabled: bool, route: str, epoch: int, *tensors: Any) -> list[Launch]:
    """The launch for tensors of these signatures, if the kernel can read them and they need no gradient."""
    shapes, strides, dtypes, devices, requires_grad, _ = map(set, zip(*filter(None, tensors)))
    if route == "unfused" or (grad_enabled and any(requires_grad)) or not dtypes.issubset(FUSED_DTYPES):
        return []
    if strides != {(1,)} or len(shapes) > 1 or len(devices) > 1 or not isinstance(describe(*devices), Gpu):
        return []
    ((channels,),) = shapes
    return [plan_fold(channels, eps)] if channels else []
