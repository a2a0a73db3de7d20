"""A head and its cross-entropy."""

from __future__ import annotations

from torch import Tensor

from fusedact.activations import ActivationLike
from fusedact.dispatch import dispatch
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import Factor
from fusedact.ops.loss import REDUCTIONS, CrossEntropy, LinearCrossEntropy, Loss


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: Factor = None,
    activation: ActivationLike = None,
    output_scale: Factor = None,
) -> Tensor:
    """`F.cross_entropy` of a linear head's logits, of which only one chunk of rows is in memory at a time.

        logits = output_scale * activation(scale * (input @ weight.T) + bias)

    A soft cap is `scale=1 / cap, activation="tanh", output_scale=cap`. The loss is that of `logits.float()`.

    Args:
        input: `(..., features)`.
        weight: `(classes, features)`, of the input's dtype.
        target: `(...)`, in int64. Each label is a class or `ignore_index`.
        bias: One value, or one for each class. It has the input's dtype or is float32.
        ignore_index: The label of the rows that do not count.
        reduction: "mean" over the rows that count, "sum", or "none".
        label_smoothing: The share of the target that is spread over all classes, from 0 to 1.
        scale: A number, or a tensor like `bias`.
        activation: None, a name such as "tanh", an `Activation`, or an elementwise module or function.
        output_scale: Like `scale`, after the activation.

    Returns:
        A float32 scalar, or with "none" a tensor of the target's shape. A float64 input gives float64.

    Raises:
        ValueError: The shapes or the devices do not fit, or a setting is not one of those above.
        TypeError: An argument has the wrong type or dtype.
        IndexError: A label is out of bounds. On a GPU that is a device-side assertion, as in PyTorch.
        RuntimeError: A route that `options` forces cannot run the call.

    Example:
        >>> x, weight, target = torch.randn(4, 16), torch.randn(100, 16), torch.tensor([3, 99, -100, 0])
        >>> loss = fusedact.linear_cross_entropy(x, weight, target)
        >>> torch.allclose(loss, torch.nn.functional.cross_entropy(x @ weight.T, target))
        True
    """
    op = _op(LinearCrossEntropy, ignore_index, reduction, label_smoothing)
    return dispatch(op, activation, (input, weight, target, bias, scale, output_scale))


def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """The same loss for logits of `(..., classes)` that are in memory. Backward reads them, and no copy of them."""
    return dispatch(_op(CrossEntropy, ignore_index, reduction, label_smoothing), None, (logits, target))


def _op(family: type[Loss], ignore_index: int, reduction: str, label_smoothing: float) -> Loss:
    if not isinstance(ignore_index, int) or isinstance(ignore_index, bool):
        raise ArgumentTypeError(f"{family.name}: ignore_index must be an integer, got {ignore_index!r}")
    if reduction not in REDUCTIONS:
        raise ArgumentValueError(f"{family.name}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not isinstance(label_smoothing, (int, float)):
        raise ArgumentTypeError(f"{family.name}: label_smoothing must be a number, got {label_smoothing!r}")
    if not 0 <= label_smoothing <= 1:
        raise ArgumentValueError(f"{family.name}: label_smoothing must be from 0 to 1, got {label_smoothing}")
    return family(ignore_index, reduction, float(label_smoothing))
