"""The distances between all pairs of rows, and their gradients. Each is a reduction of broadcast operands."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Tile, Tuple
from tritops.engines.layout import broadcast
from tritops.engines.movement import remap, rules
from tritops.engines.movement.remap import Axis
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.reduce import Reduction
from tritops.ops.reduction.reductions import NormOptions, norm_reduction, norm_term
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Shape, Tensor
from tritops.runtime.registry import op

# PyTorch's `pdist` has fewer launches and visits each pair once, but spends a block of threads on it.
MIN_ROWS = 256  # Their blocks take as long as our launches.
MIN_GRADIENT_TERMS = 1 << 22  # So do this many of its gradient's terms.
MAX_ROW_BYTES = 4096  # Past this, our second visit costs more than its block.
MAX_POWER_BYTES = 256  # The same, for an order that needs a power of each gap.


@triton.jit
def _gap_term(values: Tuple, extras: Tuple, options: NormOptions) -> Tile:
    """Unlike a norm, the largest gap ignores NaN, and the number of gaps does not."""
    x, y = values
    gap = x - y
    term = norm_term((gap,), extras, options)
    if options.ORDER == "inf":
        term = tl.where(gap == gap, term, 0)
    elif options.ORDER == "0":
        term = tl.where(gap == gap, term, gap)
    return term


@triton.jit
def _slope_term(values: Tuple, extras: Tuple, options: NormOptions) -> Tile:
    """What one pair adds to the gradient of an element of x."""
    grad, distance, y = values
    order, x = extras
    gap = x - y
    sign = (gap > 0).to(gap.dtype) - (gap < 0).to(gap.dtype)
    if options.ORDER == "1":
        term = grad * sign
    elif options.ORDER == "inf":
        term = grad * sign * (tl.abs(gap) == distance).to(gap.dtype)
    elif options.ORDER == "2":
        term = tl.where(distance == 0, 0, grad * gap / distance)
    else:
        slope = sign * libdevice.pow(tl.abs(gap), order - 1) * grad / libdevice.pow(distance, order - 1)
        term = tl.where((distance == 0) | ((gap == 0) & (order < 1)), 0, slope)
    return term


def _pairs(x: Tensor, y: Tensor, order: Number) -> Shape:
    """The shape of the distances."""
    require(x.dtype in (torch.float32, torch.float64), "unsupported dtype")
    require(y.dtype is x.dtype and min(x.ndim, y.ndim) >= 2 and x.shape[-1] == y.shape[-1])
    require(order.within(0, math.inf))
    require(x.numel and y.numel, "empty")
    return (*broadcast([x.view(x.shape[:-2]), y.view(y.shape[:-2])]), x.shape[-2], y.shape[-2])


def _expand(x: Tensor, shape: Shape) -> Tensor:
    return x.view(shape, x.broadcast_strides(shape))


def _distances(plan: Builder, result: Tensor, x: Tensor, y: Tensor, order: Number) -> Tensor:
    shape, (x, y) = (*result.shape, x.shape[-1]), (pointwise.contiguous(plan, each) for each in (x, y))
    inputs = [_expand(x.unsqueeze(x.ndim - 1), shape), _expand(y.unsqueeze(y.ndim - 2), shape)]
    reduction = norm_reduction(order, x.dtype)._replace(term=_gap_term)
    reduce.apply(plan, reduction, [result.unsqueeze(result.ndim)], inputs, [result.ndim], [number(order, x.dtype)])
    return result


def _gradient(plan: Builder, grad: Tensor, x: Tensor, y: Tensor, order: Number, distances: Tensor) -> Tensor:
    """The terms are indexed by x's row, the feature and y's row. So y is transposed, to run along its rows."""
    result = plan.output((*grad.shape[:-1], x.shape[-1]), x.dtype)
    if order.equals(0):
        return pointwise.fill(plan, result, 0)
    shape, last = (*result.shape, y.shape[-2]), y.ndim - 1
    columns = pointwise.contiguous(plan, y.permute([*range(last - 1), last, last - 1])).unsqueeze(last - 1)
    by_pair = [pointwise.contiguous(plan, each).unsqueeze(each.ndim - 1) for each in (grad, distances)]
    inputs = [_expand(each, shape) for each in (*by_pair, columns)]
    extras = number(order, x.dtype), x.unsqueeze(x.ndim)
    reduction = Reduction(combiners.SUM, x.dtype, term=_slope_term, options=norm_reduction(order, x.dtype).options)
    if order.equals(math.inf):  # Its terms are exact, so where they cancel, all the error would be the sum's.
        reduction = reduction._replace(combiner=combiners.COMPENSATED_SUM, finish=combiners.compensate)
    reduce.apply(plan, reduction, [result.unsqueeze(result.ndim)], inputs, [result.ndim], extras)
    return result


@op("_cdist_forward")
def cdist(plan: Builder, x: Tensor, y: Tensor, order: Number, compute_mode: int | None) -> Tensor:
    """`torch.cdist` comes here only if it does not multiply matrices, whatever the mode."""
    require(compute_mode in (None, 0, 1, 2))
    return _distances(plan, plan.output(_pairs(x, y, order), x.dtype), x, y, order)


@op("_cdist_backward")
def cdist_backward(plan: Builder, grad: Tensor, x: Tensor, y: Tensor, order: Number, distances: Tensor) -> Tensor:
    require(grad.shape == distances.shape == _pairs(x, y, order) and grad.dtype is distances.dtype is x.dtype)
    return _gradient(plan, grad, x, y, order, distances)


def _condensed(x: Tensor, order: Number) -> Shape:
    """The shape of the distances between different rows, which are the upper triangle of a square."""
    require(x.ndim == 2 and x.is_contiguous())
    rows, _ = _pairs(x, x, order)
    require(rows > 1, "empty")
    return (rows * (rows - 1) // 2,)


@op("_pdist_forward")
def pdist(plan: Builder, x: Tensor, order: Number) -> Tensor:
    result, rows = plan.output(_condensed(x, order), x.dtype), x.shape[0]
    most = MAX_ROW_BYTES if any(map(order.equals, (0, 1, 2, math.inf))) else MAX_POWER_BYTES
    plan.slower_if(rows < MIN_ROWS, "few rows")
    plan.slower_if(x.shape[1] * x.dtype.itemsize > most, "long rows")
    square = _distances(plan, plan.empty((rows, rows), x.dtype), x, x, order)
    return remap.copy(plan, rules.pair_of_number, result, square, [Axis({0: 1}, square.strides, rules.Pairs(rows))])


@op("_pdist_backward")
def pdist_backward(plan: Builder, grad: Tensor, x: Tensor, order: Number, distances: Tensor) -> Tensor:
    require(grad.shape == distances.shape == _condensed(x, order) and grad.dtype is distances.dtype is x.dtype)
    require(distances.is_contiguous())
    rows = x.shape[0]
    plan.slower_if(rows * x.numel < MIN_GRADIENT_TERMS, "few rows")

    def square(condensed: Tensor) -> Tensor:
        axis = Axis({0: rows, 1: 1}, condensed.strides, rules.Pairs(rows))
        return remap.copy(plan, rules.number_of_pair, plan.empty((rows, rows), x.dtype), condensed, [axis])

    return _gradient(plan, square(grad), x, x, order, square(distances))
