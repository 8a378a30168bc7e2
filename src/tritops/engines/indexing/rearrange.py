"""Copies that depend on an element's coordinates: flips and triangles."""

from __future__ import annotations

from collections.abc import Collection

import triton.language as tl

from tritops.engines.indexing.strided_iterator import (
    StridedIterator,
    VectorSpace,
    VectorView,
    address,
    block_of_vectors,
)
from tritops.engines.language import Scalar, Tuple, kernel, offset_of
from tritops.engines.layout import needs_wide
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Shape, Tensor


@kernel
def flip(
    pid: Scalar, space: VectorSpace, result: VectorView, source: VectorView, BACKWARDS: tl.constexpr, WIDE: tl.constexpr
) -> None:
    """A program fills one block of the dense result, and reads its source once, through negative strides.

    A vector is loaded in the order of memory, so one that runs BACKWARDS is then reversed in registers.
    """
    vector, coordinates, mask = block_of_vectors(pid, space, WIDE)
    values = tl.load(address(source, coordinates), mask)
    if BACKWARDS:
        values = tl.flip(values, 1)
    tl.store(address(result, (vector,)), values, mask)


def reverse(plan: Builder, result: Tensor, x: Tensor, dims: Collection[int]) -> None:
    """Copy `x` to a dense result, with the elements along `dims` in reverse order."""
    strides = [-stride if dim in dims else stride for dim, stride in enumerate(x.strides)]
    source = x.view(x.shape, strides, sum((x.shape[dim] - 1) * x.strides[dim] for dim in dims))
    iterator = StridedIterator(result.order(), [result, source])
    backwards = iterator.vector > 1 and iterator.inner_stride(source) < 0
    views = iterator.dense_operand(result), iterator.operand(source)
    iterator.launch(plan, flip, *views, BACKWARDS=backwards, WIDE=needs_wide(x))


@kernel
def triangle(
    pid: Scalar,
    space: VectorSpace,
    result: VectorView,
    source: VectorView,
    diagonal_strides: Tuple,
    lane_stride: Scalar,
    first_kept: Scalar,
    IN_PLACE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one block. It reads a vector only if some of it is kept and, in place, if some is also zeroed.

    The number of an element's diagonal is computed as an offset is, from its coordinates and `diagonal_strides`.
    """
    _, coordinates, mask = block_of_vectors(pid, space, WIDE)
    first = offset_of(coordinates, diagonal_strides)  # The diagonals of each vector's first and last elements.
    last = first + (result.LANES - 1) * lane_stride
    if IN_PLACE:
        mask &= tl.minimum(first, last) < first_kept
    values = tl.load(address(source, coordinates), mask & (tl.maximum(first, last) >= first_kept))
    kept = first + tl.arange(0, result.LANES)[None, :] * lane_stride >= first_kept
    tl.store(address(result, coordinates), tl.where(kept, values, tl.zeros_like(values)), mask)


def keep_diagonals(plan: Builder, result: Tensor, x: Tensor, weights: Shape, first_kept: int) -> None:
    """Zero the diagonals before `first_kept`. An element's diagonal is the sum of its coordinates times `weights`."""
    diagonals = x.view(x.shape, weights)
    iterator = StridedIterator(result.order(), [result, x], strides_only=[diagonals])
    views = iterator.operand(result), iterator.operand(x)
    strides = iterator.vector_strides(diagonals), iterator.inner_stride(diagonals)
    iterator.launch(plan, triangle, *views, *strides, first_kept, IN_PLACE=result is x, WIDE=needs_wide(result, x))
