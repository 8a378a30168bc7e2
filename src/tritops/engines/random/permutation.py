"""Random permutations, by the swap-or-not shuffle of Hoang, Morris and Rogaway, which needs no sort."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.language import Pointer, Scalar, Tile, kernel, program_id, store
from tritops.engines.layout import SMALL, ceil_div
from tritops.engines.random import philox
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

WARPS = 4
# A round leaves an element where it is with a chance of one half, so this many mix even 2^31 of them.
ROUNDS = tl.constexpr(64)


@kernel
def round_keys(pid: Scalar, keys: Pointer, state: philox.State) -> None:
    """A single program writes two random words for each round: one for its pivot, and a salt."""
    bits = philox.random_bits(state, program_id(pid, WIDE=True), 2 * ROUNDS)
    tl.store(keys + tl.arange(0, 2 * ROUNDS), bits.to(tl.int32, bitcast=True))


@triton.jit
def shuffled(index: Tile, count: Scalar, keys: Pointer) -> Tile:
    """Where the permutation sends each index. No element needs to know of any other.

    A round pairs the numbers that add up to a random pivot, and a hash that both compute alike says whether they swap.
    """
    x, n = index.to(tl.uint32), count.to(tl.uint32)
    for step in range(ROUNDS // 8):  # Eight rounds, of two keys each, are unrolled.
        for k in tl.static_range(0, 16, 2):
            pivot = tl.umulhi(tl.load(keys + (16 * step + k)).to(tl.uint32, bitcast=True), n)
            salt = tl.load(keys + (16 * step + k + 1)).to(tl.uint32, bitcast=True)
            partner = tl.minimum(pivot - x, pivot + n - x)  # Modulo n: a negative difference wraps to a huge one.
            hashed = (tl.maximum(x, partner) ^ salt) * 0x7FEB352D
            hashed = (hashed ^ (hashed >> 15)) * 0x2C1B3C6D
            x = tl.where(hashed.to(tl.int32, bitcast=True) < 0, partner, x)
    return x.to(tl.int32)


@kernel
def shuffle(pid: Scalar, result: Pointer, keys: Pointer, count: Scalar, BLOCK: tl.constexpr) -> None:
    """A program writes one block of the result, and reads only the keys."""
    index = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
    store(result + index, shuffled(index, count, keys), index < count)


def fill(plan: Builder, result: Tensor) -> None:
    """Fill a contiguous vector, of fewer than 2^31 elements, with its indices in a random order."""
    if count := result.numel:
        keys = plan.empty((2 * ROUNDS.value,), torch.int32)
        plan.launch(round_keys, 1, keys, philox.generator_state(plan), warps=1)
        # Eight elements share a thread's work on the keys, but a short vector is done sooner with one.
        block = plan.device.block(WARPS, 8 if count > SMALL else 1)
        plan.launch(shuffle, ceil_div(count, block), result, keys, count, warps=WARPS, BLOCK=block)
