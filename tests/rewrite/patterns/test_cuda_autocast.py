"""Under CUDA's autocast, each pattern has the dtype that the original code has."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusedact
from fusedact.activations import TABLE
from tests.rewrite.compare import Gated, Transposed, mlp, net, on_routes, patterns
from tests.support.fake_cuda import fake_cuda_autocast

pytestmark = [pytest.mark.filterwarnings("ignore:fuse found nothing"), on_routes("auto")]

DTYPES = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def cuda():
    with fake_cuda_autocast(), torch.no_grad():
        yield


class Operators(TorchDispatchMode):
    """Notes the names of the fused ops that run."""

    def __init__(self):
        super().__init__()
        self.fused = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fusedact":
            self.fused.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def fused_ops(model, *inputs):
    """Check the fused model's dtype, and list the fused ops that it called."""
    expected = fusedact.unfuse(model)(*inputs)
    fusedact.fuse(model)
    with Operators() as operators:
        actual = model(*inputs)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), [x.dtype for x in inputs]
    return operators.fused


def squared_relu(self, z, r):
    rectified = z.relu()
    return rectified * rectified


def gpt2_gelu(self, z, r):
    return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * torch.pow(z, 3))))


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


# Each head, and the rank of its input and its result. Every axis has 8 elements.
HEADS = {
    "linear": (lambda: nn.Linear(8, 8), 2),
    "addmm": (lambda: Transposed(8, 8), 3),
    "matmul": (lambda: net(lambda self, x: x @ self.w, w=weight(8, 8)), 2),
    "conv1d": (lambda: nn.Conv1d(8, 8, 1), 3),
    "conv3d": (lambda: nn.Conv3d(8, 8, 1), 5),
    "conv_transpose2d": (lambda: nn.ConvTranspose2d(8, 8, 1), 4),
    "folded norm": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)).eval(), 4),
    "mlp": (mlp, 2),
    "gated_mlp": (Gated, 2),
    "batch_norm": (lambda: nn.BatchNorm2d(8), 4),
    "group_norm": (lambda: nn.GroupNorm(2, 8), 4),
    "instance_norm": (lambda: net(lambda self, x: F.instance_norm(x, weight=self.w), w=weight(8)), 4),
}
TAILS = {
    "silu": lambda self, z, r: F.silu(z),
    "residual": lambda self, z, r: (z + r).relu(),
    "residual in place": lambda self, z, r: z.add_(r).relu_(),
    "scale": lambda self, z, r: (3 * z).sin(),
    "layer scale": lambda self, z, r: r + self.gain * z,
    "output stages": lambda self, z, r: F.gelu(z) * r + r,
    "prelu": lambda self, z, r: F.prelu(z, self.gain),
    "residual and prelu": lambda self, z, r: F.prelu(z + r, self.gain),
    "r * r": squared_relu,
    "relu ** 2": lambda self, z, r: z.relu() ** 2,
    "z * z": lambda self, z, r: z * z,
    "pow": gpt2_gelu,
    "softplus": lambda self, z, r: z * F.softplus(z).tanh(),
}


def chain(head, tail):
    return net(lambda self, x, r: tail(self, self.head(x), r), head=head, gain=weight(8))


@pytest.mark.parametrize("head", HEADS)
def test_each_head_with_each_tail(head):
    build, rank = HEADS[head]
    for name, tail in TAILS.items():
        model = chain(build(), tail)
        for dtypes in [(first, second) for first in DTYPES for second in DTYPES]:
            ops = fused_ops(model, *(torch.randn([8] * rank, dtype=dtype) for dtype in dtypes))
            if name == "silu" and (head, dtypes[0]) != ("instance_norm", torch.bfloat16):
                assert ops, "nothing was fused, so nothing was tested"


@pytest.mark.parametrize("name", [name for name in TABLE if hasattr(torch, f"{name}_") and name != "clamp"])
@pytest.mark.parametrize("suffix", ["", "_"], ids=["", "in place"])
def test_each_activation_function(name, suffix):
    function = getattr(torch, name + suffix)
    model = net(lambda self, x: function(self.fc(x)), fc=nn.Linear(8, 8))
    fused_ops(model, torch.randn(8, 8))
    assert len(patterns(model)) == 1


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if entry.module])
def test_each_activation_module(name):
    fused_ops(nn.Sequential(nn.Linear(8, 8), TABLE[name].module()), torch.randn(8, 8))


def gating(self, x, r):
    gate, up = x.chunk(2, -1)
    return self.tail(self, gate, r) * up


@pytest.mark.parametrize("tail", ["silu", "r * r", "relu ** 2", "pow", "softplus"])
def test_gating(tail):
    model = net(lambda self, x: gating(self, self.fc(x), None), fc=nn.Linear(8, 16), tail=TAILS[tail])
    assert fused_ops(model, torch.randn(8, 8)) == ["gated_activation"] * (tail == "silu")


def normalized(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


RMS_NORMS = {
    "llama": lambda self, x: self.weight * normalized(x.float()).to(x.dtype),
    "gemma": lambda self, x: (normalized(x.float()) * (1 + self.weight.float())).type_as(x),
    "call": lambda self, x: F.rms_norm(x, (8,), self.weight.to(x.dtype)),
    "without casts": lambda self, x: self.weight * normalized(x),
}


@pytest.mark.parametrize("name", RMS_NORMS)
@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(name, dtype, weight_dtype):
    model = net(RMS_NORMS[name], weight=nn.Parameter(torch.ones(8, dtype=weight_dtype)))
    is_widened_in_part = (name, dtype) == ("without casts", torch.bfloat16)
    assert fused_ops(model, torch.randn(8, 8, dtype=dtype)) == ["rms_norm"] * (not is_widened_in_part)


@pytest.mark.parametrize("name", ["llama", "gemma", "call"])
def test_rms_norm_keeps_no_float32_copy(name):
    model = fusedact.fuse(net(RMS_NORMS[name], weight=nn.Parameter(torch.ones(8))))
    x, read = torch.randn(4, 8, dtype=torch.bfloat16), []

    class Inputs(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            read.extend(args[:1] if function.namespace == "fusedact" else [])
            return function(*args, **kwargs or {})

    with Inputs():
        model(x)
    assert [id(each) for each in read] == [id(x)]
