"""Ops that write whole slices by index, and ops that index a tensor as if it were flat."""

from __future__ import annotations

import dataclasses

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import gather, scatter
from tritops.engines.indexing.gather import INDEX_DTYPES, Selection
from tritops.engines.layout import at_least_1d, wrap_dim
from tritops.ops.hand_back_rules import CACHED_BYTES, HOST_BOUND_ELEMENTS
from tritops.ops.indexing.scatter import reduce_into, scatter_op, select_slices
from tritops.ops.reduction.summaries import renormalize
from tritops.runtime.dtypes import FLOATS, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


def _from_either_end(selection: Selection) -> Selection:
    return dataclasses.replace(selection, wrap_negative=True)


@scatter_op("index_copy")
def index_copy(plan: Builder, result: Tensor, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> None:
    require(indices.dtype is torch.int64)
    scatter.write(plan, result, x, select_slices(x, dim, indices, source), source)


@scatter_op("index_reduce")
def index_reduce(
    plan: Builder, result: Tensor, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool
) -> None:
    require(reduce in ("prod", "mean", "amax", "amin") and x.dtype in NUMERIC)
    reduce_into(plan, result, x, select_slices(x, dim, indices, source), source, reduce, include_self)


@op("index_fill_.int_Scalar", "index_fill_.int_Tensor")
def index_fill_(plan: Builder, x: Tensor, dim: int, indices: Tensor, value: Tensor | Number) -> Tensor:
    require(indices.dtype is torch.int64)
    require(x.numel and indices.numel, "empty")
    if isinstance(value, Tensor):
        require(value.dtype is x.dtype and not value.ndim, "dtypes differ")
    else:
        require(value.fits(x.dtype), "scalar out of range")
    scatter.write(plan, x, x, _from_either_end(select_slices(x, wrap_dim(dim, x.ndim), indices, None)), value)
    return x


def _flat_elements(x: Tensor, indices: Tensor) -> Selection:
    require(indices.dtype is torch.int64)
    require(x.numel and indices.numel, "empty")
    indices = at_least_1d(indices)
    return Selection(indices.shape, [None] * indices.ndim, {0: indices}, wrap_negative=True)


def _flattened(plan: Builder, x: Tensor) -> Tensor:
    """A view if there is one, and else a copy."""
    return x if x.ndim == 1 else pointwise.contiguous(plan, x).view((x.numel,))


@op("take")
def take(plan: Builder, x: Tensor, indices: Tensor) -> Tensor:
    selection, result = _flat_elements(x, indices), plan.output(indices.shape, x.dtype)
    gather.read(plan, at_least_1d(result), _flattened(plan, x), selection)
    return result


@op("put_")
def put_(plan: Builder, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    require(source.dtype is x.dtype and source.numel == indices.numel)
    pointwise.check_overlap(x, [])
    selection, flat = _flat_elements(x, indices), _flattened(plan, x)
    plan.slower_if(indices.numel >= HOST_BOUND_ELEMENTS, "many scattered writes")
    if source.shape != selection.shape:
        source = pointwise.contiguous(plan, source).view(selection.shape)
    scatter.write(plan, flat, flat, selection, source, "sum" if accumulate else "assign")
    if flat.register != x.register:
        pointwise.copy(plan, x, flat.view(x.shape))
    return x


@op("embedding_renorm_")
def embedding_renorm_(plan: Builder, table: Tensor, indices: Tensor, limit: Number, order: Number) -> Tensor:
    """All the rows are read before any is written, so a row that is named twice is still scaled once."""
    require(table.dtype in FLOATS and table.ndim == 2 and indices.dtype in INDEX_DTYPES)
    require(order.equals(1) or order.equals(2), "unsupported order")  # For others CUDA keeps the elements' signs.
    require(table.numel and indices.numel, "empty")
    rows = plan.empty((indices.numel, table.shape[1]), table.dtype)
    plan.slower_if(rows.numel * rows.dtype.itemsize > CACHED_BYTES, "many rows")
    selection = _from_either_end(Selection.slices(0, _flattened(plan, indices), rows.shape))
    gather.read(plan, rows, table, selection)
    scatter.write(plan, table, table, selection, renormalize(plan, rows, rows, order, 0, limit))
    return table
