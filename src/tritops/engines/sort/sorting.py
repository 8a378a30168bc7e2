"""A stable sort along one dimension, of which only the first few results may be wanted.

One launch sorts rows that fit in a tile. Longer rows are sorted tile by tile, and the runs are then merged in pairs,
with one launch and one trip through memory for each doubling. Where few results are wanted, one reading of the rows
finds the groups of columns that hold them, and only those are sorted.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.language import TYPES, Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, unravel
from tritops.engines.layout import SMALL, ceil_div, power_of_two
from tritops.engines.reduction.matrix import Matrix, locate
from tritops.engines.sort import bitonic
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, constants, pointer
from tritops.runtime.planning.specs import Tensor

WARPS = 4  # With more, the comparisons between warps cost as much as the merge that they save.
PER_THREAD = 16  # Over half of a tile's comparisons then stay within a thread.
PROBES = tl.constexpr(32)  # Places that a search tries at once: more would read as much as the merge itself.
GROUP = tl.constexpr(32)  # Near the square root of a vocabulary over the usual k, which balances the two sorts.
GROUPS = tl.constexpr(32)  # For one program: the largest tile that every device has.
MERGERS_PER_CORE = 16  # Enough warps to hide each other's waits for memory.
SHORT_ROW = 1024  # Up to here a network beats PyTorch's radix sorts however many rows there are.
LAUNCH_BOUND = 1 << 16  # For each byte of a key, the elements up to which longer rows take as long as their launches.


@triton.jit
def _deliver(items: Tuple, results: Tuple, source: Tuple, rows: Tuple, column: Tile, mask: Mask, flip: Scalar) -> None:
    """Values come from their keys. Only zeros and NaNs are read again, for their signs and payloads."""
    key, position = bitonic.unpack(items)
    if len(results[0]) > 0:
        value, ambiguous = bitonic.value_of(key ^ flip, source[0].dtype.element_ty)
        if value.dtype.is_floating():
            original = tl.load(locate(source, rows, position.to(rows[0].dtype), ()), mask & ambiguous)
            value = tl.where(ambiguous, original, value)
        tl.store(locate(results[0], rows, column.to(rows[0].dtype), ()), value, mask)
    if len(results[1]) > 0:
        tl.store(locate(results[1], rows, column.to(rows[0].dtype), ()), position, mask)


@triton.jit
def _cell(tile: Scalar, place: Tile, levels: Scalar, tiles: Scalar, BITS: tl.constexpr) -> Tuple:
    """A place's row and column, where a tile holds several rows of 2^levels places or a row has several tiles."""
    row = (tile // tiles << (BITS - levels)) + (place >> levels)
    return row, ((tile % tiles).to(tl.int32) << BITS) + (place & ((1 << levels) - 1))


@kernel
def sort_tiles(
    pid: Scalar,
    results: Tuple,
    runs: Tuple,
    source: Tuple,
    groups: Tuple,
    extents: Tuple,
    wanted: Scalar,
    flip: Scalar,
    levels: Scalar,
    tiles: Scalar,
    types: Tuple,
    BITS: tl.constexpr,
    LOCAL: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Write the results, or else a run. With `groups`, a row is only the `wanted` groups of columns that they list."""
    tile, lane = program_id(pid, WIDE), tl.arange(0, 1 << BITS)
    # Any order will do within one row, and that of the lanes reads memory best.
    row, column = _cell(tile, tl.where(levels == BITS, lane, bitonic.places(BITS, LOCAL)), levels, tiles, BITS)
    present = row < extents[0]
    if len(groups) > 0:
        present &= column < wanted * GROUP
        column = tl.load(groups[0] + (row * wanted + column // GROUP), present, other=0) * GROUP + column % GROUP
    present &= column < extents[2]
    x = tl.load(locate(source, unravel(row, extents[1]), column.to(row.dtype), ()), present)
    items = bitonic.sort(bitonic.pack(bitonic.key_of(x) ^ flip, column, present, types), levels, BITS, LOCAL)
    if len(runs) > 0:
        for k in tl.static_range(len(runs)):
            tl.store(runs[k] + (tile * (1 << BITS) + lane), items[k])
    else:
        row, column = _cell(tile, lane, levels, tiles, BITS)
        _deliver(items, results, source, unravel(row, extents[1]), column, (row < extents[0]) & (column < wanted), flip)


@triton.jit
def _items(runs: Tuple, start: Scalar, index: Tile, length: Scalar) -> Tuple:
    """The items of one run, followed by absent ones."""
    items: Tuple = ()
    for k in tl.static_range(len(runs)):
        absent = bitonic.highest(tl.zeros((1,), runs[k].dtype.element_ty))
        items = items + (tl.load(runs[k] + start + index, index < length, other=absent),)
    return items


@triton.jit
def _taken(runs: Tuple, left: Scalar, left_length: Scalar, right_length: Scalar, done: Scalar) -> Scalar:
    """How many of the first `done` items of two adjacent runs' merger come from the left one."""
    low, high = tl.maximum(done - right_length, 0), tl.minimum(done, left_length)
    while low < high:
        stride = tl.cdiv(high - low, PROBES)
        probe = tl.minimum(low + tl.arange(0, PROBES) * stride + (stride - 1), high - 1)
        rival = _items(runs, left + left_length, done - 1 - probe, right_length)
        overtaken = bitonic.precedes(rival, _items(runs, left, probe, left_length))
        low = tl.minimum(low + tl.sum(tl.where(overtaken, 0, stride)), high)
        high = tl.minimum(low + stride - 1, high)
    return low


@kernel
def merge_runs(
    pid: Scalar,
    results: Tuple,
    merged: Tuple,
    source: Tuple,
    runs: Tuple,
    extents: Tuple,
    wanted: Scalar,
    flip: Scalar,
    run: Scalar,
    pitch: Scalar,
    share: Scalar,
    shares: Scalar,
    BITS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Write `share` items of the merger of two runs. A program is one warp, so its network needs no shared memory."""
    STEP: tl.constexpr = 1 << BITS
    index, row = unravel(program_id(pid, WIDE), (shares,))
    first, lane = index.to(tl.int32) * share, tl.arange(0, STEP)
    pair = first - first % (2 * run)
    left, left_length = row * pitch + pair, tl.minimum(run, pitch - pair)
    right_length = tl.minimum(run, pitch - pair - left_length)
    taken = _taken(runs, left, left_length, right_length, first - pair)
    for done in range(first, first + share, STEP):
        # The lesser of each two, with one run reversed, are the lowest of both runs, and they rise and then fall.
        rising = _items(runs, left, taken + lane, left_length)
        falling = _items(runs, left + left_length, done - pair - taken + (STEP - 1) - lane, right_length)
        overtaken = bitonic.precedes(falling, rising)
        taken += STEP - tl.sum(overtaken.to(tl.int32))
        items, column = bitonic.merge(bitonic.choose(overtaken, falling, rising), BITS), done + lane
        if len(merged) > 0:
            for k in tl.static_range(len(merged)):
                tl.store(merged[k] + row * pitch + column, items[k])
        else:
            _deliver(items, results, source, unravel(row, extents[1]), column, column < wanted, flip)


@kernel
def group_leaders(
    pid: Scalar, leaders: Pointer, source: Tuple, extents: Tuple, flip: Scalar, groups: Scalar, WIDE: tl.constexpr
) -> None:
    """Write the first key, in sorted order, of each of a few groups of neighbouring columns."""
    tile, row = unravel(program_id(pid, WIDE), (tl.cdiv(groups, GROUPS),))
    group = tile * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    key = bitonic.key_of(tl.load(locate(source, unravel(row, extents[1]), column, ()), column < extents[2])) ^ flip
    first = tl.min(tl.where(column < extents[2], key, bitonic.highest(key)), 1)
    tl.store(leaders + row * groups + group, first, group < groups)


def _leading_groups(plan: Builder, matrix: Matrix, source: Tensor, wanted: int, flip: int) -> Tensor:
    """The first k items of a row all lie in the k groups whose own first items lead."""
    count = ceil_div(matrix.width, GROUP.value)
    dtype = {8: torch.int64, 4: torch.int32}.get(source.dtype.itemsize, torch.int16)
    leaders, groups = plan.empty((matrix.height, count), dtype), plan.empty((matrix.height, wanted), torch.int32)
    arguments = leaders, matrix.operand(source), matrix.extents(), flip, count
    plan.launch(group_leaders, matrix.height * ceil_div(count, GROUPS.value), *arguments, warps=2, WIDE=matrix.wide)
    sort(plan, None, groups, leaders, 1)
    return groups


def _has_groups(source: Tensor, length: int, wanted: int, block: int) -> bool:
    """Choosing groups costs two launches, which pays if it leaves at most a quarter of much to sort."""
    return length >= max(4 * wanted, GROUPS.value) * GROUP.value and (length > block or source.numel > 8 * SMALL)


def sort(
    plan: Builder, values: Tensor | None, positions: Tensor | None, source: Tensor, dim: int, descending: bool = False
) -> None:
    """Write the first values of each sorted row and their positions, as many as the results have room for."""
    wanted = next(result.shape[dim] for result in (values, positions) if result)
    whole = [result and result.view(source.shape, result.strides) for result in (values, positions)]
    matrix, flip = Matrix([source, *filter(None, whole)], [dim]), -int(descending)
    require(matrix.width < INT32_LIMIT // 2, "too many positions")
    length, groups, block = matrix.width, [], plan.device.block(WARPS, PER_THREAD)
    if _has_groups(source, length, wanted, block):
        length, groups = wanted * GROUP.value, [pointer(_leading_groups(plan, matrix, source, wanted, flip), 1)]
    matrix = matrix.narrowed(1)  # A thread must keep lanes that lie far apart, as `bitonic.places` expects.
    span, tiles = min(power_of_two(length), block), ceil_div(length, block)
    merges, programs = (tiles - 1).bit_length(), ceil_div(matrix.height * span, block) * tiles
    if values and not groups and length > SHORT_ROW:
        twice = matrix.height > 1 and length > 4 * SHORT_ROW  # PyTorch then sorts by value, and again by row.
        plan.slower_if(source.numel > LAUNCH_BOUND * source.dtype.itemsize * (4 if twice else 1), "long rows")
    types = bitonic.item_dtypes(source.dtype, matrix.width)
    plan.needs(*types)
    buffers = [[plan.empty((programs, block), dtype) for dtype in types] for _ in range(min(merges, 2))]
    wide = matrix.wide or programs * block >= INT32_LIMIT
    final = [matrix.operand(result) if result else () for result in whole]
    operand, shared = matrix.operand(source), (matrix.extents(), wanted, flip)
    plan.launch(
        sort_tiles,
        programs,
        *(((), buffers[0]) if merges else (final, ())),
        operand,
        groups,
        *shared,
        span.bit_length() - 1,
        tiles if merges else const(1),
        constants(*(TYPES[dtype] for dtype in types)),
        warps=WARPS,
        BITS=block.bit_length() - 1,
        LOCAL=PER_THREAD.bit_length() - 1,
        WIDE=wide,
    )
    step = plan.device.block(1, PER_THREAD)
    share = block if programs >= MERGERS_PER_CORE * plan.device.cores else step  # One search then serves a few steps.
    for done in range(merges):
        last = done == merges - 1
        shares = ceil_div(wanted if last else tiles * block, share)
        targets = (final, (), operand) if last else ((), buffers[1 - done % 2], ())
        arguments = *targets, buffers[done % 2], *shared, block << done, tiles * block, share, shares
        plan.launch(merge_runs, matrix.height * shares, *arguments, warps=1, BITS=step.bit_length() - 1, WIDE=wide)
