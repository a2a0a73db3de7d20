"""The check that a whole model passes before it is timed, and the rows over many sizes."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import fusedact
from benchmarks import models, runner
from fusedact.bench.harness import TOLERANCE
from fusedact.bench.models import ModelCase

CPU = torch.device("cpu")


def deep_network():
    """BatchNorm makes its first gradient so sensitive that any two runs in bfloat16 differ, as EfficientNet's do."""
    layers = [layer for _ in range(14) for layer in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU())]
    return nn.Sequential(*layers, nn.Dropout(0.1))


DEEP = ModelCase("deep", deep_network, (4, 8, 6, 6), training=True)


def negated(model):
    model.register_forward_hook(lambda module, inputs, output: -output)
    return model


def test_a_model_with_dropout_may_differ_from_eager_by_what_rounding_explains():
    with fusedact.options(route="library"):
        row = models.prepare(DEEP, {"fusedact": fusedact.fuse}, CPU, torch.bfloat16).facts
    assert row["errors"]["fusedact"] > 10 * TOLERANCE[torch.float32] and "library" in row["route"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_output_is_not_hidden_by_a_sensitive_gradient(dtype):
    with pytest.raises(ArithmeticError, match="fusedact"):
        models.prepare(DEEP, {"fusedact": negated}, CPU, dtype)


def test_a_wrong_peer_is_noted_and_not_timed():
    field = models.prepare(
        replace(DEEP, training=False), {"fusedact": fusedact.fuse, "peer": negated}, CPU, torch.float
    )
    assert list(field.steps) == ["eager", "fusedact"] and list(field.facts["failures"]) == ["peer"]


def test_every_size_is_checked_and_then_repeated_in_shuffled_order(monkeypatch):
    pytest.importorskip("psutil")
    seen, settings = [], replace(runner.BENCHMARK, device=CPU, dtype="float32")

    def forward(model, x):
        seen.append(x.shape[0])
        return model(x)

    served = [(rows, 4) for rows in range(1, 13)]
    case = ModelCase("", lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU()), (1, 4), forward=forward, served=served)
    row = models._serve(case, settings).facts
    assert list(row["sizes"]) == [f"{rows}x4" for rows in range(1, 13)] and len(row["held_bytes"]) == models.PASSES
    passes = [tuple(seen[start : start + 24 : 2]) for start in range(0, 24 * (models.PASSES + 1), 24)]
    assert len(set(passes)) == len(passes) and all(sorted(each) == list(range(1, 13)) for each in passes)

    monkeypatch.setattr(fusedact, "fuse", lambda model, freeze: lambda x: model(x) + (len(x) == 7))
    with pytest.raises(ArithmeticError, match=r"\[7, 4\]"):
        models._serve(case, settings)
