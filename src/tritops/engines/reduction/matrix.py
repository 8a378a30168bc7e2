"""Any operands seen as rows by columns: the view that reductions, row ops and scans share.

The columns are the dimensions that an op runs along, and the rows are all the others.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, offset_of, unravel, widen
from tritops.engines.layout import INT32_LIMIT, SMALL, ceil_div, merge, needs_wide, power_of_two, stride_arguments
from tritops.runtime.planning.builder import Argument, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

SHORT_RUN = 8  # So few rows side by side do not fill a warp's loads, so the next columns must.


@triton.jit
def locate(operand: Tuple, rows: Tuple, column: Tile, column_sizes: Tuple) -> Pointer:
    """An operand is a pointer with its row strides and column strides. It has none where it is broadcast, and one for
    the columns if they are evenly spaced."""
    at = operand[0]
    if len(operand[1]) > 0:
        at = at + offset_of(rows, operand[1])
    if len(operand[2]) == 1:
        at = at + column * operand[2][0]
    elif len(operand[2]) > 1:
        at = at + offset_of(unravel(column, column_sizes), operand[2])
    return at


@triton.jit
def row_tile(tile: Scalar, ROWS: tl.constexpr, extents: Tuple) -> Tuple:
    """A tile's rows: their numbers, their coordinates, and which of them exist. `extents` comes from `Matrix`."""
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    if len(extents[4]) == 0:
        rows, mask = unravel(row, extents[1]), row < extents[0]
    else:
        inner, outer = unravel(row, extents[4])
        row, rows = outer * extents[1][0] + inner, (inner,) + unravel(outer, extents[1][1:])
        mask = (inner < extents[1][0]) & (row < extents[0])
    return row, rows, mask


@triton.jit
def read(operand: Tuple, rows: Tuple, row_mask: Mask, column: Tile, column_mask: Mask, column_sizes: Tuple) -> Tile:
    """A number as it is, or a tile that is only as large as the operand's variation needs."""
    if not operand[0].dtype.is_ptr():
        value = operand[0]
    elif len(operand[1]) == 0 and len(operand[2]) == 0:
        value = tl.load(operand[0])
    elif len(operand[2]) == 0:
        value = tl.load(locate(operand, rows, column, column_sizes), row_mask, other=0)
    elif len(operand[1]) == 0:
        value = tl.load(locate(operand, rows, column, column_sizes), column_mask, other=0)
    else:
        value = tl.load(locate(operand, rows, column, column_sizes), row_mask & column_mask, other=0)
    return widen(value)


@triton.jit
def aligned_body(operand: Tuple, rows: Tuple, width: Scalar, VECTOR: tl.constexpr) -> Tuple:
    """For contiguous rows that start anywhere: the offset of the first whole vector, the elements before it, and the
    elements in whole vectors."""
    first = offset_of(rows, operand[1])
    origin = (first + VECTOR - 1) // VECTOR * VECTOR
    head = (origin - first).to(tl.int32)
    return origin, head, (width - head) // VECTOR * VECTOR


@triton.jit
def edge_columns(head: Tile, body: Tile, VECTOR: tl.constexpr) -> Tile:
    """The columns on either side of an aligned body, followed by some past the row's end."""
    lane = tl.arange(0, 2 * VECTOR)[None, :]
    return tl.where(lane < head, lane, lane + body)


