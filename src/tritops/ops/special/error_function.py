"""The scaled and the inverse error functions, and their forms for the normal distribution."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import INFINITY, Tile, constant, square_root
from tritops.ops.special.coefficients import ERFCX, ERFINV_CENTRE, ERFINV_TAIL
from tritops.ops.special.polynomial import polynomial, special

SQRT_2, SQRT_HALF = tl.constexpr(math.sqrt(2)), tl.constexpr(math.sqrt(0.5))
TAIL_FROM = tl.constexpr(16)  # Of -log(1 - y^2). No y of fp32 that is less than 1 reaches it.
HALF_SQRT_PI = tl.constexpr(math.sqrt(math.pi) / 2)


@triton.jit
def positive_erfcx(x: Tile) -> Tile:
    finite = tl.minimum(x, 2.0**60)  # The ratio is 1 from there on.
    return polynomial(finite / (finite + 4), ERFCX) / (x + 0.5)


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
    """One logarithm serves both sides. On the right, what `1 - tail` loses in rounding is put back after it."""
    scaled_tail = 0.5 * positive_erfcx(tl.abs(x) * SQRT_HALF)
    tail = scaled_tail * _exp_of_square(x, -0.5)
    rest = 1 - tail
    excess = tl.where(x < 0, 0.5 * x * x, tail - (1 - rest))
    return (excess - libdevice.log(tl.where(x < 0, scaled_tail, rest))) * -1  # It ends at minus zero.


@triton.jit
def _rough_log(x: Tile) -> Tile:
    """The hardware's, if the math library has it. That is 3 units off in the last place of 1 or of a larger result."""
    if hasattr(libdevice, "fast_logf"):
        logarithm = libdevice.fast_logf(x)
    else:
        logarithm = libdevice.log(x)
    return logarithm


@triton.jit
def _central_inverse(y: Tile, w: Tile) -> Tile:
    """erfinv(y), given w = -log(1 - y^2). An infinite w makes it infinite."""
    return y * (w * polynomial(w, ERFINV_CENTRE) + HALF_SQRT_PI)


@triton.jit
def _inverse(y: Tile, complement: Tile) -> Tile:
    """erfinv(y). The caller gives 1 - y^2, which it may know more exactly than y."""
    w = -libdevice.log(complement)
    root = square_root(w)
    tail = tl.where(complement == 0, INFINITY, root * polynomial(libdevice.rsqrt(root), ERFINV_TAIL))
    return tl.where(w < TAIL_FROM, _central_inverse(y, w), libdevice.copysign(tail, y))


@formula(to_float=True)
def erfinv(y: Tile) -> Tile:
    """The result has a quarter of a small logarithm's absolute error, and half of a large one's relative error."""
    if y.dtype == tl.float32:
        # If y is a product, a compiler would fuse it into `1 - y`, which could then be small enough to reach the tail.
        inverse = _central_inverse(y, _rough_log(tl.fma(y * -1, y, constant(1, y))) * -1)
    else:
        inverse = _inverse(y, (1 - y) * (1 + y))
    return inverse


@special
def special_ndtri(p: Tile) -> Tile:
    return _inverse(2 * p - 1, 4 * p * (1 - p)) * SQRT_2
