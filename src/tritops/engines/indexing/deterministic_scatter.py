"""Writes through tensors of indices with the same result on every run, by sorting the writes as segments.py does.

The selection is split into slices, each under constant indices. A slice's key is where it starts in the target, so the
slices that meet have one key and form one run, which a single program adds up. Only selected elements are touched.
"""

from __future__ import annotations

import dataclasses

import torch
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import segmented_sum
from tritops.engines.indexing.gather import Selection, follow, stop_unless
from tritops.engines.indexing.segmented_sum import SEGMENT, rank_keys
from tritops.engines.indexing.strided_iterator import WARPS, visit
from tritops.engines.language import Pointer, Scalar, Tuple, kernel, offset_of, program_id, store, unravel, widen
from tritops.engines.layout import SMALL, at_least_1d, ceil_div, merge, power_of_two, stride_arguments
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, Builder, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor

MOST_SLICES = 1 << 20  # Comparing all pairs of these takes a good part of a second.
FEW_SLICES = 64  # Even one run of them all is added up sooner than another launch could shorten it.


@kernel
def slice_keys(
    pid: Scalar, walk: Tuple, keys: Pointer, origins: Tuple, indices: Tuple, unit: Scalar, WIDE: tl.constexpr
) -> None:
    """Where each slice starts, in units that keep it within 32 bits, or -1 after a bad index."""
    number, coordinates, mask = visit(pid, walk, WIDE)
    offset, safe = follow(indices, coordinates, mask)
    tl.store(keys + number, tl.where(safe, (offset_of(coordinates, origins) + offset) // unit, -1).to(tl.int32), mask)
    stop_unless(safe, mask)


@kernel
def slice_sort(
    pid: Scalar,
    order: Pointer,
    ranked: Pointer,
    keys: Pointer,
    count: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position, key, rank = rank_keys(pid, keys, count, ROWS, COLUMNS)
    tl.store(order + rank, position, position < count)
    tl.store(ranked + rank, key, position < count)


@kernel
def write_runs(
    pid: Scalar,
    target: Pointer,
    sizes: Tuple,
    strides: Tuple,
    unit: Scalar,
    terms: Pointer,
    order: Pointer,
    ranked: Pointer,
    count: Scalar,
    width: Scalar,
    sums: Tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes some columns of a few sorted slices. Without `sums`, the last of each run is stored. With them,
    the first adds up its run, a whole segment at a time where it can."""
    rank = program_id(pid) // tl.cdiv(width, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program_id(pid) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key = tl.load(ranked + rank, rank < count, other=-1)
    at = target + key.to(tl.int64) * unit + offset_of(unravel(column.to(tl.int64), sizes), strides)
    if len(sums) == 0:
        last = (key >= 0) & (key != tl.load(ranked + rank + 1, rank + 1 < count, other=-1))
        position = tl.load(order + rank, last, other=0).to(tl.int64)
        tl.store(at, tl.load(terms + position * width + column, last & (column < width)), last & (column < width))
    else:
        partials, summed, alpha = sums
        running = (key >= 0) & (key != tl.load(ranked + rank - 1, (rank > 0) & (rank < count), other=-1))
        mask = running & (column < width)
        own = widen(tl.load(at, mask))
        total = tl.zeros((ROWS, COLUMNS), partials.dtype.element_ty)
        while tl.max(running.to(tl.int32)) > 0:
            position = tl.load(order + rank, running, other=0).to(tl.int64)
            starts = running & (rank % SEGMENT == 0) & (rank < summed)
            whole = starts & (key == tl.load(ranked + rank + (SEGMENT - 1), starts, other=-1))
            total += widen(tl.load(terms + position * width + column, running & ~whole & (column < width), other=0))
            total += tl.load(partials + (rank // SEGMENT).to(tl.int64) * width + column, whole & mask, other=0)
            rank += tl.where(whole, SEGMENT, 1)
            running &= key == tl.load(ranked + rank, running & (rank < count), other=-1)
        store(at, own + alpha * total, mask)


def slices(selection: Selection) -> Selection:
    """The first element of each slice."""
    shape = tuple(1 if selection.is_sliced(dim) else size for dim, size in enumerate(selection.shape))
    return dataclasses.replace(selection, shape=shape)


def _keys(plan: Builder, target: Tensor, starts: Selection) -> tuple[Tensor, int]:
    origins, keys = starts.origins(target), plan.empty((starts.numel,), torch.int32)
    steps = [stride for size, stride in zip(origins.shape, origins.strides) if size > 1]
    unit = gcd(*steps, *[at_least_1d(target).strides[dim] for dim in starts.indices]) or 1
    require(target.extent // unit < INT32_LIMIT, "too many rows")
    walk, indices = starts.walk(target, range(len(starts.shape)), [], counters=[origins])
    walk.launch(plan, slice_keys, keys, walk.steps(origins), indices, unit, WIDE=starts.needs_wide(target))
    return keys, unit


def _terms(plan: Builder, selection: Selection, values: Tensor | Number | float, dtype: torch.dtype) -> Tensor:
    """The values with one slice after another."""
    if not isinstance(values, Tensor):
        return pointwise.fill(plan, plan.empty((selection.numel,), dtype), values)
    order = sorted(range(len(selection.shape)), key=selection.is_sliced)
    return pointwise.contiguous(plan, selection.expand(values).permute(order))


def write(
    plan: Builder, target: Tensor, selection: Selection, values: Tensor | Number | float, alpha: Argument | None
) -> None:
    """Add `alpha * values` to the selected elements. Without `alpha`, store the last value that each is given."""
    starts = slices(selection)
    count, width = starts.numel, selection.numel // starts.numel
    plan.needs(torch.int64)
    require(count <= MOST_SLICES and width < INT32_LIMIT, "too many indices to sort")
    plan.slower_if(count > segmented_sum.MAX_INDICES, "many indices")
    (keys, unit), terms = _keys(plan, target, starts), _terms(plan, selection, values, target.dtype)
    order, ranked = plan.empty((count,), torch.int32), plan.empty((count,), torch.int32)
    segmented_sum.launch_sort(plan, slice_sort, order, ranked, keys)
    summed = count // SEGMENT.value if count > FEW_SLICES else 0
    sums = (
        (segmented_sum.sum_segments(plan, terms, order, keys, summed), summed * SEGMENT.value, alpha) if alpha else ()
    )

    across = [dim for dim in reversed(range(len(selection.shape))) if selection.is_sliced(dim)]
    sizes, [strides] = merge(selection.shape, [selection.origins(target).strides], across)
    small = selection.numel <= SMALL
    vector = 1 if small else VECTOR_BYTES // max(target.dtype.itemsize, terms.dtype.itemsize)
    block = plan.device.block(WARPS, max(vector, 4))
    columns = 32 if small else min(power_of_two(width), block)
    plan.launch(
        write_runs,
        ceil_div(count, block // columns) * ceil_div(width, columns),
        pointer(target, vector),
        [integer(size, vector) for size in sizes[:-1]],
        strides if small else stride_arguments(strides, vector),
        integer(unit, vector),
        pointer(terms, vector),
        order,
        ranked,
        count,
        integer(width, vector),
        sums,
        warps=WARPS,
        ROWS=block // columns,
        COLUMNS=columns,
    )
