"""The jobs that time something: a layer beside its peers, a whole model, and the machine's ceilings."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

import fusedact
from benchmarks import models, peers, turns
from benchmarks.job import ERROR, MISMATCH, Job, Result
from benchmarks.turns import Turn
from fusedact.bench import harness, shapes
from fusedact.bench.case import Case
from fusedact.bench.harness import MODES, Peer
from fusedact.policy.timing import race

GROUPS = {
    name: getattr(shapes, name)
    for name in ("layers", "blocks", "narrow", "convolutions", "media", "norms", "growth", "calls")
}

LIMIT, COMPILING_LIMIT, CPU_LIMIT = 240, 900, 3600  # in seconds
TURN_LIMIT = 45  # a turn takes under a second, except the first, which loads cuBLAS and cuDNN
MOST_CANDIDATES = 24  # in a row, for its time limits

# A row's peak over the bytes of its operands and its widest result: the gradients, and float32 copies to compare.
MEMORY_FACTOR = 16


class Setting(NamedTuple):
    """What all the timed rows of a run have in common."""

    device: torch.device
    dtype: torch.dtype
    seconds: float  # for each contender in each row
    interpreted: bool = False  # layers run their Triton kernels in the interpreter
    candidates: bool = False  # layers also race each kernel that `tune` would

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"


def layer_job(step: str, group: str, case: Case, training: bool, rivals: Mapping[str, Peer], setting: Setting) -> Job:
    compiling = setting.candidates or any(name in peers.COMPILING or name in peers.OPTIONAL for name in rivals)
    timing_seconds = setting.seconds * (len(rivals) + 2 + MOST_CANDIDATES * setting.candidates)
    limit = CPU_LIMIT if not setting.gpu else COMPILING_LIMIT if compiling else LIMIT
    return Job(
        step,
        f"{case.name}, {case.activation}, {MODES[training]}",
        partial(_time_layer, group, case, training, rivals, setting),
        limit=limit + timing_seconds,
        turn_limit=TURN_LIMIT + timing_seconds if setting.gpu and not compiling else math.inf,
        memory=MEMORY_FACTOR * _elements(case) * setting.dtype.itemsize,
        process="timing",
    )


def _elements(case: Case) -> float:
    """Of the operands, and of the first product."""
    input, weight, *_ = case.shapes.values()
    growth = (case.settings.get("stride") or 1) ** (len(input) - 2)
    product = math.prod(input) / input[1] * (weight[1] * growth if "transpose" in case.op else weight[0] / growth)
    return product + sum(map(math.prod, case.shapes.values()))


def _time_layer(group: str, case: Case, training: bool, rivals: Mapping[str, Peer], setting: Setting) -> Result:
    if peers.COMPILING & rivals.keys():
        torch.compiler.reset()
    with fusedact.testing.interpreted() if setting.interpreted else contextlib.nullcontext():
        turns.take(Turn.SHARED)
        if setting.candidates:
            rivals = {**rivals, **peers.named_kernels(case, setting.device, setting.dtype, training)}
        field = harness.prepare(case, setting.device, setting.dtype, training, rivals)
        turns.take(Turn.QUIET if group == "calls" else Turn.EXCLUSIVE)  # those rows measure the host
        row = {"group": group, **field.measure(setting.device, setting.seconds)}
    # Another project's failure is only noted in the row. That of a forced route or a candidate is ours.
    for name, error in row["failures"].items():
        if name.startswith("fusedact"):
            return Result(MISMATCH if error.startswith("ArithmeticError") else ERROR, f"{name}: {error}", {"row": row})
    return Result(facts={"row": row})


def model_job(step: str, case: models.ModelCase, compiling: bool, setting: Setting) -> Job:
    seconds = 8 * setting.seconds
    return Job(
        step,
        case.name,
        partial(_time_model, case, compiling, setting._replace(seconds=seconds)),
        limit=(COMPILING_LIMIT if setting.gpu else CPU_LIMIT) + 4 * seconds,
        memory=(32 if case.training else 4) * 2**30,
        process=None,  # compiled code holds on to a model's weights
        large=case.training,
        obstacle="" if find_spec(case.package) else f"{case.package} is not installed",
    )


def _time_model(case: models.ModelCase, compiling: bool, setting: Setting) -> Result:
    build = case.load()
    turns.take(Turn.SHARED)
    field = models.prepare(case, build, setting.device, setting.dtype, compiling)
    turns.take(Turn.EXCLUSIVE)
    return Result(facts={"row": {"group": "models", **field.measure(setting.device, setting.seconds)}})


def ceilings_job(step: str, setting: Setting) -> Job:
    """This machine's matmul rate and copy bandwidth, which make the roofline."""
    return Job(step, "ceilings", partial(_time_ceilings, setting), memory=2**31, process="timing")


def _time_ceilings(setting: Setting) -> Result:
    device, dtype = setting.device, setting.dtype
    size = 8192 if setting.gpu else 2048 if dtype == torch.float32 and not setting.interpreted else 512
    turns.take(Turn.SHARED)
    a, source = torch.randn(size, size, device=device, dtype=dtype), torch.ones(2**26, device=device)
    target = torch.empty_like(source)
    matmuls = {"eager": lambda: a @ a.T, "fusedact": lambda: fusedact.linear(a, a)}  # oneDNN can be twice as fast
    for matmul in matmuls.values():
        matmul()
    turns.take(Turn.EXCLUSIVE)
    times = race({**matmuls, "copy": lambda: target.copy_(source)}, device, min(1.0, 4 * setting.seconds))
    fastest = min(times[name].device for name in matmuls)
    rates = {"flops": 2 * size**3 / fastest, "bytes": 2 * source.nbytes / times["copy"].device}
    return Result(facts={"ceilings": {str(dtype).removeprefix("torch."): rates}})
