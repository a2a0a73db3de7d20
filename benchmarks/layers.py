"""The jobs that time one op beside its peers, and the job that measures the machine's ceilings."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from functools import partial

import torch

import fusedact
from benchmarks import peers, turns
from benchmarks.job import ERROR, MISMATCH, Job, Result, Settings
from benchmarks.turns import Turn
from fusedact.bench import harness
from fusedact.bench.case import Case
from fusedact.bench.harness import MODES, Peer
from fusedact.policy.timing import race

LIMIT, COMPILING_LIMIT, CPU_LIMIT = 240, 900, 3600  # in seconds
TURN_LIMIT = 45  # a turn takes under a second, except the first, which loads cuBLAS and cuDNN
MOST_CANDIDATES = 24  # in a row, for its time limits

# A row's peak over the bytes of its operands and its widest result: the gradients, and float32 copies to compare.
MEMORY_FACTOR = 16


def job(step: str, group: str, case: Case, training: bool, compiling: bool, settings: Settings) -> Job:
    rivals = peers.available(settings.gpu, compiling)
    if settings.quick or (training and settings.compile != "all"):  # autotuning a backward takes minutes a row
        rivals.pop("max-autotune", None)
    if settings.routes:
        routes = ["triton", "library"] if settings.gpu or settings.rehearsal else ["library"]
        rivals |= {f"fusedact, {route}": partial(peers.forced, route) for route in routes}
    compiling |= settings.candidates
    timing_seconds = settings.seconds * (len(rivals) + 2 + MOST_CANDIDATES * settings.candidates)
    limit = COMPILING_LIMIT if compiling else LIMIT
    return Job(
        step,
        f"{case.name}, {case.activation}, {MODES[training]}",
        partial(_time, case, training, rivals, Turn.QUIET if group == "calls" else Turn.EXCLUSIVE, settings),
        limit=(limit if settings.gpu else CPU_LIMIT) + timing_seconds,
        turn_limit=TURN_LIMIT + timing_seconds if settings.gpu and not compiling else math.inf,
        memory=MEMORY_FACTOR * _elements(case) * getattr(torch, settings.dtype).itemsize,
        process="timing",
        facts={"group": group, "dtype": settings.dtype},
    )


def _elements(case: Case) -> float:
    """Of the operands, and of the first product."""
    input, weight, *_ = case.shapes.values()
    growth = (case.settings.get("stride") or 1) ** (len(input) - 2)
    product = math.prod(input) / input[1] * (weight[1] * growth if "transpose" in case.op else weight[0] / growth)
    return product + sum(map(math.prod, case.shapes.values()))


def _time(case: Case, training: bool, rivals: Mapping[str, Peer], turn: Turn, settings: Settings) -> Result:
    device, dtype = settings.device, getattr(torch, settings.dtype)
    if "compile" in rivals:
        torch.compiler.reset()
    with fusedact.testing.interpreted() if settings.rehearsal else contextlib.nullcontext():
        turns.take(Turn.SHARED)
        if settings.candidates:
            rivals = {**rivals, **peers.named_kernels(case, device, dtype, training)}
        field = harness.prepare(case, device, dtype, training, rivals)
        turns.take(turn)
        row = field.measure(device, settings.seconds)
    # Another project's failure is only noted in the row. That of a forced route or a candidate is ours.
    for name, error in row["failures"].items():
        if name.startswith("fusedact"):
            return Result(MISMATCH if error.startswith("ArithmeticError") else ERROR, f"{name}: {error}", row)
    return Result(facts=row)


def ceilings_job(settings: Settings) -> Job:
    """This machine's matmul rate and copy bandwidth, which make the roofline."""
    run = partial(_time_ceilings, settings)
    return Job("layers", "ceilings", run, memory=2**31, process="timing", facts={"dtype": settings.dtype})


def _time_ceilings(settings: Settings) -> Result:
    device, dtype = settings.device, getattr(torch, settings.dtype)
    size = 8192 if settings.gpu else 2048 if dtype == torch.float32 and not settings.rehearsal else 512
    turns.take(Turn.SHARED)
    a, source = torch.randn(size, size, device=device, dtype=dtype), torch.ones(2**26, device=device)
    target = torch.empty_like(source)
    matmuls = {"eager": lambda: a @ a.T, "fusedact": lambda: fusedact.linear(a, a)}  # oneDNN can be twice as fast
    for matmul in matmuls.values():
        matmul()
    turns.take(Turn.EXCLUSIVE)
    times = race({**matmuls, "copy": lambda: target.copy_(source)}, device, min(1.0, 4 * settings.seconds))
    fastest = min(times[name].device for name in matmuls)
    return Result(facts={"flops": 2 * size**3 / fastest, "bytes": 2 * source.nbytes / times["copy"].device})
