"""What the arguments of attention over packed sequences and paged caches must be."""

from __future__ import annotations

import torch

from tritops.engines.attention.varlen import Varlen
from tritops.ops.fused.routing import INDICES
from tritops.ops.serving.checks import AnyTensor, check_dtype, check_shape, check_written
from tritops.runtime.dtypes import FLOATS


def _check_broadcasts(name: str, x: AnyTensor | None, sequences: int, heads: int) -> None:
    if x is not None and (x.ndim > 2 or any(a != 1 and a != b for a, b in zip(x.shape[::-1], (heads, sequences)))):
        raise ValueError(f"{name} must broadcast to ({sequences}, {heads}), which {tuple(x.shape)} does not")


def _check_sequences(call: Varlen) -> None:
    for name in "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table":
        check_dtype(name, getattr(call, name), INDICES)
    check_shape("cu_seqlens_q", call.cu_seqlens_q, ["sequences + 1"])
    if call.sequences < 0:
        raise ValueError("cu_seqlens_q must have one more entry than there are sequences, but it is empty")
    is_packed = call.cu_seqlens_k is not None
    if is_packed != (call.seqused_k is None) or is_packed != (call.block_table is None):
        raise ValueError("give either cu_seqlens_k for packed keys, or seqused_k and block_table for a paged cache")
    check_shape("going by cu_seqlens_q, cu_seqlens_k", call.cu_seqlens_k, [call.sequences + 1])
    check_shape("going by cu_seqlens_q, seqused_k", call.seqused_k, [call.sequences])
    check_shape("block_table", call.block_table, [call.sequences, "blocks of a sequence"])
    for name in "max_seqlen_q", "max_seqlen_k", "num_splits":
        if getattr(call, name) < 0:
            raise ValueError(f"{name} cannot be negative")


def check_call(call: Varlen, out: AnyTensor | None = None) -> None:
    """The call's tensors are PyTorch's in a fallback. Keys and values of fp8 come as their bytes."""
    q, k, v = call.q, call.k, call.v
    _check_sequences(call)
    check_dtype("q", q, FLOATS)
    check_dtype("k", k, [q.dtype, torch.uint8])
    check_dtype("v", v, [k.dtype])
    check_shape("q", q, ["tokens", "heads", "width"])
    tokens, heads, width = q.shape
    check_shape("k", k, [*(["tokens"] if call.block_table is None else ["blocks", "block_size"]), "kv_heads", width])
    check_shape("v", v, [*k.shape[:-1], "value width"])
    if any(size == 0 for size in (heads, *k.shape[1:], v.shape[-1])):
        raise ValueError("heads, widths and the block size must be at least 1")
    if heads % call.kv_heads:
        raise ValueError(f"the {heads} heads of q must be a multiple of the {call.kv_heads} of k")
    for name, x in ("q_v", call.q_v), ("out", out):
        check_dtype(name, x, [q.dtype])
        check_shape(name, x, [tokens, heads, v.shape[-1]])
    check_written("out", out)
    check_dtype("s_aux", call.sinks, FLOATS)
    check_shape("s_aux", call.sinks, [heads])
    check_dtype("alibi_slopes", call.alibi_slopes, FLOATS)
    _check_broadcasts("alibi_slopes", call.alibi_slopes, call.sequences, heads)
    for name, descale in ("k_descale", call.k_descale), ("v_descale", call.v_descale):
        check_dtype(name, descale, [torch.float32])
        _check_broadcasts(name, descale, call.sequences, call.kv_heads)


def check_backward(
    call: Varlen, grad: AnyTensor, grad_lse: AnyTensor | None, result: AnyTensor, lse: AnyTensor
) -> None:
    check_call(call)
    extras = call.block_table, call.q_v, call.k_descale, call.v_descale
    if call.k.dtype is torch.uint8 or any(x is not None for x in extras):
        raise ValueError("attention has no gradient with a block table, q_v or fp8")
    tokens, heads, _ = call.q.shape
    for name, x in ("grad", grad), ("result", result):
        check_dtype(name, x, [call.q.dtype])
        check_shape(name, x, [tokens, heads, call.v.shape[-1]])
    for name, x in ("grad_lse", grad_lse), ("lse", lse):
        check_dtype(name, x, [torch.promote_types(call.q.dtype, torch.float32)])
        check_shape(name, x, [heads, tokens])
