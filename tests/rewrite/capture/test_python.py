"""Ordinary Python that a tracer easily gets wrong. Each model is run beside a twin that has globals of its own."""

import re
import textwrap

import pytest
import torch

import fusedact
from tests.rewrite.compare import assert_same, ops_of, trained
from tests.rewrite.programs import PRELUDE

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing", "ignore:.*(no longer fused|runs unfused)")

HELPERS = """
def widened(t, x): return t if t.dim() >= x.dim() else widened(t[..., None], x)
def masked(module, x, mask):
    STATE["mask"] = mask
    x = module(x)
    STATE["mask"] = None
    return x

torch.utils._pytree.register_pytree_node(Output, lambda output: (list(output.values()), None), None)

def output_of(y): return Output(y)

class Widener(nn.Module):
    def forward(self, t, x): return widened(t, x)
"""


def worlds(body):
    """The globals of a fused and of a plain `model` whose forward runs `body` between two lines of its own."""
    forward = f"def forward(self, x):\n    y = F.relu(self.fc1(x))\n{textwrap.indent(body, '    ')}\n    return y"
    found = {"__name__": __name__}, {"__name__": __name__}
    for world in found:
        exec(PRELUDE + textwrap.indent(forward, "    ") + HELPERS, world)
        torch.manual_seed(0)
        world["model"] = trained(world["Model"]()).train()
        world["model"].widener = world["Widener"]()
    fusedact.fuse(found[0]["model"])
    return found


def assert_alike(fused, plain):
    """Over a few calls, so that state can drift. Returns the fused ops of the last."""
    for sign in (1, -1, 1):
        ops = assert_same(fused["model"], plain["model"], sign * torch.rand(3, 4))
        assert (fused["LOG"], fused["model"].gains) == (plain["LOG"], plain["model"].gains)
    return ops


LOOPS = {
    "on a rank": "t = self.gamma[:3]\nwhile t.dim() < x.dim(): t = t[..., None]\ny = y * t",
    "on a known rank": "t = self.gamma\nwhile t.ndim < x.ndim: t = t.unsqueeze(0)\ny = y * t",
    "on a size": "while y.size(0) < 10: y = torch.cat([y, y])",
    "on values": "while y.sum() > 0.01: y = y * 0.5",
    "until None": "t = x\nwhile t is not None: t, y = self.maybe(t - 1), y + 1",
    "with a break": "while True:\n    y = y * 0.5\n    if y.sum() < 0.01: break",
    "over a size": "for index in range(x.size(0)): y = y + index",
    "that never ends, on a path not taken": "if x.size(0) > 9:\n    while self.flag: pass",
    "over a huge range, on a path not taken": "if x.size(0) > 9: y = y * sum(range(10**15))",
    "over a growing list, on a path not taken": "t = [1]\nif x.size(0) > 9:\n    for n in t: t.append(n)",
    "with many branches": "for index in range(40):\n    if y[0, 0] > index: y = y + 1",
    "by recursion": "y = y * widened(self.gamma[:3], x)",
    "by recursion in a child": "y = y * self.widener(self.gamma[:3], x)",
    "by recursion, before a test for None": (
        "t = self.widener(self.gamma[:3], x)\nu = self.maybe(x)\nif u is None: y = y * t"
    ),
}

STATE = {
    "an object that a child shares": "self.schedule.step()\ny = self.reader(y)",
    "an object that a child steps": "y = self.reader(self.counter(y))",
    "an object that is read around a step": "t = self.schedule.value\ny = self.counter(y) * t * self.schedule.value",
    "a global that is set around a child": "STATE['mask'] = x\ny = self.reader(y)\nSTATE['mask'] = None",
    "a global that is updated around a child": "STATE.update(mask=x)\ny = self.reader(y)\nSTATE.update(mask=None)",
    "a global that a helper sets": "y = masked(self.reader, y, x)",
    "a global that a child changes": "y = self.counter(y) * STATE['gain'] * CONFIG.gain",
    "a property that counts": "y = y * self.ticking",
}

