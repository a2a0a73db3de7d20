"""A linear layer with a low-rank adapter."""

from __future__ import annotations

from numbers import Real

import torch
from torch import Tensor

from fusedact.activations import ActivationLike
from fusedact.dispatch import dispatch
from fusedact.errors import ArgumentTypeError
from fusedact.ir import Factor
from fusedact.ops.lora import LORA_LINEAR


def lora_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    *,
    scaling: float = 1.0,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`linear` with a LoRA adapter, whose product is added in place to that of `weight`.

        product = input @ weight.T + scaling * (input @ lora_a.T @ lora_b.T)
        output_scale * activation(scale * product + bias + residual) + output_residual

    The other arguments, the result and the errors are those of `linear`.

    Args:
        lora_a: `(rank, in_features)`. It has the input's dtype, or is float32 beside a 16-bit input. The adapter then
            computes in float32, and backward keeps no float32 copy of the input. Autocast narrows it, like `weight`.
        lora_b: `(out_features, rank)`, of the dtype of `lora_a`.
        scaling: A number, usually `lora_alpha / rank`.

    Example:
        >>> x, weight, a, b = torch.randn(4, 16), torch.randn(8, 16), torch.randn(2, 16), torch.randn(8, 2)
        >>> y = fusedact.lora_linear(x, weight, None, a, b, scaling=0.5, activation="relu")
        >>> torch.allclose(y, (x @ (weight + 0.5 * b @ a).T).relu(), atol=1e-4)
        True
    """
    if isinstance(scaling, bool) or not isinstance(scaling, (float, int, torch.SymFloat, torch.SymInt, Real)):
        raise ArgumentTypeError(f"lora_linear: scaling must be a number, got {type(scaling).__name__}")
    operands = LORA_LINEAR.arrange(
        input=input,
        weight=weight,
        lora_a=lora_a,
        lora_b=lora_b,
        scaling=scaling,
        scale=scale,
        bias=bias,
        residual=residual,
        prelu_weight=prelu_weight,
        output_scale=output_scale,
        output_residual=output_residual,
    )
    return dispatch(LORA_LINEAR, activation, operands)
