"""Follow each layer's result to its activation, and find what keeps the two apart."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.fx import Node

from fusedact.ops.convolution import TORCH_CONVOLUTIONS
from fusedact.rewrite.capture.graph import fork
from fusedact.rewrite.capture.paths import join
from fusedact.rewrite.capture.refusal import Cause, Refusal, Untraceable
from fusedact.rewrite.capture.tracer import Trace, is_layer
from fusedact.rewrite.install.plans import HINDRANCES, trace_method
from fusedact.rewrite.install.sites import Settings
from fusedact.rewrite.patterns.layers import LayerNode, path_of
from fusedact.rewrite.patterns.matcher import match
from fusedact.rewrite.patterns.misses import Miss
from fusedact.rewrite.patterns.nodes import only_user, operation, users
from fusedact.rewrite.patterns.simplify import simplify
from fusedact.rewrite.report import reasons
from fusedact.rewrite.report.entries import Skipped
from fusedact.rewrite.report.formulas import Formula, carries_values, formula_of
from fusedact.rewrite.report.reasons import Reason, Wording
from fusedact.rewrite.report.signs import activation_of, called_children, layer_names, mentions_an_activation

_MAX_STEPS = 8  # from a layer to its activation: a LayerNorm spelled as arithmetic, between two transposes
_LAYERS = {"linear", *TORCH_CONVOLUTIONS}
_OTHER_PRODUCTS = {"matmul", "addmm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention", "softmax"}


class _Ends(NamedTuple):
    """What a parent needs to know of a child that it calls without tracing it."""

    layers: list[str]  # those whose results it may return before any activation
    activates: bool  # its input reaches an activation that is not fused
    failure: Refusal | None = None


class _Path(NamedTuple):
    between: tuple[Node, ...] = ()
    activation: Node | None = None  # the nearest
    is_returned: bool = False
    formula: Formula | None = None  # where the activation is the model's own arithmetic


class _Matched(NamedTuple):
    name: str  # of the traced module
    trace: Trace
    fused: set[Node]
    misses: dict[Node, Miss]


class Diagnosis:
    """Collects `rows`, by the name of a layer or a module. A later row replaces an earlier one that matters no more."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.rows: dict[str, Skipped] = {}
        self._modules, self._settings = dict(model.named_modules(remove_duplicate=False)), settings
        self._ends: dict[str, _Ends] = {}

    def add(self, name: str, reason: Reason, has_activation: bool = True) -> None:
        if has_activation or name not in self.rows or not self.rows[name].has_activation:
            self.rows[name] = Skipped(name, reason.text, reason.advice, has_activation)

    def examine(self, name: str, method: str) -> None:
        """Add the rows for a method that can be traced."""
        matched, wording = self._match(name, method), Wording(name, self._modules)
        spoken_of: set[Node] = set()  # a norm needs no row of its own if the layer in front of it has one
        self._withdraw_rows(matched)
        for node in matched.trace.nodes:
            layers, miss = self._layers_at(name, node), matched.misses.get(node)
            if not layers and (miss is None or node in spoken_of):
                continue
            between, activation, _, formula = self._follow(name, node)
            is_unfused = activation is not None and activation not in matched.fused
            if layers and "child" in node.meta:
                self._add_closed_child(join(name, node.meta["child"]), node, is_unfused)
            elif activation is not None and is_unfused:
                spoken_of.update(between)
                miss = miss or next(filter(None, map(matched.misses.get, between)), None)
                if layers and not LayerNode.at(node):
                    reason = reasons.computed_geometry(node)
                elif formula is not None and len(formula.nodes) > 1:
                    reason = reasons.own_formula(activation)
                else:
                    reason = wording.broken(between, activation, miss)
                self.add(join(name, path_of(node)), reason)
            elif layers and node not in matched.fused and (dropout := _dropout_before_a_sum(node)):
                self.add(layers[0], wording.cut_short(dropout), has_activation=False)
            elif layers and (follower := self._unreadable_follower(name, node)):
                self.add(layers[0], wording.broken((), follower, None), has_activation=False)

    def _unreadable_follower(self, name: str, layer: Node) -> Node | None:
        """A child without layers that takes the result and cannot be traced. It may be an activation of any name."""
        user = only_user(layer)
        if user is None or "child" not in user.meta or self._multiplies(name, user):
            return None
        return user if self._ends_of(join(name, user.meta["child"])).failure else None

    def _withdraw_rows(self, matched: _Matched) -> None:
        """A parent sees only so deep, and may have blamed layers whose activations this module fuses."""
        for node in filter(LayerNode.at, matched.trace.nodes):
            layer = join(matched.name, path_of(node))
            if layer in self.rows and self._follow(matched.name, node).activation in matched.fused:
                del self.rows[layer]

    def add_untraceable(self, name: str, refusal: Refusal) -> None:
        module = self._modules[name]
        has_activation = self._may_activate(name, refusal) and bool(self._guess_ends(name).layers)
        if has_activation or any(layer_names(each) and is_layer(each) for each in (module, *module.children())):
            self.add(name, reasons.untraceable(module, refusal), has_activation)

    def add_whole(self, name: str, reason: Reason) -> None:
        """For a module in which `fuse` changes nothing."""
        inside = self._modules[name].named_modules(prefix=name)
        plain = ((path, module) for path, module in inside if not reasons.is_fused_layer(module))
        has_activation = any(mentions_an_activation(module, path) for path, module in plain)
        self.add(name, reason, has_activation and bool(layer_names(self._modules[name])))

    def _add_closed_child(self, child: str, call: Node, has_activation: bool) -> None:
        refusal, ends = call.meta["refusal"], self._ends_of(child)
        if not has_activation and not (call.meta["layer"] and ends.layers and refusal.cause in HINDRANCES):
            return
        if reason := reasons.left_whole(self._modules[child], is_excluded=refusal.cause is Cause.EXCLUDED):
            self.add(child, reason, has_activation)
        elif ends.failure:
            self.add(child, reasons.untraceable(self._modules[child], ends.failure), has_activation)
        else:
            owner = f"the {type(self._modules[child]).__name__} that holds it"
            for layer in [child] if call.meta["layer"] else ends.layers:
                self.add(layer, reasons.refused("it" if layer == child else owner, refusal), has_activation)

    def _match(self, name: str, method: str) -> _Matched:
        trace = trace_method(
            self._modules[name], method, excluded=lambda path: self._settings.excludes(join(name, path))
        )
        matched = _Matched(name, trace, set(), {})
        for graph in trace.graphs:
            simplify(graph)
            chains, misses = match(graph)
            matched.fused.update(node for chain in chains for node in chain.nodes)
            matched.misses.update(misses)
        return matched

    def _layers_at(self, name: str, node: Node) -> list[str]:
        """The layers whose result this node may be."""
        if "child" in node.meta:
            return self._ends_of(join(name, node.meta["child"])).layers
        return [join(name, path_of(node))] if LayerNode.at(node) or operation(node) in _LAYERS else []

    def _follow(self, name: str, start: Node) -> _Path:
        """The shortest way to an activation, through anything but another product."""
        frontier, seen, is_returned = deque([(start, tuple[Node, ...]())]), {start}, False
        while frontier:
            node, between = frontier.popleft()
            children = [user for user in users(node) if "child" in user.meta]
            closed = (user for user in children if self._ends_of(join(name, user.meta["child"])).activates)
            is_layers_own = node is start and node.op != "placeholder"
            formula = formula_of(node) if all(map(carries_values, between)) else None
            if formula is not None and formula.is_own:
                return _Path(between, formula.first_nonlinear, formula=formula)
            activation = activation_of(node, is_layers_own=is_layers_own or formula is not None)
            if activation := activation or next(closed, None):
                return _Path(between, activation)
            for user, result in _successors(node):
                is_returned |= user.op == "output"
                if result not in seen and len(between) < _MAX_STEPS and not self._multiplies(name, user):
                    seen.add(result)
                    frontier.append((result, (*between, user)))
        return _Path(is_returned=is_returned)

    def _multiplies(self, name: str, node: Node) -> bool:
        if "child" in node.meta:
            child = self._modules.get(join(name, node.meta["child"]))
            return child is None or bool(layer_names(child))
        return LayerNode.at(node) is not None or operation(node) in _LAYERS | _OTHER_PRODUCTS

    def _ends_of(self, name: str) -> _Ends:
        if name not in self._ends:
            self._ends[name] = _Ends([], False)  # for a module that reaches itself, or that the model does not hold
            if name in self._modules:
                self._ends[name] = self._find_ends(name)
        return self._ends[name]

    def _find_ends(self, name: str) -> _Ends:
        if not inspect.isfunction(inspect.getattr_static(type(self._modules[name]), "forward")):  # as in TorchScript
            return self._guess_ends(name)
        try:
            matched = self._match(name, "forward")
        except Untraceable as error:
            return self._guess_ends(name, error.refusal)
        nodes = matched.trace.nodes
        found = [(node, layers) for node in nodes if (layers := self._layers_at(name, node))]
        layers = [layer for node, layers in found if self._follow(name, node).is_returned for layer in layers]
        input = next((node for node in nodes if node.op == "placeholder"), None)
        activation = input and self._follow(name, input).activation
        return _Ends(layers, activation is not None and activation not in matched.fused)

    def _guess_ends(self, name: str, failure: Refusal | None = None) -> _Ends:
        """Without a trace, its children may run in any order."""
        module = self._modules[name]
        if not (inside := layer_names(module, name)):
            return _Ends([], self._may_activate(name, failure), failure)
        called = [layer for path, _ in called_children(module, name) for layer in self._ends_of(path).layers]
        return _Ends(inside if inside == [name] else called, activates=False, failure=failure)

    def _may_activate(self, name: str, failure: Refusal | None) -> bool:
        """Whether a module that cannot be traced seems to apply an activation, itself or through a child."""
        module = self._modules[name]
        if failure is not None and failure.cause is Cause.FUNCTION and not is_layer(module):  # a layer's is its product
            return True
        children = (self._ends_of(path) for path, _ in called_children(module, name))
        return mentions_an_activation(module, name) or any(child.activates for child in children)


def _successors(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each user, with the node under which its result goes on. Past a branch, that is an input of each arm."""
    for user in users(node):
        if user.target is not fork:
            yield user, user
            continue
        for arm in user.meta["arms"]:
            inputs = zip(user.args[1:], arm.find_nodes(op="placeholder"))
            yield from ((user, input) for live, input in inputs if live is node)


def _dropout_before_a_sum(layer: Node) -> Node | None:
    user = only_user(layer)
    return user if user and reasons.is_dropout(user) and operation(only_user(user)) == "add" else None
