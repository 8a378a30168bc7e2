"""Attention over packed sequences and paged caches, under vLLM's names."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tritops.dispatch import custom_ops
from tritops.fused.rules import Context, Gradients, OpInputs, differentiable, for_product, refuse_gradient
from tritops.fused.serving.inference import call
from tritops.ops.serving import attention as _planners  # noqa: F401  (importing the ops registers them)
from tritops.ops.serving import attention_states as _merging  # noqa: F401
from tritops.ops.serving.checks import check_shape

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_TENSORS, _SINKS = 12, 9  # The op's first arguments are its tensors, and the sinks have this place among them.


def _save(ctx: Context, inputs: OpInputs, output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_TENSORS])


def _backward(ctx: Context, grad: Tensor | None, grad_lse: Tensor | None) -> Gradients:
    result, lse, *tensors = ctx.saved_tensors
    arguments = torch.zeros_like(result) if grad is None else grad, grad_lse, result, lse, *tensors, *ctx.options
    grads: list[Tensor | None] = [None] * (_TENSORS + len(ctx.options))
    for place, found in zip((0, 1, 2, _SINKS), torch.ops.tritops.varlen_attention_backward.default(*arguments)):
        grads[place] = found
    return tuple(grads)


_op = differentiable("varlen_attention", _save, _backward)


def _window(window_size: Sequence[int] | None, causal: bool) -> tuple[int, int]:
    if window_size is not None and (not isinstance(window_size, Sequence) or len(window_size) != 2):
        raise ValueError(f"window_size must be (left, right), not {window_size}")
    before, after = (-1, -1) if window_size is None else window_size
    return before, 0 if causal else after


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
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
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of a batch of sequences, whose last query is level with its last key.

    A query that sees no key gives zeros, and a log-sum-exp of minus infinity. Packed calls have gradients for `q`, `k`,
    `v` and `s_aux`. Dropout, attention probabilities, scheduler metadata and context parallelism raise an error.

    Args:
        q: (tokens, heads, width). Sequence i has the tokens from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`.
        k, v: (tokens, kv_heads, width) with `cu_seqlens_k`, or else (blocks, block_size, kv_heads, width).
        max_seqlen_q, max_seqlen_k: At least the lengths of the longest sequence.
        seqused_k, block_table: The number of keys that each sequence has in the cache, and its blocks in order.
        q_v: Its product with `v` is added to that of `q` and `k`, as in multi-head latent attention.
        softmax_scale: One over the root of the width of `q` and `q_v` together, by default.
        window_size: A query sees so many keys before its own and after it, where -1 is no limit.
        softcap: Unless it is 0, each score x becomes `softcap * tanh(x / softcap)`.
        alibi_slopes: (heads,) or (sequences, heads). Times a key's distance, it is subtracted from the capped score.
        deterministic, fa_version: The same kernels serve versions 2 and 3, and always repeat bit for bit.
        return_softmax_lse: Also return the log-sum-exp of the scores, as (heads, tokens).
        q_descale, k_descale, v_descale: The scales of the operands that are of fp8, as (sequences, kv_heads).
        num_splits: How many programs share the keys of a tile of queries. With 0 it follows from the batch.
        s_aux: A sink for each head: one further score, which takes part in the softmax and has no value.
    """
    if dropout_p or return_attn_probs or scheduler_metadata is not None:
        raise NotImplementedError("dropout_p, return_attn_probs and scheduler_metadata are not supported")
    if cp_world_size != 1 or cp_rank or cp_tot_seqused_k is not None:
        raise NotImplementedError("cp_world_size, cp_rank and cp_tot_seqused_k are not supported")
    if fa_version not in (2, 3):
        raise ValueError(f"fa_version must be 2 or 3, not {fa_version}")
    if isinstance(max_seqlen_q, Tensor) or isinstance(max_seqlen_k, Tensor):
        raise TypeError("max_seqlen_q and max_seqlen_k must be ints, and come before cu_seqlens_q and cu_seqlens_k")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or 0 for none, not {softcap}")
    if torch.uint8 in (k.dtype, v.dtype):
        raise TypeError("view a cache of bytes as torch.float8_e4m3fn or torch.float8_e5m2, to say which it holds")
    if softmax_scale is None:
        softmax_scale = (q.shape[-1] + (0 if q_v is None else q_v.shape[-1]) or 1) ** -0.5

    is_fp8, e5m2 = k.dtype in _FP8 and v.dtype is k.dtype, k.dtype is torch.float8_e5m2
    if is_fp8 or out is not None or block_table is not None or q_v is not None:
        refuse_gradient("attention with out, block_table, q_v or fp8", (q, k, v, q_v, s_aux, out))
    elif torch.is_autocast_enabled(q.device.type):
        q, k, v = map(for_product, (q, k, v))
    if alibi_slopes is not None:
        refuse_gradient("alibi_slopes", (alibi_slopes,))
    if not is_fp8:
        if k.dtype is not q.dtype:
            raise TypeError(f"k must be of q's {q.dtype}, or k and v of one format of fp8, not {k.dtype} and {v.dtype}")
        k_descale = v_descale = None
    else:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
        if q.dtype in _FP8:
            q = q.to(torch.bfloat16 if out is None else out.dtype)
            if q_descale is not None:
                k_descale = q_descale if k_descale is None else q_descale * k_descale

    tensors = (
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_k,
        block_table,
        q_v,
        alibi_slopes,
        s_aux,
        k_descale,
        v_descale,
    )
    options = (
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        softcap or None,
        *_window(window_size, causal),
        num_splits,
        e5m2,
    )
    if out is None:
        result, lse = _op(*tensors, *options)
    else:
        result, lse = out, custom_ops.ops().varlen_attention_into.default(out, *tensors, *options)
    return (result, lse) if return_softmax_lse else result


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
) -> None:
    """Write the result of attention over two sets of keys together, given the result over each.

    Results are (tokens, heads, width), and log-sum-exps (heads, tokens). A side whose log-sum-exp is infinite saw no
    key. Either output may be one of the inputs.
    """
    call("merge_attn_states", output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse)


