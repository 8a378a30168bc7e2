"""Chooses each token's best experts from a row of scores that fits in registers."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.matmul import Matrices, locate, operand
from tritops.engines.language import INFINITY, Mask, Scalar, Tile, Tuple, anywhere, kernel, program_id, store
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields, number
from tritops.runtime.planning.specs import Number, Tensor

PER_THREAD = 8  # A program is one warp while its row fits, so that no round of choosing waits at a barrier.
# Many tokens share a warp, so that most steps of a reduction stay within a thread and few cross lanes.
SHARED_PER_THREAD, RUN = 32, 32  # A run of neighbouring scores fills a cache line.
MAX_EXPERTS = 4096
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


class Router(NamedTuple):
    """The experts are `groups` runs of `members`. A token's `top_k` come from its best `top_groups`."""

    scoring: str  # "softmax", "sigmoid" or "none".
    renormalize: bool
    top_k: int
    members: int
    groups: int = 1
    top_groups: int = 1


class _Block(NamedTuple):
    TOKENS: tl.constexpr
    GROUPS: tl.constexpr
    MEMBERS: tl.constexpr
    RUN: tl.constexpr
    SLOTS: tl.constexpr


@triton.jit
def _as_keys(x: Tile, eligible: Mask) -> Tile:
    """Minus infinity is kept for what cannot be chosen, so the choices differ whatever the scores are."""
    return tl.where(eligible, tl.maximum(x, _LOWEST), -INFINITY)


@triton.jit
def _take_best(keys: Tile, numbers: Tile) -> Tuple:
    """Along the last side: the largest key, the least number that has it, and the keys without that one."""
    best = tl.max(keys, -1, keep_dims=True)
    taken = tl.min(tl.where(keys == best, numbers, 1 << 30), -1, keep_dims=True)
    return best, taken, tl.where(numbers == taken, -INFINITY, keys)


@triton.jit
def _best_lanes(keys: Tile, TOP_K: tl.constexpr, SLOTS: tl.constexpr) -> Tile:
    lanes = tl.zeros((keys.shape[0], SLOTS), tl.int32)
    for turn in range(TOP_K):
        _key, taken, keys = _take_best(keys, tl.arange(0, keys.shape[1])[None, :])
        lanes = tl.where(tl.arange(0, SLOTS)[None, :] == turn, taken, lanes)
    return lanes


@triton.jit
def _guess_best_lanes(keys: Tile, TOP_K: tl.constexpr, SLOTS: tl.constexpr) -> Tuple:
    """`_best_lanes` in a sixth of the instructions, and whether it may be wrong.

    A key becomes an integer that is least for the best, with its lane in place of its last bits. No two are equal, so
    the next is the nearest above the last, which a subtraction that wraps finds. The order is exact unless two of the
    first `TOP_K + 1` differ only in their lanes, in a row that has lost some bits.
    """
    LAST: tl.constexpr = keys.shape[1] - 1
    bits = (keys + 0.0).to(tl.int32, bitcast=True)  # The sum makes both zeros the same.
    descending = bits ^ (~bits >> 31 & 0x7FFFFFFF)
    packed = (descending & ~LAST | tl.arange(0, LAST + 1)[None, :]).to(tl.uint32, bitcast=True)
    best = tl.min(packed, 1, keep_dims=True)
    taken, is_close = tl.broadcast_to(best, (keys.shape[0], SLOTS)), tl.zeros(best.shape, tl.int1)
    for turn in range(1, TOP_K + 1):
        following = tl.min(packed + ~best, 1, keep_dims=True) - ~best
        is_close |= (following ^ best) <= LAST
        best, taken = following, tl.where(tl.arange(0, SLOTS)[None, :] == turn, following, taken)
    is_unsure = anywhere(is_close)
    if is_unsure:
        is_unsure = anywhere(is_close & (bits & LAST != 0))
    return (taken & LAST).to(tl.int32), is_unsure


@triton.jit
def _best_two(a_first: Tile, a_second: Tile, b_first: Tile, b_second: Tile) -> Tuple:
    return tl.maximum(a_first, b_first), tl.maximum(tl.minimum(a_first, b_first), tl.maximum(a_second, b_second))


@triton.jit
def _in_best_groups(keys: Tile, router: Router, block: _Block) -> Tile:
    """A group's score is the sum of its two best keys."""
    score, second = tl.reduce((keys, tl.full(keys.shape, -INFINITY, tl.float32)), 2, _best_two)
    if router.members > 1:
        score += second
    group = tl.arange(0, block.GROUPS)[None, :]
    left = _as_keys(score, group < router.groups)
    for _ in range(router.top_groups):
        _score, _group, left = _take_best(left, group)
    return tl.where((left == -INFINITY)[:, :, None], keys, -INFINITY)


