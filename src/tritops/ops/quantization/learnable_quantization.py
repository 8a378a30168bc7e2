"""Fake quantization whose scale and zero point are trained. Unlike PyTorch's, it reads neither on the host."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Scalar, Tile, Tuple, constant, divide
from tritops.engines.layout import strides_like
from tritops.engines.reduction import combiners, reduce, rows
from tritops.engines.reduction.rows import RowOp
from tritops.ops.hand_back_rules import HOST_BOUND_ELEMENTS
from tritops.ops.quantization.fake_quantization import (
    along,
    check_levels,
    clamped,
    fake_quantize,
    level_of,
    quantize,
    single,
)
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

FP32 = torch.float32
MIN_WIDTH = 64  # Shorter rows have too many sums.
MAX_WIDTH = 1 << 14  # Longer ones do not fit in registers, and so are read twice anyway.


@triton.jit
def _whole(zero_point: Tile, low: Scalar, high: Scalar, TO_EVEN: tl.constexpr) -> Tile:
    """The backward of a whole tensor rounds otherwise than its forward: it adds a half and truncates."""
    if TO_EVEN:
        whole = clamped(libdevice.nearbyint(zero_point), low, high)
    else:
        whole = libdevice.trunc(clamped(zero_point + 0.5, low, high))
    return whole


@triton.jit
def learnable_quantize(x: Tile, scale: Tile, zero_point: Tile, low: Scalar, high: Scalar) -> Tile:
    result, _ = fake_quantize(x, scale, _whole(zero_point, low, high, TO_EVEN=True), low, high)
    return result


@triton.jit
def straight_through(
    grad: Tile, x: Tile, scale: Tile, zero_point: Tile, low: Scalar, high: Scalar, TO_EVEN: tl.constexpr
) -> Tile:
    _, inside = fake_quantize(x, scale, _whole(zero_point, low, high, TO_EVEN), low, high)
    return grad * inside.to(grad.dtype)


@triton.jit
def _parameter_terms(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """An element's share of the gradients of the scale and of the zero point."""
    grad, x = values
    scale, zero_point, low, high, factor = extras
    zero_point = _whole(zero_point, low, high, options[0])
    level = level_of(x, scale, zero_point)
    steps, inside = clamped(level, low, high) - zero_point, (level >= low) & (level <= high)
    by_scale = tl.where(inside, (steps * scale - x) * divide(constant(1, scale), scale), steps)
    return grad * by_scale * factor, tl.where(inside, 0, -grad * scale * factor)


@triton.jit
def _row_terms(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    return _parameter_terms(values[:2], values[2:], options)


@triton.jit
def straight_through_with_sums(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    grad, x, scale, zero_point, low, high, _factor = values
    grad_scale, grad_zero_point = statistics
    return straight_through(grad, x, scale, zero_point, low, high, options[0]), grad_scale, grad_zero_point


def _first_of_row(plan: Builder, grad: Tensor, x: Tensor, axis: int | None) -> int | None:
    """The dimension from which the rest are rows that share their parameters, if those are fit for the row engine."""
    if x.numel > HOST_BOUND_ELEMENTS and x.is_contiguous() and grad.is_contiguous():
        for dim in range(1 if axis is None else axis + 1, x.ndim):
            width = math.prod(x.shape[dim:])
            if MIN_WIDTH <= width <= MAX_WIDTH and x.numel >= width * plan.device.cores:
                return dim
    return None


def _backward(
    plan: Builder, grad: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, *numbers: int | Number
) -> list[Tensor]:
    """The scale and the zero point have the rank of x. The `numbers` are the two bounds and the gradients' factor."""
    require(x.dtype is FP32 and grad.dtype is FP32, "unsupported dtype")
    require(grad.shape == x.shape)
    require(x.numel and x.ndim > (axis is not None), "nothing to sum")
    low, high, factor = (number(each, FP32) for each in numbers)
    grad_x, sums = plan.output(x.shape, FP32, strides_like(x)), [plan.output([scale.numel], FP32) for _ in range(2)]
    outputs, dims = [total.view(scale.shape) for total in sums], [dim for dim in range(x.ndim) if dim != axis]
    options = (axis is not None,)
    if (first := _first_of_row(plan, grad, x, axis)) is None:
        functor = pointwise.typed(straight_through, 6, FP32, *options)
        pointwise.apply(plan, functor, [grad_x], [grad, x, scale, zero_point, low, high])
        reduction = reduce.Reduction(combiners.TWO_SUMS, FP32, term=_parameter_terms, options=options)
        reduce.apply(plan, reduction, outputs, [grad, x], dims, [scale, zero_point, low, high, factor])
        return [grad_x, *sums]

    def as_rows(each: Tensor) -> Tensor:
        return each.view((*each.shape[:first], math.prod(each.shape[first:])), (*each.strides[:first], 1))

    by_row = [plan.empty([size if dim < first else 1 for dim, size in enumerate(x.shape)], FP32) for _ in sums]
    row_op = RowOp(straight_through_with_sums, combiners.TWO_SUMS, _row_terms, options)
    inputs: list[rows.Input] = [*map(as_rows, (grad, x, scale, zero_point)), low, high, factor]
    rows.apply(plan, row_op, [*map(as_rows, (grad_x, *by_row))], inputs, first)
    reduce.apply(plan, reduce.Reduction(combiners.TWO_SUMS, FP32, term=reduce.as_is), outputs, by_row, dims)
    return [grad_x, *sums]


def _of_tensor(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    require(all(each.ndim for each in parameters))
    return [single(each, FP32).view([1] * x.ndim) for each in parameters]


@op("_fake_quantize_learnable_per_tensor_affine")
def per_tensor(
    plan: Builder, x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, factor: Number
) -> Tensor:
    check_levels(low, high)
    return quantize(plan, learnable_quantize, x, [*_of_tensor(x, scale, zero_point), low, high], with_mask=False)[0]


@op("_fake_quantize_learnable_per_channel_affine")
def per_channel(
    plan: Builder, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, factor: Number
) -> Tensor:
    check_levels(low, high)
    parameters = [along(x, axis, each, FP32) for each in (scale, zero_point)]
    return quantize(plan, learnable_quantize, x, [*parameters, low, high], with_mask=False)[0]


@op("_fake_quantize_learnable_per_tensor_affine_backward")
def per_tensor_backward(
    plan: Builder, grad: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, factor: Number
) -> list[Tensor]:
    check_levels(low, high)
    require(low <= 0 <= high)
    scale, zero_point = _of_tensor(x, scale, zero_point)
    return _backward(plan, grad, x, scale, zero_point, None, low, high, factor)


@op("_fake_quantize_learnable_per_channel_affine_backward")
def per_channel_backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    low: int,
    high: int,
    factor: Number,
) -> list[Tensor]:
    check_levels(low, high)
    require(low <= 0 <= high)
    scale, zero_point = (along(x, axis, each, FP32) for each in (scale, zero_point))
    return _backward(plan, grad, x, scale, zero_point, axis, low, high, factor)
