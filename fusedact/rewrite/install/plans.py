"""A plan is one method of one module, rewritten for one state of that module."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fusedact.rewrite.capture.codegen import compile_plan
from fusedact.rewrite.capture.decorators import BODY, undecorated
from fusedact.rewrite.capture.guards import MISS, Guards
from fusedact.rewrite.capture.marks import SITE, unswapped
from fusedact.rewrite.capture.recorder import Args, Kwargs
from fusedact.rewrite.capture.refusal import Cause, Refusal, Untraceable
from fusedact.rewrite.capture.tracer import Guess, KeepClosed, Trace, Tracer
from fusedact.rewrite.freeze.frozen import frozen_steps
from fusedact.rewrite.freeze.stretches import join_stretches
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.matcher import match
from fusedact.rewrite.patterns.nodes import between, users
from fusedact.rewrite.patterns.simplify import simplify
from fusedact.rewrite.patterns.step import Step
from fusedact.rewrite.patterns.steps import step_for, substitute

Run = Callable[[nn.Module, Args, Kwargs], Any]  # returns the method's result, or MISS
Excluded = Callable[[str], bool]  # given a child's path under the plan's module

# Each module is traced by a bounded number of ancestors, which keeps `fuse` linear in the size of the model.
_MAX_DEPTH = 4  # block -> Sequential -> conv-and-norm unit -> norm -> its activation
_MAX_MODULES = 32

_EXCLUDED = Refusal(Cause.EXCLUDED, "is excluded")
_TOO_LARGE = Refusal(Cause.SIZE, "is too large or too deep for its parent to trace")
_UNKNOWNS = (Cause.BRANCH, Cause.VALUE, Cause.ORDER)
HINDRANCES = (Cause.HOOK, Cause.REPLACED, Cause.COMPILED)  # these come and go without any change to the code


@dataclass(frozen=True)
class Fusion:
    """A chain as reports show it. Paths are relative to the plan's module."""

    layers: tuple[str, ...]
    pattern: str
    step: Step


@dataclass
class MethodPlan:
    run: Run
    fusions: list[Fusion] = field(default_factory=list)
    blocked: dict[str, str] = field(default_factory=dict)  # by layer: what hides it, or the child that follows it
    inlined: set[str] = field(default_factory=set)  # children whose own plans this one replaces
    failure: Refusal | None = None  # why the method could not be traced


def _within_reach(excluded: Excluded) -> KeepClosed:
    def keep_closed(child: nn.Module, scope: tuple[str, ...]) -> Refusal | None:
        if excluded(scope[-1]):
            return _EXCLUDED
        is_large = next(itertools.islice(child.modules(), _MAX_MODULES, None), None) is not None
        return _TOO_LARGE if is_large or len(scope) > _MAX_DEPTH else None

    return keep_closed


def _original(module: nn.Module, method: str) -> Callable[..., Any]:
    """The method as it was before `fuse`."""
    name = method.removesuffix(BODY)
    function = getattr(unswapped(type(module), name), name)
    return function if name == method else undecorated(function)


def _compile(module: nn.Module, method: str, guards: Guards, trace: Trace | None = None) -> Run:
    title = f"{type(module).__name__}.{method.removesuffix(BODY)}"
    return compile_plan(guards, trace.graphs[0] if trace else None, _original(module, method), title)


def _likely_calls(module: nn.Module, method: str) -> Iterator[tuple[Args, Kwargs]]:
    """A tensor for each argument that has no default: first of any rank, and then of each usual one."""
    _, *parameters = inspect.signature(_original(module, method)).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    positional = sum(parameter.kind < parameter.VAR_POSITIONAL for parameter in required)
    keywords = [parameter.name for parameter in required if parameter.kind is parameter.KEYWORD_ONLY]
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.empty(0))
    # InstanceNorm3d accepts four axes too, as a volume without a batch, and no chain crosses its `squeeze`.
    has_volumes = any(isinstance(child, nn.InstanceNorm3d) for child in module.modules())
    for rank in (None, 5, 4, 3, 2) if has_volumes else (None, 4, 3, 2, 5):
        tensor = Guess(weight.dtype, weight.device, rank)
        yield (tensor,) * max(positional, not keywords), dict.fromkeys(keywords, tensor)


def _likeliest_trace(
    module: nn.Module, method: str, excluded: Excluded, as_if_eval: bool
) -> tuple[Trace, Args, Kwargs]:
    """The best trace of the likely calls. Another is tried only while not knowing a rank may be in the way."""
    found: list[tuple[int, tuple[Trace, Args, Kwargs]]] = []
    failures: list[Untraceable] = []
    for index, (args, kwargs) in enumerate(_likely_calls(module, method)):
        tracer = Tracer(_within_reach(excluded), as_if_eval)
        try:
            trace = tracer.trace(module, method, args, kwargs)
        except Untraceable as error:
            failures.append(error)
            refusals = [error.refusal]
        else:
            refusals = [node.meta["refusal"] for node in trace.nodes if "refusal" in node.meta]
            found.append((len(refusals), (trace, args, kwargs)))
        if index == 0:
            is_settled = not tracer.recorder.lacked_a_rank or all(each.cause not in _UNKNOWNS for each in refusals)
        else:
            is_settled = all(each.cause is not Cause.ERROR for each in refusals)  # the method accepts this rank
        if is_settled:
            break
    if not found:
        raise failures[0]
    return min(found, key=lambda each: each[0])[1]


