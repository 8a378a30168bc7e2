"""Layers that each do the work of several PyTorch ops in one pass over memory, as functions and as modules."""

from tritops.fused.decoding import decode_attention
from tritops.fused.divergences import js_divergence, kl_divergence
from tritops.fused.flash import attention
from tritops.fused.gated import GeluAndMul, SiluAndMul, gelu_and_mul, silu_and_mul
from tritops.fused.log_probs import LinearLogits, token_log_probs
from tritops.fused.losses import CrossEntropyLoss, LinearCrossEntropyLoss, cross_entropy, linear_cross_entropy
from tritops.fused.mixture import experts
from tritops.fused.norms import LayerNorm, RMSNorm, layer_norm, rms_norm
from tritops.fused.rotary import RotaryEmbedding, rotary_embedding
from tritops.fused.serving.activations import act_and_mul
from tritops.fused.serving.attention import flash_attn_varlen_func, flash_mla, merge_attn_states
from tritops.fused.serving.cache import concat_and_cache_mla, reshape_and_cache, reshape_and_cache_flash
from tritops.fused.serving.experts import fused_experts
from tritops.fused.serving.quantization import (
    per_token_group_quant_fp8,
    per_token_group_quant_int8,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    scaled_fp8_quant,
    scaled_int8_quant,
    silu_and_mul_per_block_quant,
)
from tritops.fused.serving.rotary import apply_rotary_pos_emb
from tritops.fused.serving.routing import grouped_topk, moe_align_block_size, moe_sum, topk_softmax
from tritops.fused.serving.sampling import (
    apply_repetition_penalties,
    apply_top_k_top_p,
    top_k_top_p_sampling_from_logits,
)

__all__ = [
    "CrossEntropyLoss",
    "GeluAndMul",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "LinearLogits",
    "RMSNorm",
    "RotaryEmbedding",
    "SiluAndMul",
    "act_and_mul",
    "apply_repetition_penalties",
    "apply_rotary_pos_emb",
    "apply_top_k_top_p",
    "attention",
    "concat_and_cache_mla",
    "cross_entropy",
    "decode_attention",
    "experts",
    "flash_attn_varlen_func",
    "flash_mla",
    "fused_experts",
    "gelu_and_mul",
    "grouped_topk",
    "js_divergence",
    "kl_divergence",
    "layer_norm",
    "linear_cross_entropy",
    "merge_attn_states",
    "moe_align_block_size",
    "moe_sum",
    "per_token_group_quant_fp8",
    "per_token_group_quant_int8",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rotary_embedding",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul",
    "silu_and_mul_per_block_quant",
    "token_log_probs",
    "top_k_top_p_sampling_from_logits",
    "topk_softmax",
]
