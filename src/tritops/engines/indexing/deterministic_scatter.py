"""Writes through tensors of indices with the same result every time, by sorting the writes as segmented_sum.py does.

The selection is split into slices, within each of which the indices are constant. A slice's key is where it starts in
the target. So the slices that collide have one key and form one segment, which a single program adds up. Only selected
elements are touched.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import segmented_sum
from tritops.engines.indexing.gather import Indices, Selection, assert_in_bounds, indexed_offsets
from tritops.engines.indexing.segmented_sum import CHUNK, rank_keys
from tritops.engines.indexing.strided_iterator import WARPS, VectorSpace, block_of_vectors
from tritops.engines.language import Pointer, Scalar, Tuple, kernel, offset_of, program_id, store, unravel, widen
from tritops.engines.layout import SMALL, at_least_1d, ceil_div, merge, power_of_two, stride_arguments
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, Builder, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor

MAX_SLICES = 1 << 20  # Comparing all pairs of these takes a good part of a second.
FEW_SLICES = 64  # Even one segment of them all is added up sooner than a launch of `chunk_sums` could shorten it.

Source = Tensor | Number | float


@kernel
def slice_keys(
    pid: Scalar, space: VectorSpace, keys: Pointer, strides: Tuple, indices: Indices, unit: Scalar, WIDE: tl.constexpr
) -> None:
    """A program reads the indices of one block of slices once, and writes where each slice starts in the target.

    A key counts in steps of `unit` elements, which keeps it within 32 bits. It is -1 for an index out of bounds.
    """
    position, coordinates, mask = block_of_vectors(pid, space, WIDE)
    offset, in_bounds = indexed_offsets(indices, coordinates, mask)
    destination = keys + position
    key = tl.where(in_bounds, (offset_of(coordinates, strides) + offset) // unit, -1)
    tl.store(destination, key.to(tl.int32), mask)
    assert_in_bounds(in_bounds, mask)


@kernel
def slice_sort(
    pid: Scalar,
    order: Pointer,
    sorted_keys: Pointer,
    keys: Pointer,
    count: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sort by `rank_keys`, and write the position and the key that have each rank."""
    position, key, rank = rank_keys(pid, keys, count, ROWS, COLUMNS)
    tl.store(order + rank, position, position < count)
    tl.store(sorted_keys + rank, key, position < count)


class Summation(NamedTuple):
    partials: Pointer  # From `sum_chunks`.
    covered: Scalar  # The ranks below this lie in chunks that it has seen.
    alpha: Scalar


