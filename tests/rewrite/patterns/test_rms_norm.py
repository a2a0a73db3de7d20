"""RMSNorm, spelled as arithmetic or as PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.policy.comparison import difference
from tests.rewrite.compare import assert_same, net, on_routes, patterns, twins
from tests.support.harness import saved_tensors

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
    "call": lambda x, weight: F.rms_norm(x, (64,), weight.to(x.dtype), 1e-3),
    "widened call": lambda x, weight: torch.rms_norm(x.float(), x.shape[-1:], eps=1e-3).type_as(x) * weight,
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
    weight = {"gemma": 1 + plain.weight.double(), "call": plain.weight.to(x.dtype), "no weight": 1}.get(
        name, plain.weight.double()
    )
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
        lambda x, w: F.rms_norm(x.double(), (64,), w.double()),
    ],
)
@torch.no_grad()
def test_near_misses_keep_their_meaning(function):
    assert assert_same(*twins(norm(function)), torch.randn(64, 64)) == []


@pytest.mark.parametrize("child", [net(lambda self, x: with_pow(x.float()).type_as(x)), nn.RMSNorm(64)])
def test_a_norm_under_a_parent_that_cannot_be_traced(child):
    def forward(self, x):
        with torch.enable_grad():
            return self.norm(x)

    model = net(forward, norm=child)
    assert assert_same(*twins(model), torch.randn(5, 64)) == ["rms_norm"]


def test_transposed_heads_keep_their_strides():
    fused, plain = twins(norm(SPELLINGS["llama"]))
    x = torch.randn(2, 5, 3, 64).transpose(1, 2)
    assert assert_same(fused, plain, x) == ["rms_norm"]
    assert fused(x).stride() == plain(x).stride() == x.stride()


@pytest.mark.parametrize("shape", [(64,), (3, 64)], ids=str)
@pytest.mark.parametrize("affine", [True, False])
def test_pytorchs_module(shape, affine):
    fused, plain = twins(nn.Sequential(nn.RMSNorm(shape, elementwise_affine=affine)))
    x = torch.randn(2, 3, 5, 64).transpose(1, 2) / 1000  # so small that the default eps counts
    assert assert_same(fused, plain, x) == ["rms_norm"]
    assert fused(x).stride() == plain(x).stride()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fused(torch.randn(3, 63))


@pytest.mark.parametrize(
    "function", [lambda x, w: normalized(x) * (2 + w), lambda x, w: normalized(x) * torch.add(1, w, alpha=3)]
)
def test_other_sums_stay_outside(function):
    assert assert_same(*twins(norm(function)), torch.randn(5, 64)) == ["rms_norm"]


@on_routes("auto")
@pytest.mark.parametrize("name", ["llama", "gemma", "t5", "widened call"])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_a_cpu_keeps_only_the_input_and_the_weight_itself(name, weight_dtype):
    fused, _ = twins(norm(SPELLINGS[name]).to(weight_dtype))
    x = torch.randn(256, 64).bfloat16().requires_grad_()
    saved, _ = saved_tensors(lambda: fused(x))
    input, weight = [tensor for tensor in saved if tensor.size(-1) == 64]
    assert input.dtype == x.dtype and torch.equal(input, x) and weight.data_ptr() == fused.weight.data_ptr()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("child", [lambda: norm(SPELLINGS["llama"]), lambda: nn.RMSNorm(64)], ids=["llama", "module"])
def test_a_16_bit_model_may_overwrite_the_input(child, checkpointed):
    def forward(self, x):
        x = x * 2
        x += self.norm(x).sin()
        return x.sin()

    x, gradients = torch.randn(256, 64).bfloat16().requires_grad_(), []
    with fusedact.record() as calls:
        for model in twins(net(forward, norm=child()).bfloat16()):
            y = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
            gradients += torch.autograd.grad(y.sum(), x)
    assert {call.op for call in calls} == {"rms_norm"}
    assert difference(*gradients).relative_norm < 2**-5


@on_routes("unfused")
def test_the_unfused_route_rounds_as_the_model_does():
    fused, plain = twins(norm(SPELLINGS["llama"]).bfloat16())
    x = torch.randn(256, 64).bfloat16()
    assert torch.equal(fused(x), plain(x))


@on_routes("auto")
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("shape", [(1, 256, 64), (1, 1, 64), (64,), (0, 64)], ids=str)
def test_a_cpu_leaves_the_tiny_ones_alone(name, shape):
    fused, plain = twins(norm(SPELLINGS[name]))
    x = torch.randn(shape, requires_grad=True)
    torch.testing.assert_close(fused(x), plain(x))
    assert ("Fused" in fused(x).grad_fn.name()) == (shape == (1, 256, 64))
