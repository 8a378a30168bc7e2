"""Coordinates from a flat index by multiplying (Granlund and Montgomery, 1994), in a third of a division's time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tritops.engines.language import Tile, Tuple
from tritops.runtime.builder import Argument
from tritops.runtime.plan import CONSTANT
from tritops.runtime.variants import word


def reciprocal(size: int) -> tuple[Argument, int]:
    """The multiplier and the shift that divide any number below 2^31 by `size`."""
    shift = (size - 1).bit_length()
    multiplier = (2**32 * ((1 << shift) - size) // size + 1 + 2**31) % 2**32 - 2**31  # As a signed 32-bit word.
    return Argument(word("i32", 1), (CONSTANT, 0, multiplier)), shift


def divisors(sizes: Sequence[Any], plain: bool) -> list[tuple[Any, ...]]:
    """What `unravel_by` takes. Indices past 2^31 need a `plain` division."""
    return [(size,) if plain else (size, *reciprocal(size)) for size in sizes]


@triton.jit
def unravel_by(index: Tile, divisors: Tuple) -> Tuple:
    """As `unravel`, where each divisor is a tuple of a size and perhaps the two parts of its `reciprocal`."""
    coordinates: Tuple = ()
    for dim in tl.static_range(len(divisors)):
        if len(divisors[dim]) == 1:
            coordinates, index = coordinates + (index % divisors[dim][0],), index // divisors[dim][0]
        else:
            bits = index.to(tl.uint32)
            scaled = tl.umulhi(bits, divisors[dim][1].to(tl.uint32)) + bits
            quotient = (scaled >> divisors[dim][2].to(tl.uint32)).to(tl.int32)
            coordinates, index = coordinates + (index - quotient * divisors[dim][0],), quotient
    return coordinates + (index,)
