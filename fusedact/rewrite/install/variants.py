"""A variant is one method of one module, rewritten for one state of that module."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fusedact.rewrite.capture.codegen import compile_method
from fusedact.rewrite.capture.decorators import function_of
from fusedact.rewrite.capture.guards import Guards
from fusedact.rewrite.capture.marks import SITE
from fusedact.rewrite.capture.recorder import Args, Kwargs
from fusedact.rewrite.capture.refusal import Cause, Refusal, Untraceable
from fusedact.rewrite.capture.tracer import Guess, Trace, Tracer
from fusedact.rewrite.freeze.frozen import frozen_steps
from fusedact.rewrite.freeze.stretches import join_stretches
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.matcher import match
from fusedact.rewrite.patterns.nodes import between, users
from fusedact.rewrite.patterns.simplify import simplify
from fusedact.rewrite.patterns.step import Step
from fusedact.rewrite.patterns.steps import step_for, substitute

Excluded = Callable[[str], bool]  # given a child's path under the traced module

# Each module is traced by a bounded number of ancestors, which keeps `fuse` linear in the size of the model.
_MAX_DEPTH = 4  # block -> Sequential -> conv-and-norm unit -> norm -> its activation
_MAX_MODULES = 32

_EXCLUDED = Refusal(Cause.EXCLUDED, "is excluded")
_TOO_LARGE = Refusal(Cause.SIZE, "is too large or too deep for its parent to trace")
_UNKNOWNS = (Cause.BRANCH, Cause.VALUE, Cause.ORDER)
HINDRANCES = (Cause.HOOK, Cause.REPLACED, Cause.COMPILED)  # these come and go without any change to the code


@dataclass(frozen=True)
class Fusion:
    """A chain as reports show it. Paths are relative to the traced module."""

    layers: tuple[str, ...]
    pattern: str
    step: Step


@dataclass
class Variant:
    code: Callable[..., Any]  # see `compile_method`
    fusions: list[Fusion] = field(default_factory=list)
    blocked: dict[str, str] = field(default_factory=dict)  # by layer: what hides it, or the child that follows it
    inlined: set[str] = field(default_factory=set)  # children whose own variants this one replaces
    failure: Refusal | None = None  # why the method could not be traced
    floats: dict[str, float] = field(default_factory=dict)  # those that the method read, by path

    @property
    def outcome(self) -> object:
        """Equal for two variants that fuse the same."""
        return [(fusion.layers, fusion.pattern) for fusion in self.fusions], self.failure


@dataclass(frozen=True)
class MethodCall:
    """A call to trace, and how far."""

    module: nn.Module
    function: FunctionType
    args: Args
    kwargs: Kwargs
    excluded: Excluded
    as_if_eval: bool = False
    changing: Collection[str] = ()  # the paths of the floats that become operands
    closed: Collection[str] = ()  # the children that are only called
    is_whole: bool = False  # no child is too large

    def tracer(self) -> Tracer:
        return Tracer(self._keep_closed, self.as_if_eval, self.changing)

    def trace(self, tracer: Tracer | None = None) -> Trace:
        return (tracer or self.tracer()).trace(self.module, self.function, self.args, self.kwargs)

    def compile(self, guards: Guards, trace: Trace | None = None) -> Callable[..., Any]:
        title = f"{type(self.module).__name__}.{self.function.__name__}"
        return compile_method(guards, trace.graphs[0] if trace else None, title)

    def _keep_closed(self, child: nn.Module, scope: tuple[str, ...]) -> Refusal | None:
        if scope[-1] in self.closed or self.excluded(scope[-1]):
            return _EXCLUDED
        if self.is_whole:
            return None
        is_large = next(itertools.islice(child.modules(), _MAX_MODULES, None), None) is not None
        return _TOO_LARGE if is_large or len(scope) > _MAX_DEPTH else None


def _likely_calls(module: nn.Module, method: str, excluded: Excluded, as_if_eval: bool) -> Iterator[MethodCall]:
    """A tensor for each argument that has no default: first of any rank, and then of each usual one."""
    function = function_of(type(module), method)
    _, *parameters = inspect.signature(function).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    positional = sum(parameter.kind < parameter.VAR_POSITIONAL for parameter in required)
    keywords = [parameter.name for parameter in required if parameter.kind is parameter.KEYWORD_ONLY]
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.empty(0))
    # InstanceNorm3d accepts four axes too, as a volume without a batch, and no chain crosses its `squeeze`.
    has_volumes = any(isinstance(child, nn.InstanceNorm3d) for child in module.modules())
    for rank in (None, 5, 4, 3, 2) if has_volumes else (None, 4, 3, 2, 5):
        tensor = Guess(weight.dtype, weight.device, rank)
        args, kwargs = (tensor,) * max(positional, not keywords), dict.fromkeys(keywords, tensor)
        yield MethodCall(module, function, args, kwargs, excluded, as_if_eval)


def _likeliest_trace(calls: Iterator[MethodCall]) -> tuple[Trace, MethodCall]:
    """The best trace of the likely calls. Another is tried only while not knowing a rank may be in the way."""
    found: list[tuple[int, tuple[Trace, MethodCall]]] = []
    failures: list[Refusal] = []
    for index, call in enumerate(calls):
        tracer = call.tracer()
        try:
            trace = call.trace(tracer)
        except Untraceable as error:
            refusals = [error.refusal]
            failures += refusals
        else:
            refusals = [node.meta["refusal"] for node in trace.nodes if "refusal" in node.meta]
            found.append((len(refusals), (trace, call)))
        if index == 0:
            is_settled = not tracer.recorder.lacked_a_rank or all(each.cause not in _UNKNOWNS for each in refusals)
        else:
            is_settled = all(each.cause is not Cause.ERROR for each in refusals)  # the method accepts this rank
        if is_settled:
            break
    if not found:
        raise failures[0].error()
    return min(found, key=lambda each: each[0])[1]


def trace_method(module: nn.Module, method: str, *, excluded: Excluded, as_if_eval: bool = False) -> Trace:
    """The method's graphs for its likeliest call, through all the children within reach. Raises Untraceable."""
    return _likeliest_trace(_likely_calls(module, method, excluded, as_if_eval))[0]


