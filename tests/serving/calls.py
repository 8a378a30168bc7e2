"""One call or more of each serving op, at a model's sizes unless others are given."""

import torch

from tests.support import DEVICE

ops = torch.ops.tritops
SINGLE, INT, LONG, FP8 = torch.float32, torch.int32, torch.int64, torch.float8_e4m3fn


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def filled(*shape, dtype=torch.bfloat16):
    """Small positive numbers, which are valid as scales and as indices."""
    return (torch.rand(shape, device=DEVICE) * 4 + 0.5).to(dtype)


def calls_of(make, tokens=4096, width=2048, experts=128, vocabulary=4000):
    x, ids, weights = make(tokens, width), make(tokens, 8, dtype=INT), make(tokens, 8, dtype=SINGLE)
    names, by_token, positions = make(experts, dtype=INT), make(tokens, dtype=SINGLE), make(tokens, dtype=LONG)
    blocks = [make(length, dtype=INT) for length in (tokens * 8 + experts * 64, tokens + experts, 1)]
    w1, w2 = make(5, width, width), make(5, width, width // 2)
    codes = [make(*w.shape, dtype=FP8) for w in (w1, w2)]
    biases, by_block = [make(5, width)] * 2, [make(5, width // 128, w.shape[2] // 128, dtype=SINGLE) for w in (w1, w2)]
    q, k, angles = make(tokens, 32, 128), make(tokens, 8, 128), [make(64, 64)] * 2
    logits, seen = make(tokens, vocabulary, dtype=SINGLE), make(tokens, vocabulary, dtype=torch.bool)
    scale = make(1, dtype=SINGLE)
    return [
        (ops.topk_softmax_.default, weights, ids, make(tokens, 8, dtype=INT), make(tokens, experts), True),
        (ops.grouped_topk.default, make(tokens, 256), make(256, dtype=SINGLE), 8, 4, 8, True, 2.5, True),
        (ops.moe_align_block_size.default, ids, experts, 64, None, False),
        (ops.moe_align_block_size_.default, ids, experts, 64, names, *blocks),
        (ops.moe_sum_.default, make(tokens, 8, width), x),
        (ops.fused_experts.default, x, w1, w2, weights, ids, "silu", *[None] * 5),
        (ops.fused_experts.default, x, *codes, weights, ids, "silu", None, None, None, *by_block),
        (ops.fused_experts_.default, x, w1, w2, weights, ids, "gelu", names, *biases, None, None),
        (ops.act_and_mul.default, x, "silu"),
        (ops.act_and_mul_backward.default, make(tokens, width // 2), x, "relu"),
        (ops.clamped_swiglu_.default, make(tokens, width), x, x, 7.0),
        (ops.rotary_pos_emb.default, q, k, *angles, positions, False),
        (ops.rotary_pos_emb_.default, q, None, *angles, positions, True),
        (ops.quantize.default, x, False, FP8, 128, 1e-10, None, False, True),
        (ops.quantize.default, x, True, torch.int8, None, 1e-10, scale, True, False),
        (ops.quantize_static.default, x, scale, FP8),
        (ops.fp8_scale.default, x, 1e-10),
        (
            ops.rms_norm_quantize.default,
            x,
            make(width),
            make(tokens, width),
            1e-6,
            FP8,
            None,
            0.1,
            scale,
            False,
            False,
        ),
        (ops.rms_norm_quantize.default, x, make(width), None, 1e-6, FP8, 128, 0.1, None, False, False),
        (ops.repetition_penalties_.default, logits, seen, seen, by_token),
        (ops.top_k_top_p_.default, logits, positions, by_token),
        (ops.top_k_top_p_sample.default, logits, positions, by_token, by_token),
    ]


def small_calls():
    return calls_of(filled, tokens=3, width=256, experts=8, vocabulary=50)
