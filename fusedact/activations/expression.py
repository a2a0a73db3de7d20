"""An elementwise function as a list of primitives, and the activation that it becomes on given tensors."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedact import compat
from fusedact.activations.definition import TABLE, TRACED, Definition
from fusedact.activations.lookup import Activation, activation

MAX_TERMS = 32  # a kernel unrolls them all, forward and backward, and must keep their values in registers
Z, TENSORS = "z", tuple(f"activation_tensor{index}" for index in range(8))

_LOGIC: dict[str, Callable[..., Any]] = {"and": operator.and_, "or": operator.or_, "invert": operator.invert}
_COMPARISONS = {name: getattr(operator, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")}
# The primitives besides the built-in activations. ir/derived.py has their derivatives.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")},
    **{name: getattr(torch, name) for name in ("maximum", "minimum", "clamp_min", "clamp_max", "where", "detach")},
    "div": operator.truediv,
    **_COMPARISONS,
    **_LOGIC,
}
_ARITIES = {"where": 3, "detach": 1, "invert": 1}  # the others take two arguments
ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "expit": "sigmoid",
    "log_sigmoid": "logsigmoid",
    "logical_and": "and",
    "logical_not": "invert",
    "logical_or": "or",
    "mm": "matmul",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "truediv": "div",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}


class Unfusable(Exception):
    """Why a function runs as plain PyTorch. The message continues a sentence whose subject is the function."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value that depends on the pre-activation. A source is a Symbol, a number, or whatever stands for a tensor."""

    operation: str = Z
    sources: tuple[Any, ...] = ()


def _is_condition(value: object) -> bool:
    return isinstance(value, Symbol) and (value.operation in _COMPARISONS or value.operation in _LOGIC)


