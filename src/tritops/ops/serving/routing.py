"""Choosing each token's experts, laying the pairs out in blocks, and summing a token's rows again."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.gemm import padded_grouping
from tritops.engines.gemm.padded_grouping import Blocks
from tritops.engines.layout import ceil_div
from tritops.engines.reduction import reduce
from tritops.engines.reduction.combiners import SUM
from tritops.engines.sort import routers
from tritops.engines.sort.routers import Router
from tritops.ops.fused.routing import INDICES
from tritops.ops.serving.declaration import ACTIVATION_DTYPES, AnyTensor, checked_op, expect
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor


def _as_keys(scores: torch.Tensor) -> torch.Tensor:
    return scores.nan_to_num(torch.finfo(torch.float32).min, torch.inf)


def _best(keys: torch.Tensor, count: int) -> torch.Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _renormalized(weights: torch.Tensor) -> torch.Tensor:
    return weights / (weights.sum(1, keepdim=True) + 1e-20)


def _check_softmax(weights: AnyTensor, indices: AnyTensor, sources: AnyTensor, logits: AnyTensor, _: bool) -> None:
    expect("gating_output", logits, ACTIVATION_DTYPES, ("tokens", "experts"))
    expect("topk_weights", weights, ACTIVATION_DTYPES, (logits.shape[0], "top k"))
    expect("topk_indices", indices, INDICES, weights.shape)
    expect("token_expert_indices", sources, INDICES, weights.shape)
    if not 0 < weights.shape[1] <= logits.shape[1]:
        raise ValueError(f"cannot choose {weights.shape[1]} of {logits.shape[1]} experts")


def _softmax_in_torch(
    weights: torch.Tensor, indices: torch.Tensor, sources: torch.Tensor, logits: torch.Tensor, renormalize: bool
) -> None:
    tokens, top_k = weights.shape
    chosen = _best(_as_keys(logits.float()), top_k)
    probabilities = logits.float().softmax(1).gather(1, chosen)
    weights.copy_(_renormalized(probabilities) if renormalize else probabilities)
    indices.copy_(chosen)
    sources.copy_(torch.arange(tokens * top_k, device=logits.device).view(top_k, tokens).T)


@checked_op(
    "topk_softmax_(Tensor(a!) weights, Tensor(b!) indices, Tensor(c!) sources, Tensor logits, bool renormalize) -> ()",
    _check_softmax,
    _softmax_in_torch,
)
def topk_softmax_(
    plan: Builder, weights: Tensor, indices: Tensor, sources: Tensor, logits: Tensor, renormalize: bool
) -> None:
    router = Router("softmax", renormalize, int(weights.shape[1]), int(logits.shape[1]))
    routers.choose(plan, router, weights, indices, logits, sources=sources)


def _check_grouped(scores: AnyTensor, bias: AnyTensor, groups: int, top_groups: int, top_k: int, *_: object) -> None:
    expect("scores", scores, ACTIVATION_DTYPES, ("tokens", "experts"))
    expect("bias", bias, ACTIVATION_DTYPES, scores.shape[1:])
    experts = scores.shape[1]
    if not 0 < top_groups <= groups or experts % groups:
        raise ValueError(f"cannot cut {experts} experts into {groups} equal groups and keep {top_groups} of them")
    if not 0 < top_k <= experts // groups * top_groups:
        raise ValueError(f"cannot choose {top_k} experts from {top_groups} groups of {experts // groups}")


def _grouped_in_torch(
    scores: torch.Tensor,
    bias: torch.Tensor,
    groups: int,
    top_groups: int,
    top_k: int,
    renormalize: bool,
    factor: float,
    sigmoid: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = scores.float().sigmoid() if sigmoid else scores.float()
    keys = _as_keys(scores + bias).unflatten(1, (groups, scores.shape[1] // groups))
    by_group = _as_keys(keys.topk(min(2, keys.shape[2])).values.sum(2))
    kept = torch.zeros_like(by_group, dtype=torch.bool).scatter(1, _best(by_group, top_groups), True)
    chosen = _best(keys.where(kept[..., None], -torch.inf).flatten(1), top_k)
    weights = scores.gather(1, chosen)
    weights = (_renormalized(weights) if renormalize else weights) * factor
    return weights.contiguous(), chosen.to(torch.int32, memory_format=torch.contiguous_format)


@checked_op(
    "grouped_topk(Tensor scores, Tensor bias, int groups, int top_groups, int top_k, bool renormalize, float factor, "
    "bool sigmoid) -> (Tensor, Tensor)",
    _check_grouped,
    _grouped_in_torch,
)
def grouped_topk(
    plan: Builder,
    scores: Tensor,
    bias: Tensor,
    groups: int,
    top_groups: int,
    top_k: int,
    renormalize: bool,
    factor: Number,
    sigmoid: bool,
) -> list[Tensor]:
    tokens, experts = scores.shape
    counts = map(int, (top_k, experts // groups, groups, top_groups))
    weights, indices = (plan.output((tokens, top_k), dtype) for dtype in (torch.float32, torch.int32))
    router = Router("sigmoid" if sigmoid else "none", renormalize, *counts)
    routers.choose(plan, router, weights, indices, scores, bias=bias, factor=factor)
    return [weights, indices]


def _check_align(indices: AnyTensor, experts: int, height: int, expert_map: AnyTensor | None, *_: object) -> None:
    expect("topk_ids", indices, INDICES, ("tokens", "top k"))
    expect("expert_map", expert_map, INDICES, (experts,))
    if min(experts, height, indices.shape[1]) < 1:
        raise ValueError(f"num_experts, block_size and top k must be positive: {experts}, {height}, {indices.shape[1]}")


def _check_buffers(
    indices: AnyTensor, experts: int, height: int, expert_map: AnyTensor | None, *buffers: AnyTensor
) -> None:
    _check_align(indices, experts, height, expert_map)
    count = indices.shape[0] * indices.shape[1]
    blocks = min(count, (count + experts * (height - 1)) // height)
    names = "sorted_token_ids", "expert_ids", "num_tokens_post_pad"
    for name, buffer, least in zip(names, buffers, (blocks * height, blocks, 1)):
        expect(name, buffer, [torch.int32], (1 if name == names[-1] else "length",))
        if buffer.shape[0] < least:
            raise ValueError(f"{name} may need {least} elements, but has {buffer.shape[0]}")


def _lengths(count: int, experts: int, height: int, whole_blocks: bool) -> list[int]:
    """Of the three results, for any indices."""
    most = count + experts * (height - 1)
    return [ceil_div(most, height) * height if whole_blocks else most, ceil_div(most, height), 1]


def _align_into_in_torch(
    indices: torch.Tensor, experts: int, height: int, expert_map: torch.Tensor | None, *buffers: torch.Tensor
) -> None:
    pairs, block_experts, used = buffers
    flat, device = indices.flatten().long(), indices.device
    groups, order = flat.where((flat >= 0) & (flat < experts), experts).sort(stable=True)
    starts = torch.searchsorted(groups, torch.arange(experts + 1, device=device))
    padded_starts = torch.nn.functional.pad(((starts.diff() + height - 1) // height).cumsum(0) * height, (1, 0))
    places = torch.arange(flat.numel(), device=device) + (padded_starts - starts)[groups]
    with_spare = flat.new_full((pairs.numel() + 1,), flat.numel())
    pairs.copy_(with_spare.scatter(0, places.where(groups < experts, pairs.numel()), order)[:-1])
    owners = torch.searchsorted(padded_starts, torch.arange(block_experts.numel(), device=device) * height, right=True)
    names = torch.arange(experts, device=device) if expert_map is None else expert_map
    block_experts.copy_(torch.nn.functional.pad(names, (1, 1), value=-1)[owners])
    used.copy_(padded_starts[-1:])


@checked_op(
    "moe_align_block_size_(Tensor indices, int experts, int height, Tensor? expert_map, Tensor(a!) pairs, "
    "Tensor(b!) block_experts, Tensor(c!) used) -> ()",
    _check_buffers,
    _align_into_in_torch,
)
def moe_align_block_size_(
    plan: Builder, indices: Tensor, experts: int, height: int, expert_map: Tensor | None, *buffers: Tensor
) -> None:
    require(all(buffer.is_contiguous() for buffer in buffers), "not contiguous")
    expert_map = expert_map and pointwise.contiguous(plan, expert_map)
    padded_grouping.sort(plan, Blocks(*buffers), indices, experts, height, expert_map)


def _align_in_torch(
    indices: torch.Tensor, experts: int, height: int, expert_map: torch.Tensor | None, whole_blocks: bool
) -> tuple[torch.Tensor, ...]:
    lengths = _lengths(indices.numel(), experts, height, whole_blocks)
    buffers = tuple(indices.new_empty(length, dtype=torch.int32) for length in lengths)
    _align_into_in_torch(indices, experts, height, expert_map, *buffers)
    return buffers


@checked_op(
    "moe_align_block_size(Tensor indices, int experts, int height, Tensor? expert_map, bool whole_blocks) "
    "-> (Tensor, Tensor, Tensor)",
    _check_align,
    _align_in_torch,
)
def moe_align_block_size(
    plan: Builder, indices: Tensor, experts: int, height: int, expert_map: Tensor | None, whole_blocks: bool
) -> list[Tensor]:
    buffers = [plan.output([length], torch.int32) for length in _lengths(indices.numel, experts, height, whole_blocks)]
    moe_align_block_size_(plan, indices, experts, height, expert_map, *buffers)
    return buffers


def _check_sum(rows: AnyTensor, result: AnyTensor) -> None:
    expect("input", rows, ACTIVATION_DTYPES, ("tokens", "top k", "width"))
    expect("output", result, ACTIVATION_DTYPES, rows.shape[::2])


def _sum_in_torch(rows: torch.Tensor, result: torch.Tensor) -> None:
    result.copy_(rows.sum(1, dtype=torch.float32))


@checked_op("moe_sum_(Tensor rows, Tensor(a!) result) -> ()", _check_sum, _sum_in_torch)
def moe_sum_(plan: Builder, rows: Tensor, result: Tensor) -> None:
    if rows.numel:
        reduce.apply(plan, reduce.Reduction(SUM, torch.float32), [result.unsqueeze(1)], [rows], [1])
    else:
        pointwise.fill(plan, result, 0.0)
