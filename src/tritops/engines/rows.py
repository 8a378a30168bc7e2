"""Ops that summarise each row and then map it: softmax, the norms, and their backwards.

A row that fits in registers is read once. A longer one is read twice, the second time from the L2 cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program, store, unravel, widen
from tritops.engines.layout import ceil_div, power_of_two
from tritops.engines.matrix import Matrix, aligned_body, edge_columns, locate, read
from tritops.runtime.builder import Argument, Builder, constants
from tritops.runtime.dtypes import opmath
from tritops.runtime.specs import Tensor
from tritops.runtime.tuning import Tunable

PER_THREAD = 16  # Elements of each operand that a thread holds.
MIN_WARPS = 4
RESIDENT_WARPS = 16  # With twice PER_THREAD, the most that fits the register file.
STREAM_WARPS = 32  # Few, large programs keep the rows in flight within the L2 cache.
STREAM_BYTES_PER_THREAD = 64
RAGGED_RESIDENT = 4096  # Past this, two passes of whole vectors beat one of single elements.
ONE_WARP_WIDTH = 1024  # Single elements would spread even a short row over all warps, at a barrier for each statistic.
SUMS_PER_THREAD = 8  # Twice this where a row needs it.
SUMS_THREADS_PER_CORE = 512
SUMS_STAGES = 4  # Rows that are on their way into shared memory while one is worked on.


class RowOp(NamedTuple):
    """`summarise(values, mask, count)` gives a tuple of statistics for a tile, in which masked values are zero.

    `merge(a, b)` joins two tiles' statistics. `formula(values, statistics, width, options)` gives a tuple: the tile of
    the result, then one value a row for each further output.
    """

    summarise: Any
    merge: Any
    formula: Any
    options: tuple[Any, ...] = ()


@triton.jit
def add(a: Tuple, b: Tuple) -> Tuple:
    """The merge for statistics that are sums."""
    sums: Tuple = ()
    for k in tl.static_range(len(a)):
        sums = sums + (a[k] + b[k],)
    return sums


@triton.jit
def energy(values: Tuple, mask: Mask, count: Scalar) -> Tuple:
    """The summary that is the sum of the first input's squares."""
    return (tl.sum(values[0] * values[0], 1, keep_dims=True),)


@triton.jit
def _read_all(inputs: Tuple, rows: Tuple, row_mask: Mask, column: Tile, column_mask: Mask) -> Tuple:
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        values = values + (read(inputs[k], rows, row_mask, column, column_mask, ()),)
    return values


@triton.jit
def _write_per_row(outputs: Tuple, results: Tuple, rows: Tuple, row_mask: Mask) -> None:
    for k in tl.static_range(1, len(outputs)):
        store(locate(outputs[k], rows, None, ()), results[k], row_mask)


@triton.jit
def _map_tile(
    tile: Scalar, outputs: Tuple, inputs: Tuple, extents: Tuple, options: Tuple, op: Tuple, shape: Tuple
) -> Tuple:
    row = tile * shape[0] + tl.arange(0, shape[0])[:, None]
    column = tl.arange(0, shape[1])[None, :].to(tile.dtype)
    rows, row_mask, column_mask = unravel(row, extents[1]), row < extents[0], column < extents[2]
    values = _read_all(inputs, rows, row_mask, column, column_mask)
    width = extents[2].to(values[0].dtype)
    results = op[1](values, op[0](values, column_mask, width), width, options)
    store(locate(outputs[0], rows, column, ()), results[0], row_mask & column_mask)
    _write_per_row(outputs, results, rows, row_mask)
    return results


