"""A layer's bias and the eval-mode BatchNorm after it, as the scale and bias of an epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedact import compat
from fusedact.dispatch import signature
from fusedact.errors import KernelFailure
from fusedact.ir import LINEAR
from fusedact.ir.layout import layout_of
from fusedact.ops.base import FUSED_DTYPES
from fusedact.policy.checking import Postponed, give_way
from fusedact.policy.comparison import difference
from fusedact.policy.device import STAND_INS, describe
from fusedact.policy.options import STATE
from fusedact.policy.samples import laid_out
from fusedact.policy.shrinking import resized
from fusedact.policy.trials import TOLERANCE, Trial
from fusedact.triton_kernels.common.launch import Gpu, Launch
from fusedact.triton_kernels.norm.fold import BLOCK, plan_fold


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
        while launches:
            scale, shift = torch.empty_like(mean, dtype=torch.float32), torch.empty_like(mean, dtype=torch.float32)
            try:
                launches[0](mean.device, *tensors, scale, shift)
                return scale, shift
            except KernelFailure as failure:
                forced = None if STATE.route == "auto" else STATE.route
                cause = give_way(failure, "batch_norm", LINEAR, _trials(tensors, mean), forced)
                if isinstance(cause, Postponed):
                    break
                if cause:
                    launches.clear()
    return _fold_in_pytorch(tensors, eps)


def _fold_in_pytorch(tensors: Sequence[Any], eps: float) -> tuple[Tensor, Tensor]:
    bias, mean, variance, gain, offset = tensors
    if variance.element_size() < 4:
        mean, variance = mean.float(), variance.float()
    scale = (variance + eps).rsqrt() if gain is None else gain / (variance + eps).sqrt()
    mean = mean if bias is None else mean - bias
    return scale, -mean * scale if offset is None else torch.addcmul(offset, mean, scale, value=-1)


def _trials(tensors: Sequence[Tensor | None], mean: Tensor) -> Iterator[Trial]:
    """On vectors like these, with two more blocks of channels if the same kernel takes that many."""

    def fault(channels: int, eps: float = 0.25) -> str | None:
        generator = torch.Generator(mean.device).manual_seed(0)
        noise = torch.rand(len(tensors), channels, dtype=torch.float32, device=mean.device, generator=generator) + 0.5
        layouts = [layout and resized(layout, (channels,)) for layout in map(layout_of, tensors)]
        vectors = [laid_out(values, layout) if layout else None for values, layout in zip(noise, layouts)]
        got = torch.empty_like(noise[0]), torch.empty_like(noise[0])
        plan_fold(channels, eps)(mean.device, *vectors, *got)
        expected = _fold_in_pytorch([None if vector is None else vector.double() for vector in vectors], eps)
        error = max(difference(*pair).element for pair in zip(got, expected))
        return f"the scale or the bias is off by {error:.2g}" if error > TOLERANCE[torch.float32] else None

    for channels in (len(mean) + 2 * BLOCK, len(mean)):
        yield Trial(partial(fault, channels), partial(fault, channels))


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
