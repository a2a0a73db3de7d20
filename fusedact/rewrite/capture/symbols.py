"""Stand-ins for the values that are known only when the model runs."""

from __future__ import annotations

import contextlib
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from fusedact.rewrite.capture.bytecode import instruction_at
from fusedact.rewrite.capture.floats import Changing
from fusedact.rewrite.capture.graph import unpack
from fusedact.rewrite.capture.operations import OPERATORS, SPLITS, family_name
from fusedact.rewrite.capture.recorder import Args, Kind, Kwargs, Recorder, Target
from fusedact.rewrite.capture.refusal import Cause, Untraceable
from fusedact.rewrite.capture.shadows import is_constant, is_stand_in, origin
from fusedact.rewrite.capture.views import ListView

_METADATA_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "is_nested"}
_METADATA_METHODS = {"size", "dim", "ndimension", "numel", "is_floating_point"}
_VIEW_ATTRIBUTES = {"T", "mT", "data", "real", "imag"}


class Symbol:
    """Records what is done to it. Unlike fx's Proxy it knows `+=`, and it refuses every conversion to a plain value."""

    __slots__ = ("_kind", "_node", "_recorder")

    def __init__(self, recorder: Recorder, node: Node, kind: Kind) -> None:
        self._recorder, self._node, self._kind = recorder, node, kind

    def __getattr__(self, name: str) -> Any:
        is_field = name in _METADATA_ATTRIBUTES or name in _VIEW_ATTRIBUTES
        # An argument that is known to be no tensor gives these names meanings of its own.
        if "class" in self._node.meta or not (is_field or callable(getattr(Tensor, name, None))):
            raise Untraceable(Cause.VALUE, f"reads the attribute {name} of a computed value")
        if not is_field:
            return Method(self, name)
        if (fact := known(self, name)) is not None:
            return fact
        view: Kind = "optional" if self._kind == "optional" else "value"
        return record(self._recorder, getattr, (self, name), kind=view if name in _VIEW_ATTRIBUTES else "metadata")

    def __bool__(self) -> bool:
        node = self._node
        # `a in [b]` tests `a is b` before it comes to ask this of `a == b`.
        if node.target is operator.eq and self._kind != "metadata" and all(type(each) is Node for each in node.args):
            raise Untraceable(Cause.BRANCH, "branches on whether two computed values are equal")
        return self._recorder.branch(node)

    def __getitem__(self, index: object) -> Symbol:
        kind = self._kind
        if kind == "value" and family_name(self._node) not in SPLITS and "facts" not in self._node.meta:
            kind = "optional" if isinstance(index, int) or "class" in self._node.meta else kind
        return record(self._recorder, operator.getitem, (self, index), kind=kind)

    def __iter__(self) -> Iterator[Symbol]:
        caller = sys._getframe(1)
        step = instruction_at(caller.f_code, caller.f_lasti)
        if step.opname != "UNPACK_SEQUENCE" or not issubclass(self._node.meta.get("class", tuple), (tuple, list)):
            raise Untraceable(Cause.VALUE, "iterates over a computed value")
        holds_tensors = self._kind == "tensor" or (self._kind == "value" and family_name(self._node) in SPLITS)
        values = record(self._recorder, unpack, (self, step.argval), kind="tensor" if holds_tensors else self._kind)
        return iter([values[index] for index in range(step.argval)])  # type: ignore[call-overload]

    def __format__(self, spec: str = "") -> str:
        return self._recorder.unknown_text()

    __str__ = __repr__ = __format__

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise Untraceable(Cause.CALL, "calls a computed value")

    def _convert(self, *args: object) -> NoReturn:
        raise Untraceable(Cause.VALUE, "needs a computed value as a plain Python one")

    __contains__ = __float__ = __hash__ = __index__ = __int__ = __len__ = _convert


class Method:
    """An attribute named like a method of Tensor. It is good only for calling: `options.norm` may be a flag."""

    def __init__(self, owner: Symbol, name: str) -> None:
        self._owner, self._name = owner, name

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        owner, name = self._owner, self._name
        if not (args or kwargs) and (fact := known(owner, name)) is not None:
            return fact
        kind: Kind = "metadata" if name in _METADATA_METHODS else "optional" if owner._kind == "optional" else "value"
        return operate(owner._recorder, name, (owner, *args), kwargs, kind)

    def refuse(self, *args: object) -> NoReturn:
        raise Untraceable(Cause.VALUE, f"reads the attribute {self._name} of a computed value")

    __bool__ = __format__ = __getitem__ = __hash__ = __repr__ = refuse


def known(tensor: Symbol, name: str) -> int | torch.dtype | torch.device | None:
    """The value of the tensor's attribute or method `name`, if the facts give it."""
    facts = tensor._recorder.facts_of(tensor._node)
    if name in ("ndim", "dim", "ndimension"):
        tensor._recorder.lacked_a_rank |= facts.rank is None
        return facts.use(facts.rank)
    if name in ("dtype", "is_floating_point") and (dtype := facts.use(facts.dtype)):
        return dtype if name == "dtype" else dtype.is_floating_point
    if name in ("device", "is_cuda", "is_cpu") and (device := facts.use(facts.device)):
        return device if name == "device" else device.type == name.removeprefix("is_")
    return None


