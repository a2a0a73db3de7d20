"""Other devices, other processors, and arguments that eager PyTorch refuses."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import fusedact
from fusedact import compat
from fusedact.backends.vendor import onednn
from fusedact.policy import ranking
from fusedact.policy.options import STATE
from fusedact.policy.rule import Processor
from tests.support import harness

needs_onednn = pytest.mark.skipif(not onednn.available(torch.float32), reason="this build has no oneDNN")


@pytest.fixture
def fresh_plans():
    STATE.epoch += 1
    yield
    STATE.epoch += 1


TWO_CALLS = {
    "linear": lambda ops, x, w, b: ops.linear(ops.linear(x, w, b), w, b, activation="relu"),
    "matmul": lambda ops, x, w, b: ops.matmul(ops.matmul(x, w), w, activation="relu"),
    "conv2d": lambda ops, x, w, b: ops.conv2d(ops.conv2d(x, w.view(4, 4, 1, 1)), w.view(4, 4, 1, 1)),
    "mlp": lambda ops, x, w, b: ops.mlp(ops.linear(x, w), w, b, w, b, activation="relu"),
    "gated_mlp": lambda ops, x, w, b: ops.gated_mlp(ops.linear(x, w), w, w, w),
    "float32 residual": lambda ops, x, w, b: ops.linear(ops.linear(x, w), w, b, residual=x),
}


@pytest.mark.parametrize("name", TWO_CALLS)
@pytest.mark.parametrize("device", ["mps", "xpu"])
@pytest.mark.parametrize("inside_the_mode", [True, False])
def test_autocast_on_a_device_without_kernels(name, device, inside_the_mode):
    with FakeTensorMode() as mode:
        tensors = [torch.empty(shape, device=device) for shape in [(2, 4, 3, 4), (4, 4), (4,)]]
    with mode if inside_the_mode else contextlib.nullcontext(), torch.autocast(device, torch.bfloat16):
        got, eager = (TWO_CALLS[name](ops, *tensors) for ops in (fusedact, harness))
    assert (got.shape, got.dtype, got.device) == (eager.shape, eager.dtype, eager.device)
    assert got.dtype == (torch.float32 if name == "float32 residual" else torch.bfloat16)


def test_a_build_for_mps_notices_its_autocast(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    is_enabled = compat._autocast_query()
    assert not is_enabled()
    for device in ("mps", "cpu"):
        with torch.autocast(device, torch.bfloat16):
            assert is_enabled()


@pytest.mark.parametrize("dtype", harness.DTYPES, ids=str)
def test_float32_never_takes_cublaslts_gelu(dtype):
    pytest.importorskip("triton")
    x, weight, bias = (torch.empty(shape, dtype=dtype, device="meta") for shape in [(64, 32), (32, 32), (32,)])
    with fusedact.testing.compiled_for("sm_90"), fusedact.options(route="library"), fusedact.record() as calls:
        fusedact.linear(x, weight, bias, activation="gelu_tanh")
        fusedact.matmul(x, weight, bias, activation="gelu_tanh")
    expected = "PyTorch's kernel, then one Triton pass" if dtype == torch.float32 else "cuBLASLt"
    assert [call.reason.endswith(expected) for call in calls] == [True, True]


@pytest.fixture(params=[False, True], ids=["x86", "acl"])
def acl(request, monkeypatch, fresh_plans):
    """Whether oneDNN seems to run on Arm's Compute Library."""
    monkeypatch.setattr(compat, "onednn_may_use_acl", lambda: request.param)
    monkeypatch.setattr(ranking, "this_processor", lambda: Processor.AMD_AVX512)
    return request.param


@pytest.fixture
def post_ops(monkeypatch):
    """The name of the first post-op in each call of a oneDNN kernel, which is "none" where it has no post-op."""
    names = []

    def noting(kernel):
        def call(*arguments):
            names.append(next(argument for argument in arguments if isinstance(argument, str)))
            return kernel(*arguments)

        return call

    for name in ("linear", "linear_binary", "convolution", "convolution_binary", "convolution_binary_in_place"):
        monkeypatch.setattr(compat, f"onednn_{name}", noting(getattr(compat, f"onednn_{name}")))
    return names


