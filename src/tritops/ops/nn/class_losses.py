"""The rarer losses over classes: the negative log-likelihood of pixels, and the hinge losses."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import gather
from tritops.engines.indexing.gather import Selection
from tritops.engines.language import Scalar, Tile, Tuple
from tritops.engines.layout import at_least_1d
from tritops.engines.reduction import combiners, label_margins, nll, pixel_nll, reduce, rows
from tritops.engines.reduction.nll import MEAN, NONE
from tritops.engines.reduction.rows import Input, RowOp
from tritops.ops.hand_back_rules import HOST_BOUND_ELEMENTS
from tritops.ops.reduction.reductions import average
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, number
from tritops.runtime.planning.specs import Number, Shape, Tensor
from tritops.runtime.registry import op

# PyTorch's hinge losses have fewer launches, and spend a block of threads on each row.
MIN_ROWS = 1 << 15  # Starting this many blocks takes longer than our launches.
MAX_CLASSES = 1024  # On longer rows those blocks read at the speed of memory.


def _check(x: Tensor, target: Tensor, weight: Tensor | None, classes: int, reduction: int) -> None:
    require(x.dtype in FLOATS and target.dtype is torch.int64, "unsupported dtype")
    require(x.numel, "empty")
    require(reduction in range(3) and classes < INT32_LIMIT)
    require(weight is None or (weight.shape == (classes,) and weight.dtype is x.dtype))


def _pixels(
    plan: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> nll.Targets:
    require(x.ndim == 4 and target.shape == (x.shape[0], *x.shape[2:]))
    _check(x, target, weight, x.shape[1], reduction)
    return nll.targets_of(pointwise.contiguous(plan, target).view((target.numel,)), x.shape[1], weight, ignore_index)


@op("nll_loss2d_forward")
def nll_loss2d(
    plan: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    targets = _pixels(plan, x, target, weight, reduction, ignore_index)
    loss, total_weight = plan.output(() if reduction else target.shape, x.dtype), plan.output((), x.dtype)
    pixel_nll.forward(plan, loss, total_weight, pointwise.contiguous(plan, x), targets, reduction)
    return loss, total_weight


@op("nll_loss2d_backward")
def nll_loss2d_backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    targets = _pixels(plan, x, target, weight, reduction, ignore_index)
    require(grad.dtype is total_weight.dtype is x.dtype and total_weight.numel == 1)
    require(grad.shape == (() if reduction else target.shape))
    require(x.is_contiguous(), "unsupported layout")
    result, divisor = plan.output(x.shape, x.dtype), total_weight if reduction == MEAN.value else None
    pixel_nll.backward(plan, result, pointwise.contiguous(plan, grad), divisor, targets)
    return result


class _Hinge:
    """What the hinge losses share. A single row is a batch of one, and each row's loss is a mean over its classes."""

    def __init__(self, plan: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> None:
        require(x.ndim <= 2)
        self.x = x if x.ndim == 2 else at_least_1d(x).unsqueeze(0)
        self.rows, self.classes = self.x.shape
        _check(x, target, weight, self.classes, reduction)
        require(x.dtype is opmath(x.dtype) or not plan.device.is_cpu, "unsupported dtype")
        self._plan, self._reduced, self.compute = plan, reduction != NONE.value, opmath(x.dtype)
        self.count = number(x.numel if reduction == MEAN.value else self.classes, self.compute)

    def output(self, is_batch: bool) -> Tensor:
        return self._plan.output((self.rows,) if is_batch and not self._reduced else (), self.x.dtype)

    def add_up(self, result: Tensor, partials: Tensor) -> Tensor:
        """From a matrix of sums, with a row for each of the input's."""
        total, dims = reduce.Reduction(combiners.SUM, self.compute, average), [0, 1] if self._reduced else [1]
        reduce.apply(self._plan, total, [result.view((result.numel, 1))], [partials], dims, [self.count])
        return result

    def by_row(self, grad: Tensor) -> Tensor:
        require(grad.dtype is self.x.dtype and grad.ndim <= 1 and grad.numel == (1 if self._reduced else self.rows))
        return at_least_1d(grad).unsqueeze(1)

    def matrix(self, like_x: Tensor) -> Tensor:
        return pointwise.contiguous(self._plan, like_x).view(self.x.shape)


class MarginOptions(NamedTuple):
    SQUARED: tl.constexpr


@triton.jit
def _excess(values: Tuple) -> Tile:
    """By how much another class comes within the margin of the target."""
    x, column, target, target_score, margin = values[:5]
    excess = margin - target_score + x
    return tl.where((excess > 0) & (column != target), excess, 0)


@triton.jit
def _margin_term(values: Tuple, extras: Tuple, options: MarginOptions) -> Tile:
    excess = _excess(values)
    return excess * excess if options.SQUARED else excess


@triton.jit
def multi_margin_loss(values: Tuple, statistics: Tuple, width: Scalar, options: MarginOptions) -> Tuple:
    (weight,) = values[5:]
    return (tl.where(statistics[0] > 0, statistics[0] * weight, 0),)


@triton.jit
def _margin_slope(values: Tuple, extras: Tuple, options: MarginOptions) -> Tile:
    excess = _excess(values)
    return 2 * excess if options.SQUARED else (excess > 0).to(excess.dtype)


@triton.jit
def multi_margin_loss_backward(values: Tuple, statistics: Tuple, width: Scalar, options: MarginOptions) -> Tuple:
    _x, column, target, _target_score, _margin, weight, grad, count = values
    slope = tl.where(column == target, -statistics[0], _margin_slope(values, (), options))
    return (slope * (weight * grad / count),)


def _margin_inputs(
    plan: Builder, hinge: _Hinge, target: Tensor, power: Number, margin: Number, weight: Tensor | None
) -> list[Input]:
    require(target.ndim <= 1 and target.numel == hinge.rows and (power.equals(1) or power.equals(2)))
    require(margin.fits(hinge.x.dtype), "scalar out of range")
    shape: Shape = (hinge.rows, 1)
    target, target_score = at_least_1d(target).unsqueeze(1), plan.empty(shape, hinge.x.dtype)
    gather.read(plan, target_score, hinge.x, Selection.along(1, target, shape))
    target_weight = weight and plan.empty(shape, weight.dtype)
    if weight and target_weight:
        gather.read(plan, target_weight, weight, Selection(shape, [None, None], {0: target}))
    by_row = target, target_score, number(margin, hinge.compute), target_weight or number(1, hinge.compute)
    return [hinge.x, rows.COLUMN, *by_row]


@op("multi_margin_loss")
def plan_multi_margin(
    plan: Builder, x: Tensor, target: Tensor, power: Number, margin: Number, weight: Tensor | None, reduction: int
) -> Tensor:
    hinge = _Hinge(plan, x, target, weight, reduction)
    plan.slower_if(hinge.rows < MIN_ROWS or hinge.classes > MAX_CLASSES, "few or long rows")
    inputs, sums = (
        _margin_inputs(plan, hinge, target, power, margin, weight),
        plan.empty((hinge.rows, 1), hinge.compute),
    )
    row_op = RowOp(
        multi_margin_loss, combiners.MASKED_SUM, _margin_term, MarginOptions(power.equals(2)), tile_outputs=0
    )
    rows.apply(plan, row_op, [sums], inputs, 1)
    return hinge.add_up(hinge.output(target.ndim > 0), sums)


@op("multi_margin_loss_backward")
def plan_multi_margin_backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    power: Number,
    margin: Number,
    weight: Tensor | None,
    reduction: int,
) -> Tensor:
    hinge, result = _Hinge(plan, x, target, weight, reduction), plan.output(x.shape, x.dtype)
    plan.slower_if(x.numel <= HOST_BOUND_ELEMENTS, "few elements")
    inputs = [*_margin_inputs(plan, hinge, target, power, margin, weight), hinge.by_row(grad), hinge.count]
    row_op = RowOp(multi_margin_loss_backward, combiners.MASKED_SUM, _margin_slope, MarginOptions(power.equals(2)))
    rows.apply(plan, row_op, [result.view(hinge.x.shape)], inputs, 1)
    return result


