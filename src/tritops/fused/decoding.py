"""Attention for one generated token, in a form that a CUDA graph can capture once and replay for every token."""

from __future__ import annotations

import math

from torch import Tensor

from tritops.dispatch import custom_ops
from tritops.fused.rules import refuse_gradient
from tritops.ops.fused import decode_attention as _planners  # noqa: F401  (importing the op registers it)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    length: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Write a token's key and value to the caches at position `length`, and attend over positions 0 to `length`.

    The result has the shape of `q`, and its `transpose(1, 2)` is contiguous. It has no gradient. A head whose scores
    are all minus infinity gives NaN, or zero beside a sink.

    Args:
        q: (batch, heads, 1, width). Consecutive heads may share one head of keys and values.
        k, v: The new token's, (batch, kv_heads, 1, width).
        key_cache, value_cache: (batch, kv_heads, capacity, width). What lies past `length` does not matter.
        length: One int64 on the device: the positions that the caches held before this token. It is not advanced.
            If it is outside [0, capacity), nothing is written and the result is NaN.
        mask: Floats that are added to the scores, or bools that are true where a score is kept. It broadcasts to
            (batch, heads, 1, capacity).
        scale: `1 / sqrt(width)` by default.
        softcap: Replaces each score x by `softcap * tanh(x / softcap)`, before the mask.
        window: Only so many positions are seen, of which the new token's is the last.
        sinks: One further score for each head of `q`, which takes part in the softmax and has no value.
    """
    if not isinstance(length, Tensor):
        raise TypeError(f"length must be an int64 tensor on the device, not {type(length).__name__}")
    tensors = q, k, v, key_cache, value_cache, length, mask, sinks
    refuse_gradient("decode_attention", tensors)
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    return custom_ops.ops().decode_attention.default(*tensors, scale, softcap, window)
