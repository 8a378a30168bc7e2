"""Where along one axis `remap` finds an element's source.

A rule for a copy takes the element's position, a mask and the axis. It gives the coordinates in the source, and the
mask without the elements that have none. A rule for a sum also takes a term's number, and also gives a bound on the
number of terms.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Mask, Scalar, Tile, Tuple


class Padded(NamedTuple):
    """An axis of `size` elements with a pad at each end. A negative pad crops."""

    size: Scalar
    before: Scalar
    after: Scalar = ()  # Only the sums need it.


class Lattice(NamedTuple):
    """The points `i * long_step + j * short_step - before`, for i below `long_count` and j below `short_count`.

    One of i and j numbers the sliding windows, and the other a window's elements.
    """

    before: Scalar
    long_step: Scalar
    long_count: Scalar
    short_step: Scalar
    short_count: Scalar


@triton.jit
def zero_padded(position: Tile, mask: Mask, axis: Padded) -> Tuple:
    element = position - axis.before
    return (element,), mask & (element >= 0) & (element < axis.size)


@triton.jit
def rolled(position: Tile, mask: Mask, axis: Padded) -> Tuple:
    element = position - axis.before
    return (tl.where(element < 0, element + axis.size, element),), mask


@triton.jit
def reflected(position: Tile, mask: Mask, axis: Padded) -> Tuple:
    last = axis.size - 1
    return (last - tl.abs(last - tl.abs(position - axis.before)),), mask


@triton.jit
def replicated(position: Tile, mask: Mask, axis: Padded) -> Tuple:
    return (tl.minimum(tl.maximum(position - axis.before, 0), axis.size - 1),), mask


@triton.jit
def reflections(element: Tile, term: Scalar, mask: Mask, axis: Padded) -> Tuple:
    """The element itself, and then those of its mirror images that lie in the pads."""
    to_end = axis.size - 1 - element
    in_first, in_last = (element > 0) & (element <= axis.before), (to_end > 0) & (to_end <= axis.after)
    terms = 1 + in_first.to(tl.int32) + in_last.to(tl.int32)
    image = tl.where(in_first & (term == 1), -element, to_end + (axis.size - 1))
    image = tl.where(term == 0, element, image)
    uncropped = (image >= -axis.before) & (image - axis.size < axis.after)
    return (image + axis.before,), mask & (term < terms) & uncropped, terms


@triton.jit
def replicas(element: Tile, term: Scalar, mask: Mask, axis: Padded) -> Tuple:
    """The element itself and, at an end, the whole pad there."""
    position, end = element + axis.before, tl.zeros_like(element) + axis.before + axis.size + axis.after
    first = tl.where(element == 0, 0, tl.maximum(position, 0))
    terms = tl.where(element == axis.size - 1, end, tl.minimum(position + 1, end)) - first
    return (first + term,), mask & (term < terms), terms


@triton.jit
def lattice_points(element: Tile, term: Scalar, mask: Mask, axis: Lattice) -> Tuple:
    """The pairs (i, j) that land on the element. Trying each i takes fewer steps than trying each j would."""
    position = element + axis.before
    first = tl.cdiv(tl.maximum(position - (axis.short_count - 1) * axis.short_step, 0), axis.long_step)
    terms = tl.minimum(position // axis.long_step + 1, axis.long_count) - first
    rest = position - (first + term) * axis.long_step
    return (first + term, rest // axis.short_step), mask & (term < terms) & (rest % axis.short_step == 0), terms


class Pairs(NamedTuple):
    """The pairs (i, j) with i < j < `size`, numbered in row-major order."""

    size: Scalar


@triton.jit
def number_of_pair(position: Tile, mask: Mask, axis: Pairs) -> Tuple:
    """From a position in a symmetric square. The diagonal has no pairs."""
    row, column = position // axis.size, position % axis.size
    i, j = tl.minimum(row, column), tl.maximum(row, column)
    return (i * axis.size - i * (i + 1) // 2 + j - i - 1,), mask & (i != j)


@triton.jit
def pair_of_number(number: Tile, mask: Mask, axis: Pairs) -> Tuple:
    """Counted from the end, the rows have 1, 2, 3... pairs. A root in fp32 finds the row to within one."""
    size = axis.size.to(number.dtype)
    later = tl.maximum(size * (size - 1) // 2 - 1 - number, 0)
    rows = (tl.sqrt(2 * later.to(tl.float32) + 0.25) - 0.5).to(number.dtype)
    rows += ((rows + 1) * (rows + 2) // 2 <= later).to(rows.dtype) - (rows * (rows + 1) // 2 > later).to(rows.dtype)
    return (size - 2 - rows, size - 1 - (later - rows * (rows + 1) // 2)), mask
