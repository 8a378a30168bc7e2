"""Sums the rows that share an index, in a fixed order and without atomics on floats.

The positions are sorted by index, so each result row has one run of them. Whole segments inside a long run are summed
first, in parallel, so that one frequent token does not leave a single program to add thousands of rows.
This makes an embedding's gradient, and ordered.py builds a deterministic scatter from the same parts.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.gather import checked
from tritops.engines.language import Pointer, Scalar, Tuple, kernel, program_id, store, widen
from tritops.engines.layout import ceil_div, power_of_two
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, integer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

SEGMENT = tl.constexpr(16)
MIN_INDICES = 3072  # Up to here PyTorch needs no sort, and only two launches.
MAX_INDICES = 1 << 15  # The sort compares all pairs, which past this costs more than PyTorch's radix sort.
RANK_ROWS = 16
SUM_WARPS = 4


@kernel
def embedding_keys(
    pid: Scalar,
    keys: Pointer,
    runs: Pointer,
    indices: Pointer,
    count: Scalar,
    rows: Scalar,
    padding: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """Narrow the indices to 32 bits, with padding sent to an extra row, and empty every row's run."""
    position = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + position, position < count, other=0)
    index = tl.where(checked(index, rows, position < count) & (index != padding), index, rows)
    tl.store(keys + position, index.to(tl.int32), position < count)
    tl.store(runs + position, 0, position < 2 * (rows + 1))


