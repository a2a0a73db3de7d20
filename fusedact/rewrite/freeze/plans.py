"""A snapshot's layer as a function of the operands that change from call to call, for one layout of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.activations import resolve
from fusedact.backends.vendor import packed
from fusedact.backends.vendor.packed import PackedForward, PackedWeight
from fusedact.dispatch import dispatch
from fusedact.errors import ArgumentError
from fusedact.ir.layout import Layout
from fusedact.ops.base import Problem, picker
from fusedact.ops.layer import Layer
from fusedact.policy.decision import unsupported
from fusedact.rewrite.freeze.snapshot import Snapshot
from fusedact.rewrite.patterns.parts import Operands

Function = Callable[..., Tensor]


class FrozenPlan(NamedTuple):
    snapshot: Snapshot | None  # None where the layer reads the model's own weights
    run: Function | None = None  # of the operands in `names`. None where the step's ordinary call has to run
    names: Sequence[str] = ()
    packed: PackedForward | None = None  # with the same operands as `run`
    problem: Problem | None = None
    sources: Sequence[int] | None = None  # the step's values that are those operands, if `run` does the whole step


def frozen_problem(layer: Layer, operands: Operands) -> Problem | None:
    """The call, if it is one that a CPU's kernel could run."""
    tensors = {name: value for name, value in _merged(operands).items() if isinstance(value, Tensor)}
    if not all(tensor.is_cpu for tensor in tensors.values()) or unsupported(torch.device("cpu"), [*tensors.values()]):
        return None
    activation, arranged = resolve(operands.get("activation")), layer.arrange(**tensors)
    try:
        layer.check(activation, arranged)
    except ArgumentError:  # left to the fused op, which also knows autocast
        return None
    layouts = [None if tensor is None else Layout.shaped_like(tensor) for tensor in arranged]
    return layer.problem(activation, layouts, [False] * len(layouts), torch.device("cpu"), False)


def fused_plan(layer: Layer, snapshot: Snapshot | None, operands: Operands, variables: Sequence[str]) -> FrozenPlan:
    """The layer's ordinary fused op, on whichever route suits it."""
    activation = operands.get("activation")
    run = _bound(lambda *given: dispatch(layer, activation, given), layer.operands, operands, variables)
    return FrozenPlan(snapshot, run, variables)


def packed_plan(
    problem: Problem, kernel: str, snapshot: Snapshot, operands: Operands, variables: Sequence[str], overwrite: bool
) -> FrozenPlan | None:
    weight, taken = operands["weight"], packed.taken(problem)
    if snapshot.packed is None:
        snapshot.packed = PackedWeight(problem, weight, operands["bias"])
    if (forward := snapshot.packed.plan(problem, kernel, weight, overwrite=overwrite)) is None:
        return None
    run = _bound(forward.run, taken, operands, variables)
    run_finite = forward.run_finite and _bound(forward.run_finite, taken, operands, variables)
    return FrozenPlan(snapshot, run, variables, PackedForward(run, run_finite, forward.growth), problem)


def _has_one_sum(operands: Operands) -> bool:
    """Whether nothing stands before `output_residual`. It can then be `residual`, which vendors' kernels have."""
    return "output_residual" in operands and operands.keys().isdisjoint(("residual", "activation", "output_scale"))


def _merged(operands: Operands) -> Operands:
    if not _has_one_sum(operands):
        return operands
    return {"residual" if name == "output_residual" else name: value for name, value in operands.items()}


def _bound(function: Function, wanted: Sequence[str], operands: Operands, variables: Sequence[str]) -> Function:
    """A function of the `wanted` operands as one of the `variables`. The others keep their present values."""
    merged = _merged(operands)
    renamed = dict(zip(operands, merged))
    names = [renamed[name] for name in variables]
    if names == list(wanted):
        return function
    others = [name for name in wanted if name not in names]
    pick, constants = picker([*names, *others], wanted), tuple(map(merged.get, others))
    return lambda *given: function(*pick(given + constants))
