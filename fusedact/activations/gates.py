"""The sigmoid, its relatives, and the activations that multiply their input by one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedact.activations.definition import declare
from fusedact.activations.rectifiers import clamp
from fusedact.language import jit, libdevice, tl

aten = torch.ops.aten

LOG2_E = tl.constexpr(1.4426950408889634)


@jit
def fast_sigmoid2(t: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^t), in two special-function instructions and with none of a division's range checks."""
    root = tl.rsqrt(1.0 + tl.exp2(t))
    return root * root


@jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + libdevice.exp(-z))


@jit
def sigmoid_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * y * (1.0 - y)


@jit
def _fast_sigmoid(z: tl.tensor) -> tl.tensor:
    return fast_sigmoid2(z * -LOG2_E)


declare(
    "sigmoid",
    torch.sigmoid,
    sigmoid,
    sigmoid_backward,
    aten.sigmoid_backward,
    saves="output",
    inplace=torch.sigmoid_,
    module=nn.Sigmoid,
    fast=(_fast_sigmoid, sigmoid_backward),
)


@jit
def _logsigmoid(z: tl.tensor) -> tl.tensor:
    return tl.minimum(z, 0.0) - libdevice.log1p(libdevice.exp(-tl.abs(z)))


@jit
def _logsigmoid_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * sigmoid(-z)


declare(
    "logsigmoid",
    F.logsigmoid,
    _logsigmoid,
    _logsigmoid_backward,
    lambda dy, z: dy * torch.sigmoid(-z),
    inverse=lambda y: y - torch.log(-y.expm1()),
    module=nn.LogSigmoid,
)


@jit
def _softplus(z: tl.tensor, beta: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(z * beta > threshold, z, -_logsigmoid(-z * beta) / beta)


@jit
def _softplus_backward(dy: tl.tensor, z: tl.tensor, beta: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(z * beta > threshold, dy, dy * sigmoid(z * beta))


declare(
    "softplus",
    F.softplus,
    _softplus,
    _softplus_backward,
    aten.softplus_backward,
    defaults={"beta": 1.0, "threshold": 20.0},
    inplace=lambda z, beta, threshold: aten.softplus.out(z, beta, threshold, out=z),
    inverse=lambda y, beta, threshold: y + torch.log(-torch.expm1(-beta * y)) / beta,
    module=nn.Softplus,
)


@jit
def _softsign(z: tl.tensor) -> tl.tensor:
    return z / (1.0 + tl.abs(z))


@jit
def _softsign_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy / (1.0 + tl.abs(z)) / (1.0 + tl.abs(z))


declare(
    "softsign",
    F.softsign,
    _softsign,
    _softsign_backward,
    lambda dy, z: dy / (1 + z.abs()).square(),
    inverse=lambda y: y / (1 - y.abs()),
    module=nn.Softsign,
)


@jit
def _silu(z: tl.tensor) -> tl.tensor:
    return z * sigmoid(z)


@jit
def _silu_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    gate = sigmoid(z)
    return dy * gate * (1.0 + z * (1.0 - gate))


@jit
def _fast_silu(z: tl.tensor) -> tl.tensor:
    return z * _fast_sigmoid(z)


@jit
def _fast_silu_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    gate = _fast_sigmoid(z)
    return dy * gate * (1.0 + z * (1.0 - gate))


def _silu_gradient(dy: Tensor, z: Tensor) -> Tensor:
    if not torch.is_grad_enabled():  # the one-pass kernel has no derivative of its own
        return aten.silu_backward(dy, z)
    gate = z.sigmoid()
    return dy * gate * (1 + z * (1 - gate))


declare(
    "silu",
    F.silu,
    _silu,
    _silu_backward,
    _silu_gradient,
    inplace=lambda z: F.silu(z, inplace=True),
    inplace_gradient=lambda dy, z: aten.silu_backward.grad_input(dy, z, grad_input=dy),
    module=nn.SiLU,
    fast=(_fast_silu, _fast_silu_backward),
)


@jit
def _quick_gelu_slope(z: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return gate * (1.0 - gate) * z * 1.702 + gate  # 1.702 * z could overflow, meet the saturated gate's 0 and give NaN


@jit
def _quick_gelu(z: tl.tensor) -> tl.tensor:
    return z * sigmoid(1.702 * z)


@jit
def _quick_gelu_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * _quick_gelu_slope(z, sigmoid(1.702 * z))


@jit
def _fast_quick_gelu(z: tl.tensor) -> tl.tensor:
    return z * fast_sigmoid2(z * (-1.702 * LOG2_E))


@jit
def _fast_quick_gelu_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * _quick_gelu_slope(z, fast_sigmoid2(z * (-1.702 * LOG2_E)))


declare(
    "quick_gelu",
    lambda z: z * torch.sigmoid(1.702 * z),
    _quick_gelu,
    _quick_gelu_backward,
    lambda dy, z: _silu_gradient(dy, (1.702 * z).clamp_(-1e4, 1e4)),  # the product could overflow
    inplace=lambda z: z.mul_((1.702 * z).sigmoid_()),
    fast=(_fast_quick_gelu, _fast_quick_gelu_backward),
)


@jit
def _mish(z: tl.tensor) -> tl.tensor:
    e = libdevice.exp(tl.minimum(z, 20.0))
    n = e * (e + 2.0)
    return z * (n / (n + 2.0))  # tanh(softplus(z)), from one exponential


@jit
def _mish_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    e = libdevice.exp(tl.minimum(z, 20.0))
    n = e * (e + 2.0)
    r = 1.0 / (n + 2.0)
    return tl.where(z > 20.0, dy, dy * r * (n + z * (4.0 * e * (e + 1.0) * r)))


def _mish_gradient(dy: Tensor, z: Tensor) -> Tensor:
    if not torch.is_grad_enabled():  # as for silu
        return aten.mish_backward(dy, z)
    gate = F.softplus(z).tanh()
    return dy * (gate + z * z.sigmoid() * (1 - gate * gate))


declare("mish", F.mish, _mish, _mish_backward, _mish_gradient, inplace=aten.mish_, module=nn.Mish)


@jit
def _hardsigmoid(z: tl.tensor) -> tl.tensor:
    return clamp(z + 3.0, 0.0, 6.0) * (1.0 / 6.0)


@jit
def _hardsigmoid_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.where((z > -3.0) & (z < 3.0), dy * (1.0 / 6.0), 0.0)


def _hardsigmoid_gradient(dy: Tensor, z: Tensor) -> Tensor:
    if not torch.is_grad_enabled():  # as for silu
        return aten.hardsigmoid_backward(dy, z)
    return torch.where((z > -3) & (z < 3), dy / 6, 0)


declare(
    "hardsigmoid",
    F.hardsigmoid,
    _hardsigmoid,
    _hardsigmoid_backward,
    _hardsigmoid_gradient,
    inplace=aten.hardsigmoid_,
    inverse=lambda y: 6 * y - 3,
    module=nn.Hardsigmoid,
    cheap=True,
)


@jit
def _hardswish(z: tl.tensor) -> tl.tensor:
    return z * _hardsigmoid(z)


@jit
def _hardswish_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.where(z <= -3.0, 0.0, tl.where(z < 3.0, dy * (z * (1.0 / 3.0) + 0.5), dy))


declare(
    "hardswish",
    F.hardswish,
    _hardswish,
    _hardswish_backward,
    aten.hardswish_backward,
    inplace=aten.hardswish_,
    module=nn.Hardswish,
    cheap=True,
)
