"""One kernel's PTX, loaded into the core, and the memory that a launch of it may touch."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

import torch
from torch import Tensor

from benchmarks.stub_driver import SeenLaunch
from tests.support.ptx.build import library


class Fault(BaseException):
    """The kernel broke a rule of PTX, or uses a part that the executor lacks. No fallback catches a BaseException."""


class _Region(ctypes.Structure):
    _fields_ = (("start", c_uint64), ("size", c_uint64), ("itemsize", c_uint64), ("elements", c_void_p))


@cache
def _core() -> ctypes.CDLL:
    core = ctypes.CDLL(str(library()))
    core.ptx_fault.restype = c_char_p
    core.ptx_load.restype, core.ptx_load.argtypes = c_void_p, [c_char_p]
    core.ptx_free.argtypes = [c_void_p]
    core.ptx_run.restype = c_int64
    core.ptx_run.argtypes = [c_void_p, c_void_p, c_uint32, c_uint32, c_void_p, c_void_p, c_size_t, c_uint64]
    return core


def _extent(tensor: Tensor) -> tuple[int, Tensor | None]:
    """How many places a tensor spans, and which of them are its elements, if there are gaps."""
    axes = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and stride)
    span, dense = 1, True
    for stride, size in axes:
        dense &= stride <= span
        span += (size - 1) * stride
    if dense:
        return span, None
    elements = torch.zeros(span, dtype=torch.bool)
    elements.as_strided([size for _, size in axes], [stride for stride, _ in axes]).fill_(True)
    return span, elements


class Kernel:
    def __init__(self, name: str, ptx: str) -> None:
        self.name, self._program = name, _core().ptx_load(ptx.encode())
        if self._program is None:
            raise self._fault()
        weakref.finalize(self, _core().ptx_free, self._program)

    def run(self, launch: SeenLaunch, tensors: Sequence[Tensor], seed: int) -> None:
        """Any access that is not to an element of `tensors` is a fault."""
        extents = [(tensor, *_extent(tensor)) for tensor in tensors]
        regions = [
            _Region(t.data_ptr(), span * t.itemsize, t.itemsize, None if elements is None else elements.data_ptr())
            for t, span, elements in extents
        ]
        steps = _core().ptx_run(
            self._program,
            (c_uint32 * 3)(*launch.grid),
            math.prod(launch.block),
            launch.shared_memory,
            (c_char_p * len(launch.parameters))(*launch.parameters),
            (_Region * len(regions))(*regions),
            len(regions),
            seed,
        )
        if steps < 0:
            raise self._fault()

    def _fault(self) -> Fault:
        return Fault(f"{self.name}: {_core().ptx_fault().decode()}")
