"""RMSNorm: PyTorch's own, or spelled as arithmetic, as in Llama, Qwen, Gemma and T5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from fusedact.dispatch import dispatch
from fusedact.functional.norms import autocast_widens_rms_norm, editable, rms_norm_eps
from fusedact.ir import LINEAR
from fusedact.ops.base import FUSED_DTYPES
from fusedact.ops.rms_norm import RMSNorm
from fusedact.policy.decision import refuse
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.capture.operations import arguments, mutates
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.nodes import cast_to, is_from_weights, is_number, only_user, operation, stands_for_number
from fusedact.rewrite.patterns.parts import Draft, Operands, is_dense
from fusedact.rewrite.patterns.step import Attempt, Step, StepValues

_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


class _Core(NamedTuple):
    """The nodes that normalise, without the casts around them."""

    nodes: set[Node]
    inputs: tuple[Node, ...]  # what they read: the input, or its casts to float32
    operands: dict[str, Argument]


def rms_norm_at(node: Node) -> Chain | None:
    """The norm around this mean or this call of `F.rms_norm`, with a weight and the casts on either side of that."""
    if (core := _call(node) or _arithmetic(node)) is None:
        return None
    widenings = {each for each in core.inputs if _is_private_widening(each, core.nodes)}
    input, *others = {each.args[0] if each in widenings else each for each in core.inputs}
    if others:
        return None

    nodes = sorted(core.nodes | widenings)
    operands = {"input": input, "weight": None, **core.operands, "widened": bool(widenings)}
    operands["inner_dtype"] = _take_cast(nodes)
    product, weight = _then(nodes[-1], "mul")
    if product is not None and operands["weight"] is None and is_from_weights(weight):
        nodes.append(product)
        operands |= {"outer_dtype": _take_cast(nodes), **_take_weight(nodes, weight), "weight_promotes": True}
    chain = Chain("rms_norm", tuple(sorted(nodes)), operands)
    return None if any(map(mutates, nodes)) or chain.obstacle() else chain


def _call(node: Node) -> _Core | None:
    if operation(node) != "rms_norm":
        return None
    given = arguments(node, ("input", "normalized_shape", "weight", "eps"))
    operands = {name: given.get(name) for name in ("weight", "normalized_shape", "eps")}
    return _Core({node}, (given["input"],), operands) if isinstance(given.get("input"), Node) else None


def _arithmetic(mean: Node) -> _Core | None:
    """`x * rsqrt(mean(x ** 2) + eps)`."""
    if operation(mean) != "mean" or not _is_over_last_axis(mean) or (squared := _squared(mean.args[0])) is None:
        return None
    total, eps = _then(mean, "add")
    root = only_user(total) if total and stands_for_number(eps) else None
    if root is None or (exponent := _exponent(root)) not in (-0.5, 0.5):
        return None
    normalized, scaled = _then(root, "mul" if exponent == -0.5 else "div")
    if normalized is None or not isinstance(scaled, Node) or (exponent == 0.5 and normalized.args[0] is root):
        return None
    nodes = {node for node in (mean.args[0], mean, total, root, normalized) if isinstance(node, Node)}
    return _Core(nodes, (squared, scaled), {"eps": eps})


def _is_over_last_axis(mean: Node) -> bool:
    given = arguments(mean, ("input", "dim", "keepdim"))
    return (
        bool(mean.args) and len(given) == 3 and given.get("dim") in (-1, (-1,), [-1]) and given.get("keepdim") is True
    )


def _exponent(node: Node) -> float | None:
    """The power to which the node raises its first argument, if that is all it does."""
    if node.kwargs or not node.args or not isinstance(node.args[0], Node):
        return None
    name, (base, *others) = operation(node) or "", node.args
    if name == "pow" and len(others) == 1 and is_number(others[0]):
        return others[0]
    return 2 if name == "mul" and others == [base] else _EXPONENTS.get(name)


def _squared(node: Argument) -> Node | None:
    return node.all_input_nodes[0] if isinstance(node, Node) and _exponent(node) == 2 else None


def _then(node: Node, name: str) -> tuple[Node | None, Argument]:
    """The node's only user and its other operand, if it is this binary operation."""
    user = only_user(node)
    if user is None or operation(user) != name or user.kwargs or len(user.args) != 2 or user.args.count(node) != 1:
        return None, None
    return user, user.args[user.args[0] is node]


