"""oneDNN's fused CPU kernels. Each function returns None where there is none, or PyTorch's default is faster."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedact.activations import Activation

PostOp = tuple[str, list[float], str]
Kernel = Callable[..., Tensor]  # of (input, weight, bias, residual)

# relu, relu6 and hardtanh are missing because oneDNN's turn NaN into 0, and so does its hardsigmoid.
_POST_OPS: dict[str, tuple[str, str]] = {
    "linear": ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
    "sigmoid": ("sigmoid", ""),
    "tanh": ("tanh", ""),
    "hardswish": ("hardswish", ""),
    "leaky_relu": ("leaky_relu", ""),
    "leakyrelu": ("leaky_relu", ""),
}


def available(dtype: torch.dtype) -> bool:
    ops = torch.ops.mkldnn
    if not (
        torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and hasattr(ops, "_linear_pointwise")
    ):
        return False
    if dtype == torch.float32:
        return True
    return ops._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else ops._is_mkldnn_fp16_supported()


def post_op(activation: Activation) -> PostOp | None:
    if activation.name not in _POST_OPS or 0 in activation.values:  # a slope of 0 is its relu
        return None
    name, algorithm = _POST_OPS[activation.name]
    return name, list(activation.values), algorithm


def pays(M: int, N: int, K: int) -> bool:
    return M * N * K >= 2**22 and min(M, N, K) >= 16


def linear(dtype: torch.dtype, M: int, N: int, K: int, activation: Activation, residual: bool) -> Kernel | None:
    post = post_op(activation)
    if post is None or not available(dtype) or not pays(M, N, K) or (residual and activation.name != "linear"):
        return None
    op = torch.ops.mkldnn._linear_pointwise
    if residual:
        return lambda input, weight, bias, residual: op.binary(input, residual, _dense(weight), _vector(bias), "add")
    return lambda input, weight, bias, _: op.default(input, _dense(weight), _vector(bias), *post)


def mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b)


def convolution(dtype: torch.dtype, geometry: tuple[Any, ...], activation: Activation, residual: bool) -> Kernel | None:
    """`geometry` is padding, stride, dilation and groups. The result is channels_last."""
    post = post_op(activation)
    if post is None or not available(dtype) or (residual and activation.name != "linear"):
        return None
    op = torch.ops.mkldnn._convolution_pointwise
    if residual:
        add = ("add", None, None, [], None)
        return lambda input, weight, bias, residual: op.binary(input, residual, weight, _vector(bias), *geometry, *add)
    return lambda input, weight, bias, _: op.default(input, weight, _vector(bias), *geometry, *post)


def overruns(input: Tensor, weight: Sequence[int], stride: tuple[int, int], padding: Sequence[int]) -> bool:
    """Whether oneDNN's weight gradient could write past its workspace, and crash or be wrong.

    It does for a strided 1x1 filter over channels_last input that has less than one block of channels:
    https://github.com/uxlfoundation/oneDNN/issues/6035
    """
    return weight[2] * weight[3] == 1 and stride != (1, 1) and weight[1] < 16 and not any(padding) and input.is_cpu


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.mT.is_contiguous() else matrix.contiguous()


def _vector(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.reshape(-1).contiguous()
