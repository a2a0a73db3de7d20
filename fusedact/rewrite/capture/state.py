"""How traced code reads the model: its attributes, globals and closures.

All of them pass through `State.wrap`. So tracing has no side effects, and everything that it reads leaves a guard.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import keyword
from collections.abc import Callable, Collection
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from fusedact.rewrite.capture.facts import observe
from fusedact.rewrite.capture.floats import changing
from fusedact.rewrite.capture.marks import ABSENT, declaration, unswitched
from fusedact.rewrite.capture.paths import join
from fusedact.rewrite.capture.recorder import Args, Kwargs, Recorder
from fusedact.rewrite.capture.refusal import Cause, TracedGlobals, Untraceable
from fusedact.rewrite.capture.shadows import SINGLETONS, Origin, Shadow, is_constant, origin, real
from fusedact.rewrite.capture.symbols import Symbol
from fusedact.rewrite.capture.views import VIEWS
from fusedact.rewrite.capture.writes import ANY_NAME

PLAIN_TENSORS = (Tensor, nn.Parameter)  # a subclass may give any op a meaning of its own
_STORES = ("_parameters", "_buffers", "_modules")
_TUPLE_FIELD = type(vars(collections.namedtuple("Example", "field"))["field"])
_INERT_DESCRIPTORS = (FunctionType, staticmethod, classmethod, MemberDescriptorType, GetSetDescriptorType, _TUPLE_FIELD)


class Missing(AttributeError):
    """The real object lacks the attribute too."""


class Raised(Exception):
    """Stands for every class of exception: `raise` accepts no shadow, and a real class may run the model's code."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args[:1])


def _is_library(module_name: object) -> bool:
    """Whether the Python module is one whose variables no model changes in the middle of a call."""
    return str(module_name).partition(".")[0] in ("torch", "math")


class _Globals(TracedGlobals):
    """CPython looks a global up through `__getitem__` when the namespace is a subclass of dict."""

    def __init__(self, state: State, namespace: dict[str, object]) -> None:
        self._state, self._namespace = state, namespace

    def __getitem__(self, name: str) -> object:
        state, namespace = self._state, self._namespace
        if name not in namespace:
            return state.fixed(vars(builtins)[name])
        if not (isinstance(namespace[name], SINGLETONS) or _is_library(namespace.get("__name__"))):
            state.require_no_opaque_call(name)
        return state.wrap(namespace[name], f"{state.guards.constant(namespace)}[{name!r}]")


