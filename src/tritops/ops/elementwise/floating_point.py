"""Ops on the parts of a number: its sign, its exponent, its neighbours, and whether it is finite."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.formulas import Substitute, Value, formula
from tritops.engines.language import INFINITY, TYPES, Scalar, Tile, Tuple, constant, is_finite
from tritops.engines.layout import strides_like
from tritops.runtime.dtypes import ALL, FLOATS, HALVES, LIMITS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

PI = tl.constexpr(math.pi)

predicate = formula(returns=torch.bool, exact_out=True)


@triton.jit
def _bits(x: Tile) -> Tile:
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    return x.to(tl.int64 if WIDTH == 64 else tl.int32 if WIDTH == 32 else tl.int16, bitcast=True)


@formula(to_float=True, rounds=True)
def copysign(x: Tile, y: Tile) -> Tile:
    return libdevice.copysign(x, y)


@predicate
def signbit(x: Tile) -> Tile:
    if x.dtype.is_floating():
        negative = _bits(x) < 0
    else:
        negative = x < 0
    return negative


@predicate
def isposinf(x: Tile) -> Tile:
    return x == INFINITY


@predicate
def isneginf(x: Tile) -> Tile:
    return x == -INFINITY


@formula(same_dtype=True, jumps=True)
def heaviside(x: Tile, at_zero: Tile) -> Tile:
    return tl.where(x == 0, at_zero, (x > 0).to(x.dtype))


@formula(dtypes=ALL - HALVES, to_float=True)
def angle(x: Tile) -> Tile:
    return tl.where(x != x, x, (x < 0).to(x.dtype) * PI)


def _replacements(x: Tensor, *given: Number | float | None) -> list[Value]:
    require(x.dtype in FLOATS, "unsupported dtype")
    least, most = LIMITS[x.dtype]
    return [x, *(usual if value is None else value for value, usual in zip(given, (0.0, most, least)))]


@formula(rounds=True, same_dtype=True, layout=torch.preserve_format, arrange=_replacements, jumps=True)
def nan_to_num(x: Tile, for_nan: Scalar, for_positive: Scalar, for_negative: Scalar) -> Tile:
    return tl.where(is_finite(x), x, tl.where(x > 0, for_positive, tl.where(x < 0, for_negative, for_nan)))


def _step_in_own_dtype(dtype: torch.dtype, *arguments: Value) -> Substitute:
    return nextafter, TYPES[dtype]


@formula(dtypes=FLOATS, rounds=True, rule=_step_in_own_dtype, jumps=True)
def nextafter(x: Tile, towards: Tile, DTYPE: tl.constexpr = None) -> Tile:
    """Floats of one sign are in the order of their bits."""
    start = tl.where(x == 0, libdevice.copysign(x, towards), x)
    bits = _bits(start.to(DTYPE))
    outwards = (x == 0) | ((towards > x) == (x > 0))
    moved = tl.where(outwards, bits + 1, bits - 1).to(DTYPE, bitcast=True).to(x.dtype)
    return tl.where(x == towards, towards, tl.where((x != x) | (towards != towards), x + towards, moved))


@triton.jit
def frexp(x: Tile) -> Tuple:
    """A mantissa of at least a half, and its power of two. Subnormal numbers must be scaled first."""
    DIGITS: tl.constexpr = x.dtype.fp_mantissa_width
    small = tl.abs(x) < 1
    bits = _bits(tl.where(small, x * 2.0**64, x))
    half = _bits(constant(0.5, x))
    field = bits & _bits(constant(INFINITY, x))
    exponent = ((field - half) >> DIGITS).to(tl.int32) - 64 * small.to(tl.int32)
    ordinary = is_finite(x) & (x != 0)
    return tl.where(ordinary, (bits ^ field | half).to(x.dtype, bitcast=True), x), tl.where(ordinary, exponent, 0)


@op("frexp.Tensor")
def plan_frexp(plan: Builder, x: Tensor) -> list[Tensor]:
    require(x.dtype in FLOATS, "unsupported dtype")
    results = [plan.output(x.shape, dtype, strides_like(x)) for dtype in (x.dtype, torch.int32)]
    pointwise.apply(plan, pointwise.typed(frexp, 1, opmath(x.dtype)), results, [x])
    return results
