"""Makes the interpreter refuse any load or store that is not of an element of one of the launch's tensors.

The gaps of a strided view count as outside. The blind spot is an access that lands on an element of another argument.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from fusedact.ir.layout import Layout
from fusedact.testing.interpreter import Builder, Patches


class _Region:
    def __init__(self, tensor: Tensor) -> None:
        layout = Layout.of(tensor)
        self.start, self.itemsize, self.span = tensor.data_ptr(), tensor.element_size(), layout.span
        axes = [(layout.shape[dim], layout.strides[dim]) for dim in layout.order if layout.strides[dim]]
        self.elements = None  # needed only if there are gaps
        if Layout.dense(layout.shape, layout.dtype, layout.order).axes(layout.order) != layout.axes(layout.order):
            self.elements = np.unique(sum(np.ix_(*(np.arange(size) * stride for size, stride in axes)), np.int64(0)))

    def holds(self, addresses: Any) -> Any:
        index, remainder = np.divmod(addresses - self.start, self.itemsize)
        inside = (index >= 0) & (index < self.span) & (remainder == 0)
        if self.elements is None or not inside.any():
            return inside
        return inside & (self.elements.take(self.elements.searchsorted(index), mode="clip") == index)


def tensors_in(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from tensors_in(item)
    elif hasattr(argument, "block_shape"):  # a descriptor
        yield argument.base
    elif isinstance(argument, Tensor) and argument.numel():
        yield argument


def bounds_checks() -> Patches:
    regions: list[_Region] = []
    receive_arguments = interpreter.GridExecutor._init_args_hst

    def note_regions(executor: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = receive_arguments(executor, args, kwargs)
        regions[:] = map(_Region, tensors_in((*args, *kwargs.values())))
        return args, kwargs

    def checked(access: Callable[..., Any], kind: str, pointers_at: int, mask_at: int) -> Callable[..., Any]:
        def check_first(builder: Any, *args: Any, **kwargs: Any) -> Any:
            pointers = args[pointers_at].data
            live = np.broadcast_to(np.asarray(args[mask_at].data, dtype=bool), pointers.shape)
            strays = pointers[live].astype(np.int64)
            for region in regions:
                if strays.size and region.start <= strays.max():
                    strays = strays[~region.holds(strays)]
            if strays.size:
                raise IndexError(f"{kind} out of bounds: {strays.size} lanes of program {builder.grid_idx}")
            mask = interpreter.TensorHandle(live.copy(), tl.int1)  # Triton 3.9 takes only numpy's bool
            return access(builder, *args[:mask_at], mask, *args[mask_at + 1 :], **kwargs)

        return check_first

    yield interpreter.GridExecutor, "_init_args_hst", note_regions
    yield Builder, "create_masked_load", checked(Builder.create_masked_load, "load", 0, 1)
    yield Builder, "create_masked_store", checked(Builder.create_masked_store, "store", 0, 2)
    yield Builder, "create_atomic_rmw", checked(Builder.create_atomic_rmw, "atomic", 1, 3)
