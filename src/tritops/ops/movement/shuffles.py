"""roll and channel_shuffle."""

from __future__ import annotations

from tritops.engines.elementwise import pointwise
from tritops.engines.layout import merge, suggested_order, wrap_dim
from tritops.engines.movement import remap, rules
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor, dense_strides
from tritops.runtime.registry import op


@op("roll")
def roll(plan: Builder, x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    """All the dimensions roll in one pass. With no `dims`, the flattened tensor does."""
    require(len(shifts) == max(len(dims), 1) and (x.ndim or not dims))
    require(x.numel, "empty")
    keeps_layout = plan.device.is_cpu and dims and x.ndim > 3 and suggested_order(x)[-1] == 1
    require(not keeps_layout, "the layout depends on the CPU's library")
    result = target = plan.output(x.shape, x.dtype)
    if not dims:
        x, target, dims = pointwise.contiguous(plan, x).view([x.numel]), result.view([x.numel]), [0]
    x, totals = remap.readable(plan, x), dict[int, int]()
    for dim, shift in zip(dims, shifts):
        dim = int(wrap_dim(dim, x.ndim))
        totals[dim] = (totals.get(dim, 0) + shift) % x.shape[dim]
    axes = [remap.Axis({dim: 1}, [x.strides[dim]], rules.Padded(x.shape[dim], shift)) for dim, shift in totals.items()]
    remap.copy(plan, rules.rolled, target, x, axes)
    return result


def _split_channels(x: Tensor, outer: int) -> Tensor:
    (batch, channels, *sizes), (batch_stride, stride, *strides) = x.shape, x.strides
    inner = channels // outer
    return x.view((batch, outer, inner, *sizes), (batch_stride, inner * stride, stride, *strides))


@op("channel_shuffle")
def channel_shuffle(plan: Builder, x: Tensor, groups: int) -> Tensor:
    """The CPU's kernel keeps channels last. CUDA's does not, and needs a view with one spatial dimension."""
    require(x.ndim > 2 and groups > 0 and x.shape[1] % groups == 0)
    require(x.numel, "empty")
    require(plan.device.is_cpu or len(merge(x.shape, [x.strides], range(x.ndim - 1, 1, -1))[0]) == 1)
    plan.slower_if(groups == 1 or groups == x.shape[1], "no channel moves")
    result = plan.output(x.shape, x.dtype, dense_strides(x.shape, suggested_order(x) if plan.device.is_cpu else None))
    transposed = _split_channels(x, groups).permute([0, 2, 1, *range(3, x.ndim + 1)])
    pointwise.copy(plan, _split_channels(result, x.shape[1] // groups), transposed)
    return result
