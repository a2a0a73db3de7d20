"""RMSNorm that is spelled as arithmetic."""

import pytest
import torch
from torch import nn

import fusedact
from tests.rewrite.compare import assert_same, net, on_routes, patterns, twins
from tests.rewrite.freeze.models import operators

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")


def normalized(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)


def with_pow(x):
    return x * torch.pow(x.pow(2).mean(-1, keepdim=True) + 1e-3, -0.5)


def t5(x, weight):
    variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
    return weight * (x * torch.rsqrt(variance + 1e-3)).to(weight.dtype)


SPELLINGS = {
    "llama": lambda x, weight: weight * normalized(x.to(torch.float32)).to(x.dtype),
    "gemma": lambda x, weight: (normalized(x.float()) * (1.0 + weight.float())).type_as(x),
    "gpt-oss": lambda x, weight: (weight * normalized(x.float())).to(x.dtype),
    "t5": t5,
    "division": lambda x, weight: x / ((x * x).mean(dim=-1, keepdim=True) + 1e-3).sqrt() * weight,
    "gemma 3n": lambda x, weight: (with_pow(x.float()) * weight.float()).type_as(x),
    "half power": lambda x, weight: x / (x.square().mean(-1, keepdim=True) + 1e-3) ** 0.5 * weight,
    "no weight": lambda x, weight: normalized(x.float()).type_as(x),
}


def norm(function, shape=(64,)):
    return net(lambda self, x: function(x, self.weight), weight=nn.Parameter(torch.randn(shape)))


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    fused, plain = twins(norm(SPELLINGS[name]))
    assert patterns(fused) == ["rms_norm"]
    assert assert_same(fused, plain, torch.randn(3, 5, 64) / 10) == ["rms_norm"]


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_error_is_no_larger_than_the_originals(name, weight_dtype):
    fused, plain = twins(norm(SPELLINGS[name]).to(weight_dtype))
    x = torch.randn(200, 64).bfloat16()
    weight = {"gemma": 1 + plain.weight.double(), "no weight": 1}.get(name, plain.weight.double())
    exact = normalized(x.double()) * weight
    with fusedact.record() as calls:
        actual, expected = fused(x), plain(x)
    assert [call.route for call in calls] == ["library"]
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() <= (expected - exact).norm() + 1e-7 * exact.norm()  # float32's own rounding


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: w * x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-3),
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1) + 1e-3)),
        lambda x, w: w * (x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-3)),
        lambda x, w: w * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-3) ** 0.5),
        lambda x, w: w * (x / (x.pow(2).mean(-1, keepdim=True) + 1e-3) ** -0.5),
        lambda x, w: w * (x * 0.5 ** (x.pow(2).mean(-1, keepdim=True) + 1e-3)),
        lambda x, w: w * (x.flip(0) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)),
        lambda x, w: w * (torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) / x),
        lambda x, w: w * x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)),
        lambda x, w: w * normalized(x).to(torch.int8),
        lambda x, w: w[:, None] * normalized(x),
        lambda x, w: w * normalized(x.double()),
    ],
)
@torch.no_grad()
def test_near_misses_keep_their_meaning(function):
    assert assert_same(*twins(norm(function)), torch.randn(64, 64)) == []


def test_a_norm_without_parameters_under_a_parent_that_cannot_be_traced():
    def forward(self, x):
        with torch.enable_grad():
            return self.norm(x)

    model = net(forward, norm=net(lambda self, x: with_pow(x.float()).type_as(x)))
    assert assert_same(*twins(model), torch.randn(5, 64)) == ["rms_norm"]


def test_transposed_heads_keep_their_strides():
    fused, plain = twins(norm(SPELLINGS["llama"]))
    x = torch.randn(2, 5, 3, 64).transpose(1, 2)
    assert assert_same(fused, plain, x) == ["rms_norm"]
    assert fused(x).stride() == plain(x).stride() == x.stride()


@on_routes("auto")
def test_sixteen_bits_stay_as_they_are_on_a_cpu():
    fused, plain = twins(norm(SPELLINGS["llama"]).bfloat16())
    x = torch.randn(5, 64).bfloat16()
    assert torch.equal(fused(x), plain(x))
    assert [chain.route for chain in fusedact.explain(fused, x).fused] == ["unfused"]


@on_routes("auto")
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("shape", [(1, 256, 64), (1, 1, 64), (64,), (0, 64), (3, 1)], ids=str)
def test_a_call_that_nothing_records(name, shape):
    fused, plain = twins(norm(SPELLINGS[name]))
    x = torch.randn(shape)
    torch.testing.assert_close(fused(x), plain(x))
    assert ("aten::rms_norm" in operators(fused, x)) == (shape == (1, 256, 64))  # a CPU leaves the tiny ones alone
