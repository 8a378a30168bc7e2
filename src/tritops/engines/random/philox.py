"""The Philox generator on PyTorch's seed and offset, and uniform and normal numbers from its bits.

Philox maps a seed, a subsequence and a counter to four random 32-bit words, so any thread can compute any of them.
With CURAND a conversion is cuRAND's to the last bit, as PyTorch's CUDA kernels use it. Without, it runs on any device.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.language import Scalar, Tile, Tuple, constant, square_root
from tritops.runtime.planning.builder import Builder

PI = tl.constexpr(math.pi)
WORDS = 4  # A generator's offset counts 32-bit words, and each counter gives this many.


class State(NamedTuple):
    """A generator's state. Each replay of a CUDA graph has another, so there it is read from device memory."""

    seed: Scalar
    offset: Scalar
    seed_address: Scalar  # Of a number to add to the seed, or 0.
    offset_address: Scalar  # Of a number to add to the offset, or 0.


def generator_state(plan: Builder, increment: int = WORDS) -> State:
    """The state of the call's generator, whose offset then advances by `increment`."""
    return State(*plan.random_state(increment))


@triton.jit
def _load_or_zero(address: Scalar) -> Scalar:
    return tl.load(address.to(tl.pointer_type(tl.int64)), address != 0, other=0)


@triton.jit
def words(state: State, subsequence: Tile, counter: Scalar) -> Tuple:
    """The four uint32 words that cuRAND's Philox gives for a subsequence, `counter` calls past the state's offset."""
    counter = tl.broadcast_to(((state.offset + _load_or_zero(state.offset_address)) >> 2) + counter, subsequence.shape)
    return tl.philox(
        state.seed + _load_or_zero(state.seed_address),
        counter.to(tl.uint32),
        (counter >> 32).to(tl.uint32),
        subsequence.to(tl.uint32),
        (subsequence.to(tl.int64) >> 32).to(tl.uint32),
    )


@triton.jit
def _interleave_four(a: Tile, b: Tile, c: Tile, d: Tile) -> Tile:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def interleave(tiles: Tuple) -> Tile:
    """For two, four or eight tiles. A thread keeps what it held of each, so nothing moves between threads."""
    if len(tiles) == 2:
        tile = tl.interleave(*tiles)
    elif len(tiles) == 4:
        tile = _interleave_four(*tiles)
    else:
        a, b, c, d, e, f, g, h = tiles
        tile = tl.interleave(_interleave_four(a, c, e, g), _interleave_four(b, d, f, h))
    return tile


@triton.jit
def block_words(state: State, block: Scalar, COUNTERS: tl.constexpr) -> Tuple:
    """Words that no other block or call gets, from a subsequence for each counter. `block` has 64 bits."""
    return words(state, block * COUNTERS + tl.arange(0, COUNTERS), 0)


@triton.jit
def random_bits(state: State, block: Scalar, BLOCK: tl.constexpr) -> Tile:
    """BLOCK of a block's words, as one tile."""
    return interleave(block_words(state, block, BLOCK // 4))


@triton.jit
def _uniform_fp32(word: Tile, CURAND: tl.constexpr) -> Tile:
    u = word.to(tl.float32) * 2.0**-32 + 2.0**-33
    if not CURAND:
        u = tl.minimum(u, 1 - 2.0**-24)
    return u


@triton.jit
def _uniform_fp64(low: Tile, high: Tile, CURAND: tl.constexpr) -> Tile:
    bits = (low.to(tl.uint64) ^ (high.to(tl.uint64) << 21)).to(tl.float64)
    u = bits * constant(2.0**-53, bits) + constant(2.0**-54, bits)
    if not CURAND:
        u = tl.minimum(u, constant(1 - 2.0**-53, u))
    return u


@triton.jit
def uniform(bits: Tuple, DTYPE: tl.constexpr, CURAND: tl.constexpr) -> Tuple:
    """Four fp32 numbers or two fp64 ones from four words, above 0 and below 1. cuRAND's may round up to 1."""
    numbers: Tuple = ()
    if DTYPE == tl.float64:
        for k in tl.static_range(0, 4, 2):
            numbers = numbers + (_uniform_fp64(bits[k], bits[k + 1], CURAND),)
    else:
        for k in tl.static_range(4):
            numbers = numbers + (_uniform_fp32(bits[k], CURAND),)
    return numbers


@triton.jit
def integers(bits: Tuple, DTYPE: tl.constexpr, CURAND: tl.constexpr) -> Tuple:
    """Four int32 numbers or two int64 ones, of which every bit is random."""
    numbers: Tuple = ()
    if DTYPE == tl.int64:
        for k in tl.static_range(0, 4, 2):
            numbers = numbers + ((bits[k].to(tl.int64) << 32) | bits[k + 1].to(tl.int64),)
    else:
        for k in tl.static_range(4):
            numbers = numbers + (bits[k].to(tl.int32),)
    return numbers


@triton.jit
def _sincos(word: Tile, u: Tile, CURAND: tl.constexpr) -> Tuple:
    """The sine and cosine of an angle that makes a full circle as `u` goes from 0 to 1. `u` was made of `word`."""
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
        for _ in tl.static_range(2):  # Each step doubles the angle.
            cosine, sine = 1 - (sine + sine) * sine, (sine + sine) * cosine
    return sine, cosine


@triton.jit
def normal(bits: Tuple, DTYPE: tl.constexpr, CURAND: tl.constexpr) -> Tuple:
    """The Box-Muller transform, which turns each two uniform numbers into two independent normal ones."""
    u = uniform(bits, DTYPE, CURAND)
    numbers: Tuple = ()
    for k in tl.static_range(0, len(u), 2):
        radius = square_root(-2 * libdevice.log(u[k]))
        sine, cosine = _sincos(bits[k + 1], u[k + 1], CURAND)
        numbers = numbers + (sine * radius, cosine * radius)
    return numbers
