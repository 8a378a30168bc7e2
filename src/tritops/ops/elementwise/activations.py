"""Activation functions and their backwards."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Mask, Scalar, Tile, constant, larger, smaller
from tritops.runtime.dtypes import FLOATS, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.specs import Number, Tensor

on_floats = functools.partial(formula, dtypes=FLOATS, same_dtype=True)

SQRT_HALF = tl.constexpr(0.7071067811865476)
SQRT_2_OVER_PI = tl.constexpr(0.7978845608028654)
GELU_CUBIC = tl.constexpr(0.044715)


@formula(dtypes=NUMERIC, rounds=True, same_dtype=True)
def threshold(x: Tile, threshold: Scalar, value: Scalar) -> Tile:
    return tl.where(x <= threshold, value, x)


@formula(dtypes=NUMERIC, rounds=True, layout=(1, 0))
def threshold_backward(grad: Tile, x: Tile, threshold: Scalar) -> Tile:
    return tl.where(x <= threshold, constant(0, grad), grad)


@formula(dtypes=NUMERIC, same_dtype=True)
def relu(x: Tile) -> Tile:
    return larger(x, constant(0, x))


@on_floats()
def leaky_relu(x: Tile, slope: Scalar) -> Tile:
    return tl.where(x > 0, x, x * slope)


def _check_invertible(dtype: torch.dtype, grad: Tensor, x: Tensor, slope: Number, from_result: bool) -> None:
    """With a negative slope, the result's sign does not tell the input's."""
    require(not from_result or slope.within(0, float("inf")))


@on_floats(rule=_check_invertible, layout=(1, 0))
def leaky_relu_backward(grad: Tile, x: Tile, slope: Scalar, FROM_RESULT: tl.constexpr) -> Tile:
    return tl.where(x > 0, grad, grad * slope)


@on_floats()
def elu(x: Tile, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Tile:
    return tl.where(x > 0, x * scale, libdevice.expm1(x * input_scale) * (alpha * scale))


def _check_elu(dtype: torch.dtype, grad: Tensor, alpha: Number, *rest: object) -> None:
    require(alpha.within(0, float("inf")))


@on_floats(rule=_check_elu)
def elu_backward(grad: Tile, alpha: Scalar, scale: Scalar, input_scale: Scalar, from_result: Mask, x: Tile) -> Tile:
    # The exponential comes last, since a factor would round it again where it is subnormal.
    slope = tl.where(from_result, x + alpha * scale, libdevice.exp(x * input_scale))
    factor = tl.where(from_result, input_scale, input_scale * alpha * scale)
    return tl.where(x <= 0, grad * factor * slope, grad * scale)


@formula(to_float=True)
def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + libdevice.exp(-x))


@formula(dtypes=FLOATS)
def sigmoid_backward(grad: Tile, y: Tile) -> Tile:
    return grad * (1 - y) * y


@formula(dtypes=FLOATS)
def tanh_backward(grad: Tile, y: Tile) -> Tile:
    return grad * (1 - y * y)


@on_floats()
def silu(x: Tile) -> Tile:
    return x / (1 + libdevice.exp(-x))


@formula(dtypes=FLOATS)
def silu_backward(grad: Tile, x: Tile) -> Tile:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _check_approximation(dtype: torch.dtype, *arguments: object) -> None:
    require(arguments[-1] in ("none", "tanh"))


@triton.jit
def _gelu_tanh(x: Tile) -> Tile:
    return libdevice.tanh(SQRT_2_OVER_PI * (x + GELU_CUBIC * (x * x * x)))


@triton.jit
def _normal_cdf(x: Tile) -> Tile:
    """In fp32 the tail is `exp2` of a minimax polynomial, which is within 5e-8 at half the cost of `erf`."""
    if x.dtype == tl.float32:
        t = tl.abs(x)
        power = ((-1.1058268e-06 * t + 1.8873538e-05) * t - 9.115337e-05) * t - 3.5670187e-04
        power = (((power * t + 0.007331512) * t - 0.05266331) * t - 0.45916125) * t - 1.1511095
        tail = tl.exp2(power * t - 1)
        cdf = tl.where(x > 0, 1 - tail, tail)
    else:
        cdf = 0.5 * (1 + libdevice.erf(x * SQRT_HALF))
    return cdf


@on_floats(rule=_check_approximation)
def gelu(x: Tile, APPROXIMATE: tl.constexpr) -> Tile:
    if APPROXIMATE == "tanh":
        gate = 0.5 * (1 + _gelu_tanh(x))
    else:
        gate = _normal_cdf(x)
    return x * gate


@formula(dtypes=FLOATS, rule=_check_approximation)
def gelu_backward(grad: Tile, x: Tile, APPROXIMATE: tl.constexpr) -> Tile:
    if APPROXIMATE == "tanh":
        tanh = _gelu_tanh(x)
        gate, slope = 0.5 * (1 + tanh), (1 - tanh * tanh) * (1 + 3 * GELU_CUBIC * (x * x))
    else:
        gate, slope = _normal_cdf(x), tl.exp(-0.5 * x * x)
    return grad * (gate + 0.5 * SQRT_2_OVER_PI * x * slope)


@on_floats()
def softplus(x: Tile, beta: Scalar, threshold: Scalar) -> Tile:
    return tl.where(x * beta > threshold, x, libdevice.log1p(libdevice.exp(x * beta)) / beta)


@formula(dtypes=FLOATS)
def softplus_backward(grad: Tile, x: Tile, beta: Scalar, threshold: Scalar) -> Tile:
    exponential = libdevice.exp(x * beta)
    return tl.where(x * beta > threshold, grad, grad * exponential / (exponential + 1))


@triton.jit
def _mish_gate(x: Tile) -> Tile:
    """tanh(softplus(x)), which is n / (n + 2) for n = e^x (e^x + 2), and rounds to 1 past 20."""
    exponential = libdevice.exp(smaller(x, constant(20, x)))
    return exponential * (exponential + 2) / (exponential * (exponential + 2) + 2)


@on_floats()
def mish(x: Tile) -> Tile:
    return x * _mish_gate(x)


@formula(dtypes=FLOATS)
def mish_backward(grad: Tile, x: Tile) -> Tile:
    """`1 - gate` would cancel where the gate is near 1, so it is taken as 2 / (n + 2)."""
    gate, exponential = _mish_gate(x), libdevice.exp(x)
    return grad * (gate + x * sigmoid(x) * ((1 + gate) * (2 / (exponential * (exponential + 2) + 2))))


@on_floats(layout=torch.preserve_format)
def hardtanh(x: Tile, low: Scalar, high: Scalar) -> Tile:
    return smaller(larger(x, low), high)


@formula(dtypes=FLOATS)
def hardtanh_backward(grad: Tile, x: Tile, low: Scalar, high: Scalar) -> Tile:
    return tl.where((x <= low) | (x >= high), 0, grad)


@on_floats()
def hardsigmoid(x: Tile) -> Tile:
    return hardtanh(x + 3, constant(0, x), constant(6, x)) * (1 / 6)


@formula(dtypes=FLOATS)
def hardsigmoid_backward(grad: Tile, x: Tile) -> Tile:
    return tl.where((x > -3) & (x < 3), grad * (1 / 6), 0)


@on_floats()
def hardswish(x: Tile) -> Tile:
    return x * hardtanh(x + 3, constant(0, x), constant(6, x)) * (1 / 6)


@formula(dtypes=FLOATS)
def hardswish_backward(grad: Tile, x: Tile) -> Tile:
    return tl.where(x <= -3, 0, tl.where(x < 3, grad * (x * (1 / 3) + 0.5), grad))
