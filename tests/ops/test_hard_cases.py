"""Faults that fused-kernel libraries are known for, each cut down to a small input."""

import math

import pytest
import torch

import fusedact

nan, inf = math.nan, math.inf


def every_op(world, z, dtype=torch.float32):
    """Functions of an activation that have `z` as their pre-activation, one for each kernel, and the leaf for `z`."""
    leaf = world.tensor(z, dtype, grad=True)
    one, image = world.tensor([[1]], dtype), leaf.view(1, 1, 1, -1)
    pair = image.expand(1, 2, 1, -1)
    return leaf, [
        lambda **a: fusedact.apply_activation(leaf, **a),
        lambda **a: fusedact.linear(leaf[:, None], one, **a)[:, 0],
        lambda **a: fusedact.conv2d(image, one.view(1, 1, 1, 1), padding=(1, 0), **a)[0, 0, 1],
        lambda **a: fusedact.depthwise_conv2d(pair, one.expand(2, 1, 1, 1), **a)[0, 0, 0],
    ]


def expect(got, values, **tolerance):
    torch.testing.assert_close(got.cpu().float(), torch.tensor(values).float(), equal_nan=True, **tolerance)


def test_strided_gradient(world):
    x, weight, bias = (world.tensor(data, grad=True) for data in ([[1, 2], [3, 4]], [[1, 0], [0, -1]], [0, 3]))
    fusedact.linear(x, weight, bias, activation="relu").sum().backward()
    assert (x.grad.tolist(), weight.grad.tolist(), bias.grad.tolist()) == ([[1, -1], [1, 0]], [[4, 6], [1, 2]], [2, 1])


def test_unaligned_view(world):
    arguments = {"input": torch.randn(8, 65).half()[:, 1:], "weight": torch.randn(7, 64).half(), "activation": "relu"}
    world.check("linear", arguments, kernels=["matmul_pointer", "pointwise_kernel"])


def test_a_plan_is_not_reused_at_another_alignment(triton):
    storage, weight = torch.randn(256 * 64 + 1).half(), torch.randn(128, 64).half()
    for offset in (0, 1):
        triton.check("linear", {"input": storage[offset : offset + 256 * 64].view(256, 64), "weight": weight})
    assert triton.launches == ["matmul_pointer"]