@kernel
def write_segments(
    pid: Scalar,
    target: Pointer,
    slice_sizes: Tuple,
    slice_strides: Tuple,
    unit: Scalar,
    terms: Pointer,
    order: Pointer,
    sorted_keys: Pointer,
    count: Scalar,
    width: Scalar,
    summation: Summation,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes some columns of a few slices of consecutive rank. No term is read more than once.

    If `summation` is None, the last slice of each segment is stored. Otherwise the row of a segment's first slice adds
    the whole segment to the target, a chunk at a time where it can.
    """
    rank = program_id(pid) // tl.cdiv(width, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program_id(pid) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key = tl.load(sorted_keys + rank, rank < count, other=-1)
    destination = target + key.to(tl.int64) * unit + offset_of(unravel(column.to(tl.int64), slice_sizes), slice_strides)
    if summation is None:
        last = (key >= 0) & (key != tl.load(sorted_keys + rank + 1, rank + 1 < count, other=-1))
        position = tl.load(order + rank, last, other=0).to(tl.int64)
        term = tl.load(terms + position * width + column, last & (column < width))
        tl.store(destination, term, last & (column < width))
    else:
        partials, covered, alpha = summation
        # A row is active from the start of its segment until its rank passes the end.
        active = (key >= 0) & (key != tl.load(sorted_keys + rank - 1, (rank > 0) & (rank < count), other=-1))
        mask = active & (column < width)
        initial = widen(tl.load(destination, mask))
        total = tl.zeros((ROWS, COLUMNS), partials.dtype.element_ty)
        while tl.max(active.to(tl.int32)) > 0:
            position = tl.load(order + rank, active, other=0).to(tl.int64)
            starts_chunk = active & (rank % CHUNK == 0) & (rank < covered)
            by_chunk = starts_chunk & (key == tl.load(sorted_keys + rank + (CHUNK - 1), starts_chunk, other=-1))
            total += widen(tl.load(terms + position * width + column, active & ~by_chunk & (column < width), other=0))
            total += tl.load(partials + (rank // CHUNK).to(tl.int64) * width + column, by_chunk & mask, other=0)
            rank += tl.where(by_chunk, CHUNK, 1)
            active &= key == tl.load(sorted_keys + rank, active & (rank < count), other=-1)
        store(destination, initial + alpha * total, mask)


def slice_starts(selection: Selection) -> Selection:
    """The first element of each slice."""
    shape = tuple(1 if selection.is_sliced(dim) else size for dim, size in enumerate(selection.shape))
    return dataclasses.replace(selection, shape=shape)


def _keys(plan: Builder, target: Tensor, starts: Selection) -> tuple[Tensor, int]:
    """The slices' keys, and the number of elements in their unit."""
    restrided, keys = starts.restride(target), plan.empty((starts.numel,), torch.int32)
    strides = [stride for size, stride in zip(restrided.shape, restrided.strides) if size > 1]
    unit = gcd(*strides, *[at_least_1d(target).strides[dim] for dim in starts.indices]) or 1
    require(target.extent // unit < INT32_LIMIT, "too many rows")
    iterator, indices = starts.iterate(target, range(len(starts.shape)), [], strides_only=[restrided])
    arguments = keys, iterator.vector_strides(restrided), indices, unit
    iterator.launch(plan, slice_keys, *arguments, WIDE=starts.needs_wide(target))
    return keys, unit


def _terms(plan: Builder, selection: Selection, source: Source, dtype: torch.dtype) -> Tensor:
    """The source as a contiguous matrix, with a row for each slice."""
    if not isinstance(source, Tensor):
        return pointwise.fill(plan, plan.empty((selection.numel,), dtype), source)
    order = sorted(range(len(selection.shape)), key=selection.is_sliced)
    return pointwise.contiguous(plan, selection.expand(source).permute(order))


def write(plan: Builder, target: Tensor, selection: Selection, source: Source, alpha: Argument | None) -> None:
    """Add `alpha * source` to the selected elements. Without `alpha`, store the last value that each is given."""
    starts = slice_starts(selection)
    count, width = starts.numel, selection.numel // starts.numel
    plan.needs(torch.int64)
    require(count <= MAX_SLICES and width < INT32_LIMIT, "too many indices to sort")
    plan.slower_if(count > segmented_sum.MAX_INDICES, "many indices")

    (keys, unit), terms = _keys(plan, target, starts), _terms(plan, selection, source, target.dtype)
    order, sorted_keys = plan.empty((count,), torch.int32), plan.empty((count,), torch.int32)
    segmented_sum.launch_sort(plan, slice_sort, order, sorted_keys, keys)
    chunks, summation = count // CHUNK.value if count > FEW_SLICES else 0, None
    if alpha:
        summation = Summation(segmented_sum.sum_chunks(plan, terms, order, keys, chunks), chunks * CHUNK.value, alpha)

    sliced = [dim for dim in reversed(range(len(selection.shape))) if selection.is_sliced(dim)]
    sizes, [strides] = merge(selection.shape, [selection.restride(target).strides], sliced)
    small = selection.numel <= SMALL
    vector = 1 if small else VECTOR_BYTES // max(target.dtype.itemsize, terms.dtype.itemsize)
    block = plan.device.block(WARPS, max(vector, 4))
    columns = 32 if small else min(power_of_two(width), block)
    plan.launch(
        write_segments,
        ceil_div(count, block // columns) * ceil_div(width, columns),
        pointer(target, vector),
        [integer(size, vector) for size in sizes[:-1]],
        strides if small else stride_arguments(strides, vector),
        integer(unit, vector),
        pointer(terms, vector),
        order,
        sorted_keys,
        count,
        integer(width, vector),
        summation,
        warps=WARPS,
        ROWS=block // columns,
        COLUMNS=columns,
    )
