"""The steps of a run, in order of value, each as a list of jobs that is in order of value too."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks import cases, kernel_cases, kernel_table, layers, models, peers, records, sanitizer, suite, turns
from benchmarks.job import MISMATCH, SKIPPED, Job, Result, Settings
from benchmarks.sources import ROOT, kernel_digests
from fusedact.bench import shapes
from fusedact.bench.case import Case
from fusedact.bench.harness import MODES
from fusedact.bench.models import ModelCase
from fusedact.cli import check as check_command
from fusedact.policy.cache import device_name
from fusedact.policy.defaults import EVIDENCE

GPU_TESTS = ROOT / "tests" / "triton_kernels" / "test_on_a_gpu.py"


def plan(settings: Settings) -> list[Job]:
    """One whole model goes ahead of everything, so that even the shortest run reaches one."""
    jobs = [job for name, step in STEPS.items() if name in settings.steps for job in step(settings)]
    first_model = next((job for job in jobs if job.step == "models"), None)
    return sorted(jobs, key=lambda job: job is not first_model)


def check(settings: Settings) -> Iterator[Job]:
    """`fusedact check`, and each of the tests that need a GPU."""
    turn_limit = 90 if settings.gpu else math.inf  # some of the tests run Dynamo
    yield suite.listing_job("check", GPU_TESTS, 1, turn_limit=turn_limit)
    yield Job("check", "fusedact check", _run_check, limit=360, turn_limit=turn_limit, memory=2**30)


def _run_check() -> Result:
    turns.take(turns.Turn.SHARED)
    return Result(MISMATCH, "its table is in the log") if check_command.run(argparse.Namespace()) else Result()


def kernels(settings: Settings) -> Iterator[Job]:
    """Experimental cases go last, and before them those whose kernels have passed unchanged on this architecture."""
    proven = kernel_table.proven(records.load_all(), records.architecture(settings.device))
    every_case = kernel_cases.cases(full=settings.gpu)
    for case in sorted(every_case, key=lambda case: (case.experimental, proven.issuperset(case.kernels))):
        yield kernel_cases.job("kernels", case, settings.device)


def executor(settings: Settings) -> Iterator[Job]:
    """Each kernel's small case, with its compiled PTX executed on the CPU."""
    from tests.support.ptx import cases as executed

    for target in ("sm_90", "sm_80"):
        for case in kernel_cases.cases(full=False):
            if executed.applies(case, target):
                job = kernel_cases.job("executor", case, torch.device("cpu"))
                yield replace(job, name=f"{case.name}, {target}", run=partial(_execute, case, target), process="ptx")


def _execute(case: kernel_cases.KernelCase, target: str) -> Result:
    from tests.support.ptx import cases as executed
    from tests.support.ptx import obstacle

    if reason := obstacle():
        return Result(SKIPPED, reason)
    failure, launched, _ = executed.verdict(case, target)
    if failure:
        return Result(MISMATCH, failure)
    return Result(facts={"kernels": {name: kernel_digests()[name] for name in launched}})


def whole_models(settings: Settings, step: str = "models") -> Iterator[Job]:
    """Every model has its first process before any has its second, so a short run leaves none out."""
    if settings.quick or settings.cited:
        return
    chosen = [(group, case) for group, case in cases.chosen(settings) if isinstance(case, ModelCase)]
    for process in range(1, settings.processes + 1):
        for group, case in chosen:
            if MODES[case.training] in settings.modes:
                yield models.job(step, group, case, process, settings)


def single_layers(settings: Settings) -> Iterator[Job]:
    file = records.Record(device_name(settings.device)).file_name
    cited = {(row, evidence.training) for evidence in EVIDENCE if evidence.file == file for row in evidence.rows}
    if settings.cited and not cited:
        raise ValueError(f"--cited leaves no rows: no default rule cites {file}")
    sample, compiled = shapes.sample(settings.gpu), cases.compiled(settings.gpu)
    if rows := _layer_rows(settings):
        yield layers.ceilings_job(settings)
    for group, case, training in rows:
        if (settings.quick and case not in sample) or (settings.cited and (case.name, training) not in cited):
            continue
        compiling = settings.compile == "all" or (settings.compile == "sample" and case in compiled)
        yield layers.job("layers", group, case, training, compiling, settings)


def _layer_rows(settings: Settings) -> list[tuple[str, Case, bool]]:
    """The sample goes first."""
    modes, sample = [training for training in MODES if MODES[training] in settings.modes], shapes.sample(settings.gpu)
    chosen = [(group, case) for group, case in cases.chosen(settings) if isinstance(case, Case)]
    chosen.sort(key=lambda entry: entry[1] not in sample)
    return [(group, case, training) for group, case in chosen for training in modes]


def compiling_peers(settings: Settings) -> Iterator[Job]:
    """A sample of the layers and the models again, beside the peers that need a compiler."""
    for name, (package, _) in peers.OPTIONAL.items():
        yield Job("peers", name, Result, needs=[package])  # its row says whether that peer raced
    for group, case, training in _layer_rows(settings):
        if case in cases.compiled(settings.gpu):
            yield layers.job("peers", group, case, training, True, settings)
    if not settings.rehearsal:
        yield from whole_models(replace(settings, compile="sample"), "peers")


def compute_sanitizer(settings: Settings) -> Iterator[Job]:
    program = sanitizer.find()
    if not settings.gpu or program is None:
        cause = "it is not installed" if settings.gpu else "it needs a GPU"
        yield Job("sanitizer", "compute-sanitizer", partial(Result, SKIPPED, cause))
        return
    for case in sorted(kernel_cases.cases(full=False), key=lambda case: case.experimental):
        yield sanitizer.job("sanitizer", case, program)


def whole_suite(settings: Settings) -> Iterator[Job]:
    """What a plain `pytest` runs, less the tests of the first step."""
    yield suite.listing_job("suite", ROOT / "tests", 20, ignore=GPU_TESTS, limit=480, late=True)


STEPS: dict[str, Callable[[Settings], Iterable[Job]]] = {
    "check": check,
    "kernels": kernels,
    "models": whole_models,
    "layers": single_layers,
    "peers": compiling_peers,
    "sanitizer": compute_sanitizer,
    "suite": whole_suite,
    "executor": executor,
}
