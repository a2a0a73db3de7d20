"""oneDNN's relu and clamps turn NaN into a number, so a frozen model uses them only where none can arise."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.rewrite.compare import Block, net, on_routes, twins
from tests.rewrite.freeze.models import CHECK, LINEAR, NEW, all_operators, frozen, image, needs_onednn, operators, unit

pytestmark = [needs_onednn, on_routes("auto")]
ACTIVATIONS = [nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-2, 0.5), nn.Hardsigmoid(), nn.Hardswish(), nn.LeakyReLU(0.0)]
ACTIVATIONS += [nn.LeakyReLU(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Sigmoid(), nn.Tanh()]


@pytest.fixture(autouse=True)
def _inference(processor):
    with torch.no_grad():
        yield


def assert_as_eager(fused, plain, *inputs):
    for _ in range(2):
        assert_close(fused(*inputs), plain(*inputs), rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("kernel", [LINEAR, NEW])
def test_an_input_or_a_weight_that_is_not_finite(kernel, activation):
    layers = [nn.Linear(128, 128)] if kernel == LINEAR else [nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)]
    fused, plain = frozen(nn.Sequential(*layers, activation))
    x = torch.randn(64, 128) if kernel == LINEAR else image()
    for tensors in [(x,), (fused[0].weight, plain[0].weight), (fused[0].bias, plain[0].bias)]:
        for value in (math.nan, math.inf, -math.inf, 0.5):
            for tensor in tensors:
                tensor[(-1,) * tensor.dim()] = value
            assert_as_eager(fused, plain, x)
        assert kernel in operators(fused, x)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: torch.cat([x, x], 1)[:, 4:]], ids=["dense", "with gaps"])
@pytest.mark.parametrize("poisoned", [0, 1], ids=["input", "residual"])
def test_nan_at_the_end_of_either_operand_of_a_sum(poisoned, layout):
    fused, plain = frozen(net(lambda self, x, skip: (self.conv(x) + skip).relu(), conv=nn.Conv2d(4, 4, 1)))
    inputs = [layout(image()), image()]
    assert_as_eager(fused, plain, *inputs)
    inputs[poisoned][-1, -1, -1, -1] = math.nan
    assert_as_eager(fused, plain, *inputs)


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1e9), (torch.float16, 1e2)])
def test_nan_that_arises_from_an_overflow_between_layers(dtype, gain):
    model = nn.Sequential(*[layer for _ in range(7) for layer in (nn.Conv2d(4, 4, 1), nn.ReLU())]).eval()
    for conv in model[::2]:
        conv.weight.fill_(gain)
    model[-2].weight[:, 0] *= -1  # inf - inf
    fused, plain = twins(model.to(dtype, memory_format=torch.channels_last), freeze=True)
    x = image().abs().to(dtype)
    assert plain(x).isnan().all()
    assert_as_eager(fused, plain, x)


@pytest.mark.parametrize(("block", "most"), [(unit, 1), (Block, 2)], ids=["relu6", "relu and sums"])
def test_one_check_serves_many_layers(block, most):
    fused, plain = frozen(nn.Sequential(*[block() for _ in range(12)]))
    assert_as_eager(fused, plain, x := image())
    assert 1 <= all_operators(fused, x).count(CHECK) <= most
    assert all(name.startswith(NEW) for name in operators(fused, x))
