"""Compiling takes far longer than timing, so several processes can compile at once and then time one after another."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from benchmarks.jobs import Job
from fusedact.bench.harness import Field, Row


def run(jobs: Callable[[], list[Job]], device: torch.device, workers: int) -> Iterator[Row]:
    """The rows, as they finish. Each worker calls `jobs` for itself."""
    if workers == 1:
        for job in jobs():
            torch.compiler.reset()
            yield job.measure(device)
        return

    context = multiprocessing.get_context("spawn")
    pipes: list[Any] = []
    for _ in range(workers):
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(jobs, device, theirs), daemon=True).start()
        theirs.close()  # so that a worker's death ends the run
        pipes.append(ours)
    efforts = [job.effort for job in jobs()]
    waiting, busy, owners = sorted(range(len(efforts)), key=efforts.__getitem__), list(pipes), {}
    while busy:
        for pipe in wait(busy):
            pipe.recv()  # type: ignore[union-attr]
            if waiting:
                owners[index := waiting.pop()] = pipe
                owners[index].send(index)
            else:
                busy.remove(pipe)
    for index, pipe in sorted(owners.items()):
        pipe.send(index)
        yield pipe.recv()


def _work(jobs: Callable[[], list[Job]], device: torch.device, pipe: Connection) -> None:
    """Prepares a job the first time that it is told its index, and times it the second time."""
    table, fields, row = jobs(), dict[int, Field | None](), None
    # Models of one class share their code, and so its limit of compilations.
    with torch._dynamo.config.patch(recompile_limit=64), contextlib.suppress(EOFError):
        while True:
            pipe.send(row)
            index = pipe.recv()
            if index in fields:
                row = table[index].measure(device, fields.pop(index))
            else:
                fields[index] = _compile(table[index])
            torch.cuda.empty_cache()


def _compile(job: Job) -> Field | None:
    """A layer's compiled code outlives its tensors, which would not all fit. A model's code holds its weights."""
    with contextlib.suppress(torch.OutOfMemoryError):  # it is prepared again when it has the device to itself
        field = job.prepare()
        return field if job.group == "models" else None
    return None