def flash_mla(
    q: Tensor,
    block_table: Tensor,
    blocked_k: Tensor,
    max_seqlen_pad: int | None,
    block_size: int,
    b: int,
    s_q: int,
    cache_seqlens: Tensor,
    h_q: int,
    h_kv: int | None,
    d: int,
    dv: int,
    causal: bool,
    *,
    softmax_scale: float | None = None,
) -> Tensor:
    """Multi-head latent attention over a paged cache, as (b, s_q, h_q, dv). A key's first `dv` features are its value.

    Args:
        q: (b, s_q, h_q, d).
        blocked_k: (blocks, block_size, h_kv, d), or (blocks, block_size, d) as `concat_and_cache_mla` writes it.
        max_seqlen_pad: At least the longest of `cache_seqlens`. None stands for all that `block_table` covers.
        cache_seqlens: The number of keys of each sequence, with those of its new tokens.
        softmax_scale: `1 / sqrt(d)` by default.
    """
    cache = blocked_k.unsqueeze(2) if blocked_k.ndim == 3 else blocked_k
    check_shape("q", q, [b, s_q, h_q, d])
    check_shape("blocked_k", cache, ["blocks", block_size, "h_kv" if h_kv is None else h_kv, d])
    if not 0 < dv < d:
        raise ValueError(f"dv must lie between 0 and d, which is {d}, but it is {dv}")
    (q_v, q_pe), (latents, k_pe) = (x.split_with_sizes((dv, d - dv), -1) for x in (q.flatten(0, 1), cache))
    offsets = torch.arange(0, (b + 1) * (s_q or 1), s_q or 1, dtype=torch.int32, device=q.device)
    longest = block_table.shape[-1] * block_size if max_seqlen_pad is None else max_seqlen_pad
    result = flash_attn_varlen_func(
        q_pe,
        k_pe,
        latents,
        s_q,
        offsets,
        longest,
        seqused_k=cache_seqlens,
        q_v=q_v,
        softmax_scale=softmax_scale,
        causal=causal,
        block_table=block_table,
    )
    assert isinstance(result, Tensor)
    return result.view(b, s_q, h_q, dv)
