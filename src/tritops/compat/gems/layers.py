"""FlagGems' routers, experts, gates, rotary embedding, quantization and penalties."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from tritops import fused
from tritops.fused import apply_repetition_penalties, apply_rotary_pos_emb, moe_align_block_size, moe_sum, topk_softmax
from tritops.fused.serving.inference import call

__all__ = [
    "apply_repetition_penalties",
    "apply_rotary_pos_emb",
    "dgeglu",
    "dreglu",
    "dswiglu",
    "fused_experts_impl",
    "geglu",
    "grouped_topk",
    "inplace_fused_experts",
    "moe_align_block_size",
    "moe_align_block_size_triton",
    "moe_sum",
    "outplace_fused_experts",
    "per_token_group_quant_fp8",
    "reglu",
    "silu_and_mul_out",
    "silu_and_mul_with_clamp",
    "silu_and_mul_with_clamp_out",
    "swiglu",
    "topk_softmax",
]


def _refuse(**options: object) -> None:
    if given := [name for name, value in options.items() if value is not None and value is not False]:
        raise NotImplementedError(f"tritops does not support {' or '.join(given)}")


def grouped_topk(
    scores: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int = 0,
) -> tuple[Tensor, Tensor]:
    bias = bias.flatten()
    return fused.grouped_topk(scores, n_group, topk_group, topk, renormalize, routed_scaling_factor, bias, scoring_func)


def moe_align_block_size_triton(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    buffers = sorted_token_ids, expert_ids, num_tokens_post_pad
    call("moe_align_block_size_", topk_ids, num_experts, block_size, None, *buffers)


def fused_experts_impl(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    ocp_mx_scheme: str | None = None,
    per_channel_quant: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: list[int] | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
) -> Tensor:
    _refuse(use_int8_w8a8=use_int8_w8a8, use_int8_w8a16=use_int8_w8a16, use_int4_w4a16=use_int4_w4a16)
    _refuse(ocp_mx_scheme=ocp_mx_scheme, per_channel_quant=per_channel_quant)
    _refuse(w1_zp=w1_zp, w2_zp=w2_zp, a1_scale=a1_scale, a2_scale=a2_scale)
    options = inplace, activation, apply_router_weight_on_input, global_num_experts, expert_map
    return fused.fused_experts(
        hidden_states,
        w1,
        w2,
        topk_weights,
        topk_ids,
        *options,
        w1_bias=w1_bias,
        w2_bias=w2_bias,
        use_fp8_w8a8=use_fp8_w8a8,
        w1_scale=w1_scale,
        w2_scale=w2_scale,
        block_shape=block_shape,
    )


# The two forms below take the same parameters in the same order, less these.
_LEFT_OUT = "inplace", "ocp_mx_scheme", "expert_map", "w1_zp", "w2_zp"
_PARAMETERS = [name for name in inspect.signature(fused_experts_impl).parameters if name not in _LEFT_OUT]


def _by_name(arguments: tuple[Any, ...]) -> dict[str, Any]:
    if len(arguments) > len(_PARAMETERS):
        raise TypeError(f"fused experts take at most {len(_PARAMETERS)} arguments, not {len(arguments)}")
    return dict(zip(_PARAMETERS, arguments))


def inplace_fused_experts(*arguments: Any, **named: Any) -> None:
    fused_experts_impl(**_by_name(arguments), **named, inplace=True)


def outplace_fused_experts(*arguments: Any, **named: Any) -> Tensor:
    return fused_experts_impl(**_by_name(arguments), **named, inplace=False)


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    scale_ue8m0: bool = False,
) -> tuple[Tensor, Tensor]:
    return fused.per_token_group_quant_fp8(x, group_size, eps, dtype, column_major_scales, use_ue8m0=scale_ue8m0)


def swiglu(input_tensor: Tensor, quantizer: None = None) -> Tensor:
    _refuse(quantizer=quantizer)
    return fused.act_and_mul(input_tensor, "silu")


def geglu(input_tensor: Tensor, quantizer: None = None) -> Tensor:
    _refuse(quantizer=quantizer)
    return fused.act_and_mul(input_tensor, "gelu_tanh")


def reglu(input_tensor: Tensor, quantizer: None = None) -> Tensor:
    _refuse(quantizer=quantizer)
    return fused.act_and_mul(input_tensor, "relu")


def _gradient(grad: Tensor, x: Tensor, activation: str, quantizer: None) -> Tensor:
    """It is called by hand, on the tensors of a forward pass that autograd may have followed."""
    _refuse(quantizer=quantizer)
    return call("act_and_mul_backward", grad.detach(), x.detach(), activation)


def dswiglu(grad_output: Tensor, input_tensor: Tensor, quantizer: None = None) -> Tensor:
    return _gradient(grad_output, input_tensor, "silu", quantizer)


def dgeglu(grad_output: Tensor, input_tensor: Tensor, quantizer: None = None) -> Tensor:
    return _gradient(grad_output, input_tensor, "gelu_tanh", quantizer)


def dreglu(grad_output: Tensor, input_tensor: Tensor, quantizer: None = None) -> Tensor:
    return _gradient(grad_output, input_tensor, "relu", quantizer)


def _alike(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    if x.dtype is y.dtype and x.shape == y.shape:
        return x, y
    dtype = torch.result_type(x, y)
    return torch.broadcast_tensors(x.to(dtype), y.to(dtype))


def silu_and_mul_with_clamp_out(x: Tensor, y: Tensor, out: Tensor, limit: float) -> Tensor:
    call("clamped_swiglu_", out, *_alike(x, y), limit)
    return out


def silu_and_mul_with_clamp(x: Tensor, y: Tensor, limit: float) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return fused.silu_and_mul(x.clamp(max=limit), y.clamp(-limit, limit))
    x, y = _alike(x, y)
    return silu_and_mul_with_clamp_out(x, y, torch.empty_like(x), limit)


def silu_and_mul_out(A: Tensor, B: Tensor, out: Tensor) -> Tensor:
    return silu_and_mul_with_clamp_out(A, B, out, math.inf)
