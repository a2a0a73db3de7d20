"""The sizes at which fusedact changes its method, as they ship. Other tests move them to keep their tensors small."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusedact
from fusedact.triton_kernels.common.launch import Launch
from tests.rewrite.compare import TOLERANCE, trained, twins
from tests.rewrite.freeze.models import needs_onednn, operators


@pytest.mark.parametrize(("height", "route"), [(127, "unfused"), (128, "library")])
@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_a_cpu_folds_batch_norm_from_a_million_outputs(height, stride, route):
    model = nn.Sequential(nn.Conv2d(4, 64, 1, stride), nn.BatchNorm2d(64), nn.ReLU())
    fused, plain = twins(trained(model).to(memory_format=torch.channels_last))
    images = torch.randn(1, 4, stride * height, stride * 128).contiguous(memory_format=torch.channels_last)
    with fusedact.record() as calls:
        assert_close(fused(images), plain(images), **TOLERANCE)
    assert [call.route for call in calls] == [route]


@needs_onednn
@pytest.mark.parametrize(("height", "slices"), [(127, 1), (128, 2)])
@torch.no_grad()
def test_a_frozen_model_slices_a_batch_whose_results_reach_16_mib(height, slices):
    model = nn.Sequential(nn.Conv2d(4, 128, 1), nn.ReLU(), nn.Conv2d(128, 4, 1), nn.ReLU())
    fused, plain = twins(model.eval().to(memory_format=torch.channels_last), freeze=True)
    images = torch.randn(2, 4, height, 128).contiguous(memory_format=torch.channels_last)
    for _ in range(3):
        assert_close(fused(images), plain(images), **TOLERANCE)
    assert operators(fused, images).count("mkldnn::_convolution_pointwise") == 2 * slices


@pytest.mark.parametrize(("rows", "kernel"), [(1024, "matmul_tma"), (1025, "pointwise_kernel")])
def test_a_blocks_backward_is_one_kernel_up_to_four_million_hidden_elements(rows, kernel, monkeypatch):
    pytest.importorskip("triton")
    names = []
    monkeypatch.setattr(Launch, "__call__", lambda launch, *_: names.append(launch.kernel.__name__))
    shapes = [(rows, 1024), (4096, 1024), (1024, 4096)]
    x, first, second = (torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes)
    with fusedact.testing.compiled_for("sm_90"), fusedact.options(route="triton"):
        y = fusedact.mlp(x, first, None, second, None, activation="gelu")
        names.clear()
        y.backward(torch.empty_like(y))
    assert names == [kernel]
