"""The check that every call makes of a snapshot."""

from __future__ import annotations

import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tritops.dispatch import custom_ops
from tritops.runtime.execution.native.lookups import Lookup, Way

ABSENT = object()
CHANGED = (
    "a fused function runs again for a second derivative, but since its forward pass a module has gained or lost a "
    "hook or an attribute, or a container, a closure or a class has changed"
)
Getter = Callable[[Any, Any, object], object]  # It takes a holder, a key and a default, as `dict.get` does.


class Slot(NamedTuple):
    holder: Any
    key: Any
    value: object


def item(container: Sequence[object], position: int, default: object) -> object:
    return container[position] if position < len(container) else default


def contents(cell: types.CellType, attribute: str, default: object) -> object:
    try:
        return getattr(cell, attribute)
    except ValueError:
        return default


_WAYS: dict[object, Way] = {dict.get: Way.ENTRY, getattr: Way.ATTRIBUTE, contents: Way.ATTRIBUTE}
_WAYS |= {item: Way.ITEM, types.MappingProxyType.get: Way.ITEM}


def _put(places: Sequence[tuple[Any, Any]], values: Sequence[object]) -> None:
    for (holder, key), value in zip(places, values):
        if isinstance(holder, types.CellType):
            holder.cell_contents = value
        elif isinstance(holder, dict) and value is ABSENT:
            del holder[key]
        elif isinstance(holder, dict | list):
            holder[key] = value


class Guards:
    """A snapshot in the form that every call checks. The native core takes the values that it can read."""

    def __init__(
        self,
        slots: Mapping[Getter | None, list[Slot]],
        tensors: list[tuple[Getter, object, object]],
        sized: list[Any],
        own_size: int,
    ) -> None:
        groups = {get: found for get, found in slots.items() if get and found}
        self._entries, self._lookups = groups.get(dict.get, []), None
        if native := custom_ops.native_core():
            lookups = [Lookup(Way.LENGTH, each, None, len(each)) for each in sized]
            for get in [get for get in groups if get in _WAYS]:
                lookups += [Lookup(_WAYS[get], *slot) for slot in groups.pop(get)]
            self._lookups, sized = native.lookups(lookups, ABSENT), []
        self._groups: list[Any] = [(get, *zip(*found)) for get, found in groups.items()]
        self._own_keys = [slot.key for slot in slots.get(None, ())]
        self._own_values = [slot.value for slot in slots.get(None, ())]
        self._tensors, self._sized, self._sizes, self._own_size = tensors, sized, [*map(len, sized)], own_size

    def hold(self, own: dict[str, object]) -> bool:
        """`own` has the owner's attributes."""
        absent = itertools.repeat(ABSENT)
        if len(own) != self._own_size or [*map(len, self._sized)] != self._sizes:
            return False
        if self._lookups and not self._lookups.hold():
            return False
        for get, holders, keys, values in self._groups:
            if not all(map(operator.is_, map(get, holders, keys, absent), values)):
                return False
        return all(map(operator.is_, map(own.get, self._own_keys, absent), self._own_values))

    @contextlib.contextmanager
    def holding(self, own: dict[str, object], tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """For the length of a block, put back the attributes as they were, and other tensors in their places."""
        slots = [Slot(own, *each) for each in zip(self._own_keys, self._own_values)]
        slots += self._entries
        changed = [slot for slot in slots if slot.holder.get(slot.key, ABSENT) is not slot.value]
        places = [(own if holder is None else holder, key) for _, holder, key in self._tensors]
        places += [(slot.holder, slot.key) for slot in changed]
        before = self.tensors(own) + [slot.holder.get(slot.key, ABSENT) for slot in changed]
        try:
            _put(places, [*tensors, *(slot.value for slot in changed)])
            if not self.hold(own):
                raise RuntimeError(CHANGED)
            yield
        finally:
            _put(places, before)

    def replaceable(self) -> list[bool]:
        """For which of the tensors `holding` can put another."""
        return [not isinstance(holder, tuple) and get is not getattr for get, holder, _ in self._tensors]

    def tensors(self, own: dict[str, object]) -> list[Any]:
        return [get(own if holder is None else holder, key, None) for get, holder, key in self._tensors]
