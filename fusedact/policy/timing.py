"""Timing and peak memory, for `tune`, `compare` and the benchmarks. Nothing else in the package ever times anything."""

from __future__ import annotations

import math
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import geometric_mean, median, quantiles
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
    noise: float = 0.0  # of `wall`, as a fraction. That of two contenders' ratio is the sum of theirs


def race(
    contenders: Mapping[Name, Step],
    device: torch.device,
    seconds: float,
    *,
    before: Callable[[Name], object] = lambda name: None,
    on_device: bool = True,
) -> dict[Name, Timing]:
    """Time the contenders in turns, for about `seconds` each, so that any drift in the machine hits them all alike.

    `before` prepares for a contender's turn, and is not timed. Without `on_device`, both clocks are the wall's.
    """
    once = {}
    for name, step in contenders.items():
        before(name)
        step()  # compiles, and fills the allocator's and the vendors' caches
        once[name] = wall_time(step, device)
    repeats = max(1, int(SAMPLE_SECONDS / max(once.values())))
    is_long = min(once.values()) >= LONG_SECONDS
    walls: dict[Name, list[float]] = {name: [] for name in contenders}
    devices: dict[Name, list[float]] = {name: [] for name in contenders}
    order, shuffle = list(contenders), random.Random(0).shuffle
    deadline, rounds = time.perf_counter() + seconds * len(contenders), 0
    while rounds < (MIN_LONG_ROUNDS if is_long else MIN_ROUNDS) or time.perf_counter() < deadline:
        shuffle(order)
        for name in order:
            before(name)
            if not is_long:
                contenders[name]()  # on a CPU, page faults depend on what the contender before left in the heap
            wall = wall_time(contenders[name], device, repeats)
            walls[name].append(wall)
            has_own_clock = on_device and device.type == "cuda"
            devices[name].append(_device_time(contenders[name], device, wall) if has_own_clock else wall)
        rounds += 1
    on_the_card, on_the_wall = _steady(devices), _steady(walls)
    return {name: Timing(median(on_the_card[name]), median(times), noise(times)) for name, times in on_the_wall.items()}


def _steady(series: Mapping[Name, Sequence[float]]) -> dict[Name, list[float]]:
    """Each time's share of its round, times a quiet round: other programs only ever add time.

    A shared machine's speed drifts by more than the contenders differ, but little within one round.
    """
    rounds = [geometric_mean(times) for times in zip(*series.values())]
    quiet = quantiles(rounds)[0]
    return {name: [quiet * time / whole for time, whole in zip(times, rounds)] for name, times in series.items()}


def noise(times: Sequence[float]) -> float:
    """How far their median may be off, as a fraction of it: about three standard errors, taken from the quartiles."""
    low, middle, high = quantiles(times)
    return 2.5 * (high - low) / middle / math.sqrt(len(times))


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
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler would log every start and stop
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
