"""The kernels that run a `RowOp`. rows.py chooses among them and tiles them.

Outputs and inputs are `MatrixView`s. An empty tuple is an output that is dropped, or an input that is `rows.COLUMN`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, store, unravel, widen
from tritops.engines.reduction.combiners import combine_states
from tritops.engines.reduction.matrix import (
    Body,
    Extents,
    MatrixView,
    RowTile,
    body_of,
    locate,
    peeled_columns,
    read,
    row_tile,
)


class TileShape(NamedTuple):
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr


class RowReducer(NamedTuple):
    """How a `RowOp` finds its statistics: its term, and two functions of its `Combiner`."""

    TERM: tl.constexpr
    REDUCE_TILE: tl.constexpr
    COMBINE: tl.constexpr


@triton.jit
def _statistics(values: Tuple, mask: Mask, count: Scalar, options: Tuple, reducer: RowReducer) -> Tuple:
    return reducer.REDUCE_TILE(reducer.TERM(values, (), options), mask, count)


@triton.jit
def _read_all(inputs: Tuple, rows: RowTile, column: Tile, column_mask: Mask, column_sizes: Tuple) -> Tuple:
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        if len(inputs[k]) == 0:
            values = values + (column,)
        else:
            values = values + (read(inputs[k], rows, column, column_mask, column_sizes),)
    return values


@triton.jit
def _write_tiles(outputs: Tuple, results: Tuple, rows: RowTile, column: Tile, mask: Mask, column_sizes: Tuple) -> None:
    """Only the outputs that have columns."""
    for k in tl.static_range(len(outputs)):
        if len(outputs[k]) > 0:
            if len(outputs[k].column_strides) > 0:
                store(locate(outputs[k], rows.coordinates, column, column_sizes), results[k], mask)


@triton.jit
def _write_per_row(outputs: Tuple, results: Tuple, rows: RowTile, mask: Mask) -> None:
    """Only the outputs that have one value a row."""
    for k in tl.static_range(len(outputs)):
        if len(outputs[k]) > 0:
            if len(outputs[k].column_strides) == 0:
                store(locate(outputs[k], rows.coordinates, None, ()), results[k], mask)


@triton.jit
def _whole_rows(
    tile: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Extents,
    options: Tuple,
    shape: TileShape,
    reducer: RowReducer,
    FORMULA: tl.constexpr,
) -> Tuple:
    """Read a tile of whole rows, find their statistics, and write the formula's results, which are also returned."""
    rows = row_tile(tile, shape.ROWS, extents)
    column = tl.arange(0, shape.COLUMNS)[None, :].to(tile.dtype)
    column_mask = column < extents.width
    values = _read_all(inputs, rows, column, column_mask, extents.column_sizes)
    width = extents.width.to(values[0].dtype)
    results = FORMULA(values, _statistics(values, column_mask, width, options, reducer), width, options)
    _write_tiles(outputs, results, rows, column, rows.mask & column_mask, extents.column_sizes)
    _write_per_row(outputs, results, rows, rows.mask)
    return results


