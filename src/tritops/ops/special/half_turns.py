"""Sines and cosines of multiples of pi, whose arguments are reduced exactly."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Mask, Tile, Tuple, divide
from tritops.ops.special.coefficients import SINC
from tritops.ops.special.polynomial import polynomial

PI = tl.constexpr(math.pi)


@triton.jit
def is_odd(whole: Tile) -> Mask:
    return tl.floor(0.5 * whole) != 0.5 * whole


@triton.jit
def _whole_and_rest(x: Tile) -> Tuple:
    """If x is a product, a compiler would fuse it into a bare `x - whole`.

    The rest of a huge x would then be the product's rounding error, which lies far outside the polynomial's interval.
    """
    whole = libdevice.nearbyint(x)
    return whole, tl.where(x == whole, whole, x) - whole


@triton.jit
def sine_over_pi(x: Tile) -> Tile:
    """sin(pi x) / pi."""
    whole, rest = _whole_and_rest(x)
    return tl.where(is_odd(whole), -rest, rest) * polynomial(rest * rest, SINC)


@triton.jit
def cos_pi(x: Tile) -> Tile:
    _, turns = _whole_and_rest(0.5 * x)
    rest = 0.5 - 2 * tl.abs(turns)
    return rest * PI * polynomial(rest * rest, SINC)


@formula(to_float=True)
def sinc(x: Tile) -> Tile:
    return tl.where(x == 0, 1, divide(sine_over_pi(x), x))
