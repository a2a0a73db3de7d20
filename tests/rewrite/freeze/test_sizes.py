"""Inputs of many sizes: each finds its weights in the format that oneDNN wants, and there are few formats."""

import os
import subprocess
import sys

import pytest
import torch

from fusedact import compat
from fusedact.backends.vendor import packed
from fusedact.rewrite.freeze import watch
from tests.rewrite.compare import on_routes
from tests.rewrite.freeze.models import NEW, assert_repeats, frozen, image, needs_onednn, operators, unit
from tests.support.harness import ROOT

pytestmark = [needs_onednn, on_routes("auto")]

SERVE = """
import random, torch, fusedact
from torch import nn

torch.set_num_threads(2)
dense = nn.Sequential(nn.Linear(768, 768), nn.GELU(), nn.Linear(768, 384), nn.ReLU())
layers = [layer for _ in range(2) for layer in (nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU())]
convolutional = nn.Sequential(*layers).to(memory_format=torch.channels_last)
calls = [(dense, torch.randn(1, length, 768)) for length in range(5, 45)]
calls += [(convolutional, torch.randn(1, side, side, 128).permute(0, 3, 1, 2)) for side in range(2, 14)]
for model in dense, convolutional:
    fusedact.fuse(model.eval(), freeze=True)
for verbose in False, True:
    random.Random(verbose).shuffle(calls)
    with torch.no_grad(), torch.backends.mkldnn.verbose(int(verbose)):
        for model, x in calls:
            model(x)
"""


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}], ids=str)
def test_no_repeated_size_reorders_a_weight(limits):
    command = [sys.executable, "-c", SERVE]
    output = subprocess.run(command, env=os.environ | limits, cwd=ROOT, capture_output=True, text=True, check=True)
    primitives = [line for line in output.stdout.splitlines() if ",exec,cpu," in line]
    assert len(primitives) == 2 * (40 + 12)
    assert not [line for line in primitives if ",reorder," in line]


@pytest.fixture
def packings(monkeypatch):
    """The sizes for which a weight is packed, where oneDNN wants one format for each remainder of the height by 6."""
    sizes, pack = [], compat.onednn_pack_convolution
    monkeypatch.setattr(packed, "_format", lambda pack, shape, dtype, arguments, threads: arguments[-1][2] % 6)
    monkeypatch.setattr(compat, "onednn_pack_convolution", lambda *given: sizes.append(given[-1]) or pack(*given))
    return sizes


@torch.no_grad()
def test_sizes_share_four_formats_and_the_others_run_unpacked(packings, monkeypatch):
    monkeypatch.setattr(watch, "MAX_LAYOUTS", 5)
    fused, plain = frozen(unit()[::2])
    for height in [*range(6, 18)] * 2:
        assert_repeats(fused, plain, x := image(2, 4, height, 3))
        assert (NEW in operators(fused, x)) == (height % 6 < 4)
    assert [size[2] for size in packings] == [6, 7, 8, 9]
