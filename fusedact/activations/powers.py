"""Powers and logarithms."""

from __future__ import annotations

import math

import torch

from fusedact.activations.definition import declare
from fusedact.activations.piecewise import sign
from fusedact.language import jit, libdevice, tl


@jit
def _neg(z: tl.tensor) -> tl.tensor:
    return -z


@jit
def _neg_backward(dy: tl.tensor, _: tl.tensor) -> tl.tensor:
    return 0.0 - dy  # a bare negation of the accumulator makes ptxas serialise a block's HGMMAs


declare("neg", torch.neg, _neg, _neg_backward, lambda dy, _: -dy, saves="nothing", inplace=torch.neg_)


@jit
def _abs(z: tl.tensor) -> tl.tensor:
    return tl.abs(z)


@jit
def _abs_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * sign(z)


declare("abs", torch.abs, _abs, _abs_backward, lambda dy, z: dy * z.sign(), inplace=torch.abs_)


@jit
def _square(z: tl.tensor) -> tl.tensor:
    return z * z


@jit
def _square_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * 2.0 * z


declare(
    "square",
    torch.square,
    _square,
    _square_backward,
    lambda dy, z: dy * (2 * z),
    inplace=torch.Tensor.square_,
    cheap=True,
)


@jit
def _sqrt(z: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(z)


@jit
def _sqrt_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy / (2.0 * y)


declare("sqrt", torch.sqrt, _sqrt, _sqrt_backward, lambda dy, y: dy / (2 * y), saves="output", inplace=torch.sqrt_)


@jit
def _rsqrt(z: tl.tensor) -> tl.tensor:
    return 1.0 / tl.sqrt_rn(z)  # on a GPU, `rsqrt` takes a subnormal number for 0


@jit
def _rsqrt_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return -0.5 * dy * (y * y * y)


declare(
    "rsqrt", torch.rsqrt, _rsqrt, _rsqrt_backward, lambda dy, y: -0.5 * dy * y**3, saves="output", inplace=torch.rsqrt_
)


@jit
def _reciprocal(z: tl.tensor) -> tl.tensor:
    return 1.0 / z


@jit
def _reciprocal_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return -dy * (y * y)


declare(
    "reciprocal",
    torch.reciprocal,
    _reciprocal,
    _reciprocal_backward,
    lambda dy, y: -dy * (y * y),
    saves="output",
    inplace=torch.reciprocal_,
)


@jit
def _exp(z: tl.tensor) -> tl.tensor:
    return libdevice.exp(z)


@jit
def _exp_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * y


declare("exp", torch.exp, _exp, _exp_backward, lambda dy, y: dy * y, saves="output", inplace=torch.exp_)


@jit
def _expm1(z: tl.tensor) -> tl.tensor:
    return libdevice.expm1(z)


@jit
def _expm1_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * (y + 1.0)


declare("expm1", torch.expm1, _expm1, _expm1_backward, lambda dy, y: dy * (y + 1), saves="output", inplace=torch.expm1_)


@jit
def _log(z: tl.tensor) -> tl.tensor:
    return libdevice.log(z)


@jit
def _log_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy / z


declare("log", torch.log, _log, _log_backward, lambda dy, z: dy / z, inplace=torch.log_, inverse=torch.exp)


@jit
def _log1p(z: tl.tensor) -> tl.tensor:
    return libdevice.log1p(z)


@jit
def _log1p_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy / (1.0 + z)


declare(
    "log1p", torch.log1p, _log1p, _log1p_backward, lambda dy, z: dy / (1 + z), inplace=torch.log1p_, inverse=torch.expm1
)


@jit
def _erf(z: tl.tensor) -> tl.tensor:
    return tl.erf(z)


@jit
def _erf_backward(dy: tl.tensor, z: tl.tensor) -> tl.tensor:
    return dy * 1.1283791670955126 * libdevice.exp(-z * z)  # 2 / sqrt(pi)


declare(
    "erf",
    torch.erf,
    _erf,
    _erf_backward,
    lambda dy, z: 2 / math.sqrt(math.pi) * torch.exp(-z * z) * dy,
    inplace=torch.erf_,
    inverse=torch.erfinv,
)
