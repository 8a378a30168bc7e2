"""Flash attention: softmax(scale * Q K' + mask) V one tile of scores at a time, in memory linear in the sequence.

An operand is a pointer, its strides by batch, head, position and feature, then its length and its width, or None if
that fills the tile. `saved` holds for each query what the backward needs to make its weights again: the base-2
logarithm of their sum, then its largest score if there is a mask to add, then its dropout key if there is dropout.
In place of cuDNN it holds only what cuDNN saves, the natural logarithm of the sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.matmul import LEAST_SIDE
from tritops.engines.language import (
    INFINITY,
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    flushing,
    in_bands,
    kernel,
    multiply,
    offset_of,
    program_id,
    store,
    unravel,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.engines.random.philox import random_bits
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constants, integer, number, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
WAVES = 4  # A band of heads has this many programs for each core: enough to even out, and few for the L2 cache.


@triton.jit
def _locate(operand: Tuple, batch: Scalar, head: Scalar, position: Tile, WIDTH: tl.constexpr) -> Tuple:
    feature = tl.arange(0, WIDTH)[None, :].to(batch.dtype)
    mask = position[:, None] < operand[2][0]
    if operand[2][1] is not None:
        mask = mask & (feature < operand[2][1])
    return operand[0] + offset_of((batch, head, position[:, None], feature), operand[1]), mask


@triton.jit
def _load(operand: Tuple, batch: Scalar, head: Scalar, position: Tile, WIDTH: tl.constexpr) -> Tile:
    at, mask = _locate(operand, batch, head, position, WIDTH)
    return tl.load(at, mask, other=0)


@triton.jit
def _store(operand: Tuple, batch: Scalar, head: Scalar, position: Tile, values: Tile) -> None:
    at, mask = _locate(operand, batch, head, position, values.shape[1])
    store(at, values, mask)


@triton.jit
def _saved(saved: Tuple, part: tl.constexpr, batch: Scalar, head: Scalar, query: Tile) -> Pointer:
    return saved[0] + offset_of((tl.zeros_like(batch) + part, batch, head, query), saved[1])


@triton.jit
def _scores(
    a: Tile, b: Tile, at: Tuple, lengths: Tuple, mask: Tuple, scale: Scalar, how: Tuple, EDGE: tl.constexpr
) -> Tile:
    """Those of `a` with `b`, at a batch, a head, queries and keys. Only an EDGE tile holds keys that a query must not
    see. They are in units of log(2), unless a mask is added: the lowest float, a usual one, would overflow."""
    scores = multiply(a, tl.trans(b), tl.zeros((a.shape[0], b.shape[0]), tl.float32), how[0])
    scores *= scale if how[2] else scale * LOG2_E
    if len(mask) > 0:
        given = tl.load(mask[0] + offset_of(at, mask[1]), (at[2] < lengths[0]) & (at[3] < lengths[1]), other=0)
        scores = scores + given.to(tl.float32) if how[2] else tl.where(given, scores, -INFINITY)
    if EDGE:
        scores = tl.where(at[3] < (tl.minimum(at[2] + 1, lengths[1]) if how[1] else lengths[1]), scores, -INFINITY)
    return scores


@triton.jit
def _in_bits(scores: Tile, how: Tuple) -> Tile:
    return scores * LOG2_E if how[2] else scores


@triton.jit
def _kept(dropout_key: Tile, key: Tile, keep: Scalar) -> Mask:
    """A hash of the query's random key and the key's position, which is the same in whatever tile they meet."""
    bits = dropout_key ^ (key.to(tl.uint32) * 0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits >> 8 < (keep * 2**24).to(tl.uint32)


@triton.jit
def _query_tile(index: Scalar, grid: Tuple, lengths: Tuple, tile: Tuple, how: Tuple) -> Tuple:
    """A program's batch, head and queries, the last first, since causal ones have the most keys. Then the numbers of
    the tiles of keys that it starts with, that reach an edge, and that it need not visit."""
    blocks = tl.cdiv(lengths[0], tile[0])
    sequence, block = in_bands(index, grid[0], blocks, grid[2])
    head, batch = unravel(sequence, (grid[1],))
    first = (blocks - 1 - block) * tile[0]
    whole, seen = lengths[1], lengths[1]
    if how[1]:
        whole, seen = tl.minimum(first + 1, whole).to(tl.int32), tl.minimum(first + tile[0], seen).to(tl.int32)
    return batch, head, first + tl.arange(0, tile[0]), (tl.zeros_like(seen), whole // tile[1], tl.cdiv(seen, tile[1]))


@flushing
@kernel
def attend(
    pid: Scalar,
    result: Tuple,
    saved: Tuple,
    q: Tuple,
    k: Tuple,
    v: Tuple,
    mask: Tuple,
    scale: Scalar,
    dropout: Tuple,
    grid: Tuple,
    tile: Tuple,
    how: Tuple,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a tile of queries and streams the keys past them.

    `grid` is the heads of all batches, of one, of a band and of a group. `tile` is the held and the streamed positions,
    then the two widths. `how` is whether to use TF32, to be causal, to add the mask and to save as cuDNN does.
    """
    lengths = q[2][0], k[2][0]
    batch, head, query, bounds = _query_tile(program_id(pid, WIDE), grid, lengths, tile, how)
    queries = _load(q, batch, head, query, tile[2])
    if len(dropout) > 0:
        dropout_key = random_bits(dropout[1], program_id(pid, True), tile[0])
    peak, total = tl.full((tile[0],), -INFINITY, tl.float32), tl.zeros((tile[0],), tl.float32)
    mixed = tl.zeros((tile[0], tile[3]), tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(bounds[EDGE], bounds[EDGE + 1]):
            key = (step * tile[1] + tl.arange(0, tile[1])).to(query.dtype)
            keys, at = _load(k, batch, head // grid[3], key, tile[2]), (batch, head, query[:, None], key[None, :])
            scores = _scores(queries, keys, at, lengths, mask, scale, how, EDGE)
            higher = tl.maximum(peak, tl.max(scores, 1))
            origin = tl.where(higher == -INFINITY, 0, higher)
            weights, decay = tl.exp2(_in_bits(scores - origin[:, None], how)), tl.exp2(_in_bits(peak - origin, how))
            peak, total = higher, total * decay + tl.sum(weights, 1)
            if len(dropout) > 0:
                weights = tl.where(_kept(dropout_key[:, None], at[3], dropout[0]), weights, 0)
            values = _load(v, batch, head // grid[3], key, tile[3])
            mixed = multiply(weights.to(values.dtype), values, mixed * decay[:, None], how[0])
    # A query that sees no key gives zeros, as in PyTorch.
    peak, total, inside = tl.where(total == 0, 0, peak), tl.where(total == 0, 1, total), query < lengths[0]
    logarithm = tl.log2(total) if how[2] else tl.log2(total) + peak
    if how[3]:
        logarithm = logarithm * LN_2 + peak if how[2] else logarithm * LN_2
    elif how[2]:
        tl.store(_saved(saved, 1, batch, head, query), peak, inside)
    tl.store(_saved(saved, 0, batch, head, query), logarithm, inside)
    if len(dropout) > 0:
        tl.store(_saved(saved, 1 + how[2], batch, head, query), dropout_key.to(tl.float32, bitcast=True), inside)
        total *= dropout[0]
    _store(result, batch, head, query, mixed * (1 / total)[:, None])


@triton.jit
def _recall(saved: Tuple, at: Tuple, length: Scalar, PARTS: tl.constexpr, KEYS: tl.constexpr) -> Tuple:
    """Shaped for a tile whose axis KEYS is that of the keys."""
    parts: Tuple = ()
    for part in tl.static_range(PARTS):
        loaded = tl.load(_saved(saved, part, at[0], at[1], at[2]), at[2] < length, other=0)
        parts = parts + (tl.expand_dims(loaded, KEYS),)
    return parts


@triton.jit
def _recall_weights(saved: Tuple, at: Tuple, length: Scalar, dropout: Tuple, how: Tuple, KEYS: tl.constexpr) -> Tuple:
    """The parts of `saved` in our own form."""
    if how[3]:
        logarithm = _recall(saved, at, length, 1, KEYS)[0]
        logarithm = tl.where(logarithm == -INFINITY, 0, logarithm)  # cuDNN's, for a query that sees no key.
        if how[2]:
            parts: Tuple = tl.zeros_like(logarithm), logarithm
        else:
            parts = (logarithm * LOG2_E,)
    else:
        parts = _recall(saved, at, length, 1 + how[2] + len(dropout), KEYS)
    return parts


@triton.jit
def _slopes(scores: Tile, grad: Tile, drift: Tile, recalled: Tuple, key: Tile, dropout: Tuple, how: Tuple) -> Tuple:
    """The weights after dropout, and the scores' gradient from theirs. `drift` is its mean under the weights."""
    if how[2]:
        scores = _in_bits(scores - recalled[1], how)
    weights = tl.exp2(scores - recalled[0])
    used = weights
    if len(dropout) > 0:
        factor = tl.where(_kept(recalled[1 + how[2]].to(tl.uint32, bitcast=True), key, dropout[0]), 1 / dropout[0], 0)
        used, grad = weights * factor, grad * factor
    return used, weights * (grad - drift)


@flushing
@kernel
def query_gradient(
    pid: Scalar,
    grad_q: Tuple,
    grad: Tuple,
    result: Tuple,
    drifts: Tuple,
    saved: Tuple,
    q: Tuple,
    k: Tuple,
    v: Tuple,
    mask: Tuple,
    scale: Scalar,
    dropout: Tuple,
    grid: Tuple,
    tile: Tuple,
    how: Tuple,
    WIDE: tl.constexpr,
) -> None:
    """Walks as `attend` does, and leaves each query's drift for `key_gradients`."""
    lengths = q[2][0], k[2][0]
    batch, head, query, bounds = _query_tile(program_id(pid, WIDE), grid, lengths, tile, how)
    queries, grads = _load(q, batch, head, query, tile[2]), _load(grad, batch, head, query, tile[3])
    drift = tl.sum(grads.to(tl.float32) * _load(result, batch, head, query, tile[3]).to(tl.float32), 1)
    tl.store(_saved(drifts, 0, batch, head, query), drift, query < lengths[0])
    recalled = _recall_weights(saved, (batch, head, query), lengths[0], dropout, how, 1)
    total = tl.zeros((tile[0], tile[2]), tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(bounds[EDGE], bounds[EDGE + 1]):
            key = (step * tile[1] + tl.arange(0, tile[1])).to(query.dtype)
            keys, at = _load(k, batch, head // grid[3], key, tile[2]), (batch, head, query[:, None], key[None, :])
            scores = _scores(queries, keys, at, lengths, mask, scale, how, EDGE)
            values = _load(v, batch, head // grid[3], key, tile[3])
            by_weight = multiply(grads, tl.trans(values), tl.zeros_like(scores), how[0])
            by_score = _slopes(scores, by_weight, drift[:, None], recalled, at[3], dropout, how)[1]
            total = multiply(by_score.to(keys.dtype), keys, total, how[0])
    _store(grad_q, batch, head, query, total * scale)


@flushing
@kernel
def key_gradients(
    pid: Scalar,
    grad_k: Tuple,
    grad_v: Tuple,
    grad: Tuple,
    drifts: Tuple,
    saved: Tuple,
    q: Tuple,
    k: Tuple,
    v: Tuple,
    mask: Tuple,
    scale: Scalar,
    dropout: Tuple,
    grid: Tuple,
    tile: Tuple,
    how: Tuple,
    WIDE: tl.constexpr,
) -> None:
    """A program holds a tile of keys and streams past them the queries of their whole group, so no sum is shared.

    All start from the last query, and so find in the L2 cache what their neighbours have read.
    """
    lengths = q[2][0], k[2][0]
    sequence, block = in_bands(program_id(pid, WIDE), grid[0], tl.cdiv(lengths[1], tile[0]), grid[2])
    shared_head, batch = unravel(sequence, (grid[1],))
    key = block * tile[0] + tl.arange(0, tile[0])
    keys, values = _load(k, batch, shared_head, key, tile[2]), _load(v, batch, shared_head, key, tile[3])
    by_key, by_value = tl.zeros((tile[0], tile[2]), tl.float32), tl.zeros((tile[0], tile[3]), tl.float32)
    blocks = tl.cdiv(lengths[0], tile[1])
    bounds: Tuple = tl.zeros_like(blocks), blocks
    if how[1]:
        first = (block * tile[0]).to(tl.int32)
        bounds = bounds[0], tl.maximum(blocks - tl.cdiv(first + tile[0], tile[1]), 0), blocks - first // tile[1]
    for EDGE in tl.static_range(len(bounds) - 1):
        for step in range(bounds[EDGE] * grid[3], bounds[EDGE + 1] * grid[3]):
            head = shared_head * grid[3] + step % grid[3]
            query = ((blocks - 1 - step // grid[3]) * tile[1] + tl.arange(0, tile[1])).to(key.dtype)
            queries, at = _load(q, batch, head, query, tile[2]), (batch, head, query[None, :], key[:, None])
            scores = _scores(keys, queries, at, lengths, mask, scale, how, EDGE)
            grads = _load(grad, batch, head, query, tile[3])
            by_weight = multiply(values, tl.trans(grads), tl.zeros_like(scores), how[0])
            drift = _recall(drifts, (batch, head, query), lengths[0], 1, 0)[0]
            recalled = _recall_weights(saved, (batch, head, query), lengths[0], dropout, how, 0)
            used, by_score = _slopes(scores, by_weight, drift, recalled, at[3], dropout, how)
            by_value = multiply(used.to(grads.dtype), grads, by_value, how[0])
            by_key = multiply(by_score.to(queries.dtype), queries, by_key, how[0])
    _store(grad_k, batch, shared_head, key, by_key * scale)
    _store(grad_v, batch, shared_head, key, by_value)


_OPTIONS = {"warps": (4, 8), "stages": (3, 2), "held": (64, 128), "streamed": (64, 32, 128)}
ATTEND = Tunable("attend", attend, **_OPTIONS)
QUERY_GRADIENT = Tunable("query gradient", query_gradient, **_OPTIONS)
KEY_GRADIENTS = Tunable("key gradients", key_gradients, **_OPTIONS)


def is_small(*operands: Tensor) -> bool:
    return max(x.numel for x in operands) <= SMALL // 4


class Attention(NamedTuple):
    """The operands of one call, by batch, head, position and feature. The mask has the shape of the scores."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: Number
    causal: bool
    scale: Number | float
    for_cudnn: bool = False  # Such calls come with every length, so no kernel is specialised on one.

    @property
    def adds_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype is not torch.bool

    @property
    def saved_shape(self) -> tuple[int, ...]:
        return 1 + self.adds_mask + (not self.dropout.equals(0)), *self.q.shape[:3]

    @property
    def is_small(self) -> bool:
        return not self.for_cudnn and is_small(*self[:3])

    def forward(self, plan: Builder, result: Tensor, saved: Tensor) -> None:
        self._launch(plan, ATTEND, self.q, [result], [saved])

    def backward(self, plan: Builder, grads: Sequence[Tensor], grad: Tensor, result: Tensor, saved: Tensor) -> None:
        per_query = [plan.empty((1, *self.q.shape[:3]), torch.float32), saved]
        self._launch(plan, QUERY_GRADIENT, self.q, [grads[0], grad, result], per_query)
        self._launch(plan, KEY_GRADIENTS, self.k, [*grads[1:], grad], per_query)

    def _strided(self, x: Tensor) -> tuple[Any, ...]:
        vector = VECTOR_BYTES // x.dtype.itemsize
        return (pointer(x, 1), x.strides) if self.is_small else (x, stride_arguments(x.strides, vector, 3))

    def _by_position(self, x: Tensor) -> tuple[Any, ...]:
        """For a tensor whose strides are multiples of a length."""
        return (pointer(x, 1), stride_arguments(x.strides, 1, 3)) if self.for_cudnn else self._strided(x)

    def _operand(self, x: Tensor) -> tuple[Any, ...]:
        *_, length, width = x.shape
        if self.is_small:
            return *self._strided(x), (length, width)
        full = width >= LEAST_SIDE and width == power_of_two(width)
        return *self._strided(x), (
            integer(length, 1 if self.for_cudnn else LEAST_SIDE),
            None if full else integer(width, 8),
        )

    def _tiling(self, plan: Builder, tunable: Tunable, held: Tensor, widths: Sequence[int]) -> tuple[int, ...]:
        """Warps, stages, and the held and streamed positions."""
        if self.is_small:
            warps, stages, tile = 4, 1, [LEAST_SIDE, LEAST_SIDE]
        else:
            traits = self.q.dtype, f"width {max(widths)}", self.q.shape[2], self.k.shape[2]
            if max(widths) > 64:  # Wide tiles leave room for one program a core, which must hide latency by itself.
                plan.prefer(tunable, warps=8, held=128)
            warps, stages, *tile = plan.choose(tunable, *traits)
            if not self.for_cudnn or held.shape[2] == 1:
                tile[0] = min(tile[0], max(power_of_two(held.shape[2]), LEAST_SIDE))
        device, itemsize = plan.device, self.q.dtype.itemsize

        def shared_bytes() -> int:
            masks = tile[0] * tile[1] * self.mask.dtype.itemsize if self.mask else 0
            return (tile[0] + stages * tile[1]) * sum(widths) * itemsize + stages * masks

        if itemsize > 2:  # Its operands pass through registers.
            tile = [min(side, 32) for side in tile]
        while shared_bytes() > device.shared_bytes or max(tile) * max(*widths, min(tile)) > device.max_block:
            if stages > 1 and shared_bytes() > device.shared_bytes:
                stages -= 1
            else:
                require(max(tile) > LEAST_SIDE, "the heads are too wide")
                tile[tile[1] >= tile[0]] //= 2
        return warps if tile[0] > 64 else 4, stages, *tile

    def _launch(
        self, plan: Builder, tunable: Tunable, held: Tensor, tensors: Sequence[Tensor], per_query: Sequence[Tensor]
    ) -> None:
        q, k, v, mask = self[:4]
        widths = [max(power_of_two(x.shape[3]), LEAST_SIDE) for x in (k, v)]
        warps, stages, *tile = self._tiling(plan, tunable, held, widths)
        (batches, heads, length, _), group = held.shape, q.shape[1] // k.shape[1]
        blocks = ceil_div(length, tile[0])
        dropout: list[Any] = []
        if not self.dropout.equals(0):
            dropout = [number(self.dropout, torch.float32, complement=True)]
            dropout += [plan.random_state()] if tunable is ATTEND else []
        plan.launch(
            tunable.kernel,
            batches * heads * blocks,
            *map(self._operand, tensors),
            *map(self._by_position, per_query),
            *map(self._operand, (q, k, v)),
            self._by_position(mask) if mask else (),
            number(self.scale, torch.float32),
            dropout,
            (
                batches * heads,
                heads,
                ceil_div(WAVES * plan.device.cores, blocks),
                const(1) if group == 1 and not self.is_small else group,
            ),
            constants(*tile, *widths),
            constants(plan.flags.tf32 and q.dtype is torch.float32, self.causal, self.adds_mask, self.for_cudnn),
            warps=warps,
            stages=stages,
            WIDE=needs_wide(q, k, v, mask or q, *tensors, *per_query),
        )
