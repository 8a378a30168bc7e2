"""Comparisons, logical and bitwise ops, and choices between values."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise.formulas import Substitute, formula
from tritops.engines.language import INFINITY, Mask, Scalar, Tile, larger, smaller
from tritops.runtime.dtypes import INTEGERS, INTEGRAL, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.specs import Number, Tensor

predicate = formula(returns=torch.bool, rounds=True)


@predicate
def eq(x: Tile, y: Tile) -> Tile:
    return x == y


@predicate
def ne(x: Tile, y: Tile) -> Tile:
    return x != y


@predicate
def lt(x: Tile, y: Tile) -> Tile:
    return x < y


@predicate
def le(x: Tile, y: Tile) -> Tile:
    return x <= y


@predicate
def gt(x: Tile, y: Tile) -> Tile:
    return x > y


@predicate
def ge(x: Tile, y: Tile) -> Tile:
    return x >= y


@predicate
def isnan(x: Tile) -> Tile:
    return x != x


@predicate
def isinf(x: Tile) -> Tile:
    if x.dtype.is_floating():
        infinite = tl.abs(x) == INFINITY
    else:
        infinite = x != x
    return infinite


@predicate
def logical_not(x: Tile) -> Tile:
    return x == 0


@predicate
def logical_and(x: Tile, y: Tile) -> Tile:
    return (x != 0) & (y != 0)


@predicate
def logical_or(x: Tile, y: Tile) -> Tile:
    return (x != 0) | (y != 0)


@predicate
def logical_xor(x: Tile, y: Tile) -> Tile:
    return (x != 0) ^ (y != 0)


@formula(dtypes=INTEGRAL, same_dtype=True, rule=lambda dtype, x: (logical_not,) if dtype is torch.bool else None)
def bitwise_not(x: Tile) -> Tile:
    return ~x


@formula(dtypes=INTEGRAL)
def bitwise_and(x: Tile, y: Tile) -> Tile:
    return x & y


@formula(dtypes=INTEGRAL)
def bitwise_or(x: Tile, y: Tile) -> Tile:
    return x | y


@formula(dtypes=INTEGRAL)
def bitwise_xor(x: Tile, y: Tile) -> Tile:
    return x ^ y


@triton.jit
def _shifts_all_out(x: Tile, y: Tile) -> Tile:
    return (y < 0) | (y >= x.dtype.primitive_bitwidth)


@formula(dtypes=INTEGERS)
def bitwise_left_shift(x: Tile, y: Tile) -> Tile:
    return tl.where(_shifts_all_out(x, y), 0, x << y)


@formula(dtypes=INTEGERS)
def bitwise_right_shift(x: Tile, y: Tile) -> Tile:
    return tl.where(_shifts_all_out(x, y), -(x < 0).to(x.dtype), x >> y)


@formula(exact_out=True)
def where(condition: Mask, x: Tile, y: Tile) -> Tile:
    return tl.where(condition, x, y)


def _check_fill(dtype: torch.dtype, x: Tensor, mask: Tensor, value: Tensor | Number) -> None:
    require(isinstance(value, Number) or (not value.shape and value.dtype is dtype))


@formula(rounds=True, same_dtype=True, rule=_check_fill, layout=torch.contiguous_format)
def masked_fill(x: Tile, mask: Mask, value: Scalar) -> Tile:
    return tl.where(mask, value, x)


def _check_bound(dtype: torch.dtype, *operands: Tensor | Number) -> None:
    require(dtype is not torch.bool or not any(isinstance(x, Number) for x in operands))


@formula("maximum", "clamp_min", rule=_check_bound, rounds=True, exact_out=True)
def maximum(x: Tile, y: Tile) -> Tile:
    return larger(x, y)


@formula("minimum", "clamp_max", rule=_check_bound, rounds=True, exact_out=True)
def minimum(x: Tile, y: Tile) -> Tile:
    return smaller(x, y)


def _choose_bounds(
    dtype: torch.dtype, x: Tensor, low: Tensor | Number | None, high: Tensor | Number | None
) -> Substitute | None:
    require(low is not None or high is not None)
    return (minimum,) if low is None else (maximum,) if high is None else None


@formula(dtypes=NUMERIC, rule=_choose_bounds, rounds=True, exact_out=True)
def clamp(x: Tile, low: Tile, high: Tile) -> Tile:
    return smaller(larger(x, low), high)


@formula()
def fmax(x: Tile, y: Tile) -> Tile:
    return tl.maximum(x, y)


@formula()
def fmin(x: Tile, y: Tile) -> Tile:
    return tl.minimum(x, y)
