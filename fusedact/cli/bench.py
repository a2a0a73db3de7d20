"""Time whole models and single layers, fused against eager PyTorch, in about a minute."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from fusedact.bench.case import Case
from fusedact.bench.harness import MODES, Row, machine, prepare, speedup
from fusedact.bench.models import ModelCase, language, lora, vision
from fusedact.bench.named import named_model, try_out
from fusedact.cli import selection
from fusedact.comparing.contest import measure
from fusedact.comparing.result import Comparison, Cost

LAYER_SECONDS = 0.4  # for each contender
MODEL_SECONDS = 4.0  # for both
INSTALL = "pip install transformers timm peft"
COLUMNS = {"eager ms": 9, "fused ms": 9, "speed-up": 12, "eager MiB": 9, "fused MiB": 9}  # with their widths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    add = parser.add_argument
    add("--model", metavar="NAME", help="measure only this: a Hugging Face model or folder, or an architecture of timm")
    add("--train", action="store_true", help="time the model's training step, in place of inference")
    add("--lora", action="store_true", help="the same, with LoRA adapters on its linear layers")
    add("--freeze", action="store_true", help="time the model's inference after fuse(model, freeze=True)")
    add("--json", action="store_true", help="print the rows as JSON instead of a table")


def showcase(gpu: bool) -> list[ModelCase]:
    width, tokens, images = (2048, (8, 512), 64) if gpu else (512, (4, 128), 4)
    widths = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 8000}
    llama: dict[str, Any] = {**widths, "num_hidden_layers": 4, "num_attention_heads": 8, "use_cache": False}
    return [
        language("Llama with LoRA", "LlamaForCausalLM", tokens, adapt=[lora], **llama),
        vision("EfficientNet-B0", "efficientnet_b0", images, training=True),
        replace(vision("MobileNetV2", "mobilenet_v2", images), options={"freeze": True}),
    ]


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    device, dtype = arguments.device, selection.dtype(arguments)
    width = min(Console().width, 140) if Console().is_terminal else 140
    console = Console(highlight=False, markup=False, quiet=arguments.json, width=width)
    console.print(", ".join(f"{key} {value}" for key, value in machine(device).items()) + f", in {dtype}")
    models: list[Row] = []
    rows: list[Row] = []
    if arguments.model is None:
        console.print(_line("", *COLUMNS), style="bold")
    for case in _models(arguments):
        comparison = _compare(case, device, dtype)
        models.append(_model_row(case, comparison))
        if arguments.model is None:
            verdict = f"{comparison.speedup:.2f}x" + (", level" if comparison.verdict == "level" else "")
            console.print(_figures(_title(case), verdict, comparison.eager, comparison.fused))
        else:
            console.print(f"{_title(case)}, on an input of {'x'.join(map(str, case.shape))}", comparison)
    for layer in _layers(arguments):
        for training in MODES:
            rows.append(prepare(layer, device, dtype, training, {}).measure(device, LAYER_SECONDS))
            console.print(_layer_line(rows[-1]))
    if arguments.json:
        print(json.dumps({"machine": machine(device), "models": models, "rows": rows}, indent=1))
    return 0


def _check(arguments: argparse.Namespace) -> None:
    if arguments.model is None and (arguments.lora or arguments.train or arguments.freeze):
        raise ValueError("--lora, --train and --freeze say how to run a model, so they need --model")
    if arguments.model is not None and (arguments.shape or arguments.activation):
        raise ValueError("--shape and --activation describe single layers, so they cannot go with --model")
    if arguments.freeze and (arguments.lora or arguments.train):
        raise ValueError("--freeze is for inference, so it cannot go with --lora or --train")


def _models(arguments: argparse.Namespace) -> Iterator[ModelCase]:
    gpu = arguments.device.type == "cuda"
    if arguments.model is not None:
        case = named_model(arguments.model, gpu, training=arguments.train or arguments.lora)
        if arguments.lora:
            case = replace(case, name=f"{case.name} with LoRA", adapt=[lora])
        yield replace(case, options={"freeze": arguments.freeze})
    elif not (arguments.shape or arguments.activation):
        for case in showcase(gpu):
            if all(map(find_spec, case.needs)):
                yield case
            else:
                Console(stderr=True).print(f"{case.name} needs {' and '.join(case.needs)}: {INSTALL}", highlight=False)


def _layers(arguments: argparse.Namespace) -> list[Case]:
    if arguments.model is not None:
        return []
    layers = selection.cases(arguments)
    return layers if arguments.shape or arguments.activation else layers[::4]  # some of each kind


def _compare(case: ModelCase, device: torch.device, dtype: torch.dtype) -> Comparison:
    model, x = case.model(device, dtype), case.input(case.shape, device, dtype)
    try_out(case, model, x)
    return measure(model, partial(case.step, x=x), seconds=MODEL_SECONDS, **case.options)


def _title(case: ModelCase) -> str:
    if case.training:
        return f"{case.name}, training step"
    return f"{case.name}, frozen" if case.options.get("freeze") else f"{case.name}, inference"


def _model_row(case: ModelCase, comparison: Comparison) -> Row:
    figures = {name: getattr(comparison, name) for name in ("speedup", "noise", "verdict", "difference")}
    costs = {"eager": comparison.eager._asdict(), "fused": comparison.fused._asdict()}
    return {"name": _title(case), "input": case.shape, **vars(comparison), **figures, **costs}


def _layer_line(row: Row) -> Table:
    sides = [row["contenders"][name] for name in ("eager", "fusedact")]
    title = f"{row['name']}, {row['activation']}, {row['mode']} ({row['route']})"
    return _figures(
        title, f"{speedup(row):.2f}x", *(Cost(side["device_us"] / 1e6, side["peak_bytes"]) for side in sides)
    )


def _figures(title: str, verdict: str, *costs: Cost) -> Table:
    times = [f"{cost.seconds * 1e3:.3f}" for cost in costs]
    return _line(title, *times, verdict, *(f"{cost.peak_bytes / 2**20:.1f}" for cost in costs))


def _line(*cells: str) -> Table:
    """A table of one row, whose fixed widths line it up with the rows that were printed before it."""
    numbers = [Column(width=width, justify="right", no_wrap=True) for width in COLUMNS.values()]
    table = Table.grid(Column(ratio=1), *numbers, padding=(0, 1), expand=True)
    table.add_row(*cells)
    return table
