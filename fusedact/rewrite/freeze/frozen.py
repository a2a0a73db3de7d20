"""The steps of `fuse(model, freeze=True)`, which run a layer from a snapshot of its weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, UntypedStorage, is_grad_enabled
from torch.fx import Node

from fusedact.activations import resolve
from fusedact.compat import (
    PLAIN_TYPES,
    dispatch_mode_count,
    is_any_autocast_enabled,
    may_be_transformed,
    onednn_enabled,
)
from fusedact.policy.frozen import packed_kernel
from fusedact.policy.options import STATE, Call, log
from fusedact.rewrite.freeze.plans import FrozenPlan, frozen_problem, fused_plan, packed_plan
from fusedact.rewrite.freeze.snapshot import Snapshot, foldable
from fusedact.rewrite.freeze.watch import Memo, Watch
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.nodes import is_weight, users
from fusedact.rewrite.patterns.parts import Operands
from fusedact.rewrite.patterns.step import Attempt, StepValues, compute_dtype
from fusedact.rewrite.patterns.steps import LayerStep, Step, step_for

_ADDENDS = ("residual", "output_residual")
_OVERWRITING = ("conv2d", "conv3d")  # the layers for which oneDNN can add into a residual


class _RefuseBackward(torch.autograd.Function):
    """Lets a caller forget `no_grad`, but not take a missing gradient for zero."""

    @staticmethod
    def forward(ctx: object, run: Callable[[], Tensor], *operands: object) -> Tensor:
        return run().detach()

    @staticmethod
    def backward(ctx: object, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "Cannot backpropagate through a model that fuse(model, freeze=True) made a snapshot for inference. "
            "Call fusedact.unfuse(model), or fuse it again without freeze"
        )


def must_skip_snapshots() -> bool:
    """torch.func and dispatch modes need ops that they know, and forward-mode AD a derivative."""
    return may_be_transformed() or dispatch_mode_count() > 0


def is_capturing() -> bool:
    """Whether a CUDA graph is recording the addresses of what the kernels read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def layouts_of(operands: Iterable[Tensor]) -> tuple[Hashable, ...] | None:
    """What a plan may assume of these, or None if one is no plain dense tensor."""
    layouts = []
    for operand in operands:
        if type(operand) not in PLAIN_TYPES or operand.is_nested or operand.layout != torch.strided:
            return None
        layouts.append((operand.shape, operand.stride(), operand.dtype, operand.device))
    return tuple(layouts)


def settings() -> Hashable:
    """What else a plan depends on, apart from autocast. The number of threads decides a packed weight's format."""
    return STATE.route, STATE.epoch, onednn_enabled(), torch.get_num_threads()


def _constant_operands(chain: Chain) -> set[str]:
    """The names of the operands that are made of numbers and of the model's own tensors."""
    named = [(name.partition(".")[0], value) for name, value in chain.arguments]
    computed = {name for name, value in named if isinstance(value, Node) and not is_weight(value)}
    return {name for name, _ in named} - computed - {"input", *_ADDENDS}


