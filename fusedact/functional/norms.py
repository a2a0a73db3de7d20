"""BatchNorm, GroupNorm and RMSNorm with a fused epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from fusedact.activations import ActivationLike
from fusedact.compat import AUTOCAST_WIDENS_RMS_NORM
from fusedact.dispatch import dispatch
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import Factor
from fusedact.ops.base import FUSED_DTYPES, untraced
from fusedact.ops.norm import BatchNorm, GroupNorm
from fusedact.ops.rms_norm import RMSNorm
from fusedact.policy.routing import autocast_dtype


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.batch_norm` and the pointwise ops that follow it, fused.

        normalized = (input - mean) / sqrt(variance + eps)
        output_scale * activation(weight * normalized + bias + residual) + output_residual

    Backward keeps the input and computes the pre-activation again, so an activation such as SiLU costs no memory of its
    own. With a residual, it keeps what PyTorch would. The statistics are float32 and the same on every run.

    Args:
        input: `(batch, channels, ...)`, with any number of further axes.
        running_mean, running_var: `(channels,)`. Training updates them in place, and may do without both.
        weight, bias: `(channels,)`. These and the running statistics share one dtype: the input's, or float32.
        training: Whether the mean and variance are the batch's own, and not the running ones.
        momentum: The batch's share in the new running statistics. A new value needs no new plan.
        eps: Is added to the variance.
        activation: None, a name, an `Activation` or an elementwise module or function.
        prelu_weight: The slope, if the activation is "prelu".
        residual, output_scale, output_residual: Any shape that broadcasts to the input's. A 1-D tensor has a value for
            each channel, and `output_scale` may be a number.

    Returns:
        A tensor of the input's shape, in channels_last if the input is. Only a wider residual changes its dtype.

    Raises:
        ValueError: The shapes or the devices do not fit, training has only one value for each channel, or the
            activation is unknown. The running statistics are then as they were.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> images, mean, variance = torch.randn(8, 4, 5, 5) + 3, torch.zeros(4), torch.ones(4)
        >>> y = fusedact.batch_norm(images, mean, variance, training=True, activation="silu")
        >>> y.shape, torch.allclose(mean, 0.1 * images.mean((0, 2, 3)))
        (torch.Size([8, 4, 5, 5]), True)
    """
    if not isinstance(training, bool):
        raise ArgumentTypeError(f"batch_norm: training must be True or False, got {training!r}")
    momentum, eps = _number("batch_norm", "momentum", momentum), _number("batch_norm", "eps", eps)
    if eps < 0 or (training and eps == 0):
        raise ArgumentValueError(f"batch_norm: eps must be {'positive' if training else 'at least 0'}, got {eps}")
    rest = weight, bias, running_mean, running_var, residual, prelu_weight, output_scale, output_residual
    op = BatchNorm(_spatial_dims(input), training)
    if isinstance(input, Tensor) and input.dim() == 1 and input.numel() == 0:  # PyTorch takes it as having no channels
        return dispatch(op, activation, (input.view(0, 0), *rest), (momentum, eps)).view(0)
    return dispatch(op, activation, (input, *rest), (momentum, eps))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.group_norm` and the pointwise ops that follow it, fused.

        normalized = (input - mean) / sqrt(variance + eps)
        output_scale * activation(weight * normalized + bias + residual) + output_residual

    Each sample's channels are split into `num_groups` groups, and each group has its own mean and variance. With as
    many groups as channels, this is InstanceNorm. The other arguments, and what backward keeps, are as in `batch_norm`.

    Returns:
        A tensor of the input's shape. Under a GPU's autocast it is float32, as PyTorch's is.

    Raises:
        ValueError: `num_groups` does not divide the channels, the shapes or the devices do not fit, or the activation
            is unknown.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> images = torch.randn(2, 8, 4, 4).to(memory_format=torch.channels_last)
        >>> y = fusedact.group_norm(images, 4, torch.ones(8), torch.zeros(8), activation="silu")
        >>> y.shape, y.is_contiguous(memory_format=torch.channels_last)
        (torch.Size([2, 8, 4, 4]), True)
    """
    if not isinstance(num_groups, (int, torch.SymInt, Integral)) or isinstance(num_groups, bool):
        raise ArgumentTypeError(f"group_norm: num_groups must be an integer, got {num_groups!r}")
    widens = autocast_dtype(input) is not None and not input.is_cpu and input.dtype in FUSED_DTYPES
    if widens:
        weight, bias = [x.float() if isinstance(x, Tensor) and x.dtype in FUSED_DTYPES else x for x in (weight, bias)]
    operands = input, weight, bias, residual, prelu_weight, output_scale, output_residual
    op = GroupNorm(_spatial_dims(input), int(num_groups), widens)
    return dispatch(op, activation, operands, (_number("group_norm", "eps", eps),))


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
    prelu_weight: Tensor | None = None,
    residual: Tensor | None = None,
    output_scale: Factor = None,
    output_residual: Tensor | None = None,
) -> Tensor:
    """`F.rms_norm` and the pointwise ops that follow it, fused.

        normalized = input / sqrt(mean(input ** 2) + eps)
        output_scale * activation(weight * normalized + bias + residual) + output_residual

    It computes in float32, but keeps no float32 copy: backward reads the input itself, and one number for each mean.

    Args:
        input: `(..., *normalized_shape)`.
        normalized_shape: The input's last sizes, over which each mean is taken.
        weight: Of that shape, in any floating dtype. For Gemma's norm, pass `1 + weight.float()`.
        eps: Is added to the mean. None stands for the machine epsilon of float32, or for float64 tensors, of float64.
        activation: None, a name, an `Activation` or one of torch.nn's activation modules.
        prelu_weight: The slope, if the activation is "prelu".
        bias, residual, output_scale, output_residual: Any shape that broadcasts to the input's. `output_scale` may be
            a number.

    Returns:
        A tensor of the input's shape. It is float32 where CUDA's autocast makes PyTorch's so, and otherwise only a
        wider residual changes its dtype.

    Raises:
        ValueError: The shapes or the devices do not fit, or the activation is unknown.
        TypeError: An argument has the wrong type or dtype.

    Example:
        >>> fusedact.rms_norm(torch.tensor([[1.0, -7.0]]), (2,), torch.tensor([10.0, 1.0]), activation="relu")
        tensor([[2., 0.]])
    """
    if not isinstance(input, Tensor):
        raise ArgumentTypeError(f"rms_norm: input must be a tensor, got {type(input).__name__}")
    if not isinstance(normalized_shape, (tuple, list)):
        raise ArgumentTypeError(f"rms_norm: normalized_shape must be a tuple of sizes, got {normalized_shape!r}")
    axes = len(normalized_shape)
    if not axes or not (input.is_nested or untraced(input.shape[-axes:]) == untraced(normalized_shape)):
        raise ArgumentValueError(
            f"rms_norm: normalized_shape {tuple(normalized_shape)} must be the last sizes of input {tuple(input.shape)}"
        )
    op = RMSNorm(axes, dtype=torch.float32 if autocast_widens_rms_norm(input) else None)
    operands = editable(input), weight, bias, residual, prelu_weight, output_scale, output_residual
    return dispatch(op, activation, operands, (rms_norm_eps(input, eps),))


def autocast_widens_rms_norm(input: Tensor) -> bool:
    is_narrow = input.dtype in (torch.float16, torch.bfloat16)
    return AUTOCAST_WIDENS_RMS_NORM and is_narrow and not input.is_cpu and autocast_dtype(input) is not None


def rms_norm_eps(input: Tensor, eps: float | None) -> float:
    if eps is None:
        return torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _number("rms_norm", "eps", eps)


def editable(input: Tensor, *, widened: bool = False) -> Tensor:
    """What an RMSNorm may keep for backward in the input's place.

    PyTorch keeps a float32 copy of 16-bit input on a CPU, under autocast, and where the model has `widened` it. The
    model may then overwrite the input, as in `x += attention(norm(x))`. So we keep a copy too, in 16 bits.
    """
    is_kept = input.requires_grad and input.element_size() < 4 and torch.is_grad_enabled()
    return input.clone() if is_kept and (widened or input.is_cpu or autocast_widens_rms_norm(input)) else input


def _spatial_dims(input: object) -> int:
    """The op's own checks refuse an input that has none."""
    return max(input.dim() - 2, 0) if isinstance(input, Tensor) else 0


def _number(function: str, name: str, value: float) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, (int, torch.SymFloat, Real)) and not (isinstance(value, Tensor) and value.dim() == 0):
        raise ArgumentTypeError(f"{function}: {name} must be a number, got {value!r}")
    return float(value)
