"""The logarithms of statistics: of sums of exponentials, of odds, and weighted ones."""

from __future__ import annotations

import math

import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import Value, formula
from tritops.engines.language import INFINITY, NAN, Scalar, Tile, divide, larger
from tritops.runtime.dtypes import FLOATS

LOG2_E = tl.constexpr(math.log2(math.e))


@formula(dtypes=FLOATS, rounds=True)
def logaddexp(x: Tile, y: Tile) -> Tile:
    gap = tl.where(x == y, 0, tl.abs(x - y))  # Equal infinities have no difference.
    return larger(x, y) + libdevice.log1p(libdevice.exp(-gap))


@formula(dtypes=FLOATS, rounds=True)
def logaddexp2(x: Tile, y: Tile) -> Tile:
    gap = tl.where(x == y, 0, tl.abs(x - y))
    return larger(x, y) + libdevice.log1p(libdevice.exp2(-gap)) * LOG2_E


@formula(to_float=True, rounds=True)
def xlogy(x: Tile, y: Tile) -> Tile:
    return tl.where((x == 0) & (y == y), 0, x * libdevice.log(y))


@formula(to_float=True, rounds=True)
def special_xlog1py(x: Tile, y: Tile) -> Tile:
    return tl.where((x == 0) & (y == y), 0, x * libdevice.log1p(y))


@formula(to_float=True)
def special_entr(x: Tile) -> Tile:
    return tl.where(x < 0, -INFINITY, xlogy(x * -1, x))


def _with_margin(*arguments: Value) -> list[Value]:
    """As in PyTorch, a negative `eps` stands for none."""
    return [-1.0 if x is None else x for x in arguments]


@formula(to_float=True, arrange=_with_margin)
def logit(x: Tile, eps: Scalar) -> Tile:
    p = tl.where(eps < 0, x, tl.where(x < eps, eps, tl.where(x > 1 - eps, 1 - eps, x)))
    return libdevice.log(divide(p, 1 - p))


@formula(dtypes=FLOATS, arrange=_with_margin, jumps=True)
def logit_backward(grad: Tile, x: Tile, eps: Scalar) -> Tile:
    margin = tl.where(eps < 0, 0, eps)
    return tl.where((x < margin) | (x > 1 - margin), tl.where(eps < 0, NAN, 0.0), divide(grad, x * (1 - x)))
