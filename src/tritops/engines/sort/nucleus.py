"""Top-k and top-p over long rows without a sort.

One launch reads the logits and summarises each short chunk. The chunks' maxima bound the least logit to keep, so the
second launch searches for it, and draws, only in the chunks that reach the bound.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.matmul import Matrices, operand
from tritops.engines.language import INFINITY, Pointer, Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.engines.sort.threshold import LOWEST, PER_THREAD, Row, bisect, columns_at, mass, places, read, search
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

WARPS, CROWDED_WARPS = 16, 8  # With more rows than cores, two narrower programs share a core's registers.
TILE_CHUNKS = 64  # The chunks of a k of up to this are searched in one tile.
SUMMARY_WARPS, SUMMARY_PER_THREAD = 4, 16  # One row of a large vocabulary is then spread over most cores.
MAX_WIDTH = 1 << 24  # Counts are kept in fp32.


class _Chunks(NamedTuple):
    """Contiguous, as (rows, chunks)."""

    maxima: Pointer
    masses: Pointer  # Relative to the chunk's own maximum. They are written only for top-p.
    listed: Pointer  # The numbers of those that reach the bound, in order.


@triton.jit
def _count(width: Scalar, CHUNK: tl.constexpr) -> Scalar:
    """A row's chunks, with empty ones at the end so that their summaries are read in whole vectors."""
    return tl.cdiv(width, CHUNK * PER_THREAD) * PER_THREAD


