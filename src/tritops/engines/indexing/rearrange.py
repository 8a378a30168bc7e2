"""Copies that depend on an element's position: mirror images and triangles."""

from __future__ import annotations

from collections.abc import Collection

import triton.language as tl

from tritops.engines.indexing.strided_iterator import StridedIterator, address, visit
from tritops.engines.language import Scalar, Tuple, kernel, offset_of
from tritops.engines.layout import needs_wide
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Shape, Tensor


@kernel
def flip(pid: Scalar, walk: Tuple, result: Tuple, source: Tuple, BACKWARDS: tl.constexpr, WIDE: tl.constexpr) -> None:
    """A program fills one block of the dense result. A vector that runs backwards is turned round in registers."""
    number, coordinates, mask = visit(pid, walk, WIDE)
    values = tl.load(address(source, coordinates), mask)
    if BACKWARDS:
        values = tl.flip(values, 1)
    tl.store(address(result, (number,)), values, mask)


def mirror(plan: Builder, result: Tensor, x: Tensor, dims: Collection[int]) -> None:
    strides = [-stride if dim in dims else stride for dim, stride in enumerate(x.strides)]
    source = x.view(x.shape, strides, sum((x.shape[dim] - 1) * x.strides[dim] for dim in dims))
    walk = StridedIterator(result.order(), [result, source])
    backwards = walk.vector > 1 and walk.strides[source][0] < 0
    walk.launch(plan, flip, walk.dense(result), walk.operand(source), BACKWARDS=backwards, WIDE=needs_wide(x))


@kernel
def triangle(
    pid: Scalar,
    walk: Tuple,
    result: Tuple,
    source: Tuple,
    heights: Tuple,
    slope: Scalar,
    least: Scalar,
    IN_PLACE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one block. A vector is read only if it keeps something, and in place only if it also changes."""
    LANES: tl.constexpr = result[2]
    _, coordinates, mask = visit(pid, walk, WIDE)
    first = offset_of(coordinates, heights)
    last = first + (LANES - 1) * slope
    if IN_PLACE:
        mask &= tl.minimum(first, last) < least
    values = tl.load(address(source, coordinates), mask & (tl.maximum(first, last) >= least))
    kept = first + tl.arange(0, LANES)[None, :] * slope >= least
    tl.store(address(result, coordinates), tl.where(kept, values, tl.zeros_like(values)), mask)


def keep_above(plan: Builder, result: Tensor, x: Tensor, slopes: Shape, least: int) -> None:
    """Keep the elements whose coordinates, weighted by `slopes`, add up to `least` or more, and zero the others."""
    heights = x.view(x.shape, slopes)
    walk = StridedIterator(result.order(), [result, x], counters=[heights])
    arguments = walk.operand(result), walk.operand(x), walk.steps(heights), walk.strides[heights][0], least
    walk.launch(plan, triangle, *arguments, IN_PLACE=result is x, WIDE=needs_wide(result, x))
