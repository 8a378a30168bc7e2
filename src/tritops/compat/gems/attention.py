"""FlagGems' attention over packed sequences and paged caches, and its writes to those caches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from tritops import fused
from tritops.fused import flash_mla, reshape_and_cache, reshape_and_cache_flash

__all__ = [
    "concat_and_cache_mla",
    "flash_attn_varlen_func",
    "flash_mla",
    "reshape_and_cache",
    "reshape_and_cache_flash",
]

_FORMATS = {"fp8e4m3": "fp8_e4m3", "fp8e5m2": "fp8_e5m2"}


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str, scale: Tensor
) -> None:
    """FlagGems spells the formats of fp8 without an underscore."""
    fused.concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, _FORMATS.get(kv_cache_dtype, kv_cache_dtype), scale)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int | Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int | Tensor,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    s_aux: Tensor | None = None,
    num_splits: int = 0,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    fa_version: int = 2,
) -> Tensor | tuple[Tensor, Tensor]:
    """FlagGems orders the last arguments differently, and takes the longest lengths as tensors too.

    Reading one from a device would wait for it, so a bound that follows from the shapes stands in. The log-sum-exp
    of a query that sees no key is plus infinity there.
    """
    arguments = dict(locals())
    keys = k.shape[0] if block_table is None else block_table.shape[-1] * k.shape[1]
    for name, bound in ("max_seqlen_q", q.shape[0]), ("max_seqlen_k", keys):
        if isinstance(longest := arguments[name], Tensor):
            arguments[name] = int(longest) if longest.is_cpu else bound
    if not return_softmax_lse:
        return fused.flash_attn_varlen_func(**arguments)
    result, lse = fused.flash_attn_varlen_func(**arguments)
    return result, lse.masked_fill(lse.isneginf(), math.inf)
