"""The process that runs jobs, one after another, for as long as the scheduler keeps it."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import traceback
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import turns
from benchmarks.job import ERROR, MISMATCH, OUT_OF_MEMORY, SKIPPED, Job, Result
from fusedact.language import TRITON_VERSION

START_SECONDS = 180  # for a job's imports, which may come from a cold disk
LONGEST_CAUSE = 1000  # in characters; the log has the rest


def serve(pipe: Connection, scratch: Path, log: Path | None, gpu_workers: int) -> None:
    """`gpu_workers` counts the processes that share this host and its GPU. It is 0 for a run on the CPU."""
    os.setpgid(0, 0)  # so that the scheduler can end this process together with those that it starts
    if log is not None:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    stacks = os.dup(2)  # pytest redirects the original
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGALRM, stacks, chain=True)
    os.environ["FUSEDACT_CACHE_DIR"] = str(scratch)  # every row runs untuned, whatever the user has stored
    if gpu_workers > 1:
        torch.set_num_threads(1)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    turns.join(scratch)
    if gpu_workers and TRITON_VERSION is not None:
        turns.leave_the_device_while_triton_compiles()

    with contextlib.suppress(EOFError, ConnectionError):  # the scheduler has gone
        while pipe.poll(None):
            turns.begin(START_SECONDS)
            job = pipe.recv()
            result = _attempt(job)
            sys.stdout.flush()
            pipe.send(result)
            if not job.keeps_its_worker(result):
                return  # with its turn, since ending a process uses the device too
            turns.take(turns.Turn.IDLE)


def _attempt(job: Job) -> Result:
    try:
        for module in job.needs:
            if find_spec(module) is None:
                return Result(SKIPPED, f"{module} is not installed")
            importlib.import_module(module)
        gc.collect()
        turns.begin(job.limit, job.turn_limit)
        result = job.run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # so that the errors of its last kernels are its own
            torch.cuda.empty_cache()
        return result
    except Exception as error:
        print(f"==== {job.step}: {job.name}\n{traceback.format_exc()}")
        return Result(_status(error), f"{type(error).__name__}: {error}"[:LONGEST_CAUSE])


def _status(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return OUT_OF_MEMORY
    return MISMATCH if type(error) is ArithmeticError else ERROR  # its subclasses are ordinary bugs
