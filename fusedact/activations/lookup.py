"""The Activation record, and every way in which a user can name one."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor, nn

from fusedact.activations.definition import TABLE, TRACED, Definition, Saves


@dataclass(frozen=True)
class Activation:
    """An activation together with the values of its parameters. Make one with `fusedact.activation`.

    It is immutable, hashable and picklable, and has the attributes `name`, `params` and `saves`.

    Example:
        >>> elu = fusedact.activation("elu")
        >>> elu.name, elu.params, elu.saves
        ('elu', {'alpha': 1.0}, 'output')
    """

    definition: Definition
    values: tuple[float, ...]
    in_place: bool = False  # it stands for PyTorch's in-place form, and that keeps its output
    tensors: tuple[Tensor, ...] = field(default=(), compare=False)  # of one call. `dispatch` makes them operands

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def params(self) -> dict[str, float]:
        return dict(zip(self.definition.defaults, self.values))

    @property
    def saves(self) -> Saves:
        """What the derivative is computed from: "input", "output" or "nothing"."""
        return self.definition.saves

    @property
    def as_result(self) -> Activation:
        """The form for an op that ends in it. Backward may read the result only where PyTorch forbids editing that."""
        from_input = self.definition.from_input
        return self if from_input is None or self.in_place else Activation(from_input, self.values)

    def lacks_kernel(self, training: bool) -> str | None:
        """Why no kernel of ours can compute it, if none can."""
        definition = self.definition
        if definition.derive is not None:
            expression = definition.derive(self.values)
            return f"{self.name} {expression}" if isinstance(expression, str) else None
        if definition.forward is None or (training and definition.backward is None):
            return f"{self.name} has no Triton {'forward' if definition.forward is None else 'backward'}"
        return None

    def __str__(self) -> str:
        params = ", ".join(f"{name}={value:g}" for name, value in self.params.items())
        return f"{self.name}({params})" if params else self.name

    def __repr__(self) -> str:
        return f"Activation({self})"

    def __reduce__(self) -> tuple[Any, ...]:
        return bind, (self.name, self.values, self.in_place)


ActivationLike = str | Activation | Callable[[Tensor], Tensor] | None


def activation(name: str, **params: float | None) -> Activation:
    """The activation of this name, with these parameters, for the `activation` argument of any op.

    Args:
        name: One of the names in docs/activations.md, or one that you have registered.
        **params: PyTorch's parameters for it. Those that are left out, or None, keep their defaults.

    Raises:
        ValueError: The name or a parameter is unknown, or a value makes no sense.
        TypeError: A value is not a number.

    Example:
        >>> leaky = fusedact.activation("leaky_relu", negative_slope=0.5)
        >>> fusedact.apply_activation(torch.tensor([-2.0, 2.0]), leaky)
        tensor([-1.,  2.])
    """
    defaults = _find(name).defaults
    for key, value in params.items():
        if key not in defaults:
            known = ", ".join(defaults) or "none"
            raise ValueError(f"Activation {name!r} has no parameter {key!r}; its parameters: {known}")
        if value is not None and not isinstance(value, (float, int, Real)):
            raise TypeError(f"Parameter {key!r} of {name!r} must be a number, got {type(value).__name__}")
        if value != value:  # Dynamo cannot trace math.isnan of a symbolic float
            raise ValueError(f"Parameter {key!r} of {name!r} must not be NaN")
    given = {key: value for key, value in params.items() if value is not None}
    return bind(name, tuple([float(given.get(key, default)) for key, default in defaults.items()]))


def bind(name: str, values: tuple[float, ...], in_place: bool = False) -> Activation:
    """The activation of this name, with every parameter given in order."""
    definition = _find(name)
    if definition.check is not None:
        definition.check(*values)
    variant = None if definition.variant is None else definition.variant(*values)
    definition = definition if variant is None else variant
    return Activation(definition, values, in_place and definition.in_place_saves_output)


def resolve(spec: ActivationLike) -> Activation:
    """The Activation that an `activation=` argument stands for."""
    if isinstance(spec, Activation):
        return spec
    if spec is None or isinstance(spec, str):
        return activation("linear" if spec is None else spec)
    if type(spec) is nn.GELU:
        if spec.approximate not in ("none", "tanh"):
            raise ValueError(f"An nn.GELU's approximate must be 'none' or 'tanh', got {spec.approximate!r}")
        return activation("gelu" if spec.approximate == "none" else "gelu_tanh")
    if type(spec) is nn.PReLU and spec.weight.dim() > 1:
        raise ValueError(
            f"An nn.PReLU's weight must be a scalar or 1-D, got the shape {tuple(spec.weight.shape)}. "
            "For a slope of another shape, pass activation='prelu' and prelu_weight"
        )
    for definition in TABLE.values():
        if type(spec) is definition.module:  # a subclass may compute anything
            params = {key: getattr(spec, key) for key in definition.defaults}
            for key, value in params.items():
                if value is None:  # which `activation` would read as the default, and the module refuses
                    raise TypeError(f"An nn.{type(spec).__name__}'s {key} must be a number, got None")
            return bind(definition.name, activation(definition.name, **params).values, getattr(spec, "inplace", False))
    if not callable(spec) or isinstance(spec, type):
        given = f"the class {spec.__name__}" if isinstance(spec, type) else type(spec).__name__
        raise TypeError(f"activation must be None, a name, an Activation, a module or a function, got {given}")
    name = type(spec).__name__ if isinstance(spec, nn.Module) else getattr(spec, "__name__", "function")
    return Activation(Definition(f"{name}()", spec, defaults={}, is_untraced=True), ())


def _find(name: str) -> Definition:
    if not isinstance(name, str):
        raise TypeError(f"An activation's name must be a string, got {type(name).__name__}")
    if name not in TABLE:
        if name in TRACED:
            return TRACED[name]
        nearest = difflib.get_close_matches(name.lower(), TABLE)
        hint = f"Nearest names: {', '.join(nearest)}" if nearest else f"Known names: {', '.join(sorted(TABLE))}"
        raise ValueError(f"Unknown fused activation {name!r}. {hint}")
    return TABLE[name]
