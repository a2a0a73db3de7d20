"""Trace one method of one module into an fx graph, without running any of the model."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.nn.parameter import is_lazy

from fusedact.compat import (
    GLOBAL_HOOKS,
    compiled_module_source,
    has_hooks,
    hooks_source,
    is_compiled_module,
    weight_norm_hook,
)
from fusedact.rewrite.capture import intrinsics
from fusedact.rewrite.capture.branches import Path, Warned, branching, explore, join_paths, require_in_time
from fusedact.rewrite.capture.bytecode import audit, instruction_at
from fusedact.rewrite.capture.facts import Fact, Facts
from fusedact.rewrite.capture.graph import changed_in_mid_call, normalize_weight, with_arms
from fusedact.rewrite.capture.guards import Guards
from fusedact.rewrite.capture.lines import watched
from fusedact.rewrite.capture.marks import unswitched
from fusedact.rewrite.capture.operations import is_torch_op
from fusedact.rewrite.capture.recorder import Args, Kwargs, Recorder
from fusedact.rewrite.capture.refusal import Cause, Refusal, Source, Untraceable, callers, locate
from fusedact.rewrite.capture.shadows import Origin, Shadow, origin, real
from fusedact.rewrite.capture.state import Raised, State
from fusedact.rewrite.capture.symbols import Symbol, holds_mutable, leaves, lower, may_be_none, operate, record
from fusedact.rewrite.capture.writes import assigned_names

KeepClosed = Callable[[nn.Module, tuple[str, ...]], Refusal | None]

# A child that is refused for one of these may well be traced by a variant that starts nearer to it.
_DEPENDS_ON_THE_CALLER = (Cause.ORDER, Cause.AFTER_HOOK, Cause.BRANCH, Cause.VALUE, Cause.IDENTITY)
_EXPOSED = Refusal(Cause.ORDER, "is called after a call that may have changed it")


@dataclass(frozen=True)
class Guess:
    """In place of an argument, when there are no inputs yet: a tensor. Its trace is never run."""

    dtype: torch.dtype
    device: torch.device
    rank: int | None


@dataclass
class Trace:
    """Each node has its `source` in `meta`, and its `scope`: the paths of the children it lies in, outermost first."""

    graphs: list[Graph]  # the method's, and then the arms of its forks
    inlined: dict[str, Origin]  # the children that were traced through, by path
    guards: Guards

    @property
    def nodes(self) -> list[Node]:
        return [node for graph in self.graphs for node in graph.nodes]


def is_layer(module: nn.Module) -> bool:
    """Whether the module looks like a linear layer or a convolution. This words reports and picks gates, no more."""
    # A LoRA or parametrized layer's weight is a property, which is not evaluated: it may have side effects.
    return hasattr(type(module), "weight") or any(map(_may_be_a_matrix, module.parameters(recurse=False)))


def _may_be_a_matrix(weight: nn.Parameter) -> bool:
    """DeepSpeed's ZeRO-3 empties a weight between its uses, and keeps its shape in `ds_shape`."""
    return is_lazy(weight) or len(getattr(weight, "ds_shape", weight.shape)) > 1


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance's `forward` hides its class's. accelerate leaves the class's own there, bound."""
    forward = vars(module).get("forward")
    if type(forward) is not MethodType or forward.__self__ is not module:
        return "forward" in vars(module)
    return unswitched(forward.__func__) is not unswitched(type(module).forward)


