"""Walks strided tensors in step, a 16-byte vector at a time, for kernels that compute where to read or write.

A tile has one row for each vector, so coordinates, indices and masks are worked out once for all its elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.language import Pointer, Scalar, Tuple, offset_of, program_id
from tritops.engines.layout import SMALL, ceil_div, merge, stride_arguments
from tritops.runtime.compilation.variants import const
from tritops.runtime.planning.builder import Argument, Builder, bind, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4


@triton.jit
def visit(pid: Scalar, walk: Tuple, WIDE: tl.constexpr) -> Tuple:
    """This program's vectors, as columns: their numbers, their coordinates, and which of them exist."""
    BLOCK: tl.constexpr = walk[2]
    number = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)[:, None]
    return number, unravel_by(number, walk[1]), number < walk[0]


@triton.jit
def address(operand: Tuple, coordinates: Tuple) -> Pointer:
    """The elements of each vector, in the order of memory. `operand` comes from `StridedIterator.operand`."""
    LANES: tl.constexpr = operand[2]
    return operand[0] + offset_of(coordinates, operand[1]) + tl.arange(0, LANES)[None, :]


class StridedIterator:
    """Views of one shape, with their dimensions merged in `order`, outermost first.

    The first of `moved` is written. Vectors are whole if it holds them aligned, the others do too or repeat one
    element, and `indices` are constant along them. `jumps` are strides that a kernel adds by itself, and `counters` are
    views that stand only for their strides. `singles` is how many elements a thread must take one by one.
    """

    def __init__(
        self,
        order: Sequence[int],
        moved: Sequence[Tensor],
        indices: Sequence[Tensor] = (),
        jumps: Sequence[int] = (),
        counters: Sequence[Tensor] = (),
        singles: int | None = None,
    ) -> None:
        views = [*moved, *indices, *counters]
        self.sizes, strides = merge(views[0].shape, [view.strides for view in views], order[::-1])
        self.strides = dict(zip(views, strides))
        self.small = views[0].numel <= SMALL
        self.vector = VECTOR_BYTES // max((view.dtype.itemsize for view in moved), default=VECTOR_BYTES)
        uneven = any(step % self.vector for step in (self.sizes[0], *jumps))
        scattered = any(self.strides[index][0] for index in indices)
        whole = self.strides[views[0]][0] and all(map(self._holds_vectors, moved))
        if singles or self.small or scattered or uneven or not whole:
            self.vector = 1
        # To cover memory latency a thread moves two vectors, or four elements with their indices, or eight without.
        self._per_thread = singles or (2 * self.vector if self.vector > 1 else 4 if self.small or indices else 8)

    def _lowest(self, view: Tensor) -> Tensor:
        """A view that runs backwards starts at the end of its first vector."""
        return view.view(view.shape, view.strides, 1 - self.vector) if self.strides[view][0] < 0 else view

    def _holds_vectors(self, view: Tensor) -> bool:
        inner, *outer = self.strides[view]
        aligned = self._lowest(view).alignment >= self.vector * view.dtype.itemsize
        return not inner or (abs(inner) == 1 and aligned and not any(stride % self.vector for stride in outer))

    def _padding(self) -> list[int]:
        """Small calls have an even rank and no hints, so that they share few kernels."""
        return [1] * (self.small * len(self.sizes) % 2)

    def steps(self, view: Tensor) -> Argument:
        """A view's strides, from vector to vector."""
        inner, *outer = self.strides[view]
        if self.small:
            return bind([inner, *outer, *self._padding()])
        return stride_arguments([inner * self.vector, *outer], self.vector if inner else 1)

    def operand(self, view: Tensor) -> tuple[Any, ...]:
        lanes = self.vector if self.strides[view][0] else 1
        return pointer(self._lowest(view), lanes), self.steps(view), const(lanes)

    def dense(self, view: Tensor) -> tuple[Any, ...]:
        """An operand that is dense in the walk's order, so that a vector's number is its one coordinate."""
        return pointer(view, self.vector), (const(self.vector),), const(self.vector)

    def launch(self, plan: Builder, kernel: Any, *arguments: Any, **named: Any) -> None:
        """Run a kernel that takes the argument of `visit`, and then these."""
        sizes = [self.sizes[0] // self.vector, *self.sizes[1:], *self._padding()]
        count, rows = math.prod(sizes), plan.device.block(WARPS, self._per_thread) // self.vector
        walk = count, divisors(sizes[:-1], named["WIDE"]), const(rows)
        plan.launch(kernel, ceil_div(count, rows), walk, *arguments, warps=WARPS, **named)
