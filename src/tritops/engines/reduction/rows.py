"""Ops that reduce each row to statistics and then apply a formula to it: softmax, the norms, and their backwards.

A row that fits in registers is read once. A longer one is read twice, the second time from the L2 cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tritops.engines.language import Function
from tritops.engines.layout import ceil_div, power_of_two
from tritops.engines.reduction import reduce
from tritops.engines.reduction.combiners import NO_STATISTICS, Combiner
from tritops.engines.reduction.matrix import SHORT_RUN, Matrix
from tritops.engines.reduction.row_kernels import (
    RowReducer,
    TileShape,
    map_tiles,
    resident,
    resident_with_sums,
    streaming,
)
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Argument, Builder, constant_fields, constants
from tritops.runtime.planning.specs import Tensor, dense_strides

PER_THREAD = 16  # Elements of each operand that a thread holds.
MIN_WARPS = 4
RESIDENT_WARPS = 16  # With twice PER_THREAD, the most that fits the register file.
STREAM_WARPS = 32  # Few, large programs keep the rows in flight within the L2 cache.
# One pass keeps nothing in the cache, so its programs are small, and each runs while another waits.
REDUCE_ONLY_WARPS, MAP_ONLY_WARPS = 4, 8
STREAM_BYTES_PER_THREAD = 64
UNALIGNED_RESIDENT = 2048  # Past this width, two passes of whole vectors beat one of single elements.
REDUCE_ONLY_RESIDENT = 4096  # With no tile to write there is no second pass, and fewer warps wait at fewer barriers.
ONE_WARP_WIDTH = 1024  # Single elements would spread even a short row over all warps, at a barrier for each statistic.
CACHED_ROW_BYTES = 1 << 18  # One such row for each core just stays in the L2 cache.
MAP_LINE = 256  # Bytes that a column-major tile of `map_tiles` takes in one run.
ROWS_ACROSS = 32  # That a column-major tile should take side by side. With fewer, memory is read in short runs.
CACHED_COLUMNS = 2048  # Up to this width such tiles stay in the L2 cache for their second reading.
SUMS_PER_THREAD = 8  # Twice this where a row needs it.
SUMS_THREADS_PER_CORE = 512
SUMS_STAGES = 4  # Rows that are on their way into shared memory while one is worked on.

RESIDENT = Tunable("resident", resident, per_thread=(PER_THREAD, 8, 32), min_warps=(MIN_WARPS, 2, 8))

COLUMN = constants()  # An input whose value is each element's column.

Input = Tensor | Argument
Outputs = Sequence[Tensor | None]


class RowOp(NamedTuple):
    """The combiner reduces `term(values, (), options)` along each row, and its state is that row's statistics.

    The values are tiles of the inputs. They are zero where masked, and the term must be zero there too.
    `formula(values, statistics, width, options)` gives a tuple with a result for each output.
    """

    formula: Function
    combiner: Combiner = NO_STATISTICS
    term: Function = reduce.first
    options: tuple[object, ...] = ()  # Compile-time constants. A named tuple keeps its names.
    tile_outputs: int = 1  # So many outputs have the full shape. The rest have one value a row.
    # Whether the reduce engine finds the statistics where rows are too few or too long for this one. It gives the term
    # only the inputs that have the full shape, and no options.
    may_split: bool = False


def _full_size(operands: Sequence[Input | None], like: Input) -> list[Tensor]:
    assert isinstance(like, Tensor)
    return [x for x in operands if isinstance(x, Tensor) and x.shape == like.shape]


def _matrix(
    outputs: Outputs, inputs: Sequence[Input], dims: Sequence[int], statistics: Sequence[Tensor] = ()
) -> Matrix:
    # With the widest input's vector length for all, tiles of different dtypes need no shuffling between threads.
    widest = max(_full_size(inputs, inputs[0]), key=lambda x: x.dtype.itemsize)
    others = [x for x in (*inputs, *outputs, *statistics) if isinstance(x, Tensor) and x is not widest]
    return Matrix([widest, *others], dims)


def _operands(
    matrix: Matrix, op: RowOp, outputs: Outputs, inputs: Sequence[Input], peel: bool = False
) -> tuple[object, ...]:
    """The outputs, inputs and extents, with which every row kernel's arguments begin."""
    if not (matrix.vectorized or peel):  # A weight that came in vectors would have to be handed between threads.
        matrix = matrix.narrowed(1)
    views = [matrix.operand(x, per_row=index >= op.tile_outputs) if x else () for index, x in enumerate(outputs)]
    return views, [() if x is COLUMN else matrix.operand(x) for x in inputs], matrix.extents()


def _constants(op: RowOp, rows: int, columns: int) -> list[Argument]:
    """The options, tile shape and reducer, which follow the operands in a kernel that finds statistics."""
    reducer = RowReducer(op.term, op.combiner.reduce_tile, op.combiner.combine)
    return [constant_fields(record) for record in (op.options, TileShape(rows, columns), reducer)]


