"""Inclusive scans along one dimension, such as `cumsum`. A program loops along a tile of rows, carrying their state.

When there are too few rows to fill the chip, each is split among several programs. A first launch then reduces every
split to a partial state, so that no program has to wait for another.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import (
    TYPES,
    Function,
    Scalar,
    Tuple,
    convert,
    kernel,
    offset_of,
    program_id,
    store,
    unravel,
)
from tritops.engines.layout import ceil_div
from tritops.engines.reduction.combiners import Combiner, combine_states, pairwise
from tritops.engines.reduction.matrix import SHORT_RUN, Extents, Matrix, MatrixView, locate, read, row_tile
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.device import Device
from tritops.runtime.dtypes import HALVES
from tritops.runtime.planning.builder import Builder, constant_fields
from tritops.runtime.planning.sizes import least
from tritops.runtime.planning.specs import Tensor

MAX_UNSPLIT_STEPS = 4  # Each step waits for memory, and a second launch costs about this many.
PROGRAMS_PER_CORE = 8
SHORT_ROW = 32  # One warp spans such a row, so its scan needs no barrier.
LONG_ROW = 4096  # Past this, a larger tile saves more steps than it costs in registers.
MIN_COLUMNS = 8  # Loads that a thread has in flight, in a column-major matrix.
STAGES = 3  # Two tiles are on their way while one is scanned, since each step waits for the last one's carry.
CACHED_BYTES = 1 << 24  # Up to here the second reading of a split row comes from the L2 cache.


class Scanner(NamedTuple):
    """A `Combiner` as the kernel gets it. The terms are cast to THROUGH, and then to COMPUTE."""

    THROUGH: tl.constexpr
    COMPUTE: tl.constexpr
    IDENTITY: tl.constexpr
    COMBINE_IN_ORDER: tl.constexpr
    COMBINE_COLUMNS: tl.constexpr
    SCAN_TILE: tl.constexpr


class Splits(NamedTuple):
    """How each row is split among programs."""

    number: Scalar
    steps: Scalar  # Tiles in each split.
    strides: Tuple  # Of the partial states, by row and by split.


@functools.cache
def _associative_scan(combine: Function) -> Function:
    """A `scan_tile` for any combiner. Triton takes the function only by name, so this is a closure."""

    @triton.jit
    def scan_tile(state: Tuple) -> Tuple:
        return tl.associative_scan(state, 1, combine)

    return scan_tile


@kernel
def scan(
    pid: Scalar,
    results: Tuple,
    source: MatrixView,
    partials: Tuple,
    extents: Extents,
    splits: Splits,
    scanner: Scanner,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONE_STEP: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one split of one tile of rows, and reads it once. `splits` is empty if rows are taken whole.

    Split rows take two launches. The first has no `results`, and writes the partial states that the second starts from.
    A state's second part is a position. It is kept negated, because a combiner prefers the lowest among equals and a
    running extreme the latest.
    """
    tile, first, last = program_id(pid, WIDE), 0, extents.width
    if len(splits) > 0:
        split, tile = unravel(tile, (splits.number,))
        first = split * splits.steps * COLUMNS
        last = first + tl.minimum(extents.width - first, splits.steps * COLUMNS)
    rows = row_tile(tile, ROWS, extents)
    lane = tl.arange(0, COLUMNS)[None, :]
    identity = scanner.IDENTITY(tl.zeros((ROWS, 1), scanner.COMPUTE))
    carry = identity
    if len(splits) > 0 and len(results) > 0:
        for start in range(0, split, COLUMNS):
            earlier: Tuple = ()
            for k in tl.static_range(len(partials)):
                address = partials[k] + offset_of((rows.number, start + lane), splits.strides)
                partial = tl.load(address, rows.mask & (start + lane < split))
                earlier = earlier + (tl.where(start + lane < split, partial, identity[k]),)
            carry = combine_states(carry, scanner.COMBINE_COLUMNS(earlier), scanner.COMBINE_IN_ORDER)
    for done in tl.range(first, last, COLUMNS, num_stages=STAGES):
        column = done + lane.to(rows.number.dtype)
        inside = column < extents.width  # What lies past the end spoils only states that nothing reads.
        terms: Tuple = (convert(convert(read(source, rows, column, inside, ()), scanner.THROUGH), scanner.COMPUTE),)
        if len(carry) > 1:
            terms = terms + (tl.broadcast_to(-column.to(tl.int32), (ROWS, COLUMNS)),)
        if len(results) > 0:
            running = combine_states(carry, scanner.SCAN_TILE(terms), scanner.COMBINE_IN_ORDER)
            store(locate(results[0], rows.coordinates, column, ()), running[0], rows.mask & inside)
            if len(results) > 1:
                store(locate(results[-1], rows.coordinates, column, ()), -running[-1], rows.mask & inside)
        if not ONE_STEP:
            carry = combine_states(carry, scanner.COMBINE_COLUMNS(terms), scanner.COMBINE_IN_ORDER)
    if len(results) == 0:
        for k in tl.static_range(len(partials)):
            tl.store(partials[k] + offset_of((rows.number, split), splits.strides), carry[k], rows.mask)