class FrozenStep(LayerStep):
    """`variables` and `held` are positions among its values: of those that change between calls, and of the weights."""

    def __init__(self, chain: Chain, overwritten: str | None) -> None:
        """`overwritten` names the addend, if there is one, whose memory the result may take."""
        super().__init__(chain)
        self._stages, self._overwritten = chain.stages, overwritten
        self._plans: Memo[FrozenPlan] = Memo()
        self._watch: Watch | None = None  # of the latest snapshot. Its marks outlive that, to pass on what they know
        self._unwatchable: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # the weight's, while it has no snapshot
        constants = _constant_operands(chain)
        named = [(name.partition(".")[0], value) for name, value in chain.arguments]
        self.variables = [at for at, (name, _) in enumerate(named) if name not in constants]
        self.held = [at for at, (name, value) in enumerate(named) if name in constants and is_weight(value)]
        self._variable_names = list(dict.fromkeys(named[at][0] for at in self.variables))
        # A scale that is a tensor could differ from image to image, or add an axis.
        scales = [value for name, value in named if name in ("scale", "output_scale") and isinstance(value, Node)]
        self.is_per_image = bool(self.geometry) and not scales and "permute" not in self._stages

    def worthwhile(self, values: StepValues) -> Sequence[Attempt]:
        """With a snapshot, a folded norm saves a call at any size."""
        return super().worthwhile(values) if self._unwatchable else self._attempts

    def apply(self, operands: Operands, values: StepValues) -> Tensor:
        if must_skip_snapshots():
            return self.call(operands)
        if is_grad_enabled():
            if self._overwritten and operands["input"].is_cpu:  # an unfrozen layer may have saved it
                operands = operands | {self._overwritten: operands[self._overwritten].clone()}
            return _RefuseBackward.apply(lambda: self.apply(operands, values), *values)

        if (key := self._key(values)) is None:
            return self.call(operands)
        if (plan := self._current(key, values)) is not None:
            return self._launch(plan, operands)
        if is_capturing():  # which allows neither marking the weights nor reading a scale's size
            return self.call(operands)
        plan = self._plan(operands, values)
        output = self._launch(plan, operands)
        if all(part.finish(output, *values[at]) is output for part, at in self._attempts[0].finishing):
            plan = plan._replace(sources=self._sources(plan, operands, values))
        self._plans.remember(key, plan, plan.snapshot.watch.marks if plan.snapshot else ())
        return output

    def whole_plan(self, values: StepValues) -> FrozenPlan | None:
        """That of the call that has just been made with these values, if it did all of the step's work."""
        plan = self._current(self._key(values), values)
        return plan if plan is not None and plan.sources is not None else None

    def _key(self, values: StepValues) -> Hashable:
        if (layouts := layouts_of([values[at] for at in self.variables + self.held])) is None:
            return None
        return layouts, settings(), is_any_autocast_enabled() and compute_dtype(values[0])

    def _current(self, key: Hashable, values: StepValues) -> FrozenPlan | None:
        plan = self._plans.entries.get(key)
        if plan and plan.snapshot and not plan.snapshot.watch.is_current([values[at] for at in self.held]):
            return None
        return plan

    def _launch(self, plan: FrozenPlan, operands: Operands) -> Tensor:
        if plan.snapshot and is_capturing():  # the graph is good for as long as the model's own weights are
            plan.snapshot.watch.keep_with_weights(plan.run or plan.snapshot.constants)
        if plan.run is None:
            return self.call(plan.snapshot.operands(self._variables(operands)) if plan.snapshot else operands)
        if plan.packed and STATE.logs:
            log(Call(self.op, resolve(self.activation).name, "library", "oneDNN, with a packed weight", plan.problem))
        return plan.run(*[operands[name] for name in plan.names])

    def _variables(self, operands: Operands) -> Operands:
        return {name: operands[name] for name in self._variable_names}

    def _plan(self, own: Operands, values: StepValues) -> FrozenPlan:
        """With a snapshot where the layer has something to fold or to pack, and its weights can be watched."""
        layer, variables = self.layer, self._variables(own)
        held = [values[at] for at in self.held]
        constants = {name: _as_tensor(value, own["weight"]) for name, value in own.items() if name not in variables}
        snapshot, operands = self._kept_snapshot(held), variables | constants
        if stages := foldable(layer, self._stages, constants):
            if snapshot is None and (watch := self._watched(held)):
                snapshot = Snapshot.folded(watch, constants, layer, stages)
            if snapshot is None or own["input"].dim() < snapshot.smallest_rank:
                return FrozenPlan(None)
            operands = snapshot.operands(variables)
        if "scale" in operands:  # `call` multiplies it into the bias
            return FrozenPlan(snapshot if stages else None)

        problem = frozen_problem(layer, operands)
        if problem and (kernel := packed_kernel(problem)):
            if snapshot is None and (watch := self._watched(held)):
                snapshot = Snapshot.unfolded(watch, constants)
            if snapshot is not None:
                copied, overwrite = operands | snapshot.operands(variables), self._overwritten is not None
                if plan := packed_plan(problem, kernel, snapshot, copied, self._variable_names, overwrite):
                    return plan
                # It has too many formats already. PyTorch's kernel must not read the watched weight either.
                snapshot.constants.setdefault("weight", own["weight"].detach().clone())
                return fused_plan(layer, snapshot, snapshot.operands(variables), self._variable_names)
        if stages:
            return fused_plan(layer, snapshot, operands, self._variable_names)
        return fused_plan(layer, None, operands, [name for name, value in own.items() if isinstance(value, Tensor)])

    def _kept_snapshot(self, held: list[Tensor]) -> Snapshot | None:
        """The one that the plans for other inputs use. If it is stale, it is freed before a new one is made."""
        snapshot = next((plan.snapshot for plan in list(self._plans.entries.values()) if plan.snapshot), None)
        if snapshot is None or snapshot.watch.is_current(held):
            return snapshot
        self._plans.clear()
        return None

    def _watched(self, held: list[Tensor]) -> Watch | None:
        self._watch = watch = Watch.of(held)
        self._unwatchable = weakref.WeakSet([] if watch else [held[0].untyped_storage()])
        return watch

    def _sources(self, plan: FrozenPlan, operands: Operands, values: StepValues) -> list[int] | None:
        """Where the plan's operands stand among the step's values, if binding left each of them as it was."""
        positions = {name.partition(".")[0]: at for at, name in enumerate(self.names)}
        sources = [positions.get(name, 0) for name in plan.names]
        is_direct = all(operands[name] is values[at] for name, at in zip(plan.names, sources))
        return sources if plan.run and is_direct else None


def _as_tensor(value: object, weight: Tensor) -> object:
    if isinstance(value, (int, float)):
        return torch.tensor(value, dtype=torch.promote_types(weight.dtype, torch.float32), device="cpu")
    return value


def frozen_steps(chains: list[Chain]) -> list[Step]:
    """A frozen step for each chain that is one layer whose weights the model holds, as opposed to computes."""
    owners = {node: chain for chain in chains for node in chain.nodes}
    return [
        FrozenStep(chain, _spent_addend(chain, owners)) if _can_freeze(chain) else step_for(chain) for chain in chains
    ]


def _can_freeze(chain: Chain) -> bool:
    if len(chain.layers) != 1 or chain.op == "matmul" or chain.is_bare:
        return False
    return _constant_operands(chain).issuperset({"weight", "bias", *{"norm", "output_norm"}.intersection(chain.stages)})


def _spent_addend(chain: Chain, owners: dict[Node, Chain]) -> str | None:
    """The name of a convolution's first addend, if that is another one's new tensor and nothing needs it afterwards."""
    part = next(filter(None, map(chain.part, _ADDENDS)), None)
    if part is None or chain.op not in _OVERWRITING:
        return None
    (addend,) = part.arguments.values()
    if not isinstance(addend, Node) or addend is chain.input or addend not in owners:
        return None
    # A layer keeps no view of its input. One that starts a chain reads it only where that chain ends.
    readers = [user for user in users(addend) if user not in part.nodes]
    done = all(
        LayerNode.at(user) and (owners[user].output if user in owners else user) < chain.output for user in readers
    )
    return part.stage if done and owners[addend].op in _OVERWRITING else None