@triton.jit
def _lanes(like: Scalar, BLOCK: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    return (tl.arange(0, BLOCK // COLUMNS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(like.dtype)


@kernel
def summarize(
    pid: Scalar,
    chunks: _Chunks,
    logits: Matrices,
    MASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one tile of one row, and reads it once."""
    _, row_stride, column_stride = logits.strides
    width, tiles = logits.shape.columns, tl.cdiv(logits.shape.columns, BLOCK)
    number, tile = program_id(pid, WIDE) // tiles, program_id(pid, WIDE) % tiles
    column = tile * BLOCK + _lanes(number, BLOCK, CHUNK)
    x = tl.load(logits.data + number * row_stride + column * column_stride, column < width, other=-INFINITY)
    x = x.to(tl.float32)
    chunk, count = tile * (BLOCK // CHUNK) + tl.arange(0, BLOCK // CHUNK), _count(width, CHUNK)
    maxima = tl.max(tl.where(x == x, x, -INFINITY), 1)
    tl.store(chunks.maxima + number * count + chunk, maxima, chunk < count)
    if MASSES:
        tl.store(chunks.masses + number * count + chunk, tl.sum(mass(x, LOWEST, maxima[:, None]), 1), chunk < count)


@triton.jit
def _some_logits(maxima: Pointer, count: Scalar, BLOCK: tl.constexpr) -> Tile:
    """One tile of large logits, each from a column of its own, so that the row weighs at least as much as they do."""
    found = tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in range(0, count, BLOCK):
        chunk = first + tl.arange(0, BLOCK)
        found = tl.maximum(found, tl.load(maxima + chunk, chunk < count, other=-INFINITY))
    return found


@triton.jit
def _mass_of_chunks(chunks: _Chunks, count: Scalar, largest: Scalar, BLOCK: tl.constexpr) -> Scalar:
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        chunk = first + tl.arange(0, BLOCK)
        maxima = tl.load(chunks.maxima + chunk, chunk < count, other=-INFINITY)
        total += mass(maxima, LOWEST, largest) * tl.load(chunks.masses + chunk, chunk < count, other=0)
    return tl.sum(total)


@triton.jit
def _list_chunks(chunks: _Chunks, count: Scalar, floor: Scalar, BLOCK: tl.constexpr) -> Scalar:
    """List those that reach the floor, and count them."""
    listed = tl.zeros((), tl.int32)
    for first in range(0, count, BLOCK):
        chunk = first + _lanes(listed, BLOCK, PER_THREAD)
        reaches = tl.load(chunks.maxima + chunk, chunk < count, other=-INFINITY) >= floor
        tl.store(chunks.listed + (listed + places(reaches)), chunk, reaches)
        listed += tl.sum(tl.sum(reaches.to(tl.int32), 1))
    tl.debug_barrier()
    return listed


@triton.jit
def _total_mass(row: Row, floor: Scalar, largest: Scalar) -> Scalar:
    following = read(row, 0)
    total = tl.zeros_like(following)
    for first in range(0, row.size, row.lanes.numel):
        x, following = following, read(row, first + row.lanes.numel)
        total += mass(x, floor, largest)
    return tl.sum(total)


@triton.jit
def _draw(row: Row, floor: Scalar, largest: Scalar, uniform: Scalar) -> Scalar:
    """The last column with any mass before which lies at most that share of it all. Its tile is found first."""
    wanted, following = uniform * _total_mass(row, floor, largest), read(row, 0)
    first, passed = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    start, before = first, passed
    while (first < row.size) & (passed <= wanted):
        x, following = following, read(row, first + row.lanes.numel)
        weight = tl.sum(mass(x, floor, largest))
        start, before = tl.where(weight > 0, first, start), tl.where(weight > 0, passed, before)
        first, passed = first + row.lanes.numel, passed + weight
    weights = mass(read(row, start), floor, largest)
    eligible = (weights > 0) & (before + (tl.cumsum(weights, 0) - weights) <= wanted)
    return tl.max(tl.where(eligible, tl.reshape(columns_at(row, start), weights.shape), 0))


@triton.jit
def _of_row(vector: Tuple, number: Scalar, absent: tl.constexpr) -> Scalar:
    if len(vector) > 0:
        address, stride = vector
        value = tl.load(address + number * stride).to(tl.float32)
    else:
        value = tl.full((), absent, tl.float32)
    return value


@kernel
def nucleus(
    pid: Scalar,
    results: Pointer,
    spare: Pointer,
    top_k: Tuple,
    top_p: Tuple,
    uniform: Tuple,
    chunks: _Chunks,
    logits: Matrices,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one row. It reads the chunks that reach the bound once for each search and for each total.

    With `uniform` numbers it draws a token, and else gives the least logit to keep. A vector is an address and a
    stride, or `()`.
    """
    number = program_id(pid, WIDE)
    _, row_stride, column_stride = logits.strides
    width, count = logits.shape.columns, _count(logits.shape.columns, CHUNK)
    own = _Chunks(chunks.maxima + number * count, chunks.masses + number * count, chunks.listed + number * count)
    spare += number * count * CHUNK
    k, p = _of_row(top_k, number, 0), _of_row(top_p, number, 1)
    by_count, some = (k > 0) & (k < width), _some_logits(own.maxima, count, BLOCK)
    largest, floor, total = tl.max(some), tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    weights, wanted = tl.where(some >= floor, 1.0, 0.0), tl.where(by_count, k, INFINITY)
    if len(top_p) > 0:
        if (p < 1) & ~by_count:
            total = _mass_of_chunks(own, count, largest, BLOCK)
            # A whole row of logits below this floor would weigh less than what top-p leaves out.
            floor = tl.maximum(largest + tl.minimum(tl.log((1 - p) * total / width), 0), floor)
            weights, wanted = mass(some, floor, largest), p * total
    if (tl.sum(weights) >= wanted) & (largest >= floor):
        floor = bisect(some, weights, floor, wanted)
    size, lanes = _list_chunks(own, count, floor, BLOCK) * CHUNK, _lanes(number, BLOCK, CHUNK)
    row = Row(logits.data + number * row_stride, column_stride, width, size, lanes, (own.listed,))
    if len(top_k) > 0:
        if by_count:
            floor = search(row, spare, floor, largest, k, BY_MASS=False)
    if len(top_p) > 0:
        if p < 1:
            if by_count:
                total = _total_mass(row, floor, largest)
            floor = search(row, spare, floor, largest, p * total, BY_MASS=True)
    if len(uniform) > 0:
        tl.store(results + number, _draw(row, floor, largest, _of_row(uniform, number, 0)))
    else:
        tl.store(results + number, floor)


def apply(
    plan: Builder, results: Tensor, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, uniform: Tensor | None
) -> None:
    """Write each row's least logit to keep, or with `uniform` a draw from it, to the contiguous `results`."""
    (rows, width), vectors = logits.shape, (top_k, top_p, uniform)
    require(width <= MAX_WIDTH, "rows too long")
    warps = CROWDED_WARPS if rows > plan.device.cores else WARPS
    block, summary_block = (
        plan.device.block(warps, PER_THREAD.value),
        plan.device.block(SUMMARY_WARPS, SUMMARY_PER_THREAD),
    )
    chunk = block // TILE_CHUNKS
    count = ceil_div(width, chunk * PER_THREAD.value) * PER_THREAD.value
    chunks = _Chunks(*(plan.empty((rows, count), dtype) for dtype in (torch.float32, torch.float32, torch.int32)))
    spare = plan.empty((rows, count * chunk), logits.dtype)
    source = operand(logits.unsqueeze(0), width <= block and logits.numel <= SMALL)
    wide = needs_wide(logits, spare, *filter(None, vectors))
    plan.launch(
        summarize,
        rows * ceil_div(width, summary_block),
        chunks,
        source,
        warps=SUMMARY_WARPS,
        MASSES=top_p is not None,
        BLOCK=summary_block,
        CHUNK=chunk,
        WIDE=wide,
    )
    plan.launch(
        nucleus,
        rows,
        results,
        spare,
        *((x, *x.strides) if x else () for x in vectors),
        chunks,
        source,
        warps=warps,
        BLOCK=block,
        CHUNK=chunk,
        WIDE=wide,
    )
