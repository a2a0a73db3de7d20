"""Read-only stand-ins for the lists, dicts and sets that exist before the call. Each read leaves a guard."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from fusedact.rewrite.capture.paths import join
from fusedact.rewrite.capture.refusal import Cause, Untraceable
from fusedact.rewrite.capture.shadows import Origin, StandIn, World, is_constant


class View(StandIn):
    """A set, and what lists and dicts have in common with one."""

    _origin: Origin

    def __init__(
        self, world: World, found: Origin, wrap: Callable[[object, str, str], object], check: Callable[[], None]
    ) -> None:
        """`wrap` makes the stand-in of an item. `check` raises if the contents may have changed since the guards."""
        super().__init__(world, found)
        self._guards, self._wrap, self._check = world.recorder.guards, wrap, check

    def _item(self, key: object) -> Any:
        found = self._origin
        return self._wrap(found.value[key], f"{found.source}[{self._guards.constant(key)}]", join(found.path, key))

    def _require_constant(self, keys: object) -> None:
        self._check()
        if not is_constant(keys):
            raise Untraceable(Cause.VALUE, f"uses an object as a key of a {type(self._origin.value).__name__}")

    def __len__(self) -> int:
        self._check()
        self._guards.require(f"len({self._origin.source}) == {len(self._origin.value)}")
        return len(self._origin.value)

    def __contains__(self, key: object) -> bool:
        self._require_constant(key)
        found = key in self._origin.value
        self._guards.require(f"{self._guards.constant(key)} {'in' if found else 'not in'} {self._origin.source}")
        return found

    def __iter__(self) -> Iterator[Any]:
        keys = list(self._origin.value)
        self._require_constant(tuple(keys))
        now, then = f"[*{self._origin.source}]", self._guards.constant(keys)
        are_names = all(type(key) is str for key in keys)
        self._guards.require(f"{now} == {then}" if are_names else f"same({now}, {then})")
        for key in keys:
            yield key
            self._check()

    def __eq__(self, other: object) -> NoReturn:
        raise Untraceable(Cause.VALUE, f"compares a {type(self._origin.value).__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        raise Untraceable(Cause.WRITE, f"calls {name} on a {type(self._origin.value).__name__} that outlives the call")


class DictView(View, Mapping):
    def __getitem__(self, key: object) -> Any:
        self._require_constant(key)
        if key not in self._origin.value and key not in self:  # the second test guards the absence
            raise KeyError(key)
        return self._item(key)


class ListView(View, Sequence):
    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return [self._item(each) for each in chosen] if isinstance(chosen, range) else self._item(chosen)

    __contains__, __iter__ = Sequence.__contains__, Sequence.__iter__


VIEWS: dict[type, type[View]] = {list: ListView, dict: DictView, OrderedDict: DictView, set: View, frozenset: View}
