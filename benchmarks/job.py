"""What a run was asked for, a unit of its work, and the row that the work leaves whatever happens to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

PASSED, SKIPPED = "passed", "skipped"
MISMATCH, ERROR, OUT_OF_MEMORY, CRASH, HANG = "mismatch", "error", "out of memory", "crash", "hang"


@dataclass
class Settings:
    """The options of a run. The runner's parser describes them."""

    steps: Sequence[str]
    groups: Sequence[str]
    modes: Sequence[str]
    device: torch.device
    dtype: str
    seconds: float
    compile: str
    processes: int = 3
    workers: int = 1
    minutes: float = math.inf
    only: str = ""
    output: Path | None = None
    acceptance: bool = False  # the output is a folder, in which a second call carries on
    routes: bool = False
    candidates: bool = False
    cited: bool = False
    quick: bool = False
    retry: bool = False
    list: bool = False

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def rehearsal(self) -> bool:
        """The sizes are tiny, and the kernels run in Triton's interpreter."""
        return self.acceptance and not self.gpu


@dataclass(frozen=True)
class Result:
    """What a job's function returns."""

    status: str = PASSED
    cause: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)  # anything that JSON can hold
    more: tuple[Job, ...] = ()  # jobs that this one has found, which take its place in the order


@dataclass(frozen=True, eq=False)
class Job:
    step: str
    name: str  # unique within the step
    run: Callable[[], Result]  # is pickled, and must take a turn before it uses the device
    needs: Sequence[str] = ()  # the modules to import first; without one of them, the job is skipped
    limit: float = 240  # in seconds, without the time that it waits for turns
    turn_limit: float = math.inf  # for any one turn: a hung kernel holds up every row that waits to be timed
    memory: float = 0  # the most bytes that it is likely to need on a GPU
    process: str | None = "checks"  # jobs with equal names here may share a process; None gets one of its own
    large: bool = False  # never runs beside another large job
    late: bool = False  # starts only once every earlier job that is not late has finished
    lists: bool = False  # only finds more jobs
    facts: Mapping[str, Any] = field(default_factory=dict)  # what its row says even after a crash

    def keeps_its_worker(self, result: Result) -> bool:
        """After a CUDA error, every later call in the process fails."""
        return self.process is not None and result.status in (PASSED, SKIPPED)


@dataclass(frozen=True)
class Outcome:
    step: str
    name: str
    status: str
    cause: str
    facts: Mapping[str, Any]
    date: str = ""
    versions: str = ""  # of torch and Triton
    sources: str = ""  # a digest of the package's source files
    commit: str | None = None

    @property
    def failed(self) -> bool:
        return self.status not in (PASSED, SKIPPED)

    @property
    def code(self) -> str:
        return self.commit or f"uncommitted sources {self.sources}"
