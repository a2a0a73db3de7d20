"""With AVX2, a frozen linear layer runs as oneDNN's convolution, unless it is small or deep."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fusedact.policy.rule import Processor
from tests.rewrite.compare import BFLOAT16, TOLERANCE, net, on_routes, twins
from tests.rewrite.freeze.models import LINEAR, NEW, assert_repeats, needs_onednn, operators
from tests.rewrite.freeze.test_frozen_stages import STAGES, staged

pytestmark = [
    needs_onednn,
    on_routes("auto"),
    pytest.mark.parametrize("processor", [Processor.AMD_AVX2], indirect=True),
]


@pytest.fixture(autouse=True)
def _inference(processor):
    with torch.no_grad():
        yield


def packed_kernels(model, *inputs):
    return [name for name in operators(model, *inputs) if name in (LINEAR, NEW)]


def layer(inputs, outputs, **options):
    return twins(nn.Sequential(nn.Linear(inputs, outputs, **options), nn.GELU()).eval(), freeze=True)


@pytest.mark.parametrize("stages", STAGES)
def test_every_stage_and_a_change_of_the_weight(stages):
    fused, plain, x = staged(STAGES[stages][0], "linear", width=256)
    for _ in range(2):
        assert_repeats(fused, plain, x)
        assert packed_kernels(fused, x) == [NEW]
        for model in (fused, plain):
            model.layer.weight.data.mul_(0.5)


@pytest.mark.parametrize(
    ("outputs", "draw"),
    [
        pytest.param(1024, lambda: torch.randn(1, 1024), id="one row"),
        pytest.param(2**16, lambda: torch.randn(16, 1), id="one input"),
        pytest.param(259, lambda: torch.randn(3, 1, 23, 257), id="batches"),
        pytest.param(256, lambda: torch.randn(256, 64).T, id="transposed"),
        pytest.param(256, lambda: torch.randn(2, 64, 512)[:, ::2, ::2], id="gaps"),
        pytest.param(256, lambda: torch.randn(256).expand(64, 256), id="expanded"),
    ],
)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("with_residual", [False, True])
def test_shapes_and_strides(outputs, draw, bias, with_residual):
    def forward(self, x, skip):
        return F.silu(self.fc(x) if skip is None else self.fc(x) + skip)

    x = draw()
    skip = torch.randn(*x.shape[:-1], outputs) if with_residual else None
    fused, plain = twins(net(forward, fc=nn.Linear(x.size(-1), outputs, bias=bias)).eval(), freeze=True)
    for _ in range(3):
        assert_close(fused(x, skip), plain(x, skip), check_stride=True, **TOLERANCE)
    assert packed_kernels(fused, x, skip) == [NEW]


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "expected"),
    [(64, 128, 128, [LINEAR]), (128, 4096, 16, [LINEAR]), (129, 4096, 16, [])],
    ids=["small", "deep", "deep with many rows"],
)
def test_layers_that_are_no_convolution(rows, inputs, outputs, expected):
    fused, plain = layer(inputs, outputs)
    assert_repeats(fused, plain, x := torch.randn(rows, inputs))
    assert packed_kernels(fused, x) == expected


def test_16_bits_stay_a_matmul():
    fused, plain = layer(256, 256, dtype=torch.bfloat16)
    x = torch.randn(64, 256, dtype=torch.bfloat16)
    assert_close(fused(x), plain(x), **BFLOAT16)
    assert NEW not in operators(fused, x)


def test_the_result_is_no_view_so_that_autograd_lets_it_change_in_place():
    fused, _ = layer(256, 256)
    x, scale = torch.randn(64, 256), torch.ones(256, requires_grad=True)
    for y in [fused(x) for _ in range(3)]:
        with torch.enable_grad():
            assert y.mul_(scale).requires_grad
    assert packed_kernels(fused, x) == [NEW]
