"""Ops that summarise each row and then map it: softmax, the norms, and their backwards.

A row that fits in registers is read once. A longer one is read twice, the second time from the L2 cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, store, unravel, widen
from tritops.engines.layout import ceil_div, power_of_two
from tritops.engines.reduction import reduce
from tritops.engines.reduction.combiners import Combiner
from tritops.engines.reduction.matrix import SHORT_RUN, Matrix, aligned_body, edge_columns, locate, read, row_tile
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Argument, Builder, constants
from tritops.runtime.planning.specs import Tensor, dense_strides

PER_THREAD = 16  # Elements of each operand that a thread holds.
MIN_WARPS = 4
RESIDENT_WARPS = 16  # With twice PER_THREAD, the most that fits the register file.
STREAM_WARPS = 32  # Few, large programs keep the rows in flight within the L2 cache.
# One pass keeps nothing in the cache, so its programs are small, and each runs while another waits.
SUMMARY_WARPS, MAP_WARPS = 4, 8
STREAM_BYTES_PER_THREAD = 64
RAGGED_RESIDENT = 2048  # Past this, two passes of whole vectors beat one of single elements.
SUMMARY_RESIDENT = 4096  # With no tile to write there is no second pass, and fewer warps wait at fewer barriers.
ONE_WARP_WIDTH = 1024  # Single elements would spread even a short row over all warps, at a barrier for each statistic.
CACHED_ROW_BYTES = 1 << 18  # One such row for each core just stays in the L2 cache.
MAP_LINE = 256  # Bytes that a mapped tile takes in one run, where its rows lie side by side.
SUMS_PER_THREAD = 8  # Twice this where a row needs it.
SUMS_THREADS_PER_CORE = 512
SUMS_STAGES = 4  # Rows that are on their way into shared memory while one is worked on.

COLUMN = constants()  # An input whose value is each element's column.

Input = Tensor | Argument
Outputs = Sequence[Tensor | None]


class RowOp(NamedTuple):
    """`summarise(values, mask, count, options)` gives a tuple of statistics for a tile, whose masked values are zero.

    `merge(a, b)` joins two tiles' statistics. `formula(values, statistics, width, options)` gives a tuple: a tile for
    each of the first `tiles` outputs, then one value a row for each further one.

    With a `fold` whose state is the same statistics, the reduction engine finds them where rows are too few or too long
    for this one. Its `term` is given the inputs that have the full shape.
    """

    summarise: Any
    merge: Any
    formula: Any
    options: tuple[Any, ...] = ()
    tiles: int = 1
    fold: Combiner | None = None
    term: Any = reduce.first


@triton.jit
def add(a: Tuple, b: Tuple) -> Tuple:
    """The merge for statistics that are sums."""
    sums: Tuple = ()
    for k in tl.static_range(len(a)):
        sums = sums + (a[k] + b[k],)
    return sums


@triton.jit
def energy(values: Tuple, mask: Mask, count: Scalar, options: Tuple) -> Tuple:
    """The summary that is the sum of the first input's squares."""
    return (tl.sum(values[0] * values[0], 1, keep_dims=True),)


