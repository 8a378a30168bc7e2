"""Sorts an optimizer's parameters into lists that can share a launch, and keeps the sorting while it holds.

With thousands of parameters a Python loop would cost more than the step, so every step's work runs in C.
A sorting holds no state tensor and no gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from tritops.optim import shards
from tritops.optim.shards import Placement

State = dict[str, Any]
Keys = Sequence[str | None]  # None stands for a list that is not used.
Picker = Callable[[Sequence[Any]], Sequence[Any]]


class _Replaced(Exception):
    pass


class _IdentityOnly(torch.overrides.TorchFunctionMode):
    """Containers compare their items by identity first, so one that goes on to compare tensors has found a new one."""

    def __torch_function__(self, *arguments: Any, **named: Any) -> None:
        raise _Replaced


def is_same(first: object, second: object) -> bool:
    """Whether two containers hold the very same tensors."""
    try:
        with _IdentityOnly():
            return first == second
    except _Replaced:
        return False


def _picker(positions: list[int]) -> Picker:
    run = range(positions[0], positions[-1] + 1)
    return itemgetter(slice(run.start, run.stop)) if positions == list(run) else itemgetter(*positions)


@dataclass(frozen=True)
class Bucket:
    """Parameters of one group, placement and dtype that have gradients. Its lists hold this rank's parts."""

    group: int
    placement: Placement
    dtype: torch.dtype
    owners: list[Tensor]
    pick_grads: Picker  # From those of all groups.
    pick_states: Picker  # From the values of `optimizer.state`.

    def has_moved(self) -> bool:
        """Whether `.data` was given another dtype or device, as `Module.to` does."""
        first = shards.unwrap(self.owners[0])
        return first.dtype is not self.dtype or first.device != self.placement.device

    def params_and_grads(self, all_grads: list[Tensor]) -> list[Sequence[Tensor]]:
        lists = [self.owners, self.pick_grads(all_grads)]
        return lists if self.placement.mesh is None else [list(map(shards.local, each, self.owners)) for each in lists]

    def state(self, all_states: list[State], key: str | None) -> Sequence[Tensor]:
        tensors = list(map(itemgetter(key), self.pick_states(all_states))) if key else []
        if any(map(is_, tensors, repeat(None))):  # torch.optim's SGD starts afresh from a buffer of None.
            raise KeyError(key)
        return tensors if self.placement.mesh is None else list(map(shards.unwrap, tensors))


class Sorting:
    """An optimizer's buckets, and the parameters that they were made from. Each with a gradient must have its state."""

    def __init__(self, optimizer: torch.optim.Optimizer, keys: Callable[[Tensor, State], Keys]) -> None:
        self._groups = [list(group["params"]) for group in optimizer.param_groups]
        self._params = params = list(chain.from_iterable(self._groups))
        self._missing = [param.grad is None for param in params]
        self._with_state = list(optimizer.state)
        alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        indices = [index for index, members in enumerate(self._groups) for _ in members]
        for position, (index, param) in enumerate(zip(indices, params)):
            if (grad := param.grad) is not None:
                state, used = optimizer.state[param], filter(None, keys(param, optimizer.param_groups[index]))
                dtypes = param.dtype, grad.dtype, *(state[key].dtype for key in used)
                alike[(index, shards.placement_of(param), *dtypes)].append(position)
        places = {id(param): place for place, param in enumerate(self._with_state)}
        self.buckets = []
        for (index, placement, dtype, *_), positions in alike.items():
            owners = [params[position] for position in positions]
            pickers = _picker(positions), _picker([places[id(param)] for param in owners])
            self.buckets.append(Bucket(index, placement, dtype, owners, *pickers))

    def state_lists(self, keys: list[Keys], state: dict[Any, State]) -> list[list[Sequence[Tensor]]]:
        """Each bucket's state under each of its keys. Raises KeyError if entries have come or gone."""
        if not is_same(list(state), self._with_state):
            raise KeyError("other parameters have state now")
        states = list(state.values())
        return [[bucket.state(states, key) for key in each] for bucket, each in zip(self.buckets, keys)]

    def current_grads(self, optimizer: torch.optim.Optimizer) -> list[Tensor] | None:
        """All gradients, or None if a parameter was replaced or moved, or others have gradients now."""
        groups = [group["params"] for group in optimizer.param_groups]
        if not is_same(groups, self._groups) or any(map(Bucket.has_moved, self.buckets)):
            return None
        grads = list(map(attrgetter("grad"), self._params))
        return grads if self._missing == list(map(is_, grads, repeat(None))) else None
