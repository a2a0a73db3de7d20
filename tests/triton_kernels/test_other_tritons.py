"""A Triton that other libraries have hooked into, or that lacks a name."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict

import pytest
import torch

import fusedact
from fusedact.policy import device
from fusedact.triton_kernels.common.launch import Launch
from fusedact.triton_kernels.common.pointwise import pointwise_kernel
from tests.support.harness import ROOT

triton = pytest.importorskip("triton")
gluon = pytest.importorskip("triton.experimental.gluon")
gl = pytest.importorskip("triton.experimental.gluon.language")


@gluon.jit
def double(x):
    return 2 * x


@gluon.jit
def gluon_kernel(ptr, function: gl.constexpr, LAYOUT: gl.constexpr, TYPES: gl.constexpr):
    offs = gl.arange(0, 128, LAYOUT)
    gl.store(ptr + offs, function(gl.load(ptr + offs)).to(TYPES[0]))


@pytest.fixture
def uncompiled(monkeypatch):
    """Triton calls the hooks only for a kernel that this process has not compiled yet."""
    for kernel in (pointwise_kernel, gluon_kernel):
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    monkeypatch.setattr(device, "_warned", False)
    with fusedact.testing.compiled_for("sm_90") as launches:
        yield launches


def meta(*shape):
    return torch.empty(shape, device="meta", requires_grad=True)


@pytest.mark.parametrize("name", ["jit_cache_hook", "jit_post_compile_hook"])
def test_kernels_run_under_a_compile_hook_and_it_sees_them(uncompiled, monkeypatch, name):
    seen = []
    monkeypatch.setattr(triton.knobs.runtime, name, lambda compile, **_: seen.append(compile["specialization_data"]))
    with fusedact.options(route="triton"):
        fusedact.apply_activation(meta(64, 64), "elu").sum().backward()
    layout = gl.BlockedLayout([1], [32], [4], [0])
    Launch(gluon_kernel, (1,), double, layout, (gl.float32,))(torch.device("meta"), meta(128))
    names = ["pointwise_kernel", "pointwise_kernel", "gluon_kernel"]
    assert [launch.kernel.name for launch in uncompiled] == names
    assert [json.loads(data)["name"].rpartition(".")[2] for data in seen] == names


def veto(**_):
    return True


def complain(**_):
    raise TypeError("no compiling after the warm-up")


@pytest.mark.parametrize(
    ("name", "hook", "cause"),
    [("jit_cache_hook", veto, "jit_cache_hook did not let"), ("jit_post_compile_hook", complain, "after the warm-up")],
)
def test_a_hook_that_stops_a_kernel_leads_to_the_next_candidate(uncompiled, monkeypatch, name, hook, cause):
    monkeypatch.setattr(triton.knobs.runtime, name, hook)
    with pytest.warns(RuntimeWarning, match=cause), fusedact.record() as calls:
        fusedact.bias_activation(meta(16384, 3072), meta(3072), activation="gelu")
    # A kernel that the hook complains of has been compiled all the same, so the next candidate can launch it.
    assert len(uncompiled) == (hook is complain) and calls[0].route == "library"


def test_the_interpreter_is_not_taken_for_a_veto(monkeypatch):
    x = torch.randn(8, 8)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", veto)
    with fusedact.testing.interpreted():
        assert torch.equal(fusedact.apply_activation(x, "relu"), x.relu())


# Each name is removed in a forked process, which saves importing PyTorch and Triton again. Triton's own modules keep
# the references that they already hold, as they would if a release moved the name.
WITHOUT_A_NAME = """
import importlib, json, os, sys, warnings
import torch, triton.language.extra.libdevice, triton.tools.tensor_descriptor

def report(name):
    module, _, attribute = name.partition(":")
    owner = importlib.import_module(module)
    value = vars(owner).pop(attribute)
    submodule = sys.modules.get(f"{module}.{attribute}")
    if submodule:
        sys.modules[submodule.__name__] = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        import fusedact
        from fusedact.policy.device import stand_in
        from fusedact.language import UNUSABLE
        from fusedact.triton_kernels.common.launch import Gpu
        if attribute != "where":  # Triton's compiler needs most of these itself
            setattr(owner, attribute, value)
        if submodule:
            sys.modules[submodule.__name__] = submodule

        on_cpu = fusedact.linear(torch.ones(4, 2), torch.ones(3, 2), activation="relu").sum().item()
        assert on_cpu == 24 and not [each for each in caught if "fusedact" in str(each.message)]
        card = stand_in("meta", Gpu("nvidia", 90, 132, 232448)) if UNUSABLE else fusedact.testing.compiled_for("sm_90")
        x, weight = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(16384, 128), (3072, 128)])
        with card, fusedact.record() as calls:
            for rows in (16384, 16384, 32768):
                fusedact.linear(x.new_empty(rows, 128), weight, activation="leaky_relu")
    messages = [str(each.message) for each in caught if "fusedact" in str(each.message)]
    print(json.dumps({"route": calls[-1].route, "reason": calls[-1].reason, "warnings": messages}), flush=True)

for name in sys.argv[1:]:
    if os.fork() == 0:
        report(name)
        os._exit(0)
    os.wait()
"""


def without(*names):
    command = [sys.executable, "-c", WITHOUT_A_NAME, *names]
    with tempfile.TemporaryDirectory() as cache:  # a kernel that Triton finds in its cache needs none of the names
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    reports = list(map(json.loads, result.stdout.splitlines()))
    assert len(reports) == len(names), result.stderr
    for name, report in zip(names, reports):
        (warning,) = report["warnings"]
        assert name.partition(":")[2] in warning and "not installed" not in warning + report["reason"]
    return reports


NEEDED = ["triton:__version__", "triton.runtime:driver", "triton.language.extra:libdevice"]
NEEDED += [f"triton.language:{name}" for name in ("constexpr", "int32", "int64", "where")]


@pytest.mark.parametrize("names", [["triton:jit"], pytest.param(NEEDED, marks=pytest.mark.slow)], ids=["jit", "others"])
def test_without_a_name_that_kernels_need_pytorch_runs(names):
    assert all(report["route"] != "triton" for report in without(*names))


@pytest.mark.slow
def test_without_a_name_that_only_brings_speed_the_kernels_run():
    names = "triton.runtime:OutOfResources", "triton:knobs", "triton.tools.tensor_descriptor:TensorDescriptor"
    kernels = [report["reason"].partition("runs as: ")[2].partition(",")[0] for report in without(*names)]
    assert kernels == ["TMA kernel", "TMA kernel", "pointer kernel"]
