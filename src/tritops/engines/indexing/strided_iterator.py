"""Iterates over several strided tensors together, one 16-byte vector at a time.

It serves the kernels that compute where to read or write. Their tiles have one row for each vector and one column for
each element in it, so coordinates, indices and masks are computed once for a whole vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.language import Kernel, Pointer, Scalar, Tuple, offset_of, program_id
from tritops.engines.layout import SMALL, ceil_div, merge, stride_arguments
from tritops.runtime.compilation.variants import const
from tritops.runtime.planning.builder import Argument, Builder, bind, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4


class VectorSpace(NamedTuple):
    """All the vectors of a call, numbered in the order of iteration."""

    vectors: Scalar
    sizes: Tuple  # A `Divisor` for each dimension but the outermost. The innermost size counts vectors.
    BLOCK: tl.constexpr  # The vectors that a program takes.


class VectorView(NamedTuple):
    """An operand as a kernel gets it."""

    data: Pointer
    strides: Tuple  # From one vector to the next, for each coordinate.
    LANES: tl.constexpr  # The elements in a vector, or 1 if the operand is constant along it.


@triton.jit
def block_of_vectors(pid: Scalar, space: VectorSpace, WIDE: tl.constexpr) -> Tuple:
    """The flat indices of this program's vectors, their coordinates and their mask. Each tile is a single column."""
    vector = program_id(pid, WIDE) * space.BLOCK + tl.arange(0, space.BLOCK)[:, None]
    return vector, unravel_by(vector, space.sizes), vector < space.vectors


@triton.jit
def address(view: VectorView, coordinates: Tuple) -> Pointer:
    """A row of pointers for each vector, in the order of memory."""
    return view.data + offset_of(coordinates, view.strides) + tl.arange(0, view.LANES)[None, :]


class StridedIterator:
    """Views of one shape, with their dimensions merged in `order`, which lists the outermost first.

    The kernel writes the first of the `operands` and reads the others. It adds the `indices` to their addresses, each
    times one of the `indexed_strides`. Of the `strides_only` views it uses no memory.

    A vector is a single element, unless the first operand holds aligned vectors, each other operand either does too or
    repeats one element, and the indices are constant along a vector. `scalar_accesses` also rules vectors out, and is
    the number of elements that a thread then takes.
    """

    def __init__(
        self,
        order: Sequence[int],
        operands: Sequence[Tensor],
        indices: Sequence[Tensor] = (),
        indexed_strides: Sequence[int] = (),
        strides_only: Sequence[Tensor] = (),
        scalar_accesses: int | None = None,
    ) -> None:
        views = [*operands, *indices, *strides_only]
        self.sizes, strides = merge(views[0].shape, [view.strides for view in views], order[::-1])
        self.strides = dict(zip(views, strides))
        self.small = views[0].numel <= SMALL
        self.vector = VECTOR_BYTES // max((view.dtype.itemsize for view in operands), default=VECTOR_BYTES)
        uneven = any(step % self.vector for step in (self.sizes[0], *indexed_strides))
        scattered = any(self.inner_stride(index) for index in indices)
        aligned = self.inner_stride(views[0]) and all(map(self._holds_vectors, operands))
        if scalar_accesses or self.small or scattered or uneven or not aligned:
            self.vector = 1
        # To cover memory latency a thread moves two vectors, or four elements with their indices, or eight without.
        self._per_thread = scalar_accesses or (
            2 * self.vector if self.vector > 1 else 4 if self.small or indices else 8
        )

    def inner_stride(self, view: Tensor) -> int:
        return self.strides[view][0]

    def _first_vector(self, view: Tensor) -> Tensor:
        """The view from its first vector's lowest address. One that runs backwards starts at that vector's end."""
        return view.view(view.shape, view.strides, 1 - self.vector) if self.inner_stride(view) < 0 else view

    def _holds_vectors(self, view: Tensor) -> bool:
        inner, *outer = self.strides[view]
        aligned = self._first_vector(view).alignment >= self.vector * view.dtype.itemsize
        return not inner or (abs(inner) == 1 and aligned and not any(stride % self.vector for stride in outer))

    def _padding(self) -> list[int]:
        """Small calls have an even rank and no hints, so that they share few kernels."""
        return [1] * (self.small * len(self.sizes) % 2)

    def all_strides(self, view: Tensor) -> list[int]:
        """In elements, with one for each of the kernel's coordinates."""
        return self.strides[view] + [0] * len(self._padding())

    def vector_strides(self, view: Tensor) -> Argument:
        inner, *outer = self.all_strides(view)
        if self.small:
            return bind([inner, *outer])
        return stride_arguments([inner * self.vector, *outer], self.vector if inner else 1)

    def operand(self, view: Tensor) -> VectorView:
        lanes = self.vector if self.inner_stride(view) else 1
        return VectorView(pointer(self._first_vector(view), lanes), self.vector_strides(view), const(lanes))

    def dense_operand(self, view: Tensor) -> VectorView:
        """An operand that is dense in the order of iteration, so that a vector's flat index is its only coordinate."""
        return VectorView(pointer(view, self.vector), (const(self.vector),), const(self.vector))

    def launch(self, plan: Builder, kernel: Kernel, *arguments: object, warps: int = WARPS, **constants: Any) -> None:
        """Run a kernel that takes a `VectorSpace`, then these arguments, and WIDE among its constants."""
        sizes = [self.sizes[0] // self.vector, *self.sizes[1:], *self._padding()]
        vectors, block = math.prod(sizes), plan.device.block(warps, self._per_thread) // self.vector
        space = VectorSpace(vectors, divisors(sizes[:-1], plain=constants["WIDE"]), const(block))
        plan.launch(kernel, ceil_div(vectors, block), space, *arguments, warps=warps, **constants)
