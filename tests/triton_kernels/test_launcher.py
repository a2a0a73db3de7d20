"""Triton's real launcher: over the stub driver where there is no GPU, and over the real one where there is."""

import json
import subprocess
import sys

import pytest
import torch

import fusedact
from benchmarks.stub_driver import obstacle
from fusedact.triton_kernels.common.direct import encoded
from tests.support.harness import CUDA, ROOT

needs_stub = pytest.mark.skipif(obstacle() is not None, reason=str(obstacle()))


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


@needs_stub
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_over_the_stub_driver(marks):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, "tests/support/over_stub_driver.py")


@needs_stub
@pytest.mark.slow
def test_the_host_time_benchmark_writes_its_rows(tmp_path):
    python("-m", "benchmarks.host_time", "--seconds", "0", "--json", str(tmp_path / "rows.json"))
    eager, *fused = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert eager["ratio"] == 1
    assert [row["call"] for row in fused] == ["pointer kernel", "TMA kernel", "TMA kernel, at new addresses"]


@pytest.mark.skipif(not CUDA or torch.version.hip or torch.cuda.get_device_capability() < (9, 0), reason="needs TMA")
def test_a_kept_tensor_map_reads_whatever_lies_at_its_address():
    # Small integers make every sum exact.
    inputs = torch.randint(-2, 3, (3, 8192, 128), device="cuda").half()
    weight = torch.randint(-2, 3, (1024, 128), device="cuda").half()
    hits = encoded.cache_info().hits
    with fusedact.options(route="triton"):
        for x in [*inputs] * 3:
            x.random_(-2, 3)
            assert torch.equal(fusedact.linear(x, weight, activation="relu"), (x @ weight.T).relu())
    assert encoded.cache_info().hits >= hits + 14  # the weight in eight calls, and the input in six
