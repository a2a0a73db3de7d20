import json
from dataclasses import replace

import pytest
import torch

import fusedact
from fusedact import tuning
from fusedact.activations import TABLE
from fusedact.bench import case, harness, models, shapes
from fusedact.cli import bench, check, main
from fusedact.policy import cache
from fusedact.policy.timing import peak_memory

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(bench, "LAYER_SECONDS", 0)
    monkeypatch.setattr(bench, "MODEL_SECONDS", 0)


def test_check_passes_and_says_where_it_ran(capsys, launches):
    pytest.importorskip("triton")
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert ("on the GPU" if torch.cuda.is_available() else "interpreter") in output and torch.__version__ in output
    assert {
        "matmul_pointer",
        "convolution_kernel",
        "sliding_weight_kernel",
        "depthwise_weight_kernel",
        "moments_kernel",
        "pooling_kernel",
        "pointwise_kernel",
    } <= set(launches)


@pytest.mark.parametrize("role", ["forward", "backward"])
def test_check_fails_on_a_wrong_kernel(capsys, monkeypatch, role):
    pytest.importorskip("triton")
    monkeypatch.setitem(TABLE, "mish", replace(TABLE["mish"], **{role: getattr(TABLE["silu"], role)}))
    monkeypatch.setattr("fusedact.dispatch._entries", {})
    monkeypatch.setattr(check, "cases", lambda gpu, every=check.cases: every(gpu)[3:4])
    assert main(["check"]) == 1 and "MISMATCH" in capsys.readouterr().out


def test_bench_with_a_users_own_shape(capsys):
    arguments = ["bench", "--shape", "64x32x48", "--activation", "relu", "--dtype", "bfloat16"]
    assert main([*arguments, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["name"], row["activation"], row["dtype"], row["mode"]) for row in rows] == [
        ("linear 64x32 to 48", "relu", "bfloat16", mode) for mode in ("forward", "forward+backward")
    ]
    assert main(arguments) == 0 and "linear 64x32 to 48" in capsys.readouterr().out


def tiny_cnn():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())


def test_bench_prints_models_and_then_layers_each_as_it_finishes(capsys, monkeypatch):
    trained = models.ModelCase("CNN", tiny_cnn, (2, 3, 8, 8), training=True)
    frozen = replace(trained, training=False, options={"freeze": True})
    absent = replace(trained, name="Absent", needs=["no_such_package"])
    monkeypatch.setattr(bench, "showcase", lambda gpu: [trained, absent, frozen])
    monkeypatch.setattr(shapes, "sample", lambda gpu: [case.linear("Layer", 8, 8, 8, "relu")])
    printed = []

    def prepare(*arguments):
        printed.append(capsys.readouterr())
        return harness.prepare(*arguments)

    monkeypatch.setattr(bench, "prepare", prepare)
    assert main(["bench"]) == 0
    assert "CNN, training step" in printed[0].out and "CNN, frozen" in printed[0].out
    assert "Absent needs no_such_package" in printed[0].err
    assert "Layer 8x8 to 8, relu, forward " in printed[1].out and "forward+backward" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, True])
def test_the_showcase_needs_no_network(gpu, monkeypatch):
    pytest.importorskip("peft"), pytest.importorskip("torchvision")
    monkeypatch.setattr("socket.socket.connect", None)
    with torch.device("meta"):
        llama, *_ = [each.build() for each in bench.showcase(gpu)]
        assert any("lora_A" in name for name, _ in models.lora(llama).named_parameters())


SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 33}
FOLDERS = {
    "LlamaForCausalLM": SMALL | {"max_position_embeddings": 8},
    "BertForSequenceClassification": SMALL | {"max_position_embeddings": 8},
    "ViTModel": SMALL | {"image_size": 16, "patch_size": 8},
    "T5ForConditionalGeneration": {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "vocab_size": 33},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "flag"),
    [
        ("LlamaForCausalLM", "--lora"),
        ("BertForSequenceClassification", "--train"),
        ("ViTModel", "--freeze"),
        ("T5ForConditionalGeneration", "--freeze"),
    ],
)
def test_bench_with_a_users_own_folder(tmp_path, capsys, architecture, flag):
    pytest.importorskip("peft")
    models.language("", architecture, (1, 1), **FOLDERS[architecture]).build().save_pretrained(tmp_path)
    assert main(["bench", "--model", str(tmp_path), flag, "--dtype", "float32", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    (row,) = printed["models"]
    assert row["difference"] < 1e-4 and row["fused"]["peak_bytes"] > 0 and not printed["rows"]
    assert (row["gradient_difference"] is None) == (flag == "--freeze")


@pytest.mark.slow
def test_bench_with_an_architecture_of_timm(capsys):
    pytest.importorskip("timm")
    assert main(["bench", "--model", "test_resnet"]) == 0
    assert {"test_resnet,", "inference,", "peak", "outputs"} <= set(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_folder_without_a_model_gives_no_traceback(tmp_path, capsys):
    pytest.importorskip("transformers")
    assert main(["bench", "--model", str(tmp_path)]) == 2
    assert str(tmp_path) in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_that_needs_another_input_is_sent_to_compare(tmp_path, capsys):
    pytest.importorskip("transformers")
    config = SMALL | {"max_position_embeddings": 8}  # RoBERTa's positions start at 2
    models.language("", "RobertaModel", (1, 1), **config).build().save_pretrained(tmp_path)
    assert main(["bench", "--model", str(tmp_path)]) == 2
    assert "with fusedact.compare" in capsys.readouterr().err


@pytest.mark.slow
def test_a_folder_with_only_an_adapter(tmp_path, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert main(["bench", "--model", str(tmp_path)]) == 2
    assert "only an adapter" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lora"], "need --model"),
        (["--model", "any", "--shape", "8x8x8"], "cannot go with --model"),
        (["--model", "any", "--freeze", "--train"], "--freeze is for inference"),
    ],
)
def test_flags_that_contradict_each_other(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2 and message in capsys.readouterr().err


def test_bench_outside_an_activations_domain():
    assert main(["bench", "--shape", "8x8x8", "--activation", "sqrt", "--device", "cpu"]) == 0


@pytest.mark.parametrize("flags", [[], ["--experimental"]])
def test_tune_tries_experimental_kernels_only_when_told(monkeypatch, flags):
    asked = []
    monkeypatch.setattr(tuning, "candidates", lambda problem, experimental: asked.append(experimental) or [])
    assert main(["tune", "--shape", "8x8x8", *flags]) == 0 and asked == [bool(flags)] * 2


def test_tune_stores_both_modes(capsys):
    assert main(["tune", "--shape", "8x8x8"]) == 0 and str(cache.location()) in capsys.readouterr().out
    assert [len(table) for table in json.loads(cache.location().read_text())["machines"].values()] == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--shape", "64x0x3"], "three positive sizes"),
        (["bench", "--activation", "gleu"], "Nearest names: gelu"),
        (["bench", "--shape", f"{10**19}x8x8"], "too large"),
        (["tune", "--shape", f"{2**31}x8x{2**31}"], "too large"),
        (["bench", "--dtype", "int8"], "invalid choice"),
        (["tune", "--device", "cuda:99"], "there is no cuda:99"),
        (["tune", "--device", f"cuda:{10**19}"], "there is no cuda:1000"),
        ([], "required"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "spelling", "dtype"),
    [
        ("4X8X16", "bf16", "bfloat16"),
        ("4 \N{MULTIPLICATION SIGN} 8 \N{MULTIPLICATION SIGN} 16", "FP16", "float16"),
        ("4, 8, 16", "half", "float16"),
        ("4*8*16", "torch.float32", "float32"),
    ],
)
def test_the_usual_spellings_are_understood(capsys, shape, spelling, dtype):
    assert main(["bench", "--shape", shape, "--dtype", spelling, "--device", "CPU", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {(row["name"], row["dtype"]) for row in rows} == {("linear 4x8 to 16", dtype)}


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_a_shape_that_no_memory_holds_gives_one_line(capsys, command):
    assert main([command, "--shape", f"{2**55}x8x8", "--device", "cpu"]) == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert line.startswith("fusedact: ") and "memory" in line


def test_ctrl_c_gives_one_line_and_keeps_what_was_tuned(capsys, monkeypatch):
    def interrupted(*arguments, race=tuning.race):
        if cache.location().exists():
            raise KeyboardInterrupt
        return race(*arguments)

    monkeypatch.setattr(tuning, "race", interrupted)
    assert main(["tune", "--shape", "8x8x8"]) == 130
    assert capsys.readouterr().err.strip() == "fusedact: interrupted"
    assert [len(table) for table in json.loads(cache.location().read_text())["machines"].values()] == [1]


def test_a_wrong_result_is_never_timed(monkeypatch):
    layer = case.linear("", 8, 8, 8, "relu")
    field = harness.prepare(layer, CPU, torch.float32, False, {"wrong": lambda _, t, __: lambda: t["input"]})
    row = field.measure(CPU, 0)
    assert set(row["contenders"]) == {"eager", "fusedact"} and "differs" in row["failures"]["wrong"]
    monkeypatch.setattr(fusedact, "linear", lambda input, **_: input)
    with pytest.raises(ArithmeticError, match="not timed"):
        harness.prepare(layer, CPU, torch.float32, False, {})


def test_the_upstream_gradient_is_channels_last_even_where_eager_leaves_that_format(monkeypatch):
    layer = case.norm("", (2, 8, 3, 3), "silu", channels_last=True, groups=2)
    monkeypatch.setattr(case.Case, "eager", staticmethod(lambda input, **_: input.contiguous()))  # as on a GPU
    tensors = {"input": layer.tensors(torch.device("cpu"), torch.float32)["input"]}
    _, dy = harness.steps(layer, tensors, training=True)(lambda: tensors["input"] + 0)()
    assert dy.is_contiguous(memory_format=torch.channels_last)


def test_peak_memory_on_a_cpu():
    assert peak_memory(lambda: [torch.ones(1000).neg().neg() is None for _ in range(3)], CPU) == 8000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2", "efficientnet_b0"])
def test_the_table_has_every_convolution_of_the_real_networks(name):
    model, seen = getattr(pytest.importorskip("torchvision").models, name)().eval(), set()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(lambda m, x: seen.add((x[0].shape[1:], m.weight.shape, m.stride[0])))
    model(torch.ones(1, 3, 224, 224))
    table = {(c.shapes["input"][1:], c.shapes["weight"], c.settings["stride"]) for c in shapes.convolutions(gpu=False)}
    assert {layer for layer in seen if layer[0][-1] > 1} <= table