@op("multilabel_margin_loss_forward")
def multilabel_margin(plan: Builder, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    require(target.shape == x.shape)
    hinge = _Hinge(plan, x, target, None, reduction)
    loss, is_label = hinge.output(x.ndim == 2), plan.output(x.shape, x.dtype)
    partials = label_margins.forward(plan, *map(hinge.matrix, (is_label, x, target)))
    return hinge.add_up(loss, partials), is_label


@triton.jit
def _scaled_count(violations: Tile, grad: Tile, count: Scalar) -> Tile:
    return violations * (grad / count)


@op("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    plan: Builder, grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_label: Tensor
) -> Tensor:
    require(target.shape == is_label.shape == x.shape and is_label.dtype is x.dtype)
    hinge, result = _Hinge(plan, x, target, None, reduction), plan.output(x.shape, x.dtype)
    plan.slower_if(x.numel <= HOST_BOUND_ELEMENTS, "few elements")
    counts = pointwise.fill(plan, plan.empty(hinge.x.shape, torch.int32), 0)
    label_margins.backward(plan, counts, *map(hinge.matrix, (is_label, x, target)))
    functor = pointwise.typed(_scaled_count, 3, hinge.compute)
    pointwise.apply(plan, functor, [result.view(counts.shape)], [counts, hinge.by_row(grad), hinge.count])
    return result
