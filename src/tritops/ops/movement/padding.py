"""Padding with a constant, in one pass. A negative pad crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, convert, kernel, offset_of, program_id
from tritops.engines.layout import SMALL, ceil_div, needs_wide, stride_arguments, strides_like, suggested_order
from tritops.engines.pooling.resample import unravel_unsigned
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, integer, number, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import Number, Tensor, dense_strides
from tritops.runtime.registry import op

WARPS = 4
PER_THREAD = 8  # Enough single elements in flight to cover memory's latency. Whole vectors come at least in pairs.


@triton.jit
def _padded(source: Tuple, value: Scalar, coordinates: Tuple, further: Scalar, margins: Tuple, inside: Mask) -> Tile:
    """The result `further` along its outermost dimension. A padded dimension has its margin and the source's length."""
    shifted: Tuple = ()
    for dim in tl.static_range(len(margins)):
        coordinate = coordinates[dim]
        if dim == len(margins) - 1:
            coordinate += further
        if len(margins[dim]) > 0:
            coordinate -= margins[dim][0]
            inside = inside & (coordinate >= 0) & (coordinate < margins[dim][1])
        shifted = shifted + (coordinate,)
    x = tl.load(source[0] + offset_of(shifted, source[1]), inside)
    return tl.where(inside, x, convert(value, x.dtype))


@kernel
def pad(
    pid: Scalar,
    result: Pointer,
    source: Tuple,
    value: Scalar,
    numel: Scalar,
    height: Scalar,
    sizes: Tuple,
    margins: Tuple,
    SLABS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The dense result is cut into slabs of `numel` elements and `height` outermost coordinates. A program writes the
    same block of each, so that they share the divisions."""
    index = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    coordinates, mask = unravel_unsigned(index, sizes), index < numel
    blocks: Tuple = ()
    for slab in tl.static_range(SLABS):
        blocks = blocks + (_padded(source, value, coordinates, slab * height, margins, mask),)
    for slab in tl.static_range(SLABS):
        tl.store(result + slab * numel + index, blocks[slab], mask)


class _Dimension(NamedTuple):
    size: int
    margin: int = 0  # Where the source begins.
    length: int = 1
    stride: int = 0

    @property
    def is_padded(self) -> bool:
        return self.size != self.length


def _merged(dimensions: Sequence[_Dimension]) -> list[_Dimension]:
    """Innermost first. A dimension absorbs an unpadded one inside it, if the source runs on from one to the other."""
    merged: list[_Dimension] = []
    for outer in dimensions:
        if outer.size == 1 and not outer.is_padded:
            continue
        if merged and not merged[-1].is_padded and outer.stride == merged[-1].stride * merged[-1].size:
            size, _, _, stride = merged.pop()
            outer = _Dimension(outer.size * size, outer.margin * size, outer.length * size, stride)
        merged.append(outer)
    return merged


def _launch(plan: Builder, result: Tensor, x: Tensor, margins: Sequence[int], value: Number) -> None:
    unmerged = list(map(_Dimension, result.shape, margins, x.shape, x.strides))
    dimensions, small = _merged([unmerged[dim] for dim in reversed(result.order())]), result.numel <= SMALL
    if small:
        dimensions += [_Dimension(1)] * (-len(dimensions) % pointwise.SMALL_RANK)
    (*inner, step), strides = dimensions[0], [dimension.stride for dimension in dimensions]
    whole = gcd(x.alignment // x.dtype.itemsize, *inner, *strides[1:])
    vector = 1 if small or step != 1 else whole
    slabs = 1 if small or vector > 1 or len(dimensions) == 1 else gcd(dimensions[-1].size, PER_THREAD)
    block, wide = plan.device.block(WARPS, max(2 * vector, PER_THREAD) // slabs), needs_wide(result, x)
    kind = torch.float64 if x.dtype is torch.bool and value.kind is float else opmath(x.dtype)
    plan.launch(
        pad,
        ceil_div(result.numel // slabs, block),
        pointer(result, vector),
        (pointer(x, vector), strides if small else stride_arguments(strides, vector)),
        number(value, kind),
        integer(result.numel // slabs, vector, wide),
        integer(dimensions[-1].size // slabs, vector, wide),
        [integer(dimension.size, vector) for dimension in dimensions[:-1]],
        [(integer(d.margin, vector), integer(d.length, vector)) if d.is_padded or small else () for d in dimensions],
        warps=WARPS,
        SLABS=slabs,
        BLOCK=block,
        WIDE=wide,
    )


@op("constant_pad_nd")
def constant_pad_nd(plan: Builder, x: Tensor, pads: list[int], value: Number) -> Tensor:
    require(len(pads) % 2 == 0 and len(pads) <= 2 * x.ndim)
    shape, margins, kept = list(x.shape), [0] * x.ndim, x
    for dim, before, after in zip(reversed(range(x.ndim)), pads[::2], pads[1::2]):
        length = x.shape[dim] + min(before, 0) + min(after, 0)
        require(length >= 0)
        kept = kept.narrow(dim, max(-before, 0), length)
        shape[dim], margins[dim] = x.shape[dim] + before + after, max(before, 0)
    if max(pads, default=0) <= 0:
        return pointwise.copy(plan, plan.output(shape, x.dtype, strides_like(kept)), kept)
    require(all(shape), "empty")
    require(value.fits(x.dtype), "scalar out of range")
    result = plan.output(shape, x.dtype, dense_strides(shape, suggested_order(x)))
    if not kept.numel:
        return pointwise.fill(plan, result, value)
    _launch(plan, result, kept, margins, value)
    return result
