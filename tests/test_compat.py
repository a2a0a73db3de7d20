"""A PyTorch that lacks a private name costs speed and one warning, and nothing else."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedact
from fusedact import compat
from tests.support.harness import ROOT

NAMES = [name for name in compat.NAMES if "_inductor" not in name]  # those are looked up when a graph is compiled
OF_MODULES = [name for name in NAMES if name.startswith(("torch.nn:Module.", "torch.nn.modules.module:"))]
ESSENTIAL = list(compat._ESSENTIAL)
MARKS = ["torch:_lazy_clone", "torch._C:_is_cow_tensor"]
VENDORS = [name for name in NAMES if "ops.mkldnn" in name and "supported" not in name]
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has imported PyTorch")


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def check_without(groups):
    lines = run_python("-m", "tests.support.later_pytorch", *map(",".join, groups)).splitlines()
    for names, line in zip(groups, lines, strict=True):
        outcome, missing = json.loads(line), set(names)
        assert len(outcome["warnings"]) == bool(names), line
        assert all(name.replace(":", ".") in outcome["warnings"][0] for name in names)
        assert outcome["routes"] == ["library" if missing.isdisjoint(ESSENTIAL) else "unfused"], names
        assert bool(outcome["fused"]) == missing.isdisjoint(OF_MODULES), names
        packs = torch.backends.mkldnn.is_available() and missing.isdisjoint([*ESSENTIAL, *OF_MODULES, *VENDORS, *MARKS])
        assert any("packed" in reason for reason in outcome["frozen"]) == packs, names


def test_this_pytorch_has_every_name():
    assert [name for name, found in compat.NAMES.items() if not found] == []


@needs_fork
def test_whole_groups_of_names_are_missing():
    replaceable = [name for name in NAMES if name not in (*ESSENTIAL, *OF_MODULES)]
    check_without([[], replaceable, NAMES])


@needs_fork
@pytest.mark.exhaustive
def test_each_name_is_missing_in_turn():
    check_without([[name] for name in NAMES])


@pytest.mark.slow
def test_the_backend_runs_its_graph_without_inductor(monkeypatch):
    from fusedact.rewrite.backend import backend

    monkeypatch.delattr("torch._inductor.compile_fx.compile_fx")
    monkeypatch.setattr(compat, "NAMES", {})
    monkeypatch.setattr(compat, "_warned", False)
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
    with pytest.warns(RuntimeWarning) as caught, fusedact.options(route="library"), fusedact.record() as calls:
        for x in (torch.randn(2, 8), torch.randn(3, 8)):
            torch.testing.assert_close(compiled(x), model(x))
    assert sum("lacks torch._inductor.compile_fx.compile_fx" in str(warning.message) for warning in caught) == 1
    assert [call.route for call in calls] == ["library"] * 2


@pytest.mark.parametrize("allowed", [False, True])
def test_the_public_precision_flags_read_as_the_private_ones(allowed):
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed, not allowed
    for flag, expected in [("matmul", allowed), ("conv", not allowed)]:
        assert compat._public_fp32_precision("cuda", flag) == compat.fp32_precision("cuda", flag)
        assert (compat.fp32_precision("cuda", flag) == "tf32") == expected


def test_the_public_tests_of_a_tensor_agree_with_the_private_ones():
    tensors = [torch.ones(2), torch.ones(0), torch.ones(2, device="meta"), torch._efficientzerotensor(2)]
    assert list(map(compat._public_is_zero_tensor, tensors)) == list(map(compat.is_zero_tensor, tensors))
    tensors.append(torch.ones(2).to_sparse())
    torch.vmap(lambda row: tensors.append(row) or row)(torch.ones(2, 2))
    assert list(map(compat._public_has_storage, tensors)) == list(map(compat.has_storage, tensors))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_the_generated_test_for_hooks_sees_each_kind(kind):
    module, source = nn.ReLU(), compat.hooks_source("vars(module)")
    assert not eval(source) and not compat.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert eval(source) and compat.has_hooks(module)


def test_this_pytorch_marks_what_it_compiles_as_expected():
    module, source = nn.ReLU(), compat.compiled_module_source("vars(module)")
    assert not eval(source) and not compat.is_compiled_module(module)
    module.compile(backend="eager")
    assert eval(source) and compat.is_compiled_module(module)
    assert compat.is_dynamo_wrapper(torch.compile(run_python, backend="eager"))
    assert not compat.is_dynamo_wrapper(run_python)


def test_the_rewriter_is_imported_on_first_use():
    code = """
import sys, torch, fusedact
fusedact.nn.FusedLinear(2, 2, activation="relu")(torch.ones(2))
assert set(fusedact.__all__) <= set(dir(fusedact)) and not hasattr(fusedact, "fuze")
assert not {"fusedact.rewrite", "torch._dynamo", "torch._inductor"} & set(sys.modules)
from fusedact import *
assert (fuse, unfuse, explain) == (fusedact.rewrite.fuse, fusedact.rewrite.unfuse, fusedact.rewrite.explain)
"""
    run_python("-c", code)


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("torch._C._get_tracing_state()", "SLF001"),
        ("torch.ones(1)._is_view()", "SLF001"),
        ("torch.ops.mkldnn._linear_pointwise", "SLF001"),
        ("torch.nn.ReLU()._forward_hooks", "SLF001"),
        ("from torch._C import DispatchKey", "PLC2701"),
        ("from torch.nn.modules.batchnorm import _BatchNorm", "PLC2701"),
    ],
)
def test_the_linter_keeps_private_names_in_compat(line, rule):
    ruff = shutil.which("ruff", path=Path(sys.executable).parent) or pytest.skip("ruff is not installed")
    source = f"import torch\n{line}\nprint(DispatchKey, _BatchNorm)\n"
    for path, flagged in [("fusedact/ops/base.py", True), ("fusedact/compat.py", False)]:
        command = [ruff, "check", "--output-format=json", f"--stdin-filename={path}"]
        findings = json.loads(subprocess.run(command, input=source, cwd=ROOT, capture_output=True, text=True).stdout)
        assert (rule in [finding["code"] for finding in findings]) == flagged
