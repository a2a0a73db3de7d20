"""Python that could mislead a trace. Each forward has a chain, and must behave as written, fused or not."""

import random
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from tests.rewrite.compare import Block, assert_same, layer, net, reasons, trained, twins

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")

SCALE = 1.0
CALLS = 0
CONFIG = types.SimpleNamespace(scale=1.0)
SCALES = {"scale": 1.0}


def pair(forward, **attributes):
    return twins(net(forward, fc=nn.Linear(8, 8), **attributes))


@pytest.fixture
def x():
    return torch.randn(5, 8)


def test_tracing_has_no_side_effects(capsys):
    def forward(self, x):
        print("called")
        self.log.append(1)
        return self.block(x) * torch.rand(1)

    model = net(forward, block=trained(Block()).train(), log=[])
    state = torch.get_rng_state()
    fusedact.explain(fusedact.fuse(model))
    assert model.block.bn1.num_batches_tracked == 0
    assert model.log == [] and capsys.readouterr().out == ""
    assert torch.equal(torch.get_rng_state(), state)


def test_attribute_writes(x):
    def forward(self, x):
        self.count += 1
        return F.relu(self.fc(x)) * self.count

    fused, plain = pair(forward, count=0)
    for _ in range(3):
        assert_same(fused, plain, x)
    assert "writes the attribute count" in reasons(fused)[""]


def test_container_writes(x):
    def forward(self, x):
        self.seen.append(1)
        self.last["y"] = y = F.relu(self.fc(x))
        return y

    fused, _ = pair(forward, seen=[], last={})
    assert fused(x) is fused.last["y"]
    assert fused.seen == [1]


def test_a_list_argument_is_the_callers(x):
    def forward(self, x, found):
        found.append(F.relu(self.fc(x)))

    fused, _ = pair(forward)
    fused(x, found := [])
    assert len(found) == 1


def test_state_that_a_child_changes(x):
    def count(self, x):
        self.calls += 1
        return x

    fused, plain = pair(lambda self, x: F.relu(self.fc(self.child(x))) * self.child.calls, child=net(count, calls=0))
    for _ in range(2):
        assert_same(fused, plain, x)


def test_random_numbers_are_drawn_at_each_call(x):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) * torch.rand(8) * random.random())
    outputs = []
    for model in (fused, plain):
        random.seed(0)
        torch.manual_seed(0)
        outputs.append([model(x), model(x)])
    torch.testing.assert_close(*outputs)
    assert len(fusedact.explain(fused).fused) == 1


def test_plain_tensor_attributes_are_read_at_each_call(x):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) * (self.gain + 1), gain=torch.ones(8))
    fused(x)
    fused.gain = plain.gain = torch.randn(8)
    assert assert_same(fused, plain, x) == ["linear"]


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda: SCALE, lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
        (lambda: CONFIG.scale, lambda patch: patch.setattr(CONFIG, "scale", 3.0)),
        (lambda: SCALES["scale"], lambda patch: patch.setitem(SCALES, "scale", 3.0)),
        (lambda: getattr(CONFIG, "other", 1.0), lambda patch: patch.setattr(CONFIG, "other", 3.0, raising=False)),
    ],
)
def test_mutable_globals(x, monkeypatch, read, change):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) * read())
    assert assert_same(fused, plain, x) == ["linear"]
    change(monkeypatch)
    assert assert_same(fused, plain, x) == ["linear"]


def test_mutable_closure(x):
    slope = 0.1
    fused, plain = pair(lambda self, x: F.leaky_relu(self.fc(x), slope))
    fused(x)
    slope = 0.7
    assert assert_same(fused, plain, x) == ["linear"]


def test_global_writes(x, monkeypatch):
    def count():
        global CALLS
        CALLS += 1

    def forward(self, x):
        count()
        return F.relu(self.fc(x)) * CALLS

    monkeypatch.setitem(globals(), "CALLS", 0)
    fused, plain = pair(forward)
    assert CALLS == 0
    for expected in (1, 2):
        torch.testing.assert_close(fused(x), F.relu(plain.fc(x)) * expected)


def test_isinstance(x):
    def forward(self, x):
        return F.relu(self.fc(x)) if isinstance(x, torch.Tensor) else -F.relu(self.fc(x[0]))

    fused, plain = pair(forward)
    assert assert_same(fused, plain, x) == ["linear"]
    assert_same(fused, plain, (x,))


def checks_directly(self, x):
    y = F.relu(self.fc(x))
    return y if self.child(x) is None else -y


def checks_through_a_variable(self, x):
    y, extra = F.relu(self.fc(x)), self.child(x)
    return y if extra is None else -y


def negate_unless_none(y, extra):
    return y if extra is None else -y


def checks_in_a_helper(self, x):
    return negate_unless_none(F.relu(self.fc(x)), self.child(x))


@pytest.mark.parametrize("forward", [checks_directly, checks_through_a_variable, checks_in_a_helper])
def test_child_that_may_return_none(x, forward):
    fused, plain = pair(forward, child=net(lambda self, x: None if x.sum() > 0 else x))
    assert_same(fused, plain, x.abs())
    assert_same(fused, plain, -x.abs())


