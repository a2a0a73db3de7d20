"""Runs jobs in a pool of worker processes. A crash, a hang or an error costs its own row, and the worker is replaced.

Compiling takes far longer than timing, so the workers compile side by side and take turns on the device.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import wait
from pathlib import Path

import torch

from benchmarks import worker
from benchmarks.job import CRASH, HANG, Job, Outcome, Result

POLL_SECONDS = 0.5
EXIT_SECONDS = 15  # for the driver to take a killed worker's kernels off the GPU
CONTEXT_BYTES = 2**30  # what a process takes of a GPU before its first tensor

# Workers are forked from a server that has imported these. None of them may start CUDA, which does not survive a fork.
PRELOADED = ["torch", "torch.fx.experimental.symbolic_shapes"]


class _Worker:
    """The scheduler's side of one process."""

    job: Job

    def __init__(self, scratch: Path, log: Path | None, gpu_workers: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=worker.serve, args=(theirs, scratch, log, gpu_workers))
        self.process.start()
        theirs.close()  # so that its death closes the pipe

    def start(self, job: Job) -> None:
        self.job = job
        with contextlib.suppress(ConnectionError):  # `result` finds that it has died
            self.pipe.send(job)

    def result(self) -> Result | None:
        """None while the job runs."""
        alive = self.process.is_alive()
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll():
                return self.pipe.recv()
        if alive:
            return None
        code = self.process.exitcode
        if code == -signal.SIGALRM:
            turn_limit = min(self.job.turn_limit, self.job.limit)
            return Result(HANG, f"it passed its limit of {self.job.limit:g} s in all, or {turn_limit:g} s for one turn")
        if code < 0:
            return Result(CRASH, f"the process was ended by signal {-code} ({signal.strsignal(-code)})")
        return Result(CRASH, f"the process exited with status {code}")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it has no group yet, or no longer
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.pipe.close()


class Scheduler:
    """Starts jobs in the order given. `wanted` also chooses among the jobs that other jobs find."""

    def __init__(
        self,
        jobs: Sequence[Job],
        device: torch.device,
        workers: int,
        *,
        wanted: Callable[[Job], bool] = lambda job: True,
        log: Path | None = None,
    ) -> None:
        self.unfinished = [job for job in jobs if wanted(job)]
        self.busy: list[_Worker] = []  # after a run, those that were cut short
        self._idle: list[_Worker] = []
        self._size, self._wanted, self._log = workers, wanted, log
        if device.type == "cuda":
            self._gpu_workers = workers
            self._memory = 0.9 * torch.cuda.get_device_properties(device).total_memory - workers * CONTEXT_BYTES
            multiprocessing.set_forkserver_preload(PRELOADED)
        else:  # with no CUDA to start, each model's process is spared seconds of imports
            self._gpu_workers, self._memory = 0, math.inf
            multiprocessing.set_forkserver_preload(PRELOADED + [name for job in self.unfinished for name in job.needs])

    def run(self, deadline: float = math.inf) -> Generator[Outcome, None, None]:
        """The outcomes, as they arrive. At `deadline`, a time on the monotonic clock, every worker is killed."""
        on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # or workers would outlive us
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            try:
                while self.unfinished and time.monotonic() < deadline:
                    while len(self.busy) < self._size and (job := self._next_job()) is not None:
                        self._start(job, Path(scratch))
                    wait([each.pipe for each in self.busy], POLL_SECONDS)
                    for each in list(self.busy):
                        if (result := each.result()) is not None:
                            yield self._finish(each, result)
            finally:
                signal.signal(signal.SIGTERM, on_terminate)
                workers, end = self.busy + self._idle, time.monotonic() + EXIT_SECONDS
                for each in workers:
                    each.kill()
                for each in workers:
                    each.process.join(max(0.0, end - time.monotonic()))

    def _next_job(self) -> Job | None:
        running = [each.job for each in self.busy]
        large_is_running = any(job.large for job in running)
        earlier_is_unfinished = False
        for job in self.unfinished:
            held_back = (job.late and earlier_is_unfinished) or (job.large and large_is_running)
            if job not in running and not held_back:
                fits = sum(other.memory for other in running) + job.memory <= self._memory
                return job if fits or not running else None
            earlier_is_unfinished |= not job.late
        return None

    def _start(self, job: Job, scratch: Path) -> None:
        chosen = next((each for each in self._idle if each.job.process == job.process), None)
        if chosen is not None:
            self._idle.remove(chosen)
        else:
            if len(self.busy) + len(self._idle) == self._size:
                self._idle.pop().kill()
            chosen = _Worker(scratch, self._log, self._gpu_workers)
        chosen.start(job)
        self.busy.append(chosen)

    def _finish(self, finished: _Worker, result: Result) -> Outcome:
        job = finished.job
        self.busy.remove(finished)
        if job.keeps_its_worker(result):
            self._idle.append(finished)
        else:
            finished.kill()
        place = self.unfinished.index(job)
        self.unfinished[place : place + 1] = filter(self._wanted, result.more)
        return Outcome(job.step, job.name, result.status, result.cause, {**job.facts, **result.facts})
