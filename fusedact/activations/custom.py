"""Activations that users add."""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Mapping
from numbers import Real
from typing import Any, get_args

from torch import Tensor

from fusedact.activations.definition import TABLE, Formula, Saves, declare
from fusedact.activations.lookup import Activation, activation
from fusedact.activations.tracing import deriving
from fusedact.language import TRITON_VERSION


def register_activation(
    name: str,
    *,
    reference: Formula,
    forward: Any = None,
    backward: Any = None,
    saves: Saves = "input",
    params: Mapping[str, float] | None = None,
) -> Activation:
    """Add an activation to the table, under a name that is not taken.

    The name then works as the `activation` of every op. Register it in every process that uses it.

    Args:
        name: A Python identifier.
        reference: `reference(z, *params)` in differentiable PyTorch code. It defines the result, and if it works
            element by element, the kernels are derived from it.
        forward: `forward(z, *params)`, a `@triton.jit` function of a float32 tile. It replaces the derived one.
        backward: `backward(dy, saved, *params)`, which returns the gradient of `z`. Training with `forward` needs it.
        saves: What `saved` is: the activation's "input", its "output", or "nothing" for a constant slope.
        params: The names and default values of the parameters, in the order in which the three functions take them.

    Raises:
        ValueError: The name is taken or is no identifier, `saves` is unknown, or there is a backward but no forward.
        TypeError: A function is of the wrong kind or takes the wrong number of arguments.

    Example:
        >>> fusedact.register_activation("cube", reference=lambda z, gain: gain * z**3, params={"gain": 2.0})
        Activation(cube(gain=2))
        >>> fusedact.linear(torch.ones(1, 2), torch.ones(1, 2), activation="cube")
        tensor([[16.]])
    """
    params = dict(params or {})
    if not isinstance(name, str):
        raise TypeError(f"An activation's name must be a string, got {type(name).__name__}")
    if not name.isidentifier():
        raise ValueError(f"An activation's name must be an identifier, got {name!r}")
    if name in TABLE:
        raise ValueError(f"The activation name {name!r} is taken")
    if saves not in get_args(Saves):
        raise ValueError(f"saves must be one of {get_args(Saves)}, got {saves!r}")
    if not callable(reference):
        raise TypeError(f"reference must be a function of a tensor, got {type(reference).__name__}")
    if not all(isinstance(value, Real) for value in params.values()):
        raise TypeError(f"params must map names to numbers, got {params}")
    if backward is not None and forward is None:
        raise ValueError("A Triton backward needs a Triton forward")
    _check_kernel("forward", forward, ["z", *params])
    _check_kernel("backward", backward, ["dy", "saved", *params])

    by_name = bool(params) and inspect.isfunction(reference) and params.keys() <= _argument_names(reference)

    def call_by_name(z: Tensor, *values: float) -> Tensor:
        return reference(z, **dict(zip(params, values)))

    # A function's behaviour also hangs on its closure and globals, which no hash of its source sees. So the digest is
    # new in every process, at the price of recompiling the graphs that use it.
    digest = uuid.uuid4().hex
    formula = call_by_name if by_name else reference
    if forward is None:
        declare(name, formula, defaults=params, digest=digest, derive=deriving(formula))
    else:
        declare(name, formula, forward, backward, saves=saves, defaults=params, digest=digest)
    return activation(name)


def _argument_names(function: Formula) -> set[str]:
    return set(inspect.signature(function).parameters)


def _check_kernel(role: str, function: Any, arguments: list[str]) -> None:
    if function is None or TRITON_VERSION is None:
        return
    if not hasattr(function, "arg_names"):
        raise TypeError(f"{role} must be a @triton.jit function, got {type(function).__name__}")
    if len(function.arg_names) != len(arguments):
        raise TypeError(f"{role} must take ({', '.join(arguments)}), but takes ({', '.join(function.arg_names)})")
