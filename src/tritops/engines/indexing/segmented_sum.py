"""Sums the rows that share a key, in a fixed order and without atomics on floats.

The rows' positions are sorted by key, so that each key has one segment of them. A position's place in that order is its
rank. The order is also cut into chunks of a fixed length. The chunks that lie inside one segment are summed first, in
parallel, so that one frequent token does not leave a single program to add thousands of rows.

This gives an embedding's gradient, and deterministic_scatter.py is built from the same parts.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.gather import checked
from tritops.engines.language import Kernel, Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, store, widen
from tritops.engines.layout import ceil_div, power_of_two
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, integer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

CHUNK = tl.constexpr(16)
MAX_KEY = tl.constexpr(0x7FFFFFFF)  # Pads the keys, since it precedes none of them.
MIN_INDICES = 3072  # Up to here PyTorch needs no sort, and only two launches.
MAX_INDICES = 1 << 15  # The sort compares all pairs, which past this costs more than PyTorch's radix sort.
RANK_ROWS = 16  # The keys that one program ranks.
SUM_WARPS = 4
SPARSE_VECTORS = 2  # For each thread, where most rows have one term or none, and wait for three loads in turn.
MIN_SPARSE_ELEMENTS = 1 << 23  # Fewer would not fill the chip with such tiles.


@triton.jit
def rank_keys(pid: Scalar, keys: Pointer, count: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tuple:
    """A stable sort in one launch: a key's rank is the number of smaller keys, and of equal ones before it.

    A program takes ROWS keys, and returns their positions, themselves and their ranks. It reads all the keys once,
    COLUMNS at a time. Only the tile on the diagonal, which holds the program's keys, needs positions to break ties.
    """
    position = program_id(pid) * ROWS + tl.arange(0, ROWS)
    key = tl.load(keys + position, position < count, other=0)
    diagonal = program_id(pid) * ROWS // COLUMNS * COLUMNS
    lane = tl.arange(0, COLUMNS)
    near = tl.load(keys + diagonal + lane, diagonal + lane < count, other=MAX_KEY)[None, :]
    # Adding 1 for the earlier positions turns `<` into `<=`.
    before = (near < key[:, None] + (diagonal + lane[None, :] < position[:, None]).to(tl.int32)).to(tl.int32)
    for start in range(0, diagonal, COLUMNS):
        before += (tl.load(keys + start + lane)[None, :] <= key[:, None]).to(tl.int32)
    for start in range(diagonal + COLUMNS, count, COLUMNS):
        later = tl.load(keys + start + lane, start + lane < count, other=MAX_KEY)
        before += (later[None, :] < key[:, None]).to(tl.int32)
    return position, key, tl.sum(before, 1)


def launch_sort(plan: Builder, sort: Kernel, order: Tensor, second_result: Tensor, keys: Tensor) -> None:
    """Run a kernel that is built on `rank_keys`. It writes to `order` the position that has each rank."""
    count, columns = keys.numel, plan.device.block(4, 32) // RANK_ROWS
    plan.launch(sort, ceil_div(count, RANK_ROWS), order, second_result, keys, count, ROWS=RANK_ROWS, COLUMNS=columns)


class SharedRows(NamedTuple):
    """For terms that are multiples of fewer rows. Both have an entry for each position."""

    rows: Pointer
    factors: Pointer


@triton.jit
def _load_shared(terms: Pointer, shared: SharedRows, position: Tile, column: Tile, width: Scalar, mask: Mask) -> Tile:
    row, factor = tl.load(shared.rows + position, mask, other=0), tl.load(shared.factors + position, mask, other=0)
    return widen(tl.load(terms + row.to(tl.int64) * width + column, mask & (column < width), other=0)) * factor


@kernel
def chunk_sums(
    pid: Scalar,
    partials: Pointer,
    terms: Pointer,
    order: Pointer,
    keys: Pointer,
    width: Scalar,
    shared: SharedRows,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes some columns of one chunk. If the chunk lies inside a segment, it reads and sums them once."""
    chunk = (program_id(pid) // tl.cdiv(width, COLUMNS)).to(tl.int64)
    column = program_id(pid) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    order += chunk * CHUNK
    if tl.load(keys + tl.load(order)) == tl.load(keys + tl.load(order + CHUNK - 1)):
        position = tl.load(order + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
        if shared is None:
            tile = tl.load(terms + position * width + column[None, :], column[None, :] < width)
        else:
            tile = _load_shared(terms, shared, position, column[None, :], width, position >= 0)
        tl.store(partials + chunk * width + column, tl.sum(widen(tile), 0), column < width)


def _columns(plan: Builder, terms: Tensor, width: int) -> int:
    vector = VECTOR_BYTES // terms.dtype.itemsize
    return min(max(power_of_two(width), 32), plan.device.block(4, 4 * vector) // CHUNK.value)


def sum_chunks(
    plan: Builder, terms: Tensor, order: Tensor, keys: Tensor, chunks: int, shared: SharedRows | None = None
) -> Tensor:
    """The partial sums of the first `chunks` chunks. Those that cross the end of a segment are left unwritten."""
    width = terms.shape[1] if shared else terms.numel // keys.numel
    partials, columns = plan.empty((chunks, width), opmath(terms.dtype)), _columns(plan, terms, width)
    arguments = partials, terms, order, keys, integer(width, VECTOR_BYTES // terms.dtype.itemsize), shared
    plan.launch(chunk_sums, chunks * ceil_div(width, columns), *arguments, COLUMNS=columns)
    return partials


@kernel
def embedding_keys(
    pid: Scalar,
    keys: Pointer,
    segments: Pointer,
    indices: Pointer,
    count: Scalar,
    rows: Scalar,
    padding_index: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """A program narrows one block of the indices to 32-bit keys, and zeroes one block of `segments`.

    The padding index gets the key of an extra row, which is never summed.
    """
    position = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + position, position < count, other=0)
    key = tl.where(checked(index, rows, position < count) & (index != padding_index), index, rows)
    tl.store(keys + position, key.to(tl.int32), position < count)
    tl.store(segments + position, 0, position < 2 * (rows + 1))


@kernel
def embedding_sort(
    pid: Scalar,
    order: Pointer,
    segments: Pointer,
    keys: Pointer,
    count: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sort by `rank_keys`, and write two words for each key: where its segment starts and where it stops.

    The start is counted from the end, so that both are maxima and two zeros mean an empty segment.
    """
    position, key, rank = rank_keys(pid, keys, count, ROWS, COLUMNS)
    tl.store(order + rank, position, position < count)
    tl.atomic_max(segments + 2 * key, count - rank, position < count, sem="relaxed")
    tl.atomic_max(segments + 2 * key + 1, rank + 1, position < count, sem="relaxed")


@kernel
def embedding_sums(
    pid: Scalar,
    result: Pointer,
    grad: Pointer,
    partials: Pointer,
    order: Pointer,
    segments: Pointer,
    count: Scalar,
    rows: Scalar,
    width: Scalar,
    shared: SharedRows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes one tile of the result, whose rows each sum a segment.

    It reads the partial sums of a segment's whole chunks, and from `grad` only the remaining rows at both ends.
    """
    row = program_id(pid) // tl.cdiv(width, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program_id(pid) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = count - tl.load(segments + 2 * row, row < rows, other=0)
    stop = tl.load(segments + 2 * row + 1, row < rows, other=0)
    first_chunk = tl.cdiv(start, CHUNK)
    chunks = tl.maximum(stop // CHUNK - first_chunk, 0)
    remaining = stop - start - chunks * CHUNK
    total = tl.zeros((ROWS, COLUMNS), partials.dtype.element_ty)
    for k in range(tl.max(remaining)):
        rank = start + k + tl.where(start + k >= first_chunk * CHUNK, chunks * CHUNK, 0)  # Skips the whole chunks.
        position = tl.load(order + rank, k < remaining, other=0).to(tl.int64)
        if shared is None:
            total += widen(tl.load(grad + position * width + column, (k < remaining) & (column < width), other=0))
        else:
            total += _load_shared(grad, shared, position, column, width, k < remaining)
    for done in range(0, tl.max(chunks), 4):
        for j in tl.static_range(4):  # Four loads in flight.
            partial = partials + (first_chunk + done + j).to(tl.int64) * width + column
            total += tl.load(partial, (done + j < chunks) & (column < width), other=0)
    store(result + row.to(tl.int64) * width + column, total, (row < rows) & (column < width))


def keys_of(plan: Builder, indices: Tensor, rows: int, padding_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """The keys of contiguous indices, room for their order, and an empty segment for each key."""
    count, block = indices.numel, plan.device.block(4, 4)
    plan.needs(torch.int64)
    require(2 * rows < INT32_LIMIT and count < INT32_LIMIT, "too many rows")
    keys, order = plan.empty((count,), torch.int32), plan.empty((count,), torch.int32)
    segments = plan.empty((rows + 1, 2), torch.int32)
    programs = ceil_div(max(count, segments.numel), block)
    plan.launch(embedding_keys, programs, keys, segments, indices, count, rows, padding_index, BLOCK=block)
    return keys, order, segments


def sum_segments(
    plan: Builder,
    result: Tensor,
    grad: Tensor,
    keys: Tensor,
    order: Tensor,
    segments: Tensor,
    shared: SharedRows | None = None,
) -> None:
    (rows, width), count, vector = result.shape, keys.numel, VECTOR_BYTES // grad.dtype.itemsize
    partials, columns = sum_chunks(plan, grad, order, keys, count // CHUNK.value, shared), _columns(plan, grad, width)
    is_sparse = count <= rows and result.numel >= MIN_SPARSE_ELEMENTS
    height = plan.device.block(SUM_WARPS, vector * (SPARSE_VECTORS if is_sparse else 1)) // columns
    arguments = result, grad, partials, order, segments, count, rows, integer(width, vector), shared
    programs = ceil_div(rows, height) * ceil_div(width, columns)
    plan.launch(embedding_sums, programs, *arguments, warps=SUM_WARPS, ROWS=height, COLUMNS=columns)


def sum_by_index(plan: Builder, result: Tensor, grad: Tensor, indices: Tensor, padding_index: int) -> None:
    """`result[i]` is the sum of `grad[p]` over all p where `indices[p] == i != padding_index`. All are contiguous."""
    keys, order, segments = keys_of(plan, indices, result.shape[0], padding_index)
    plan.slower_if(keys.numel > MAX_INDICES, "many indices")
    plan.slower_if(keys.numel <= MIN_INDICES, "few indices")
    launch_sort(plan, embedding_sort, order, segments, keys)
    sum_segments(plan, result, grad, keys, order, segments)