@triton.jit
def rank_keys(pid: Scalar, keys: Pointer, count: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tuple:
    """A stable sort in one launch: a key's rank is the number of smaller keys, and of equal ones before it."""
    position = program_id(pid) * ROWS + tl.arange(0, ROWS)
    own = tl.load(keys + position, position < count, other=0)
    home = program_id(pid) * ROWS // COLUMNS * COLUMNS
    lane = tl.arange(0, COLUMNS)
    near = tl.load(keys + home + lane, home + lane < count, other=0x7FFFFFFF)[None, :]
    before = (near < own[:, None] + (home + lane[None, :] < position[:, None]).to(tl.int32)).to(tl.int32)
    for done in range(0, home, COLUMNS):
        before += (tl.load(keys + done + lane)[None, :] <= own[:, None]).to(tl.int32)
    for done in range(home + COLUMNS, count, COLUMNS):
        later = tl.load(keys + done + lane, done + lane < count, other=0x7FFFFFFF)
        before += (later[None, :] < own[:, None]).to(tl.int32)
    return position, own, tl.sum(before, 1)


@kernel
def embedding_sort(
    pid: Scalar, order: Pointer, runs: Pointer, keys: Pointer, count: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    position, own, rank = rank_keys(pid, keys, count, ROWS, COLUMNS)
    tl.store(order + rank, position, position < count)
    tl.atomic_max(runs + 2 * own, count - rank, position < count, sem="relaxed")  # Counted from the end, so 0 is empty.
    tl.atomic_max(runs + 2 * own + 1, rank + 1, position < count, sem="relaxed")


@kernel
def segment_sums(
    pid: Scalar, partials: Pointer, grad: Pointer, order: Pointer, keys: Pointer, width: Scalar, COLUMNS: tl.constexpr
) -> None:
    """Sum one segment of the sorted positions, if it lies inside one run."""
    segment = (program_id(pid) // tl.cdiv(width, COLUMNS)).to(tl.int64)
    column = program_id(pid) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    order += segment * SEGMENT
    if tl.load(keys + tl.load(order)) == tl.load(keys + tl.load(order + SEGMENT - 1)):
        position = tl.load(order + tl.arange(0, SEGMENT)).to(tl.int64)[:, None]
        terms = tl.load(grad + position * width + column[None, :], column[None, :] < width)
        tl.store(partials + segment * width + column, tl.sum(widen(terms), 0), column < width)


@kernel
def embedding_sums(
    pid: Scalar,
    result: Pointer,
    grad: Pointer,
    partials: Pointer,
    order: Pointer,
    runs: Pointer,
    count: Scalar,
    rows: Scalar,
    width: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write a few rows of the result: the positions at both ends of each run, and the whole segments between."""
    row = program_id(pid) // tl.cdiv(width, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program_id(pid) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = count - tl.load(runs + 2 * row, row < rows, other=0)
    stop = tl.load(runs + 2 * row + 1, row < rows, other=0)
    first = tl.cdiv(start, SEGMENT)
    whole = tl.maximum(stop // SEGMENT - first, 0)
    loose = stop - start - whole * SEGMENT
    total = tl.zeros((ROWS, COLUMNS), partials.dtype.element_ty)
    for k in range(tl.max(loose)):
        rank = start + k + tl.where(start + k >= first * SEGMENT, whole * SEGMENT, 0)
        position = tl.load(order + rank, k < loose, other=0).to(tl.int64)
        total += widen(tl.load(grad + position * width + column, (k < loose) & (column < width), other=0))
    for done in range(0, tl.max(whole), 4):
        for j in tl.static_range(4):  # Four loads in flight.
            at = partials + (first + done + j).to(tl.int64) * width + column
            total += tl.load(at, (done + j < whole) & (column < width), other=0)
    store(result + row.to(tl.int64) * width + column, total, (row < rows) & (column < width))


def launch_sort(plan: Builder, sort: Any, order: Tensor, extra: Tensor, keys: Tensor) -> None:
    """Run a kernel that is built on `rank_keys`."""
    count, compared = keys.numel, plan.device.block(4, 32) // RANK_ROWS
    plan.launch(sort, ceil_div(count, RANK_ROWS), order, extra, keys, count, ROWS=RANK_ROWS, COLUMNS=compared)


def _columns(plan: Builder, terms: Tensor, width: int) -> int:
    vector = VECTOR_BYTES // terms.dtype.itemsize
    return min(max(power_of_two(width), 32), plan.device.block(4, 4 * vector) // SEGMENT.value)


def sum_segments(plan: Builder, terms: Tensor, order: Tensor, keys: Tensor, segments: int) -> Tensor:
    """The sums of the first `segments` segments. Those that cross the end of a run are left unwritten."""
    width = terms.numel // keys.numel
    partials, columns = plan.empty((segments, width), opmath(terms.dtype)), _columns(plan, terms, width)
    hint = integer(width, VECTOR_BYTES // terms.dtype.itemsize)
    plan.launch(segment_sums, segments * ceil_div(width, columns), partials, terms, order, keys, hint, COLUMNS=columns)
    return partials


def sum_by_index(plan: Builder, result: Tensor, grad: Tensor, indices: Tensor, padding: int) -> None:
    """`result[i]` is the sum of `grad[p]` over all p where `indices[p] == i != padding`. All are contiguous."""
    (rows, width), count, device = result.shape, indices.numel, plan.device
    plan.needs(torch.int64)
    require(2 * rows < INT32_LIMIT and count < INT32_LIMIT, "too many rows")
    plan.slower_if(count > MAX_INDICES, "many indices")
    plan.slower_if(count <= MIN_INDICES, "few indices")
    keys, order = plan.empty((count,), torch.int32), plan.empty((count,), torch.int32)
    runs = plan.empty((rows + 1, 2), torch.int32)
    block, vector = device.block(4, 4), VECTOR_BYTES // grad.dtype.itemsize
    plan.launch(
        embedding_keys, ceil_div(max(count, runs.numel), block), keys, runs, indices, count, rows, padding, BLOCK=block
    )
    launch_sort(plan, embedding_sort, order, runs, keys)
    partials, columns = sum_segments(plan, grad, order, keys, count // SEGMENT.value), _columns(plan, grad, width)
    height = device.block(SUM_WARPS, vector) // columns
    arguments = result, grad, partials, order, runs, count, rows, integer(width, vector)
    programs = ceil_div(rows, height) * ceil_div(width, columns)
    plan.launch(embedding_sums, programs, *arguments, warps=SUM_WARPS, ROWS=height, COLUMNS=columns)
