"""The shapes of real models' layers. A CPU runs the same layers on smaller batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fusedact.bench.case import Case, block, convolution, gating, linear, norm, other_convolution

# The arguments of `convolution`, from `size` to `activation`, and whether a skip connection is added.
Conv = tuple[int, int | None, int, int, int, str, bool]


def layers(gpu: bool) -> list[Case]:
    rows = 16384 if gpu else 1024
    return [
        linear("BERT", rows, 768, 3072, "gelu"),
        linear("GPT-2", rows, 768, 3072, "gelu_tanh"),
        linear("ViT-L", rows // 2, 1024, 4096, "gelu"),
        linear("ConvNeXt", rows * 12, 96, 384, "gelu"),
        linear("DLRM", rows, 1024, 1024, "relu"),
        linear("NeRF", rows * 16, 256, 256, "relu"),
        linear("LLM", rows // 2 if gpu else 64, 4096, 16384, "silu"),
        linear("Decoding", 8, 4096, 4096, "silu"),
        linear("Plain matmul", rows // 2, 4096 if gpu else 1024, 4096, "linear", bias=False),
    ]


def blocks(gpu: bool) -> list[Case]:
    return [
        block("GPT-2", 16384 if gpu else 512, 768, 3072, "gelu_tanh"),
        block("ViT-B", 197 * (64 if gpu else 4), 768, 3072, "gelu"),
        block("Llama", *((8192, 4096, 11008) if gpu else (512, 1024, 2816)), "silu", gated=True),
        block("NeRF", 2**20 if gpu else 2**15, 64, 256, "relu"),
        block("DINOv2-B", 257 * (64 if gpu else 4), 768, 3072, "gelu", scaled=True),
    ]


def narrow(gpu: bool) -> list[Case]:
    """Blocks whose time goes to the hidden tensor and not to arithmetic."""
    images = 64 if gpu else 8
    return [
        block("ConvNeXt-T", images * 56 * 56, 96, 384, "gelu", scaled=True),
        block("Swin-T", images * 56 * 56, 96, 384, "gelu"),
        block("Swin-B", images * 56 * 56, 128, 512, "gelu"),
        block("SegFormer", images * 128 * 128, 32, 128, "gelu"),
        block("Point cloud", images * 8192, 64, 256, "relu"),
        block("Gated", images * 4096, 64, 256, "silu", gated=True),
    ]


def norms(gpu: bool) -> list[Case]:
    batch = 64 if gpu else 8
    return [
        case
        for channels_last in (True, False)
        for case in (
            norm("ResNet-50", (batch, 64, 56, 56), "relu", channels_last=channels_last),
            norm("ResNet-50", (batch, 1024, 14, 14), "relu", channels_last=channels_last, residual=True),
            norm("EfficientNet-B0", (batch, 144, 56, 56), "silu", channels_last=channels_last),
            norm("UNet", (batch // 4, 320, 64, 64), "silu", channels_last=channels_last, groups=32),
        )
    ]


def passes(gpu: bool) -> list[Case]:
    """Each is one pass in inference and two in training, so its share of the roofline is that of a copy's bandwidth."""
    rows = 16384 if gpu else 1024
    shapes = {"input": (rows, 3072), "bias": (3072,)}
    biased = [Case(f"Bias and {name} of {rows}x3072", "bias_activation", name, shapes) for name in ("silu", "sin")]
    return [gating("Llama", rows, 2816, "silu"), *biased]


def media(gpu: bool) -> list[Case]:
    """Convolutions for audio and video, and transposed ones."""
    batch = 16 if gpu else 1
    return [
        other_convolution("HiFi-GAN", "conv1d", (batch, 128, 8192), 128, 7, 1, "leaky_relu"),
        other_convolution("Whisper", "conv1d", (batch, 384, 3000), 384, 3, 2, "gelu"),
        other_convolution("Conformer", "conv1d", (2 * batch, 512, 1000), 512, 31, 1, "silu", groups=512),
        other_convolution("EnCodec", "conv_transpose1d", (batch, 256, 1024), 128, 8, 4, "elu"),
        other_convolution("DCGAN", "conv_transpose2d", (8 * batch, 128, 32, 32), 64, 4, 2, "relu"),
        other_convolution("R3D", "conv3d", (batch, 64, 8, 28, 28), 64, 3, 1, "relu"),
    ]