def may_be_none(value: object) -> bool:
    """Whether the value is a symbol, or an attribute of one, whose real value may be None."""
    if type(value) is not Symbol:
        return type(value) is Method
    node = value._node
    return any(each.meta.get("optional") for each in (node, *node.all_input_nodes[: node.target is getattr]))


def leaves(value: object) -> Iterator[object]:
    """What a value's tuples and slices hold."""
    if type(value) is tuple or type(value) is slice:
        for item in value if isinstance(value, tuple) else (value.start, value.stop, value.step):
            yield from leaves(item)
    else:
        yield value


def holds_mutable(value: object) -> bool:
    """Whether there is a list, an iterator or the like that traced code made, whose changes no node would record."""
    return not all(type(leaf) is Symbol or is_stand_in(leaf) or is_constant(leaf) for leaf in leaves(value))


def lower(recorder: Recorder, value: Any, seen: set[int] | None = None) -> Any:
    """The value as an argument of a node. A variant builds its lists anew, so `seen` refuses one that occurs twice."""
    cls = type(value)
    if cls is Symbol:
        return value._node
    if cls is Changing:
        node = recorder.add("placeholder", origin(value).source)
        node.meta.update({"class": float, "number": True})
        return node
    if is_stand_in(value):
        return recorder.add("get_attr", origin(value).source)
    if cls is torch.Size:  # fx would make a tuple of it
        return recorder.add("get_attr", recorder.guards.constant(value))
    if is_constant(value) and cls is not tuple:
        return value
    if cls is slice:
        return slice(*lower(recorder, (value.start, value.stop, value.step)))
    if seen is not None and cls in (list, dict):
        if id(value) in seen:
            raise Untraceable(Cause.VALUE, f"returns one {cls.__name__} in two places")
        seen.add(id(value))
    if cls in (tuple, list):
        return cls(lower(recorder, item, seen) for item in value)
    if cls is dict and is_constant(tuple(value)):
        return {key: lower(recorder, item, seen) for key, item in value.items()}
    raise Untraceable(Cause.VALUE, f"passes on a {cls.__name__}")


def record(
    recorder: Recorder, target: Target, args: Args, kwargs: Kwargs | None = None, kind: Kind = "value"
) -> Symbol:
    return Symbol(recorder, recorder.call(target, lower(recorder, args), lower(recorder, kwargs or {}), kind), kind)


def _contents(value: object) -> object:
    """In place of a list or a Size, its items, so that the matcher can read `x.permute(self.dims)`."""
    if type(value) is torch.Size:
        return tuple(value)
    with contextlib.suppress(Untraceable):  # an opaque call may have changed it, so the variant passes the list itself
        return list(value) if type(value) is ListView else value
    return value


def operate(recorder: Recorder, target: Target, args: Args, kwargs: Kwargs, kind: Kind = "value") -> Symbol:
    """Record one of PyTorch's operations."""
    return record(recorder, target, tuple(map(_contents, args)), kwargs, kind)


def compute(function: Callable[..., object], args: Args, kwargs: Kwargs | None = None) -> Symbol:
    """Record an operator or a builtin, some of whose operands are symbols."""
    operands = list(leaves((args, *(kwargs or {}).values())))
    symbols = [operand for operand in operands if type(operand) is Symbol]
    if others := [each for each in operands if type(each) not in (Symbol, Changing) and not is_constant(each)]:
        raise Untraceable(Cause.VALUE, f"mixes a {type(others[0]).__name__} with a computed value")
    classes = [symbol._node.meta["class"] for symbol in symbols if "class" in symbol._node.meta]
    if function is not len and not all(issubclass(cls, (tuple, numbers.Number)) for cls in classes):
        raise Untraceable(Cause.VALUE, "computes with an argument that is neither a tensor nor a number")
    is_metadata = function is len or all(symbol._kind == "metadata" for symbol in symbols)
    may_pick = function in (min, max, next) and any(symbol._kind != "metadata" for symbol in symbols)
    kind: Kind = "metadata" if is_metadata else "optional" if may_pick else "value"
    return record(symbols[0]._recorder, function, args, kwargs, kind)


def _recording(name: str, reflected: bool = False) -> Callable[..., Symbol]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: compute(function, operands[::-1] if reflected else operands)


for _name in (*OPERATORS, "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Symbol, f"__{_name}__", _recording(_name))
    setattr(Method, f"__{_name}__", Method.refuse)
for _name in OPERATORS:
    setattr(Symbol, f"__r{_name}__", _recording(_name, reflected=True))
    setattr(Symbol, f"__i{_name}__", _recording(f"i{_name}"))
    setattr(Method, f"__r{_name}__", Method.refuse)