def test_empty(world):
    weight, bias = world.randn(3, 4, grad=True), world.randn(3, grad=True)
    y = fusedact.linear(world.randn(0, 4), weight, bias, activation="gelu")
    y.sum().backward()
    assert y.shape == (0, 3) and weight.grad.tolist() == [[0] * 4] * 3 and bias.grad.tolist() == [0] * 3

    bias = world.tensor([1, -1], grad=True)
    y = fusedact.linear(world.randn(3, 0), world.randn(2, 0, grad=True), bias, activation="relu")
    y.sum().backward()
    assert y.tolist() == [[1, 0]] * 3 and bias.grad.tolist() == [3, 0]

    for groups in (1, 2):
        weight = world.randn(4, 2 // groups, 3, 2, grad=True)
        y = fusedact.conv2d(world.randn(0, 2, 5, 6), weight, groups=groups, activation="relu")
        y.sum().backward()
        assert y.shape == (0, 4, 3, 5) and not weight.grad.any()


def test_nan_and_infinity(world):
    for call in every_op(world, [nan, inf, -inf, 0])[1]:
        expect(call(activation="relu"), [nan, inf, 0, 0])
    z, calls = every_op(world, [-1, 1])
    for call in calls:
        expect(torch.autograd.grad(call(activation="relu"), z, world.tensor([inf, 2]))[0], [0, 2])


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "hardtanh", "hardsigmoid", "hardswish", "gelu", "silu", "sigmoid", "tanh", "leaky_relu"]
)
def test_vendor_epilogues_treat_nan_and_infinity_as_eager(fused, name):
    bias = fused.tensor([nan, inf, -inf, 100, -100, 0, 1e30, -1e30] * 32)
    x, weight = fused.randn(256, 128), torch.zeros(256, 128, device=fused.device)
    image = x.view(1, 16, 16, 128).permute(0, 3, 1, 2)
    # PyTorch's own kernels disagree at the infinities, so there the plain formula in float64 is just as right.
    with fusedact.options(route="unfused"):
        eager, exact = fusedact.apply_activation(bias, name), fusedact.apply_activation(bias.double(), name).float()
    for y in (
        fusedact.linear(x, weight, bias, activation=name)[0],
        fusedact.conv2d(image, weight[..., None, None], bias, activation=name)[0, :, 0, 0],
    ):
        assert (y.isclose(eager, equal_nan=True) | y.isclose(exact, equal_nan=True)).all(), y[:8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_overflow(world, dtype):
    z, calls = every_op(world, [11, 100, -100], dtype)
    for call in calls:
        y = call(activation="gelu_tanh")
        expect(y, [11, 100, 0])
        expect(torch.autograd.grad(y.sum(), z)[0], [1, 1, 0])
        assert call(activation="softplus")[1] == 100


def test_two_gelus(world):
    for call in every_op(world, [-2.7])[1]:
        expect(call(activation="gelu"), [-0.009361], rtol=0, atol=1e-6)
        expect(call(activation="gelu_tanh"), [-0.008888], rtol=0, atol=1e-6)


@pytest.mark.parametrize("slope", [-0.5, 0, 2])
def test_any_prelu_slope(world, slope):
    z, calls = every_op(world, [-2, 3])
    for call in calls:
        weight = world.tensor([slope], grad=True)
        y = call(activation="prelu", prelu_weight=weight)
        dz, d_weight = torch.autograd.grad(y.sum(), [z, weight])
        assert (y.tolist(), dz.tolist(), d_weight.tolist()) == ([-2 * slope, 3], [slope, 1], [-2])


def test_no_silent_tf32(world):
    x, ones = world.tensor(torch.full((16, 16), 1 + 2**-12)), world.tensor(torch.ones(16, 16))
    assert fusedact.matmul(x, ones).unique().tolist() == [16.00390625]
    assert fusedact.conv2d(x.view(1, 16, 1, 16), ones.view(16, 16, 1, 1)).unique().tolist() == [16.00390625]


def test_long_sums(world):
    def bias_gradient(dy):
        bias = world.tensor([1] * 8, torch.bfloat16, grad=True)
        y = fusedact.bias_activation(world.tensor(torch.ones(4096, 8), torch.bfloat16), bias, activation="relu")
        return torch.autograd.grad(y, bias, dy.to(y))[0]

    assert bias_gradient(torch.ones(4096, 8)).tolist() == [4096] * 8
    dy = torch.randn(4096, 8)
    assert torch.equal(bias_gradient(dy), bias_gradient(dy))


def test_broadcast_operands(world):
    b, bias = world.tensor(torch.ones(3, 4), grad=True), world.tensor(torch.zeros(2, 1), grad=True)
    fusedact.matmul(world.tensor(torch.ones(2, 2, 3)), b, bias, activation="relu").sum().backward()
    assert b.grad.unique().tolist() == [4] and bias.grad.tolist() == [[8], [8]]


def test_rounded_bounds(world):
    z, calls = every_op(world, [5], torch.bfloat16)
    for call in calls:
        assert torch.autograd.grad(call(activation=torch.nn.Hardtanh(-0.7, 0.7)).sum(), z)[0].item() == 0


def test_offsets_past_32_bits_in_an_input(triton):
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=triton.device)  # all but three rows stay untouched
    x = storage.as_strided((3, 16), (2**30 + 8, 1)).copy_(torch.randn(3, 16))
    weight, dense = triton.randn(5, 16, dtype=torch.float16), x.contiguous()
    assert torch.equal(fusedact.linear(x, weight), fusedact.linear(dense, weight))
    assert torch.equal(fusedact.apply_activation(x, "relu"), dense.relu())
    for filters, groups in ((weight.view(5, 1, 2, 8), 1), (weight[:3].view(3, 1, 2, 8), 3)):
        images = [t.view(3, 1, 2, 8) if groups == 1 else t.view(1, 3, 2, 8) for t in (x, dense)]
        assert torch.equal(*(fusedact.conv2d(image, filters, groups=groups) for image in images))
