"""The way from a call's operands to its route. Dynamo traces everything here but what reads sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedact import compat
from fusedact.activations import Activation
from fusedact.activations.definition import TRACED
from fusedact.compat import PLAIN_TYPES, is_plain
from fusedact.ir import Operand
from fusedact.ir.layout import layout_of
from fusedact.ops.base import Op, Problem
from fusedact.policy.decision import Decision, choose, kernel_target, refuse, unfused_because, unsupported
from fusedact.policy.options import STATE
from fusedact.triton_kernels.common.launch import Gpu


class Routed(NamedTuple):
    decision: Decision
    problem: Problem | None  # None where the tensors are not plain ones, or are being traced


def route_call(op: Op, activation: Activation, operands: Sequence[Operand], *, traced: bool) -> Routed:
    """Check a call and decide it. A `traced` one is only screened, and its registered op picks a route when it runs."""
    op.check(activation, operands)
    tensors, wanted = [operand for operand in operands if isinstance(operand, Tensor)], needs_grad(operands)
    in_memory = [tensor for name, tensor in op.named(operands).items() if not _goes_by_value(op, name, tensor)]
    floating = [tensor for name, tensor in op.named(operands).items() if name not in op.integers]
    obstacle = _tensor_obstacle(tensors, traced) or unsupported(tensors[0].device, floating)
    obstacle = obstacle or _device_obstacle(in_memory) or _activation_obstacle(activation, tensors[0])
    problem = None
    if obstacle is None and not traced:
        problem = op.problem(activation, list(map(layout_of, operands)), wanted, tensors[0].device, allows_tf32(op))
    refusal = refuse(int(any(wanted)), activation)
    if refusal is not None:
        return Routed(Decision("unfused", refusal), problem)
    if obstacle is not None:
        return Routed(unfused_because(obstacle, STATE.route), None)
    if problem is None:
        return Routed(Decision(STATE.route, "the call is being traced"), None)
    return Routed(choose(problem, STATE.route), problem)


def route_pass(activation: Activation, tensors: Sequence[Tensor]) -> Gpu | None:
    """The GPU for a pointwise pass that belongs to no op and has no gradient of its own, or None for PyTorch ops."""
    if is_tracing() or any(needs_grad(tensors)) or STATE.route == "unfused" or not tensors[0].numel():
        return None
    obstacle = _tensor_obstacle(tensors, traced=False) or unsupported(tensors[0].device, tensors)
    gpu = obstacle or _device_obstacle(tensors) or kernel_target(tensors[0].device, activation, training=True)
    if isinstance(gpu, Gpu):
        return gpu
    if STATE.route == "triton":
        unfused_because(gpu, STATE.route)
    return None


def is_tracing() -> bool:
    """Whether torch.compile or a dispatch mode is watching, so that a kernel may run only inside a registered op."""
    return is_dynamo_compiling() or bool(compat.dispatch_mode_count())


def _is_traceable(tensor: Tensor) -> bool:
    """Whether it is plain, or stands for a tensor that will be."""
    if type(tensor) in compat.TRACING_TYPES or (is_dynamo_compiling() and type(tensor) in PLAIN_TYPES):
        return tensor.layout == torch.strided and not tensor.is_nested
    return not is_dynamo_compiling() and is_plain(tensor)


def _tensor_obstacle(tensors: Sequence[Tensor], traced: bool) -> str | None:
    """Why only plain PyTorch ops can work on these tensors."""
    if compat.may_be_transformed():
        return compat.OBSTACLE or "torch.func transforms and forward-mode AD need plain PyTorch ops"
    if not is_dynamo_compiling() and compat.is_jit_tracing():
        return "torch.jit.trace records only plain PyTorch ops"
    if not all([_is_traceable(tensor) if traced else is_plain(tensor) for tensor in tensors]):  # noqa: C419
        return "tensor subclasses, sparse tensors and nested tensors need plain PyTorch ops"
    return None


def _goes_by_value(op: Op, name: str, tensor: Tensor) -> bool:
    return op.takes_number(name) and tensor.dim() == 0 and tensor.device.type == "cpu" and not tensor.requires_grad


def _device_obstacle(tensors: Sequence[Tensor]) -> str | None:
    apart = any([tensor.device != tensors[0].device for tensor in tensors])  # noqa: C419
    return "a scalar operand is on the CPU" if apart else None


def _activation_obstacle(activation: Activation, input: Tensor) -> str | None:
    if activation.name in TRACED:  # it was made for these dtypes and for autocast's state
        return None
    autocast = autocast_dtype(input) is not None and activation.name != "prelu"
    if autocast or activation.definition.digest:
        zero = torch.zeros((), dtype=input.dtype, device=input.device)
        probe = activation.definition.reference(zero, *activation.values)
        if autocast and probe.dtype != input.dtype:
            return f"autocast runs {activation.name} in another dtype"
        if probe.requires_grad:
            return f"{activation.name} holds a tensor that needs a gradient"
    return None


def needs_grad(operands: Sequence[Operand]) -> list[bool]:
    return [isinstance(operand, Tensor) and operand.requires_grad and torch.is_grad_enabled() for operand in operands]


def allows_tf32(op: Op) -> bool:
    return compat.fp32_precision("cuda", op.precision_flag) == "tf32"


def autocast_dtype(tensor: object) -> torch.dtype | None:
    if not isinstance(tensor, Tensor):
        return None
    device = tensor.device.type
    enabled = compat.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None
