"""Code and files that users made with an earlier release keep working. tests/released/ holds that release's files."""

import inspect
import json
import operator
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusedact
from fusedact.nn import FusedConv2d, FusedGatedMLP, FusedLinear, FusedMLP
from fusedact.policy import cache
from tests.support.harness import ROOT

RELEASE = ROOT / "tests" / "released" / "7d88702"
SIGNATURES = json.loads((RELEASE / "signatures.json").read_text())


@pytest.mark.parametrize("name", SIGNATURES)
def test_calls_that_the_release_accepted_still_mean_the_same(name):
    """A parameter may be added, if it is optional and comes after the positional ones."""
    assert name.partition(".")[0] in fusedact.__all__
    parameters = inspect.signature(operator.attrgetter(name)(fusedact)).parameters
    for position, (key, kind, default) in enumerate(SIGNATURES[name]):
        assert parameters[key].kind.name == kind, key
        if kind.startswith("POSITIONAL"):
            assert list(parameters).index(key) == position, key
        if default is not False:
            assert repr(parameters[key].default) == default, key
    for key in parameters.keys() - {key for key, _, _ in SIGNATURES[name]}:
        added = parameters[key]
        assert added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD), key


def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), nn.Conv2d(4, 4, 1), nn.SiLU()).eval()


# For each stored model, how it was built and the fused ops that it calls.
MODELS = {
    "linear": (lambda: FusedLinear(8, 4, activation=nn.LeakyReLU(0.3)), ["linear"]),
    "prelu": (lambda: FusedConv2d(3, 4, 3, padding=1, padding_mode="reflect", activation=nn.PReLU(4)), ["conv2d"]),
    "mlp": (lambda: FusedMLP(8, 16, activation="gelu_tanh"), ["mlp"]),
    "gated_mlp": (lambda: FusedGatedMLP(8, 16, activation=fusedact.activation("elu", alpha=0.5)), ["gated_mlp"]),
    "fused": (lambda: fusedact.fuse(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))), ["mlp"]),
    "excluding": (lambda: fusedact.fuse(convnet(), exclude=["3"]), ["conv2d"]),
    "frozen": (lambda: fusedact.fuse(convnet(), freeze=True), ["conv2d", "conv2d"]),
}


@pytest.fixture
def stored():
    models = torch.load(RELEASE / "models.pt", weights_only=False)
    assert models.keys() == MODELS.keys()
    return models


@torch.no_grad()
def assert_computes(model, entry, ops):
    with fusedact.options(route="library"), fusedact.record() as calls:
        assert_close(model(entry["input"]), entry["output"])
    assert [(call.op, call.route) for call in calls] == [(op, "library") for op in ops]


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_runs_fused_and_gives_its_output(stored, name):
    build, ops = MODELS[name]
    assert_computes(stored[name]["model"], stored[name], ops)
    assert repr(stored[name]["model"]) == repr(build())


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_loads_into_a_new_model(stored, name):
    build, ops = MODELS[name]
    model = build()
    model.load_state_dict(stored[name]["state"], strict=True)
    assert_computes(model, stored[name], ops)


def test_a_pickled_frozen_model_is_still_frozen_and_can_be_unfused(stored):
    entry = stored["frozen"]
    assert fusedact.explain(entry["model"]).frozen
    assert type(fusedact.unfuse(entry["model"])) is nn.Sequential
    assert_computes(entry["model"], entry, [])


def tuned_calls():
    rows, image = torch.randn(3, 8), torch.randn(2, 3, 6, 5)
    with fusedact.record() as calls:
        fusedact.linear(rows, torch.randn(4, 8), torch.randn(4), activation="relu")
        filters = torch.randn(4, 3, 3, 3, requires_grad=True)
        fusedact.conv2d(image, filters, stride=2, activation="silu", scale=torch.ones(4))
        fusedact.depthwise_conv2d(image, torch.randn(3, 1, 3, 3), padding="same", activation="relu6")
        fusedact.gated_mlp(rows, torch.randn(16, 8), torch.randn(16, 8), torch.randn(8, 16), residual=rows)
    return calls


def test_the_tuning_cache_still_chooses_the_routes(monkeypatch):
    cache.location().parent.mkdir()
    shutil.copy(RELEASE / "tuning.json", cache.location())
    monkeypatch.setattr(cache, "device_name", lambda device: "AMD EPYC (AVX2, 1 threads)")
    monkeypatch.setattr(cache, "TRITON_VERSION", "3.8.0")
    monkeypatch.setattr(torch, "__version__", "2.14.1+cu130")
    calls = tuned_calls()
    assert [call.route for call in calls] == ["unfused", "unfused", "library", "unfused"]
    assert all("when it was tuned" in call.reason for call in calls)
