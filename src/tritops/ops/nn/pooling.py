"""Max and average pooling, with fixed and with adaptive windows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.layout import suggested_order
from tritops.engines.pooling import interpolation, max_pool, resample
from tritops.engines.pooling.interpolation import Band
from tritops.engines.pooling.max_pool import Axis
from tritops.runtime.dtypes import FLOATS, HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor, dense_strides
from tritops.runtime.registry import op


def _check_input(x: Tensor, rank: int) -> None:
    require(x.dtype in FLOATS, "unsupported dtype")
    require(x.ndim in (rank + 1, rank + 2) and all(x.shape[-rank - 1 :]))


def _volume(tensor: Tensor, rank: int) -> Tensor:
    """The five-dimensional view that the engine takes."""
    batched = tensor if tensor.ndim == rank + 2 else tensor.unsqueeze(0)
    return batched if rank == 3 else batched.unsqueeze(3)


def _forward(plan: Builder, x: Tensor, axes: Sequence[Axis], order: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    rank = len(axes)
    shape = (*x.shape[:-rank], *(axis.windows for axis in axes))
    values, indices = (plan.output(shape, dtype, dense_strides(shape, order)) for dtype in (x.dtype, torch.int64))
    if values.numel:
        max_pool.maxima(plan, _volume(values, rank), _volume(indices, rank), _volume(x, rank), _three(axes))
    return values, indices


def _backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    indices: Tensor,
    axes: Sequence[Axis],
    order: Sequence[int] | None,
    gradient: Callable[..., None] = max_pool.gradient,
) -> Tensor:
    rank = len(axes)
    require(grad.shape == indices.shape == (*x.shape[:-rank], *(axis.windows for axis in axes)))
    require(grad.dtype is x.dtype and indices.dtype is torch.int64)
    result = plan.output(x.shape, x.dtype, dense_strides(x.shape, order))
    if not grad.numel:
        require(not result.numel)
        return pointwise.fill(plan, result, 0)
    gradient(plan, _volume(result, rank), _volume(grad, rank), _volume(indices, rank), _three(axes))
    return result


def _three(axes: Sequence[Axis]) -> Sequence[Axis]:
    return axes if len(axes) == 3 else (axes[0], Axis(1, 1), axes[1])


def _adaptive_axes(x: Tensor, counts: Sequence[int], rank: int) -> list[Axis]:
    _check_input(x, rank)
    require(len(counts) == rank and min(counts) >= 0)
    return list(map(Axis, x.shape[-rank:], counts))


@op("adaptive_max_pool3d")
def adaptive_max_pool3d(plan: Builder, x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    return _forward(plan, x, _adaptive_axes(x, counts, 3), None)


@op("adaptive_max_pool3d_backward")
def adaptive_max_pool3d_backward(
    plan: Builder, grad: Tensor, x: Tensor, indices: Tensor, gradient: Callable[..., None] = max_pool.gradient
) -> Tensor:
    """A specialist may bring a `gradient` of its own."""
    return _backward(plan, grad, x, indices, _adaptive_axes(x, grad.shape[-3:], 3), None, gradient)


@op("adaptive_max_pool2d")
def adaptive_max_pool2d(plan: Builder, x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    return _forward(plan, x, _adaptive_axes(x, counts, 2), suggested_order(x))


@op("adaptive_max_pool2d_backward")
def adaptive_max_pool2d_backward(plan: Builder, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _backward(plan, grad, x, indices, _adaptive_axes(x, grad.shape[-2:], 2), suggested_order(x))


def _sliding_axes(
    x: Tensor,
    taps: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    rank: int = 2,
) -> list[Axis]:
    _check_input(x, rank)
    settings = taps, stride or taps, padding, dilation
    require(all(len(setting) in (1, rank) for setting in settings))
    axes = []
    for size, width, step, pad, gap in zip(x.shape[-rank:], *(setting * rank for setting in settings)):
        require(min(width, step, gap) > 0 and 0 <= pad <= width // 2)
        require(not pad or size >= gap, "a window lies in the padding")
        count = (size + 2 * pad - gap * (width - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        count -= ceil_mode and (count - 1) * step >= size + pad
        require(count > 0)
        axes.append(Axis(size, count, width, step, pad, gap))
    return axes


@op("max_pool2d_with_indices")
def max_pool2d(plan: Builder, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    return _forward(plan, x, _sliding_axes(x, *window), suggested_order(x))


@op("max_pool2d_with_indices_backward")
def max_pool2d_backward(plan: Builder, grad: Tensor, x: Tensor, *window_and_indices: Any) -> Tensor:
    *window, indices = window_and_indices
    return _backward(plan, grad, x, indices, _sliding_axes(x, *window), suggested_order(x))


def _average(plan: Builder, grad: Tensor | None, x: Tensor, means: Sequence[Band]) -> Tensor:
    """The pooled input or, given `grad`, the input's gradient."""
    rank = len(means)
    pooled = (*x.shape[:-rank], *(band.outputs for band in means))
    if grad:
        require(grad.shape == pooled and grad.dtype is x.dtype)
        means = [band.transposed() for band in means]
    shape, order = x.shape if grad else pooled, suggested_order(x) if rank == 2 else None
    return resample.apply(plan, plan.output(shape, x.dtype, dense_strides(shape, order)), grad or x, means)


def _sliding_average(rank: int, plan: Builder, grad: Tensor | None, x: Tensor, *window: Any) -> Tensor:
    taps, stride, padding, ceil_mode, count_padding, divisor = window
    axes = _sliding_axes(x, taps, stride, padding, [1], ceil_mode, rank)
    require(divisor != 0 and (rank == 2 or all(axis.size >= axis.taps for axis in axes)))
    require(rank == 2 or not (plan.device.is_cpu and x.dtype in HALVES), "unsupported dtype")
    divisors = [divisor, *[divisor and 1] * (rank - 1)]
    means = [interpolation.average(axis, count_padding, share) for axis, share in zip(axes, divisors)]
    return _average(plan, grad, x, means)


def _adaptive_average(rank: int, plan: Builder, grad: Tensor | None, x: Tensor, counts: Sequence[int] = ()) -> Tensor:
    axes = _adaptive_axes(x, grad.shape[-rank:] if grad else counts, rank)
    require(all(axis.windows for axis in axes), "empty")
    return _average(plan, grad, x, list(map(interpolation.average, axes)))


def _without_gradient(planner: Callable[..., Tensor], plan: Builder, *arguments: Any) -> Tensor:
    return planner(plan, None, *arguments)


for _name, _planner in (
    ("avg_pool2d", functools.partial(_sliding_average, 2)),
    ("avg_pool3d", functools.partial(_sliding_average, 3)),
    ("_adaptive_avg_pool2d", functools.partial(_adaptive_average, 2)),
    ("_adaptive_avg_pool3d", functools.partial(_adaptive_average, 3)),
):
    op(_name)(functools.partial(_without_gradient, _planner))
    op(f"{_name}_backward")(_planner)