def convolutions(gpu: bool) -> list[Case]:
    """Every distinct convolution, with BatchNorm as its bias. Squeeze-and-excitation's are left out."""
    networks = {
        "ResNet-50": _resnet50(),
        "MobileNetV2": _inverted_residuals(_MOBILENET_V2, "relu6"),
        "EfficientNet-B0": _inverted_residuals(_EFFICIENTNET_B0, "silu"),
    }
    distinct: dict[Any, str] = {}
    for name, network in networks.items():
        for layer in network:
            distinct.setdefault(layer, name)
    return [
        convolution(name, 64 if gpu else 8, *layer[:-1], residual=layer[-1], channels_last=channels_last)
        for channels_last in (True, False)
        for layer, name in distinct.items()
    ]


def growth(gpu: bool) -> list[Case]:
    """Each kind at a usual size, and at ten times as many rows."""
    rows, batch = (16384, 64) if gpu else (512, 4)
    return [
        case
        for times in (1, 10)
        for case in (
            linear("Linear", rows * times, 512, 1024, "gelu"),
            block("MLP", rows * times, 256, 1024, "gelu"),
            block("Long MLP", 10000 * times, 256, 1024, "gelu"),
            block("Narrow MLP", 20000 * times, 64, 256, "gelu"),
            convolution("Convolution", batch * times, 28, None, 192, 3, 1, "relu6", channels_last=True),
        )
    ]


def calls(gpu: bool) -> list[Case]:
    """So small that their wall time is the host's. On Hopper, the last one takes TMA descriptors."""
    tiny = linear("Tiny", 2, 16, 16, "relu"), convolution("Tiny", 1, 4, 16, 16, 1, 1, "relu6", channels_last=True)
    return [*tiny, linear("Small", 8192, 64, 256, "relu")] if gpu else [*tiny]


def sample(gpu: bool) -> list[Case]:
    """A few of each kind, for a run of about a minute."""
    wanted = ["1x1/1 64 to 256 at", "3x3/1 128 to 128", "3x3/1 depthwise 144", "1x1/1 24 to 144", "5x5/1 depthwise 240"]
    candidates = convolutions(gpu)
    picked = [
        next(case for case in candidates if words in case.name and case.activation != "linear") for words in wanted
    ]
    return [*layers(gpu)[:6], *picked, *blocks(gpu)[1:4]]


def _resnet50() -> Iterator[Conv]:
    yield 224, 3, 64, 7, 2, "relu", False
    size, channels = 56, 64
    for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        yield size, channels, 4 * width, 1, stride, "linear", False
        for step in (stride, 1):
            yield size, channels, width, 1, 1, "relu", False
            yield size, width, width, 3, step, "relu", False
            size, channels = size // step, 4 * width
            yield size, width, channels, 1, 1, "relu", True


# Each stage's expansion, channels, blocks, stride and filter size.
_MOBILENET_V2 = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
]
_EFFICIENTNET_B0 = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
]


def _inverted_residuals(stages: list[tuple[int, int, int, int, int]], activation: str) -> Iterator[Conv]:
    yield 224, 3, 32, 3, 2, activation, False
    size, channels = 112, 32
    for expansion, outer, count, stride, taps in stages:
        for step in [stride] + [1] * (count - 1):
            hidden = channels * expansion
            if expansion > 1:
                yield size, channels, hidden, 1, 1, activation, False
            yield size, None, hidden, taps, step, activation, False
            size //= step
            yield size, hidden, outer, 1, 1, "linear", step == 1 and channels == outer
            channels = outer
    yield size, channels, 1280, 1, 1, activation, False