@kernel
def resident(
    turn: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Tuple,
    options: Tuple,
    shape: Tuple,
    SUMMARISE: tl.constexpr,
    FORMULA: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a few whole rows."""
    _map_tile(program(turn, WIDE), outputs, inputs, extents, options, (SUMMARISE, FORMULA), shape)


@kernel
def summing(
    outputs: Tuple,
    inputs: Tuple,
    extents: Tuple,
    options: Tuple,
    shape: Tuple,
    partials: Pointer,
    SUMMARISE: tl.constexpr,
    FORMULA: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """`resident` for every n-th tile, with column sums of the formula's last two results."""
    first = tl.zeros((shape[0], shape[1]), partials.dtype.element_ty)
    second = first
    for lap in tl.range(
        tl.cdiv(tl.cdiv(extents[0], shape[0]) - tl.program_id(0), tl.num_programs(0)), num_stages=STAGES
    ):
        tile = program(None, WIDE) + lap * tl.num_programs(0)
        results = _map_tile(tile, outputs, inputs, extents, options, (SUMMARISE, FORMULA), shape)
        first += results[1]
        second += results[2]
    column = tl.arange(0, shape[1])
    partials += tl.program_id(0) * 2 * extents[2] + column
    tl.store(partials, tl.sum(first, 0), column < extents[2])
    tl.store(partials + extents[2], tl.sum(second, 0), column < extents[2])


@triton.jit
def _read_body(inputs: Tuple, place: Tuple, column: Tile, RAGGED: tl.constexpr, POLICY: tl.constexpr) -> Tuple:
    """Columns counted from the first whole vector. The operands that vary both ways stay in cache as POLICY says."""
    rows, row_mask, _, head, body = place
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        if len(inputs[k][1]) > 0 and len(inputs[k][2]) > 0:
            at = _in_body(inputs[k], place, column, RAGGED)
            values = values + (widen(tl.load(at, row_mask & (column < body), other=0, eviction_policy=POLICY)),)
        else:
            values = values + (read(inputs[k], rows, row_mask, head + column, column < body, ()),)
    return values


@triton.jit
def _in_body(operand: Tuple, place: Tuple, column: Tile, RAGGED: tl.constexpr) -> Pointer:
    if RAGGED:
        at = operand[0] + (place[2] + column)
    else:
        at = locate(operand, place[0], column, ())
    return at


@kernel
def streaming(
    turn: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Tuple,
    options: Tuple,
    shape: Tuple,
    SUMMARISE: tl.constexpr,
    FORMULA: tl.constexpr,
    MERGE: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program summarises its rows from left to right, then maps them from right to left, most recent first."""
    row = program(turn, WIDE) * shape[0] + tl.arange(0, shape[0])[:, None]
    rows, row_mask = unravel(row, extents[1]), row < extents[0]
    if RAGGED:
        origin, head, body = aligned_body(inputs[0], rows, extents[2], RAGGED)
    else:
        origin, head, body = 0, 0, extents[2]
    place = (rows, row_mask, origin, head, body)
    lane = tl.arange(0, shape[1])[None, :].to(row.dtype)
    values = _read_body(inputs, place, lane, RAGGED, "evict_last")
    width = extents[2].to(values[0].dtype)
    statistics = SUMMARISE(values, lane < body, tl.minimum(body, shape[1]).to(width.dtype))
    steps = tl.cdiv(extents[2], shape[1])
    for step in range(1, steps):
        column = step * shape[1] + lane
        count = tl.minimum(tl.maximum(body - step * shape[1], 0), shape[1]).to(width.dtype)
        summary = SUMMARISE(_read_body(inputs, place, column, RAGGED, "evict_last"), column < body, count)
        statistics = MERGE(statistics, summary)
    if RAGGED:
        edge = edge_columns(head, body, RAGGED)
        ends = _read_all(inputs, rows, row_mask, edge, edge < extents[2])
        statistics = MERGE(statistics, SUMMARISE(ends, edge < extents[2], (extents[2] - body).to(width.dtype)))
        mapped = FORMULA(ends, statistics, width, options)[0]
        store(locate(outputs[0], rows, edge, ()), mapped, row_mask & (edge < extents[2]))
    _write_per_row(outputs, FORMULA(values, statistics, width, options), rows, row_mask)
    for step in range(steps):
        column = (steps - 1 - step) * shape[1] + lane
        result = FORMULA(_read_body(inputs, place, column, RAGGED, "evict_first"), statistics, width, options)[0]
        at = _in_body(outputs[0], place, column, RAGGED)
        tl.store(at, result.to(at.dtype.element_ty), row_mask & (column < body), eviction_policy="evict_first")


RESIDENT = Tunable("resident", resident, per_thread=(PER_THREAD, 8, 32), min_warps=(MIN_WARPS, 2, 8))


def _matrix(outputs: Sequence[Tensor], inputs: Sequence[Tensor | Argument], dim: int) -> tuple[Matrix, tuple[Any, ...]]:
    matrix = Matrix([x for x in (*inputs, *outputs) if isinstance(x, Tensor)], [dim])
    targets = [matrix.operand(x, per_row=index > 0) for index, x in enumerate(outputs)]
    return matrix, (targets, [matrix.operand(x) for x in inputs], matrix.extents())


def _warps(tile: int, per_warp: int) -> int:
    return min(ceil_div(tile, per_warp), RESIDENT_WARPS)


def apply(plan: Builder, op: RowOp, outputs: Sequence[Tensor], inputs: Sequence[Tensor | Argument], dim: int) -> None:
    """The first input and the first output have the full shape. Further outputs have one element for each row."""
    matrix, operands = _matrix(outputs, inputs, dim)
    device, lanes, itemsize = plan.device, plan.device.lanes, outputs[0].dtype.itemsize
    words = 2 if itemsize == 8 else 1  # Registers that an element takes.
    most = device.block(RESIDENT_WARPS, 2 * PER_THREAD // words)
    full = [x for x in (*inputs, outputs[0]) if isinstance(x, Tensor) and x.shape == outputs[0].shape]
    ragged = matrix.width > RAGGED_RESIDENT and matrix.is_ragged(full)
    named = {"SUMMARISE": op.summarise, "FORMULA": op.formula}
    programs, columns = plan.device.cores * 2, matrix.columns()
    least = 32 // itemsize if matrix.crosswise else 1  # Rows that make up one sector.
    if columns * least <= most and not ragged:
        per_thread, min_warps = (4 * words, MIN_WARPS) if matrix.small else plan.choose(RESIDENT, *matrix.traits())
        per_thread //= words
        narrow = not (matrix.small or matrix.on_grid or matrix.crosswise) and columns <= ONE_WARP_WIDTH
        rows = max(
            device.block(1 if narrow else min_warps, per_thread) // columns,
            min(2 * least, most // columns) if least > 1 else 1,
        )
        warps = 1 if narrow else _warps(rows * columns, lanes * per_thread)
        chosen, extra = resident, {}
    else:
        per_thread = min(STREAM_BYTES_PER_THREAD // itemsize, 2 * PER_THREAD // (len(full) - 1))
        warps = 8 if matrix.crosswise else min(STREAM_WARPS, power_of_two(matrix.width // (4 * lanes * per_thread)))
        rows, columns = matrix.tile(device.block(warps, per_thread), programs, line=32)
        chosen, extra = streaming, {"MERGE": op.merge, "RAGGED": matrix.vector * ragged}
    arguments = *operands, constants(*op.options), constants(rows, columns)
    plan.launch(chosen, ceil_div(matrix.height, rows), *arguments, warps=warps, **named, **extra, WIDE=matrix.wide)


def can_sum(plan: Builder, result: Tensor) -> bool:
    words = opmath(result.dtype).itemsize // 4
    return result.shape[-1] * words <= plan.device.block(RESIDENT_WARPS, 2 * SUMS_PER_THREAD)


def apply_with_sums(plan: Builder, op: RowOp, result: Tensor, inputs: Sequence[Tensor | Argument]) -> Tensor:
    """`apply` along the last of two dimensions. Returns (programs, 2, width) partial sums of two further results."""
    matrix, operands = _matrix([result], inputs, 1)
    lanes, dtype = plan.device.lanes, opmath(result.dtype)
    per_thread = SUMS_PER_THREAD * 4 // dtype.itemsize
    columns = min(max(matrix.columns(), 32), plan.device.max_block)
    narrow = not (matrix.small or matrix.on_grid) and columns <= ONE_WARP_WIDTH // 4
    rows = max(plan.device.block(1 if narrow else MIN_WARPS, per_thread) // columns, 1)
    warps = _warps(rows * columns, lanes * per_thread)
    # Only whole vectors can be fetched ahead; without that it takes twice the threads to cover the latency.
    per_core = max(SUMS_THREADS_PER_CORE * (1 if matrix.on_grid else 2) // (lanes * warps), 1)
    programs = min(ceil_div(matrix.height, rows), plan.device.cores * per_core, plan.device.grid)
    stage_bytes = per_core * rows * (2 * columns * result.dtype.itemsize + 16)
    stages = min(SUMS_STAGES, 1 + plan.device.shared_bytes * 3 // 4 // stage_bytes) if matrix.on_grid else 1
    partials = plan.empty((programs, 2, matrix.width), dtype)
    plan.launch(
        summing,
        programs,
        *operands,
        constants(*op.options),
        constants(rows, columns),
        partials,
        warps=warps,
        SUMMARISE=op.summarise,
        FORMULA=op.formula,
        STAGES=stages,
        WIDE=matrix.wide,
    )
    return partials
