"""RMSNorm that is spelled as arithmetic, as in Llama, Qwen, Gemma and T5, and the step that calls PyTorch's own."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from fusedact.compat import TRACING_TYPES, is_plain
from fusedact.ir import LINEAR
from fusedact.ops.base import FUSED_DTYPES
from fusedact.policy.chains import lacks_rms_norm_kernel
from fusedact.policy.decision import refuse
from fusedact.policy.options import STATE, Call, log
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.capture.operations import arguments, mutates
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.nodes import cast_to, is_from_weights, is_number, only_user, operation, stands_for_number
from fusedact.rewrite.patterns.parts import Draft, Operands, is_dense
from fusedact.rewrite.patterns.step import Step

_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


def rms_norm_at(mean: Node) -> Chain | None:
    """`x * rsqrt(mean(x ** 2) + eps)` around this mean, with a weight and the casts on either side of that."""
    if operation(mean) != "mean" or not _is_over_last_axis(mean) or (squared := _squared(mean.args[0])) is None:
        return None
    total, eps = _then(mean, "add")
    root = only_user(total) if total and stands_for_number(eps) else None
    if root is None or (exponent := _exponent(root)) not in (-0.5, 0.5):
        return None
    normalized, scaled = _then(root, "mul" if exponent == -0.5 else "div")
    if normalized is None or not isinstance(scaled, Node) or (exponent == 0.5 and normalized.args[0] is root):
        return None
    core = {node for node in (mean.args[0], mean, total, root, normalized) if isinstance(node, Node)}
    widenings = {node for node in (squared, scaled) if _is_private_widening(node, core)}
    input, other = (node.args[0] if node in widenings else node for node in (squared, scaled))
    if input is not other:
        return None

    nodes = sorted(core | widenings)
    operands: dict[str, Argument] = {"input": input, "eps": eps, "widened": bool(widenings)}
    operands["inner_dtype"] = _take_cast(nodes)
    product, weight = _then(nodes[-1], "mul")
    if product is not None and is_from_weights(weight):
        nodes.append(product)
        operands |= {"weight": weight, "outer_dtype": _take_cast(nodes)}
    chain = Chain("rms_norm", tuple(nodes), operands)
    return None if any(map(mutates, nodes)) or chain.obstacle() else chain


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


class RMSNormStep(Step):
    """It computes in float32 and rounds once, so its error is no larger than that of any spelling."""

    def draft(self, operands: Operands) -> Draft | None:
        input, weight = operands["input"], operands.get("weight")
        if not is_plain(input) and type(input) not in TRACING_TYPES:
            return None
        if not input.dim() or not input.numel() or input.stride(-1) != 1 or 0 in input.stride():
            return None
        if weight is not None and not (is_dense(weight) and weight.shape == input.shape[-1:]):
            return None
        if (dtype := _result_dtype(operands)) is None:
            return None
        refusal = refuse(0, LINEAR) or lacks_rms_norm_kernel(input)
        if STATE.logs:
            route = "unfused" if refusal else "library"
            log(Call(self.op, LINEAR.name, route, refusal or "torch.nn.functional.rms_norm", None))
        operands["dtype"] = dtype
        return None if refusal else Draft(operands, input.dtype, dtype, dtype, input.dim())

    def call(self, operands: Operands) -> Tensor:
        input, weight, dtype = operands["input"], operands.get("weight"), operands["dtype"]
        # PyTorch's kernel takes one dtype. To round Gemma's float32 `1 + weight` would add to the error.
        if dtype != input.dtype or (weight is not None and weight.dtype != input.dtype):
            input, weight = input.float(), None if weight is None else weight.float()
        if autocast_dtype(input) is None:
            output = _rms_norm(input, weight, operands["eps"])
        else:
            with torch.autocast(input.device.type, enabled=False):  # it would make a float32 copy, which backward keeps
                output = _rms_norm(input, weight, operands["eps"])
        return output if output.dtype == dtype else output.to(dtype)


def _rms_norm(input: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Like the arithmetic, it keeps the order of the input's axes in memory. The kernel's result is contiguous."""
    if input.is_contiguous():
        return F.rms_norm(input, input.shape[-1:], weight, eps)
    order = [*sorted(range(input.dim() - 1), key=input.stride, reverse=True), input.dim() - 1]
    output = F.rms_norm(input.permute(order), input.shape[-1:], weight, eps)
    return output.permute([order.index(axis) for axis in range(input.dim())])


def _result_dtype(operands: Operands) -> torch.dtype | None:
    """That of the original code, or None if it passes through another device or a dtype that we do not know."""
    input = operands["input"]
    dtype = torch.float32 if operands["widened"] else input.dtype
    if input.dtype not in FUSED_DTYPES or (dtype != torch.float32 and autocast_dtype(input) is not None):
        return None  # autocast would widen some of the arithmetic
    for name in ("inner_dtype", "weight", "outer_dtype"):
        if (value := operands.get(name)) is not None:
            given = value.dtype if isinstance(value, Tensor) and value.device == input.device else value
            if not isinstance(given, torch.dtype) or given not in FUSED_DTYPES:
                return None
            dtype = torch.float32 if name == "weight" and given != dtype else given
    return dtype
