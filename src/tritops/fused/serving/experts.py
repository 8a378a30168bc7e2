"""A layer of gated experts for inference, in one call."""

from __future__ import annotations

from torch import Tensor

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
    """
    named = w1 if expert_map is None else expert_map
    if global_num_experts != -1 and named.shape[:1] != (global_num_experts,):
        raise ValueError(f"for {global_num_experts} experts, expert_map or else w1 cannot be {tuple(named.shape)}")
    biases = w1_bias, w2_bias
    if apply_router_weight_on_input:
        is_single = topk_weights.shape == topk_ids.shape == (*hidden_states.shape[:1], 1)
        if not is_single or any(bias is not None for bias in biases):
            raise ValueError("apply_router_weight_on_input needs weights and ids of (tokens, 1), and no biases")
        weighted = (hidden_states * topk_weights).to(hidden_states.dtype)
        result = call("fused_experts", weighted, w1, w2, None, topk_ids, activation, expert_map, *biases)
        return hidden_states.copy_(result) if inplace else result
    layer = w1, w2, topk_weights, topk_ids, activation, expert_map, *biases
    if not inplace:
        return call("fused_experts", hidden_states, *layer)
    call("fused_experts_", hidden_states, *layer)
    return hidden_states
