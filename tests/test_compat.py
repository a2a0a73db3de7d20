"""A PyTorch that lacks a private name runs everything unfused, with one warning."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fusedact import compat
from tests.support.harness import ROOT

NAMES = list(compat.NAMES)
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has imported PyTorch")


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def check_without(groups):
    lines = run_python("-m", "tests.support.later_pytorch", *map(",".join, groups)).splitlines()
    for names, line in zip(groups, lines, strict=True):
        outcome = json.loads(line)
        assert len(outcome["warnings"]) == bool(names), line
        assert all(name.replace(":", ".") in outcome["warnings"][0] for name in names)
        assert outcome["routes"] == ["unfused" if names else "library"], names
        assert bool(outcome["fused"]) == bool(outcome["frozen"]) == (not names), names


def test_this_pytorch_has_every_name():
    assert [name for name, found in compat.NAMES.items() if not found] == []


@needs_fork
def test_one_name_or_all_are_missing():
    check_without([[], ["torch:_addmm_activation"], NAMES])


@needs_fork
@pytest.mark.exhaustive
def test_each_name_is_missing_in_turn():
    check_without([[name] for name in NAMES])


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
