"""Transcendental functions and rounding, from the device's own maths library."""

from __future__ import annotations

import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Tile
from tritops.runtime.dtypes import FLOATS

real = formula(to_float=True)
rounding = formula(dtypes=FLOATS, same_dtype=True)


@real
def exp(x: Tile) -> Tile:
    return libdevice.exp(x)


@real
def exp2(x: Tile) -> Tile:
    return libdevice.exp2(x)


@real
def expm1(x: Tile) -> Tile:
    return libdevice.expm1(x)


@real
def log(x: Tile) -> Tile:
    return libdevice.log(x)


@real
def log2(x: Tile) -> Tile:
    return libdevice.log2(x)


@real
def log10(x: Tile) -> Tile:
    return libdevice.log10(x)


@real
def log1p(x: Tile) -> Tile:
    return libdevice.log1p(x)


@real
def sin(x: Tile) -> Tile:
    return libdevice.sin(x)


@real
def cos(x: Tile) -> Tile:
    return libdevice.cos(x)


@real
def tan(x: Tile) -> Tile:
    return libdevice.tan(x)


@real
def asin(x: Tile) -> Tile:
    return libdevice.asin(x)


@real
def acos(x: Tile) -> Tile:
    return libdevice.acos(x)


@real
def atan(x: Tile) -> Tile:
    return libdevice.atan(x)


@real
def sinh(x: Tile) -> Tile:
    return libdevice.sinh(x)


@real
def cosh(x: Tile) -> Tile:
    return libdevice.cosh(x)


@real
def tanh(x: Tile) -> Tile:
    return libdevice.tanh(x)


@real
def asinh(x: Tile) -> Tile:
    return libdevice.asinh(x)


@real
def acosh(x: Tile) -> Tile:
    return libdevice.acosh(x)


@real
def atanh(x: Tile) -> Tile:
    return libdevice.atanh(x)


@real
def erf(x: Tile) -> Tile:
    return libdevice.erf(x)


@real
def erfc(x: Tile) -> Tile:
    return libdevice.erfc(x)


@real
def atan2(y: Tile, x: Tile) -> Tile:
    return libdevice.atan2(y, x)


@formula(dtypes=FLOATS)
def hypot(x: Tile, y: Tile) -> Tile:
    return libdevice.hypot(x, y)


@rounding
def floor(x: Tile) -> Tile:
    return tl.floor(x)


@rounding
def ceil(x: Tile) -> Tile:
    return tl.ceil(x)


@rounding
def trunc(x: Tile) -> Tile:
    return libdevice.trunc(x)


@rounding
def round_(x: Tile) -> Tile:
    return libdevice.nearbyint(x)


@rounding
def frac(x: Tile) -> Tile:
    return x - libdevice.trunc(x)
