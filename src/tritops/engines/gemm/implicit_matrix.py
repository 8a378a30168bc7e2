"""Batches of matrices that are never built: each side runs over several dimensions of a tensor, which may overlap.

The im2col matrix of an image is one, with a row for each output pixel and a column for each filter tap and channel.
A kernel finds an element by unravelling its index along each side, and multiplying the coordinates by strides.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.division import Divisor, reciprocal, unravel_by
from tritops.engines.gemm.tiling import BATCH
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, offset_of
from tritops.engines.layout import merge
from tritops.runtime.compilation.variants import Const, const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import Shape, Tensor


class Span(NamedTuple):
    """A tile's indices along one side, which are `start + offsets`."""

    start: Scalar
    offsets: Tile


class Side(NamedTuple):
    """The tensor's dimensions that make up the batch, the rows or the columns, innermost first."""

    length: Tuple  # It holds the side's length, or is empty if whole tiles cover the side and need no mask.
    sizes: Tuple  # A `Divisor` for each dimension but the outermost.
    strides: Tuple
    bound_strides: Tuple  # The strides of each `Bound`.
    WITHIN_INNERMOST: tl.constexpr  # No tile crosses the end of the innermost dimension.


class ImplicitOperand(NamedTuple):
    """An `ImplicitMatrices` as a kernel gets it."""

    data: Pointer
    offset: Scalar
    bound_starts: Tuple
    bound_sizes: Tuple
    sides: Tuple  # A `Side` for the batch, the rows and the columns, or `()` for one that is broadcast.


@triton.jit
def _coordinates(side: Side, span: Span) -> Tuple:
    if side.WITHIN_INNERMOST:  # Only the start needs unravelling, which takes no division for each element.
        first = unravel_by(span.start, side.sizes)
        coordinates: Tuple = (first[0] + span.offsets,)
        for dim in tl.static_range(1, len(first)):
            coordinates = coordinates + (first[dim],)
    else:
        coordinates = unravel_by(span.start + span.offsets, side.sizes)
    return coordinates


@triton.jit
def _advance(side: Side, span: Span, offset: Tile, positions: Tuple, mask: Mask) -> Tuple:
    """Add one side's part to the offset in memory, to the position within each bound, and to the mask."""
    if len(side.length) > 0:
        mask = mask & (span.start + span.offsets < side.length[0])
    coordinates = _coordinates(side, span)
    offset = offset + offset_of(coordinates, side.strides)
    advanced: Tuple = ()
    for bound in tl.static_range(len(positions)):
        advanced = advanced + (positions[bound] + offset_of(coordinates, side.bound_strides[bound]),)
    return offset, advanced, mask


@triton.jit
def locate(operand: ImplicitOperand, spans: Tuple) -> Tuple:
    """The addresses and the mask of a tile, which has a `Span` for the batch, the rows and the columns.

    The columns are added last, so the compiler hoists all the rest out of a loop along them.
    """
    offset, positions, mask = operand.offset, operand.bound_starts, tl.full((), 1, tl.int1)
    for side in tl.static_range(3):
        if len(operand.sides[side]) > 0:
            offset, positions, mask = _advance(operand.sides[side], spans[side], offset, positions, mask)
    for bound in tl.static_range(len(positions)):
        # Without its sign a negative position is very large, so one comparison checks both ends.
        mask = mask & (positions[bound].to(tl.uint32) < operand.bound_sizes[bound].to(tl.uint32))
    return operand.data + offset, mask


@triton.jit
def load(operand: ImplicitOperand, spans: Tuple) -> Tile:
    addresses, mask = locate(operand, spans)
    return tl.load(addresses, mask, other=0)


class Bound(NamedTuple):
    """Zero padding along one axis of an image.

    An element's position is `start` plus its coordinates times `strides`. Outside `range(size)` the element is zero.
    """

    strides: Shape
    start: int
    size: int


class _SideLayout(NamedTuple):
    """A `Side` in plain numbers."""

    sizes: list[int]
    strides: list[int]
    bound_strides: list[list[int]]


