"""Copies in which a rule finds each element's source along some axes, and the sums that are their gradients.

The rules are in `rules.py`. A gradient gathers its terms, so it needs no atomics.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing.strided_iterator import (
    WARPS,
    StridedIterator,
    VectorSpace,
    VectorView,
    address,
    block_of_vectors,
)
from tritops.engines.language import Function, Kernel, Pointer, Scalar, Tuple, kernel, offset_of, store, unravel, widen
from tritops.engines.layout import SMALL, needs_wide, stride_arguments
from tritops.runtime.compilation.variants import const
from tritops.runtime.planning.builder import Builder, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

PER_THREAD = 8  # Enough single elements in flight to cover memory's latency.
SUM_WARPS = 1  # A program takes the steps of its element with the most terms, and a lone warp waits for no other's.
SUMS_PER_THREAD = 16  # A core holds few such programs, so each needs more elements in flight.
VECTORS_PER_THREAD = 2  # A whole sector, so that no two programs read the same one.


class Axis(NamedTuple):
    """An axis along which a rule finds the source."""

    weights: dict[int, int]  # An element's position is the sum of its coordinates in these dimensions times these.
    strides: Sequence[int]  # In the source, for each coordinate that the rule gives.
    settings: tuple[object, ...]  # The rule's last argument.


class Slabs(NamedTuple):
    """Neighbouring parts of a dimension that no rule touches. They share the arithmetic that finds a source."""

    result_stride: Scalar
    source_stride: Scalar
    COUNT: tl.constexpr
    lane_stride: Scalar = None  # In the result, if only the source runs along that dimension and is read in vectors.


@triton.jit
def _targets(result: VectorView, source: VectorView, slabs: Slabs, coordinates: Tuple) -> Pointer:
    """In the first slab."""
    targets = address(result, coordinates)
    if slabs.lane_stride is not None:
        targets = targets + tl.arange(0, source.LANES)[None, :] * slabs.lane_stride
    return targets


@triton.jit
def _positions(coordinates: Tuple, weights: Tuple) -> Tuple:
    positions: Tuple = ()
    for axis in tl.static_range(len(weights)):
        positions = positions + (offset_of(coordinates, weights[axis]),)
    return positions


@kernel
def remap(
    pid: Scalar,
    space: VectorSpace,
    result: VectorView,
    source: VectorView,
    slabs: Slabs,
    weights: Tuple,
    strides: Tuple,
    settings: Tuple,
    FORMULA: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program writes the same block of each slab, with one load for each vector. What has no source is zero."""
    _, coordinates, mask = block_of_vectors(pid, space, WIDE)
    positions, origin, found = _positions(coordinates, weights), address(source, coordinates), mask
    for axis in tl.static_range(len(positions)):
        place, found = FORMULA(positions[axis], found, settings[axis])
        origin += offset_of(place, strides[axis])
    blocks: Tuple = ()
    for slab in tl.static_range(slabs.COUNT):
        blocks = blocks + (tl.load(origin + slab * slabs.source_stride, found, other=0),)
    for slab in tl.static_range(slabs.COUNT):
        tl.store(_targets(result, source, slabs, coordinates) + slab * slabs.result_stride, blocks[slab], mask)


