"""Sums, extremes, moments and norms over any dimensions, and running sums, products and extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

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
Results = Tensor | Sequence[Tensor]


class Over:
    """One call's input and the dimensions that it reduces. None, or an empty list, means all of them."""

    def __init__(self, plan: Builder, x: Tensor, dims: Dims, keepdim: bool) -> None:
        require(x.numel, "empty")
        listed = [dims] if isinstance(dims, int) else dims or range(max(x.ndim, 1))
        self._plan, self._x, self._dims = plan, at_least_1d(x), [wrap_dim(dim, x.ndim) for dim in listed]
        require(len(set(self._dims)) == len(self._dims))
        self._kept = [1 if dim in self._dims else size for dim, size in enumerate(self._x.shape)]
        self._shape = [size for dim, size in enumerate(self._kept[: x.ndim]) if keepdim or dim not in self._dims]
        self.count = x.numel // math.prod(self._kept)

    def reduce(self, reduction: Reduction, *dtypes: torch.dtype | None, extras: Sequence[Argument] = ()) -> Results:
        """A result for each of the dtypes that is not None."""
        positions = reduction.combiner in (combiners.ARGMAX, combiners.ARGMIN)
        require(not positions or self.count < INT32_LIMIT, "too many positions")
        outputs = [self._plan.output(self._shape, dtype) if dtype else None for dtype in dtypes]
        views = [output and output.view(self._kept) for output in outputs]
        reduce.apply(self._plan, reduction, views, [self._x], self._dims, extras, in_order=positions)
        results = list(filter(None, outputs))
        return results if len(results) > 1 else results[0]


