"""The steps around a layer of experts. Among equal scores the lower index wins, and NaN ranks as -inf."""

from __future__ import annotations

from torch import Tensor

from tritops.fused.serving.inference import call


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """Write each token's largest probabilities and their experts, best first, to the (tokens, top k) arguments.

    Args:
        token_expert_indices: Gets `slot * tokens + token`.
        gating_output: The logits, (tokens, experts).
        renormalize: Whether a token's weights are scaled to sum to 1.
    """
    call("topk_softmax_", topk_weights, topk_indices, token_expert_indices, gating_output, renormalize)


def grouped_topk(
    scores: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int = 0,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's router: fp32 weights and int32 indices of the best experts in each token's best groups.

    Experts are ranked by score plus bias, and groups by the sum of their best two. The weights leave out the bias.

    Args:
        scoring_func: 0 takes the scores as they are, and 1 their sigmoids.
    """
    if scoring_func not in (0, 1):
        raise ValueError(f"scoring_func must be 0 (none) or 1 (sigmoid), not {scoring_func!r}")
    counts = num_expert_group, topk_group, topk
    return call("grouped_topk", scores, bias, *counts, renormalize, routed_scaling_factor, scoring_func == 1)


def moe_align_block_size(
    topk_ids: Tensor, block_size: int, num_experts: int, expert_map: Tensor | None = None, pad_sorted_ids: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the token-expert pairs by expert, and pad each expert's to whole blocks.

    Returns, in int32, the pairs' positions in `topk_ids.flatten()` with `topk_ids.numel()` as padding, each block's
    expert or -1, and the length that is used. A pair whose index names no expert is left out.

    Args:
        expert_map: (num_experts,). A block's expert is looked up here.
        pad_sorted_ids: Whether the first result's length is a multiple of the block size.
    """
    return call("moe_align_block_size", topk_ids, num_experts, block_size, expert_map, pad_sorted_ids)


def moe_sum(input: Tensor, output: Tensor) -> None:
    """Write the sum of (tokens, top k, width) over its second dimension, taken in fp32, to `output`."""
    call("moe_sum_", input, output)
