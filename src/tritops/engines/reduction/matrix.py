"""Any operands seen as rows by columns: the view that reductions, row ops and scans share.

The columns are the dimensions that an op runs along, and the rows are all the others.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, offset_of, unravel, widen
from tritops.engines.layout import INT32_LIMIT, SMALL, ceil_div, merge, needs_wide, power_of_two, stride_arguments
from tritops.runtime.planning.builder import Argument, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

SHORT_RUN = 8  # So few rows side by side do not fill a warp's loads, so the next columns must.


class MatrixView(NamedTuple):
    """An operand as a kernel gets it. Sizes and strides are listed innermost first."""

    data: Pointer  # Or the value itself, for a number.
    row_strides: Tuple  # Empty if all rows are the same.
    column_strides: Tuple  # Empty if all columns are the same, and just one if they are evenly spaced.


class Extents(NamedTuple):
    """A matrix's sizes as a kernel gets them. As for `unravel`, each tuple leaves out the outermost dimension."""

    height: Scalar
    row_sizes: Tuple
    width: Scalar
    column_sizes: Tuple
    padded_run: Tuple  # Empty, or the size to which the innermost of `row_sizes` is padded.


class RowTile(NamedTuple):
    """The rows that a program takes. Each tile here has one column."""

    number: Tile
    coordinates: Tuple
    mask: Mask  # Which of them exist.


class Body(NamedTuple):
    """The part of each row that a kernel's main loop reads. The columns before and after it are peeled off."""

    offset: Tile  # Of its first element from the operand's. It is set only if the row is peeled.
    head: Tile  # The number of columns before it.
    width: Tile


@triton.jit
def locate(view: MatrixView, row_coordinates: Tuple, column: Tile, column_sizes: Tuple) -> Pointer:
    address = view.data
    if len(view.row_strides) > 0:
        address = address + offset_of(row_coordinates, view.row_strides)
    if len(view.column_strides) == 1:
        address = address + column * view.column_strides[0]
    elif len(view.column_strides) > 1:
        address = address + offset_of(unravel(column, column_sizes), view.column_strides)
    return address


@triton.jit
def row_tile(tile: Scalar, ROWS: tl.constexpr, extents: Extents) -> RowTile:
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    if len(extents.padded_run) == 0:
        coordinates, mask = unravel(row, extents.row_sizes), row < extents.height
    else:
        inner, outer = unravel(row, extents.padded_run)
        row = outer * extents.row_sizes[0] + inner
        coordinates = (inner,) + unravel(outer, extents.row_sizes[1:])
        mask = (inner < extents.row_sizes[0]) & (row < extents.height)
    return RowTile(row, coordinates, mask)


@triton.jit
def read(view: MatrixView, rows: RowTile, column: Tile, column_mask: Mask, column_sizes: Tuple) -> Tile:
    """A number as it is, or a tile with only those sides along which the operand varies. Masked elements are zero."""
    if not view.data.dtype.is_ptr():
        value = view.data
    elif len(view.row_strides) == 0 and len(view.column_strides) == 0:
        value = tl.load(view.data)
    elif len(view.column_strides) == 0:
        value = tl.load(locate(view, rows.coordinates, column, column_sizes), rows.mask, other=0)
    elif len(view.row_strides) == 0:
        value = tl.load(locate(view, rows.coordinates, column, column_sizes), column_mask, other=0)
    else:
        value = tl.load(locate(view, rows.coordinates, column, column_sizes), rows.mask & column_mask, other=0)
    return widen(value)


