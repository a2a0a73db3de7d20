"""Activations that are no built-in: after a layer or a norm, inside a block, and as a pass of their own."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn

import fusedact
from fusedact.policy import vector_rules
from tests.rewrite.compare import assert_same, compile_and_list, net, on_routes, patterns, reasons, trained, twins
from tests.support.expressions import Snake, Xielu
from tests.support.harness import assert_accurate

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")

SNAKE = "expression(mul, sin, pow, add)"


def gelu(x):
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


@on_routes("library", "triton")
@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: self.snake(self.fc(x)), [f"linear + {SNAKE}"]),
        (lambda self, x: self.snake(self.fc(x) + x) + x, [f"linear + residual + {SNAKE} + output_residual"]),
        (lambda self, x: self.fc(self.snake(self.fc(x))) + x, [f"mlp[{SNAKE}] + residual"]),
        (lambda self, x: self.snake(self.norm(x)), [f"group_norm + {SNAKE}"]),
        (lambda self, x: self.snake(x), [f"apply_activation[{SNAKE}]"]),
        (lambda self, x: self.snake(z := self.fc(x)) * z.sum(), [f"apply_activation[{SNAKE}]"]),
        (lambda self, x: self.fc(x).clamp(-0.5, 0.5), ["linear + expression(clamp_min, clamp_max)"]),
        (lambda self, x: gelu(x), ["apply_activation[gelu]"]),
        (lambda self, x: gelu(self.fc(x)) * self.gain, ["linear + gelu + output_scale"]),
        (lambda self, x: x * x.sigmoid(), []),
        (lambda self, x: x * ((x.abs() + 1).log() / 0.3 * 8).to(torch.long), []),  # a last bit would move a bucket
        (lambda self, x: x * ((x.abs() + 1).log() / 0.3 * 8).long(), []),
        (lambda self, x: (x * 2 + 1) * self.gain, []),
        (lambda self, x: (x.mean(1) * 2 + 1).rsqrt().nan_to_num(), []),
        (lambda self, x: (x * 7).round() * x.sum(), []),
        (lambda self, x: (x * 2).sin_() * x, []),
    ],
)
def test_what_is_matched(forward, expected):
    children = {
        "fc": nn.Linear(8, 8),
        "snake": Snake(8),
        "norm": nn.GroupNorm(2, 8),
        "gain": nn.Parameter(torch.randn(8)),
    }
    fused, plain = twins(
        net(forward, **{name: children[name] for name in children if name in forward.__code__.co_names})
    )
    assert patterns(fused) == expected
    assert len(assert_same(fused, plain, torch.rand(5, 8) - 0.2)) == len(expected)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("shape", [(1, 4, 1), (4, 6), (3, 1, 1, 1), ()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64])
def test_dtypes_shapes_and_strides_are_eagers(batch, shape, dtype):
    fused, plain = twins(Snake(*shape))
    x = (torch.randn(batch, 6, 4) * 2).to(dtype).mT
    with fusedact.record() as calls:
        y = fused(x)
    torch.testing.assert_close(y, plain(x), rtol=0.03, atol=0.03)
    assert y.squeeze().stride() == plain(x).squeeze().stride()
    assert len(calls) == (shape in [(1, 4, 1), ()] and dtype in (torch.float32, torch.bfloat16))


@pytest.mark.parametrize("function", [gelu, lambda x: (x + 1).sin() * 2])
def test_an_input_that_eager_does_not_keep_may_be_edited(function):
    def forward(self, x):
        y = function(x)
        return y, x.mul_(2)

    assert assert_same(*twins(net(forward)), torch.randn(5, 8)) == ["apply_activation"]


def test_a_float_that_changes_stays_fused():
    fused, plain = twins(net(lambda self, x: x * (x * self.gain).tanh(), gain=1.0))
    for step in range(12):
        fused.gain = plain.gain = 1 + step / 8
        assert assert_same(fused, plain, torch.randn(5, 8)) == ["apply_activation"]


def test_a_frozen_model_sees_new_parameters():
    model = trained(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), Xielu()))
    (fused, plain), x = twins(model, freeze=True), torch.randn(2, 4, 6)
    with torch.no_grad():
        for _ in range(3):
            assert assert_same(fused, plain, x)[-1] == "apply_activation"
            fused[2].positive += 1
            plain[2].positive += 1


@on_routes("auto")
def test_small_tensors_are_left_to_pytorch():
    with fusedact.record() as calls:
        fusedact.fuse(Snake(8))(torch.randn(5, 8))
    assert [call.route for call in calls] == ["unfused"] and "so small" in calls[0].reason


@on_routes("auto")
@pytest.mark.parametrize("after", [[], [nn.Linear(64, 1)]], ids=["layer", "block"])
def test_the_size_that_counts_is_the_pre_activations(llvmlite, after):
    if not vector_rules.are_default():
        pytest.skip("The vector kernels are not the default here")
    model = fusedact.fuse(nn.Sequential(nn.Linear(3, 64), Xielu(), *copy.deepcopy(after)))
    with fusedact.record() as calls:
        model(torch.randn(4096, 3))
    assert [call.route for call in calls] == ["library"]


@on_routes("auto")
@pytest.mark.parametrize(
    "build", [lambda: Snake(64), lambda: nn.Sequential(nn.Linear(64, 64), Xielu(), nn.Linear(64, 64))]
)
def test_large_tensors_train_on_the_vector_kernels(llvmlite, build):
    if not vector_rules.are_default():
        pytest.skip("the vector kernels are not the default here")
    (fused, plain), x = twins(build()), torch.randn(4096, 64)
    with fusedact.record() as calls:
        assert_same(fused, plain, x, tolerance={"rtol": 1e-4, "atol": 1e-3})  # sums of 4,096 rows
    assert [call.route for call in calls] == ["library"] and "vector" in calls[0].reason


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: x * x.lgamma().tanh(), "calls `lgamma`, which is no elementwise primitive"),
        (lambda self, x: x * x.mean().sigmoid(), "calls `mean`"),
        (lambda self, x: x.sin() + torch.rand_like(x), "`rand_like`"),
    ],
)
def test_explain_names_the_op(forward, cause):
    assert cause in reasons(nn.Sequential(nn.Linear(8, 8), net(forward)))["0"]


def dac():
    module = pytest.importorskip("transformers.models.dac.modeling_dac")
    return module.DacResidualUnit(8), torch.randn(2, 8, 12), ["apply_activation"] * 2


def apertus():
    module = pytest.importorskip("transformers.models.apertus.modeling_apertus")
    config = module.ApertusConfig(hidden_size=8, intermediate_size=16, num_attention_heads=2, dtype=torch.float32)
    return module.ApertusMLP(config), torch.randn(2, 5, 8), ["mlp"]


def metaformer():
    module = pytest.importorskip("timm.models.metaformer")
    return module.Mlp(8, 16, act_layer=module.StarReLU), torch.randn(2, 5, 8), ["mlp"]


@pytest.mark.slow
@on_routes("library", "triton")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", [dac, apertus, metaformer])
def test_real_models_train(build, autocast):
    model, x, expected = build()
    fused, plain = twins(model)

    def penalised(model, autocast=autocast):
        leaves = [x.clone().requires_grad_(), *model.parameters()]
        with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
            y = model(leaves[0])
        first = torch.autograd.grad(y.square().sum(), leaves, retain_graph=True)
        again = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return [y, *first], torch.autograd.grad(sum(each.square().sum() for each in again), leaves)

    with fusedact.record() as calls:
        got, second = penalised(fused)
    assert [
        call.op for call in calls if call.activation.startswith("expression") and call.route != "unfused"
    ] == expected
    (eager, eager_second), (wide, wide_second) = penalised(plain), penalised(plain, autocast=False)
    dtype = torch.bfloat16 if autocast else torch.float32
    for ours, theirs, exact in zip(got, eager, wide, strict=True):
        assert ours.dtype == theirs.dtype
        assert_accurate(ours, exact, theirs, dtype, "gradient")
    for ours, theirs, exact in zip(second, eager_second, wide_second, strict=True):  # several roundings deep
        rounding = max(1e-5, 4 * torch.finfo(dtype).eps) * (exact.norm() + 1)
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + rounding


@pytest.mark.slow
def test_the_compile_backend():
    model = nn.Sequential(nn.Linear(8, 8), Xielu(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), Snake(8))
    compiled, graphs = compile_and_list(model, fullgraph=True, dynamic=True)
    assert_same(compiled, model, torch.randn(5, 8))
    assert graphs == [["mlp", "linear"]]
