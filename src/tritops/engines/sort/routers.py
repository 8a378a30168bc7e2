"""Chooses each token's best experts from a row of scores that fits in registers."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.matmul import Matrices, locate, operand
from tritops.engines.language import INFINITY, Mask, Scalar, Tile, Tuple, kernel, program_id, store
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields, number
from tritops.runtime.planning.specs import Number, Tensor

PER_THREAD = 8  # A program is one warp while its row fits, so that no round of choosing waits at a barrier.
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
    SLOTS: tl.constexpr


@triton.jit
def _as_keys(x: Tile, eligible: Mask) -> Tile:
    """Minus infinity is kept for what cannot be chosen, so the choices differ whatever the scores are."""
    return tl.where(eligible, tl.where(x > _LOWEST, x, _LOWEST), -INFINITY)


@triton.jit
def _take_best(keys: Tile, numbers: Tile) -> Tuple:
    """Along the last side: the largest key, the least number that has it, and the keys without that one."""
    best = tl.max(keys, -1, keep_dims=True)
    taken = tl.min(tl.where(keys == best, numbers, 1 << 30), -1, keep_dims=True)
    return best, taken, tl.where(numbers == taken, -INFINITY, keys)


@triton.jit
def _in_best_groups(keys: Tile, expert: Tile, router: Router, block: _Block) -> Tile:
    """A group's score is the sum of its two best keys."""
    score, _expert, others = _take_best(keys, expert)
    if router.members > 1:
        score += tl.max(others, -1, keep_dims=True)
    group = tl.arange(0, block.GROUPS)[None, :]
    left = _as_keys(tl.reshape(score, (block.TOKENS, block.GROUPS)), group < router.groups)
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
    group, member = tl.arange(0, block.GROUPS)[None, :, None], tl.arange(0, block.MEMBERS)[None, None, :]
    expert, exists = group * router.members + member, (group < router.groups) & (member < router.members)
    row = token[:, None, None]
    x = _load_scores(scores, row, expert.to(token.dtype), exists & (row < tokens), router.scoring)
    if len(bias) > 0:
        x += _load_scores(bias, 0, expert.to(token.dtype), exists, "none")
    keys = _as_keys(x, exists)
    if router.top_groups < router.groups:
        keys = _in_best_groups(keys, expert, router, block)
    WIDTH: tl.constexpr = block.GROUPS * block.MEMBERS
    keys, lane = tl.reshape(keys, (block.TOKENS, WIDTH)), tl.arange(0, WIDTH)[None, :]
    largest = tl.max(keys, 1, keep_dims=True)
    slot = tl.arange(0, block.SLOTS).to(token.dtype)
    lanes = tl.zeros((block.TOKENS, block.SLOTS), tl.int32)
    for turn in range(router.top_k):
        _key, taken, keys = _take_best(keys, lane)
        lanes = tl.where(slot[None, :] == turn, taken, lanes)
    chosen = (lanes // block.MEMBERS * router.members + lanes % block.MEMBERS).to(token.dtype)
    filled = (token[:, None] < tokens) & (slot[None, :] < router.top_k)
    weight = _load_scores(scores, token[:, None], chosen, filled, router.scoring)
    if router.scoring == "softmax":
        terms = tl.exp(tl.reshape(tl.where(exists, x, -INFINITY), (block.TOKENS, WIDTH)) - largest)
        weight = tl.exp(weight - largest) / tl.sum(terms, 1, keep_dims=True)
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
    block = _Block(max(per_warp // (groups * members), 1), groups, members, power_of_two(router.top_k))
    plan.launch(
        route,
        ceil_div(scores.shape[0], block.TOKENS),
        number(factor, torch.float32),
        *(operand(x.unsqueeze(0), small=True) if x else () for x in (weights, indices, sources)),
        operand(scores.unsqueeze(0), scores.numel <= SMALL),
        operand(bias.unsqueeze(0).unsqueeze(0), scores.numel <= SMALL) if bias else (),
        constant_fields(router),
        constant_fields(block),
        warps=ceil_div(groups * members, 4 * per_warp),
        WIDE=needs_wide(*filter(None, (weights, indices, sources, scores, bias))),
    )
