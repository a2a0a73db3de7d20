"""Layers with the activation fused in. They take torch.nn's arguments, and have its parameters under its names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedact import functional
from fusedact.activations import ActivationLike, resolve
from fusedact.compat import GLOBAL_HOOKS, has_hooks
from fusedact.dispatch import on_dimension_1
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import Factor

__all__ = [
    "FusedConv1d",
    "FusedConv2d",
    "FusedConv3d",
    "FusedConvTranspose1d",
    "FusedConvTranspose2d",
    "FusedConvTranspose3d",
    "FusedGatedMLP",
    "FusedLinear",
    "FusedMLP",
]

_Device = torch.device | str | int | None
_PerAxis = int | tuple[int, ...]


def _are_plain(*layers: nn.Module) -> bool:
    """Whether calling these layers amounts to F.linear. LoRA, pruning, FSDP and offloading all need the call."""
    for layer in layers:
        if type(layer) is not nn.Linear or has_hooks(layer) or "forward" in layer.__dict__:
            return False
    return not any(GLOBAL_HOOKS)


def _held(activation: ActivationLike) -> Any:
    """What a layer stores. Any module but torch.nn's own activations becomes its child."""
    resolved = resolve(activation)
    return activation if resolved.definition.is_untraced else resolved


class _FusedLayer(nn.Module):
    """Takes over a freshly built torch.nn layer.

    It is no subclass of that layer: PEFT and its like would take it for one, and add their term after the activation.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    prelu_weight: Tensor | None
    _plain: ClassVar[Any]  # the torch.nn class, whose methods are called on this layer

    def __init__(self, layer: nn.Module, activation: ActivationLike) -> None:
        super().__init__()
        vars(self).update(vars(layer))
        self.activation = _held(activation)
        self._slope_on_dim_1 = isinstance(activation, nn.PReLU)
        self._initial_slope = activation.init if isinstance(activation, nn.PReLU) else 0.25
        self.register_parameter("prelu_weight", None)
        if resolve(activation).name == "prelu":
            prelu = activation if isinstance(activation, nn.PReLU) else nn.PReLU()
            self.prelu_weight = prelu.to(self.weight.device, self.weight.dtype).weight

    def reset_parameters(self) -> None:
        self._plain.reset_parameters(self)
        if self.prelu_weight is not None:
            nn.init.constant_(self.prelu_weight, self._initial_slope)

    def extra_repr(self) -> str:
        return f"{self._plain.extra_repr(self)}, activation={resolve(self.activation)}"


class FusedLinear(_FusedLayer):
    """`nn.Linear` and an activation: `output_scale * activation(linear(input) + residual) + output_residual`.

    It takes the arguments of `nn.Linear` and loads its `state_dict`. The input is `(..., in_features)` and the result
    is `(..., out_features)`. `forward` takes the other three terms, and raises the errors of `fusedact.linear`.

    Args:
        activation: None, a name, an `Activation`, a function, or a module, whose parameters become the layer's. With
            "prelu" or an `nn.PReLU`, the slope is the parameter `prelu_weight`. An unknown name is a ValueError.

    Example:
        >>> layer = fusedact.nn.FusedLinear(16, 32, activation="gelu")
        >>> layer(torch.randn(4, 16)).shape
        torch.Size([4, 32])
    """

    _plain = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), activation)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        output_scale: Factor = None,
        output_residual: Tensor | None = None,
    ) -> Tensor:
        slope = self.prelu_weight
        if slope is not None and self._slope_on_dim_1 and input.dim() != 2:
            slope = on_dimension_1(slope, input.dim())
        return functional.linear(
            input,
            self.weight,
            self.bias,
            activation=self.activation,
            prelu_weight=slope,
            residual=residual,
            output_scale=output_scale,
            output_residual=output_residual,
        )


class _FusedWindowLayer(_FusedLayer):
    """What torch.nn's convolutions have in common, whether they are transposed or not."""

    _function: ClassVar[Callable[..., Tensor]]
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class _FusedConvolution(_FusedWindowLayer):
    padding: tuple[int, ...] | str
    padding_mode: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _PerAxis,
        stride: _PerAxis = 1,
        padding: _PerAxis | str = 0,
        dilation: _PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        layer = self._plain(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        super().__init__(layer, activation)

    def _sides(self) -> list[int]:
        """The padding before and after each axis, from the last axis to the first, which is F.pad's order."""
        if self.padding == "same":
            totals = [dilation * (taps - 1) for dilation, taps in zip(self.dilation, self.kernel_size)]
        else:
            totals = [0] * len(self.stride) if isinstance(self.padding, str) else [2 * side for side in self.padding]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        output_scale: Factor = None,
        output_residual: Tensor | None = None,
    ) -> Tensor:
        padding: _PerAxis | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._sides(), self.padding_mode), 0
        return self._function(
            input,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            activation=self.activation,
            prelu_weight=self.prelu_weight,
            residual=residual,
            output_scale=output_scale,
            output_residual=output_residual,
        )


