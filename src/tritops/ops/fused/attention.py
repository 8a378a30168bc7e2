"""Attention as models write it out: with sinks, a soft cap, a window, a bias and a dense mask."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.attention.flash import Attention, Extras
from tritops.engines.attention.scores import LOG2_E
from tritops.engines.attention.spans import MAX_LENGTH
from tritops.engines.elementwise import pointwise
from tritops.engines.language import Tile, Tuple
from tritops.engines.layout import SMALL, broadcast
from tritops.engines.reduction import combiners, reduce
from tritops.ops.fused import attention_in_torch
from tritops.ops.nn.attention import MAX_WIDTH, sum_like
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Shape, Tensor, dense_strides
from tritops.runtime.registry import layer_op

DTYPES = HALVES | {torch.float32}
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias, Tensor? sinks,"
    " float scale, float? softcap, bool causal, int? window, float mask_value"
)


def _over_scores(plan: Builder, x: Tensor | None, scores: Tensor) -> Tensor | None:
    """Broadcast to the scores. One whose keys lie apart, as in T5's bias, is copied so that tiles read whole lines."""
    if x is None:
        return None
    require(broadcast([scores, x]) == scores.shape)
    if x.ndim and x.shape[-1] > 1 and x.strides[-1] > 1 and x.numel > SMALL:
        x = pointwise.contiguous(
            plan, x.view([size if stride else 1 for size, stride in zip(x.shape, x.strides)], x.strides)
        )
    return x.view(scores.shape, x.broadcast_strides(scores.shape))


def _checked_call(
    plan: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: Number,
    softcap: Number | None,
    causal: bool,
    window: int | None,
    mask_value: Number,
) -> Attention:
    require(q.dtype is k.dtype is v.dtype and q.ndim == k.ndim == v.ndim == 4)
    require(all(x.dtype in DTYPES for x in (q, bias, sinks) if x), "unsupported dtype")
    require(mask is None or mask.dtype is torch.bool or mask.dtype in DTYPES, "unsupported dtype")
    require(q.numel and k.numel and v.numel, "empty")
    require(q.shape[::3] == k.shape[::3] and k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0)
    require(max(k.shape[3], v.shape[3]) <= MAX_WIDTH, "the heads are too wide")
    require(q.shape[2] + k.shape[2] < MAX_LENGTH, "the sequences are too long")
    require(sinks is None or sinks.shape == q.shape[1:2])
    require(softcap is None or (softcap.within(0, math.inf) and not softcap.equals(0) and not softcap.equals(math.inf)))
    require((window is None or window >= 1) and mask_value.fits(torch.float32))
    require(mask_value.within(-math.inf, 0), "the mask raises scores")  # Those past a sequence's end could overflow.
    scores = q.view((*q.shape[:3], k.shape[2]))
    extras = Extras(mask_value, softcap, window, sinks, _over_scores(plan, bias, scores))
    return Attention(q, k, v, _over_scores(plan, mask, scores), None, causal, scale, extras=extras)


def _positions_first(plan: Builder, shape: Shape, dtype: torch.dtype) -> Tensor:
    return plan.empty(shape, dtype, dense_strides(shape, attention_in_torch.POSITIONS_FIRST))


@layer_op(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", attention_in_torch.forward, differentiable=True)
def forward(plan: Builder, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns the result, and the statistics that the backward needs."""
    call = _checked_call(plan, *arguments)
    result = _positions_first(plan, (*call.q.shape[:3], call.v.shape[3]), call.q.dtype)
    saved = plan.empty(call.saved_shape, torch.float32)
    call.forward(plan, result, saved)
    return result, saved


@triton.jit
def _sink_term(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    """dS = P * (dP - delta), for a key whose value, and so dP, is zero. The extra is the sink."""
    log_sum, maximum, delta = values
    return -tl.exp2((extras[0].to(tl.float32) - maximum) * LOG2_E - log_sum) * delta


def _sinks_gradient(plan: Builder, sinks: Tensor, saved: Tensor, deltas: Tensor) -> Tensor:
    grad = plan.empty(sinks.shape, sinks.dtype)
    by_head, sink = (x.unsqueeze(0).unsqueeze(2) for x in (grad, sinks))
    reduction = reduce.Reduction(combiners.SUM, torch.float32, term=_sink_term)
    reduce.apply(plan, reduction, [by_head], [*saved.unbind(), *deltas.unbind()], [0, 2], extras=[sink])
    return grad


@layer_op(
    f"attention_backward(Tensor grad, Tensor result, Tensor saved, bool for_bias, {_ARGUMENTS}) -> Tensor[]",
    attention_in_torch.backward,
)
def backward(plan: Builder, grad: Tensor, result: Tensor, saved: Tensor, for_bias: bool, *rest: Any) -> list[Tensor]:
    """The gradients of q, k and v, then that of any sinks, and with `for_bias` that of the bias."""
    call, (q, k, v, _, bias, sinks, *_) = _checked_call(plan, *rest), rest
    require(grad.shape == result.shape == (*q.shape[:3], v.shape[3]) and grad.dtype is result.dtype is q.dtype)
    require(saved.shape == call.saved_shape and saved.dtype is torch.float32)
    grads = [_positions_first(plan, x.shape, x.dtype) for x in (q, k, v)]
    grad_scores = plan.empty((*q.shape[:3], k.shape[2]), bias.dtype) if bias and for_bias else None
    deltas = call.backward(plan, grads, grad, result, saved, grad_scores)
    if sinks:
        grads.append(_sinks_gradient(plan, sinks, saved, deltas))
    if grad_scores:
        grads.append(sum_like(plan, grad_scores, bias))
    return grads
