"""The two GELUs. They differ by up to 4.7e-4, and neither ever stands in for the other."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from fusedact.activations.definition import declare
from fusedact.activations.gates import sigmoid
from fusedact.language import jit, libdevice, tl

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


# The fast forms take one special-function instruction, which costs as much as eight of the others. Each computes its
# gate at -|z| as 2 ** p(|z|), with a minimax polynomial p. That falls without end, so |z| needs no upper limit.


@jit
def _mirrored(z: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """The gate at z, from the gate at -|z|."""
    return tl.where(z < 0, tail, 1.0 - tail)


@jit
def _normal_tail(z: tl.tensor) -> tl.tensor:
    """It and z times it are within 7e-7."""
    a = tl.abs(z)
    p = -0.0523880648 + a * (0.00730067968 + a * -0.000502870796)
    return tl.exp2(-1.0 + a * (-1.15107016 + a * (-0.459368184 + a * p)))


@jit
def _fast_gelu(z: tl.tensor) -> tl.tensor:
    return z * _mirrored(z, _normal_tail(z))


@jit
def _fast_gelu_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    """The density is the tail times a quartic, which leaves the slope within 3e-6."""
    tail = _normal_tail(z)
    a = tl.minimum(tl.abs(z), 16.0)  # an overflow would meet the tail's 0 and give NaN
    hazard = 0.797811279 + a * (0.6370393 + a * (0.108660762 + a * (-0.0201150684 + a * 0.0017245638)))
    return dy * (_mirrored(z, tail) + z * tail * hazard)


declare(
    "gelu",
    F.gelu,
    _gelu,
    _gelu_backward,
    aten.gelu_backward,
    inplace=aten.gelu_,
    inplace_gradient=lambda dy, z: aten.gelu_backward.grad_input(dy, z, grad_input=dy),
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
    """It and z times it are within 2e-7."""
    a = tl.abs(z)
    p = 0.00315805661 + a * (-0.00222185718 + a * (0.000402314218 + a * -2.38740382e-5))
    p = -1.15108156 + a * (-0.459536854 + a * (-0.0500556358 + a * (0.00471351983 + a * p)))
    return _mirrored(z, tl.exp2(-1.0 + a * p))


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
    inplace_gradient=lambda dy, z: aten.gelu_backward.grad_input(dy, z, approximate="tanh", grad_input=dy),
    fast=(_fast_gelu_tanh, _fast_gelu_tanh_backward),
)
