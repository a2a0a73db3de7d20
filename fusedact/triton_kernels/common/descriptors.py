"""TMA descriptors: how a kernel sees a tensor as a grid of blocks that the hardware copies whole."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedact.language import TensorDescriptor


class Geometry(NamedTuple):
    """All of a descriptor but its tensor's address. Dimensions run from the outermost to the innermost.

    The tensor's own shape and strides are ignored, so a geometry may transpose it or merge its dimensions.
    """

    shape: Sequence[int]
    strides: Sequence[int]  # in elements: the last is 1, and the others are multiples of 16 bytes
    block_shape: Sequence[int]
    layout: Any = None  # for a Gluon kernel, a block's NVMMASharedLayout

    def describe(self, tensor: Tensor) -> Any:
        """The argument that Triton's JIT takes. Its constructor checks the geometry and the tensor's alignment."""
        sizes = list(self.shape), list(self.strides), list(self.block_shape)
        if self.layout is None:
            return TensorDescriptor(tensor, *sizes)
        from triton.experimental.gluon.nvidia import hopper  # only plans that use Gluon depend on it

        return hopper.TensorDescriptor(tensor, *sizes, self.layout)


_thread = threading.local()


def enter_context(device: torch.device) -> None:
    """Encoding a descriptor needs a current CUDA context, which autograd's threads may not have made yet."""
    if device.index is not None and not hasattr(_thread, "has_context"):
        torch.cuda.set_device(torch.cuda.current_device())
        _thread.has_context = True
