"""The one runner. `python -m benchmarks` and `python -m benchmarks.acceptance` differ only in their defaults."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import math
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import records, report, sources, tables
from benchmarks.cases import GROUPS
from benchmarks.job import SKIPPED, Job, Outcome, Settings
from benchmarks.records import Record
from benchmarks.schedule import Scheduler
from benchmarks.steps import STEPS, plan
from fusedact.bench.harness import MODES
from fusedact.cli.selection import DTYPES, dtype_name
from fusedact.language import TRITON_VERSION
from fusedact.policy.cache import device_name

MOST_WORKERS = 14  # more would only wait for their turns
WORKER_BYTES = 4 * 2**30  # of the GPU, for a worker and a typical row
EXIT_SECONDS = 3  # of --minutes, left for ending the workers and printing the tables
QUICK_MINUTES = 7
LARGEST_LOG = 8 * 2**20  # in bytes; a failed compiler pass prints its whole module
VERSIONS = f"torch {torch.__version__}, Triton {TRITON_VERSION}"


def default_workers(device: torch.device) -> int:
    """Two cores are left over, so that the row being timed never waits for one."""
    # In a container or a cluster's job, cpu_count is the whole host's.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    workers = min(cores - 2, MOST_WORKERS)
    if device.type == "cuda":
        workers = min(workers, torch.cuda.get_device_properties(device).total_memory // WORKER_BYTES)
    return max(workers, 1)


BENCHMARK = Settings(
    steps=["models", "layers"],
    groups=list(GROUPS),
    modes=list(MODES.values()),
    device=torch.device("cuda:0" if torch.cuda.is_available() else "cpu"),
    dtype="bfloat16" if torch.cuda.is_available() else "float32",
    seconds=0.4,
    compile="sample",
)
ACCEPTANCE = replace(
    BENCHMARK,
    acceptance=True,
    steps=[step for step in STEPS if step != "executor"],
    seconds=0.04,
    compile="none",
    routes=True,
    workers=default_workers(BENCHMARK.device),
)


def main(defaults: Settings, about: str, arguments: Sequence[str] | None = None, started: float | None = None) -> int:
    parser = _parser(defaults, about)
    settings = parser.parse_args(arguments, namespace=replace(defaults))
    if min(settings.workers, settings.processes) < 1 or not 0 <= settings.seconds < math.inf:
        parser.error("--workers and --processes must be at least 1, and --seconds at least 0")
    if not settings.minutes > 0:
        parser.error("--minutes must be above 0")
    try:
        return _run(settings, started or time.monotonic())
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    except (ValueError, OSError) as error:
        parser.error(str(error))


def _run(settings: Settings, started: float) -> int:
    only, jobs = re.compile(settings.only), plan(settings)
    no_match = ValueError(f"this selection matches no row of the steps {', '.join(settings.steps)}")
    if not (chosen := [job for job in jobs if job.lists or only.search(job.name)]):
        raise no_match
    if settings.list:
        print("\n".join(f"{job.step}: {job.name}" for job in chosen))
        return 0

    record = Record(device_name(settings.device), records.architecture(settings.device), settings.rehearsal)
    path, log = settings.output or records.RESULTS / record.file_name, None
    if settings.acceptance:
        path, log = path / records.IN_A_FOLDER, path / "log.txt"
    record, digest = record.resume(path), sources.package_digest()
    record.save(path)
    stamp = {"date": datetime.date.today().isoformat(), "versions": VERSIONS, "commit": sources.commit_of(digest)}
    matches: list[Job] = []

    def wanted(job: Job) -> bool:
        if job.lists:
            return True
        if not only.search(job.name):
            return False
        matches.append(job)
        return not (settings.acceptance and _is_settled(record.find(job), digest, settings.retry))

    # Triton's interpreter multiplies small tiles with numpy, whose threads would fight the other workers for the cores.
    # OpenBLAS reads this as it is loaded, which happens before a worker runs any code of ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    print(f"{record.device}, {VERSIONS}, {settings.dtype}", flush=True)
    scheduler = Scheduler(jobs, settings.device, settings.workers, wanted=wanted, log=log)
    minutes = min(settings.minutes, QUICK_MINUTES) if settings.quick else settings.minutes
    arrived, interrupted = [], False
    try:
        with contextlib.closing(scheduler.run(deadline=started + 60 * minutes - EXIT_SECONDS)) as arrivals:
            for outcome in arrivals:
                arrived.append(replace(outcome, sources=digest, **stamp))
                record.add(arrived[-1])
                record.save(path)
                print(f"{time.monotonic() - started:4.0f} s  {outcome.step}: {tables.line(outcome)}", flush=True)
    except KeyboardInterrupt:  # the scheduler raises it for SIGTERM too
        interrupted = True
    if log is not None and log.exists() and log.stat().st_size > LARGEST_LOG:
        text, half = log.read_bytes(), LARGEST_LOG // 2
        log.write_bytes(text[:half] + b"\n==== The middle of the log is left out.\n" + text[-half:])

    outcomes = record.outcomes if settings.acceptance else arrived
    failed = any(outcome.failed for outcome in outcomes)
    if not (matches or scheduler.unfinished or failed):  # the tests' names were not known before
        raise no_match
    print(tables.ending(outcomes, scheduler.unfinished, [each.job for each in scheduler.busy]))
    print(f"The rows that finished are in {path}.")
    if settings.rehearsal:
        print("There is no GPU, so this was a rehearsal: its times mean nothing, and it cannot be imported.")
    elif settings.output is None:
        report.draw()
    elif path.resolve() != records.EXECUTED:
        print(f"`python -m benchmarks.report {settings.output}` takes them into the repository.")
    return 130 if interrupted else int(failed)


def _is_settled(earlier: Outcome | None, digest: str, retry: bool) -> bool:
    """Whether a job's earlier outcome still stands. What a row measured never enters into it."""
    if earlier is None or earlier.status == SKIPPED or earlier.versions != VERSIONS:
        return False
    if earlier.failed:
        return earlier.sources == digest and not retry
    return earlier.facts.get("kernels", {}).items() <= sources.kernel_digests().items()


