"""`tune` races the packed kernels too, and a frozen model follows the result."""

import pytest
import torch
from torch import nn

import fusedact
from fusedact import tuning
from tests.rewrite.compare import on_routes
from tests.rewrite.freeze.models import LINEAR, NEW, assert_repeats, frozen, image, needs_onednn, operators, unit

pytestmark = [needs_onednn, on_routes("auto")]


def linear():
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh())


@pytest.mark.parametrize(
    ("model", "shape", "fastest", "before", "after"),
    [
        (linear, (2, 128), "packed", [], [LINEAR]),
        (linear, (64, 128), "packed_as_convolution", [LINEAR], [NEW]),
        (linear, (64, 128), "unpacked", [LINEAR], []),
        (unit, (2, 4, 5, 6), "unpacked", [NEW], []),
    ],
)
@torch.no_grad()
def test_the_fastest_kernel_replaces_the_default(model, shape, fastest, before, after, processor, monkeypatch):
    def race(steps, device, seconds):
        return {name: (1 + (name.frozen_kernel != fastest) + (name.route != "unfused"),) for name in steps}

    def packed_kernels():
        assert_repeats(fused, plain, x)
        return [name for name in operators(fused, x) if name in (LINEAR, NEW)]

    monkeypatch.setattr(tuning, "race", race)
    (fused, plain), x = frozen(model()), image(*shape) if len(shape) == 4 else torch.randn(shape)
    assert packed_kernels() == before
    with fusedact.record() as calls:
        fused(x)
    fusedact.tune(calls)
    assert packed_kernels() == after
