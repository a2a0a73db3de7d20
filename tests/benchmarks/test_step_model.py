"""The step model's sums, on a step small enough to add up by hand."""

import pytest
import torch
from torch import nn

import fusedact
from benchmarks import cases, step_model
from fusedact.bench.models import ModelCase

pytest.importorskip("triton")

ROWS, WIDTH = 2**14, 2**10


def summed(model, x):
    return model(x).sum()


def test_a_layer_is_charged_for_its_two_products_and_its_tensors():
    case = ModelCase("", lambda: nn.Linear(WIDTH, WIDTH, bias=False), (ROWS, WIDTH), training=True, forward=summed)
    step = step_model.modelled(case, fused=False)
    assert step.flops == 2 * (2 * ROWS * WIDTH**2)
    assert step.by_kernel["matmul"] == pytest.approx(step.flops / step_model.MATMUL_FLOPS + 2 * step_model.KERNEL_GAP)
    weight_and_moments, input_and_result = 3 * 2 * WIDTH**2, 2 * 2 * ROWS * WIDTH
    assert step.peak == pytest.approx(weight_and_moments + input_and_result, abs=16)


@pytest.mark.slow
def test_a_llama_with_lora_runs_the_chains_that_it_would_on_a_gpu(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setitem(cases.LLAMAS["Llama-3.2-1B"], "num_hidden_layers", 1)
    case, *_ = cases.finetuning(gpu=True)
    with fusedact.record() as calls:
        eager, fused = (step_model.modelled(case, fused=fused, logits=False) for fused in (False, True))
    assert {"lora_down", "linear_cross_entropy"} <= {call.op for call in calls if call.route != "unfused"}
    assert {"rms_norm_kernel", "rms_norm_backward_kernel"} <= fused.by_kernel.keys() - eager.by_kernel.keys()
    assert fused.flops == pytest.approx(eager.flops, rel=0.01)
    assert fused.seconds < eager.seconds and fused.peak < eager.peak / 5
    assert torch.nn.functional.linear(*[torch.empty(2, 2, device="meta")] * 2).dtype == torch.float32
