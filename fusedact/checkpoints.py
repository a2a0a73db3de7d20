"""What was decided in a checkpoint's forward, so that its recomputation can decide the same.

A recomputation must save the very tensors that the forward saved, whatever hooks or options have changed in between.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from fusedact import compat
from fusedact.ops.base import Op

Choice = TypeVar("Choice")


class Journal:
    """The decisions of one pass through a checkpointed region. Each decider has its own, in the order of its calls."""

    def __init__(self, forward: Journal | None = None) -> None:
        self.is_recomputation = forward is not None
        self.entries_of: dict[Hashable, deque[Any]] = defaultdict(deque)
        if forward is not None:  # a copy, since each backward pass recomputes anew
            self.entries_of.update((decider, entries.copy()) for decider, entries in forward.entries_of.items())

    def write(self, decider: Hashable, decision: object) -> None:
        self.entries_of[decider].append(decision)

    def amend(self, decider: Hashable, decision: object) -> None:
        """Replace the decision that was written last."""
        self.entries_of[decider][-1] = decision

    def read(self, decider: Hashable) -> Any:
        """In a recomputation, the forward's decision for this call, or None if it made none."""
        entries = self.entries_of[decider]
        return entries.popleft() if entries else None


_BY_PASS: WeakKeyDictionary[object, Journal] = WeakKeyDictionary()  # each pass has a pack hook of its own
_BY_CHECKPOINT: WeakKeyDictionary[object, Journal] = WeakKeyDictionary()  # those of the forwards


def current_journal() -> Journal | None:
    """The journal of the innermost non-reentrant checkpoint, if one is running. A reentrant one needs none."""
    hook = compat.checkpoint_hook()
    if hook is None:
        return None
    if hook not in _BY_PASS:
        checkpoint, is_recomputation = compat.checkpoint_of(hook)
        if checkpoint is None:
            return None
        forward = _BY_CHECKPOINT.setdefault(checkpoint, Journal())
        _BY_PASS[hook] = Journal(forward) if is_recomputation else forward
    return _BY_PASS[hook]


def as_in_forward(decider: Hashable, choose: Callable[..., Choice], *arguments: object) -> Choice:
    """`choose(*arguments)`, or in a recomputation what that gave in the forward."""
    journal = current_journal()
    if journal is None:
        return choose(*arguments)
    if journal.is_recomputation and journal.entries_of[decider]:
        return journal.read(decider)
    choice = choose(*arguments)
    if not journal.is_recomputation:
        journal.write(decider, choice)
    return choice


def safe_from_edits(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """The operands, but in a recomputation with a copy of each borrowed one that the forward went on to overwrite.

    A checkpoint does not check the versions of what it recomputes, so backward would read the new values unawares.
    """
    if (journal := current_journal()) is None or compat.may_be_transformed():
        return operands
    decider = op, "edits"
    if not journal.is_recomputation:
        borrowed = [(name, each) for name, each in op.named(operands).items() if name in op.borrowed]
        journal.write(decider, {name: compat.watch_for_edits(each) for name, each in borrowed if counts_edits(each)})
        return operands
    edited = [name for name, was_edited in (journal.read(decider) or {}).items() if was_edited()]
    return [each.clone() if name in edited else each for name, each in zip(op.operands, operands)]


def counts_edits(operand: object) -> bool:
    """Whether it counts its edits, and is no Parameter. A recomputation cannot get the old values of one back."""
    return type(operand) is Tensor and compat.is_plain(operand) and not operand.is_inference()