@triton.jit
def body_of(view: MatrixView, rows: RowTile, width: Scalar, PEEL: tl.constexpr) -> Body:
    """The whole of each row if PEEL is 0. Otherwise PEEL is the vector length, and the body is the aligned vectors."""
    if PEEL:
        first = offset_of(rows.coordinates, view.row_strides)
        offset = (first + PEEL - 1) // PEEL * PEEL
        head = (offset - first).to(tl.int32)
        body = Body(offset, head, (width - head) // PEEL * PEEL)
    else:
        body = Body(0, 0, width)
    return body


@triton.jit
def peeled_columns(body: Body, PEEL: tl.constexpr) -> Tile:
    """The columns on either side of a body, followed by some past the row's end."""
    lane = tl.arange(0, 2 * PEEL)[None, :]
    return tl.where(lane < body.head, lane, lane + body.width)


class _Strides(NamedTuple):
    rows: list[int]
    columns: list[int]


class Matrix:
    """The first of `tensors` has the full shape, and the others broadcast to it.

    Rows and columns are numbered in the order of its memory. With `in_order`, the columns are in row-major order.
    """

    def __init__(self, tensors: Sequence[Tensor], dims: Sequence[int], in_order: bool = False) -> None:
        lead = self._lead = tensors[0]
        operands = [tensor.broadcast_strides(lead.shape) for tensor in tensors]
        inner_first = lead.order()[::-1]
        along = sorted(dims, reverse=True) if in_order else [dim for dim in inner_first if dim in dims]
        self.row_sizes, row_strides = merge(lead.shape, operands, [dim for dim in inner_first if dim not in dims])
        self.column_sizes, column_strides = merge(lead.shape, operands, along)
        self.height, self.width = math.prod(self.row_sizes), math.prod(self.column_sizes)
        if self.height == 1:
            row_strides = [[VECTOR_BYTES]] * len(tensors)  # Any stride will do, and this one spoils no alignment.
        # An operand whose columns are evenly spaced needs one stride, whatever the others need.
        separately = [merge(lead.shape, [strides], along) for strides in operands]
        column_strides = [
            alone if len(alone) == 1 else shared for (_, [alone]), shared in zip(separately, column_strides)
        ]
        self._strides = dict(zip(tensors, map(_Strides, row_strides, column_strides)))
        self.wide, self.itemsize = needs_wide(*tensors), lead.dtype.itemsize
        self.small = self.height * self.width <= SMALL
        self.vector = 1 if self.small else VECTOR_BYTES // lead.dtype.itemsize
        # Whether neighbours in memory are in different rows, as when summing a matrix over its first dimension.
        rows, columns = row_strides[0], column_strides[0]
        self.column_major = (self.width == 1 or 0 < rows[0] < columns[0]) and self.height > 1 and not self.small
        along_row = self.width if len(columns) == 1 else self.column_sizes[0]
        run, (step, *others) = (self.row_sizes[0], rows + columns) if self.column_major else (along_row, columns + rows)
        # Whether the first tensor can be read in whole, aligned vectors.
        self.vectorized = (
            step == 1 and not self.small and lead.alignment == VECTOR_BYTES and gcd(run, *others) % self.vector == 0
        )
        # A run is the innermost dimension of rows. The compiler lays threads along it only if it can see that
        # neighbours are contiguous, which takes an even length. So an odd run is padded with rows that do not exist,
        # and a short one is padded to fill a tile.
        self.run = self.row_sizes[0]
        has_room = not self.wide and 2 * self.height < INT32_LIMIT  # Padding at most doubles the rows' numbers.
        self.padded = self.column_major and not self.vectorized and len(self.row_sizes) > 1 and has_room
        if self.padded:
            self.run = power_of_two(self.run) if self.run <= SHORT_RUN else self.run + self.run % 2
        self.padded_height = self.run * math.prod(self.row_sizes[1:])

    def narrowed(self, vector: int) -> Matrix:
        """The same matrix, read at most `vector` elements at a time."""
        narrowed = copy.copy(self)
        narrowed.vector = min(self.vector, vector)
        return narrowed

    def traits(self) -> tuple[object, ...]:
        """What calls must share, up to size class, for one tuning result to serve them. Tuning files hold the words."""
        layout = ("crosswise" if self.column_major else "rowwise") + ("" if self.vectorized else "-unaligned")
        return self._lead.dtype, layout, self.height, self.width

    def _padding(self, sizes: Sequence[int]) -> list[int]:
        """Small calls share kernels by having an even number of row dimensions."""
        return [1] * (len(sizes) % 2 * self.small)

    def _hinted(self, strides: list[int], inner: int | None, padding: Sequence[int] = ()) -> Argument | Sequence[int]:
        """Strides with hints for the compiler. Small calls get none, so that they share kernels."""
        return (*strides, *padding) if self.small else stride_arguments(strides, self.vector, inner)

    def operand(self, x: Tensor | Argument, per_row: bool = False) -> MatrixView:
        """With `per_row`, the tensor has one element for each row."""
        if isinstance(x, Argument):
            return MatrixView(x, (), ())
        rows, columns = self._strides[x]
        full = x.shape == self._lead.shape
        row_strides = self._hinted(rows, 0 if self.column_major or not full else None, self._padding(rows))
        return MatrixView(
            pointer(x, self.vector),
            row_strides if full or per_row or any(rows) else (),
            self._hinted(columns, 0) if not per_row and (full or any(columns)) else (),
        )

    def flipped(self, x: Tensor) -> MatrixView:
        """`operand`, with a single dimension of columns running from last to first."""
        view = self.operand(x)
        [stride] = self._strides[x].columns
        last = pointer(x.view(x.shape, x.strides, (self.width - 1) * stride), self.vector)
        return MatrixView(last, view.row_strides, view.column_strides and self._hinted([-stride], 0))

    def extents(self) -> Extents:
        by_row, by_column = (self.vector, 1) if self.column_major else (1, self.vector)
        return Extents(
            integer(self.height, by_row),
            [integer(size, by_row) for size in (self.row_sizes + self._padding(self.row_sizes))[:-1]],
            integer(self.width, by_column),
            [integer(size, by_column) for size in self.column_sizes[:-1]],
            [integer(self.run, 2)] if self.padded else [],
        )

    def tiles(self, rows: int) -> int:
        """How many tiles of so many rows cover the height."""
        return ceil_div(self.padded_height, rows)

    def can_peel(self, tensors: Sequence[Tensor]) -> bool:
        """Whether rows are contiguous but start inside a vector, in the same way for all of `tensors`."""
        strides = self._strides[self._lead]
        return (
            not (self.small or self.vectorized)
            and strides.columns == [1]
            and all(x.alignment == VECTOR_BYTES and self._strides[x] == strides for x in tensors)
        )

    def row_block(self) -> int:
        """The power of two that holds a whole row. Small calls share kernels by choosing among a few."""
        if self.small:
            return next(size for size in (32, 256, 2048, 8192, SMALL) if size >= self.width)
        return power_of_two(self.width)

    def tile(self, area: int, programs: int, line: int, steps: int = 1) -> tuple[int, int]:
        """Rows and columns for a tile of `area` elements that takes at least `steps` steps along a row.

        Column-major rows are taken as many at a time as leaves `programs` programs, since a thread then has its rows
        to itself, but never in runs of fewer than `line` bytes.
        """
        columns = min(max(self.row_block() // steps, 1), area)
        if self.padded and self.run <= SHORT_RUN:
            columns = min(columns, area // self.run)
        elif self.column_major:
            least = min(line // self.itemsize, power_of_two(self.height))
            columns = min(columns, max(area // max(power_of_two(self.height // programs + 1) // 2, least, 1), 1))
        return area // columns, columns
