"""A layer that is written as docs/architecture.md says, and that no back end knows."""

import torch
import torch.nn.functional as F

from fusedact.dispatch import dispatch
from fusedact.ops.layer import Layer, each_gradient


class Reversed(Layer):
    """`linear` of the input's features in reverse."""

    name = "reversed"

    def product_shape(self, input, weight):
        return input[0], weight[0]

    def product(self, input, weight):
        return lambda input, weight, bias: F.linear(input.flip(1), weight, bias)

    def channels(self, input, weight):
        return weight.shape[0]

    def factor_gradients(self, problem):
        return each_gradient(lambda dz, weight: (dz @ weight).flip(1), lambda dz, input: dz.mT @ input.flip(1))

    def arithmetic(self, problem):
        return "matmul", problem.operands["input"].shape[1]


def test_it_runs_as_pytorchs_product_and_our_passes(fused):
    op = Reversed()
    x, weight, bias = leaves = [fused.randn(*shape, grad=True) for shape in ((5, 8), (8, 8), (8,))]
    with fused.on_route():
        y = dispatch(op, "silu", op.arrange(input=x, weight=weight, bias=bias))
    expected, dy = F.silu(F.linear(x.flip(1), weight, bias)), fused.randn(5, 8)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(expected, leaves, dy))
    assert ("pointwise_kernel" in fused.launches) == fused.has_kernels
