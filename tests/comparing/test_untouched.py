"""What `compare` must leave as it was, also when it is cut short."""

import contextlib
import gc
import random
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.comparing import contest
from fusedact.policy.timing import peak_memory
from fusedact.rewrite.install import sites

TOKENS = torch.arange(12).view(6, 2)


class Restless(nn.Module):
    """Its forward changes every kind of state that a model has."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 4, max_norm=0.5)  # renormalises its weight in place
        self.block = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.gain, self.unused = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(1))
        self.calls, self.history, self.generator = 0, [], torch.Generator()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, tokens):
        self.calls += 1
        self.history.append(random.random() + numpy.random.rand())
        self.total = self.total + torch.rand((), generator=self.generator)
        self.cached = tokens
        self.unused.requires_grad_(False)
        self.gain.data = self.gain.data * 0.9
        return self.block(self.embedding(tokens).flatten(1)) * self.gain * self.history[-1] + self.total


def loss(model):
    return model(TOKENS).square().mean()


def state(model):
    """Values, and the identities that an optimizer or a hook would hold."""
    tensors = [*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())]
    return {
        "tensors": [None if each is None else (id(each), each.tolist(), each.requires_grad) for each in tensors],
        "storages": [id(each.untyped_storage()) for each in model.parameters()],
        "modules": [(type(each), {k: id(v) for k, v in vars(each).items()}) for each in model.modules()],
        "history": list(model.history),
        "random": [torch.get_rng_state().tolist(), model.generator.get_state().tolist(), random.getstate()],
        "numpy": [numpy.asarray(part).tolist() for part in numpy.random.get_state()],
        "grad mode": torch.is_grad_enabled(),
    }


def our_calls(model):
    with fusedact.record() as calls:
        loss(model)
    return len(calls)


@pytest.fixture(autouse=True)
def _on_the_library_route():
    with fusedact.options(route="library"):
        yield


@pytest.fixture(params=["eager", "fused"])
def model(request):
    model = Restless()
    model.block(torch.randn(6, 8)).sum().backward()  # so that some parameters hold a gradient and others do not
    return fusedact.fuse(model) if request.param == "fused" else model


def test_everything_is_as_it_was(model):
    was_fused, before = fusedact.explain(model).applied, state(model)
    result = fusedact.compare(model, loss, seconds=0)
    assert state(model) == before
    assert result.difference < 1e-4  # so both sides also started from the same state
    assert bool(our_calls(model)) == was_fused


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("call", [1, 2, 3, 4, 9, 20])
@pytest.mark.parametrize("in_backward", [False, True])
def test_everything_is_as_it_was_after_an_error_or_ctrl_c(model, error, call, in_backward):
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == call:
            raise error("planted")

    def step(model):
        value = loss(model)
        return value if in_backward else fail() or value

    if in_backward:
        model.embedding.weight.register_hook(fail)  # the other parameters have their gradients by then
    was_fused, before = fusedact.explain(model).applied, state(model)
    with pytest.raises(error, match="planted"):
        fusedact.compare(model, step, seconds=0)
    assert state(model) == before
    if not in_backward:
        assert bool(our_calls(model)) == was_fused


@pytest.mark.parametrize("holder", [contest, sites], ids=["while it takes the peak", "inside fuse"])
def test_ctrl_c_in_our_own_code(model, monkeypatch, holder):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def survey_then_interrupt(module, *arguments, survey=sites.survey, **options):
        return interrupt() if module is model else survey(module, *arguments, **options)

    before = state(model)
    monkeypatch.setattr(
        holder, *(("peak_memory", interrupt) if holder is contest else ("survey", survey_then_interrupt))
    )
    with pytest.raises(KeyboardInterrupt):
        fusedact.compare(model, loss, seconds=0)
    assert state(model) == before


def test_a_class_gets_its_own_method_back():
    class Layer(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias).relu()

    forward = Layer.forward
    with fusedact.record() as calls:
        fusedact.compare(Layer(4, 4), lambda model: model(torch.ones(2, 4)), seconds=0)
    assert calls and Layer.forward is forward


def test_training_goes_on_as_if_compare_had_not_run():
    def trained(comparing):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        model = Restless()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            loss(model).backward()
            if comparing:
                fusedact.compare(model, loss, seconds=0)
            optimizer.step()
        return [tensor.tolist() for tensor in model.state_dict().values()]

    assert trained(comparing=True) == trained(comparing=False)


def test_an_optimizer_is_stopped_before_it_changes_anything(model):
    optimizer = torch.optim.Adam(model.parameters())

    def step(model):
        (value := loss(model)).backward()
        optimizer.step()
        return value

    before = state(model)
    with pytest.raises(ValueError, match=r"Adam.step\(\)"):
        fusedact.compare(model, step, seconds=0)
    assert state(model) == before and not optimizer.state
    optimizer.step()


@pytest.mark.parametrize("reentrant", [False, True])
def test_tensors_outside_the_model_keep_their_gradients(reentrant):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    x, temperature = torch.randn(4, 8, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    x.grad = held = torch.ones(4, 8)

    def step(model):
        return (checkpoint(model, x, use_reentrant=reentrant) / temperature).sum()

    assert fusedact.compare(model, step, seconds=0).gradient_difference < 1e-4
    assert x.grad is held and held.eq(1).all() and temperature.grad is None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_frozen_model_stays_frozen_and_another_does_not_become_so():
    def network():
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).eval()

    x, frozen, fused = torch.ones(2, 4, 5, 5), fusedact.fuse(network(), freeze=True), fusedact.fuse(network())
    fusedact.compare(frozen, lambda model: model(x), seconds=0)
    fusedact.compare(fused, lambda model: model(x), seconds=0, freeze=True)
    fused.train()(x)
    with pytest.raises(RuntimeError, match="snapshot for inference"):
        frozen.train()(x)


def test_it_holds_no_second_copy_of_the_weights(monkeypatch):
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)).requires_grad_(False)
    model[2].bias.requires_grad_()
    x = torch.ones(1, 512)
    monkeypatch.setattr(contest, "peak_memory", lambda step, device: 0)  # profilers do not nest
    peak = peak_memory(lambda: fusedact.compare(model, lambda model: model(x).sum(), seconds=0), x.device)
    assert 0 < peak < model[0].weight.nbytes / 4


@pytest.mark.parametrize("fails", [False, True])
def test_it_keeps_nothing_alive(fails):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    with contextlib.suppress(ValueError):
        result = fusedact.compare(model, lambda model: None if fails else model(torch.ones(4, 8)).sum(), seconds=0)
        assert result.eager.seconds > 0
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
