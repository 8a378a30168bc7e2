"""Running folds along one dimension. A program walks a tile of rows from left to right, carrying their state.

When there are too few rows to fill the chip, each is split among several programs. A first launch then folds every
split, so that no program has to wait for another.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import TYPES, Scalar, Tile, Tuple, convert, kernel, offset_of, program_id, store, unravel
from tritops.engines.layout import ceil_div
from tritops.engines.reduction import combiners
from tritops.engines.reduction.combiners import Combiner
from tritops.engines.reduction.matrix import SHORT_RUN, Matrix, locate, read, row_tile
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.device import Device
from tritops.runtime.dtypes import HALVES
from tritops.runtime.planning.builder import Builder, constants
from tritops.runtime.planning.sizes import least
from tritops.runtime.planning.specs import Tensor

MAX_UNSPLIT_STEPS = 4  # Each step waits for memory, and a second launch costs about this many.
PROGRAMS_PER_CORE = 8
SHORT_ROW = 32  # One warp spans such a row, so its scan needs no barrier.
LONG_ROW = 4096  # Past this, a larger tile saves more steps than it costs in registers.
MIN_COLUMNS = 8  # Loads that a thread has in flight, where rows lie side by side.
STAGES = 3  # Two tiles are on their way while one is scanned, since each step waits for the last one's carry.
CACHED_BYTES = 1 << 24  # Up to here the second reading of a split row comes from the L2 cache.


@triton.jit
def _highest(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    later = (b >= a) | (b != b)
    return tl.where(later, b, a), tl.where(later, at_b, at_a)


@triton.jit
def _lowest(a: Tile, at_a: Tile, b: Tile, at_b: Tile) -> Tuple:
    later = (b <= a) | (b != b)
    return tl.where(later, b, a), tl.where(later, at_b, at_a)


_IN_ORDER = {
    combiners.ARGMAX: _highest,
    combiners.ARGMIN: _lowest,
}  # Cheaper merges, for when `b` is known to follow `a`.


@functools.cache
def _functions(fold: Combiner) -> tuple[Any, ...]:
    """A fold's start, merge, scan and total, on tuples. Triton takes a combining function only by name."""
    merge, follow = fold.merge, _IN_ORDER.get(fold, fold.merge)
    named = {combiners.SUM: tl.cumsum, combiners.PRODUCT: tl.cumprod}.get(fold)

    @triton.jit
    def join_one(a: Tuple, b: Tuple) -> Tuple:
        return (follow(a[0], b[0]),)

    @triton.jit
    def join(a: Tuple, b: Tuple) -> Tuple:
        return follow(*a, *b)

    @triton.jit
    def along_one(terms: Tuple) -> Tuple:
        return (named(terms[0], 1),)  # type: ignore[misc]

    @triton.jit
    def along(terms: Tuple) -> Tuple:
        return tl.associative_scan(terms, 1, follow)

    @triton.jit
    def across(terms: Tuple) -> Tuple:
        return tl.reduce(terms, 1, merge, keep_dims=True)

    return (fold.start, join_one, along_one, across) if named else (fold.start, join, along, across)


