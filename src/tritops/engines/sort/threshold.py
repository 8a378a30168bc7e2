"""Within one program, the greatest logit from which on a row's count, or its mass, is at least what is wanted."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import INFINITY, Mask, Pointer, Scalar, Tile, Tuple

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
PER_THREAD = tl.constexpr(8)
_PIVOTS = tl.constexpr(3)  # Each lane keeps a sum for every pivot, so more would spill.


class Row(NamedTuple):
    """Some or all of a row's chunks, which are read a tile at a time."""

    data: Pointer
    stride: Scalar
    width: Scalar
    size: Scalar  # Of the chunks that are read, in elements.
    lanes: Tile  # As (chunks, elements), numbered from 0.
    chunks: Tuple  # The address of their numbers, or `()` for all of them.


@triton.jit
def columns_at(row: Row, first: Scalar) -> Tile:
    if len(row.chunks) > 0:
        CHUNK: tl.constexpr = row.lanes.shape[1]
        entry = first // CHUNK + tl.arange(0, row.lanes.shape[0])[:, None]
        chunk = tl.load(row.chunks[0] + entry, entry < row.size // CHUNK, other=tl.cdiv(row.width, CHUNK))
        columns = chunk.to(row.lanes.dtype) * CHUNK + tl.arange(0, CHUNK)[None, :]
    else:
        columns = first + row.lanes
    return columns


@triton.jit
def read(row: Row, first: Scalar) -> Tile:
    """A flat tile, with minus infinity past the end. NaN is never at or above a floor, and wins no maximum."""
    columns = columns_at(row, first)
    x = tl.load(row.data + columns * row.stride, columns < row.width, other=-INFINITY)
    return tl.reshape(x, (row.lanes.numel,)).to(tl.float32)


@triton.jit
def mass(x: Tile, floor: Scalar, largest: Tile) -> Tile:
    """The softmax's numerator for the logits from a finite floor on, and zero for the others."""
    return tl.where(x >= floor, tl.exp(tl.where(x == largest, 0, x - largest)), 0)


@triton.jit
def places(chosen: Mask) -> Tile:
    """How many are chosen before each. The tile's rows are short, so that only their sums are scanned across lanes."""
    ones = chosen.to(tl.int32)
    by_thread = tl.sum(ones, 1)
    return (tl.cumsum(by_thread, 0) - by_thread)[:, None] + tl.cumsum(ones, 1) - ones


@triton.jit
def _pivot(low: Scalar, high: Scalar, share: tl.constexpr) -> Scalar:
    """Above `low` and at most `high` however it rounds, so that it always parts the two."""
    between = low * (1 - share) + high * share
    return tl.where((between > low) & (between < high), between, high)


@triton.jit
def _sum_min_max(a_sum: Tile, a_min: Tile, a_max: Tile, b_sum: Tile, b_min: Tile, b_max: Tile) -> Tuple:
    return a_sum + b_sum, tl.minimum(a_min, b_min), tl.maximum(a_max, b_max)


@triton.jit
def bisect(x: Tile, weights: Tile, floor: Scalar, wanted: Scalar) -> Scalar:
    """The search in one tile, which gives the least logit from the floor on if all of those weigh too little.

    Each step halves the range, and moves one of its ends to a logit.
    """
    x = tl.where(x >= floor, x, -INFINITY)
    low, high = tl.min(tl.where(x >= floor, x, INFINITY)), tl.max(x)
    while low < high:
        above = x >= _pivot(low, high, 0.5)
        parts = tl.where(above, weights, 0), tl.where(above, x, INFINITY), tl.where(above, -INFINITY, x)
        weight, least_above, greatest_below = tl.reduce(parts, 0, _sum_min_max)
        low, high = tl.where(weight >= wanted, least_above, low), tl.where(weight >= wanted, high, greatest_below)
    return low


@triton.jit
def _collect(row: Row, spare: Pointer, low: Scalar, limit: Scalar) -> Tuple:
    """Copy the logits from `low` on and below `limit`, and give their count, their least and their greatest.

    A limit of minus infinity is none. The row may itself lie in `spare`, since nothing moves to a later tile.
    """
    count, following = tl.zeros((), tl.int32), read(row, 0)
    least, greatest = tl.full((), INFINITY, tl.float32), tl.full((), -INFINITY, tl.float32)
    for first in range(0, row.size, row.lanes.numel):
        x, following = following, read(row, first + row.lanes.numel)
        x = tl.reshape(x, (x.numel // PER_THREAD, PER_THREAD))
        inside = (x >= low) & ((x < limit) | (limit == -INFINITY))
        parts = inside.to(tl.int32), tl.where(inside, x, least), tl.where(inside, x, greatest)
        added, tile_least, tile_greatest = tl.reduce(tl.reduce(parts, 1, _sum_min_max), 0, _sum_min_max)
        tl.debug_barrier()  # Every warp has read what is about to be overwritten.
        tl.store(spare + (count + places(inside)), x.to(spare.dtype.element_ty), inside)
        count, least, greatest = count + added, tl.minimum(least, tile_least), tl.maximum(greatest, tile_greatest)
    tl.debug_barrier()
    return count, least, greatest


@triton.jit
def _cut(row: Row, low: Scalar, high: Scalar, largest: Scalar, wanted: Scalar, BY_MASS: tl.constexpr) -> Tuple:
    """The part of the range that holds the answer, as `_collect` takes it, and the weight of what lies above that."""
    following = read(row, 0)
    pivots: Tuple = ()
    sums: Tuple = ()
    for k in tl.static_range(_PIVOTS):
        pivots, sums = pivots + (_pivot(low, high, (k + 1) / (_PIVOTS + 1)),), sums + (tl.zeros_like(following),)
    for first in range(0, row.size, row.lanes.numel):
        x, following = following, read(row, first + row.lanes.numel)
        weights = mass(x, low, largest) if BY_MASS else 1.0
        added: Tuple = ()
        for k in tl.static_range(_PIVOTS):
            added = added + (tl.where(x >= pivots[k], sums[k] + weights, sums[k]),)
        sums = added
    limit, passed = tl.full((), -INFINITY, tl.float32), tl.zeros((), tl.float32)
    for k in tl.static_range(_PIVOTS - 1, -1, -1):
        weight = tl.sum(sums[k])
        low = tl.where(weight >= wanted, tl.maximum(low, pivots[k]), low)
        limit, passed = tl.where(weight >= wanted, limit, pivots[k]), tl.where(weight >= wanted, passed, weight)
    return low, limit, passed


@triton.jit
def search(row: Row, spare: Pointer, floor: Scalar, largest: Scalar, wanted: Scalar, BY_MASS: tl.constexpr) -> Scalar:
    """The logits from the floor on are copied to `spare` and cut down there, until they fit in a tile or are equal."""
    if row.size <= row.lanes.numel:
        x = read(row, 0)
    else:
        count, low, high = _collect(row, spare, floor, tl.full((), -INFINITY, tl.float32))
        while (count > row.lanes.numel) & (low < high):
            left = Row(spare, 1, count, count, row.lanes, ())
            low, limit, passed = _cut(left, low, high, largest, wanted, BY_MASS)
            count, low, high = _collect(left, spare, low, limit)
            wanted -= passed
        x = read(Row(spare, 1, count, count, row.lanes, ()), 0)
    return bisect(x, mass(x, floor, largest) if BY_MASS else 1.0, floor, wanted)
