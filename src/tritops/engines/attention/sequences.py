"""Sequences of different lengths, packed end to end or scattered over the blocks of a cache.

Only the device knows their lengths. Every number that is read from it is clamped or checked, so that no value can lead
outside a tensor.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.attention.operands import Operand, Strided, load_tile
from tritops.engines.attention.spans import Span, blocks_touching, overlap
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, offset_of

_AT_ONCE = tl.constexpr(512)  # The offsets that one step of a search reads, which is all of them for most batches.


class Offsets(NamedTuple):
    """Where packed sequences begin, and where the last one ends.

    The tokens before the first count as sequence -1, and those after the last as one more. They attend to nothing.
    """

    data: Pointer
    stride: Scalar
    sequences: Scalar
    tokens: Scalar


class Pages(NamedTuple):
    """A cache, whose operands have a block where others have a batch."""

    blocks: Scalar
    capacity: Scalar  # The positions that a row of the table covers.
    lengths: Strided
    table: Strided


class Batch(NamedTuple):
    """The keys have either offsets or pages, and an empty tuple for the other."""

    queries: Offsets
    keys: Offsets
    pages: Pages


class Sequence(NamedTuple):
    """The queries or the keys of one sequence. A packed operand takes `start` where others take a batch."""

    index: Scalar
    is_real: Mask
    start: Scalar
    length: Scalar


@triton.jit
def _boundary(offsets: Offsets, index: Tile) -> Tile:
    loaded = tl.load(offsets.data + index * offsets.stride, (index >= 0) & (index <= offsets.sequences), other=0)
    clamped = tl.minimum(tl.maximum(loaded, 0), offsets.tokens).to(tl.int32)
    return tl.where(index > offsets.sequences, offsets.tokens, clamped)


@triton.jit
def _packed(offsets: Offsets, index: Scalar) -> Sequence:
    start, is_real = _boundary(offsets, index), (index >= 0) & (index < offsets.sequences)
    return Sequence(index, is_real, start.to(index.dtype), tl.maximum(_boundary(offsets, index + 1) - start, 0))


@triton.jit
def counterpart(offsets: Offsets, held: Sequence) -> Sequence:
    """The packed keys of some queries, or the queries of some keys."""
    found = _packed(offsets, held.index)
    return Sequence(held.index, held.is_real, found.start, tl.where(held.is_real, found.length, 0))


@triton.jit
def keys_of(batch: Batch, queries: Sequence) -> Sequence:
    if len(batch.pages) > 0:
        length = load_for(batch.pages.lengths, queries, ())
        length = tl.minimum(tl.maximum(length, 0), batch.pages.capacity).to(tl.int32)
        keys = Sequence(queries.index, queries.is_real, tl.zeros_like(queries.start), length)
    else:
        keys = counterpart(batch.keys, queries)
    return keys


@triton.jit
def load_for(tensor: Strided, sequence: Sequence, further: Tuple) -> Tile:
    """Entries of a tensor whose first dimension is the sequence."""
    return tl.load(tensor.data + offset_of((sequence.index,) + further, tensor.strides), sequence.is_real, other=0)


@triton.jit
def locate_tile(tile: Scalar, offsets: Offsets, rows_each: Scalar, HELD: tl.constexpr) -> Tuple:
    """A tile's sequence and its first row there, where a token has `rows_each` rows, and whether it has any.

    Sequence s begins at tile `start * rows_each // HELD + s + 1`, which needs no sum over the sequences before it and
    leaves each at most one idle tile.
    """
    index = tl.zeros_like(tile) - 1
    for base in range(0, offsets.sequences + 1, _AT_ONCE):
        each = (base + tl.arange(0, _AT_ONCE)).to(tile.dtype)
        has_begun = (each <= offsets.sequences) & (_boundary(offsets, each) * rows_each // HELD + each < tile)
        index += tl.sum(has_begun.to(tl.int32))
    sequence = _packed(offsets, index)
    first_row = ((tile - sequence.start * rows_each // HELD - index - 1) * HELD).to(tl.int32)
    return sequence, first_row, (first_row >= 0) & (first_row < sequence.length * rows_each)


@triton.jit
def visible_spans(first: Scalar, last: Scalar, before: Scalar, after: Scalar, length: Scalar) -> Tuple:
    """The positions that all of those from `first` to `last` see, and those that any of them sees."""
    whole = Span(tl.zeros_like(length), length)
    return overlap(whole, Span(last - before, first + after + 1)), overlap(
        whole, Span(first - before, last + after + 1)
    )


@triton.jit
def block_spans(clear: Span, seen: Span, BLOCK: tl.constexpr) -> Tuple:
    """The blocks that lie within `clear`, and those that touch `seen`."""
    return Span(tl.cdiv(clear.start, BLOCK), clear.stop // BLOCK), blocks_touching(seen, BLOCK)


class Place(NamedTuple):
    """Where some positions of a sequence lie, as `load_tile` takes it. An absent one is past the operand's end."""

    batch: Tile
    position: Tile


@triton.jit
def place_in(operand: Operand, sequence: Sequence, pages: Pages, position: Tile, wanted: Mask) -> Place:
    position = position.to(sequence.start.dtype)
    if len(pages) > 0:
        entry = offset_of((sequence.index, position // operand.extent.length), pages.table.strides)
        block = tl.load(pages.table.data + entry, wanted, other=-1)
        within = tl.where(
            (block >= 0) & (block < pages.blocks), position % operand.extent.length, operand.extent.length
        )
        place = Place(block.to(position.dtype)[:, None], within)
    else:
        place = Place(sequence.start, tl.where(wanted, position, operand.extent.length))
    return place


@triton.jit
def load_at(operand: Operand, place: Place, head: Tile, WIDTH: tl.constexpr) -> Tile:
    return load_tile(operand, place.batch, head, place.position, WIDTH)
