"""Run and compile the real kernels on a machine without a GPU.

Both contexts are process-wide and single-threaded, and must enclose backward as well as forward.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from fusedact.language import UNUSABLE, driver
from fusedact.policy.device import stand_in
from fusedact.triton_kernels.common.launch import Gpu

if TYPE_CHECKING:
    from fusedact.testing.offline import CompiledLaunch

__all__ = ["compiled_for", "interpreted"]

# The vendors' figures for the A100, RTX 3090, RTX 4090, H100 SXM, B200, RTX 5090 and MI300X.
_CARDS = {
    "sm_80": Gpu("nvidia", 80, 108, 166912),
    "sm_86": Gpu("nvidia", 86, 82, 101376),
    "sm_89": Gpu("nvidia", 89, 128, 101376),
    "sm_90": Gpu("nvidia", 90, 132, 232448),
    "sm_100": Gpu("nvidia", 100, 148, 232448),
    "sm_120": Gpu("nvidia", 120, 170, 101376),
    "gfx942": Gpu("amd", 94, 304, 65536),
}


@contextmanager
def interpreted() -> Iterator[None]:
    """Run Triton kernels on CPU tensors, with every access bounds-checked. The route "auto" then means "triton".

    The CPU stands for a Hopper card with four SMs, so that small tensors reach the kernels that large ones would.
    Triton's interpreter cannot run the ping-pong kernel, so the TMA kernel takes its place.

    Raises:
        RuntimeError: Triton is not installed, or cannot be used.

    Example:
        >>> with fusedact.testing.interpreted(), fusedact.record() as calls:
        ...     y = fusedact.linear(torch.randn(4, 16), torch.randn(32, 16), activation="relu")
        >>> calls[0].route
        'triton'
    """
    _require_triton("interpreted")
    from unittest import mock

    from fusedact.testing.bounds import bounds_checks
    from fusedact.testing.interpreter import bfloat16_repairs, math_repairs, switches

    with ExitStack() as stack:
        for owner, name, replacement in (*switches(), *bfloat16_repairs(), *math_repairs(), *bounds_checks()):
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        stack.enter_context(stand_in("cpu", _CARDS["sm_90"]._replace(multiprocessors=4)))
        yield


@contextmanager
def compiled_for(target: str) -> Iterator[list[CompiledLaunch]]:
    """Let meta tensors stand for tensors on a GPU, and collect what would be launched, compiled for that GPU.

    Args:
        target: "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120" or "gfx942".

    Yields:
        A list with an entry for each launch: its `kernel`, `grid`, `registers`, `spills` and `shared_memory`.

    Raises:
        ValueError: The target is unknown.
        RuntimeError: Triton is not installed, or cannot be used.

    Example:
        >>> x = torch.empty(16384, 768, dtype=torch.bfloat16, device="meta")
        >>> with fusedact.testing.compiled_for("sm_90") as launches:
        ...     y = fusedact.linear(x, x.new_empty(3072, 768), activation="gelu")
        >>> [(launch.kernel.name, launch.spills) for launch in launches]
        [('matmul_tma', 0)]
    """
    if target not in _CARDS:
        raise ValueError(f"Unknown target {target!r}. Known targets: {', '.join(_CARDS)}")
    _require_triton("compiled_for")
    from fusedact.testing.offline import LAUNCHES, OfflineDriver

    with ExitStack() as stack:
        stack.callback(driver.set_active, driver._active)  # reading driver.active raises where there is no GPU
        driver.set_active(OfflineDriver(target, _CARDS[target]))
        stack.enter_context(stand_in("meta", _CARDS[target]))
        LAUNCHES.append([])
        stack.callback(LAUNCHES.pop)
        yield LAUNCHES[-1]


def _require_triton(name: str) -> None:
    if UNUSABLE is not None:
        raise RuntimeError(f"fusedact.testing.{name} needs Triton. {UNUSABLE}")
