"""Quantization of activations. Each function gives codes and fp32 scales, whose product is near the exact value."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tritops.fused.serving.inference import call

FP8, INT8 = torch.float8_e4m3fn, torch.int8
_LEAST_FOR_UE8M0 = 448e-10  # No scale that is a power of two is below 1e-10.
_TINY = 1e-30  # Where vLLM has no least scale.


def _floor(dtype: torch.dtype) -> float:
    """The least magnitude for which a scale is made. It gives vLLM's least scale."""
    return 2.0**-9 if dtype == FP8 else 127 * 2.0**-23


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    *,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """With the one `scale` that is given, or else with one that is found for the tensor, or for each token.

    Args:
        scale_ub: One number, which bounds the magnitude that a token's scale is made for. Larger values saturate.
    """
    if scale is None and use_per_token_if_dynamic:
        return call("quantize", input, False, FP8, None, _floor(FP8), scale_ub, False, False)
    if scale_ub is not None:
        raise ValueError("scale_ub bounds only the scales that are found for each token")
    scale = call("fp8_scale", input, _TINY) if scale is None else scale
    return call("quantize_static", input, scale, FP8), scale


def scaled_int8_quant(
    input: Tensor, scale: Tensor | None = None, azp: None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, None]:
    """With the one `scale` that is given, or else with one for each token. The last result is the absent zero point."""
    if azp is not None or not symmetric:
        raise NotImplementedError("tritops has no asymmetric quantization")
    if scale is not None:
        return call("quantize_static", input, scale, INT8), scale, None
    codes, scales = call("quantize", input, False, INT8, None, _TINY, None, False, False)
    return codes, _as_matrix(scales), None


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    *,
    use_ue8m0: bool = False,
) -> tuple[Tensor, Tensor]:
    """With a scale for each `group_size` elements of the last dimension.

    Args:
        eps: The least magnitude for which a scale is made.
        use_ue8m0: Round each scale up to a power of two.
    """
    eps = max(eps, _LEAST_FOR_UE8M0) if use_ue8m0 else eps
    return call("quantize", x, False, dtype or FP8, group_size, eps, None, use_ue8m0, column_major_scales)


def per_token_group_quant_int8(
    x: Tensor, group_size: int, eps: float = 1e-10, dtype: torch.dtype = INT8
) -> tuple[Tensor, Tensor]:
    return per_token_group_quant_fp8(x, group_size, eps, dtype)


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """`silu_and_mul(input)`, with a scale for each group. A group as wide as the result gives one for each token."""
    scaling = quant_dtype, group_size, _floor(quant_dtype), scale_ub, False, is_scale_transposed
    return call("quantize", input, True, *scaling)


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RMSNorm over the last dimension, with (tokens, 1) scales. A `residual` gains `input`, and is normalised."""
    return rms_norm_per_block_quant(input, weight, epsilon, quant_dtype, (1, *input.shape[-1:]), scale_ub, residual)


def rms_norm_per_block_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: Sequence[int],
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm_dynamic_per_token_quant` with (tokens, groups) scales, for a `group_size` of [1, columns]."""
    if not isinstance(group_size, (tuple, Sequence)) or len(group_size) != 2 or group_size[0] != 1:
        raise ValueError(f"group_size must be [1, columns], not {group_size}")
    scaling = quant_dtype, group_size[1], _floor(quant_dtype), scale_ub, False, is_scale_transposed
    codes, scales = call("rms_norm_quantize", input, weight, residual, epsilon, *scaling)
    return codes, _as_matrix(scales)
