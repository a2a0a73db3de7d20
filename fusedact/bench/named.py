"""The model that `fusedact bench --model` names: an architecture of timm, or a Hugging Face model or folder."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedact.bench.models import ModelCase, language_loss, predicts_tokens


def named_model(name: str, gpu: bool, training: bool) -> ModelCase:
    images = 32 if gpu else 4
    if not Path(name).is_dir() and find_spec("timm") and (timm := import_module("timm")).is_model(name):
        settings = timm.get_pretrained_cfg(name)
        size = settings.input_size if settings else (3, 224, 224)
        return ModelCase(name, partial(timm.create_model, name), (images, *size), training)

    transformers = import_module("transformers")
    if Path(name, "adapter_config.json").exists():
        raise ValueError(f"{name} holds only an adapter. Name its base model, and add --lora")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise OSError(f"{name} is no architecture of timm, and no model that transformers can load: {error}") from error
    classes = [getattr(transformers, each) for each in config.architectures or () if hasattr(transformers, each)]
    cls = classes[0] if classes else transformers.MODEL_MAPPING[type(config)]
    case = ModelCase(name, partial(_pretrained, cls, name), (), training)
    if cls.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        return replace(case, shape=(images, getattr(config, "num_channels", 3), *sides))
    if cls.main_input_name != "input_ids":
        raise ValueError(f"{name} takes {cls.main_input_name}. Measure it on your own input with fusedact.compare")
    text, (batch, length) = config.get_text_config(), (8, 512) if gpu else (2, 128)
    if 0 < (longest := getattr(text, "max_position_embeddings", 0)) < length:  # XLNet's is -1
        length = longest
    case = replace(case, shape=(batch, length), vocabulary=text.vocab_size)
    if training and predicts_tokens(cls.__name__):
        return replace(case, forward=language_loss)
    return replace(case, forward=_encode_and_decode) if config.is_encoder_decoder else case


def try_out(case: ModelCase, model: nn.Module, x: Tensor) -> None:
    """The input is made up, and a model such as CLIP needs more."""
    try:
        case.step(model, x)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{case.name} does not run on a random input of {tuple(x.shape)}: {error}. "
            "Measure it on your own input with fusedact.compare"
        ) from error


def _pretrained(cls: Any, name: str) -> nn.Module:
    with torch.device("cpu"):  # under another default device, transformers would need accelerate
        return cls.from_pretrained(name)


def _encode_and_decode(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, decoder_input_ids=tokens)[0]
