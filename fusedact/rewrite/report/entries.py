"""A report's entries, and how it prints."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_WIDTH = 100  # of a reason. Names are never wrapped
_NUMBER = re.compile(r"(\d+)")


@dataclass(frozen=True)
class Fused:
    """One chain. `route` and `reason` are known only where `explain` was given inputs."""

    name: str  # of its first layer
    layers: tuple[str, ...]
    pattern: str
    route: str | None = None
    reason: str | None = None
    label: str = field(default="", compare=False)  # a short name for all its layers, such as their module's
    is_norm: bool = field(default=False, compare=False)  # it starts at a norm, which `layers` then names

    @property
    def is_loss(self) -> bool:
        """It is the loss alone. Its `layers` only say where: they name the head, or the module that computes it."""
        return self.pattern == "cross_entropy"


@dataclass(frozen=True)
class Skipped:
    """A layer that is not fused with what follows it, or a module that could not be looked into."""

    name: str
    reason: str
    advice: str = field(default="", compare=False)
    has_activation: bool = field(default=True, compare=False)  # an activation is known to follow it unfused


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` returns. It prints as a summary, in which repeated layers share a row.

    Attributes:
        fused: One entry for each chain, in the model's order. Each has the `name` of its first layer, the names of all
            its `layers`, and a `pattern`. Given inputs, it also has the `route` that it took and the `reason`.
        skipped: The `name`, the `reason` and some `advice` for each layer or module that was left alone for a cause.
            Those that are known to leave an activation unfused come first, and have `has_activation`.
        applied: False where the model is not fused, and the report says what `fuse` would do.
        frozen: Whether the model was fused with `freeze=True`.
        difference: Given inputs, the largest absolute difference from the unfused model's output. It is None if
            the output holds no tensor to compare.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU())
        >>> report = fusedact.explain(model, torch.randn(4, 8))
        >>> [(chain.layers, chain.pattern) for chain in report.fused]
        [(('0', '2'), 'mlp[relu]')]
        >>> [(entry.name, entry.reason) for entry in report.skipped]
        [('2', 'the LayerNorm `3` lies between it and its relu')]
        >>> report.applied, report.difference < 1e-5
        (False, True)
    """

    fused: list[Fused]
    skipped: list[Skipped]
    applied: bool
    frozen: bool
    difference: float | None = None
    layers: tuple[str, ...] = field(default=(), compare=False)  # all of the model's, fused or not
    lacks_llvmlite: bool = field(default=False, compare=False, repr=False)  # and it runs on a CPU

    def __repr__(self) -> str:
        major = [_Row(row.name, f"{row.reason}\n{row.advice}") for row in self.skipped if row.has_activation]
        minor = [_Row(row.name, f"{row.reason}\n{row.advice}") for row in self.skipped if not row.has_activation]
        declined = [_Row(chain.label, chain.reason or "") for chain in self.fused if chain.route == "unfused"]
        sections = {
            "Fused" if self.applied else "Would be fused": _table(self.fused),
            "Skipped, with an activation left unfused": _paragraphs(major),
            "Ran as plain PyTorch on these inputs": _paragraphs(declined),
            "Left alone": _paragraphs(minor),
        }
        blocks = ["\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join(["\n".join(self._summary()), *blocks])

    def _summary(self) -> Iterator[str]:
        fused = {layer for chain in self.fused if not (chain.is_norm or chain.is_loss) for layer in chain.layers}
        norms = {chain.name for chain in self.fused if chain.is_norm}
        covered = f"{len(fused)} of {_count(len(fused.union(self.layers)), 'layer')}"
        covered += f" and {_count(len(norms), 'norm')}" if norms else ""
        skipped = sum(entry.has_activation for entry in self.skipped)
        fuses, skips = ("Fused", "Skipped") if self.applied else ("Would fuse", "Would skip")
        left = f" {skips} {_count(skipped, 'layer')} with an activation." if skipped else ""
        yield f"{fuses} {_count(len(self.fused), 'chain')}, with {covered}.{left}"
        if declined := sum(chain.route == "unfused" for chain in self.fused):
            yield f"On these inputs, {_count(declined, 'chain')} ran as plain PyTorch."
        if self.lacks_llvmlite and self.fused:
            yield "On a CPU, `pip install llvmlite` would add kernels for norms, gating and depthwise convolutions."
        if self.frozen:
            yield "Frozen: a snapshot of the weights, for inference only."
        if self.difference is not None:
            yield f"Largest difference from the unfused output: {self.difference:.3g}"


class _Row(NamedTuple):
    name: str
    text: str
    repeats: int = 1


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _merge(rows: Iterable[_Row]) -> list[_Row]:
    """One row for those that have the same text, and names that differ only in their numbers, or in one part."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in rows:
        groups[_NUMBER.sub("0", row.name), row.text].append(row.name)
    merged: list[_Row] = []
    for (_, text), names in groups.items():
        merged.append(_Row(_wildcard(names) or "(model)", text, len(names)))
        for index, earlier in enumerate(merged[:-1]):
            if earlier.text == text and (both := _braces(earlier.name, merged[-1].name)):
                merged[index] = _Row(both, text, earlier.repeats + merged.pop().repeats)
                break
    return merged


def _braces(first: str, second: str) -> str | None:
    """`attention.{query,key}` for two names that differ in one part, which is not their only one."""
    columns = list(itertools.zip_longest(first.split("."), second.split(".")))
    differing = [(a, b) for a, b in columns if a != b]
    if len(columns) == 1 or len(differing) != 1 or None in differing[0] or "{" in second:
        return None
    return ".".join(a if a == b else f"{{{a.strip('{}')},{b}}}" for a, b in columns)


def _wildcard(names: Sequence[str]) -> str:
    """`layers.*.fc1` for `layers.0.fc1` and `layers.1.fc1`."""
    columns = zip(*map(_NUMBER.split, names))
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _table(chains: Sequence[Fused]) -> list[str]:
    width = max((len(chain.pattern) for chain in chains), default=0)
    rows = _merge(_Row(chain.label, f"{chain.pattern:{width}}  {chain.route or ''}".rstrip()) for chain in chains)
    names, counts = max((len(row.name) for row in rows), default=0), len(str(len(chains)))
    return [f"  {row.name:{names}}  x{row.repeats:<{counts}}  {row.text}" for row in rows]


def _paragraphs(rows: Iterable[_Row]) -> list[str]:
    """The names that share a reason, and under them that reason. What repeats most comes first."""
    groups: dict[str, list[_Row]] = defaultdict(list)
    for row in _merge(rows):
        groups[row.text].append(row)
    lines = []
    for text, group in sorted(groups.items(), key=lambda item: -sum(row.repeats for row in item[1])):
        lines += [f"  {row.name}  x{row.repeats}" for row in group]
        for sentence in filter(None, text.split("\n")):
            whole = f"{sentence[0].upper()}{sentence[1:]}{'' if sentence.endswith('.') else '.'}"
            wrapped = textwrap.wrap(whole, _WIDTH, break_long_words=False, break_on_hyphens=False)
            lines += [f"      {line}" for line in wrapped]
    return lines