def test_identity_of_tensors(x):
    fused, plain = pair(lambda self, x, y: F.relu(self.fc(x)) * (2 if x is y else 1))
    torch.testing.assert_close(fused(x, x), plain(x, x))


def test_grad_mode(x):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) * (2 if torch.is_grad_enabled() else 3))
    assert_same(fused, plain, x)
    with torch.no_grad():
        assert_same(fused, plain, x)


@pytest.mark.parametrize("context", [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_with_blocks(x, context):
    def forward(self, x):
        with context():
            z = self.fc(x)
        return F.relu(z) * x

    fused, plain = pair(forward)
    assert assert_same(fused, plain, x) == []


def test_try_except():
    def forward(self, x):
        try:
            return F.relu(self.fc(x))
        except RuntimeError:
            return x

    fused, plain = pair(forward)
    assert_same(fused, plain, torch.randn(5, 3))
    assert "try or with" in reasons(fused)[""]


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.sum() > 0,
        lambda x: x.size(0) > 2,
        lambda x: len(x) > 2,
        lambda x: f"{x.shape[0]}" == "5",
        lambda x: x.shape[0] in {5},
    ],
)
def test_branches(condition):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) if condition(x) else torch.tanh(self.fc(x)))
    assert_same(fused, plain, torch.ones(5, 8))
    assert_same(fused, plain, -torch.ones(1, 8))


def test_input_checks_still_raise(x):
    def forward(self, x):
        torch._assert(x.dim() == 2, f"not a matrix: {x.shape}")
        if x.size(0) > 5:
            raise ValueError(f"too many rows: {x.size(0)}")
        return F.relu(self.fc(x))

    fused, plain = pair(forward)
    assert assert_same(fused, plain, x) == ["linear"]
    with pytest.raises(ValueError, match="too many rows: 6"):
        fused(torch.randn(6, 8))
    with pytest.raises(AssertionError, match=r"not a matrix: torch.Size\(\[8\]\)"):
        fused(torch.randn(8))


def test_optional_arguments(x):
    def forward(self, x, mask=None, *, flip=False, gain=1.0):
        y = F.relu(self.fc(x)) * gain
        y = y if mask is None else y * mask
        return {"y": -y if flip else y}

    fused, plain = pair(forward)
    for args, kwargs in [((), {}), ((x,), {}), ((None,), {"flip": True}), ((), {"gain": 2.0}), ((), {"gain": 3.0})]:
        assert assert_same(fused, plain, x, *args, **kwargs) == ["linear"]


def test_super_and_module_lists(x):
    class Base(nn.Module):
        def forward(self, x):
            for index, each in enumerate(self.layers):
                x = F.relu(each(x)) if index < len(self.layers) - 1 else self.layers[-1](x)
            return x

    class Derived(Base):
        def forward(self, x):
            return torch.tanh(super().forward(x))

    model = Derived()
    model.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    assert assert_same(*twins(model), x) == ["linear"] * 3


def test_patched_functions_and_classes(x, monkeypatch):
    fused, plain = twins(layer())
    fused(x)
    monkeypatch.setattr(F, "relu", lambda z, inplace: torch.sin(z))
    assert_same(fused, plain, x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight)
    assert_same(fused, plain, x)
    monkeypatch.setattr(nn.Sequential, "forward", lambda self, x: self[0](x) * 2)
    assert_same(fused, plain, x)


def test_changed_attributes_and_children(x):
    fused, plain = twins(layer(nn.LeakyReLU(0.1)))
    fused(x)
    for model in (fused, plain):
        model[1].negative_slope = 0.5
        model[0].bias = None
    assert assert_same(fused, plain, x) == ["linear"]
    for model in (fused, plain):
        model[1] = nn.Tanh()
        model.append(nn.Softmax(-1))
    assert assert_same(fused, plain, x) == ["linear"]


def test_an_attribute_that_keeps_changing(x):
    fused, plain = twins(layer(nn.LeakyReLU(0.1)))
    with pytest.warns(UserWarning, match="changed too often") as caught:
        for step in range(12):
            fused[1].negative_slope = plain[1].negative_slope = step / 20
            assert_same(fused, plain, x)
    assert len(caught) == 1


def test_intermediates_are_freed_early(x):
    references = []

    def remember(self, x):
        alive = [reference() is not None for reference in references]
        references.append(weakref.ref(x))
        self.alive = alive
        return x + 1

    spies = [net(remember) for _ in range(3)]
    with torch.no_grad():
        fusedact.fuse(nn.Sequential(*layer(), *spies))(x)
    assert spies[-1].alive == [False, False]


@pytest.mark.parametrize("flat", [True, False])
def test_work_grows_linearly(flat):
    def calls(count):
        units = [[nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(1)] for _ in range(count)]
        model = nn.Sequential(*(sum(units, []) if flat else (nn.Sequential(*unit) for unit in units)))  # noqa: RUF017
        events, previous = [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            fusedact.fuse(model)
        finally:
            sys.setprofile(previous)
        return len(events)

    calls(1)
    assert calls(40) < 4.2 * calls(10)