class State:
    """Hands out the stand-ins of one trace."""

    call: Callable[[Shadow, Args, Kwargs], object]  # set while a trace runs

    def __init__(self, recorder: Recorder, as_if_eval: bool, changing: Collection[str]) -> None:
        self.recorder, self.guards, self.as_if_eval, self._changing = recorder, recorder.guards, as_if_eval, changing
        self._cells: list[CellType] = []  # of traced closures, with values that an opaque call could rebind
        self._guarded_classes: dict[type, tuple[str, str]] = {}

    def wrap(self, value: Any, source: str, path: str | None = None) -> Any:
        """The stand-in for the value that `source` yields. Only what lies under the traced module has a path."""
        guards, path = self.guards, f"<{source}>" if path is None else path
        if type(value) is float:
            guards.floats[path] = value
            if path in self._changing and value:  # a rate of 0 takes a whole operation out of the way
                guards.require(f"type({source}) is float and {source}")
                return changing(self, value, source)
        if is_constant(value):
            guards.equal(source, value)
            return value
        if isinstance(value, FunctionType):
            return self._own_function(value, source)
        if isinstance(value, SINGLETONS):
            guards.identical(source, value)
            return self.fixed(value)
        if isinstance(value, Tensor):
            return self.tensor(value, "get_attr", source, path)
        source = guards.variable(source)
        guards.identical(f"type({source})", type(value))
        found = Origin(value, source, path)
        if type(value) is tuple:
            guards.require(f"len({source}) == {len(value)}")
            return tuple(self.wrap(item, f"{source}[{index}]", join(path, index)) for index, item in enumerate(value))
        if type(value) in VIEWS:
            check = functools.partial(self.require_no_opaque_call, f"a {type(value).__name__}")
            return VIEWS[type(value)](self, found, self.wrap, check)
        if isinstance(value, MethodType):
            function = self.wrap(value.__func__, f"{source}.__func__")
            found.method = function, self.wrap(value.__self__, f"{source}.__self__", path.rpartition(".")[0])
        return Shadow(self, found)

    def _own_function(self, function: FunctionType, source: str) -> Shadow:
        """It looks through a switch, which comes and goes with the other instances of its class."""
        original, constant = unswitched(function), self.guards.constant
        as_now = f"{source} is {constant(function)}"
        if original is not function:
            as_now += f" and {constant(function)}.__code__ is {constant(function.__code__)}"
            as_now += f" and {constant(function)}.__defaults__ is {constant(function.__defaults__)}"
        self.guards.require(f"{as_now} or {constant(unswitched)}({source}) is {constant(original)}")
        return self.fixed(original)

    def tensor(self, value: Tensor, op: str, source: str, path: str, has_facts: bool = True) -> Symbol:
        """A weight or an argument. The variant loads it at this point, so it may be another tensor at each call."""
        self.guards.identical(f"type({source})", type(value))
        node = self.recorder.add(op, source)
        node.meta["path"] = path
        if has_facts and type(value) in PLAIN_TENSORS:
            node.meta["facts"] = observe(value, source, self.guards)
            if op == "get_attr" and value.is_cpu and not value.is_nested:
                node.meta["cpu_shape"] = value.shape  # only a hint, since no guard holds it
        return Symbol(self.recorder, node, "tensor")

    def fixed(self, value: object) -> Any:
        """The stand-in for a function, class or Python module, whose identity is already known."""
        if isinstance(value, type) and issubclass(value, BaseException):
            return Raised
        source = self.guards.constant(value)
        return Shadow(self, Origin(value, source, f"<{source}>"))

    def require_no_opaque_call(self, name: str, changeable: bool = True) -> None:
        if changeable and self.recorder.past.opaque_calls:
            raise Untraceable(Cause.ORDER, f"reads {name} after a call that may have changed it")

    def forget_closures(self) -> None:
        """Empty the cells that were filled before an opaque call. Reading one then ends the trace."""
        while self._cells:
            del self._cells.pop().cell_contents

    def function(self, cls: type, name: str) -> Shadow:
        """The Python function `cls.name`, as it was before `fuse`."""
        return self.wrap(getattr(cls, name), f"{self.guards.constant(cls)}.{name}")

    def method(self, owner: Shadow, cls: type, name: str) -> Shadow:
        function, found = self.function(cls, name), origin(owner)
        source = f"{self.guards.constant(getattr(cls, name))}.__get__({found.source})"
        return Shadow(self, Origin(real(function).__get__(found.value), source, found.path, (function, owner)))

    def training(self, module: Origin) -> bool:
        source = f"{self.guards.namespace_of(module.source)}['training']"
        return self.wrap(module.value.training and not self.as_if_eval, source)

    def attribute(self, owner: Shadow, name: str) -> Any:
        found = origin(owner)
        value, cls = found.value, type(found.value)
        if name == "__class__":
            return self.fixed(cls)
        if name == "apply" and isinstance(value, type) and issubclass(value, Function):
            raise Untraceable(Cause.FUNCTION, f"calls the autograd Function {value.__name__}")
        declared, own = declaration(cls, name), getattr(value, "__dict__", {})
        if isinstance(value, type) and name in own.get("_member_map_", ()) and issubclass(value, enum.Enum):
            return self.fixed(value[name])
        if isinstance(value, type) and declared is ABSENT:
            declared = declaration(value, name)
        elif isinstance(declared, FunctionType) and name not in own:
            if hasattr(value, "__dict__"):
                self.guards.require(f"{name!r} not in {self.guards.namespace_of(found.source)}")
            return self.method(owner, cls, name)
        if type(declared) is property and isinstance(value, nn.Module):
            return self._property(owner, declared, name)
        if hasattr(type(declared), "__get__") and not isinstance(declared, _INERT_DESCRIPTORS):
            raise Untraceable(Cause.READ, f"reads {cls.__name__}.{name}, which is a {type(declared).__name__}")
        if isinstance(value, nn.Module):
            return self._module_attribute(found, name, declared)
        return self._object_attribute(found, name, is_stored=name in own or declared is not ABSENT)

    def _property(self, owner: Shadow, declared: property, name: str) -> Any:
        result = self.wrap(declared.fget, f"{self.guards.constant(type(real(owner)))}.{name}.fget")(owner)
        if type(result) is Symbol and result._kind == "optional":  # `audit` takes an attribute for a known value
            raise Untraceable(Cause.READ, f"reads the property {name}, which calls a child that cannot be traced")
        return result

    def _object_attribute(self, owner: Origin, name: str, is_stored: bool) -> Any:
        value = owner.value
        item = getattr(value, name, ABSENT) if is_stored else ABSENT
        is_code = isinstance(value, SINGLETONS) and (isinstance(item, SINGLETONS) or name.startswith("__"))
        is_library = isinstance(value, ModuleType) and _is_library(value.__name__)
        self.require_no_opaque_call(name, changeable=not (is_code or is_library))
        if item is ABSENT:
            raise self._missing(owner, name)
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        source = f"{owner.source}.{name}" if is_plain else f"getattr({owner.source}, {name!r})"
        return self.wrap(item, source, join(owner.path, name))

    def _module_attribute(self, owner: Origin, name: str, declared: object) -> Any:
        """Guards read a module's dicts, which is ten times faster than `Module.__getattr__`."""
        module, guards, past, path = owner.value, self.guards, self.recorder.past, join(owner.path, name)
        own, namespace = vars(module), guards.namespace_of(owner.source)
        if type(module).__getattribute__ is not object.__getattribute__:
            raise Untraceable(Cause.READ, f"reads {path} through a __getattribute__")
        if (id(module), name) in past.computed and id(module) not in past.exposed:
            return Symbol(self.recorder, past.computed[id(module), name], "tensor")
        self._require_no_new_attribute(type(module))
        store = next((store for store in _STORES if name in own[store]), None)
        if name in own:
            item, source = own[name], f"{namespace}[{name!r}]"
        elif declared is not ABSENT:
            return self._object_attribute(owner, name, is_stored=True)
        elif store:
            guards.require(f"{name!r} not in {namespace}")
            item, source = own[store][name], f"{guards.variable(f'{namespace}[{store!r}]')}[{name!r}]"
        else:
            item, source = ABSENT, ""

        # An opaque call may have changed anything in the modules that it was given, and a hook often leaves its
        # findings on an enclosing module. A parameter is safe, because the variant loads it when it is needed.
        is_exposed = id(module) in past.exposed
        if isinstance(item, nn.Parameter):
            return self.tensor(item, "get_attr", source, path, has_facts=not is_exposed)
        is_structure = isinstance(item, nn.Module) or name in ("training", "_modules")
        self.require_no_opaque_call(path, changeable=is_exposed)
        if not is_structure and (hook := past.watched.get(id(module))):
            raise Untraceable(Cause.AFTER_HOOK, f"reads {path} after {hook}, which may have changed it")
        self.require_no_opaque_call(path, changeable=name in past.assigned)
        self.require_no_opaque_call(path, changeable=ANY_NAME in past.assigned and not is_structure)
        if past.opaque_calls:
            self.recorder.confirm(self._still(item, source) if source else f"{name!r} not in {namespace}", path)
        if item is ABSENT:
            raise self._missing(owner, name)
        if name == "training":
            return self.training(owner)
        if name != "_modules":
            return self.wrap(item, source, path)

        def check() -> None:
            self.require_no_opaque_call(path, changeable=id(module) in self.recorder.past.exposed)

        return VIEWS[dict](self, Origin(item, guards.variable(source), owner.path), self.wrap, check)

    def _still(self, item: object, source: str) -> str:
        """The condition under which `source` yields what it did at the start of the call, as far as the trace cares."""
        if isinstance(item, Tensor):
            return f"type({source}) is {self.guards.constant(type(item))}"
        before = self.guards.variable(source)
        return f"{source} is {before} or same({source}, {before})" if is_constant(item) else f"{source} is {before}"

    def _require_no_new_attribute(self, cls: type) -> None:
        """A property that is added to the class would hide what the guards find in a module's dicts."""
        for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
            if base not in self._guarded_classes:
                known = {*vars(base), "__slotnames__", "__annotations__"}  # Python adds these two when asked for them
                self._guarded_classes[base] = self.guards.constant(vars(base)), self.guards.constant(known)
            names, known_names = self._guarded_classes[base]
            self.guards.require(f"len({names}) == {len(vars(base))} or {known_names}.issuperset({names})")

    def _missing(self, owner: Origin, name: str) -> Exception:
        cls = type(owner.value)
        fallback = vars(owner.value).get("__getattr__") if cls is ModuleType else getattr(cls, "__getattr__", None)
        if fallback not in (None, nn.Module.__getattr__) or isinstance(cls.__getattribute__, FunctionType):
            return Untraceable(Cause.READ, f"reads {name} through the __getattr__ of a {cls.__name__}")
        self.guards.require(f"not hasattr({owner.source}, {name!r})")
        return Missing(f"{cls.__name__} has no attribute {name}")

    def rebind(self, function: FunctionType) -> FunctionType:
        """The same code, in a world of stand-ins."""
        source, code = self.guards.constant(function), function.__code__
        cells = [self._cell(function, name, cell) for name, cell in zip(code.co_freevars, function.__closure__ or ())]
        rebound = FunctionType(code, _Globals(self, function.__globals__), closure=tuple(cells))
        if function.__defaults__:
            rebound.__defaults__ = self.wrap(function.__defaults__, f"{source}.__defaults__")
        if function.__kwdefaults__:
            rebound.__kwdefaults__ = self.options(function.__kwdefaults__, f"{source}.__kwdefaults__")
        return rebound

    def options(self, keywords: dict[str, object], source: str) -> Kwargs:
        """The keywords that belong to a function or to a partial one. They count as code, not as state."""
        self.guards.require(f"[*{source}] == {list(keywords)!r}")
        return {key: self.wrap(value, f"{source}[{key!r}]") for key, value in keywords.items()}

    def _cell(self, function: FunctionType, name: str, cell: CellType) -> CellType:
        if name == "__class__":
            return cell
        if cell == CellType():
            return CellType()
        is_fixed = isinstance(cell.cell_contents, SINGLETONS) or _is_library(function.__globals__.get("__name__"))
        if self.recorder.past.opaque_calls and not is_fixed:
            return CellType()
        copy = CellType(self.wrap(cell.cell_contents, f"{self.guards.constant(cell)}.cell_contents"))
        if not is_fixed:
            self._cells.append(copy)
        return copy
