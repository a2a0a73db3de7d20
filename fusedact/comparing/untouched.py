"""What `compare` puts back beyond a trial's traces: whether the model is fused, and weights that its step writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedact import compat
from fusedact.rewrite.install.model import fuse, unfuse
from fusedact.rewrite.report.trial import leaving_no_trace

_OURS = "_fusedact_"  # all that makes a module fused is in its attributes that start so


@contextlib.contextmanager
def fused_on_demand(model: nn.Module, options: Mapping[str, Any]) -> Iterator[Callable[[bool], None]]:
    """Yields a function that makes the model fused or eager. It starts eager, and is not traced anew at each turn."""
    before = {module: vars(module).copy() for module in model.modules()}
    sites: dict[nn.Module, dict[str, object]] = {}

    def set_fused(fused: bool) -> None:
        for module in before:
            for name in _ours(module):
                del vars(module)[name]
            if fused:
                vars(module).update(sites.get(module, {}))

    try:
        set_fused(False)  # `fuse` would otherwise release what an earlier call installed
        try:
            fuse(model, **options)
            sites.update({module: _ours(module) for module in before})
            set_fused(False)
            yield set_fused
        finally:
            for module, attributes in sites.items():
                vars(module).update(attributes)
            unfuse(model)
    finally:
        for module, attributes in before.items():
            vars(module).update(attributes)


def _ours(module: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name.startswith(_OURS)}


class Weights:
    """Copies only the parameters that a step writes, as an embedding with `max_norm` does."""

    def __init__(self, model: nn.Module) -> None:
        self.views = {parameter: parameter.data for parameter in model.parameters() if _is_plain(parameter.data)}
        self._copies: dict[Tensor, Tensor] = {}
        self._trains = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def saving_before_writes(self) -> contextlib.AbstractContextManager[object]:
        by_storage: dict[torch.UntypedStorage, list[Tensor]] = {}
        for view in self.views.values():
            by_storage.setdefault(view.untyped_storage(), []).append(view)

        def save(target: Tensor) -> None:
            for view in by_storage.pop(target.untyped_storage(), ()) if _is_plain(target) else ():
                self._copies[view] = view.clone()

        return compat.noting_writes(save)

    def restore(self) -> None:
        for parameter, trains in self._trains.items():
            if parameter.requires_grad != trains:  # one that was made in inference mode refuses even its own value
                parameter.requires_grad_(trains)
        for view, values in self._copies.items():
            view.copy_(values)
        for parameter, view in self.views.items():
            # A library that shards or offloads a parameter changes its shape or device, and keeps its own records.
            is_alike = (parameter.shape, parameter.device) == (view.shape, view.device)
            if is_alike and parameter.untyped_storage() is not view.untyped_storage():
                parameter.data = view


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _refuse_optimizer(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    raise ValueError(
        f"step calls {type(optimizer).__name__}.step(), whose changes compare could not undo. "
        "Return the loss, and compare runs its backward"
    )


@contextlib.contextmanager
def untouched(model: nn.Module, weights: Weights) -> Iterator[None]:
    with leaving_no_trace(model), register_optimizer_step_pre_hook(_refuse_optimizer):
        try:
            yield
        finally:
            weights.restore()
