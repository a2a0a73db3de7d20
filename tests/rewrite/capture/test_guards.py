"""A variant is passed over when anything that its trace read has changed."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from fusedact.rewrite.capture.marks import SITE
from fusedact.rewrite.install import sites
from tests.rewrite.compare import assert_same, layer, net, pair, reasons, twins

SCALE = 1.0
CONFIG = types.SimpleNamespace(scale=1.0)
SCALES = {"scale": 1.0}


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


def test_optional_child_fetched_with_getattr(x):
    def forward(self, x):
        x = F.relu(self.fc(x))
        extra = getattr(self, "extra", None)
        return x if extra is None else extra(x)

    fused, plain = pair(forward)
    assert assert_same(fused, plain, x) == ["linear"]
    fused.extra = plain.extra = nn.Softmax(-1)
    assert assert_same(fused, plain, x) == ["linear"]


def test_a_call_that_cannot_be_traced_warns(x):
    fused, plain = pair(lambda self, x, count=1: F.relu(self.fc(x)) * len([0] * count))
    with pytest.warns(UserWarning, match=r"Net.forward is no longer fused: it mixes a list .*test_guards.py:\d+"):
        assert assert_same(fused, plain, x, 2) == []


def test_optional_arguments(x):
    def forward(self, x, mask=None, *, flip=False, gain=1.0):
        y = F.relu(self.fc(x)) * gain
        y = y if mask is None else y * mask
        return {"y": -y if flip else y}

    fused, plain = pair(forward)
    for args, kwargs in [((), {}), ((x,), {}), ((None,), {"flip": True}), ((), {"gain": 2.0}), ((), {"gain": 3.0})]:
        assert assert_same(fused, plain, x, *args, **kwargs) == ["linear"]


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


def variants_of(module):
    (variants,) = vars(module)[SITE].variants.values()
    return variants


def drop_path(self, x):
    y = self.fc(x)
    if self.value == 0.0:
        return x + y
    keep = 1 - self.value
    mask = y.new_empty((y.shape[0], 1)).bernoulli_(keep)
    if keep > 0.0:
        mask.div_(keep)
    return x + y * mask


def with_momentum(self, x):
    return F.relu(F.batch_norm(x, self.mean, self.variance, training=True, momentum=self.value))


@pytest.mark.parametrize(
    ("forward", "ops"),
    [
        (lambda self, x: (x + self.fc(x) * self.value).to(x.dtype).relu(), ["linear"]),
        (lambda self, x: x + self.fc(x).relu() * (2 / (1 + self.value) if self.value < 2 else 1), ["linear"]),
        (drop_path, ["linear"]),
        (with_momentum, ["batch_norm"]),
    ],
    ids=["strength", "arithmetic", "drop path", "momentum"],
)
def test_a_number_that_changes_is_an_operand(x, forward, ops):
    fused, plain = pair(forward, value=0.5, mean=nn.Buffer(torch.zeros(8)), variance=nn.Buffer(torch.ones(8)))
    for step in range(1, 11):
        fused.value = plain.value = step / 20
        assert assert_same(fused, plain, x) == ops
    assert len(variants_of(fused)) == 2
    for fused.value in (0.0, 1.0, 1, 0.25):
        plain.value = fused.value
        assert assert_same(fused, plain, x) == ops


@pytest.mark.parametrize(
    "use",
    [
        lambda value: 2 if value > 0.35 else 3,
        lambda value: 2 if value in {0.3} else 3,
        lambda value: max(value, 0.35),
        lambda value: int(value * 10),
        lambda value: len(str(value * 3)),
        lambda value: value**2 if isinstance(value, float) else 0,
        lambda value: 1 / (value - 0.4) if value - 0.4 else 7,
    ],
)
@pytest.mark.filterwarnings("ignore:.*no longer fused")
def test_what_python_makes_of_a_changing_number_is_guarded(x, use):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) * use(self.value), value=0.1)
    for fused.value in (0.1, 0.2, 0.3, 0.4, 0.5, 0.3):
        plain.value = fused.value
        assert assert_same(fused, plain, x) == ["linear"]


def test_old_variants_make_room_for_new_ones(x):
    fused, plain = twins(layer(nn.LeakyReLU(0.1)))
    for step in range(12):
        fused[1].negative_slope = plain[1].negative_slope = step / 20
        assert assert_same(fused, plain, x) == ["linear"]
    assert len(variants_of(fused)) == 8


def test_a_state_that_never_settles_is_not_traced_at_each_call(x, monkeypatch):
    monkeypatch.setattr(sites, "_CALLS_PER_TRACE", 10)
    monkeypatch.setattr(sites, "_MAX_CREDIT", 20)
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) * self.step, step=0)
    ops = []
    with pytest.warns(UserWarning, match="keeps changing") as caught:
        for fused.step in (1, 2, 3, 4, *[5] * 10):
            plain.step = fused.step
            ops.append(assert_same(fused, plain, x))
    assert ops[:4] == [["linear"], ["linear"], [], []] and ops[-1] == ["linear"]
    assert len(caught) == 1


def test_a_key_that_changes_to_an_equal_one():
    fused, plain = pair(lambda self, x: (self.fc(x).relu(), x.long() * next(iter(self.table))), table={1: None})
    fused(x := torch.randn(5, 8))
    fused.table = plain.table = {1.0: None}
    assert assert_same(fused, plain, x) == ["linear"]


@pytest.mark.parametrize("name", ["gain", "weight"])
def test_a_property_that_is_added_later(x, name):
    fused, plain = pair(lambda self, x: self.fc(x).relu() * self.gain * self.weight, gain=2, weight=nn.Parameter(x + 1))
    fused(x)
    setattr(type(fused), name, property(lambda self: 5))
    torch.testing.assert_close(fused(x), plain(x))


def test_defaults_that_are_set_on_a_fused_method(x):
    child = net(lambda self, x, gain=2: self.fc(x).relu() * gain, fc=nn.Linear(8, 8))
    model = fusedact.fuse(net(lambda self, x: x + self.child(x), child=child))
    model(x)
    type(child).forward.__defaults__ = (3,)
    torch.testing.assert_close(model(x), x + child.fc(x).relu() * 3)
    type(child).forward.__defaults__ = (4,)
    torch.testing.assert_close(child(x), child.fc(x).relu() * 4)


def test_a_parameter_that_is_hidden_by_a_plain_attribute(x):
    fused, plain = twins(layer())
    fused(x)
    vars(fused[0])["weight"] = vars(plain[0])["weight"] = torch.randn(8, 8)
    torch.testing.assert_close(fused(x), plain(x))


@pytest.mark.filterwarnings("ignore:fuse found nothing")
def test_arithmetic_on_an_attribute_that_is_named_like_a_tensor_method():
    fused, _ = pair(lambda self, x, options: F.relu(self.fc(x)) * (options.size - 1))
    assert "reads the attribute size" in reasons(fused)[""]
