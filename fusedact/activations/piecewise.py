"""Piecewise constant functions, whose gradient is zero."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedact.activations.definition import declare
from fusedact.language import jit, tl


@jit
def _flat_backward(dy: tl.tensor, _: tl.tensor) -> tl.tensor:
    return tl.zeros_like(dy)


def _flat_gradient(dy: Tensor, *_: object) -> Tensor:
    return torch.zeros_like(dy)


@jit
def _ceil(z: tl.tensor) -> tl.tensor:
    return tl.where((z > 0) & (z < 1), 1.0, tl.ceil(z))  # on a GPU, `ceil` takes a subnormal number for 0


declare("ceil", torch.ceil, _ceil, _flat_backward, _flat_gradient, saves="nothing", inplace=torch.ceil_)


@jit
def _floor(z: tl.tensor) -> tl.tensor:
    return -_ceil(-z)


declare("floor", torch.floor, _floor, _flat_backward, _flat_gradient, saves="nothing", inplace=torch.floor_)


@jit
def _round(z: tl.tensor) -> tl.tensor:
    # Past 2^23 a float32 has no fraction, so the addition rounds half to even. Triton 3.6 has no rint for AMD.
    size = tl.where(tl.abs(z) < 8388608.0, tl.abs(z) + 8388608.0 - 8388608.0, tl.abs(z))
    return tl.where(z < 0, -size, size)


declare("round", torch.round, _round, _flat_backward, _flat_gradient, saves="nothing", inplace=torch.round_)


@jit
def sign(z: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, 1.0, tl.where(z < 0, -1.0, 0.0))


declare("sign", torch.sign, sign, _flat_backward, _flat_gradient, saves="nothing", inplace=Tensor.sign_)


@jit
def _step(z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, 1.0, alpha)


@jit
def _step_backward(dy: tl.tensor, _: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.zeros_like(dy)


def _step_reference(z: Tensor, alpha: float) -> Tensor:
    return torch.where(z > 0, z.sign(), alpha)  # sign() in place of 1 keeps the result in the autograd graph


declare("step", _step_reference, _step, _step_backward, _flat_gradient, saves="nothing", defaults={"alpha": 0.0})
