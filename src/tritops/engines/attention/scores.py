"""A tile of scores with its masks and its dropout, which the forward and the backward must compute alike."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.attention.operands import Strided
from tritops.engines.language import INFINITY, Mask, Scalar, Tile, Tuple, multiply, offset_of

LOG2_E = tl.constexpr(math.log2(math.e))


class Options(NamedTuple):
    TF32: tl.constexpr
    CAUSAL: tl.constexpr
    ADDITIVE_MASK: tl.constexpr  # There is a mask of floats. A mask of bools selects instead.
    CUDNN_STATISTICS: tl.constexpr  # The forward saves what cuDNN's does, and the backward expects that.


class Dropout(NamedTuple):
    """A call without dropout has an empty tuple in place of this."""

    keep_probability: Scalar
    state: Tuple = ()  # The forward's `philox.State`. The backward reads the seeds that the forward saved.


class Lengths(NamedTuple):
    queries: Scalar
    keys: Scalar


class ScoreIndex(NamedTuple):
    """Where a tile lies among all the scores. `query` and `key` broadcast to the tile's shape."""

    batch: Scalar
    head: Scalar
    query: Tile
    key: Tile


@triton.jit
def masked_scores(
    rows: Tile,
    columns: Tile,
    at: ScoreIndex,
    lengths: Lengths,
    mask: Strided,
    scale: Scalar,
    options: Options,
    BOUNDARY: tl.constexpr,
) -> Tile:
    """`scale * rows @ columns'`, for queries and keys in either order, with minus infinity where a key is hidden.

    Only a BOUNDARY tile crosses the causal diagonal or the end of the keys. A call without a mask has `()` for `mask`.

    The scores are multiplied by log2(e), ready for `exp2`, unless a mask is added. Such masks often hold the lowest
    float, which would overflow, so there `to_base_2` multiplies after the maximum has been subtracted.
    """
    scores = multiply(rows, tl.trans(columns), tl.zeros((rows.shape[0], columns.shape[0]), tl.float32), options.TF32)
    scores *= scale if options.ADDITIVE_MASK else scale * LOG2_E
    if len(mask) > 0:
        addresses = mask.data + offset_of(at, mask.strides)
        mask_tile = tl.load(addresses, (at.query < lengths.queries) & (at.key < lengths.keys), other=0)
        scores = scores + mask_tile.to(tl.float32) if options.ADDITIVE_MASK else tl.where(mask_tile, scores, -INFINITY)
    if BOUNDARY:
        visible_keys = tl.minimum(at.query + 1, lengths.keys) if options.CAUSAL else lengths.keys
        scores = tl.where(at.key < visible_keys, scores, -INFINITY)
    return scores


@triton.jit
def to_base_2(difference: Tile, options: Options) -> Tile:
    """A difference of `masked_scores`, as an argument for `exp2`."""
    return difference * LOG2_E if options.ADDITIVE_MASK else difference


@triton.jit
def dropout_mask(seed: Tile, key: Tile, keep_probability: Scalar) -> Mask:
    """True where a weight is kept. It hashes the query's seed and the key's position, so no tiling can change it."""
    bits = seed ^ (key.to(tl.uint32) * 0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits >> 8 < (keep_probability * 2**24).to(tl.uint32)
