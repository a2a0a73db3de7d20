"""The steps of `fuse(model, freeze=True)`, which run a layer from a snapshot of its weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple, NoReturn, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.fx import Node

from fusedact.activations import resolve
from fusedact.compat import HAS_VERSIONS, dispatch_mode_count, is_any_autocast_enabled, may_be_transformed
from fusedact.ops.layer_library import LibraryLayer
from fusedact.policy.device import STAND_INS
from fusedact.policy.options import STATE, Call, log
from fusedact.policy.routing import PLAIN_TYPES
from fusedact.rewrite.freeze.kernels import Kernel, fused_op, packed_kernel
from fusedact.rewrite.freeze.snapshot import Snapshot
from fusedact.rewrite.freeze.watch import Watch
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.nodes import is_weight, users
from fusedact.rewrite.patterns.parts import Operands
from fusedact.rewrite.patterns.step import Attempt, StepValues, compute_dtype
from fusedact.rewrite.patterns.steps import LayerStep, Step, step_for

MAX_LAYOUTS = 256  # for which a step or a run remembers its kernels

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
    """torch.func and dispatch modes need ops that they know, and forward-mode AD a derivative.

    Without tensors' versions, a snapshot of mapped or shared weights could not be watched.
    """
    return may_be_transformed() or dispatch_mode_count() > 0 or not HAS_VERSIONS


def may_use_onednn() -> bool:
    if torch.is_autocast_enabled("cpu"):
        return False
    return STATE.route == "library" or (STATE.route == "auto" and "cpu" not in STAND_INS)


def layout_key(operand: Tensor) -> Hashable:
    """What a kernel may assume of an operand, or None for one that is no plain dense tensor."""
    if type(operand) not in PLAIN_TYPES or operand.is_nested or operand.layout != torch.strided:
        return None
    return operand.shape, operand.stride(), operand.dtype, operand.device


class Shortcut(NamedTuple):
    """What a step's call comes down to, while its weights stay as they are and its variables keep their layouts."""

    run: Callable[..., Tensor]  # of the values at `FrozenStep.variables`
    watch: Watch  # of the values at `FrozenStep.held`


class _State(NamedTuple):
    snapshot: Snapshot
    kernels: dict[Hashable, Kernel]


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
        self._constants = _constant_operands(chain)
        self._state: _State | None = None
        named = [(name.partition(".")[0], value) for name, value in chain.arguments]
        self.variables = [at for at, (name, _) in enumerate(named) if name not in self._constants]
        self.held = [at for at, (name, value) in enumerate(named) if name in self._constants and is_weight(value)]
        self._variable_names = list(dict.fromkeys(named[at][0] for at in self.variables))
        self._held_names = [named[at][0] for at in self.held]
        # A scale that is a tensor could differ from image to image, or add an axis.
        scales = [value for name, value in named if name in ("scale", "output_scale") and isinstance(value, Node)]
        self.is_per_image = bool(self.geometry) and not scales and "permute" not in self._stages

    def worthwhile(self, values: StepValues) -> list[Attempt]:
        return self._attempts  # a folded norm saves a call at any size

    def apply(self, operands: Operands, values: StepValues) -> Tensor:
        if must_skip_snapshots():
            return self.call(operands)
        if is_grad_enabled():
            if self._overwritten and operands["input"].is_cpu:  # an unfrozen layer may have saved it
                operands = operands | {self._overwritten: operands[self._overwritten].clone()}
            return _RefuseBackward.apply(lambda: self.apply(operands, values), *values)

        snapshot, kernels = self._current(operands, values)
        if not snapshot.is_usable or operands["input"].dim() < snapshot.smallest_rank:
            return self.call(operands)
        variables = {name: operands[name] for name in self._variable_names}
        key = _key(list(variables.values()))
        if (kernel := kernels.get(key)) is not None:
            return self._launch(kernel, variables)
        if key is None or "scale" in snapshot.operands(variables):  # `call` multiplies it into the bias
            return self.call(snapshot.operands(variables))
        may_pack = variables["input"].is_cpu and may_use_onednn()
        kernel = packed_kernel(snapshot, variables, self._overwritten is not None) if may_pack else None
        output = self._launch(kernel := kernel or fused_op(snapshot, variables), variables)
        if len(kernels) >= MAX_LAYOUTS:
            kernels.clear()
        is_finished = all(part.finish(output, *values[at]) is output for part, at in self._attempts[0].finishing)
        kernels[key] = kernel._replace(is_whole_step=is_finished and len(variables) == len(self.variables))
        return output

    def shortcut(self, values: StepValues) -> Shortcut | None:
        """For the call that has just been made with these values, if one kernel did all of its work."""
        state = self._state
        kernel = state and state.kernels.get(_key([values[at] for at in self.variables]))
        if not (state and kernel and kernel.is_whole_step):
            return None
        watch = state.snapshot.watch
        return Shortcut(kernel.run, watch) if watch.is_current([values[at] for at in self.held]) else None

    def _launch(self, kernel: Kernel, variables: Operands) -> Tensor:
        if kernel.is_packed and STATE.logs:
            log(Call(self.op, resolve(self.activation).name, "library", "oneDNN, with a packed weight", None))
        return kernel.run(*variables.values())

    def _current(self, operands: Operands, values: StepValues) -> _State:
        held, state = [values[at] for at in self.held], self._state
        if state is None or not state.snapshot.watch.is_current(held):
            self._state = state = None  # so that the old copies are freed before the new ones are made
            constants = {name: value for name, value in operands.items() if name not in self._variable_names}
            snapshot = Snapshot(cast(LibraryLayer, self.layer), self._stages, [*zip(self._held_names, held)], constants)
            self._state = state = _State(snapshot, {})
        return state


def _key(variables: list[Tensor]) -> Hashable:
    """Everything that the choice of a kernel depends on. None for operands that can have no kernel of their own."""
    layouts = tuple(map(layout_key, variables))
    if None in layouts:
        return None
    return layouts, may_use_onednn(), is_any_autocast_enabled() and compute_dtype(variables[0])


def frozen_steps(chains: list[Chain]) -> list[Step]:
    """A frozen step for each chain that is one layer whose weights the model holds, as opposed to computes."""
    owners = {node: chain for chain in chains for node in chain.nodes}
    return [
        FrozenStep(chain, _spent_addend(chain, owners)) if _can_freeze(chain) else step_for(chain) for chain in chains
    ]


def _can_freeze(chain: Chain) -> bool:
    if len(chain.layers) != 1 or chain.op == "matmul":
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
