"""One layer or block to measure, as a fusedact call and as the PyTorch code that a user would otherwise write."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedact
from fusedact.activations import resolve
from fusedact.functional.losses import cross_entropy

Tensors = dict[str, Tensor]
Pointwise = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    activation: str
    shapes: Mapping[str, tuple[int, ...]]  # by the op's argument names
    settings: Mapping[str, Any] = field(default_factory=dict)  # the arguments that are not tensors
    channels_last: bool = False

    @property
    def is_conv2d(self) -> bool:
        return self.op in ("conv2d", "depthwise_conv2d")

    def tensors(self, device: torch.device, dtype: torch.dtype) -> Tensors:
        """Random, with weights scaled so that every layer's output has unit variance."""
        generator, tensors = torch.Generator(device).manual_seed(0), {}
        for name, shape in self.shapes.items():
            fan_in = math.prod(shape[1:]) if "weight" in name or "lora" in name else shape[-2] if name == "other" else 1
            tensor = torch.randn(shape, device=device, generator=generator).mul_(fan_in**-0.5).to(dtype)
            channels_last = self.channels_last and len(shape) == 4
            tensors[name] = tensor.to(memory_format=torch.channels_last) if channels_last else tensor
        return tensors

    @property
    def fused(self) -> Callable[..., Tensor]:
        return partial(getattr(fusedact, self.op), activation=self.activation, **self.settings)

    @property
    def eager(self) -> Callable[..., Tensor]:
        activation = resolve(self.activation)
        reference, values = activation.definition.reference, activation.values
        return partial(_EAGER[self.op], (lambda z: reference(z, *values)) if values else reference, **self.settings)


class LossCase(Case):
    """The labels follow from the shapes, and one in seven is ignored. Without a weight, the input is the logits."""

    @property
    def fused(self) -> Callable[..., Tensor]:
        def run(input: Tensor, **head: Any) -> Tensor:
            target = self._labels(input.device)
            if not head:
                return cross_entropy(input, target, reduction="none")
            head |= {"activation": self.activation, **self.settings}
            return fusedact.linear_cross_entropy(input, target=target, reduction="sum", **head)

        return run

    @property
    def eager(self) -> Callable[..., Tensor]:
        def run(input: Tensor, **head: Tensor) -> Tensor:
            z = Case("", "linear", self.activation, {}).eager(input=input, **head) if head else input
            z = z * scale if (scale := self.settings.get("output_scale")) else z
            z = z.to(torch.promote_types(z.dtype, torch.float32))
            return F.cross_entropy(z, self._labels(z.device), reduction="sum" if head else "none")

        return run

    def _labels(self, device: torch.device) -> Tensor:
        rows, classes = self.shapes["input"]
        classes, _ = self.shapes.get("weight", (classes, None))
        numbers = torch.arange(rows, device=device)
        return torch.where(numbers % 7 == 1, -100, numbers * 7919 % classes)


