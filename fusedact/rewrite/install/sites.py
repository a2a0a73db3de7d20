"""The modules of a model that are rewritten, and the choice among a module's variants at each call."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.fx import GraphModule, Proxy

from fusedact.checkpoints import current_journal
from fusedact.compat import BATCH_NORMS, GLOBAL_HOOKS, OBSTACLE, SCRIPT_MODULES, has_hooks, is_intercepted
from fusedact.rewrite.capture.decorators import BODY, body_cell, function_of
from fusedact.rewrite.capture.marks import HEAD, SITE, declaration, unswitched
from fusedact.rewrite.capture.paths import join, lineage
from fusedact.rewrite.capture.recorder import Args, Kwargs
from fusedact.rewrite.capture.refusal import Cause
from fusedact.rewrite.capture.tracer import has_own_forward
from fusedact.rewrite.install.heads import HeadSite, find_heads, switched_methods
from fusedact.rewrite.install.switches import Code, Switch, declaring_class, is_eager, switch_for
from fusedact.rewrite.install.variants import (
    IDLE,
    MethodCall,
    Variant,
    make_variant,
    make_whole_variant,
    preview_variant,
)

_MEMBER = "_fusedact_member"  # the attribute in which a module of a fused model keeps its name and the Settings

_MAX_VARIANTS = 8  # of one method: train and eval, with and without hooks or optional arguments
_MAX_WHOLE_VARIANTS = 2  # each holds its own packed copy of every weight
# A trace takes milliseconds, so a module whose state never settles must not be traced at each call.
_CALLS_PER_TRACE = 256
_MAX_CREDIT = 32 * _CALLS_PER_TRACE
_TRACING = threading.RLock()  # a thread that has waited for it first tries the variant that the other has made


@dataclass
class Settings:
    """Shared by all the sites of one call of `fuse`."""

    freeze: bool = False
    exclude: tuple[str, ...] = ()
    warned: bool = False
    logits: bool = True

    def excludes(self, name: str) -> bool:
        return any(fnmatchcase(ancestor, pattern) for pattern in self.exclude for ancestor in lineage(name))

    def warn_once(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"{message}. Results are unchanged; fusedact.explain(model) has the details", stacklevel=2)


def _refuse_training(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} is in training mode, but fuse(model, freeze=True) made the model a snapshot for inference. "
        "Call model.eval(), or fusedact.unfuse(model) to train it again"
    )


def _is_in_the_way(child: nn.Module) -> bool:
    """Whether it must be called on its own for now: to run its hooks, to train, or to refuse to."""
    return child.training or has_hooks(child) or any(GLOBAL_HOOKS)


class Site:
    """The state of one rewritten module. It does not refer to the module, so a replica can share it."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        expected: frozenset[str] = frozenset(),
        encloses: bool = False,
        methods: Iterable[tuple[type, str]] = (),
    ) -> None:
        self.name, self.settings, self.methods = name, settings, tuple(methods)
        self.expected = expected  # the layers that `fuse` found in chains
        self.encloses = encloses  # it has no chains of its own, and is here for a whole variant of its frozen children
        self.switches = [switch_for(cls, method, user=self) for cls, method in self.methods]
        self.variants: dict[Switch, tuple[Variant, ...]] = {}  # the oldest first
        self._obstacle: nn.Module | None = None  # the child that kept the first variant from being a whole one
        self._floats: dict[str, float] = {}  # the first value of each that was read, by path
        self._changing: set[str] = set()  # those that have had another since
        self._credit = _MAX_CREDIT  # each call earns one, and a trace costs _CALLS_PER_TRACE
        _watch_for_new_children()

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.name, self.settings, self.expected, self.encloses, self.methods)  # a copy traces anew

    def preview(self, module: nn.Module, method: str, as_if_eval: bool = False) -> Variant:
        freeze = self.settings.freeze
        return preview_variant(module, method, excluded=self.excludes, freeze=freeze, as_if_eval=as_if_eval)

    def excludes(self, path: str) -> bool:
        return self.settings.excludes(join(self.name, path))

    def offers(self, switch: Switch, module: nn.Module, args: Args, kwargs: Kwargs) -> Iterator[Code]:
        """The code of each variant to try. The switch asks for another only if the last one's guards have failed."""
        if module.training and self.settings.freeze and not self.encloses:
            _refuse_training(self._title(module))
        if (obstacle := self._obstacle) is not None and not _is_in_the_way(obstacle):
            self.variants, self._obstacle = {}, None
        journal = current_journal()
        if journal is not None and journal.is_recomputation:
            yield functools.partial(journal.read((self, switch)) or IDLE.code, recomputing=True)
            journal = None
        if journal is not None:
            journal.write((self, switch), None)
        if is_intercepted() or OBSTACLE is not None:  # a model can arrive fused, from a pickle
            return
        self._credit += 1
        untried = known = self.variants.get(switch, ())
        while True:
            for variant in untried:
                if journal is not None:
                    journal.amend((self, switch), variant.code)
                yield variant.code
            if not self._may_trace(switch, module, args, kwargs):
                break
            # Dynamo, having given up on a caller's frame, would otherwise go on to compile the tracer.
            add = torch.compiler.disable(self._add_variant) if "torch._dynamo" in sys.modules else self._add_variant
            with _TRACING:
                if self.variants.get(switch, ()) is known:
                    add(switch, MethodCall(module, switch.original, args, kwargs, self.excludes))
                known = self.variants.get(switch, ())
            untried = known[::-1]
        if journal is not None:
            journal.amend((self, switch), None)

    def _title(self, module: nn.Module) -> str:
        return self.name or type(module).__name__

    def _may_trace(self, switch: Switch, module: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        if any(isinstance(value, Proxy) for value in (*args, *kwargs.values())):  # fx is tracing the model
            return False
        if self._credit < _CALLS_PER_TRACE:
            title = self._title(module)
            self.settings.warn_once(f"{title} runs unfused while what its {switch.name} reads keeps changing")
        return self._credit >= _CALLS_PER_TRACE

    def _add_variant(self, switch: Switch, call: MethodCall) -> None:
        self._credit = min(self._credit, _MAX_CREDIT) - _CALLS_PER_TRACE
        switch.users.add(self)
        known = self.variants.get(switch, ())
        variant = self._trace(call, len(known))
        changed = [path for path, value in variant.floats.items() if self._floats.setdefault(path, value) != value]
        self._changing.update(changed)
        if not self._changing.isdisjoint(variant.floats):
            general = self._trace(replace(call, changing=self._changing), len(known))
            if general.outcome == variant.outcome:  # an activation's parameter, for one, has to be a constant
                variant = general
        self.variants[switch] = (*known, variant)[-_MAX_VARIANTS:]

        failure = variant.failure
        if failure and failure.cause is not Cause.ERROR and self.expected and switch in self.switches:
            self.settings.warn_once(f"{self._title(call.module)}.{switch.name} is no longer fused: {failure}")
        on_their_own = {path for path, child in call.module.named_modules() if SITE in vars(child)}  # as adapters are
        for layer in sorted((self.expected & variant.blocked.keys()) - on_their_own):
            self.settings.warn_once(f"{join(self.name, layer)} is no longer fused: {variant.blocked[layer]}")

    def _trace(self, call: MethodCall, known: int) -> Variant:
        """A new variant, beside so many that the method has."""
        if not self.settings.freeze:
            return make_variant(call, freeze=False)
        # A snapshot is for inference: it must not move BatchNorm's statistics.
        for name, child in () if self.encloses else call.module.named_modules(prefix=self.name):
            if child.training and isinstance(child, BATCH_NORMS) and not self.settings.excludes(name):
                _refuse_training(name)
        if known < _MAX_WHOLE_VARIANTS:
            obstacle = next(filter(_is_in_the_way, itertools.islice(call.module.modules(), 1, None)), None)
            if obstacle is None and (whole := make_whole_variant(call)):
                return whole
            if not known:
                self._obstacle = obstacle
        return IDLE if self.encloses else make_variant(call, freeze=True)


def _may_hold_chains(module: nn.Module) -> bool:
    if isinstance(module, (*SCRIPT_MODULES, GraphModule)):
        return False
    is_one_chain = isinstance(module, nn.CrossEntropyLoss | nn.RMSNorm)
    is_pytorchs = type(module).__module__.startswith("torch.nn.") and not is_one_chain
    is_container = isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
    return bool(is_container or module._modules or not is_pytorchs)


def survey(module: nn.Module, site: Site, as_if_eval: bool = False) -> Iterator[tuple[str, Variant]]:
    """Preview `forward`, or else its body, or else the methods that it may call: BERT's MLP is `feed_forward_chunk`."""
    cls = type(module)
    pending = ["forward"] if _may_hold_chains(module) and cls.forward is not nn.Module.forward else []
    for name in pending:
        function = unswitched(declaration(cls, name))
        if not isinstance(function, FunctionType):
            continue
        for method in [name] if body_cell(function) is None else [name, name + BODY]:
            variant = site.preview(module, method, as_if_eval)
            if not variant.failure:
                break
        yield method, variant
        if variant.failure:
            for other in (*_names_in(function), *_activating_methods(module)):
                if other not in pending and not hasattr(nn.Module, other) and _is_method(cls, other):
                    pending.append(other)


def _names_in(function: FunctionType) -> tuple[str, ...]:
    return getattr(inspect.unwrap(function), "__code__", function.__code__).co_names


def _activating_methods(module: nn.Module) -> list[str]:
    """Those that name a child without weights. Routed experts hand themselves to a function that calls such a one."""
    weightless = {name for name, child in module.named_children() if next(child.parameters(), None) is None}
    if not weightless or next(module.parameters(recurse=False), None) is None:
        return []
    methods = {name: declaration(type(module), name) for name in dir(type(module))}
    functions = {name: unswitched(each) for name, each in methods.items() if isinstance(each, FunctionType)}
    return [name for name, function in functions.items() if weightless.intersection(_names_in(function))]


def _is_method(cls: type, name: str) -> bool:
    function = declaration(cls, name)
    return isinstance(function, FunctionType) and len(inspect.signature(function).parameters) > 1


def _names_a_loss(module: nn.Module, method: str) -> bool:
    """A loss often needs an optional argument, which the likeliest call leaves out."""
    names = function_of(type(module), method).__code__.co_names
    return "cross_entropy" in names or any(isinstance(module._modules.get(name), nn.CrossEntropyLoss) for name in names)


def head_sites(model: nn.Module, settings: Settings, prefix: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """The name of each module whose loss `fuse` reaches without a trace, its head's path, and the module."""
    heads = {} if settings.freeze else find_heads(model, guess=not settings.logits and not prefix)
    for name, path in heads.items():
        module = model.get_submodule(name)
        if not settings.excludes(join(prefix, name, path)) and switched_methods(module, defers=not settings.logits):
            yield join(prefix, name), path, module


def rewrite(model: nn.Module, settings: Settings, prefix: str = "") -> bool:
    """Install sites wherever there is a chain, or may be one later. Return whether there is one now."""
    found, ancestors = False, set()  # of the modules that have sites
    heads = list(head_sites(model, settings, prefix))
    deferred = {join(name, path) for name, path, _ in heads if not settings.logits}
    for name, module in reversed(list(model.named_modules(prefix=prefix))):
        if settings.excludes(name) or not _may_hold_chains(module) or {SITE, _MEMBER} & vars(module).keys():
            continue
        if not settings.freeze:  # a child that comes later is no part of a snapshot
            vars(module)[_MEMBER] = name, settings
        # BatchNorm stops a chain only while it trains, and a hook only while it is there.
        surveyed = dict(survey(module, Site(name, settings), as_if_eval=True))
        chosen = {method: variant for method, variant in surveyed.items() if variant.fusions or variant.blocked}
        traceable = {method: variant for method, variant in surveyed.items() if not variant.failure}
        losses = [method for method in traceable if not settings.freeze and _names_a_loss(module, method)]
        chosen |= {method: traceable[method] for method in losses}
        encloses = settings.freeze and not chosen and name in ancestors
        if encloses:
            chosen = traceable
        if not chosen:
            continue
        layers = {layer for variant in chosen.values() for fusion in variant.fusions for layer in fusion.layers}
        blocked = {layer for variant in chosen.values() for layer in variant.blocked}
        blocked |= {layer for layer in layers if join(name, layer) in deferred}
        methods = [(declaring_class(type(module), method), method) for method in chosen]
        vars(module)[SITE] = Site(name, settings, frozenset(layers - blocked), encloses, methods)
        if not has_own_forward(module):  # removing accelerate's hooks leaves the original bound here
            vars(module).pop("forward", None)
        found |= bool(losses) or any(variant.fusions for variant in chosen.values())
        ancestors.update(["", *lineage(name)])
    for _, path, module in heads:
        if HEAD not in vars(module):
            vars(module)[HEAD] = HeadSite(path, settings, switched_methods(module, defers=not settings.logits))
    return found or bool(heads)


def restore(module: nn.Module) -> None:
    """Undo what `rewrite` did to one module."""
    vars(module).pop(_MEMBER, None)
    if (site := vars(module).pop(SITE, None)) is not None:
        for switch in (*site.switches, *site.variants):
            switch.release(site)
    if (head := vars(module).pop(HEAD, None)) is not None:
        for switch in head.switches:
            switch.release(head)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Fuse a child that joins a fused model, as an adapter does. No guard would see one under a refused forward."""
    if is_eager() and child is not None and _MEMBER in vars(parent):
        path, settings = vars(parent)[_MEMBER]
        if _MEMBER not in vars(child):
            rewrite(child, settings, join(path, name))


@functools.cache
def _watch_for_new_children() -> None:
    nn.modules.module.register_module_module_registration_hook(_adopt)
