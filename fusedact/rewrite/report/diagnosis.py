"""Rows for the layers of one module's trace: what the tracer refused beside them, and what stopped the matcher."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import nn
from torch.fx import Node

from fusedact.activations import TABLE
from fusedact.rewrite.capture.operations import CASTS, CONVOLUTIONS, DROPOUTS, NORMS, REORDERING, RESHAPING, RESIZING
from fusedact.rewrite.capture.paths import join
from fusedact.rewrite.capture.refusal import Cause
from fusedact.rewrite.capture.tracer import Trace
from fusedact.rewrite.install.variants import HINDRANCES
from fusedact.rewrite.patterns.expressions import refusals
from fusedact.rewrite.patterns.layers import LayerNode, path_of
from fusedact.rewrite.patterns.matcher import match
from fusedact.rewrite.patterns.misses import Miss
from fusedact.rewrite.patterns.nodes import FUSED_NORMS, only_user, operation, users
from fusedact.rewrite.patterns.simplify import simplify
from fusedact.rewrite.patterns.spelling import spellings
from fusedact.rewrite.report.entries import Skipped
from fusedact.rewrite.report.reasons import at, left_whole, refused

_STAGES = {"add", "mul", "div", *FUSED_NORMS}  # what a chain can hold, given the right order and operands
_PASSED = _STAGES | NORMS | DROPOUTS | REORDERING | RESHAPING | RESIZING | {"to", *CASTS}
_CURVES = TABLE.keys() - {"linear", "sqrt", "rsqrt", "square", "reciprocal", "neg"}  # a norm has none of these

_DROPOUT = "PyTorch draws the mask, so that seeded runs repeat. The chain is fused in eval mode, or with p=0."


class _Sequel(NamedTuple):
    """An activation that a layer's result reaches."""

    name: str
    node: Node
    between: list[Node]

    @property
    def is_seen_in_part(self) -> bool:
        """Whether it also comes from a child beyond this trace's reach. A nearer module's trace then knows more."""
        return any(_is_out_of_reach(source) for node in self.between for source in node.all_input_nodes)


def _is_out_of_reach(node: Node) -> bool:
    return "refusal" in node.meta and node.meta["refusal"].cause is Cause.SIZE


def _sequel(start: Node, miss: Miss | None) -> _Sequel | None:
    """Follow a result for as long as it has one reader. Only where the matcher noted a miss may it have others."""
    node, between = start, list[Node]()
    while True:
        for spelling in spellings(node):
            if miss is not None or set(users(node)) <= set(spelling.nodes):
                return _Sequel(spelling.activation.name, spelling.nodes[-1], between)
        user = only_user(node)
        if user is None or not (operation(user) in _PASSED or (miss and miss.node is user)):
            return None
        node, between = user, [*between, user]


