"""Reduces any dimensions of a tensor, reading it once, in an order that depends on its layout alone.

A program takes a tile of rows and loops along them. When there are too few rows to fill the chip, each tile is split
among several programs, and a second launch combines their partial states.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import (
    TYPES,
    Function,
    Mask,
    Scalar,
    Tile,
    Tuple,
    convert,
    kernel,
    program_id,
    store,
    unravel,
    where_each,
)
from tritops.engines.layout import ceil_div, power_of_two
from tritops.engines.reduction.combiners import Combiner, combine_states, pairwise
from tritops.engines.reduction.matrix import (
    SHORT_RUN,
    Body,
    Extents,
    Matrix,
    RowTile,
    body_of,
    locate,
    peeled_columns,
    read,
    row_tile,
)
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, constant_fields
from tritops.runtime.planning.sizes import least
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor, dense_strides

WARPS = 4
MIN_STEPS = 2  # Less work than this for a program does not pay for writing its state and reading it again.
MAX_UNSPLIT_STEPS = 8  # A second launch costs about as much as this many trips to memory.
LINE = 128  # Bytes that a column-major tile reads in one run.
MIN_LINE = 32
MIN_PER_THREAD = 16  # With less, starting programs takes longer than running them.
SHORT_ROW = 1024  # Up to here a second launch costs more than reading in short runs does.
STEPS = 4  # Along a row, for each time that the threads' states are combined.
LONG_ROW = 16384  # From here a row keeps a program busy for long enough to pay for more loads and warps.
MIN_PEELED_WIDTH = 512  # Narrower rows have too few whole vectors to be worth finding.


@triton.jit
def as_is(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    return values


@triton.jit
def first(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    return values[0]


@triton.jit
def square(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    return values[0] * values[0]


@triton.jit
def product(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    x, y = values[:2]
    return x * y


class Reduction(NamedTuple):
    """`term(values, extras, options)` feeds the combiner, and `finish(state, extras, options)` gives the outputs.

    The values are tiles of the inputs. The extras are numbers, or tensors with one element for each output.
    """

    combiner: Combiner
    compute: torch.dtype
    finish: Function = as_is
    term: Function | None = first  # Without one, the inputs are the parts of partial states.
    options: tuple[object, ...] = ()  # Compile-time constants. A named tuple keeps its names.
    through: torch.dtype | None = None  # The inputs are cast to this on their way to `compute`.


class Reducer(NamedTuple):
    """A `Reduction` and its `Combiner` as the kernel gets them."""

    THROUGH: tl.constexpr
    COMPUTE: tl.constexpr
    TERM: tl.constexpr
    IDENTITY: tl.constexpr
    UPDATE: tl.constexpr
    COMBINE: tl.constexpr
    COMBINE_COLUMNS: tl.constexpr
    COUNTS_TERMS: tl.constexpr


@triton.jit
def _accumulate(
    state: Tuple,
    values: Tuple,
    mask: Mask,
    position: Tile,
    seen: Scalar,
    extras: Tuple,
    options: Tuple,
    reducer: Reducer,
) -> Tuple:
    """Add one term, or one partial state, to each lane that is not masked."""
    if reducer.TERM is None:
        new = combine_states(state, values, reducer.COMBINE)
    else:
        cast: Tuple = ()
        for k in tl.static_range(len(values)):
            cast = cast + (convert(convert(values[k], reducer.THROUGH), reducer.COMPUTE),)
        new = reducer.UPDATE(state, reducer.TERM(cast, extras, options), position, seen)
    return where_each(mask, new, state)


@triton.jit
def _load(inputs: Tuple, rows: RowTile, body: Body, column: Tile, column_sizes: Tuple, PEEL: tl.constexpr) -> Tuple:
    """The columns are counted from the start of the body."""
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        if PEEL:
            values = values + (tl.load(inputs[k].data + (body.offset + column), rows.mask & (column < body.width)),)
        else:
            values = values + (read(inputs[k], rows, column, column < body.width, column_sizes),)
    return values


@triton.jit
def _share_of(loads: Tile, split: Scalar, splits: Scalar, LOADS: tl.constexpr) -> Tile:
    """How many of a lane's loads along a whole row fall to one split."""
    steps = loads // LOADS
    return (steps - split + splits - 1) // splits * LOADS + tl.where(steps % splits == split, loads % LOADS, 0)


