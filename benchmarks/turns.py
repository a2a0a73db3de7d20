"""Workers take turns on the device, so that nothing else uses it while a row is timed.

A job shares the device while it prepares and checks, gives it up while Triton compiles, and has it to itself while it
times. A turn is a lock on a file, so the system ends that of a worker that dies.
"""

from __future__ import annotations

import enum
import math
import os
import signal
import threading
import time
from fcntl import LOCK_EX, LOCK_SH, LOCK_UN, flock
from pathlib import Path
from typing import Any

import torch


class Turn(enum.Enum):
    """Its locks on the device and on the host."""

    IDLE = LOCK_UN, LOCK_UN
    HOST = LOCK_UN, LOCK_SH
    SHARED = LOCK_SH, LOCK_UN
    EXCLUSIVE = LOCK_EX, LOCK_UN
    QUIET = LOCK_EX, LOCK_EX  # no other worker even compiles


class _State:
    files: tuple[int, ...] = ()  # outside a worker there is nobody to take turns with
    turn = Turn.IDLE
    waited = 0.0
    deadline = turn_limit = math.inf
    lock = threading.RLock()  # autograd's threads compile too


def join(folder: Path) -> None:
    _State.files = tuple(os.open(folder / name, os.O_RDWR | os.O_CREAT) for name in ("device", "host"))


def begin(limit: float, turn_limit: float = math.inf) -> None:
    """SIGALRM ends this process after `limit` seconds of work, or `turn_limit` of one turn, even inside a kernel."""
    _State.deadline, _State.turn_limit = clock() + limit, turn_limit
    take(Turn.HOST)


def take(turn: Turn) -> None:
    """Give up the current turn and wait for this one, which lasts until the next call or the end of the job."""
    if not _State.files:
        return
    with _State.lock:
        if _State.turn is not Turn.HOST and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        signal.alarm(0)
        start = time.perf_counter()
        for locks in (Turn.IDLE.value, turn.value):
            for file, lock in zip(_State.files, locks):
                flock(file, lock)
        _State.turn = turn
        _State.waited += time.perf_counter() - start
        if turn is not Turn.IDLE:
            left = min(_State.deadline - clock(), math.inf if turn is Turn.HOST else _State.turn_limit)
            signal.alarm(max(1, math.ceil(left)))


def clock() -> float:
    """Seconds, on a clock that stops while this process waits for a turn."""
    return time.perf_counter() - _State.waited


def leave_the_device_while_triton_compiles() -> None:
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    do_compile = JITFunction._do_compile

    def compile_off_the_device(*args: Any, **kwargs: Any) -> Any:
        with _State.lock:
            capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if _State.turn is not Turn.SHARED or capturing:
                return do_compile(*args, **kwargs)
            take(Turn.HOST)
            try:
                kernel = do_compile(*args, **kwargs)
                if kernel is not None:
                    # Triton 3.6 runs a C compiler for each kernel's launcher. Done here, the launch finds it cached.
                    driver.active.launcher_cls(kernel.src, kernel.metadata)
                return kernel
            finally:
                take(Turn.SHARED)

    JITFunction._do_compile = compile_off_the_device
