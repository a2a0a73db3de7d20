"""`explain`: gather a report from the variants of a model's modules, and from a trial run."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor, nn

from fusedact.backends.cpu import target
from fusedact.compat import OBSTACLE
from fusedact.policy.comparison import difference
from fusedact.policy.options import Call, record
from fusedact.rewrite.capture.decorators import BODY
from fusedact.rewrite.capture.marks import HEAD, SITE
from fusedact.rewrite.capture.paths import join, lineage
from fusedact.rewrite.capture.tracer import is_layer
from fusedact.rewrite.install.heads import HeadSite, deferrable_head, switched_methods
from fusedact.rewrite.install.model import check_model, unfuse
from fusedact.rewrite.install.sites import Settings, Site, head_sites, rewrite, survey
from fusedact.rewrite.install.variants import Variant, trace_method
from fusedact.rewrite.patterns.nodes import FUSED_NORMS
from fusedact.rewrite.patterns.step import Step, observer
from fusedact.rewrite.report.diagnosis import Diagnosis
from fusedact.rewrite.report.entries import Fused, Report, Skipped
from fusedact.rewrite.report.reasons import bypassed, left_whole, refused
from fusedact.rewrite.report.trial import trial_outputs

Chains = dict[Step, Fused]
Entry = TypeVar("Entry", Fused, Skipped)

_UNTRACED = "its forward cannot be traced: it"
_NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RNNBase, nn.ParameterDict, nn.ParameterList)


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
              The Dropout `1` lies between it and its relu.
              PyTorch draws the mask, so that seeded runs repeat. The chain is fused in eval mode, or with p=0.
    """
    check_model(model)
    if OBSTACLE is not None:
        return Report([], [Skipped("", OBSTACLE)], applied=False, frozen=False)
    sites = _sites(model)
    settings = next((site.settings for site in sites.values()), Settings())
    chains, rows = _preview(model, settings, is_applied=bool(sites))
    distance, losses = None, _losses(model, settings)
    if args or kwargs:
        previewed = chains.values()
        with contextlib.ExitStack() as undo:
            if not sites:
                undo.callback(unfuse, model)
                rewrite(model, settings)
            chains, calls, distance = _observe(model, args, kwargs)
            losses = _losses_that_ran(losses, calls, chains)
            rows += _idle(model, previewed, chains)
    layers = _layer_names(model)
    fused = _labelled(
        _in_order(dict.fromkeys([*chains.values(), *losses]), model), layers
    )  # each arm of a branch has a copy
    skipped = sorted(_in_order(_standing(rows, chains, layers), model), key=lambda row: not row.has_activation)
    lacks_llvmlite = target.HOST == target.NOT_INSTALLED and any(each.is_cpu for each in model.parameters())
    return Report(fused, skipped, bool(sites), settings.freeze, distance, layers, lacks_llvmlite)


def _layer_names(model: nn.Module) -> tuple[str, ...]:
    """The linear layers and convolutions. A wrapper, such as LoRA's, is not one besides those that it holds."""
    found = {name: module for name, module in model.named_modules() if is_layer(module)}
    # A parametrized layer's original weight lies in a child of its own.
    names = [name for name in found if "parametrizations" not in name.split(".")]
    wrappers = {outer for name in names if name for outer in ["", *lineage(name)][:-1]}
    return tuple(name for name in names if name not in wrappers and not isinstance(found[name], _NO_PRODUCTS))


def _sites(model: nn.Module) -> dict[tuple[nn.Module, str], Site | HeadSite]:
    """By their modules and attributes."""
    return {
        (module, key): vars(module)[key] for module in model.modules() for key in (SITE, HEAD) if key in vars(module)
    }


def _losses(model: nn.Module, settings: Settings) -> list[Fused]:
    """An entry for each head whose loss is fused outside any trace."""
    losses = {}
    for name, path, module in head_sites(model, settings):
        head, is_deferred = join(name, path), not settings.logits and deferrable_head(module, path) is not None
        if is_deferred or switched_methods(module, defers=False):
            losses[head] = Fused(head, (head,), "linear_cross_entropy" if is_deferred else "cross_entropy")
    return list(losses.values())


def _losses_that_ran(losses: list[Fused], calls: list[Call], chains: Chains) -> list[Fused]:
    """With their routes. A model's calls do not say which head they are for, so this shows the first."""
    traced = {chain.pattern for chain in chains.values()}
    call = next((call for call in calls if call.op.endswith("cross_entropy") and call.op not in traced), None)
    return [replace(loss, pattern=call.op, route=call.route, reason=call.reason) for loss in losses if call]


def _entries(name: str, variant: Variant) -> Chains:
    chains = {}
    for fusion in variant.fusions:
        layers = tuple(join(name, layer) for layer in fusion.layers)
        is_norm = fusion.step.op in (*FUSED_NORMS, "rms_norm")
        chains[fusion.step] = Fused(layers[0], layers, fusion.pattern, is_norm=is_norm)
    return chains