@kernel
def scan(
    pid: Scalar,
    results: Tuple,
    source: Tuple,
    totals: Tuple,
    extents: Tuple,
    splits: Tuple,
    types: Tuple,
    START: tl.constexpr,
    JOIN: tl.constexpr,
    ALONG: tl.constexpr,
    ACROSS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONE_STEP: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """`splits` is empty, or their number, the steps in each, and their totals' strides by row and by split. Without
    results the totals are written.

    Positions are kept negated, because a fold prefers the lowest among equals and a running extreme the latest.
    """
    tile, first, last = program_id(pid, WIDE), 0, extents[2]
    if len(splits) > 0:
        split, tile = unravel(tile, (splits[0],))
        first = split * splits[1] * COLUMNS
        last = first + tl.minimum(extents[2] - first, splits[1] * COLUMNS)
    row, rows, row_mask = row_tile(tile, ROWS, extents)
    lane = tl.arange(0, COLUMNS)[None, :]
    empty = START(tl.zeros((ROWS, 1), types[1]))
    carry = empty
    if len(splits) > 0 and len(results) > 0:
        for start in range(0, split, COLUMNS):
            earlier: Tuple = ()
            for k in tl.static_range(len(totals)):
                total = tl.load(
                    totals[k] + offset_of((row, start + lane), splits[2]), row_mask & (start + lane < split)
                )
                earlier = earlier + (tl.where(start + lane < split, total, empty[k]),)
            carry = JOIN(carry, ACROSS(earlier))
    for done in tl.range(first, last, COLUMNS, num_stages=STAGES):
        column = done + lane.to(row.dtype)
        inside = column < extents[2]  # What lies past the end spoils only states that nothing reads.
        terms: Tuple = (convert(convert(read(source, rows, row_mask, column, inside, ()), types[0]), types[1]),)
        if len(carry) > 1:
            terms = terms + (tl.broadcast_to(-column.to(tl.int32), (ROWS, COLUMNS)),)
        if len(results) > 0:
            running = JOIN(carry, ALONG(terms))
            store(locate(results[0], rows, column, ()), running[0], row_mask & inside)
            if len(results) > 1:
                store(locate(results[1], rows, column, ()), -running[1], row_mask & inside)
        if not ONE_STEP:
            carry = JOIN(carry, ACROSS(terms))
    if len(results) == 0:
        for k in tl.static_range(len(totals)):
            tl.store(totals[k] + offset_of((row, split), splits[2]), carry[k], row_mask)


SCAN = Tunable("cumsum", scan, warps=(4, 2, 8), per_thread=(16, 8, 32))


class _Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def _preferred(matrix: Matrix, device: Device) -> dict[str, int]:
    """Single elements are scanned across threads, so fewer threads are better, and best is a row for each."""
    if matrix.crosswise:
        if matrix.padded and matrix.run <= SHORT_RUN:
            return {"per_thread": 8}
        in_word_vectors = matrix.on_grid and matrix.itemsize >= 4
        return {} if in_word_vectors else {"warps": 1, "per_thread": 32}
    if matrix.on_grid:
        return {}
    if matrix.columns() <= SHORT_ROW:
        return {"per_thread": 8}
    fills_the_chip = matrix.height >= 4 * device.cores
    return {"warps": 2, "per_thread": 32 if matrix.width > LONG_ROW else 16} if fills_the_chip else {}


def _tiling(plan: Builder, matrix: Matrix, registers: int) -> _Tiling:
    """A state takes so many `registers`."""
    device = plan.device
    if matrix.small:
        warps, per_thread = SCAN.default
        return _Tiling(*matrix.tile(device.block(warps, per_thread // registers), 1, 1), warps, 1)
    if preferred := _preferred(matrix, device):
        plan.prefer(SCAN, **preferred)
    warps, per_thread = plan.choose(SCAN, *matrix.traits())
    area = device.block(warps, per_thread // registers)
    # Only loads of four bytes and more can be fetched ahead. Without that it takes more programs to cover the latency.
    prefetches = matrix.crosswise and (matrix.on_grid or matrix.itemsize >= 4)
    line = 128 if matrix.height * matrix.itemsize < 32 * device.cores else 32
    rows, columns = matrix.tile(area, device.cores * (2 if prefetches else 8), line)
    if matrix.crosswise:
        columns = max(columns, min(matrix.columns(), MIN_COLUMNS))
        rows = area // columns
    return _Tiling(rows, columns, warps, STAGES if prefetches and columns < matrix.width else 1)


def apply(
    plan: Builder, fold: Combiner, results: Sequence[Tensor], source: Tensor, dim: int, compute: torch.dtype
) -> None:
    """There is a result for each part of the fold's state. The terms pass through the first one's dtype."""
    matrix, device = Matrix([source, *results], [dim]), plan.device
    rows, columns, warps, stages = _tiling(plan, matrix, max(compute.itemsize, 4) // 4 * len(results))
    if matrix.crosswise:
        matrix = matrix.narrowed(2)  # Wider vectors would leave threads over, to share each row's scan.
    tiles, steps = matrix.tiles(rows), ceil_div(matrix.width, columns)
    # PyTorch's programs wait for each other, and so read once. In half precision they are slower all the same.
    single_pass = matrix.height == len(results) == 1 and source.dtype not in HALVES
    plan.slower_if(single_pass and matrix.width * source.dtype.itemsize > CACHED_BYTES, "one long row")
    most = least(device.cores * PROGRAMS_PER_CORE // tiles, columns * 8)  # The totals before a split are a few tiles.
    each = ceil_div(steps, most) if tiles < device.cores and steps > MAX_UNSPLIT_STEPS else steps
    splits = ceil_div(steps, each)
    totals = [plan.empty((matrix.height, splits), dtype or compute) for dtype in fold.parts if splits > 1]
    start, join, along, across = _functions(fold)
    operands = [matrix.operand(result) for result in results]
    for written in ([], operands) if totals else (operands,):
        plan.launch(
            scan,
            tiles * splits,
            written,
            matrix.operand(source),
            totals,
            matrix.extents(),
            (splits, each, (const(1), matrix.height) if matrix.crosswise else (splits, const(1))) if totals else (),
            constants(TYPES[results[0].dtype], TYPES[compute]),
            warps=warps,
            START=start,
            JOIN=join,
            ALONG=along,
            ACROSS=across,
            ROWS=rows,
            COLUMNS=columns,
            ONE_STEP=columns >= matrix.width and not matrix.small,
            STAGES=stages,
            WIDE=matrix.wide,
        )
