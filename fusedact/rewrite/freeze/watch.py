"""Notice that tensors have changed since a copy was made of them.

A tensor's version does not show that: edits through `.data`, fused optimizers and BatchNorm's own updates leave it as
it was. So we mark the tensor's storage as copy-on-write. PyTorch removes the mark as soon as anything asks to write
there, and since nothing else shares the storage, it copies nothing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

from fusedact import compat

MAX_LAYOUTS = 256  # that a memo holds

Entry = TypeVar("Entry")
Position = tuple[int, int, int]  # a thread, its innermost frame, and the instruction at which that stands

_IDLE = {("threading", "wait"), ("selectors", "select"), ("concurrent.futures.thread", "_worker")}  # functions
_lock = threading.RLock()  # a finalizer can run while its own thread holds the lock
_shape, _token = attrgetter("shape"), attrgetter("fusedact_mark")


class Memo(Generic[Entry]):
    """What was prepared from weights, for each layout of an input. It empties itself when such a weight is freed."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}

    def remember(self, key: Hashable, entry: Entry, marks: Sequence[Mark]) -> None:
        with _lock:
            for mark in marks:
                mark.memos.add(self)
            self.entries[key] = entry
            if len(self.entries) > MAX_LAYOUTS:
                del self.entries[next(iter(self.entries))]

    def clear(self) -> None:
        with _lock:
            self.entries = {}


class Mark:
    """Shared by the watches of a storage from one write to the next. Neither it nor the storage keeps the other."""

    def __init__(self, storage: UntypedStorage, mapping: UntypedStorage | None) -> None:
        self.memos: weakref.WeakSet[Memo] = weakref.WeakSet()
        self.storage = weakref.ref(storage, partial(_clear, self.memos))
        vars(storage)["fusedact_mark"] = token = weakref.ref(self)
        weakref.finalize(self, _unmark, weakref.ref(storage), token).atexit = False
        # A write that began before the mark will not remove it. Only these threads can be in the middle of one.
        self.writers = _busy_threads()
        self.mapping = mapping if self.writers else None  # that the storage has left, and they may still be using


def _unmark(reference: weakref.ref[UntypedStorage], token: object) -> None:
    """Leave the storage as we found it, unless a later mark has taken it over."""
    with _lock:
        if (storage := reference()) is not None and vars(storage).get("fusedact_mark") is token:
            del vars(storage)["fusedact_mark"]
            storage.data_ptr()  # counts as asking to write


def _clear(memos: weakref.WeakSet[Memo], _: object) -> None:
    with _lock:
        for memo in list(memos):
            memo.clear()


class Watch(NamedTuple):
    """What some tensors were at one time."""

    marks: list[Mark]
    views: tuple[list[object], ...]
    writers: frozenset[Position]

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> Watch | None:
        """None if a write to one of them could go unnoticed. Make it before the copies."""
        marks = []
        for tensor in tensors:
            if (mark := _mark(tensor)) is None:
                return None
            marks.append(mark)
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.synchronize(device)  # another stream may still be writing
        return Watch(marks, _views(tensors), frozenset().union(*[mark.writers for mark in marks]))

    @staticmethod
    def joined(watches: Sequence[Watch]) -> Watch:
        """One watch for the tensors of several, in order."""
        joined = Watch([], _views([]), frozenset().union(*[watch.writers for watch in watches]))
        for watch in watches:
            joined.marks.extend(watch.marks)
            for column, more in zip(joined.views, watch.views):
                column.extend(more)
        return joined

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these are the same tensors, unchanged. A thread that has moved on may have finished a write."""
        try:
            is_same = _views(tensors) == self.views and all(map(compat.is_copy_on_write, tensors))
        except (AttributeError, RuntimeError):  # a storage without a mark, or a sparse tensor without a storage
            return False
        return is_same and (not self.writers or self.writers <= _busy_threads())

    def keep_with_weights(self, kept: object) -> None:
        """Keep it alive for as long as the first tensor's storage lives, whatever happens to the watch."""
        vars(self.marks[0].storage()).setdefault("fusedact_kept", {})[id(kept)] = kept


def _views(tensors: Sequence[Tensor]) -> tuple[list[object], ...]:
    """Which elements of which storage each is. In columns, since `map` then runs no Python for each tensor."""
    tokens = list(map(_token, map(Tensor.untyped_storage, tensors)))
    return tokens, *[list(map(read, tensors)) for read in (_shape, Tensor.stride, Tensor.storage_offset)]


def _mark(tensor: Tensor) -> Mark | None:
    if not (tensor.is_cpu or tensor.is_cuda):  # PyTorch tests its operators for copy-on-write only on these
        return None
    with _lock:
        token = vars(storage := tensor.untyped_storage()).get("fusedact_mark")
        if token and (mark := token()) and compat.is_copy_on_write(tensor):
            writers = mark.writers & _busy_threads()
            if mark.mapping is not None and writers != mark.writers:  # a write may have ended there
                storage.copy_(mark.mapping)
                compat.mark_copy_on_write(tensor)
            mark.writers, mark.mapping = writers, mark.mapping if writers else None
            return mark
        vars(storage).pop("fusedact_mark", None)  # or an old mark, on its way out, would undo ours
        mapping = compat.move_to_own_memory(tensor) if _is_privately_mapped(tensor) else None
        return Mark(tensor.untyped_storage(), mapping) if compat.mark_copy_on_write(tensor) else None


def _is_privately_mapped(tensor: Tensor) -> bool:
    """Whether it lies in a file that only this process sees, as a checkpoint does. Other foreign memory is shared."""
    maps = Path("/proc/self/maps")  # only Linux has it
    if not tensor.is_cpu or tensor.untyped_storage().resizable() or not maps.exists():
        return False
    address = tensor.data_ptr()
    for line in maps.read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in addresses.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def _busy_threads() -> frozenset[Position]:
    """Where the other threads stand, except those that wait for work."""
    frames = compat.thread_frames()
    del frames[threading.get_ident()]
    return frozenset(
        (thread, id(frame), frame.f_lasti)
        for thread, frame in frames.items()
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _IDLE
    )
