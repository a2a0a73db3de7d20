"""Consecutive frozen steps as one call, which checks once and then goes from kernel to kernel.

A kernel leaves the caches cold. A step's own checks then take longer than a small layer's arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.fx import Graph, Node

from fusedact.backends.vendor import onednn
from fusedact.compat import PLAIN_TYPES, is_any_autocast_enabled
from fusedact.policy import frozen as policy
from fusedact.policy.options import STATE
from fusedact.rewrite.freeze.frozen import FrozenStep, is_capturing, layouts_of, must_skip_snapshots, settings
from fusedact.rewrite.freeze.plans import FrozenPlan, Function
from fusedact.rewrite.freeze.watch import Memo, Watch
from fusedact.rewrite.patterns.nodes import reads
from fusedact.rewrite.patterns.steps import observer

_ARE_PLAIN = frozenset(PLAIN_TYPES).issuperset

Slots = list[Any]  # a stretch's arguments, and then each step's result


class _Member(NamedTuple):
    step: FrozenStep
    arguments: tuple[int, ...]  # slots: the input, and the step's other values
    result: int
    dead: tuple[int, ...]  # the results that no later member reads

    def slots(self, positions: Sequence[int]) -> list[int]:
        return [self.arguments[position] for position in positions]


class _Schedule(NamedTuple):
    """How to run for one layout of the inputs, for as long as the weights stay as they are."""

    run: Callable[[Slots], Tensor]
    copied: Sequence[int] = ()  # the slots that snapshots stand in for
    watch: Watch = Watch.joined([])
    read: Sequence[int] = ()  # the other weights, whose layouts decide those of the results
    layouts: Hashable = ()

    def is_current(self, slots: Slots) -> bool:
        copied = list(map(slots.__getitem__, self.copied))
        is_same = _ARE_PLAIN(map(type, copied)) and self.watch.is_current(copied)
        return is_same and layouts_of(map(slots.__getitem__, self.read)) == self.layouts


class Stretch:
    """Only the last step's result is used outside."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self._members = members
        variables = {slot for member in members for slot in member.slots(member.step.variables)}
        self._inputs = sorted(slot for slot in variables if slot < members[0].result)
        self._schedules: Memo[_Schedule] = Memo()

    def __call__(self, *arguments: object) -> Tensor:
        return self._run([*arguments, *[None] * len(self._members)])

    def _run(self, slots: Slots) -> Tensor:
        if is_grad_enabled() or STATE.logs or observer.get() or must_skip_snapshots() or is_any_autocast_enabled():
            return self._step_by_step(slots)
        if is_capturing() or (layouts := layouts_of([slots[slot] for slot in self._inputs])) is None:
            return self._step_by_step(slots)
        key = layouts, settings()
        if (schedule := self._schedules.entries.get(key)) is not None:
            if schedule.is_current(slots):
                return schedule.run(slots)
            del schedule  # so that the old snapshots are freed before the new ones are made
            self._schedules.clear()
        if sliced := self._slicing(slots):
            self._schedules.remember(key, _Schedule(sliced), ())
            return sliced(slots)
        plans: list[FrozenPlan | None] = []
        output = self._step_by_step(slots, plans)
        if (schedule := self._schedule(plans, slots)) is not None:
            self._schedules.remember(key, schedule, schedule.watch.marks)
        return output

    def _step_by_step(self, slots: Slots, plans: list[FrozenPlan | None] | None = None) -> Tensor:
        """Each step makes its own checks. What they come down to is added to `plans`."""
        for step, arguments, result, dead in self._members:
            slots[result] = step(*[slots[slot] for slot in arguments])
            if plans is not None:
                plans.append(step.whole_plan([slots[slot] for slot in arguments]))
            for slot in dead:
                slots[slot] = None
        return slots[result]

    def _schedule(self, plans: Sequence[FrozenPlan | None], slots: Slots) -> _Schedule | None:
        """From kernel to kernel. A step without a plan of its whole work is called as it is."""
        program, copied, watches, read = [], [], [], []
        bounds: dict[int, float] = {}
        for member, plan in zip(self._members, plans):
            if plan and plan.snapshot:
                copied += member.slots(member.step.held)
                watches.append(plan.snapshot.watch)
            else:
                read += member.slots(member.step.held)
            run = plan.run if plan and plan.run else member.step
            sources = member.slots(plan.sources or ()) if plan else member.arguments
            checked, run_finite = _rule_out_nan(plan, sources, member.result, bounds)
            program.append((checked, run_finite or run, run, sources, member.result, member.dead))
        if (layouts := layouts_of(slots[slot] for slot in read)) is None:
            return None

        def kernel_by_kernel(slots: Slots) -> Tensor:
            get, is_bounded = slots.__getitem__, True
            for checked, run_finite, run, sources, result, dead in program:
                if checked and is_bounded:
                    is_bounded = all(map(onednn.is_bounded, map(get, checked)))
                slots[result] = (run_finite if is_bounded else run)(*map(get, sources))
                for slot in dead:
                    slots[slot] = None
            return slots[result]

        return _Schedule(kernel_by_kernel, copied, Watch.joined(watches), read, layouts)

    def _slicing(self, slots: Slots) -> Callable[[Slots], Tensor] | None:
        """Takes a few images at a time through the convolutions whose results would be too large."""
        members, (source, *others) = self._members, self._inputs
        images = slots[source]
        if others or not images.is_cpu or not all(member.step.is_per_image for member in members):
            return None
        shapes = {source: images.shape}
        try:
            for step, (input, weight, *_), result, _ in members:
                shapes[result] = step.layer.product_shape(shapes[input], slots[weight].shape)
        except (TypeError, ValueError):  # left to PyTorch's own message
            return None
        sizes = [math.prod(shapes[member.result]) * images.element_size() for member in members]
        large = [index for index, size in enumerate(sizes[:-1]) if size > policy.LARGEST_REUSED_BYTES]
        is_batch = all(len(shapes[member.result]) == member.step.layer.spatial_dims + 2 for member in members)
        if not large or not is_batch or len(images) == 1:
            return None
        end = next(end for end in _cuts(members) if end > large[-1] + 1)
        fitting = max(1, len(images) * policy.LARGEST_REUSED_BYTES // max(sizes[: end - 1]))
        count, head, tail = math.ceil(len(images) / fitting), members[:end], members[end:]
        first, rest = Stretch(head), Stretch(tail) if tail else None

        def run(slots: Slots) -> Tensor:
            parts = slots[source].chunk(count)
            output = torch.cat([first._run([*slots[:source], part, *slots[source + 1 :]]) for part in parts])
            if rest is None:
                return output
            slots[head[-1].result] = output
            del output
            return rest._run(slots)

        return run


def _rule_out_nan(
    plan: FrozenPlan | None, sources: Sequence[int], result: int, bounds: dict[int, float]
) -> tuple[list[int], Function | None]:
    """The slots that must be checked for a plan to run without its own check for NaN, and the function that does.

    A check costs a pass over a tensor. So `bounds` follows how large each slot's values can be, given the weights and
    the checks so far, and one check serves many layers.
    """
    if plan is None or plan.packed is None:
        return [], None
    growth, checked, run_finite = plan.packed.growth, [], plan.packed.run_finite
    known = [bounds.get(slot, math.inf) for slot in sources]
    if run_finite and growth.of_sums(*known) == math.inf:
        checked = [slot for slot, bound in zip(sources, known) if bound > onednn.BOUND]
        known = [min(bound, onednn.BOUND) for bound in known]
        bounds.update(zip(sources, known))
    bounds[result] = growth.of_result(*known)
    return checked, run_finite


def _cuts(members: Sequence[_Member]) -> Iterator[int]:
    """The numbers of members after which only the latest result is still needed."""
    live: set[int] = set()
    for count, member in enumerate(members, 1):
        live = live.difference(member.dead) | {member.result}
        if len(live) == 1:
            yield count


def join_stretches(graph: Graph) -> None:
    """Replace the graph's frozen steps with stretches that are as long as possible."""
    for nodes in list(_neighbours(graph)):
        _hoist_rank_checks(nodes)
        while nodes:
            length = _longest_stretch(nodes)
            _join(nodes[:length])
            del nodes[:length]


def _neighbours(graph: Graph) -> Iterator[list[Node]]:
    """Frozen steps with nothing between them that does any work."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.target, FrozenStep):
            nodes.append(node)
        elif not (node.op == "get_attr" or node.meta.get("metadata") or reads(node)):
            yield nodes
            nodes = []


def _hoist_rank_checks(nodes: list[Node]) -> None:
    """Each BatchNorm asks for its input's rank, which a convolution leaves as it was."""
    origins: dict[Node, Node] = {}
    for node in nodes[:-1]:
        step = cast(FrozenStep, node.target)
        variables = cast(list[Node], [node.args[position] for position in step.variables])
        sources = {origins.get(source, source) for source in variables}
        if step.is_per_image and len(sources) == 1:
            origins[node] = origin = sources.pop()
            for user in [user for user in node.users if reads(user) == "rank" and user < nodes[-1]]:
                user.replace_input_with(node, origin)


def _longest_stretch(nodes: list[Node]) -> int:
    length, readers = 1, set[Node]()
    for count, node in enumerate(nodes, 1):
        readers.discard(node)
        length = length if readers else count
        readers.update(node.users or [node])
    return length


def _join(nodes: list[Node]) -> None:
    inside = set(nodes)
    arguments = list(dict.fromkeys(source for node in nodes for source in node.args if source not in inside))
    slots = {source: slot for slot, source in enumerate([*arguments, *nodes])}
    members = []
    for node in nodes:
        dead = [slots[source] for source in node.all_input_nodes if source in inside and max(source.users) is node]
        step = cast(FrozenStep, node.target)
        members.append(_Member(step, tuple(slots[source] for source in node.args), slots[node], tuple(dead)))
    nodes[-1].target, nodes[-1].args = Stretch(members), tuple(arguments)
    for node in reversed(nodes[:-1]):
        node.graph.erase_node(node)
