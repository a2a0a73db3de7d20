"""The modules that have a head, which is the layer that computes their logits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from fusedact.compat import GLOBAL_HOOKS, OBSTACLE, has_hooks, is_intercepted
from fusedact.rewrite.capture.marks import declaration
from fusedact.rewrite.capture.paths import lineage
from fusedact.rewrite.capture.recorder import Args, Kwargs
from fusedact.rewrite.capture.tracer import has_own_forward
from fusedact.rewrite.install.switches import Code, Switch, declaring_class, switch_for
from fusedact.rewrite.loss.calls import can_defer_head, with_deferred_head, with_fused_loss

LOSS_FUNCTION = "loss_function"  # the property through which transformers' models get their loss


class HeadSite:
    """The state of a module that has a head at `path`. Like a Site, it does not refer to the module."""

    def __init__(self, path: str, settings: Any, methods: Iterable[tuple[type, str]]) -> None:
        """`settings` are those of the call of `fuse`, for `explain` to read."""
        self.path, self.settings, self.methods = path, settings, tuple(methods)
        self.switches = [switch_for(cls, method, user=self) for cls, method in self.methods]

    def __reduce__(self) -> tuple[Any, ...]:
        return HeadSite, (self.path, self.settings, self.methods)

    def offer(self, switch: Switch, module: nn.Module) -> Code | None:
        """What to run in place of the switch's method, if anything."""
        if switch not in self.switches or is_intercepted() or OBSTACLE is not None:
            return None
        if switch.name == LOSS_FUNCTION:
            return lambda module, args, kwargs: _fused(switch.original(module))
        if not torch.is_grad_enabled() or (head := deferrable_head(module, self.path)) is None:
            return None

        def forward(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
            return with_deferred_head(head, partial(switch.function, module, *args, **kwargs))

        return forward


def deferrable_head(module: nn.Module, path: str) -> nn.Linear | None:
    """A hook on the way out from the head would see deferred logits, and FSDP's would free the weight.

    A head that is being deferred has a forward of its own, so the call in `HeadSite.offer` goes on to the model's code.
    """
    try:
        *outer, head = map(module.get_submodule, lineage(path))
    except AttributeError:
        return None
    is_watched = any(GLOBAL_HOOKS) or any(has_hooks(each) or has_own_forward(each) for each in (*outer, head))
    return head if isinstance(head, nn.Linear) and can_defer_head(head) and not is_watched else None


def _fused(loss_function: Callable[..., Any]) -> Callable[..., Any]:
    """A loss function that the user has set gets the plain tensors that it expects."""
    is_known = getattr(loss_function, "__module__", None) == "transformers.loss.loss_utils"
    takes_logits = is_known and loss_function.__code__.co_varnames[:1] == ("logits",)
    return partial(with_fused_loss, loss_function) if takes_logits else loss_function


def find_heads(model: nn.Module, *, guess: bool) -> dict[str, str]:
    """By module name, the path of its head. With `guess`, that of a model that names none is its last linear layer."""
    heads = {}
    for name, module in model.named_modules():
        if callable(declaration(type(module), "get_output_embeddings")):
            with contextlib.suppress(AttributeError, NotImplementedError):  # as a backbone's may raise
                head = module.get_output_embeddings()
                if path := next((path for path, child in module.named_modules() if child is head), None):
                    heads[name] = path
    linears = [path for path, child in model.named_modules() if isinstance(child, nn.Linear) and path]
    return {"": linears[-1]} if guess and linears and not heads else heads


def switched_methods(module: nn.Module, *, defers: bool) -> list[tuple[type, str]]:
    """Those that its HeadSite needs."""
    cls = type(module)
    has_loss_function = isinstance(declaration(cls, LOSS_FUNCTION), property)
    names = [LOSS_FUNCTION] * has_loss_function + ["forward"] * (defers and cls.forward is not nn.Module.forward)
    return [(declaring_class(cls, name), name) for name in names]
