"""Whole models to measure. Those that are built here have random weights, so that they need no network."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
Adapt = Callable[[Any], nn.Module]


def first_output(model: nn.Module, x: Tensor) -> Tensor:
    output = model(x)
    return output if isinstance(output, Tensor) else output[0]


def language_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


@dataclass(frozen=True)
class ModelCase:
    """The benchmark sends it to other processes, so its functions must be ones that pickle can name."""

    name: str
    build: Callable[[], nn.Module]
    shape: Shape  # of the input
    training: bool = False
    vocabulary: int = 0  # if there is one, the input holds token ids below it
    needs: Sequence[str] = ()  # packages
    adapt: Sequence[Adapt] = ()  # applied in order, once the model has its dtype
    forward: Callable[[nn.Module, Tensor], Tensor] = first_output
    options: Mapping[str, Any] = field(default_factory=dict)  # of `fuse`
    channels_last: bool = True  # for a model of images
    served: Sequence[Shape] = ()  # the shapes that a frozen model gets in shuffled order, in place of one

    def model(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        torch.manual_seed(0)
        with device:
            model: Any = self.build().to(device, dtype)
        if len(self.shape) == 4:
            model.to(memory_format=self._image_format)
            _calibrate(model, self.input(self.shape, device, dtype))
        for adapt in self.adapt:
            model = adapt(model)
        return model.train(self.training)

    def input(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> Tensor:
        x = torch.randint(self.vocabulary, shape) if self.vocabulary else torch.randn(shape, dtype=dtype)
        return x.to(device, memory_format=self._image_format if x.dim() == 4 else torch.contiguous_format)

    @property
    def _image_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def step(self, model: nn.Module, x: Tensor) -> list[Tensor]:
        """The output. In training the last tensor is a loss, which is made up if the model has none."""
        with torch.set_grad_enabled(self.training):
            y = self.forward(model, x)
            if self.training and y.dim() > 0:
                return [y, y[..., 0].float().square().mean()]  # over every feature, a final norm would fix its value
        return [y]


@torch.no_grad()
def _calibrate(model: nn.Module, x: Tensor) -> None:
    """Give new BatchNorms real statistics. With their initial ones, a random network's signal dies out."""
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d) and each.num_batches_tracked == 0]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(x)


def vision(name: str, architecture: str, batch: int, size: int = 224, training: bool = False) -> ModelCase:
    """`architecture` is torchvision's name."""
    build = partial(_torchvision, architecture)
    return ModelCase(f"{name}, batch {batch}", build, (batch, 3, size, size), training, needs=["torchvision"])


def contiguous(case: ModelCase) -> ModelCase:
    return replace(case, name=f"{case.name}, NCHW", channels_last=False)


class Siren(nn.Module):
    """A network from coordinates to colours, whose activations are sines. Its weights keep them from being chaotic."""

    FREQUENCY = 30.0

    def __init__(self, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, width), *[nn.Linear(width, width) for _ in range(depth - 1)]])
        self.head = nn.Linear(width, 3)
        for weight in [layer.weight for layer in self.modules() if isinstance(layer, nn.Linear)][1:]:
            bound = (6 / width) ** 0.5 / self.FREQUENCY
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.sin(self.FREQUENCY * layer(x))
        return self.head(x)


def language(
    name: str, architecture: str, shape: Shape, training: bool = True, adapt: Sequence[Adapt] = (), **config: Any
) -> ModelCase:
    """`architecture` is a class of transformers. One that predicts tokens is given labels, and returns its loss."""
    return ModelCase(
        f"{name}, {shape[0]}x{shape[1]} tokens",
        partial(_transformers, architecture, config),
        shape,
        training,
        vocabulary=config.get("vocab_size", 1000),
        needs=["transformers", "peft"] if lora in adapt else ["transformers"],
        adapt=adapt,
        forward=language_loss if training and predicts_tokens(architecture) else first_output,
    )


def predicts_tokens(architecture: str) -> bool:
    return architecture.endswith(("LM", "LMHeadModel", "ForConditionalGeneration"))


def vocoder(name: str, shape: Shape) -> ModelCase:
    build = partial(_transformers, "SpeechT5HifiGan", {"initializer_range": 0.02})
    return ModelCase(f"{name}, {shape[0]}x{shape[1]} frames", build, (*shape, 80), needs=["transformers"])


def checkpointed(model: Any) -> nn.Module:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def lora(model: nn.Module, **config: Any) -> nn.Module:
    peft = import_module("peft")
    # PEFT's usual zeros would leave half of the gradients zero, and so unchecked.
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **config))


def _torchvision(architecture: str) -> nn.Module:
    return import_module("torchvision.models").get_model(architecture)


def _transformers(architecture: str, config: Mapping[str, Any]) -> nn.Module:
    cls = getattr(import_module("transformers"), architecture)
    return cls(cls.config_class(**config))
