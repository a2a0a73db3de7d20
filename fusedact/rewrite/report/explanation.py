"""`explain`: gather a report from the plans of a model's modules, and from a trial run."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor, nn

from fusedact.compat import MODULES_OBSTACLE
from fusedact.policy.options import record
from fusedact.rewrite.capture.classes import exactly_tested
from fusedact.rewrite.capture.decorators import BODY
from fusedact.rewrite.capture.marks import SITE
from fusedact.rewrite.capture.paths import join, lineage
from fusedact.rewrite.capture.refusal import Refusal
from fusedact.rewrite.install.model import check_model, rewrite, survey, unfuse
from fusedact.rewrite.install.plans import MethodPlan
from fusedact.rewrite.install.sites import Settings, Site
from fusedact.rewrite.patterns.nodes import FUSED_NORMS
from fusedact.rewrite.patterns.step import Step, observer
from fusedact.rewrite.report import reasons
from fusedact.rewrite.report.diagnosis import Diagnosis
from fusedact.rewrite.report.entries import Fused, Report, Skipped
from fusedact.rewrite.report.signs import layer_names
from fusedact.rewrite.report.trial import largest_difference, trial_outputs

Chains = dict[Step, Fused]
Entry = TypeVar("Entry", Fused, Skipped)


def explain(model: nn.Module, /, *args: object, **kwargs: object) -> Report:
    """Say which chains of a model run fused, which layers do not, why, and what to do about it.

    It describes the model in its present mode, training or eval. Of a model that is not fused, it says what `fuse`
    would do. The inputs, the random number generators, and the model's attributes and buffers are left as they were.
    A parameter that the forward itself edits, as an embedding with `max_norm` does, stays edited.

    Args:
        model: Any module, fused or not.
        *args: Optional inputs for the model. Given any, `explain` calls the model twice, fused and unfused. It then
            reports the route that each chain took, and the difference between the outputs. Routes depend on autocast
            and on whether gradients are enabled, so call it as you call the model.
        **kwargs: The model's keyword inputs.

    Returns:
        A `Report`, which prints as a summary.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`. An error that the model raises for the inputs passes through.

    Example:
        >>> from torch import nn
        >>> def block():
        ...     return nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 8), nn.GELU())
        >>> fusedact.explain(fusedact.fuse(nn.Sequential(block(), block())))  # doctest: +NORMALIZE_WHITESPACE
        Fused 2 chains, with 2 of 4 layers. Skipped 2 layers with an activation.
        <BLANKLINE>
        Fused:
          *.3  x2  linear + gelu
        <BLANKLINE>
        Skipped, with an activation left unfused:
          *.0  x2
              The Dropout `1` lies between it and its activation.
              PyTorch draws the mask, so that seeded runs repeat. The chain is fused in eval mode, or with p=0.
    """
    check_model(model)
    if MODULES_OBSTACLE is not None:
        return Report([], [Skipped("", MODULES_OBSTACLE)], applied=False, frozen=False)
    sites = _sites(model)
    settings = next((site.settings for site in sites.values()), Settings())
    diagnosis, difference = Diagnosis(model, settings), None
    chains = _inspect(model, settings, diagnosis, is_applied=bool(sites))
    if args or kwargs:
        with contextlib.ExitStack() as undo:
            if not sites:
                undo.callback(unfuse, model)
                rewrite(model, settings)
            chains, difference = _observe(model, chains, diagnosis, args, kwargs)
    layers = tuple(layer_names(model))
    fused = _labelled(_in_order(dict.fromkeys(chains.values()), model), layers)  # each arm of a branch has a copy
    skipped = sorted(_in_order(_still_true(diagnosis, chains), model), key=lambda row: not row.has_activation)
    return Report(fused, skipped, bool(sites), settings.freeze, difference, layers)


def _sites(model: nn.Module) -> dict[nn.Module, Site]:
    return {module: vars(module)[SITE] for module in model.modules() if SITE in vars(module)}


def _entries(name: str, plan: MethodPlan) -> Chains:
    chains = {}
    for fusion in plan.fusions:
        layers, is_norm = (
            tuple(join(name, layer) for layer in fusion.layers),
            fusion.step.op in (*FUSED_NORMS, "rms_norm"),
        )
        chains[fusion.step] = Fused(layers[0], layers, fusion.pattern, is_norm=is_norm)
    return chains


def _inspect(model: nn.Module, settings: Settings, diagnosis: Diagnosis, is_applied: bool) -> Chains:
    """Parents come first, so that a child's own account of its layers has the last word."""
    chains: Chains = {}
    covered: set[str] = set()  # the modules for which an ancestor has spoken
    tested = exactly_tested(model)
    for name, module in model.named_modules():
        site = vars(module).get(SITE)
        if name in covered:
            continue
        if reason := reasons.left_whole(module, is_excluded=site is None and settings.excludes(name)):
            diagnosis.add_whole(name, reason)
            covered.update(path for path, child in module.named_modules(prefix=name) if SITE not in vars(child))
            continue
        for method, plan in survey(module, site or Site(name, settings)):
            if plan.failure:
                if method.removesuffix(BODY) == "forward":
                    diagnosis.add_untraceable(name, plan.failure)
                continue
            diagnosis.examine(name, method)
            if plan.fusions and (reason := reasons.bypassed(module, method.removesuffix(BODY), is_applied, tested)):
                for step, chain in _entries(name, plan).items():
                    diagnosis.add(chain.name, reason, has_activation=step.activation is not None)
            else:
                chains |= _entries(name, plan)
                covered.update(join(name, path) for path in plan.inlined)
    return chains


def _still_true(diagnosis: Diagnosis, chains: Chains) -> list[Skipped]:
    """A plan for real inputs, or a parent's, may fuse an activation that a module's own preview could not."""
    activated = {
        name for step, chain in chains.items() if step.activation for name in chain.layers[:-1] or chain.layers
    }
    norms = {chain.name for chain in chains.values() if chain.is_norm}
    return [row for row in diagnosis.rows.values() if row.name not in (activated if row.has_activation else norms)]


def _labelled(chains: list[Fused], layers: tuple[str, ...]) -> list[Fused]:
    """Label a chain with the name of the module that holds just its layers, or else as `block.{fc1,fc2}`."""
    held = Counter(ancestor for layer in layers for ancestor in lineage(layer))

    def label(chain: Fused) -> str:
        if len(chain.layers) == 1:
            return chain.name
        shared = set.intersection(*(set(lineage(layer)) for layer in chain.layers))
        parent = max(shared, key=len, default="")
        if parent and held[parent] <= len(chain.layers):
            return parent
        return join(parent, "{" + ",".join(layer[len(parent) :].lstrip(".") for layer in chain.layers) + "}")

    return [dataclasses.replace(chain, label=label(chain)) for chain in chains]


def _in_order(entries: Iterable[Entry], model: nn.Module) -> list[Entry]:
    order = {name: index for index, (name, _) in enumerate(model.named_modules())}
    return sorted(entries, key=lambda entry: order.get(entry.name, order.get(entry.name.rpartition(".")[0], 0)))


def _observe(
    model: nn.Module, previewed: Chains, diagnosis: Diagnosis, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Chains, float | None]:
    """The chains that ran on these inputs, with their routes, and the largest difference from the unfused model."""
    routes: dict[Step, dict[tuple[str, str], None]] = defaultdict(dict)

    def observe(step: Step, call: Callable[[], Tensor]) -> Tensor:
        with record() as calls:
            output = call()
        taken = (calls[0].route, calls[0].reason) if calls else ("unfused", "the fused op does not take these operands")
        routes[step][taken] = None
        return output

    token = observer.set(observe)
    try:
        outputs = trial_outputs(model, args, kwargs)
    finally:
        observer.reset(token)
    sites = _sites(model)
    try:
        for module in sites:
            del vars(module)[SITE]
        expected = trial_outputs(model, args, kwargs)
    finally:
        for module, site in sites.items():
            vars(module)[SITE] = site

    chains: Chains = {}
    failures: dict[str, Refusal] = {}  # by module
    for name, module in model.named_modules():
        for plan in itertools.chain(*sites[module].plans.values()) if module in sites else ():
            failures |= {name: plan.failure} if plan.failure else {}
            for step, chain in _entries(name, plan).items():
                if step in routes:
                    route, reason = (" / ".join(dict.fromkeys(column)) for column in zip(*routes[step]))
                    chains[step] = dataclasses.replace(chain, route=route, reason=reason)
    ran = {layer for chain in chains.values() for layer in chain.layers}
    for step, chain in previewed.items():
        if chain.name not in ran:
            failure = next((failures[name] for name in reversed(["", *lineage(chain.name)]) if name in failures), None)
            diagnosis.add(chain.name, reasons.idle(failure), has_activation=step.activation is not None)
    return chains, max(map(largest_difference, outputs, expected), default=None)
