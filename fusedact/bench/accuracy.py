"""Compares one case with float64, and notes which Triton kernels it launched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from fusedact import trust
from fusedact.bench.case import Case
from fusedact.bench.harness import steps
from fusedact.policy.cache import Name, imposing
from fusedact.policy.comparison import difference
from fusedact.policy.options import options
from fusedact.triton_kernels.common.launch import Launch
from fusedact.triton_kernels.common.tiling import Choice


class Accuracy(NamedTuple):
    output: float  # relative error in norm
    gradients: float  # the same, for the worst of them
    element: float  # the largest error of any one element, over its tensor's largest value
    passed: bool
    kernels: list[str]  # in the order of their first launches


@contextmanager
def launched_kernels() -> Iterator[Counter[str]]:
    """Count the launches of our kernels by name, in any thread, until the block ends."""
    counts: Counter[str] = Counter()
    call = Launch.__call__

    def call_and_note(launch: Launch, *arguments: Any) -> None:
        call(launch, *arguments)
        if not trust.is_in_trial():
            counts[launch.kernel.__name__] += 1

    with mock.patch.object(Launch, "__call__", call_and_note):
        yield counts


@contextmanager
def on_the_triton_route(choice: Choice) -> Iterator[None]:
    """Every call takes this kernel and tile where it can, whatever the tuning cache holds."""
    with options(route="triton"), imposing(Name("triton", choice.kernel, choice.block)):
        yield


def against_float64(case: Case, device: torch.device, dtype: torch.dtype, training: bool = True) -> Accuracy:
    """In 16 bits. On a GPU the case runs twice, since only a kernel's first launch goes through Triton's JIT."""
    tensors = case.tensors(device, dtype)
    exact = {name: tensor.double() for name, tensor in tensors.items()}
    expected = steps(case, exact, training)(partial(case.eager, **exact))()
    step = steps(case, tensors, training)(partial(case.fused, **tensors))
    with launched_kernels() as kernels:
        runs = [step() for _ in range(2 if device.type == "cuda" else 1)]

    errors = [[difference(got, wanted) for got, wanted in zip(run, expected, strict=True)] for run in runs]
    output = max(run[0].relative_norm for run in errors)
    gradients = max((error.relative_norm for run in errors for error in run[1:]), default=0.0)
    element = max(error.relative_element for run in errors for error in run)
    # A norm allows four roundings. It would hide one wrong element among millions, so each of those is allowed eight.
    rounding = torch.finfo(dtype).eps / 2
    passed = output <= 4 * rounding and gradients <= 4 * rounding and element <= 8 * rounding
    return Accuracy(output, gradients, element, passed, list(kernels))
