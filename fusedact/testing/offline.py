"""A stand-in for Triton's driver: kernels compile for a card that is not there, and their launches are only noted."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from triton import knobs
from triton.backends.compiler import GPUTarget

from fusedact.triton_kernels.common.launch import Gpu


@dataclass
class CompiledLaunch:
    """One launch that a card would have run."""

    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, int, int]

    @property
    def shared_memory(self) -> int:
        """Bytes for each block."""
        return self.kernel.metadata.shared

    @property
    def registers(self) -> int:
        """Registers for each thread."""
        return self._resource(r"REG:(\d+)|\.vgpr_count:\s+(\d+)")

    @property
    def spills(self) -> int:
        """Bytes of local memory for each thread."""
        return self._resource(r"STACK:(\d+)|\.private_segment_fixed_size:\s+(\d+)")

    @cached_property
    def assembly(self) -> str:
        """The machine code with its resource usage: SASS, or AMDGCN."""
        if "amdgcn" in self.kernel.asm:
            return self.kernel.asm["amdgcn"]
        return _disassemble(self.kernel.asm["cubin"])

    @cached_property
    def instructions(self) -> Counter[str]:
        """Counts by full name, such as "LDG.E.128"."""
        pattern = (
            r"^\t([a-z]\w+)" if "amdgcn" in self.kernel.asm else r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)"
        )
        return Counter(re.findall(pattern, self.assembly, re.MULTILINE))

    def count(self, pattern: str) -> int:
        """How many instructions have a name whose start matches this regular expression."""
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))

    @property
    def serialised(self) -> bool:
        """Whether ptxas made every HGMMA wait for the one before it (its warning C7515)."""
        lines = re.findall(r"HGMMA.*", self.assembly)
        return len(lines) > 1 and all("gsb0" in line for line in lines)

    def _resource(self, pattern: str) -> int:
        return int("".join(re.findall(pattern, self.assembly)[0]))


@lru_cache(256)  # it takes half a second, and many launches share a kernel
def _disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class OfflineDriver:
    """The part of a driver that Triton's JIT uses. Its own checks of shared and tensor memory fire as on the card."""

    def __init__(self, target: str, gpu: Gpu) -> None:
        self.target, self.gpu, self.utils = target, gpu, self

    def get_current_device(self) -> str:
        return self.target  # Triton keeps a kernel cache for each device, and so for each target

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        if self.gpu.vendor == "amd":
            return GPUTarget("hip", self.target, 64)
        return GPUTarget("cuda", self.gpu.capability, 32)

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": self.gpu.shared_memory}

    def load_binary(self, *_: Any) -> tuple[None, None, int, int, int]:
        return None, None, 0, 0, 1024  # any module but None would reach the real driver when the kernel is deleted

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def note_launch(x: int, y: int, z: int, *_: Any) -> None:
            compiled = source.fn.device_caches[self.target][0].values()
            kernel = next(kernel for kernel in compiled if kernel.hash == metadata.hash)
            LAUNCHES[-1].append(CompiledLaunch(kernel, (x, y, z)))

        return note_launch


LAUNCHES: list[list[CompiledLaunch]] = []  # one list for each open context: compiled kernels outlive their driver
