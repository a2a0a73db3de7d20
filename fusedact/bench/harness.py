"""Races fusedact against its peers on one case, after checking that they all compute the same thing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedact
from fusedact.bench.case import Case, Tensors
from fusedact.language import TRITON_VERSION
from fusedact.policy.cache import device_name
from fusedact.policy.comparison import relative_error
from fusedact.policy.timing import Step, as_step, peak_memory, race

Row = dict[str, Any]
Peer = Callable[[Case, Tensors, bool], Callable[[], Tensor] | None]  # None where it cannot run the case or train

MODES = {False: "forward", True: "forward+backward"}

# Relative error in norm. In 16 bits, eager's own roundings flip enough of relu's gates to move a gradient by 4%.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 4e-2, torch.bfloat16: 1e-1}


def machine(device: torch.device) -> dict[str, Any]:
    versions = {"fusedact": fusedact.__version__, "torch": str(torch.__version__), "triton": TRITON_VERSION}
    return {"device": device_name(device), **versions}


def steps(case: Case, tensors: Tensors, training: bool) -> Callable[[Callable[[], Tensor]], Callable[[], list[Tensor]]]:
    """Turns a forward on these tensors into a step. All steps share the upstream gradient."""
    with torch.no_grad():
        y = case.eager(**tensors)
    # On a GPU, eager's GroupNorm leaves channels_last. The next layer's gradient would arrive in it all the same.
    dy = torch.empty_like(y, memory_format=torch.channels_last if case.channels_last else torch.preserve_format)
    dy.copy_(torch.randn(y.shape, generator=torch.Generator(y.device).manual_seed(1), device=y.device))
    return partial(as_step, leaves=[tensor.requires_grad_() for tensor in tensors.values() if training], dy=dy)


class Field(NamedTuple):
    """The contenders of one row, compiled and checked, and what else the row says."""

    steps: Mapping[str, Step]
    facts: Row

    def measure(self, device: torch.device, seconds: float) -> Row:
        contenders = {
            name: {
                "device_us": round(timing.device * 1e6, 1),
                "wall_us": round(timing.wall * 1e6, 1),
                "peak_bytes": peak_memory(self.steps[name], device),
            }
            for name, timing in race(self.steps, device, seconds).items()
        }
        return self.facts | {"contenders": contenders}


def prepare(case: Case, device: torch.device, dtype: torch.dtype, training: bool, peers: Mapping[str, Peer]) -> Field:
    tensors = case.tensors(device, dtype)
    step_of = steps(case, tensors, training)
    contenders = {
        name: step_of(partial(getattr(case, form), **tensors))
        for name, form in (("eager", "eager"), ("fusedact", "fused"))
    }
    expected = contenders["eager"]()
    with fusedact.record() as calls:
        require_equal(f"fusedact on {case.name}", contenders["fusedact"](), expected, dtype)

    failures = {}
    for name, peer in peers.items():
        try:
            if (forward := peer(case, tensors, training)) is not None:
                require_equal(name, step_of(forward)(), expected, dtype)
                contenders[name] = step_of(forward)
        except Exception as error:  # another project's failure is noted, and does not end the run
            failures[name] = f"{type(error).__name__}: {error}"[:200]
    del expected

    (call,) = calls
    assert call.problem is not None
    work = call.problem.op.work(call.problem)
    facts = {
        "name": case.name,
        "op": case.op,
        "activation": case.activation,
        "dtype": str(dtype).removeprefix("torch."),
        "mode": MODES[training],
        "route": call.route,
        "flops": work.flops * (3 if training else 1),
        "bytes": work.bytes * (2 if training else 1),
        "failures": failures,
    }
    return Field(contenders, facts)


def speedup(row: Row, over: str = "eager", of: str = "fusedact", clock: str = "device_us") -> float:
    return row["contenders"][over][clock] / row["contenders"][of][clock]


def require_equal(name: str, got: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> None:
    error = relative_error(got, expected)
    if not error <= TOLERANCE[dtype]:
        raise ArithmeticError(f"The result of {name} differs from eager's by {error:.2g}, so it was not timed")
