"""Convolutions with a fused epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusedact.activations import ActivationLike
from fusedact.dispatch import dispatch
from fusedact.ir import Factor
from fusedact.ops.convolution import (
    CONV1D,
    CONV2D,
    CONV3D,
    CONV_TRANSPOSE1D,
    CONV_TRANSPOSE2D,
    CONV_TRANSPOSE3D,
    DEPTHWISE_CONV2D,
)

PerAxis = int | Sequence[int]
Padding = str | PerAxis | Sequence[Sequence[int]]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.conv1d` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * conv1d(input, weight) + bias + residual) + output_residual

    `input` is `([batch,] channels, length)` and `weight` is `(out_channels, channels / groups, kernel_size)`. The
    result is `([batch,] out_channels, out_length)`. The other arguments and the errors are those of `conv2d`.

    A causal convolution pads only on the left, with `padding=((kernel_size - 1, 0),)`.

    Example:
        >>> signal, difference = torch.tensor([[1.0, 4.0, 2.0]]), torch.tensor([[[-1.0, 1.0]]])
        >>> fusedact.conv1d(signal, difference, padding=((1, 0),), activation="relu")
        tensor([[1., 3., 0.]])
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(CONV1D.of(stride, padding, dilation, groups), activation, operands)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.conv2d` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * conv2d(input, weight) + bias + residual) + output_residual

    `bias` and the keyword tensors take any shape that broadcasts to the result, and a 1-D one is per channel.

    Args:
        input: `([batch,] channels, height, width)`. Only the batch may be empty.
        weight: `(out_channels, channels / groups, kernel_height, kernel_width)`, of the input's dtype.
        bias: Added after `scale`. It has the input's dtype or is float32.
        stride: One integer, or one for each axis.
        padding: One integer, one for each axis, a pair `(before, after)` for each axis, "valid" or "same". At any
            stride, "same" gives `ceil(size / stride)` outputs, and puts an odd zero after the axis.
        dilation: One integer, or one for each axis.
        groups: The count of separate groups into which the channels are split.
        activation: None, a name such as "relu", an `Activation`, or an elementwise module or function.
        prelu_weight: The slope of the activation "prelu".
        scale: A number or a tensor that multiplies the convolution. It leaves the result's dtype alone.
        residual: Added before the activation. It promotes the result's dtype, as `+` does.
        output_scale: Like `scale`, after the activation.
        output_residual: Like `residual`, after `output_scale`.

    Returns:
        `([batch,] out_channels, out_height, out_width)`, in channels_last if the input or the weight is.

    Raises:
        ValueError: The shapes, the geometry or the devices do not fit, or the activation is unknown.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> images, weight, bias = torch.randn(2, 8, 9, 7), torch.randn(8, 8, 3, 3), torch.randn(8)
        >>> y = fusedact.conv2d(images, weight, bias, padding=1, activation="silu", output_residual=images)
        >>> expected = images + torch.nn.functional.silu(torch.conv2d(images, weight, bias, padding=1))
        >>> torch.allclose(y, expected, atol=1e-4)
        True
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(CONV2D.of(stride, padding, dilation, groups), activation, operands)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.conv3d` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * conv3d(input, weight) + bias + residual) + output_residual

    `input` is `([batch,] channels, depth, height, width)` and `weight` is `(out_channels, channels / groups, kd, kh,
    kw)`. The other arguments and the errors are those of `conv2d`.

    Example:
        >>> clips, weight = torch.randn(2, 3, 4, 8, 8), torch.randn(16, 3, 3, 3, 3)
        >>> fusedact.conv3d(clips, weight, stride=(1, 2, 2), padding=1, activation="gelu").shape
        torch.Size([2, 16, 4, 4, 4])
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(CONV3D.of(stride, padding, dilation, groups), activation, operands)


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`conv2d` with one group for each input channel.

        output_scale * activation(scale * conv2d(input, weight) + bias + residual) + output_residual

    `input` is `([batch,] channels, height, width)` and `weight` is `(channels * multiplier, 1, kh, kw)`. The result has
    `channels * multiplier` channels. The other arguments and the errors are those of `conv2d`.

    Example:
        >>> images, weight = torch.randn(2, 8, 9, 7), torch.randn(16, 1, 3, 3)
        >>> fusedact.depthwise_conv2d(images, weight, stride=2, padding="same", activation="relu6").shape
        torch.Size([2, 16, 5, 4])
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(DEPTHWISE_CONV2D.of(stride, padding, dilation, 0), activation, operands)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.conv_transpose1d` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * conv_transpose1d(input, weight) + bias + residual) + output_residual

    `input` is `([batch,] channels, length)` and `weight` is `(channels, out_channels / groups, kernel_size)`. The other
    arguments and the errors are those of `conv_transpose2d`.

    Example:
        >>> signal, repeat = torch.tensor([[1.0, -2.0, 3.0]]), torch.ones(1, 1, 2)
        >>> fusedact.conv_transpose1d(signal, repeat, stride=2, activation="relu")
        tensor([[1., 1., 0., 0., 3., 3.]])
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(CONV_TRANSPOSE1D.of(stride, padding, output_padding, groups, dilation), activation, operands)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.conv_transpose2d` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * conv_transpose2d(input, weight) + bias + residual) + output_residual

    `bias` and the keywords are those of `conv2d`. `stride`, `padding`, `output_padding` and `dilation` are each one
    integer, or one for each axis.

    Args:
        input: `([batch,] channels, height, width)`. Only the batch may be empty.
        weight: `(channels, out_channels / groups, kernel_height, kernel_width)`, of the input's dtype.
        padding: How much is cropped from both ends of each axis of the result.
        output_padding: How much is added after each axis. It must be less than the stride or the dilation.

    Returns:
        `([batch,] out_channels, out_height, out_width)`, in channels_last if the input or the weight is. An axis has
        the size `(size - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1`.

    Raises:
        ValueError: The shapes, the geometry or the devices do not fit, or the activation is unknown.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> images, weight = torch.randn(2, 16, 4, 4), torch.randn(16, 8, 4, 4)
        >>> fusedact.conv_transpose2d(images, weight, stride=2, padding=1, activation="tanh").shape
        torch.Size([2, 8, 8, 8])
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(CONV_TRANSPOSE2D.of(stride, padding, output_padding, groups, dilation), activation, operands)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    scale: Factor = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.conv_transpose3d` and the pointwise ops that follow it, fused.

        output_scale * activation(scale * conv_transpose3d(input, weight) + bias + residual) + output_residual

    `input` is `([batch,] channels, depth, height, width)` and `weight` is `(channels, out_channels / groups, kd, kh,
    kw)`. The other arguments and the errors are those of `conv_transpose2d`.

    Example:
        >>> volumes, weight = torch.randn(1, 8, 2, 3, 4), torch.randn(8, 4, 2, 2, 2)
        >>> fusedact.conv_transpose3d(volumes, weight, stride=2, activation="relu").shape
        torch.Size([1, 4, 4, 6, 8])
    """
    operands = input, weight, bias, scale, residual, prelu_weight, output_scale, output_residual
    return dispatch(CONV_TRANSPOSE3D.of(stride, padding, output_padding, groups, dilation), activation, operands)
