"""The leaves to which PyTorch sends attention on recent NVIDIA GPUs, served once their shapes keep changing.

cuDNN's kernel is the faster one, but it builds a graph for each new shape, which takes as long as hundreds of calls.
The log-sum-exp has cuDNN's meaning and layout, so either side's backward can follow either side's forward.
"""

from __future__ import annotations

import torch

from tritops.engines.attention.flash import Attention
from tritops.engines.layout import strides_like
from tritops.ops.nn.attention import MAX_WIDTH, make_attention, result_strides
from tritops.ops.recurring_shapes import first_shapes
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.process import settings
from tritops.runtime.registry import op

BUCKET = 64  # A program whose lengths are all multiples of this pads them so that they recur.
LARGE_PRODUCTS = 10**11  # With so many in Q K', a few dozen layers lose more to our kernel than to building the graph.


def _is_worth_a_graph(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether cuDNN should take the call: its shape is one of the first seen, or is padded, or is very large."""
    batch, heads, queries, width = q.shape
    _, kv_heads, keys, _ = k.shape
    shape = batch, queries, keys
    first = first_shapes(("attention", q.dtype, heads, kv_heads, width, v.shape[3], queries == 1), shape)
    padded = all(length % BUCKET == 0 for _, *lengths in (*first, shape) for length in lengths)
    return shape in first or padded or q.numel * keys >= LARGE_PRODUCTS


def _checked_call(
    plan: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: Number,
    causal: bool,
    scale: Number | None,
) -> Attention:
    require(dropout.equals(0), "the random numbers would not be PyTorch's")
    require(not settings.variable("TORCH_CUDNN_SDPA_AVOID_RECOMPILE"), "cuDNN is set to take any length")
    require(q.dtype is k.dtype is v.dtype and q.dtype in HALVES and q.ndim == k.ndim == v.ndim == 4)
    require(q.numel and k.numel and v.numel, "empty")
    require(q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "the batches or heads differ")
    require(q.shape[3] == k.shape[3] and q.shape[1] % k.shape[1] == 0 and all(x.strides[3] == 1 for x in (q, k, v)))
    require(max(k.shape[3], v.shape[3]) <= MAX_WIDTH, "the heads are too wide")
    # cuDNN's leaf reads a bias of rank 3 as lacking the heads, where broadcasting would take it to lack the batch.
    require(bias is None or (bias.ndim in (2, 4) and bias.dtype is q.dtype), "the mask has another shape")
    plan.slower_if(_is_worth_a_graph(q, k, v), "a shape that is likely to recur")
    return make_attention((q, k, v), bias, dropout, causal, scale)._replace(for_cudnn=True)


def _as_saved(logsumexp: Tensor) -> Tensor:
    """cuDNN's shape (batch, head, query, 1), viewed as the one plane of the kernels' statistics."""
    return logsumexp.view(logsumexp.shape[:3], logsumexp.strides[:3]).unsqueeze(0)


@op("_scaled_dot_product_cudnn_attention")
def forward(
    plan: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    returns_logsumexp: bool,
    dropout: Number,
    causal: bool,
    returns_debug_mask: bool,
    scale: Number | None,
) -> tuple[Tensor | int | None, ...]:
    require(not returns_debug_mask, "a debug mask")
    call = _checked_call(plan, q, k, v, bias, dropout, causal, scale)
    shape = (*q.shape[:3], v.shape[3])
    result = plan.empty(shape, q.dtype, strides_like(q) if shape == q.shape else result_strides(q, shape))
    logsumexp = plan.empty((*shape[:3], 1), torch.float32)
    call.forward(plan, result, _as_saved(logsumexp))
    seed, offset = (plan.empty((), torch.int64) for _ in range(2))  # Without dropout PyTorch leaves them unset too.
    return result, logsumexp if returns_logsumexp else None, None, None, q.shape[2], k.shape[2], seed, offset, None


@op("_scaled_dot_product_cudnn_attention_backward")
def backward(
    plan: Builder,
    grad: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    logsumexp: Tensor | None,
    seed: Tensor | None,
    offset: Tensor | None,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    queries: int,
    keys: int,
    dropout: Number,
    causal: bool,
    scale: Number | None,
) -> list[Tensor]:
    require(grad and logsumexp and not query_starts and not key_starts)
    assert grad and logsumexp
    call = _checked_call(plan, q, k, v, bias, dropout, causal, scale)
    require(grad.shape == result.shape == (*q.shape[:3], v.shape[3]) and grad.dtype is result.dtype is q.dtype)
    require(logsumexp.shape == (*q.shape[:3], 1) and logsumexp.dtype is torch.float32)
    require((queries, keys) == (q.shape[2], k.shape[2]))
    grads = [plan.empty(x.shape, x.dtype, strides_like(x)) for x in (q, k, v)]
    call.backward(plan, grads, grad, result, _as_saved(logsumexp))
    return grads
