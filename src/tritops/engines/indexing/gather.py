"""Finds elements through tensors of indices, and reads them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.strided_iterator import (
    StridedIterator,
    VectorSpace,
    VectorView,
    address,
    block_of_vectors,
)
from tritops.engines.language import Mask, Scalar, Tile, Tuple, kernel
from tritops.engines.layout import at_least_1d, needs_wide
from tritops.runtime.planning.builder import Builder, integer
from tritops.runtime.planning.specs import Shape, Tensor

INDEX_DTYPES = (torch.int32, torch.int64)


class Indices(NamedTuple):
    """The indices of a `Selection` as a kernel gets them. The tuples have an entry for each indexed dimension."""

    tensors: Tuple  # Each is a `VectorView`.
    sizes: Tuple  # These and the strides belong to the tensor that is indexed.
    strides: Tuple
    WRAP_NEGATIVE: tl.constexpr


@dataclass(frozen=True)
class Selection:
    """For each position in `shape`, one element of a tensor, which a gather reads or a scatter writes."""

    shape: Shape
    dims: Sequence[int | None]  # The tensor's dimension that runs along each of `shape`, or None if only indices do.
    indices: Mapping[int, Tensor]  # For the tensor's other dimensions. They broadcast to `shape`.
    wrap_negative: bool = False  # A negative index counts from the end.

    @staticmethod
    def along(dim: int, indices: Tensor, shape: Shape) -> Selection:
        """The elements that `torch.gather` selects."""
        return Selection(shape, [None if d == dim else d for d in range(len(shape))], {dim: indices})

    @staticmethod
    def slices(dim: int, indices: Tensor, shape: Shape) -> Selection:
        """The elements that `torch.index_select` selects: a whole slice for each index in a list."""
        ones = (1,) * (len(shape) - dim - 1)
        return Selection.along(dim, indices.view((indices.numel, *ones), at_least_1d(indices).strides + ones), shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def expand(self, x: Tensor) -> Tensor:
        return x.view(self.shape, x.broadcast_strides(self.shape))

    def restride(self, x: Tensor) -> Tensor:
        """The view of `x` that would be selected if every index were zero. Kernels add `indexed_offsets` to it."""
        return x.view(self.shape, [0 if dim is None else x.strides[dim] for dim in self.dims])

    def is_sliced(self, dim: int) -> bool:
        """Whether a dimension of `shape` runs through the tensor while the indices stay the same."""
        return self.dims[dim] is not None and not any(
            self.shape[dim] > 1 and index.broadcast_strides(self.shape)[dim] for index in self.indices.values()
        )

    def iterate(
        self,
        x: Tensor,
        order: Sequence[int],
        operands: Sequence[Tensor],
        strides_only: Sequence[Tensor] = (),
        scalar_accesses: int | None = None,
    ) -> tuple[StridedIterator, Indices]:
        """An iterator over the operands and the indices, and the argument with which its kernel indexes `x`."""
        x = at_least_1d(x)
        tensors, strides = [*map(self.expand, self.indices.values())], [x.strides[dim] for dim in self.indices]
        iterator = StridedIterator(order, operands, tensors, strides, strides_only, scalar_accesses)
        sizes, hinted = [x.shape[dim] for dim in self.indices], [integer(stride, iterator.vector) for stride in strides]
        return iterator, Indices([*map(iterator.operand, tensors)], sizes, hinted, self.wrap_negative)

    def needs_wide(self, *tensors: Tensor) -> bool:
        return needs_wide(*tensors, *map(self.expand, self.indices.values()))


@triton.jit
def assert_in_bounds(in_bounds: Mask, mask: Mask) -> None:
    """An index that is out of bounds stops the kernel, as it does PyTorch's."""
    tl.device_assert(in_bounds | ~mask, "index out of bounds")


@triton.jit
def checked(index: Tile, size: Scalar, mask: Mask) -> Mask:
    """Assert that the indices are in bounds, and return a mask under which they are safe to use."""
    in_bounds = (index >= 0) & (index < size)
    assert_in_bounds(in_bounds, mask)
    return mask & in_bounds


@triton.jit
def indexed_offsets(indices: Indices, coordinates: Tuple, mask: Mask) -> Tuple:
    """The offsets from `Selection.restride` to the selected elements, and the mask of those that are in bounds.

    The kernel must end with `assert_in_bounds`. Any earlier, the assertion costs a barrier and keeps registers alive.
    """
    offset, in_bounds = tl.zeros_like(coordinates[0]), mask
    for k in tl.static_range(len(indices.tensors)):
        index = tl.load(address(indices.tensors[k], coordinates), mask, other=0)
        if indices.WRAP_NEGATIVE:
            index = tl.where(index < 0, index + indices.sizes[k], index)
        in_bounds &= (index >= 0) & (index < indices.sizes[k])
        offset += index.to(offset.dtype) * indices.strides[k]
    return offset, in_bounds


@kernel
def gather(
    pid: Scalar, space: VectorSpace, result: VectorView, source: VectorView, indices: Indices, WIDE: tl.constexpr
) -> None:
    """A program fills one block of the dense result. For each vector it reads the indices and then the source, once."""
    vector, coordinates, mask = block_of_vectors(pid, space, WIDE)
    offset, in_bounds = indexed_offsets(indices, coordinates, mask)
    values = tl.load(address(source, coordinates) + offset, in_bounds)
    tl.store(address(result, (vector,)), values, mask)
    assert_in_bounds(in_bounds, mask)


def read(plan: Builder, result: Tensor, source: Tensor, selection: Selection) -> None:
    """Copy the selected elements of `source` to a dense result."""
    restrided = selection.restride(source)
    iterator, indices = selection.iterate(source, result.order(), [result, restrided])
    wide = selection.needs_wide(result, source)
    iterator.launch(plan, gather, iterator.dense_operand(result), iterator.operand(restrided), indices, WIDE=wide)
