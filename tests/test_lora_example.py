"""examples/finetune_lora.py, on the pretrained model."""

import re
import runpy
import sys

import pytest

import fusedact
from tests.support.harness import ROOT

pytestmark = pytest.mark.slow
SCRIPT = str(ROOT / "examples" / "finetune_lora.py")


@pytest.mark.parametrize("trainer", [[], ["--trl"]], ids=["Trainer", "SFTTrainer"])
def test_the_losses_follow_eagers(trainer, monkeypatch, capsys, tmp_path):
    pytest.importorskip("trl" if trainer else "peft")
    text = tmp_path / "text.txt"
    text.write_text("An adapter learns a sentence that it sees again and again. " * 6)
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps=3", "--length=16", f"--text={text}", *trainer])
    with fusedact.options(route="library"):  # "auto" leaves so few tokens to PyTorch
        runpy.run_path(SCRIPT, run_name="__main__")
    output = capsys.readouterr().out

    ran = set(re.findall(r"calls of (\w+) on the route library", output))
    assert ran >= {"lora_linear", "lora_down", "rms_norm"}
    assert trainer or "cross_entropy" in ran
    eager, fused = zip(*[map(float, row) for row in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)])
    assert len(fused) == 3 and fused[-1] < fused[0] - 0.1
    assert fused == pytest.approx(eager, abs=2e-4)
