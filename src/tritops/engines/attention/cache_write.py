"""Writes tokens to their slots in a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from tritops.engines.attention.operands import Strided
from tritops.engines.language import Function, Scalar, Tuple, divide, kernel, offset_of, program_id, unravel
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constants, integer, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4
PER_THREAD = 16  # Elements of the widest part. With keys and values, a thread then has four vectors in flight.


class Part(NamedTuple):
    """The keys or the values, as a planner has them."""

    entries: Tensor  # By token, head and feature.
    cache: Tensor  # By block, position in it, head and feature. The features may take two dimensions.
    scale: Tensor | None  # One for all heads, or one for each, if the entries are encoded.


class Copy(NamedTuple):
    """A `Part` as the kernel gets it."""

    width: Scalar
    packing: Tuple  # The size of the inner dimension of features, if the cache has two.
    entries: Strided
    cache: Strided  # Its features' strides come last, innermost first.
    scale: Strided | Tuple


class Sizes(NamedTuple):
    rows: Scalar  # One for each head of each token.
    heads: Scalar
    block_size: Scalar
    slots: Scalar


@kernel
def write_slots(
    pid: Scalar,
    sizes: Sizes,
    slot_mapping: Strided,
    copies: Tuple,
    widths: Tuple,
    ENCODE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program copies a tile of rows of every part, each read once. A slot that the cache lacks is padding."""
    row = program_id(pid, WIDE) * ROWS + tl.arange(0, ROWS)
    head, token = unravel(row, (sizes.heads,))
    exists = row < sizes.rows
    slot = tl.load(slot_mapping.data + offset_of((token,), slot_mapping.strides), exists, other=-1)[:, None]
    tiles: Tuple = ()
    for k in tl.static_range(len(copies)):  # These loads do not wait for the slots.
        feature = tl.arange(0, widths[k])[None, :].to(row.dtype)
        sources = copies[k].entries.data + offset_of(
            (token[:, None], head[:, None], feature), copies[k].entries.strides
        )
        tiles = tiles + (tl.load(sources, exists[:, None] & (feature < copies[k].width), other=0),)
    has_slot = (slot >= 0) & (slot < sizes.slots)
    position, block = unravel(slot.to(row.dtype), (sizes.block_size,))
    for k in tl.static_range(len(copies)):
        feature, tile = tl.arange(0, widths[k])[None, :].to(row.dtype), tiles[k]
        if ENCODE is not None:
            scale = tl.load(copies[k].scale.data + offset_of((head,), copies[k].scale.strides))
            tile = ENCODE(divide(tile.to(tl.float32), scale[:, None])).to(tl.uint8)
        place = (block, position, head[:, None]) + unravel(feature, copies[k].packing)
        targets = copies[k].cache.data + offset_of(place, copies[k].cache.strides)
        tl.store(targets, tile, has_slot & (feature < copies[k].width))


def _copy(part: Part, is_small: bool) -> Copy:
    """Small calls get no hints, so that they share few kernels."""
    entries, cache, scale = part
    vector = 1 if is_small else VECTOR_BYTES // cache.dtype.itemsize

    def strided(x: Tensor, inner: int) -> Strided:
        return Strided(pointer(x, 1), x.strides) if is_small else Strided(x, stride_arguments(x.strides, vector, inner))

    return Copy(
        width=integer(entries.shape[2], vector),
        packing=[integer(size, vector) for size in cache.shape[4:]],
        entries=strided(entries, 2),
        cache=strided(cache.permute([0, 1, 2, *range(cache.ndim - 1, 2, -1)]), 3),
        scale=Strided(pointer(scale, 1), scale.broadcast_strides(entries.shape[1:2])) if scale else (),
    )


def apply(plan: Builder, parts: Sequence[Part], slot_mapping: Tensor, encode: Function | None) -> None:
    """`encode` gives the byte that stands for an entry, once that has been divided by its scale."""
    blocks, block_size, heads = parts[0].cache.shape[:3]
    rows, widths = slot_mapping.shape[0] * heads, [int(power_of_two(part.entries.shape[2])) for part in parts]
    require(max(widths) <= plan.device.max_block, "the heads are too wide")
    tile_rows = max(plan.device.block(WARPS, PER_THREAD) // max(widths), 1)
    plan.launch(
        write_slots,
        ceil_div(rows, tile_rows) if blocks * block_size else 0,
        Sizes(rows, heads, block_size, blocks * block_size),
        Strided(pointer(slot_mapping, 1), slot_mapping.strides),
        [_copy(part, is_small=rows * max(widths) <= SMALL // 4) for part in parts],
        constants(*widths),
        warps=WARPS,
        ENCODE=encode,
        ROWS=tile_rows,
        WIDE=needs_wide(slot_mapping, *(x for part in parts for x in part if x)),
    )
    plan.bump(part.cache for part in parts)
