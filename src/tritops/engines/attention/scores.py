"""A tile of scores with its masks and its dropout, which the forward and the backward must compute alike."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.attention.operands import Strided
from tritops.engines.language import INFINITY, Mask, Scalar, Tile, Tuple, dot, offset_of

LOG2_E = tl.constexpr(math.log2(math.e))
HIDING = tl.constexpr(-65504.0)  # A mask hides a key with this or less. It is the lowest fp16.


class Options(NamedTuple):
    TF32: tl.constexpr
    CAUSAL: tl.constexpr
    BASE_E: tl.constexpr  # The scores may be as low as the lowest float: there are modifiers, or a mask of floats.
    CUDNN_STATISTICS: tl.constexpr  # The forward saves what cuDNN's does, and the backward expects that.
    CAPPED: tl.constexpr


class Modifiers(NamedTuple):
    """What a model's own attention has beyond PyTorch's, which has an empty tuple in place of this.

    A tensor that the call does not have is an empty tuple too.
    """

    softcap: Scalar
    keys_before: Scalar  # A query sees so many keys before its own position,
    keys_after: Scalar  # and so many after it.
    mask_value: Scalar  # The score where a mask of bools is false.
    sinks: Strided
    bias: Strided
    cells: Strided  # The survey of the mask.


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


class Derivatives(NamedTuple):
    """What the gradient of a tile of scores passes through. A field that the call does not have is an empty tuple."""

    kept: Tuple  # With a mask of bools: one tile, true where that has not replaced the score.
    slope: Tile  # That of the soft cap.


@triton.jit
def _load(tensor: Strided, at: ScoreIndex, lengths: Lengths) -> Tile:
    addresses = tensor.data + offset_of(at, tensor.strides)
    return tl.load(addresses, (at.query < lengths.queries) & (at.key < lengths.keys), other=0)


@triton.jit
def _tanh(x: Tile, PRECISE: tl.constexpr) -> Tile:
    """The short form takes a quarter of the instructions. Its error of 1e-7 is absolute, which suits half precision."""
    return libdevice.tanh(x) if PRECISE else 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)


@triton.jit
def _add(scores: Tile, term: Tile) -> Tile:
    """The lowest float absorbs a score in its own dtype, which for fp16 takes a rounding."""
    total = scores + term.to(tl.float32)
    if term.dtype == tl.float16:
        total = tl.where(term <= HIDING, total.to(tl.float16).to(tl.float32), total)
    return total


@triton.jit
def _modified(
    scaled: Tile,
    at: ScoreIndex,
    lengths: Lengths,
    mask: Strided,
    modifiers: Modifiers,
    options: Options,
    PRECISE: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> Tuple:
    scores, slope = scaled, ()
    kept: Tuple = ()
    if options.CAPPED:
        share = _tanh(scores * (1 / modifiers.softcap), PRECISE)
        scores, slope = share * modifiers.softcap, 1 - share * share
    if len(modifiers.bias) > 0:
        scores = _add(scores, _load(modifiers.bias, at, lengths))
    if len(mask) > 0 and (BOUNDARY or len(modifiers.cells) == 0):
        mask_tile = _load(mask, at, lengths)
        if mask_tile.dtype.is_floating():
            scores = _add(scores, mask_tile)
        else:
            scores, kept = tl.where(mask_tile, scores, modifiers.mask_value), (mask_tile,)
    if BOUNDARY:
        end = tl.minimum(at.query + modifiers.keys_after + 1, lengths.keys)
        scores = tl.where((at.key >= at.query - modifiers.keys_before) & (at.key < end), scores, -INFINITY)
    return scores, Derivatives(kept, slope)


@triton.jit
def masked_scores(
    rows: Tile,
    columns: Tile,
    at: ScoreIndex,
    lengths: Lengths,
    mask: Strided,
    scale: Scalar,
    modifiers: Modifiers,
    options: Options,
    BOUNDARY: tl.constexpr,
) -> Tuple:
    """`scale * rows @ columns'`, for queries and keys in either order, after its masks, and its `Derivatives`.

    Only a BOUNDARY tile crosses the causal diagonal, an edge of the window or the end of the keys, or meets a surveyed
    mask. A call without a mask has `()` for `mask`.

    The scores are multiplied by log2(e), ready for `exp2`, unless they are in BASE_E. Added masks often hold the lowest
    float, which would overflow, so there `to_base_2` multiplies after the maximum has been subtracted.
    """
    scores = dot(rows, tl.trans(columns), tl.zeros((rows.shape[0], columns.shape[0]), tl.float32), options.TF32)
    scores *= scale if options.BASE_E else scale * LOG2_E
    if len(modifiers) > 0:
        PRECISE: tl.constexpr = rows.dtype == tl.float32
        scores, derivatives = _modified(scores, at, lengths, mask, modifiers, options, PRECISE, BOUNDARY)
    else:
        derivatives = Derivatives((), ())
        if len(mask) > 0:
            mask_tile = _load(mask, at, lengths)
            scores = scores + mask_tile.to(tl.float32) if options.BASE_E else tl.where(mask_tile, scores, -INFINITY)
        if BOUNDARY:
            visible_keys = tl.minimum(at.query + 1, lengths.keys) if options.CAUSAL else lengths.keys
            scores = tl.where(at.key < visible_keys, scores, -INFINITY)
    return scores, derivatives


@triton.jit
def to_base_2(difference: Tile, options: Options) -> Tile:
    """A difference of `masked_scores`, as an argument for `exp2`."""
    return difference * LOG2_E if options.BASE_E else difference


@triton.jit
def dropout_mask(seed: Tile, key: Tile, keep_probability: Scalar) -> Mask:
    """True where a weight is kept. It hashes the query's seed and the key's position, so no tiling can change it."""
    bits = seed ^ (key.to(tl.uint32) * 0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits >> 8 < (keep_probability * 2**24).to(tl.uint32)