def built_in(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Activation | None:
    """The activation that PyTorch's function of this name applies, given the arguments that follow its input."""
    # torch.clamp's gradient at its bounds differs between versions, and a user's definition need not be PyTorch's.
    if name not in TABLE or name in ("linear", "clamp", "prelu") or TABLE[name].digest:
        return None
    names = [*TABLE[name].defaults, "inplace"]
    params = {key: value for key, value in (*zip(names, args), *kwargs.items()) if key != "inplace"}
    if name == "gelu":
        name = {"none": name, "tanh": "gelu_tanh"}.get(params.pop("approximate", "none"), "")
    if len(args) > len(names) or not all(type(value) in (int, float) for value in params.values()):
        return None
    try:
        found = activation(name, **params)
    except ValueError:
        return None
    return activation("relu6") if name == "hardtanh" and found.values == (0, 6) else found


def applied(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol:
    """The result of PyTorch's operation of this name, which must not work in place."""
    if args and isinstance(args[0], Symbol) and not _is_condition(args[0]):
        if found := built_in(name, args[1:], kwargs):
            return Symbol(found.name, (args[0], *found.values))
        if name == "clamp" and kwargs.keys() <= {"min", "max"}:
            result, bounds = args[0], {**dict(zip(("min", "max"), args[1:])), **kwargs}
            for side in ("min", "max"):
                if bounds.get(side) is not None:
                    result = applied(f"clamp_{side}", (result, bounds[side]), {})
            return result
    if name in ("clamp_min", "clamp_max") and kwargs.keys() == {name[-3:]}:
        args, kwargs = (*args, *kwargs.values()), {}
    is_number = [type(each) in (int, float) for each in args]
    if name in ("min", "max") and not any(is_number):  # a number would be a dimension
        name += "imum"
    if name == "where" and len(args) == 3 and _is_condition(args[1]):  # the method takes the condition second
        args, is_number = (args[1], args[0], args[2]), [False, False, is_number[2]]
    if name not in PRIMITIVES:
        raise Unfusable(f"calls `{name}`, which is no elementwise primitive")
    # A kernel holds a condition as 0 or 1. That is PyTorch's meaning only where the result's dtype is a tensor's.
    conditions = list(map(_is_condition, args))
    if name == "where":
        fits = conditions == [True, False, False] and sum(is_number) < 2
    elif name == "mul" and any(conditions):
        fits = not all(conditions) and not any(is_number)
    else:
        fits = all(conditions) if name in _LOGIC else not any(conditions)
    if kwargs or len(args) != _ARITIES.get(name, 2) or not fits:
        raise Unfusable(f"calls `{name}` with arguments that its primitive does not take")
    return Symbol(name, tuple(args))


class Term(NamedTuple):
    name: str
    operation: str
    sources: tuple[str, ...]  # the names of Z, of a tensor, of a number or of an earlier term


class Expression(NamedTuple):
    terms: tuple[Term, ...]  # the last is the result
    numbers: tuple[float, ...]  # named "c0", "c1" and so on. A kernel gets them at run time

    @staticmethod
    def of(result: Symbol) -> tuple[Expression, list[Any]]:
        """With the values of its TENSORS."""
        terms, numbers, tensors, names = list[Term](), list[float](), list[Any](), dict[int, str]()

        def name_of(value: Any) -> str:
            if type(value) in (int, float):
                numbers.append(float(value))
                return f"c{len(numbers) - 1}"
            if id(value) in names:
                return names[id(value)]
            if not isinstance(value, Symbol):
                if len(tensors) == len(TENSORS):
                    raise Unfusable(f"reads more than {len(TENSORS)} tensors")
                names[id(value)] = TENSORS[len(tensors)]
                tensors.append(value)
            elif value.operation == Z:
                names[id(value)] = Z
            else:
                sources = tuple(map(name_of, value.sources))
                names[id(value)] = f"v{len(terms)}"
                terms.append(Term(names[id(value)], value.operation, sources))
            return names[id(value)]

        name_of(result)
        expression = Expression(tuple(terms), tuple(numbers))
        if Z not in expression.differentiable():
            raise Unfusable("computes nothing that has a gradient with respect to its input")
        return expression, tensors

    def inputs(self, z: Any, tensors: Sequence[Any]) -> dict[str, Any]:
        return {Z: z, **dict(zip(TENSORS, tensors)), **{f"c{index}": x for index, x in enumerate(self.numbers)}}

    def differentiable(self) -> set[str]:
        """The values that the result's gradient reaches."""
        reached = {term.name for term in self.terms[-1:]}
        for name, operation, sources in reversed(self.terms):
            if name in reached and operation != "detach" and operation not in _COMPARISONS:
                reached.update(sources)
        return reached

    def evaluate(self, z: Tensor, *tensors: Tensor) -> Tensor:
        """In PyTorch's ops. Each value is freed after its last use."""
        values, last_reader = self.inputs(z, tensors), {each: term.name for term in self.terms for each in term.sources}
        for name, operation, sources in self.terms:
            function = PRIMITIVES.get(operation) or TABLE[operation].reference
            values[name] = function(*[values[source] for source in sources])
            for source in sources:
                if last_reader[source] == name:
                    values.pop(source, None)
        return values[name]


class Kind(NamedTuple):
    """What PyTorch's rules for dtypes and for saved tensors ask of a tensor."""

    dtype: torch.dtype
    is_scalar: bool
    requires_grad: bool


def as_activation(
    expression: Expression, tensors: Sequence[Any], z: Kind, device: torch.device, *, in_block: bool
) -> Activation:
    """With its tensors, and with PyTorch's dtype for such a `z`. In a block, a layer reads the result."""
    if not z.dtype.is_floating_point or not all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors):
        raise Unfusable("works on something other than floating-point tensors")
    training = torch.is_grad_enabled()
    kinds = [Kind(x.dtype, x.dim() == 0, training and x.requires_grad) for x in tensors]
    autocasts = compat.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if autocasts else None
    plain, kept, reached = _specialised(expression, (z, *kinds), device, autocast, in_block)
    saves = training and any(kind.requires_grad for kind in (z, *kinds))
    operands = []
    for name, tensor in zip(TENSORS, tensors):
        operand = tensor if tensor.dtype in (z.dtype, torch.float32) else tensor.float()
        if saves and name not in kept:  # PyTorch lets the caller edit it before backward
            operand = operand.clone()
        operands.append(operand if name in reached else operand.detach())
    return Activation(plain.definition, plain.values, tensors=tuple(operands))


@lru_cache(1024)
def _specialised(
    expression: Expression, kinds: tuple[Kind, ...], device: torch.device, autocast: torch.dtype | None, in_block: bool
) -> tuple[Activation, set[str], set[str]]:
    """Also the inputs that PyTorch keeps for backward, and those that get a gradient."""
    z, *_ = kinds
    try:
        dtype, kept = probe(expression.evaluate, kinds, device)
    except (RuntimeError, TypeError) as error:
        raise Unfusable(f"fails on a sample: {error}") from None
    widens = dtype != z.dtype and not (in_block and autocast)
    if any(kind.dtype.itemsize > 4 for kind in kinds) or (widens and (in_block or dtype != torch.float32)):
        raise Unfusable(f"gives {dtype} from {', '.join(str(kind.dtype) for kind in kinds)}, which no kernel does")
    # PyTorch rounds a number to z's dtype before it compares the two, which decides the gradient where they meet.
    comparing = (*_COMPARISONS, "clamp_min", "clamp_max")
    bounds = {each for _, name, sources in expression.terms if name in comparing and Z in sources for each in sources}
    numbers = list(expression.numbers)
    with compat.modes_disabled():
        for index in range(len(numbers)):
            if f"c{index}" in bounds and z.dtype.itemsize < 4:
                numbers[index] = torch.tensor(numbers[index], device="cpu").to(z.dtype).item()
    definition = _definition(expression.terms, len(kinds) - 1, len(numbers), widens, Z in kept)
    return Activation(definition, tuple(numbers)), kept, expression.differentiable()


def probe(function: Callable[..., Tensor], kinds: Sequence[Kind], device: torch.device) -> tuple[torch.dtype, set[str]]:
    """The dtype of `function(z, *tensors)`, and the names of the arguments that PyTorch keeps for its backward."""
    saved: list[int] = []
    with torch.inference_mode(False), torch.enable_grad(), compat.modes_disabled():
        samples = [
            torch.ones(() if is_scalar else (1,), dtype=dtype, device=device, requires_grad=requires_grad)
            for dtype, is_scalar, requires_grad in kinds
        ]
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(id(tensor)), lambda _: samples[0]):
            dtype = function(*samples).dtype
    return dtype, {name for name, sample in zip((Z, *TENSORS), samples) if id(sample) in saved}


@cache
def _definition(terms: tuple[Term, ...], tensors: int, numbers: int, widens: bool, keeps_input: bool) -> Definition:
    def reference(z: Tensor, *rest: Any) -> Tensor:
        y = Expression(terms, rest[tensors:]).evaluate(z, *rest[:tensors])
        return y.to(torch.promote_types(z.dtype, torch.float32) if widens else z.dtype)

    # Tuned winners and compiled graphs are stored under the name, so it follows from the terms alone.
    name = "expression_" + hashlib.sha256(repr((terms, widens, keeps_input)).encode()).hexdigest()[:12]
    definition = Definition(
        name,
        reference,
        defaults={f"c{index}": 0.0 for index in range(numbers)},
        derive=partial(Expression, terms),
        tensors=TENSORS[:tensors],
        widens=widens,
        keeps_input=keeps_input,
    )
    return TRACED.setdefault(name, definition)
