"""The instruction sets that the kernels are compiled for, and the one that this process uses."""

from __future__ import annotations

import platform
from typing import NamedTuple

import torch


class Target(NamedTuple):
    features: tuple[str, ...]  # by LLVM's names
    lanes: int  # the float32s in a vector register
    registers: int


AVX2 = Target(("avx2", "fma", "f16c"), lanes=8, registers=16)
AVX512 = Target((*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"), lanes=16, registers=32)
NEON = Target(("neon",), lanes=4, registers=32)

NOT_INSTALLED = "llvmlite is not installed"
_OLDEST_LLVMLITE = "0.50"  # earlier ones spell masked loads in another way


def _find() -> Target | str:
    """PyTorch's own choice among a processor's instruction sets, so that ATEN_CPU_CAPABILITY holds for us too."""
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    found = NEON if is_arm else {"AVX2": AVX2, "AVX512": AVX512}.get(torch.backends.cpu.get_cpu_capability())
    if found is None:
        return "the vector kernels need AVX2, AVX-512 or NEON"
    try:
        from llvmlite import __version__ as version  # LLVM itself is loaded only for the first kernel
    except ImportError:
        return NOT_INSTALLED
    return found if torch.torch_version.TorchVersion(version) >= _OLDEST_LLVMLITE else f"llvmlite {version} is too old"


HOST = _find()  # or why no kernel can run


def host() -> Target:
    assert isinstance(HOST, Target)
    return HOST
