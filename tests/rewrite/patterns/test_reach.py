"""Forwards that branch on a dtype, a rank or a device, and the libraries whose models do so."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from tests.rewrite.compare import BFLOAT16, assert_same, net, pair, twins


def clamps_in_bfloat16(self, x):
    """As the encoders of T5, BART and Whisper do in float16, after a random draw that must not be repeated."""
    y = F.dropout(F.gelu(self.fc(x)), 0.25)
    return y.clamp(-0.1, 0.1) if y.dtype == torch.bfloat16 else y


def test_a_branch_on_a_dtype_follows_the_weights_and_autocast(x):
    fused, plain = pair(clamps_in_bfloat16)
    assert assert_same(fused, plain, x) == ["linear"]
    with torch.autocast("cpu"), torch.no_grad():
        assert assert_same(fused, plain, x, tolerance=BFLOAT16) == ["linear"]
        assert fused(x).max() < 0.11
    assert assert_same(fused, plain, x) == ["linear"]
    with torch.no_grad():
        assert assert_same(fused.bfloat16(), plain.bfloat16(), x.bfloat16(), tolerance=BFLOAT16) == ["linear"]
        assert fused(x.bfloat16()).max() < 0.11


def test_a_loop_on_a_rank_follows_the_input():
    def forward(self, x):
        y, gain = F.relu(self.fc(x)), self.gain
        while gain.dim() < y.dim():
            gain = gain[..., None]
        return y + gain

    fused, plain = pair(forward, gain=nn.Parameter(torch.randn(3)))
    for shape in [(3, 8), (3, 3, 8), (3, 8)]:
        assert assert_same(fused, plain, torch.randn(shape)) == ["linear"]


@pytest.mark.parametrize(
    "index", [0, None, ..., slice(2), (..., None, 0), (None, slice(2), None), True, [0], ([0], [1])]
)
def test_the_rank_after_indexing(x, index):
    def forward(self, x):
        return F.relu(self.fc(x)) * x[index].dim() * x.unsqueeze(0).ndim

    assert assert_same(*pair(forward), x) == ["linear"]


def test_a_branch_on_a_device(x):
    fused, plain = pair(lambda self, x: F.relu(self.fc(x)) if x.device.type == "cpu" else x[0])
    assert assert_same(fused, plain, x) == ["linear"]
    assert fused(x.to("meta")).shape == (8,)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_transposed_convolution(rank):
    def forward(self, x):
        return F.relu(self.up(x)), F.gelu(self.up(x, output_size=(10,) * rank))

    model = net(forward, up=getattr(nn, f"ConvTranspose{rank}d")(3, 4, 3, 2))
    assert f"conv_transpose{rank}d" in assert_same(*twins(model), torch.randn(2, 3, *[4] * rank))


def encoder(kind, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, d_model=16, use_cache=False, **sizes)
    return transformers.AutoModel.from_config(config).get_encoder()


LAYERS = {"encoder_layers": 2, "encoder_attention_heads": 2, "decoder_layers": 1, "decoder_attention_heads": 2}
LAYERS |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "activation_dropout": 0.0}
T5 = {"num_layers": 2, "num_heads": 2, "d_ff": 32, "d_kv": 8, "vocab_size": 99}


def t5():
    return encoder("t5", **T5), [torch.randint(99, (2, 6))]


def flan_t5():
    return encoder("t5", feed_forward_proj="gated-gelu", **T5), [torch.randint(99, (2, 6))]


def bart():
    return encoder("bart", vocab_size=99, **LAYERS), [torch.randint(99, (2, 6))]


def whisper():
    return encoder("whisper", num_mel_bins=4, max_source_positions=6, **LAYERS), [torch.randn(2, 4, 12)]


def resnet_block():
    resnet = pytest.importorskip("diffusers.models.resnet")
    block = resnet.ResnetBlock2D(in_channels=8, out_channels=16, temb_channels=4, groups=2)
    return block, [torch.randn(2, 8, 5, 5), torch.randn(2, 4)]


def geglu():
    return pytest.importorskip("diffusers.models.attention").FeedForward(8, activation_fn="geglu"), [
        torch.randn(2, 5, 8)
    ]


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["0"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(8, 8), nn.GELU())), [torch.randn(5, 8)]


def timm_block():
    block = pytest.importorskip("timm.models.vision_transformer").Block(16, 2, drop_path=0.3, init_values=0.5)
    return block, [torch.randn(6, 5, 16)]


# With each model, the activations that must run fused.
MODELS = {
    t5: ["relu"] * 2,
    flan_t5: ["gelu_tanh"] * 2,
    bart: ["gelu"] * 2,
    whisper: ["gelu"] * 4,
    resnet_block: ["silu"] * 2,
    geglu: ["gelu"],
    lora: ["gelu"],
    timm_block: ["gelu"],
}


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("build", MODELS)
def test_a_librarys_model(build, training):
    model, inputs = build()
    fused, plain = twins(model.train(training))
    with fusedact.record() as calls:
        fused(*inputs)
    assert [call.activation for call in calls if call.activation != "linear"] == MODELS[build]
    assert_same(fused, plain, *inputs, tolerance={"rtol": 1e-3, "atol": 1e-4})
