"""Sorts an optimizer's parameters into lists that can share a launch, and keeps the sorting while it holds.

With thousands of parameters a Python loop would cost more than the step, so every step's work runs in C.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from tritops.ops.step_fallback import check_dense
from tritops.optim import shards
from tritops.optim.shards import Placement
from tritops.runtime import torch_private
from tritops.runtime.dtypes import FLOATS


class _Replaced(Exception):
    pass


class _IdentityOnly(torch.overrides.TorchFunctionMode):
    """Containers compare their items by identity first, so one that goes on to compare tensors has found a new one."""

    def __torch_function__(self, *arguments: Any, **named: Any) -> None:
        raise _Replaced


@dataclass
class Bucket:
    """Parameters of one group, placement and dtype that have gradients. Its lists hold this rank's parts."""

    group: int
    placement: Placement
    positions: list[int] = field(default_factory=list)  # Among the parameters of all groups.
    owners: list[Tensor] = field(default_factory=list)
    _state: dict[str, Any] = field(default_factory=dict)

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors if self.placement.mesh is None else list(map(shards.local, tensors, self.owners))

    def params(self) -> list[Tensor]:
        return self._local(self.owners)

    def grads(self, of_all: list[Tensor]) -> list[Tensor]:
        is_all = len(of_all) == len(self.positions)
        return self._local(of_all if is_all else list(map(of_all.__getitem__, self.positions)))

    def state(self, optimizer: torch.optim.Optimizer, key: str) -> list[Tensor]:
        if key not in self._state:
            tensors = [shards.unwrap(optimizer.state[param][key]) for param in self.owners]
            self._state[key] = torch_private.boxed_list(tensors)
        return self._state[key]


class Sorting:
    """An optimizer's buckets, and a snapshot of what they were made from."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._groups = [list(group["params"]) for group in optimizer.param_groups]
        self._params = list(chain.from_iterable(self._groups))
        self._missing = [param.grad is None for param in self._params]
        self._state: dict[Tensor, dict[str, Any]] = {}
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
        self._state = {param: dict(state) for param, state in optimizer.state.items()}

    def current_grads(self, optimizer: torch.optim.Optimizer) -> list[Tensor] | None:
        """All gradients, or None if a parameter or a state tensor was replaced, or others have gradients now."""
        groups = [group["params"] for group in optimizer.param_groups]
        try:
            with _IdentityOnly():
                if groups != self._groups or optimizer.state != self._state:
                    return None
        except _Replaced:
            return None
        grads = list(map(attrgetter("grad"), self._params))
        return grads if self._missing == list(map(is_, grads, repeat(None))) else None
