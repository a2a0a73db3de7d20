"""Checkpointing, autocast, LoRA and offloading around a fused model."""

import copy
import re

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.rewrite.capture.marks import SITE
from tests.rewrite.compare import (
    BFLOAT16,
    TOLERANCE,
    Block,
    Gated,
    assert_same,
    layer,
    llama,
    mlp,
    net,
    on_routes,
    ops_of,
    patterns,
    reasons,
    trained,
    twins,
    with_lora,
)
from tests.support.harness import ROOT


@on_routes("library", "triton")
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    def forward(self, x):
        return checkpoint(self.blocks, x, use_reentrant=reentrant)

    fused, plain = twins(net(forward, blocks=nn.Sequential(mlp(), Gated(), layer(), nn.Dropout(0.5))))
    x, gradients = torch.randn(8, 8, requires_grad=True), []
    with fusedact.record() as calls:
        for model in (fused, plain):
            torch.manual_seed(0)
            model(x).square().sum().backward()
            gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients, **TOLERANCE)
    assert ops_of(calls) == ["mlp", "gated_mlp", "linear"] * 2


@on_routes("library", "triton")
def test_autocast_keeps_a_float32_residual_stream():
    model = net(lambda self, x: (x + self.first(x), self.second(x)), first=mlp(), second=Gated())
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_same(*twins(model), torch.randn(5, 8), tolerance=BFLOAT16) == ["mlp", "gated_mlp"]


@on_routes("library", "triton")
@pytest.mark.parametrize(("dtype", "calls"), [(torch.float32, 1), (torch.bfloat16, 2)])
def test_autocast_does_not_promote_an_in_place_sum(dtype, calls):
    fused, plain = twins(trained(Block()))
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert len(assert_same(fused, plain, torch.randn(2, 4, 5, 6, dtype=dtype), tolerance=BFLOAT16)) == calls


@torch.no_grad()
def test_cuda_autocast_widens_an_activation_that_is_written_as_arithmetic():
    """Fake tensors follow CUDA's autocast rules without a GPU, but there `torch.autocast` would switch itself off."""
    with FakeTensorMode():
        fc = nn.Linear(8, 8, device="cuda")
        model, x = net(lambda self, x: self.fc(x).relu().pow(2), fc=fc), torch.empty(5, 8, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert model(x).dtype == torch.float32
            assert patterns(fusedact.fuse(model)) == ["linear + relu_squared"]
            assert model(x).dtype == torch.float32
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.clear_autocast_cache()


@on_routes("library", "triton")
def test_gradient_penalty():
    x, gradients = torch.randn(5, 8, requires_grad=True), []
    for model in twins(nn.Sequential(mlp(), layer(nn.Tanh()))):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradients.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    assert_close(*gradients, **TOLERANCE)


GATED_WITH_LORA = ["lora_linear", "lora_linear", "lora_down"]


@pytest.mark.slow
def test_lora_before_fuse():
    fused, plain = twins(with_lora(nn.Sequential(Gated(), mlp(), layer()), ["gate", "up", "down", "1.0"]))
    assert assert_same(fused, plain, torch.randn(5, 8)) == [*GATED_WITH_LORA, "lora_linear", "linear"]
    assert "lora_linear + gelu" in patterns(fused)


@pytest.mark.slow
def test_lora_after_fuse_and_merged_again():
    models, x = twins(nn.Sequential(Gated(), mlp())), torch.randn(5, 8)
    before = models[0](x)
    fused, plain = (with_lora(model, ["gate", "up", "down", "1.0", "1.2"]) for model in models)
    assert assert_same(fused, plain, x) == [*GATED_WITH_LORA, "lora_linear", "lora_down"]
    assert not torch.allclose(fused(x), before)
    with fused.disable_adapter():
        assert_close(fused(x), before, **TOLERANCE)
    assert assert_same(fused.merge_and_unload(), plain.merge_and_unload(), x) == ["gated_mlp", "mlp"]


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_a_llama_fuses_the_same_whether_adapters_come_before_or_after(targets):
    before, after = fusedact.fuse(with_lora(llama(), targets)), with_lora(fusedact.fuse(llama()), targets)
    plain, tokens = with_lora(llama(), targets), torch.randint(16, (2, 6))
    ops = assert_same(before, plain, tokens)
    assert assert_same(after, plain, tokens) == ops
    assert sum(op.startswith("lora") for op in ops) == (14 if targets == "all-linear" else 4)


@pytest.mark.slow
def test_ten_strengths_of_an_adapter(x):
    fused, plain = twins(with_lora(nn.Sequential(Gated(), layer()), ["gate", "up", "down", "1.0"]))
    for step in range(1, 11):
        for module in (*fused.modules(), *plain.modules()):
            if hasattr(module, "set_scale"):
                module.set_scale("default", step / 10)
        assert assert_same(fused, plain, x) == [*GATED_WITH_LORA, "lora_linear"]
    counts = [
        len(each) for module in fused.modules() if SITE in vars(module) for each in vars(module)[SITE].variants.values()
    ]
    assert max(counts) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer fused", "ignore::FutureWarning")
def test_a_feature_hook_on_a_checkpointed_llama():
    tokens, features, gradients = torch.randint(16, (2, 6)), [], []
    with fusedact.record() as calls:
        for model in twins(llama()):
            model.gradient_checkpointing_enable({"use_reentrant": False})
            with model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, y: features.append(y)):
                loss = model(tokens, labels=tokens).loss
            gradients.append(torch.autograd.grad(loss + features[-1].square().mean(), list(model.parameters())))
    assert_close(*gradients, **TOLERANCE)
    assert "gated_mlp" in ops_of(calls)


@pytest.mark.slow
def test_the_manuals_lora_example(capsys):
    """Its fence is `py`, which keeps the import of transformers out of the ordinary tests."""
    pytest.importorskip("peft")
    (code,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/fusing-a-model.md").read_text(), re.DOTALL | re.MULTILINE)
    exec(code, names := {})
    assert re.search(r"down_proj.* lora_down\[silu\] +library", capsys.readouterr().out)
    assert sum(pattern.startswith("gated_mlp") for pattern in patterns(names["model"])) == 2


@pytest.mark.slow
def test_lora_on_our_layers():
    with pytest.raises(ValueError, match="not supported"):  # rather than relu(Wx) + BAx
        with_lora(nn.Sequential(fusedact.nn.FusedLinear(8, 8, activation="relu")), ["0"])
    block = fusedact.nn.FusedMLP(8, 16, activation="relu")
    plain = net(lambda self, x: self.fc2(self.fc1(x).relu()), **copy.deepcopy(dict(block.named_children())))
    assert_same(with_lora(block, ["fc1"]), with_lora(plain, ["fc1"]), torch.randn(5, 8))


@pytest.mark.slow
@torch.no_grad()
def test_accelerates_offloading_after_fuse():
    accelerate = pytest.importorskip("accelerate")
    fused, plain = twins(nn.Sequential(Gated(), mlp()).eval())
    accelerate.cpu_offload(fused, execution_device=torch.device("cpu"))
    with pytest.warns(UserWarning, match="no longer fused: it has its forward replaced") as caught:
        assert assert_same(fused, plain, torch.randn(5, 8)) == ["gated_activation"]
    assert len(caught) == 1
    assert "forward replaced" in reasons(fused)["1.0"]
