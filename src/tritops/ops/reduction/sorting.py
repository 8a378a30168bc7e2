"""sort, topk and isin."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.layout import at_least_1d, strides_like, wrap_dim
from tritops.engines.sort import membership, sorting
from tritops.runtime.dtypes import FLOATS, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Shape, Tensor
from tritops.runtime.registry import OPS, op


def _sorted_prefix(
    plan: Builder, x: Tensor, dim: int, descending: bool, shape: Shape, strides: Shape | None
) -> list[Tensor]:
    """The values and positions that start each sorted row, in results of this shape."""
    values, positions = plan.output(shape, x.dtype, strides), plan.output(shape, torch.int64, strides)
    if values.numel:
        sorting.sort(plan, at_least_1d(values), at_least_1d(positions), at_least_1d(x), dim, descending)
    return [values, positions]


@op("sort")
def sort(plan: Builder, x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return _sorted_prefix(plan, x, wrap_dim(dim, x.ndim), descending, x.shape, strides_like(x))


@op("sort.stable")
def stable_sort(plan: Builder, x: Tensor, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    require(stable is not None)
    return sort(plan, x, dim, descending)


@op("topk")
def topk(plan: Builder, x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> list[Tensor]:
    dim = wrap_dim(dim, x.ndim)
    require(x.dtype in NUMERIC and 0 <= k <= at_least_1d(x).shape[dim] and (k or x.ndim))
    return _sorted_prefix(plan, x, dim, largest, tuple(k if d == dim else size for d, size in enumerate(x.shape)), None)


def _compared_as(plan: Builder, x: Tensor, members: Tensor) -> torch.dtype:
    """PyTorch gives 0-dim operands their lower rank in type promotion only on the CPU, and only with few members."""
    if plan.device.is_cpu and bool(x.ndim) != bool(members.ndim) and members.numel < int(10 * x.numel**0.145):
        single, other = (members, x) if x.ndim else (x, members)
        if other.dtype in FLOATS or single.dtype not in FLOATS:
            return other.dtype
    return torch.promote_types(x.dtype, members.dtype)


@op("isin.Tensor_Tensor")
def isin(plan: Builder, x: Tensor, members: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    require(x.dtype in NUMERIC and members.dtype in NUMERIC)
    result, common = plan.output(x.shape, torch.bool), _compared_as(plan, x, members)
    if x.numel:
        membership.apply(
            plan, result, pointwise.contiguous(plan, x), pointwise.contiguous(plan, members), common, invert
        )
    return result


@op("isin.Scalar_Tensor")
def number_isin(plan: Builder, x: Number, members: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    require(x.kind is not bool)
    require(x.kind is int or members.dtype in FLOATS, "a float among integers")
    element = pointwise.fill(plan, plan.empty((), torch.int64 if x.kind is int else torch.float64), x)
    return isin(plan, element, members, assume_unique, invert)


@op("isin.Tensor_Scalar")
def isin_number(plan: Builder, x: Tensor, member: Number, assume_unique: bool, invert: bool) -> Tensor:
    require(x.dtype in NUMERIC and member.kind is not bool)
    return OPS["aten::ne.Scalar" if invert else "aten::eq.Scalar"].planner(plan, pointwise.contiguous(plan, x), member)
