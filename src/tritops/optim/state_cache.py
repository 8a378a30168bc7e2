"""Keeps the lists of an optimizer's state tensors from step to step, but only while nobody else can change the state.

Rebuilding them adds a third to a step's host time. Keeping them would hold on to a tensor that the user replaces.
So they are dropped whenever `optimizer.state` is read, and are not kept while one of its dicts is held elsewhere.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.optim.buckets import is_same
from tritops.optim.checkpoints import State
from tritops.runtime import torch_private

StateLists = list[list[Sequence[Tensor]]]  # For each bucket, a list for each key.


class _Cache(NamedTuple):
    key: object
    snapshot: dict[Tensor, State]  # Shows a change by any route, so that no result depends on counting references.
    lists: StateLists


def _references(attributes: dict[str, Any]) -> tuple[int, int]:
    """The reference count of `optimizer.state`, and the highest among those of its parameters' dicts."""
    inner = max(map(sys.getrefcount, filter(dict.__instancecheck__, attributes["state"].values())), default=0)
    return sys.getrefcount(attributes["state"]), inner


_UNSHARED = _references({"state": {None: {}}})


class CachedState(torch.optim.Optimizer):
    _cache: _Cache | None = None
    _state_was_read = True

    @property
    def state(self) -> Any:
        if "state" not in vars(self):
            raise AttributeError("state")  # Lightning's wrappers subclass the optimizer, and forward what they lack.
        self._cache, self._state_was_read = None, True
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        vars(self).update(state=state, _cache=None, _state_was_read=True)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self._cache = None
        super().__setstate__(attributes)

    def _state_lists(self, key: object, collect: Callable[[dict[Tensor, State]], StateLists]) -> StateLists:
        """`collect(self.state)`, or its last result if neither the state nor the key has changed."""
        cache = self._cache
        if cache is not None and cache.key == key and is_same(vars(self)["state"], cache.snapshot):
            return cache.lists
        may_keep = not self._state_was_read and _references(vars(self)) == _UNSHARED
        state = self.state
        lists = collect(state)
        if may_keep:
            snapshot = {name: dict(value) if isinstance(value, dict) else value for name, value in state.items()}
            boxed = [[tensors and torch_private.boxed_list(list(tensors)) for tensors in each] for each in lists]
            self._cache = _Cache(key, snapshot, boxed)
        self._state_was_read = False
        return lists
