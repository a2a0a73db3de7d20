"""1x1 convolutions as matmuls and the reverse, under a rule that picks them everywhere."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusedact
from fusedact.backends.vendor import onednn
from fusedact.backends.vendor.kernels import AS_CONVOLUTION, AS_MATMUL
from fusedact.policy import ranking
from fusedact.policy.rule import KernelRule
from tests.backends.test_onednn import ran_as

pytestmark = pytest.mark.parametrize("fused", ["library"], indirect=True)
LAYOUTS = [(torch.channels_last, (2, 384, 5, 7), 352), (torch.contiguous_format, (3, 40, 50, 60), 48)]


@pytest.fixture(autouse=True)
def _everywhere(monkeypatch):
    rule = KernelRule((AS_MATMUL, AS_CONVOLUTION), lambda product: True, evidence=None, gradients=True)
    monkeypatch.setattr(ranking, "KERNEL_RULES", [rule])


def convolution(memory_format, shape, outputs):
    weight = torch.randn(outputs, shape[1], 1, 1) / math.sqrt(shape[1])
    tensors = {"input": torch.randn(shape), "weight": weight, "residual": torch.randn(shape[0], outputs, *shape[2:])}
    return {name: t.to(memory_format=memory_format) for name, t in tensors.items()} | {"bias": torch.randn(outputs)}


@pytest.mark.parametrize("layout", LAYOUTS, ids=["NHWC", "NCHW"])
@pytest.mark.parametrize("absent", [(), ("bias",), ("residual",), ("bias", "residual")], ids=str)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_a_1x1_convolution(fused, layout, absent, activation):
    tensors = {name: tensor for name, tensor in convolution(*layout).items() if name not in absent}
    for frozen in ((), ["input"], ["weight"], tensors):
        assert ran_as(fused, "conv2d", tensors | {"activation": activation}, frozen).startswith("MKL's matmul")


@pytest.mark.parametrize("layout", LAYOUTS, ids=["NHWC", "NCHW"])
def test_strides_are_eagers_and_nan_is_kept(fused, layout):
    x, weight, _, bias = (tensor.requires_grad_() for tensor in convolution(*layout).values())
    x.detach()[1, 2, 3, 4] = math.nan
    results = []
    for y in (fusedact.conv2d(x, weight, bias, activation="relu"), F.conv2d(x, weight, bias).relu()):
        results.append([y, *torch.autograd.grad(y.sum(), [x, weight])])
        assert not y._is_view() and y.isnan().sum() == len(weight)
    assert [tensor.stride() for tensor in results[0]] == [tensor.stride() for tensor in results[1]]


@pytest.mark.parametrize("geometry", [{"stride": 2}, {"padding": 1}, {"padding": ((0, 0), (0, 1))}, {"groups": 2}])
def test_other_1x1_convolutions_are_no_matmuls(fused, geometry):
    arguments = {"input": torch.randn(2, 8, 6, 6), "weight": torch.randn(4, 8 // geometry.get("groups", 1), 1, 1)}
    assert "MKL" not in ran_as(fused, "conv2d", arguments | geometry, arguments)


@pytest.mark.skipif(not onednn.available(torch.float32), reason="this build has no oneDNN")
@pytest.mark.parametrize("rows", [torch.randn(100, 512), torch.randn(2, 100, 1024)[:, ::2, ::2]], ids=["dense", "gaps"])
@pytest.mark.parametrize("op", ["linear", "matmul"])
def test_a_linear_layer_as_a_convolution(fused, op, rows):
    weight = torch.randn(1032, 512) / 23
    arguments = {"input": rows} | ({"weight": weight} if op == "linear" else {"other": weight.T})
    for extra in ({}, {"bias": torch.randn(1032), "residual": torch.randn(*rows.shape[:-1], 1032)}):
        for frozen in ((), arguments | extra):
            assert ran_as(fused, op, arguments | extra | {"activation": "gelu"}, frozen).startswith("oneDNN's conv")


@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((2, 8, 5, 6), 1), ((2, 8, 1, 1), 4), ((2, 1, 5, 6), 4)],
    ids=["one output channel", "one pixel", "one input channel"],
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])
def test_gradients_have_eagers_strides_where_the_formats_coincide(fused, shape, outputs, memory_format):
    x, weight, _, _ = (tensor.requires_grad_() for tensor in convolution(memory_format, shape, outputs).values())
    with fusedact.record() as calls:
        y = fusedact.conv2d(x, weight, activation="tanh")
    assert "matmul" in str(calls[0])
    actual, expected = (torch.autograd.grad(each.sum(), [x, weight]) for each in (y, F.conv2d(x, weight).tanh()))
    torch.testing.assert_close(actual, expected, check_stride=True)
