"""Fake quantization that chooses its own grid, from moving averages of the least and the greatest value."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.language import INFINITY, Scalar, Tile, Tuple, divide
from tritops.engines.reduction import combiners, reduce
from tritops.ops.quantization.fake_quantization import along, check_levels, fake_quantize_if, quantize, single
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

FP32 = torch.float32
FALLBACK_SCALE = tl.constexpr(0.1)  # PyTorch's, for a range that is empty or whose reciprocal overflows.


@triton.jit
def _moved(average: Tile, seen: Tile, observing: Scalar, rate: Scalar) -> Tile:
    """An infinite average has seen nothing yet."""
    moved = tl.where(tl.abs(average) == INFINITY, seen, average + rate * (seen - average))
    return tl.where(observing == 1, moved, average)


@triton.jit
def observe(least: Tile, most: Tile, new_least: Tile, new_most: Tile, observing: Scalar, rate: Scalar) -> Tuple:
    return _moved(least, new_least, observing, rate), _moved(most, new_most, observing, rate)


@triton.jit
def choose_grid(
    least: Tile,
    most: Tile,
    old_scale: Tile,
    old_zero_point: Tile,
    enabled: Scalar,
    low: Scalar,
    high: Scalar,
    SYMMETRIC: tl.constexpr,
) -> Tuple:
    """The scale and the zero point of a grid that includes zero. It rounds where CUDA's kernel does, some in fp64."""
    centred = (least < 0) & (most > 0) & SYMMETRIC
    above = tl.floor((high - low) * 0.5)
    step = tl.maximum(tl.abs(divide(least, above + 1)), tl.abs(divide(most, above)))
    least = tl.where(centred, -step * (above + 1), tl.where(least > 0, 0, least)).to(tl.float64)
    most = tl.where(centred, step * above, tl.where(most < 0, 0, most)).to(tl.float64)
    scale = ((most - least) / (high - low)).to(tl.float32)
    scale = tl.where(scale <= 2.0**-128, FALLBACK_SCALE, scale)
    under, over = least / scale, most / scale
    nearer = tl.where(tl.abs(low) + tl.abs(under) < tl.abs(high) + tl.abs(over), low - under, high - over)
    zero_point = libdevice.nearbyint(tl.where(centred, (low + high) * 0.5, nearer)).to(tl.float32)
    zero_point = tl.where(zero_point == zero_point, tl.minimum(tl.maximum(zero_point, low), high), 0)
    return tl.where(enabled == 1, scale, old_scale), tl.where(enabled == 1, zero_point, old_zero_point)


@op("_fused_moving_avg_obs_fq_helper")
def observe_and_quantize(
    plan: Builder,
    x: Tensor,
    observing: Tensor,
    enabled: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: Number,
    low: int,
    high: int,
    axis: int,
    per_row: bool,
    symmetric: bool,
) -> list[Tensor]:
    """A first call for each row, which resizes the statistics, stays with PyTorch."""
    check_levels(low, high)
    plan.needs(torch.float64)
    require(x.dtype is FP32, "unsupported dtype")
    require(x.numel and x.ndim > per_row and high - low > 1, "nothing to observe")
    require(axis == 0 if per_row else axis < x.ndim)
    require(least.numel or not per_row, "the statistics have no size yet")
    state = list(zip((least, most, scale, zero_point), (FP32, FP32, FP32, torch.int32)))
    require(all(each.is_contiguous() and each.alias_group is None for each, _ in state), "operands overlap")
    ones = [1] * x.ndim
    least, most, scale, zero_point = (along(x, 0, *each) if per_row else single(*each).view(ones) for each in state)
    observing, enabled = single(observing, torch.int64), single(enabled, torch.int64)
    seen = [plan.empty(least.shape, FP32) for _ in range(2)]
    reduce.apply(plan, reduce.Reduction(combiners.EXTREMES, FP32), seen, [x], range(per_row, x.ndim))
    averages, grid = [least, most], [scale, zero_point]
    pointwise.apply(plan, pointwise.typed(observe, 6, FP32), averages, [*averages, *seen, observing, rate])
    pointwise.apply(
        plan, pointwise.typed(choose_grid, 7, FP32, bool(symmetric)), grid, [*averages, *grid, enabled, low, high]
    )
    return quantize(plan, fake_quantize_if, x, [*grid, enabled, low, high])
