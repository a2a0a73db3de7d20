"""The way from a call to its kernels: checked and planned once for each problem, then looked up."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from fusedact.activations import Activation, ActivationLike, resolve
from fusedact.activations.expression import TENSORS, Kind, Unfusable, as_activation
from fusedact.activations.tracing import trace
from fusedact.autograd.function import runner
from fusedact.autograd.recomputation import stopping_early
from fusedact.autograd.registered import call_registered, register_divisible, registered_halves
from fusedact.backends.candidate import Halves
from fusedact.checkpoints import as_in_forward, current_journal, safe_from_edits
from fusedact.compat import (
    PLAIN_TYPES,
    cudnn_deterministic,
    cudnn_enabled,
    deterministic_algorithms,
    dispatch_mode_count,
    fp32_precision,
    is_any_autocast_enabled,
    is_exporting,
    is_jit_tracing,
    is_plain,
    is_zero_tensor,
    may_be_transformed,
    modes_disabled,
    onednn_enabled,
    saved_tensor_hooks,
    watching_checkpoint,
)
from fusedact.errors import ArgumentValueError
from fusedact.ir import Operand
from fusedact.ir.layout import VECTOR_BYTES
from fusedact.ops.base import FUSED_DTYPES, Op, broadcasts
from fusedact.ops.block import Block
from fusedact.ops.lora import Lora
from fusedact.ops.pointwise import GATED_ACTIVATION
from fusedact.policy.chains import too_small_to_trace
from fusedact.policy.decision import Decision, unfused_because
from fusedact.policy.device import STAND_INS
from fusedact.policy.options import STATE, Call, log
from fusedact.policy.plan import Plan
from fusedact.policy.routing import autocast_dtype, is_tracing, needs_grad, route_call

MAX_PLANS = 2048

_NUMBERS = (float, int, torch.SymFloat, torch.SymInt, Real)  # Real, which takes in NumPy's, is the slowest to test
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


class Entry(NamedTuple):
    run: Callable[..., Tensor]
    describe: Callable[[], Call] | None  # for the log, after the call. A registered op logs itself
    route: str
    recompute: Callable[..., Tensor]  # `run`, inside a checkpoint's recomputation


_entries: dict[Hashable, Entry] = {}
_lock = threading.Lock()


def dispatch(op: Op, activation: ActivationLike, operands: Sequence[Any], numbers: Sequence[float] = ()) -> Tensor:
    """`operands` are in the order of `op.operands`, as `op.arrange` gives them. They have not been checked yet."""
    if type(activation) is nn.PReLU and "prelu_weight" in op.operands:
        operands = _with_slope(op, activation, operands)
    if is_dynamo_compiling():
        return _unplanned(op, resolve(activation), _numbers_as_tensors(op, operands), numbers)
    autocast, watched = is_any_autocast_enabled(), dispatch_mode_count()
    if autocast:
        operands = _autocast(op, operands)
    if activation is not None and type(activation) is not str:
        activation = resolve(activation)
        if activation.definition.is_untraced:
            return _with_function(op, activation, _numbers_as_tensors(op, operands), numbers)
        if activation.tensors:
            op, operands, activation = _with_tensors(op, operands, activation)
    if op.borrowed and is_grad_enabled():
        operands = safe_from_edits(op, operands)

    # Everything that a plan depends on. Building and hashing this is most of a call's overhead.
    key = signature(operands)
    if key is None:  # looking for numbers only now spares the calls that have none
        operands = _numbers_as_tensors(op, operands)
        key = signature(operands)
    if watched and (divided := _divided_for_checkpoint(op, activation, operands, numbers)) is not None:
        return divided
    if key is None or (watched and is_exporting()):
        return _unplanned(op, resolve(activation), operands, numbers)
    input = operands[0]
    if STAND_INS or not (isinstance(input, Tensor) and input.is_cpu):
        key += (
            fp32_precision("cuda", op.precision_flag),
            cudnn_enabled(),
            cudnn_deterministic(),
            deterministic_algorithms(),
        )
    else:
        key += (get_num_threads(),)
    grad, onednn = is_grad_enabled(), onednn_enabled()
    key += op, activation, STATE.route, STATE.fuse_training, STATE.epoch, autocast, watched, grad, onednn
    entry = _entries.get(key) or _enter(key, op, resolve(activation), operands)
    if grad and saved_tensor_hooks(False) is not None:
        entry = _in_checkpoint(entry, key, op, activation, operands)
    run, describe, _, _ = entry
    y = run(*operands, *numbers) if numbers else run(*operands)
    if STATE.logs and describe is not None:
        log(describe())
    return y


def signature(operands: Sequence[Operand]) -> tuple[Hashable, ...] | None:
    """What a plan may assume of each operand, or None for a call that cannot have one.

    Dynamo's TensorGuards would be faster, but it aborts the process when it is shown a nested tensor.
    """
    if may_be_transformed() or is_jit_tracing():
        return None
    key: list[Hashable] = []
    try:
        for t in operands:
            if t is None:
                key.append(None)
            elif type(t) not in PLAIN_TYPES or t.is_neg() or is_zero_tensor(t):
                return None
            elif t.is_cpu and not STAND_INS:  # its kernels take any alignment
                key.append((t.shape, t.stride(), t.dtype, t.requires_grad))
            else:
                key.append((t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.data_ptr() % VECTOR_BYTES == 0))
    except RuntimeError:  # sparse and nested tensors have no strides or no shape
        return None
    return tuple(key)


def _in_checkpoint(
    entry: Entry, key: Hashable, op: Op, activation: ActivationLike, operands: Sequence[Operand]
) -> Entry:
    """A recomputation takes the route that its forward took, whatever has been set or tuned since."""
    journal = current_journal()
    if journal is None:
        return entry
    if not journal.is_recomputation:
        journal.write(op, entry.route)
        return entry
    route = journal.read(op) or entry.route
    if route != entry.route:
        entry = _entries.get((key, route)) or _enter((key, route), op, resolve(activation), operands, route)
    return entry._replace(run=entry.recompute)


def _enter(
    key: Hashable, op: Op, activation: Activation, operands: Sequence[Operand], route: str | None = None
) -> Entry:
    # A dispatch mode may cover only one of a checkpoint's two forwards. So it must not change the decision, and must
    # not see the ops that only the first of many calls runs.
    with modes_disabled():
        decision, problem = route_call(op, activation, operands, traced=False)
        decision = decision if route is None else Decision(route, "the checkpoint's forward took this route")
        plan = Plan(problem, decision, forced=STATE.route == decision.route) if problem and decision else None
    if problem is None or plan is None:
        call = Call(op.name, activation.name, "unfused", decision.reason, problem)
        run = op.unfused(problem) if problem else partial(op.reference, activation)
        entry = Entry(run, lambda: call, "unfused", run)
    elif dispatch_mode_count():
        run = partial(call_registered, op, activation, route or STATE.route)
        halves = registered_halves(problem, route or STATE.route)
        entry = Entry(run, None, decision.route, stopping_early(run, plan, halves))
    else:
        run, halves = runner(plan), Halves(plan.first_half, plan.last_half)
        entry = Entry(run, lambda: plan.call, decision.route, stopping_early(run, plan, halves))
    with _lock:
        if len(_entries) >= MAX_PLANS:
            del _entries[next(iter(_entries))]
        _entries[key] = entry
    return entry


def _unplanned(op: Op, activation: Activation, operands: Sequence[Operand], numbers: Sequence[float]) -> Tensor:
    """A call whose tensors are being traced or are not plain ones. Dynamo traces this."""
    operands = _autocast(op, operands)  # a fake tensor can be on a device that the quick test for autocast overlooks
    if is_exporting() or activation.definition.is_untraced:  # a compiler fuses the function's own ops
        op.check(activation, operands)
        return op.reference(activation, *operands, *numbers)
    decision, _ = route_call(op, activation, operands, traced=is_tracing())
    if decision.route != "unfused":
        return call_registered(op, activation, STATE.route, *operands, *numbers)
    y = op.reference(activation, *operands, *numbers)
    if not is_tracing() and STATE.logs:
        log(Call(op.name, activation.name, "unfused", decision.reason, None))
    return y


def _divided_for_checkpoint(
    op: Op, activation: ActivationLike, operands: Sequence[Operand], numbers: Sequence[float] = ()
) -> Tensor | None:
    """The result from smaller ops, if a checkpoint is watching that keeps, repeats or skips only whole ones.

    It can skip a block's last layer, or an adapter's base, only if that is an op of its own. A selective checkpoint
    knows an op only by PyTorch's name for it, so it would repeat our products, and move a BatchNorm's statistics twice.
    It might also keep an activation's result that its policy meant to repeat, and then refuse to let the model edit
    that in place. The gating ends in a multiplication, like PyTorch's, and stays whole.
    """
    checkpoint = None if op.name == GATED_ACTIVATION.name else watching_checkpoint()
    if checkpoint is None or (checkpoint == "compiled" and not isinstance(op, Block | Lora)):
        return None
    activation, operands = resolve(activation), _autocast(op, operands)
    op.check(activation, operands)
    if isinstance(op, Block):
        return op.layer_by_layer(activation, operands, dispatch)
    if STATE.logs:
        reason = f"a {checkpoint} checkpoint's policy must see PyTorch's own op"
        log(Call(op.name, activation.name, "unfused", reason, None))
    return op.reference(activation, *operands, *numbers)


register_divisible(_divided_for_checkpoint)


def _with_function(op: Op, function: Activation, operands: Sequence[Operand], numbers: Sequence[float]) -> Tensor:
    """A call whose activation is any module or function."""
    op.check(function, operands)
    try:
        traced = _traced(op, function, operands)
    except Unfusable as error:
        reason = f"{function.name} {error}"
    else:
        return dispatch(op, traced, operands, numbers)
    journal = current_journal()
    if STATE.route != "unfused" and not (journal and journal.is_recomputation):
        unfused_because(reason, STATE.route)
    if STATE.logs:
        log(Call(op.name, function.name, "unfused", reason, None))
    return op.reference(function, *operands, *numbers)


def _traced(op: Op, function: Activation, operands: Sequence[Any]) -> Activation:
    if signature(operands) is None or is_exporting():
        raise Unfusable("is traced only on plain tensors, outside transforms")
    input, (shape, dtype) = operands[0], op.preactivation(op.named(operands))
    if reason := as_in_forward(_traced, too_small_to_trace, input, math.prod(shape) / max(1, input.numel())):
        raise Unfusable(reason)
    expression, tensors = trace(function.definition.reference, shape, dtype, input.device)
    if not all(isinstance(each, Tensor) and is_plain(each) and broadcasts(each.shape, shape) for each in tensors):
        raise Unfusable(f"has an operand that is no number, and no plain tensor that broadcasts to {shape}")
    z = Kind(dtype, not shape, any(needs_grad(operands)))
    return as_activation(expression, tensors, z, input.device, in_block=isinstance(op, Block))


def _with_tensors(op: Op, operands: Sequence[Any], activation: Activation) -> tuple[Op, Sequence[Any], Activation]:
    """A traced activation gives its tensors to the call. They broadcast as in PyTorch, and are never per channel."""
    tensors = [each[None] if op.spatial_dims and each.dim() == 1 else each for each in activation.tensors]
    absent = [None] * (len(TENSORS) - len(tensors))
    return op.extended(), (*operands, *tensors, *absent), Activation(activation.definition, activation.values)


def _with_slope(op: Op, prelu: nn.PReLU, operands: Sequence[Any]) -> Sequence[Any]:
    """An nn.PReLU module gives its weight to the call."""
    named = op.named(operands)
    if "prelu_weight" in named:
        raise ArgumentValueError("An nn.PReLU module brings its own weight, so prelu_weight must be None")
    shapes = [tuple(factor.shape) for factor in map(named.get, op.factors) if isinstance(factor, Tensor)]
    if len(shapes) < len(op.factors):  # the op's own checks name the argument that is no tensor
        return operands
    return op.arrange(**named, prelu_weight=on_dimension_1(prelu.weight, len(op.product_shape(*shapes))))


def on_dimension_1(slope: Tensor, rank: int) -> Tensor:
    """An nn.PReLU's weight, shaped to broadcast against a tensor of this rank."""
    if slope.numel() == 1:
        return slope.reshape(())
    if rank < 2:
        raise ArgumentValueError(
            f"An nn.PReLU with {slope.numel()} slopes works on dimension 1, which a {rank}-D tensor lacks"
        )
    return slope.reshape(-1, *[1] * (rank - 2))