@kernel
def fold(
    pid: Scalar,
    space: VectorSpace,
    result: VectorView,
    source: VectorView,
    slabs: Slabs,
    weights: Tuple,
    strides: Tuple,
    settings: Tuple,
    FORMULA: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program writes the same block of each slab. Each element of the source is a term of one sum, and is read once.

    Along each axis a block takes as many steps as its element with the most terms.
    """
    _, coordinates, mask = block_of_vectors(pid, space, WIDE)
    positions, corner = _positions(coordinates, weights), address(source, coordinates)
    lengths: Tuple = ()
    steps = 1
    for axis in tl.static_range(len(positions)):
        _place, _found, terms = FORMULA(positions[axis], 0, mask, settings[axis])
        length = tl.max(tl.where(mask, tl.maximum(terms, 1), 1))
        lengths, steps = lengths + (length,), steps * length
    totals: Tuple = ()
    for _slab in tl.static_range(slabs.COUNT):
        totals = totals + (widen(tl.zeros(corner.shape, source.data.dtype.element_ty)),)
    for step in range(steps):
        term, origin, found = unravel(step, lengths), corner, mask
        for axis in tl.static_range(len(positions)):
            place, found, _terms = FORMULA(positions[axis], term[axis], found, settings[axis])
            origin += offset_of(place, strides[axis])
        added: Tuple = ()
        for slab in tl.static_range(slabs.COUNT):
            added = added + (totals[slab] + widen(tl.load(origin + slab * slabs.source_stride, found, other=0)),)
        totals = added
    for slab in tl.static_range(slabs.COUNT):
        store(_targets(result, source, slabs, coordinates) + slab * slabs.result_stride, totals[slab], mask)


def _vector_dim(source: Tensor, free: Iterable[int]) -> int | None:
    """Which of the `free` dimensions holds aligned vectors of the source, as the channels do with channels last."""
    vector = VECTOR_BYTES // source.dtype.itemsize
    for dim in free:
        if source.strides[dim] == 1 and source.shape[dim] % vector == 0 and source.alignment == VECTOR_BYTES:
            return None if any(stride % vector for other, stride in enumerate(source.strides) if other != dim) else dim
    return None


def readable(plan: Builder, source: Tensor, order: Sequence[int] | None = None, free: Iterable[int] = ()) -> Tensor:
    """The source or, if a large one runs along another dimension than the result's `order`, a copy in that order.

    It needs none if it has vectors along one of the `free` dimensions, which no axis will name.
    """
    inner = order[-1] if order else -1
    if source.numel <= SMALL or source.shape[inner] == 1 or source.strides[inner] <= 1:
        return source
    return pointwise.contiguous(plan, source, order) if _vector_dim(source, free) is None else source


def _launch(
    entry: Kernel, plan: Builder, rule: Function, result: Tensor, source: Tensor, axes: Sequence[Axis], wide: bool
) -> None:
    free = [dim for dim in range(result.ndim) if not any(dim in axis.weights for axis in axes)]
    steps = [stride for axis in axes for stride in axis.strides]
    shape, targets = list(result.shape), list(result.strides)
    corners = [source.strides[dim] if dim in free else 0 for dim in range(result.ndim)]

    def iterate(per_thread: int | None) -> tuple[StridedIterator, list[Tensor], list[Tensor]]:
        operands = [result.view(shape, targets), source.view(shape, corners)]
        positions = [result.view(shape, [axis.weights.get(dim, 0) for dim in range(result.ndim)]) for axis in axes]
        return StridedIterator(result.order(), operands, positions, steps, (), per_thread), operands, positions

    def take_slabs(dim: int, count: int, lanes: int) -> Slabs:
        """A thread takes `count` neighbouring slabs of `lanes` slices each."""
        strides = [integer(each[dim] * lanes, lanes, wide) for each in (targets, corners)]
        lane_stride = integer(targets[dim], wide=wide) if lanes > 1 else None
        shape[dim] //= count * lanes
        targets[dim] *= count * lanes
        corners[dim] *= count * lanes
        return Slabs(strides[0], strides[1], const(count), lane_stride)

    slabs, vector_dim = Slabs(const(0), const(0), const(1)), _vector_dim(source, free)
    iterator, operands, positions = iterate(None)
    lanes, warps = iterator.vector, WARPS
    if vector_dim is not None and targets[vector_dim] > 1 and not iterator.small:
        lanes = VECTOR_BYTES // source.dtype.itemsize
        slabs = take_slabs(vector_dim, int(gcd(shape[vector_dim] // lanes, VECTORS_PER_THREAD)), lanes)
        iterator, operands, positions = iterate(1)
    elif iterator.vector == 1 and not iterator.small:
        warps, per_thread = (SUM_WARPS, SUMS_PER_THREAD) if entry is fold else (WARPS, PER_THREAD)
        counts = {dim: int(gcd(shape[dim], per_thread)) for dim in free}
        count = max(counts.values(), default=1)
        if count > 1:
            slabs = take_slabs(max(counts, key=counts.__getitem__), count, 1)
        iterator, operands, positions = iterate(per_thread // count)
    result_view, source_view = map(iterator.operand, operands)
    if slabs.lane_stride is not None:
        strides = stride_arguments(iterator.all_strides(operands[1]), lanes, inner=None)
        source_view = VectorView(pointer(source), strides, const(lanes))
    iterator.launch(
        plan,
        entry,
        result_view,
        source_view,
        slabs,
        [*map(iterator.vector_strides, positions)],
        [[integer(stride, lanes) for stride in axis.strides] for axis in axes],
        [axis.settings for axis in axes],
        warps=warps,
        FORMULA=rule,
        WIDE=wide,
    )


def copy(plan: Builder, rule: Function, result: Tensor, source: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Write all of a dense `result`. The dimensions that no axis names have the same numbers in the source."""
    if result.numel:
        _launch(remap, plan, rule, result, source, axes, needs_wide(result, source))
    return result


def add_up(plan: Builder, rule: Function, result: Tensor, source: Tensor, axes: Sequence[Axis]) -> Tensor:
    """As `copy`, for a rule that gives the terms of a sum."""
    if result.numel:
        _launch(fold, plan, rule, result, source, axes, needs_wide(result, source))
    return result
