"""The two GELUs. They differ by up to 4.7e-4, and neither ever stands in for the other."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from fusedact.activations.definition import declare
from fusedact.activations.gates import LOG2_E, fast_sigmoid2, sigmoid
from fusedact.triton_kernels.language import jit, libdevice, tl

aten = torch.ops.aten

NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)


@jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 * libdevice.erfc(z * -0.7071067811865476)  # 1 + erf would cancel in the lower tail


@jit
def _gelu(z: tl.tensor) -> tl.tensor:
    return z * _normal_cdf(z)


@jit
def _gelu_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * (_normal_cdf(z) + z * NORMAL_PEAK * libdevice.exp(-0.5 * z * z))


@jit
def _fast_normal_cdf(z: tl.tensor) -> tl.tensor:
    """sigmoid(z * p(z * z)) with a minimax quartic p: it and z times it are within 4e-6, at a third of erf's cost."""
    u = tl.minimum(z * z, 30.0)
    p = -2.30211534 + u * (-0.105138874 + u * (3.28204055e-4 + u * (9.24748663e-5 + u * -3.40549961e-6)))
    return fast_sigmoid2(z * p)


@jit
def _fast_gelu(z: tl.tensor) -> tl.tensor:
    return z * _fast_normal_cdf(z)


@jit
def _fast_gelu_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * (_fast_normal_cdf(z) + z * NORMAL_PEAK * tl.exp2(z * z * (-0.5 * LOG2_E)))


declare(
    "gelu",
    F.gelu,
    _gelu,
    _gelu_backward,
    aten.gelu_backward,
    inplace=aten.gelu_,
    module=nn.GELU,
    fast=(_fast_gelu, _fast_gelu_backward),
)


# (1 + tanh(u)) / 2 is sigmoid(2u), and here 2u = z * (LINEAR + CUBIC * z * z).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@jit
def _tanh_gate(z: tl.tensor) -> tl.tensor:
    return sigmoid(z * (LINEAR + CUBIC * z * z))


@jit
def _fast_tanh_gate(z: tl.tensor) -> tl.tensor:
    return fast_sigmoid2(z * (-LOG2_E * LINEAR - LOG2_E * CUBIC * (z * z)))


@jit
def _gelu_tanh_slope(z: tl.tensor, gate: tl.tensor) -> tl.tensor:
    square = tl.minimum(z * z, 1e4)  # an overflow would meet the saturated gate's 0 and give NaN
    return gate * (1.0 - gate) * z * (LINEAR + 3.0 * CUBIC * square) + gate


@jit
def _gelu_tanh(z: tl.tensor) -> tl.tensor:
    return z * _tanh_gate(z)


@jit
def _gelu_tanh_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * _gelu_tanh_slope(z, _tanh_gate(z))


@jit
def _fast_gelu_tanh(z: tl.tensor) -> tl.tensor:
    return z * _fast_tanh_gate(z)


@jit
def _fast_gelu_tanh_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * _gelu_tanh_slope(z, _fast_tanh_gate(z))


declare(
    "gelu_tanh",
    lambda z: F.gelu(z, approximate="tanh"),
    _gelu_tanh,
    _gelu_tanh_backward,
    lambda dy, z: aten.gelu_backward(dy, z, approximate="tanh"),
    inplace=lambda z: aten.gelu_(z, approximate="tanh"),
    fast=(_fast_gelu_tanh, _fast_gelu_tanh_backward),
)
