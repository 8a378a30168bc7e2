"""FlagGems' norms with a residual, and the functions of its `modules` that its plugin for vLLM calls."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tritops import fused
from tritops.dispatch import custom_ops

__all__ = [
    "add_rms_norm",
    "fused_add_rms_norm",
    "gems_rms_forward",
    "gems_rope_forward",
    "gems_silu_and_mul",
    "skip_layer_norm",
]


def add_rms_norm(x1: Tensor, x2: Tensor, normalized_shape: Sequence[int], weight: Tensor, eps: float = 1e-5) -> Tensor:
    return fused.rms_norm(x1, normalized_shape, weight, eps, residual=x2, out_dtype=x1.dtype)[0]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, normalized_shape: Sequence[int], weight: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """In place: `residual` becomes the sum of the two, and `x` that sum normalised."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, residual, weight)):
        result, total = fused.rms_norm(x, normalized_shape, weight, eps, residual=residual, out_dtype=x.dtype)
        return x.copy_(result), residual.copy_(total)
    custom_ops.ops().add_rms_norm_.default(x, residual, normalized_shape, weight, eps)
    return x, residual


def skip_layer_norm(
    x: Tensor, residual: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> Tensor:
    return fused.layer_norm(x, normalized_shape, weight, bias, eps, residual=residual, out_dtype=x.dtype)[0]


def gems_rms_forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return fused.rms_norm(x, weight.shape, weight, eps, out_dtype=x.dtype)
    return fused_add_rms_norm(x, residual, weight.shape, weight, eps)


def gems_silu_and_mul(x: Tensor, y: Tensor) -> Tensor:
    return fused.silu_and_mul(x, y)


def gems_rope_forward(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    return fused.apply_rotary_pos_emb(query, key, cos, sin, position_ids, rotary_interleaved, inplace)
