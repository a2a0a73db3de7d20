"""Find the chains of a graph: ours, of one module, or Dynamo's, of a whole model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.fx import Graph, Node

from fusedact.ops.table import OPS
from fusedact.policy.chains import FEWEST_OPS_IN_A_PASS
from fusedact.rewrite.capture.operations import mutates
from fusedact.rewrite.patterns.blocks import block, gate_at
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.expressions import expressions, is_affine, may_be_large
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.lora import adapted_at, down_block
from fusedact.rewrite.patterns.loss import loss_at
from fusedact.rewrite.patterns.misses import Miss, MissKind
from fusedact.rewrite.patterns.nodes import (
    FUSED_NORMS,
    norm_arguments,
    only_user,
    operation,
    owner,
    users,
    uses_fixed_statistics,
)
from fusedact.rewrite.patterns.norm import arithmetic_batch_norm
from fusedact.rewrite.patterns.parts import Operands, Part
from fusedact.rewrite.patterns.rms_norm import rms_norm_at
from fusedact.rewrite.patterns.rules import PART_ORDER, ActivationPart, ExpressionPart
from fusedact.rewrite.patterns.spelling import spellings

Rules = Sequence[type[Part]]

_LAYERS_ONLY = ("norm", "scale", "output_norm")  # a norm has its own weight and bias, and an adapter folds nothing
_QUANTISERS = frozenset(
    ["long", "int", "short", "char", "byte", "bool", "floor", "ceil", "round", "trunc", "bucketize", "floor_divide"]
)
_NORM_OPERANDS = {
    "batch_norm": ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
    "group_norm": ("input", "num_groups", "weight", "bias", "eps"),
    "instance_norm": ("input", "weight", "bias", "eps"),
}


def match(
    graph: Graph, mlps: bool = True, rms_norms: bool = True, losses: bool = True
) -> tuple[list[Chain], dict[Node, Miss]]:
    """The graph's chains, and for each layer or norm that something kept from its activation, what that was."""
    matcher = _Matcher(takes_expressions=mlps)  # a snapshot would fix their tensors, and needs its layers bare
    found = [chain for node in graph.nodes if rms_norms and (chain := matcher.take(rms_norm_at(node)))]
    found += [chain for node in graph.nodes if losses and (chain := matcher.take(loss_at(node)))]
    gates = [chain for node in graph.nodes if (chain := matcher.take(gate_at(node)))]
    adapted = {chain.output: chain for node in graph.nodes if (chain := matcher.take(adapted_at(node)))}
    matcher.chains.update((chain.nodes[0], chain) for chain in adapted.values())
    # Backwards, so that where two chains meet in a sum, the later one takes it and nothing need move. An eval-mode
    # BatchNorm comes last, because it costs nothing if a layer takes it.
    free = [node for node in reversed(graph.nodes) if node in adapted or node not in matcher.taken]
    heads = [chain for node in free if (chain := adapted.get(node) or _head_at(node))]
    heads.sort(key=lambda chain: uses_fixed_statistics(chain.output))
    for chain in heads:  # activations first: a sum that one chain could end with may lead another to its activation
        matcher.grow(chain, to_activation=True)
    for chain in heads:
        matcher.grow(matcher.chains.get(chain.nodes[0], chain), to_activation=False)
    found += [matcher.gated_mlp(gate) or matcher.gated_lora_down(gate) or gate for gate in gates]
    if mlps:
        found += filter(None, [matcher.mlp(node) for node in graph.nodes if node in matcher.chains])
        found += filter(None, [matcher.lora_down(node) for node in graph.nodes if node in matcher.chains])
    found += [chain for chain in matcher.chains.values() if chain.is_worth_a_step]
    if rms_norms:  # like those, these are left to a compiler if there is one
        found += [chain for node in graph.nodes if (chain := matcher.pass_at(node))]
    return sorted(map(_with_edits, found), key=lambda chain: chain.nodes[0]), matcher.misses | dict(
        _unfusable_norms(graph)
    )


