"""Transcendental functions and rounding, from the device's math library."""

from __future__ import annotations

import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Tile
from tritops.runtime.dtypes import FLOATS

to_float = formula(to_float=True)
rounding = formula(dtypes=FLOATS, same_dtype=True)


@to_float
def exp(x: Tile) -> Tile:
    return libdevice.exp(x)


@to_float
def exp2(x: Tile) -> Tile:
    return libdevice.exp2(x)


@to_float
def expm1(x: Tile) -> Tile:
    return libdevice.expm1(x)


@to_float
def log(x: Tile) -> Tile:
    return libdevice.log(x)


@to_float
def log2(x: Tile) -> Tile:
    return libdevice.log2(x)


@to_float
def log10(x: Tile) -> Tile:
    return libdevice.log10(x)


@to_float
def log1p(x: Tile) -> Tile:
    return libdevice.log1p(x)


@to_float
def sin(x: Tile) -> Tile:
    return libdevice.sin(x)


@to_float
def cos(x: Tile) -> Tile:
    return libdevice.cos(x)


@to_float
def tan(x: Tile) -> Tile:
    return libdevice.tan(x)


@to_float
def asin(x: Tile) -> Tile:
    return libdevice.asin(x)


@to_float
def acos(x: Tile) -> Tile:
    return libdevice.acos(x)


@to_float
def atan(x: Tile) -> Tile:
    return libdevice.atan(x)


@to_float
def sinh(x: Tile) -> Tile:
    return libdevice.sinh(x)


@to_float
def cosh(x: Tile) -> Tile:
    return libdevice.cosh(x)


@to_float
def tanh(x: Tile) -> Tile:
    return libdevice.tanh(x)


@to_float
def asinh(x: Tile) -> Tile:
    return libdevice.asinh(x)


@to_float
def acosh(x: Tile) -> Tile:
    return libdevice.acosh(x)


@to_float
def atanh(x: Tile) -> Tile:
    return libdevice.atanh(x)


@to_float
def erf(x: Tile) -> Tile:
    return libdevice.erf(x)


@to_float
def erfc(x: Tile) -> Tile:
    return libdevice.erfc(x)


@to_float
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