CONTAINERS = {
    "a list plus chunks": "parts = [x]\nparts += self.wide(y).chunk(2, -1)\ny = parts",
    "a list extended by chunks": "parts = [x]\nparts.extend(self.wide(y).chunk(2, -1))\ny = parts",
    "a tuple plus chunks": "parts = (x,)\nparts += self.wide(y).chunk(2, -1)\ny = parts",
    "a list plus a shape": "sizes = [1]\nsizes += y.shape\ny = y.view(sizes)",
    "starred chunks": "y = [x, *self.wide(y).chunk(2, -1)]",
    "a list that is stored, then filled": "out = {}\nout['hidden'] = hidden = []\nhidden.append(y)\ny = out",
    "a list that is nested, then filled": "hidden = []\nout = {'hidden': hidden}\nhidden.append(y)\ny = out",
    "a list that a helper fills": "hidden = []\ncollect(hidden, y)\ny = hidden",
    "an alias of the module's list": "gains = self.gains\ngains += [2.0]\ny = y * sum(gains)",
}

CLASSES = {
    "an instance that is used": "y = Output(y)['y'] * STATE['gain']",
    "an instance that is returned later": "z = Output(y)\nif STATE['gain'] > 3: return z",
    "an instance that a helper returns": "return output_of(y), y * STATE['gain']",
    "instances that a builtin makes": "return tuple(map(Output, (y * STATE['gain'] for _ in range(2))))",
    "an instance that is given one list twice": "found = [y]\nreturn Output(found, rest=found)",
}

BODIES = {f"a loop {name}": body for name, body in LOOPS.items()} | STATE | CONTAINERS | CLASSES


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_it_runs_as_eager_and_its_children_are_fused(body):
    fused, plain = worlds(body)
    assert_alike(fused, plain)
    assert assert_same(fused["model"].reader, plain["model"].reader, torch.randn(3, 4)) == ["linear"]


@pytest.mark.parametrize("call", ["Output(y)", "Output(y * STATE['gain'], rest=(x, None))", "Output(*(y,))"])
def test_a_forward_that_returns_a_new_instance_is_fused(call):
    fused, plain = worlds(f"return {call}")
    for _ in range(2):
        x = torch.randn(3, 4)
        with fusedact.record() as calls:
            result = fused["model"](x)
        assert type(result) is fused["Output"] and ops_of(calls) == ["linear"]
        torch.testing.assert_close(dict(result), dict(plain["model"](x)))
    assert fused["STATE"] == plain["STATE"]


def test_a_cached_property_is_first_evaluated_by_the_model():
    fused, plain = worlds("y = self.reader(y) * self.cached")
    fusedact.explain(fused["model"])
    assert "cached" not in vars(fused["model"])
    for model in (fused["model"], plain["model"]):
        model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    assert "linear" in assert_alike(fused, plain)


@pytest.mark.parametrize(
    "change",
    [
        "Model.forward.__code__ = (lambda self, x: F.gelu(self.fc2(x))).__code__",
        "Model.inner.__code__ = (lambda self, x: -F.gelu(self.fc2(x))).__code__",
        "Model.twice.fget.__code__ = (lambda self: -self.gain).__code__",
        "Reader.forward.__code__ = (lambda self, x: F.gelu(self.fc(x))).__code__",
        "blend.__code__ = (lambda x, y, *, weight: x - y).__code__",
    ],
)
def test_code_that_is_reloaded_runs(change):
    fused, plain = worlds("y = blend(self.reader(y), self.inner(y)) * self.twice")
    assert assert_alike(fused, plain) == ["linear"] * 3
    for world in (fused, plain):
        exec(change, world)
    assert_alike(fused, plain)
    fusedact.fuse(fused["model"])
    assert "linear" in assert_alike(fused, plain)


@pytest.mark.parametrize(
    "effect",
    ["y = self.block(y)", "y = F.relu(self.norm(y))", "y = self.drop(y)", "self.total.add_(1)", "x.mul_(2)", "note(y)"],
)
@pytest.mark.parametrize(
    "check", ["assert y.size(0) < 4, 'too long'", "check(y)", "torch._assert(y.size(0) < 4, 'too long')"]
)
def test_what_comes_before_a_failing_check_happens_once(effect, check):
    outcomes = []
    for world in worlds(f"{effect}\n{check}"):
        torch.manual_seed(0)
        x = torch.randn(5, 4)
        with pytest.raises((AssertionError, ValueError), match=r"too long|too many rows: 5"):
            world["model"](x)
        outcomes.append((x, list(world["model"].buffers()), torch.rand(1), world["LOG"]))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("targets", ["a,", "a, b, c"])
def test_a_wrong_count_to_unpack_is_pythons_own_error(targets):
    fused, plain = worlds(f"{targets} = y.chunk(2)")
    with pytest.raises(ValueError, match="values to unpack") as expected:
        plain["model"](torch.randn(4, 4))
    with pytest.raises(ValueError, match=re.escape(str(expected.value))):
        fused["model"](torch.randn(4, 4))
