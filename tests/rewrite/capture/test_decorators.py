"""A forward whose decorators cannot be traced."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import fusedact
from tests.rewrite.compare import Net, assert_same, net, pair, patterns, reasons, twins


def body(self, x, shift=0.0):
    return self.fc(x).relu() + shift


def logged(function, log=lambda name: None):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        try:
            return function(*args, **kwargs) * 2
        finally:
            log(function.__name__)

    return wrapper


class Checkpointed(Net):
    """As in transformers: each subclass's forward is wrapped, and only the outermost wrapper checkpoints."""

    def __init_subclass__(cls):
        forward = cls.forward

        @functools.wraps(forward)
        def wrapper(self, x):
            if type(self).forward is wrapper:
                return checkpoint(forward, self, x, use_reentrant=False)
            return forward(self, x)

        cls.forward = wrapper


class Layer(Checkpointed):
    def forward(self, x):
        return self.fc(x).relu()


def passes(model):
    """How often the fused layer runs in a training step."""
    with fusedact.record() as calls, set_checkpoint_early_stop(False):
        model(torch.randn(5, 8)).sum().backward()
    return len(calls)


@pytest.mark.parametrize("freeze", [False, True])
def test_each_decorator_runs_once_and_sees_the_function_that_it_wrapped(freeze):
    log = []
    fused, plain = twins(net(logged(logged(body, log.append), log.append), fc=nn.Linear(8, 8)).eval(), freeze=freeze)
    assert patterns(fused) == ["linear + relu"]
    assert not log
    with torch.set_grad_enabled(not freeze):
        assert assert_same(fused, plain, torch.randn(5, 8), shift=1.0) == ["linear"]
    assert log == ["body"] * 4


def test_no_grad_and_autocast_hold_around_the_body():
    fused, _ = pair(torch.no_grad()(torch.autocast("cpu")(body)))
    with fusedact.record() as calls:
        y = fused(torch.randn(5, 8))
    assert (len(calls), y.requires_grad, y.dtype) == (1, False, torch.bfloat16)


def test_a_decorator_may_pass_self_by_name():
    @functools.wraps(inner := body)
    def by_name(self, x):
        with torch.enable_grad():
            return inner(self=self, x=x)

    assert_same(*pair(by_name), torch.randn(5, 8))


@pytest.mark.filterwarnings("ignore:fuse found nothing")
def test_a_wrapper_that_finds_the_function_elsewhere_is_reported():
    @functools.wraps(body)
    def wrapper(self, x):
        with torch.enable_grad():
            return body(self, x)

    fused, plain = pair(wrapper)
    assert assert_same(fused, plain, torch.randn(5, 8)) == []
    assert "has a try or with block" in reasons(fused)[""]


def test_a_forward_that_is_replaced_later_runs():
    fused, plain = pair(logged(body))
    fused(x := torch.randn(5, 8))
    type(plain).forward = logged(lambda self, x: self.fc(x).tanh())
    assert_same(fused, plain, x)
    assert assert_same(fusedact.fuse(fused), plain, x) == ["linear"]


def test_a_subclass_with_another_body_runs_its_own():
    class Negated:
        def forward(self, x):
            return -super().forward(x)

    fused, plain = pair(logged(body))
    for model in (fused, plain):
        model.__class__ = type("Wrapped", (Negated, type(model)), {})
    assert_same(fused, plain, torch.randn(5, 8))


def test_the_outermost_wrapper_still_checkpoints():
    fused, plain = twins(Layer(fc=nn.Linear(8, 8)))
    assert_same(fused, plain, torch.randn(5, 8))
    assert [passes(model) for model in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)))] == [2, 2, 2]
    assert type(fusedact.unfuse(fused)) is Layer


def test_a_subclass_that_adds_a_wrapper_checkpoints_once():
    fused = fusedact.fuse(Layer(fc=nn.Linear(8, 8)))
    fused.__class__ = type("Sharded", (type(fused),), {})
    assert passes(fused) == 2
    assert passes(fusedact.fuse(fused)) == 2


def test_compiling_keeps_the_checkpoint():
    fused, plain = twins(Layer(fc=nn.Linear(8, 8)))
    graphs = []
    compiled = torch.compile(fused, backend=lambda module, _: graphs.append(module.code) or module, fullgraph=True)
    assert_close(compiled(x := torch.randn(5, 8)), plain(x))
    assert "checkpoint" in graphs[0]


@pytest.mark.filterwarnings("ignore:fuse found nothing")
def test_a_forward_that_is_compiled_as_a_whole():
    assert_same(*pair(torch.compile(body, backend="eager", fullgraph=True)), torch.randn(5, 8))


def test_a_decorator_that_compiles_the_function_at_each_call():
    @functools.wraps(inner := body)
    def wrapper(self, x):
        with torch.enable_grad():
            return torch.compile(inner, backend="eager", fullgraph=True)(self, x)

    assert_same(*pair(wrapper), torch.randn(5, 8))


