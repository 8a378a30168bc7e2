"""The scaled and the inverse error functions, and their forms for the normal distribution."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import INFINITY, Tile, square_root
from tritops.ops.special.coefficients import ERFCX, ERFINV_CENTRE, ERFINV_TAIL
from tritops.ops.special.polynomial import polynomial, special

SQRT_2, SQRT_HALF = tl.constexpr(math.sqrt(2)), tl.constexpr(math.sqrt(0.5))


@triton.jit
def positive_erfcx(x: Tile) -> Tile:
    return polynomial(tl.where(x == INFINITY, 1, x / (x + 4)), ERFCX) / (x + 0.5)


@triton.jit
def _exp_of_square(x: Tile, FACTOR: tl.constexpr) -> Tile:
    """exp(FACTOR x^2), for a power of two. The exponential would magnify the square's rounding error."""
    square = x * x
    error = tl.where(square < 2048, tl.fma(x, x, square * -1), 0)
    return libdevice.exp(square * FACTOR) * (1 + error * FACTOR)


@special
def special_erfcx(x: Tile) -> Tile:
    scaled = positive_erfcx(tl.abs(x))
    return tl.where(x < 0, 2 * _exp_of_square(x, 1.0) - scaled, scaled)


@special
def special_log_ndtr(x: Tile) -> Tile:
    scaled_tail = 0.5 * positive_erfcx(tl.abs(x) * SQRT_HALF)
    left = libdevice.log(scaled_tail) - 0.5 * x * x
    return tl.where(x < 0, left, libdevice.log1p(scaled_tail * _exp_of_square(x, -0.5) * -1))


@triton.jit
def _inverse(y: Tile, complement: Tile) -> Tile:
    """erfinv(y). The caller gives 1 - y^2, which it may know more exactly than y."""
    w = -libdevice.log(complement)
    root = square_root(w)
    tail = tl.where(complement == 0, INFINITY, root * polynomial(libdevice.rsqrt(root), ERFINV_TAIL))
    return tl.where(w < 6.25, y * polynomial(w, ERFINV_CENTRE), libdevice.copysign(tail, y))


@formula(to_float=True)
def erfinv(y: Tile) -> Tile:
    return _inverse(y, (1 - y) * (1 + y))


@special
def special_ndtri(p: Tile) -> Tile:
    return _inverse(2 * p - 1, 4 * p * (1 - p)) * SQRT_2
