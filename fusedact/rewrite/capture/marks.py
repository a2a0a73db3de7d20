"""The marks that `fuse` leaves on modules and functions, which let a trace see them as they were."""

from __future__ import annotations

from types import FunctionType
from typing import Any

SITE = "_fusedact_site"  # the attribute in which a rewritten module keeps its Site
HEAD = "_fusedact_head"  # the attribute in which a module with a head keeps its HeadSite
SWITCH = "_fusedact_switch"  # the attribute in which the function of a Switch keeps it
ABSENT = object()


def declaration(cls: type, name: str) -> object:
    """What the class or a base declares under this name, or ABSENT. Unlike `getattr`, it evaluates no descriptor."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return ABSENT


def switch_of(function: Any) -> Any:
    """The Switch whose function this is. `functools.wraps` copies the mark, and a reload replaces the code."""
    switch = getattr(function, SWITCH, None) if isinstance(function, FunctionType) else None
    return switch if switch is not None and switch.code is function.__code__ else None


def unswitched(function: Any) -> Any:
    """The model's own function, where `fuse` has put a switch in its place."""
    switch = switch_of(function)
    return function if switch is None else switch.updated_original()
