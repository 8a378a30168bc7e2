"""Sums, extremes, moments and norms over any dimensions, and running sums, products and extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.language import Tile, Tuple, divide, square_root
from tritops.engines.layout import at_least_1d, wrap_dim
from tritops.engines.reduction import combiners, reduce, scan
from tritops.engines.reduction.combiners import Combiner
from tritops.engines.reduction.reduce import Reduction
from tritops.runtime.dtypes import FLOATS, NUMERIC, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

Dims = Sequence[int] | int | None


class Over:
    """One call's input and the dimensions that it folds. None, or an empty list, means all of them."""

    def __init__(self, plan: Builder, x: Tensor, dims: Dims, keepdim: bool) -> None:
        require(x.numel, "empty")
        require(x.ndim <= 64)  # ATen keeps the dimensions in a 64-bit mask.
        listed = [dims] if isinstance(dims, int) else dims or range(max(x.ndim, 1))
        self._plan, self._x, self._dims = plan, at_least_1d(x), [wrap_dim(dim, x.ndim) for dim in listed]
        require(len(set(self._dims)) == len(self._dims))
        self._kept = [1 if dim in self._dims else size for dim, size in enumerate(self._x.shape)]
        self._shape = [size for dim, size in enumerate(self._kept[: x.ndim]) if keepdim or dim not in self._dims]
        self.count = x.numel // math.prod(self._kept)

    def fold(self, reduction: Reduction, *dtypes: torch.dtype | None, extras: Sequence[Argument] = ()) -> Any:
        """A result for each of the dtypes that is not None."""
        positions = reduction.fold in (combiners.ARGMAX, combiners.ARGMIN)
        require(not positions or self.count < INT32_LIMIT, "too many positions")
        outputs = [self._plan.output(self._shape, dtype) if dtype else None for dtype in dtypes]
        views = [output and output.view(self._kept) for output in outputs]
        reduce.apply(self._plan, reduction, views, [self._x], self._dims, extras, in_order=positions)
        results = list(filter(None, outputs))
        return results if len(results) > 1 else results[0]


