"""The jobs that time a whole model, each in a process of its own: `fuse(model)` against eager and torch.compile."""

from __future__ import annotations

import copy
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fusedact
from benchmarks import cases, turns
from benchmarks.job import Job, Result, Settings
from benchmarks.layers import COMPILING_LIMIT, CPU_LIMIT
from fusedact.bench.harness import MODES, TOLERANCE, Field, Row
from fusedact.bench.models import ModelCase
from fusedact.policy.comparison import relative_error
from fusedact.policy.timing import peak_memory, wall_time

FROZEN, NO_LOGITS = "fusedact, frozen", "fusedact, logits=False"
LONGER = 4  # a model's time for each contender, over a layer's
PASSES = 5  # over the sizes, after the one in which each is new


def job(step: str, group: str, case: ModelCase, process: int, settings: Settings) -> Job:
    return Job(
        step,
        f"{case.name}, {MODES[case.training]}, process {process}",
        partial(_serve, case, settings) if case.served else partial(_time, group, case, settings),
        needs=[*case.needs, "psutil"] if case.served else case.needs,
        limit=(COMPILING_LIMIT if settings.gpu else CPU_LIMIT) + 4 * LONGER * settings.seconds,
        memory=(32 if case.training else 4) * 2**30,
        process=None,
        large=case.training,
        facts={"group": group, "name": case.name, "mode": MODES[case.training], "dtype": settings.dtype},
    )


def _time(group: str, case: ModelCase, settings: Settings) -> Result:
    turns.take(turns.Turn.SHARED)
    variants: dict[str, Callable[[nn.Module], Any]] = {"fusedact": fusedact.fuse}
    if not case.training:
        variants[FROZEN] = partial(fusedact.fuse, freeze=True)
    if group == "finetuning":
        variants[NO_LOGITS] = partial(fusedact.fuse, logits=False)
    if settings.compile == "all" or (settings.compile == "sample" and cases.is_compiled(case, settings.gpu)):
        compiled = partial(torch.compile, dynamic=False)
        variants |= {"compile": compiled} if case.training else {"compile+freezing": _compiled_with_freezing}
    if group == "finetuning" and settings.gpu and settings.compile != "none" and find_spec("liger_kernel"):
        variants["Liger-Kernel"] = _with_liger
    field = prepare(case, variants, settings.device, getattr(torch, settings.dtype))
    turns.take(turns.Turn.EXCLUSIVE)
    return Result(facts=field.measure(settings.device, LONGER * settings.seconds))


def _compiled_with_freezing(model: nn.Module) -> Callable[..., Any]:
    return torch._inductor.config.patch(freezing=True)(torch.compile(model, dynamic=False).forward)


