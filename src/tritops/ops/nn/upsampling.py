"""Nearest and linear interpolation in one to three dimensions, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tritops.engines.layout import suggested_order
from tritops.engines.pooling import interpolation, resample
from tritops.engines.pooling.interpolation import Band
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor, dense_strides
from tritops.runtime.registry import op

SCALES = ("scales", "scales_d", "scales_h", "scales_w")

Scaling = tuple[int, int, float | None]  # An axis's inputs and outputs, and the scale if the caller gave one.


def _scalings(before: Sequence[int], sizes: list[int], scales: Sequence[float | None]) -> list[Scaling]:
    require(len(before) - 2 == len(sizes) == len(scales) and before[0] >= 0 and min(*before[1:], *sizes) > 0)
    require(max(*before[2:], *sizes) <= resample.MAX_TABLE, "axis too long")
    require(all(scale is None or 1 / resample.MAX_TABLE < scale < resample.MAX_TABLE for scale in scales))
    scalings = list(zip(before[2:], sizes, scales))
    for inputs, outputs, scale in scalings:
        require(inputs == 1 or inputs != outputs or scale in (None, 1), "only some of ATen's kernels heed this scale")
    return scalings


def _nearest(
    centre: float, plan: Builder, x: Tensor, before: Sequence[int], sizes: list[int], *scales: Any, backward: bool
) -> list[Band]:
    require(x.dtype in FLOATS or (x.dtype is torch.uint8 and not backward), "unsupported dtype")
    scalings = _scalings(before, sizes, scales)
    if backward and not plan.device.is_cpu:
        return [interpolation.nearest_inverted(*scaling, centre) for scaling in scalings]
    doubled = any(outputs == 2 * inputs > 2 and scale not in (None, 2) for inputs, outputs, scale in scalings)
    require(not (doubled and plan.device.is_cpu), "only some of ATen's kernels heed this scale")
    found = [interpolation.nearest(*scaling, centre) for scaling in scalings]
    return [band.transposed() for band in found] if backward else found


def _linear(
    plan: Builder, x: Tensor, before: Sequence[int], sizes: list[int], align_corners: bool, *scales: Any, backward: bool
) -> list[Band]:
    require(x.dtype in FLOATS, "unsupported dtype")
    real, scalings = np.float64 if x.dtype is torch.float64 else np.float32, _scalings(before, sizes, scales)
    # The CPU copies each axis that keeps its size, and CUDA only a whole tensor. It shows in how far a NaN spreads.
    copies = plan.device.is_cpu or list(before[2:]) == sizes
    found = [
        interpolation.nearest(inputs, outputs, None, 0)
        if copies and inputs == outputs
        else interpolation.linear(inputs, outputs, scale, align_corners, real)
        for inputs, outputs, scale in scalings
    ]
    return [band.transposed() for band in found] if backward else found


def _forward(kind: Callable[..., list[Band]], plan: Builder, x: Tensor, sizes: list[int], *options: Any) -> Tensor:
    found, shape = kind(plan, x, x.shape, sizes, *options, backward=False), (*x.shape[:2], *sizes)
    return resample.apply(plan, plan.output(shape, x.dtype, dense_strides(shape, suggested_order(x))), x, found)


def _backward(
    kind: Callable[..., list[Band]], plan: Builder, grad: Tensor, sizes: list[int], shape: list[int], *options: Any
) -> Tensor:
    found = kind(plan, grad, shape, sizes, *options, backward=True)
    require(grad.shape == (*shape[:2], *sizes))
    order = None if kind is not _linear and len(sizes) == 3 else suggested_order(grad)
    return resample.apply(plan, plan.output(shape, grad.dtype, dense_strides(shape, order)), grad, found)


for _kind, _names in (
    (functools.partial(_nearest, 0.0), [f"upsample_nearest{rank}d" for rank in (1, 2, 3)]),
    (functools.partial(_nearest, 0.5), [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)]),
    (_linear, ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]),
):
    op(*_names, exact=SCALES)(functools.partial(_forward, _kind))
    op(*[f"{name}_backward" for name in _names], exact=SCALES)(functools.partial(_backward, _kind))
