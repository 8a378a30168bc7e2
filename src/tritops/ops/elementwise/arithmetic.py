"""Sums, products, quotients and powers."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import Substitute, formula
from tritops.engines.language import Scalar, Tile, constant, divide, square_root
from tritops.runtime.dtypes import FLOATS, INTEGERS, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.specs import Number, Tensor


def _check_alpha(dtype: torch.dtype, x: Tensor | Number, y: Tensor | Number, alpha: Number) -> None:
    """A bool `alpha` needs bool operands, and a float one needs floats."""
    require(alpha.kind is int or (dtype is torch.bool if alpha.kind is bool else dtype in FLOATS))


def _check_subtraction(dtype: torch.dtype, x: Tensor | Number, y: Tensor | Number, alpha: Number) -> None:
    require(all(z.dtype is not torch.bool and getattr(z, "kind", None) is not bool for z in (x, y)))
    _check_alpha(dtype, x, y, alpha)


@formula(rule=_check_alpha)
def add(x: Tile, y: Tile, alpha: Scalar = 1) -> Tile:
    return x + alpha * y


@formula(rule=_check_subtraction)
def sub(x: Tile, y: Tile, alpha: Scalar = 1) -> Tile:
    return x - alpha * y


@formula(rule=_check_subtraction, layout=(1, 0))
def rsub(x: Tile, y: Tile, alpha: Scalar = 1) -> Tile:
    return y - alpha * x


@formula()
def mul(x: Tile, y: Tile) -> Tile:
    return x * y


@formula(to_float=True)
def div(x: Tile, y: Tile) -> Tile:
    return divide(x, y)


@formula(dtypes=NUMERIC, rounds=True)
def fmod(x: Tile, y: Tile) -> Tile:
    if x.dtype.is_floating():
        rest = libdevice.fmod(x, y)
    else:
        rest = x % y
    return rest


@triton.jit
def _signs_differ(rest: Tile, y: Tile) -> Tile:
    """Whether truncating and flooring a quotient differ, given its `fmod` and the divisor."""
    return (rest != 0) & ((rest < 0) != (y < 0))


@formula(dtypes=NUMERIC, rounds=True)
def remainder(x: Tile, y: Tile) -> Tile:
    rest = fmod(x, y)
    return tl.where(_signs_differ(rest, y), rest + y, rest)


@formula(dtypes=NUMERIC)
def floor_divide(x: Tile, y: Tile) -> Tile:
    """As Python does it: by way of the remainder, since `floor(x / y)` can round up to the next integer."""
    rest = fmod(x, y)
    if x.dtype.is_floating():
        quotient = divide(x - rest, y) - _signs_differ(rest, y).to(x.dtype)
        floored = tl.floor(quotient)
        floored += (quotient - floored > 0.5).to(x.dtype)
        floored = tl.where(quotient == 0, libdevice.copysign(constant(0, x), x / y), floored)
        floored = tl.where(y == 0, x / y, floored)
    else:
        floored = x // y - _signs_differ(rest, y).to(x.dtype)
    return floored


def _check_rounding(dtype: torch.dtype, x: Tensor | Number, y: Tensor | Number, mode: str | None) -> None:
    require(mode in ("floor", "trunc") or (mode is None and dtype in FLOATS))


@formula("div", dtypes=NUMERIC, rule=_check_rounding)
def div_rounded(x: Tile, y: Tile, MODE: tl.constexpr) -> Tile:
    if MODE is None:
        quotient = divide(x, y)
    elif MODE == "floor":
        quotient = floor_divide(x, y)
    elif x.dtype.is_floating():
        quotient = libdevice.trunc(divide(x, y))
    else:
        quotient = x // y
    return quotient


@formula(dtypes=NUMERIC, same_dtype=True)
def neg(x: Tile) -> Tile:
    if x.dtype.is_floating():
        negated = x * -1  # Triton's unary minus is 0 - x, which loses the sign of zero.
    else:
        negated = -x
    return negated


@formula(dtypes=NUMERIC, same_dtype=True)
def abs_(x: Tile) -> Tile:
    return tl.abs(x)


@formula("sign", "sgn", same_dtype=True)
def sign(x: Tile) -> Tile:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@formula(to_float=True)
def reciprocal(x: Tile) -> Tile:
    return divide(constant(1, x), x)


@formula(to_float=True)
def sqrt(x: Tile) -> Tile:
    return square_root(x)


@formula(to_float=True)
def rsqrt(x: Tile) -> Tile:
    return libdevice.rsqrt(x)


@triton.jit
def pow_simple(x: Tile, y: Tile, EXPONENT: tl.constexpr) -> Tile:
    """The exponents for which PyTorch has a shortcut, with its results at the infinities and at zero."""
    if EXPONENT == 0.5:
        power = sqrt(x)
    elif EXPONENT == -0.5:
        power = rsqrt(x)
    elif EXPONENT == 1:
        power = x
    elif EXPONENT == 2:
        power = x * x
    elif EXPONENT == 3:
        power = x * x * x
    elif EXPONENT == -1:
        power = reciprocal(x)
    else:
        power = reciprocal(x * x)
    return power


def _choose_power(dtype: torch.dtype, x: Tensor | Number, y: Tensor | Number) -> Substitute | None:
    if isinstance(y, Number):
        require(dtype in FLOATS or y.within(0, math.inf))
        for exponent in (0.5, -0.5, 1, 2, 3, -1, -2):
            if y.equals(exponent):
                return pow_simple, exponent
    return None


@formula(dtypes=FLOATS | INTEGERS, rounds=True, rule=_choose_power)
def pow_(x: Tile, y: Tile) -> Tile:
    if x.dtype.is_floating():
        power = libdevice.pow(x, y)
    else:
        base, exponent = tl.broadcast(x, y)
        # Only 1 and -1 have integer powers with negative exponents.
        power = ((exponent >= 0) | (tl.abs(base) == 1)).to(x.dtype)
        for _ in range(x.dtype.primitive_bitwidth):
            power = tl.where(exponent & 1 != 0, power * base, power)
            base, exponent = base * base, exponent >> 1
    return power


@formula(dtypes=NUMERIC)
def addcmul(x: Tile, y: Tile, z: Tile, value: Scalar = 1) -> Tile:
    return x + value * (y * z)


def _check_true_division(dtype: torch.dtype, x: Tensor, y: Tensor, z: Tensor, value: Number) -> None:
    require(y.dtype in FLOATS or z.dtype in FLOATS)


@formula(dtypes=FLOATS, rule=_check_true_division)
def addcdiv(x: Tile, y: Tile, z: Tile, value: Scalar = 1) -> Tile:
    return x + value * divide(y, z)


def _check_weight(dtype: torch.dtype, start: Tensor, end: Tensor, weight: Tensor | Number) -> None:
    require(isinstance(weight, Number) or weight.dtype is dtype, "dtypes differ")


@formula(dtypes=FLOATS, same_dtype=True, rule=_check_weight)
def lerp(start: Tile, end: Tile, weight: Scalar) -> Tile:
    """From the nearer end, so that weights of 0 and 1 give the ends exactly."""
    return tl.where(tl.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))
