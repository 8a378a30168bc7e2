"""Shrinkage, the logarithm of the sigmoid and the parametric ReLU, with their backwards."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Scalar, Tile, Tuple
from tritops.engines.layout import broadcast, result_strides, strides_like
from tritops.ops.elementwise.activations import on_floats
from tritops.runtime.dtypes import FLOATS, LIMITS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@formula("hardshrink_backward", "softshrink_backward", dtypes=FLOATS, rounds=True, jumps=True)
def shrink_backward(grad: Tile, x: Tile, threshold: Scalar) -> Tile:
    return tl.where(tl.abs(x) <= threshold, 0, grad)


@on_floats(rounds=True, jumps=True)
def hardshrink(x: Tile, threshold: Scalar) -> Tile:
    return shrink_backward(x, x, threshold)


def _check_threshold(dtype: torch.dtype, x: Tensor, threshold: Number) -> None:
    require(threshold.within(0, LIMITS[dtype][1]))


@on_floats(rounds=True, rule=_check_threshold)
def softshrink(x: Tile, threshold: Scalar) -> Tile:
    return shrink_backward(tl.where(x > 0, x - threshold, x + threshold), x, threshold)


@triton.jit
def log_sigmoid(x: Tile) -> Tile:
    return tl.minimum(x, 0) - libdevice.log1p(libdevice.exp(-tl.abs(x)))


@triton.jit
def _log_sigmoid_with_buffer(x: Tile) -> Tuple:
    return log_sigmoid(x), libdevice.exp(-tl.abs(x))


@op("log_sigmoid_forward")
def plan_log_sigmoid(plan: Builder, x: Tensor) -> list[Tensor]:
    """Only the CPU's backward reads the buffer, which on a GPU is empty."""
    require(x.dtype in FLOATS, "unsupported dtype")
    if plan.device.is_cpu:
        results = [plan.output(x.shape, x.dtype) for _ in range(2)]
        pointwise.apply(plan, pointwise.typed(_log_sigmoid_with_buffer, 1, opmath(x.dtype)), results, [x])
        return results
    result = plan.output(x.shape, x.dtype, strides_like(x))
    pointwise.apply(plan, pointwise.typed(log_sigmoid, 1, opmath(x.dtype)), [result], [x])
    return [result, plan.output((0,), x.dtype)]


@triton.jit
def log_sigmoid_backward(grad: Tile, x: Tile) -> Tile:
    decay = libdevice.exp(-tl.abs(x))
    return grad * (tl.where(x < 0, 1, decay) / (1 + decay))


@op("log_sigmoid_backward")
def plan_log_sigmoid_backward(plan: Builder, grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    require(x.dtype in FLOATS, "unsupported dtype")
    require(grad.dtype is x.dtype and grad.shape == x.shape)
    result = plan.output(x.shape, x.dtype, strides_like(grad))
    pointwise.apply(plan, pointwise.typed(log_sigmoid_backward, 2, opmath(x.dtype)), [result], [grad, x])
    return result


@on_floats("_prelu_kernel", layout=torch.preserve_format)
def prelu(x: Tile, slope: Tile) -> Tile:
    return tl.where(x > 0, x, slope * x)


@triton.jit
def prelu_backward(x: Tile, slope: Tile, grad: Tile) -> Tuple:
    """Autograd sums the slope's gradient over the dimensions that were broadcast."""
    return tl.where(x > 0, grad, slope * grad), tl.where(x > 0, 0, x * grad)


@op("_prelu_kernel_backward")
def plan_prelu_backward(plan: Builder, grad: Tensor, x: Tensor, slope: Tensor) -> list[Tensor]:
    require(x.dtype in FLOATS, "unsupported dtype")
    require(grad.dtype is x.dtype is slope.dtype, "dtypes differ")
    shape = broadcast(inputs := [x, slope, grad])
    results = [plan.output(shape, x.dtype, result_strides(shape, inputs)) for _ in range(2)]
    pointwise.apply(plan, pointwise.typed(prelu_backward, 3, opmath(x.dtype)), results, inputs)
    return results