@pytest.mark.filterwarnings("ignore:fuse found nothing")
def test_a_wrapper_that_keeps_state_on_itself():
    @functools.wraps(inner := body)
    def wrapper(self, x):
        wrapper.calls += 1
        return inner(self, x) * wrapper.gain

    wrapper.calls, wrapper.gain = 0, 1.0
    fused, plain = pair(wrapper)
    wrapper.gain = 3.0
    assert_same(fused, plain, torch.randn(5, 8))
    assert wrapper.calls == 2


@pytest.mark.filterwarnings("ignore:fuse found nothing")
@pytest.mark.parametrize("state", ["attribute", "table", "code"])
def test_a_wrapper_that_could_tell_a_switch_from_its_function_is_left_alone(state):
    def inner(self, x):
        return self.fc(x).relu()

    inner.calls, gains = 0, {inner: 3.0}

    def attribute(self, x):
        inner.calls += 1
        return inner(self, x)

    def table(self, x):
        with torch.enable_grad():
            return inner(self, x) * gains.get(inner, 1.0)

    def code(self, x):
        with torch.enable_grad():
            return inner(self, x) * inner.__code__.co_argcount

    wrapper = {"attribute": attribute, "table": table, "code": code}[state]
    assert assert_same(*pair(functools.wraps(inner)(wrapper)), torch.randn(5, 8)) == []
    assert inner.calls == (2 if state == "attribute" else 0)


@pytest.mark.filterwarnings("ignore:fuse found nothing")
@pytest.mark.parametrize("is_a_key", [False, True])
def test_an_outer_wrapper_may_keep_any_state(is_a_key):
    inner = logged(body)
    gains = {inner: 3.0, "x": 0.5}

    def forwards(self, *args, **kwargs):
        self.calls += 1
        return inner(self, *args, **kwargs) * gains["x"] * len(inner.__code__.co_varnames)

    def looks_up(self, *args, **kwargs):
        self.calls += 1
        return inner(self, *args, **kwargs) * gains.get(inner, 1.0)

    fused, plain = pair(functools.wraps(inner)(looks_up if is_a_key else forwards), calls=0)
    assert assert_same(fused, plain, torch.randn(5, 8)) == ["linear"]
    assert fused.calls == 1


@pytest.mark.filterwarnings("ignore:.*no longer fused")
def test_a_wrapper_that_is_edited_later():
    @functools.wraps(inner := body)
    def wrapper(self, x, gain=1.0):
        with torch.enable_grad():
            return inner(self, x) * gain

    fused, plain = pair(wrapper)
    fused(x := torch.randn(5, 8))
    wrapper.__defaults__ = (3.0,)
    assert assert_same(fused, plain, x) == ["linear"]
    assert_close(torch.compile(fused, backend="eager")(x), plain(x))
    inner = lambda self, x: self.fc(x).tanh()  # noqa: E731
    assert_same(fused, plain, x)


def test_a_warning_names_the_method():
    fused, _ = pair(logged(lambda self, x: self.fc(x).relu() if self.on else x * id(x)), on=True)
    fused.on = False
    with pytest.warns(UserWarning, match=r"^Net\.forward is no longer fused"):
        fused(torch.randn(5, 8))


@pytest.mark.filterwarnings("ignore:fuse found nothing")
def test_a_wrapper_that_rebinds_its_function():
    inner, done = body, False

    @functools.wraps(inner)
    def wrapper(self, x):
        nonlocal inner, done
        if not done:
            inner, done = torch.no_grad()(inner), True
        return inner(self, x)

    fused, plain = pair(wrapper)
    assert not any(model(torch.randn(5, 8)).requires_grad for model in (fused, fused, plain))


def test_an_outer_decorator_sees_the_inner_wrapper():
    def forward(self, x: torch.Tensor):
        return self.fc(x).relu()

    inner = torch.enable_grad()(forward)
    seen = []
    note = seen.append

    @functools.wraps(inner)
    def wrapper(self, x):
        note((inner.__annotations__, inner.__module__))
        return inner(self, x)

    assert assert_same(*pair(wrapper), torch.randn(5, 8)) == ["linear"]
    assert seen == [({"x": torch.Tensor}, __name__)] * 2


@pytest.mark.filterwarnings("ignore:fuse found nothing")
def test_an_outer_decorator_that_compiles_the_inner_wrapper_once():
    inner, compiled = torch.enable_grad()(body), []

    @functools.wraps(inner)
    def wrapper(self, x):
        with torch.enable_grad():
            compiled[:] = compiled or [torch.compile(inner, backend="eager")]
            return compiled[0](self, x)

    assert_same(*pair(wrapper), torch.randn(5, 8))
