"""Jobs that go wrong on purpose, or that note when they ran. Workers import this module to run them."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import torch

from benchmarks import turns
from benchmarks.job import Result
from fusedact.bench.case import Case


def crash():
    turns.take(turns.Turn.EXCLUSIVE)
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    turns.take(turns.Turn.SHARED)
    time.sleep(600)


def hang_in_a_child(pid_file):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pid_file.write_text(str(child.pid))
    child.wait()


def run_out_of_memory():
    raise torch.OutOfMemoryError("tried to allocate 1 TiB")


def raise_an_error(*_):
    raise RuntimeError("an illegal memory access was encountered")


def fail_until(path):
    return Result() if path.exists() else raise_an_error()


def hold(*periods):
    """Takes each turn for so many seconds."""
    spans = []
    for turn, seconds in periods:
        turns.take(turn)
        start = time.time()
        time.sleep(seconds)
        spans.append((turn.name, start, time.time()))
    return Result(facts={"pid": os.getpid(), "spans": spans})


def returns_its_input(case, tensors, training):
    return lambda: tensors["input"]


@dataclass(frozen=True)
class OffByOneElement(Case):
    """Its fused form gets one element wrong, by too little to move the norm of a large result."""

    @property
    def fused(self):
        def run(**tensors):
            y = Case.fused.fget(self)(**tensors).clone()
            y[-1, -1] += 0.1
            return y

        return run


@dataclass(frozen=True)
class Doubled(Case):
    @property
    def fused(self):
        return lambda **tensors: 2 * Case.fused.fget(self)(**tensors)
