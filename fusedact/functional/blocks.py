"""Feed-forward blocks, and the gating in their middle."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedact.activations import ActivationLike
from fusedact.dispatch import dispatch
from fusedact.ir import Factor
from fusedact.ops.block import GATED_MLP, MLP
from fusedact.ops.pointwise import GATED_ACTIVATION


def mlp(
    input: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    *,
    activation: ActivationLike,
    residual: Tensor | None = None,
    output_scale: Factor = None,
) -> Tensor:
    """Two linear layers with an activation between them: a transformer's feed-forward block.

        hidden = activation(input @ weight1.T + bias1)
        residual + output_scale * (hidden @ weight2.T + bias2)

    It keeps one hidden-size tensor for backward, where PyTorch keeps two with an activation such as GELU.

    Args:
        input: `(..., in_features)`.
        weight1: `(hidden_features, in_features)`, of the input's dtype.
        bias1: None, or usually `(hidden_features,)`. It has the input's dtype or is float32.
        weight2: `(out_features, hidden_features)`, of the input's dtype.
        bias2: Like `bias1`, and usually `(out_features,)`.
        activation: A name such as "gelu", an `Activation`, or an elementwise module or function, but not PReLU.
        residual: Any shape that broadcasts to the result. It promotes the result's dtype, as `+` does.
        output_scale: A number, or a tensor that broadcasts to the result. It leaves the result's dtype alone.

    Returns:
        `(..., out_features)`.

    Raises:
        ValueError: The shapes or the devices do not fit, or the activation is unknown or is PReLU.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> x, first, second = torch.randn(4, 8), torch.randn(32, 8), torch.randn(8, 32)
        >>> y = fusedact.mlp(x, first, None, second, None, activation="relu", residual=x)
        >>> torch.allclose(y, x + (x @ first.T).relu() @ second.T, atol=1e-4)
        True
    """
    return dispatch(MLP, activation, (input, weight1, bias1, weight2, bias2, output_scale, residual))


def gated_mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: ActivationLike = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
) -> Tensor:
    """A gated feed-forward block, which is SwiGLU by default.

        hidden = activation(input @ gate_weight.T + gate_bias) * (input @ up_weight.T + up_bias)
        residual + output_scale * (hidden @ down_weight.T + down_bias)

    It keeps two hidden-size tensors for backward, where PyTorch keeps four.

    `gate_weight` and `up_weight` are both `(hidden_features, in_features)`, and may be the two halves of one packed
    weight. `down_weight` is `(out_features, hidden_features)`. The other arguments, the result's shape and the errors
    are those of `mlp`.

    Example:
        >>> x, packed, down = torch.randn(4, 8), torch.randn(2 * 24, 8) / 4, torch.randn(8, 24)
        >>> gate, up = (x @ packed.T).chunk(2, dim=-1)
        >>> y = fusedact.gated_mlp(x, *packed.chunk(2), down)
        >>> torch.allclose(y, (torch.nn.functional.silu(gate) * up) @ down.T, atol=1e-4)
        True
    """
    operands = input, gate_weight, gate_bias, up_weight, up_bias, down_weight, down_bias, output_scale, residual
    return dispatch(GATED_MLP, activation, operands)


def gated_activation(gate: Tensor, up: Tensor, *, activation: ActivationLike = "silu") -> Tensor:
    """`activation(gate) * up`, the middle of a gated block. On a GPU it is one kernel forward and one backward.

    Backward keeps `gate` and `up`, and computes the activation again.

    Args:
        gate, up: Two tensors of one shape, which the result shares. Their dtypes promote, as for `*`.
        activation: A name such as "gelu", an `Activation`, or an elementwise module or function, but not PReLU.

    Raises:
        ValueError: The shapes or the devices differ, or the activation is unknown or is PReLU.
        TypeError: `gate` or `up` is not a tensor.

    Example:
        >>> fusedact.gated_activation(torch.tensor([-1.0, 2.0]), torch.tensor([5.0, 3.0]), activation="relu")
        tensor([0., 6.])
    """
    if isinstance(gate, Tensor) and isinstance(up, Tensor) and gate.dtype != up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return dispatch(GATED_ACTIVATION, activation, (gate, None, None, up))
