"""The two calls inside which logits are deferred: a model's loss function, and with `logits=False` its `forward`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedact import compat
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.loss.deferred import Deferred, Family, can_defer, of_head, of_logits, real

_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


def with_fused_loss(loss_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function whose first argument is `logits`, so that its cross-entropy of them is fused."""
    logits, *rest = args or [kwargs.pop("logits")]
    if type(logits) is Deferred and logits.family.is_real:
        logits = logits.value
    return loss_function(of_logits(logits) if can_defer(logits) else logits, *rest, **kwargs)


class _Deferral:
    """One call of a model's forward."""

    def __init__(self, head: nn.Linear) -> None:
        self.head, self.checkpoint = head, compat.saved_tensor_hooks(False)
        self.families: list[Family] = []


def can_defer_head(head: nn.Module) -> bool:
    """FSDP's first version and DataParallel lend a layer weights that are no Parameters, and may take them back."""
    return type(head).forward is nn.Linear.forward and type(head.weight) is nn.Parameter and can_defer(head.weight)


def with_deferred_head(head: nn.Linear, forward: Callable[[], Any]) -> Any:
    """Run `forward`. Logits whose loss it computed come back as None, and any others as real tensors."""
    deferral = _Deferral(head)
    token = _deferral.set(deferral)
    vars(head)["forward"] = partial(_head_forward, head)
    try:
        output = _settled(forward())
    finally:
        vars(head).pop("forward", None)
        _deferral.reset(token)
    for family in deferral.families:  # the model has kept some, and they must not see the weights change
        family.realize()
    return output


def _head_forward(head: nn.Linear, input: Tensor) -> Tensor:
    """Another thread may get here too. So may a checkpoint, whose recomputation will call the layer's own forward."""
    deferral = None if torch.compiler.is_compiling() else _deferral.get()
    if deferral is None or deferral.head is not head or not torch.is_grad_enabled() or not _fits(head, input):
        return nn.Linear.forward(head, input)
    if compat.saved_tensor_hooks(False) != deferral.checkpoint:
        return nn.Linear.forward(head, input)
    logits = of_head(input, head.weight, head.bias)
    deferral.families.append(logits.family)
    return logits


def _fits(head: nn.Linear, input: Tensor) -> bool:
    """Where it does not, PyTorch raises its own error, and at once."""
    if not can_defer(input) or input.shape[-1] != head.weight.shape[-1] or input.device != head.weight.device:
        return False
    return autocast_dtype(input) is not None or all(each.dtype == input.dtype for each in head.parameters())


def _settled(value: Any) -> Any:
    """Without deferred logits. All but tuples are edited in place, since a class may not be easy to rebuild."""
    if type(value) is Deferred:
        return None if value.family.has_loss and not value.family.is_real else real(value)
    if isinstance(value, tuple):
        items = [_settled(item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _settled(item)) is not item:
                value[key] = new
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if (new := _settled(item := getattr(value, field.name, None))) is not item:
                object.__setattr__(value, field.name, new)
    return value