def trace_method(module: nn.Module, method: str, *, excluded: Excluded, as_if_eval: bool = False) -> Trace:
    """The method's graphs for its likeliest call, through all the children within reach. Raises Untraceable."""
    return _likeliest_trace(module, method, excluded, as_if_eval)[0]


def _home(chain: Chain) -> tuple[str, ...]:
    """The scope of the innermost module that holds the whole chain."""
    levels = zip(*(node.meta["scope"] for node in chain.nodes))
    return tuple(paths[0] for paths in itertools.takewhile(lambda paths: len(set(paths)) == 1, levels))


def _needed(chains: list[Chain], idle: set[str]) -> set[str]:
    """The children to inline. A chain within a child that is merely called is left to that child's own plan."""
    needed = set(idle)
    for chain in sorted(chains, key=lambda chain: len(_home(chain))):
        if needed.issuperset(_home(chain)):
            for node in (*chain.nodes, *chain.context, *between(chain.nodes[0], chain.output)):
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


def _substitute(trace: Trace, chains: list[Chain], freeze: bool) -> list[Fusion]:
    steps = frozen_steps(chains) if freeze else list(map(step_for, chains))
    fusions = [Fusion(chain.paths, chain.pattern, step) for chain, step in zip(chains, steps)]
    for chain, step in zip(chains, steps):
        substitute(chain, step)
    for graph in trace.graphs:
        join_stretches(graph)
    return fusions


def _plan(trace: Trace, retrace: Callable[[set[str]], Trace], compile: Callable[..., Run], freeze: bool) -> MethodPlan:
    """`retrace` traces the same call again, but leaves the given children closed."""
    idle = _simplify(trace)
    chains = _chains(trace, freeze)
    blocked = _blocked(trace)
    if all(map(_home, chains)):
        return MethodPlan(compile(trace.guards), [], blocked)

    # Call the children that no chain crosses: they have plans of their own, and then need no guards here.
    # A child such as an RMSNorm, which is one chain and has no children, costs fewer guards than its own plan would.
    homes = {path for chain in chains for path in _home(chain)[:1]}
    leaves = {path for path in homes if not list(trace.inlined[path].value.children())}
    if called := trace.inlined.keys() - _needed(chains, idle if freeze else idle | leaves):
        with contextlib.suppress(Untraceable):  # the method may need to know more than a call tells it
            narrow = retrace(called)
            if _needed(chains, set()) <= narrow.inlined.keys():
                _simplify(narrow)
                trace, chains = narrow, _chains(narrow, freeze)

    fusions = _substitute(trace, chains, freeze)
    return MethodPlan(compile(trace.guards, trace), fusions, blocked, set(trace.inlined))


def _retracer(
    module: nn.Module, method: str, args: Args, kwargs: Kwargs, excluded: Excluded, as_if_eval: bool = False
) -> Callable[[set[str]], Trace]:
    def retrace(closed: set[str]) -> Trace:
        keep_closed = _within_reach(lambda path: path in closed or excluded(path))
        return Tracer(keep_closed, as_if_eval).trace(module, method, args, kwargs)

    return retrace


def make_plan(
    module: nn.Module, method: str, args: Args, kwargs: Kwargs, *, excluded: Excluded, freeze: bool
) -> MethodPlan:
    """The plan for a call. Where the method cannot be traced, the plan runs the original."""
    tracer = Tracer(_within_reach(excluded))
    try:
        trace = tracer.trace(module, method, args, kwargs)
    except Untraceable as error:
        return MethodPlan(_compile(module, method, tracer.guards), failure=error.refusal)
    return _plan(trace, _retracer(module, method, args, kwargs, excluded), partial(_compile, module, method), freeze)


def _miss(module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    return MISS


def preview_plan(module: nn.Module, method: str, *, excluded: Excluded, freeze: bool, as_if_eval: bool) -> MethodPlan:
    """What the plan for the likeliest call would fuse. It serves no call."""
    try:
        trace, args, kwargs = _likeliest_trace(module, method, excluded, as_if_eval)
    except Untraceable as error:
        return MethodPlan(_miss, failure=error.refusal)
    return _plan(trace, _retracer(module, method, args, kwargs, excluded, as_if_eval), lambda *_: _miss, freeze)


def make_whole_plan(
    module: nn.Module, method: str, args: Args, kwargs: Kwargs, *, excluded: Excluded
) -> MethodPlan | None:
    """A frozen module and all its children as one plan, in which steps can join into long runs."""
    tracer = Tracer(lambda child, scope: _EXCLUDED if excluded(scope[-1]) else None)
    try:
        trace = tracer.trace(module, method, args, kwargs)
    except Untraceable:
        return None
    if any("child" in node.meta for node in trace.nodes):
        return None
    members = set()  # the children that the same call of `fuse` rewrote
    for path, child in trace.inlined.items():
        if (site := vars(child.value).get(SITE)) is not None:
            trace.guards.identical(f"{trace.guards.namespace_of(child.source)}[{SITE!r}]", site)
            tracer.state.training(child)  # guarded, so that the child is called and can refuse
            members |= {path} if site.settings is vars(module)[SITE].settings else set()
    _simplify(trace)
    chains = _chains(trace, freeze=True)
    # A child that was added, unfused or fused again since is no part of the snapshot: it may be a head in training.
    if not chains or not members.issuperset(home[-1] for home in map(_home, chains) if home):
        return None
    fusions = _substitute(trace, chains, freeze=True)
    return MethodPlan(_compile(module, method, trace.guards, trace), fusions)


def make_idle_plan(module: nn.Module, method: str) -> MethodPlan:
    """Runs the original, in any state."""
    return MethodPlan(_compile(module, method, Guards()))
