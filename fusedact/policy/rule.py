"""What a row of the tables in `defaults.py` and `gpu_rules.py` is made of."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Literal, NamedTuple

import torch

from fusedact.backends.problem import VendorProblem
from fusedact.ops.base import Problem, Work

EPYC_AVX2 = "amd-epyc-avx2-2-threads.json"
EPYC_AVX512 = "amd-epyc-avx512-2-threads.json"
XEON = "intel-xeon-2-00ghz-avx512-2-threads.json"


class Processor(Enum):
    """The kinds of CPU that have rules of their own."""

    AMD_AVX2 = "AMD with AVX2"
    AMD_AVX512 = "AMD with AVX-512"
    INTEL_AVX512 = "Intel with AVX-512"


@cache
def this_processor() -> Processor | None:
    """Those rules were measured against MKL, so none applies where PyTorch's float32 matmul is another library's."""
    if not torch.backends.mkl.is_available():
        return None
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if "AMD" in name:
        return Processor.AMD_AVX512 if avx512 else Processor.AMD_AVX2
    return Processor.INTEL_AVX512 if "Intel" in name and avx512 else None


class Evidence(NamedTuple):
    """Rows of the benchmark to which a rule applies, and in whose geometric mean `winner` needs less than `rival`."""

    file: str  # in benchmarks/results/
    rows: tuple[str, ...]
    winner: str = "fusedact"
    rival: str = "eager"
    training: bool = False
    dtype: torch.dtype = torch.float32
    measure: Literal["device_us", "peak_bytes"] = "device_us"


class KernelRule(NamedTuple):
    """Where it applies, the library route runs the first of `kernels` that can run."""

    kernels: tuple[str, ...]
    applies: Callable[[VendorProblem], bool]
    evidence: Evidence
    processor: Processor | None = None  # None stands for every device
    forward: bool = True
    gradients: bool = False
    takes_route: bool = False  # the gain alone is worth the library route, even with nothing to fuse


class RouteRule(NamedTuple):
    """Where it applies, a CPU takes the library route, or a GPU the Triton route."""

    reason: str
    applies: Callable[[Problem, Work], bool]
    evidence: Evidence
