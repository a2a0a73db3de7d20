"""examples/finetune_distilgpt2.py, on the pretrained model, on a saved one, and on bad input."""

import os
import re
import runpy
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import fusedact
from fusedact.bench.accuracy import launched_kernels
from fusedact.ops import block_backward
from fusedact.triton_kernels.common.launch import Launch
from tests.support.harness import CUDA, ROOT
from tests.support.ptx import executed_for

pytestmark = pytest.mark.slow
SCRIPT = str(ROOT / "examples" / "finetune_distilgpt2.py")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def example(transformers, monkeypatch):
    """Runs the script in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, arguments)])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


@pytest.fixture
def small_model(transformers):
    """One block that is just wide enough for the TMA kernel."""
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, n_inner=3072 if CUDA else 256, vocab_size=384)
    return transformers.GPT2LMHeadModel(config)


@pytest.fixture
def folder(transformers, small_model, tmp_path):
    small_model.save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def steps(output):
    """For each step: eager's loss, the fused loss, and at first the errors of their gradients."""
    return [list(map(float, row.split())) for row in re.findall(r"^ +\d+ +([\d. ]+)$", output, re.MULTILINE)]


def test_the_pretrained_model_trains_on_the_compiled_kernels(example, request, monkeypatch, capsys):
    executed = []

    @contextmanager
    def as_compiled_for_hopper():
        with executed_for("sm_90") as launches:
            yield
        executed.extend(launch.name for launch in launches)

    if not CUDA:
        request.getfixturevalue("executor")
        monkeypatch.setattr(fusedact.testing, "interpreted", as_compiled_for_hopper)
    example("--steps", 3)
    output = capsys.readouterr().out
    kernel = "matmul_pointer" if "has no TMA" in output else "matmul_tma"
    assert re.search(f"forward: +12 x {kernel}", output) and re.search(f"backward: .*6 x {kernel}", output)
    assert CUDA or executed.count("matmul_tma") == 3 * (12 + 6)
    assert "may differ by 0.1." in output and "1.5 times eager's" in output and len(steps(output)) == 3
    for eager_loss, fused_loss, eager_error, fused_error in steps(output):
        assert eager_loss < 7 and abs(fused_loss - eager_loss) <= 0.1  # random weights would give about 11
        assert fused_error <= 1.5 * eager_error < 0.3


def test_a_saved_model_learns_a_text_that_windows_saved(example, folder, tmp_path, capsys):
    text = tmp_path / "notes.txt"
    text.write_text("café\n" * 1000, encoding="utf-8-sig", newline="\r\n")
    example("--model", folder, "--text", text, "--steps", 4)
    output = capsys.readouterr().out
    assert "(6001 tokens)" in output  # six bytes a line, and the end of the text
    first, *_, last = steps(output)
    assert last[0] < first[0] - 0.05 and last[1] < first[1] - 0.05


def test_a_wrong_gradient_fails_the_run(example, folder, monkeypatch):
    weight_gradient = block_backward.weight_gradient
    monkeypatch.setattr(block_backward, "weight_gradient", lambda *arguments: weight_gradient(*arguments) * 1.5)
    with pytest.raises(SystemExit, match="the fused gradient is less accurate"):
        example("--model", folder, "--steps", 1)


def test_a_backward_without_the_matmul_kernel_fails_the_run(example, folder, monkeypatch):
    monkeypatch.setattr("fusedact.policy.gpu_rules.LARGEST_BACKWARD_EPILOGUE", 0)
    with pytest.raises(SystemExit, match=r"^Failed: matmul_\w+ did not run in backward\.$"):
        example("--model", folder, "--steps", 1)


def test_an_h100_plans_the_tma_kernel_for_both_passes(transformers, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: None)
    size = runpy.run_path(SCRIPT)["ON_A_GPU"]
    with torch.device("meta"):
        mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP(3072, transformers.GPT2Config(resid_pdrop=0.0)).bfloat16()
        x = torch.empty(size.sequences, size.length, 768, dtype=torch.bfloat16, requires_grad=True)
    with fusedact.testing.compiled_for("sm_90"), fusedact.options(route="triton"):
        with launched_kernels() as forward:
            y = fusedact.fuse(mlp)(x)
        with launched_kernels() as backward:
            y.backward(torch.empty_like(y))
    assert "matmul_tma" in forward and "matmul_tma" in backward


def test_the_table_of_speeds_that_a_gpu_gets(small_model, capsys):
    script = runpy.run_path(SCRIPT)
    eager = script["Trainer"](type(small_model)(small_model.config))
    fused = script["Trainer"](fusedact.fuse(small_model), route="library")
    script["print_speed"](eager, fused, torch.randint(384, (2, 16)))
    rows = re.findall(r"^  (\S.*?) +[\d.]+ ms +\d+ MiB$", capsys.readouterr().out, re.MULTILINE)
    assert [row.split(" (")[0] for row in rows] == ["eager", "fused, route library", "fused, route auto"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*notes.txt"),
        (b"Too short.", "The text has 11 tokens, and one batch needs"),
        ("café".encode("cp1252"), "is not UTF-8 text"),
        ("text".encode("utf-16"), "is not UTF-8 text"),
        ("text".encode("utf-16-le"), "UTF-16 or not text"),
    ],
)
def test_a_bad_text(example, folder, tmp_path, content, message):
    if content is not None:
        (tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example("--model", folder, "--text", tmp_path / "notes.txt")


def test_a_folder_without_a_tokenizer(example, small_model, tmp_path):
    small_model.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="tokenizer"):
        example("--model", tmp_path)


def test_without_a_network_it_says_so_and_does_not_train(transformers, tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, SCRIPT], env=os.environ | environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Without a network" in result.stderr and "--random-weights" in result.stderr
    assert "Traceback" not in result.stderr
