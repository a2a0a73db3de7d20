"""The nodes that a trace has recorded so far, and what they mean for the rest of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch.fx import Graph, Node

from fusedact.rewrite.capture.facts import Facts, infer
from fusedact.rewrite.capture.graph import expect, unpack
from fusedact.rewrite.capture.guards import Guards
from fusedact.rewrite.capture.operations import can_be_repeated, spelling
from fusedact.rewrite.capture.refusal import Cause, Source, Untraceable, callers, locate

# "metadata" is a size, a dtype or the like; "value" is any object but None; "optional" may be None too.
Kind = Literal["tensor", "metadata", "value", "optional"]
Target = Callable[..., object] | str
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

MAX_BRANCHES = 16  # paths through one function, and branches on one path: a handful of input checks, and no more
MAX_NODES = 10_000  # on one path; a whole ResNet-152 has under 2,000
UNKNOWN_TEXT = "\N{REPLACEMENT CHARACTER}"  # what a stand-in becomes in a string
_CHANGES_RANK = {"squeeze_", "unsqueeze_", "resize_", "resize_as_", "as_strided_", "set_"}


@dataclass
class Past:
    """What has happened on the path that is being traced."""

    opaque_calls: int = 0
    side_effects: bool = False
    ranks_changed: bool = False  # in place, so that any tensor's facts may be stale
    formatted: int = 0  # stand-ins that went into strings, which are fit only for an error that is not raised
    blind_test: Source | None = None  # a test for None of a symbol whose real value may be None
    unseen_test: Source | None = None  # one in the present function whose subject is no plain variable
    inlined: frozenset[str] = frozenset()  # the paths of the children that were traced through
    computed: Mapping[tuple[int, str], Node] = field(default_factory=dict)  # weights, by module's id and name
    exposed: frozenset[int] = frozenset()  # the ids of the modules that an opaque call was given
    assigned: frozenset[str] = frozenset()  # the names of the attributes that an opaque call may have assigned to
    confirmations: tuple[tuple[int, str, str], ...] = ()  # see `Recorder.confirm`
    watched: Mapping[int, str] = field(default_factory=dict)  # a hook that has run within a module's forward, by id


@dataclass
class Choices:
    """The way through one function's branches: as given at first, and then to the false side."""

    given: list[bool]
    checks: list[Node] = field(default_factory=list)  # one `expect` for each branch so far
    untried: list[list[bool]] = field(default_factory=list)


class Recorder:
    def __init__(self) -> None:
        self.guards = Guards()
        self.nodes: list[Node] = []
        self.past = Past()
        self.choices = Choices([])
        self.scope: tuple[str, ...] = ()  # the paths of the children being traced through, outermost first
        self.lacked_a_rank = False
        self._scratch = Graph()  # a node must have a graph; the paths that are kept are copied into others

    def add(self, op: str, target: Target, args: Args = (), kwargs: Mapping[str, Any] | None = None) -> Node:
        if len(self.nodes) == MAX_NODES:
            raise Untraceable(Cause.LENGTH, "loops too long to be traced")
        node = Node(self._scratch, "n", op, target, args, dict(kwargs or {}))
        source = locate(callers(sys._getframe()))
        node.meta.update(scope=self.scope, source=source, opaque_calls=self.past.opaque_calls)
        self.nodes.append(node)
        return node

    def call(self, target: Target, args: Args, kwargs: Mapping[str, Any], kind: Kind) -> Node:
        """Add a call of a function, or of the method that `target` names."""
        node = self.add("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
        node.meta.update(metadata=kind == "metadata", optional=kind == "optional")
        if kind != "metadata":
            self.past.side_effects |= target is not unpack and not can_be_repeated(node)
            self.past.ranks_changed |= spelling(node) in _CHANGES_RANK or "out" in kwargs
        if kind in ("tensor", "value") and (facts := infer(node, self.facts_of, self.guards)):
            node.meta["facts"] = facts
        return node

    def facts_of(self, node: Node) -> Facts:
        """What is still known of the node. An opaque call may have reshaped, in place, any tensor from before it."""
        holds = node.meta["opaque_calls"] == self.past.opaque_calls and not self.past.ranks_changed
        return (holds and node.meta.get("facts")) or Facts(self.guards)

    def check(self, condition: Node, expected: bool) -> Node:
        node = self.call(expect, (condition, expected), {}, "metadata")
        node.meta.update(reads=None, after_side_effects=self.past.side_effects)
        return node

    def branch(self, condition: Node) -> bool:
        choices = self.choices
        made = [bool(check.args[1]) for check in choices.checks]
        if len(made) == MAX_BRANCHES:
            raise Untraceable(Cause.BRANCH, "loops on a value that is known only at run time")
        if len(made) == len(choices.given):
            choices.given.append(False)
            choices.untried.append([*made, True])
        choices.checks.append(self.check(condition, choices.given[len(made)]))
        return choices.given[len(made)]

    def confirm(self, condition: str, path: str) -> None:
        """Check again after the last opaque call what a guard has found of `path`, lest `assigned` has missed it."""
        self.past.confirmations += ((self.past.opaque_calls, condition, path),)

    def unknown_text(self) -> str:
        self.past.formatted += 1
        return UNKNOWN_TEXT

    def mark(self) -> tuple[int, Past]:
        return len(self.nodes), replace(self.past)

    def rewind(self, mark: tuple[int, Past]) -> None:
        count, past = mark
        del self.nodes[count:]
        self.past = replace(past)