def _numbers_as_tensors(op: Op, operands: Sequence[Any]) -> Sequence[Operand]:
    """A plan or a compiled graph would have to be made again for each value of a number, but not of a tensor."""
    input, converted = operands[0], list(operands)
    for index, operand in enumerate(operands):
        if operand is None or isinstance(operand, (Tensor, bool)) or not isinstance(operand, _NUMBERS):
            continue
        if isinstance(input, Tensor) and op.takes_number(op.operands[index]):
            converted[index] = _scalar(operand, input)
    return converted


def _scalar(number: Any, input: Tensor) -> Tensor:
    """With the precision in which PyTorch would multiply `input` by the number."""
    dtype = torch.float32 if input.dtype in FUSED_DTYPES else torch.result_type(input, number)
    if not is_dynamo_compiling() and type(input) in PLAIN_TYPES and abs(number) <= _LARGEST_FLOAT32:
        return torch.scalar_tensor(number, dtype=dtype, device="cpu")
    # Dynamo keeps a number symbolic only in arithmetic, and a tensor on the CPU would rule out CUDA graphs.
    return torch.ones((), dtype=dtype, device=input.device) * number


def _autocast(op: Op, operands: Sequence[Operand]) -> Sequence[Operand]:
    """Cast the factors as autocast would. A residual stays as it is, and so does any other operand in float32."""
    dtype = autocast_dtype(operands[0])
    if dtype is None or not op.autocasts:
        return operands
    cast = list(operands)
    for index, (name, tensor) in enumerate(zip(op.operands, operands)):
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
            continue
        if name in op.factors or (tensor.dtype != torch.float32 and not op.epilogue.promotes(name)):
            cast[index] = tensor.to(dtype)
    return cast