@needs_onednn
@pytest.mark.parametrize("fused", ["library"], indirect=True)
def test_the_ops_use_no_post_op_with_acl(fused, acl, post_ops):
    layer = {"input": torch.randn(256, 256), "weight": torch.randn(256, 256) / 16, "bias": torch.randn(256)}
    image = torch.randn(1, 4, 96, 96).contiguous(memory_format=torch.channels_last)
    convolution = {"input": image, "weight": torch.randn(64, 4, 3, 3) / 6, "bias": torch.randn(64)}
    for op, arguments in [
        ("linear", layer | {"activation": "gelu"}),
        ("linear", layer | {"residual": torch.randn(256, 256)}),
        ("conv2d", convolution | {"activation": "silu"}),
        ("conv2d", convolution | {"activation": "relu"}),
    ]:
        fused.check(op, arguments, frozen=arguments)
    assert post_ops == ([] if acl else ["gelu", "add", "swish", "relu"])


class Residuals(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.third, self.fourth = nn.Linear(512, 512), nn.Linear(512, 512)

    def forward(self, x):
        h = self.first(x).relu()
        h = (self.second(x) + h).relu().flatten(1)
        return self.fourth(h) + h, F.gelu(self.third(h))


@needs_onednn
def test_a_frozen_model_still_packs_its_weights_with_acl(acl, post_ops):
    plain, x = Residuals().eval(), torch.randn(8, 8, 8, 8).contiguous(memory_format=torch.channels_last)
    frozen = fusedact.fuse(copy.deepcopy(plain), freeze=True)
    with torch.no_grad():
        for _ in range(2):
            post_ops.clear()
            torch.testing.assert_close(frozen(x), plain(x))
            assert sorted(post_ops) == (["none"] * 4 if acl else ["add", "add", "gelu", "relu"])


def prelu(*shape):
    module = nn.PReLU()
    module.weight = nn.Parameter(torch.full(shape, 0.25))
    return module


REFUSED_MODULES = [
    (nn.GELU("Tanh"), ValueError, "'none' or 'tanh', got 'Tanh'"),
    (nn.GELU(None), ValueError, "got None"),
    (nn.LeakyReLU(None), TypeError, "negative_slope must be a number"),
    (nn.Softplus(threshold=None), TypeError, "threshold must be a number"),
    (prelu(4, 1), ValueError, r"scalar or 1-D, got the shape \(4, 1\)"),
    (prelu(1, 4), ValueError, "scalar or 1-D"),
    (prelu(1, 1), ValueError, "scalar or 1-D"),
]


@pytest.mark.parametrize(("module", "error", "message"), REFUSED_MODULES)
def test_a_module_that_eager_refuses(world, module, error, message):
    x, image = world.randn(4, 4), world.randn(1, 4, 2, 2)
    with pytest.raises((RuntimeError, TypeError)):
        module(x.cpu())
    for call in (
        lambda: fusedact.linear(x, x, activation=module),
        lambda: fusedact.conv2d(image, x.view(4, 4, 1, 1), activation=module),
        lambda: fusedact.apply_activation(x, module),
        lambda: fusedact.mlp(x, x, None, x, None, activation=module),
        lambda: fusedact.get_fused_dy_activation(x, x, module, preactivation=x),
        lambda: fusedact.nn.FusedLinear(4, 4, activation=module),
    ):
        with pytest.raises(error, match=message):
            call()
    assert not world.launches


def test_several_slopes_need_a_dimension_1():
    x, module = torch.ones(4), prelu(4)
    with pytest.raises(RuntimeError):
        module(x)
    for call in (fusedact.nn.FusedLinear(4, 4, activation=module), lambda x: fusedact.apply_activation(x, module)):
        with pytest.raises(ValueError, match="4 slopes works on dimension 1, which a 1-D tensor lacks"):
            call(x)


def assert_fails_as_eager(model, x):
    with pytest.raises((RuntimeError, TypeError)) as fused:
        model(x)
    with pytest.raises(fused.type) as eager:
        fusedact.unfuse(model)(x)
    assert str(fused.value) == str(eager.value)


@pytest.mark.filterwarnings("ignore:.*no longer fused")
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("module", [module for module, _, _ in REFUSED_MODULES])
def test_a_fused_model_refuses_those_modules_too(module, freeze):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), torch.randn(4, 4)
    with fusedact.options(route="library"), fusedact.record() as calls, torch.no_grad():
        fusedact.fuse(model, freeze=freeze)(x)
        assert [call.route for call in calls] == ["library"]
        model[1] = module.eval()
        assert_fails_as_eager(model, x)


