"""How max pooling addresses its tensors, which always have five dimensions: batch, channel, depth, height and width.

For pooling in two dimensions, an image's rows lie along the depth, and the height is one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton

from tritops.engines.division import Divisor, divisors, unravel_by
from tritops.engines.language import Pointer, Scalar, Tile, Tuple, offset_of
from tritops.engines.layout import SMALL, channels_last, stride_arguments
from tritops.engines.pooling.windows import Axis
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Argument, integer, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

CHANNEL, WIDTH = 1, 4  # The dimensions that can be innermost in a dense tensor.


class NCDHW(NamedTuple):
    """One value for each dimension, such as its coordinate or its stride."""

    batch: Tile
    channel: Tile
    depth: Tile
    height: Tile
    width: Tile


class DHW(NamedTuple):
    """One value for each pooled axis."""

    depth: Tile
    height: Tile
    width: Tile


class Volume(NamedTuple):
    """A tensor as a kernel gets it."""

    data: Pointer
    strides: Tuple  # An `NCDHW`, or empty if the flat index finds the element.


class FlatOrder(NamedTuple):
    """All the elements of a result, numbered in the order of its memory."""

    numel: Scalar
    sizes: Tuple  # A `Divisor` for each dimension but the outermost, innermost first.
    places: NCDHW  # Where each dimension comes in that order.


@triton.jit
def coordinates_of(index: Tile, order: FlatOrder) -> NCDHW:
    unravelled = unravel_by(index, order.sizes)
    return NCDHW(
        unravelled[order.places.batch],
        unravelled[order.places.channel],
        unravelled[order.places.depth],
        unravelled[order.places.height],
        unravelled[order.places.width],
    )


@triton.jit
def address(volume: Volume, coordinates: NCDHW) -> Pointer:
    return volume.data + offset_of(coordinates, volume.strides)


class Hints:
    """What a call's kernel is told at compile time: nothing for a small call, so that those share kernels."""

    def __init__(self, tensor: Tensor) -> None:
        self.small, vector = tensor.numel <= SMALL, VECTOR_BYTES // tensor.dtype.itemsize
        self.order = channels_last(5) if tensor.strides[CHANNEL] == 1 and not tensor.is_contiguous() else range(5)
        # Neighbouring elements share their windows only when channels are innermost.
        whole_vectors = self.order[-1] == CHANNEL and tensor.shape[CHANNEL] % vector == 0
        self.vector = vector if whole_vectors and not self.small else 1

    def flat_order(self, shape: Sequence[int], wide: bool) -> FlatOrder:
        dims = list(reversed(self.order))
        # The compiler sees whole vectors only through a plain division.
        plain = self.small or self.vector > 1 or wide
        sizes: list[Divisor] = []
        for dim in dims[:-1]:
            if shape[dim] == 1 and not self.small:
                sizes += divisors([const(1)], plain=True)
            else:
                size = integer(shape[dim], self.vector if dim == CHANNEL else 1) if plain else shape[dim]
                sizes += divisors([size], plain)
        places = NCDHW._make(const(dims.index(dim)) for dim in range(5))
        return FlatOrder(integer(math.prod(shape), self.vector), sizes, places)

    def strided(self, tensor: Tensor) -> Volume:
        if self.small:
            return Volume(pointer(tensor, 1), NCDHW(*tensor.strides))
        strides = NCDHW._make(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.strides))
        hinted = stride_arguments(strides, self.vector, CHANNEL if strides.channel == 1 else WIDTH)
        return Volume(tensor, Argument(NCDHW(*hinted.word), hinted.slots))

    def flat_or_strided(self, tensor: Tensor) -> Volume:
        """Without strides, if a large call's tensor lies in the order of the flat index."""
        if not self.small and tensor.is_contiguous(self.order):
            return Volume(pointer(tensor, self.vector), ())
        return self.strided(tensor)


def require_32_bits(axes: Sequence[Axis]) -> None:
    """The kernels compute an index within a channel, and an adaptive window's bounds, in 32 bits."""
    require(math.prod(axis.size for axis in axes) < INT32_LIMIT, "volume too large")
    require(all(axis.size * (axis.windows + 1) < INT32_LIMIT for axis in axes), "volume too large")
