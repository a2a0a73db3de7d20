"""BatchNorm and GroupNorm: which elements share their statistics, and PyTorch's kernels for each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact import compat
from fusedact.activations import Activation
from fusedact.errors import ArgumentValueError
from fusedact.ir.layout import Layout
from fusedact.ops.base import Shape
from fusedact.ops.norm_base import AFFINE, RUNNING, TAIL, Norm, NormArguments, in_memory_format

aten = torch.ops.aten


@dataclass(frozen=True)
class BatchNorm(Norm):
    name = "batch_norm"
    operands = ("input", *AFFINE, *RUNNING, *TAIL.operands)
    numbers: ClassVar[Mapping[str, float]] = {"momentum": 0.1, "eps": 1e-5}

    spatial_dims: int = 0
    training: bool = False

    @property
    def attributes(self) -> list[int]:
        return [self.spatial_dims, int(self.training)]

    @property
    def measures(self) -> bool:
        return bool(self.training)

    @property
    def updated(self) -> tuple[str, ...]:
        return RUNNING if self.training else ()

    def statistics_shape(self, input: Shape) -> Shape:
        return (1, input[1], *[1] * self.spatial_dims)

    def check(self, activation: Activation, operands: Sequence[object]) -> None:
        super().check(activation, operands)
        running = [x for name, x in self.named(operands).items() if name in RUNNING and isinstance(x, Tensor)]
        if len(running) == 1 or not (running or self.training):
            needed = "must both be given, or both be None" if self.training else "are needed unless training is True"
            raise ArgumentValueError(f"batch_norm: running_mean and running_var {needed}")
        if torch.is_grad_enabled() and any([x.requires_grad for x in running]):  # noqa: C419
            raise ArgumentValueError("batch_norm: running_mean and running_var cannot have gradients")

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        super().check_shapes(shapes)
        batch, _, *sizes = shapes["input"]
        if self.training and math.prod([batch, *sizes]) == 1:
            raise ArgumentValueError(
                f"batch_norm: training needs more than 1 value per channel, but input has the shape {shapes['input']}"
            )

    def product_layout(self, device: torch.device, operands: Mapping[str, Layout]) -> Layout:
        """PyTorch's own kernel for a GPU keeps any order of the axes, where the vendors' know only the two formats."""
        input = operands["input"]
        if device.type != "cuda":
            return in_memory_format(input)
        if not all(name in operands for name in AFFINE):  # the vendors' kernels need both
            return input.like()
        is_native = compat.normalizes_natively(input.hollow(device), operands["weight"].hollow(device), self.measures)
        return input.like() if is_native else in_memory_format(input)

    def in_pytorch(self, given: NormArguments) -> Tensor:
        input, weight, bias, mean, variance, momentum, eps = given
        return F.batch_norm(input, mean, variance, weight, bias, self.measures, momentum, eps)

    def native(self, given: NormArguments) -> tuple[Tensor, Tensor, Tensor]:
        input, weight, bias, running_mean, running_var, momentum, eps = given
        z, mean, rstd = torch.native_batch_norm(
            input, weight, bias, running_mean, running_var, self.measures, momentum, eps
        )
        if self.training or running_mean is None or running_var is None:
            return z, mean, rstd
        return z, running_mean.clone(), (running_var + eps).rsqrt_()

    def native_gradients(
        self, dz: Tensor, input: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, wanted: list[bool]
    ) -> Sequence[Tensor | None]:
        mean, rstd = mean.view(-1), rstd.view(-1)
        running = (None, None) if self.training else (mean, rstd.pow(-2))  # with an eps of 0, which gives rstd back
        return aten.native_batch_norm_backward(dz, input, weight, *running, mean, rstd, self.measures, 0.0, wanted)


@dataclass(frozen=True)
class GroupNorm(Norm):
    name = "group_norm"
    operands = ("input", *AFFINE, *TAIL.operands)
    numbers: ClassVar[Mapping[str, float]] = {"eps": 1e-5}

    spatial_dims: int = 0
    groups: int = 1
    widens: bool = False  # the result is float32, as under a GPU's autocast. The input is read as it is

    @property
    def attributes(self) -> list[int]:
        return [self.spatial_dims, self.groups, int(self.widens)]

    def statistics_shape(self, input: Shape) -> Shape:
        return (input[0], input[1], *[1] * self.spatial_dims)

    def pool(self, input: Shape) -> int:
        return input[1] // self.groups

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        super().check_shapes(shapes)
        input = shapes["input"]
        if self.groups < 1 or input[1] % self.groups != 0:
            raise ArgumentValueError(
                f"group_norm: the channels of input {input} do not make {self.groups} equal groups"
            )
        if any([size == 0 for size in input[1:]]):  # noqa: C419
            raise ArgumentValueError(f"group_norm: only the batch may be empty, but input has the shape {input}")
        if math.prod(input) == self.groups:
            raise ArgumentValueError(f"group_norm: input {input} has only 1 value for each of its {self.groups} groups")

    def product_layout(self, device: torch.device, operands: Mapping[str, Layout]) -> Layout:
        input = operands["input"]
        keeps_format = device.type == "cpu" or _gpus_keep_format()
        layout = in_memory_format(input) if keeps_format else Layout.dense(input.shape, input.dtype)
        return layout.to(torch.float32) if self.widens else layout

    def in_pytorch(self, given: NormArguments) -> Tensor:
        input, weight, bias = given.input, given.weight, given.bias
        parameter = bias if weight is None else weight
        mixed = parameter is not None and parameter.dtype != input.dtype and not input.is_cpu  # which only a CPU takes
        wide = torch.promote_types(input.dtype, torch.float32) if self.widens or mixed else input.dtype
        z = F.group_norm(input.to(wide), self.groups, weight, bias, given.eps)
        return z.to(input.dtype) if mixed and not self.widens else z

    def native(self, given: NormArguments) -> tuple[Tensor, Tensor, Tensor]:
        input, pool = _readable(given.input), self.pool(given.input.shape)
        z, mean, rstd = torch.native_group_norm(input, given.weight, given.bias, *self._sizes(input), given.eps)
        return z, mean.repeat_interleave(pool, 1), rstd.repeat_interleave(pool, 1)

    def native_gradients(
        self, dz: Tensor, input: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, wanted: list[bool]
    ) -> Sequence[Tensor | None]:
        statistics = [each.view(len(input), self.groups, -1)[..., 0].contiguous() for each in (mean, rstd)]
        tensors = _readable(dz), _readable(input), *statistics, weight
        # In channels_last, PyTorch 2.11's kernel crashes when it is not asked for the input's gradient.
        return aten.native_group_norm_backward(*tensors, *self._sizes(input), [True, *wanted[1:]])

    def _sizes(self, input: Tensor) -> tuple[int, int, int, int]:
        batch, channels, *sizes = input.shape
        return batch, channels, math.prod(sizes), self.groups


@cache
def _gpus_keep_format() -> bool:
    """Whether GroupNorm keeps channels_last off the CPU, which torch 2.11 does not. Meta tensors follow the GPUs."""
    with compat.modes_disabled():
        images = torch.empty(2, 2, 2, 2, device="meta", memory_format=torch.channels_last)
        return not F.group_norm(images, 1).is_contiguous()


def _readable(tensor: Tensor) -> Tensor:
    """Only on a CPU do PyTorch's GroupNorm kernels take channels_last, or parameters wider than the input."""
    return tensor if tensor.is_cpu else tensor.float().contiguous()
