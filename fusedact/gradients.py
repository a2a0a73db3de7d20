"""The two gradient rules on their own: single-result forms of the pass that the ops' backward makes."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor, nn

from fusedact.activations import Activation, ActivationLike, resolve
from fusedact.dispatch import on_dimension_1
from fusedact.ir import LINEAR, PRODUCT, RESULT, Activate, Add, Epilogue
from fusedact.ir.backward import EpilogueBackward, Named, summed, walk_back
from fusedact.ir.layout import Layout
from fusedact.ir.sequence import Values
from fusedact.ops.base import Backward, broadcasts, check_slope
from fusedact.policy.options import STATE
from fusedact.policy.plan import tolerate
from fusedact.policy.routing import route_pass
from fusedact.triton_kernels.common.launch import KernelFailure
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
    try:
        return _backward(activation, name, target, tuple(saved), STATE.epoch)(saved, {RESULT: dy})[name]
    except KernelFailure as failure:
        tolerate(failure, forced=STATE.route == "triton" or dy.is_cpu)
        return None


@lru_cache(1024)
def _backward(activation: Activation, name: str, target: Layout, saved: tuple[str, ...], epoch: int) -> Backward:
    return EpilogueBackward(_EPILOGUE.select(activation, [name, *saved]), {name: target}, reads=saved).rendered(
        plan_pointwise
    )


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
