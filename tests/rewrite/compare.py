"""Compare a fused model with its unfused twin."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import fusedact
from fusedact.policy import vector_rules
from fusedact.policy.comparison import difference
from fusedact.policy.options import STATE
from fusedact.rewrite.backend import rewrite_graph

TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}  # float32 sums in another order
BFLOAT16 = {"rtol": 0.05, "atol": 0.1}  # the fused ops round once where eager rounds after each op


def on_routes(*routes):
    """Marks a test or a module to run on these routes in place of "library". Interpreted kernels make it a slow one."""
    cases = [pytest.param(route, marks=[pytest.mark.slow] if route == "triton" else []) for route in routes]
    return pytest.mark.parametrize("route", cases, indirect=True)


def torchscript(name):
    """A function of torch.jit. Where PyTorch has dropped it, the test is skipped."""
    return getattr(pytest.importorskip("torch.jit"), name, None) or pytest.skip(f"this PyTorch has no jit.{name}")


def bare_1x1():
    """The ops of a 1x1 convolution with nothing to fuse, which is a chain only where it has a vector kernel."""
    return ["conv2d"] if vector_rules.are_default() else []


def ops_of(calls):
    """The ops of recorded calls, all of which must have taken the forced route if there is one."""
    if STATE.route != "auto":
        assert [call.route for call in calls] == [STATE.route] * len(calls)
    return [call.op for call in calls]


class Net(nn.Module):
    """Holds its keyword arguments as attributes. `net` gives it a forward."""

    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


def net(forward, **attributes):
    return type("Net", (Net,), {"forward": forward})(**attributes)


def trained(model):
    """Give every BatchNorm statistics and an affine map that are not the identity, and switch to eval mode."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.running_var, module.weight):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.running_mean, module.bias):
                if tensor is not None:
                    nn.init.uniform_(tensor, -0.3, 0.3)
    return model.eval()


def twins(model, **options):
    """The model fused, and an unfused copy."""
    plain = copy.deepcopy(model)
    return fusedact.fuse(model, **options), plain


def pair(forward, **attributes):
    """Twins with this forward and a linear layer `fc`."""
    return twins(net(forward, fc=nn.Linear(8, 8), **attributes))


def patterns(model):
    return [chain.pattern for chain in fusedact.explain(model).fused]


def reasons(model):
    return {entry.name: entry.reason for entry in fusedact.explain(model).skipped}


def results(model, *args, **kwargs):
    """The outputs, the gradients of the inputs and parameters, and the buffers, after one seeded step."""
    torch.manual_seed(1)
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in args]
    outputs = model(*(x.clone() if torch.is_tensor(x) else x for x in leaves), **kwargs)
    outputs = [y for y in tree_leaves(outputs) if torch.is_tensor(y)]
    sources = [x for x in (*leaves, *model.parameters()) if torch.is_tensor(x) and x.requires_grad]
    loss = sum((y * torch.randn(y.shape).to(y)).sum() for y in outputs)
    gradients = torch.autograd.grad(loss, sources, allow_unused=True) if torch.is_grad_enabled() else ()
    return {"outputs": outputs, "gradients": gradients, "buffers": list(model.buffers())}


def assert_same(fused, plain, *args, tolerance=TOLERANCE, **kwargs):
    """Check values, dtypes, gradients and routes, and return the fused ops that the forward pass called."""
    with fusedact.record() as calls:
        actual = results(fused, *args, **kwargs)
    for kind, wanted in results(plain, *args, **kwargs).items():
        for got, expected in zip(actual[kind], wanted, strict=True):
            assert (got is None) == (expected is None), kind
            if got is not None:
                assert (got.dtype, got.device) == (expected.dtype, expected.device) and not got.isnan().any(), kind
                assert difference(got, expected, rtol=tolerance["rtol"]).element <= tolerance["atol"], kind
    return ops_of(calls)


def compile_and_list(model, **options):
    """Compile with our rewrite and AOTAutograd, and list the fused ops of each forward graph."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def forward_compiler(module, inputs):
        names = [str(node.target).split(".") for node in module.graph.nodes]
        graphs.append([name[1] for name in names if name[0] == "fusedact"])
        return make_boxed_func(module)

    aot = aot_autograd(fw_compiler=forward_compiler, bw_compiler=lambda module, inputs: make_boxed_func(module))
    return torch.compile(model, backend=lambda module, inputs: aot(rewrite_graph(module), inputs), **options), graphs


class Block(nn.Module):
    """A residual block as torchvision writes it, with one ReLU called twice."""

    def __init__(self, channels=4):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 1, bias=False), nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x
        return self.relu(out)


class Gated(nn.Module):
    def __init__(self, width=8, hidden=16):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden)
        self.down, self.act = nn.Linear(hidden, width), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Transposed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.outputs = outputs
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) / 4), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        size = x.size()[:-1] + (self.outputs,)  # noqa: RUF005
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(size)


def llama(layers=2):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False))


def with_lora(model, targets, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(3)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


def layer(activation=None):
    return nn.Sequential(nn.Linear(8, 8), activation or nn.ReLU())


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def resnet_ops():
    return [*["batch_norm"] * 2, *bare_1x1(), *["batch_norm"] * 3]


def resnet():
    """For images of three channels and four classes. Five of its six BatchNorms lead to an activation."""

    def unit(inputs, outputs, size, stride=1):
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))

    def halve(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))

    halving = net(halve, first=unit(8, 16, 3, 2), second=unit(16, 16, 3), shortcut=unit(8, 16, 1, 2))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    return nn.Sequential(*unit(3, 8, 3), nn.ReLU(), Block(8), halving, *head)
