"""The package's own errors."""


class ArgumentError(Exception):
    """A fused op does not take these arguments, though PyTorch's own ops might.

    It is raised before any launch, so nothing has changed. `fuse` answers this error, and no other, by running the
    model's original code.
    """


class ArgumentValueError(ArgumentError, ValueError):
    """A shape, a device or a setting does not fit."""


class ArgumentTypeError(ArgumentError, TypeError):
    """A type or a dtype does not fit."""


class KernelFailure(RuntimeError):
    """A kernel of ours could not be compiled, started or trusted. The plan goes on to its next candidate."""