@dataclass(frozen=True)
class ImplicitMatrices:
    """The tensor's first dimension is the batch, the next `row_dims` make up the rows, and the rest the columns."""

    tensor: Tensor
    row_dims: int
    bounds: Sequence[Bound] = ()
    offset: int = 0  # Elements from the tensor's address to the first element, which may lie in the padding.
    transposed: bool = False

    @property
    def t(self) -> ImplicitMatrices:
        return replace(self, transposed=not self.transposed)

    @property
    def _dims(self) -> list[range]:
        """The tensor's dimensions in each side, innermost first."""
        rows, columns = range(self.row_dims, 0, -1), range(self.tensor.ndim - 1, self.row_dims, -1)
        return [range(1), columns, rows] if self.transposed else [range(1), rows, columns]

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(self.tensor.shape[dim] for dim in dims) for dims in self._dims)

    def stride(self, side: int) -> float:
        """How far apart in memory the neighbours along a side are. It is infinite if there are none."""
        moving = [dim for dim in self._dims[side] if self.tensor.shape[dim] > 1]
        return abs(self.tensor.strides[moving[0]]) if moving else math.inf

    def _layout(self, dims: range, merged: bool) -> _SideLayout:
        shape, all_strides = self.tensor.shape, [self.tensor.strides, *(bound.strides for bound in self.bounds)]
        if merged:
            sizes, (strides, *bound_strides) = merge(shape, all_strides, dims)
            if sizes == [1]:
                strides, bound_strides = [0], [[0]] * len(self.bounds)
        else:
            sizes, strides, *bound_strides = ([each[dim] for dim in dims] for each in (shape, *all_strides))
        return _SideLayout(sizes, strides, bound_strides)

    def _vectors(self, layouts: Sequence[_SideLayout]) -> tuple[int | None, int]:
        """The side along which whole vectors can be moved, and their length. No bound may cut through a vector."""
        for side, layout in enumerate(layouts):
            if layout.strides[0] == 1 and all(strides[0] == 0 for strides in layout.bound_strides):
                others = [stride for each in layouts for stride in each.strides[1 if each is layout else 0 :]]
                alignment = self.tensor.alignment // self.tensor.dtype.itemsize
                return side, gcd(alignment, self.offset, layout.sizes[0], *others)
        return None, 1

    def operand(self, tile: Shape, small: bool, broadcast: bool = False) -> ImplicitOperand:
        """For tiles of this shape. A `small` call gets no hints and no merged dimensions, so that it shares a kernel.

        With `broadcast`, rows or columns that are all the same are loaded once for each tile.
        """
        require(max(self.shape) < INT32_LIMIT, "volume too large")
        tensor, layouts = self.tensor, [self._layout(dims, merged=not small) for dims in self._dims]
        vector_side, vector = (None, 1) if small else self._vectors(layouts)
        reach = abs(self.offset) + sum((size - 1) * abs(stride) for size, stride in zip(tensor.shape, tensor.strides))

        def hinted(stride: int, in_memory: bool) -> Const | Argument | int:
            if stride in (0, 1) and not small and reach < INT32_LIMIT:
                return const(stride)
            return integer(stride, vector, wide=reach >= INT32_LIMIT) if in_memory else stride

        def side_argument(side: int, layout: _SideLayout) -> Side | tuple[()]:
            if broadcast and not any(layout.strides) and side != BATCH:
                return ()
            length, multiple = math.prod(layout.sizes), vector if side == vector_side else 1
            within_innermost = not small and layout.sizes[0] % tile[side] == 0
            # The compiler sees whole vectors only through a plain division.
            plain = small or (multiple > 1 and not within_innermost)
            sizes = [Divisor(integer(size, multiple), () if plain else reciprocal(size)) for size in layout.sizes[:-1]]
            strides = [hinted(stride, in_memory=True) for stride in layout.strides]
            bound_strides = [[hinted(stride, in_memory=False) for stride in each] for each in layout.bound_strides]
            masked = small or length % tile[side]
            return Side([integer(length, multiple)] if masked else (), sizes, strides, bound_strides, within_innermost)

        return ImplicitOperand(
            pointer(tensor, vector),
            integer(self.offset, vector),
            [bound.start for bound in self.bounds],
            [bound.size for bound in self.bounds],
            [side_argument(side, layout) for side, layout in enumerate(layouts)],
        )
