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
from tritops.fused.serving.attention import flash_attn_varlen_func, flash_mla, merge_attn_states
from tritops.fused.serving.cache import concat_and_cache_mla, reshape_and_cache, reshape_and_cache_flash

__all__ = [
    "CrossEntropyLoss",
    "GeluAndMul",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "LinearLogits",
    "RMSNorm",
    "RotaryEmbedding",
    "SiluAndMul",
    "attention",
    "concat_and_cache_mla",
    "cross_entropy",
    "decode_attention",
    "experts",
    "flash_attn_varlen_func",
    "flash_mla",
    "gelu_and_mul",
    "js_divergence",
    "kl_divergence",
    "layer_norm",
    "linear_cross_entropy",
    "merge_attn_states",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "token_log_probs",
]
