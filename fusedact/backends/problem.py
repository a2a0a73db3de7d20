"""One matmul or convolution, as vendors' kernels and the rules that pick among them see it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.activations import Activation, resolve
from fusedact.ir.layout import Layout, channels_last_order


class Geometry(NamedTuple):
    """A convolution's, with the same padding on both sides of each axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


class VendorProblem(NamedTuple):
    """A matmul's weight is (out_features, in_features), and its input may have any rank. Nothing is empty.

    A kernel always adds `bias`. It may go on to add `residual`, and once that is done, to apply `activation`.
    """

    device: torch.device
    input: Layout
    weight: Layout
    output: Layout
    training: bool
    geometry: Geometry | None = None  # None for a matmul
    bias: Layout | None = None
    residual: Layout | None = None
    activation: Activation = resolve(None)

    @property
    def dtype(self) -> torch.dtype:
        return self.input.dtype

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    @property
    def depth(self) -> int:
        """The multiply-adds for each element of the output."""
        return math.prod(self.weight.shape[1:])

    @property
    def rows(self) -> int:
        """For a convolution, the output's pixels in the whole batch."""
        return self.output.numel // self.out_features

    @property
    def multiply_adds(self) -> int:
        return self.rows * self.weight.numel

    @property
    def is_one_tap(self) -> bool:
        """Whether it is a convolution that amounts to a matmul: a 1x1 filter without stride, padding or groups."""
        if self.geometry is None or set(self.weight.shape[2:]) != {1}:
            return False
        return set(self.geometry.stride) == {1} and not any(self.geometry.padding) and self.geometry.groups == 1

    @property
    def writes_channels_last(self) -> bool:
        """Whether the output has the strides of that format, even along axes of size 1, and not the contiguous ones."""
        channels_last = Layout.dense(self.output.shape, self.dtype, channels_last_order(len(self.output.shape)))
        contiguous = Layout.dense(self.output.shape, self.dtype)
        return self.output.strides == channels_last.strides and self.output.strides != contiguous.strides

    @property
    def has_activation(self) -> bool:
        return self.activation.name != "linear"


class VendorKernel(NamedTuple):
    run: Callable[..., Tensor]  # of (input, weight, bias, residual)
    description: str
    adds_residual: bool = False
    activates: bool = False
