"""The activations as compiled. The interpreter runs PyTorch's functions in the place of libdevice's."""

import math

import pytest
import torch

import fusedact
from tests.support.harness import DTYPES, UNPARAMETERISED
from tests.support.ptx import executed_for

pytestmark = pytest.mark.usefixtures("executor")


def value_and_slope(name, x, route):
    x = x.clone().requires_grad_()
    with fusedact.options(route=route):
        y = fusedact.apply_activation(x, name)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def compiled(name, x):
    with executed_for("sm_90") as launches:
        results = value_and_slope(name, x, "triton")
    assert launches
    return results


def every_value(dtype):
    """For float32, those of every other bfloat16, and a fine grid."""
    bits = torch.arange(-(2**15), 2**15).short()
    if dtype != torch.float32:
        return bits.view(dtype)
    return torch.cat([bits.view(torch.bfloat16)[::2].float(), torch.linspace(-20, 20, 2**15)])


@pytest.mark.parametrize(
    ("name", "dtype", "x", "value", "slope"),
    [
        ("floor", torch.float32, -1e-40, -1, 0),
        ("ceil", torch.float32, 1e-40, 1, 0),
        ("rsqrt", torch.float32, 2**-130, 2**65, -math.inf),
        ("selu", torch.bfloat16, -2, -1.5234, 0.2383),
        ("acosh", torch.float32, -1, math.nan, math.inf),
        ("quick_gelu", torch.float32, 2e38, 2e38, 1),
        ("quick_gelu", torch.bfloat16, -(2**127 * 1.5), 0, 0),
        ("quick_gelu", torch.float16, 60000, 60000, 1),
    ],
    ids=str,
)
def test_at_an_edge(name, dtype, x, value, slope):
    x = torch.tensor([x], dtype=dtype)
    for results in compiled(name, x), value_and_slope(name, x, "library"):
        assert [result.item() for result in results] == pytest.approx([value, slope], rel=2e-4, nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", UNPARAMETERISED)
def test_on_every_value(name, dtype):
    """An element is right if it is near float64's result, or near PyTorch's in the same dtype."""
    x = every_value(dtype)
    exact, eager = value_and_slope(name, x.double(), "unfused"), value_and_slope(name, x, "unfused")
    limits = {"rtol": max(2 * torch.finfo(dtype).eps, 2e-6), "atol": 2e-6 if dtype == torch.float32 else 1e-5}
    for what, got, *references in zip(("value", "slope"), compiled(name, x), exact, eager):
        near = [got.double().isclose(each.to(dtype).double(), **limits, equal_nan=True) for each in references]
        wrong = ~(near[0] | near[1])
        if what == "slope":
            wrong &= x.isfinite()  # elsewhere PyTorch's own kernels disagree
        assert not wrong.any(), f"the {what} at {x[wrong]} is {got[wrong]}, and not {references[0][wrong]}"
