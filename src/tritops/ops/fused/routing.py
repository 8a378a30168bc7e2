"""Sorting a mixture's token-expert pairs into rows, and combining each token's rows again.

`engines.gemm.grouping.Grouping` says what `tokens`, `places` and `ends` hold.
"""

from __future__ import annotations

import torch

from tritops.engines.gemm import combination, grouping
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import layer_op

INDICES = torch.int32, torch.int64


def is_index(x: Tensor, ndim: int) -> bool:
    """Whether it is laid out as the sort's results are."""
    return x.dtype is torch.int32 and x.ndim == ndim and x.is_contiguous()


def _sort_in_torch(indices: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if indices.dtype not in INDICES:
        raise TypeError(f"the experts' indices must be int32 or int64, not {indices.dtype}")
    if indices.ndim != 2 or not indices.shape[1] or experts < 1:
        found = f"{list(indices.shape)} for {experts} experts"
        raise ValueError(f"indices must be (tokens, top k), and choose at least one expert; found {found}")
    flat = indices.flatten()
    kept = (flat >= 0) & (flat < experts)
    groups, pairs = flat.where(kept, experts - 1).sort(stable=True)
    rows = pairs.argsort()
    ends = torch.searchsorted(groups, torch.arange(experts, device=flat.device), right=True)
    tokens = (pairs // indices.shape[1]).where(kept[pairs], indices.shape[0])
    return tokens.int(), rows.where(kept, ~rows).view(indices.shape).int(), ends.int()


@layer_op(
    "sort_by_expert(Tensor indices, SymInt experts) -> (Tensor tokens, Tensor places, Tensor ends)", _sort_in_torch
)
def sort_by_expert(plan: Builder, indices: Tensor, experts: int) -> grouping.Grouping:
    require(indices.dtype in INDICES and indices.ndim == 2 and indices.shape[1] and experts > 0)
    shapes = [indices.numel], indices.shape, [experts]
    result = grouping.Grouping(*(plan.output(shape, torch.int32) for shape in shapes))
    grouping.sort(plan, result, indices)
    return result


def _rows_by_token(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """As (tokens, top k, width), in the dtype of the sums, with zeros for the pairs that are dropped."""
    weights_dtype = rows.dtype if weights is None else weights.dtype
    if not FLOATS.issuperset([rows.dtype, weights_dtype]):
        raise TypeError(f"the experts' rows and weights must be floating-point, not {rows.dtype} and {weights_dtype}")
    if weights is not None and weights.shape != places.shape:
        raise ValueError(f"weights must have the indices' shape {list(places.shape)}, not {list(weights.shape)}")
    if rows.ndim != 2 or rows.shape[0] != places.numel():
        raise ValueError(f"there must be a row for each of {places.numel()} pairs; found {list(rows.shape)}")
    chosen = rows[places.clamp(min=0)].to(opmath(torch.promote_types(rows.dtype, weights_dtype)))
    return chosen.where(places[..., None] >= 0, 0)


def _combine_in_torch(
    rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    terms = _rows_by_token(rows, places, weights)
    total = (terms if weights is None else terms * weights.where(places >= 0, 0)[..., None]).sum(1)
    return rows.new_empty(total.shape, dtype=dtype).copy_(total)


def _combine_backward_in_torch(
    grad: torch.Tensor, rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    terms, kept = _rows_by_token(rows, places, weights), places >= 0
    incoming = grad[:, None].to(terms.dtype).where(kept[..., None], 0)
    grad_rows = rows.new_empty(rows.shape)
    grad_rows[places.where(kept, ~places)] = (incoming * weights.where(kept, 0)[..., None]).to(rows.dtype)
    return grad_rows, weights.new_empty(weights.shape).copy_((incoming * terms).sum(2))


def _check(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> None:
    require(FLOATS.issuperset([rows.dtype, (weights or rows).dtype, dtype]) and is_index(places, 2))
    require(rows.ndim == 2 and rows.shape[0] == places.numel and (weights or places).shape == places.shape)


@layer_op(
    "combine(Tensor rows, Tensor places, Tensor? weights, ScalarType dtype) -> Tensor",
    _combine_in_torch,
    differentiable=True,
)
def combine(plan: Builder, rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    _check(rows, places, weights, dtype)
    result = plan.output([places.shape[0], rows.shape[1]], dtype)
    combination.forward(plan, result, rows, places, weights)
    return result


@layer_op(
    "combine_backward(Tensor grad, Tensor rows, Tensor places, Tensor weights) -> (Tensor, Tensor)",
    _combine_backward_in_torch,
)
def combine_backward(plan: Builder, grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> list[Tensor]:
    _check(rows, places, weights, grad.dtype)
    require(grad.shape == (places.shape[0], rows.shape[1]))
    grad_rows, grad_weights = (plan.output(x.shape, x.dtype) for x in (rows, weights))
    combination.backward(plan, grad_rows, grad_weights, grad, rows, places, weights)
    return [grad_rows, grad_weights]
