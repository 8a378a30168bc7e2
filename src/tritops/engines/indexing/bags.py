"""Reduces bags of a table's rows, where offsets cut a list of rows into bags. It also gives the gradients."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.indexing import segmented_sum
from tritops.engines.indexing.gather import assert_in_bounds
from tritops.engines.indexing.segmented_sum import SharedRows
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    divide,
    kernel,
    larger,
    offset_of,
    program_id,
    smaller,
    store,
    unravel,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, power_of_two, stride_arguments
from tritops.engines.sort import sorting
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, integer, number, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor

WARPS = 4
LOADS = tl.constexpr(4)  # Rows that a bag has in flight, since each waits for its index.
MAX_RANKED = 1 << 13  # Up to here comparing all pairs of indices takes less than a merge sort's launches.
LONG_BAG = 32  # Rows. Past this, waiting for each in turn takes longer than a launch.
PROGRAMS_PER_CORE = 8  # With fewer, nothing hides those waits.
SMALL_COLUMNS = 32  # Small calls all have this tile, so that they share a kernel.

# "argmax" is a maximum that also records its row. As in PyTorch, only a NaN in a bag's first row reaches its result.
Reduction = Literal["sum", "mean", "prod", "max", "min", "argmax"]


class Table(NamedTuple):
    data: Pointer
    rows: Scalar
    strides: Tuple  # By column and by row.


class Bags(NamedTuple):
    """Each of some lists has `length` positions. Its bag k runs from `ends[k - 1]` to `ends[k]`."""

    ends: Pointer
    pitch: Scalar  # From one list's ends to the next list's.
    per_list: Scalar
    length: Scalar
    FROM_START: bool  # The first bag starts at 0, and `ends[-1]` is not read.
    TO_END: bool  # The last bag takes all that is left, and its end is not read.


class Lookup(NamedTuple):
    """For lists that name their rows. Otherwise a position is its own row."""

    indices: Pointer
    padding_index: Scalar
    bag_of: Pointer  # Gets each position's bag.
    sizes: Pointer  # Gets each bag's rows, less the padding.
    winners: Pointer  # Gets the rows that an "argmax" chose.


@triton.jit
def _span(bags: Bags, bag: Tile, mask: Mask) -> Tuple:
    """The first position, counted through all lists, and the number of positions."""
    within, which = unravel(bag, (bags.per_list,))
    end = bags.ends + which * bags.pitch + within
    start = tl.load(end - 1, mask & (within > 0) if bags.FROM_START else mask, other=0)
    if bags.TO_END:
        is_last = within == bags.per_list - 1
        stop = tl.where(is_last, bags.length, tl.load(end, mask & ~is_last, other=0))
    else:
        stop = tl.load(end, mask, other=0)
    in_bounds = mask & (start >= 0) & (start <= stop) & (stop <= bags.length)
    return which * bags.length + start, tl.where(in_bounds, stop - start, 0).to(tl.int32), in_bounds


@triton.jit
def _load_rows(table: Table, row: Tile, taken: Mask, column: Tile, width: Scalar) -> Tile:
    address = table.data + offset_of((column.to(tl.int64), row[:, None]), table.strides)
    return widen(tl.load(address, taken[:, None] & (column < width), other=0))


@triton.jit
def _combine(state: Tile, term: Tile, REDUCTION: tl.constexpr) -> Tile:
    if REDUCTION == "prod":
        combined = state * term
    elif REDUCTION == "max":
        combined = larger(state, term)
    elif REDUCTION == "min":
        combined = smaller(state, term)
    else:
        combined = state + term
    return combined


@kernel
def reduce_bags(
    pid: Scalar,
    result: Pointer,
    table: Table,
    bags: Bags,
    lookup: Lookup,
    weights: Pointer,
    height: Scalar,
    width: Scalar,
    initial: Scalar,
    empty: Scalar,
    REDUCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes some columns of a few bags, and reads their rows once and in order.

    `lookup` may be None, and so may the `weights`, of which there is one for each position.
    """
    across, down = unravel(program_id(pid), (tl.cdiv(width, COLUMNS),))
    # What a bag has one of is kept in vectors. As a column, a thread would load it again for each element it holds.
    bag, column = down.to(tl.int64) * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, length, in_bounds = _span(bags, bag, bag < height)
    state, size = tl.full((ROWS, COLUMNS), initial, initial.dtype), tl.zeros((ROWS,), tl.int32)
    winner = tl.full((ROWS, COLUMNS), -1, tl.int64)
    for done in range(0, tl.max(length), LOADS):
        for k in tl.static_range(LOADS):
            row, taken = start + done + k, done + k < length
            if lookup is not None:
                row = tl.load(lookup.indices + row, taken, other=0).to(tl.int64)
                is_row = (row >= 0) & (row < table.rows)
                in_bounds &= is_row
                taken &= is_row & (row != lookup.padding_index)
            term = _load_rows(table, row, taken, column, width)
            if weights is not None:
                term *= widen(tl.load(weights + start + done + k, taken))[:, None]
            if REDUCTION == "argmax":
                wins = taken[:, None] & ((size == 0)[:, None] | (term > state))
                state, winner = tl.where(wins, term, state), tl.where(wins, row[:, None], winner)
            else:
                state = tl.where(taken[:, None], _combine(state, term, REDUCTION), state)
            size += taken.to(tl.int32)
    if REDUCTION == "mean":
        state = divide(state, size.to(state.dtype)[:, None])
    offset, mask = bag[:, None] * width + column, (bag < height)[:, None] & (column < width)
    store(result + offset, tl.where((size > 0)[:, None], state, empty), mask)
    if lookup is not None:
        if REDUCTION == "argmax":
            store(lookup.winners + offset, winner, mask)
        if across == 0:
            store(lookup.sizes + bag, size, bag < height)
            for listed in range(0, tl.max(length), COLUMNS):
                store(lookup.bag_of + start[:, None] + listed + column, bag[:, None], listed + column < length[:, None])
    assert_in_bounds(in_bounds, bag < height)


