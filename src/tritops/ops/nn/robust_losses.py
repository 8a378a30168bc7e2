"""Losses that are quadratic near zero and linear beyond: Huber's, and smooth L1, which is that over its threshold."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritops.engines.elementwise.formulas import result_type
from tritops.engines.language import Scalar, Tile, larger, smaller
from tritops.engines.layout import broadcast, result_strides, strides_like
from tritops.ops.nn.pointwise_losses import loss_operands, plan_gradient, plan_loss
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def huber_loss(x: Tile, target: Tile, delta: Scalar) -> Tile:
    gap = tl.abs(x - target)
    return tl.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


@triton.jit
def huber_loss_backward(scale: Scalar, grad: Tile, x: Tile, target: Tile, delta: Scalar) -> Tile:
    return scale * smaller(larger(x - target, -delta), delta) * grad


@triton.jit
def smooth_l1_loss(x: Tile, target: Tile, beta: Scalar) -> Tile:
    gap = tl.abs(x - target)
    return tl.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)


@triton.jit
def smooth_l1_loss_backward(scale: Scalar, grad: Tile, x: Tile, target: Tile, beta: Scalar) -> Tile:
    gap = x - target
    return scale * tl.where(gap >= beta, 1, tl.where(gap <= -beta, -1, gap / beta)) * grad


def _require_positive(threshold: Number) -> None:
    require(threshold.within(0, math.inf) and not threshold.equals(0))


@op("huber_loss")
def plan_huber(plan: Builder, x: Tensor, target: Tensor, reduction: int, delta: Number) -> Tensor:
    inputs = loss_operands(x.shape, reduction, x, target)
    _require_positive(delta)
    require(target.dtype is x.dtype, "dtypes differ")
    return plan_loss(plan, huber_loss, inputs, reduction, x.view(x.shape, strides_like(x)), delta)


@op("huber_loss_backward")
def plan_huber_backward(
    plan: Builder, grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: Number
) -> Tensor:
    inputs = loss_operands(x.shape, reduction, grad, x, target)
    _require_positive(delta)
    return plan_gradient(plan, huber_loss_backward, inputs, reduction, None, delta)


@op("smooth_l1_loss")
def plan_smooth_l1(plan: Builder, x: Tensor, target: Tensor, reduction: int, beta: Number) -> Tensor:
    shape = broadcast([x, target])
    inputs = loss_operands(shape, reduction, x, target)
    require(beta.within(0, math.inf))
    like = Tensor(result_type(inputs, plan.flags.default_dtype), shape, result_strides(shape, inputs), -1)
    return plan_loss(plan, smooth_l1_loss, inputs, reduction, like, beta)


@op("smooth_l1_loss_backward")
def plan_smooth_l1_backward(
    plan: Builder, grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: Number
) -> Tensor:
    inputs = loss_operands(x.shape, reduction, grad, x, target)
    _require_positive(beta)
    return plan_gradient(plan, smooth_l1_loss_backward, inputs, reduction, None, beta)