def _head_at(node: Node) -> Chain | None:
    if layer := LayerNode.at(node):
        operands = {"input": layer.input, "weight": layer.weight, "bias": layer.bias}
        return Chain(layer.op, (node,), operands, layers=(layer,))
    name, given = operation(node), norm_arguments(node)
    if name not in FUSED_NORMS or node.target is arithmetic_batch_norm or _why_unfusable(node):
        return None
    return Chain(name, (node,), {operand: given[operand] for operand in _NORM_OPERANDS[name]})


def _is_quantised(node: Node) -> bool:
    """Whether a reader turns it into integers or truth values, where a last bit counts, as in T5's position buckets."""

    def quantises(user: Node) -> bool:
        dtypes = [each for each in (*user.args, *user.kwargs.values()) if isinstance(each, torch.dtype)]
        return operation(user) in _QUANTISERS or not all(dtype.is_floating_point for dtype in dtypes)

    return any(map(quantises, users(node)))


def _with_edits(chain: Chain) -> Chain:
    """Name the nodes that go on to overwrite what the op borrows, as `x += layer(x)` does."""
    names = getattr(OPS.get(chain.op), "borrowed", ())
    owners = [owner(chain.operands[name]) for name in names if name in chain.operands]
    later = [node for node in chain.output.graph.nodes if node > chain.head[-1]] if owners else []
    return replace(chain, edits=tuple(node for node in later if mutates(node) and owner(node) in owners))


def _why_unfusable(node: Node) -> MissKind | None:
    if issubclass(node.meta.get("module", object), nn.SyncBatchNorm):  # in eval mode it is traced as any BatchNorm
        return MissKind.SYNC_BATCH_NORM
    given = norm_arguments(node)
    if operation(node) == "instance_norm" and (given["running_mean"] is not None or given["training"] is not True):
        return MissKind.TRACKED_INSTANCE_NORM
    return None


def _unfusable_norms(graph: Graph) -> Iterator[tuple[Node, Miss]]:
    """Each norm that no op can stand for, under the layer before it if there is one."""
    for node in graph.nodes:
        if kind := _why_unfusable(node):
            yield next(filter(LayerNode.at, node.all_input_nodes), node), Miss(kind, node)