def _home(chain: Chain) -> tuple[str, ...]:
    """The scope of the innermost module that holds the whole chain, and the edits that it must know of."""
    levels = zip(*(node.meta["scope"] for node in (*chain.nodes, *chain.edits)))
    home = tuple(paths[0] for paths in itertools.takewhile(lambda paths: len(set(paths)) == 1, levels))
    return home[:-1] if chain.is_bare else home  # PyTorch's own layers have no variants


def _needed(chains: list[Chain], idle: set[str]) -> set[str]:
    """The children to inline. A chain within a child that is merely called is left to that child's own variant."""
    needed = set(idle)
    for chain in sorted(chains, key=lambda chain: len(_home(chain))):
        if needed.issuperset(_home(chain)):
            for node in (*chain.nodes, *chain.context, *chain.edits, *between(chain.nodes[0], chain.output)):
                needed.update(node.meta["scope"])
    return needed


def _blocked(trace: Trace) -> dict[str, str]:
    """The layers whose chains end, or never start, at a child that has to be called as it is."""
    found = {}
    for node in trace.nodes:
        if node.meta.get("layer") and node.meta["refusal"].cause not in (Cause.EXCLUDED, Cause.SIZE):
            found[node.meta["child"]] = str(node.meta["refusal"])
        elif (layer := LayerNode.at(node)) is not None:
            for user in users(node):
                if (refusal := user.meta.get("refusal")) and refusal.cause in HINDRANCES and not user.meta["layer"]:
                    found[layer.path] = f"{user.meta['child']}, which follows it, {refusal.what}"
    return found


def _chains(trace: Trace, freeze: bool) -> list[Chain]:
    """The chains of a simplified trace."""
    return [chain for graph in trace.graphs for chain in match(graph, mlps=not freeze)[0]]


def _simplify(trace: Trace) -> set[str]:
    """Returns the children that do nothing. A chain may cross one, so they have to be inlined."""
    busy = {path for node in trace.nodes for path in node.meta.get("scope", ())}
    dropped = [node.meta["scope"] for graph in trace.graphs for node in simplify(graph)]
    return {scope[-1] for scope in dropped if scope} | (trace.inlined.keys() - busy)


