"""The gated linear unit, with its backward and the forward-mode derivatives of both."""

from __future__ import annotations

import triton

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Function, Tile, Tuple
from tritops.engines.layout import result_strides, strides_like, wrap_dim
from tritops.ops.elementwise.activations import sigmoid, sigmoid_backward
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@triton.jit
def glu(value: Tile, gate: Tile) -> Tile:
    return value * sigmoid(gate)


@triton.jit
def glu_backward(grad: Tile, value: Tile, gate: Tile) -> Tuple:
    opening = sigmoid(gate)
    return grad * opening, sigmoid_backward(grad, opening) * value


@triton.jit
def glu_jvp(result: Tile, gate: Tile, d_value: Tile, d_gate: Tile) -> Tile:
    return d_value * sigmoid(gate) + result * sigmoid(-gate) * d_gate


@triton.jit
def glu_backward_jvp(grad_value: Tile, value: Tile, gate: Tile, d_grad: Tile, d_value: Tile, d_gate: Tile) -> Tuple:
    """The gate's gradient is the value's times `value * closing`."""
    opening, closing = sigmoid(gate), sigmoid(-gate)
    d_grad_value = d_grad * opening + grad_value * closing * d_gate
    return d_grad_value, closing * (d_grad_value * value + grad_value * (d_value - value * opening * d_gate))


def _halves(x: Tensor, dim: int) -> list[Tensor]:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and x.shape[dim] % 2 == 0)
    half = x.shape[dim] // 2
    return [x.narrow(dim, 0, half), x.narrow(dim, half, half)]


def _apply(plan: Builder, formula: Function, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    dtype, shape = outputs[0].dtype, outputs[0].shape
    require(dtype in FLOATS, "unsupported dtype")
    require(all((x.dtype, x.shape) == (dtype, shape) for x in inputs))
    pointwise.apply(plan, pointwise.typed(formula, len(inputs), opmath(dtype)), outputs, inputs)


@op("glu")
def plan_glu(plan: Builder, x: Tensor, dim: int) -> Tensor:
    halves = _halves(x, dim)
    result = plan.output(halves[0].shape, x.dtype, result_strides(halves[0].shape, halves))
    _apply(plan, glu, [result], halves)
    return result


@op("glu_backward")
def plan_backward(plan: Builder, grad: Tensor, x: Tensor, dim: int) -> Tensor:
    result = plan.output(x.shape, x.dtype)
    _apply(plan, glu_backward, _halves(result, dim), [grad, *_halves(x, dim)])
    return result


@op("glu_jvp")
def plan_jvp(plan: Builder, y: Tensor, x: Tensor, d_x: Tensor, dim: int) -> Tensor:
    (_, gate), result = _halves(x, dim), plan.output(y.shape, y.dtype, strides_like(y))
    _apply(plan, glu_jvp, [result], [y, gate, *_halves(d_x, dim)])
    return result


@op("glu_backward_jvp")
def plan_backward_jvp(
    plan: Builder, grad_x: Tensor, grad: Tensor, x: Tensor, d_grad: Tensor, d_x: Tensor, dim: int
) -> Tensor:
    """ATen concatenates the halves, which puts the channels last if the gradients have them so."""
    require(x.ndim not in (4, 5) or (d_grad.is_contiguous() and x.is_contiguous()), "unsupported layout")
    (grad_value, _), result = _halves(grad_x, dim), plan.output(x.shape, x.dtype)
    require(grad.shape == d_grad.shape)
    _apply(plan, glu_backward_jvp, _halves(result, dim), [grad_value, *_halves(x, dim), d_grad, *_halves(d_x, dim)])
    return result