class Tracer:
    """Records a method's graphs, and in `guards` the conditions under which they equal it.

    A child is traced through unless `keep_closed(child, scope)` gives a reason, or tracing it fails. Then it becomes an
    opaque call: one node that calls the child, hooks and all.
    """

    def __init__(self, keep_closed: KeepClosed, as_if_eval: bool = False, changing: Collection[str] = ()) -> None:
        self.recorder = Recorder()
        self.guards = self.recorder.guards
        self.state = State(self.recorder, as_if_eval, changing)
        self._keep_closed = keep_closed
        self._children: dict[str, Origin] = {}
        self._refusals: dict[str, Refusal] = {}  # why each of the others was called
        self._callers: list[nn.Module] = []  # the modules whose methods are being traced, outermost first

    def trace(self, module: nn.Module, function: FunctionType, args: Args, kwargs: Kwargs) -> Trace:
        """Raises Untraceable. The guards then say how long that answer holds."""
        recorder, self._callers = self.recorder, [module]
        self.state.call = self._call
        self.guards.require(f"len(args) == {len(args)}")
        self.guards.require(f"[*kwargs] == {list(kwargs)!r}" if kwargs else "not kwargs")
        try:
            self._audit(function)  # before the arguments, so that a refusal for the code holds for them all
            args = tuple(self._argument(value, f"args[{index}]") for index, value in enumerate(args))
            kwargs = {key: self._argument(value, f"kwargs[{key!r}]") for key, value in kwargs.items()}
            args = self.state.wrap(module, "self", ""), *args
            paths = watched(recorder, lambda: self._explore(function, args, kwargs))
            paths = [path for path in paths if not path.error]
            graph = join_paths([self._ended(path) for path in paths])
        except Exception as error:
            raise self._refusal(error, function).error() from None
        finally:  # in a cycle, the stand-ins would hold the model until the collector runs
            del self.state.call
            self.state.forget_closures()
        inlined = recorder.past.inlined.union(*(path.past.inlined for path in paths))
        return Trace(list(with_arms(graph)), {path: self._children[path] for path in sorted(inlined)}, self.guards)

    def _argument(self, value: object, source: str) -> object:
        if value is None or type(value) in (bool, str):
            return self.state.wrap(value, source)
        if isinstance(value, Tensor):
            return self.state.tensor(value, "placeholder", source, "")
        node = self.recorder.add("placeholder", source)
        if isinstance(value, Guess):
            rank = None if value.rank is None else Fact(value.rank)
            node.meta["facts"] = Facts(self.guards, Fact(value.dtype), rank, Fact(value.device))
            return Symbol(self.recorder, node, "tensor")
        self.guards.identical(f"type({source})", type(value))
        node.meta["class"] = type(value)
        return Symbol(self.recorder, node, "value")

    def _ended(self, path: Path) -> list[Node]:
        recorder, start = self.recorder, self.recorder.mark()
        returns_last = type(path.result) is Symbol and path.nodes[-1:] == [path.result._node]
        for node in path.nodes[:-1] if returns_last else path.nodes:
            if "must_be_last" in node.meta:  # a builtin such as `map` made the call
                raise Untraceable(Cause.CALL, "calls a class before its last step", node.meta["source"])
        calls = [node for node in path.nodes if "child" in node.meta]
        for count, condition, name in dict.fromkeys(path.past.confirmations):
            call, fail = calls[count - 1], self.guards.constant(changed_in_mid_call)
            line = f"if not ({condition}): {fail}({name!r}, {call.meta['child']!r})"
            call.meta.setdefault("afterwards", []).append(line)
        recorder.nodes += path.nodes
        recorder.add("output", "output", (lower(recorder, path.result, seen=set()),))
        nodes = recorder.nodes.copy()
        recorder.rewind(start)
        return nodes

    def _refusal(self, error: Exception, function: object) -> Refusal:
        """What stopped the trace of a function, with the model's line."""
        source = locate(reversed(list(traceback.walk_tb(error.__traceback__))))
        if source is None and isinstance(function, FunctionType):
            source = Source(function.__code__.co_filename, function.__code__.co_firstlineno)
        if isinstance(error, Untraceable):
            own = error.refusal.source
            return replace(error.refusal, source=source if own is None or own.is_pythons else own)
        if type(error) is NameError and self.recorder.past.opaque_calls:  # see `State.forget_closures`
            return Refusal(Cause.ORDER, "reads an outer variable after a call that may have changed it", source)
        if isinstance(error, RecursionError):  # it may have struck the watch, so the caller's trace cannot go on either
            return Refusal(Cause.LENGTH, "recurses too deeply to be traced", source)
        name = "an error" if isinstance(error, Raised) else type(error).__name__
        return Refusal(Cause.ERROR, f"raised {name}: {error}", source)

    def _call(self, callee: Shadow, args: Args, kwargs: Kwargs) -> object:
        found = origin(callee)
        function = found.value
        if isinstance(function, nn.Module):
            return self._call_module(callee, args, kwargs)
        if type(function) is functools.partial:
            inner, first = self.state.wrap(
                (function.func, function.args), f"({found.source}.func, {found.source}.args)"
            )
            return inner(*first, *args, **(self.state.options(function.keywords, f"{found.source}.keywords") | kwargs))
        if intrinsic := intrinsics.find(function):
            return intrinsic(self.state, *args, **kwargs)
        if is_torch_op(function):
            return operate(self.recorder, function, args, kwargs)
        if found.method:
            return found.method[0](found.method[1], *args, **kwargs)
        if isinstance(function, type) and _is_last_call() and not holds_mutable((args, *kwargs.values())):
            result = record(self.recorder, function, args, kwargs, "optional")  # as in `return Output(logits=y)`
            result._node.meta["must_be_last"] = True
            return result
        if not isinstance(function, FunctionType) or str(function.__module__).startswith("fusedact."):
            raise Untraceable(Cause.CALL, f"calls {getattr(function, '__name__', type(function).__name__)}")
        return self._run(function, args, kwargs)

    def _run(self, function: FunctionType, args: Args, kwargs: Kwargs) -> object:
        """Trace through a function that the method calls. Unlike the method itself, it may not fork."""
        recorder, paths = self.recorder, self._explore(function, args, kwargs)
        if len(paths) > 1 and all(map(_only_checks, paths)):
            # It has been seen to do nothing but raise, so the variant can call it, even after a side effect.
            reads = _what_is_read([node for path in paths for node in path.nodes])
            record(recorder, function, args, kwargs, "metadata")._node.meta["reads"] = reads
            return None
        path, *others = [path for path in paths if not path.error]
        if others:
            raise branching(path)
        for check in path.checks:
            require_in_time(check)
        recorder.nodes += path.nodes
        recorder.past = path.past
        return path.result

    def _audit(self, function: FunctionType) -> None:
        self.guards.identical(f"{self.guards.constant(function)}.__code__", function.__code__)
        audit(function.__code__)

    def _explore(self, function: FunctionType, args: Args, kwargs: Kwargs) -> list[Path]:
        self._audit(function)
        before, given = replace(self.recorder.past), (args, *kwargs.values())
        has_mutable = holds_mutable(given)  # each path would change such an argument again

        def run() -> object:
            self.recorder.past.unseen_test = None
            return self.state.rebind(function)(*args, **kwargs)

        paths = explore(self.recorder, run, can_run_again=not has_mutable)
        for path in paths:
            if not path.error and path.past.formatted > before.formatted:
                raise Untraceable(Cause.VALUE, "formats a computed value")
            may_be_blind = has_mutable or any(map(may_be_none, leaves(given)))
            may_be_blind |= any(node.meta.get("optional") for node in path.nodes)
            if test := path.past.blind_test or (may_be_blind and path.past.unseen_test):
                raise Untraceable(Cause.IDENTITY, "tests for None a value that is known only at run time", test)
            path.past.unseen_test = before.unseen_test
        return paths

    def _call_module(self, child: Shadow, args: Args, kwargs: Kwargs) -> object:
        found, recorder = origin(child), self.recorder
        refusal = self._keep_closed(found.value, (*recorder.scope, found.path)) or self._interception(found)
        if refusal is None:
            forward = real(self.state.function(type(found.value), "forward"))
            start, guarded, outer = recorder.mark(), len(self.guards), recorder.scope
            recorder.scope = (*outer, found.path)
            self._callers.append(found.value)
            try:
                if hook := weight_norm_hook(found.value):
                    node = recorder.call(
                        normalize_weight,
                        (lower(recorder, child), recorder.add("get_attr", self.guards.constant(hook))),
                        {},
                        "tensor",
                    )
                    recorder.past.computed = {**recorder.past.computed, (id(found.value), hook.name): node}
                result = self._run(forward, (child, *args), kwargs)
                recorder.past.inlined |= {found.path}
                self._children[found.path] = found
                return result
            except Exception as error:
                refusal = self._refusal(error, forward)
                if refusal.cause is Cause.LENGTH or (outer and refusal.cause in _DEPENDS_ON_THE_CALLER):
                    raise refusal.error() from None
                recorder.rewind(start)
                self.guards.truncate(guarded)  # a child with a counter would otherwise cost its parent a variant a call
            finally:
                recorder.scope = outer
                self._callers.pop()
        return self._call_opaque(child, args, kwargs, refusal)

    def _call_opaque(self, child: Shadow, args: Args, kwargs: Kwargs, refusal: Refusal) -> Symbol:
        found, past = origin(child), self.recorder.past
        given = (child, args, *kwargs.values())
        handed = [real(leaf) for leaf in leaves(given) if type(leaf) is Shadow]
        owners = [value.__self__ if isinstance(value, MethodType) else value for value in handed]
        modules = [module for owner in owners if isinstance(owner, nn.Module) for module in owner.modules()]
        if holds_mutable(given):
            raise Untraceable(Cause.VALUE, f"hands a list, a dict or a function to {found.path}, which is not traced")
        self.state.training(found)  # guarded, because in the other mode a chain may cross this child
        self._refusals[found.path] = refusal
        past.opaque_calls += 1
        past.exposed = past.exposed.union(map(id, modules))
        past.assigned = past.assigned.union(assigned_names(modules, self._callers[0]))
        if any(GLOBAL_HOOKS) or any(map(has_hooks, modules)):
            past.watched = {**dict.fromkeys(map(id, self._callers), _first_hook(found)), **past.watched}
        self.state.forget_closures()
        result = record(self.recorder, "__call__", (child, *args), kwargs, "optional")
        result._node.meta.update(
            child=found.path, module=type(found.value), layer=is_layer(found.value), refusal=refusal
        )
        return result

    def _interception(self, child: Origin) -> Refusal | None:
        """What else runs when this module is called, besides its class's `forward`."""
        module, constant = child.value, self.guards.constant
        if id(module) in self.recorder.past.exposed:
            return self._refusals.get(child.path, _EXPOSED)
        own, cls = self.guards.namespace_of(child.source), type(module)
        replaced = f"'forward' in {own} and {constant(has_own_forward)}({child.source})"
        overrides = f"{constant(cls)}.__call__ is not {constant(nn.Module.__call__)}"
        hooks = hooks_source(own)
        if hook := weight_norm_hook(module):  # the one hook that a variant runs itself
            hooks = f"{constant(weight_norm_hook)}({child.source}) is not {constant(hook)}"
        for cause, what, source, holds in [
            (Cause.HOOK, "is under a global module hook", " or ".join(map(constant, GLOBAL_HOOKS)), any(GLOBAL_HOOKS)),
            (Cause.HOOK, "has hooks", hooks, has_hooks(module) and not hook),
            (Cause.REPLACED, "has its forward replaced", replaced, has_own_forward(module)),
            (Cause.COMPILED, "is compiled", compiled_module_source(own), is_compiled_module(module)),
            (Cause.REPLACED, "overrides __call__", overrides, cls.__call__ is not nn.Module.__call__),
        ]:
            condition = source if holds else f"not ({source})"
            self.guards.require(f"{condition} or recomputing" if cause is Cause.HOOK else condition)
            if holds:
                return Refusal(cause, what)
        return None