@triton.jit
def _term_counts(
    width: Tile, split: Scalar, splits: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LOADS: tl.constexpr
) -> Tile:
    """For each lane. A count that the loop carried would get a layout of its own, and go through shared memory."""
    fewer = _share_of(width // COLUMNS, split, splits, LOADS)
    more = _share_of(width // COLUMNS + 1, split, splits, LOADS)
    return tl.broadcast_to(tl.where(tl.arange(0, COLUMNS)[None, :] < width % COLUMNS, more, fewer), (ROWS, COLUMNS))


@kernel
def reduce(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extras: Tuple,
    extents: Extents,
    tiles: Scalar,
    splits: Scalar,
    options: Tuple,
    reducer: Reducer,
    FINISH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one split of one tile of rows, and reads each of its elements once.

    Each lane keeps a state, which takes in LOADS terms a step. A row's lanes are combined only after the loop.
    Without a FINISH, the outputs are plain pointers to the parts of partial states, indexed by split and row.
    """
    tile, split = unravel(program_id(pid, WIDE), (tiles,))
    rows = row_tile(tile, ROWS, extents)
    per_row: Tuple = ()
    for k in tl.static_range(len(extras)):
        per_row = per_row + (read(extras[k], rows, None, None, ()),)
    body = body_of(inputs[0], rows, extents.width, PEEL)
    lanes = reducer.IDENTITY(tl.zeros((ROWS, COLUMNS), reducer.COMPUTE))
    # The splits' steps are interleaved, so that together they sweep memory in order.
    for step in range(tl.cdiv(tl.cdiv(extents.width, LOADS * COLUMNS) - split, splits).to(tl.int32)):
        start = (step * splits + split) * (LOADS * COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        loaded: Tuple = ()
        for k in tl.static_range(LOADS):
            loaded = loaded + (_load(inputs, rows, body, start + k * COLUMNS, extents.column_sizes, PEEL),)
        for k in tl.static_range(LOADS):
            column = start + k * COLUMNS
            mask, position, seen = column < body.width, body.head + column, step * LOADS + k
            lanes = _accumulate(lanes, loaded[k], mask, position, seen, per_row, options, reducer)
    if reducer.COUNTS_TERMS:
        lanes = (_term_counts(body.width, split, splits, ROWS, COLUMNS, LOADS).to(reducer.COMPUTE),) + lanes[1:]
    if COLUMNS == 1:
        state = lanes
    else:
        state = reducer.COMBINE_COLUMNS(lanes)
    if PEEL:  # The first split takes in the columns around the body.
        peeled = peeled_columns(body, PEEL)
        taken = (peeled < extents.width) & (split == 0)
        values = (read(inputs[0], rows, peeled, taken, ()),)
        rest = reducer.IDENTITY(tl.zeros(peeled.shape, reducer.COMPUTE))
        rest = _accumulate(rest, values, taken, peeled, 0, per_row, options, reducer)
        state = where_each(rows.mask, combine_states(state, reducer.COMBINE_COLUMNS(rest), reducer.COMBINE), state)
    if FINISH is None:
        for k in tl.static_range(len(outputs)):
            tl.store(outputs[k] + (split * extents.height + rows.number), state[k], rows.mask)
    else:
        results = FINISH(state, per_row, options)
        for k in tl.static_range(len(outputs)):
            if len(outputs[k]) > 0:
                store(locate(outputs[k], rows.coordinates, None, ()), results[k], rows.mask)


# `loads` are the vectors that a thread has in flight. They all go into one state, which so takes few registers.
REDUCE = Tunable("reduce", reduce, warps=(WARPS, 8), loads=(4, 2, 8), programs_per_core=(8, 4, 16))


class _Tiling(NamedTuple):
    rows: int
    columns: int
    loads: int
    warps: int
    programs: int  # As many as fill the chip.


def _row_major_tiling(plan: Builder, matrix: Matrix, combiner: Combiner, in_vectors: bool) -> _Tiling:
    device, (warps, loads, per_core) = plan.device, plan.choose(REDUCE, *matrix.traits())
    programs, steps = min(device.cores * per_core, device.grid), 1
    if not in_vectors or (matrix.width >= LONG_ROW and len(combiner.dtypes) == 1):
        loads *= 2
    loads = min(loads, power_of_two(matrix.width))
    if in_vectors:
        sectors = 2 if matrix.row_block() * matrix.itemsize > LINE else 1  # That a load along a row still takes.
        most = max(matrix.row_block() // (2 * sectors * matrix.vector), 1)
        loads = min(loads, most)
        # With rows enough, few threads share each, since combining their states costs as much as several steps.
        steps = min(STEPS, most // loads) if matrix.height >= programs else 1
    elif MIN_PEELED_WIDTH // 4 < matrix.width <= MIN_PEELED_WIDTH and matrix.height >= programs:
        steps = STEPS if len(combiner.dtypes) > 1 else STEPS // 2  # Then no two warps share a row.
    if matrix.width >= LONG_ROW and device.cores <= matrix.height <= programs // 2:  # Larger programs spare a split.
        warps *= 2 if matrix.height > programs // 4 else 4
        programs = device.cores
    area = device.block(warps, max(matrix.vector if in_vectors else 2, MIN_PER_THREAD // loads))
    return _Tiling(*matrix.tile(area, programs, LINE, loads * steps), loads, warps, programs)


def _column_major_tiling(plan: Builder, matrix: Matrix, combiner: Combiner, of_partials: bool) -> _Tiling:
    """Partial states are tiled in this way whatever their layout."""
    device = plan.device
    warps, loads, per_core = REDUCE.default if of_partials else plan.choose(REDUCE, *matrix.traits())
    programs = min(device.cores * per_core, device.grid)
    loads = min(loads * (1 if matrix.vectorized else 2), power_of_two(matrix.width))
    if not matrix.column_major:
        loads = min(loads, max(matrix.row_block() // (2 * matrix.vector), 1))
    per_thread = max(matrix.vector if matrix.vectorized else 2, MIN_PER_THREAD // loads)
    # Short rows get narrow tiles, which give enough programs without a second launch.
    line = MIN_LINE if of_partials or _has_short_rows(plan, matrix) else LINE
    tiling = _Tiling(*matrix.tile(device.block(warps, per_thread), programs, line, loads), loads, warps, programs)
    if of_partials or tiling.columns == 1:
        return tiling
    return _one_warp_tiling(plan, matrix, combiner, tiling, device.block(1, per_thread)) or tiling


def _has_short_rows(plan: Builder, matrix: Matrix) -> bool:
    """Narrow tiles waste more of whole vectors' speed, so these give them up sooner if each core can have a line."""
    fills_cores = matrix.vectorized and matrix.height * matrix.itemsize >= LINE * plan.device.cores
    return matrix.width <= (SHORT_ROW // 2 if fills_cores else SHORT_ROW)


def _one_warp_tiling(plan: Builder, matrix: Matrix, combiner: Combiner, other: _Tiling, area: int) -> _Tiling | None:
    """Unless the `other` is better. Warps that share a row combine their states through shared memory, which takes
    long beside little work. Small programs can also be split in numbers that fill the chip more evenly."""
    rows, tiles, has_parts = other.rows, matrix.tiles(other.rows), len(combiner.dtypes) > 1
    in_lines = matrix.height * matrix.itemsize >= LINE and not (matrix.padded and matrix.run <= SHORT_RUN)
    is_long = not _has_short_rows(plan, matrix) and not (matrix.vectorized and 4 * tiles >= 3 * other.programs)
    # Too few tiles will be split, which leaves each program a short part.
    combining_dominates = matrix.width <= SHORT_ROW // 2 if tiles >= other.programs else has_parts and matrix.vectorized
    if in_lines and (rows > area or is_long):
        rows = min(area, power_of_two(matrix.height))
    elif rows > area or not (combiner.counts_terms or combining_dominates):
        return None
    if matrix.vectorized:
        rows = min(rows, matrix.tile(area, 3 * other.programs, LINE, STEPS * other.loads)[0])
    programs = other.programs * (2 if has_parts and (matrix.vectorized or not is_long) else WARPS)
    return _Tiling(rows, area // rows, other.loads, 1, min(programs, plan.device.grid))


def _tiling(plan: Builder, matrix: Matrix, combiner: Combiner, peel: bool, of_partials: bool) -> _Tiling:
    """The tiling before any split."""
    if matrix.small:
        return _Tiling(*matrix.tile(plan.device.block(WARPS, 4), 1, LINE), loads=1, warps=WARPS, programs=1)
    if of_partials or matrix.column_major:
        return _column_major_tiling(plan, matrix, combiner, of_partials)
    return _row_major_tiling(plan, matrix, combiner, matrix.vectorized or peel)


def _splits(matrix: Matrix, tiling: _Tiling) -> int:
    """How many programs share a tile of rows."""
    steps = matrix.width // (tiling.columns * tiling.loads)
    splits = least(tiling.programs // matrix.tiles(tiling.rows), steps // MIN_STEPS)
    return splits if steps > MAX_UNSPLIT_STEPS and splits > 2 else 1


def _partials(plan: Builder, reduction: Reduction, count: int) -> list[Tensor]:
    """Room for each part of `count` partial states, in one allocation."""
    dtypes = [dtype or reduction.compute for dtype in reduction.combiner.dtypes]
    pitch = ceil_div(count, VECTOR_BYTES) * VECTOR_BYTES * max(dtype.itemsize for dtype in dtypes)
    register = plan.empty((len(dtypes), pitch), torch.uint8).register
    return [
        Tensor(dtype, (count,), (1,), register, offset=k * pitch // dtype.itemsize) for k, dtype in enumerate(dtypes)
    ]


def _reducer(reduction: Reduction) -> Reducer:
    combiner = reduction.combiner
    return Reducer(
        THROUGH=TYPES[reduction.through or reduction.compute],
        COMPUTE=TYPES[reduction.compute],
        TERM=reduction.term,
        IDENTITY=combiner.identity,
        UPDATE=combiner.update,
        COMBINE=combiner.combine,
        COMBINE_COLUMNS=combiner.combine_columns or pairwise(combiner.combine),
        COUNTS_TERMS=combiner.counts_terms and reduction.term is not None,
    )


def apply(
    plan: Builder,
    reduction: Reduction,
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    dims: Sequence[int],
    extras: Sequence[Tensor | Argument] = (),
    in_order: bool = False,
) -> None:
    """The outputs and extras have the first input's shape with ones in `dims`. An output of None is dropped.

    With `in_order`, a term's position is its row-major index within `dims`.
    """
    require(inputs[0].ndim <= 64)  # ATen keeps a reduction's dimensions in a 64-bit mask.
    per_row = [x for x in (*outputs, *extras) if isinstance(x, Tensor)]
    matrix = Matrix([*inputs, *per_row], dims, in_order)
    of_partials = reduction.term is None
    peel = len(inputs) == 1 and not of_partials and matrix.width >= MIN_PEELED_WIDTH and matrix.can_peel(inputs)
    tiling = _tiling(plan, matrix, reduction.combiner, peel, of_partials)
    splits = 1 if of_partials or matrix.small else _splits(matrix, tiling)
    partials = _partials(plan, reduction, splits * matrix.height) if splits > 1 else None
    # What the last kernel wrote last is still in the L2 cache, and the next kernel starts where this one ends.
    backwards = partials and matrix.column_major and len(matrix.column_sizes) == 1 and not in_order
    plan.launch(
        reduce,
        matrix.tiles(tiling.rows) * splits,
        partials or [() if x is None else matrix.operand(x, per_row=True) for x in outputs],
        [matrix.flipped(x) if backwards else matrix.operand(x) for x in inputs],
        [matrix.operand(x, per_row=True) for x in extras],
        matrix.extents(),
        matrix.tiles(tiling.rows),
        splits if partials else const(1),
        constant_fields(reduction.options),
        constant_fields(_reducer(reduction)),
        warps=tiling.warps,
        FINISH=None if partials else reduction.finish,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        LOADS=tiling.loads,
        PEEL=matrix.vector * peel,
        WIDE=matrix.wide,
    )
    if partials:
        # Their rows are in the first input's memory order, with the splits in place of the reduced dimensions.
        shape = [1 if dim in dims else size for dim, size in enumerate(inputs[0].shape)]
        strides = list(dense_strides(shape, inputs[0].order()))
        shape[dims[0]], strides[dims[0]] = splits, matrix.height
        apply(plan, reduction._replace(term=None), outputs, [x.view(shape, strides) for x in partials], dims, extras)