def _warps(area: int, per_warp: int) -> int:
    return min(ceil_div(area, per_warp), RESIDENT_WARPS)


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
    rows = area // min(matrix.row_block(), area)
    if matrix.column_major:
        rows = max(rows, min(power_of_two(matrix.run), MAP_LINE // matrix.itemsize))
    down, across = matrix.tiles(rows), ceil_div(matrix.width, area // rows)
    plan.launch(
        map_tiles,
        down * across,
        *_operands(matrix, op, outputs, inputs),
        [matrix.operand(x, per_row=True) for x in statistics],
        constant_fields(op.options),
        constant_fields(TileShape(rows, area // rows)),
        down if matrix.column_major else across,
        warps=MIN_WARPS,
        FORMULA=op.formula,
        COLUMN_MAJOR=matrix.column_major,
        WIDE=matrix.wide,
    )


def _reduce_then_map(plan: Builder, op: RowOp, outputs: Outputs, inputs: Sequence[Input], dims: Sequence[int]) -> None:
    sources = _full_size(inputs, inputs[0])
    compute = opmath(sources[0].dtype)
    shape = [1 if dim in dims else size for dim, size in enumerate(sources[0].shape)]
    statistics = [plan.empty(shape, compute, dense_strides(shape, sources[0].order())) for _ in op.combiner.dtypes]
    reduce.apply(plan, reduce.Reduction(op.combiner, compute, term=op.term), statistics, sources, dims)
    map_rows(plan, op, outputs, inputs, dims, statistics)


def _has_few_long_rows(matrix: Matrix, cores: int) -> bool:
    """Whether a program for each row would leave much of the chip idle, for long enough to pay for more launches."""
    row_bytes = matrix.width * matrix.itemsize
    if row_bytes > CACHED_ROW_BYTES:
        return matrix.height < 4 * cores
    return row_bytes > CACHED_ROW_BYTES // 4 and cores // 4 <= matrix.height < cores


def _least_rows(matrix: Matrix) -> int:
    """A column-major tile takes at least the rows that make up one 32-byte sector."""
    return min(32 // matrix.itemsize, power_of_two(matrix.run)) if matrix.column_major else 1


def _streams_across(plan: Builder, matrix: Matrix) -> bool:
    """Whether column-major rows are better read twice, in wide runs, than held in narrow ones or split."""
    shortest = CACHED_COLUMNS // (4 if matrix.vectorized else 2)
    is_wide = matrix.column_major and matrix.run > SHORT_RUN and 2 * matrix.tiles(ROWS_ACROSS) >= plan.device.cores
    return is_wide and shortest < matrix.width <= CACHED_COLUMNS


class _Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def _resident_tiling(plan: Builder, matrix: Matrix, columns: int, registers: int, sources: int) -> _Tiling:
    """An element takes so many `registers` in each of the `sources`, which are the inputs of the full shape."""
    device, least = plan.device, _least_rows(matrix)
    if matrix.small:
        rows = max(device.block(MIN_WARPS, 4) // columns, 1)
        return _Tiling(rows, columns, _warps(rows * columns, device.lanes * 4))
    if not matrix.vectorized and columns <= SHORT_RUN and matrix.column_major:
        plan.prefer(RESIDENT, per_thread=max(columns, 4))
    elif matrix.column_major and columns >= 128 and sources == 1:
        plan.prefer(RESIDENT, per_thread=32)
    per_thread, min_warps = plan.choose(RESIDENT, *matrix.traits())
    per_thread, vector = per_thread // registers, matrix.vector if matrix.vectorized else 1
    if matrix.column_major and matrix.run > SHORT_RUN and columns * vector * sources * registers <= 4 * PER_THREAD:
        # A thread has whole rows to itself, and waits for no other.
        rows = min(device.block(min_warps, max(vector, per_thread // columns)), device.max_block // columns)
        return _Tiling(rows, columns, min_warps)
    if matrix.column_major and matrix.vectorized and matrix.run >= ROWS_ACROSS and columns * sources * registers <= 64:
        return _Tiling(max(device.block(1, 2 * per_thread) // columns, ROWS_ACROSS), columns, warps=1)
    one_warp_width = ONE_WARP_WIDTH // (2 if sources > 2 else 1)  # More would leave a core few warps' registers.
    if not (matrix.vectorized or matrix.column_major) and device.lanes < columns <= one_warp_width:
        return _Tiling(max(device.block(1, per_thread) // columns, 1), columns, warps=1)
    most = device.block(RESIDENT_WARPS, 2 * PER_THREAD // registers)
    side_by_side = min(2 * least, power_of_two(matrix.run), most // columns) if least > 1 else 1
    rows = max(device.block(min_warps, per_thread) // columns, side_by_side)
    return _Tiling(rows, columns, _warps(rows * columns, device.lanes * per_thread))


def _streaming_tiling(plan: Builder, matrix: Matrix, itemsize: int, sources: int, one_pass_warps: int) -> _Tiling:
    """`one_pass_warps` is 0 if the rows are read twice."""
    device = plan.device
    per_thread = min(STREAM_BYTES_PER_THREAD // itemsize, 2 * PER_THREAD // power_of_two(sources))
    if matrix.column_major:
        warps = 8
    else:
        warps = min(STREAM_WARPS, power_of_two(matrix.width // (4 * device.lanes * per_thread)))
    if one_pass_warps:
        warps = min(warps, max(one_pass_warps, power_of_two(device.cores * RESIDENT_WARPS // matrix.height)))
    return _Tiling(*matrix.tile(device.block(warps, per_thread), device.cores * 2, line=32), warps)


def apply(plan: Builder, op: RowOp, outputs: Outputs, inputs: Sequence[Input], *dims: int) -> None:
    """The first input has the full shape. An output of None is dropped. Several `dims` need an op that `may_split`."""
    matrix, device = _matrix(outputs, inputs, dims), plan.device
    sources, targets = _full_size(inputs, inputs[0]), _full_size(outputs[: op.tile_outputs], inputs[0])
    itemsize = max(x.dtype.itemsize for x in targets or sources)
    registers = 2 if itemsize == 8 else 1  # For each element.
    most = device.block(RESIDENT_WARPS, 2 * PER_THREAD // registers)
    peel = len(dims) == 1 and matrix.width > UNALIGNED_RESIDENT and matrix.can_peel(sources + targets)
    # At a width of one, an input for each row has the full shape, and only a tile as narrow keeps its results columns.
    columns = 1 if matrix.width == 1 and outputs[op.tile_outputs :] else matrix.row_block()
    if len(dims) == len(sources) == registers == 1 and targets and _streams_across(plan, matrix):
        warps = 8 if matrix.tiles(ROWS_ACROSS) > device.cores else 16
        tiling = _Tiling(ROWS_ACROSS, device.block(warps, 2 * PER_THREAD) // ROWS_ACROSS, warps)
        chosen, switches = streaming, {"PEEL": 0, "WRITES_TILES": True}
    elif columns * _least_rows(matrix) <= (most if targets else min(most, REDUCE_ONLY_RESIDENT)) and not peel:
        tiling, chosen, switches = _resident_tiling(plan, matrix, columns, registers, len(sources)), resident, {}
    elif op.may_split and (matrix.column_major or len(dims) > 1 or _has_few_long_rows(matrix, device.cores)):
        return _reduce_then_map(plan, op, outputs, inputs, dims)
    else:
        one_pass_warps = REDUCE_ONLY_WARPS if not targets else MAP_ONLY_WARPS if op.combiner is NO_STATISTICS else 0
        tiling = _streaming_tiling(plan, matrix, itemsize, len(sources), one_pass_warps)
        chosen, switches = streaming, {"PEEL": matrix.vector * peel, "WRITES_TILES": bool(targets)}
    plan.launch(
        chosen,
        matrix.tiles(tiling.rows),
        *_operands(matrix, op, outputs, inputs, peel),
        *_constants(op, tiling.rows, tiling.columns),
        warps=tiling.warps,
        FORMULA=op.formula,
        **switches,
        WIDE=matrix.wide,
    )


def can_sum(plan: Builder, result: Tensor) -> bool:
    """Whether the rows are short enough for `apply_with_sums`, which keeps the sums in registers."""
    registers = opmath(result.dtype).itemsize // 4
    return result.shape[-1] * registers <= plan.device.block(RESIDENT_WARPS, 2 * SUMS_PER_THREAD)


def apply_with_sums(plan: Builder, op: RowOp, outputs: Outputs, inputs: Sequence[Input]) -> Tensor:
    """`apply` along the last of two dimensions. Returns (programs, 2, width) partial sums of two further results."""
    matrix = _matrix(outputs, inputs, [1])
    sources = _full_size(inputs, inputs[0])
    lanes, dtype = plan.device.lanes, opmath(sources[0].dtype)
    per_thread = SUMS_PER_THREAD * 4 // dtype.itemsize
    columns = min(max(matrix.row_block(), 32), plan.device.max_block)
    narrow = not (matrix.small or matrix.vectorized) and columns <= ONE_WARP_WIDTH // 4
    rows = max(plan.device.block(1 if narrow else MIN_WARPS, per_thread) // columns, 1)
    warps = _warps(rows * columns, lanes * per_thread)
    # Only whole vectors can be prefetched; without that it takes twice the threads to cover the latency.
    per_core = max(SUMS_THREADS_PER_CORE * (1 if matrix.vectorized else 2) // (lanes * warps), 1)
    programs = min(ceil_div(matrix.height, rows), plan.device.cores * per_core, plan.device.grid)
    stage_bytes = per_core * rows * (columns * sum(x.dtype.itemsize for x in sources) + 16)
    stages = min(SUMS_STAGES, 1 + plan.device.shared_bytes * 3 // 4 // stage_bytes) if matrix.vectorized else 1
    partials = plan.empty((programs, 2, matrix.width), dtype)
    plan.launch(
        resident_with_sums,
        programs,
        *_operands(matrix, op, outputs, inputs),
        *_constants(op, rows, columns),
        partials,
        warps=warps,
        FORMULA=op.formula,
        STAGES=stages,
        WIDE=matrix.wide,
    )
    return partials
