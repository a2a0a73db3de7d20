import shutil
from dataclasses import replace

import pytest
import torch

import fusedact
from benchmarks import kernel_cases, sanitizer, sources
from benchmarks.kernel_cases import KernelCase
from fusedact.bench.accuracy import launched_kernels
from fusedact.bench.case import linear
from fusedact.triton_kernels.common.launch import Launch
from fusedact.triton_kernels.common.tiling import Choice
from tests.benchmarks import planted

CPU = torch.device("cpu")


@pytest.mark.parametrize("full", [False, True])
def test_every_kernel_has_a_case(full):
    assert {name for case in kernel_cases.cases(full) for name in case.kernels} == set(sources.kernel_digests())


@pytest.mark.parametrize("case", kernel_cases.cases(full=True), ids=lambda case: case.name)
def test_a_full_size_case_is_planned_onto_its_kernels(case, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: None)
    tensors = {}
    for name, shape in case.layer.shapes.items():
        layout = torch.channels_last if case.layer.channels_last and len(shape) == 4 else torch.contiguous_format
        tensors[name] = torch.empty(shape, dtype=case.dtype, device="meta", memory_format=layout)
        tensors[name].requires_grad_(case.training)
    route = kernel_cases.on_the_triton_route(case.choice)
    with fusedact.testing.compiled_for("sm_90"), route, launched_kernels() as launched:
        y = case.layer.fused(**tensors)
        if case.training:
            y.backward(torch.empty_like(y))
    assert set(case.kernels) <= set(launched)


@pytest.mark.slow
@pytest.mark.parametrize("case", kernel_cases.cases(full=False), ids=lambda case: case.name)
def test_a_small_case_passes_in_the_interpreter(case):
    pytest.importorskip("triton")
    assert kernel_cases.check(case, CPU).status == ("skipped" if "matmul_pingpong" in case.kernels else "passed")


def test_a_case_fails_for_one_wrong_element_or_another_kernel():
    pytest.importorskip("triton")
    layer = linear("", 256, 16, 256, "silu")
    case = KernelCase("", ("matmul_tma",), layer, torch.float16, training=False, choice=Choice("tma"))
    assert kernel_cases.check(case, CPU).status == "passed"
    result = kernel_cases.check(replace(case, layer=planted.OffByOneElement(**vars(case.layer))), CPU)
    assert result.status == "mismatch" and float(result.facts["errors"]["output"]) < 1e-3
    assert "did not launch fold_kernel" in kernel_cases.check(replace(case, kernels=("fold_kernel",)), CPU).cause
    assert kernel_cases.check(replace(case, capabilities=range(100, 101)), CPU).status == "skipped"


def test_an_experimental_case_runs_apart_and_after_the_others():
    case = kernel_cases.cases(full=False)[0]
    usual, experimental = (kernel_cases.job("", replace(case, experimental=flag), CPU) for flag in (False, True))
    assert experimental.process is None and experimental.late and experimental.limit < usual.limit


def digests_after(tmp_path, file, old, new):
    folder = shutil.copytree(sources.KERNELS, tmp_path / "kernels")
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))
    return sources.kernel_digests(folder)


@pytest.mark.parametrize(
    ("file", "old", "new", "changed", "unchanged"),
    [
        ("matmul/tiled.py", "constexpr(8)", "constexpr(4)", {"matmul_tma", "convolution_kernel"}, {"sliding_kernel"}),
        ("common/epilogue.py", "products + operands", "operands", {"sliding_kernel"}, {"sliding_weight_kernel"}),
        ("norm/fold.py", "shift *= scale", "shift /= scale", {"fold_kernel"}, {"matmul_tma"}),
        ("norm/fold.py", "shift *= scale", "shift *= (  # a remark\n scale)", set(), {"fold_kernel"}),
        ("norm/fold.py", '    """The bias, gain and offset may be None."""\n', "", set(), {"fold_kernel"}),
    ],
)
def test_what_changes_a_kernels_digest(tmp_path, file, old, new, changed, unchanged):
    differing = {name for name, _ in digests_after(tmp_path, file, old, new).items() - sources.kernel_digests().items()}
    assert changed <= differing and not unchanged & differing


def test_the_scan_finds_a_gluon_kernel_and_gives_it_the_same_digest_on_every_python(tmp_path):
    (tmp_path / "new.py").write_text(
        "if gluon:\n"
        "    @gluon.jit\n"
        "    def partition(x):\n"
        "        a, b = x[1:], (x, None)\n"
        "    @gluon.jit(do_not_specialize=['x'])\n"
        "    def new_kernel(x: gl.constexpr) -> None:\n"
        "        gl.warp_specialize([(partition, (x,))], 1.0)\n"
    )
    assert sources.kernel_digests(tmp_path) == {"new_kernel": "85e930730b81"}


INVALID_WRITE = """========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 2 bytes
=========     at sliding_kernel+0x1a0 in tile.py:102
passed: {}
========= ERROR SUMMARY: 1 error
"""


@pytest.mark.parametrize(
    ("exit_status", "output", "status", "cause"),
    [
        (0, "passed: {}\n========= ERROR SUMMARY: 0 errors\n", "passed", ""),
        (0, INVALID_WRITE, "error", "write of size 2 bytes; at sliding_kernel"),
        (1, "mismatch: too far\n========= ERROR SUMMARY: 0 errors\n", "error", "too far"),
        (0, "skipped: not for this GPU\n========= ERROR SUMMARY: 0 errors\n", "skipped", "not for this GPU"),
        (1, "========= Error: Device not supported\n", "skipped", "does not support"),
    ],
)
def test_reading_compute_sanitizers_output(exit_status, output, status, cause):
    result = sanitizer.verdict(exit_status, output)
    assert result.status == status and cause in result.cause
