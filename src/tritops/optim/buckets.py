"""Sorts an optimizer's parameters into lists that can share a launch, and keeps the sorting while it holds.

With thousands of parameters a Python loop would cost more than the step, so the work of every step is done by `map`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from tritops.ops.step_fallback import check_dense
from tritops.optim import shards
from tritops.optim.shards import Placement
from tritops.runtime import torch_private
from tritops.runtime.dtypes import FLOATS

_grad = attrgetter("grad")


def _same(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


@dataclass
class Bucket:
    """Parameters of one group, placement and dtype that have gradients. Its lists hold this rank's parts."""

    group: int
    placement: Placement
    positions: list[int] = field(default_factory=list)  # Among the parameters of all groups.
    owners: list[Tensor] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    _boxed: dict[str, tuple[list[Tensor], Any]] = field(default_factory=dict)

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors if self.placement.mesh is None else list(map(shards.local, tensors, self.owners))

    def params(self) -> list[Tensor]:
        return self._local(self.owners)

    def grads(self, of_all: list[Tensor]) -> list[Tensor]:
        return self._local(
            of_all if len(of_all) == len(self.positions) else list(map(of_all.__getitem__, self.positions))
        )

    def state(self, key: str) -> list[Tensor]:
        """The state tensors under a key, boxed for the dispatcher once for as long as the user leaves them in place."""
        tensors = list(map(itemgetter(key), self.states))
        if self.placement.mesh is not None and key != "step":
            return self._local(tensors)
        if key not in self._boxed or not _same(self._boxed[key][0], tensors):
            self._boxed[key] = tensors, torch_private.boxed_list(tensors)
        return self._boxed[key][1]


class Sorting:
    """An optimizer's buckets, and what they were made from."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._groups = [list(group["params"]) for group in optimizer.param_groups]
        self._params = list(chain.from_iterable(self._groups))
        self._missing = [param.grad is None for param in self._params]
        self._states: list[object] = []
        buckets: dict[tuple[Any, ...], Bucket] = {}
        indices = [index for index, params in enumerate(self._groups) for _ in params]
        for position, (index, param) in enumerate(zip(indices, self._params)):
            if (grad := param.grad) is not None:
                check_dense([grad])
                if param.dtype not in FLOATS:
                    raise RuntimeError(f"tritops.optim supports real floating-point parameters, not {param.dtype}")
                placement = shards.placement_of(param)
                bucket = buckets.setdefault((index, placement, param.dtype, grad.dtype), Bucket(index, placement))
                bucket.positions.append(position)
                bucket.owners.append(param)
        self.buckets = list(buckets.values())

    def adopt_state(self, optimizer: torch.optim.Optimizer) -> None:
        for bucket in self.buckets:
            bucket.states = [optimizer.state[param] for param in bucket.owners]
        self._states = list(optimizer.state.values())

    def current_grads(self, optimizer: torch.optim.Optimizer) -> list[Tensor] | None:
        """All gradients, or None if the parameters, their dicts of state or which of them have gradients has changed."""
        groups = [group["params"] for group in optimizer.param_groups]
        if len(groups) != len(self._groups) or not all(map(_same, groups, self._groups)):
            return None
        grads = list(map(_grad, self._params))
        is_current = _same(self._states, list(optimizer.state.values())) and self._missing == list(
            map(is_, grads, repeat(None))
        )
        return grads if is_current else None
