"""Bicubic and anti-aliased interpolation of images, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.layout import SMALL, suggested_order
from tritops.engines.pooling import interpolation, resample
from tritops.engines.pooling.interpolation import InterpolationWindow
from tritops.ops.nn.upsampling import SCALES, checked_scalings
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor, dense_strides
from tritops.runtime.registry import op

# Past these bounds, a pass for each axis is quicker than one for both, in spite of its image in between.
MAX_TAPS = 100  # A thread waits for them in turn.
MAX_LOADS_PER_ELEMENT = 8  # Of the source and the result together.
MIN_LOADS = 1 << 25  # Fewer take less time than a second launch.

Mode = Callable[..., InterpolationWindow]  # It takes the arguments of `interpolation.cubic`.
BILINEAR: Mode = functools.partial(interpolation.antialiased, interpolation.TRIANGLE)


def _unchanged(size: int) -> InterpolationWindow:
    return interpolation.nearest(size, size, None, 0)


def _windows(
    mode: Mode, dtype: torch.dtype, shape: Sequence[int], sizes: list[int], align: bool, *scales: float | None
) -> list[InterpolationWindow]:
    require(dtype in FLOATS, "unsupported dtype")
    scalings = checked_scalings(shape, sizes, scales)
    if list(shape[2:]) == sizes:
        return list(map(_unchanged, sizes))
    return [mode(*scaling, align, np.float64 if dtype is torch.float64 else np.float32) for scaling in scalings]


def _resize_in_two_passes(
    plan: Builder, result: Tensor, x: Tensor, height: InterpolationWindow, width: InterpolationWindow
) -> Tensor:
    """Both work in the larger tensor's layout.

    Only the pass along the height always moves whole vectors, so it goes first if it shrinks the image, and else last.
    """
    order = suggested_order(x if x.numel > result.numel else result)

    def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return plan.empty(shape, dtype, dense_strides(shape, order))

    target = result if result.is_contiguous(order) else empty(result.shape, result.dtype)
    passes = [(2, height), (3, width)]
    (first_dim, first), (last_dim, last) = passes if height.outputs < height.inputs else passes[::-1]
    between = empty([first.outputs if dim == first_dim else size for dim, size in enumerate(x.shape)], opmath(x.dtype))
    resample.along(plan, between, pointwise.contiguous(plan, x, order), first_dim, first, order)
    resample.along(plan, target, between, last_dim, last, order)
    return result if target is result else pointwise.copy(plan, result, target)


def _resize(plan: Builder, x: Tensor, windows: Sequence[InterpolationWindow], order: Sequence[int] | None) -> Tensor:
    height, width = windows
    shape = (*x.shape[:2], height.outputs, width.outputs)
    result = plan.output(shape, x.dtype, dense_strides(shape, order))
    loads, moved = height.taps * width.taps * result.numel, x.numel + result.numel
    is_wide = height.taps * width.taps > MAX_TAPS and moved > SMALL
    if is_wide or loads > max(MAX_LOADS_PER_ELEMENT * moved, MIN_LOADS):
        return _resize_in_two_passes(plan, result, x, height, width)
    return resample.apply(plan, result, x, windows)


def forward(mode: Mode, plan: Builder, x: Tensor, sizes: list[int], align: bool, *scales: float | None) -> Tensor:
    return _resize(plan, x, _windows(mode, x.dtype, x.shape, sizes, align, *scales), suggested_order(x))


def backward(
    mode: Mode, plan: Builder, grad: Tensor, sizes: list[int], shape: list[int], align: bool, *scales: float | None
) -> Tensor:
    """`shape` is that of the forward op's input."""
    windows = _windows(mode, grad.dtype, shape, sizes, align, *scales)
    require(grad.shape == (*shape[:2], *sizes))
    order = suggested_order(grad) if mode is BILINEAR else None  # ATen's bicubic gradients are contiguous.
    return _resize(plan, grad, [window.transposed() for window in windows], order)


for _name, _mode in (
    ("upsample_bicubic2d", interpolation.cubic),
    ("_upsample_bilinear2d_aa", BILINEAR),
    ("_upsample_bicubic2d_aa", functools.partial(interpolation.antialiased, interpolation.CATMULL_ROM)),
):
    op(_name, exact=SCALES)(functools.partial(forward, _mode))
    op(f"{_name}_backward", exact=SCALES)(functools.partial(backward, _mode))
