import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from fusedact.activations import TABLE, resolve
from tests.support.harness import DOMAINS, DTYPES, UNPARAMETERISED, saved_tensors

SPELLED_OUT = {
    "linear": lambda x: x * 1,
    "leakyrelu": lambda x: F.leaky_relu(x, 0.2),
    "relu_squared": lambda x: F.relu(x) ** 2,
    "clamp": lambda x: x * 1,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "step": lambda x: (x > 0).to(x.dtype),
}
WITH_PARAMETERS = [
    ("leaky_relu", {"negative_slope": -0.5}),
    ("leaky_relu", {"negative_slope": 0.0}),
    ("leakyrelu", {"alpha": 2.0}),
    ("elu", {"alpha": 0.5}),
    ("elu", {"alpha": 0.0}),
    ("elu", {"alpha": -0.5}),
    ("celu", {"alpha": 2.0}),
    ("clamp", {"min": -0.5}),
    ("hardtanh", {"min_val": -2, "max_val": 3}),
    ("softplus", {"beta": 2, "threshold": 3}),
    ("step", {"alpha": 0.25}),
]
ALL = [fusedact.activation(name) for name in UNPARAMETERISED]
ALL += [fusedact.activation(name, **params) for name, params in WITH_PARAMETERS]
FROM_OUTPUT = [
    "relu",
    "relu6",
    "elu",
    "selu",
    "leaky_relu",
    "leakyrelu",
    "sigmoid",
    "tanh",
    "exp",
    "expm1",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "tan",
]


def inside_domain(activation, *shape):
    centre, spread = DOMAINS.get(activation.name, (0.0, 2.0))
    return centre + spread * torch.randn(shape)


