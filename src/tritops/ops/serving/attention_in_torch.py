"""Attention over packed sequences and paged caches in PyTorch's ops, which never wait for the device.

The sequences are padded to `max_seqlen_q` and `max_seqlen_k`, and every score is kept in memory.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.engines.attention.varlen import Varlen
from tritops.ops.serving.attention_checks import check_backward, check_call
from tritops.ops.serving.checks import check_devices

Call = Any  # A `Varlen` that holds PyTorch's tensors and Python's numbers.


class Padding(NamedTuple):
    """Which row of a packed tensor stands at each position of each sequence."""

    lengths: Tensor  # (sequences, 1)
    rows: tuple[Tensor, ...]  # Indices of the shape (sequences, positions). A cache has two.
    exists: Tensor

    def check_fits(self, bound: str) -> None:
        fits = (self.lengths <= self.exists.shape[1]).all()
        torch.ops.aten._assert_async.msg(fits, f"a sequence is longer than {bound}")

    def pad(self, packed: Tensor) -> Tensor:
        """By sequence, head, position and feature, with zeros where no row stands."""
        if not packed.numel():
            return packed.new_zeros(*self.exists.shape, *packed.shape[-2:]).transpose(1, 2)
        padded = packed[tuple(row.where(self.exists, 0) for row in self.rows)]
        return padded.where(self.exists[..., None, None], 0).transpose(1, 2)

    def pack(self, padded: Tensor, rest: Tensor) -> Tensor:
        """The inverse of `pad`. `rest` has the rows that belong to no sequence."""
        packed = torch.cat([rest, rest.new_empty(1, *rest.shape[1:])])
        packed[self.rows[0].where(self.exists, len(rest))] = padded.transpose(1, 2).to(rest.dtype)
        return packed[:-1].clone()


def _packed(offsets: Tensor, tokens: int, longest: int) -> Padding:
    bounds = offsets.long().clamp(0, tokens)[:, None]
    position, lengths = torch.arange(min(longest, tokens), device=offsets.device), bounds.diff(dim=0).clamp(min=0)
    return Padding(lengths, (bounds[:-1] + position,), position < lengths)


def _paged(call: Call) -> Padding:
    blocks, block_size = call.k.shape[:2]
    capacity = call.block_table.shape[1] * block_size
    position = torch.arange(min(call.max_seqlen_k, capacity), device=call.k.device)
    lengths, block = call.seqused_k.long().clamp(0, capacity)[:, None], call.block_table[:, position // block_size]
    exists = (position < lengths) & (block >= 0) & (block < blocks)
    return Padding(lengths, (block.long(), (position % block_size).expand_as(block)), exists)


class Dense:
    """A call's operands and scores, by sequence and query head, in at least fp32."""

    def __init__(self, call: Call) -> None:
        self.call, self.dtype = call, torch.promote_types(call.q.dtype, torch.float32)
        self.queries = _packed(call.cu_seqlens_q, len(call.q), call.max_seqlen_q)
        is_packed = call.block_table is None
        keys = _packed(call.cu_seqlens_k, len(call.k), call.max_seqlen_k) if is_packed else _paged(call)
        self.queries.check_fits("max_seqlen_q")
        keys.check_fits("max_seqlen_k")
        query, key = (torch.arange(each.exists.shape[1], device=call.q.device) for each in (self.queries, keys))
        age = (query + keys.lengths - self.queries.lengths)[..., None] - key
        visible = self.queries.exists[..., None] & (key < keys.lengths)[:, None]
        if call.keys_before >= 0:
            visible = visible & (age <= call.keys_before)
        if call.keys_after >= 0:
            visible = visible & (-age <= call.keys_after)
        self.keys = keys._replace(exists=keys.exists & visible.any(1))
        self.q = self.queries.pad(call.q).to(self.dtype)
        self.k, self.v = self._for_each_head(call.k, call.k_descale), self._for_each_head(call.v, call.v_descale)
        scores = self.q @ self.k.mT
        if call.q_v is not None:
            scores = scores + self.queries.pad(call.q_v).to(self.dtype) @ self.v.mT
        scores = scores * call.scale
        self.capped = scores = scores if call.softcap is None else call.softcap * (scores / call.softcap).tanh()
        if call.alibi_slopes is not None:
            scores = scores - call.alibi_slopes.to(self.dtype)[..., None, None] * age.abs()[:, None]
        self.scores = scores.where(visible[:, None], -math.inf)

    def _for_each_head(self, x: Tensor, descale: Tensor | None) -> Tensor:
        padded = self.keys.pad(x)
        if x.dtype is torch.uint8:
            padded = padded.view(torch.float8_e5m2 if self.call.e5m2 else torch.float8_e4m3fn)
        padded = padded.to(self.dtype) if descale is None else padded.to(self.dtype) * descale[..., None, None]
        return padded.repeat_interleave(self.call.group_size, 1)

    def weights(self, lse: Tensor) -> Tensor:
        return (self.scores - lse.where(lse != -math.inf, 0)).exp()