def _preview(model: nn.Module, settings: Settings, is_applied: bool) -> tuple[Chains, list[Skipped]]:
    """The chains of each module's likeliest call, and rows for what is in their way. Parents come first."""
    chains: Chains = {}
    rows: list[Skipped] = []
    covered: set[str] = set()  # the modules for which an ancestor has spoken
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in model.named_modules():
        if name in covered:
            continue
        site = vars(module).get(SITE) or Site(name, settings)
        if row := left_whole(name, module, is_excluded=SITE not in vars(module) and settings.excludes(name)):
            rows.append(row)
            covered.update(path for path, _ in module.named_modules(prefix=name))
            continue
        for method, variant in survey(module, site):
            if variant.failure:
                if method.removesuffix(BODY) == "forward":
                    rows.append(refused(name, _UNTRACED, variant.failure, module))
                continue
            rows += Diagnosis(name, trace_method(module, method, excluded=site.excludes), modules).rows()
            if variant.fusions and (row := bypassed(module, method.removesuffix(BODY), is_applied)):
                for step, chain in _entries(name, variant).items():
                    rows.append(replace(row, name=chain.name, has_activation=step.activation is not None))
            else:
                chains |= _entries(name, variant)
                covered.update(join(name, path) for path in variant.inlined)
    return chains, rows


def _standing(rows: list[Skipped], chains: Chains, layers: tuple[str, ...]) -> Iterable[Skipped]:
    """One row for each name, unless a chain contradicts it: another trace may have seen more than the row's did."""
    fused = {name for chain in chains.values() if not chain.is_loss for name in chain.layers}
    activated = {
        name for step, chain in chains.items() if step.activation for name in chain.layers[:-1] or chain.layers
    }
    norms = {chain.name for chain in chains.values() if chain.is_norm}
    with_plain_layers = {outer for name in layers if name not in fused for outer in ["", *lineage(name)]}
    standing: dict[str, Skipped] = {}
    for row in sorted(rows, key=lambda row: row.has_activation):
        is_moot = row.reason.startswith(_UNTRACED) and row.name not in with_plain_layers
        if not is_moot and row.name not in (activated if row.has_activation else norms):
            standing[row.name] = row
    return standing.values()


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

    return [replace(chain, label=label(chain)) for chain in chains]


def _in_order(entries: Iterable[Entry], model: nn.Module) -> list[Entry]:
    order = {name: index for index, (name, _) in enumerate(model.named_modules())}
    return sorted(entries, key=lambda entry: order.get(entry.name, order.get(entry.name.rpartition(".")[0], 0)))


def _observe(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Chains, list[Call], float | None]:
    """The chains that ran on these inputs with their routes, all calls, and the largest difference from unfused."""
    routes: dict[Step, dict[tuple[str, str], None]] = defaultdict(dict)

    def observe(step: Step, call: Callable[[], Tensor]) -> Tensor:
        with record() as calls:
            output = call()
        taken = (calls[0].route, calls[0].reason) if calls else ("unfused", "the fused op does not take these operands")
        routes[step][taken] = None
        return output

    token = observer.set(observe)
    try:
        with record() as all_calls:
            outputs = trial_outputs(model, args, kwargs)
    finally:
        observer.reset(token)
    sites = _sites(model)
    try:
        for module, key in sites:
            del vars(module)[key]
        expected = trial_outputs(model, args, kwargs)
    finally:
        for (module, key), site in sites.items():
            vars(module)[key] = site

    chains: Chains = {}
    for name, variant in _variants(model):
        for step, chain in _entries(name, variant).items():
            if step in routes:
                route, reason = (" / ".join(dict.fromkeys(column)) for column in zip(*routes[step]))
                chains[step] = replace(chain, route=route, reason=reason)
    distances = [difference(outputs[place].cpu(), expected[place].cpu()).element for place in outputs.keys() & expected]
    return chains, all_calls, max(distances, default=None)


def _variants(model: nn.Module) -> Iterator[tuple[str, Variant]]:
    """The variants that real calls have made, with the names of their modules."""
    for name, module in model.named_modules():
        if (site := vars(module).get(SITE)) is not None:
            yield from ((name, variant) for variant in itertools.chain(*site.variants.values()))


def _idle(model: nn.Module, previewed: Iterable[Fused], ran: Chains) -> Iterator[Skipped]:
    """Rows for the chains that the inputs did not reach, and for the methods that real calls could not trace."""
    for name, variant in _variants(model):
        if variant.failure:
            yield refused(name, _UNTRACED, variant.failure, model.get_submodule(name))
    layers = {layer for chain in ran.values() for layer in chain.layers}
    for chain in previewed:
        if chain.name not in layers:
            yield Skipped(chain.name, "its chain did not run on these inputs", has_activation=False)
