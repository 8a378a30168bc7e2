"""Rotates the heads of queries and keys by angles that are looked up for each token, in one launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Pointer, Scalar, Tile, Tuple, kernel, offset_of, program_id, store, unravel, widen
from tritops.engines.layout import ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS, PER_THREAD = 2, 8  # Pairs. Eight heads of 128 features, as keys often have, then fill a program.
_NAN_BITS = tl.constexpr(0x7FC00000)


class _View(NamedTuple):
    data: Pointer
    strides: Tuple  # Innermost first.


class _Heads(NamedTuple):
    count: Scalar
    source: _View
    target: _View


@triton.jit
def _angles(table: _View, position: Scalar, pair: Tile, length: Scalar, PAIRS: tl.constexpr) -> Tile:
    """Cosines or sines, which are NaN at a position outside the table."""
    known = (position >= 0) & (position < length)
    row = widen(tl.load(table.data + offset_of((pair, position), table.strides), known & (pair < PAIRS), other=0))
    return tl.where(known, row, tl.full((), _NAN_BITS, tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _rotate(
    heads: _Heads, token: Tuple, head: Tile, cos: Tile, sin: Tile, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    source, target = heads.source, heads.target
    BLOCK: tl.constexpr = cos.shape[1]
    feature = tl.arange(0, 2 * BLOCK if INTERLEAVED else BLOCK)[None, :].to(head.dtype)
    mask = (head < heads.count) & (feature < (2 * PAIRS if INTERLEAVED else PAIRS))
    first = (feature, head) + token
    x = widen(tl.load(source.data + offset_of(first, source.strides), mask))
    if INTERLEAVED:
        even, odd = tl.split(tl.reshape(x, (head.shape[0], BLOCK, 2)))
        rotated = tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)
    else:
        second = (feature + PAIRS, head) + token
        y = widen(tl.load(source.data + offset_of(second, source.strides), mask))
        rotated = x * cos - y * sin
        store(target.data + offset_of(second, target.strides), y * cos + x * sin, mask)
    store(target.data + offset_of(first, target.strides), rotated, mask)


@kernel
def rotate_heads(
    pid: Scalar,
    length: Scalar,
    query_blocks: Scalar,
    blocks: Scalar,
    token_sizes: Tuple,
    positions: _View,
    cosines: _View,
    sines: _View,
    query: _Heads,
    key: _Heads,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes a block of one token's heads, and reads each element once. Absent positions or keys are `()`."""
    block, number = unravel(program_id(pid, WIDE), (blocks,))
    token = unravel(number, token_sizes)
    if len(positions) > 0:
        position = tl.load(positions.data + offset_of(token, positions.strides)) + tl.zeros_like(number)
    else:
        position = token[0]
    pair, head = tl.arange(0, BLOCK)[None, :].to(block.dtype), tl.arange(0, HEADS)[:, None]
    pair = tl.broadcast_to(pair, (HEADS, BLOCK))  # Each thread loads its own angles, and waits for no other.
    cos, sin = _angles(cosines, position, pair, length, PAIRS), _angles(sines, position, pair, length, PAIRS)
    if block < query_blocks:
        _rotate(query, token, block * HEADS + head, cos, sin, PAIRS, INTERLEAVED)
    elif len(key) > 0:
        _rotate(key, token, (block - query_blocks) * HEADS + head, cos, sin, PAIRS, INTERLEAVED)


def _view(x: Tensor) -> _View:
    return _View(x, stride_arguments(x.strides[::-1], VECTOR_BYTES // x.dtype.itemsize))


def rotate(
    plan: Builder,
    targets: Sequence[Tensor],
    sources: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
) -> None:
    """One or two tensors of (..., heads, width). Without `positions`, a token's is its last coordinate."""
    (length, pairs), tokens = cos.shape, sources[0].shape[:-2]
    if not pairs:
        return
    block = power_of_two(pairs)
    require(2 * block <= plan.device.max_block, "heads too wide")
    heads = max(min(plan.device.block(WARPS, PER_THREAD), plan.device.max_block // 2) // block, 1)
    blocks = [ceil_div(x.shape[-2], heads) for x in sources]
    query, *key = (_Heads(x.shape[-2], _view(x), _view(target)) for x, target in zip(sources, targets))
    plan.launch(
        rotate_heads,
        math.prod(tokens) * sum(blocks),
        length,
        blocks[0],
        sum(blocks),
        tokens[:0:-1],
        _View(positions, positions.strides[::-1]) if positions else (),
        _view(cos),
        _view(sin),
        query,
        key[0] if key else (),
        warps=WARPS,
        PAIRS=int(pairs),
        BLOCK=block,
        HEADS=heads,
        INTERLEAVED=interleaved,
        WIDE=needs_wide(*targets, *sources, cos, sin, positions or cos),
    )
