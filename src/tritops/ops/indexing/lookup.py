"""Ops that look values up by index, and an embedding's gradient."""

from __future__ import annotations

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import gather, segmented_sum
from tritops.engines.indexing.gather import INDEX_DTYPES, Selection
from tritops.engines.layout import at_least_1d, wrap_dim
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@op("gather")
def gather_along(plan: Builder, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    source, positions, dim = at_least_1d(x), at_least_1d(indices), wrap_dim(dim, x.ndim)
    require(x.numel and indices.numel, "empty")
    require(indices.dtype in INDEX_DTYPES and source.ndim == positions.ndim)
    require(all(d == dim or wanted <= size for d, (wanted, size) in enumerate(zip(positions.shape, source.shape))))
    result = plan.output(indices.shape, x.dtype)
    gather.read(plan, at_least_1d(result), x, Selection.along(dim, positions, positions.shape))
    return result


@op("index_select")
def index_select(plan: Builder, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    require(x.numel and indices.numel, "empty")
    require(indices.dtype in INDEX_DTYPES and indices.ndim <= 1 and (x.shape or indices.numel == 1))
    result = plan.output([indices.numel if d == dim else size for d, size in enumerate(x.shape)], x.dtype)
    gather.read(plan, at_least_1d(result), x, Selection.slices(dim, indices, result.shape or (1,)))
    return result


@op("embedding", backends=("cambricon",))
def embedding(
    plan: Builder, weight: Tensor, indices: Tensor, padding_index: int, scale_by_frequency: bool, sparse: bool
) -> Tensor:
    """Everywhere else PyTorch calls `index_select`. The last three arguments concern only the gradient."""
    require(weight.ndim == 2 and weight.dtype in FLOATS and indices.dtype in INDEX_DTYPES)
    require(weight.numel and indices.numel, "empty")
    result = plan.output((*indices.shape, weight.shape[1]), weight.dtype)
    require(result.is_contiguous(), "unsupported layout")
    rows = result.view((indices.numel, weight.shape[1]), (weight.shape[1], 1))
    flat = pointwise.contiguous(plan, indices).view((indices.numel,), (1,))
    gather.read(plan, rows, weight, Selection.slices(0, flat, rows.shape))
    return result


@op("embedding_dense_backward")
def embedding_backward(
    plan: Builder, grad: Tensor, indices: Tensor, rows: int, padding_index: int, scale_by_frequency: bool
) -> Tensor:
    require(grad.dtype in FLOATS and indices.dtype in INDEX_DTYPES and grad.ndim and rows > 0)
    require(grad.numel, "empty")
    require(grad.numel == indices.numel * grad.shape[-1])
    require(not scale_by_frequency, "scaling by frequency")
    result = plan.output((rows, grad.shape[-1]), grad.dtype)
    segmented_sum.sum_by_index(
        plan, result, pointwise.contiguous(plan, grad), pointwise.contiguous(plan, indices), padding_index
    )
    return result
