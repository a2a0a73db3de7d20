"""Rows for the modules that `fuse` cannot look into."""

from __future__ import annotations

import os
import sysconfig

from torch import nn
from torch.fx import GraphModule
from torch.nn.parameter import is_lazy

from fusedact.compat import PLAIN_TYPES, is_compiled_function, is_compiled_module
from fusedact.rewrite.capture.marks import SITE, declaration
from fusedact.rewrite.capture.refusal import Cause, Refusal, Source
from fusedact.rewrite.report.entries import Skipped

_PACKAGES = sysconfig.get_path("purelib")


def at(source: Source | None) -> str:
    """A suffix with the file and line. Paths start at the installed packages or at the current folder."""
    if source is None:
        return ""
    file = source.file
    for folder in (_PACKAGES, os.getcwd()):
        file = file.removeprefix(folder + os.sep)
    return f" ({file}:{source.line})"


def is_from(module: nn.Module, package: str) -> bool:
    return any(cls.__module__.startswith(f"{package}.") for cls in type(module).__mro__)


def refused(name: str, subject: str, refusal: Refusal, module: nn.Module) -> Skipped:
    """The tracer's refusal of `module`. Its line may lie in any function that the module calls."""
    what = f"reaches code that {refusal.what}{at(refusal.source)}" if refusal.source else refusal.what
    # The hooks of a sharded or quantised module belong to its library, and must stay.
    is_managed = any(type(weight) not in PLAIN_TYPES for weight in module.parameters())
    is_installed = refusal.source is not None and refusal.source.file.startswith(_PACKAGES)  # not the user's to edit
    return Skipped(
        name, f"{subject} {what}", "" if is_managed or is_installed else refusal.advice, has_activation=False
    )


def left_whole(name: str, module: nn.Module, is_excluded: bool) -> Skipped | None:
    """Why nothing in the module runs as a chain, if that is so."""
    if is_excluded:
        reason, advice = "it is excluded", Cause.EXCLUDED.value
    elif getattr(declaration(type(module), "forward"), "__module__", None) == "fusedact.nn":
        reason, advice = "it is a layer of fusedact.nn, which needs no fuse", ""
    elif is_from(module, "torch.jit"):
        reason, advice = "it is compiled by TorchScript", "Fuse the original module, and run that."
    elif is_compiled_module(module) or is_compiled_function(module.forward):
        reason = "it runs through torch.compile, which sees a model as it was before fuse"
        advice = 'With backend="fusedact", the compiler finds the chains itself.'
    elif isinstance(module, GraphModule):
        reason, advice = "it is an fx graph", 'Fuse the original module, or use torch.compile with backend="fusedact".'
    elif any(map(is_lazy, module.parameters(recurse=False))):
        reason, advice = "it is a lazy module that has no weights yet", "Call the model once, and then fuse it."
    else:
        return None
    return Skipped(name, reason, advice, has_activation=False)


def bypassed(module: nn.Module, method: str, is_applied: bool) -> Skipped | None:
    """Why the module would not reach a variant of this method. The row has no name yet."""
    if SITE not in vars(module) and is_applied:
        return Skipped("", "its module was added or changed after fuse", "Call fuse again.")
    if method in vars(module):
        return Skipped("", f"its module has its {method} replaced", Cause.REPLACED.value)
    return None
