"""The words in which a report says what broke a chain, where that is, and what to do."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from fusedact.rewrite.capture.graph import fork
from fusedact.rewrite.capture.marks import SITE, declaration
from fusedact.rewrite.capture.paths import join
from fusedact.rewrite.capture.refusal import Cause, Refusal, Source
from fusedact.rewrite.install.swap import must_keep_class
from fusedact.rewrite.patterns.misses import Miss
from fusedact.rewrite.patterns.nodes import FUSED_NORMS, cast_to, operation

_STAGES = {"add", "mul", "div", *FUSED_NORMS}  # operations that a chain can hold, given the right order and operands
_VIEWS = {"view", "reshape", "flatten", "unflatten", "t", "transpose", "permute", "squeeze", "unsqueeze"}
_VIEWS |= {"contiguous", "getitem", "chunk", "split", "movedim", "pixel_shuffle", "cat", "stack"}

_NOTHING_TO_DO = "No fused op has this step. torch.compile can fuse it with the activation."
_MOVE_THE_ACTIVATION = "Apply the activation first: the values will be the same."
_DROPOUT = "PyTorch draws the mask, so that seeded runs repeat. The chain is fused in eval mode, or with p=0."
_COMPILE = 'If the code is not yours, torch.compile with backend="fusedact" traces more.'
_LORA = "For inference, merge the adapters first with merge_and_unload()."
_LORA_CAST = "Pass autocast_adapter_dtype=False to get_peft_model, so that the adapters have the layer's dtype."


class Reason(NamedTuple):
    text: str
    advice: str = ""


def at(source: Source | None) -> str:
    """A suffix with the file and line, unless they are PyTorch's. Paths start at the packages or the current folder."""
    if source is None or source.file.startswith(os.path.dirname(torch.__file__) + os.sep):
        return ""
    file = source.file
    for folder in (sysconfig.get_path("purelib"), os.getcwd()):
        file = file.removeprefix(folder + os.sep)
    return f" ({file}:{source.line})"


def refused(subject: str, refusal: Refusal) -> Reason:
    return Reason(f"{subject} {refusal.what}{at(refusal.source)}", refusal.advice)


def untraceable(module: nn.Module, refusal: Refusal) -> Reason:
    text, advice = refused("forward cannot be traced: it", refusal)
    if _is_lora(module):
        return Reason(f"its LoRA wrapper's {text}", _LORA)
    return Reason(f"its {text}", f"{advice} {_COMPILE}")


def is_fused_layer(module: nn.Module) -> bool:
    return getattr(declaration(type(module), "forward"), "__module__", None) == "fusedact.nn"


def left_whole(module: nn.Module, is_excluded: bool) -> Reason | None:
    """Why nothing in the module is looked at, if that is so."""
    if is_excluded:
        return Reason("it is excluded", Cause.EXCLUDED.value)
    if is_fused_layer(module):
        return Reason(
            "it is a layer of fusedact.nn, which needs no fuse", "Give the layer its activation as a keyword."
        )
    if isinstance(module, torch.jit.ScriptModule):
        return Reason("it is compiled by TorchScript", "Fuse the original module, and run that.")
    if isinstance(module, LazyModuleMixin) and any(map(is_lazy, module.parameters(recurse=False))):
        return Reason("it is a lazy module that has no weights yet", "Call the model once, and then fuse it.")
    if isinstance(module, GraphModule):
        return Reason("it is an fx graph", 'Fuse the original module, or use torch.compile with backend="fusedact".')
    return None


def bypassed(module: nn.Module, method: str, is_applied: bool, tested: Mapping[type, Refusal]) -> Reason | None:
    """Why the module would not reach the plan that it could have for this method."""
    if SITE not in vars(module) and (refusal := must_keep_class(module) or tested.get(type(module))):
        return refused("its module", refusal)
    if SITE not in vars(module) and is_applied:
        return Reason("its module was added or changed after fuse", "Call fuse again.")
    return Reason(f"its module has its {method} replaced", Cause.REPLACED.value) if method in vars(module) else None


