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
from types import CellType, FunctionType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from fusedact.compat import is_jit_tracing
from fusedact.rewrite.capture.decorators import BODY, body_cell, closure
from fusedact.rewrite.capture.guards import MISS, ORIGINAL
from fusedact.rewrite.capture.marks import HEAD, SITE, SWITCH, switch_of
from fusedact.rewrite.capture.recorder import Args, Kwargs

Code = Callable[[nn.Module, Args, Kwargs], Any]  # a variant's. It returns the method's result, MISS or ORIGINAL


def is_eager() -> bool:
    """Compilers, exporters and tracers get the original, which they can read and which needs no fusedact to load."""
    return not torch.compiler.is_compiling() and not is_jit_tracing()


def _template(
    *args: Any, _fusedact_is_eager: Any, _fusedact_switch: Any, _fusedact_original: Any, **kwargs: Any
) -> Any:
    # This runs among the original's globals, so it names none. It makes both calls itself, to add only one frame.
    if _fusedact_is_eager():
        switch = _fusedact_switch()
        for code in switch.offers(args, kwargs):
            result = code(args[0], args[1:], kwargs)
            if result is switch.ORIGINAL:
                break
            if result is not switch.MISS:
                return result
    return _fusedact_original(*args, **kwargs)


def _names_of(function: FunctionType) -> dict[str, Any]:
    """TorchScript reads the original's source, but looks its names up among the switch's globals."""
    outer = {name: cell.cell_contents for name, cell in closure(function).items() if name != "__class__"}
    return function.__globals__ | outer if outer else function.__globals__


@functools.cache
def _make_room_on_the_stack() -> None:
    """A switch adds a frame to the three of a module's call. Modules must still nest as deeply as they could."""
    sys.setrecursionlimit(sys.getrecursionlimit() * 3 // 2)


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
        self.code = _template.__code__.replace(co_name=name)  # Dynamo counts recompilations by code object
        # Without a closure, it can take the new code when a notebook reloads the class.
        self.function = FunctionType(self.code, _names_of(self.original), argdefs=self._defaults)
        self.function.__kwdefaults__ = (self.original.__kwdefaults__ or {}) | {
            "_fusedact_is_eager": is_eager,
            "_fusedact_switch": lambda: self,  # Dynamo takes no other object here, for a module made in compiled code
            "_fusedact_original": self.original,
        }
        functools.update_wrapper(self.function, self.original)
        vars(self.function).update({SWITCH: self, "__signature__": inspect.signature(self.original)})
        setattr(holder, attribute, self.function)
        _make_room_on_the_stack()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"users": WeakSet()}  # cloudpickle stores a notebook's class with all that it refers to

    def offers(self, args: Args, kwargs: Kwargs) -> Iterable[Code]:
        """The code to try for a call, in turn."""
        self.updated_original()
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
