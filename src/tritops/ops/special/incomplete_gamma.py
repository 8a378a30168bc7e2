"""The regularized incomplete gamma functions.

The smaller tail is computed, and the other is its complement. Each method takes a fixed number of steps, and runs only
if a lane needs it. The regions, and the recurrence for the uniform expansion, are from Gil, Segura and Temme (2012).
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import INFINITY, NAN, Tile, anywhere, constant, square_root
from tritops.ops.special.coefficients import ATANH, UNIFORM_EXPANSION
from tritops.ops.special.error_function import positive_erfcx
from tritops.ops.special.gamma import from_near_two, stirling_error
from tritops.ops.special.polynomial import NO_HALVES, polynomial

LARGE = tl.constexpr(12)  # From this shape on, the uniform expansion reaches the last place.
LOW_RATIO, HIGH_RATIO = tl.constexpr(0.3), tl.constexpr(2.35)  # Between these values of x / a, it converges quickly.
INVERSE_SQRT_2_PI = tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def _deviance(a: Tile, x: Tile) -> Tile:
    """`r - 1 - log(r)` for r = x / a, which near 1 is taken by way of atanh, so that nothing cancels."""
    excess = (x - a) / a
    y = excess / (2 + excess)
    near = excess * y - 2 * y * y * y * polynomial(y * y, ATANH)
    return tl.where(y * y < 19 / 64, near, excess - libdevice.log(x / a))


@triton.jit
def _poisson_weight(a: Tile, x: Tile, deviance: Tile) -> Tile:
    """x^a e^-x / a!"""
    near_two, product = from_near_two(a, LARGE)
    factorial = libdevice.exp(near_two) * tl.where(a < 1.5, a / product, a * product)
    half = libdevice.exp(-0.5 * x)  # The whole exponential vanishes before the weight does.
    direct = tl.where(half == 0, 0, libdevice.pow(x, a) * half / factorial * half)
    stirling = libdevice.exp(-a * deviance - stirling_error(a)) * libdevice.rsqrt(a) * INVERSE_SQRT_2_PI
    return tl.where(a < LARGE, direct, stirling)


@triton.jit
def _series(a: Tile, x: Tile) -> Tile:
    """The lower tail over the weight. It converges most slowly where a and x are both LARGE."""
    TERMS: tl.constexpr = 44 if a.dtype == tl.float64 else 26
    total = tl.full(a.shape, 1, a.dtype)
    for step in range(TERMS):
        total = 1 + total * (x / (a + (TERMS - step)))
    return total


@triton.jit
def _continued_fraction(a: Tile, x: Tile) -> Tile:
    """The upper tail over the weight, by Legendre's fraction from the bottom up. It converges most slowly at x = 1."""
    DEPTH: tl.constexpr = 100 if a.dtype == tl.float64 else 24
    rest = tl.zeros(a.shape, a.dtype)
    for step in range(DEPTH):
        k = DEPTH - step
        rest = k * ((k - a) / (x - a + (2 * k + 1) - rest))
    return a / (x - a + 1 - rest)


@triton.jit
def _uniform_expansion(a: Tile, x: Tile, deviance: Tile) -> Tile:
    """The tail beyond x, as seen from a: a normal distribution's, and a correction."""
    SERIES: tl.constexpr = UNIFORM_EXPANSION
    eta = libdevice.copysign(square_root(2 * deviance), x - a)
    reciprocal = 1 / a
    total, beta, previous = constant(0, a), constant(0, a), constant(0, a)
    for k in tl.static_range(SERIES.value.degree(a.dtype), 0, -1):
        beta, previous = (k + 1) * previous * reciprocal + SERIES.value.coefficient(a.dtype, k), beta
        total = total * eta + beta
    correction = total / (1 + previous * reciprocal) * libdevice.rsqrt(a) * INVERSE_SQRT_2_PI
    normal = 0.5 * positive_erfcx(square_root(a * deviance))
    return libdevice.exp(-a * deviance) * (normal + tl.where(x > a, correction, -correction))


@triton.jit
def _upper_near_zero(a: Tile, x: Tile) -> Tile:
    """For a and x up to 1, where the lower tail may be too near 1 for its complement."""
    near_two, _ = from_near_two(a, 1)
    exponent = a * libdevice.log(x) - (near_two - tl.where(a <= 0.5, libdevice.log1p(a), 0))
    TERMS: tl.constexpr = 19 if a.dtype == tl.float64 else 11
    total = tl.zeros(a.shape, a.dtype)
    for step in range(TERMS):
        total = (1 / (a + (TERMS - step)) - total) * x / (TERMS - step)
    return a * total * libdevice.exp(exponent) - libdevice.expm1(exponent)


@triton.jit
def _incomplete_gamma(a: Tile, x: Tile, UPPER: tl.constexpr) -> Tile:
    a, x = tl.broadcast(a, x)
    deviance = _deviance(a, x)
    weight = _poisson_weight(a, x, deviance)
    is_upper = (x > a) & (x > 1)
    central = (a >= LARGE) & (x > a * LOW_RATIO) & (x < a * HIGH_RATIO)
    tail = tl.zeros(a.shape, a.dtype)
    if anywhere(~central & ~is_upper):
        tail = weight * _series(a, x)
    if anywhere(~central & is_upper):
        tail = tl.where(is_upper, weight * _continued_fraction(a, x), tail)
    if anywhere(central):
        tail = tl.where(central, _uniform_expansion(a, x, deviance), tail)
    if UPPER:
        result = tl.where(is_upper, tail, 1 - tail)
        if anywhere((a < 1) & ~is_upper):
            result = tl.where((a < 1) & ~is_upper, _upper_near_zero(a, x), result)
    else:
        result = tl.where(is_upper, 1 - tail, tail)
    at_start, at_end = (x == 0) | (a == INFINITY), (x == INFINITY) | ((a == 0) & (x > 0))
    result = tl.where(at_start | at_end, (at_start if UPPER else at_end).to(a.dtype), result)
    return tl.where((a < 0) | (x < 0) | (at_start & at_end) | ((a == 0) & (x == 0)), NAN, result)


@formula(dtypes=NO_HALVES)
def igamma(a: Tile, x: Tile) -> Tile:
    return _incomplete_gamma(a, x, UPPER=False)


@formula(dtypes=NO_HALVES)
def igammac(a: Tile, x: Tile) -> Tile:
    return _incomplete_gamma(a, x, UPPER=True)
