"""Real architectures, from torchvision, timm and transformers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusedact
from fusedact.policy.timing import peak_memory
from tests.rewrite.compare import (
    assert_same,
    bare_1x1,
    compile_and_list,
    on_routes,
    ops_of,
    patterns,
    results,
    trained,
    twins,
)

pytestmark = pytest.mark.slow


def torchvision_model(name):
    models = pytest.importorskip("torchvision").models
    if name != "vit":
        return models.get_model(name, num_classes=10)
    model = models.VisionTransformer(64, 16, num_layers=3, num_heads=2, hidden_dim=64, mlp_dim=128)
    nn.init.normal_(model.heads.head.weight, std=0.1)  # its zeros would hide everything before it
    return model


def timm_model(name):
    options = {"img_size": 64, "depth": 3} if name.startswith("vit") else {}
    return pytest.importorskip("timm").create_model(name, num_classes=10, **options)


def transformers_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=99, bos_token_id=1, eos_token_id=2, use_cache=False, **sizes
    )
    return transformers.AutoModel.from_config(config)


# With each model, the number of activations that follow a layer, or a layer and its BatchNorm.
ZOO = [
    (torchvision_model, "resnet18", 17),
    (torchvision_model, "resnet50", 49),
    (torchvision_model, "mobilenet_v2", 35),
    (torchvision_model, "mobilenet_v3_small", 42),
    (torchvision_model, "efficientnet_b0", 65),
    (torchvision_model, "convnext_tiny", 18),
    (torchvision_model, "vit", 3),
    (timm_model, "resnet18", 17),
    (timm_model, "resnet50", 49),
    (timm_model, "mobilenetv2_100", 35),
    (timm_model, "mobilenetv3_small_100", 42),
    (timm_model, "efficientnet_b0", 65),
    (timm_model, "convnext_tiny", 18),
    (timm_model, "vit_tiny_patch16_224", 3),
    (transformers_model, "bert", 4),
    (transformers_model, "gpt2", 3),
    (transformers_model, "llama", 3),
]


def activations_called(model, x):
    """Counted by hooks on the unfused model, so that the numbers above do not come from the matcher."""
    names = ("relu", "silu", "gelu", "swish", "sigmoid", "tanh")
    called = []
    kinds = [module for module in model.modules() if any(name in type(module).__name__.lower() for name in names)]
    handles = [module.register_forward_hook(lambda *_: called.append(1)) for module in kinds]
    model(x)
    for handle in handles:
        handle.remove()
    return len(called)


def assert_near(actual, expected, tolerance):
    """Relative to the largest element, since a deep network's scale is arbitrary."""
    scale = max(tensor.abs().max().item() for tensor in expected if tensor is not None)
    assert scale > 0
    assert_close(actual, expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(("build", "name", "activations"), ZOO, ids=[f"{b.__name__}-{name}" for b, name, _ in ZOO])
def test_architecture(build, name, activations):
    model = trained(build(name)).to(memory_format=torch.channels_last)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith(("layer_scale", "gamma")):  # ConvNeXt's 1e-6 would hide its blocks
            nn.init.constant_(parameter, 0.5)
    text = build is transformers_model
    x = torch.randint(99, (2, 12)) if text else torch.randn(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    fused, plain = twins(model)

    with torch.no_grad():
        assert activations_called(plain, x) == activations
        with fusedact.record() as calls:
            outputs = results(fused, x)["outputs"]
        assert sum(call.activation != "linear" for call in calls) == activations
        assert {call.route for call in calls} == {"library"}
        expected = results(plain, x)["outputs"]
        assert_near(outputs, expected, 1e-4)
        frozen = fusedact.fuse(copy.deepcopy(plain), freeze=True)
        for _ in range(2):  # the second call skips the checks that the first has made
            assert_near(results(frozen, x)["outputs"], expected, 1e-4)

    # In float32, rounding flips a few of a deep network's million ReLUs, and each flip moves a gradient. So the rewrite
    # is checked in float64, and the fused ops' own gradients on the models whose activations are smooth.
    smooth = not any(word in pattern for pattern in patterns(fused) for word in ("relu", "hard"))
    for dtype, tolerance in [(torch.float32, 1e-3)] * smooth + [(torch.float64, 1e-9)]:
        fused.load_state_dict(plain.state_dict())  # a step in float32 leaves its rounding in the running statistics
        for training in (False, True):
            with fusedact.options(route="auto" if dtype == torch.float64 else "library"):
                actual, expected = (
                    results(m.to(dtype).train(training), x if text else x.to(dtype)) for m in (fused, plain)
                )
            for key in ("outputs", "gradients"):
                assert_near(actual[key], expected[key], tolerance)
            assert_close(actual["buffers"], expected["buffers"], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("build", "name", "expected"),
    [
        (torchvision_model, "resnet18", {"conv2d": 20}),
        (transformers_model, "gpt2", {"mlp": 3}),
        (transformers_model, "llama", {"gated_mlp": 3}),
    ],
)
@torch.no_grad()
def test_compile_backend(build, name, expected):
    model = trained(build(name))
    x = torch.randint(99, (2, 12)) if build is transformers_model else torch.randn(2, 3, 64, 64)
    compiled, graphs = compile_and_list(model)
    assert_near(results(compiled, x)["outputs"], results(model, x)["outputs"], 1e-4)
    assert {op: sum(graph.count(op) for graph in graphs) for op in expected} == expected


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_transformers_keep_less_for_backward(name):
    def kept(model):
        storages = {}

        def note(tensor):
            if tensor.numel() > 1:  # not the one-element marker that the fused ops save for checkpointing
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(torch.randint(99, (2, 12)))
        return sum(storages.values())

    fused, plain = twins(transformers_model(name))
    hidden = 2 * 12 * 128 * 4  # bytes
    assert kept(plain) - kept(fused) >= 3 * hidden * (2 if name == "llama" else 1)


@on_routes("auto")
def test_efficientnet_trains_in_a_fifth_less_memory():
    x = torch.randn(6, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    fused, plain = (
        peak_memory(lambda model=model: model(x).sum().backward(), x.device)
        for model in twins(torchvision_model("efficientnet_b0").to(memory_format=torch.channels_last))
    )
    assert fused <= 0.8 * plain


@pytest.mark.parametrize("how", ["fused", "frozen", "compiled"])
def test_densenet(how):
    """Half of its norms follow a concatenation. In eval mode, a convolution takes each of the others."""
    plain = trained(pytest.importorskip("torchvision").models.DenseNet(4, (2,), 8, 2, num_classes=5))
    model, x = copy.deepcopy(plain), torch.randn(4, 3, 16, 16)
    model = compile_and_list(model)[0] if how == "compiled" else fusedact.fuse(model, freeze=how == "frozen")
    with torch.no_grad():
        assert assert_same(model, plain, x) == ["conv2d", *["batch_norm", "conv2d"] * 2, "batch_norm"]
    if how != "frozen":
        dense_layer = ["batch_norm", *(bare_1x1() if how == "fused" else []), "batch_norm"]
        ops = assert_same(model.train(), plain.train(), x, tolerance={"rtol": 1e-3, "atol": 1e-4})
        assert ops == ["batch_norm", *dense_layer * 2, "batch_norm"]


@pytest.mark.parametrize("convolution", ["Conv2dSame", "StdConv2d"])
@pytest.mark.parametrize("freeze", [False, True])
def test_timm_subclasses_are_matched_by_what_they_compute(convolution, freeze):
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(getattr(layers, convolution)(4, 8, 3, 2), layers.BatchNormAct2d(8, act_layer=nn.SiLU))
    fused, plain = twins(trained(model), freeze=freeze)
    assert patterns(fused) == ["conv2d + batch_norm + silu"]
    with torch.set_grad_enabled(not freeze):
        for size in (7, 8):
            assert assert_same(fused, plain, torch.randn(2, 4, size, 6)) == ["conv2d"]


@pytest.mark.filterwarnings("ignore:fuse found nothing")
def test_every_activation_class_of_transformers():
    activations = pytest.importorskip("transformers.activations")
    found = {}
    for name in activations.ACT2FN.keys() - {"xielu"}:  # that one looks for a CUDA extension
        fused, plain = twins(nn.Sequential(nn.Linear(8, 8), activations.ACT2FN[name]))
        assert_same(fused, plain, torch.randn(5, 8) * 20)
        found[name] = patterns(fused)
    expected = {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_python": "gelu", "relu2": "relu_squared"}
    for name in ("gelu", "silu", "quick_gelu", "mish", *expected):
        assert found[name] == [f"linear + {expected.get(name, name)}"]


@on_routes("library", "auto")
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_pretrained_resnet_gives_the_same_top_five(freeze):
    model = pytest.importorskip("timm").create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    fused, plain = twins(model.eval().to(memory_format=torch.channels_last), freeze=freeze)
    images = nn.functional.interpolate(torch.randn(4, 3, 14, 14), 224, mode="bicubic")
    with fusedact.record() as calls:
        assert torch.equal(fused(images).topk(5).indices, plain(images).topk(5).indices)
    assert len(ops_of(calls)) == 20


@on_routes("library", "auto")
@pytest.mark.parametrize("freeze", [False, True])
def test_pretrained_gpt2_gives_the_same_text(freeze):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The fastest way to the station is", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    expected = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    with fusedact.record() as calls:
        actual = fusedact.fuse(model, freeze=freeze).generate(**prompt, max_new_tokens=20, do_sample=False)
    assert torch.equal(actual, expected)
    assert sum(call.activation == "gelu_tanh" for call in calls) == 6 * 20


@pytest.mark.parametrize("checkpointing", [False, True])
def test_layers_of_transformers_that_hold_their_own_mlp(checkpointing):
    fused, plain = twins(transformers_model("opt").train())
    if checkpointing:
        fused.gradient_checkpointing_enable()
    x = torch.randint(99, (2, 12))
    with fusedact.record() as calls:
        actual = results(fused, x)
    assert sum(call.activation == "relu" for call in calls) == 3 * (1 + checkpointing)
    for key in ("outputs", "gradients"):
        assert_near(actual[key], results(plain, x)[key], 1e-4)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_detectors_backbone(freeze):
    torchvision = pytest.importorskip("torchvision")
    model = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for buffer in model.buffers():
        buffer.uniform_(0.5, 1.5)
    fused, plain = twins(model.eval().to(memory_format=torch.channels_last), freeze=freeze)
    x = torch.randn(2, 3, 64, 64)
    with fusedact.record() as calls:
        assert_near([fused(x)], [plain(x)], 1e-4)
    assert len(ops_of(calls)) == 20


@torch.no_grad()
def test_the_compile_backend_reaches_an_mlp_that_branches_on_a_dtype():
    model, x = transformers_model("t5").encoder.eval(), torch.randint(99, (2, 12))
    compiled, graphs = compile_and_list(model)
    assert_near(results(compiled, x)["outputs"], results(model, x)["outputs"], 1e-4)
    assert sum(graph.count("mlp") for graph in graphs) == 3