NOT_INTEGERS = [
    ("stride", (2, 2), (2.0, 2.0)),
    ("stride", (2, 2), (2, 2.0)),
    ("stride", 2, torch.tensor(2.5)),
    ("padding", (1, 1), (True, True)),
    ("dilation", 1, 1.0),
    ("groups", 1, 1.0),
]


@pytest.mark.parametrize(("name", "good", "bad"), NOT_INTEGERS)
def test_a_geometry_must_be_integers_even_after_an_equal_one_that_was(name, good, bad):
    x, weight = torch.randn(1, 4, 5, 5), torch.randn(4, 4, 3, 3)
    with pytest.raises(TypeError):
        F.conv2d(x, weight, **{name: bad})
    fusedact.conv2d(x, weight, **{name: good})
    with pytest.raises(TypeError, match=f"{name} must be made of integers"):
        fusedact.conv2d(x, weight, **{name: bad})


@pytest.mark.filterwarnings("ignore:.*no longer fused")
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("name", "good", "bad"), [*NOT_INTEGERS, ("padding", "valid", "same"), ("padding", (1, 1), ((1, 1), (1, 1)))]
)
def test_a_fused_model_refuses_the_geometries_that_eager_does(name, good, bad, freeze):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3, stride=2), nn.ReLU()).eval(), torch.randn(1, 4, 5, 5)
    setattr(model[0], name, good)
    with fusedact.options(route="library"), fusedact.record() as calls, torch.no_grad():
        fusedact.fuse(model, freeze=freeze)(x)
        assert [call.route for call in calls] == ["library"]
        setattr(model[0], name, bad)
        assert_fails_as_eager(model, x)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3e38])
@pytest.mark.parametrize(
    ("op", "input", "weight"),
    [
        ("linear", (32, 4), (4, 4)),
        ("matmul", (32, 4), (4, 4)),
        ("conv2d", (2, 4, 6, 6), (4, 4, 2, 2)),
        ("depthwise_conv2d", (2, 4, 6, 6), (4, 1, 2, 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
def test_one_extreme_scale(world, op, input, weight, value):
    # Sums of small integers are exact, so that every route finds the same zeros, which an infinite scale makes NaN.
    x, w = (world.tensor(torch.randint(-4, 5, shape)) for shape in (input, weight))
    for scale in (world.tensor([1, 2, 3, 4]), world.tensor([1, value, 3, 4])):  # one plan serves both
        keywords = {"bias": world.tensor([1, 2, 3, 4]), "scale": scale, "activation": "relu"}
        with world.on_route():
            got = getattr(fusedact, op)(x, w, **keywords)
        torch.testing.assert_close(got, harness.reference(op)(x, w, **keywords), equal_nan=True)


@pytest.mark.parametrize("freeze", [False, True])
def test_one_infinite_gain_in_a_fused_batch_norm(freeze):
    plain, x = nn.Sequential(nn.Conv2d(4, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh()), torch.randn(2, 4, 6, 6)
    with torch.no_grad(), fusedact.options(route="library"), fusedact.record() as calls:
        plain[1].weight[1], plain[1].running_mean[1] = math.inf, 0.5
        fused, expected = fusedact.fuse(copy.deepcopy(plain.eval()), freeze=freeze), plain(x)
        for _ in range(2):
            torch.testing.assert_close(fused(x), expected, equal_nan=True)
    assert [call.route for call in calls] == ["library"] * 2 and not expected[:, 1].isnan().all()
