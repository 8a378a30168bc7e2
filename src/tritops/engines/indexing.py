"""Reads through a tensor of indices."""

from __future__ import annotations

import triton
import triton.language as tl

from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    kernel,
    offset_of,
    program,
    unravel,
)
from tritops.engines.layout import SMALL, ceil_div, merge, needs_wide, stride_arguments
from tritops.runtime.builder import Builder, integer, pointer
from tritops.runtime.specs import VECTOR_BYTES, Tensor

WARPS = 4


@triton.jit
def checked(index: Tile, size: Scalar, mask: Mask) -> Mask:
    """Stop at an index that is out of range, as PyTorch's kernels do, and return where it is safe to follow."""
    inside = (index >= 0) & (index < size)
    tl.device_assert(inside | ~mask, "index out of bounds")
    return mask & inside


@kernel
def gather(
    turn: Scalar,
    result: Pointer,
    source: Tuple,
    indices: Tuple,
    size: Scalar,
    stride: Scalar,
    numel: Scalar,
    sizes: Tuple,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program fills one block of the contiguous result."""
    position = program(turn, WIDE) * BLOCK + tl.arange(0, BLOCK)
    coordinates, mask = unravel(position, sizes), position < numel
    index = tl.load(indices[0] + offset_of(coordinates, indices[1]), mask, other=0)
    at = source[0] + (offset_of(coordinates, source[1]) + index.to(position.dtype) * stride)
    tl.store(result + position, tl.load(at, checked(index, size, mask)), mask)


def take(plan: Builder, result: Tensor, source: Tensor, dim: int, indices: Tensor) -> None:
    """`result[..., i, ...] = source[..., indices[..., i, ...], ...]`, where `indices` broadcasts to the result."""
    across = tuple(0 if d == dim else stride for d, stride in enumerate(source.strides))
    sizes, strides = merge(result.shape, [across, indices.broadcast_strides(result.shape)], range(result.ndim)[::-1])
    vector = VECTOR_BYTES // result.dtype.itemsize
    if (
        strides[1][0] or sizes[0] % vector or result.numel <= SMALL
    ):  # Only whole vectors that share an index can be copied as such.
        vector = 1
    block = plan.device.block(WARPS, max(2 * vector, 4))
    plan.launch(
        gather,
        ceil_div(result.numel, block),
        pointer(result, vector),
        (source, stride_arguments(strides[0], vector)),
        (pointer(indices, 1), stride_arguments(strides[1], 1, None)),
        source.shape[dim],
        integer(source.strides[dim], vector),
        integer(result.numel, vector),
        [integer(size, vector) for size in sizes[:-1]],
        warps=WARPS,
        BLOCK=block,
        WIDE=needs_wide(result, source, indices),
    )
