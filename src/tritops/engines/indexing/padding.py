"""Surrounds a tensor with a constant, in one pass over the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise.pointwise import SMALL_RANK
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    convert,
    kernel,
    offset_of,
    program_id,
    unravel_unsigned,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, stride_arguments
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Builder, integer, number, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import Number, Tensor

WARPS = 4
PER_THREAD = 8  # Enough single elements in flight to cover memory's latency. Whole vectors come at least in pairs.
MEDIUM = 1 << 22  # Up to here rows that are padded to any length share one kernel, since a compile costs more.


class Source(NamedTuple):
    data: Pointer
    strides: Tuple


class Interior(NamedTuple):
    """The part of a padded dimension that the source fills."""

    start: Scalar
    length: Scalar


@triton.jit
def _load_padded(
    source: Source, value: Scalar, coordinates: Tuple, slab_start: Scalar, interiors: Tuple, mask: Mask
) -> Tile:
    """The result's elements at these coordinates of a slab, which begins at `slab_start` in the outermost dimension."""
    in_source: Tuple = ()
    for dim in tl.static_range(len(interiors)):
        coordinate = coordinates[dim]
        if dim == len(interiors) - 1:
            coordinate += slab_start
        if len(interiors[dim]) > 0:
            coordinate -= interiors[dim].start
            mask = mask & (coordinate >= 0) & (coordinate < interiors[dim].length)
        in_source = in_source + (coordinate,)
    x = tl.load(source.data + offset_of(in_source, source.strides), mask)
    return tl.where(mask, x, convert(value, x.dtype))


@kernel
def pad(
    pid: Scalar,
    result: Pointer,
    source: Source,
    value: Scalar,
    slab_numel: Scalar,
    slab_height: Scalar,
    sizes: Tuple,
    interiors: Tuple,
    SLABS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The dense result is cut into equal slabs along its outermost dimension, and the source is read once.

    A program writes the same block of each slab, so that they share the divisions that find the coordinates.
    `interiors` has an `Interior` for each dimension, innermost first, or an empty tuple for one that is not padded.
    """
    index = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    coordinates, mask = unravel_unsigned(index, sizes), index < slab_numel
    blocks: Tuple = ()
    for slab in tl.static_range(SLABS):
        blocks = blocks + (_load_padded(source, value, coordinates, slab * slab_height, interiors, mask),)
    for slab in tl.static_range(SLABS):
        tl.store(result + slab * slab_numel + index, blocks[slab], mask)


class _Dimension(NamedTuple):
    """A dimension of the result, with the source's start, length and stride in it."""

    size: int
    start: int = 0
    length: int = 1
    stride: int = 0

    @property
    def is_padded(self) -> bool:
        return self.size != self.length


def _merged(dimensions: Sequence[_Dimension]) -> list[_Dimension]:
    """Innermost first. A dimension absorbs an unpadded one inside it, if the source is contiguous across the two."""
    merged: list[_Dimension] = []
    for outer in dimensions:
        if outer.size == 1 and not outer.is_padded:
            continue
        if merged and not merged[-1].is_padded and outer.stride == merged[-1].stride * merged[-1].size:
            size, _, _, stride = merged.pop()
            outer = _Dimension(outer.size * size, outer.start * size, outer.length * size, stride)
        merged.append(outer)
    return merged


def apply(plan: Builder, result: Tensor, source: Tensor, starts: Sequence[int], value: Number) -> Tensor:
    """Write all of a dense `result`: the source from the coordinates `starts` on, and `value` around it."""
    unmerged = list(map(_Dimension, result.shape, starts, source.shape, source.strides))
    dimensions, small = _merged([unmerged[dim] for dim in reversed(result.order())]), result.numel <= SMALL
    if small:
        dimensions += [_Dimension(1)] * (-len(dimensions) % SMALL_RANK)
    inner, outer, strides = dimensions[0], dimensions[-1], [dimension.stride for dimension in dimensions]
    # A vector must be aligned in both tensors, and lie wholly inside the source or wholly outside it.
    aligned = gcd(source.alignment // source.dtype.itemsize, inner.size, inner.start, inner.length, *strides[1:])
    is_plain = small or (inner.is_padded and result.numel <= MEDIUM)
    vector = 1 if is_plain or inner.stride != 1 else aligned
    slabs = 1 if is_plain or vector > 1 or len(dimensions) == 1 else gcd(outer.size, PER_THREAD)
    block, wide = plan.device.block(WARPS, max(2 * vector, PER_THREAD) // slabs), needs_wide(result, source)
    # Any non-zero number is true, however small.
    value_dtype = torch.float64 if source.dtype is torch.bool and value.kind is float else opmath(source.dtype)

    def interior(dimension: _Dimension) -> Interior:
        return Interior(integer(dimension.start, vector), integer(dimension.length, vector))

    plan.launch(
        pad,
        ceil_div(result.numel // slabs, block),
        pointer(result, vector),
        Source(pointer(source, vector), strides if small else stride_arguments(strides, vector)),
        number(value, value_dtype),
        integer(result.numel // slabs, vector, wide),
        integer(outer.size // slabs, vector, wide),
        [integer(dimension.size, vector) for dimension in dimensions[:-1]],
        [interior(dimension) if dimension.is_padded or small else () for dimension in dimensions],
        warps=WARPS,
        SLABS=slabs,
        BLOCK=block,
        WIDE=wide,
    )
    return result
