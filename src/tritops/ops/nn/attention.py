"""`F.scaled_dot_product_attention`, the one composite op that is served whole, together with its gradient.

Its leaves would not do. A device that has no fused attention never reaches one, and a leaf's backward could not know
whether we or PyTorch made the forward's dropout mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tritops.engines.attention.flash import Attention, is_small
from tritops.engines.elementwise import pointwise
from tritops.engines.layout import broadcast, strides_like
from tritops.engines.reduction import combiners, reduce
from tritops.runtime import torch_private
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor, dense_strides
from tritops.runtime.registry import register, step

MAX_WIDTH = 256


def _as_4d(x: Tensor) -> Tensor:
    """Indexed by batch, head, position and feature, with any missing dimensions of size 1."""
    return x.view((1,) * (4 - x.ndim) + x.shape, (0,) * (4 - x.ndim) + x.strides)


def _cast(plan: Builder, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else pointwise.copy(plan, plan.empty(x.shape, dtype, result_strides(x, x.shape)), x)


def make_attention(
    inputs: Sequence[Tensor], mask: Tensor | None, dropout: Number, causal: bool, scale: Number | None
) -> Attention:
    """Checks the mask's shape and broadcasts it to the scores, and fills in the default scale."""
    q, k, v = inputs
    if mask:
        scores = q.view((*q.shape[:-1], k.shape[-2]))
        require(not causal)
        require(mask.ndim >= 2 and broadcast([scores, mask]) == scores.shape, "the mask has another shape")
        mask = _as_4d(mask.view(scores.shape, mask.broadcast_strides(scores.shape)))
    return Attention(_as_4d(q), _as_4d(k), _as_4d(v), mask, dropout, causal, scale or 1 / math.sqrt(q.shape[-1]))


def attention(
    plan: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: Number,
    causal: bool,
    scale: Number | None,
    enable_gqa: bool,
) -> list[Tensor]:
    """Returns the output, then what the backward needs: the result in the dtype of the kernel, and the statistics."""
    require(q.dtype is k.dtype is v.dtype and (mask is None or mask.dtype in (torch.bool, torch.float32, q.dtype)))
    require(q.dtype in (*HALVES, torch.float32), "unsupported dtype")
    require(q.numel and k.numel and v.numel, "empty")
    require(2 + enable_gqa <= q.ndim == k.ndim == v.ndim <= 4, "unsupported rank")
    require(q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1], "the batches or heads differ")
    heads, kv_heads = _as_4d(q).shape[1], _as_4d(k).shape[1]
    require(q.shape[-1] == k.shape[-1] and (heads % kv_heads == 0 if enable_gqa else kv_heads in (1, heads)))
    require(dropout.within(0, 1) and not dropout.equals(1), "nothing to draw")
    require(max(k.shape[-1], v.shape[-1]) <= MAX_WIDTH, "the heads are too wide")
    # PyTorch's fused kernels round the weights as ours does. What they refuse it computes in fp32, and so do we.
    # Tiny calls do too, and so share few kernels.
    fused = q.ndim == 4 and (enable_gqa or kv_heads == heads) and not is_small(q, k, v)
    fused &= all(x.strides[-1] == 1 and x.shape[-1] % 8 == 0 for x in (q, k, v))
    compute, shape = q.dtype if fused else torch.float32, (*q.shape[:-1], v.shape[-1])
    call = make_attention([_cast(plan, x, compute) for x in (q, k, v)], mask, dropout, causal, scale)
    result, saved = plan.empty(shape, compute, result_strides(q, shape)), plan.empty(call.saved_shape, torch.float32)
    call.forward(plan, _as_4d(result), saved)
    return [_cast(plan, result, q.dtype), result, saved]


