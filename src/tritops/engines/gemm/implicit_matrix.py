"""Stacks of matrices that are never built: each side runs over several dimensions of a tensor, which may overlap.

The windows of an image are such a matrix, with a row for each place and a column for each tap and channel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritops.engines.division import Divisor, reciprocal, unravel_by
from tritops.engines.language import Mask, Tile, Tuple, offset_of
from tritops.engines.layout import merge
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import Shape, Tensor


@triton.jit
def _follow(walk: Tuple, span: Tuple, sums: Tuple, mask: Mask) -> Tuple:
    """Add one side's steps. A walk is a length, divisors, steps, and whether tiles keep within the inner dimension."""
    if len(walk[0]) > 0:
        mask = mask & (span[0] + span[1] < walk[0][0])
    if walk[3]:
        corner = unravel_by(span[0], walk[1])
        coordinates: Tuple = (corner[0] + span[1],)
        for dim in tl.static_range(1, len(corner)):
            coordinates = coordinates + (corner[dim],)
    else:
        coordinates = unravel_by(span[0] + span[1], walk[1])
    moved: Tuple = ()
    for k in tl.static_range(len(sums)):
        moved = moved + (sums[k] + offset_of(coordinates, walk[2][k]),)
    return moved, mask


@triton.jit
def locate(operand: Tuple, spans: Tuple) -> Tuple:
    """Addresses and a mask for a tile. Its span along each side is a first index and the lanes' distances from it.

    All that comes before the last side is hoisted out of a loop along it.
    """
    sums, mask = operand[1], tl.full((), 1, tl.int1)
    for side in tl.static_range(3):
        if len(operand[3][side]) > 0:
            sums, mask = _follow(operand[3][side], spans[side], sums, mask)
    for k in tl.static_range(len(operand[2])):
        mask = mask & (sums[k + 1].to(tl.uint32) < operand[2][k].to(tl.uint32))  # A negative position wraps.
    return operand[0] + sums[0], mask


@triton.jit
def read(operand: Tuple, spans: Tuple) -> Tile:
    at, mask = locate(operand, spans)
    return tl.load(at, mask, other=0)


class Bound(NamedTuple):
    """An element is zero unless `start`, plus its coordinates times `steps`, lies in `range(size)`."""

    steps: Shape
    start: int
    size: int


class _Side(NamedTuple):
    sizes: list[int]  # Innermost first.
    steps: list[list[int]]  # Through memory, then through each bound.


@dataclass(frozen=True)
class Stack:
    """The tensor's first dimension counts the matrices, the next `rank` the rows, and the rest the columns."""

    tensor: Tensor
    rank: int
    bounds: Sequence[Bound] = ()
    start: int = 0  # Elements from the tensor's address to the first corner, which may lie in the padding.
    transposed: bool = False

    @property
    def t(self) -> Stack:
        return Stack(self.tensor, self.rank, self.bounds, self.start, not self.transposed)

    @property
    def dims(self) -> list[range]:
        rows, columns = range(self.rank, 0, -1), range(self.tensor.ndim - 1, self.rank, -1)
        return [range(1), columns, rows] if self.transposed else [range(1), rows, columns]

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(self.tensor.shape[dim] for dim in dims) for dims in self.dims)

    def step(self, side: int) -> float:
        """How far apart in memory the neighbours along a side are."""
        moving = [dim for dim in self.dims[side] if self.tensor.shape[dim] > 1]
        return abs(self.tensor.strides[moving[0]]) if moving else math.inf

    def _side(self, dims: range, merged: bool) -> _Side:
        shape, operands = self.tensor.shape, [self.tensor.strides, *(bound.steps for bound in self.bounds)]
        if not merged:
            return _Side([shape[dim] for dim in dims], [[steps[dim] for dim in dims] for steps in operands])
        side = _Side(*merge(shape, operands, dims))
        return _Side([1], [[0]] * len(operands)) if side.sizes == [1] else side

    def _vector(self, sides: Sequence[_Side]) -> tuple[int | None, int]:
        """The side along which whole vectors can be moved, and their length."""
        for along, side in enumerate(sides):
            if [steps[0] for steps in side.steps] == [1, *[0] * len(self.bounds)]:
                strides = [stride for other in sides for stride in other.steps[0][other is side :]]
                aligned = self.tensor.alignment // self.tensor.dtype.itemsize
                return along, gcd(aligned, self.start, side.sizes[0], *strides)
        return None, 1

    def operand(self, tile: Sequence[int], small: bool, broadcast: bool = False) -> tuple[Any, ...]:
        """What `locate` takes. With `broadcast` a tile has no side along which nothing changes."""
        require(max(self.shape) < INT32_LIMIT, "volume too large")
        tensor, sides = self.tensor, [self._side(dims, not small) for dims in self.dims]
        along, vector = (None, 1) if small else self._vector(sides)
        reach = abs(self.start) + sum((size - 1) * abs(stride) for size, stride in zip(tensor.shape, tensor.strides))

        def hinted(step: int, in_memory: bool) -> Any:
            if step in (0, 1) and not small and reach < INT32_LIMIT:
                return const(step)
            return integer(step, vector, reach >= INT32_LIMIT) if in_memory else step

        def walk(side: _Side, lanes: int, run: int) -> tuple[Any, ...]:
            if broadcast and not any(side.steps[0]) and side is not sides[0]:
                return ()
            length, inner = math.prod(side.sizes), not small and side.sizes[0] % lanes == 0
            plain = small or (run > 1 and not inner)  # The compiler sees whole vectors only through a plain division.
            divisors = [Divisor(integer(size, run), () if plain else reciprocal(size)) for size in side.sizes[:-1]]
            steps = [[hinted(step, k == 0) for step in row] for k, row in enumerate(side.steps)]
            return [integer(length, run)] if small or length % lanes else (), divisors, steps, inner

        return (
            pointer(tensor, vector),
            [integer(self.start, vector), *(bound.start for bound in self.bounds)],
            [bound.size for bound in self.bounds],
            [walk(side, tile[k], vector if k == along else 1) for k, side in enumerate(sides)],
        )