def value_and_slope(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_a_name_means_what_it_does_in_pytorch(name):
    x = inside_domain(resolve(name), 200).double()
    expected = SPELLED_OUT.get(name) or getattr(F, name, None) or getattr(torch, name)
    torch.testing.assert_close(fusedact.apply_activation(x, name), expected(x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ALL, ids=str)
def test_values_and_gradients(fused, activation, dtype):
    kernels = ["pointwise_kernel"] * (1 if activation.name == "linear" else 2)
    x = inside_domain(activation, 16, 130).to(dtype)
    fused.check("apply_activation", {"x": x, "activation": activation}, kernels=kernels)


@pytest.mark.parametrize("activation", ALL, ids=str)
def test_as_the_epilogue_of_a_layer(fused, activation):
    centre, spread = DOMAINS.get(activation.name, (0.0, 1.0))
    x, weight, bias = torch.randn(9, 16), torch.randn(12, 16) * spread / 4, torch.full((12,), centre)
    fused.check("linear", {"input": x, "weight": weight, "bias": bias, "activation": activation})


@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_large_and_tiny_arguments(triton, name):
    magnitudes = torch.tensor([1e-30, 1e-12, 1e-6, 1e-3, 0.3, 0.999, 1.001, 5.5, 15.0, 30.0, 80.0, 1e4, 1e12, 1e30])
    x = torch.cat([magnitudes, -magnitudes])
    y, slope = value_and_slope(lambda x: fusedact.apply_activation(x, name), triton.tensor(x))
    # In float64, PyTorch's own GELUs cancel to zero in the lower tail.
    exact = {
        "gelu": lambda x: x * torch.special.erfc(-x / math.sqrt(2)) / 2,
        "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    }.get(name, lambda x: fusedact.activations.TABLE[name].reference(x, *resolve(name).values))
    exact_y, exact_slope = value_and_slope(exact, x.double())
    torch.testing.assert_close(y.cpu(), exact_y.float(), rtol=2e-5, atol=1e-37, equal_nan=True)
    defined = exact_y.float().isfinite()
    torch.testing.assert_close(slope.cpu()[defined], exact_slope.float()[defined], rtol=2e-5, atol=2e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_nan_stays_nan(fused, name, dtype):
    y = fusedact.apply_activation(fused.tensor([math.nan] * 3, dtype), name)
    assert y.isnan().all() if name not in ("sign", "step") else not y.any()


@pytest.mark.parametrize(("name", "atol"), [("gelu", 3e-6), ("gelu_tanh", 1e-6)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_16_bit_gelus_are_the_exact_ones_rounded_for_every_finite_input(triton, name, atol, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = x[x.isfinite()]
    y, slope = value_and_slope(lambda x: fusedact.apply_activation(x, name), triton.tensor(x, dtype))
    for got, exact in zip((y, slope), value_and_slope(resolve(name).definition.reference, x.double())):
        torch.testing.assert_close(got.cpu().double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=atol)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_the_16_bit_gelus_follow_their_formula_at_infinity(triton, name):
    x = triton.tensor([math.inf, -math.inf, math.nan], torch.bfloat16)
    y, slope = value_and_slope(lambda x: fusedact.apply_activation(x, name), x)
    assert y[0] == math.inf and y[1:].isnan().all() and slope.isnan().all()


@pytest.mark.parametrize(
    ("activation", "x", "slope"),
    [
        ("relu", [0], [0]),
        ("relu6", [0, 6], [0, 0]),
        ("abs", [0], [0]),
        (fusedact.activation("clamp", min=-1, max=2), [-1, 2], [0, 0]),
        (nn.LeakyReLU(0.25), [0], [0.25]),
    ],
    ids=str,
)
def test_kinks(world, activation, x, slope):
    assert value_and_slope(lambda x: fusedact.apply_activation(x, activation), world.tensor(x))[1].tolist() == slope


def test_round_goes_to_even(world):
    assert fusedact.apply_activation(world.tensor([0.5, 1.5, 2.5, -0.5]), "round").tolist() == [0, 2, 2, 0]


@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_what_is_saved(fused, name):
    x, weight = fused.randn(5, 3), fused.randn(7, 3, grad=True)
    saved, y = saved_tensors(lambda: fusedact.linear(x, weight, activation=name))
    is_output = [tensor.data_ptr() == y.data_ptr() for tensor in saved if tensor.shape == y.shape]
    constant_slope = name in ("linear", "neg", "ceil", "floor", "round", "sign", "step")
    may_be_edited = name in ("relu6", "leaky_relu", "leakyrelu", "elu", "selu")  # PyTorch keeps the input of these
    assert is_output == ([] if constant_slope else [name in FROM_OUTPUT and not may_be_edited])


@pytest.mark.parametrize("activation", ALL, ids=str)
def test_second_derivatives(activation):
    def curvature(route):
        with fusedact.options(route=route):
            y = fusedact.bias_activation(x, bias, activation=activation)
        (slope,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
        return torch.autograd.grad((slope * x).sum(), [x, bias], materialize_grads=True)

    x, bias = inside_domain(activation, 4, 9).requires_grad_(), torch.zeros(9, requires_grad=True)
    if activation.name == "hardsigmoid":  # PyTorch cannot differentiate it twice
        y = (x + bias + 3).clamp(0, 6) / 6
        expected = torch.autograd.grad(
            (torch.autograd.grad((y * y).sum(), x, create_graph=True)[0] * x).sum(), [x, bias]
        )
    else:
        expected = curvature("unfused")
    torch.testing.assert_close(curvature("library"), expected, rtol=1e-4, atol=1e-4)


MODULES = [nn.LeakyReLU(0.2), nn.ELU(0.5), nn.Hardtanh(-2, 3), nn.GELU("tanh"), nn.Softplus(2, 3), nn.CELU(0.3)]
MODULES += [nn.PReLU(5, init=-0.3), *(definition.module() for definition in TABLE.values() if definition.module)]


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_modules(module):
    x, weight = torch.randn(2, 5, 8), torch.randn(6, 8)
    with fusedact.options(route="library"):
        torch.testing.assert_close(fusedact.linear(x, weight, activation=module), module(F.linear(x, weight)))


def test_the_two_spellings_of_leaky_relu():
    x = torch.tensor([-1.0])
    assert fusedact.apply_activation(x, "leaky_relu").item() == pytest.approx(-0.01)
    assert fusedact.apply_activation(x, "leakyrelu").item() == pytest.approx(-0.2)
    assert fusedact.apply_activation(x, "leakyrelu", leakyrelu_alpha=0.5).item() == -0.5


def test_bool_and_integer_inputs():
    for name in ("relu", "relu6"):
        y = fusedact.apply_activation(torch.tensor([True, False]), name)
        assert (y.dtype, y.tolist()) == (torch.int32, [1, 0])
    torch.testing.assert_close(fusedact.apply_activation(torch.tensor([1]), "erf"), torch.tensor([math.erf(1)]))


def test_an_activation_is_a_value():
    elu = fusedact.activation("elu", alpha=-2)
    assert pickle.loads(pickle.dumps(elu)) == elu != fusedact.activation("elu")
    assert (elu.name, elu.params, elu.saves) == ("elu", {"alpha": -2.0}, "input")


@pytest.mark.parametrize(
    ("name", "params", "error", "message"),
    [
        ("gleu", {}, ValueError, "Unknown fused activation 'gleu'.*gelu"),
        ("ReLU", {}, ValueError, "Unknown fused activation 'ReLU'.*relu"),
        ("relu", {"alpha": 1}, ValueError, "no parameter 'alpha'"),
        ("elu", {"alpha": "1"}, TypeError, "must be a number"),
        ("elu", {"alpha": math.nan}, ValueError, "NaN"),
        ("celu", {"alpha": 0}, ValueError, "must not be 0"),
        ("clamp", {"min": 2, "max": 1}, ValueError, r"\(2.0\) must not exceed .* \(1.0\)"),
        (3, {}, TypeError, "must be a string"),
    ],
)
def test_bad_activations(name, params, error, message):
    with pytest.raises(error, match=message):
        fusedact.activation(name, **params)


def test_clamp_with_bounds_that_the_dtype_cannot_hold(world):
    x = world.tensor([-2, 3], torch.float16, grad=True)
    y = fusedact.apply_activation(x, fusedact.activation("clamp", min=0, max=1e5))
    assert y.tolist() == [0, 3] and torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 1]
    with fusedact.options(route="auto"):
        assert fusedact.apply_activation(torch.tensor([-2, 3]), fusedact.activation("clamp", min=0)).tolist() == [0, 3]
