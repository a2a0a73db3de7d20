"""The barrier before a compiled kernel's first launch: only code that has matched PyTorch serves a caller.

A back end asks `admit`, which raises for code that is not trusted yet. Whoever planned the call catches that, has
policy/checking.py check the kernel, and starts again. Later launches do not come here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch

from fusedact.errors import KernelFailure


class UncheckedKernel(KernelFailure):
    """The kernel was not launched. `code` is the hash of its code, and `source` is as `admit` describes it."""

    def __init__(self, name: str, code: str, source: Hashable, device: torch.device) -> None:
        super().__init__(f"{name} has not been compared with PyTorch on {device}")
        self.name, self.code, self.source, self.device = name, code, source, device


class _Trial(threading.local):
    """What this thread notes while it checks a kernel."""

    sources: set[Hashable] | None = None
    codes: set[str] | None = None


_trial = _Trial()
_trusted: set[tuple[str, torch.device]] = set()
VECTOR_KERNELS = "vector"
# A CPU's vector kernels, and Triton's by their device type. On any other, those are interpreted or only compiled.
_required: tuple[str, ...] = ("cuda", VECTOR_KERNELS)


def admit(name: str, device: torch.device, source: Callable[[], Hashable], compile: Callable[[], str | None]) -> bool:
    """Whether to launch the kernel. Raises UncheckedKernel if it must be checked first.

    `source` gives all that decides the code, without compiling. `compile` gives the code's hash, or None if the kernel
    is interpreted.
    """
    if _trial.sources is not None:
        _trial.sources.add(source())
        return False
    code = compile()
    if code is not None and (code, device) not in _trusted:
        if _trial.codes is None:
            raise UncheckedKernel(name, code, source(), device)
        _trial.codes.add(code)
    return True


def grant(codes: Iterable[str], device: torch.device) -> None:
    _trusted.update((code, device) for code in codes)


def is_required(kernels: torch.device | str) -> bool:
    return getattr(kernels, "type", kernels) in _required


def is_in_trial() -> bool:
    """Whether this thread's launches are a check's, and not a caller's."""
    return _trial.sources is not None or _trial.codes is not None


@contextmanager
def dry_run() -> Iterator[set[Hashable]]:
    """Collect the sources of the kernels that this thread would launch. None is compiled or launched."""
    _trial.sources = set()
    try:
        yield _trial.sources
    finally:
        _trial.sources = None


@contextmanager
def trial_run() -> Iterator[set[str]]:
    """Let this thread launch the kernels that are not trusted, and collect their codes."""
    _trial.codes = set()
    try:
        yield _trial.codes
    finally:
        _trial.codes = None


@contextmanager
def required_on(*kernels: str) -> Iterator[None]:
    """For tests: as in a new process, check the vector kernels or those of these device types, and no others."""
    global _required, _trusted
    before = _required, _trusted
    _required, _trusted = kernels, set()
    try:
        yield
    finally:
        _required, _trusted = before
