"""Connects fusedact to the core, which runs the bytes that Triton's real launcher sends to the stub driver."""

import math
import random
import subprocess
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.stub_driver import StubDriver
from fusedact import trust
from fusedact.ir.layout import Layout
from fusedact.language import driver
from fusedact.policy import checking
from fusedact.policy.device import stand_in
from fusedact.testing import _CARDS
from fusedact.triton_kernels.common.launch import Launch
from tests.support.ptx.kernel import Kernel

TARGETS = ["sm_90", "sm_80", "sm_86", "sm_89", "sm_120"]  # each is one of the stub's devices, with its own kernels


class Executed(NamedTuple):
    """One launch that ran."""

    name: str
    digest: int  # of its PTX


_load = lru_cache(64)(Kernel)


@cache
def _stub() -> StubDriver:
    stub, cards = StubDriver(), [_CARDS[target] for target in TARGETS]
    stub.cuda.get_device_capability = lambda index: divmod(cards[index].capability, 10)
    stub.cuda.utils.get_device_properties = lambda index: {"max_shared_mem": cards[index].shared_memory}
    return stub


@contextmanager
def _compiling_only_ptx() -> Iterator[None]:
    """No ptxas, and no optimisation of Triton's launchers, which halves the time of a new kernel."""
    from triton import knobs
    from triton.backends.nvidia.compiler import CUDABackend

    def without_optimisation(command: list[str], call: Callable[..., int] = subprocess.check_call, **rest: Any) -> int:
        return call(["-O0" if word == "-O3" else word for word in command], **rest)

    with (
        knobs.cache.scope(),
        mock.patch.object(CUDABackend, "make_cubin", lambda *_: b"no machine code"),
        mock.patch.object(subprocess, "check_call", without_optimisation),
    ):
        knobs.cache.dir += "-ptx-only"  # these kernels would suit no GPU
        yield


def _poisoned(layout: Layout, device: torch.device, empty: Callable[..., Tensor] = Layout.empty) -> Tensor:
    """So that an element which no kernel writes shows."""
    return empty(layout, device).fill_(math.nan if layout.dtype.is_floating_point else 99)


@contextmanager
def executed_for(
    target: str, multiprocessors: int | None = 4, seed: int = 0, edit: Callable[[str], str] = str
) -> Iterator[list[Executed]]:
    """Let CPU tensors stand for tensors on `target`, and run each kernel's PTX on them.

    Args:
        target: One of `TARGETS`.
        multiprocessors: With few, small tensors reach the kernels that large ones would. None keeps the card's own.
        seed: Of the order in which blocks and warps run.
        edit: Changes each kernel's PTX before it runs, to plant a fault.
    """
    from triton.runtime.jit import JITFunction

    from fusedact.testing.bounds import tensors_in

    card, rng = _CARDS[target], random.Random(seed)
    executed: list[Executed] = []
    entered: list[object] = []  # a Launch's first call enters the JIT too

    def executing(function: Callable[..., Any]) -> Callable[..., Any]:
        def launch_and_run(*args: Any, **kwargs: Any) -> Any:
            entered.append(args[0])
            if len(entered) > 1:
                return function(*args, **kwargs)
            try:
                with stub.watch() as launches:
                    result = function(*args, **kwargs)
            finally:
                entered.clear()
            tensors = list(tensors_in((*args, *kwargs.values())))
            for seen in launches:
                ptx = edit(stub.ptx(seen.function))
                _load(seen.name, ptx).run(seen, tensors, rng.getrandbits(64))
                executed.append(Executed(seen.name, zlib.crc32(ptx.encode())))
            return result

        return launch_and_run

    with ExitStack() as stack:
        stack.callback(driver.set_active, driver._active)  # reading driver.active raises where there is no GPU
        stack.enter_context(_compiling_only_ptx())
        stub = _stub()
        driver.set_active(stub.cuda)
        stub.set_device(TARGETS.index(target))
        stack.enter_context(mock.patch.object(Launch, "__call__", executing(Launch.__call__)))
        stack.enter_context(mock.patch.object(JITFunction, "run", executing(JITFunction.run)))
        stack.enter_context(mock.patch.object(Layout, "empty", _poisoned))
        stack.enter_context(stand_in("cpu", card._replace(multiprocessors=multiprocessors or card.multiprocessors)))
        yield executed


def enter_thread() -> None:
    """Make sm_90 a new thread's device, as `torch.cuda.set_device` would."""
    _stub().set_device(TARGETS.index("sm_90"))


@contextmanager
def checked() -> Iterator[None]:
    """Inside `executed_for("sm_90")`: check each kernel at first use, as a new process on a GPU does."""

    def on_the_card(*arguments: Any, trial: Callable[..., Any] = checking._first_trial_with) -> Any:
        enter_thread()
        return trial(*arguments)

    with trust.required_on("cpu"), mock.patch.object(checking, "_first_trial_with", on_the_card):
        yield
