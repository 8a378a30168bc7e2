"""Folds any dimensions of a tensor, reading it once, in an order that depends on its layout alone.

A program takes a tile of rows and walks along them. When there are too few rows to fill the chip, several programs
share each tile, and a second launch merges their states.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import TYPES, Mask, Scalar, Tile, Tuple, convert, kernel, program_id, store, unravel
from tritops.engines.layout import ceil_div, power_of_two
from tritops.engines.reduction.combiners import Combiner
from tritops.engines.reduction.matrix import Matrix, aligned_body, edge_columns, locate, read, row_tile
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.planning.builder import Argument, Builder, constants
from tritops.runtime.planning.sizes import least
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor, dense_strides

WARPS = 4
MIN_STEPS = 2  # Less work than this for a program does not pay for writing its state and reading it again.
MAX_UNSPLIT_STEPS = 8  # A second launch costs about as much as this many trips to memory.
LINE = 128  # Bytes that a tile reads in one run, where its rows lie side by side.
MIN_LINE = 32
MIN_PER_THREAD = 16  # With less, starting programs takes longer than running them.
SHORT_ROW = 1024  # Up to here a second launch costs more than reading in short runs does.
STEPS = 4  # Along a row, for each merge of the threads' states.
LONG_ROW = 16384  # From here a row keeps a program busy for long enough to pay for more loads and warps.
RAGGED_WIDTH = 512  # Narrower rows have too few whole vectors to be worth finding.


@triton.jit
def as_is(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    return values


@triton.jit
def first(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    return values[0]


class Reduction(NamedTuple):
    """`term(values, extras, options)` feeds the fold, and `finish(state, extras, options)` gives a tuple of outputs.

    The values are tiles of the inputs. The extras are numbers, or tensors with one element for each output.
    """

    fold: Combiner
    compute: torch.dtype
    finish: Any = as_is
    term: Any = first
    options: tuple[Any, ...] = ()
    through: torch.dtype | None = None  # The inputs are cast to this on their way to `compute`.


@triton.jit
def _absorb(
    state: Tuple, values: Tuple, mask: Mask, position: Tile, seen: Scalar, extras: Tuple, options: Tuple, how: Tuple
) -> Tuple:
    """`how` holds the term, the step, the merge and two dtypes. Without a term the values are states."""
    if how[0] is None:
        new = how[2](*state, *values)
        if len(state) == 1:
            new = (new,)
    else:
        cast: Tuple = ()
        for k in tl.static_range(len(values)):
            cast = cast + (convert(convert(values[k], how[3]), how[4]),)
        new = how[1](state, how[0](cast, extras, options), position, seen)
    kept: Tuple = ()
    for k in tl.static_range(len(state)):
        kept = kept + (tl.where(mask, new[k], state[k]),)
    return kept


@triton.jit
def _load(
    inputs: Tuple,
    rows: Tuple,
    row_mask: Mask,
    column: Tile,
    extents: Tuple,
    origin: Tile,
    body: Tile,
    RAGGED: tl.constexpr,
) -> Tuple:
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        if RAGGED:
            values = values + (tl.load(inputs[k][0] + (origin + column), row_mask & (column < body)),)
        else:
            values = values + (read(inputs[k], rows, row_mask, column, column < body, extents[3]),)
    return values


@triton.jit
def _share_of(loads: Tile, split: Scalar, splits: Scalar, LOADS: tl.constexpr) -> Tile:
    """How many of a lane's loads along a whole row fall to one split."""
    steps = loads // LOADS
    return (steps - split + splits - 1) // splits * LOADS + tl.where(steps % splits == split, loads % LOADS, 0)


