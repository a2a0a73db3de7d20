"""Runs a user's step with its backward, and leaves every `.grad` as it was."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedact.rewrite.report.trial import places

Outputs = dict[tuple[object, ...], Tensor]  # by their places in what the step returned


class Results(NamedTuple):
    """The tensors are on the CPU, where they take none of the memory that the next step needs on a GPU."""

    outputs: Outputs
    gradients: dict[Tensor, Tensor | None]  # by leaf
    seconds: float


def run(model: nn.Module, step: Callable[[Any], object], leaves: Sequence[Tensor]) -> None:
    """One step as it is timed. `leaves` are those to which its backward gives gradients."""
    with gradients_aside(leaves):
        loss = _loss(step(model), leaves)  # the other outputs are freed before backward, as in a training loop
        if loss is not None:
            loss.backward()


def results_of(model: nn.Module, step: Callable[[Any], object]) -> Results:
    parameters, start = list(model.parameters()), time.perf_counter()
    with gradients_aside(parameters):
        returned = step(model)
        outputs = {place: tensor.detach().to("cpu", copy=True) for place, tensor in places(returned)}
        if not outputs:
            raise ValueError(f"step must return the model's outputs or its loss as tensors, got {type(returned)}")
        loss = _loss(returned, parameters)
        others = [] if loss is None else list(_leaves(loss) - set(parameters))
        with gradients_aside(others):
            if loss is not None:
                loss.backward()
            gradients = {leaf: _dense_on_cpu(leaf.grad) for leaf in (*parameters, *others)}
    return Results(outputs, gradients, time.perf_counter() - start)


def _loss(returned: object, leaves: Iterable[Tensor]) -> Tensor | None:
    """None if there is no backward to run, or if the step has run it itself."""
    if any(leaf.grad is not None for leaf in leaves):
        return None
    return next((tensor for _, tensor in places(returned) if tensor.requires_grad and tensor.shape in ((), (1,))), None)


def _dense_on_cpu(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.cpu().to_dense()


def _leaves(loss: Tensor) -> set[Tensor]:
    """The tensors into which its backward accumulates, such as an input or a loss module's own parameters."""
    leaves: set[Tensor] = {loss} if loss.is_leaf else set()
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                leaves.add(leaf)
    return leaves


@contextlib.contextmanager
def gradients_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    held = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, held):
            leaf.grad = gradient
