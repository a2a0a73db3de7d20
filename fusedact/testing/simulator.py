"""Stand-ins for Gluon's names, with which Triton's interpreter runs a warp-specialised Hopper kernel's own source.

A TMA copy finishes at a random later moment, and an MMA only when it is waited for. Touching a buffer that either still
uses is a `Fault`. A partition counts as one thread, so races between its warps and register layouts are not modelled.
The schedule follows from PyTorch's seed.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter

from fusedact.language import TensorDescriptor
from fusedact.testing.scheduler import CURRENT, Fault, Scheduler


@dataclass(eq=False)
class _Buffer:
    value: Any = None  # None until something has written it, and again while a TMA load is under way
    users: list[str] = field(default_factory=list)  # the asynchronous work that reads or writes it

    def load(self, layout: None = None) -> Any:
        if self.value is None:
            raise Fault("a buffer was read before its copy had landed")
        return self.value

    def store(self, value: Any) -> None:
        self.overwrite(value)
        CURRENT.get().unfenced.append(self)

    def overwrite(self, value: Any) -> None:
        if self.users:
            raise Fault(f"a buffer was overwritten while {self.users[0]} used it")
        self.value = value

    def parts(self) -> Sequence[_Buffer]:
        return [self]

    def permute(self, order: Sequence[int]) -> _View:
        return _View([self], order)


@dataclass
class _View:
    """Buffers that an MMA reads as one block, each below the one before."""

    buffers: Sequence[_Buffer]
    order: Sequence[int] = (0, 1)

    def parts(self) -> Sequence[_Buffer]:
        return self.buffers

    def load(self) -> Any:
        first, *rest = (buffer.load() for buffer in self.buffers)
        if rest:
            first = tl.reshape(tl.permute(tl.join(first, *rest), (2, 0, 1)), (2 * first.shape[0], first.shape[1]))
        return tl.permute(first, self.order)

    def permute(self, order: Sequence[int]) -> _View:
        return _View(self.buffers, order)


@dataclass
class _Barrier:
    count: int = 0
    phase: int = 0
    arrivals: int = 0
    awaited_bytes: int = 0

    def init(self, count: int) -> None:
        self.count = count

    def signal(self, arrivals: int, awaited_bytes: int = 0) -> None:
        self.arrivals += arrivals
        self.awaited_bytes += awaited_bytes
        if self.arrivals > self.count:
            raise Fault("a barrier had too many arrivals in one phase")
        if self.arrivals == self.count and self.awaited_bytes == 0:
            self.phase, self.arrivals = self.phase ^ 1, 0

    def arrive(self, pred: Any = True) -> None:
        self.signal(int(bool(pred)))
        CURRENT.get().pause()

    def expect(self, size: int) -> None:
        self.signal(1, size)

    def wait(self, parity: int) -> None:
        CURRENT.get().pause(until=lambda: self.phase != parity)


class _Array:
    """Buffers or barriers in shared memory."""

    def __init__(self, dtype: Any, shape: Sequence[int], layout: None) -> None:
        self.shape = shape
        self._items = dict(enumerate(_Barrier() if dtype == tl.int64 else _Buffer() for _ in range(shape[0])))

    def index(self, position: Any) -> Any:
        return self._items[int(position)]

    def _reinterpret(self, dtype: Any, shape: Sequence[int], layout: None) -> SimpleNamespace:
        """As half as many blocks of twice the height."""
        return SimpleNamespace(index=lambda position: _View([self.index(2 * position), self.index(2 * position + 1)]))


def _load_by_tma(desc: Any, corner: Sequence[Any], barrier: _Barrier, buffer: _Buffer) -> None:
    def land() -> None:
        buffer.users.remove("a TMA load")
        buffer.value = desc.load(corner)
        barrier.signal(0, -desc.block_type.nbytes)

    buffer.overwrite(None)
    buffer.users.append("a TMA load")
    CURRENT.get().scheduler.copies.append(land)
    CURRENT.get().pause()


def _store_by_tma(desc: Any, corner: Sequence[Any], buffer: _Buffer) -> None:
    def leave() -> None:
        buffer.users.remove("a TMA store")
        desc.store(corner, buffer.load())

    partition = CURRENT.get()
    if buffer in partition.unfenced:
        raise Fault("a TMA store read a buffer that was written after the last fence")
    buffer.users.append("a TMA store")
    partition.stores.append(leave)
    partition.scheduler.copies.append(leave)
    partition.pause()


def _wait_for_stores(pending: int) -> None:
    partition = CURRENT.get()
    due = partition.stores[: max(0, len(partition.stores) - pending)]
    partition.pause(until=lambda: not any(copy in due for copy in partition.scheduler.copies))


def _fence() -> None:
    if (partition := CURRENT.get(None)) is not None:
        partition.unfenced.clear()


def _mma(a: _Buffer, b: _Buffer | _View, acc: Any, is_async: bool) -> Any:
    def finish() -> None:
        acc.handle.data += product.handle.data
        for buffer in (a, *b.parts()):
            buffer.users.remove("an MMA")

    product = tl.dot(a.load(), b.load())
    for buffer in (a, *b.parts()):
        buffer.users.append("an MMA")
    CURRENT.get().mmas.append(finish)
    CURRENT.get().pause()
    return acc


def _wait_for_mmas(pending: int, deps: Sequence[Any]) -> Any:
    mmas = CURRENT.get().mmas
    while len(mmas) > pending:
        mmas.pop(0)()
    return deps[0]


def _warp_specialize(partitions: Sequence[tuple[Callable[..., None], Sequence[Any]]], *_: Any) -> None:
    rng = random.Random(f"{torch.initial_seed()} {int(tl.program_id(0))}")
    Scheduler(rng).run([partial(function, *arguments) for function, arguments in partitions])


def _nothing(*_: Any) -> None:
    """For layouts and for a barrier within one partition."""


class _Language:
    """Gluon's language is Triton's, with layouts and shared memory."""

    NVMMADistributedLayout = SliceLayout = staticmethod(_nothing)
    allocate_shared_memory = _Array
    warp_specialize = staticmethod(_warp_specialize)

    def zeros(self, shape: Sequence[int], dtype: Any, layout: None) -> Any:
        return tl.zeros(shape, dtype)

    def arange(self, start: int, end: int, layout: None) -> Any:
        return tl.arange(start, end)

    def convert_layout(self, value: Any, layout: None, assert_trivial: bool) -> Any:
        return value

    def __getattr__(self, name: str) -> Any:
        return getattr(tl, name)


# By the names under which a kernel's module imports them.
_STAND_INS = {
    "gl": _Language(),
    "mbarrier": SimpleNamespace(
        MBarrierLayout=_nothing, init=_Barrier.init, arrive=_Barrier.arrive, expect=_Barrier.expect, wait=_Barrier.wait
    ),
    "tma": SimpleNamespace(
        async_copy_global_to_shared=_load_by_tma, async_copy_shared_to_global=_store_by_tma, store_wait=_wait_for_stores
    ),
    "warpgroup_mma": _mma,
    "warpgroup_mma_wait": _wait_for_mmas,
    "fence_async_shared": _fence,
    "barrier": _nothing,
}


@cache
def simulated(function: FunctionType) -> FunctionType:
    """A Gluon function's code, with the stand-ins among its globals."""
    twin = FunctionType(function.__code__, function.__globals__ | _STAND_INS, argdefs=function.__defaults__)
    twin.__annotations__ = {name: kind.removeprefix("gl.") for name, kind in function.__annotations__.items()}
    return twin


def simulate(kernel: Any, *arguments: Any, grid: tuple[int, ...], **options: Any) -> None:
    plain = [_without_layout(argument) if hasattr(argument, "block_shape") else argument for argument in arguments]
    interpreter.GridExecutor(simulated(kernel.fn), kernel.arg_names, grid)(*plain, **options)


def _without_layout(descriptor: Any) -> Any:
    return TensorDescriptor(descriptor.base, descriptor.shape, descriptor.strides, descriptor.block_shape)