def _first_hook(child: Origin) -> str:
    """Words for a hook that a call of this child may run."""
    hooked = (name for name, module in child.value.named_modules(prefix=child.path) if has_hooks(module))
    return f"a hook on {name}" if (name := next(hooked, None)) else "a hook"


def _is_last_call() -> bool:
    """Whether the method itself is in a call whose result it returns. Nothing traced can see what that call changes."""
    (frame, _), *outer = callers(sys._getframe())
    return not outer and instruction_at(frame.f_code, frame.f_lasti, ahead=1).opname == "RETURN_VALUE"


def _only_checks(path: Path) -> bool:
    return path.result is None and path.error is not Warned and all(map(_is_metadata, path.nodes))


def _is_metadata(node: Node) -> bool:
    return bool(node.meta.get("metadata"))


def _what_is_read(nodes: list[Node]) -> str | None:
    """What a check reads of its tensors: "rank", "shape", or None if it is more."""
    readers = [node for node in nodes if not all(map(_is_metadata, node.all_input_nodes))]
    names = {node.args[1] if node.target is getattr else node.target for node in readers}
    if names <= {"dim", "ndim", "ndimension"}:
        return "rank"
    return "shape" if names <= {"dim", "ndim", "ndimension", "size", "shape", "numel"} else None
