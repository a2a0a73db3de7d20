"""Recognise `activation(gate) * up`, and join layers into feed-forward blocks."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node
from torch.fx.node import Argument

from fusedact.rewrite.capture.graph import unpack
from fusedact.rewrite.capture.operations import mutates
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.lora import layer_source
from fusedact.rewrite.patterns.nodes import only_user, operation, users
from fusedact.rewrite.patterns.rules import ActivationPart
from fusedact.rewrite.patterns.spelling import spellings

_SPLITS = ("chunk", "split", "tensor_split")
_ADJUSTMENTS = ("add", "clamp", "to")  # a bias, a cast, and the limits of gpt-oss's experts
_BLOCK_STAGES = {"permute", "output_scale", "output_residual"}

# The names that `mlp` and `gated_mlp` give to each layer's weight and bias.
BLOCK_OPERANDS = {
    "mlp": [("weight1", "bias1"), ("weight2", "bias2")],
    "gated_mlp": [("gate_weight", "gate_bias"), ("up_weight", "up_bias"), ("down_weight", "down_bias")],
}


def _source(node: Argument) -> Argument:
    """What a projection reads. A gated block's two projections read the same thing."""
    if (source := layer_source(node)) is not None:
        return source
    if not isinstance(node, Node):
        return None
    if operation(node) in _ADJUSTMENTS and node.args:
        return _source(node.args[0])
    if operation(node) != "getitem":
        return None
    whole, index = node.args
    if isinstance(index, tuple) and index and isinstance(index[-1], slice):  # `both[..., ::2]`
        return whole
    whole = whole.args[0] if isinstance(whole, Node) and whole.target is unpack else whole
    return whole if operation(whole) in _SPLITS else None


def gate_at(gate: Node) -> Chain | None:
    """`activation(gate) * up`."""
    if (source := _source(gate)) is None:
        return None
    for spelling in spellings(gate):
        product = only_user(spelling.nodes[-1])
        if product is None or operation(product) != "mul" or product.kwargs or spelling.prelu_weight:
            continue
        others = [node for node in product.all_input_nodes if node is not spelling.nodes[-1]]
        if len(others) != 1 or (up := others[0]) is gate or _source(up) is not source:
            continue
        nodes = (*spelling.nodes, product)
        written = [node.args[0] for node in nodes if mutates(node)]
        # A half is a view, and an opaque layer or its hook may have kept what it returned.
        if up in written or (gate in written and LayerNode.at(gate) is None):
            continue
        chain = Chain("gated_activation", nodes, {"input": gate, "up": up}, middle=ActivationPart(spelling))
        if set(users(gate)) <= set(nodes) and not chain.obstacle():
            return chain
    return None


def block(op: str, first: Chain, middle: ActivationPart, firsts: Sequence[Chain], last: Chain) -> Chain | None:
    """The layers of `firsts`, whose result is that of `first`, and `last` with as many stages as a block can take."""
    if last.op != "linear" or last.input is not first.output or middle.activation.name == "prelu":
        return None
    if last.activation or last.part("norm"):  # a block must not cost its last layer those
        return None
    layers = tuple(layer for chain in (*firsts, last) for layer in chain.layers)
    operands = {"input": layers[0].input}
    for (weight, bias), layer in zip(BLOCK_OPERANDS[op], layers):
        operands |= {weight: layer.weight, bias: layer.bias}
    operands |= middle.arguments
    head = tuple(sorted({*first.nodes, *(layer.node for layer in layers)}))
    for ending in last.prefixes():
        if ending.stages == ["residual"] or _BLOCK_STAGES.issuperset(ending.stages):
            chain = Chain(op, head, operands, ending.parts, layers, middle)
            if not chain.obstacle():
                return chain
    return None