SCAN = Tunable("cumsum", scan, warps=(4, 2, 8), per_thread=(16, 8, 32))


class _Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def _preferred(matrix: Matrix, device: Device) -> dict[str, int]:
    """Single elements are scanned across threads, so fewer threads are better, and best is a row for each."""
    if matrix.column_major:
        if matrix.padded and matrix.run <= SHORT_RUN:
            return {"per_thread": 4 if matrix.width <= SHORT_RUN else 8}
        in_word_vectors = matrix.vectorized and matrix.itemsize >= 4
        return {} if in_word_vectors else {"warps": 1, "per_thread": 32}
    if matrix.vectorized:
        return {}
    if matrix.row_block() <= SHORT_ROW:
        return {"per_thread": 8}
    fills_the_chip = matrix.height >= 4 * device.cores
    return {"warps": 2, "per_thread": 32 if matrix.width > LONG_ROW else 16} if fills_the_chip else {}


def _tiling(plan: Builder, matrix: Matrix, registers: int) -> _Tiling:
    """A state takes so many `registers`."""
    device = plan.device
    if matrix.small:
        warps, per_thread = SCAN.default
        return _Tiling(*matrix.tile(device.block(warps, per_thread // registers), 1, 1), warps, stages=1)
    if preferred := _preferred(matrix, device):
        plan.prefer(SCAN, **preferred)
    warps, per_thread = plan.choose(SCAN, *matrix.traits())
    area = device.block(warps, per_thread // registers)
    # Only loads of four bytes and more can be prefetched. Without that it takes more programs to cover the latency.
    prefetches = matrix.column_major and (matrix.vectorized or matrix.itemsize >= 4)
    line = 128 if matrix.height * matrix.itemsize < 32 * device.cores else 32
    per_core = (2 if matrix.itemsize >= 4 else 4) if prefetches else 8
    rows, columns = matrix.tile(area, device.cores * per_core, line)
    if matrix.column_major:
        columns = max(columns, min(matrix.row_block(), MIN_COLUMNS))
        rows = area // columns
    return _Tiling(rows, columns, warps, STAGES if prefetches and columns < matrix.width else 1)


def _scanner(combiner: Combiner, through: torch.dtype, compute: torch.dtype) -> Scanner:
    in_order = combiner.combine_in_order or combiner.combine
    return Scanner(
        THROUGH=TYPES[through],
        COMPUTE=TYPES[compute],
        IDENTITY=combiner.identity,
        COMBINE_IN_ORDER=in_order,
        COMBINE_COLUMNS=pairwise(combiner.combine),
        SCAN_TILE=combiner.scan_tile or _associative_scan(in_order),
    )


def apply(
    plan: Builder, combiner: Combiner, results: Sequence[Tensor], source: Tensor, dim: int, compute: torch.dtype
) -> None:
    """There is a result for each part of the combiner's state. The terms pass through the first one's dtype."""
    matrix, device = Matrix([source, *results], [dim]), plan.device
    rows, columns, warps, stages = _tiling(plan, matrix, max(compute.itemsize, 4) // 4 * len(results))
    if matrix.column_major:
        matrix = matrix.narrowed(2)  # Wider vectors would leave threads over, to share each row's scan.
    tiles, steps = matrix.tiles(rows), ceil_div(matrix.width, columns)
    # PyTorch's programs wait for each other, and so read once. In half precision they are slower all the same.
    single_pass = matrix.height == len(results) == 1 and source.dtype not in HALVES
    plan.slower_if(single_pass and matrix.width * source.dtype.itemsize > CACHED_BYTES, "one long row")
    most = least(device.cores * PROGRAMS_PER_CORE // tiles, columns * 8)  # The states before a split are a few tiles.
    split_steps = ceil_div(steps, most) if tiles < device.cores and steps > MAX_UNSPLIT_STEPS else steps
    splits = ceil_div(steps, split_steps)
    partials = [plan.empty((matrix.height, splits), dtype or compute) for dtype in combiner.dtypes if splits > 1]
    partial_strides = (const(1), matrix.height) if matrix.column_major else (splits, const(1))
    views = [matrix.operand(result) for result in results]
    for written in ([], views) if partials else (views,):
        plan.launch(
            scan,
            tiles * splits,
            written,
            matrix.operand(source),
            partials,
            matrix.extents(),
            Splits(splits, split_steps, partial_strides) if partials else (),
            constant_fields(_scanner(combiner, results[0].dtype, compute)),
            warps=warps,
            ROWS=rows,
            COLUMNS=columns,
            ONE_STEP=columns >= matrix.width and not matrix.small,
            STAGES=stages,
            WIDE=matrix.wide,
        )
