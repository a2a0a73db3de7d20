"""The two gradient rules on their own: single-result forms of the pass that the ops' backward makes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor, nn

from fusedact.activations import Activation, ActivationLike, resolve
from fusedact.dispatch import on_dimension_1
from fusedact.errors import KernelFailure
from fusedact.ir import LINEAR, PRODUCT, RESULT, Activate, Add, Epilogue
from fusedact.ir.backward import EpilogueBackward, Named, summed, walk_back
from fusedact.ir.layout import Layout, layout_of
from fusedact.ir.sequence import Values
from fusedact.ops.base import Backward, Problem, broadcasts, check_slope
from fusedact.ops.pointwise import BIAS_ACTIVATION
from fusedact.policy import trials
from fusedact.policy.checking import Postponed, forced_route, give_way
from fusedact.policy.options import STATE
from fusedact.policy.routing import route_pass
from fusedact.policy.shrinking import resized
from fusedact.policy.trials import Trial
from fusedact.triton_kernels.common.pointwise import plan_pointwise

_EPILOGUE = Epilogue(Add("bias"), Activate("prelu_weight"))


def get_fused_dy_activation(
    dy: Tensor,
    y: Tensor,
    activation: ActivationLike,
    *,
    preactivation: Tensor | None = None,
    prelu_weight: Tensor | None = None,
) -> Tensor:
    """`dy * activation'(z)`: the gradient of the pre-activation `z`, where `y = activation(z)`.

    Args:
        dy: The gradient of `y`, of any shape.
        y: The activation's output, of the same shape.
        activation: A name, an `Activation`, a `torch.nn` activation module, or None.
        preactivation: `z`. It is needed only where the derivative does not follow from `y`, as for gelu and silu.
        prelu_weight: The slope of "prelu", which must broadcast to `dy`.

    Raises:
        ValueError: The shapes or devices differ, or the activation needs `preactivation` and there is none.

    Example:
        >>> fusedact.get_fused_dy_activation(torch.tensor([5.0, 5.0]), torch.tensor([0.0, 2.0]), "relu")
        tensor([0., 5.])
    """
    _check_tensors(dy=dy, y=y)
    if type(activation) is nn.PReLU and prelu_weight is None:
        prelu_weight = on_dimension_1(activation.weight, dy.dim())
    activation = resolve(activation)
    check_slope(None, activation, prelu_weight)
    for name, tensor in (("y", y), ("preactivation", preactivation)):
        if tensor is not None:
            _check_tensors(dy=dy, **{name: tensor})
            if tensor.shape != dy.shape:
                raise ValueError(f"dy {tuple(dy.shape)} and {name} {tuple(tensor.shape)} must have the same shape")
    if prelu_weight is not None:
        _check_tensors(dy=dy, prelu_weight=prelu_weight)
        _check_broadcast("prelu_weight", prelu_weight, dy)
    if activation == LINEAR:
        return dy

    tensors = [tensor for tensor in (dy, y, preactivation, prelu_weight) if tensor is not None]
    slope = {} if prelu_weight is None else {"prelu_weight": prelu_weight}
    target = Layout.shaped_like(dy).like()
    if route_pass(activation, tensors) is not None:
        saved = slope | _point(activation, y, preactivation, from_output=activation.saves != "input")
        if (dz := _in_triton(activation, PRODUCT, target, dy, saved)) is not None:
            return dz
    from_output = activation.saves != "input" and activation.definition.gradient is not None
    point = _point(activation, y, preactivation, from_output=from_output)
    widened = {name: tensor.to(torch.promote_types(tensor.dtype, dy.dtype)) for name, tensor in point.items()}
    return _in_pytorch(activation, PRODUCT, target, dy, slope | widened)


def _point(activation: Activation, y: Tensor, preactivation: Tensor | None, *, from_output: bool) -> Named:
    """What the derivative is computed from, under the epilogue's name for it."""
    if from_output:
        return {RESULT: y}
    if preactivation is not None:
        return {PRODUCT: preactivation}
    if activation.definition.inverse is not None:
        return {PRODUCT: activation.definition.inverse(y, *activation.values)}
    raise ValueError(
        f"Cannot compute gradient for fused activation {activation.name} from its output: pass preactivation"
    )


