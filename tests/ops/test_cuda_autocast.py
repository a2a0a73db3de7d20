"""Under CUDA's autocast, each op has the dtype of the PyTorch code that it stands for."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import fusedact
from fusedact.activations import TABLE
from tests.support.fake_cuda import fake_cuda_autocast

DTYPES = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def cuda():
    with fake_cuda_autocast(), torch.no_grad():
        yield


def cube(rank, dtype=torch.float32):
    return torch.randn([4] * rank, dtype=dtype)


def convolution(name, axes):
    return getattr(F, name), axes + 2, lambda dtype: (torch.randn(4, 4, *[1] * axes, dtype=dtype), cube(1, dtype))


# Each op's counterpart in PyTorch, the rank of its input and its result, and its other arguments in a given dtype.
OPS = {
    "linear": (F.linear, 2, lambda dtype: (cube(2, dtype), cube(1, dtype))),
    "matmul": (torch.matmul, 2, lambda dtype: (cube(2, dtype),)),
    **{f"conv{axes}d": convolution(f"conv{axes}d", axes) for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": convolution(f"conv_transpose{axes}d", axes) for axes in (1, 2, 3)},
    "batch_norm": (F.batch_norm, 4, lambda dtype: (None, None, cube(1), cube(1), True)),
    "group_norm": (F.group_norm, 4, lambda dtype: (2, cube(1, dtype), cube(1, dtype))),
}


def activate(name, z, slope):
    if name == "prelu":  # unlike F.prelu under autocast, the ops keep a float32 residual stream in float32
        return torch.where(z > 0, z, z * slope.to(z.dtype))
    return TABLE[name].reference(z, *fusedact.activation(name).values)


@pytest.mark.parametrize("activation", ["relu", "softplus", "prelu"])
@pytest.mark.parametrize("name", OPS)
def test_layers_and_norms(name, activation):
    plain, rank, others = OPS[name]
    slope = cube(1) if activation == "prelu" else None
    for dtype, weight_dtype, residual_dtype in itertools.product(DTYPES, DTYPES, [None, *DTYPES]):
        arguments = cube(rank, dtype), *others(weight_dtype)
        residual = residual_dtype and cube(rank, residual_dtype)
        z = plain(*arguments) if residual is None else plain(*arguments) + residual
        actual = getattr(fusedact, name)(*arguments, activation=activation, prelu_weight=slope, residual=residual)
        assert actual.dtype == activate(activation, z, slope).dtype, (dtype, weight_dtype, residual_dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TABLE)
def test_each_activation(name, dtype):
    x, weight, slope = cube(2, dtype), cube(2), cube(1) if name == "prelu" else None
    expected = activate(name, F.linear(x, weight), slope)
    assert fusedact.linear(x, weight, activation=name, prelu_weight=slope).dtype == expected.dtype
    expected = activate(name, x + x[0], slope)
    assert fusedact.bias_activation(x, x[0], activation=name, prelu_weight=slope).dtype == expected.dtype


@pytest.mark.parametrize("activation", ["silu", "relu_squared"])
@pytest.mark.parametrize("residual_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks(dtype, residual_dtype, activation):
    x, weight, residual = cube(2, dtype), cube(2), cube(2, residual_dtype)
    expected = F.linear(activate(activation, F.linear(x, weight), None), weight) + residual
    assert fusedact.mlp(x, weight, None, weight, None, activation=activation, residual=residual).dtype == expected.dtype
    assert fusedact.gated_mlp(x, *[weight] * 3, activation=activation, residual=residual).dtype == expected.dtype
    assert fusedact.gated_activation(x, x, activation=activation).dtype == (activate(activation, x, None) * x).dtype


@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, repeat=3)), ids=str)
def test_lora_and_the_loss(dtypes):
    x, weight, adapter = (cube(2, dtype) for dtype in dtypes)
    expected = F.linear(x, weight) + F.linear(F.linear(x, adapter), adapter) * 2.0
    assert fusedact.lora_linear(x, weight, None, adapter, adapter, scaling=2.0).dtype == expected.dtype
    target = torch.zeros(4, dtype=torch.int64)
    assert fusedact.linear_cross_entropy(x, weight, target).dtype == F.cross_entropy(F.linear(x, weight), target).dtype