def _all_by_default(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Dimensions, keepdim and dtype, for overloads that may take only the last."""
    return (None, False, *arguments)[-3:]


def _accumulated(plan: Builder, x: Tensor, dtype: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
    """The result's dtype for a sum or a product, and the dtype to accumulate in."""
    dtype = dtype or (plan.outs[0].dtype if plan.outs else x.dtype if x.dtype in FLOATS else torch.int64)
    require(dtype in NUMERIC, "unsupported dtype")
    return dtype, opmath(dtype) if dtype in FLOATS else torch.int64


def _total(fold: Combiner, plan: Builder, x: Tensor, *arguments: Any) -> Tensor:
    dims, keepdim, dtype = _all_by_default(arguments)
    dtype, compute = _accumulated(plan, x, dtype)
    return Over(plan, x, dims, keepdim).fold(Reduction(fold, compute, through=dtype), dtype)


op("sum", "sum.dim_IntList")(functools.partial(_total, combiners.SUM))
op("prod", "prod.dim_int")(functools.partial(_total, combiners.PRODUCT))


@triton.jit
def _average(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    return (divide(state[0], extras[0]),)


@op("mean", "mean.dim")
def mean(plan: Builder, x: Tensor, *arguments: Any) -> Tensor:
    dims, keepdim, dtype = _all_by_default(arguments)
    dtype = dtype or x.dtype
    require(dtype in FLOATS)
    over, compute = Over(plan, x, dims, keepdim), opmath(dtype)
    return over.fold(
        Reduction(combiners.SUM, compute, _average, through=dtype), dtype, extras=[number(over.count, compute)]
    )


def _extreme(fold: Combiner, plan: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return Over(plan, x, dims, keepdim).fold(Reduction(fold, opmath(x.dtype)), x.dtype)


def _extreme_and_position(fold: Combiner, plan: Builder, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return Over(plan, x, dim, keepdim).fold(Reduction(fold, opmath(x.dtype)), x.dtype, torch.int64)


def _position(fold: Combiner, plan: Builder, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    require(x.dtype in NUMERIC)
    return Over(plan, x, dim, keepdim).fold(Reduction(fold, opmath(x.dtype)), None, torch.int64)


op("max", "amax")(functools.partial(_extreme, combiners.MAXIMUM))
op("min", "amin")(functools.partial(_extreme, combiners.MINIMUM))
op("max.dim")(functools.partial(_extreme_and_position, combiners.ARGMAX))
op("min.dim")(functools.partial(_extreme_and_position, combiners.ARGMIN))
op("argmax")(functools.partial(_position, combiners.ARGMAX))
op("argmin")(functools.partial(_position, combiners.ARGMIN))


def _truth(fold: Combiner, plan: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    require(dims != [], "no dimensions")
    dtype = torch.uint8 if x.dtype is torch.uint8 else torch.bool
    return Over(plan, x, dims, keepdim).fold(Reduction(fold, torch.int32, through=torch.bool), dtype)


op("any", "any.dim", "any.dims")(functools.partial(_truth, combiners.MAXIMUM))
op("all", "all.dim", "all.dims")(functools.partial(_truth, combiners.MINIMUM))


@triton.jit
def _spread(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    spread = divide(state[2], extras[0])
    if options[0]:
        spread = square_root(spread)
    return spread, state[1]


def _moments(root: bool, with_mean: bool, plan: Builder, x: Tensor, dims: Dims, correction: Any, keepdim: bool) -> Any:
    require(x.dtype in FLOATS)
    over, compute = Over(plan, x, dims, keepdim), opmath(x.dtype)
    freedom = over.count - (1 if correction is None else correction)
    require(freedom > 0, "no degrees of freedom")
    reduction = Reduction(combiners.MOMENTS, compute, _spread, options=(root,))
    return over.fold(reduction, x.dtype, x.dtype if with_mean else None, extras=[number(freedom, compute)])


for _name in ("var", "std", "var_mean", "std_mean"):
    op(f"{_name}.correction", exact=("correction",))(functools.partial(_moments, "std" in _name, "mean" in _name))


@triton.jit
def _power(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    if options[0] == "2":
        term = values[0] * values[0]
    elif options[0] == "0":
        term = (values[0] != 0).to(values[0].dtype)
    elif options[0] == "p":
        term = libdevice.pow(tl.abs(values[0]), extras[0])
    else:
        term = tl.abs(values[0])
    return term


@triton.jit
def _root(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    norm = state[0]
    if options[0] == "2":
        norm = square_root(norm)
    elif options[0] == "p":
        norm = libdevice.pow(norm, 1 / extras[0])
    return (norm,)


@op("linalg_vector_norm")
def vector_norm(
    plan: Builder, x: Tensor, order: Number, dims: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Tensor:
    dtype = dtype or x.dtype
    require(x.dtype in FLOATS and torch.promote_types(x.dtype, dtype) is dtype and not order.is_nan)
    over, compute = Over(plan, x, dims, keepdim), opmath(dtype)
    kind = next((str(known) for known in (0, 1, 2, math.inf, -math.inf) if order.equals(known)), "p")
    if over.count == 1 and kind != "0":
        kind = "1"  # The magnitude itself, which squaring could overflow.
    fold = {"inf": combiners.MAXIMUM, "-inf": combiners.MINIMUM}.get(kind, combiners.SUM)
    return over.fold(Reduction(fold, compute, _root, _power, (kind,)), dtype, extras=[number(order, compute)])


def _running(fold: Combiner, plan: Builder, x: Tensor, dim: int, compute: torch.dtype, *results: Tensor) -> Any:
    dim = wrap_dim(dim, x.ndim)
    if x.numel:
        scan.apply(plan, fold, [at_least_1d(result) for result in results], at_least_1d(x), dim, compute)
    return results if len(results) > 1 else results[0]


def _running_total(fold: Combiner, plan: Builder, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    dtype, compute = _accumulated(plan, x, dtype)
    return _running(fold, plan, x, dim, compute, plan.output(x.shape, dtype))


def _running_total_in_place(fold: Combiner, plan: Builder, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    require(dtype in (None, x.dtype))
    require(not x.may_overlap_itself(), "output overlaps itself")
    return _running(fold, plan, x, dim, _accumulated(plan, x, x.dtype)[1], x)


def _running_extreme(fold: Combiner, plan: Builder, x: Tensor, dim: int) -> list[Tensor]:
    require(x.numel, "empty")
    require(at_least_1d(x).shape[wrap_dim(dim, x.ndim)] < INT32_LIMIT, "too many positions")
    results = plan.output(x.shape, x.dtype), plan.output(x.shape, torch.int64)
    return _running(fold, plan, x, dim, opmath(x.dtype), *results)


for _name, _fold in (("cumsum", combiners.SUM), ("cumprod", combiners.PRODUCT)):
    op(_name)(functools.partial(_running_total, _fold))
    op(f"{_name}_")(functools.partial(_running_total_in_place, _fold))
op("cummax")(functools.partial(_running_extreme, combiners.ARGMAX))
op("cummin")(functools.partial(_running_extreme, combiners.ARGMIN))
