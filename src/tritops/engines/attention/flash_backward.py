"""The backward kernels of flash attention, which recompute the weights from the saved statistics.

With weights P = softmax(S), scores S = scale * Q K' + mask and result O = P V:

    dP = dO V'      delta = rowsum(P * dP) = rowsum(dO * O)      dS = P * (dP - delta)
    dV = P' dO      dQ = scale * dS K                            dK = scale * dS' Q

A bias or an added mask has the gradient dS, and a soft cap multiplies dS by its slope on the way to dQ and dK.

dQ sums over keys, and dK and dV over queries. Each kind of sum has a kernel, so that neither needs atomics.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritops.engines.attention.operands import Operand, Strided, load_tile, store_tile
from tritops.engines.attention.schedule import Grid, TileSizes, locate_block, locate_queries
from tritops.engines.attention.scores import (
    Derivatives,
    Dropout,
    Lengths,
    Modifiers,
    Options,
    ScoreIndex,
    dropout_mask,
    masked_scores,
    to_base_2,
)
from tritops.engines.attention.spans import block_at, find_spans, ring_bounds, widened_for_keys, widened_for_queries
from tritops.engines.attention.statistics import QueryIndex, Statistics, load_plane, load_statistics, plane_addresses
from tritops.engines.language import Scalar, Tile, Tuple, dot, flushing, kernel, offset_of, program_id, store

DELTA_PLANE = tl.constexpr(0)  # `deltas` is laid out as the statistics are, with this one plane.


@triton.jit
def softmax_backward(
    scores: Tile, grad_weights: Tile, delta: Tile, statistics: Statistics, key: Tile, dropout: Dropout, options: Options
) -> Tuple:
    """The weights after dropout, and the gradient of the scores. `grad_weights` is the gradient of those weights."""
    if options.BASE_E:
        scores = to_base_2(scores - statistics.maximum, options)
    weights = tl.exp2(scores - statistics.log_sum)
    kept_weights = weights
    if len(dropout) > 0:
        kept = dropout_mask(statistics.dropout_seed.to(tl.uint32, bitcast=True), key, dropout.keep_probability)
        factor = tl.where(kept, 1 / dropout.keep_probability, 0)
        kept_weights, grad_weights = weights * factor, grad_weights * factor
    return kept_weights, weights * (grad_weights - delta)


@triton.jit
def _through_mask(grad_scores: Tile, derivatives: Derivatives) -> Tile:
    return tl.where(derivatives.kept[0], grad_scores, 0) if len(derivatives.kept) > 0 else grad_scores


@triton.jit
def through_cap(grad_scores: Tile, derivatives: Derivatives, options: Options) -> Tile:
    return grad_scores * derivatives.slope if options.CAPPED else grad_scores


@flushing
@kernel
def query_gradient(
    pid: Scalar,
    grad_q: Operand,
    grad_result: Operand,
    result: Operand,
    grad_bias: Strided,
    deltas: Strided,
    saved: Strided,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Strided,
    scale: Scalar,
    dropout: Dropout,
    modifiers: Modifiers,
    grid: Grid,
    tile: TileSizes,
    options: Options,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a tile of queries, as in `attend`, so keys and values are read once for each such tile.

    It also stores each query's delta, for `key_gradients`, and the gradient of the scores unless `grad_bias` is `()`.
    """
    lengths = Lengths(q.extent.length, k.extent.length)
    batch, head, query, bounds, spans = locate_queries(program_id(pid, WIDE), grid, lengths, modifiers, tile, options)
    query_index = QueryIndex(batch, head, query, lengths.queries)
    queries = load_tile(q, batch, head, query, tile.KEY_WIDTH)
    grads = load_tile(grad_result, batch, head, query, tile.VALUE_WIDTH)
    delta = tl.sum(grads.to(tl.float32) * load_tile(result, batch, head, query, tile.VALUE_WIDTH).to(tl.float32), 1)
    tl.store(plane_addresses(deltas, DELTA_PLANE, query_index), delta, query < lengths.queries)
    statistics = load_statistics(saved, query_index, dropout, options, KEY_AXIS=1)
    grad_queries = tl.zeros((tile.HELD, tile.KEY_WIDTH), tl.float32)
    if len(bounds) > 3:  # The mask was surveyed.
        spans = widened_for_queries(spans, statistics.maximum)
        bounds = ring_bounds(spans)
    for BOUNDARY in tl.static_range(2):
        for step in range(bounds[BOUNDARY], bounds[BOUNDARY + 1]):
            key = (block_at(step, spans, BOUNDARY) * tile.STREAMED + tl.arange(0, tile.STREAMED)).to(query.dtype)
            keys = load_tile(k, batch, head // grid.group_size, key, tile.KEY_WIDTH)
            at = ScoreIndex(batch, head, query[:, None], key[None, :])
            scores, derivatives = masked_scores(queries, keys, at, lengths, mask, scale, modifiers, options, BOUNDARY)
            values = load_tile(v, batch, head // grid.group_size, key, tile.VALUE_WIDTH)
            grad_weights = dot(grads, tl.trans(values), tl.zeros_like(scores), options.TF32)
            _, grad_scores = softmax_backward(
                scores, grad_weights, delta[:, None], statistics, at.key, dropout, options
            )
            grad_scores = _through_mask(grad_scores, derivatives)
            if len(grad_bias) > 0:
                addresses = grad_bias.data + offset_of(at, grad_bias.strides)
                store(addresses, grad_scores, (at.query < lengths.queries) & (at.key < lengths.keys))
            grad_scores = through_cap(grad_scores, derivatives, options)
            grad_queries = dot(grad_scores.to(keys.dtype), keys, grad_queries, options.TF32)
    store_tile(grad_q, batch, head, query, grad_queries * scale)


@triton.jit
def _query_bounds(key_block: Scalar, query_blocks: Scalar, tile: TileSizes, options: Options) -> Tuple:
    """Bounds as `locate_queries` gives, on the blocks of queries that see a block of keys, counted from the last.

    Only a causal mask makes boundary tiles here. Keys past the end are never stored, and queries past the end load a
    gradient of zero.
    """
    start = tl.zeros_like(query_blocks)
    if options.CAUSAL:
        first_key = (key_block * tile.HELD).to(tl.int32)
        past_diagonal = tl.maximum(query_blocks - tl.cdiv(first_key + tile.HELD, tile.STREAMED), 0)
        bounds: Tuple = start, past_diagonal, query_blocks - first_key // tile.STREAMED
    else:
        bounds = start, query_blocks
    return bounds


@flushing
@kernel
def key_gradients(
    pid: Scalar,
    grad_k: Operand,
    grad_v: Operand,
    grad_result: Operand,
    deltas: Strided,
    saved: Strided,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Strided,
    scale: Scalar,
    dropout: Dropout,
    modifiers: Modifiers,
    grid: Grid,
    tile: TileSizes,
    options: Options,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a tile of keys and values, and streams past it the queries of every head that shares them.

    So no two programs add to one sum, and queries are read once for each tile of keys. Without modifiers all programs
    start from the last query, and so find in the L2 cache what their neighbours have read.

    Tiles of scores are transposed: a row is a key.
    """
    lengths = Lengths(q.extent.length, k.extent.length)
    batch, kv_head, key_block = locate_block(program_id(pid, WIDE), grid, tl.cdiv(lengths.keys, tile.HELD))
    key = key_block * tile.HELD + tl.arange(0, tile.HELD)
    keys = load_tile(k, batch, kv_head, key, tile.KEY_WIDTH)
    values = load_tile(v, batch, kv_head, key, tile.VALUE_WIDTH)
    grad_keys = tl.zeros((tile.HELD, tile.KEY_WIDTH), tl.float32)
    grad_values = tl.zeros((tile.HELD, tile.VALUE_WIDTH), tl.float32)
    query_blocks = tl.cdiv(lengths.queries, tile.STREAMED)
    if len(modifiers) > 0:
        spans = find_spans(batch, key_block * tile.HELD, lengths, modifiers, tile.HELD, tile.STREAMED, HOLDS_KEYS=True)
        if len(modifiers.cells) > 0:
            first_head = kv_head * grid.group_size
            spans = widened_for_keys(spans, saved, batch, first_head, grid.group_size, lengths.queries, tile.STREAMED)
        bounds = ring_bounds(spans[:2])
    else:
        bounds = _query_bounds(key_block, query_blocks, tile, options)
    for BOUNDARY in tl.static_range(len(bounds) - 1):
        # A step takes one block of queries from one head of the group.
        for step in range(bounds[BOUNDARY] * grid.group_size, bounds[BOUNDARY + 1] * grid.group_size):
            head = kv_head * grid.group_size + step % grid.group_size
            if len(modifiers) > 0:
                query_block = block_at(step // grid.group_size, spans, BOUNDARY)
            else:
                query_block = query_blocks - 1 - step // grid.group_size
            query = (query_block * tile.STREAMED + tl.arange(0, tile.STREAMED)).to(key.dtype)
            queries = load_tile(q, batch, head, query, tile.KEY_WIDTH)
            at = ScoreIndex(batch, head, query[None, :], key[:, None])
            scores, derivatives = masked_scores(keys, queries, at, lengths, mask, scale, modifiers, options, BOUNDARY)
            grads = load_tile(grad_result, batch, head, query, tile.VALUE_WIDTH)
            grad_weights = dot(values, tl.trans(grads), tl.zeros_like(scores), options.TF32)
            query_index = QueryIndex(batch, head, query, lengths.queries)
            delta = load_plane(deltas, DELTA_PLANE, query_index, KEY_AXIS=0)
            statistics = load_statistics(saved, query_index, dropout, options, KEY_AXIS=0)
            weights, grad_scores = softmax_backward(scores, grad_weights, delta, statistics, at.key, dropout, options)
            grad_values = dot(weights.to(grads.dtype), grads, grad_values, options.TF32)
            grad_scores = through_cap(_through_mask(grad_scores, derivatives), derivatives, options)
            grad_keys = dot(grad_scores.to(queries.dtype), queries, grad_keys, options.TF32)
    store_tile(grad_k, batch, kv_head, key, grad_keys * scale)
    store_tile(grad_v, batch, kv_head, key, grad_values)
