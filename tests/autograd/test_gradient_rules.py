import pytest
import torch

import fusedact
from fusedact.activations import resolve
from tests.support.harness import DOMAINS, UNPARAMETERISED, epilogue

NEEDS_INPUT = ["silu", "mish", "gelu", "gelu_tanh", "quick_gelu", "hardswish", "abs", "square", "sin", "cos", "cosh"]


@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_dy_activation(fused, name):
    centre, spread = DOMAINS.get(name, (0.0, 0.8))
    z, dy = (centre + spread * fused.randn(6, 7)).requires_grad_(), fused.randn(6, 7)
    y = epilogue(z, activation=name)
    (expected,) = torch.autograd.grad(y, z, dy)
    y, z = y.detach(), z.detach()
    torch.testing.assert_close(fusedact.get_fused_dy_activation(dy, y, name, preactivation=z), expected)
    assert fused.launches == ["pointwise_kernel"] * (fused.has_kernels and name != "linear")
    if name in NEEDS_INPUT:
        with pytest.raises(ValueError, match=f"Cannot compute gradient for fused activation {name}"):
            fusedact.get_fused_dy_activation(dy, y, name)
    else:
        torch.testing.assert_close(fusedact.get_fused_dy_activation(dy, y, name), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("activation", [None, "linear"])
def test_linear_returns_dy_itself(activation):
    dy = torch.ones(3)
    assert fusedact.get_fused_dy_activation(dy, torch.ones(3), activation) is dy


def test_a_slope_that_hides_the_sign_needs_the_preactivation(fused):
    z, slope = fused.tensor([-2, 3]), fused.tensor([-0.5])
    dy, y = torch.ones_like(z), fused.tensor([1, 3])
    for activation, weight in (("prelu", slope), (resolve(torch.nn.LeakyReLU(-0.5)), None)):
        dz = fusedact.get_fused_dy_activation(dy, y, activation, preactivation=z, prelu_weight=weight)
        assert dz.tolist() == [-0.5, 1]
        with pytest.raises(ValueError, match="Cannot compute gradient"):
            fusedact.get_fused_dy_activation(dy, y, activation, prelu_weight=weight)


def test_rounded_bounds_from_the_output(fused):
    y = fused.tensor([0.7, -0.7, 0.5], torch.bfloat16)
    assert fusedact.get_fused_dy_activation(torch.ones_like(y), y, torch.nn.Hardtanh(-0.7, 0.7)).tolist() == [0, 0, 1]


@pytest.mark.parametrize("shape", [(), (1,), (70,), (5, 1), (3, 1, 1), (3, 1, 70), (5, 70), (3, 5, 70)], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_bias_gradient(fused, shape, order):
    dz = fused.randn(3, 5, 70).permute(order).contiguous().permute([order.index(dim) for dim in range(3)])
    got = fusedact.get_fused_bias_gradient(fused.randn(*shape), dz)
    torch.testing.assert_close(got, dz.double().sum_to_size(shape).float(), rtol=1e-5, atol=1e-4)
    assert fused.launches == ["pointwise_kernel"] * (fused.has_kernels and shape != dz.shape)


def test_the_rules_are_differentiable():
    z, dy = torch.randn(5, dtype=torch.float64, requires_grad=True), torch.randn(5, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda z: fusedact.get_fused_dy_activation(dy, z.tanh(), "tanh"), z)


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"dy \(2,\) and y \(3,\) must have the same shape"):
        fusedact.get_fused_dy_activation(torch.ones(2), torch.ones(3), "relu")
    with pytest.raises(ValueError, match=r"bias of shape \(2,\) does not broadcast .* \(2, 3\)"):
        fusedact.get_fused_bias_gradient(torch.ones(2), torch.ones(2, 3))
    with pytest.raises(TypeError, match="y must be a tensor"):
        fusedact.get_fused_dy_activation(torch.ones(2), None, "relu")


@pytest.mark.parametrize(("shape", "programs"), [((1500, 24), 1024), ((1500, 200), 30), ((40, 3, 50), 1024)], ids=str)
def test_a_bias_gradient_from_many_partial_sums(triton, shape, programs, monkeypatch):
    monkeypatch.setattr("fusedact.triton_kernels.common.tiling.SUMMING_PROGRAMS", programs)
    monkeypatch.setattr(torch.Tensor, "sum_to_size", None)
    dz = triton.randn(*shape)
    expected = dz.double().sum([0, *range(2, dz.dim())], keepdim=True)[0].float()
    torch.testing.assert_close(fusedact.get_fused_bias_gradient(expected, dz), expected, rtol=1e-5, atol=1e-4)
