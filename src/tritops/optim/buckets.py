"""Groups an optimizer's parameters into buckets that can share a launch, and keeps the buckets while they are valid.

With thousands of parameters a Python loop would cost more than the step, so each step's loops are `map` and
`itemgetter`, which run in C. A bucket holds no state tensor and no gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.optim import shards
from tritops.optim.checkpoints import Group, State
from tritops.optim.shards import Placement

Keys = Sequence[str | None]  # None stands for a list that is not used.
Picker = Callable[[Sequence[Any]], Sequence[Any]]  # Takes a bucket's items from a list of all.


class _Replaced(Exception):
    pass


class _IdentityOnly(torch.overrides.TorchFunctionMode):
    """Containers compare their items by identity first, so one that goes on to compare tensors has found a new one."""

    def __torch_function__(self, *args: object, **kwargs: object) -> None:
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
    params: list[Tensor]
    pick_grads: Picker  # From those of all groups.
    pick_states: Picker  # From the values of `optimizer.state`.

    def has_moved(self) -> bool:
        """Whether `.data` was given another dtype or device, as `Module.to` does."""
        first = shards.unwrap(self.params[0])
        return first.dtype is not self.dtype or first.device != self.placement.device

    def params_and_grads(self, all_grads: list[Tensor]) -> list[Sequence[Tensor]]:
        lists = [self.params, self.pick_grads(all_grads)]
        return lists if self.placement.mesh is None else [list(map(shards.local, each, self.params)) for each in lists]

    def state(self, all_states: list[State], key: str | None) -> Sequence[Tensor]:
        tensors = list(map(itemgetter(key), self.pick_states(all_states))) if key else []
        if any(map(is_, tensors, repeat(None))):  # torch.optim's SGD starts afresh from a buffer of None.
            raise KeyError(key)
        return tensors if self.placement.mesh is None else list(map(shards.unwrap, tensors))


class _BucketKey(NamedTuple):
    group: int
    placement: Placement
    dtype: torch.dtype
    other_dtypes: tuple[torch.dtype, ...]  # Of the gradient and the state.


class Bucketing:
    """An optimizer's buckets, and the parameters that they were made from. Each with a gradient must have its state."""

    def __init__(self, optimizer: torch.optim.Optimizer, keys: Callable[[Tensor, Group], Keys]) -> None:
        self._groups = [list(group["params"]) for group in optimizer.param_groups]
        self._params = params = list(chain.from_iterable(self._groups))
        self._missing = [param.grad is None for param in params]
        self._with_state = list(optimizer.state)
        by_key: dict[_BucketKey, list[int]] = defaultdict(list)
        indices = [index for index, members in enumerate(self._groups) for _ in members]
        for position, (index, param) in enumerate(zip(indices, params)):
            if (grad := param.grad) is not None:
                state, used = optimizer.state[param], filter(None, keys(param, optimizer.param_groups[index]))
                other_dtypes = grad.dtype, *(state[key].dtype for key in used)
                by_key[_BucketKey(index, shards.placement_of(param), param.dtype, other_dtypes)].append(position)
        state_positions = {id(param): position for position, param in enumerate(self._with_state)}
        self.buckets = []
        for (index, placement, dtype, _), positions in by_key.items():
            members = [params[position] for position in positions]
            pickers = _picker(positions), _picker([state_positions[id(param)] for param in members])
            self.buckets.append(Bucket(index, placement, dtype, members, *pickers))

    def state_lists(self, keys: list[Keys], state: dict[Tensor, State]) -> list[list[Sequence[Tensor]]]:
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
