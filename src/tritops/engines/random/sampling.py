"""Draws indices: categories by their weights, and whole permutations."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.pointwise import Functor
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, is_finite, kernel, program_id, store, widen
from tritops.engines.layout import SMALL, ceil_div, needs_wide, stride_arguments
from tritops.engines.random import distribution, philox
from tritops.engines.random.distribution import precision
from tritops.engines.sort import sorting
from tritops.runtime.planning.builder import Builder, integer, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4
CHUNKS = (4, 16, 64, 256, 1024)  # Weights in one running sum. Every device has a tile that holds the last.
# A round leaves an element where it is with a chance of one half, so this many mix even 2^31 of them.
ROUNDS = tl.constexpr(64)


@triton.jit
def check_probabilities(valid: Mask, exists: Mask) -> None:
    """Stop, as PyTorch's kernels do."""
    tl.device_assert(valid | ~exists, "invalid probabilities")


@triton.jit
def _maximum(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)


@kernel
def cumulate(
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
    """A program takes ROWS chunks, of any rows, and writes the running sum within each. Rows are padded with zeros."""
    chunk = program_id(pid, WIDE) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, per_row = tl.arange(0, CHUNK)[None, :], tl.cdiv(width, CHUNK)
    row, column = chunk // per_row, chunk % per_row * CHUNK + lane
    at = weights + (row * strides[0] + column * strides[1])
    weight = widen(tl.load(at, (chunk < chunks) & (column < width), other=0))
    if CHECK:
        check_probabilities((weight >= 0) & is_finite(weight), chunk < chunks)
    # A parallel sum rounds differently at each place. This one never falls, and never rises at a weight of zero.
    rising = tl.associative_scan(tl.where(weight > 0, tl.cumsum(weight, 1), 0), 1, _maximum)
    tl.store(sums + (chunk * CHUNK + lane), rising, chunk < chunks)


@triton.jit
def _shares(state: Tuple, block: Scalar, BLOCK: tl.constexpr, DTYPE: tl.constexpr) -> Tile:
    PER_COUNTER: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    bits = philox.block_words(state, block, BLOCK // PER_COUNTER)
    return philox.side_by_side(philox.uniform(bits, DTYPE, False))


@kernel
def choose(
    pid: Scalar,
    result: Pointer,
    levels: Tuple,
    count: Scalar,
    per_row: Scalar,
    state: Tuple,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Each sample descends through its row's levels. At each it draws a share of one chunk's total, and bisects."""
    sample = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    row, exists = sample // per_row, sample < count
    chosen = tl.zeros_like(sample)
    for k in tl.static_range(len(levels)):
        sums, pitch, size, halvings = levels[k]
        first = sums + row * pitch
        chosen *= size
        total = tl.load(first + (chosen + size - 1), exists, other=1)
        check_probabilities(total > 0, exists)
        target = total * _shares(state, program_id(pid, True) * len(levels) + k, BLOCK, total.dtype)
        for halving in range(halvings):
            half = size >> (halving + 1)
            below = tl.load(first + (chosen + half - 1), exists, other=1)
            chosen += tl.where(((below < target) | (below == 0)) & (total > 0), half, 0)
    store(result + sample, chosen, exists)


def _running_sums(plan: Builder, weights: Tensor, check: bool) -> Tensor:
    """The sums, by row, chunk and place in the chunk."""
    height, width = weights.shape
    chunk = next((size for size in CHUNKS if size >= width), CHUNKS[-1])
    sums = plan.empty((height, ceil_div(width, chunk), chunk), precision(weights.dtype))
    chunks, rows = sums.numel // chunk, max(plan.device.block(WARPS, 8) // chunk, 1)
    vector = VECTOR_BYTES // weights.dtype.itemsize if weights.numel > SMALL else 1
    plan.launch(
        cumulate,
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


def categories(plan: Builder, result: Tensor, weights: Tensor) -> None:
    """Fill each row of the contiguous result with independent draws from that row of weights, which are read once.

    The totals of a long row's chunks are the weights of the next level, so that no sum is long enough to lose a term.
    """
    levels = [sums := _running_sums(plan, weights, check=True)]
    while sums.shape[1] > 1:
        totals = sums.view(sums.shape[:2], sums.strides[:2], sums.shape[2] - 1)
        levels.insert(0, sums := _running_sums(plan, totals, check=False))
    block = plan.device.block(WARPS, 4)
    plan.launch(
        choose,
        ceil_div(result.numel, block),
        pointer(result, 1),
        [(sums, sums.strides[0], sums.shape[2], sums.shape[2].bit_length() - 1) for sums in levels],
        result.numel,
        result.shape[-1],
        plan.random_state(),
        warps=WARPS,
        BLOCK=block,
        WIDE=needs_wide(result, *levels),
    )


@triton.jit
def earliness(weight: Tile, u: Tile, exists: Mask) -> Tile:
    """Minus the logarithm of a wait whose rate is the weight. Short waits win, and `log1p` keeps them apart."""
    check_probabilities((weight >= 0) & is_finite(weight), exists)
    return tl.log(weight) - tl.log(-libdevice.log1p(-u))


@triton.jit
def check_winner(best: Tile, u: Tile, exists: Mask) -> Tile:
    check_probabilities(is_finite(best), exists)
    return best


def distinct_categories(plan: Builder, result: Tensor, weights: Tensor) -> None:
    """Draws without replacement, as a race: each category waits an exponential time, and the earliest are taken."""
    dtype, height = precision(weights.dtype), weights.shape[0]
    types = dtype, dtype, torch.bool
    everyone, leaders = plan.empty(weights.shape, dtype), plan.empty(result.shape, dtype)
    distribution.apply(plan, Functor(earliness, types, types), [everyone], [weights], dtype)
    sorting.sort(plan, leaders, result, everyone, 1, descending=True)
    winners = leaders.narrow(1, 0, 1)
    distribution.apply(plan, Functor(check_winner, types, types), [plan.empty((height, 1), dtype)], [winners], dtype)


@kernel
def round_keys(pid: Scalar, keys: Pointer, state: Tuple) -> None:
    bits = philox.random_bits(state, program_id(pid, True), 2 * ROUNDS)
    tl.store(keys + tl.arange(0, 2 * ROUNDS), bits.to(tl.int32, bitcast=True))


@triton.jit
def shuffled(index: Tile, count: Scalar, keys: Pointer) -> Tile:
    """Hoang, Morris and Rogaway's swap-or-not shuffle, in which each element finds its place without the others.

    A round pairs the numbers that add up to a random pivot, and a coin that both toss alike says whether they swap.
    """
    x, n = index.to(tl.uint32), count.to(tl.uint32)
    for lap in range(ROUNDS // 8):
        for k in tl.static_range(0, 16, 2):
            pivot = tl.umulhi(tl.load(keys + (16 * lap + k)).to(tl.uint32, bitcast=True), n)
            salt = tl.load(keys + (16 * lap + k + 1)).to(tl.uint32, bitcast=True)
            partner = tl.minimum(pivot - x, pivot + n - x)  # Modulo n: a negative difference wraps to a huge one.
            coin = (tl.maximum(x, partner) ^ salt) * 0x7FEB352D
            coin = (coin ^ (coin >> 15)) * 0x2C1B3C6D
            x = tl.where(coin.to(tl.int32, bitcast=True) < 0, partner, x)
    return x.to(tl.int32)


@kernel
def shuffle(pid: Scalar, result: Pointer, keys: Pointer, count: Scalar, BLOCK: tl.constexpr) -> None:
    index = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
    store(result + index, shuffled(index, count, keys), index < count)


def permutation(plan: Builder, result: Tensor) -> None:
    """Fill a contiguous vector, of fewer than 2^31 elements, with its own indices in a random order."""
    if count := result.numel:
        keys = plan.empty((2 * ROUNDS.value,), torch.int32)
        plan.launch(round_keys, 1, keys, plan.random_state(), warps=1)
        # Eight elements share a thread's work on the keys, but a short vector is done sooner with one.
        block = plan.device.block(WARPS, 8 if count > SMALL else 1)
        plan.launch(shuffle, ceil_div(count, block), result, keys, count, warps=WARPS, BLOCK=block)
