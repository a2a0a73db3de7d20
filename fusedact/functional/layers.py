"""Matrix products with a fused epilogue, and the epilogue alone."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusedact.activations import ActivationLike, resolve
from fusedact.activations import activation as with_params
from fusedact.dispatch import dispatch
from fusedact.ir import Factor
from fusedact.ops.matmul import LINEAR_OP, MATMUL
from fusedact.ops.pointwise import APPLY_ACTIVATION, BIAS_ACTIVATION


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.linear` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * (input @ weight.T) + bias + residual) + output_residual

    `bias` and the keyword tensors take any shape that broadcasts to the result, and all of them get gradients. A term
    that is None is left out, and costs nothing.

    Args:
        input: `(..., in_features)`.
        weight: `(out_features, in_features)`, of the input's dtype.
        bias: Added after `scale`. It has the input's dtype or is float32.
        activation: None, a name such as "relu", an `Activation`, or an elementwise module or function.
        prelu_weight: The slope of the activation "prelu".
        scale: A number or a tensor that multiplies the product. It leaves the result's dtype alone.
        residual: Added before the activation. It promotes the result's dtype, as `+` does.
        output_scale: Like `scale`, after the activation.
        output_residual: Like `residual`, after `output_scale`.

    Returns:
        `(..., out_features)`.

    Raises:
        ValueError: The shapes or the devices do not fit, or the activation is unknown.
        TypeError: An argument has the wrong type or dtype.
        RuntimeError: A route that `options` forces cannot run the call.

    Example:
        >>> x, weight, bias = torch.randn(4, 16), torch.randn(16, 16), torch.randn(16)
        >>> y = fusedact.linear(x, weight, bias, activation="gelu", output_scale=0.5, output_residual=x)
        >>> torch.allclose(y, x + 0.5 * torch.nn.functional.gelu(x @ weight.T + bias), atol=1e-5)
        True
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(LINEAR_OP, activation, operands)


def matmul(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`torch.matmul` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * (input @ other) + bias + residual) + output_residual

    `input` is `(..., rows, depth)`, `other` is `(..., depth, columns)`, and the result is `(..., rows, columns)`. As in
    `torch.matmul`, the leading dimensions broadcast and either factor may be a vector. Our kernels read a transposed or
    broadcast factor without copying it. The other arguments and the errors are those of `linear`.

    Example:
        >>> queries, keys = torch.randn(2, 5, 16), torch.randn(2, 7, 16)
        >>> scores = fusedact.matmul(queries, keys.mT, scale=0.25, activation="tanh")
        >>> torch.allclose(scores, torch.tanh(0.25 * queries @ keys.mT), atol=1e-5)
        True
    """
    operands = input, other, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(MATMUL, activation, operands)


def bias_activation(
    input: Tensor, bias: Tensor | None, *, activation: ActivationLike, prelu_weight: Tensor | None = None
) -> Tensor:
    """`activation(input + bias)`, in one pass over memory.

    Args:
        input: A tensor of any shape, which the result shares.
        bias: None, or any shape that broadcasts to the input's. It has the input's dtype or is float32.
        activation: None, a name such as "relu", an `Activation`, or an elementwise module or function.
        prelu_weight: The slope of the activation "prelu". It broadcasts as `bias` does.

    Raises:
        ValueError: The shapes or the devices do not fit, or the activation is unknown.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> fusedact.bias_activation(torch.tensor([[1.0, 2.0]]), torch.tensor([-3.0, 3.0]), activation="relu")
        tensor([[0., 5.]])
    """
    return dispatch(BIAS_ACTIVATION, activation, (input, None, bias, prelu_weight))


def apply_activation(
    x: Tensor, activation: ActivationLike, prelu_weight: Tensor | None = None, leakyrelu_alpha: float | None = None
) -> Tensor:
    """`activation(x)`, for any activation that fusedact knows.

    Args:
        x: A tensor of any shape.
        activation: None, a name such as "relu", an `Activation`, or an elementwise module or function.
        prelu_weight: The slope of the activation "prelu". It and `x` broadcast against each other.
        leakyrelu_alpha: The slope of a leaky ReLU. Other activations ignore it.

    Returns:
        A tensor of the shape of `x`, unless `prelu_weight` enlarges that.

    Raises:
        ValueError: The activation is unknown, or `prelu_weight` is missing, unwanted or does not broadcast.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> fusedact.apply_activation(torch.tensor([-4.0, 2.0]), "leakyrelu", leakyrelu_alpha=0.25)
        tensor([-1.,  2.])
    """
    if leakyrelu_alpha is not None:
        named = resolve(activation)
        if named.name in ("leakyrelu", "leaky_relu"):
            activation = with_params(named.name, **dict.fromkeys(named.params, leakyrelu_alpha))
    if isinstance(x, Tensor) and isinstance(prelu_weight, Tensor):
        x = _grown(x, prelu_weight.shape)
    return dispatch(APPLY_ACTIVATION, activation, (x, None, None, prelu_weight))


def _grown(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` broadcast along the axes where only `shape` is larger than 1: TensorFlow.js lets PReLU's slope do that."""
    rank = max(x.dim(), len(shape))
    own, other = [(1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (x.shape, shape)]
    grown = tuple([b if a == 1 else a for a, b in zip(own, other)])
    return x if grown == tuple(x.shape) else x.expand(grown)
