"""Triton's names, or inert stand-ins where it is not installed, so that kernel modules always import."""

from types import SimpleNamespace

try:
    import triton.language as tl
    from triton import __version__ as TRITON_VERSION
    from triton import jit, knobs
    from triton.language.extra import libdevice
    from triton.runtime import OutOfResources, driver
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    TRITON_VERSION = OutOfResources = driver = knobs = libdevice = TensorDescriptor = None
    tl = SimpleNamespace(constexpr=lambda value: value)
    jit = lambda function: function  # noqa: E731

__all__ = ["TRITON_VERSION", "OutOfResources", "TensorDescriptor", "driver", "jit", "knobs", "libdevice", "tl"]
