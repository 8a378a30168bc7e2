"""Copying sliding windows out of a tensor, and adding them back: im2col, col2im and the gradient of `unfold`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritops.engines.layout import wrap_dim
from tritops.engines.movement import remap, rules
from tritops.engines.pooling.windows import Axis
from tritops.runtime.compilation.variants import const
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


def _axis(size: int, kernel_size: int, dilation: int, padding: int, stride: int) -> Axis:
    require(min(size, kernel_size, dilation, stride) > 0 and padding >= 0)
    require(size + 2 * padding + stride + dilation < INT32_LIMIT, "volume too large")
    windows = (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
    require(windows > 0)
    return Axis(size, windows, kernel_size, stride, padding, dilation)


def _image_axes(sizes: Sequence[int], settings: Sequence[list[int]]) -> list[Axis]:
    """The settings are the kernel's size, the dilation, the padding and the stride."""
    require(all(len(pair) == 2 for pair in (sizes, *settings)))
    return list(map(_axis, sizes, *settings))


def _windows_over(dim: int, axis: Axis, window_stride: int, element_stride: int) -> remap.Axis:
    """For the sum along the result's `dim`. The strides are those between windows and within one, in the source."""
    steps = [(axis.stride, axis.windows, window_stride), (axis.dilation, axis.kernel_size, element_stride)]
    (long, long_count, long_stride), (short, short_count, short_stride) = (
        steps if axis.stride >= axis.dilation else steps[::-1]
    )
    lattice = rules.Lattice(axis.padding, long, long_count, const(1) if short == 1 else short, short_count)
    return remap.Axis({dim: 1}, [long_stride, short_stride], lattice)


@op("im2col")
def im2col(plan: Builder, x: Tensor, *settings: list[int]) -> Tensor:
    require(x.dtype in FLOATS or x.dtype is torch.bool, "unsupported dtype")
    require(x.ndim in (3, 4) and x.shape[-3])
    axes, (*batch, channels) = _image_axes(x.shape[-2:], settings), x.shape[:-2]
    kernel_sizes, windows = [axis.kernel_size for axis in axes], [axis.windows for axis in axes]
    result = plan.output((*batch, channels * math.prod(kernel_sizes), math.prod(windows)), x.dtype)
    x = remap.readable(plan, x, free=range(x.ndim - 2))
    mapped = [
        remap.Axis({dim: axis.dilation, dim + 2: axis.stride}, [x.strides[dim]], rules.Padded(axis.size, axis.padding))
        for dim, axis in enumerate(axes, x.ndim - 2)
    ]
    remap.copy(plan, rules.zero_padded, result.view((*batch, channels, *kernel_sizes, *windows)), x, mapped)
    return result


@op("col2im")
def col2im(plan: Builder, columns: Tensor, output_size: list[int], *settings: list[int]) -> Tensor:
    require(columns.dtype in FLOATS, "unsupported dtype")
    require(columns.ndim in (2, 3) and all(columns.shape[-2:]))
    (height, width), (*batch, rows, windows) = _image_axes(output_size, settings), columns.shape
    area = height.kernel_size * width.kernel_size
    require(rows % area == 0 and windows == height.windows * width.windows)
    result = plan.output((*batch, rows // area, *output_size), columns.dtype)
    columns = remap.readable(plan, columns)
    *batch_strides, row_stride, window_stride = columns.strides
    by_channel = columns.view(
        (*batch, rows // area, area, windows), (*batch_strides, area * row_stride, *columns.strides[-2:])
    )
    mapped = [
        _windows_over(result.ndim - 1, width, window_stride, row_stride),
        _windows_over(result.ndim - 2, height, width.windows * window_stride, width.kernel_size * row_stride),
    ]
    return remap.add_up(plan, rules.lattice_points, result, by_channel, mapped)


@op("unfold_backward")
def unfold_backward(plan: Builder, grad: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    require(grad.dtype in FLOATS, "unsupported dtype")
    require(shape and grad.numel, "empty")
    dim = int(wrap_dim(dim, len(shape)))
    axis = _axis(shape[dim], size, 1, 0, step)
    require(grad.shape == (*shape[:dim], axis.windows, *shape[dim + 1 :], size))
    mapped = [_windows_over(dim, axis, grad.strides[dim], grad.strides[-1])]
    return remap.add_up(plan, rules.lattice_points, plan.output(shape, grad.dtype), grad, mapped)
