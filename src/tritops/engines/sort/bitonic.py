"""Sorting within one program: values as ordered items, and a bitonic network over a tile of them.

An item is a value's key followed by its position, so no two are equal and every sort is stable. A tile of items is a
tuple of integer tiles: one where key and position fit in a word together, and otherwise one for each.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.language import Mask, Scalar, Tile, Tuple, convert, widen


def item_dtypes(dtype: torch.dtype, length: int) -> tuple[torch.dtype, ...]:
    """The narrowest items for rows of this length. A 32-bit one is compared and exchanged in a single instruction."""
    if dtype.itemsize == 8:
        return torch.int64, torch.int32
    return (torch.int32 if dtype.itemsize <= 2 and length <= 1 << 16 else torch.int64,)


@triton.jit
def _integer_of_size(dtype: tl.constexpr) -> Scalar:
    if dtype.primitive_bitwidth == 64:
        zero = tl.full((), 0, tl.int64)
    elif dtype.primitive_bitwidth == 32:
        zero = tl.full((), 0, tl.int32)
    else:
        zero = tl.full((), 0, tl.int16)
    return zero


@triton.jit
def highest(like: Tile) -> Scalar:
    return tl.full((), like.dtype.get_int_max_value(), like.dtype)


@triton.jit
def key_of(x: Tile) -> Tile:
    """Signed integers in the order of `x`, where both zeros are equal and NaNs come last."""
    zero = _integer_of_size(x.dtype)
    if x.dtype.is_floating():
        bits = x.to(zero.dtype, bitcast=True)
        key = tl.where(widen(x) != widen(x), highest(bits), tl.where(bits < 0, -(bits & highest(bits)), bits))
    else:
        key = x.to(zero.dtype)
    return key


@triton.jit
def value_of(key: Tile, dtype: tl.constexpr) -> Tuple:
    """The value with this key, and whether there are several."""
    key = key.to(_integer_of_size(dtype).dtype)
    if dtype.is_floating():
        value = tl.where(key < 0, -key | ~highest(key), key).to(dtype, bitcast=True)
        ambiguous = (key == 0) | (key == highest(key))
    else:
        value, ambiguous = convert(key, dtype), tl.zeros(key.shape, tl.int1)
    return value, ambiguous


@triton.jit
def pack(key: Tile, position: Tile, present: Mask, types: Tuple) -> Tuple:
    """Absent items come after all others."""
    word = key.to(types[0])
    if len(types) == 1:
        word = word << (word.dtype.primitive_bitwidth // 2) | position.to(word.dtype)
    items: Tuple = (tl.where(present, word, highest(word)),)
    if len(types) == 2:
        items = items + (tl.where(present, position, highest(position)),)
    return items


@triton.jit
def unpack(items: Tuple) -> Tuple:
    """Keys and positions."""
    if len(items) == 1:
        HALF: tl.constexpr = items[0].dtype.primitive_bitwidth // 2
        parts = items[0] >> HALF, (items[0] & ((1 << HALF) - 1)).to(tl.int32)
    else:
        parts = items
    return parts


@triton.jit
def precedes(a: Tuple, b: Tuple) -> Mask:
    before = a[0] < b[0]
    if len(a) == 2:
        before |= (a[0] == b[0]) & (a[1] < b[1])
    return before


@triton.jit
def choose(condition: Mask, a: Tuple, b: Tuple) -> Tuple:
    chosen: Tuple = ()
    for k in tl.static_range(len(a)):
        chosen = chosen + (tl.where(condition, a[k], b[k]),)
    return chosen


@triton.jit
def _exchange(items: Tuple, DISTANCE: tl.constexpr) -> Tuple:
    """Order each pair of items that lie DISTANCE apart. The compiler reduces sum and difference to a move."""
    SIZE: tl.constexpr = items[0].shape[0]
    own: Tuple = ()
    other: Tuple = ()
    for k in tl.static_range(len(items)):
        pairs = tl.reshape(items[k], (SIZE // (2 * DISTANCE), 2, DISTANCE))
        own, other = own + (pairs,), other + (tl.sum(pairs, 1, keep_dims=True) - pairs,)
    second = tl.arange(0, 2)[None, :, None] == 1
    if own[0].dtype == tl.int32:
        ordered: Tuple = (tl.where(second, tl.maximum(own[0], other[0]), tl.minimum(own[0], other[0])),)
    else:
        ordered = choose(precedes(other, own) != second, other, own)
    flat: Tuple = ()
    for k in tl.static_range(len(items)):
        flat = flat + (tl.reshape(ordered[k], (SIZE,)),)
    return flat


@triton.jit
def merge(items: Tuple, BITS: tl.constexpr) -> Tuple:
    """Sort a tile of 2^BITS items that first rise and then fall."""
    for bit in tl.static_range(BITS - 1, -1, -1):
        items = _exchange(items, 1 << bit)
    return items


@triton.jit
def places(BITS: tl.constexpr, LOCAL: tl.constexpr) -> Tile:
    """Where each lane of a tile stands in `sort`'s network.

    Near neighbours are compared most often, so each thread gets 2^LOCAL of them, which it orders in its own registers.
    """
    lane = tl.arange(0, 1 << BITS)
    return (lane << LOCAL | lane >> (BITS - LOCAL)) & ((1 << BITS) - 1)


@triton.jit
def sort(items: Tuple, levels: Scalar, BITS: tl.constexpr, LOCAL: tl.constexpr) -> Tuple:
    """Sort each run of 2^levels `places`, and return the items in the order of their places.

    The levels are a loop, so that one short kernel serves every length. A run that must fall is sorted complemented.
    """
    # Bit b of a place says whether its run falls in level b - 1. No run falls before the first level or in the last.
    falls = places(BITS, LOCAL) & ((1 << levels) - 2)
    turns = falls ^ falls >> 1
    for level in range(levels):
        flip = turns << (31 - level) >> 31
        flipped: Tuple = ()
        for k in tl.static_range(len(items)):
            flipped = flipped + (items[k] ^ flip,)
        items = flipped
        for bit in tl.static_range(BITS - 1, -1, -1):
            if level >= bit:
                items = _exchange(items, 1 << (bit - LOCAL + BITS) % BITS)
    in_order: Tuple = ()
    for k in tl.static_range(len(items)):
        by_thread = tl.trans(tl.reshape(items[k], (1 << LOCAL, 1 << (BITS - LOCAL))))
        in_order = in_order + (tl.reshape(by_thread, (1 << BITS,)),)
    return in_order