@triton.jit
def _load_scores(x: Matrices, token: Tile, expert: Tile, mask: Mask, SCORING: tl.constexpr) -> Tile:
    _, token_stride, expert_stride = x.strides
    scores = tl.load(x.data + token * token_stride + expert * expert_stride, mask, other=0).to(tl.float32)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    return scores


@triton.jit
def _store_slots(target: Matrices, token: Tile, slot: Tile, x: Tile) -> None:
    addresses, mask = locate(target, 0, token, slot)
    store(addresses, x, mask)


@kernel
def route(
    pid: Scalar,
    factor: Scalar,
    weights: Matrices,
    indices: Matrices,
    sources: Matrices,
    scores: Matrices,
    bias: Matrices,
    router: Router,
    block: _Block,
    WIDE: tl.constexpr,
) -> None:
    """A program takes a few tokens, and reads their scores once, and the chosen ones again from the cache.

    The bias counts only in choosing. An absent bias, or absent sources, are `()`.
    """
    token, tokens = program_id(pid, WIDE) * block.TOKENS + tl.arange(0, block.TOKENS), scores.shape.rows
    WIDTH: tl.constexpr = block.GROUPS * block.MEMBERS
    # The compiler spreads a warp's lanes over a run, then over tokens, and only then over the runs of a token.
    lane = tl.arange(0, WIDTH // block.RUN)[None, :, None] * block.RUN + tl.arange(0, block.RUN)[None, None, :]
    group, member = lane // block.MEMBERS, lane % block.MEMBERS
    expert, exists = group * router.members + member, (group < router.groups) & (member < router.members)
    row = token[:, None, None]
    x = _load_scores(scores, row, expert.to(token.dtype), exists & (row < tokens), router.scoring)
    if len(bias) > 0:
        x += _load_scores(bias, row * 0, expert.to(token.dtype), exists, "none")
    keys = _as_keys(x, exists)
    if router.top_groups < router.groups:
        keys = _in_best_groups(tl.reshape(keys, (block.TOKENS, block.GROUPS, block.MEMBERS)), router, block)
    keys, slot = tl.reshape(keys, (block.TOKENS, WIDTH)), tl.arange(0, block.SLOTS).to(token.dtype)
    if router.scoring == "softmax":
        largest = tl.max(keys, 1, keep_dims=True)
        terms = tl.exp(tl.reshape(tl.where(exists, x, -INFINITY), (block.TOKENS, WIDTH)) - largest)
        total = tl.sum(terms, 1, keep_dims=True)
    lanes, is_unsure = _guess_best_lanes(keys, router.top_k, block.SLOTS)
    if is_unsure:
        lanes = _best_lanes(keys, router.top_k, block.SLOTS)
    chosen = (lanes // block.MEMBERS * router.members + lanes % block.MEMBERS).to(token.dtype)
    filled = (token[:, None] < tokens) & (slot[None, :] < router.top_k)
    weight = _load_scores(scores, token[:, None], chosen, filled, router.scoring)
    if router.scoring == "softmax":
        weight = tl.exp(weight - largest) / total
    if router.renormalize:
        weight /= tl.sum(tl.where(filled, weight, 0), 1, keep_dims=True) + 1e-20
    _store_slots(weights, token, slot, weight * factor)
    _store_slots(indices, token, slot, chosen)
    if len(sources) > 0:
        _store_slots(sources, token, slot, slot[None, :] * tokens + token[:, None])


def choose(
    plan: Builder,
    router: Router,
    weights: Tensor,
    indices: Tensor,
    scores: Tensor,
    *,
    sources: Tensor | None = None,
    bias: Tensor | None = None,
    factor: Number | float = 1.0,
) -> None:
    """Write (tokens, top k) results, best first. `sources` gets `slot * tokens + token`."""
    groups, members = power_of_two(router.groups), power_of_two(router.members)
    require(groups * members <= min(MAX_EXPERTS, plan.device.max_block), "too many experts")
    per_warp = plan.device.block(1, PER_THREAD)
    width, is_small = groups * members, scores.numel <= SMALL
    tokens = max((per_warp if is_small else plan.device.block(1, SHARED_PER_THREAD)) // width, 1)
    block = _Block(tokens, groups, members, min(members, RUN), power_of_two(router.top_k))
    plan.launch(
        route,
        ceil_div(scores.shape[0], block.TOKENS),
        number(factor, torch.float32),
        *(operand(x.unsqueeze(0), small=True) if x else () for x in (weights, indices, sources)),
        operand(scores.unsqueeze(0), is_small),
        operand(bias.unsqueeze(0).unsqueeze(0), is_small) if bias else (),
        constant_fields(router),
        constant_fields(block),
        warps=ceil_div(width, 4 * per_warp),
        WIDE=needs_wide(*filter(None, (weights, indices, sources, scores, bias))),
    )
