"""Max pooling of volumes with sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tritops.engines.layout import SMALL, channels_last, suggested_order
from tritops.ops.nn.pooling import maxima_gradient, pool_maxima, sliding_axes
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

MAX_OVERLAP = 8  # An element may look into each window that holds it, where PyTorch has one atomic for a window.


def _order(x: Tensor) -> Sequence[int] | None:
    if x.ndim == 5:
        return suggested_order(x)
    interleaved = not x.is_contiguous() and x.unsqueeze(0).is_contiguous(channels_last(5))
    require(not interleaved, "channels last without a batch")  # CUDA's gradient then gains a dimension.
    return None


@op("max_pool3d_with_indices")
def max_pool3d(plan: Builder, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    axes = sliding_axes(x, *window, rank=3)  # type: ignore[misc]
    return pool_maxima(plan, x, axes, _order(x))


@op("max_pool3d_with_indices_backward")
def max_pool3d_backward(plan: Builder, grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    *window, indices = arguments
    axes = sliding_axes(x, *window, rank=3)  # type: ignore[misc]
    overlap = math.prod(axis.max_overlap for axis in axes)
    plan.slower_if(overlap > MAX_OVERLAP and x.numel > SMALL, "windows overlap much")
    return maxima_gradient(plan, grad, x, indices, axes, _order(x))
