"""Sorts an optimizer's parameters into lists that can share a launch, and keeps the sorting while it holds.

With thousands of parameters a Python loop would cost more than the step, so the work of every step is done by `map`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from tritops.optim import shards
from tritops.optim.shards import Placement

_grad, _layout = attrgetter("grad"), attrgetter("layout")


@dataclass
class Bucket:
    """Parameters of one group, placement and dtype that have gradients. The lists hold this rank's parts."""

    group: int
    placement: Placement
    owners: list[Tensor] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors if self.placement.mesh is None else list(map(shards.local, tensors, self.owners))

    def params(self) -> list[Tensor]:
        return self._local(self.owners)

    def grads(self) -> list[Tensor]:
        grads = list(map(_grad, self.owners))
        if not all(map(is_, map(_layout, grads), itertools.repeat(torch.strided))):
            raise RuntimeError("tritops.optim does not support sparse gradients; torch.optim.SparseAdam does")
        return self._local(grads)

    def state(self, key: str) -> list[Tensor]:
        return self._local(list(map(itemgetter(key), self.states)))

    def steps(self) -> list[Tensor]:
        return list(map(itemgetter("step"), self.states))


def witnesses(optimizer: torch.optim.Optimizer) -> list[object]:
    """Objects whose identity decides the sorting: the parameters, which have gradients, and their dicts of state."""
    found: list[object] = [*optimizer.state.values(), *map(len, optimizer.state.values())]
    for group in optimizer.param_groups:
        found += (None, *group["params"])
        found += map(is_, map(_grad, group["params"]), itertools.repeat(None))
    return found


def same(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def sort(optimizer: torch.optim.Optimizer) -> list[Bucket]:
    buckets: dict[tuple[Any, ...], Bucket] = {}
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if param.grad is not None:
                placement = shards.placement_of(param)
                key = index, placement, param.dtype, param.grad.dtype
                buckets.setdefault(key, Bucket(index, placement)).owners.append(param)
    return list(buckets.values())