@triton.jit
def _terms_taken(
    body: Tile, split: Scalar, splits: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LOADS: tl.constexpr
) -> Tile:
    """For each lane. A count that the loop carried would get a layout of its own, and go through shared memory."""
    fewer, more = _share_of(body // COLUMNS, split, splits, LOADS), _share_of(body // COLUMNS + 1, split, splits, LOADS)
    return tl.broadcast_to(tl.where(tl.arange(0, COLUMNS)[None, :] < body % COLUMNS, more, fewer), (ROWS, COLUMNS))


@functools.cache
def _across(fold: Combiner) -> Any:
    """`tl.reduce` takes its combining function only by name, not as an argument."""
    merge = fold.merge

    @triton.jit
    def across(state: Tuple) -> Tuple:
        return tl.reduce(state, 1, merge, keep_dims=True)

    return across


@kernel
def reduce(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extras: Tuple,
    extents: Tuple,
    tiles: Scalar,
    splits: Scalar,
    options: Tuple,
    how: Tuple,
    START: tl.constexpr,
    ACROSS: tl.constexpr,
    FINISH: tl.constexpr,
    COUNTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOADS: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Without a FINISH the outputs are the states, indexed by split and row. RAGGED is the vector length, or 0."""
    tile, split = unravel(program_id(pid, WIDE), (tiles,))
    row, rows, row_mask = row_tile(tile, ROWS, extents)
    per_row: Tuple = ()
    for k in tl.static_range(len(extras)):
        per_row = per_row + (read(extras[k], rows, row_mask, None, None, ()),)
    if RAGGED:
        origin, head, body = aligned_body(inputs[0], rows, extents[2], RAGGED)
    else:
        origin, head, body = 0, 0, extents[2]
    state = START(tl.zeros((ROWS, COLUMNS), how[4]))
    # Splits take turns along the row, so that together they sweep memory in order.
    for step in range(tl.cdiv(tl.cdiv(extents[2], LOADS * COLUMNS) - split, splits).to(tl.int32)):
        start = (step * splits + split) * (LOADS * COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        loaded: Tuple = ()
        for k in tl.static_range(LOADS):
            loaded = loaded + (_load(inputs, rows, row_mask, start + k * COLUMNS, extents, origin, body, RAGGED),)
        for k in tl.static_range(LOADS):
            column = start + k * COLUMNS
            state = _absorb(state, loaded[k], column < body, head + column, step * LOADS + k, per_row, options, how)
    if COUNTS:
        state = (_terms_taken(body, split, splits, ROWS, COLUMNS, LOADS).to(how[4]),) + state[1:]
    if COLUMNS == 1:
        folded = state
    else:
        folded = ACROSS(state)
    if RAGGED:
        edge = edge_columns(head, body, RAGGED)
        on_edge = (edge < extents[2]) & (split == 0)
        ends = (read(inputs[0], rows, row_mask, edge, on_edge, ()),)
        rest = _absorb(START(tl.zeros(edge.shape, how[4])), ends, on_edge, edge, 0, per_row, options, how)
        folded = _absorb(folded, ACROSS(rest), row_mask, None, 0, (), (), (None, None, how[2]))
    if FINISH is None:
        for k in tl.static_range(len(outputs)):
            tl.store(outputs[k] + (split * extents[0] + row), folded[k], row_mask)
    else:
        results = FINISH(folded, per_row, options)
        for k in tl.static_range(len(outputs)):
            if len(outputs[k]) > 0:
                store(locate(outputs[k], rows, None, ()), results[k], row_mask)


# `loads` are the vectors that a thread has in flight. They all go into one state, which so takes few registers.
REDUCE = Tunable("reduce", reduce, warps=(WARPS, 8), loads=(4, 2, 8), programs_per_core=(8, 4, 16))


class _Tiling(NamedTuple):
    rows: int
    columns: int
    loads: int
    warps: int
    programs: int  # As many as fill the chip.


def _along_rows(plan: Builder, matrix: Matrix, fold: Combiner, vectors: bool) -> _Tiling:
    """For rows that are contiguous, before any split."""
    device, (warps, loads, per_core) = plan.device, plan.choose(REDUCE, *matrix.traits())
    programs, steps = min(device.cores * per_core, device.grid), 1
    if not vectors or (matrix.width >= LONG_ROW and len(fold.parts) == 1):
        loads *= 2
    loads = min(loads, power_of_two(matrix.width))
    if vectors:
        most = max(matrix.columns() // (2 * matrix.vector), 1)  # A step along a row still takes whole sectors.
        loads = min(loads, most)
        # With rows enough, few threads share each, since merging their states costs as much as several steps.
        steps = min(STEPS, most // loads) if matrix.height >= programs else 1
    if matrix.width >= LONG_ROW and device.cores <= matrix.height <= programs // 2:  # Larger programs spare a split.
        warps *= 2 if matrix.height > programs // 4 else 4
        programs = device.cores
    area = device.block(warps, max(matrix.vector if vectors else 2, MIN_PER_THREAD // loads))
    return _Tiling(*matrix.tile(area, programs, LINE, loads * steps), loads, warps, programs)


def _across_rows(plan: Builder, matrix: Matrix, fold: Combiner, merging: bool) -> _Tiling:
    """For rows that lie side by side, and for states, before any split."""
    device, (warps, loads, per_core) = plan.device, REDUCE.default if merging else plan.choose(REDUCE, *matrix.traits())
    programs = min(device.cores * per_core, device.grid)
    loads = min(loads * (1 if matrix.on_grid else 2), power_of_two(matrix.width))
    if not matrix.crosswise:
        loads = min(loads, max(matrix.columns() // (2 * matrix.vector), 1))
    per_thread = max(matrix.vector if matrix.on_grid else 2, MIN_PER_THREAD // loads)
    # Short rows get narrow tiles, which give enough programs without a second launch.
    line = MIN_LINE if merging or matrix.width <= SHORT_ROW else LINE
    rows, columns = matrix.tile(device.block(warps, per_thread), programs, line, loads)
    if not merging and rows <= (one_warp := device.block(1, per_thread)):
        # Warps that share a row merge their states through shared memory, which takes long beside little work.
        if matrix.tiles(rows) >= programs:
            merge_dominates = matrix.width <= SHORT_ROW // 2
        else:  # The rows will be split, which leaves each program a short part.
            merge_dominates = len(fold.parts) > 1 and matrix.on_grid
        if fold.counts or merge_dominates:
            return _Tiling(rows, one_warp // rows, loads, 1, min(2 * programs, device.grid))
    return _Tiling(rows, columns, loads, warps, programs)


def _tiling(plan: Builder, matrix: Matrix, fold: Combiner, ragged: bool, merging: bool) -> _Tiling:
    if matrix.small:
        return _Tiling(*matrix.tile(plan.device.block(WARPS, 4), 1, LINE), 1, WARPS, 1)
    if merging or matrix.crosswise:
        return _across_rows(plan, matrix, fold, merging)
    return _along_rows(plan, matrix, fold, matrix.on_grid or ragged)


def _splits(matrix: Matrix, tiling: _Tiling) -> int:
    """How many programs share a tile of rows."""
    steps = matrix.width // (tiling.columns * tiling.loads)
    splits = least(tiling.programs // matrix.tiles(tiling.rows), steps // MIN_STEPS)
    return splits if steps > MAX_UNSPLIT_STEPS and splits > 2 else 1


def _states(plan: Builder, reduction: Reduction, count: int) -> list[Tensor]:
    """Room for each part of `count` states, in one allocation."""
    dtypes = [dtype or reduction.compute for dtype in reduction.fold.parts]
    pitch = ceil_div(count, VECTOR_BYTES) * VECTOR_BYTES * max(dtype.itemsize for dtype in dtypes)
    register = plan.empty((len(dtypes), pitch), torch.uint8).register
    return [
        Tensor(dtype, (count,), (1,), register, offset=k * pitch // dtype.itemsize) for k, dtype in enumerate(dtypes)
    ]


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
    per_row = [x for x in (*outputs, *extras) if isinstance(x, Tensor)]
    matrix = Matrix([*inputs, *per_row], dims, in_order)
    merging = reduction.term is None
    ragged = len(inputs) == 1 and not merging and matrix.width >= RAGGED_WIDTH and matrix.is_ragged(inputs)
    rows, columns, loads, warps, _ = tiling = _tiling(plan, matrix, reduction.fold, ragged, merging)
    splits = 1 if merging or matrix.small else _splits(matrix, tiling)
    states = _states(plan, reduction, splits * matrix.height) if splits > 1 else None
    # What the last kernel wrote last is still in the L2 cache, and the next kernel starts where this one ends.
    backwards = states and matrix.crosswise and len(matrix.column_sizes) == 1 and not in_order
    fold, through = reduction.fold, reduction.through or reduction.compute
    plan.launch(
        reduce,
        matrix.tiles(rows) * splits,
        states or [() if x is None else matrix.operand(x, per_row=True) for x in outputs],
        [matrix.mirrored(x) if backwards else matrix.operand(x) for x in inputs],
        [matrix.operand(x, per_row=True) for x in extras],
        matrix.extents(),
        matrix.tiles(rows),
        splits if states else const(1),
        constants(*reduction.options),
        constants(reduction.term, fold.step, fold.merge, TYPES[through], TYPES[reduction.compute]),
        warps=warps,
        START=fold.start,
        ACROSS=fold.across or _across(fold),
        FINISH=None if states else reduction.finish,
        COUNTS=fold.counts and not merging,
        ROWS=rows,
        COLUMNS=columns,
        LOADS=loads,
        RAGGED=matrix.vector * ragged,
        WIDE=matrix.wide,
    )
    if states:
        # The states' rows are in the first input's memory order, with the splits in place of the reduced dimensions.
        shape = [1 if dim in dims else size for dim, size in enumerate(inputs[0].shape)]
        strides = list(dense_strides(shape, inputs[0].order()))
        shape[dims[0]], strides[dims[0]] = splits, matrix.height
        apply(plan, reduction._replace(term=None), outputs, [x.view(shape, strides) for x in states], dims, extras)
