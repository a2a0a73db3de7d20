"""Where a tensor's elements lie. A launch is planned once, from layouts, and runs on any tensors that have them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedact.compat import hollow_tensor, may_be_view

VECTOR_BYTES = 16  # the widest load, and the alignment that TMA asks for


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # the first element's address is a multiple of VECTOR_BYTES
    on_host: bool = False  # a scalar on the CPU, which an epilogue takes by value

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        shape, aligned = tuple(tensor.shape), tensor.data_ptr() % VECTOR_BYTES == 0
        return Layout(shape, tensor.stride(), tensor.dtype, aligned, not shape and tensor.is_cpu)

    @staticmethod
    def shaped_like(tensor: Tensor) -> Layout:
        """For a tensor that may have no address."""
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
        """A new tensor's layout. `order` lists the dimensions from the outermost in memory to the innermost."""
        strides = [0] * len(shape)
        stride: Any = 1  # symbolic under torch.compile
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = stride
            stride = stride * torch.sym_max(shape[dim], 1)
        return Layout(tuple(shape), tuple(strides), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The largest offset of any element, plus one."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def order(self) -> list[int]:
        """The dimensions from the outermost in memory to the innermost."""
        order = list(range(len(self.shape)))
        placed = [dim for dim in order if self.shape[dim] != 1 and self.strides[dim] != 0]  # the others have no say
        for place, dim in zip(placed, sorted(placed, key=lambda dim: -self.strides[dim])):
            order[place] = dim
        return order

    def like(self) -> Layout:
        """The layout of a pointwise op's result: dense, with the dimensions in the same order."""
        contiguous = Layout.dense(self.shape, self.dtype)
        if str(self.strides) == str(contiguous.strides):  # as text, since a symbolic size may not have a value yet
            return contiguous
        dense = Layout.dense(self.shape, self.dtype, self.order)
        same = all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense.strides))
        return self._replace(aligned=True) if same and dense != contiguous else dense

    def to(self, dtype: torch.dtype) -> Layout:
        return self if dtype == self.dtype else self._replace(dtype=dtype)

    def expand(self, shape: Sequence[int]) -> Layout:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - len(own)) + tuple(own))

    def permute(self, *dims: int | None) -> Layout:
        """These dimensions in this order. None stands for a new one of size 1."""
        shape = tuple(1 if dim is None else self.shape[dim] for dim in dims)
        return self._replace(shape=shape, strides=tuple(0 if dim is None else self.strides[dim] for dim in dims))

    def axes(self, dims: Iterable[int]) -> tuple[tuple[int, int], ...]:
        """The fewest (size, stride) pairs, innermost first, that walk `dims`. Empty if the address never changes."""
        axes: list[tuple[int, int]] = []
        for dim in reversed(list(dims)):
            size, stride = self.shape[dim], self.strides[dim]
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0] * size, axes[-1][1])
            elif size > 1:
                axes.append((size, stride))
        return tuple(axes) if any(stride for _, stride in axes) else ()

    def vector(self, *counts: int) -> int:
        """The most elements in one load that divide all of `counts`."""
        return math.gcd(VECTOR_BYTES // self.dtype.itemsize, *counts)

    @property
    def vectorizes(self) -> bool:
        """Whether loads can be 4 bytes or wider, which asynchronous copies need."""
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides) if size > 1]
        units = [size if stride == 1 else stride for size, stride in axes]
        wide = self.aligned and any(stride == 1 for _, stride in axes) and self.vector(*units) > 1
        return wide or self.dtype.itemsize == 4

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def hollow(self, device: torch.device) -> Tensor:
        """A tensor without memory, about which PyTorch can be asked."""
        return hollow_tensor(self.shape, self.strides, self.dtype, device)


def layout_of(tensor: Tensor | None) -> Layout | None:
    return None if tensor is None else Layout.of(tensor)


def is_dense(layout: Layout, order: Sequence[int]) -> bool:
    """Whether its elements lie without gaps, with the axes in this order."""
    return layout.numel == 1 or layout.axes(order) == ((layout.numel, 1),)


def channels_last_order(rank: int, channel: int = 1) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return [*range(channel), *range(channel + 1, rank), channel]


def suggests_channels_last(layout: Layout) -> bool:
    """PyTorch's test: the strides grow from the channels, through the spatial axes from last to first, to the batch."""
    if layout.strides[1] == 0 or layout.numel == 0:
        return False
    reach = layout.strides[1]
    for dim in reversed(channels_last_order(len(layout.shape))):
        ambiguous = dim == 0 and reach == layout.strides[1]  # (N, 1, 1, 1), which counts as contiguous
        if layout.strides[dim] < reach or ambiguous:
            return False
        reach = layout.strides[dim] * layout.shape[dim]
    return True


def is_dense_channels_last(layout: Layout) -> bool:
    """For a convolution's weight, or a batch of its inputs or outputs."""
    return is_dense(layout, channels_last_order(len(layout.shape)))


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """`tensor` with exactly these strides and not a view, which autograd would not let users modify in place."""
    if tensor.stride() != layout.strides:
        if any(size > 1 and a != b for size, a, b in zip(layout.shape, tensor.stride(), layout.strides)):
            return layout.empty(tensor.device).copy_(tensor)
        tensor = tensor.as_strided(layout.shape, layout.strides)
    return tensor.detach() if may_be_view(tensor) else tensor


def nbytes(*layouts: Layout | None) -> int:
    return sum(layout.numel * layout.dtype.itemsize for layout in layouts if layout)
