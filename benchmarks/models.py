"""Whole models, with random weights: `fuse(model)` against eager and torch.compile."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision
import transformers
from torch import Tensor, nn

import fusedact
from fusedact.bench.harness import MODES, TOLERANCE, Field, relative_error


@dataclass(frozen=True)
class ModelCase:
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of images, or of tokens
    training: bool


def cases(gpu: bool) -> Iterator[ModelCase]:
    for name, build in (("MobileNetV2", torchvision.models.mobilenet_v2), ("ResNet-50", torchvision.models.resnet50)):
        for batch in (1, 8, 64) if gpu else (1, 8):
            yield ModelCase(f"{name}, batch {batch}", build, (batch, 3, 224, 224), training=False)
    llama = {"hidden_size": 2048, "intermediate_size": 5632} if gpu else {"hidden_size": 512, "intermediate_size": 1408}
    configs = {
        "BERT-base": transformers.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
        "GPT-2": transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False),
        "Llama-style": transformers.LlamaConfig(**llama, num_hidden_layers=8, num_attention_heads=8, use_cache=False),
    }
    batch, tokens = (32, 512) if gpu else (4, 128)
    for name, config in configs.items():
        build = partial(transformers.AutoModel.from_config, config)
        yield ModelCase(f"{name}, {batch}x{tokens} tokens", build, (batch, tokens), training=True)


def prepare(case: ModelCase, device: torch.device, dtype: torch.dtype, compiling: bool) -> Field:
    torch.manual_seed(0)
    with device:
        model = case.build().to(dtype)
    if case.training:
        x = torch.randint(1000, case.shape, device=device)
    else:
        x = torch.randn(case.shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        _calibrate(model.to(memory_format=torch.channels_last), x)
    model.train(case.training)

    variants: dict[str, Callable[[nn.Module], Any]] = {"eager": lambda model: model, "fusedact": fusedact.fuse}
    if not case.training:
        variants["fusedact, frozen"] = partial(fusedact.fuse, freeze=True)
        if compiling:
            variants["compile+freezing"] = lambda model: torch._inductor.config.patch(freezing=True)(
                torch.compile(model, dynamic=False).forward
            )
    elif compiling and device.type == "cuda":
        variants["compile"] = partial(torch.compile, dynamic=False)

    steps, first_call, errors = {}, {}, {}
    wide = copy.deepcopy(model).float()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = _step(wide, wide, x if case.training else x.float(), case.training)
    del wide
    for name, variant in variants.items():
        twin, start = copy.deepcopy(model), time.perf_counter()
        steps[name] = partial(_step, variant(twin), twin, x, case.training)
        errors[name] = relative_error(steps[name](), exact)
        first_call[name] = round(time.perf_counter() - start, 2)
        # In 16 bits a deep random network amplifies every rounding, so eager's own error is the yardstick.
        if not errors[name] <= (TOLERANCE[dtype] if dtype == torch.float32 else 1.5 * errors["eager"]):
            raise ArithmeticError(f"{case.name} was not timed: its errors against float32 are {errors}")
    with fusedact.record() as calls:
        steps["fusedact"]()
    facts = {
        "name": case.name,
        "dtype": str(dtype).removeprefix("torch."),
        "mode": MODES[case.training],
        "route": ", ".join(f"{count} {route}" for route, count in Counter(call.route for call in calls).most_common()),
        "first_call_seconds": first_call,
        "errors": {name: float(f"{error:.2g}") for name, error in errors.items()},
        "failures": {},
    }
    return Field(steps, facts)


@torch.no_grad()
def _calibrate(model: nn.Module, x: Tensor) -> None:
    """Give BatchNorm real statistics. With its initial ones, a random network's signal dies out."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(x)


def _step(forward: Any, model: nn.Module, x: Tensor, training: bool) -> list[Tensor]:
    with torch.set_grad_enabled(training):
        y = forward(x)
    if not training:
        return [y]
    y = y.last_hidden_state
    gradients = torch.autograd.grad(y[..., 0].float().square().sum(), list(model.parameters()), allow_unused=True)
    return [y.detach(), gradients[0]]  # the token embedding's gradient has passed through every layer
