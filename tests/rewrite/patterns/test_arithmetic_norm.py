"""BatchNorm with fixed statistics, written as arithmetic."""

import pytest
import torch
from torch import nn

from tests.rewrite.compare import BFLOAT16, Block, assert_same, compile_and_list, on_routes, patterns, twins

pytestmark = on_routes("library", "triton")


class FixedNorm(nn.Module):
    def __init__(self, shape=(4,), view=(1, -1, 1, 1), result=lambda x, scale, shift: x * scale + shift):
        super().__init__()
        self.view, self.result = view, result
        self.gain, self.offset, self.mean, self.variance = (nn.Buffer(torch.rand(shape) + 0.5) for _ in range(4))

    def forward(self, x):
        scale = self.gain.reshape(*self.view) * (self.variance.reshape(*self.view) + 0.1).rsqrt()
        return self.result(x, scale, self.offset.reshape(*self.view) - self.mean.reshape(*self.view) * scale)


def unit(norm, outputs=4):
    return nn.Sequential(nn.Conv2d(4, outputs, 1), norm, nn.ReLU()).eval()


def image():
    return torch.randn(2, 4, 4, 4).contiguous(memory_format=torch.channels_last)


def test_it_is_fused_in_training():
    block = Block()
    block.bn1, block.bn2 = FixedNorm(), FixedNorm()
    fused, plain = twins(block.train())
    assert patterns(fused) == ["conv2d + batch_norm + relu", "conv2d + batch_norm + residual + relu"]
    assert assert_same(fused, plain, image()) == ["conv2d"] * 2


def test_parameters_in_the_place_of_buffers_get_their_gradients():
    norm = FixedNorm()
    for name, buffer in list(norm.named_buffers()):
        setattr(norm, name, nn.Parameter(buffer))
    assert assert_same(*twins(unit(norm)), image()) == ["conv2d"]


@torch.no_grad()
def test_it_is_folded_when_frozen_and_again_after_an_edit():
    fused, plain = twins(unit(FixedNorm()), freeze=True)
    for _ in range(2):
        assert assert_same(fused, plain, image()) == ["conv2d"]
        for model in (fused, plain):
            model[1].variance += 1


@torch.no_grad()
def test_the_compile_backend_fuses_it():
    compiled, graphs = compile_and_list(model := unit(FixedNorm()))
    assert_same(compiled, model, image())
    assert graphs == [["conv2d"]]


@pytest.mark.filterwarnings("ignore:fuse found nothing")
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: unit(FixedNorm(view=(1, 1, -1, 1))),
        lambda: unit(FixedNorm(shape=(2, 2))),
        lambda: unit(FixedNorm(shape=(1,))),
        lambda: unit(FixedNorm(), outputs=1),
        lambda: unit(FixedNorm().double()),
        lambda: unit(FixedNorm(result=lambda x, scale, shift: (x * scale + shift) / scale)),
        lambda: unit(FixedNorm(result=lambda x, scale, shift: x * scale + shift.mul_(2))),
    ],
    ids=["another axis", "a matrix", "one channel", "broadcast output", "promoted", "scale reused", "edited"],
)
@torch.no_grad()
def test_near_misses_keep_their_meaning(build, freeze):
    fused, plain = twins(build(), freeze=freeze)
    calls = assert_same(fused, plain, image())
    assert not calls or "batch_norm" not in patterns(fused)[0]  # some are a plain scale and a residual


def test_its_result_stays_float32_under_autocast():
    with torch.autocast("cpu"):
        assert assert_same(*twins(unit(FixedNorm())), image(), tolerance=BFLOAT16) == []