def result_strides(like: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As PyTorch's fused kernels lay out their results: in the order of `like`, with the features innermost."""
    order = sorted(range(like.ndim - 1), key=strides_like(like).__getitem__, reverse=True)
    return dense_strides(shape, [*order, like.ndim - 1])


def sum_like(plan: Builder, grad_scores: Tensor, term: Tensor) -> Tensor:
    """The gradient of a term that was broadcast to the scores."""
    if (grad_scores.shape, grad_scores.dtype) == (term.shape, term.dtype):
        return grad_scores
    total, padded = plan.empty(term.shape, term.dtype), (1,) * (grad_scores.ndim - term.ndim) + term.shape
    summed = [dim for dim, size in enumerate(padded) if size == 1]
    reduce.apply(plan, reduce.Reduction(combiners.SUM, torch.float32), [total.view(padded)], [grad_scores], summed)
    return total


@step(
    "attention_backward(Tensor grad, Tensor result, Tensor saved, Tensor q, Tensor k, Tensor v, Tensor? mask,"
    " float dropout, bool causal, float? scale, bool for_mask) -> Tensor[]"
)
def attention_backward(
    plan: Builder,
    grad: Tensor,
    result: Tensor,
    saved: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: Number,
    causal: bool,
    scale: Number | None,
    for_mask: bool,
) -> list[Tensor]:
    """The gradients of q, k and v, and with `for_mask` that of the mask."""
    grad, *inputs = (_cast(plan, x, result.dtype) for x in (grad, q, k, v))
    grads = [plan.empty(x.shape, x.dtype, result_strides(x, x.shape)) for x in inputs]
    call = make_attention(inputs, mask, dropout, causal, scale)
    arguments = [*map(_as_4d, grads)], _as_4d(grad), _as_4d(result), saved
    if not (mask and for_mask):
        call.backward(plan, *arguments)
        return [_cast(plan, x, q.dtype) for x in grads]
    shape = *q.shape[:-1], k.shape[-2]
    # Terms that are yet to be summed are rounded no more than the kernel's others are.
    dtype = mask.dtype if mask.shape == shape else torch.promote_types(mask.dtype, result.dtype)
    grad_scores = plan.empty(shape, dtype)
    call.backward(plan, *arguments, _as_4d(grad_scores))
    return [*(_cast(plan, x, q.dtype) for x in grads), sum_like(plan, grad_scores, mask)]


class _Attention(torch.autograd.Function):
    """Attaches the gradient to a finished forward. It runs on our kernels even if the library is switched off since."""

    @staticmethod
    def forward(context: Any, steps: Steps, results: list[torch.Tensor], *arguments: Any) -> torch.Tensor:
        output, result, saved = results
        q, k, v, mask, dropout, causal, scale = arguments
        context.steps, context.options = steps, (dropout, causal, scale)
        context.save_for_backward(result, saved, q, k, v, mask)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_mask = context.needs_input_grad[5]
        arguments = grad.resolve_neg(), *context.saved_tensors, *context.options, for_mask
        grad_q, grad_k, grad_v, *further = context.steps.run(attention_backward, *arguments)
        return None, None, grad_q, grad_k, grad_v, further[0] if for_mask else None, None, None, None


def _with_gradient(
    steps: Steps, results: list[torch.Tensor], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any
) -> torch.Tensor:
    mask, dropout, causal, scale, _enable_gqa = rest
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask)):
        return _Attention.apply(steps, results, q, k, v, mask, dropout, causal, scale)
    return results[0]


def _require_differentiable(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    *rest: object,
    **named: object,
) -> None:
    # A checkpointed block may be recomputed after the library is switched, and must save the same tensors and draw the
    # same mask again. Only PyTorch's kernel is there both times.
    recomputed = torch_private.saves_through_hooks() or (dropout_p and torch_private.is_inside_autograd())
    require(not recomputed, "it may be recomputed")
    switches = torch.backends.cuda
    fused = switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()
    require(fused, "only the math backend is allowed")


register(
    torch_private.schemas("scaled_dot_product_attention")[0],
    attention,
    continuation=_with_gradient,
    composite=_require_differentiable,
)
