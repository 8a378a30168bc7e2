"""Binary searches of sorted rows. They probe the places that PyTorch's do, and so agree even on rows with NaN."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.compaction import hinted_pointer
from tritops.engines.language import TYPES, Mask, Pointer, Scalar, Tile, convert, kernel, program_id, store, widen
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, Builder, integer, pointer
from tritops.runtime.planning.specs import Tensor

WARPS = 4
PER_THREAD = 4  # Searches that a thread has in flight.


@triton.jit
def _bisect(row: Pointer, length: Scalar, x: Tile, mask: Mask, RIGHT: tl.constexpr) -> Tile:
    """How many of the row's elements are below `x`, or with RIGHT not above it. They are compared in its dtype."""
    low, high, remaining = tl.zeros(x.shape, tl.int32), tl.where(mask, length, 0).to(tl.int32), length
    while remaining > 0:
        middle, searching = low + (high - low) // 2, low < high
        probe = widen(convert(tl.load(row + middle, searching), x.dtype))
        too_far = probe > widen(x) if RIGHT else probe >= widen(x)
        low, high = tl.where(searching & ~too_far, middle + 1, low), tl.where(too_far, middle, high)
        remaining //= 2
    return low


@kernel
def search(
    pid: Scalar,
    result: Pointer,
    elements: Pointer,
    rows: Pointer,
    numel: Scalar,
    length: Scalar,
    per_row: Scalar,
    COMMON: tl.constexpr,
    RIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program reads one block of the elements once, and searches for all together. `per_row` is None for one row."""
    position = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    x = convert(tl.load(elements + position, position < numel), COMMON)
    row = rows if per_row is None else rows + position // per_row * length
    store(result + position, _bisect(row, length, x, position < numel, RIGHT), position < numel)


@kernel
def find_runs(
    pid: Scalar,
    result: Pointer,
    ends: Pointer,
    shortest: Pointer,
    numel: Scalar,
    length: Scalar,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program writes, for one block of positions, the run that each lies in. The runs must cover them exactly."""
    position = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    store(result + position, _bisect(ends, length, position.to(tl.int64), position < numel, True), position < numel)
    is_valid = (tl.load(shortest) >= 0) & (tl.load(ends + length - 1) == numel)
    tl.device_assert(is_valid, "index out of bounds: the repeats are negative, or do not add up to output_size")


def _numel(result: Tensor) -> Argument:
    return integer(result.numel, 1 if result.numel <= SMALL else PER_THREAD)


def apply(plan: Builder, result: Tensor, elements: Tensor, rows: Tensor, common: torch.dtype, right: bool) -> None:
    """All are contiguous. `rows` is one row for all the elements, or has a row for each of theirs."""
    length, block = rows.shape[-1], plan.device.block(WARPS, PER_THREAD)
    require(length < INT32_LIMIT, "too many positions")
    plan.launch(
        search,
        ceil_div(result.numel, block),
        hinted_pointer(result),
        hinted_pointer(elements),
        pointer(rows, 1),
        _numel(result),
        length,
        elements.shape[-1] if rows.ndim > 1 else None,
        warps=WARPS,
        COMMON=TYPES[common],
        RIGHT=right,
        BLOCK=block,
        WIDE=needs_wide(result, rows),
    )


def number_runs(plan: Builder, result: Tensor, ends: Tensor, shortest: Tensor) -> None:
    """Fill each run of `result` with its number, given the running sum of their lengths and the least length."""
    require(ends.numel < INT32_LIMIT, "too many positions")
    block = plan.device.block(WARPS, PER_THREAD)
    arguments = hinted_pointer(result), ends, shortest, _numel(result), ends.numel
    programs = ceil_div(result.numel, block)
    plan.launch(find_runs, programs, *arguments, warps=WARPS, BLOCK=block, WIDE=needs_wide(result))
