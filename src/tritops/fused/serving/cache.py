"""Writes to a paged cache, under vLLM's names.

Token i goes to slot `slot_mapping[i]`, which is `block * block_size + position`. A slot that is negative or past the
cache's end is padding, and so is a token past the end of `slot_mapping`.

With a `kv_cache_dtype` of "auto" the cache has the tokens' dtype, and has no scale. With "fp8", "fp8_e4m3" or
"fp8_e5m2" it is of that format or of uint8, and gets each entry divided by its scale, rounded and saturated.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tritops.fused.rules import refuse_gradient
from tritops.fused.serving.inference import call
from tritops.ops.serving import cache as _planners  # noqa: F401  (importing the ops registers them)

_FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _stored(cache: Tensor, kv_cache_dtype: str, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The cache and its scale as the ops take them."""
    if not isinstance(cache, Tensor):
        raise TypeError(f"a cache must be a tensor, not {type(cache).__name__}")
    if kv_cache_dtype == "auto":
        if cache.dtype in _FORMATS.values():
            raise TypeError(f'a cache of {cache.dtype} needs its format as kv_cache_dtype, not "auto"')
        return cache, None
    if kv_cache_dtype not in _FORMATS:
        raise ValueError(f"kv_cache_dtype must be one of {['auto', *_FORMATS]}, not {kv_cache_dtype!r}")
    if not isinstance(scale, Tensor):
        raise TypeError(f"a cache of fp8 needs its scale as a tensor, not {type(scale).__name__}")
    scale = scale.detach() if scale.requires_grad else scale  # Models keep it as a parameter.
    if cache.dtype is torch.uint8:
        return cache, scale
    if cache.dtype is not _FORMATS[kv_cache_dtype]:
        raise TypeError(f"a cache of {cache.dtype} cannot hold {kv_cache_dtype}")
    return cache.view(torch.uint8), scale


def _interleaved(key_cache: Tensor, value_cache: Tensor) -> Tensor | None:
    """Both caches as one tensor, if the values begin among the keys in memory."""
    if torch.compiler.is_compiling() or key_cache.ndim != 4:
        return None
    distance = value_cache.storage_offset() - key_cache.storage_offset()
    if not 0 < distance < key_cache.shape[0] * (strides := key_cache.stride())[0]:
        return None
    alike = (value_cache.dtype, value_cache.shape, value_cache.stride()) == (key_cache.dtype, key_cache.shape, strides)
    if not alike or key_cache.untyped_storage() is not value_cache.untyped_storage():
        return None
    return key_cache.as_strided((2, *key_cache.shape), (distance, *strides))


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Write tokens to caches in the layout of vLLM's `paged_attention` kernels.

    Args:
        key, value: (tokens, heads, width).
        key_cache: (blocks, heads, width / x, block_size, x).
        value_cache: (blocks, heads, width, block_size).
        k_scale, v_scale: One fp32 number, or one for each head.
    """
    key_cache, k_scale = _stored(key_cache, kv_cache_dtype, k_scale)
    value_cache, v_scale = _stored(value_cache, kv_cache_dtype, v_scale)
    rest = slot_mapping, k_scale, v_scale, kv_cache_dtype == "fp8_e5m2"
    call("reshape_and_cache", key, value, key_cache, value_cache, *rest)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Write tokens to caches in the layout that `flash_attn_varlen_func` reads.

    Args:
        key, value: (tokens, heads, width).
        key_cache, value_cache: (blocks, block_size, heads, width), with any strides.
        k_scale, v_scale: One fp32 number, or one for each head.
    """
    key_cache, k_scale = _stored(key_cache, kv_cache_dtype, k_scale)
    value_cache, v_scale = _stored(value_cache, kv_cache_dtype, v_scale)
    rest = slot_mapping, k_scale, v_scale, kv_cache_dtype == "fp8_e5m2"
    if (kv_cache := _interleaved(key_cache, value_cache)) is None:
        call("reshape_and_cache_flash", key, value, key_cache, value_cache, *rest)
    else:
        refuse_gradient("reshape_and_cache_flash", (key, value, kv_cache))
        call("reshape_and_cache_interleaved", key, value, kv_cache, *rest)


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    scale: Tensor | None = None,
) -> None:
    """Write each token's latent vector, and then its rotary key, to the cache of multi-head latent attention.

    Args:
        kv_c: (tokens, kv_lora_rank).
        k_pe: (tokens, pe_dim).
        kv_cache: (blocks, block_size, kv_lora_rank + pe_dim).
        scale: One fp32 number.
    """
    kv_cache, scale = _stored(kv_cache, kv_cache_dtype, scale)
    e5m2 = kv_cache_dtype == "fp8_e5m2"
    call("concat_and_cache_mla", kv_c, k_pe, kv_cache, slot_mapping, scale, e5m2)
