"""Shapes and strides: broadcasting, PyTorch's choice of output layout, and merging dimensions for a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import HandBack, require
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, bind, integer
from tritops.runtime.planning.sizes import greatest
from tritops.runtime.planning.specs import Shape, Tensor, dense_strides

# Up to this many elements a launch costs more than its work. Such calls get no hints, so that they share few kernels.
SMALL = 1 << 15


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << greatest(n - 1, 0).bit_length()


def wrap_dim(dim: int, ndim: int) -> int:
    ndim = max(ndim, 1)
    require(-ndim <= dim < ndim)
    return dim % ndim


def at_least_1d(tensor: Tensor) -> Tensor:
    return tensor if tensor.shape else tensor.unsqueeze(0)


def channels_last(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def broadcast(tensors: Sequence[Tensor]) -> Shape:
    shape = tensors[0].shape
    for tensor in tensors:
        if tensor.shape != shape:
            rank = max(len(shape), tensor.ndim)
            pairs = list(zip((1,) * (rank - len(shape)) + shape, (1,) * (rank - tensor.ndim) + tensor.shape))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise HandBack("invalid arguments")
            shape = tuple([a if b == 1 else b for a, b in pairs])
    return shape


def result_strides(shape: Shape, tensors: Sequence[Tensor]) -> Shape:
    """The strides that TensorIterator gives a new output: the operands' order, with earlier ones deciding first."""
    plain = dense_strides(shape)
    if len(shape) < 2 or all(tensor.strides == plain and tensor.shape == shape for tensor in tensors):
        return plain
    if all(tensor.shape == shape for tensor in tensors):
        if all(tensor.is_contiguous() for tensor in tensors):
            return plain
        if len(shape) == 4 and all(tensor.is_contiguous(channels_last(4)) for tensor in tensors):
            return dense_strides(shape, channels_last(4))
        if tensors[0].is_dense() and all(tensor.strides == tensors[0].strides for tensor in tensors):
            return tensors[0].strides
    return _sorted_strides(shape, [tensor.broadcast_strides(shape) for tensor in tensors])


def _sorted_strides(shape: Shape, operands: Sequence[Shape]) -> Shape:
    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # Broadcast dimensions compare as undecided, so this is no total order: only this insertion sort matches ATen.
    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            verdict = compare(order[earlier], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    return dense_strides(shape, order[::-1])


def strides_like(tensor: Tensor, memory_format: torch.memory_format | None = None) -> Shape:
    """The strides of `torch.empty_like`."""
    if memory_format is None or memory_format is torch.preserve_format:
        return tensor.strides if tensor.is_dense() else _sorted_strides(tensor.shape, [tensor.strides])
    if memory_format is torch.contiguous_format:
        return dense_strides(tensor.shape)
    require(tensor.ndim == (4 if memory_format is torch.channels_last else 5))
    return dense_strides(tensor.shape, channels_last(tensor.ndim))


def suggested_order(tensor: Tensor) -> Sequence[int]:
    """ATen's `suggest_memory_format`, as an order of dimensions: channels last only where the strides say so."""
    plain, shape, strides = range(tensor.ndim), tensor.shape, tensor.strides
    if tensor.ndim not in (4, 5) or not strides[1]:
        return plain
    least = strides[1]
    for dim in reversed(channels_last(tensor.ndim)):
        if not shape[dim] or strides[dim] < least or (dim == 0 and least == strides[1]):
            return plain
        least = strides[dim] * shape[dim]
    return channels_last(tensor.ndim)


def merge(shape: Shape, operands: Sequence[Shape], dims: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """Sizes and each operand's strides for `dims`, innermost first, with dimensions that run on in all joined.

    There is always at least one dimension.
    """
    sizes: list[int] = []
    kept: list[int] = []
    for dim in dims:
        if shape[dim] == 1:
            continue
        for strides in operands:
            if not kept or strides[dim] != strides[kept[-1]] * sizes[-1]:
                sizes.append(shape[dim])
                kept.append(dim)
                break
        else:
            sizes[-1] *= shape[dim]
    return sizes or [1], [[strides[dim] for dim in kept] or [1] for strides in operands]


def stride_arguments(strides: Sequence[int], vector: int, inner: int | None = 0) -> Argument:
    """Strides with the hints that allow whole vectors: a unit `inner` stride, and others that `vector` divides."""
    return bind(
        const(stride) if stride == 0 or (dim == inner and stride == 1) else integer(stride, vector)
        for dim, stride in enumerate(strides)
    )


def needs_wide(*tensors: Tensor) -> bool:
    """Whether an index or an offset into any of these can overflow 32 bits."""
    for tensor in tensors:
        if tensor.extent >= INT32_LIMIT or math.prod(tensor.shape) >= INT32_LIMIT:
            return True
    return False
