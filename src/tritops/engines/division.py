"""Coordinates from a flat index by multiplying (Granlund and Montgomery, 1994), in a third of a division's time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Scalar, Tile, Tuple
from tritops.runtime.compilation.variants import word
from tritops.runtime.planning.builder import Argument
from tritops.runtime.planning.plan import CONSTANT


class Reciprocal(NamedTuple):
    multiplier: Scalar
    shift: Scalar


def reciprocal(size: int) -> Reciprocal:
    """It divides any number below 2^31 by `size`."""
    shift = (size - 1).bit_length()
    multiplier = (2**32 * ((1 << shift) - size) // size + 1 + 2**31) % 2**32 - 2**31  # As a signed 32-bit word.
    return Reciprocal(Argument(word("i32", 1), (CONSTANT, 0, multiplier)), shift)


class Divisor(NamedTuple):
    """A size to divide by. With an empty tuple for its `Reciprocal`, the division is a plain one."""

    size: Scalar
    reciprocal: Tuple = ()


def divisors(sizes: Sequence[Scalar], plain: bool) -> list[Divisor]:
    """Indices past 2^31 need a `plain` division. Only a plain one takes an `Argument` for a size."""
    return [Divisor(size) if plain else Divisor(size, reciprocal(size)) for size in sizes]


@triton.jit
def _quotient(index: Tile, by: Reciprocal) -> Tile:
    bits = index.to(tl.uint32)
    scaled = tl.umulhi(bits, by.multiplier.to(tl.uint32)) + bits
    return (scaled >> by.shift.to(tl.uint32)).to(tl.int32)


@triton.jit
def unravel_by(index: Tile, divisors: Tuple) -> Tuple:
    """As `unravel`, with a `Divisor` for each size."""
    coordinates: Tuple = ()
    for dim in tl.static_range(len(divisors)):
        if len(divisors[dim].reciprocal) == 0:
            coordinates, index = coordinates + (index % divisors[dim].size,), index // divisors[dim].size
        else:
            quotient = _quotient(index, divisors[dim].reciprocal)
            coordinates, index = coordinates + (index - quotient * divisors[dim].size,), quotient
    return coordinates + (index,)