@kernel
def row_products(
    pid: Scalar,
    result: Pointer,
    table: Table,
    grad: Table,
    indices: Pointer,
    bag_of: Pointer,
    padding_index: Scalar,
    count: Scalar,
    width: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes a few positions. It reads each one's row and its bag's gradient once, for their dot product."""
    position = program_id(pid).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.load(indices + position, position < count, other=0).to(tl.int64)
    bag = tl.load(bag_of + position, position < count, other=0).to(tl.int64)
    in_bounds = (row >= 0) & (row < table.rows) & (bag >= 0) & (bag < grad.rows)
    taken = (position < count) & in_bounds & (row != padding_index)
    total = widen(tl.zeros((ROWS, COLUMNS), result.dtype.element_ty))
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        total += _load_rows(table, row, taken, column, width) * _load_rows(grad, bag, taken, column, width)
    store(result + position, tl.sum(total, 1), position < count)
    assert_in_bounds(in_bounds, position < count)


@kernel
def mark_segments(pid: Scalar, segments: Pointer, sorted_keys: Pointer, count: Scalar, BLOCK: tl.constexpr) -> None:
    """A program reads one block of the keys, and writes the ends of their segments as `embedding_sort` does."""
    rank = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(sorted_keys + rank, rank < count, other=-1)
    before = tl.load(sorted_keys + rank - 1, (rank > 0) & (rank < count), other=-1)
    after = tl.load(sorted_keys + rank + 1, rank + 1 < count, other=-1)
    tl.store(segments + 2 * key, count - rank, (rank < count) & (key != before))
    tl.store(segments + 2 * key + 1, rank + 1, key != after)


class _Tiling(NamedTuple):
    rows: int
    columns: int
    vector: int

    @staticmethod
    def of(plan: Builder, table: Tensor, positions: int) -> _Tiling:
        """A thread holds one vector, so that even a few bags make many programs."""
        if positions * table.shape[1] <= SMALL:
            return _Tiling(plan.device.block(WARPS, 1) // SMALL_COLUMNS, SMALL_COLUMNS, 1)
        vector = VECTOR_BYTES // table.dtype.itemsize
        columns = min(power_of_two(table.shape[1]), plan.device.block(WARPS, vector))
        return _Tiling(plan.device.block(WARPS, min(vector, columns)) // columns, columns, vector)

    def table(self, x: Tensor) -> Table:
        return Table(pointer(x, self.vector), x.shape[0], stride_arguments(x.strides[::-1], self.vector))


def reduce(
    plan: Builder,
    result: Tensor,
    table: Tensor,
    bags: Bags,
    reduction: Reduction,
    initial: Number | float,
    empty: Number | float,
    lookup: Lookup | None = None,
    weights: Tensor | None = None,
) -> None:
    """`result` is contiguous, with a row for each bag. A bag starts from `initial`, or has no rows and is `empty`."""
    (height, width), compute = result.shape, opmath(table.dtype)
    plan.needs(torch.int64)
    require(max(bags.length, width) < INT32_LIMIT, "too many positions")
    tiling = _Tiling.of(plan, table, height // bags.per_list * bags.length)
    programs = ceil_div(height, tiling.rows) * ceil_div(width, tiling.columns)
    is_long = bags.length > LONG_BAG * bags.per_list
    plan.slower_if(lookup and is_long and programs < PROGRAMS_PER_CORE * plan.device.cores, "few long bags")
    plan.launch(
        reduce_bags,
        programs,
        pointer(result, tiling.vector),
        tiling.table(table),
        bags._replace(ends=pointer(bags.ends, 1)),
        lookup,
        weights,
        height,
        integer(width, tiling.vector),
        number(initial, compute),
        number(empty, compute),
        warps=WARPS,
        REDUCTION=reduction,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
    )


def weights_gradient(
    plan: Builder, result: Tensor, table: Tensor, grad: Tensor, indices: Tensor, bag_of: Tensor, padding_index: int
) -> None:
    """The gradient of each position's weight. The vectors are contiguous."""
    count, width = indices.numel, table.shape[1]
    plan.needs(torch.int64)
    require(width < INT32_LIMIT, "too many positions")
    tiling = _Tiling.of(plan, table, count)
    tables, sizes = map(tiling.table, (table, grad)), (count, integer(width, tiling.vector))
    arguments = result, *tables, indices, bag_of, padding_index, *sizes
    programs = ceil_div(count, tiling.rows)
    plan.launch(row_products, programs, *arguments, warps=WARPS, ROWS=tiling.rows, COLUMNS=tiling.columns)


def table_gradient(
    plan: Builder, result: Tensor, grad: Tensor, indices: Tensor, shared: SharedRows, padding_index: int
) -> None:
    """As `segmented_sum.sum_by_index`, where the positions in a bag share a row of `grad`. All are contiguous."""
    keys, order, segments = segmented_sum.keys_of(plan, indices, result.shape[0], padding_index)
    count = keys.numel
    if count <= MAX_RANKED:
        segmented_sum.launch_sort(plan, segmented_sum.embedding_sort, order, segments, keys)
    else:
        sorted_keys, block = plan.empty(keys.shape, torch.int32), plan.device.block(WARPS, 4)
        sorting.sort(plan, sorted_keys, order, keys, 0)
        plan.launch(mark_segments, ceil_div(count, block), segments, sorted_keys, count, BLOCK=block)
    segmented_sum.sum_segments(plan, result, grad, keys, order, segments, shared)
