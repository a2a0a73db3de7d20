"""Runs every kernel's case from the acceptance run, as compiled for a GPU, against float64."""

from functools import partial
from typing import NamedTuple

import torch

from benchmarks.kernel_cases import KernelCase
from fusedact.bench.accuracy import on_the_triton_route
from fusedact.bench.harness import steps
from fusedact.policy.comparison import difference
from tests.support.ptx import Executed, Fault, executed_for


class Verdict(NamedTuple):
    failure: str | None
    kernels: list[str]  # those that ran
    digests: list[int]  # one for each of their compiled forms

    @staticmethod
    def of(failure: str | None, launches: list[Executed]) -> "Verdict":
        return Verdict(failure, sorted({each.name for each in launches}), sorted({each.digest for each in launches}))


def applies(case: KernelCase, target: str) -> bool:
    return case.capabilities is None or int(target.removeprefix("sm_")) in case.capabilities


def verdict(case: KernelCase, target: str) -> Verdict:
    """The case runs twice, through Triton's JIT and by direct launches, and its warps take other turns each time."""
    layer = case.layer
    torch.manual_seed(0)
    tensors = layer.tensors(torch.device("cpu"), case.dtype)
    exact = {name: tensor.double() for name, tensor in tensors.items()}
    expected = steps(layer, exact, case.training)(partial(layer.eager, **exact))()
    step = steps(layer, tensors, case.training)(partial(layer.fused, **tensors))
    with executed_for(target) as launches, on_the_triton_route(case.choice):
        try:
            failure = _difference(step(), step(), expected, torch.finfo(case.dtype).eps / 2)
        except Fault as fault:
            failure = str(fault)
    if failure is None and (missing := set(case.kernels) - {launch.name for launch in launches}):
        failure = f"it did not launch {', '.join(sorted(missing))}"
    return Verdict.of(failure, launches)


def _difference(first: list, second: list, expected: list, rounding: float) -> str | None:
    """The limits are those of the acceptance run."""
    for position, (got, again, wanted) in enumerate(zip(first, second, expected, strict=True)):
        error = difference(got, wanted)
        norm, element = error.relative_norm, error.relative_element
        if not (norm <= 4 * rounding and element <= 8 * rounding):
            return f"result {position} is off by {norm:.1e}, and one element by {element:.1e}"
        if not torch.equal(got, again):
            return f"result {position} differs between two runs"
    return None
