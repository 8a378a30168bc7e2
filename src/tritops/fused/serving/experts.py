"""A layer of gated experts for inference, in one call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tritops.engines.low_precision.scaled_matmul import SCALE_BLOCK
from tritops.fused.serving.inference import call


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    *,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
) -> Tensor:
    """For each token, the weighted sum of `linear(act_and_mul(linear(x, w1[e])), w2[e])` over its experts `e`.

    Args:
        hidden_states: (tokens, width). With `inplace` it gets the result.
        w1, w2: (experts, 2 * inner width, width), with the gates first, and (experts, width, inner width).
        topk_weights, topk_ids: (tokens, top k). A pair whose index names no expert adds nothing.
        apply_router_weight_on_input: Weigh the token and not its result. It needs a top k of 1 and no biases.
        global_num_experts: The experts of all devices together, or -1.
        expert_map: For each of those, its index in `w1`, or -1 if another device has it.
        w1_bias, w2_bias: (experts, 2 * inner width) and (experts, width).
        use_fp8_w8a8: The matrices are float8_e4m3fn, and the rows are quantized to that before each product.
        w1_scale, w2_scale: With it, an fp32 scale for each block of a matrix.
        block_shape: With it, [128, 128].
    """
    if any((option is not None) != use_fp8_w8a8 for option in (w1_scale, w2_scale, block_shape)):
        raise ValueError("use_fp8_w8a8, w1_scale, w2_scale and block_shape must be given together")
    if block_shape is not None and list(block_shape) != [SCALE_BLOCK] * 2:
        raise NotImplementedError(f"tritops supports only a block_shape of {[SCALE_BLOCK] * 2}, not {block_shape}")
    if w1.dtype is torch.float8_e4m3fn and not use_fp8_w8a8:
        raise TypeError("matrices of fp8 need use_fp8_w8a8 and their scales")
    name, named = ("w1", w1) if expert_map is None else ("expert_map", expert_map)
    if global_num_experts != -1 and named.shape[:1] != (global_num_experts,):
        raise ValueError(f"global_num_experts is {global_num_experts}, but {name} has the shape {tuple(named.shape)}")
    biases = w1_bias, w2_bias
    rest = topk_ids, activation, expert_map, *biases, w1_scale, w2_scale
    if apply_router_weight_on_input:
        is_single = topk_weights.shape == topk_ids.shape == (*hidden_states.shape[:1], 1)
        if not is_single or any(bias is not None for bias in biases):
            raise ValueError("apply_router_weight_on_input needs weights and ids of (tokens, 1), and no biases")
        weighted = (hidden_states * topk_weights).to(hidden_states.dtype)
        result = call("fused_experts", weighted, w1, w2, None, *rest)
        return hidden_states.copy_(result) if inplace else result
    if not inplace:
        return call("fused_experts", hidden_states, w1, w2, topk_weights, *rest)
    call("fused_experts_", hidden_states, w1, w2, topk_weights, *rest)
    return hidden_states
