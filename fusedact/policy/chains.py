"""When a chain that `fuse` found is faster as the model wrote it. Each function gives the reason, or None.

These are asked before an op sees the call, because planning it would already cost more than fusion saves.
"""

from __future__ import annotations

import math
from typing import TypeGuard

import torch
from torch import Tensor

from fusedact.backends.cpu.walk import LANES
from fusedact.policy import vector_rules
from fusedact.policy.device import STAND_INS
from fusedact.policy.options import STATE

POINTWISE_COST = 16  # of one element of a norm or a gate, in multiply-adds
FEWEST_OPS_IN_A_PASS = 3  # with fewer, a copy of the input for backward could cost all that one pass saves

_SMALLEST_WORK = 2**17  # multiply-adds. A CPU core does as many in the time of a chain's checks
_SMALLEST_ADAPTED = 2**22  # the same, for the longer checks of a layer with an adapter
_SMALLEST_FOLD = 2**20  # outputs. On a CPU, a pass over as many costs what folding BatchNorm in each call does


def _follows_cpu_defaults(input: object) -> TypeGuard[Tensor]:
    if type(input) is not Tensor or input.is_nested:
        return False
    return input.is_cpu and STATE.route == "auto" and "cpu" not in STAND_INS


def too_small_to_fuse(input: object, cost: int) -> str | None:
    """`cost` is in multiply-adds for each element of the input."""
    if _follows_cpu_defaults(input) and input.numel() * cost < _SMALLEST_WORK:
        return "on so small an input, PyTorch's own ops take less time than choosing a kernel"
    return None


def too_small_to_trace(input: object, growth: float) -> str | None:
    """For an activation that is an expression, on a tensor with `growth` times the input's elements."""
    if not _follows_cpu_defaults(input):
        return None
    if input.numel() * growth * input.element_size() < vector_rules.SMALLEST_BYTES:
        return "takes less time as PyTorch's own ops on so small a tensor"
    return None if vector_rules.are_default() else "needs the vector kernels, which this CPU does not run"


def too_small_to_adapt(input: object, outputs: int) -> str | None:
    """For a layer with an adapter and so many outputs, as when a language model decodes one token."""
    if _follows_cpu_defaults(input) and input.numel() * outputs < _SMALLEST_ADAPTED:
        return "on so small an input, PyTorch's own ops take less time than checking an adapter's operands"
    return None


def too_small_to_fold(input: object, outputs: float) -> str | None:
    """`outputs` is how many the layer has for each element of the input."""
    if _follows_cpu_defaults(input) and input.numel() * outputs < _SMALLEST_FOLD:
        return "a pass over so small an output is faster than folding a norm or a scale into the layer"
    return None


def already_in_place(input: object, keeps_less: bool) -> str | None:
    """For a norm whose later stages all work in place. `keeps_less` says that the fused op saves backward a tensor."""
    if _follows_cpu_defaults(input) and not keeps_less and not _takes_vector_norm(input):
        return "the model already works in place after the norm, as the fused op would on a CPU"
    return None


def _takes_vector_norm(input: Tensor) -> bool:
    if not vector_rules.are_default() or input.numel() * input.element_size() < vector_rules.SMALLEST_BYTES:
        return False
    return input.dim() > 1 and (input.shape[1] if input.stride(1) == 1 else math.prod(input.shape[2:])) >= LANES


def no_faster_convolution(input: object, weight: object, stride: int) -> str | None:
    """For a convolution with nothing to fuse."""
    if STATE.route != "auto":
        return None
    if _follows_cpu_defaults(input) and isinstance(weight, Tensor) and input.dim() == weight.dim() == 4:
        outputs, inputs, *taps = weight.shape
        is_depthwise = inputs == 1 and input.shape[1] == outputs and input.dtype == torch.float32
        trains, depth = torch.is_grad_enabled() and input.requires_grad and weight.requires_grad, math.prod(taps)
        how = {"channels_last": not input.is_contiguous(), "both_gradients": trains}
        if is_depthwise and vector_rules.suits_depthwise(input.numel() * depth // stride**2, depth, stride, **how):
            return None
        if taps == [1, 1] and input.is_contiguous() and vector_rules.suits_one_tap(input.shape, input.dtype, outputs):
            return None
    return "there is nothing to fuse, and we have no faster kernel for this convolution"
