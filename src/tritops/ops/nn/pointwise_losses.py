"""Losses that are a formula of each element: squared error and binary cross-entropy. A mean or sum stores no terms."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.formulas import result_type
from tritops.engines.elementwise.pointwise import Operand, typed
from tritops.engines.language import Function, Scalar, Tile, Tuple, constant, larger
from tritops.engines.layout import broadcast, result_strides, strides_like
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.nll import MEAN, NONE
from tritops.engines.reduction.reduce import Reduction
from tritops.ops.elementwise.rarer_activations import log_sigmoid
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number, ratio
from tritops.runtime.planning.specs import Number, Shape, Tensor
from tritops.runtime.registry import op


@triton.jit
def mse_loss(x: Tile, target: Tile) -> Tile:
    return (x - target) * (x - target)


@triton.jit
def mse_loss_backward(scale: Scalar, grad: Tile, x: Tile, target: Tile) -> Tile:
    return 2 * scale * (x - target) * grad


@triton.jit
def binary_cross_entropy(x: Tile, target: Tile, weight: Tile = 1) -> Tile:
    tl.device_assert((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "all elements should be between 0 and 1")
    return ((target - 1) * tl.maximum(libdevice.log1p(-x), -100) - target * tl.maximum(libdevice.log(x), -100)) * weight


@triton.jit
def binary_cross_entropy_backward(scale: Scalar, grad: Tile, x: Tile, target: Tile, weight: Tile = 1) -> Tile:
    return grad * (x - target) / larger((1 - x) * x, constant(1e-12, x)) * weight * scale


@triton.jit
def with_logits(x: Tile, target: Tile, weight: Tile = 1) -> Tile:
    return ((1 - target) * x - log_sigmoid(x)) * weight


@triton.jit
def with_logits_rebalanced(x: Tile, target: Tile, positive_weight: Tile, weight: Tile = 1) -> Tile:
    return ((1 - target) * x - log_sigmoid(x) * ((positive_weight - 1) * target + 1)) * weight


@triton.jit
def _term(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    """The only option is the loss's formula. Its parameters follow the divisor among the extras."""
    return options[0](*values, *extras[1:])


@triton.jit
def _divided(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    return (state[0] / extras[0],)


LAUNCH_BOUND = 1 << 20  # Past this the reduce engine, which gives an unreduced loss its checks, is the slower.


def loss_operands(shape: Shape, reduction: int, *tensors: Tensor | None) -> list[Tensor]:
    given = list(filter(None, tensors))
    require(all(x.dtype in FLOATS for x in given), "unsupported dtype")
    require(broadcast(given) == shape and reduction in range(3))
    require(0 not in shape, "empty")
    return given


def plan_loss(
    plan: Builder, formula: Function, inputs: Sequence[Tensor], reduction: int, like: Tensor, *parameters: Number
) -> Tensor:
    """`like` has the dtype of the result, and the shape and strides that it has if it is not reduced."""
    compute = opmath(functools.reduce(torch.promote_types, [x.dtype for x in inputs]))
    reduced = reduction != NONE.value
    result = plan.output((), like.dtype) if reduced else plan.output(like.shape, like.dtype, like.strides)
    # The reduce engine always zeroes the lanes past the end, on which an assertion could otherwise fail.
    if not reduced and formula is not binary_cross_entropy:
        pointwise.apply(plan, typed(formula, len(inputs) + len(parameters), compute), [result], [*inputs, *parameters])
        return result
    if formula is not mse_loss:  # With more logarithms in flight, their registers would cost occupancy.
        plan.prefer(reduce.REDUCE, loads=2)
    # A loss that is not reduced is summed over a new dimension of size one.
    lead = inputs[0].view(like.shape, inputs[0].broadcast_strides(like.shape)).unsqueeze(0)
    count = number(like.numel if reduction == MEAN.value else 1, compute)
    total = Reduction(combiners.SUM, compute, _divided, _term, (formula,))
    dims = range(lead.ndim if reduced else 1)
    reduce.apply(plan, total, [result], [lead, *inputs[1:]], dims, [count, *[number(x, compute) for x in parameters]])
    return result


def plan_gradient(
    plan: Builder,
    formula: Function,
    inputs: Sequence[Tensor],
    reduction: int,
    strides: Shape | None,
    *parameters: Number,
) -> Tensor:
    """The formula takes the weight that a mean gives each element, then the inputs, and then the parameters."""
    _grad, x, *_ = inputs
    compute = opmath(x.dtype)
    require(all(other.dtype is x.dtype for other in inputs), "dtypes differ")
    result = plan.output(x.shape, x.dtype, strides)
    scale = ratio(1, x.numel if reduction == MEAN.value else 1, compute)
    operands: list[Operand] = [scale, *inputs, *parameters]
    pointwise.apply(plan, typed(formula, len(operands), compute), [result], operands)
    return result


@op("mse_loss")
def plan_mse(plan: Builder, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    shape = broadcast([x, target])
    inputs = loss_operands(shape, reduction, x, target)
    like = Tensor(result_type(inputs, plan.flags.default_dtype), shape, result_strides(shape, inputs), -1)
    return plan_loss(plan, mse_loss, inputs, reduction, like)


@op("mse_loss_backward")
def plan_mse_backward(plan: Builder, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return plan_gradient(plan, mse_loss_backward, loss_operands(x.shape, reduction, grad, x, target), reduction, None)


@op("binary_cross_entropy")
def plan_binary_cross_entropy(
    plan: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    inputs = loss_operands(x.shape, reduction, x, target, weight)
    require(target.shape == x.shape and target.dtype is x.dtype)
    plan.slower_if(reduction == NONE.value and x.numel > LAUNCH_BOUND, "many elements")
    return plan_loss(plan, binary_cross_entropy, inputs, reduction, x.view(x.shape, strides_like(x)))


@op("binary_cross_entropy_backward")
def plan_binary_cross_entropy_backward(
    plan: Builder, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    inputs = loss_operands(x.shape, reduction, grad, x, target, weight)
    require(target.shape == x.shape and grad.shape in (x.shape, ()))  # ATen squeezes them before it broadcasts.
    return plan_gradient(plan, binary_cross_entropy_backward, inputs, reduction, strides_like(x))


@op("binary_cross_entropy_with_logits")
def plan_with_logits(
    plan: Builder, x: Tensor, target: Tensor, weight: Tensor | None, positive_weight: Tensor | None, reduction: int
) -> Tensor:
    """ATen works in place on `1 - target`, which gives the result its dtype and strides. It has no backward op."""
    inputs = loss_operands(x.shape, reduction, x, target, positive_weight, weight)
    require(target.shape == x.shape)
    like = target.view(x.shape, result_strides(x.shape, [target]))
    return plan_loss(plan, with_logits_rebalanced if positive_weight else with_logits, inputs, reduction, like)