class _FusedTransposedConvolution(_FusedWindowLayer):
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _PerAxis,
        stride: _PerAxis = 1,
        padding: _PerAxis = 0,
        output_padding: _PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _PerAxis = 1,
        padding_mode: str = "zeros",
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
    ) -> None:
        geometry = kernel_size, stride, padding, output_padding, groups
        layer = self._plain(in_channels, out_channels, *geometry, bias, dilation, padding_mode, device, dtype)
        super().__init__(layer, activation)

    def _output_padding(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        """What gives the result this size."""
        axes, name = len(self.stride), type(self).__name__
        if isinstance(output_size, Tensor) and output_size.is_floating_point():
            raise ArgumentTypeError(f"{name}: the second argument is output_size. Pass a residual by keyword")
        if len(output_size) not in (axes, input.dim()):
            raise ArgumentValueError(f"{name}: output_size {output_size} must hold {axes} or {input.dim()} sizes")
        geometry = zip(input.shape[-axes:], self.stride, self.padding, self.dilation, self.kernel_size)
        least = [(size - 1) * step - 2 * crop + spread * (taps - 1) + 1 for size, step, crop, spread, taps in geometry]
        extra = tuple([size - smallest for size, smallest in zip(output_size[-axes:], least)])
        if not all([0 <= each < step for each, step in zip(extra, self.stride)]):  # noqa: C419
            most = [smallest + step - 1 for smallest, step in zip(least, self.stride)]
            raise ArgumentValueError(
                f"{name}: input {tuple(input.shape)} gives sizes from {least} to {most}, not output_size {output_size}"
            )
        return extra

    def forward(
        self,
        input: Tensor,
        output_size: Sequence[int] | None = None,
        *,
        residual: Tensor | None = None,
        output_scale: Factor = None,
        output_residual: Tensor | None = None,
    ) -> Tensor:
        return self._function(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.output_padding if output_size is None else self._output_padding(input, output_size),
            self.groups,
            self.dilation,
            activation=self.activation,
            prelu_weight=self.prelu_weight,
            residual=residual,
            output_scale=output_scale,
            output_residual=output_residual,
        )


class FusedConv1d(_FusedConvolution):
    """`nn.Conv1d` and an activation. It is `FusedConv2d` for an input of `([batch,] in_channels, length)`.

    Example:
        >>> layer = fusedact.nn.FusedConv1d(4, 8, 3, padding=2, dilation=2, activation=torch.nn.LeakyReLU(0.1))
        >>> layer(torch.randn(2, 4, 100)).shape
        torch.Size([2, 8, 100])
    """

    _plain, _function = nn.Conv1d, staticmethod(functional.conv1d)


class FusedConv2d(_FusedConvolution):
    """`nn.Conv2d` and an activation: `output_scale * activation(conv(input) + residual) + output_residual`.

    It takes the arguments of `nn.Conv2d` and loads its `state_dict`. The input is `([batch,] in_channels, height,
    width)`. `forward` takes the other three terms, and raises the errors of `fusedact.conv2d`.

    Args:
        activation: None, a name, an `Activation`, a function, or a module, whose parameters become the layer's. With
            "prelu" or an `nn.PReLU`, the slope is the parameter `prelu_weight`. An unknown name is a ValueError.

    Example:
        >>> layer, images = fusedact.nn.FusedConv2d(8, 8, 3, padding=1, activation="relu"), torch.randn(2, 8, 9, 7)
        >>> layer(images, residual=images).shape
        torch.Size([2, 8, 9, 7])
    """

    _plain, _function = nn.Conv2d, staticmethod(functional.conv2d)


class FusedConv3d(_FusedConvolution):
    """`nn.Conv3d` and an activation. It is `FusedConv2d` for an input of `([batch,] in_channels, d, h, w)`.

    Example:
        >>> layer = fusedact.nn.FusedConv3d(3, 8, 3, stride=(1, 2, 2), padding=1, activation="silu")
        >>> layer(torch.randn(2, 3, 4, 8, 8)).shape
        torch.Size([2, 8, 4, 4, 4])
    """

    _plain, _function = nn.Conv3d, staticmethod(functional.conv3d)


class FusedConvTranspose1d(_FusedTransposedConvolution):
    """`nn.ConvTranspose1d` and an activation. It is `FusedConvTranspose2d` for `([batch,] in_channels, length)`.

    Example:
        >>> layer = fusedact.nn.FusedConvTranspose1d(8, 4, 16, stride=8, padding=4, activation="tanh")
        >>> layer(torch.randn(2, 8, 10)).shape
        torch.Size([2, 4, 80])
    """

    _plain, _function = nn.ConvTranspose1d, staticmethod(functional.conv_transpose1d)


class FusedConvTranspose2d(_FusedTransposedConvolution):
    """`nn.ConvTranspose2d` and an activation: `output_scale * activation(conv(input) + residual) + output_residual`.

    It takes the arguments of `nn.ConvTranspose2d` and loads its `state_dict`. The input is `([batch,] in_channels,
    height, width)`. As in PyTorch, the second argument of `forward` is `output_size`, so the other three terms are
    keywords. It raises the errors of `fusedact.conv_transpose2d`, and a ValueError for a size that it cannot give.
    It is no subclass of PyTorch's layer, so `spectral_norm` must be told that the output channels are `dim=1`.

    Args:
        activation: As for `FusedConv2d`.

    Example:
        >>> layer = fusedact.nn.FusedConvTranspose2d(8, 4, 3, stride=2, padding=1, activation="relu")
        >>> layer(torch.randn(2, 8, 5, 5), output_size=(10, 9)).shape
        torch.Size([2, 4, 10, 9])
    """

    _plain, _function = nn.ConvTranspose2d, staticmethod(functional.conv_transpose2d)


class FusedConvTranspose3d(_FusedTransposedConvolution):
    """`nn.ConvTranspose3d` and an activation. It is `FusedConvTranspose2d` for `([batch,] in_channels, d, h, w)`.

    Example:
        >>> layer = fusedact.nn.FusedConvTranspose3d(8, 4, 2, stride=2, activation="relu")
        >>> layer(torch.randn(1, 8, 2, 3, 4)).shape
        torch.Size([1, 4, 4, 6, 8])
    """

    _plain, _function = nn.ConvTranspose3d, staticmethod(functional.conv_transpose3d)


class _FusedBlock(nn.Module):
    def __init__(self, activation: ActivationLike) -> None:
        super().__init__()
        self.activation = _held(activation)
        if resolve(activation).name == "prelu":
            raise ValueError(f"{type(self).__name__} does not take prelu, whose slope is learned: use FusedLinear")

    def extra_repr(self) -> str:
        return f"activation={resolve(self.activation)}"


def _finish_block(output: Tensor, output_scale: Factor, residual: Tensor | None) -> Tensor:
    """What the fused blocks do after their last layer. Their scale never widens the dtype."""
    if output_scale is not None:
        output = (output * output_scale).to(output.dtype)
    return output if residual is None else output + residual


class FusedMLP(_FusedBlock):
    """`residual + output_scale * fc2(activation(fc1(input)))`, which keeps one hidden tensor for backward.

    The children are ordinary `nn.Linear` layers. Once one is hooked or replaced, the block calls them one by one. The
    input is `(..., in_features)` and the result is `(..., out_features)`. `forward` raises the errors of
    `fusedact.mlp`.

    Args:
        hidden_features: The width between the two layers.
        out_features: By default, `in_features`.
        activation: A name, an `Activation`, a function, or a module, which becomes a child. "prelu" is a ValueError.
        bias: Whether the layers have biases.

    Example:
        >>> block, x = fusedact.nn.FusedMLP(16, 64, activation="gelu"), torch.randn(4, 16)
        >>> block(x, residual=x, output_scale=0.5).shape
        torch.Size([4, 16])
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: ActivationLike,
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation)
        out_features = in_features if out_features is None else out_features
        self.fc1 = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.fc2 = nn.Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor, residual: Tensor | None = None, *, output_scale: Factor = None) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        if _are_plain(fc1, fc2):
            weights = fc1.weight, fc1.bias, fc2.weight, fc2.bias
            return functional.mlp(
                input, *weights, activation=self.activation, residual=residual, output_scale=output_scale
            )
        return _finish_block(fc2(functional.apply_activation(fc1(input), self.activation)), output_scale, residual)


class FusedGatedMLP(_FusedBlock):
    """`residual + output_scale * down_proj(activation(gate_proj(input)) * up_proj(input))`: SwiGLU by default.

    It keeps two hidden tensors for backward. The children are ordinary `nn.Linear` layers. Once one is hooked or
    replaced, only the gating is fused. The arguments, shapes and errors are those of `FusedMLP`.

    Example:
        >>> block = fusedact.nn.FusedGatedMLP(16, 48, bias=False)
        >>> block(torch.randn(4, 16)).shape
        torch.Size([4, 16])
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: ActivationLike = "silu",
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation)
        out_features = in_features if out_features is None else out_features
        self.gate_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.up_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = nn.Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor, residual: Tensor | None = None, *, output_scale: Factor = None) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if _are_plain(gate, up, down):
            return functional.gated_mlp(
                input,
                gate.weight,
                up.weight,
                down.weight,
                activation=self.activation,
                gate_bias=gate.bias,
                up_bias=up.bias,
                down_bias=down.bias,
                residual=residual,
                output_scale=output_scale,
            )
        hidden = functional.gated_activation(gate(input), up(input), activation=self.activation)
        return _finish_block(down(hidden), output_scale, residual)
