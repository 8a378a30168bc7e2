"""Max unpooling and fractional max pooling. The one and the other's gradient write where a pool's indices point."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import scatter
from tritops.engines.indexing.gather import Selection
from tritops.engines.layout import suggested_order
from tritops.engines.pooling import max_pool, unpool
from tritops.engines.pooling.windows import Axis
from tritops.ops.hand_back_rules import CACHED_BYTES
from tritops.ops.nn.pooling import as_volume, check_input, volume_axes
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor, dense_strides
from tritops.runtime.registry import op


def _spread(
    plan: Builder, result: Tensor, pooled: Tensor, indices: Tensor, rank: int, reduction: scatter.Reduction
) -> Tensor:
    """Zero a dense result, and write each pooled value at its index within its channel."""
    require(indices.shape == pooled.shape and indices.dtype is torch.int64)
    if not pooled.numel:
        return pointwise.fill(plan, result, 0)
    outer, adds = result.shape[:-rank], reduction == "sum"
    needs_more_than_atomics = adds and (result.dtype in HALVES or plan.flags.deterministic)
    if unpool.suits(plan, result, math.prod(outer)) and not needs_more_than_atomics:
        pooled, indices = (pointwise.contiguous(plan, x) for x in (pooled, indices))
        unpool.apply(plan, result, pooled, indices, math.prod(outer), adds)
        return result
    plan.slower_if(not adds and result.numel * result.dtype.itemsize > CACHED_BYTES, "many elements")
    flat = result.view((*outer, math.prod(result.shape[-rank:])), (*result.strides[:-rank], result.strides[-1]))
    selection = Selection(pooled.shape, [*range(len(outer)), *[None] * rank], {len(outer): indices})
    scatter.write(plan, flat, pointwise.fill(plan, flat, 0), selection, pooled, reduction)
    return result


def _unpool(plan: Builder, x: Tensor, indices: Tensor, sizes: list[int], order: Sequence[int] | None) -> Tensor:
    require(min(sizes) > 0, "empty")
    require(not plan.flags.deterministic, "no deterministic kernel")
    shape = (*x.shape[: -len(sizes)], *sizes)
    return _spread(plan, plan.output(shape, x.dtype, dense_strides(shape, order)), x, indices, len(sizes), "assign")


@op("max_unpool2d")
def max_unpool2d(plan: Builder, x: Tensor, indices: Tensor, output_size: list[int]) -> Tensor:
    check_input(x, 2)
    require(len(output_size) == 2)
    return _unpool(plan, x, indices, output_size, suggested_order(x) if plan.device.is_cpu else None)


@op("max_unpool3d")
def max_unpool3d(
    plan: Builder, x: Tensor, indices: Tensor, output_size: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    check_input(x, 3)
    require(len(output_size) == len(stride) == len(padding) == 3 and min(stride) > 0)
    return _unpool(plan, x, indices, output_size, None)


def _fractional_axes(rank: int, x: Tensor, kernel_size: list[int], output_size: list[int]) -> list[Axis]:
    """ATen wants one element to spare in a volume, and none in an image."""
    check_input(x, rank)
    require(len(kernel_size) == len(output_size) == rank and min(*kernel_size, *output_size) > 0)
    axes = list(map(Axis, x.shape[-rank:], output_size, kernel_size))
    require(all(axis.windows + axis.kernel_size - (rank == 2) <= axis.size for axis in axes))
    return axes


def fractional_max_pool(
    rank: int, plan: Builder, x: Tensor, kernel_size: list[int], output_size: list[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    axes, volume = _fractional_axes(rank, x, kernel_size, output_size), as_volume(x, rank)
    require(not (plan.device.is_cpu and x.dtype in HALVES), "the CPU rounds the windows")
    require(samples.dtype is x.dtype and samples.shape[1:] == (volume.shape[1], rank))
    require(samples.shape[0] >= volume.shape[0])
    maxima, indices = (plan.output((*x.shape[:-rank], *output_size), dtype) for dtype in (x.dtype, torch.int64))
    if maxima.numel:
        shape, strides = (*volume.shape[:2], 1, 1, 1), (*samples.strides[:2], 0, 0, 0)
        each = [samples.view(shape, strides, axis * samples.strides[2]) for axis in range(rank)]
        by_axis = each if rank == 3 else (each[1], None, each[0])  # An image's samples start with the width's.
        max_pool.apply(plan, as_volume(maxima, rank), as_volume(indices, rank), volume, volume_axes(axes), by_axis)
    return maxima, indices


def fractional_max_pool_backward(
    rank: int, plan: Builder, grad: Tensor, x: Tensor, kernel_size: list[int], output_size: list[int], indices: Tensor
) -> Tensor:
    _fractional_axes(rank, x, kernel_size, output_size)
    require(grad.shape == (*x.shape[:-rank], *output_size) and grad.dtype is x.dtype)
    return _spread(plan, plan.output(x.shape, x.dtype), grad, indices, rank, "sum")


for _rank in (2, 3):
    op(f"fractional_max_pool{_rank}d")(functools.partial(fractional_max_pool, _rank))
    op(f"fractional_max_pool{_rank}d_backward")(functools.partial(fractional_max_pool_backward, _rank))
