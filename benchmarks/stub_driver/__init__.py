"""Triton's real CUDA launcher over a stub of libcuda, on a machine without a GPU.

CPU tensors stand for an H100's, and nothing is computed. A process cannot unload the stub.
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedact.language import UNUSABLE
from fusedact.triton_kernels.common.launch import Gpu

H100 = Gpu("nvidia", 90, 132, 232448)


class SeenLaunch(NamedTuple):
    """What the driver received."""

    name: str
    function: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_memory: int
    stream: int
    attribute_count: int
    parameters: tuple[bytes, ...]  # the last two are the addresses of Triton's scratch buffers


class _Config(ctypes.Structure):
    """CUlaunchConfig in cuda.h."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class _Kernel(NamedTuple):
    name: str
    parameter_bytes: list[int]
    ptx: Path


class _Current(threading.local):
    """Each thread has its own, as in PyTorch."""

    device = 0
    stream = 0


@cache  # the stub itself would later pass for a driver
def obstacle() -> str | None:
    """Why the stub cannot run on this machine."""
    if UNUSABLE is not None:
        return UNUSABLE
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if sys.platform != "linux" or shutil.which("cc") is None or not has_headers:
        return "The stub driver needs Linux, a C compiler and Python's headers"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return "A CUDA driver is installed, and Triton would send the stub's CPU tensors to it"


class StubDriver:
    """Creating one builds the stub, loads it, and makes it Triton's driver for the rest of the process."""

    def __init__(self) -> None:
        if (reason := obstacle()) is not None:
            raise RuntimeError(reason)
        from triton import knobs
        from triton.backends.nvidia import driver as backend
        from triton.runtime import driver

        torch.cuda.is_available()  # PyTorch remembers that it found no driver, and so never tries the stub
        self._folder = tempfile.TemporaryDirectory()
        library = Path(self._folder.name, "libcuda.so.1")
        options = ["-shared", "-fPIC", "-O2", "-Wl,-soname,libcuda.so.1", *(f"-I{d}" for d in backend.include_dirs)]
        subprocess.run(["cc", *options, Path(__file__).with_name("cuda.c"), "-o", library], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        self.library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

        self.current = _Current()
        self.set_device(0)
        self.cuda = cuda = backend.CudaDriver()
        cuda.get_current_device = lambda: self.current.device
        cuda.get_current_stream = lambda device: self.current.stream
        cuda.get_device_capability = lambda device: divmod(H100.capability, 10)
        driver.set_active(cuda)
        self._kernels: dict[int, _Kernel] = {}
        knobs.runtime.kernel_load_end_hook.add(self._note_kernel)

    def set_device(self, index: int) -> None:
        """Make a device and its context current in this thread, as `torch.cuda.set_device` does."""
        context = ctypes.c_void_p()
        self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
        self.library.cuCtxSetCurrent(context)
        self.current.device = index

    @property
    def tensor_maps(self) -> int:
        """How many have been encoded. One that is beyond the driver's limits raises instead."""
        return ctypes.c_long.in_dll(self.library, "tensor_maps").value

    def ptx(self, function: int) -> str:
        return self._kernels[function].ptx.read_text()

    @contextmanager
    def watch(self) -> Iterator[list[SeenLaunch]]:
        """Collect the launches of all threads. Outside this context a launch costs the stub almost no time."""
        launches: list[SeenLaunch] = []

        def note_launch(pointer: Any, function: int, addresses: Any) -> None:
            config, kernel = pointer.contents, self._kernels[function]
            parameters = tuple(map(ctypes.string_at, addresses[: len(kernel.parameter_bytes)], kernel.parameter_bytes))
            sizes = tuple(config.grid), tuple(config.block), config.shared_memory
            launches.append(
                SeenLaunch(kernel.name, function, *sizes, config.stream, config.attribute_count, parameters)
            )

        callback, slot = _OnLaunch(note_launch), ctypes.c_void_p.in_dll(self.library, "on_launch")
        previous, slot.value = slot.value, ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            slot.value = previous

    def _note_kernel(self, module: int, function: int, name: str, files: Mapping[str, str], digest: str) -> None:
        """A launch has only the addresses of its parameters. Their sizes are in the kernel's PTX."""
        if function is None:  # `compiled_for` has loaded it
            return
        ptx = Path(files[f"{name}.ptx"])
        declarations = ptx.read_text().partition(".entry")[2].partition(")")[0]
        parameters = re.findall(r"\.param\b[^,]*?\.[usbf](\d+)[^,\[]*(?:\[(\d+)\])?", declarations)
        sizes = [max(int(bits) // 8, 1) * int(count or 1) for bits, count in parameters]
        self._kernels[function] = _Kernel(name, sizes, ptx)
