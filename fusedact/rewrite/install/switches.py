"""How a module comes to run its variants, while its class stays the same.

A switch takes the place of a method in its class, or of a method's body under its decorators. It runs the original
for every instance that has no site. A subclass would hide the module from code that looks it up by its class. A
method on the instance would hold the module in a cycle, and would run a replica on the original's weights.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from fusedact.compat import is_jit_tracing
from fusedact.rewrite.capture.decorators import BODY, body_cell, closure
from fusedact.rewrite.capture.guards import MISS, ORIGINAL
from fusedact.rewrite.capture.marks import ABSENT, HEAD, SITE, SWITCH, switch_of
from fusedact.rewrite.capture.recorder import Args, Kwargs

Code = Callable[[nn.Module, Args, Kwargs], Any]  # a variant's. It returns the method's result, MISS or ORIGINAL


def is_eager() -> bool:
    """Compilers, exporters and tracers get the original, which they can read and which needs no fusedact to load."""
    return not torch.compiler.is_compiling() and not is_jit_tracing()


# This runs among the original's globals, so it names none. It makes both calls itself, to add only one frame.
_TEMPLATE = """
def switch({parameters}):
    if _fusedact_is_eager():
        _fusedact = _fusedact_switch()
        _args_, _kwargs_ = _fusedact.without_defaults(({args}), {{{items}}})
        for _code_ in _fusedact.offers(_args_, _kwargs_):
            _result_ = _code_(_args_[0], _args_[1:], _kwargs_)
            if _result_ is _fusedact.ORIGINAL:
                break
            if _result_ is not _fusedact.MISS:
                return _result_
    return _fusedact_original({args}{keywords})
"""
_HELPERS = ("_fusedact_is_eager", "_fusedact_switch", "_fusedact_original")


def _code_like(code: CodeType) -> CodeType:
    """The template with the same parameters, since callers read them from the code to see what they may pass."""
    names, rest, more = inspect.getargs(code)
    positional, named = names[: code.co_argcount], names[code.co_argcount :]
    starred, double_starred = [f"*{rest}"] if rest else [], [f"**{more}"] if more else []
    parameters = [*positional, *(starred or ["*"]), *named, *_HELPERS, *double_starred]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    source = _TEMPLATE.format(
        parameters=", ".join(parameters),
        args="".join(f"{name}, " for name in (*positional, *starred)),
        items=", ".join([*(f"{name!r}: {name}" for name in named), *double_starred]),
        keywords=", ".join([*(f"{name}={name}" for name in named), *double_starred]),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<fusedact switch>", "exec"), namespace)
    return namespace["switch"].__code__


def _names_of(function: FunctionType) -> dict[str, Any]:
    """TorchScript reads the original's source, but looks its names up among the switch's globals."""
    outer = {name: cell.cell_contents for name, cell in closure(function).items() if name != "__class__"}
    return function.__globals__ | outer if outer else function.__globals__


@functools.cache
def _make_room_on_the_stack() -> None:
    """A switch adds a frame to the three of a module's call. Modules must still nest as deeply as they could."""
    sys.setrecursionlimit(min(sys.getrecursionlimit() * 3 // 2, 2**31 - 1))


class _Getter:
    """Holds the function of a class's property, which itself cannot be changed."""

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name

    @property
    def function(self) -> FunctionType:
        return vars(self._cls)[self._name].fget

    @function.setter
    def function(self, function: FunctionType) -> None:
        setattr(self._cls, self._name, vars(self._cls)[self._name].getter(function))


class Switch:
    """Its `function` lies at `getattr(holder, attribute)`, where `original` lay."""

    MISS, ORIGINAL = MISS, ORIGINAL

    def __init__(self, name: str, holder: type | CellType | _Getter, attribute: str) -> None:
        self.name, self._holder, self._attribute = name, holder, attribute
        self.original: FunctionType = getattr(holder, attribute)
        self.users: WeakSet[object] = WeakSet()
        self._defaults = self.original.__defaults__
        self.code = _code_like(self.original.__code__).replace(co_name=name)
        # Without a closure, it can take the new code when a notebook reloads the class.
        self.function = FunctionType(self.code, _names_of(self.original), argdefs=self._defaults)
        self.function.__kwdefaults__ = (self.original.__kwdefaults__ or {}) | {
            "_fusedact_is_eager": is_eager,
            "_fusedact_switch": lambda: self,  # Dynamo takes no other object here, for a module made in compiled code
            "_fusedact_original": self.original,
        }
        functools.update_wrapper(self.function, self.original)
        vars(self.function)[SWITCH] = self
        setattr(holder, attribute, self.function)
        _make_room_on_the_stack()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"users": WeakSet()}  # cloudpickle stores a notebook's class with all that it refers to

    def without_defaults(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The same call without the arguments that have their defaults, which a trace may take for constants."""
        original = self.updated_original()
        code, defaults, of_keywords = self.code, original.__defaults__, original.__kwdefaults__
        if of_keywords:
            kwargs = {name: value for name, value in kwargs.items() if value is not of_keywords.get(name, ABSENT)}
        if not defaults or len(args) > code.co_argcount or code.co_posonlyargcount > 1:
            return args, kwargs
        required = max(1, len(args) - len(defaults))
        optional = zip(code.co_varnames[required:], args[required:], defaults[required - len(args) :])
        return args[:required], {name: value for name, value, default in optional if value is not default} | kwargs

    def offers(self, args: Args, kwargs: Kwargs) -> Iterable[Code]:
        """The code to try for a call, in turn."""
        marks = args[0].__dict__ if args and isinstance(args[0], nn.Module) else {}
        if HEAD in marks and (code := marks[HEAD].offer(self, args[0])) is not None:
            return (code,)
        if SITE not in marks or isinstance(self._holder, _Getter):
            return ()
        return marks[SITE].offers(self, args[0], args[1:], kwargs)

    def updated_original(self) -> FunctionType:
        """Whoever has set the defaults of the switch's function took it for the original."""
        if self.function.__defaults__ is not self._defaults:
            self.original.__defaults__ = self._defaults = self.function.__defaults__
        return self.original

    def release(self, user: object) -> None:
        """After the last user, the original takes its place again."""
        self.users.discard(user)
        if not self.users and switch_of(getattr(self._holder, self._attribute, None)) is self:
            setattr(self._holder, self._attribute, self.updated_original())


def declaring_class(cls: type, method: str) -> type:
    return next(base for base in cls.__mro__ if method.removesuffix(BODY) in vars(base))


def switch_for(cls: type, method: str, user: object) -> Switch:
    """The switch of a method or a property, or with BODY of a method's body. It is made if there is none yet."""
    name = method.removesuffix(BODY)
    cell = body_cell(getattr(cls, name)) if method != name else None
    holder: type | CellType | _Getter
    if cell is not None:
        holder, attribute = cell, "cell_contents"
    elif isinstance(getattr(cls, name), property):
        holder, attribute = _Getter(declaring_class(cls, name), name), "function"
    else:
        holder, attribute = declaring_class(cls, name), name
    switch = switch_of(getattr(holder, attribute)) or Switch(name, holder, attribute)
    switch.users.add(user)
    return switch
