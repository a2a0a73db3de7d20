"""What tracing cannot observe, read from a function's bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
import operator
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from types import CodeType


class Untraceable(Exception):
    """The code does something that a graph cannot reproduce. The message completes "it ..."."""


class WritesGlobal(Untraceable):
    """Worse than untraceable: calling the function as it is could change what its caller reads next."""


_REFUSED = {
    **dict.fromkeys(["SETUP_FINALLY", "SETUP_WITH", "PUSH_EXC_INFO"], "has a try or with block"),
    **dict.fromkeys(["MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"], "has a match statement"),
    "IMPORT_NAME": "imports a module",
}
_STORES = ("STORE_FAST", "STORE_DEREF")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_GUARDED_LOADS = ("LOAD_CONST", "LOAD_ATTR", "LOAD_GLOBAL")
_BLIND_TEST = "tests the identity of a computed value"
_offset = operator.attrgetter("offset")


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def instruction_at(code: CodeType, offset: int) -> dis.Instruction:
    return next(step for step in reversed(_instructions(code)) if step.offset <= offset)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _nested_instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for inner in _nested(code) for step in _instructions(inner)]


def _names(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Python 3.13 pairs up loads and stores


def _is_guarded(steps: list[dis.Instruction], index: int) -> bool:
    """Whether the value that `steps[index]` consumes is a constant, a global or an attribute."""
    if steps[index].is_jump_target:
        return False
    if not steps[index - 1].opname.startswith("CALL"):
        return steps[index - 1].opname.startswith(_GUARDED_LOADS)
    operands = ("PRECALL", "LOAD_CONST", "LOAD_ATTR", "LOAD_FAST")
    callee = next(step for step in reversed(steps[: index - 1]) if not step.opname.startswith(operands))
    return (callee.opname, callee.argval) == ("LOAD_GLOBAL", "getattr")


def _identity_tests(code: CodeType) -> dict[str, bool]:
    """The local variables that are tested with `is`, and for each whether None is all that it is compared with.

    No object can intercept `is`, and a symbol is never None although the value that it stands for may be. So the
    subject of such a test must be something that the guards cover: an attribute, a global or an argument.
    """
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]
    last_test, only_none = {}, dict[str, bool]()
    for index, step in enumerate(steps):
        if step.opname == "IS_OP":
            index -= 1
            if steps[index].opname != "LOAD_CONST":
                raise Untraceable(_BLIND_TEST)
        elif not step.opname.endswith("_NONE"):
            continue
        if steps[index - 1].opname.startswith(_LOCAL_LOADS) and not steps[index].is_jump_target:
            name = _names(steps[index - 1])[-1]
            last_test[name] = step.offset
            only_none[name] = only_none.get(name, True) and (step.opname != "IS_OP" or steps[index].argval is None)
        elif not _is_guarded(steps, index):
            raise Untraceable(_BLIND_TEST)

    loops = any(step.opcode in dis.hasjrel + dis.hasjabs and step.argval <= step.offset for step in steps)
    for index, step in enumerate(steps):
        stored = _names(step) if step.opname.startswith(_STORES) else ()
        tested_later = any(name in last_test and (loops or step.offset < last_test[name]) for name in stored)
        if tested_later and not _is_guarded(steps, index):
            raise Untraceable(_BLIND_TEST)
    return only_none


@functools.lru_cache(maxsize=1024)
def audit(code: CodeType) -> Mapping[str, bool]:
    """Raise Untraceable if the code could mislead a trace. Otherwise return its identity tests."""
    steps = _nested_instructions(code)
    for step in steps:
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            raise WritesGlobal(f"writes the global {step.argval}")
    for step in steps:
        if step.opname in _REFUSED:
            raise Untraceable(_REFUSED[step.opname])
    tested, *nested = map(_identity_tests, _nested(code))
    if any(nested):  # a lambda's or a comprehension's arguments do not pass through the tracer
        raise Untraceable(_BLIND_TEST)
    return tested


def check_untested(code: CodeType, offset: int) -> None:
    """Refuse `is` on the attribute that is loaded at `offset`, which belongs to a computed value and has no guard."""
    steps = _instructions(code)
    following = (step for step in steps[bisect_right(steps, offset, key=_offset) :] if step.opname != "EXTENDED_ARG")
    first, second = next(following), next(following, None)
    direct = first.opname.endswith("_NONE") or (second is not None and second.opname == "IS_OP")
    if direct or (first.opname.startswith(_STORES) and _names(first)[0] in audit(code)):
        raise Untraceable(_BLIND_TEST)


@functools.lru_cache(maxsize=1024)
def is_only_compared(code: CodeType, name: str) -> bool:
    """Whether the free variable is used for nothing but the right side of `is`."""
    steps = _nested_instructions(code)
    uses = (after for step, after in itertools.pairwise(steps) if step.opcode in dis.hasfree and step.argval == name)
    return all(after.opname == "IS_OP" for after in uses)


@functools.lru_cache(maxsize=1024)
def is_rebound(code: CodeType, name: str) -> bool:
    """Whether the code assigns or deletes the free variable."""
    steps = _nested_instructions(code)
    return any(step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval == name for step in steps)
