"""The process that runs jobs, one after another, for as long as the supervisor keeps it."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import turns
from benchmarks.job import ERROR, MISMATCH, OUT_OF_MEMORY, Job, Result
from fusedact.language import TRITON_VERSION

LONGEST_CAUSE = 1000  # in characters; the log has the rest


def serve(pipe: Connection, log: Path | None, gpu_workers: int) -> None:
    """`gpu_workers` counts the processes that share this host and its GPU. It is 0 for a run on the CPU."""
    os.setpgid(0, 0)  # so that the supervisor can end this process together with those that it starts
    if log is not None:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    stacks = os.dup(2)  # pytest redirects the original
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if gpu_workers > 1:
        torch.set_num_threads(1)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    turns.connect(pipe)
    if gpu_workers and TRITON_VERSION is not None:
        turns.leave_the_device_while_triton_compiles()

    with contextlib.suppress(EOFError, ConnectionError):  # the supervisor has gone
        while True:
            job = pipe.recv()
            turns.take(turns.Turn.NONE)  # the job's imports are done, and its clock starts
            pipe.send(_attempt(job))


def _attempt(job: Job) -> Result:
    try:
        gc.collect()
        result = job.run()
        turns.end_job()
        return result
    except Exception as error:
        print(f"==== {job.step}: {job.name}\n{traceback.format_exc()}", file=sys.stderr)
        return Result(_status(error), f"{type(error).__name__}: {error}"[:LONGEST_CAUSE])
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _status(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return OUT_OF_MEMORY
    return MISMATCH if type(error) is ArithmeticError else ERROR  # its subclasses are ordinary bugs
