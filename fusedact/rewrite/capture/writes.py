"""The attributes that an opaque call may assign to, on any module, as far as its bytecode tells."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType

from torch import nn

from fusedact.compat import GLOBAL_HOOKS, hooks_of
from fusedact.rewrite.capture.bytecode import instructions, nested
from fusedact.rewrite.capture.decorators import closure
from fusedact.rewrite.capture.marks import unswitched

ANY_NAME = "*"


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The names that the code mentions, and those that it assigns to."""
    mentioned = {name for inner in nested(code) for name in inner.co_names}
    steps = [step for inner in nested(code) for step in instructions(inner)]
    assigned = {step.argval for step in steps if step.opname in ("STORE_ATTR", "DELETE_ATTR")}
    if mentioned & {"setattr", "delattr", "__setattr__"}:
        assigned.add(ANY_NAME)
    if mentioned & {"train", "eval"}:
        assigned.add("training")
    return mentioned, set(map(str, assigned))


def assigned_names(called: Iterable[nn.Module], model: nn.Module) -> set[str]:
    """Follows the modules' forwards and hooks into each function, and each method of the model, that they name."""
    pending: list[object] = [hook for hooks in GLOBAL_HOOKS for hook in hooks.values()]
    for module in called:
        pending += [type(module).forward, type(module).__call__, vars(module).get("forward"), *hooks_of(module)]
    classes = {base for module in model.modules() for base in type(module).__mro__}
    found, followed, seen = set[str](), {"forward"}, set[int]()
    for each in pending:
        if isinstance(each, functools.partial):
            pending.append(each.func)
        elif isinstance(each, MethodType):
            classes.update(type(each.__self__).__mro__)
            pending.append(each.__func__)
        elif not isinstance(each, FunctionType):
            if isinstance(call := inspect.getattr_static(type(each), "__call__", None), FunctionType):
                pending.append(MethodType(call, each))
        elif id(function := unswitched(each)) not in seen and not str(function.__module__).startswith("torch."):
            seen.add(id(function))
            mentioned, assigned = _names(function.__code__)
            outer = [cell.cell_contents for cell in closure(function).values()] + [*(function.__defaults__ or ())]
            found |= assigned
            methods = [vars(cls).get(name) for name in mentioned - followed for cls in classes]
            followed |= mentioned
            reached = (*outer, *map(function.__globals__.get, mentioned), *methods)
            pending += [value for value in reached if type(value) in (FunctionType, MethodType, functools.partial)]
    return found