def dtypes_of_total(plan: Builder, x: Tensor, dtype: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
    """The result's dtype for a sum or a product, and the dtype to accumulate in."""
    dtype = dtype or (plan.outs[0].dtype if plan.outs else x.dtype if x.dtype in FLOATS else torch.int64)
    require(dtype in NUMERIC, "unsupported dtype")
    return dtype, opmath(dtype) if dtype in FLOATS else torch.int64


def _total(
    combiner: Combiner, plan: Builder, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Results:
    dtype, compute = dtypes_of_total(plan, x, dtype)
    return Over(plan, x, dims, keepdim).reduce(Reduction(combiner, compute, through=dtype), dtype)


def _total_of_all(combiner: Combiner, plan: Builder, x: Tensor, dtype: torch.dtype | None) -> Results:
    return _total(combiner, plan, x, None, False, dtype)


op("sum")(functools.partial(_total_of_all, combiners.SUM))
op("sum.dim_IntList")(functools.partial(_total, combiners.SUM))
op("prod")(functools.partial(_total_of_all, combiners.PRODUCT))
op("prod.dim_int")(functools.partial(_total, combiners.PRODUCT))


@triton.jit
def average(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The extra is the number of terms."""
    return (divide(state[0], extras[0]),)


@op("mean")
def mean_of_all(plan: Builder, x: Tensor, dtype: torch.dtype | None) -> Results:
    return mean(plan, x, None, False, dtype)


@op("mean.dim")
def mean(plan: Builder, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> Results:
    dtype = dtype or x.dtype
    require(dtype in FLOATS)
    over, compute = Over(plan, x, dims, keepdim), opmath(dtype)
    reduction = Reduction(combiners.SUM, compute, average, through=dtype)
    return over.reduce(reduction, dtype, extras=[number(over.count, compute)])


def _extreme(combiner: Combiner, plan: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Results:
    return Over(plan, x, dims, keepdim).reduce(Reduction(combiner, opmath(x.dtype)), x.dtype)


def _extreme_and_position(combiner: Combiner, plan: Builder, x: Tensor, dim: int, keepdim: bool) -> Results:
    return Over(plan, x, dim, keepdim).reduce(Reduction(combiner, opmath(x.dtype)), x.dtype, torch.int64)


def _position(combiner: Combiner, plan: Builder, x: Tensor, dim: int | None, keepdim: bool) -> Results:
    require(x.dtype in NUMERIC)
    return Over(plan, x, dim, keepdim).reduce(Reduction(combiner, opmath(x.dtype)), None, torch.int64)


op("max", "amax")(functools.partial(_extreme, combiners.MAXIMUM))
op("min", "amin")(functools.partial(_extreme, combiners.MINIMUM))
op("max.dim")(functools.partial(_extreme_and_position, combiners.ARGMAX))
op("min.dim")(functools.partial(_extreme_and_position, combiners.ARGMIN))
op("argmax")(functools.partial(_position, combiners.ARGMAX))
op("argmin")(functools.partial(_position, combiners.ARGMIN))


def _any_or_all(combiner: Combiner, plan: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Results:
    require(dims != [], "no dimensions")
    dtype = torch.uint8 if x.dtype is torch.uint8 else torch.bool
    return Over(plan, x, dims, keepdim).reduce(Reduction(combiner, torch.int32, through=torch.bool), dtype)


op("any", "any.dim", "any.dims")(functools.partial(_any_or_all, combiners.MAXIMUM))
op("all", "all.dim", "all.dims")(functools.partial(_any_or_all, combiners.MINIMUM))


class VarianceOptions(NamedTuple):
    TAKE_ROOT: tl.constexpr


@triton.jit
def _variance_and_mean(state: Tuple, extras: Tuple, options: VarianceOptions) -> Tuple:
    """The extra is the degrees of freedom."""
    _, mean, m2 = state
    result = divide(m2, extras[0])
    if options.TAKE_ROOT:
        result = square_root(result)
    return result, mean


def _moments(
    root: bool, with_mean: bool, plan: Builder, x: Tensor, dims: Dims, correction: float | None, keepdim: bool
) -> Results:
    require(x.dtype in FLOATS)
    over, compute = Over(plan, x, dims, keepdim), opmath(x.dtype)
    freedom = over.count - (1 if correction is None else correction)
    require(freedom > 0, "no degrees of freedom")
    reduction = Reduction(combiners.MOMENTS, compute, _variance_and_mean, options=VarianceOptions(root))
    return over.reduce(reduction, x.dtype, x.dtype if with_mean else None, extras=[number(freedom, compute)])


for _name in ("var", "std", "var_mean", "std_mean"):
    op(f"{_name}.correction", exact=("correction",))(functools.partial(_moments, "std" in _name, "mean" in _name))


class NormOptions(NamedTuple):
    ORDER: tl.constexpr  # "0", "1", "2", "inf" or "-inf". For "p", the order is the reduction's extra.


@triton.jit
def norm_term(values: Tuple, extras: Tuple, options: NormOptions) -> Tile:
    if options.ORDER == "2":
        term = values[0] * values[0]
    elif options.ORDER == "0":
        term = (values[0] != 0).to(values[0].dtype)
    elif options.ORDER == "p":
        term = libdevice.pow(tl.abs(values[0]), extras[0])
    else:
        term = tl.abs(values[0])
    return term


@triton.jit
def norm_root(state: Tuple, extras: Tuple, options: NormOptions) -> Tuple:
    norm = state[0]
    if options.ORDER == "2":
        norm = square_root(norm)
    elif options.ORDER == "p":
        norm = libdevice.pow(norm, 1 / extras[0])
    return (norm,)


def norm_reduction(order: Number, compute: torch.dtype, of_one: bool = False) -> Reduction:
    """Its first extra is the order."""
    kind = next((str(known) for known in (0, 1, 2, math.inf, -math.inf) if order.equals(known)), "p")
    if of_one and kind != "0":
        kind = "1"  # The magnitude itself, which squaring could overflow.
    combiner = {"inf": combiners.MAXIMUM, "-inf": combiners.MINIMUM}.get(kind, combiners.SUM)
    return Reduction(combiner, compute, norm_root, norm_term, NormOptions(kind))


@op("linalg_vector_norm")
def vector_norm(
    plan: Builder, x: Tensor, order: Number, dims: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Results:
    dtype = dtype or x.dtype
    require(x.dtype in FLOATS and torch.promote_types(x.dtype, dtype) is dtype and not order.is_nan)
    over, compute = Over(plan, x, dims, keepdim), opmath(dtype)
    return over.reduce(norm_reduction(order, compute, over.count == 1), dtype, extras=[number(order, compute)])


def _scan(combiner: Combiner, plan: Builder, x: Tensor, dim: int, compute: torch.dtype, *results: Tensor) -> Results:
    dim = wrap_dim(dim, x.ndim)
    if x.numel:
        scan.apply(plan, combiner, [at_least_1d(result) for result in results], at_least_1d(x), dim, compute)
    return results if len(results) > 1 else results[0]


def _scan_total(combiner: Combiner, plan: Builder, x: Tensor, dim: int, dtype: torch.dtype | None) -> Results:
    dtype, compute = dtypes_of_total(plan, x, dtype)
    return _scan(combiner, plan, x, dim, compute, plan.output(x.shape, dtype))


def _scan_total_in_place(combiner: Combiner, plan: Builder, x: Tensor, dim: int, dtype: torch.dtype | None) -> Results:
    require(dtype in (None, x.dtype))
    require(not x.may_overlap_itself(), "output overlaps itself")
    _, compute = dtypes_of_total(plan, x, x.dtype)
    return _scan(combiner, plan, x, dim, compute, x)


def _scan_extreme(combiner: Combiner, plan: Builder, x: Tensor, dim: int) -> Results:
    require(x.numel, "empty")
    require(at_least_1d(x).shape[wrap_dim(dim, x.ndim)] < INT32_LIMIT, "too many positions")
    results = plan.output(x.shape, x.dtype), plan.output(x.shape, torch.int64)
    return _scan(combiner, plan, x, dim, opmath(x.dtype), *results)


for _name, _combiner in (("cumsum", combiners.SUM), ("cumprod", combiners.PRODUCT)):
    op(_name)(functools.partial(_scan_total, _combiner))
    op(f"{_name}_")(functools.partial(_scan_total_in_place, _combiner))
op("cummax")(functools.partial(_scan_extreme, combiners.ARGMAX))
op("cummin")(functools.partial(_scan_extreme, combiners.ARGMIN))
