"""Padding with a constant. A negative pad crops."""

from __future__ import annotations

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import padding
from tritops.engines.layout import strides_like, suggested_order
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor, dense_strides
from tritops.runtime.registry import op


@op("constant_pad_nd")
def constant_pad_nd(plan: Builder, x: Tensor, pads: list[int], value: Number) -> Tensor:
    require(len(pads) % 2 == 0 and len(pads) <= 2 * x.ndim)
    shape, starts, cropped = list(x.shape), [0] * x.ndim, x
    for dim, before, after in zip(reversed(range(x.ndim)), pads[::2], pads[1::2]):
        length = x.shape[dim] + min(before, 0) + min(after, 0)
        require(length >= 0)
        cropped = cropped.narrow(dim, max(-before, 0), length)
        shape[dim], starts[dim] = x.shape[dim] + before + after, max(before, 0)
    if max(pads, default=0) <= 0:
        return pointwise.copy(plan, plan.output(shape, x.dtype, strides_like(cropped)), cropped)
    require(all(shape), "empty")
    require(value.fits(x.dtype), "scalar out of range")
    result = plan.output(shape, x.dtype, dense_strides(shape, suggested_order(x)))
    if not cropped.numel:
        return pointwise.fill(plan, result, value)
    return padding.apply(plan, result, cropped, starts, value)
