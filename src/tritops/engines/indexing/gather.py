"""Finds elements through tensors of indices, and reads them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.strided_iterator import StridedIterator, address, visit
from tritops.engines.language import Mask, Scalar, Tile, Tuple, kernel
from tritops.engines.layout import at_least_1d, needs_wide
from tritops.runtime.planning.builder import Builder, integer
from tritops.runtime.planning.specs import Shape, Tensor

INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Selection:
    """For each position in `shape`, one element of a tensor."""

    shape: Shape
    dims: Sequence[int | None]  # The tensor's dimension that runs along each of `shape`, unless indices stand for it.
    indices: Mapping[int, Tensor]  # For the tensor's other dimensions. They broadcast to `shape`.
    wraps: bool = False  # A negative index counts from the end.

    @staticmethod
    def along(dim: int, indices: Tensor, shape: Shape) -> Selection:
        return Selection(shape, [None if d == dim else d for d in range(len(shape))], {dim: indices})

    @staticmethod
    def rows(dim: int, indices: Tensor, shape: Shape) -> Selection:
        """Whole slices across `dim`, by a list of indices."""
        ones = (1,) * (len(shape) - dim - 1)
        return Selection.along(dim, indices.view((indices.numel, *ones), at_least_1d(indices).strides + ones), shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def expand(self, x: Tensor) -> Tensor:
        return x.view(self.shape, x.broadcast_strides(self.shape))

    def origins(self, x: Tensor) -> Tensor:
        """What would be selected if every index were zero."""
        return x.view(self.shape, [0 if dim is None else x.strides[dim] for dim in self.dims])

    def is_sliced(self, dim: int) -> bool:
        """Whether a dimension of `shape` runs through the tensor under constant indices."""
        return self.dims[dim] is not None and not any(
            self.shape[dim] > 1 and index.broadcast_strides(self.shape)[dim] for index in self.indices.values()
        )

    def walk(
        self, x: Tensor, order: Sequence[int], moved: Sequence[Tensor], **options: Any
    ) -> tuple[StridedIterator, tuple[Any, ...]]:
        """A walk of these views, and the argument with which `follow` indexes `x` along it."""
        x = at_least_1d(x)
        indices, jumps = [*map(self.expand, self.indices.values())], [x.strides[dim] for dim in self.indices]
        walk = StridedIterator(order, moved, indices, jumps, **options)
        sizes, hinted = [x.shape[dim] for dim in self.indices], [integer(jump, walk.vector) for jump in jumps]
        return walk, ([*map(walk.operand, indices)], sizes, hinted, self.wraps)

    def needs_wide(self, *tensors: Tensor) -> bool:
        return needs_wide(*tensors, *map(self.expand, self.indices.values()))


@triton.jit
def stop_unless(safe: Mask, mask: Mask) -> None:
    """Stop at an index that is out of range, as PyTorch's kernels do."""
    tl.device_assert(safe | ~mask, "index out of bounds")


@triton.jit
def checked(index: Tile, size: Scalar, mask: Mask) -> Mask:
    """Stop at an index that is out of range, and return where it is safe to follow."""
    inside = (index >= 0) & (index < size)
    stop_unless(inside, mask)
    return mask & inside


@triton.jit
def follow(indices: Tuple, coordinates: Tuple, mask: Mask) -> Tuple:
    """The offsets from `Selection.origins` to the selected elements, and where they are safe.

    The kernel must end with `stop_unless`. Any earlier, that costs a barrier and the registers that it keeps alive.
    """
    offset, safe = tl.zeros_like(coordinates[0]), mask
    for k in tl.static_range(len(indices[0])):
        index = tl.load(address(indices[0][k], coordinates), mask, other=0)
        if indices[3]:
            index = tl.where(index < 0, index + indices[1][k], index)
        safe &= (index >= 0) & (index < indices[1][k])
        offset += index.to(offset.dtype) * indices[2][k]
    return offset, safe


@kernel
def gather(pid: Scalar, walk: Tuple, result: Tuple, source: Tuple, indices: Tuple, WIDE: tl.constexpr) -> None:
    """A program fills one block of the dense result."""
    number, coordinates, mask = visit(pid, walk, WIDE)
    offset, safe = follow(indices, coordinates, mask)
    values = tl.load(address(source, coordinates) + offset, safe)
    tl.store(address(result, (number,)), values, mask)
    stop_unless(safe, mask)


def read(plan: Builder, result: Tensor, source: Tensor, selection: Selection) -> None:
    """Copy the selected elements of `source` to a dense result."""
    origins = selection.origins(source)
    walk, indices = selection.walk(source, result.order(), [result, origins])
    wide = selection.needs_wide(result, source)
    walk.launch(plan, gather, walk.dense(result), walk.operand(origins), indices, WIDE=wide)
