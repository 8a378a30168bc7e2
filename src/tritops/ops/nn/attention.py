"""`F.scaled_dot_product_attention`, the one composite op that is served whole, with a gradient of our own.

Its leaves would not do. A device that has no fused attention never reaches one, and a leaf's backward could not know
whether we or PyTorch drew the forward's dropout mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tritops.engines.attention.flash import Attention, is_small
from tritops.engines.elementwise import pointwise
from tritops.engines.layout import broadcast, strides_like
from tritops.runtime import torch_private
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor, dense_strides
from tritops.runtime.registry import register, step

MAX_WIDTH = 256


def _by_head(x: Tensor) -> Tensor:
    return x.view((1,) * (4 - x.ndim) + x.shape, (0,) * (4 - x.ndim) + x.strides)


def _cast(plan: Builder, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else pointwise.copy(plan, plan.empty(x.shape, dtype, result_strides(x, x.shape)), x)


def problem_of(
    inputs: Sequence[Tensor], mask: Tensor | None, dropout: Number, causal: bool, scale: Number | None
) -> Attention:
    q, k, v = inputs
    if mask:
        scores = q.view((*q.shape[:-1], k.shape[-2]))
        require(mask.dtype in (torch.bool, torch.float32, q.dtype) and not causal)
        require(mask.ndim >= 2 and broadcast([scores, mask]) == scores.shape, "the mask has another shape")
        mask = _by_head(mask.view(scores.shape, mask.broadcast_strides(scores.shape)))
    return Attention(_by_head(q), _by_head(k), _by_head(v), mask, dropout, causal, scale or 1 / math.sqrt(q.shape[-1]))


def attention(
    plan: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: Number,
    causal: bool,
    scale: Number | None,
    grouped: bool,
) -> list[Tensor]:
    require(q.dtype is k.dtype is v.dtype)
    require(q.dtype in (*HALVES, torch.float32), "unsupported dtype")
    require(q.numel and k.numel and v.numel, "empty")
    require(2 + grouped <= q.ndim == k.ndim == v.ndim <= 4, "unsupported rank")
    require(q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1], "the batches or heads differ")
    heads, shared = _by_head(q).shape[1], _by_head(k).shape[1]
    require(q.shape[-1] == k.shape[-1] and (heads % shared == 0 if grouped else shared in (1, heads)))
    require(dropout.within(0, 1) and not dropout.equals(1), "nothing to draw")
    require(max(k.shape[-1], v.shape[-1]) <= MAX_WIDTH, "the heads are too wide")
    # PyTorch's fused kernels round the weights as ours does. What they refuse it computes in fp32, and so do we.
    # Tiny calls do too, and so share few kernels.
    fused = q.ndim == 4 and (grouped or shared == heads) and not is_small(q, k, v)
    fused &= all(x.strides[-1] == 1 and x.shape[-1] % 8 == 0 for x in (q, k, v))
    compute, shape = q.dtype if fused else torch.float32, (*q.shape[:-1], v.shape[-1])
    problem = problem_of([_cast(plan, x, compute) for x in (q, k, v)], mask, dropout, causal, scale)
    result, saved = plan.empty(shape, compute, result_strides(q, shape)), plan.empty(problem.saved_shape, torch.float32)
    problem.forward(plan, _by_head(result), saved)
    return [_cast(plan, result, q.dtype), result, saved]


def result_strides(model: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As PyTorch's fused kernels lay out their results: in the model's order, with the features innermost."""
    order = sorted(range(model.ndim - 1), key=strides_like(model).__getitem__, reverse=True)
    return dense_strides(shape, [*order, model.ndim - 1])


@step(
    "attention_backward(Tensor grad, Tensor result, Tensor saved, Tensor q, Tensor k, Tensor v, Tensor? mask,"
    " float dropout, bool causal, float? scale) -> Tensor[]"
)
def attention_backward(plan: Builder, grad: Tensor, result: Tensor, saved: Tensor, *arguments: Any) -> list[Tensor]:
    grad, *inputs = (_cast(plan, x, result.dtype) for x in (grad, *arguments[:3]))
    grads = [plan.empty(x.shape, x.dtype, result_strides(x, x.shape)) for x in inputs]
    problem_of(inputs, *arguments[3:]).backward(plan, [*map(_by_head, grads)], _by_head(grad), _by_head(result), saved)
    return [_cast(plan, x, arguments[0].dtype) for x in grads]


class _Attention(torch.autograd.Function):
    """The gradient runs on our kernels even if the library has been switched off since."""

    @staticmethod
    def forward(context: Any, steps: Steps, found: list[torch.Tensor], *arguments: Any) -> torch.Tensor:
        context.steps, context.options = steps, arguments[4:]
        context.save_for_backward(*found[1:], *arguments[:4])
        return found[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: torch.Tensor) -> Any:
        grads = context.steps.run(attention_backward, grad.resolve_neg(), *context.saved_tensors, *context.options)
        return None, None, *grads, None, None, None, None


def _with_gradient(steps: Steps, found: list[torch.Tensor], *arguments: Any) -> torch.Tensor:
    if torch.is_grad_enabled() and any(x.requires_grad for x in arguments[:3]):
        return _Attention.apply(steps, found, *arguments[:7])
    return found[0]


def _differentiable(
    q: Any, k: Any, v: Any, attn_mask: torch.Tensor | None = None, dropout_p: float = 0, *rest: Any, **named: Any
) -> None:
    # A checkpointed block may be recomputed after the library is switched, and must save the same tensors and draw the
    # same mask again. Only PyTorch's kernel is there both times.
    recomputed = torch_private.saves_through_hooks() or (dropout_p and torch_private.is_inside_autograd())
    require(not recomputed, "it may be recomputed")
    require(attn_mask is None or not (attn_mask.requires_grad and torch.is_grad_enabled()), "the mask has a gradient")
    switches = torch.backends.cuda
    fused = switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()
    require(fused, "only the math backend is allowed")


register(
    torch_private.schemas("scaled_dot_product_attention")[0],
    attention,
    continuation=_with_gradient,
    composite=_differentiable,
)
