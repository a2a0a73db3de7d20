"""oneDNN's kernels, with the rules that pick them by processor switched on whatever this one is."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusedact
from fusedact.backends.vendor import onednn
from fusedact.policy import ranking
from fusedact.policy.options import STATE
from fusedact.policy.rule import Processor
from tests.ops.test_matmul import operands
from tests.ops.test_mlp import block
from tests.support import harness

pytestmark = [
    pytest.mark.skipif(not onednn.available(torch.float32), reason="this build has no oneDNN"),
    pytest.mark.parametrize("fused", ["library"], indirect=True),
]
POST_OPS = [None, "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish", "leaky_relu", "leakyrelu"]
IN_PLACE = ["relu", "relu6", "hardsigmoid", "mish", fusedact.activation("leaky_relu", negative_slope=0)]


@pytest.fixture(autouse=True)
def _everywhere(monkeypatch):
    monkeypatch.setattr(ranking, "this_processor", lambda: Processor.AMD_AVX512)
    STATE.epoch += 1
    yield
    STATE.epoch += 1


def ran_as(world, op, arguments, frozen):
    with fusedact.record() as calls:
        world.check(op, arguments, frozen=frozen)
    return calls[0].reason.split("runs as: ")[1]


@pytest.mark.parametrize("activation", POST_OPS + IN_PLACE, ids=str)
def test_linear(fused, activation):
    arguments = operands(260, 264, 256, torch.float32) | {"activation": activation}
    assert ran_as(fused, "linear", arguments, arguments) == "oneDNN" + ", finished in place" * (activation in IN_PLACE)
    assert ran_as(fused, "linear", arguments, ()).startswith("oneDNN")


@pytest.mark.parametrize(
    ("rows", "weight", "activation", "taken"),
    [
        (32, (1024, 1024), "gelu", True),
        (32, (1024, 1024), "relu", True),
        (2, (1024, 1024), "gelu", False),
        (300, (1024, 1024), "gelu", False),
        (4096, (128, 64), "gelu", True),
        (4096, (128, 64), "relu", False),
    ],
)
def test_a_xeon_takes_it_for_few_rows_or_a_shallow_post_op(fused, monkeypatch, rows, weight, activation, taken):
    monkeypatch.setattr(ranking, "this_processor", lambda: Processor.INTEL_AVX512)
    arguments = {"input": torch.randn(rows, weight[1]), "weight": torch.randn(weight) / weight[1] ** 0.5}
    arguments |= {"bias": torch.randn(weight[0]), "activation": activation}
    assert ran_as(fused, "linear", arguments, arguments).startswith("oneDNN") == taken


@pytest.mark.parametrize("activation", [None, "silu"])
def test_strided_operands_a_scale_and_a_residual(fused, activation):
    arguments = {"input": torch.randn(2, 600, 130)[:, ::2, 1:], "other": torch.randn(129, 256)[:, ::2] / 11}
    arguments |= {"bias": torch.randn(256)[::2], "scale": torch.randn(128), "residual": torch.randn(2, 300, 128)}
    assert ran_as(fused, "matmul", arguments | {"activation": activation}, ["scale"]).startswith("oneDNN")


@pytest.mark.parametrize("op", ["mlp", "gated_mlp"])
def test_blocks(fused, op):
    arguments = block(op, (2, 130), 256, 264)
    assert all(ran_as(fused, op, arguments, frozen).startswith("oneDNN") for frozen in ((), arguments))


@pytest.mark.parametrize("activation", POST_OPS + IN_PLACE, ids=str)
def test_nan_is_kept(fused, activation):
    x, weight = torch.randn(260, 256), torch.randn(264, 256)
    x[3, 5] = math.nan
    y = fusedact.linear(x, weight, activation=activation)
    assert y[3].isnan().all() and y.isnan().sum() == 264


@pytest.mark.parametrize("name", ["relu", "relu6"])
@pytest.mark.parametrize(
    "poison", [None, ("input", math.nan), ("weight", math.inf), ("bias", math.nan), ("input", 3e38)], ids=str
)
def test_the_vendors_rectifier_is_used_only_where_no_nan_can_arise(fused, name, poison):
    x = torch.randn(2, 8, 64, 64).contiguous(memory_format=torch.channels_last)
    tensors = {"input": x, "weight": 4 * torch.randn(64, 8, 1, 1), "bias": torch.randn(64)}
    if poison:
        tensors[poison[0]][1] = poison[1]
    with fusedact.record() as calls:
        y = fusedact.conv2d(**tensors, activation=name)
    assert calls[0].reason.endswith("runs as: oneDNN")
    torch.testing.assert_close(y, getattr(F, name)(F.conv2d(**tensors)), equal_nan=True, rtol=1e-5, atol=1e-4)


@pytest.mark.skipif(not onednn.available(torch.bfloat16), reason="oneDNN has no bfloat16 on this processor")
@pytest.mark.parametrize("poison", [0.0, math.nan, math.inf, -math.inf])
def test_the_vendors_rectifier_keeps_nan_in_16_bits(fused, poison):
    x = torch.randint(-3, 4, (2, 8, 64, 64)).bfloat16().contiguous(memory_format=torch.channels_last)
    weight = torch.randint(-3, 4, (64, 8, 1, 1)).bfloat16()  # every sum is exact
    x[1, 2, 3, 4], weight[5] = poison, 0
    with fusedact.record() as calls:
        y = fusedact.conv2d(x, weight, activation="relu6")
    assert calls[0].reason.endswith("runs as: oneDNN")
    assert y[1, 5, 3, 4].isnan() == (poison != 0)
    torch.testing.assert_close(y, F.relu6(F.conv2d(x, weight)), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("absent", ["disabled", "missing"])
def test_public_ops_serve_a_build_without_onednn(fused, absent, monkeypatch):
    if absent == "missing":
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    with torch.backends.mkldnn.flags(enabled=absent != "disabled", allow_tf32=None, fp32_precision=None):
        arguments = operands(260, 264, 256, torch.float32) | {"activation": "gelu"}
        assert ran_as(fused, "linear", arguments, ()) == "PyTorch's kernel, finished in place"


def test_a_strided_1x1_filter_over_few_channels(fused):
    x = torch.randn(32, 4, 32, 30).contiguous(memory_format=torch.channels_last)
    fused.check("conv2d", {"input": x, "weight": torch.randn(8, 4, 1, 1), "stride": (2, 3), "activation": "tanh"})


@pytest.mark.parametrize("geometry", [{"padding": 1}, {"stride": (1, 2, 1), "dilation": (2, 1, 1), "padding": 4}])
def test_one_large_volume_runs_on_onednn(fused, geometry):
    given = {"input": torch.randn(1, 32, 6, 16, 48)[..., ::2], "weight": torch.randn(48, 32, 3, 3, 3) / 30}
    given |= {"bias": torch.randn(96)[::2], "activation": "silu", **geometry}
    with fusedact.options(route="auto"), fusedact.record() as calls:
        ours = harness.evaluate(fusedact.conv3d, given, harness.exact_noise)
    eager = harness.evaluate(harness.conv3d, given, harness.exact_noise)
    assert "runs as: oneDNN" in calls[0].reason and ours["output"].stride() == eager["output"].stride()
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