class _Matcher:
    def __init__(self, takes_expressions: bool) -> None:
        self._takes_expressions = takes_expressions
        self.chains: dict[Node, Chain] = {}  # by their first node. A bare layer is a chain too
        self.misses: dict[Node, Miss] = {}
        self.taken: set[Node] = set()

    def take(self, chain: Chain | None) -> Chain | None:
        if chain is None or not self.taken.isdisjoint(chain.nodes):
            return None
        self.taken.update(chain.nodes)
        return chain

    def grow(self, chain: Chain, to_activation: bool) -> None:
        """Append as many stages as is safe: all the way to an activation or none, or else any."""
        first = chain.nodes[0]
        if first in self.taken and first not in self.chains:
            return
        rules = [rule for rule in PART_ORDER if len(chain.layers) == 1 or rule.stage not in _LAYERS_ONLY]
        if to_activation or chain.activation:
            rules = [rule for rule in rules if rule.ends_chain != to_activation]
        found = list(self._extensions(chain, rules))
        chains = [each for each in found if isinstance(each, Chain) and each.is_complete]
        if to_activation:
            chains = self._activated(chains)
            if not chains and (miss := next((each for each in found if isinstance(each, Miss)), None)):
                self.misses[first] = miss
        if chains:
            self.chains[first] = longest = max(chains, key=lambda chain: len(chain.nodes))
            self.taken.update(longest.nodes)

    def _activated(self, chains: list[Chain]) -> list[Chain]:
        """Those with a built-in activation, unless an expression does more than later stages could add to one."""
        derived = [each for each in chains if isinstance(each.part("activation"), ExpressionPart)]
        built_in = [each for each in chains if each.activation and each not in derived]
        if not derived:
            return built_in
        best = max(derived, key=lambda chain: (len(chain.nodes), -len(chain.parts)))
        beyond = min(({*best.nodes} - {*each.nodes} for each in built_in), key=len, default=None)
        if beyond is None or not all(is_affine(node, {*best.nodes}) for node in beyond):
            return [best]
        user = only_user(best.output)  # a block has no stages after its activation, so StarReLU needs the expression
        last = user and LayerNode.at(user)
        is_block = last and best.op == last.op == "linear" and len(best.parts) == 1
        return [best] if is_block and len(beyond) > 1 else built_in

    def pass_at(self, z: Node) -> Chain | None:
        """An expression that no chain has taken, and that is long enough to repay a pass of its own."""
        candidates = list(expressions(z))
        if any(_is_quantised(found.nodes[-1]) for found in candidates):
            return None
        for found in candidates:
            if len(found.nodes) >= FEWEST_OPS_IN_A_PASS and may_be_large(z):
                spelled = next((each.activation for each in spellings(z) if each.nodes == found.nodes), None)
                part = ExpressionPart(found, spelled)
                chain = Chain("apply_activation", part.nodes, {"input": z, **part.arguments}, middle=part)
                if not chain.obstacle() and self.take(chain):
                    return chain
        return None

    def _extensions(self, chain: Chain, rules: Rules) -> Iterator[Chain | Miss]:
        """The chain, every longer one that these rules make of it, and what stopped the others."""
        yield chain
        for rule in dict.fromkeys(rules):
            if rule.follows is not None and chain.stages[-1:] != [rule.follows]:
                continue
            for part in rule.find(chain.output):
                if isinstance(part, Miss):
                    yield part
                elif self.taken.isdisjoint(part.nodes) and (
                    self._takes_expressions or type(part) is not ExpressionPart
                ):
                    longer = replace(chain, parts=(*chain.parts, part))
                    if miss := longer.obstacle():
                        yield miss
                    else:
                        yield from self._extensions(longer, rules[rules.index(rule) + 1 :])

    def _block(self, op: str, first: Chain, middle: ActivationPart, layers: list[Chain]) -> Chain | None:
        """The block of these first layers, and of a linear layer that alone reads the result of `first`."""
        user = only_user(first.output)
        last = self.chains.get(user) if user else None
        if last is None or (found := block(op, first, middle, layers, last)) is None:
            return None
        for chain in (*layers, last):
            del self.chains[chain.nodes[0]]
            self.misses.pop(chain.nodes[0], None)
        return found

    def mlp(self, node: Node) -> Chain | None:
        first = self.chains[node]
        if first.op != "linear" or len(first.parts) != 1:
            return None
        (middle,) = first.parts
        return self._block("mlp", first, middle, [first]) if isinstance(middle, ActivationPart) else None

    def gated_mlp(self, gate: Chain) -> Chain | None:
        layers = [self.chains[node] for node in gate.halves if node in self.chains]
        if len(layers) != 2 or not all(chain.op == "linear" and chain.is_bare for chain in layers):
            return None
        return self._block("gated_mlp", gate, gate.middle, layers) if gate.middle else None

    def _lora_down(self, middle: ActivationPart, nodes: tuple[Node, ...], halves: Operands) -> Chain | None:
        """The adapted layer that alone reads the last of these nodes, together with them."""
        last = self.chains.get(min(users(nodes[-1]), default=nodes[-1]))
        if last is None or (found := down_block(middle, nodes, halves, last)) is None:
            return None
        del self.chains[last.nodes[0]]
        return found

    def lora_down(self, node: Node) -> Chain | None:
        """It takes the activation from the layer before, which would keep both its input and its result."""
        first = self.chains[node]
        if first.op not in ("linear", "lora_linear", "lora_update") or len(first.parts) != 1:
            return None
        (middle,) = first.parts
        if type(middle) is not ActivationPart or middle.activation.saves != "input":
            return None
        if found := self._lora_down(middle, middle.nodes, {"input": first.head[-1]}):
            self.chains[node] = first.prefix(0)
        return found

    def gated_lora_down(self, gate: Chain) -> Chain | None:
        return self._lora_down(gate.middle, gate.nodes, dict(gate.operands)) if gate.middle else None