def _with_liger(model: Any) -> nn.Module:
    """All its default patches for a Llama. They would also change transformers itself, and so the other contenders."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama, liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama

    llama = next(module for module in model.modules() if isinstance(module, modeling_llama.LlamaForCausalLM))
    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=llama)
    with_rope = mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb)
    for layer in llama.model.layers:
        layer.self_attn.forward = with_rope(layer.self_attn.forward)
    return model


def prepare(
    case: ModelCase, variants: Mapping[str, Callable[[nn.Module], Any]], device: torch.device, dtype: torch.dtype
) -> Field:
    """Each variant runs on a copy of the model, and is checked against eager with the same dropout."""
    model, x = case.model(device, dtype), case.input(case.shape, device, dtype)
    allowed, expected = _allowed_errors(case, model, x, dtype), _results(case, model, x)
    steps = {"eager": partial(_step, case, model, x)}
    row: Row = {"first_call_seconds": {}, "errors": {}, "failures": {}}
    # The copies share what a fine-tuning leaves alone, so that four of a large model fit on one card.
    shared = {id(each): each for each in model.parameters() if not each.requires_grad}
    for name, variant in variants.items():
        ours, twin, start = name.startswith("fusedact"), copy.deepcopy(model, dict(shared)), turns.clock()
        try:
            twin = variant(twin)
            with fusedact.record() as calls:
                errors = _errors(_results(case, twin, x), expected)
            if ours or not (case.training and _dropouts(model)):  # Inductor draws its own masks
                _require(errors, allowed, f"{name} was not timed on {case.name}")
        except Exception as error:
            if ours:
                raise
            row["failures"][name] = f"{type(error).__name__}: {error}"[:200]  # another project's is only noted
            continue
        row["first_call_seconds"][name] = round(turns.clock() - start, 2)
        row["errors"][name] = float(f"{max(errors):.2g}")
        routes = Counter(call.route for call in calls).most_common()
        row.setdefault("route", ", ".join(f"{count} {route}" for route, count in routes))  # the first variant's
        steps[name] = partial(_step, case, twin, x)
    return Field(steps, row)


def _serve(case: ModelCase, settings: Settings) -> Result:
    """Each pass takes the sizes in a new order, and times one call of eager and of the frozen model on each."""
    import psutil

    device, dtype = settings.device, getattr(torch, settings.dtype)
    turns.take(turns.Turn.SHARED)
    eager = case.model(device, dtype)
    models = {"eager": eager, FROZEN: fusedact.fuse(copy.deepcopy(eager), freeze=True)}
    inputs = [case.input(shape, device, dtype) for shape in case.served]
    allowed = _allowed_errors(case, eager, inputs[0], dtype)
    for x in random.sample(inputs, len(inputs)):
        _require(_errors(_step(case, models[FROZEN], x), _step(case, eager, x)), allowed, f"{x.shape} was not timed")

    turns.take(turns.Turn.EXCLUSIVE)
    times, held = defaultdict(list), []
    for _ in range(PASSES):
        for x in random.sample(inputs, len(inputs)):
            for name in random.sample(list(models), len(models)):
                times[name, x.shape].append(wall_time(partial(_step, case, models[name], x), device))
        held.append(torch.cuda.memory_allocated(device) if settings.gpu else psutil.Process().memory_info().rss)

    contenders, ratios = {}, {}
    for name, model in models.items():
        microseconds = round(1e6 * statistics.mean(statistics.median(times[name, x.shape]) for x in inputs), 1)
        peak = peak_memory(partial(_step, case, model, max(inputs, key=Tensor.numel)), device)
        contenders[name] = {"device_us": microseconds, "wall_us": microseconds, "peak_bytes": peak}
    for x in inputs:
        pairs = zip(times["eager", x.shape], times[FROZEN, x.shape])
        ratios["x".join(map(str, x.shape))] = round(statistics.median(theirs / ours for theirs, ours in pairs), 3)
    return Result(facts={"contenders": contenders, "sizes": ratios, "held_bytes": held, "failures": {}})


def _step(case: ModelCase, model: nn.Module, x: Tensor) -> list[Tensor]:
    """The output, and in training the first parameter's gradient, which has passed through every layer."""
    outputs = case.step(model, x)
    if not case.training:
        return outputs
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(outputs[-1], trained, allow_unused=True)
    return [outputs[0].detach(), next(gradient for gradient in gradients if gradient is not None)]


def _results(case: ModelCase, model: nn.Module, x: Tensor) -> list[Tensor]:
    torch.manual_seed(1)
    return _step(case, model, x)


def _allowed_errors(case: ModelCase, model: nn.Module, x: Tensor, dtype: torch.dtype) -> list[float]:
    """A deep random network amplifies every rounding, so eager's own error against a wider dtype is the yardstick.

    That is measured without dropout, whose masks depend on the dtype on a GPU.
    """
    least, wide = TOLERANCE[torch.float32], torch.float64 if dtype == torch.float32 else torch.float32
    if dtype == torch.float32 and (case.vocabulary or not case.training):  # only a deep CNN's gradient needs more
        return [least, least]
    certain, x = copy.deepcopy(model), x[:1] if case.vocabulary else x  # all of a batch's logits may not fit in float32
    for module in _dropouts(certain):
        module.p = 0.0
    rounded = _step(case, certain, x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = _step(case, certain.to(wide), x.to(wide) if x.is_floating_point() else x)
    return [max(least, 3 * error) for error in _errors(rounded, exact)]


def _dropouts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in ("Dropout", "StochasticDepth")]


def _errors(got: list[Tensor], expected: list[Tensor]) -> list[float]:
    """One for each tensor, since a gradient's error can be large enough to hide a wrong output."""
    return [relative_error([a], [b]) for a, b in zip(got, expected, strict=True)]


def _require(errors: list[float], allowed: list[float], otherwise: str) -> None:
    if not all(error <= most for error, most in zip(errors, allowed)):
        raise ArithmeticError(f"{otherwise}: it differs from eager by {errors}, where {allowed} is allowed")
