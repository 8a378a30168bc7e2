"""Sorting within one program: a bitonic network over a tile of items.

An item is a value's integer key followed by its position, so no two are equal and every sort is stable. A tile of items
is a tuple of integer tiles, its words. There is one word if key and position fit in it together, and otherwise two.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.language import Mask, Scalar, Tile, Tuple, convert, where_each, widen


def word_dtypes(dtype: torch.dtype, length: int) -> tuple[torch.dtype, ...]:
    """The narrowest items for rows of this length. A 32-bit one is compared and exchanged in a single instruction."""
    if dtype.itemsize == 8:
        return torch.int64, torch.int32
    return (torch.int32 if dtype.itemsize <= 2 and length <= 1 << 16 else torch.int64,)


@triton.jit
def _zero_key(dtype: tl.constexpr) -> Scalar:
    """It carries the dtype of the keys for values of `dtype`."""
    if dtype.primitive_bitwidth == 64:
        zero = tl.full((), 0, tl.int64)
    elif dtype.primitive_bitwidth == 32:
        zero = tl.full((), 0, tl.int32)
    else:
        zero = tl.full((), 0, tl.int16)
    return zero


@triton.jit
def int_max(like: Tile) -> Scalar:
    return tl.full((), like.dtype.get_int_max_value(), like.dtype)


@triton.jit
def key_of(x: Tile) -> Tile:
    """Signed integers in the order of `x`, where both zeros are equal and NaNs come last."""
    zero = _zero_key(x.dtype)
    if x.dtype.is_floating():
        bits = x.to(zero.dtype, bitcast=True)  # A sign and a magnitude, which become two's complement.
        key = tl.where(widen(x) != widen(x), int_max(bits), tl.where(bits < 0, -(bits & int_max(bits)), bits))
    else:
        key = x.to(zero.dtype)
    return key


@triton.jit
def value_of(key: Tile, dtype: tl.constexpr) -> Tuple:
    """A value with this key, and whether others have it too, as the zeros and the NaNs do."""
    key = key.to(_zero_key(dtype).dtype)
    if dtype.is_floating():
        value = tl.where(key < 0, -key | ~int_max(key), key).to(dtype, bitcast=True)
        ambiguous = (key == 0) | (key == int_max(key))
    else:
        value, ambiguous = convert(key, dtype), tl.zeros(key.shape, tl.int1)
    return value, ambiguous


@triton.jit
def pack(key: Tile, position: Tile, mask: Mask, word_types: Tuple) -> Tuple:
    """Items from keys and positions. Outside the mask they are padding, which sorts after all others."""
    word = key.to(word_types[0])
    if len(word_types) == 1:
        word = word << (word.dtype.primitive_bitwidth // 2) | position.to(word.dtype)
    items: Tuple = (tl.where(mask, word, int_max(word)),)
    if len(word_types) == 2:
        items = items + (tl.where(mask, position, int_max(position)),)
    return items


@triton.jit
def unpack(items: Tuple) -> Tuple:
    """Keys and positions."""
    if len(items) == 1:
        word = items[0]
        HALF: tl.constexpr = word.dtype.primitive_bitwidth // 2
        key, position = word >> HALF, (word & ((1 << HALF) - 1)).to(tl.int32)
    else:
        key, position = items
    return key, position


@triton.jit
def precedes(a: Tuple, b: Tuple) -> Mask:
    if len(a) == 1:
        before = a[0] < b[0]
    else:
        a_key, a_position = a
        b_key, b_position = b
        before = (a_key < b_key) | ((a_key == b_key) & (a_position < b_position))
    return before


@triton.jit
def _compare_exchange(items: Tuple, DISTANCE: tl.constexpr) -> Tuple:
    """Order each pair of items that lie DISTANCE apart."""
    SIZE: tl.constexpr = items[0].shape[0]
    paired: Tuple = ()
    partners: Tuple = ()
    for word in tl.static_range(len(items)):
        pairs = tl.reshape(items[word], (SIZE // (2 * DISTANCE), 2, DISTANCE))
        # An item's partner is the pair's sum less the item, which the compiler reduces to a move.
        paired, partners = paired + (pairs,), partners + (tl.sum(pairs, 1, keep_dims=True) - pairs,)
    second = tl.arange(0, 2)[None, :, None] == 1
    if paired[0].dtype == tl.int32:  # Such an item has only one word.
        ordered: Tuple = (tl.where(second, tl.maximum(paired[0], partners[0]), tl.minimum(paired[0], partners[0])),)
    else:
        ordered = where_each(precedes(partners, paired) != second, partners, paired)
    flat: Tuple = ()
    for word in tl.static_range(len(items)):
        flat = flat + (tl.reshape(ordered[word], (SIZE,)),)
    return flat


@triton.jit
def merge(items: Tuple, BITS: tl.constexpr) -> Tuple:
    """Sort a tile of 2^BITS items that is bitonic: they first ascend and then descend."""
    for bit in tl.static_range(BITS - 1, -1, -1):
        items = _compare_exchange(items, 1 << bit)
    return items


@triton.jit
def wires(BITS: tl.constexpr, THREAD_BITS: tl.constexpr) -> Tile:
    """The wire of `sort`'s network that each of a tile's 2^BITS lanes stands for: its bits, rotated by THREAD_BITS.

    Neighbouring wires are compared most often, so each thread gets 2^THREAD_BITS of them to order in its registers.
    """
    lane = tl.arange(0, 1 << BITS)
    return (lane << THREAD_BITS | lane >> (BITS - THREAD_BITS)) & ((1 << BITS) - 1)


@triton.jit
def sort(items: Tuple, levels: Scalar, BITS: tl.constexpr, THREAD_BITS: tl.constexpr) -> Tuple:
    """Sort each run of 2^levels `wires`, and return the items in the order of their wires.

    Each level merges pairs of runs, of which one ascends and one descends. The levels are a loop, so that one short
    kernel serves every length. Every comparison is ascending, and a run that must descend is held complemented.
    """
    # Bit b of a wire says whether its run descends in level b - 1. None does before the first level or in the last.
    descends = wires(BITS, THREAD_BITS) & ((1 << levels) - 2)
    changes_direction = descends ^ descends >> 1
    for level in range(levels):
        complement = changes_direction << (31 - level) >> 31  # This level's bit, copied to all 32.
        complemented: Tuple = ()
        for word in tl.static_range(len(items)):
            complemented = complemented + (items[word] ^ complement,)
        items = complemented
        for bit in tl.static_range(BITS - 1, -1, -1):
            if level >= bit:  # The distance is that between the lanes of two wires that differ in this bit.
                items = _compare_exchange(items, 1 << (bit - THREAD_BITS + BITS) % BITS)
    by_wire: Tuple = ()
    for word in tl.static_range(len(items)):
        by_thread = tl.trans(tl.reshape(items[word], (1 << THREAD_BITS, 1 << (BITS - THREAD_BITS))))
        by_wire = by_wire + (tl.reshape(by_thread, (1 << BITS,)),)
    return by_wire
