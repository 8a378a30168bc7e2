"""Samples categories by their weights, with or without replacement."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.pointwise import Functor
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    is_finite,
    kernel,
    offset_of,
    program_id,
    store,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, stride_arguments
from tritops.engines.random import distribution, philox
from tritops.engines.random.distribution import precision
from tritops.engines.sort import sorting
from tritops.runtime.planning.builder import Builder, integer, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4
CHUNKS = (4, 16, 64, 256, 1024)  # Weights in one cumulative sum. Every device has a tile that holds the last.


class Level(NamedTuple):
    """One level of a tree of cumulative sums. Each of its weights is the total of a chunk on the level below."""

    sums: Pointer  # By row, chunk and place in the chunk.
    row_stride: Scalar
    chunk_size: Scalar
    log2_chunk_size: Scalar


@triton.jit
def check_probabilities(valid: Mask, exists: Mask) -> None:
    """A device-side assertion, as in PyTorch's kernels."""
    tl.device_assert(valid | ~exists, "invalid probabilities")


@triton.jit
def _maximum(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)


@kernel
def cumsum_chunks(
    pid: Scalar,
    sums: Pointer,
    weights: Pointer,
    strides: Tuple,
    width: Scalar,
    chunks: Scalar,
    CHECK: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes ROWS chunks, of any rows, and writes the cumulative sum within each.

    Every weight is read once. Rows are padded with zeros to whole chunks.
    """
    chunk = program_id(pid, WIDE) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, chunks_per_row = tl.arange(0, CHUNK)[None, :], tl.cdiv(width, CHUNK)
    row, column = chunk // chunks_per_row, chunk % chunks_per_row * CHUNK + lane
    addresses = weights + offset_of((row, column), strides)
    weight = widen(tl.load(addresses, (chunk < chunks) & (column < width), other=0))
    if CHECK:
        check_probabilities((weight >= 0) & is_finite(weight), chunk < chunks)
    # A parallel sum rounds differently at each place. This one never falls, and never rises at a weight of zero.
    monotonic = tl.associative_scan(tl.where(weight > 0, tl.cumsum(weight, 1), 0), 1, _maximum)
    tl.store(sums + (chunk * CHUNK + lane), monotonic, chunk < chunks)


@triton.jit
def _uniform_block(state: philox.State, block: Scalar, BLOCK: tl.constexpr, DTYPE: tl.constexpr) -> Tile:
    PER_COUNTER: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    bits = philox.block_words(state, block, BLOCK // PER_COUNTER)
    return philox.interleave(philox.uniform(bits, DTYPE, CURAND=False))


@kernel
def search_levels(
    pid: Scalar,
    result: Pointer,
    levels: Tuple,
    count: Scalar,
    samples_per_row: Scalar,
    state: philox.State,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes BLOCK samples, each of which descends its row's tree from the root.

    On each level a sample draws a uniform fraction of its chunk's total, and finds that by a binary search.
    """
    sample = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    row, exists = sample // samples_per_row, sample < count
    chosen = tl.zeros_like(sample)  # A weight on one level, and so a chunk on the next.
    for k in tl.static_range(len(levels)):
        level = levels[k]
        row_sums = level.sums + row * level.row_stride
        chosen *= level.chunk_size
        total = tl.load(row_sums + (chosen + level.chunk_size - 1), exists, other=1)
        check_probabilities(total > 0, exists)
        target = total * _uniform_block(state, program_id(pid, WIDE=True) * len(levels) + k, BLOCK, total.dtype)
        for halving in range(level.log2_chunk_size):
            half = level.chunk_size >> (halving + 1)
            below = tl.load(row_sums + (chosen + half - 1), exists, other=1)
            chosen += tl.where(((below < target) | (below == 0)) & (total > 0), half, 0)
    store(result + sample, chosen, exists)


def _cumulative_sums(plan: Builder, weights: Tensor, check: bool) -> Tensor:
    """The sums, by row, chunk and place in the chunk."""
    height, width = weights.shape
    chunk = next((size for size in CHUNKS if size >= width), CHUNKS[-1])
    sums = plan.empty((height, ceil_div(width, chunk), chunk), precision(weights.dtype))
    chunks, rows = sums.numel // chunk, max(plan.device.block(WARPS, 8) // chunk, 1)
    vector = VECTOR_BYTES // weights.dtype.itemsize if weights.numel > SMALL else 1
    plan.launch(
        cumsum_chunks,
        ceil_div(chunks, rows),
        sums,
        pointer(weights, vector),
        stride_arguments(weights.strides, vector, 1) if vector > 1 else weights.strides,
        integer(width, vector),
        chunks,
        warps=WARPS,
        CHECK=check,
        ROWS=rows,
        CHUNK=chunk,
        WIDE=needs_wide(weights, sums),
    )
    return sums


def with_replacement(plan: Builder, result: Tensor, weights: Tensor) -> None:
    """Fill each row of the contiguous result with independent samples by that row of weights, which are read once.

    The totals of a long row's chunks are the weights of the next level, so that no sum is long enough to lose a term.
    """
    levels = [sums := _cumulative_sums(plan, weights, check=True)]
    while sums.shape[1] > 1:
        totals = sums.view(sums.shape[:2], sums.strides[:2], sums.shape[2] - 1)
        levels.insert(0, sums := _cumulative_sums(plan, totals, check=False))
    block = plan.device.block(WARPS, 4)
    plan.launch(
        search_levels,
        ceil_div(result.numel, block),
        pointer(result, 1),
        [Level(sums, sums.strides[0], sums.shape[2], sums.shape[2].bit_length() - 1) for sums in levels],
        result.numel,
        result.shape[-1],
        philox.generator_state(plan),
        warps=WARPS,
        BLOCK=block,
        WIDE=needs_wide(result, *levels),
    )


@triton.jit
def gumbel_key(weight: Tile, u: Tile, exists: Mask) -> Tile:
    """The weight's logarithm plus Gumbel noise. The smallest `u` give the top keys, and `log1p` keeps them apart."""
    check_probabilities((weight >= 0) & is_finite(weight), exists)
    return tl.log(weight) - tl.log(-libdevice.log1p(-u))


@triton.jit
def check_top_key(key: Tile, u: Tile, exists: Mask) -> Tile:
    """A row whose weights are all zero has no finite key."""
    check_probabilities(is_finite(key), exists)
    return key


def without_replacement(plan: Builder, result: Tensor, weights: Tensor) -> None:
    """The Gumbel top-k trick: each category gets a random key, and those with the largest keys are the samples."""
    dtype, height = precision(weights.dtype), weights.shape[0]
    types = dtype, dtype, torch.bool
    keys, top_keys = plan.empty(weights.shape, dtype), plan.empty(result.shape, dtype)
    distribution.apply(plan, Functor(gumbel_key, types, types), [keys], [weights], dtype)
    sorting.sort(plan, top_keys, result, keys, 1, descending=True)
    largest = top_keys.narrow(1, 0, 1)
    distribution.apply(plan, Functor(check_top_key, types, types), [plan.empty((height, 1), dtype)], [largest], dtype)
