"""Trigonometric and hyperbolic functions and their inverses."""

from __future__ import annotations

import torch
from torch import nn

from fusedact.activations.definition import declare
from fusedact.language import jit, libdevice, tl

aten = torch.ops.aten


@jit
def _sin(z: tl.tensor) -> tl.tensor:
    return libdevice.sin(z)


@jit
def _sin_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * libdevice.cos(z)


declare("sin", torch.sin, _sin, _sin_backward, lambda dy, z: dy * z.cos(), inplace=torch.sin_)


@jit
def _cos(z: tl.tensor) -> tl.tensor:
    return libdevice.cos(z)


@jit
def _cos_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return -dy * libdevice.sin(z)


declare("cos", torch.cos, _cos, _cos_backward, lambda dy, z: -dy * z.sin(), inplace=torch.cos_)


@jit
def _tan(z: tl.tensor) -> tl.tensor:
    return libdevice.tan(z)


@jit
def _tan_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * (1.0 + y * y)


declare("tan", torch.tan, _tan, _tan_backward, lambda dy, y: dy * (1 + y * y), saves="output", inplace=torch.tan_)


@jit
def _asin(z: tl.tensor) -> tl.tensor:
    return libdevice.asin(z)


@jit
def _asin_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * tl.rsqrt((1.0 - z) * (1.0 + z))  # 1 - z * z cancels near 1


declare(
    "asin",
    torch.asin,
    _asin,
    _asin_backward,
    lambda dy, z: dy * (1 - z * z).rsqrt(),
    inplace=torch.asin_,
    inverse=torch.sin,
)


@jit
def _acos(z: tl.tensor) -> tl.tensor:
    return libdevice.acos(z)


@jit
def _acos_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return -_asin_backward(dy, z)


declare(
    "acos",
    torch.acos,
    _acos,
    _acos_backward,
    lambda dy, z: -dy * (1 - z * z).rsqrt(),
    inplace=torch.acos_,
    inverse=torch.cos,
)


@jit
def _atan(z: tl.tensor) -> tl.tensor:
    return libdevice.atan(z)


@jit
def _atan_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy / (1.0 + z * z)


declare(
    "atan", torch.atan, _atan, _atan_backward, lambda dy, z: dy / (1 + z * z), inplace=torch.atan_, inverse=torch.tan
)


@jit
def _sinh(z: tl.tensor) -> tl.tensor:
    return libdevice.sinh(z)


@jit
def _sinh_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * libdevice.cosh(z)


declare(
    "sinh", torch.sinh, _sinh, _sinh_backward, lambda dy, z: dy * z.cosh(), inplace=torch.sinh_, inverse=torch.asinh
)


@jit
def _cosh(z: tl.tensor) -> tl.tensor:
    return libdevice.cosh(z)


@jit
def _cosh_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * libdevice.sinh(z)


declare("cosh", torch.cosh, _cosh, _cosh_backward, lambda dy, z: dy * z.sinh(), inplace=torch.cosh_)


@jit
def _tanh(z: tl.tensor) -> tl.tensor:
    return libdevice.tanh(z)


@jit
def _tanh_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * (1.0 - y * y)


declare(
    "tanh", torch.tanh, _tanh, _tanh_backward, aten.tanh_backward, saves="output", inplace=torch.tanh_, module=nn.Tanh
)


@jit
def _asinh(z: tl.tensor) -> tl.tensor:
    return libdevice.asinh(z)


@jit
def _asinh_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * tl.where(tl.abs(z) > 1e9, 1.0 / tl.abs(z), tl.rsqrt(z * z + 1.0))  # z * z can overflow


declare(
    "asinh",
    torch.asinh,
    _asinh,
    _asinh_backward,
    lambda dy, z: dy * (z * z + 1).rsqrt(),
    inplace=torch.Tensor.asinh_,
    inverse=torch.sinh,
)


@jit
def _acosh(z: tl.tensor) -> tl.tensor:
    return libdevice.acosh(z)


@jit
def _acosh_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    size = tl.abs(z)  # at -1, the product below would be -0
    return dy * tl.where(size > 1e9, 1.0 / size, tl.rsqrt((size - 1.0) * (size + 1.0)))


declare(
    "acosh",
    torch.acosh,
    _acosh,
    _acosh_backward,
    lambda dy, z: dy * (z * z - 1).rsqrt(),
    inplace=torch.Tensor.acosh_,
    inverse=torch.cosh,
)


@jit
def _atanh(z: tl.tensor) -> tl.tensor:
    return libdevice.atanh(z)


@jit
def _atanh_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy / ((1.0 - z) * (1.0 + z))


declare(
    "atanh",
    torch.atanh,
    _atanh,
    _atanh_backward,
    lambda dy, z: dy / (1 - z * z),
    inplace=torch.Tensor.atanh_,
    inverse=torch.tanh,
)