def _substituted(call: MethodCall, trace: Trace, chains: list[Chain], freeze: bool) -> Variant:
    steps = frozen_steps(chains) if freeze else list(map(step_for, chains))
    fusions = [Fusion(chain.paths, chain.pattern, step) for chain, step in zip(chains, steps)]
    for chain, step in zip(chains, steps):
        substitute(chain, step)
    for graph in trace.graphs:
        join_stretches(graph)
    code = call.compile(trace.guards, trace)
    # A graph is full of cycles. Through its steps it would hold their snapshots until the collector runs.
    trace.guards.namespace.clear()
    for node in (*trace.nodes, *(chain.output for chain in chains)):
        node.target = node.name
    return Variant(code, fusions, inlined=set(trace.inlined), floats=trace.guards.floats)


def _variant(call: MethodCall, trace: Trace, freeze: bool) -> Variant:
    idle = _simplify(trace)
    chains = _chains(trace, freeze)
    blocked = _blocked(trace)
    if all(map(_home, chains)):
        return Variant(call.compile(trace.guards), blocked=blocked, floats=trace.guards.floats)

    # Call the children that no chain crosses: they have variants of their own, and then need no guards here.
    # A child such as an RMSNorm, which is one chain and has no children, costs fewer guards than its own variant would.
    # A frozen layer keeps its own, which holds its snapshot and refuses to train.
    homes = {path for chain in chains if not (freeze and chain.layers) for path in _home(chain)[:1]}
    leaves = {path for path in homes if not list(trace.inlined[path].value.children())}
    if called := trace.inlined.keys() - _needed(chains, idle | leaves):
        with contextlib.suppress(Untraceable):  # the method may need to know more than a call tells it
            narrow = replace(call, closed=called).trace()
            if _needed(chains, set()) <= narrow.inlined.keys():
                _simplify(narrow)
                trace, chains = narrow, _chains(narrow, freeze)
    return replace(_substituted(call, trace, chains, freeze), blocked=blocked)


def make_variant(call: MethodCall, freeze: bool) -> Variant:
    """The variant for a call. Where the method cannot be traced, it asks for the original."""
    tracer = call.tracer()
    try:
        trace = call.trace(tracer)
    except Untraceable as error:
        return Variant(call.compile(tracer.guards), failure=error.refusal, floats=tracer.guards.floats)
    return _variant(call, trace, freeze)


def preview_variant(module: nn.Module, method: str, *, excluded: Excluded, freeze: bool, as_if_eval: bool) -> Variant:
    """What the variant for the likeliest call would fuse. It must serve no call."""
    try:
        trace, call = _likeliest_trace(_likely_calls(module, method, excluded, as_if_eval))
    except Untraceable as error:
        return replace(IDLE, failure=error.refusal)
    return _variant(call, trace, freeze)


def make_whole_variant(call: MethodCall) -> Variant | None:
    """A frozen module and all its children as one variant, in which steps can join into long stretches."""
    tracer = replace(call, is_whole=True).tracer()
    try:
        trace = call.trace(tracer)
    except Untraceable:
        return None
    if any("child" in node.meta for node in trace.nodes):
        return None
    members = set()  # the children that the same call of `fuse` rewrote
    for path, child in trace.inlined.items():
        if (site := vars(child.value).get(SITE)) is not None:
            trace.guards.identical(f"{trace.guards.namespace_of(child.source)}[{SITE!r}]", site)
            tracer.state.training(child)  # guarded, so that the child is called and can refuse
            members |= {path} if site.settings is vars(call.module)[SITE].settings else set()
    _simplify(trace)
    chains = _chains(trace, freeze=True)
    # A child that was added, unfused or fused again since is no part of the snapshot: it may be a head in training.
    if not chains or not members.issuperset(home[-1] for home in map(_home, chains) if home):
        return None
    return _substituted(call, trace, chains, freeze=True)


IDLE = Variant(compile_method(Guards(), None, "any method"))  # asks for the original, in any state