def empty_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    call: Call = Varlen(*arguments)
    check_devices(*call)
    check_call(call)
    q, (tokens, heads, _) = call.q, call.q.shape
    lse = q.new_empty(heads, tokens, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(tokens, heads, call.v.shape[-1]), lse


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    result, lse = empty_results(*arguments)
    with torch.autocast(result.device.type, enabled=False):
        dense = Dense(Varlen(*arguments))
        sinks = lse.new_full((1,), -math.inf) if dense.call.sinks is None else dense.call.sinks.to(lse.dtype)
        padded_lse = dense.scores.logsumexp(3, keepdim=True).logaddexp(sinks[:, None, None])
        lse.copy_(dense.queries.pack(padded_lse, sinks.expand(lse.T.shape)[..., None])[..., 0].T)
        return dense.queries.pack(dense.weights(padded_lse) @ dense.v, result.zero_()), lse


def empty_lse(out: Tensor, *arguments: Any) -> Tensor:
    check_devices(out, *arguments)
    check_call(Varlen(*arguments), out)
    return empty_results(*arguments)[1]


def forward_into(out: Tensor, *arguments: Any) -> Tensor:
    empty_lse(out, *arguments)
    result, lse = forward(*arguments)
    out.copy_(result)
    return lse


def empty_gradients(grad: Tensor, grad_lse: Tensor | None, result: Tensor, lse: Tensor, *rest: Any) -> list[Tensor]:
    call: Call = Varlen(*rest)
    check_devices(grad, grad_lse, result, lse, *call)
    check_backward(call, grad, grad_lse, result, lse)
    return [x.new_empty(x.shape) for x in (call.q, call.k, call.v, call.sinks) if x is not None]


def backward(grad: Tensor, grad_lse: Tensor | None, result: Tensor, lse: Tensor, *rest: Any) -> list[Tensor]:
    grad_q, grad_k, grad_v, *grad_sinks = empty_gradients(grad, grad_lse, result, lse, *rest)
    with torch.autocast(result.device.type, enabled=False):
        dense = Dense(Varlen(*rest))
        call, queries, grad = dense.call, dense.queries, grad.to(dense.dtype)
        delta = (grad * result).sum(2) - (0 if grad_lse is None else grad_lse.T)
        weights, grads = dense.weights(queries.pad(lse.T[..., None])), queries.pad(grad)
        grad_scores = call.scale * weights * (grads @ dense.v.mT - queries.pad(delta[..., None]))
        if call.softcap is not None:
            grad_scores = grad_scores * (1 - (dense.capped / call.softcap) ** 2)
        for total in grad_sinks:
            total.copy_(-((call.sinks - lse.T.where(lse.T != -math.inf, 0)).exp() * delta).sum(0))
        by_group = (x.unflatten(1, (call.kv_heads, -1)).sum(2) for x in (grad_scores.mT @ dense.q, weights.mT @ grads))
        for_keys = [dense.keys.pack(padded, total.zero_()) for padded, total in zip(by_group, (grad_k, grad_v))]
        return [queries.pack(grad_scores @ dense.k, grad_q.zero_()), *for_keys, *grad_sinks]