class Diagnosis:
    def __init__(self, name: str, trace: Trace, modules: Mapping[str, nn.Module]) -> None:
        """`name` is that of the traced module among the model's `modules`."""
        self._name, self._trace, self._modules = name, trace, modules
        self._fused: set[Node] = set()
        self._misses: dict[Node, Miss] = {}
        for graph in trace.graphs:
            simplify(graph)
            chains, misses = match(graph)
            self._fused.update(node for chain in chains for node in chain.nodes)
            self._misses.update(misses)

    def rows(self) -> Iterator[Skipped]:
        spoken_of: set[Node] = set()  # a norm needs no row of its own if the layer in front of it has one
        for node in self._trace.nodes:
            is_layer = LayerNode.at(node) is not None or operation(node) in CONVOLUTIONS
            if node in spoken_of or not (is_layer or "child" in node.meta or node in self._misses):
                continue
            name, sequel = join(self._name, path_of(node)), _sequel(node, self._misses.get(node))
            if sequel is not None and (sequel.node in self._fused or sequel.is_seen_in_part):
                continue
            if "child" in node.meta and node not in self._misses:
                row = self._closed(name, node, has_activation=sequel is not None)
            elif sequel is not None:
                spoken_of.update(sequel.between)
                row = Skipped(name, *self._broken(node, sequel))
            else:
                row = self._cut_short(name, node)
            if row is not None:
                yield row

    def _closed(self, name: str, call: Node, has_activation: bool) -> Skipped | None:
        """For a child that was called and not traced. One that is merely out of reach has a trace of its own."""
        refusal, is_layer, module = call.meta["refusal"], call.meta["layer"], self._modules.get(name)
        if refusal.cause in HINDRANCES:
            matters = is_layer or has_activation
        else:
            matters = is_layer and has_activation and not _is_out_of_reach(call)
        if module is None or not matters:
            return None
        row = left_whole(name, module, refusal.cause is Cause.EXCLUDED) or refused(name, "it", refusal, module)
        return replace(row, has_activation=has_activation)

    def _cut_short(self, name: str, layer: Node) -> Skipped | None:
        """For a layer that reaches no activation in this trace."""
        if row := self._refused_expression(name, layer):
            return row
        if (user := only_user(layer)) is None:
            return None
        if operation(user) in DROPOUTS and operation(only_user(user)) == "add":
            reason = f"{self._describe(user)} lies between it and its residual sum"
            return Skipped(name, reason, _DROPOUT, has_activation=False)
        follower = self._owner(user) if "child" in user.meta else None
        if follower is None or user.meta["layer"] or list(follower.children()) or _is_out_of_reach(user):
            return None
        subject = f"the {type(follower).__name__} that follows it"
        is_activation = any(entry.module is type(follower) for entry in TABLE.values() if entry.name != "linear")
        return replace(refused(name, subject, user.meta["refusal"], follower), has_activation=is_activation)

    def _refused_expression(self, name: str, layer: Node) -> Skipped | None:
        """For a layer whose result goes only to a module without layers, which is written as an activation is."""
        scopes = {user.meta["scope"] for user in users(layer)}
        nodes = [node for node in self._trace.nodes if {node.meta.get("scope")} == scopes and node > layer]
        if len(scopes) != 1 or layer.meta["scope"][: len(scope := scopes.pop())] == scope or self._fused & {*nodes}:
            return None
        if any(map(LayerNode.at, nodes)) or not any(operation(node) in _CURVES for node in nodes):
            return None
        for node, cause in refusals(layer):
            if node in nodes:
                reason = f"the {type(self._owner(node)).__name__} that follows it {cause}{at(node.meta.get('source'))}"
                return Skipped(name, reason, "Only a function that works element by element is fused.")
        return None

    def _broken(self, layer: Node, sequel: _Sequel) -> tuple[str, str]:
        """Why the layer is not fused with its activation, and what to do."""
        if operation(layer) in CONVOLUTIONS and LayerNode.at(layer) is None:
            reason = f"its stride, padding, dilation or groups are computed in each call{at(layer.meta.get('source'))}"
            return reason, "Keep them in attributes of the module, and pad the input with F.pad."
        miss = next(filter(None, map(self._misses.get, [layer, *sequel.between])), None)
        foreign = next((node for node in sequel.between if operation(node) not in _STAGES), None)
        if foreign is not None and not (miss and miss.node is foreign):
            advice = _DROPOUT if operation(foreign) in DROPOUTS else ""
            return f"{self._describe(foreign)} lies between it and its {sequel.name}", advice
        if miss is not None:
            reason = f"it is not fused with its {sequel.name}, because {miss.kind.what}"
            return f"{reason}: see {self._describe(miss.node)}", miss.kind.advice
        steps = ", then ".join(map(self._describe, [*sequel.between, sequel.node]))
        order = "Before its activation, a chain takes a norm, a scale and a sum, in that order and once each."
        return f"no fused op has what follows it: {steps}", order

    def _owner(self, node: Node) -> nn.Module | None:
        """The innermost module that runs the node."""
        return self._modules.get(join(self._name, node.meta.get("child") or next(reversed(node.meta["scope"]), "")))

    def _describe(self, node: Node) -> str:
        """A layer of torch.nn or an operation, and where it is. It leaves out what repeated layers differ in."""
        owner, source = self._owner(node), node.meta.get("source")
        if type(owner).__module__.startswith("torch.nn.") and node.meta["scope"]:
            return f"the {type(owner).__name__} `{node.meta['scope'][-1].rpartition('.')[2]}`"
        if node.op == "output":
            return "the return statement"
        if "child" in node.meta:
            return f"a call of a {type(owner).__name__}{at(source)}"
        return f"`{operation(node) or getattr(node.target, '__name__', node.target)}`{at(source)}"