@triton.jit
def square(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    """The term of `energy`."""
    return values[0] * values[0]


@triton.jit
def no_summary(values: Tuple, mask: Mask, count: Scalar, options: Tuple) -> Tuple:
    """For a formula that needs no statistics. The compiler then drops the first of two readings."""
    return (count,)


@triton.jit
def _read_all(inputs: Tuple, rows: Tuple, row_mask: Mask, column: Tile, column_mask: Mask, sizes: Tuple) -> Tuple:
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        if len(inputs[k]) == 0:
            values = values + (column,)
        else:
            values = values + (read(inputs[k], rows, row_mask, column, column_mask, sizes),)
    return values


@triton.jit
def _write(outputs: Tuple, results: Tuple, rows: Tuple, column: Tile, mask: Mask, sizes: Tuple) -> None:
    """The outputs that have columns, or without a `column` the others."""
    for k in tl.static_range(len(outputs)):
        if len(outputs[k]) > 0:
            if (len(outputs[k][2]) > 0) == (column is not None):
                store(locate(outputs[k], rows, column, sizes), results[k], mask)


@triton.jit
def _map_tile(
    tile: Scalar, outputs: Tuple, inputs: Tuple, extents: Tuple, options: Tuple, op: Tuple, shape: Tuple
) -> Tuple:
    _, rows, row_mask = row_tile(tile, shape[0], extents)
    column = tl.arange(0, shape[1])[None, :].to(tile.dtype)
    column_mask = column < extents[2]
    values = _read_all(inputs, rows, row_mask, column, column_mask, extents[3])
    width = extents[2].to(values[0].dtype)
    results = op[1](values, op[0](values, column_mask, width, options), width, options)
    _write(outputs, results, rows, column, row_mask & column_mask, extents[3])
    _write(outputs, results, rows, None, row_mask, ())
    return results


@kernel
def resident(
    pid: Scalar,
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
    _map_tile(program_id(pid, WIDE), outputs, inputs, extents, options, (SUMMARISE, FORMULA), shape)


@kernel
def mapping(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Tuple,
    statistics: Tuple,
    options: Tuple,
    shape: Tuple,
    inner_tiles: Scalar,
    FORMULA: tl.constexpr,
    CROSSWISE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program maps one tile of rows whose statistics are known. Tiles follow each other as they lie in memory."""
    inner, outer = unravel(program_id(pid, WIDE), (inner_tiles,))
    _, rows, row_mask = row_tile(inner if CROSSWISE else outer, shape[0], extents)
    first = (outer if CROSSWISE else inner) * shape[1]
    column = first + tl.arange(0, shape[1])[None, :]
    values = _read_all(inputs, rows, row_mask, column, column < extents[2], extents[3])
    known = _read_all(statistics, rows, row_mask, None, None, ())
    results = FORMULA(values, known, extents[2].to(values[0].dtype), options)
    _write(outputs, results, rows, column, row_mask & (column < extents[2]), extents[3])
    _write(outputs, results, rows, None, row_mask & (first == 0), ())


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
        tile = program_id(None, WIDE) + lap * tl.num_programs(0)
        results = _map_tile(tile, outputs, inputs, extents, options, (SUMMARISE, FORMULA), shape)
        first += results[len(outputs)]
        second += results[len(outputs) + 1]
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
        if len(inputs[k]) == 0:
            values = values + (head + column,)
        elif len(inputs[k][1]) > 0 and len(inputs[k][2]) > 0:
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


@triton.jit
def _write_body(outputs: Tuple, results: Tuple, place: Tuple, column: Tile, RAGGED: tl.constexpr) -> None:
    for k in tl.static_range(len(outputs)):
        if len(outputs[k]) > 0:
            if len(outputs[k][2]) > 0:
                at, mask = _in_body(outputs[k], place, column, RAGGED), place[1] & (column < place[4])
                tl.store(at, results[k].to(at.dtype.element_ty), mask, eviction_policy="evict_first")


@kernel
def streaming(
    pid: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    extents: Tuple,
    options: Tuple,
    shape: Tuple,
    SUMMARISE: tl.constexpr,
    FORMULA: tl.constexpr,
    MERGE: tl.constexpr,
    RAGGED: tl.constexpr,
    MAPS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program summarises its rows from left to right, then maps them from right to left, most recent first."""
    row, rows, row_mask = row_tile(program_id(pid, WIDE), shape[0], extents)
    if RAGGED:
        origin, head, body = aligned_body(inputs[0], rows, extents[2], RAGGED)
    else:
        origin, head, body = 0, 0, extents[2]
    place = (rows, row_mask, origin, head, body)
    lane = tl.arange(0, shape[1])[None, :].to(row.dtype)
    values = _read_body(inputs, place, lane, RAGGED, "evict_last")
    width = extents[2].to(values[0].dtype)
    statistics = SUMMARISE(values, lane < body, tl.minimum(body, shape[1]).to(width.dtype), options)
    steps = tl.cdiv(extents[2], shape[1])
    for step in range(1, steps):
        column = step * shape[1] + lane
        count = tl.minimum(tl.maximum(body - step * shape[1], 0), shape[1]).to(width.dtype)
        summary = SUMMARISE(_read_body(inputs, place, column, RAGGED, "evict_last"), column < body, count, options)
        statistics = MERGE(statistics, summary)
    if RAGGED:
        edge = edge_columns(head, body, RAGGED)
        ends = _read_all(inputs, rows, row_mask, edge, edge < extents[2], ())
        rest = SUMMARISE(ends, edge < extents[2], (extents[2] - body).to(width.dtype), options)
        statistics = MERGE(statistics, rest)
        if MAPS:
            tl.debug_barrier()  # Every warp reads the edges, which an op in place is about to overwrite.
        _write(outputs, FORMULA(ends, statistics, width, options), rows, edge, row_mask & (edge < extents[2]), ())
    _write(outputs, FORMULA(values, statistics, width, options), rows, None, row_mask, ())
    if MAPS:
        for step in range(steps):
            column = (steps - 1 - step) * shape[1] + lane
            results = FORMULA(_read_body(inputs, place, column, RAGGED, "evict_first"), statistics, width, options)
            _write_body(outputs, results, place, column, RAGGED)


RESIDENT = Tunable("resident", resident, per_thread=(PER_THREAD, 8, 32), min_warps=(MIN_WARPS, 2, 8))


def _whole(operands: Sequence[Input | None], like: Input) -> list[Tensor]:
    assert isinstance(like, Tensor)
    return [x for x in operands if isinstance(x, Tensor) and x.shape == like.shape]


def _matrix(
    outputs: Outputs, inputs: Sequence[Input], dims: Sequence[int], statistics: Sequence[Tensor] = ()
) -> Matrix:
    # With the widest input's vector length for all, tiles of different dtypes need no shuffling between threads.
    widest = max(_whole(inputs, inputs[0]), key=lambda x: x.dtype.itemsize)
    others = [x for x in (*inputs, *outputs, *statistics) if isinstance(x, Tensor) and x is not widest]
    return Matrix([widest, *others], dims)


def _operands(
    matrix: Matrix, op: RowOp, outputs: Outputs, inputs: Sequence[Input], ragged: bool = False
) -> tuple[Any, ...]:
    if not (matrix.on_grid or ragged):  # A weight that came in vectors would have to be handed between threads.
        matrix = matrix.narrowed(1)
    targets = [matrix.operand(x, per_row=index >= op.tiles) if x else () for index, x in enumerate(outputs)]
    return targets, [() if x is COLUMN else matrix.operand(x) for x in inputs], matrix.extents()


def _warps(tile: int, per_warp: int) -> int:
    return min(ceil_div(tile, per_warp), RESIDENT_WARPS)


def map_rows(
    plan: Builder,
    op: RowOp,
    outputs: Outputs,
    inputs: Sequence[Input],
    dims: Sequence[int],
    statistics: Sequence[Tensor] = (),
) -> None:
    """Only an op's formula. What a row's elements share is found once, where the pointwise engine would for each."""
    matrix = _matrix(outputs, inputs, dims, statistics)
    area = plan.device.block(MIN_WARPS, 4 if matrix.small else PER_THREAD)
    rows = area // min(matrix.columns(), area)
    if matrix.crosswise:
        rows = max(rows, min(power_of_two(matrix.run), MAP_LINE // matrix.itemsize))
    down, across = matrix.tiles(rows), ceil_div(matrix.width, area // rows)
    plan.launch(
        mapping,
        down * across,
        *_operands(matrix, op, outputs, inputs),
        [matrix.operand(x, per_row=True) for x in statistics],
        constants(*op.options),
        constants(rows, area // rows),
        down if matrix.crosswise else across,
        warps=MIN_WARPS,
        FORMULA=op.formula,
        CROSSWISE=matrix.crosswise,
        WIDE=matrix.wide,
    )


def _reduce_then_map(plan: Builder, op: RowOp, outputs: Outputs, inputs: Sequence[Input], dims: Sequence[int]) -> None:
    assert op.fold
    sources = _whole(inputs, inputs[0])
    compute = opmath(sources[0].dtype)
    shape = [1 if dim in dims else size for dim, size in enumerate(sources[0].shape)]
    statistics = [plan.empty(shape, compute, dense_strides(shape, sources[0].order())) for _ in op.fold.parts]
    reduce.apply(plan, reduce.Reduction(op.fold, compute, term=op.term), statistics, sources, dims)
    map_rows(plan, op, outputs, inputs, dims, statistics)


def _has_few_long_rows(matrix: Matrix, cores: int) -> bool:
    """Whether a program for each row would leave much of the chip idle, for long enough to pay for more launches."""
    row_bytes = matrix.width * matrix.itemsize
    if row_bytes > CACHED_ROW_BYTES:
        return matrix.height < 4 * cores
    return row_bytes > CACHED_ROW_BYTES // 4 and cores // 4 <= matrix.height < cores


def _least_rows(matrix: Matrix) -> int:
    """Those that make up one sector."""
    return min(32 // matrix.itemsize, power_of_two(matrix.run)) if matrix.crosswise else 1


class _Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def _resident_tiling(plan: Builder, matrix: Matrix, columns: int, words: int, sources: int) -> _Tiling:
    """An element takes so many `words` of registers in each of the `sources`."""
    device, least = plan.device, _least_rows(matrix)
    if matrix.small:
        rows = max(device.block(MIN_WARPS, 4) // columns, 1)
        return _Tiling(rows, columns, _warps(rows * columns, device.lanes * 4))
    if not matrix.on_grid and columns <= SHORT_RUN and matrix.crosswise and matrix.run <= SHORT_RUN:
        plan.prefer(RESIDENT, per_thread=8)
    elif matrix.crosswise and columns >= 128 and sources == 1:
        plan.prefer(RESIDENT, per_thread=32)
    per_thread, min_warps = plan.choose(RESIDENT, *matrix.traits())
    per_thread, vector = per_thread // words, matrix.vector if matrix.on_grid else 1
    if matrix.crosswise and matrix.run > SHORT_RUN and columns * vector * sources * words <= 4 * PER_THREAD:
        # A thread has whole rows to itself, and waits for no other.
        rows = min(device.block(min_warps, max(vector, per_thread // columns)), device.max_block // columns)
        return _Tiling(rows, columns, min_warps)
    if not (matrix.on_grid or matrix.crosswise) and device.lanes < columns <= ONE_WARP_WIDTH:
        return _Tiling(max(device.block(1, per_thread) // columns, 1), columns, 1)
    most = device.block(RESIDENT_WARPS, 2 * PER_THREAD // words)
    side_by_side = min(2 * least, power_of_two(matrix.run), most // columns) if least > 1 else 1
    rows = max(device.block(min_warps, per_thread) // columns, side_by_side)
    return _Tiling(rows, columns, _warps(rows * columns, device.lanes * per_thread))


def _streaming_tiling(plan: Builder, matrix: Matrix, itemsize: int, sources: int, one_pass_warps: int) -> _Tiling:
    device = plan.device
    per_thread = min(STREAM_BYTES_PER_THREAD // itemsize, 2 * PER_THREAD // power_of_two(sources))
    warps = 8 if matrix.crosswise else min(STREAM_WARPS, power_of_two(matrix.width // (4 * device.lanes * per_thread)))
    if one_pass_warps:
        warps = min(warps, max(one_pass_warps, power_of_two(device.cores * RESIDENT_WARPS // matrix.height)))
    return _Tiling(*matrix.tile(device.block(warps, per_thread), device.cores * 2, line=32), warps)


def apply(plan: Builder, op: RowOp, outputs: Outputs, inputs: Sequence[Input], *dims: int) -> None:
    """The first input has the full shape. An output of None is dropped. Several `dims` need a `fold`."""
    matrix, device = _matrix(outputs, inputs, dims), plan.device
    sources, targets = _whole(inputs, inputs[0]), _whole(outputs[: op.tiles], inputs[0])
    itemsize = max(x.dtype.itemsize for x in targets or sources)
    words = 2 if itemsize == 8 else 1  # Registers that an element takes.
    most = device.block(RESIDENT_WARPS, 2 * PER_THREAD // words)
    ragged = len(dims) == 1 and matrix.width > RAGGED_RESIDENT and matrix.is_ragged(sources + targets)
    # At a width of one, an input for each row has the full shape, and only a tile as narrow keeps its results columns.
    columns = 1 if matrix.width == 1 and outputs[op.tiles :] else matrix.columns()
    if columns * _least_rows(matrix) <= (most if targets else min(most, SUMMARY_RESIDENT)) and not ragged:
        tiling, chosen, extra = _resident_tiling(plan, matrix, columns, words, len(sources)), resident, {}
    elif op.fold and (matrix.crosswise or len(dims) > 1 or _has_few_long_rows(matrix, device.cores)):
        return _reduce_then_map(plan, op, outputs, inputs, dims)
    else:
        one_pass_warps = SUMMARY_WARPS if not targets else MAP_WARPS if op.summarise is no_summary else 0
        tiling = _streaming_tiling(plan, matrix, itemsize, len(sources), one_pass_warps)
        chosen, extra = streaming, {"MERGE": op.merge, "RAGGED": matrix.vector * ragged, "MAPS": bool(targets)}
    plan.launch(
        chosen,
        matrix.tiles(tiling.rows),
        *_operands(matrix, op, outputs, inputs, ragged),
        constants(*op.options),
        constants(tiling.rows, tiling.columns),
        warps=tiling.warps,
        SUMMARISE=op.summarise,
        FORMULA=op.formula,
        **extra,
        WIDE=matrix.wide,
    )


def can_sum(plan: Builder, result: Tensor) -> bool:
    words = opmath(result.dtype).itemsize // 4
    return result.shape[-1] * words <= plan.device.block(RESIDENT_WARPS, 2 * SUMS_PER_THREAD)


def apply_with_sums(plan: Builder, op: RowOp, outputs: Outputs, inputs: Sequence[Input]) -> Tensor:
    """`apply` along the last of two dimensions. Returns (programs, 2, width) partial sums of two further results."""
    matrix = _matrix(outputs, inputs, [1])
    sources = _whole(inputs, inputs[0])
    lanes, dtype = plan.device.lanes, opmath(sources[0].dtype)
    per_thread = SUMS_PER_THREAD * 4 // dtype.itemsize
    columns = min(max(matrix.columns(), 32), plan.device.max_block)
    narrow = not (matrix.small or matrix.on_grid) and columns <= ONE_WARP_WIDTH // 4
    rows = max(plan.device.block(1 if narrow else MIN_WARPS, per_thread) // columns, 1)
    warps = _warps(rows * columns, lanes * per_thread)
    # Only whole vectors can be fetched ahead; without that it takes twice the threads to cover the latency.
    per_core = max(SUMS_THREADS_PER_CORE * (1 if matrix.on_grid else 2) // (lanes * warps), 1)
    programs = min(ceil_div(matrix.height, rows), plan.device.cores * per_core, plan.device.grid)
    stage_bytes = per_core * rows * (columns * sum(x.dtype.itemsize for x in sources) + 16)
    stages = min(SUMS_STAGES, 1 + plan.device.shared_bytes * 3 // 4 // stage_bytes) if matrix.on_grid else 1
    partials = plan.empty((programs, 2, matrix.width), dtype)
    plan.launch(
        summing,
        programs,
        *_operands(matrix, op, outputs, inputs),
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
