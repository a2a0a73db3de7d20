"""Small frozen models, and the PyTorch operators that they call."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.rewrite.compare import TOLERANCE, Block, trained, twins

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN")
NEW, IN_PLACE = "mkldnn::_convolution_pointwise", "mkldnn::_convolution_pointwise_"
LINEAR, CHECK = "mkldnn::_linear_pointwise", "aten::dot"


def image(*shape):
    return torch.randn(shape or (2, 4, 5, 6)).contiguous(memory_format=torch.channels_last)


def unit(inputs=4, outputs=4, **options):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, **options), nn.BatchNorm2d(outputs), nn.ReLU6())


def trunk():
    return nn.Sequential(unit(), nn.Sequential(Block(), Block()))


def frozen(model):
    return twins(trained(model).to(memory_format=torch.channels_last), freeze=True)


def all_operators(model, *inputs):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(*inputs)
    return [event.name for event in profile.events() if event.cpu_parent is None]


def operators(model, *inputs):
    """Without the checks for NaN."""
    return [name for name in all_operators(model, *inputs) if name not in ("aten::as_strided", CHECK, "aten::item")]


def assert_repeats(fused, plain, x):
    before = x.clone()
    for _ in range(3):
        assert_close(actual := fused(x), expected := plain(x), **TOLERANCE)
        assert not torch.is_tensor(actual) or actual.is_contiguous() == expected.is_contiguous()
    assert_close(x, before, rtol=0, atol=0)
