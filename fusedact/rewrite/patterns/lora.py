"""Recognise `base(x) + scaling * b(a(x))`, however it is spelled, and the activation before such a layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node
from torch.fx.node import Argument

from fusedact.rewrite.capture.operations import DROPOUTS, mutates
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.nodes import cast_to, is_from_weights, only_user, operation, stands_for_number, users
from fusedact.rewrite.patterns.rules import ActivationPart


@dataclass
class _Adapter:
    """The nodes from `a` to the sum, which is the last of them."""

    a: LayerNode
    b: LayerNode
    base: Node  # what it is added to
    nodes: list[Node]
    scalings: list[Node] = field(default_factory=list)  # each multiplies or divides by a number
    cast: Node | None = None  # of its result, before the sum

    @property
    def sum(self) -> Node:
        return self.nodes[-1]

    def operands(self, index: int) -> dict[str, Argument]:
        """A layer may have several adapters, so each name ends in the adapter's index."""
        named = {"lora_a": self.a.weight, "lora_b": self.b.weight, "lora_bias": self.b.bias}
        for position, node in enumerate(self.scalings):
            (number,) = filter(stands_for_number, node.args)
            named[f"{operation(node)} {position}"] = number
        return {f"{name} {index}": operand for name, operand in named.items()}


def _linear_at(node: Argument) -> LayerNode | None:
    """Any product with a matrix of weights, as a linear layer."""
    if not isinstance(node, Node):
        return None
    layer = LayerNode.at(node)
    if layer is not None and layer.op == "linear":
        return layer
    if operation(node) == "matmul" and not node.kwargs and not mutates(node) and is_from_weights(node.args[1]):
        input, weight = node.args
        return LayerNode(
            node, "linear", input, weight, transposed=True, needs_matrices=bool(layer and layer.needs_matrices)
        )
    return None


def _unscaled(node: Argument, scalings: list[Node]) -> Argument:
    """What the node is a multiple of. The multiplications and divisions on the way are added to `scalings`."""
    while isinstance(node, Node) and operation(node) in ("mul", "div") and len(node.args) == 2 and not node.kwargs:
        value, number = node.args[::-1] if operation(node) == "mul" and stands_for_number(node.args[0]) else node.args
        if stands_for_number(value) or not stands_for_number(number):
            break
        scalings.append(node)
        node = value
    return node


def _adapter_at(total: Node | None) -> _Adapter | None:
    """The adapter whose result this node adds to a layer that reads the same tensor."""
    if total is None or operation(total) != "add" or total.kwargs or len(total.args) != 2:
        return None
    for base, update in [total.args] if mutates(total) else [total.args, total.args[::-1]]:
        if not isinstance(base, Node) or not isinstance(update, Node):
            continue
        cast, scalings = update if cast_to(update) else None, list[Node]()
        if (b := _linear_at(_unscaled(cast.args[0] if cast else update, scalings))) is None:
            continue
        a = _linear_at(_unscaled(b.input, scalings) if b.bias is None else b.input)
        if a is not None and a.bias is None and _undropped(a.input) is layer_source(base):
            return _Adapter(a, b, base, [a.node, b.node, *scalings, *filter(None, [cast]), total], scalings, cast)
    return None


def _undropped(node: Argument) -> Argument:
    while isinstance(node, Node) and node.args and (cast_to(node) or operation(node) in DROPOUTS):
        node = node.args[0]
    return node


def layer_source(node: Argument) -> Argument:
    """What a linear layer reads, before any cast, if the node is its result. It may have adapters, or be opaque."""
    while isinstance(node, Node) and (cast_to(node) or operation(node) == "clone"):
        node = node.args[0]
    if not isinstance(node, Node):
        return None
    if layer := _linear_at(node):
        return _undropped(layer.input)
    if node.meta.get("layer"):  # a child that we cannot see into, such as a quantised layer
        return _undropped(node.args[1]) if len(node.args) == 2 else None
    adapter = _adapter_at(node)
    return None if adapter is None else _undropped(adapter.a.input)


def adapted_at(total: Node) -> Chain | None:
    """The layer whose first adapter this node adds."""
    first = _adapter_at(total)
    return None if first is None else next((chain for chain in _readings(first) if not chain.obstacle()), None)


def _readings(first: _Adapter) -> Iterator[Chain]:
    """The chains that may stand for the layer, from the one that takes the most nodes."""
    adapters = [first]
    while (later := _adapter_at(only_user(adapters[-1].sum))) and later.base is adapters[-1].sum:
        if later.a.input is not first.a.input or later.cast or mutates(later.sum):  # it has a dropout of its own
            break
        adapters.append(later)
    if (base := _linear_at(first.base)) and not _is_subclass(base.weight):
        yield _chain(base, adapters)
    if not mutates(first.sum):  # somebody else may hold the base's result
        yield _chain(None, adapters)


def _is_subclass(weight: Argument) -> bool:
    """Such as a quantised weight, which must see the model's own call. The tracer has facts only of plain tensors."""
    return isinstance(weight, Node) and "path" in weight.meta and "facts" not in weight.meta


def _chain(base: LayerNode | None, adapters: list[_Adapter]) -> Chain:
    first, last = adapters[0], adapters[-1]
    nodes = [node for adapter in adapters for node in adapter.nodes]
    casts = {"update_cast": first.cast, "result_cast": only_user(last.sum)}

    input = first.a.input
    is_private = isinstance(input, Node) and set(nodes).issuperset(input.users)
    if isinstance(input, Node) and is_private and cast_to(input) and (base is None or input.args[0] is base.input):
        casts["input_cast"], input = input, input.args[0]
    if base is None:
        operands = {"input": input, "base": first.base}
    else:
        operands = {"input": base.input, "weight": base.weight, "bias": base.bias}
        operands |= {} if input is base.input else {"lora_input": input}
        nodes.append(base.node)

    for name, cast in casts.items():
        if cast is None or not (target := cast_to(cast)) or (name == "result_cast" and cast.args[0] is not last.sum):
            continue
        nodes.append(cast)
        asks_base = isinstance(target, Node) and target.target is getattr and target.args == (first.base, "dtype")
        if base is not None and isinstance(target, Node) and (asks_base or target is base.node):
            nodes.append(target)
            target = None  # the base's dtype, whichever that is
        operands[name] = target
    for index, adapter in enumerate(adapters):
        operands |= adapter.operands(index)
    if mutates(first.sum):
        operands["update_cast"] = operands.get("update_cast")  # a sum in place has the base's dtype too
    layers = (*filter(None, [base]), *(layer for adapter in adapters for layer in (adapter.a, adapter.b)))
    return Chain("lora_update" if base is None else "lora_linear", tuple(sorted(set(nodes))), operands, layers=layers)


def down_block(
    middle: ActivationPart, nodes: tuple[Node, ...], halves: dict[str, Argument], last: Chain
) -> Chain | None:
    """An adapted layer with the `nodes` that make its input of `halves`: an activation, and a block's gating."""
    if last.op != "lora_linear" or last.input is not nodes[-1] or "lora_input" in last.operands:
        return None
    if last.activation or middle.arguments or not set(last.head).issuperset(users(nodes[-1])):
        return None
    head, operands = tuple(sorted({*nodes, *last.head})), {**last.operands, **halves}
    for ending in last.prefixes():
        chain = Chain("lora_down", head, operands, ending.parts, last.layers, middle)
        if not chain.obstacle():
            return chain
    return None
