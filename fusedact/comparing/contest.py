"""Runs one step of a model eager and fused in turns."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import rich
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fusedact.comparing.result import Comparison, Cost
from fusedact.comparing.step import Outputs, Results, gradients_aside, results_of, run
from fusedact.comparing.untouched import Weights, fused_on_demand, untouched
from fusedact.policy.comparison import difference
from fusedact.policy.timing import Step, peak_memory, race
from fusedact.rewrite.install.model import check_model, options_of

Model = TypeVar("Model", bound=nn.Module)

SECONDS = 4.0
PIECE = 2**18  # elements
LEAST_NOISE = 0.01  # where the allocator happens to put a tensor matters this much, however many rounds there are


def compare(
    model: Model, step: Callable[[Model], object], *, seconds: float | None = None, **options: Any
) -> Comparison:
    """Measure what `fuse` does for one step of a model, and print a short table of it.

    The step runs eager and fused in turns, on the model's own weights. The model, its gradients and buffers, whether
    it is fused, and the random state are left as they were, even after an error or Ctrl-C.

    Args:
        model: Any module, fused or not, in the mode in which you will run it.
        step: Takes the model, runs it and returns tensors, alone or in containers. If one of them is a scalar that
            needs a gradient, the first such is the loss, and its backward is part of the step.
        seconds: About how long to time for, by default 4. Even at 0, the step runs at least twenty times.
        **options: Those of `fuse`, such as `freeze=True`. Without any, a fused model is measured as it was fused.

    Returns:
        The figures of the table.

    Raises:
        TypeError: If `model` is not a module, `step` cannot be called, or `fuse` has no such option.
        ValueError: If the step returns no tensor or steps an optimizer, if the model is still lazy, or as `fuse` does.

    Warns:
        UserWarning: If the step gives other outputs each time, as when it fills a cache or reads a data loader.

    Example:
        >>> from torch import nn
        >>> model, x = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4)), torch.randn(16, 8)
        >>> result = fusedact.compare(model, lambda model: model(x).square().mean(), seconds=0)
        <BLANKLINE>
        ...
        >>> result.difference < 1e-5 and model[0].weight.grad is None
        True
    """
    comparison = measure(model, step, seconds=seconds, **options)
    rich.print(comparison)
    return comparison


def measure(
    model: Model, step: Callable[[Model], object], *, seconds: float | None = None, **options: Any
) -> Comparison:
    """`compare`, without its table."""
    check_model(model)
    if isinstance(step, nn.Module) or not callable(step):
        raise TypeError(f"step must be a function of the model, such as lambda model: model(x), got {type(step)}")
    seconds = SECONDS if seconds is None else seconds
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a finite number of at least 0, got {seconds}")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(is_lazy, tensors)):
        raise ValueError("compare would initialise the model's lazy layers. Run the model once first")
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))

    weights, start = Weights(model), time.perf_counter()
    with fused_on_demand(model, options or options_of(model)) as set_fused:
        fuse_seconds = time.perf_counter() - start
        with untouched(model, weights), weights.saving_before_writes():
            results_of(model, step)
        with untouched(model, weights):
            expected = results_of(model, step)
        with untouched(model, weights):
            set_fused(True)
            got = results_of(model, step)
            first_call_seconds = fuse_seconds + got.seconds
            output_difference, gradient_difference = _differences(got, expected)
            leaves = list(got.gradients)
            outputs = expected.outputs
            del got, expected
        set_fused(False)
        with untouched(model, weights):
            _warn_if_unsteady(results_of(model, step).outputs, outputs)
        del outputs
        with untouched(model, weights), gradients_aside(leaves):
            one_step = partial(run, model, step, [] if gradient_difference is None else leaves)
            eager, fused, noise = _in_turns(one_step, set_fused, device, seconds)
    return Comparison(eager, fused, noise, output_difference, gradient_difference, first_call_seconds)


def _in_turns(
    step: Step, set_fused: Callable[[bool], None], device: torch.device, seconds: float
) -> tuple[Cost, Cost, float]:
    """The eager cost, the fused cost, and the noise of their times' ratio."""
    timings = race({False: step, True: step}, device, seconds / 2, before=set_fused, on_device=False)

    def cost(fused: bool) -> Cost:
        set_fused(fused)
        return Cost(timings[fused].wall, peak_memory(step, device))

    return cost(False), cost(True), max(LEAST_NOISE, timings[False].noise + timings[True].noise)


def _differences(got: Results, expected: Results) -> tuple[float, float | None]:
    """In the outputs and in the gradients."""
    gradients = []
    for leaf in got.gradients.keys() & expected.gradients.keys():
        ours, theirs = got.gradients[leaf], expected.gradients[leaf]
        if ours is not None and theirs is not None:
            gradients.append(_largest_difference(ours, theirs))
        elif ours is not theirs:
            gradients.append(math.inf)
    return _output_difference(got.outputs, expected.outputs), max(gradients, default=None)


def _output_difference(got: Outputs, expected: Outputs) -> float:
    """With `logits=False`, the fused step returns fewer tensors."""
    return max((_largest_difference(got[at], expected[at]) for at in got.keys() & expected.keys()), default=math.inf)


def _largest_difference(got: Tensor, expected: Tensor) -> float:
    """A piece at a time, since measuring takes ten times a tensor's memory."""
    if got.shape != expected.shape:
        return math.inf
    return max(difference(*pair).element for pair in zip(got.flatten().split(PIECE), expected.flatten().split(PIECE)))


def _warn_if_unsteady(again: Outputs, first: Outputs) -> None:
    if drift := _output_difference(again, first):
        warnings.warn(
            f"Two eager runs of the step differ by {drift:.1e}, so the differences that compare shows are not fusion's "
            "alone. Give every run the same input, and no cache that grows",
            stacklevel=4,
        )
