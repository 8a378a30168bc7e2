"""Random numbers from the state that `Builder.random_state` draws.

With CURAND a conversion is cuRAND's to the last bit, as PyTorch's CUDA kernels use it. Without, it runs on any device.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.language import Scalar, Tile, Tuple, constant, square_root

PI = tl.constexpr(math.pi)


@triton.jit
def _stored(address: Scalar) -> Scalar:
    return tl.load(address.to(tl.pointer_type(tl.int64)), address != 0, other=0)


@triton.jit
def words(state: Tuple, subsequence: Tile, counter: Scalar) -> Tuple:
    """The four uint32 words that cuRAND's Philox gives for a subsequence, `counter` calls past the state's offset."""
    seed, offset, seed_address, offset_address = state
    counter = tl.broadcast_to(((offset + _stored(offset_address)) >> 2) + counter, subsequence.shape)
    return tl.philox(
        seed + _stored(seed_address),
        counter.to(tl.uint32),
        (counter >> 32).to(tl.uint32),
        subsequence.to(tl.uint32),
        (subsequence.to(tl.int64) >> 32).to(tl.uint32),
    )


@triton.jit
def _four(a: Tile, b: Tile, c: Tile, d: Tile) -> Tile:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def side_by_side(tiles: Tuple) -> Tile:
    """Interleave two, four or eight tiles. A thread keeps what it held of each, so nothing moves between threads."""
    if len(tiles) == 2:
        tile = tl.interleave(tiles[0], tiles[1])
    elif len(tiles) == 4:
        tile = _four(tiles[0], tiles[1], tiles[2], tiles[3])
    else:
        tile = tl.interleave(
            _four(tiles[0], tiles[2], tiles[4], tiles[6]), _four(tiles[1], tiles[3], tiles[5], tiles[7])
        )
    return tile


@triton.jit
def block_words(state: Tuple, block: Scalar, COUNTERS: tl.constexpr) -> Tuple:
    """Words that no other block or call gets, from a subsequence for each counter. `block` has 64 bits."""
    return words(state, block * COUNTERS + tl.arange(0, COUNTERS), 0)


@triton.jit
def random_bits(state: Tuple, block: Scalar, BLOCK: tl.constexpr) -> Tile:
    return side_by_side(block_words(state, block, BLOCK // 4))


@triton.jit
def _single(word: Tile, CURAND: tl.constexpr) -> Tile:
    u = word.to(tl.float32) * 2.0**-32 + 2.0**-33
    if not CURAND:
        u = tl.minimum(u, 1 - 2.0**-24)
    return u


@triton.jit
def _double(low: Tile, high: Tile, CURAND: tl.constexpr) -> Tile:
    bits = (low.to(tl.uint64) ^ (high.to(tl.uint64) << 21)).to(tl.float64)
    u = bits * constant(2.0**-53, bits) + constant(2.0**-54, bits)
    if not CURAND:
        u = tl.minimum(u, constant(1 - 2.0**-53, u))
    return u


@triton.jit
def uniform(bits: Tuple, DTYPE: tl.constexpr, CURAND: tl.constexpr) -> Tuple:
    """Four fp32 numbers or two fp64 ones, above 0 and below 1. cuRAND's may round up to 1."""
    if DTYPE == tl.float64:
        numbers: Tuple = _double(bits[0], bits[1], CURAND), _double(bits[2], bits[3], CURAND)
    else:
        numbers = ()
        for k in tl.static_range(4):
            numbers = numbers + (_single(bits[k], CURAND),)
    return numbers


@triton.jit
def _on_circle(word: Tile, u: Tile, CURAND: tl.constexpr) -> Tuple:
    """The sine and cosine of an angle that goes once round as `u`, which was made of `word`, goes from 0 to 1."""
    if CURAND and u.dtype == tl.float64:
        sine, cosine = libdevice.sinpi(u + u), libdevice.cospi(u + u)
    elif CURAND:
        angle = tl.fma(word.to(tl.float32), constant(PI * 2.0**-31, u), constant(PI * 2.0**-32, u))
        sine, cosine = libdevice.fast_sinf(angle), libdevice.fast_cosf(angle)
    elif u.dtype == tl.float64:
        angle = u * constant(2 * PI, u)
        sine, cosine = tl.sin(angle), tl.cos(angle)
    else:
        # A library's sine would cost more than Philox does. A quarter of the angle needs only a short series.
        x = u * (PI / 2) - PI / 4
        square = x * x
        sine = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
        cosine = tl.sqrt(1 - sine * sine)
        for _ in tl.static_range(2):
            cosine, sine = 1 - (sine + sine) * sine, (sine + sine) * cosine
    return sine, cosine


@triton.jit
def normal(bits: Tuple, DTYPE: tl.constexpr, CURAND: tl.constexpr) -> Tuple:
    """Box and Muller's transform, which turns each two uniform numbers into two independent normal ones."""
    u = uniform(bits, DTYPE, CURAND)
    numbers: Tuple = ()
    for k in tl.static_range(0, len(u), 2):
        radius = square_root(-2 * libdevice.log(u[k]))
        sine, cosine = _on_circle(bits[k + 1], u[k + 1], CURAND)
        numbers = numbers + (sine * radius, cosine * radius)
    return numbers
