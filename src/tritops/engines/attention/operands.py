"""Tensors as the attention kernels get them, and the loading and storing of their tiles."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.language import Pointer, Scalar, Tile, Tuple, offset_of, store


class Strided(NamedTuple):
    """The mask, or a tensor of per-query statistics. Their sizes are those of the queries and the keys."""

    data: Pointer
    strides: Tuple


class Extent(NamedTuple):
    length: Scalar  # The positions in a sequence.
    width: Scalar | None  # The features in a head, or None if they fill the tile and so need no mask.


class Operand(NamedTuple):
    """The queries, the keys, the values or the result, or the gradient of one of these."""

    data: Pointer
    strides: Tuple  # By batch, head, position and feature.
    extent: Extent


@triton.jit
def _addresses_and_mask(operand: Operand, batch: Scalar, head: Scalar, position: Tile, WIDTH: tl.constexpr) -> Tuple:
    feature = tl.arange(0, WIDTH)[None, :].to(batch.dtype)
    mask = position[:, None] < operand.extent.length
    if operand.extent.width is not None:
        mask = mask & (feature < operand.extent.width)
    return operand.data + offset_of((batch, head, position[:, None], feature), operand.strides), mask


@triton.jit
def load_tile(operand: Operand, batch: Scalar, head: Scalar, position: Tile, WIDTH: tl.constexpr) -> Tile:
    """A row of WIDTH features for each position, with zeros past the operand's ends."""
    addresses, mask = _addresses_and_mask(operand, batch, head, position, WIDTH)
    return tl.load(addresses, mask, other=0)


@triton.jit
def store_tile(operand: Operand, batch: Scalar, head: Scalar, position: Tile, tile: Tile) -> None:
    addresses, mask = _addresses_and_mask(operand, batch, head, position, tile.shape[1])
    store(addresses, tile, mask)
