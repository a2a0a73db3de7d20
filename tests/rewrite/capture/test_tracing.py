"""Python that could mislead a trace. Each forward has a chain, and must behave as written, fused or not."""

import copy
import random
import sys
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from tests.rewrite.compare import Block, assert_same, layer, net, ops_of, pair, reasons, trained, twins

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")

CALLS = 0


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


@pytest.mark.parametrize("store", ["feature", "features"])
def test_state_that_a_hook_leaves(x, store):
    def forward(self, x):
        self.backbone(x)
        return F.relu(self.fc(self.feature if store == "feature" else self.features[-1]))

    def keep(model, output):
        model.feature = output
        model.features.append(output)

    plain = net(forward, backbone=layer(), fc=nn.Linear(8, 8), feature=None, features=[x])
    fused = copy.deepcopy(plain)
    for model in (fused, plain):
        model.backbone[1].register_forward_hook(lambda _, args, output, model=model: keep(model, output))
    fusedact.fuse(fused)
    for step in range(2):
        assert_same(fused, plain, x + step)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.skip = nn.Linear(8, 8), None

    def keep(self, value):
        self.skip = value

    def forward(self, x):
        return self.fc(x) if self.skip is None else self.fc(x) + self.skip


def assigns(head, y):
    head.skip = y


def calls_its_method(head, y):
    head.keep(y)


def uses_setattr(head, y, name="skip"):
    setattr(head, name, y)


def siblings(write, by):
    model = net(lambda self, x: F.relu(self.head(self.backbone(x))), backbone=layer(), head=Head())
    if by == "a hook":
        model.backbone[0].register_forward_hook(lambda module, args, y: write(model.head, y))
    else:

        def forward(self, x):
            write(self.others[0], x)
            return x

        model.backbone = net(forward, others=[model.head])
    return model


@pytest.mark.parametrize("by", ["a hook", "a refused child"])
@pytest.mark.parametrize("write", [assigns, calls_its_method, uses_setattr])
def test_a_sibling_that_is_changed_during_the_call(x, write, by):
    fused, plain = fusedact.fuse(siblings(write, by)), siblings(write, by)
    plain.load_state_dict(fused.state_dict())
    for step in range(2):
        assert_same(fused, plain, x + step)


def test_a_change_that_no_bytecode_shows_is_an_error_and_no_wrong_result(x):
    model = fusedact.fuse(siblings(lambda head, y: vars(head).update(skip=y), "a hook"))
    with pytest.raises(RuntimeError, match=r"head\.skip changed during the call of backbone.*exclude"):
        model(x)


def test_a_size_stays_a_size(x):
    size = torch.Size([5, 8])
    fused, _ = pair(lambda self, x: (self.fc(x).relu().view(self.size), self.size, (self.size,)), size=size)
    with fusedact.record() as calls:
        _, alone, (nested,) = fused(x)
    assert ops_of(calls) == ["linear"]
    assert type(alone) is type(nested) is torch.Size and alone == size


@pytest.mark.parametrize("chains", [200, 1])
def test_200_nested_modules(x, chains):
    fc, model = nn.Linear(8, 8), nn.Identity()
    for level in range(200):
        model = nn.Sequential(fc, nn.ReLU(), model) if level < chains else nn.Sequential(model)
    expected = model(x)
    with fusedact.record() as calls:
        torch.testing.assert_close(fusedact.fuse(model)(x), expected, rtol=1e-4, atol=1e-4)
    assert ops_of(calls) == ["linear"] * chains


def test_a_stateful_child_costs_its_parent_nothing(x):
    def log(self, x):
        self.log.append(1)
        return x

    fused, plain = pair(lambda self, x: F.relu(self.fc(self.child(x))), child=net(log, log=[]))
    assert assert_same(fused, plain, x) == ["linear"]
    assert fused.child.log == [1]


def test_special_methods_called_by_name(x):
    fused, plain = pair(lambda self, x: x.__add__(1) * F.relu(self.fc(x)))
    assert assert_same(fused, plain, x) == ["linear"]


@pytest.mark.parametrize(("draw", "ops"), [(lambda: torch.rand(()), ["linear"]), (random.random, [])])
def test_random_numbers_are_drawn_at_each_call(x, draw, ops):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) * draw())
    outputs = []
    for model in (fused, plain):
        random.seed(0)
        torch.manual_seed(0)
        with fusedact.record() as calls:
            outputs.append([model(x), model(x)])
        assert ops_of(calls) == (ops * 2 if model is fused else [])
    torch.testing.assert_close(*outputs)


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
    assert assert_same(fused, plain, (x,)) == ["linear"]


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


def is_none(value):
    return value is None


def is_true(value):
    return value is True


def stored(options):
    mean = options.mean
    return mean is None


class Options(nn.Module):
    def forward(self, x):
        return types.SimpleNamespace(norm=False, type="pre", mean=None, data=None, dtype=None, std=1.0)


@pytest.mark.parametrize("source", ["argument", "child"])
@pytest.mark.parametrize(
    "test",
    [
        lambda options: not options.norm,
        lambda options: options.type == "pre",
        lambda options: options.type in {"pre", "post"},
        lambda options: options.mean is None,
        lambda options: options.dtype is None,
        lambda options: is_none(options.mean),
        lambda options: is_none(options.data),
        lambda options: isinstance(options.std, float),
        stored,
    ],
)
def test_fields_named_like_a_tensors_attributes(x, source, test):
    def forward(self, x, given):
        y = F.relu(self.fc(x))
        return y * 2 if test(self.options(x) if source == "child" else given) else y

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no longer fused")
        assert_same(*pair(forward, options=Options()), x, Options()(x))


@pytest.mark.parametrize("test", [lambda x: x.is_cpu is True, lambda x: is_true(x.dim() == 2)])
def test_identity_of_computed_flags(x, test):
    assert_same(*pair(lambda self, x: F.relu(self.fc(x)) * (2 if test(x) else 1)), x)


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.cache = nn.ReLU(), torch.ones(())

    def flip(self):
        self.act, self.cache, self.training = nn.Tanh(), None, False

    def forward(self, x):
        return x if self.training else -x


@pytest.mark.parametrize(
    "use",
    [
        lambda switch, y: switch(y),
        lambda switch, y: y * switch.training,
        lambda switch, y: switch.act(y),
        lambda switch, y: y * (switch.cache is None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no longer fused")
def test_mode_children_and_tensors_changed_during_the_call(x, use):
    def forward(self, x):
        self.switch.flip()
        return use(self.switch, F.gelu(self.fc(x)))

    assert_same(*pair(forward, switch=Switch()), x)


def test_a_new_tensor_may_lie_on_another_device(x):
    def forward(self, x):
        return self.fc(x).relu() * (2 if x.new_zeros(1, device="meta").is_cpu else 3)

    assert assert_same(*pair(forward), x) == ["linear"]
