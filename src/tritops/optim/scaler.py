"""A GradScaler that leaves the overflow check to optimizers that make it anyway."""

from __future__ import annotations

from typing import Any

import torch

from tritops.optim.base import Fused
from tritops.runtime import torch_private


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, without its own pass over the gradients when it steps a `tritops.optim` optimizer."""

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = self.is_enabled() and isinstance(optimizer, Fused) and "closure" not in kwargs
        if not is_ours or (scale := torch_private.pending_scale(self, optimizer)) is None:
            return super().step(optimizer, *args, **kwargs)
        optimizer.grad_scale = scale * optimizer.grad_scale if hasattr(optimizer, "grad_scale") else scale
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            del optimizer.grad_scale
        if optimizer.overflow is None:
            raise RuntimeError("none of the optimizer's parameters has a gradient")
        torch_private.record_step(self, optimizer, optimizer.overflow)
        return result