def idle(failure: Refusal | None) -> Reason:
    """For a chain that a trial run did not show. `failure` is that of the nearest module that has one."""
    if failure is not None:
        return refused("for these inputs, the forward that calls it cannot be traced: it", failure)
    return Reason("it did not run fused on these inputs", "The call may not reach it, or may do so in compiled code.")


def computed_geometry(node: Node) -> Reason:
    text = f"its stride, padding, dilation or groups are computed in each call{at(node.meta.get('source'))}"
    return Reason(text, "Keep them in attributes of the module, and pad the input with F.pad.")


def own_formula(node: Node) -> Reason:
    text = f"its activation is arithmetic that fuse does not recognise{at(node.meta.get('source'))}"
    return Reason(text, "Add it with register_activation, and give its name to a layer of fusedact.nn.")


def _is_lora(module: nn.Module | None) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


class Wording(NamedTuple):
    """For the nodes of one module's trace."""

    name: str
    modules: Mapping[str, nn.Module]  # the model's, by name

    def broken(self, between: Sequence[Node], activation: Node, miss: Miss | None) -> Reason:
        """Why a layer is not fused with an activation that it reaches through these nodes."""
        foreign = next((node for node in between if operation(node) not in _STAGES), None)
        if miss is not None and foreign in (None, miss.node):
            return Reason(f"{miss.kind.what}: see {self._describe(miss.node)}", miss.kind.advice)
        if (refusal := (foreign or activation).meta.get("refusal")) is not None:
            return refused(f"{self._describe(foreign or activation, located=False)}, which follows it,", refusal)
        if foreign is not None:
            return Reason(
                f"{self._describe(foreign)} lies between it and its activation", self._advice(foreign, between)
            )
        if between:
            steps = ", then ".join(map(self._describe, between))
            order = "A chain takes a norm, a scale and a residual sum, in that order and once each."
            return Reason(f"no fused op has the steps before its activation: {steps}", order)
        return Reason(
            f"its activation, {self._describe(activation)}, has no fused form with these arguments",
            "Use one of those in docs/activations.md, with plain numbers as its parameters.",
        )

    def cut_short(self, dropout: Node) -> Reason:
        return Reason(f"{self._describe(dropout)} lies between it and its residual sum", _DROPOUT)

    def _owner(self, node: Node) -> tuple[str, nn.Module | None]:
        """The innermost module that runs the node."""
        path = node.meta.get("child") or next(reversed(node.meta["scope"]), "")
        return path, self.modules.get(join(self.name, path))

    def _describe(self, node: Node, located: bool = True) -> str:
        """A child's class or an operation, and where it is. It leaves out what repeated layers differ in."""
        path, module = self._owner(node)
        place = at(node.meta.get("source")) if located else ""
        if path and module is not None and ("child" in node.meta or type(module).__module__.startswith("torch.nn.")):
            return f"the {type(module).__name__}" + (place or f" `{path.rpartition('.')[2]}`")
        if node.target is fork:
            return f"a branch on a computed value{place}"
        name = operation(node) or getattr(node.target, "__name__", str(node.target))
        what = "the return statement" if node.op == "output" else "a cast" if cast_to(node) else f"`{name}`"
        return f"{what} in its LoRA wrapper" if _is_lora(module) else what + place

    def _advice(self, node: Node, between: Sequence[Node]) -> str:
        if _is_lora(self._owner(node)[1]):
            return _LORA_CAST if cast_to(node) else _LORA
        if node.target is fork:
            return "Apply the activation before the branch, or call the layer inside it."
        if is_dropout(node):
            return _DROPOUT
        only_moves_values = all(operation(later) in _VIEWS for later in between[between.index(node) :])
        return _MOVE_THE_ACTIVATION if only_moves_values else _NOTHING_TO_DO


def is_dropout(node: Node) -> bool:
    return "dropout" in (operation(node) or "")
