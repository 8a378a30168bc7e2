"""Hurwitz's zeta function, and the polygamma functions, which are multiples of it."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import Substitute, Value, formula
from tritops.engines.language import INFINITY, NAN, Tile, anywhere, constant
from tritops.ops.special.coefficients import EULER_MACLAURIN
from tritops.ops.special.gamma import digamma, trigamma
from tritops.ops.special.half_turns import is_odd
from tritops.ops.special.polynomial import special
from tritops.runtime.errors import require
from tritops.runtime.planning.specs import Tensor

MAX_ORDER = 34  # The last whose factorial fp32 holds.


@triton.jit
def _shifted_power(q: Tile, k: Tile, exponent: Tile) -> Tile:
    """(q + k)^exponent, less what a large exponent would make of the sum's rounding error."""
    base = q + k
    power = libdevice.pow(base, exponent)
    return tl.where((power == 0) | (k == 0), power, power * (1 + exponent * ((q - (base - k)) / base)))


@triton.jit
def _hurwitz(s: Tile, q: Tile) -> Tile:
    """For a positive q: the first terms of the sum, and Euler and Maclaurin's formula for the others."""
    SERIES: tl.constexpr = EULER_MACLAURIN
    DEGREE: tl.constexpr = SERIES.value.degree(s.dtype)
    TERMS: tl.constexpr = DEGREE + 2  # The formula's error is then below the last place for every s and q.
    step = 1 / (q + TERMS)
    correction = constant(SERIES.value.coefficient(s.dtype, DEGREE), s)
    for k in tl.static_range(DEGREE, 0, -1):
        rising = (s + (2 * k - 1)) * step * ((s + 2 * k) * step)
        correction = correction * rising + SERIES.value.coefficient(s.dtype, k - 1)
    integral = _shifted_power(q, constant(TERMS, q), 1 - s)
    total = tl.where(integral == 0, 0, integral * (1 / (s - 1) + step * (0.5 + s * step * correction)))
    for k in range(TERMS):
        total += _shifted_power(q, constant(TERMS - 1, q) - k, -s)
    return total


@special
def special_zeta(s: Tile, q: Tile) -> Tile:
    """The terms of a negative base are the difference of two such sums. The edge values are PyTorch's."""
    s, q = tl.broadcast(s, q)
    right, left = tl.where(q < 0, q - tl.floor(q), q), tl.ceil(q) - q  # The bases on either side of zero.
    total = _hurwitz(s, right)
    if anywhere(q < 0):
        sign = tl.where(is_odd(s), -1, 1)
        both = total + sign * _hurwitz(s, left)
        # If both overflow, the nearer pole wins.
        both = tl.where(both == both, both, tl.where(left == right, 0, (left - right) * INFINITY))
        total = tl.where(q < 0, tl.where(s == tl.floor(s), both - sign * _hurwitz(s, 1 - q), NAN), total)
    total = tl.where((q == INFINITY) | ((s == INFINITY) & (q > 1)), NAN, total)
    return tl.where(s < 1, NAN, tl.where((s == 1) | ((q <= 0) & (q == tl.floor(q))), INFINITY, total))


@triton.jit
def _higher_derivative(x: Tile, ORDER: tl.constexpr, FACTOR: tl.constexpr) -> Tile:
    return special_zeta(constant(ORDER + 1, x), x) * FACTOR


def _order_last(*arguments: Value) -> list[Value]:
    """The functional op takes the order first, and the one in place takes it last."""
    return sorted(arguments, key=lambda x: isinstance(x, int))


def _choose_derivative(dtype: torch.dtype, x: Tensor, order: int) -> Substitute | None:
    require(0 <= order <= MAX_ORDER, "unsupported order")
    order = int(order)
    return (_higher_derivative, order, float((-1) ** (order + 1) * math.factorial(order))) if order > 1 else None


@formula(to_float=True, arrange=_order_last, rule=_choose_derivative)
def polygamma(x: Tile, ORDER: tl.constexpr) -> Tile:
    if ORDER == 0:
        derivative = digamma(x)
    else:
        derivative = trigamma(x)
    return derivative
