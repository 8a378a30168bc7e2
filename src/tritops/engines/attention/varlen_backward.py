"""The backward kernels of attention over packed sequences. `flash_backward` has the derivation.

The log-sum-exp's own gradient adds `P * dLSE` to dS, which is the same as subtracting it from delta.
"""

from __future__ import annotations

import triton.language as tl

from tritops.engines.attention.flash_backward import DELTA_PLANE, softmax_backward, through_cap
from tritops.engines.attention.operands import Operand, Strided, store_tile
from tritops.engines.attention.schedule import TileSizes
from tritops.engines.attention.scores import Lengths, Modifiers, Options, ScoreIndex
from tritops.engines.attention.sequences import (
    Batch,
    block_spans,
    counterpart,
    load_at,
    locate_tile,
    place_in,
    visible_spans,
)
from tritops.engines.attention.spans import block_at, ring_bounds
from tritops.engines.attention.statistics import QueryIndex, load_plane, load_statistics, plane_addresses
from tritops.engines.attention.varlen_rows import (
    Grid,
    biased_scores,
    keys_in_sight,
    longest_first,
    rows_from,
    slopes_of,
)
from tritops.engines.language import INFINITY, Scalar, dot, flushing, kernel, program_id, unravel


@flushing
@kernel
def packed_query_gradient(
    pid: Scalar,
    scale: Scalar,
    grad_q: Operand,
    result: Operand,
    grad_lse: Strided,
    grad_result: Operand,
    deltas: Strided,
    lse: Strided,
    q: Operand,
    k: Operand,
    v: Operand,
    batch: Batch,
    slopes: Strided,
    modifiers: Modifiers,
    grid: Grid,
    tile: TileSizes,
    options: Options,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a tile of rows, as in the forward, and also stores their deltas for `packed_key_gradients`."""
    kv_head, turn = unravel(program_id(pid, WIDE), (grid.kv_heads,))
    own, first_row, has_rows = locate_tile(longest_first(turn, grid.tiles), batch.queries, grid.group_size, tile.HELD)
    if has_rows:
        context = counterpart(batch.keys, own)
        lengths = Lengths(own.length, context.length)
        rows = rows_from(first_row, kv_head, grid, lengths, tile.HELD)
        held, head = place_in(q, own, (), rows.query, rows.exists), rows.head[:, None]
        queries, slope = load_at(q, held, head, tile.KEY_WIDTH), slopes_of(slopes, own, head)
        grads = load_at(grad_result, held, head, tile.VALUE_WIDTH)
        query_index = QueryIndex(own.start, rows.head, rows.query, own.length)
        delta = tl.sum(grads.to(tl.float32) * load_at(result, held, head, tile.VALUE_WIDTH).to(tl.float32), 1)
        if len(grad_lse) > 0:
            delta -= tl.load(plane_addresses(grad_lse, DELTA_PLANE, query_index), rows.exists, other=0)
        tl.store(plane_addresses(deltas, DELTA_PLANE, query_index), delta, rows.exists)
        statistics = load_statistics(lse, query_index, (), options, KEY_AXIS=1)
        grad_queries = tl.zeros((tile.HELD, tile.KEY_WIDTH), tl.float32)
        clear, seen = keys_in_sight(first_row, grid, lengths, modifiers, tile.HELD)
        spans = block_spans(clear, seen, tile.STREAMED)
        bounds = ring_bounds(spans)
        for BOUNDARY in tl.static_range(2):
            for step in range(bounds[BOUNDARY], bounds[BOUNDARY + 1]):
                key = block_at(step, spans, BOUNDARY) * tile.STREAMED + tl.arange(0, tile.STREAMED)
                place = place_in(k, context, (), key, (key >= seen.start) & (key < seen.stop) if BOUNDARY else True)
                keys = load_at(k, place, kv_head, tile.KEY_WIDTH)
                at = ScoreIndex(own.index, head, rows.position[:, None], key[None, :])
                scores, derivatives = biased_scores(
                    queries, keys, at, lengths, scale, slope, modifiers, options, BOUNDARY
                )
                values = load_at(v, place, kv_head, tile.VALUE_WIDTH)
                grad_weights = dot(grads, tl.trans(values), tl.zeros_like(scores), options.TF32)
                _, grad_scores = softmax_backward(scores, grad_weights, delta[:, None], statistics, at.key, (), options)
                grad_scores = through_cap(grad_scores, derivatives, options)
                grad_queries = dot(grad_scores.to(keys.dtype), keys, grad_queries, options.TF32)
        store_tile(grad_q, held.batch, head, held.position, grad_queries * scale)


@flushing
@kernel
def packed_key_gradients(
    pid: Scalar,
    scale: Scalar,
    grad_k: Operand,
    grad_v: Operand,
    grad_result: Operand,
    deltas: Strided,
    lse: Strided,
    q: Operand,
    k: Operand,
    v: Operand,
    batch: Batch,
    slopes: Strided,
    modifiers: Modifiers,
    grid: Grid,
    tile: TileSizes,
    options: Options,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a tile of keys and values, and streams past it the queries of every head that shares them.

    So no two programs add to one sum. Tiles of scores are transposed: a row is a key.
    """
    kv_head, turn = unravel(program_id(pid, WIDE), (grid.kv_heads,))
    own, first_key, has_keys = locate_tile(turn, batch.keys, 1, tile.HELD)
    if has_keys:
        readers = counterpart(batch.queries, own)
        lengths, lead = Lengths(readers.length, own.length), own.length - readers.length
        key = first_key + tl.arange(0, tile.HELD)
        # Keys that every window leaves out may hold anything.
        is_seen = (key < own.length) & (key >= lead - modifiers.keys_before)
        source = place_in(k, own, (), key, is_seen)
        keys, values = load_at(k, source, kv_head, tile.KEY_WIDTH), load_at(v, source, kv_head, tile.VALUE_WIDTH)
        grad_keys = tl.zeros((tile.HELD, tile.KEY_WIDTH), tl.float32)
        grad_values = tl.zeros((tile.HELD, tile.VALUE_WIDTH), tl.float32)
        first, last = first_key - lead, tl.minimum(first_key + tile.HELD, own.length) - 1 - lead
        clear, seen = visible_spans(first, last, modifiers.keys_after, modifiers.keys_before, readers.length)
        spans = block_spans(clear, seen, tile.STREAMED)
        bounds = ring_bounds(spans)
        for BOUNDARY in tl.static_range(2):
            # A step takes one block of queries from one head of the group.
            for step in range(bounds[BOUNDARY] * grid.group_size, bounds[BOUNDARY + 1] * grid.group_size):
                head = kv_head * grid.group_size + step % grid.group_size
                query = block_at(step // grid.group_size, spans, BOUNDARY) * tile.STREAMED + tl.arange(0, tile.STREAMED)
                place = place_in(q, readers, (), query, query < readers.length if BOUNDARY else True)
                queries, slope = load_at(q, place, head, tile.KEY_WIDTH), slopes_of(slopes, own, head)
                at = ScoreIndex(own.index, head, (query + lead)[None, :], key[:, None])
                scores, derivatives = biased_scores(
                    keys, queries, at, lengths, scale, slope, modifiers, options, BOUNDARY
                )
                if BOUNDARY:
                    scores = tl.where(query[None, :] < readers.length, scores, -INFINITY)
                grads = load_at(grad_result, place, head, tile.VALUE_WIDTH)
                grad_weights = dot(values, tl.trans(grads), tl.zeros_like(scores), options.TF32)
                query_index = QueryIndex(readers.start, head, query.to(head.dtype), readers.length)
                delta = load_plane(deltas, DELTA_PLANE, query_index, KEY_AXIS=0)
                statistics = load_statistics(lse, query_index, (), options, KEY_AXIS=0)
                weights, grad_scores = softmax_backward(scores, grad_weights, delta, statistics, at.key, (), options)
                grad_values = dot(weights.to(grads.dtype), grads, grad_values, options.TF32)
                grad_scores = through_cap(grad_scores, derivatives, options)
                grad_keys = dot(grad_scores.to(queries.dtype), queries, grad_keys, options.TF32)
        target = place_in(k, own, (), key, key < own.length)
        store_tile(grad_k, target.batch, kv_head, target.position, grad_keys * scale)
        store_tile(grad_v, target.batch, kv_head, target.position, grad_values)
