"""Code and files that users made with an earlier release keep working. tests/released/ holds each release's files."""

import inspect
import io
import json
import operator
import pickletools
import shutil
import zipfile

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusedact
from fusedact.nn import (
    FusedConv1d,
    FusedConv2d,
    FusedConv3d,
    FusedConvTranspose2d,
    FusedGatedMLP,
    FusedLinear,
    FusedMLP,
)
from fusedact.policy import cache
from tests.support.harness import ROOT

RELEASES = [ROOT / "tests" / "released" / commit for commit in ("7d88702", "e1ced6e")]
SIGNATURES = {
    f"{release.name} {name}": (name, parameters)
    for release in RELEASES
    for name, parameters in json.loads((release / "signatures.json").read_text()).items()
}


@pytest.mark.parametrize(("name", "released"), SIGNATURES.values(), ids=SIGNATURES)
def test_calls_that_the_release_accepted_still_mean_the_same(name, released):
    """A parameter may be added, if it is optional and comes after the positional ones."""
    assert name.partition(".")[0] in fusedact.__all__
    parameters = inspect.signature(operator.attrgetter(name)(fusedact)).parameters
    for position, (key, kind, default) in enumerate(released):
        assert parameters[key].kind.name == kind, key
        if kind.startswith("POSITIONAL"):
            assert list(parameters).index(key) == position, key
        if default is not False:
            assert repr(parameters[key].default) == default, key
    for key in parameters.keys() - {key for key, _, _ in released}:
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
FIRST_MODELS = list(MODELS)
MODELS |= {
    "conv1d": (lambda: FusedConv1d(3, 4, 3, dilation=2, activation="mish"), ["conv1d"]),
    "conv3d": (lambda: FusedConv3d(3, 4, (1, 3, 3), activation="elu"), ["conv3d"]),
    "transposed": (lambda: FusedConvTranspose2d(3, 4, 4, stride=2, activation=nn.PReLU()), ["conv_transpose2d"]),
    "group_norm": (lambda: fusedact.fuse(nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU())), ["group_norm"]),
}
STORED = [*((RELEASES[0], name) for name in FIRST_MODELS), *((RELEASES[1], name) for name in MODELS)]

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
each_model = pytest.mark.parametrize(("release", "name"), STORED, ids=lambda each: getattr(each, "name", each))


@pytest.fixture
def stored(release):
    models = torch.load(release / "models.pt", weights_only=False)
    assert list(models) == [name for folder, name in STORED if folder == release]
    return models


@torch.no_grad()
def assert_computes(model, entry, ops):
    with fusedact.options(route="library"), fusedact.record() as calls:
        assert_close(model(entry["input"]), entry["output"])
    assert [(call.op, call.route) for call in calls] == [(op, "library") for op in ops]


@each_model
def test_a_pickled_model_runs_fused_and_gives_its_output(stored, name):
    build, ops = MODELS[name]
    assert_computes(stored[name]["model"], stored[name], ops)
    assert repr(stored[name]["model"]) == repr(build())


@each_model
def test_a_state_dict_loads_into_a_new_model(stored, name):
    build, ops = MODELS[name]
    model = build()
    model.load_state_dict(stored[name]["state"], strict=True)
    assert_computes(model, stored[name], ops)


def paths_in(file):
    """The classes and functions of ours that a file of torch.save names."""
    archive = zipfile.ZipFile(file)
    data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {path for code, path, _ in pickletools.genops(data) if code.name == "GLOBAL" and "fusedact" in path}


def test_new_pickles_name_only_the_paths_of_the_last_release():
    torch.save([build() for build, _ in MODELS.values()], file := io.BytesIO())
    assert "fusedact.rewrite.install.sites Site" in paths_in(file)
    assert paths_in(file) <= paths_in(RELEASES[-1] / "models.pt")


@each_release
@pytest.mark.parametrize("name", ["fused", "frozen"])
def test_an_old_pickle_can_be_stored_again(stored, name):
    torch.save(stored[name]["model"], file := io.BytesIO())
    file.seek(0)
    assert_computes(torch.load(file, weights_only=False), stored[name], MODELS[name][1])


@each_release
def test_a_pickled_frozen_model_is_still_frozen_and_can_be_unfused(stored):
    entry = stored["frozen"]
    assert fusedact.explain(entry["model"]).frozen
    assert not fusedact.explain(fusedact.unfuse(entry["model"])).frozen
    assert_computes(entry["model"], entry, [])


def tuned_calls():
    rows, image = torch.randn(3, 8), torch.randn(2, 3, 6, 5)
    with fusedact.record() as calls:
        fusedact.linear(rows, torch.randn(4, 8), torch.randn(4), activation="relu")
        filters = torch.randn(4, 3, 3, 3, requires_grad=True)
        fusedact.conv2d(image, filters, stride=2, activation="silu", scale=torch.ones(4))
        fusedact.depthwise_conv2d(image, torch.randn(3, 1, 3, 3), padding="same", activation="relu6")
        fusedact.gated_mlp(rows, torch.randn(16, 8), torch.randn(16, 8), torch.randn(8, 16), residual=rows)
        filters = torch.randn(3, 4, 4)
        fusedact.conv_transpose1d(image.flatten(2), filters, stride=2, activation="tanh", output_scale=0.5)
        fusedact.group_norm(image, 3, torch.ones(3, requires_grad=True), activation="silu")
    return calls


TUNED_ROUTES = [
    ["unfused", "unfused", "library", "unfused"],
    ["unfused", "unfused", "unfused", "library", "unfused", "unfused"],
]


@pytest.mark.parametrize(("release", "routes"), list(zip(RELEASES, TUNED_ROUTES)), ids=["7d88702", "e1ced6e"])
def test_the_tuning_cache_still_chooses_the_routes(monkeypatch, release, routes):
    cache.location().parent.mkdir()
    shutil.copy(release / "tuning.json", cache.location())
    monkeypatch.setattr(cache, "device_name", lambda device: "AMD EPYC (AVX2, 1 threads)")
    monkeypatch.setattr(cache, "TRITON_VERSION", "3.8.0")
    monkeypatch.setattr(torch, "__version__", "2.14.1+cu130")
    calls = tuned_calls()[: len(routes)]
    assert [call.route for call in calls] == routes
    assert all("when it was tuned" in call.reason for call in calls)
