"""Triton's names, or inert stand-ins where it is absent or unusable, so that kernel modules always import."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

JitFunction = Any  # what `jit` returns, which cannot be named where Triton is absent

NOT_INSTALLED = "Triton is not installed"
UNUSABLE: str | None = None  # why no kernel can run
MISSING: list[str] = []  # why each of the names that only bring speed could not be imported


def _probe(argument: Any) -> None:
    """A kernel that is never compiled. It shows whether `jit` can read our source and name the parameters."""


try:
    import triton  # noqa: F401 (so that its absence is reported under its own name)
    import triton.language as tl
    from triton import __version__ as TRITON_VERSION
    from triton import jit

    # The host uses these while it plans. A name that only kernels use fails in the compiler, which has a fallback.
    from triton.language import constexpr, int32, int64  # noqa: F401
    from triton.language.extra import libdevice
    from triton.runtime import driver

    _ = jit(_probe).arg_names
except Exception as error:  # a Triton that is broken, or newer than this package, can raise anything
    absent = isinstance(error, ModuleNotFoundError) and error.name == "triton"
    UNUSABLE = NOT_INSTALLED if absent else f"The installed Triton cannot be used: {type(error).__name__}: {error}"
    TRITON_VERSION = driver = libdevice = None
    tl = SimpleNamespace(constexpr=lambda value: value)
    jit = lambda function=None, **options: function or jit  # noqa: E731


def optional(module: str, name: str) -> Any:
    """One of Triton's names that the kernels can do without, or None. The first launch warns of any that is missing."""
    if UNUSABLE is not None:
        return None
    try:
        return getattr(import_module(module), name)
    except Exception as error:
        MISSING.append(f"{type(error).__name__}: {error}")
        return None


OutOfResources = optional("triton.runtime", "OutOfResources")
TensorDescriptor = optional("triton.tools.tensor_descriptor", "TensorDescriptor")
runtime_knobs = optional("triton.knobs", "runtime")

__all__ = ["TRITON_VERSION", "OutOfResources", "TensorDescriptor", "driver", "jit", "libdevice", "runtime_knobs", "tl"]
