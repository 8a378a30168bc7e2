"""Where a tensor's data lives, and how to add up a measurement of tensors that are spread over devices and ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


class Placement(NamedTuple):
    device: torch.device
    mesh: DeviceMesh | None = None
    sharded: tuple[int, ...] = ()  # The mesh dimensions along which ranks hold different elements.


def is_distributed(tensor: Tensor) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if there are DTensors.
    return module is not None and isinstance(tensor, module.DTensor)


def unwrap(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def placement_of(param: Tensor) -> Placement:
    if not is_distributed(param):
        return Placement(param.device)
    sharded = tuple(dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
    return Placement(param.to_local().device, param.device_mesh, sharded)


def local(tensor: Any, param: Any) -> Tensor:
    """This rank's part of a DTensor, cut as its parameter is. A gradient may arrive as partial sums."""
    if tensor.placements != param.placements:
        tensor = tensor.redistribute(placements=param.placements)
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part


def total(measurements: Iterable[tuple[Placement, Tensor]]) -> Tensor:
    """Sum over the ranks that hold different shards, so that a replicated element counts once and all ranks agree."""
    parts = []
    for placement, measured in measurements:
        if placement.mesh is not None:
            for dim in placement.sharded:
                torch.distributed.all_reduce(measured, group=placement.mesh.get_group(dim))
        parts.append(measured)
    return sum((part.to(parts[0].device) for part in parts[1:]), parts[0])
