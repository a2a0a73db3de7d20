"""Use fusedact on a PyTorch that lacks some private names: `python -m tests.support.later_pytorch NAME[,NAME...] ...`.

Each argument is tried in a fork, which imports fusedact afresh and spares importing PyTorch again. It prints a line of
JSON for each, with the warnings and the routes taken, and fails if any result differs from eager's.
"""

import copy
import functools
import importlib
import inspect
import json
import multiprocessing
import pickle
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

HIDDEN = {}  # the hidden names of each module or other object, by its id


def refuse_fusedact(name, hidden):
    """Fail a lookup that fusedact makes, itself or through pkgutil. PyTorch's own code still needs the name."""
    if name in hidden and sys._getframe(2).f_globals.get("__name__", "").startswith(("fusedact", "pkgutil")):
        raise AttributeError(name)


class HiddenAttribute:
    """Takes the place of a class's attribute, or of one that its instances hold."""

    def __init__(self, cls, name):
        self.name, self.original = name, inspect.getattr_static(cls, name, None)

    def __get__(self, instance, cls):
        refuse_fusedact(self.name, [self.name])
        if self.name in getattr(instance, "__dict__", ()):
            return vars(instance)[self.name]
        return self.original.__get__(instance, cls) if hasattr(self.original, "__get__") else self.original

    def __set__(self, instance, value):
        vars(instance)[self.name] = value


def hiding(base, hidden):
    class Hiding(base):
        def __getattribute__(self, name):
            refuse_fusedact(name, hidden)
            return super().__getattribute__(name)

        def __getattr__(self, name):  # torch.ops finds its ops here
            refuse_fusedact(name, hidden)
            if not hasattr(base, "__getattr__"):
                raise AttributeError(name)
            return super().__getattr__(name)

    return Hiding


def hide(path):
    module, _, attributes = path.partition(":")
    parents, _, name = attributes.rpartition(".")
    owner = functools.reduce(getattr, filter(None, parents.split(".")), importlib.import_module(module))
    if isinstance(owner, type):
        setattr(owner, name, HiddenAttribute(owner, name))
        return
    if id(owner) not in HIDDEN:
        owner.__class__ = hiding(type(owner), HIDDEN.setdefault(id(owner), set()))
    HIDDEN[id(owner)].add(name)


def results(function, *tensors):
    """The output, and the gradient of each tensor."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return y, *torch.autograd.grad(y.square().sum(), leaves)


def try_the_ops(fusedact):
    """Returns the routes that plain calls took."""
    x, w, b = torch.randn(8, 16), torch.randn(16, 16) / 4, torch.randn(16)
    image, filters = torch.randn(2, 16, 5, 5).to(memory_format=torch.channels_last), torch.randn(16, 16, 3, 3) / 12
    wide = torch.randn(256, 256).bfloat16() / 16

    def layer(x):
        return fusedact.linear(x, w, activation="relu")

    def plain_layer(x):
        return F.linear(x, w).relu()

    cases = [
        (lambda *t: fusedact.linear(*t, activation="gelu"), lambda *t: F.gelu(F.linear(*t)), x, w, b),
        (lambda *t: fusedact.conv2d(*t, activation="tanh"), lambda *t: F.conv2d(*t).tanh(), image, filters, b),
        (lambda x, w: fusedact.gated_mlp(x, w, w, w), lambda x, w: (F.silu(x @ w.T) * (x @ w.T)) @ w.T, x, w),
        (lambda x, b: fusedact.apply_activation(x, "prelu", b), F.prelu, x, b),
    ]
    with fusedact.record() as calls:
        for fused, plain, *tensors in cases:
            assert_close(results(fused, *tensors), results(plain, *tensors), rtol=1e-5, atol=1e-5)
            assert_close(fused(*tensors), plain(*tensors))
    assert_close(fusedact.linear(wide, wide, activation="relu"), F.linear(wide, wide).relu())
    assert_close(fusedact.get_fused_dy_activation(x, x.relu(), "relu"), x.relu())

    # What the private names are there to notice.
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(results(layer, x), results(plain_layer, x))
    with fusedact.options(route="auto"), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert_close(forward_ad.unpack_dual(layer(dual)).tangent, forward_ad.unpack_dual(plain_layer(dual)).tangent)
    with FlopCounterMode(display=False) as counter:
        assert_close(results(layer, x), results(plain_layer, x))
    assert counter.get_total_flops() == 4 * 2 * x.numel() * len(w)
    with fusedact.options(route="auto"), fusedact.record() as special:
        assert_close(torch.vmap(layer)(x), plain_layer(x))
        assert_close(layer(torch._efficientzerotensor(8, 16)), plain_layer(torch.zeros(8, 16)))
    assert [call.problem for call in special] == [None, None]  # no kernel was even considered
    block = fusedact.nn.FusedMLP(16, 16, activation="relu")
    block.fc1.register_forward_hook(lambda module, inputs, output: output * 0)
    assert_close(block(x), block.fc2.bias.expand(8, 16))
    return sorted({call.route for call in calls})


def try_fuse(fusedact, freeze):
    """Returns the reasons that the model's calls give for their routes."""
    plain = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 8), nn.GELU())
    plain, x = plain.eval(), torch.randn(2, 4, 4, 4).to(memory_format=torch.channels_last)
    fused = pickle.loads(pickle.dumps(fusedact.fuse(copy.deepcopy(plain), freeze=freeze)))
    with fusedact.record() as calls, torch.no_grad():
        for _ in range(2):  # a snapshot must notice the edit
            assert_close(fused(x), plain(x))
            for model in (fused, plain):
                model[0].weight.mul_(2)
        with torch.device("cpu"):
            assert_close(fused(x), plain(x))
    if not freeze:
        assert_close(results(fused, x), results(plain, x))
    report = fusedact.explain(fused, x)
    assert report.difference < 1e-5 if calls else "lacks" in report.skipped[0].reason
    return sorted({call.reason for call in calls})


def run(names):
    for name in filter(None, names.split(",")):
        hide(name)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fusedact

        # "auto" would leave such small calls unfused. A forced route raises where it cannot run.
        with fusedact.options(route="auto" if fusedact.compat.OBSTACLE else "library"):
            routes = try_the_ops(fusedact)
            fused, frozen = try_fuse(fusedact, freeze=False), try_fuse(fusedact, freeze=True)
    ours = [str(warning.message) for warning in caught if "fuse" in str(warning.message)]
    print(json.dumps({"warnings": ours, "routes": routes, "fused": fused, "frozen": frozen}), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    importlib.import_module("torch._dynamo")  # which a dispatch mode would import again in every fork
    for names in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=run, args=[names])
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"fusedact failed without {names}")