@kernel
def resident(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Extents,
    options: Tuple,
    shape: TileShape,
    reducer: RowReducer,
    FORMULA: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a few whole rows in registers, and so reads them once."""
    _whole_rows(program_id(pid, WIDE), outputs, inputs, extents, options, shape, reducer, FORMULA)


@kernel
def resident_with_sums(
    outputs: Tuple,
    inputs: Tuple,
    extents: Extents,
    options: Tuple,
    shape: TileShape,
    reducer: RowReducer,
    partials: Pointer,
    FORMULA: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Each of n programs runs `resident` on every n-th tile, and sums the formula's last two results down the columns.

    These are the terms of a norm's parameter gradients, which so need no second reading. `partials` is (n, 2, width).
    """
    first_sum = tl.zeros((shape.ROWS, shape.COLUMNS), partials.dtype.element_ty)
    second_sum = first_sum
    steps = tl.cdiv(tl.cdiv(extents.height, shape.ROWS) - tl.program_id(0), tl.num_programs(0))
    for step in tl.range(steps, num_stages=STAGES):
        tile = program_id(None, WIDE) + step * tl.num_programs(0)
        results = _whole_rows(tile, outputs, inputs, extents, options, shape, reducer, FORMULA)
        first_term, second_term = results[len(outputs) :]
        first_sum += first_term
        second_sum += second_term
    column = tl.arange(0, shape.COLUMNS)
    partials += tl.program_id(0) * 2 * extents.width + column
    tl.store(partials, tl.sum(first_sum, 0), column < extents.width)
    tl.store(partials + extents.width, tl.sum(second_sum, 0), column < extents.width)


@kernel
def map_tiles(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Extents,
    statistics: Tuple,
    options: Tuple,
    shape: TileShape,
    inner_tiles: Scalar,
    FORMULA: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program applies the formula to one tile of rows whose statistics are known, and reads that tile once.

    Tiles are numbered as they lie in memory. A row's first tile writes the outputs that have one value a row.
    """
    inner, outer = unravel(program_id(pid, WIDE), (inner_tiles,))
    rows = row_tile(inner if COLUMN_MAJOR else outer, shape.ROWS, extents)
    first = (outer if COLUMN_MAJOR else inner) * shape.COLUMNS
    column = first + tl.arange(0, shape.COLUMNS)[None, :]
    column_mask = column < extents.width
    values = _read_all(inputs, rows, column, column_mask, extents.column_sizes)
    known = _read_all(statistics, rows, None, None, ())
    results = FORMULA(values, known, extents.width.to(values[0].dtype), options)
    _write_tiles(outputs, results, rows, column, rows.mask & column_mask, extents.column_sizes)
    _write_per_row(outputs, results, rows, rows.mask & (first == 0))


@triton.jit
def _locate_in_body(view: MatrixView, rows: RowTile, body: Body, column: Tile, PEEL: tl.constexpr) -> Pointer:
    """The columns are counted from the start of the body."""
    if PEEL:
        address = view.data + (body.offset + column)
    else:
        address = locate(view, rows.coordinates, column, ())
    return address


@triton.jit
def _read_body(
    inputs: Tuple, rows: RowTile, body: Body, column: Tile, PEEL: tl.constexpr, POLICY: tl.constexpr
) -> Tuple:
    """The inputs that vary by both row and column stay in the cache as the eviction POLICY says."""
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        if len(inputs[k]) == 0:
            values = values + (body.head + column,)
        elif len(inputs[k].row_strides) > 0 and len(inputs[k].column_strides) > 0:
            address, mask = _locate_in_body(inputs[k], rows, body, column, PEEL), rows.mask & (column < body.width)
            values = values + (widen(tl.load(address, mask, other=0, eviction_policy=POLICY)),)
        else:
            values = values + (read(inputs[k], rows, body.head + column, column < body.width, ()),)
    return values


@triton.jit
def _write_body(outputs: Tuple, results: Tuple, rows: RowTile, body: Body, column: Tile, PEEL: tl.constexpr) -> None:
    for k in tl.static_range(len(outputs)):
        if len(outputs[k]) > 0:
            if len(outputs[k].column_strides) > 0:
                address, mask = _locate_in_body(outputs[k], rows, body, column, PEEL), rows.mask & (column < body.width)
                tl.store(address, results[k].to(address.dtype.element_ty), mask, eviction_policy="evict_first")


@kernel
def streaming(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Extents,
    options: Tuple,
    shape: TileShape,
    reducer: RowReducer,
    FORMULA: tl.constexpr,
    PEEL: tl.constexpr,
    WRITES_TILES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes a few rows that are too long for its registers, and reads them twice.

    It finds the statistics from left to right. It then applies the formula from right to left, so that it starts on
    what entered the L2 cache last. If every output has one value a row, there is no second reading.
    """
    rows = row_tile(program_id(pid, WIDE), shape.ROWS, extents)
    body = body_of(inputs[0], rows, extents.width, PEEL)
    lane = tl.arange(0, shape.COLUMNS)[None, :].to(rows.number.dtype)
    first_values = _read_body(inputs, rows, body, lane, PEEL, "evict_last")
    width = extents.width.to(first_values[0].dtype)
    first_mask, first_count = lane < body.width, tl.minimum(body.width, shape.COLUMNS).to(width.dtype)
    statistics = _statistics(first_values, first_mask, first_count, options, reducer)
    steps = tl.cdiv(extents.width, shape.COLUMNS)
    for step in range(1, steps):
        column = step * shape.COLUMNS + lane
        count = tl.minimum(tl.maximum(body.width - step * shape.COLUMNS, 0), shape.COLUMNS).to(width.dtype)
        values = _read_body(inputs, rows, body, column, PEEL, "evict_last")
        of_tile = _statistics(values, column < body.width, count, options, reducer)
        statistics = combine_states(statistics, of_tile, reducer.COMBINE)
    if PEEL:  # The columns around the body are read last, and written at once.
        peeled = peeled_columns(body, PEEL)
        inside = peeled < extents.width
        ends = _read_all(inputs, rows, peeled, inside, ())
        of_ends = _statistics(ends, inside, (extents.width - body.width).to(width.dtype), options, reducer)
        statistics = combine_states(statistics, of_ends, reducer.COMBINE)
        if WRITES_TILES:
            tl.debug_barrier()  # Every warp reads the peeled columns, which an op in place is about to overwrite.
        _write_tiles(outputs, FORMULA(ends, statistics, width, options), rows, peeled, rows.mask & inside, ())
    _write_per_row(outputs, FORMULA(first_values, statistics, width, options), rows, rows.mask)
    if WRITES_TILES:
        for step in range(steps):
            column = (steps - 1 - step) * shape.COLUMNS + lane
            values = _read_body(inputs, rows, body, column, PEEL, "evict_first")
            _write_body(outputs, FORMULA(values, statistics, width, options), rows, body, column, PEEL)
