"""Timing and peak memory, for `tune`, `compare` and the benchmarks. Nothing else in the package ever times anything."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedact import compat

Name = TypeVar("Name")
Step = Callable[[], object]

MIN_ROUNDS, MIN_LONG_ROUNDS = 7, 5
SAMPLE_SECONDS = 2e-3  # shorter calls are repeated within one sample
LONG_SECONDS = 0.2  # a call this long takes fewer rounds, and hardly feels what ran before it


class Timing(NamedTuple):
    """Seconds for one call. On a CPU the two are equal."""

    device: float  # on the card, with a cold L2 and the host's launch time hidden
    wall: float  # of calls made back to back, which includes the host's


def race(contenders: Mapping[Name, Step], device: torch.device, seconds: float) -> dict[Name, Timing]:
    """Time the contenders in turns, for about `seconds` each, so that any drift in the machine hits them all alike."""
    once = {}
    for name, step in contenders.items():
        step()  # compiles, and fills the allocator's and the vendors' caches
        once[name] = wall_time(step, device)
    repeats = max(1, int(SAMPLE_SECONDS / max(once.values())))
    is_long = min(once.values()) >= LONG_SECONDS
    samples: dict[Name, list[Timing]] = {name: [] for name in contenders}
    order, shuffle = list(contenders), random.Random(0).shuffle
    deadline, rounds = time.perf_counter() + seconds * len(contenders), 0
    while rounds < (MIN_LONG_ROUNDS if is_long else MIN_ROUNDS) or time.perf_counter() < deadline:
        shuffle(order)
        for name in order:
            if not is_long:
                contenders[name]()  # on a CPU, page faults depend on what the contender before left in the heap
            wall = wall_time(contenders[name], device, repeats)
            on_device = _device_time(contenders[name], device, wall) if device.type == "cuda" else wall
            samples[name].append(Timing(on_device, wall))
        rounds += 1
    clocks = [_steady([[sample[clock] for sample in samples[name]] for name in samples]) for clock in range(2)]
    return dict(zip(samples, map(Timing, *clocks)))


def _steady(series: Sequence[Sequence[float]]) -> list[float]:
    """Each contender's median share of a round, times a quiet round: other programs only ever add time.

    A shared machine's speed drifts by more than the contenders differ, but little within one round.
    """
    rounds = [statistics.geometric_mean(times) for times in zip(*series)]
    quiet = statistics.quantiles(rounds)[0]
    return [quiet * statistics.median(time / whole for time, whole in zip(times, rounds)) for times in series]


def wall_time(step: Step, device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def _device_time(step: Step, device: torch.device, wall: float) -> float:
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.empty(2**28, dtype=torch.uint8, device=device).zero_()  # evicts L2
        compat.cuda_sleep(int(4e9 * wall))  # in cycles: the card waits while the host queues the whole step
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def peak_memory(step: Step, device: torch.device) -> int:
    """The most bytes that `step` has allocated through PyTorch at any one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def as_step(forward: Callable[[], Tensor], leaves: Sequence[Tensor], dy: Tensor | None) -> Callable[[], list[Tensor]]:
    """Inference, or with `leaves`, forward and backward. The step returns the output and then the gradients."""

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(bool(leaves)):
            y = forward()
        return [y, *torch.autograd.grad(y, leaves, dy)] if leaves else [y]

    return step
