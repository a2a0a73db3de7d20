"""Fuse and unfuse a whole model."""

from __future__ import annotations

import glob
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from fusedact import compat
from fusedact.rewrite.capture.marks import SITE
from fusedact.rewrite.capture.paths import join
from fusedact.rewrite.install.sites import Settings, restore, rewrite

Model = TypeVar("Model", bound=nn.Module)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _with_aliases(model: nn.Module, patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Add the other names of the excluded modules, for those that the model holds in several places."""
    # Listing every name takes long where modules are shared, and never ends where one holds its parent.
    if not patterns:
        return patterns
    named, excludes = list(model.named_modules(remove_duplicate=False)), Settings(exclude=patterns).excludes
    excluded = {module for name, module in named if excludes(name)}
    return (*patterns, *(glob.escape(name) for name, module in named if module in excluded and not excludes(name)))


def options_of(model: nn.Module) -> dict[str, Any]:
    """Those with which `fuse` would make the model what it is now. PEFT may have wrapped it since."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for name, module in model.named_modules():
        if (site := vars(module).get(SITE)) is not None:
            root, settings = glob.escape(name.removesuffix(site.name).rstrip(".")), site.settings
            patterns = [join(root, pattern) for pattern in settings.exclude]
            exclude = [pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)]
            return {"freeze": settings.freeze, "exclude": exclude, "logits": settings.logits}
    return {}


def fuse(model: Model, *, freeze: bool = False, exclude: Iterable[str] = (), logits: bool = True) -> Model:
    """Make an existing model run its layers, norms, residuals, activations and loss as fused ops.

    The model is changed in place. Its classes, parameters, buffers, module names and hooks stay as they were, and so
    do its results, up to rounding. Code that cannot be reproduced exactly runs as before, and `explain` says why.
    Copies, pickles and modules that are added later are fused too. A second call replaces the first.

    Args:
        model: Any module, on any device, in training or eval mode. No inputs are needed, and the model is not run.
        freeze: Make a snapshot for inference. BatchNorm is folded into copies of the weights, which are packed for the
            vendor's kernels. A frozen model refuses to train.
        exclude: Globs over the names in `model.named_modules()`, such as `["head", "blocks.*.attn"]`. A module that
            matches is left alone, together with its children.
        logits: With False, a call that computes a cross-entropy while gradients are enabled never holds all of its
            logits, and returns None in their place. Any other call returns them as before.

    Returns:
        The same model.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`, `exclude` is not a list of strings or `logits` is no bool.
        ValueError: If a glob matches no module, or if `freeze` is set with `logits=False` or in training mode.

    Warns:
        UserWarning: If there is nothing to fuse. The model itself warns once if a later change, such as a new hook,
            stops one of its layers from being fused.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
        >>> x = torch.randn(2, 8)
        >>> expected = model(x)
        >>> model = fusedact.fuse(model)
        >>> [chain.pattern for chain in fusedact.explain(model).fused]
        ['mlp[gelu]']
        >>> torch.testing.assert_close(model(x), expected)
    """
    check_model(model)
    patterns = tuple(exclude)
    if isinstance(exclude, str) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must be a list of module-name globs, got {exclude!r}")
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name, _ in model.named_modules(remove_duplicate=False)):
            raise ValueError(f"exclude={pattern!r} matches none of the names in model.named_modules()")
    if not isinstance(logits, bool):
        raise TypeError(f"logits must be True or False, got {logits!r}")
    if freeze and not logits:
        raise ValueError("logits=False is for training, but freeze=True makes a snapshot for inference")
    if freeze and (training := [name for name, module in model.named_modules() if module.training]):
        raise ValueError(
            f"freeze=True makes a snapshot for inference, but {training[0] or 'the model'} is in training mode. "
            "Call model.eval() first"
        )
    if compat.OBSTACLE is not None:  # importing fusedact has warned of it
        return model
    if not rewrite(unfuse(model), Settings(freeze, _with_aliases(model, patterns), logits=logits)):
        warnings.warn(
            f"fuse found nothing to fuse in {type(model).__name__}; fusedact.explain(model) says why", stacklevel=2
        )
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, so that every module runs its own code again.

    The model is changed in place, and a frozen model drops its copies of the weights. Call this before you pickle
    the model for use without fusedact.

    Args:
        model: Any module. One that is not fused is left as it is.

    Returns:
        The same model.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`.

    Example:
        >>> from torch import nn
        >>> model = fusedact.fuse(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
        >>> fusedact.explain(model).applied
        True
        >>> fusedact.explain(fusedact.unfuse(model)).applied
        False
    """
    check_model(model)
    for module in model.modules():
        restore(module)
    return model
