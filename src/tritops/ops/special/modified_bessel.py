"""Modified Bessel functions, plain and scaled: a series near zero, and from there an exponential times a fit in 1/x."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import INFINITY, Tile
from tritops.ops.special.coefficients import I0_FAR, I0_NEAR, I1_FAR, I1_NEAR, K0_FAR, K0_NEAR, K1_FAR, K1_NEAR
from tritops.ops.special.polynomial import polynomial, special

I_FAR_FROM = tl.constexpr(8)
K_FAR_FROM = tl.constexpr(1)  # From here the logarithm's term would cancel the series.


@triton.jit
def _scaled_far(x: Tile, FIT: tl.constexpr) -> Tile:
    envelope = libdevice.rsqrt(x)
    return envelope * polynomial(envelope * envelope, FIT)


@triton.jit
def _first_kind(x: Tile, near: Tile, FAR: tl.constexpr, SCALED: tl.constexpr) -> Tile:
    far = _scaled_far(x, FAR)
    if SCALED:
        near *= libdevice.exp(-x)
    else:
        half = libdevice.exp(0.5 * x)  # The whole exponential overflows before the function does.
        far = far * half * half
    return tl.where(x < I_FAR_FROM, near, far)


@formula(to_float=True)
def i0(x: Tile) -> Tile:
    return _first_kind(tl.abs(x), polynomial(x * x, I0_NEAR), I0_FAR, SCALED=False)


@formula(to_float=True)
def special_i0e(x: Tile) -> Tile:
    return _first_kind(tl.abs(x), polynomial(x * x, I0_NEAR), I0_FAR, SCALED=True)


@formula(to_float=True)
def special_i1(x: Tile) -> Tile:
    return libdevice.copysign(_first_kind(tl.abs(x), x * polynomial(x * x, I1_NEAR), I1_FAR, SCALED=False), x)


@formula(to_float=True)
def special_i1e(x: Tile) -> Tile:
    return libdevice.copysign(_first_kind(tl.abs(x), x * polynomial(x * x, I1_NEAR), I1_FAR, SCALED=True), x)


@special
def special_modified_bessel_i0(x: Tile) -> Tile:
    return i0(x)


@special
def special_modified_bessel_i1(x: Tile) -> Tile:
    return special_i1(x)


@triton.jit
def _second_kind(x: Tile, ORDER: tl.constexpr, SCALED: tl.constexpr) -> Tile:
    square, logarithm = x * x, libdevice.log(x)
    if ORDER == 0:
        near, far = polynomial(square, K0_NEAR) - logarithm * polynomial(square, I0_NEAR), _scaled_far(x, K0_FAR)
    else:
        near = polynomial(square, K1_NEAR) / x + logarithm * x * polynomial(square, I1_NEAR)
        far = _scaled_far(x, K1_FAR)
    if SCALED:
        near *= libdevice.exp(x)
    else:
        far *= libdevice.exp(-x)
    return tl.where(x == 0, INFINITY, tl.where(x < K_FAR_FROM, near, far))


@special
def special_modified_bessel_k0(x: Tile) -> Tile:
    return _second_kind(x, ORDER=0, SCALED=False)


@special
def special_modified_bessel_k1(x: Tile) -> Tile:
    return _second_kind(x, ORDER=1, SCALED=False)


@special
def special_scaled_modified_bessel_k0(x: Tile) -> Tile:
    return _second_kind(x, ORDER=0, SCALED=True)


@special
def special_scaled_modified_bessel_k1(x: Tile) -> Tile:
    return _second_kind(x, ORDER=1, SCALED=True)
