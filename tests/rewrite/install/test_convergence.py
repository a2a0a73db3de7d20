"""A small ResNet learns with `fuse` as it does without."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusedact
from tests.rewrite.compare import TOLERANCE, on_routes, ops_of, resnet, resnet_ops, twins


def batch(size):
    """Noisy stripes, whose direction and width are the class."""
    labels = torch.randint(4, (size,))
    stripes = [torch.arange(8.0).div(width).floor().remainder(2).expand(3, 8, 8) for width in (1, 2)]
    images = torch.stack([*stripes, *(each.mT for each in stripes)])[labels]
    return images + torch.randn(images.shape), labels


def train(model, steps, batch_size, autocast=False):
    """The loss of each step."""
    torch.manual_seed(0)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    for _ in range(steps):
        images, labels = batch(batch_size)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.slow
def test_two_hundred_steps():
    fused, plain = twins(resnet())
    with fusedact.record() as calls:
        losses = train(fused, 200, 16)
    assert ops_of(calls) == resnet_ops() * 200
    assert losses[-20:].mean() < losses[:20].mean() / 5
    assert_close(losses, train(plain, 200, 16), **TOLERANCE)
    assert_close(fused.state_dict(), plain.state_dict(), **TOLERANCE)


@on_routes("library", "triton")
@pytest.mark.parametrize("autocast", [False, True])
def test_a_few_steps(autocast, route, launches):
    fused, plain = twins(resnet().to(memory_format=torch.channels_last))
    with fusedact.record() as calls:
        losses = train(fused, 3, 4, autocast)
    assert ops_of(calls) == resnet_ops() * 3
    assert bool(launches) == (route == "triton")
    tolerance = {"rtol": 0.02, "atol": 0.02} if autocast else TOLERANCE
    assert_close(losses, train(plain, 3, 4, autocast), **tolerance)
    assert_close(fused.state_dict(), plain.state_dict(), **tolerance)
