"""A stable sort along one dimension, or only the first k of its results.

One launch sorts rows that fit in a tile. Longer rows are sorted tile by tile, and the sorted runs are then merged in
pairs, with one launch and one pass over memory for each doubling. Where k is small, one pass over the rows finds the
groups of columns that hold the first k, and only those are sorted.

The kernels sort the items of bitonic.py, always upwards. Their `complement` is XORed with every key, and is -1 for a
descending sort and otherwise 0.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import TYPES, Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, unravel, where_each
from tritops.engines.layout import SMALL, ceil_div, power_of_two
from tritops.engines.reduction.matrix import Extents, Matrix, MatrixView, locate
from tritops.engines.sort import bitonic
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, constants, pointer
from tritops.runtime.planning.specs import Tensor

WARPS = 4  # With more, the comparisons between warps cost as much as the merge that they save.
PER_THREAD = 16  # Over half of a tile's comparisons then stay within a thread.
PROBES = tl.constexpr(32)  # The places that a search tries at once. More would read as much as the merge itself.
GROUP = tl.constexpr(32)  # Near the square root of a vocabulary over a typical k, which balances the two sorts.
GROUPS_PER_PROGRAM = tl.constexpr(32)  # That makes the largest tile that every device has.
MERGERS_PER_CORE = 16  # Enough warps to hide each other's waits for memory.
SHORT_ROW = 1024  # Up to here a network beats PyTorch's radix sorts however many rows there are.
LAUNCH_BOUND = 1 << 16  # For each byte of a key, the elements up to which longer rows take as long as their launches.


class Results(NamedTuple):
    """Operands of the matrix. An empty tuple stands for one that a launch does not write."""

    elements: Tuple = ()
    positions: Tuple = ()


@triton.jit
def _store_results(
    items: Tuple, results: Results, source: MatrixView, rows: Tuple, column: Tile, mask: Mask, complement: Scalar
) -> None:
    """Values come from their keys. Only zeros and NaNs are read again, for their signs and payloads."""
    key, position = bitonic.unpack(items)
    if len(results.elements) > 0:
        value, ambiguous = bitonic.value_of(key ^ complement, source.data.dtype.element_ty)
        if value.dtype.is_floating():
            original = tl.load(locate(source, rows, position.to(rows[0].dtype), ()), mask & ambiguous)
            value = tl.where(ambiguous, original, value)
        tl.store(locate(results.elements, rows, column.to(rows[0].dtype), ()), value, mask)
    if len(results.positions) > 0:
        tl.store(locate(results.positions, rows, column.to(rows[0].dtype), ()), position, mask)


@triton.jit
def _row_and_column(tile: Scalar, wire: Tile, levels: Scalar, tiles_per_row: Scalar, BITS: tl.constexpr) -> Tuple:
    """Either a tile holds several rows of 2^levels wires, or a row has several tiles."""
    row = (tile // tiles_per_row << (BITS - levels)) + (wire >> levels)
    return row, ((tile % tiles_per_row).to(tl.int32) << BITS) + (wire & ((1 << levels) - 1))


@kernel
def sort_tiles(
    pid: Scalar,
    results: Results,
    runs: Tuple,
    source: MatrixView,
    groups: Pointer,
    extents: Extents,
    k: Scalar,
    complement: Scalar,
    levels: Scalar,
    tiles_per_row: Scalar,
    word_types: Tuple,
    BITS: tl.constexpr,
    THREAD_BITS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program reads one tile of 2^BITS elements once, and sorts it.

    It writes the items to `runs`, which has a buffer for each of their words, or else writes the results. Unless
    `groups` is None, a row consists of only the k groups of columns that are listed there.
    """
    tile, lane = program_id(pid, WIDE), tl.arange(0, 1 << BITS)
    # Within one row any element may enter on any wire, and the order of the lanes reads memory best.
    wire = tl.where(levels == BITS, lane, bitonic.wires(BITS, THREAD_BITS))
    row, column = _row_and_column(tile, wire, levels, tiles_per_row, BITS)
    mask = row < extents.height
    if groups is not None:
        mask &= column < k * GROUP
        column = tl.load(groups + (row * k + column // GROUP), mask, other=0) * GROUP + column % GROUP
    mask &= column < extents.width
    x = tl.load(locate(source, unravel(row, extents.row_sizes), column.to(row.dtype), ()), mask)
    items = bitonic.pack(bitonic.key_of(x) ^ complement, column, mask, word_types)
    items = bitonic.sort(items, levels, BITS, THREAD_BITS)
    if len(runs) > 0:
        for word in tl.static_range(len(runs)):
            tl.store(runs[word] + (tile * (1 << BITS) + lane), items[word])
    else:
        row, column = _row_and_column(tile, lane, levels, tiles_per_row, BITS)
        rows = unravel(row, extents.row_sizes)
        _store_results(items, results, source, rows, column, (row < extents.height) & (column < k), complement)


@triton.jit
def _load_run(runs: Tuple, start: Scalar, index: Tile, length: Scalar) -> Tuple:
    """Items of the run at `start`, with padding past its end."""
    items: Tuple = ()
    for word in tl.static_range(len(runs)):
        padding = bitonic.int_max(tl.zeros((1,), runs[word].dtype.element_ty))
        items = items + (tl.load(runs[word] + start + index, index < length, other=padding),)
    return items


@triton.jit
def _merge_path(runs: Tuple, left: Scalar, left_length: Scalar, right_length: Scalar, merged: Scalar) -> Scalar:
    """How many of the first `merged` items of two adjacent runs come from the left one, by a PROBES-way search."""
    low, high = tl.maximum(merged - right_length, 0), tl.minimum(merged, left_length)
    while low < high:
        stride = tl.cdiv(high - low, PROBES)
        probe = tl.minimum(low + tl.arange(0, PROBES) * stride + (stride - 1), high - 1)
        right_items = _load_run(runs, left + left_length, merged - 1 - probe, right_length)
        too_far = bitonic.precedes(right_items, _load_run(runs, left, probe, left_length))
        low = tl.minimum(low + tl.sum(tl.where(too_far, 0, stride)), high)
        high = tl.minimum(low + stride - 1, high)
    return low


@kernel
def merge_runs(
    pid: Scalar,
    results: Results,
    merged_runs: Tuple,
    source: MatrixView,
    runs: Tuple,
    extents: Extents,
    k: Scalar,
    complement: Scalar,
    run_length: Scalar,
    row_length: Scalar,
    per_program: Scalar,
    programs_per_row: Scalar,
    BITS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program writes `per_program` consecutive items of the merge of two runs, to `merged_runs` or as results.

    After one search for where to start, each step reads 2^BITS items of both runs and keeps the lower half. A program
    is one warp, so its network needs no shared memory.
    """
    STEP: tl.constexpr = 1 << BITS
    part, row = unravel(program_id(pid, WIDE), (programs_per_row,))
    first, lane = part.to(tl.int32) * per_program, tl.arange(0, STEP)
    pair_start = first - first % (2 * run_length)
    left, left_length = row * row_length + pair_start, tl.minimum(run_length, row_length - pair_start)
    right_length = tl.minimum(run_length, row_length - pair_start - left_length)
    from_left = _merge_path(runs, left, left_length, right_length, first - pair_start)
    for start in range(first, first + per_program, STEP):
        # With the right run reversed, the lesser items of each lane are the lowest of both runs, and are bitonic.
        ascending = _load_run(runs, left, from_left + lane, left_length)
        right = left + left_length
        descending = _load_run(runs, right, start - pair_start - from_left + (STEP - 1) - lane, right_length)
        take_right = bitonic.precedes(descending, ascending)
        from_left += STEP - tl.sum(take_right.to(tl.int32))
        items, column = bitonic.merge(where_each(take_right, descending, ascending), BITS), start + lane
        if len(merged_runs) > 0:
            for word in tl.static_range(len(merged_runs)):
                tl.store(merged_runs[word] + row * row_length + column, items[word])
        else:
            _store_results(items, results, source, unravel(row, extents.row_sizes), column, column < k, complement)


@kernel
def group_minima(
    pid: Scalar,
    minima: Pointer,
    source: MatrixView,
    extents: Extents,
    complement: Scalar,
    groups_per_row: Scalar,
    WIDE: tl.constexpr,
) -> None:
    """A program reads a few groups of neighbouring columns in one row once, and writes the least key of each."""
    tile, row = unravel(program_id(pid, WIDE), (tl.cdiv(groups_per_row, GROUPS_PER_PROGRAM),))
    group = tile * GROUPS_PER_PROGRAM + tl.arange(0, GROUPS_PER_PROGRAM)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(locate(source, unravel(row, extents.row_sizes), column, ()), column < extents.width)
    key = bitonic.key_of(x) ^ complement
    least = tl.min(tl.where(column < extents.width, key, bitonic.int_max(key)), 1)
    tl.store(minima + row * groups_per_row + group, least, group < groups_per_row)


def _top_groups(plan: Builder, matrix: Matrix, source: Tensor, k: int, complement: int) -> Tensor:
    """For each row, the k groups with the least minima. The row's first k items all lie in them."""
    groups_per_row = ceil_div(matrix.width, GROUP.value)
    key_dtype = {8: torch.int64, 4: torch.int32}.get(source.dtype.itemsize, torch.int16)
    minima, groups = plan.empty((matrix.height, groups_per_row), key_dtype), plan.empty((matrix.height, k), torch.int32)
    arguments = minima, matrix.operand(source), matrix.extents(), complement, groups_per_row
    programs = matrix.height * ceil_div(groups_per_row, GROUPS_PER_PROGRAM.value)
    plan.launch(group_minima, programs, *arguments, warps=2, WIDE=matrix.wide)
    sort(plan, None, groups, minima, 1)
    return groups


def _groups_pay(source: Tensor, length: int, k: int, block: int) -> bool:
    """Choosing groups costs two launches. That pays if there is much to sort, and at most a quarter of it is left."""
    long_enough = length >= max(4 * k, GROUPS_PER_PROGRAM.value) * GROUP.value
    return long_enough and (length > block or source.numel > 8 * SMALL)


def sort(
    plan: Builder,
    values: Tensor | None,
    positions: Tensor | None,
    source: Tensor,
    dim: int,
    descending: bool = False,
    always: bool = False,
) -> None:
    """Write the first values of each sorted row and their positions, as many as the results have room for.

    `always` is for an op that wins even where PyTorch's sort is faster.
    """
    k = next(result.shape[dim] for result in (values, positions) if result)
    full_views = [result and result.view(source.shape, result.strides) for result in (values, positions)]
    matrix, complement = Matrix([source, *filter(None, full_views)], [dim]), -int(descending)
    require(matrix.width < INT32_LIMIT // 2, "too many positions")
    length, groups, block = matrix.width, None, plan.device.block(WARPS, PER_THREAD)
    if _groups_pay(source, length, k, block):
        length, groups = k * GROUP.value, pointer(_top_groups(plan, matrix, source, k, complement), 1)

    matrix = matrix.narrowed(1)  # A thread must keep lanes that lie far apart, as `bitonic.wires` expects.
    wires_per_row, tiles_per_row = min(power_of_two(length), block), ceil_div(length, block)
    merges, tiles = (tiles_per_row - 1).bit_length(), ceil_div(matrix.height * wires_per_row, block) * tiles_per_row
    if values and not (groups or always) and length > SHORT_ROW:
        twice = matrix.height > 1 and length > 4 * SHORT_ROW  # PyTorch then sorts by value, and again by row.
        plan.slower_if(source.numel > LAUNCH_BOUND * source.dtype.itemsize * (4 if twice else 1), "long rows")
    dtypes = bitonic.word_dtypes(source.dtype, matrix.width)
    plan.needs(*dtypes)
    # The merges go back and forth between two sets of buffers, and the last one writes the results.
    buffers = [[plan.empty((tiles, block), dtype) for dtype in dtypes] for _ in range(min(merges, 2))]
    wide = matrix.wide or tiles * block >= INT32_LIMIT
    results = Results(*[matrix.operand(view) if view else () for view in full_views])
    operand, extents = matrix.operand(source), matrix.extents()
    plan.launch(
        sort_tiles,
        tiles,
        Results() if merges else results,
        buffers[0] if merges else (),
        operand,
        groups,
        extents,
        k,
        complement,
        wires_per_row.bit_length() - 1,
        tiles_per_row if merges else const(1),
        constants(*(TYPES[dtype] for dtype in dtypes)),
        warps=WARPS,
        BITS=block.bit_length() - 1,
        THREAD_BITS=PER_THREAD.bit_length() - 1,
        WIDE=wide,
    )

    step = plan.device.block(1, PER_THREAD)
    # With enough tiles to fill the device, one search serves a few steps.
    per_program = block if tiles >= MERGERS_PER_CORE * plan.device.cores else step
    for merge in range(merges):
        last = merge == merges - 1
        programs_per_row = ceil_div(k if last else tiles_per_row * block, per_program)
        plan.launch(
            merge_runs,
            matrix.height * programs_per_row,
            results if last else Results(),
            () if last else buffers[1 - merge % 2],
            operand if last else (),
            buffers[merge % 2],
            extents,
            k,
            complement,
            block << merge,
            tiles_per_row * block,
            per_program,
            programs_per_row,
            warps=1,
            BITS=step.bit_length() - 1,
            WIDE=wide,
        )
