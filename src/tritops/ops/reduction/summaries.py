"""The rarer reductions and scans: both extremes, sums that skip or count, sums of powers, and what is built on them."""

from __future__ import annotations

import functools
import math

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import TYPES, Scalar, Tile, Tuple, constant, convert, divide, square_root, widen
from tritops.engines.layout import at_least_1d, wrap_dim
from tritops.engines.reduction import combiners, reduce, rows, scan
from tritops.engines.reduction.combiners import Combiner
from tritops.engines.reduction.reduce import Reduction
from tritops.engines.reduction.rows import RowOp
from tritops.ops.elementwise.arithmetic import mul
from tritops.ops.hand_back_rules import HOST_BOUND_ELEMENTS
from tritops.ops.optim.list_norms import ORDERS, reduce_each
from tritops.ops.reduction.reductions import Dims, Over, Results, dtypes_of_total, norm_reduction, norm_root
from tritops.runtime.dtypes import FLOATS, HALVES, opmath
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, number
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor
from tritops.runtime.registry import op


@op("aminmax", "_aminmax", "_aminmax.dim")
def aminmax(plan: Builder, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Results:
    require(dim is not None or not keepdim or plan.device.is_cpu, "CUDA's kernel ignores keepdim")
    over, itemsize = Over(plan, x, dim, keepdim), x.dtype.itemsize
    if itemsize > 2 and x.numel > max(over.count, HOST_BOUND_ELEMENTS):
        plan.slower_if(over.count * itemsize % VECTOR_BYTES, "unaligned rows")
    return over.reduce(Reduction(combiners.EXTREMES, opmath(x.dtype)), x.dtype, x.dtype)


@triton.jit
def _unless_nan(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    return tl.where(values[0] == values[0], values[0], 0)


@op("nansum")
def nansum(plan: Builder, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> Results:
    dtype, compute = dtypes_of_total(plan, x, dtype)
    require(dtype in FLOATS or x.dtype not in FLOATS, "unsupported dtype")
    reduction = Reduction(combiners.SUM, compute, term=_unless_nan, through=dtype)
    return Over(plan, x, dims, keepdim).reduce(reduction, dtype)


@op("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(plan: Builder, x: Tensor, dims: Dims) -> Results:
    over = Over(plan, x, dims, False)
    compute = torch.int32 if over.count < INT32_LIMIT else torch.int64
    return over.reduce(Reduction(combiners.SUM, compute, through=torch.bool), torch.int64)


@op("linalg__powsum")
def powsum(plan: Builder, x: Tensor, order: Number, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> Results:
    dtype = dtype or x.dtype
    require(x.dtype in FLOATS and torch.promote_types(x.dtype, dtype) is dtype, "unsupported dtype")
    require(order.within(0, math.inf) and not (order.equals(0) or order.equals(math.inf)), "unsupported order")
    reduction = norm_reduction(order, opmath(dtype))._replace(finish=reduce.as_is)
    return Over(plan, x, dims, keepdim).reduce(reduction, dtype, extras=[number(order, opmath(dtype))])


@op("_foreach_powsum.Scalar")
def foreach_powsum(plan: Builder, tensors: list[Tensor], order: Number, dtype: torch.dtype | None) -> list[Tensor]:
    require((order.equals(1) or order.equals(2)) and order.kind is not bool, "unsupported order")
    return reduce_each(plan, tensors, ORDERS[1 if order.equals(1) else 2], dtype, finish="1")


@op("trace")
def trace(plan: Builder, x: Tensor) -> Results:
    require(x.ndim == 2)
    require(x.dtype not in (*HALVES, torch.bool) or not plan.device.is_cpu, "unsupported dtype")
    dtype, compute = dtypes_of_total(plan, x, x.dtype if x.dtype in FLOATS else torch.int64)
    diagonal = x.view((min(x.shape),), (sum(x.strides),))
    return Over(plan, diagonal, None, False).reduce(Reduction(combiners.SUM, compute), dtype)


@triton.jit
def _differs(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    x, y = values
    return (x != y).to(x.dtype)


def _finish_equal(steps: Steps, planned: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> bool:
    require(x.data_ptr() != y.data_ptr(), "operands overlap")  # On CUDA even a NaN then equals itself.
    return not planned[0].item()


@op("equal", continuation=_finish_equal)
def equal(plan: Builder, x: Tensor, y: Tensor) -> list[Tensor]:
    require(x.dtype is y.dtype, "dtypes differ")
    require(x.shape == y.shape, "shapes differ")
    require(x.numel, "empty")
    plan.slower_if(x.numel < HOST_BOUND_ELEMENTS, "few elements")  # The answer is read in Python.
    (x, y), differs = map(at_least_1d, (x, y)), plan.empty((), torch.bool)
    reduction = Reduction(combiners.MAXIMUM, opmath(x.dtype), term=_differs)
    reduce.apply(plan, reduction, [differs.view([1] * x.ndim)], [x, y], range(x.ndim))
    return [differs]


@triton.jit
def _factor_for(norm: Tile, limit: Scalar) -> Tile:
    return tl.where(norm > limit, divide(limit + tl.zeros_like(norm), norm + constant(1e-7, norm)), 1)


@triton.jit
def _shrinking_factor(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The options are those of the norm."""
    _order, limit = extras
    return (_factor_for(norm_root(state, extras, options)[0], limit),)


@triton.jit
def shrink(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """The statistic is the sum of squares, and the option is the dtype to which the factor is rounded."""
    x, limit = values
    return (x * widen(convert(_factor_for(square_root(statistics[0]), limit), options[0])),)


def renormalize(plan: Builder, result: Tensor, x: Tensor, order: Number, dim: int, limit: Number) -> Tensor:
    """Scale down each slice along `dim` whose norm is above the limit. As in PyTorch, the factors are rounded."""
    compute, others = opmath(x.dtype), [other for other in range(x.ndim) if other != dim]
    if order.equals(2) and x.numel > x.shape[dim]:  # The row engine reads a slice once, but takes no other order.
        row_op = RowOp(shrink, combiners.SUM, reduce.square, (TYPES[x.dtype],), may_split=True)
        rows.apply(plan, row_op, [result], [x, number(limit, compute)], *others)
        return result
    factors = plan.empty([1 if each in others else size for each, size in enumerate(x.shape)], x.dtype)
    reduction = norm_reduction(order, compute, x.numel == factors.numel)._replace(finish=_shrinking_factor)
    reduce.apply(plan, reduction, [factors], [x], others, [number(order, compute), number(limit, compute)])
    pointwise.apply(plan, pointwise.typed(mul, 2, compute), [result], [x, factors])
    return result


def renorm(in_place: bool, plan: Builder, x: Tensor, order: Number, dim: int, limit: Number) -> Tensor:
    require(x.dtype in FLOATS and x.ndim > 1 and limit.within(0, math.inf))
    require(order.within(0, math.inf) and not order.equals(0))
    require(x.numel, "empty")
    result = x if in_place else plan.output(x.shape, x.dtype)
    pointwise.check_overlap(result, [])
    return renormalize(plan, result, x, order, wrap_dim(dim, x.ndim), limit)


op("renorm")(functools.partial(renorm, False))
op("renorm_")(functools.partial(renorm, True))


@op("_logcumsumexp")
def logcumsumexp(plan: Builder, x: Tensor, dim: int) -> Tensor:
    require(x.dtype in FLOATS, "unsupported dtype")
    require(x.numel, "empty")
    result, dim = plan.output(x.shape, x.dtype), wrap_dim(dim, x.ndim)
    scan.apply(plan, combiners.LOG_SUM_EXP, [at_least_1d(result)], at_least_1d(x), dim, opmath(x.dtype))
    return result


def running_extreme(combiner: Combiner, plan: Builder, x: Tensor, values: Tensor, positions: Tensor, dim: int) -> None:
    require(x.ndim and x.shape == values.shape == positions.shape)
    require(values.dtype is x.dtype and positions.dtype is torch.int64)
    require(not (values.may_overlap_itself() or positions.may_overlap_itself()), "output overlaps itself")
    require(x.numel, "empty")
    require(x.shape[dim := wrap_dim(dim, x.ndim)] < INT32_LIMIT, "too many positions")
    scan.apply(plan, combiner, [values, positions], x, dim, opmath(x.dtype))


op("_cummax_helper")(functools.partial(running_extreme, combiners.ARGMAX))
op("_cummin_helper")(functools.partial(running_extreme, combiners.ARGMIN))
