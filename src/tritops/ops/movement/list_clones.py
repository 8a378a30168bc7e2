"""Copies of all the tensors of a list."""

from __future__ import annotations

import torch

from tritops.engines.layout import strides_like
from tritops.ops.movement.copies import copy_pairs
from tritops.runtime import torch_private
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


def foreach_clone(plan: Builder, tensors: list[Tensor], memory_format: torch.memory_format | None) -> list[Tensor]:
    require(tensors)
    clones = [plan.empty(x.shape, x.dtype, strides_like(x, memory_format)) for x in tensors]
    copy_pairs(plan, zip(clones, tensors))
    return clones


if torch_private.schemas("_foreach_clone"):  # Torch 2.11 lacks it.
    op("_foreach_clone")(foreach_clone)
