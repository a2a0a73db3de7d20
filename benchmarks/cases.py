"""The table of timed cases. Adding one is an entry here, or for a single op in fusedact/bench/shapes.py."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.job import Settings
from fusedact.bench import shapes
from fusedact.bench.case import Case, block
from fusedact.bench.models import (
    ModelCase,
    Siren,
    checkpointed,
    contiguous,
    language,
    language_loss,
    lora,
    vision,
    vocoder,
)


def _snake(shape: tuple[int, ...]) -> nn.Module:
    """Its input is a parameter, so that a step finds that gradient too, as it would after a layer."""
    snake = import_module("transformers.models.dac.modeling_dac").Snake1d(shape[1])
    snake.waves = nn.Parameter(torch.randn(shape))
    return snake


def _on_its_waves(model: nn.Module, _: Tensor) -> Tensor:
    return model(model.waves)


def _dac_decoder() -> nn.Module:
    dac = import_module("transformers.models.dac.modeling_dac")
    return dac.DacDecoder(dac.DacConfig())


def models(gpu: bool) -> list[ModelCase]:
    waves = (16, 192, 65536) if gpu else (2, 192, 16384)
    images, tokens = (64, (32, 512)) if gpu else (8, (4, 128))
    batches = (1, 8, 64) if gpu else (1, 8)
    widths = {"hidden_size": 2048 if gpu else 512, "intermediate_size": 5632 if gpu else 1408}
    llama = partial(language, architecture="LlamaModel", use_cache=False)
    llama_style = partial(llama, shape=tokens, **widths, num_hidden_layers=8, num_attention_heads=8)
    narrow = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 12, "num_attention_heads": 2}
    return [
        language("GPT-2 with dropout", "GPT2Model", tokens, use_cache=False),
        language("BERT-base with dropout", "BertModel", tokens),
        llama_style("Llama-style"),
        llama_style("Llama-style, checkpointed", adapt=[checkpointed]),
        llama_style("Llama-style with LoRA", adapt=[lora]),
        vision("ResNet-50", "resnet50", images, training=True),
        vision("EfficientNet-B0", "efficientnet_b0", images, training=True),
        *cpu_training(gpu),
        *(vision("MobileNetV2", "mobilenet_v2", batch) for batch in batches),
        *(vision("ResNet-50", "resnet50", batch) for batch in batches),
        vision("ConvNeXt-T", "convnext_tiny", images),
        ModelCase("Snake", partial(_snake, waves), (1,), training=True, needs=["transformers"], forward=_on_its_waves),
        ModelCase("DAC decoder", _dac_decoder, (8, 1024, 256) if gpu else (1, 1024, 32), needs=["transformers"]),
        vocoder("HiFi-GAN", (16, 512) if gpu else (1, 64)),
        llama("Llama of width 32", shape=(1, 1), training=False, **narrow),  # it measures the host
    ]


def _llama(vocabulary: int, width: int, hidden: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads, "use_cache": False}


LLAMAS = {
    "SmolLM2-135M": _llama(49152, 576, 1536, 30, 9, 3) | {"tie_word_embeddings": True},
    "Llama-3.2-1B": _llama(128256, 2048, 8192, 16, 32, 8) | {"tie_word_embeddings": True},
    "Llama-3-8B": _llama(128256, 4096, 14336, 32, 32, 8),
}


def _loss_as_in_trainer(model: Any, tokens: Tensor) -> Tensor:
    """A 16-bit model runs under autocast, which narrows the products of PEFT's float32 adapters."""
    narrow = model.dtype != torch.float32 and not tokens.is_meta
    with torch.autocast(tokens.device.type, model.dtype) if narrow else contextlib.nullcontext():
        return language_loss(model, tokens)


def finetuning(gpu: bool) -> list[ModelCase]:
    small, large = ("Llama-3.2-1B", "Llama-3-8B") if gpu else ("SmolLM2-135M",) * 2
    adapters, found = partial(lora, r=16, lora_alpha=32), []
    for model, how, shape, adapt in [
        (small, "LoRA", (4, 2048) if gpu else (2, 256), [adapters]),
        (large, "checkpointed LoRA", (2, 2048) if gpu else (2, 512), [checkpointed, adapters]),
        (small, "full", (4, 2048) if gpu else (3, 256), []),
    ]:
        case = language(f"{model}, {how}", "LlamaForCausalLM", shape, adapt=adapt, **LLAMAS[model])
        found.append(replace(case, forward=_loss_as_in_trainer, needs=["transformers", "peft"]))
    return found


def cpu_training(gpu: bool) -> list[ModelCase]:
    """Those that a CPU's vector kernels are for, beside EfficientNet-B0 in channels_last."""
    mobilenet = vision("MobileNetV3", "mobilenet_v3_large", 8, training=True)
    efficientnet = vision("EfficientNet-B0", "efficientnet_b0", 8, training=True)
    siren = ModelCase("SIREN, 16384 points", Siren, (16384, 2), training=True)
    return [] if gpu else [contiguous(efficientnet), mobilenet, contiguous(mobilenet), siren]


def sizes(gpu: bool) -> list[ModelCase]:
    """Frozen models that serve inputs of many sizes."""
    distilbert, resnet = language("", "DistilBertModel", (1, 64), training=False), vision("", "resnet18", 1, 128)
    return [
        replace(distilbert, name="DistilBERT, 40 lengths", served=[(1, length) for length in range(4, 124, 3)]),
        replace(resnet, name="ResNet-18, 12 image sizes", served=[(1, 3, side, side) for side in range(64, 256, 16)]),
    ]


GROUPS: dict[str, Callable[[bool], Sequence[Case | ModelCase]]] = {
    "models": models,
    "finetuning": finetuning,
    "sizes": sizes,
    "layers": shapes.layers,
    "blocks": shapes.blocks,
    "narrow": shapes.narrow,
    "norms": shapes.norms,
    "passes": shapes.passes,
    "media": shapes.media,
    "calls": shapes.calls,
    "convolutions": shapes.convolutions,
    "growth": shapes.growth,
}

_COMPILED_IN_TRAINING = ("EfficientNet", "MobileNetV3", "SIREN", "Snake", "Llama-style with LoRA")

REHEARSAL: dict[str, Sequence[Case | ModelCase]] = {
    "models": [
        language("GPT-2", "GPT2Model", (2, 8), n_layer=1, n_embd=32, n_head=2, use_cache=False),
        vision("ResNet-18", "resnet18", 2, 64),
    ],
    "sizes": [replace(vision("ResNet-18 at two sizes", "resnet18", 1, 64), served=[(1, 3, 32, 32), (1, 3, 48, 48)])],
    "blocks": [block("Tiny", 4, 16, 16, "gelu")],
    "calls": shapes.calls(gpu=False),
}


def chosen(settings: Settings) -> list[tuple[str, Case | ModelCase]]:
    """Each case of the run's groups, after its group."""
    table = REHEARSAL if settings.rehearsal else {group: cases(settings.gpu) for group, cases in GROUPS.items()}
    return [(group, case) for group in table if group in settings.groups for case in table[group]]


def is_compiled(case: ModelCase, gpu: bool) -> bool:
    """Whether torch.compile races on this model by default. On a CPU, it takes minutes to compile a training step."""
    return gpu or not case.training or case.name.startswith(_COMPILED_IN_TRAINING)


def compiled(gpu: bool) -> list[Case]:
    """The layers on which torch.compile races by default."""
    return [*shapes.sample(gpu), *shapes.norms(gpu), *shapes.passes(gpu), *shapes.media(gpu), shapes.calls(gpu)[0]]
