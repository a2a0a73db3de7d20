"""The check that a whole model passes before it is timed."""

import pytest
import torch
from torch import nn

import fusedact
from benchmarks import models
from fusedact.bench.harness import TOLERANCE

CPU = torch.device("cpu")


def deep_network():
    """BatchNorm makes its first gradient so sensitive that any two runs in bfloat16 differ, as EfficientNet's do."""
    layers = [layer for _ in range(14) for layer in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU())]
    return nn.Sequential(*layers, nn.Dropout(0.1))


def prepared():
    case = models.ModelCase("deep", "torch", lambda: deep_network, (4, 8, 6, 6), training=True, random=True)
    with fusedact.options(route="library"):
        return models.prepare(case, deep_network, CPU, torch.bfloat16, compiling=False)


def test_a_model_with_dropout_may_differ_from_eager_by_what_rounding_explains():
    assert prepared().facts["errors"]["fusedact"] > TOLERANCE[torch.bfloat16]


def test_a_wrong_output_is_not_hidden_by_a_sensitive_gradient(monkeypatch):
    monkeypatch.setattr(fusedact, "fuse", lambda model: lambda x: -model(x))
    with pytest.raises(ArithmeticError, match="fusedact was not timed"):
        prepared()
