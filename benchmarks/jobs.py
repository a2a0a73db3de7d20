"""Which rows a run has, and which peers race in each."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import peers
from fusedact.bench import harness, shapes
from fusedact.bench.harness import MODES, Field, Row

GROUPS = {name: getattr(shapes, name) for name in ("layers", "blocks", "convolutions", "growth", "calls")}


class Job(NamedTuple):
    group: str
    name: str
    prepare: Callable[[], Field]
    seconds: float
    effort: int  # ranks the time that it takes to compile

    def measure(self, device: torch.device, field: Field | None = None) -> Row:
        return {"group": self.group, **(field or self.prepare()).measure(device, self.seconds)}


def select(options: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> list[Job]:
    jobs = [*_layers(options, device, dtype), *_models(options, device, dtype)]
    return [job for job in jobs if re.search(options.only, job.name)]


def _layers(options: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Iterator[Job]:
    gpu = device.type == "cuda"
    sample, available = {case.name for case in shapes.sample(gpu)}, peers.available(gpu)
    available |= peers.ROUTES if options.routes else {}
    for group in [name for name in GROUPS if name in options.groups]:
        for case in GROUPS[group](gpu):
            for training in MODES if case.name in sample or not options.quick else ():
                compiling = options.compile == "all" or (options.compile == "sample" and case.name in sample)
                # Autotuning a backward takes minutes a row.
                autotuning = compiling and not options.quick and (options.compile == "all" or not training)
                skipped = set() if autotuning else {"max-autotune"} if compiling else peers.COMPILING
                chosen = {name: peer for name, peer in available.items() if name not in skipped}
                prepare = partial(harness.prepare, case, device, dtype, training, chosen)
                effort = compiling + autotuning * (4 if group == "blocks" else 1)
                yield Job(group, case.name, prepare, options.seconds, effort)


def _models(options: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Iterator[Job]:
    if "models" in options.groups and not options.quick:
        from benchmarks import models

        for model in models.cases(device.type == "cuda"):
            prepare = partial(models.prepare, model, device, dtype, options.compile != "none")
            yield Job("models", model.name, prepare, 8 * options.seconds, 3 + model.training)