def _parser(defaults: Settings, about: str) -> argparse.ArgumentParser:
    program = "python -m benchmarks.acceptance" if defaults.acceptance else "python -m benchmarks"
    parser = argparse.ArgumentParser(program, description=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    if defaults.acceptance:
        add("--output", type=Path, required=True, metavar="DIR", help="the folder for the rows and the log")
        add("--retry", action="store_true", help="run again the rows that failed in an earlier call")
    else:
        add("--output", type=Path, metavar="FILE", help="in place of benchmarks/results/; leaves the docs alone")
    add("--steps", nargs="+", choices=STEPS, help="they start in the order of this list")
    add("--groups", nargs="+", choices=GROUPS, help="of the timed rows")
    add("--modes", nargs="+", choices=MODES.values(), help="of the timed rows")
    add("--only", metavar="REGEX", help="only the rows whose names match")
    add("--quick", action="store_true", help=f"only a sample of the layers, in at most {QUICK_MINUTES} minutes")
    add("--cited", action="store_true", help="only the rows that this machine's default rules cite")
    add("--list", action="store_true", help="print the rows' names, and run nothing")
    add("--compile", choices=["all", "sample", "none"], help="the rows in which torch.compile races")
    add("--routes", action="store_true", help="also race the forced Triton and library routes")
    add("--candidates", action="store_true", help="also race each candidate that `fusedact tune` would")
    add("--dtype", type=dtype_name, choices=DTYPES, help="of the timed rows")
    add("--seconds", type=float, help="for each contender in a layer's row")
    add("--processes", type=int, help="in which each whole model is timed")
    add("--workers", type=int, help="processes that compile at once, and time in turns")
    add("--minutes", type=float, help="stop after this long")
    parser.set_defaults(**vars(defaults))
    return parser