def _layer(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def layer(act: Pointwise, residual: Tensor | None = None, **arguments: Any) -> Tensor:
        z = product(**arguments)
        return act(z if residual is None else z + residual)

    return layer


def _conv2d(input: Tensor, weight: Tensor, **arguments: Any) -> Tensor:
    return F.conv2d(input, weight, groups=input.shape[1] // weight.shape[1], **arguments)


def _lora_linear(
    act: Pointwise, input: Tensor, weight: Tensor, bias: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float
) -> Tensor:
    return act(F.linear(input, weight, bias) + F.linear(F.linear(input, lora_a), lora_b) * scaling)


def _mlp(
    act: Pointwise,
    input: Tensor,
    weight1: Tensor,
    bias1: Tensor,
    weight2: Tensor,
    bias2: Tensor,
    output_scale: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    y = F.linear(act(F.linear(input, weight1, bias1)), weight2, bias2)
    y = y if output_scale is None else output_scale * y
    return y if residual is None else residual + y


def _gated_mlp(act: Pointwise, input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    return F.linear(act(F.linear(input, gate_weight)) * F.linear(input, up_weight), down_weight)


_AS_IN_PYTORCH = (
    "conv1d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "batch_norm",
    "group_norm",
)
_EAGER: dict[str, Callable[..., Tensor]] = {
    **{op: _layer(getattr(F, op)) for op in _AS_IN_PYTORCH},
    "rms_norm": _layer(F.rms_norm),
    "conv2d": _layer(_conv2d),
    "depthwise_conv2d": _layer(_conv2d),
    "linear": lambda act, input, weight, bias=None: act(F.linear(input, weight, bias)),
    "matmul": lambda act, input, other, bias: act(input @ other + bias),
    "bias_activation": lambda act, input, bias: act(input + bias),
    "gated_activation": lambda act, gate, up: act(gate) * up,
    "lora_linear": _lora_linear,
    "mlp": _mlp,
    "gated_mlp": _gated_mlp,
}


def linear(name: str, rows: int, inner: int, outer: int, activation: str, bias: bool = True) -> Case:
    shapes = {"input": (rows, inner), "weight": (outer, inner)} | ({"bias": (outer,)} if bias else {})
    return Case(f"{name} {rows}x{inner} to {outer}", "linear", activation, shapes)


def gating(name: str, rows: int, hidden: int, activation: str) -> Case:
    shapes = dict.fromkeys(("gate", "up"), (rows, hidden))
    return Case(f"{name} gating of {rows}x{hidden}", "gated_activation", activation, shapes)


def head_and_loss(name: str, rows: int, features: int, classes: int, cap: int | None = None) -> Case:
    shapes = {"input": (rows, features), "weight": (classes, features)}
    label = f"{name} {rows}x{features} to {classes}" + ", capped" * bool(cap)
    return LossCase(label, "linear_cross_entropy", "tanh" if cap else "linear", shapes, {"output_scale": cap})


def lora(name: str, rows: int, inner: int, outer: int, rank: int, activation: str) -> Case:
    base = linear(name, rows, inner, outer, activation)
    shapes = {**base.shapes, "lora_a": (rank, inner), "lora_b": (outer, rank)}
    return Case(f"{base.name}, rank {rank}", "lora_linear", activation, shapes, {"scaling": 2})


def block(
    name: str, rows: int, width: int, hidden: int, activation: str, gated: bool = False, scaled: bool = False
) -> Case:
    """A `scaled` block ends in a layer scale and a residual."""
    first, last = (hidden, width), (width, hidden)
    shapes: dict[str, tuple[int, ...]] = {"input": (rows, width)}
    if gated:
        shapes |= {"gate_weight": first, "up_weight": first, "down_weight": last}
    else:
        shapes |= {"weight1": first, "bias1": (hidden,), "weight2": last, "bias2": (width,)}
    shapes |= {"output_scale": (width,), "residual": (rows, width)} if scaled else {}
    label = f"{name} {rows}x{width}, hidden {hidden}" + ", scaled + skip" * scaled
    return Case(label, "gated_mlp" if gated else "mlp", activation, shapes)


def convolution(
    name: str,
    batch: int,
    size: int,
    inner: int | None,
    outer: int,
    taps: int,
    stride: int,
    activation: str,
    *,
    channels_last: bool,
    residual: bool = False,
) -> Case:
    """On a square image. Without `inner` channels it is depthwise."""
    shapes = {"input": (batch, inner or outer, size, size), "weight": (outer, inner or 1, taps, taps), "bias": (outer,)}
    shapes |= {"residual": (batch, outer, size // stride, size // stride)} if residual else {}
    channels = f"{inner} to {outer}" if inner else f"depthwise {outer}"
    label = f"{name} {taps}x{taps}/{stride} {channels} at {batch}x{size}x{size}" + " + skip" * residual
    settings = {"stride": stride, "padding": taps // 2}
    op, layout = "conv2d" if inner else "depthwise_conv2d", "NHWC" if channels_last else "NCHW"
    return Case(f"{label}, {layout}", op, activation, shapes, settings, channels_last)


def other_convolution(
    name: str, op: str, input: tuple[int, ...], outer: int, taps: int, stride: int, activation: str, groups: int = 1
) -> Case:
    """Along one or three axes, or transposed. With the usual filters, the stride alone changes the size."""
    transposed, (_, inner, *sizes) = "transpose" in op, input
    weight = (*((inner, outer // groups) if transposed else (outer, inner // groups)), *[taps] * len(sizes))
    settings = {"stride": stride, "padding": (taps - stride) // 2 if transposed else taps // 2, "groups": groups}
    label = f"{name} {op} {taps}/{stride} of {'x'.join(map(str, input))} to {outer}" + f", {groups} groups" * (
        groups > 1
    )
    return Case(label, op, activation, {"input": input, "weight": weight, "bias": (outer,)}, settings)


def norm(
    name: str,
    input: tuple[int, ...],
    activation: str,
    *,
    channels_last: bool,
    groups: int | None = None,
    residual: bool = False,
) -> Case:
    """GroupNorm, or without `groups`, BatchNorm with the batch's own statistics."""
    shapes = {"input": input, "weight": input[1:2], "bias": input[1:2]} | ({"residual": input} if residual else {})
    op = "group_norm" if groups else "batch_norm"
    settings = {"num_groups": groups} if groups else {"running_mean": None, "running_var": None, "training": True}
    label = f"{name} {op} of {'x'.join(map(str, input))}" + " + skip" * residual
    return Case(f"{label}, {'NHWC' if channels_last else 'NCHW'}", op, activation, shapes, settings, channels_last)


def rms_norm(rows: int, width: int, activation: str = "linear", residual: bool = False) -> Case:
    shapes = {"input": (rows, width), "weight": (width,)} | ({"residual": (rows, width)} if residual else {})
    label = f"rms_norm {rows}x{width}" + " + skip" * residual
    return Case(label, "rms_norm", activation, shapes, {"normalized_shape": (width,), "eps": 1e-5})
