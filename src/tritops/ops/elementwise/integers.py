"""The shift operators, and greatest common divisors and least common multiples."""

from __future__ import annotations

import triton.language as tl

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Tile, anywhere
from tritops.ops.elementwise.logic import bitwise_left_shift, bitwise_right_shift
from tritops.runtime.dtypes import INTEGERS


@formula("__lshift__", "__ilshift__", dtypes=INTEGERS)
def left_shift(x: Tile, y: Tile) -> Tile:
    return bitwise_left_shift(x, y)


@formula("__rshift__", "__irshift__", dtypes=INTEGERS)
def right_shift(x: Tile, y: Tile) -> Tile:
    return bitwise_right_shift(x, y)


@formula(dtypes=INTEGERS, loops=True)
def gcd(x: Tile, y: Tile) -> Tile:
    """Euclid's algorithm. A lane that has finished divides by one until the others have."""
    rest, divisor = tl.broadcast(tl.abs(x), tl.abs(y))
    while anywhere(rest != 0):
        done = rest == 0
        rest, divisor = divisor % tl.where(done, 1, rest), tl.where(done, divisor, rest)
    return divisor


@formula(dtypes=INTEGERS, loops=True)
def lcm(x: Tile, y: Tile) -> Tile:
    """As in C, narrow integers are multiplied in 32 bits, and wrap only after losing their sign."""
    WIDE: tl.constexpr = tl.int64 if x.dtype == tl.int64 else tl.int32
    divisor = gcd(x, y).to(WIDE)
    return tl.abs(x.to(WIDE) // tl.where(divisor == 0, 1, divisor) * y.to(WIDE)).to(x.dtype)
