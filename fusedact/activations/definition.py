"""What is declared about an activation, and the table that holds the declarations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

Saves = Literal["input", "output", "nothing"]
Formula = Callable[..., Tensor]


@dataclass(frozen=True, eq=False)
class Definition:
    """One activation. Each function takes the parameters last, in the order of `defaults`.

    `saved` below is the pre-activation `z` or the output `y`, as `saves` says. Where nothing is saved, it is `dy`.
    """

    name: str
    reference: Formula  # PyTorch: (z) -> y
    forward: Any = None  # Triton, on float32: (z) -> y
    backward: Any = None  # Triton, on float32: (dy, saved) -> dz
    gradient: Formula | None = None  # PyTorch, differentiable: (dy, saved) -> dz
    saves: Saves = "input"
    defaults: Mapping[str, float] = field(default_factory=dict)
    inplace: Formula | None = None  # the reference, overwriting z
    inplace_gradient: Formula | None = None  # the gradient, overwriting dy. It need not be differentiable
    inverse: Formula | None = None  # (y) -> a z that gives y, where the derivative follows from the output
    module: type[nn.Module] | None = None  # holds the parameters as attributes of the same names
    fast: tuple[Any, Any] | None = None  # a cheaper (forward, backward) that is accurate enough for 16-bit results
    cheap: bool = False  # a few instructions, as the fast forms are; the others get smaller tiles
    check: Callable[..., None] | None = None  # raises ValueError for parameters that make no sense
    variant: Callable[..., Definition | None] | None = None  # another definition for some parameters
    from_input: Definition | None = None  # the same, saving the input, where PyTorch's op does and `saves` does not
    in_place_saves_output: bool = False  # unlike the op itself, PyTorch's in-place form of it keeps its output
    digest: str = ""  # of a user's definition, so that compile caches notice when it changes
    # In place of the Triton functions: from the parameters' values to an Expression, or to why there is none.
    derive: Callable[[tuple[float, ...]], Any] | None = None
    tensors: tuple[str, ...] = ()  # the operands that its functions take before the parameters
    widens: bool = False  # its result is float32, although z has 16 bits
    keeps_input: bool | None = None  # whether PyTorch's ops for it keep z for backward, where that is known
    is_untraced: bool = False  # the reference is a user's callable, which `dispatch` traces in each call


TABLE: dict[str, Definition] = {}
TRACED: dict[str, Definition] = {}  # the expressions that have been met, which a registered op finds by name


def declare(*args: Any, **fields: Any) -> Definition:
    """Add a definition to the table."""
    definition = Definition(*args, **fields)
    TABLE[definition.name] = definition
    return definition
