"""torch.compile, with our backend and without, and the exporters."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.rewrite.backend import backend
from tests.rewrite.compare import (
    BFLOAT16,
    TOLERANCE,
    Block,
    Gated,
    Transposed,
    assert_same,
    compile_and_list,
    layer,
    mlp,
    net,
    torchscript,
    trained,
    twins,
)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def everything():
    gpt2 = nn.Sequential(Transposed(8, 16), net(lambda self, z: z * torch.sigmoid(1.702 * z)), Transposed(16, 8))
    return trained(nn.Sequential(Block(), nn.Flatten(2), nn.Linear(30, 8), nn.Tanh(), Gated(), mlp(), gpt2))


@pytest.mark.parametrize("fused_first", [False, True])
def test_rewrites_dynamos_graph(fused_first):
    plain = everything()
    model = fusedact.fuse(copy.deepcopy(plain)) if fused_first else plain
    compiled, graphs = compile_and_list(model, fullgraph=True)
    assert_same(compiled, plain, torch.randn(2, 4, 5, 6))
    assert graphs == [["conv2d", "conv2d", "linear", "gated_mlp", "mlp", "mlp"]]


def test_training_batch_norm():
    model = trained(Block()).train()
    compiled, graphs = compile_and_list(copy.deepcopy(model), fullgraph=True)
    assert assert_same(compiled, model, torch.randn(2, 4, 5, 6)) == ["batch_norm"] * 2
    assert len(graphs) == 1


def test_dynamic_shapes_need_one_graph():
    model = nn.Sequential(Transposed(8, 8), nn.GELU(), *layer(), Gated())
    compiled, graphs = compile_and_list(model, fullgraph=True, dynamic=True)
    for rows in (17, 33, 64):
        assert_same(compiled, model, torch.randn(3, rows, 8))
    assert graphs == [["linear", "linear", "gated_mlp"]]


@pytest.mark.parametrize("inside", [True, False])
def test_autocast(inside):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=True) if inside else torch.enable_grad():
            return x + self.block(x), self.layer(x)

    model = net(forward, block=mlp(), layer=layer(nn.SiLU()))
    compiled, graphs = compile_and_list(model, fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        assert_same(compiled, model, torch.randn(5, 8), tolerance=BFLOAT16)
    assert graphs == [["mlp", "linear"]]


def test_chain_does_not_cross_the_end_of_an_autocast_block():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            z = self.fc(x)
        return F.relu(z)

    model = net(forward, fc=nn.Linear(8, 8))
    compiled, graphs = compile_and_list(model, fullgraph=True)
    assert_same(compiled, model, torch.randn(5, 8))
    assert graphs == [[]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_routed_experts_get_a_gated_activation(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        name,
        vocab_size=9,
        num_hidden_layers=1,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=1.0,
        **sizes,
    )
    model = transformers.AutoModel.from_config(config, experts_implementation="batched_mm").layers[0].mlp
    compiled, graphs = compile_and_list(model, fullgraph=True)
    assert_same(compiled, model, torch.randn(2, 3, 16), tolerance={"rtol": 1e-4, "atol": 1e-3})  # outputs reach 100
    assert graphs == [["gated_activation"]]


def test_checkpointed_region():
    model = net(lambda self, x: checkpoint(self.block, x, use_reentrant=False), block=mlp())
    compiled, graphs = compile_and_list(model, fullgraph=True)
    assert_same(compiled, model, torch.randn(5, 8))
    assert graphs == [["linear", "linear"]]  # two ops, so that backward need not repeat the second


def test_many_fused_classes_survive_graph_breaks():
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return x

    fused, plain = twins(net(forward, blocks=nn.ModuleList([layer(), Gated(), mlp()])))
    assert_same(torch.compile(fused, backend="eager"), plain, torch.randn(5, 8))


def test_instances_that_are_not_fused_compile_through_their_classs_switch():
    class Doubled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * 2

    fused, plain = twins(layer())
    for model in (plain, Doubled(plain, fused)):
        assert_same(torch.compile(model, backend="eager", fullgraph=True), model, torch.randn(5, 8))


def test_a_container_can_be_made_in_compiled_code():
    model = net(lambda self, x: self.layers[:2](x).relu() + self.layers(x), layers=mlp()[:2])
    fused, plain = twins(model)
    assert_same(torch.compile(fused, backend="eager", fullgraph=True), plain, torch.randn(5, 8))


def test_mode_and_options_reach_inductor(monkeypatch):
    from torch._inductor import compile_fx

    seen = {}
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda module, _, config_patches: seen.update(config_patches) or module
    )
    for keywords in ({"mode": "max-autotune-no-cudagraphs"}, {"options": {"epilogue-fusion": False}}):
        torch.compile(layer(), backend=backend, **keywords)(torch.randn(5, 8))
    assert seen["max_autotune"] is True and seen["epilogue_fusion"] is False


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_backend_with_inductor(training):
    model = everything()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch.set_grad_enabled(training):
        calls = assert_same(compiled, model, torch.randn(2, 4, 5, 6))
    assert calls == ["conv2d", "conv2d", "linear", "gated_mlp", "mlp", "mlp"]


@pytest.mark.slow
@torch.no_grad()
def test_compile_caches_tell_activations_apart():
    for slope in (0.1, 0.7):  # the rewritten graphs read the same, since the slope lives in the step
        torch.compiler.reset()
        model = layer(nn.LeakyReLU(slope))
        assert assert_same(torch.compile(model, backend=backend), model, torch.randn(5, 8)) == ["linear"]


@pytest.mark.slow
def test_backend_by_name():
    if "fusedact" not in torch.compiler.list_backends():
        pytest.skip("the entry point exists only where fusedact is installed")
    model = mlp()
    assert assert_same(torch.compile(model, backend="fusedact"), model, torch.randn(5, 8)) == ["mlp"]


@pytest.mark.slow
def test_default_backend_has_no_graph_break():
    fused, plain = twins(nn.Sequential(layer(), fusedact.nn.FusedMLP(8, 16, activation="gelu")))
    assert_same(torch.compile(fused, fullgraph=True), plain, torch.randn(5, 8))


def exportable(freeze=False):
    model = nn.Sequential(everything(), fusedact.nn.FusedLinear(8, 3, activation="gelu")).eval()
    return (*twins(model, freeze=freeze), torch.randn(2, 4, 5, 6))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("freeze", [True, False])
def test_export_gives_standard_ops(strict, freeze):
    fused, plain, x = exportable(freeze)
    program = torch.export.export(fused, (x,), strict=strict)
    operators = [node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert {operator.namespace for operator in operators} == {"aten"}
    assert_close(program.module()(x), plain(x), **TOLERANCE)


def test_fx_sees_the_original():
    fused, plain = twins(trained(Block()))
    assert assert_same(torch.fx.symbolic_trace(fused), plain, torch.randn(2, 4, 5, 6)) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("name", ["script", "trace"])
def test_torchscript_sees_the_original(name):
    fused, plain = twins(trained(Block()))
    examples = [torch.ones(1, 4, 5, 6)] if name == "trace" else []
    assert assert_same(torchscript(name)(fused, *examples), plain, torch.randn(2, 4, 5, 6)) == []


@pytest.mark.slow
def test_exported_program_loads_without_fusedact(tmp_path):
    fused, plain, x = exportable()
    torch.export.save(torch.export.export(fused, (x,)), tmp_path / "model.pt2")
    torch.save((x, plain(x)), tmp_path / "data.pt")
    script = (
        "import sys, torch; sys.modules['fusedact'] = None; x, y = torch.load('data.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), y, rtol=1e-4, atol=1e-5)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_onnx(tmp_path):
    pytest.importorskip("onnxscript")
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    fused, plain, x = exportable()
    torch.onnx.export(fused, (x,), path := str(tmp_path / "model.onnx"), input_names=["x"])
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (output,) = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(output), plain(x), **TOLERANCE)


@pytest.mark.slow
def test_fuse_imports_no_compiler_and_no_model_library():
    script = (
        "import sys, torch, fusedact;"
        "fusedact.fuse(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))(torch.ones(1, 2));"
        "assert not {'torch._dynamo', 'timm', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
