"""Attention over packed sequences and paged caches, with the gradient for packed ones."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.attention.spans import MAX_LENGTH
from tritops.engines.attention.varlen import Varlen
from tritops.engines.elementwise import pointwise
from tritops.engines.language import Tile, Tuple
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.combiners import shift_of
from tritops.ops.fused.attention import DTYPES
from tritops.ops.nn.attention import MAX_WIDTH
from tritops.ops.serving import attention_in_torch
from tritops.ops.serving.attention_checks import check_backward, check_call
from tritops.ops.serving.checks import require_valid
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import custom_op, register_fake

MAX_LATENT_WIDTH = 512
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, Tensor? block_table,"
    " Tensor? q_v, Tensor? alibi_slopes, Tensor? sinks, Tensor? k_descale, Tensor? v_descale, SymInt max_seqlen_q,"
    " SymInt max_seqlen_k, float scale, float? softcap, int keys_before, int keys_after, int num_splits, bool e5m2"
)


def _require_kernels(call: Varlen) -> None:
    q, softcap = call.q, call.softcap
    require(all(x.dtype in DTYPES for x in (q, call.sinks, call.alibi_slopes) if x), "unsupported dtype")
    value_limit = MAX_LATENT_WIDTH if call.q_v else MAX_WIDTH
    require(q.shape[2] <= MAX_WIDTH and call.v.shape[-1] <= value_limit, "the heads are too wide")
    require(q.shape[0] * call.group_size < MAX_LENGTH and call.capacity < MAX_LENGTH, "the sequences are too long")
    require(not (softcap and call.q_v), "a soft cap beside q_v")
    require(softcap is None or (softcap.within(0, math.inf) and not softcap.equals(0) and not softcap.equals(math.inf)))


def _attend(plan: Builder, call: Varlen, result: Tensor) -> Tensor:
    _require_kernels(call)
    tokens, heads, _ = call.q.shape
    lse = plan.empty((heads, tokens), torch.float32)
    if tokens:
        call.forward(plan, result, lse)
    return lse


@custom_op(
    f"varlen_attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    attention_in_torch.forward,
    differentiable=True,
    comparable=True,
)
def forward(plan: Builder, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns the result and the log-sum-exp."""
    require_valid(check_call, call := Varlen(*arguments))
    result = plan.empty((*call.q.shape[:2], call.v.shape[-1]), call.q.dtype)
    return result, _attend(plan, call, result)


@custom_op(
    f"varlen_attention_into(Tensor(a!) out, {_ARGUMENTS}) -> Tensor", attention_in_torch.forward_into, comparable=True
)
def forward_into(plan: Builder, out: Tensor, *arguments: Any) -> Tensor:
    require_valid(check_call, call := Varlen(*arguments), out)
    require(not out.may_overlap_itself(), "output overlaps itself")
    plan.bump([out])
    return _attend(plan, call, out)


@triton.jit
def _sink_term(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    """dS = P * (dP - delta), for a key whose value, and so dP, is zero. The extra is the sink."""
    lse, delta = values
    return -tl.exp(extras[0].to(tl.float32) - shift_of(lse)) * delta


def _sinks_gradient(plan: Builder, sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    grad = plan.empty(sinks.shape, sinks.dtype)
    if not lse.numel:
        return pointwise.fill(plan, grad, 0)
    reduction = reduce.Reduction(combiners.SUM, torch.float32, term=_sink_term)
    reduce.apply(plan, reduction, [grad.unsqueeze(1)], [lse, deltas], [1], extras=[sinks.unsqueeze(1)])
    return grad


@custom_op(
    f"varlen_attention_backward(Tensor grad, Tensor? grad_lse, Tensor result, Tensor lse, {_ARGUMENTS}) -> Tensor[]",
    attention_in_torch.backward,
    comparable=True,
)
def backward(
    plan: Builder, grad: Tensor, grad_lse: Tensor | None, result: Tensor, lse: Tensor, *rest: Any
) -> list[Tensor]:
    """The gradients of q, k and v, and then that of any sinks."""
    require_valid(check_backward, call := Varlen(*rest), grad, grad_lse, result, lse)
    _require_kernels(call)
    grads = [plan.empty(x.shape, x.dtype) for x in (call.q, call.k, call.v)]
    deltas = call.backward(plan, grads, grad, grad_lse, result, lse)
    return [*grads, _sinks_gradient(plan, call.sinks, lse, deltas)] if call.sinks else grads


register_fake("varlen_attention", attention_in_torch.empty_results)
register_fake("varlen_attention_into", attention_in_torch.empty_lse)
register_fake("varlen_attention_backward", attention_in_torch.empty_gradients)
