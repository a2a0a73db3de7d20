"""A method whose decorators cannot be traced keeps them. Only its body, the function under them, is traced."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, MutableSequence, MutableSet, Sequence
from types import CellType, FunctionType
from typing import Any

from fusedact.compat import is_dynamo_wrapper
from fusedact.rewrite.capture.bytecode import Instruction, instructions, nested
from fusedact.rewrite.capture.marks import unswitched

BODY = ".__wrapped__"  # after a method's name, it stands for the method's body

_COPIED_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__annotations__")  # Python 3.14 copies `__annotate__` for it
_WRITES = re.compile("(STORE|DELETE)_(ATTR|GLOBAL)")
_FORWARDING = re.compile(
    "(PUSH_NULL )?LOAD_FAST (BUILD_LIST1 LOAD_FAST LIST_EXTEND (LIST_TO_TUPLE|CALL_INTRINSIC_1) )?"
    "BUILD_MAP0 LOAD_FAST DICT_MERGE CALL_FUNCTION_EX "
)


def closure(function: FunctionType) -> dict[str, CellType]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell for name, cell in cells if cell != CellType()}


def body_cell(method: Any) -> CellType | None:
    """The cell from which the innermost decorator takes the body, if another function could take its place there."""
    wrapper = unswitched(method)
    body = unswitched(getattr(wrapper, "__wrapped__", None))
    if not (isinstance(wrapper, FunctionType) and isinstance(body, FunctionType)) or is_dynamo_wrapper(wrapper):
        return None
    cell = next((cell for cell in closure(wrapper).values() if unswitched(cell.cell_contents) is body), None)
    if cell is None:
        return None
    return body_cell(body) or (None if _could_tell_another(wrapper, cell.cell_contents) else cell)


def function_of(cls: type, method: str) -> FunctionType:
    """The model's own function for a method's name, with or without BODY."""
    function = getattr(cls, method.removesuffix(BODY))
    cell = body_cell(function) if method.endswith(BODY) else None
    return unswitched(function if cell is None else cell.cell_contents)


def _forwards(steps: Sequence[Instruction]) -> bool:
    """Whether the steps call what was loaded before them, as `f(*args, **kwargs)` or `f(self, *args, **kwargs)`."""
    words = (f"{step.opname}{step.argval if step.opname.startswith('BUILD_') else ''} " for step in steps)
    return _FORWARDING.match("".join(words).replace("LOAD_DEREF", "LOAD_FAST")) is not None


def _could_tell_another(wrapper: FunctionType, body: FunctionType) -> bool:
    """Whether the wrapper keeps state on the body, or has other state of which the body could be a key."""
    outer = {name: cell.cell_contents for name, cell in closure(wrapper).items()}
    steps = [step for code in nested(wrapper.__code__) for step in instructions(code)]
    has_state = hands_body_on = False
    for index, (step, after) in enumerate(itertools.pairwise(steps)):
        value = {"LOAD_DEREF": outer, "LOAD_GLOBAL": wrapper.__globals__}.get(step.opname, {}).get(str(step.argval))
        if value is body and after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if after.argval not in _COPIED_ATTRIBUTES:
                return True
        elif value is body:
            hands_body_on |= not _forwards(steps[index + 1 :])
        has_state |= bool(_WRITES.fullmatch(step.opname)) or isinstance(value, (Mapping, MutableSequence, MutableSet))
    return has_state and hands_body_on
