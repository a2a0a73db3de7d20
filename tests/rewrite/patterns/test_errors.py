"""A fused model raises what the original raises, and has NaN only where the original has."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fusedact
from tests.rewrite.compare import Transposed, net, ops_of, trained, twins

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")


def weights(forward, **shapes):
    return net(forward, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})


def retyped(model, name, dtype):
    """The model in bfloat16, but for the parameters and buffers under this name."""
    for key, tensor in model.bfloat16().state_dict(keep_vars=True).items():
        if key.startswith(name) and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return model


def sum_into_a_row(self, x):
    row = self.b(x[:1])
    row += self.a(x)
    return row.relu()


BATCH, IMAGES = torch.randn(2, 5, 8), torch.randn(2, 4, 5, 5)
REFUSED = {
    "mm of a batch": (weights(lambda self, x: x.mm(self.w).relu(), w=(8, 8)), BATCH),
    "mm with a vector": (weights(lambda self, x: torch.mm(x, self.w).relu(), w=(8,)), BATCH[0]),
    "mm with a transposed weight": (weights(lambda self, x: x.mm(self.w.T).relu(), w=(8, 8)), BATCH),
    "mm in a block": (weights(lambda self, x: F.linear(x, self.w).relu().mm(self.w.T), w=(8, 8)), BATCH),
    "addmm of a batch": (weights(lambda self, x: torch.addmm(self.b, x, self.w).relu(), w=(8, 8), b=(8,)), BATCH),
    "view of a transposed batch": (nn.Sequential(Transposed(8, 8), nn.ReLU()), BATCH.transpose(0, 1)),
    "one bias for all channels": (
        weights(lambda self, x: F.conv2d(x, self.w, self.b).relu(), w=(4, 4, 1, 1), b=(1,)),
        IMAGES,
    ),
    "float32 bias": (retyped(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), "0.bias", torch.float32), BATCH[0].bfloat16()),
    "float32 bias in a block": (
        retyped(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), "2.bias", torch.float32),
        BATCH[0].bfloat16(),
    ),
    "float32 slope": (retyped(nn.Sequential(nn.Linear(8, 8), nn.PReLU()), "1", torch.float32), BATCH[0].bfloat16()),
    "float16 statistics": (
        retyped(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).eval(), "1", torch.float16),
        IMAGES.bfloat16(),
    ),
    "a sum that enlarges its target": (net(sum_into_a_row, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), BATCH[0]),
    "a probability of 2": (net(lambda self, x: F.dropout(self.fc(x), 2, False).relu(), fc=nn.Linear(8, 8)), BATCH),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("case", REFUSED)
@torch.no_grad()
def test_what_pytorch_refuses_raises_the_same_error(case, freeze):
    model, x = REFUSED[case]
    with pytest.raises((RuntimeError, ValueError)) as expected:
        fusedact.unfuse(model).eval()(x)
    with pytest.raises(expected.type) as actual:
        fusedact.fuse(model, freeze=freeze)(x)
    assert str(actual.value) == str(expected.value)


def test_mm_of_matrices_is_fused():
    fused, plain = twins(weights(lambda self, x: x.mm(self.w).relu(), w=(8, 8)))
    with fusedact.record() as calls:
        assert_close(fused(BATCH[0]), plain(BATCH[0]))
    assert ops_of(calls) == ["matmul"]


HEADS = {
    "bias": lambda: nn.Linear(8, 8),
    "norm": lambda: trained(nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))),
}
SCALES = {
    "number": lambda value: value,
    "scalar": lambda value: nn.Buffer(torch.tensor(value)),
    "one channel": lambda value: nn.Buffer(torch.tensor([value] + [1.0] * 7)),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("kind", SCALES)
@pytest.mark.parametrize("value", [math.inf, -math.inf, 3e38, 2.0])
@torch.no_grad()
def test_a_scale_goes_into_the_bias_only_if_it_cannot_overflow(value, kind, head, freeze):
    model = net(lambda self, x: torch.sigmoid(self.head(x) * self.s), head=HEADS[head](), s=SCALES[kind](value))
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.fill_(-2)
    (fused, plain), x = twins(model.eval(), freeze=freeze), torch.randn(64, 8) * 5
    with fusedact.record() as calls:
        assert_close(fused(x), plain(x))
    assert ops_of(calls) == ["linear"] * (value == 2)


def test_a_divisor_whose_inverse_is_infinite():
    fused, plain = twins(net(lambda self, x: self.fc(x).relu() / 1e-40, fc=nn.Linear(8, 8)))
    assert_close(fused(BATCH), plain(BATCH))
