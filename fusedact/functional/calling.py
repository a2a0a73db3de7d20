"""The step that all layers' functions share: an nn.PReLU module gives its weight to the call."""

from __future__ import annotations

from torch import Tensor, nn

from fusedact.activations import ActivationLike
from fusedact.dispatch import dispatch
from fusedact.errors import ArgumentValueError
from fusedact.ir import Factor
from fusedact.ops.channels import ChannelOp


def call_layer(
    op: ChannelOp, activation: ActivationLike, operands: tuple[Factor, ...], numbers: tuple[float, ...] = ()
) -> Tensor:
    if type(activation) is nn.PReLU:
        named = op.named(operands)
        if "prelu_weight" in named:
            raise ArgumentValueError("An nn.PReLU module brings its own weight, so prelu_weight must be None")
        shapes = [tuple(factor.shape) for factor in map(named.get, op.factors) if isinstance(factor, Tensor)]
        if len(shapes) == len(op.factors):
            slope = on_dimension_1(activation.weight, len(op.product_shape(*shapes)))
            operands = op.arrange(**named, prelu_weight=slope)
    return dispatch(op, activation, operands, numbers)


def on_dimension_1(slope: Tensor, rank: int) -> Tensor:
    """An nn.PReLU's weight, shaped to broadcast against a tensor of this rank."""
    if slope.numel() == 1:
        return slope.reshape(())
    if rank < 2:
        raise ArgumentValueError(
            f"An nn.PReLU with {slope.numel()} slopes works on dimension 1, which a {rank}-D tensor lacks"
        )
    return slope.reshape(-1, *[1] * (rank - 2))