def get_fused_bias_gradient(bias: Tensor, dy_activation: Tensor) -> Tensor:
    """`dy_activation` summed over the axes along which `bias` was broadcast, in `bias`'s shape and dtype.

    Args:
        bias: The bias. Only its shape, dtype and device are used.
        dy_activation: The gradient of the pre-activation, as `get_fused_dy_activation` returns it.

    Raises:
        ValueError: `bias` does not broadcast to `dy_activation`, or is on another device.

    Example:
        >>> fusedact.get_fused_bias_gradient(torch.zeros(2), torch.ones(3, 2))
        tensor([3., 3.])
    """
    _check_tensors(bias=bias, dy_activation=dy_activation)
    _check_broadcast("bias", bias, dy_activation)
    target = Layout.shaped_like(bias)
    if route_pass(LINEAR, [dy_activation, bias.detach()]) is not None:
        gradient = _in_triton(LINEAR, "bias", target, dy_activation, {})
        if gradient is not None:
            return gradient
    return _in_pytorch(LINEAR, "bias", target, dy_activation, {})


def _in_pytorch(activation: Activation, name: str, target: Layout, dy: Tensor, saved: Named) -> Tensor:
    """The gradient of this name. Dynamo traces this."""
    values = Values(_EPILOGUE.select(activation, [name, *saved]), saved)
    return summed(walk_back(values, dy, [name], {}), {name: target})[name]


def _in_triton(activation: Activation, name: str, target: Layout, dy: Tensor, saved: Named) -> Tensor | None:
    """The same from a kernel, or None if Triton fails and need not have run."""
    passes = _passes(activation, name, target, tuple(saved), STATE.route, STATE.epoch)
    while passes:
        try:
            return passes[0](saved, {RESULT: dy})[name]
        except KernelFailure as failure:
            op = "get_fused_dy_activation" if name == PRODUCT else "get_fused_bias_gradient"
            forced = STATE.route if STATE.route != "auto" else forced_route("triton", dy.device, is_forced=False)
            cause = give_way(failure, op, activation, _trials(activation, name, target, dy, saved), forced)
            if isinstance(cause, Postponed):
                break
            if cause:
                passes.clear()
    return None


@lru_cache(1024)
def _passes(
    activation: Activation, name: str, target: Layout, saved: tuple[str, ...], *state: object
) -> list[Backward]:
    """The one pass, until it fails."""
    return [_plan(activation, name, target, saved)]


def _plan(activation: Activation, name: str, target: Layout, saved: tuple[str, ...]) -> Backward:
    backward = EpilogueBackward(_EPILOGUE.select(activation, [name, *saved]), {name: target}, reads=saved)
    return backward.rendered(plan_pointwise)


def _trials(activation: Activation, name: str, target: Layout, dy: Tensor, saved: Named) -> Iterator[Trial]:
    """The pass is the backward of `bias_activation`, which calls the pre-activation its input."""

    def renamed(name: str) -> str:
        return "input" if name == PRODUCT else name

    def plan(problem: Problem) -> Backward:
        gradient = resized(target, problem.operands[renamed(name)].shape)
        backward = _plan(activation, name, gradient, tuple(saved))
        return lambda read, grads: {renamed(name): backward({key: read[renamed(key)] for key in saved}, grads)[name]}

    # The input repeats its values wherever the caller's `y` or `preactivation` does.
    point = saved.get(PRODUCT, saved.get(RESULT, dy))
    slope = layout_of(saved.get("prelu_weight"))
    bias = target if name == "bias" else None
    layouts = BIAS_ACTIVATION.arrange(input=Layout.shaped_like(point).to(dy.dtype), bias=bias, prelu_weight=slope)
    needs_grad = [key == renamed(name) for key in BIAS_ACTIVATION.operands]
    problem = BIAS_ACTIVATION.problem(activation, layouts, needs_grad, dy.device, False)
    yield from trials.of_backward(problem, plan, {renamed(key): each for key, each in saved.items()}, {RESULT: dy})


def _check_tensors(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    (first, a), (second, b) = tensors.items()
    if a.device != b.device:
        raise ValueError(f"{first} is on {a.device}, but {second} is on {b.device}")


def _check_broadcast(name: str, operand: Tensor, gradient: Tensor) -> None:
    if not broadcasts(operand.shape, gradient.shape):
        shapes = tuple(operand.shape), tuple(gradient.shape)
        raise ValueError(f"{name} of shape {shapes[0]} does not broadcast to the gradient's shape {shapes[1]}")
