"""Bessel functions of the first and second kinds: a series near zero, and from there a wave with fitted amplitudes."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.language import INFINITY, Tile, anywhere, constant, divide
from tritops.ops.special.coefficients import (
    J0_NEAR,
    J1_NEAR,
    ORDER_0_COSINE,
    ORDER_0_SINE,
    ORDER_1_COSINE,
    ORDER_1_SINE,
    Y0_NEAR,
    Y1_NEAR,
)
from tritops.ops.special.polynomial import polynomial, special

TWO_OVER_PI = tl.constexpr(2 / math.pi)
WAVE_FROM = tl.constexpr(2)


@triton.jit
def _wave(x: Tile, COSINE: tl.constexpr, SINE: tl.constexpr, SECOND_KIND: tl.constexpr) -> Tile:
    """Just x, if no lane needs it. The phase's offset is in the amplitudes, since subtracting it would round."""
    wave = x
    if anywhere(x >= WAVE_FROM):
        cosine, sine = libdevice.cos(x), libdevice.sin(x)
        envelope = libdevice.rsqrt(x)
        a, b = polynomial(envelope * envelope, COSINE), polynomial(envelope * envelope, SINE)
        wave = (a * sine - b * cosine if SECOND_KIND else a * cosine + b * sine) * envelope
    return wave


@special
def special_bessel_j0(x: Tile) -> Tile:
    wave = _wave(tl.abs(x), ORDER_0_COSINE, ORDER_0_SINE, SECOND_KIND=False)
    return tl.where(tl.abs(x) < WAVE_FROM, polynomial(x * x, J0_NEAR), wave)


@special
def special_bessel_j1(x: Tile) -> Tile:
    wave = _wave(tl.abs(x), ORDER_1_COSINE, ORDER_1_SINE, SECOND_KIND=False)
    return tl.where(tl.abs(x) < WAVE_FROM, x * polynomial(x * x, J1_NEAR), tl.where(x < 0, -wave, wave))


@special
def special_bessel_y0(x: Tile) -> Tile:
    wave = _wave(x, ORDER_0_COSINE, ORDER_0_SINE, SECOND_KIND=True)
    near = polynomial(x * x, Y0_NEAR) + libdevice.log(x) * polynomial(x * x, J0_NEAR) * TWO_OVER_PI
    return tl.where(x < WAVE_FROM, near, wave)


@special
def special_bessel_y1(x: Tile) -> Tile:
    wave = _wave(x, ORDER_1_COSINE, ORDER_1_SINE, SECOND_KIND=True)
    regular = polynomial(x * x, Y1_NEAR) + libdevice.log(x) * polynomial(x * x, J1_NEAR) * TWO_OVER_PI
    return tl.where(x == 0, -INFINITY, tl.where(x < WAVE_FROM, x * regular - constant(TWO_OVER_PI, x) / x, wave))


@special
def special_spherical_bessel_j0(x: Tile) -> Tile:
    return tl.where(x == 0, 1, tl.where(tl.abs(x) == INFINITY, 0, divide(libdevice.sin(x), x)))
