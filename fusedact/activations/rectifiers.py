"""Rectifiers.

Their derivatives select and never multiply by a mask, so an infinite `dy` at a dead unit gives 0. Every comparison is
written so that NaN takes the branch that PyTorch gives it.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedact import compat
from fusedact.activations.definition import TABLE, Definition, declare
from fusedact.activations.tracing import deriving
from fusedact.language import jit, libdevice, tl

aten = torch.ops.aten

SELU_SCALE = tl.constexpr(_SELU_SCALE := 1.0507009873554804934193349852946)
SELU_SCALED_ALPHA = tl.constexpr(_SELU_SCALED_ALPHA := 1.7580993408473768599402175208123)


@jit
def _linear(z: tl.tensor) -> tl.tensor:
    return z


@jit
def _linear_backward(dy: tl.tensor, _: tl.tensor) -> tl.tensor:
    return dy


declare(
    "linear",
    lambda z: z,
    _linear,
    _linear_backward,
    lambda dy, _: dy,
    saves="nothing",
    inplace=lambda z: z,
    module=nn.Identity,
    cheap=True,
)


@jit
def _relu(z: tl.tensor) -> tl.tensor:
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)


@jit
def _relu_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y <= 0, 0.0, dy)


declare(
    "relu",
    torch.relu,
    _relu,
    _relu_backward,
    lambda dy, y: aten.threshold_backward(dy, y, 0),
    saves="output",
    inplace=torch.relu_,
    module=nn.ReLU,
    cheap=True,
)


def _relu_squared(z: Tensor) -> Tensor:
    return z.relu().square()


declare(
    "relu_squared",
    _relu_squared,
    derive=deriving(_relu_squared),
    gradient=lambda dy, z: aten.threshold_backward(2 * z * dy, z, 0),
    inplace=lambda z: z.relu_().square_(),
    inverse=torch.sqrt,
)


@jit
def clamp(z: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    above = tl.maximum(z, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(above, high, propagate_nan=tl.PropagateNan.ALL)


@jit
def clamp_backward(dy: tl.tensor, z: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((z <= low) | (z >= high), 0.0, dy)


def _check_bounds(low: float, high: float) -> None:
    if low > high:
        raise ValueError(f"The lower bound ({low}) must not exceed the upper bound ({high})")


def _unclamp(y: Tensor, low: float, high: float) -> Tensor:
    # A clamped output is the bound as its dtype rounds it, which can lie inside the true bounds.
    return torch.where((y <= y.new_full((), low)) | (y >= y.new_full((), high)), math.inf, y)


# For that reason these two save the input. torch.clamp is no reference: its gradient at the bounds varies by version.
_HARDTANH = declare(
    "hardtanh",
    F.hardtanh,
    clamp,
    clamp_backward,
    aten.hardtanh_backward,
    defaults={"min_val": -1.0, "max_val": 1.0},
    inplace=F.hardtanh_,
    inverse=_unclamp,
    module=nn.Hardtanh,
    cheap=True,
    check=_check_bounds,
)


def _within(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    """The bounds as this dtype can hold them, which hardtanh insists on."""
    if dtype.is_floating_point:
        largest = torch.finfo(dtype).max
        return -math.inf if low < -largest else low, math.inf if high > largest else high
    return max(low, torch.iinfo(dtype).min), min(high, torch.iinfo(dtype).max)


TABLE["clamp"] = replace(
    _HARDTANH,
    name="clamp",
    reference=lambda z, *bounds: F.hardtanh(z, *_within(z.dtype, *bounds)),
    gradient=lambda dy, z, *bounds: aten.hardtanh_backward(dy, z, *_within(z.dtype, *bounds)),
    defaults={"min": -math.inf, "max": math.inf},
    inplace=lambda z, *bounds: F.hardtanh_(z, *_within(z.dtype, *bounds)),
    inverse=lambda y, *bounds: _unclamp(y, *_within(y.dtype, *bounds)),
    module=None,
)


@jit
def _relu6(z: tl.tensor) -> tl.tensor:
    return clamp(z, 0.0, 6.0)


@jit
def _relu6_backward(dy: tl.tensor, saved: tl.tensor) -> tl.tensor:
    return clamp_backward(dy, saved, 0.0, 6.0)


_RELU6_FROM_INPUT = Definition(
    "relu6",
    F.relu6,
    _relu6,
    _relu6_backward,
    lambda dy, saved: aten.hardtanh_backward(dy, saved, 0, 6),
    inplace=lambda z: F.hardtanh_(z, 0, 6),
    module=nn.ReLU6,
    cheap=True,
)
TABLE["relu6"] = replace(_RELU6_FROM_INPUT, saves="output", from_input=_RELU6_FROM_INPUT)


@jit
def _leaky(z: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, z, z * slope)


@jit
def _leaky_backward(dy: tl.tensor, saved: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(saved > 0, dy, dy * slope)


def _declare_leaky(name: str, defaults: dict[str, float], module: type[nn.Module] | None) -> None:
    from_input = Definition(
        name,
        F.leaky_relu,
        _leaky,
        _leaky_backward,
        lambda dy, saved, slope: aten.leaky_relu_backward(dy, saved, slope, False),
        defaults=defaults,
        inplace=F.leaky_relu_,
        module=module,
        cheap=True,
    )
    TABLE[name] = replace(
        from_input,
        saves="output",
        variant=lambda slope: from_input if slope <= 0 else None,  # only a positive slope keeps the input's sign
        from_input=from_input,
        in_place_saves_output=True,
    )


_declare_leaky("leaky_relu", {"negative_slope": 0.01}, nn.LeakyReLU)
_declare_leaky("leakyrelu", {"alpha": 0.2}, None)  # TensorFlow.js's spelling and default


def _prelu(z: Tensor, slope: Tensor) -> Tensor:
    slope = slope.to(z.dtype)
    on_dim_1 = 2 <= z.dim() <= slope.dim() + 1 and slope.shape[1 - z.dim()] == slope.numel()
    # F.prelu is one kernel, but it takes no other shapes, and autocast would narrow a float32 residual stream in it.
    if (on_dim_1 or slope.numel() == 1) and not compat.is_any_autocast_enabled():
        return F.prelu(z, slope.reshape(-1))
    return torch.where(z > 0, z, z * slope)


# The slope is a tensor, which the ops pass in the place of a parameter.
declare(
    "prelu",
    _prelu,
    _leaky,
    _leaky_backward,
    lambda dy, z, slope: torch.where(z > 0, dy, dy * slope.to(dy.dtype)),
    module=nn.PReLU,
    cheap=True,
)


@jit
def _elu(z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, z, alpha * libdevice.expm1(z))


@jit
def _elu_backward(dy: tl.tensor, y: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(y <= 0, dy * (y + alpha), dy)


@jit
def _elu_input_backward(dy: tl.tensor, z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(z <= 0, dy * alpha * libdevice.exp(z), dy)


_ELU_FROM_INPUT = Definition(
    "elu",
    F.elu,
    _elu,
    _elu_input_backward,
    lambda dy, z, alpha: aten.elu_backward(dy, alpha, 1, 1, False, z),
    defaults={"alpha": 1.0},
    inplace=F.elu_,
    module=nn.ELU,
)
TABLE["elu"] = replace(
    _ELU_FROM_INPUT,
    backward=_elu_backward,
    gradient=lambda dy, y, alpha: aten.elu_backward(dy, alpha, 1, 1, True, y),
    saves="output",
    variant=lambda alpha: _ELU_FROM_INPUT if alpha < 0 else None,  # a positive output can come from either side
    from_input=_ELU_FROM_INPUT,
    in_place_saves_output=True,
)


@jit
def _selu(z: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, SELU_SCALE * z, SELU_SCALED_ALPHA * libdevice.expm1(z))


@jit
def _selu_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * tl.where(y <= 0, y + SELU_SCALED_ALPHA, SELU_SCALE)


@jit
def _selu_input_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * tl.where(z <= 0, SELU_SCALED_ALPHA * libdevice.exp(z), SELU_SCALE)


_SELU_FROM_INPUT = Definition(
    "selu",
    torch.selu,
    _selu,
    _selu_input_backward,
    lambda dy, z: aten.elu_backward(dy, _SELU_SCALED_ALPHA / _SELU_SCALE, _SELU_SCALE, 1, False, z),
    inplace=torch.selu_,
    module=nn.SELU,
)
TABLE["selu"] = replace(
    _SELU_FROM_INPUT,
    backward=_selu_backward,
    gradient=lambda dy, y: aten.elu_backward(dy, _SELU_SCALED_ALPHA / _SELU_SCALE, _SELU_SCALE, 1, True, y),
    saves="output",
    from_input=_SELU_FROM_INPUT,
    in_place_saves_output=True,
)


@jit
def _celu(z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, z, alpha * libdevice.expm1(z / alpha))


@jit
def _celu_backward(dy: tl.tensor, z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(z <= 0, dy * libdevice.exp(z / alpha), dy)


def _check_alpha(alpha: float) -> None:
    if alpha == 0:
        raise ValueError("celu divides by alpha, which must not be 0")


declare(
    "celu",
    F.celu,
    _celu,
    _celu_backward,
    lambda dy, z, alpha: aten.elu_backward(dy, alpha, 1, 1 / alpha, False, z),
    defaults={"alpha": 1.0},
    inplace=F.celu_,
    inverse=lambda y, alpha: torch.where(y > 0, y, alpha * (y / alpha).clamp(min=-1).log1p()),
    module=nn.CELU,
    check=_check_alpha,
)