def _is_private_widening(node: Node, readers: set[Node]) -> bool:
    return cast_to(node) is torch.float32 and readers.issuperset(node.users)


def _take_cast(nodes: list[Node]) -> Argument:
    """If a cast follows the last node, append it, and return its dtype or the tensor whose dtype it takes."""
    user = only_user(nodes[-1])
    if user is None or (target := cast_to(user)) is None or user.args[0] is not nodes[-1]:
        return None
    nodes.append(user)
    return target


def _take_weight(nodes: list[Node], weight: Argument) -> dict[str, Argument]:
    """Append the nodes of Gemma's `1 + weight.float()`, or of as much as is there, and return their operands."""
    adds_one = is_widened = False
    if isinstance(weight, Node) and operation(weight) == "add" and len(weight.users) == 1 and not weight.kwargs:
        others = [term for term in weight.args if not (is_number(term) and term == 1)]
        if adds_one := len(weight.args) == 2 and len(others) == 1:
            nodes.append(weight)
            (weight,) = others
    if isinstance(weight, Node) and (is_widened := len(weight.users) == 1 and cast_to(weight) is torch.float32):
        nodes.append(weight)
        weight = weight.args[0]
    return {"weight": weight, "adds_one": adds_one, "weight_widened": is_widened}


class RMSNormStep(Step):
    """It computes in float32 and rounds once, so its error is no larger than that of any spelling."""

    def worthwhile(self, values: StepValues) -> Sequence[Attempt]:
        attempts = super().worthwhile(values)
        if attempts and (reason := refuse(0, LINEAR)):  # the op's own unfused route would not round as the model does
            return self.decline(reason)
        return attempts

    def draft(self, operands: Operands) -> Draft | None:
        input, weight = operands["input"], operands["weight"]
        if not input.dim() or not input.numel() or input.stride(-1) != 1 or 0 in input.stride():
            return None
        row = operands.get("normalized_shape", input.shape[-1:])
        if not isinstance(row, (tuple, list)) or not row or tuple(row) != input.shape[-len(row) :]:
            return None
        if weight is not None and not (is_dense(weight) and weight.shape == tuple(row)):
            return None
        if (dtype := _result_dtype(operands)) is None:
            return None
        operands["op"] = RMSNorm(len(row), operands.get("adds_one", False), None if dtype == input.dtype else dtype)
        return Draft(operands, input.dtype, dtype, dtype, input.dim())

    def call(self, operands: Operands) -> Tensor:
        op, input = operands["op"], editable(operands["input"], widened=operands["widened"])

        def normalized(input: Tensor) -> Tensor:
            eps = rms_norm_eps(input, operands["eps"])
            return dispatch(op, None, op.arrange(input=input, weight=operands["weight"]), (eps,))

        if input.is_contiguous() or "normalized_shape" in operands:
            return normalized(input)
        # The arithmetic keeps the order of the input's axes in memory, where the op's result is contiguous.
        order = [*sorted(range(input.dim() - 1), key=input.stride, reverse=True), input.dim() - 1]
        return normalized(input.permute(order)).permute([order.index(axis) for axis in range(input.dim())])


def _result_dtype(operands: Operands) -> torch.dtype | None:
    """That of the original code, or None if it passes through another device or a dtype that we do not know."""
    input, weight, is_call = operands["input"], operands["weight"], "normalized_shape" in operands
    dtype = torch.float32 if operands["widened"] or (is_call and autocast_widens_rms_norm(input)) else input.dtype
    if dtype != torch.float32 and not is_call and autocast_dtype(input) is not None:
        return None  # autocast would widen some of the arithmetic
    given = [input, weight, operands["inner_dtype"], operands.get("outer_dtype")]
    dtypes = [each.dtype if isinstance(each, Tensor) and each.device == input.device else each for each in given]
    if not all(each is None or (isinstance(each, torch.dtype) and each in FUSED_DTYPES) for each in dtypes):
        return None
    _, of_weight, inner, outer = dtypes
    dtype = inner or dtype
    if operands.get("weight_promotes") and (operands["weight_widened"] or of_weight != dtype):
        dtype = torch.float32
    return outer or dtype
