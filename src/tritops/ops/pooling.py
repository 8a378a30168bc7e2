"""Max pooling, with fixed and with adaptive windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritops.engines import pointwise, windows
from tritops.engines.layout import suggested_order
from tritops.engines.windows import Axis
from tritops.runtime.builder import Builder
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.registry import op
from tritops.runtime.specs import Tensor, dense_strides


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
        windows.maxima(plan, _volume(values, rank), _volume(indices, rank), _volume(x, rank), _three(axes))
    return values, indices


def _backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    indices: Tensor,
    axes: Sequence[Axis],
    order: Sequence[int] | None,
    gradient: Callable[..., None] = windows.gradient,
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


@op("adaptive_max_pool3d")
def adaptive_max_pool3d(plan: Builder, x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    _check_input(x, 3)
    require(len(counts) == 3 and min(counts) >= 0)
    return _forward(plan, x, list(map(Axis, x.shape[-3:], counts)), None)


@op("adaptive_max_pool3d_backward")
def adaptive_max_pool3d_backward(
    plan: Builder, grad: Tensor, x: Tensor, indices: Tensor, gradient: Callable[..., None] = windows.gradient
) -> Tensor:
    """A specialist may bring a `gradient` of its own."""
    _check_input(x, 3)
    require(grad.ndim == x.ndim)
    return _backward(plan, grad, x, indices, list(map(Axis, x.shape[-3:], grad.shape[-3:])), None, gradient)


def _sliding_axes(
    x: Tensor, taps: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> list[Axis]:
    _check_input(x, 2)
    settings = taps, stride or taps, padding, dilation
    require(all(len(pair) in (1, 2) for pair in settings))
    axes = []
    for size, width, step, pad, gap in zip(x.shape[-2:], *((pair[0], pair[-1]) for pair in settings)):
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