class Matrix:
    """The first of `tensors` has the full shape and decides the order of the walk. The others broadcast to it."""

    def __init__(self, tensors: Sequence[Tensor], dims: Sequence[int], in_order: bool = False) -> None:
        lead = self._lead = tensors[0]
        operands = [tensor.broadcast_strides(lead.shape) for tensor in tensors]
        inward = lead.order()[::-1]
        along = sorted(dims, reverse=True) if in_order else [dim for dim in inward if dim in dims]
        self.row_sizes, row_strides = merge(lead.shape, operands, [dim for dim in inward if dim not in dims])
        self.column_sizes, column_strides = merge(lead.shape, operands, along)
        self.height, self.width = math.prod(self.row_sizes), math.prod(self.column_sizes)
        if self.height == 1:
            row_strides = [[VECTOR_BYTES]] * len(tensors)  # Any stride will do, and this one spoils no alignment.
        evenly = [merge(lead.shape, [strides], along)[1][0] for strides in operands]
        column_strides = [alone if len(alone) == 1 else shared for alone, shared in zip(evenly, column_strides)]
        self._strides = dict(zip(tensors, zip(row_strides, column_strides)))
        self.wide, self.itemsize = needs_wide(*tensors), lead.dtype.itemsize
        self.small = self.height * self.width <= SMALL
        self.vector = 1 if self.small else VECTOR_BYTES // lead.dtype.itemsize
        # Whether neighbours in memory are in different rows, as when summing a matrix over its first dimension.
        rows, columns = row_strides[0], column_strides[0]
        self.crosswise = (self.width == 1 or 0 < rows[0] < columns[0]) and self.height > 1 and not self.small
        along_row = self.width if len(columns) == 1 else self.column_sizes[0]
        run, (step, *others) = (self.row_sizes[0], rows + columns) if self.crosswise else (along_row, columns + rows)
        # Whether the first tensor can be read in whole vectors.
        self.on_grid = (
            step == 1 and not self.small and lead.alignment == VECTOR_BYTES and gcd(run, *others) % self.vector == 0
        )
        # The compiler lays threads along rows only if it can see that neighbours are contiguous, which takes an even
        # length for the inner run. So an uneven one gets rows that do not exist. A short one is made to fill a tile.
        self.run = self.row_sizes[0]
        has_room = not self.wide and 2 * self.height < INT32_LIMIT  # Padding at most doubles the rows' numbers.
        self.padded = self.crosswise and not self.on_grid and len(self.row_sizes) > 1 and has_room
        if self.padded:
            self.run = power_of_two(self.run) if self.run <= SHORT_RUN else self.run + self.run % 2
        self.padded_height = self.run * math.prod(self.row_sizes[1:])

    def narrowed(self, vector: int) -> Matrix:
        """The same matrix, read at most `vector` elements at a time."""
        narrowed = copy.copy(self)
        narrowed.vector = min(self.vector, vector)
        return narrowed

    def traits(self) -> tuple[object, ...]:
        """What calls must share, up to size class, for one tuning result to serve them."""
        layout = ("crosswise" if self.crosswise else "rowwise") + ("" if self.on_grid else "-unaligned")
        return self._lead.dtype, layout, self.height, self.width

    def _padding(self, sizes: Sequence[int]) -> list[int]:
        """Small calls share kernels by having an even number of row dimensions."""
        return [1] * (len(sizes) % 2 * self.small)

    def _hinted(self, strides: list[int], inner: int | None, padding: Sequence[int] = ()) -> Any:
        return (*strides, *padding) if self.small else stride_arguments(strides, self.vector, inner)

    def operand(self, x: Tensor | Argument, per_row: bool = False) -> tuple[Any, ...]:
        if isinstance(x, Argument):
            return x, (), ()
        rows, columns = self._strides[x]
        whole = x.shape == self._lead.shape
        by_row = self._hinted(rows, 0 if self.crosswise or not whole else None, self._padding(rows))
        return (
            pointer(x, self.vector),
            by_row if whole or per_row or any(rows) else (),
            self._hinted(columns, 0) if not per_row and (whole or any(columns)) else (),
        )

    def mirrored(self, x: Tensor) -> tuple[Any, ...]:
        """`operand`, with a single dimension of columns running from last to first."""
        _, by_row, by_column = self.operand(x)
        [stride] = self._strides[x][1]
        last = pointer(x.view(x.shape, x.strides, (self.width - 1) * stride), self.vector)
        return last, by_row, by_column and self._hinted([-stride], 0)

    def extents(self) -> tuple[Any, ...]:
        """The height and the inner row sizes, the width and the inner column sizes, then any padded run."""
        by_row, by_column = (self.vector, 1) if self.crosswise else (1, self.vector)
        return (
            integer(self.height, by_row),
            [integer(size, by_row) for size in (self.row_sizes + self._padding(self.row_sizes))[:-1]],
            integer(self.width, by_column),
            [integer(size, by_column) for size in self.column_sizes[:-1]],
            [integer(self.run, 2)] if self.padded else [],
        )

    def tiles(self, rows: int) -> int:
        return ceil_div(self.padded_height, rows)

    def is_ragged(self, tensors: Sequence[Tensor]) -> bool:
        """Whether rows are contiguous and off the vector grid, in the same way for all of `tensors`."""
        strides = self._strides[self._lead]
        return (
            not (self.small or self.on_grid)
            and strides[1] == [1]
            and all(x.alignment == VECTOR_BYTES and self._strides[x] == strides for x in tensors)
        )

    def columns(self) -> int:
        """The power of two that holds a whole row."""
        if self.small:
            return next(size for size in (32, 256, 2048, 8192, SMALL) if size >= self.width)
        return power_of_two(self.width)

    def tile(self, area: int, programs: int, line: int, steps: int = 1) -> tuple[int, int]:
        """Rows and columns for a tile of `area` elements that takes at least `steps` steps along a row.

        Rows that lie side by side are taken as many at a time as leaves `programs` programs, since a thread then has
        its rows to itself, but never in runs of fewer than `line` bytes.
        """
        columns = min(max(self.columns() // steps, 1), area)
        if self.padded and self.run <= SHORT_RUN:
            columns = min(columns, area // self.run)
        elif self.crosswise:
            least = min(line // self._lead.dtype.itemsize, power_of_two(self.height))
            columns = min(columns, max(area // max(power_of_two(self.height // programs + 1) // 2, least, 1), 1))
        return area // columns, columns
