"""The forward kernels of attention over packed sequences and paged caches."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.attention.online_softmax import Partials, Softmax, absorb, merge
from tritops.engines.attention.operands import Operand, Strided, store_tile
from tritops.engines.attention.schedule import TileSizes
from tritops.engines.attention.scores import LOG2_E, Lengths, Modifiers, Options, ScoreIndex
from tritops.engines.attention.sequences import Batch, block_spans, keys_of, load_at, load_for, locate_tile, place_in
from tritops.engines.attention.spans import Span, block_at, overlap, ring_bounds
from tritops.engines.attention.statistics import LN_2
from tritops.engines.attention.varlen_rows import (
    Grid,
    biased_scores,
    keys_in_sight,
    longest_first,
    rows_from,
    slopes_of,
)
from tritops.engines.language import (
    INFINITY,
    Scalar,
    Tile,
    dot,
    flushing,
    kernel,
    offset_of,
    program_id,
    store,
    unravel,
)


class Descales(NamedTuple):
    """What keys and values of fp8 are multiplied by, for each sequence and head. Either may be an empty tuple."""

    k: Strided
    v: Strided


class Form(NamedTuple):
    LATENT: tl.constexpr  # The scores have a second term, the product of `q_v` and the values.
    E5M2: tl.constexpr  # The format of keys and values that are bytes. The other is E4M3.
    CLEAR_LOOP: tl.constexpr  # Wholly visible tiles get a loop of their own, without the boundary's checks.


@triton.jit
def _decoded(x: Tile, dtype: tl.constexpr, E5M2: tl.constexpr) -> Tile:
    """Bytes of fp8 as `dtype`. Their bits are moved into an fp16, so any device can."""
    if x.dtype != tl.uint8:
        decoded = x
    elif E5M2:
        decoded = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(dtype)
    else:
        bits = x.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256  # The biases differ by 8.
        decoded = tl.where(bits & 0x7F == 0x7F, float("nan"), half).to(dtype)
    return decoded


@triton.jit
def _share(blocks: Span, split: Scalar, splits: Scalar) -> Span:
    each = tl.cdiv(tl.maximum(blocks.stop - blocks.start, 0), splits)
    start = blocks.start + split.to(tl.int32) * each
    return Span(start, tl.minimum(start + each, blocks.stop))


@triton.jit
def _inverse_total(softmax: Softmax) -> Tile:
    """A query that sees no key gives zeros."""
    return 1 / tl.where(softmax.total == 0, 1, softmax.total)


@triton.jit
def _log_sum_exp(softmax: Softmax, BASE_E: tl.constexpr) -> Tile:
    return tl.log2(softmax.total) * LN_2 + (softmax.maximum if BASE_E else softmax.maximum * LN_2)


@flushing
@kernel
def attend_sequences(
    pid: Scalar,
    scale: Scalar,
    result: Operand,
    lse: Strided,
    partials: Partials,
    q_v: Operand,
    descales: Descales,
    q: Operand,
    k: Operand,
    v: Operand,
    batch: Batch,
    slopes: Strided,
    modifiers: Modifiers,
    grid: Grid,
    tile: TileSizes,
    options: Options,
    form: Form,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a tile of rows, and streams past it one split of the keys and values that they can see.

    So a decoded token reads each of those once, and a prompt once for each of its tiles. No other position is read.
    Adjacent programs take adjacent heads, which lie side by side in most caches.
    """
    kv_head, split, turn = unravel(program_id(pid, WIDE), (grid.kv_heads, grid.splits))
    own, first_row, has_rows = locate_tile(longest_first(turn, grid.tiles), batch.queries, grid.group_size, tile.HELD)
    if has_rows:
        context = keys_of(batch, own)
        lengths = Lengths(own.length, context.length)
        rows = rows_from(first_row, kv_head, grid, lengths, tile.HELD)
        held, head = place_in(q, own, (), rows.query, rows.exists), rows.head[:, None]
        queries, slope = load_at(q, held, head, tile.KEY_WIDTH), slopes_of(slopes, own, head)
        key_scale, value_scale = scale, 1.0
        if len(descales.k) > 0:
            key_scale = scale * load_for(descales.k, own, (kv_head,))
        if len(descales.v) > 0:
            value_scale = load_for(descales.v, own, (kv_head,))
        if form.LATENT:
            latent_queries = load_at(q_v, held, head, tile.VALUE_WIDTH)
            latent_scale = value_scale * (scale if options.BASE_E else scale * LOG2_E)
        maximum, total = tl.full((tile.HELD,), -INFINITY, tl.float32), tl.zeros((tile.HELD,), tl.float32)
        if len(modifiers.sinks) > 0:  # A sink is the first split's first score, of a key whose value is zero.
            sink = tl.load(modifiers.sinks.data + offset_of((rows.head,), modifiers.sinks.strides))
            maximum, total = tl.where(split == 0, sink.to(tl.float32), maximum), tl.where(split == 0, 1, total)
        softmax = Softmax(maximum, total, tl.zeros((tile.HELD, tile.VALUE_WIDTH), tl.float32))

        clear, seen = keys_in_sight(first_row, grid, lengths, modifiers, tile.HELD)
        clear_blocks, blocks = block_spans(clear, seen, tile.STREAMED)
        share = _share(blocks, split, grid.splits)
        spans = (overlap(clear_blocks, share), share) if form.CLEAR_LOOP else (share,)
        bounds = ring_bounds(spans)
        for RING in tl.static_range(len(spans)):
            for step in range(bounds[RING], bounds[RING + 1]):
                key = block_at(step, spans, RING) * tile.STREAMED + tl.arange(0, tile.STREAMED)
                wanted = (key >= seen.start) & (key < seen.stop) if RING == len(spans) - 1 else True
                place = place_in(k, context, batch.pages, key, wanted)
                keys = _decoded(load_at(k, place, kv_head, tile.KEY_WIDTH), queries.dtype, form.E5M2)
                at = ScoreIndex(own.index, head, rows.position[:, None], key[None, :])
                scores, _derivatives = biased_scores(
                    queries, keys, at, lengths, key_scale, slope, modifiers, options, RING == len(spans) - 1
                )
                values = _decoded(load_at(v, place, kv_head, tile.VALUE_WIDTH), queries.dtype, form.E5M2)
                if form.LATENT:
                    scores += dot(latent_queries, tl.trans(values), tl.zeros_like(scores), options.TF32) * latent_scale
                softmax = absorb(softmax, scores, values, options)

        token = own.start + rows.query
        if len(partials) == 0:
            factor = _inverse_total(softmax) * value_scale
            store_tile(result, held.batch, head, held.position, softmax.sums * factor[:, None])
            log_sum = _log_sum_exp(softmax, options.BASE_E)
            tl.store(lse.data + offset_of((rows.head, token), lse.strides), log_sum, rows.exists)
        else:
            index = (token * grid.kv_heads * grid.group_size + rows.head) * grid.splits + split
            sums = partials.sums + index[:, None] * tile.VALUE_WIDTH + tl.arange(0, tile.VALUE_WIDTH)[None, :]
            tl.store(partials.maxima + index, softmax.maximum, rows.exists)
            tl.store(partials.totals + index, softmax.total, rows.exists)
            tl.store(sums, softmax.sums * value_scale, rows.exists[:, None])


@flushing
@kernel
def merge_sequences(
    pid: Scalar,
    heads: Scalar,
    splits: Scalar,
    width: Scalar,
    result: Strided,
    lse: Strided,
    partials: Partials,
    SPLITS: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    BASE_E: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program reads some features of all the splits of one row once, and sums them in a fixed order."""
    part, head, token = unravel(program_id(pid, WIDE), (WIDTH // FEATURES, heads))
    split, feature = tl.arange(0, SPLITS), part * FEATURES + tl.arange(0, FEATURES)
    index, exists = (token * heads + head) * splits + split, split < splits
    maxima = tl.load(partials.maxima + index, exists, other=-INFINITY)
    totals = tl.load(partials.totals + index, exists, other=0)
    sums = tl.load(partials.sums + index[:, None] * WIDTH + feature[None, :], exists[:, None], other=0)
    merged = merge(Softmax(maxima, totals, sums), BASE_E)
    addresses = result.data + offset_of((token, head, feature), result.strides)
    store(addresses, merged.sums * _inverse_total(merged), feature < width)
    tl.store(lse.data + offset_of((head, token), lse.strides), _log_sum_exp(merged, BASE_E), part == 0)
