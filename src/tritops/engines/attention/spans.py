"""Which blocks a program streams when a window or a surveyed mask hides some of them.

They are three nested spans. A kernel has a loop for each ring, that is, for each span less the one inside it.

    clear       Every score is visible, so neither positions nor a surveyed mask need be looked at.
    unmasked    The mask does not hide the whole tile.
    in window   The window does not hide the whole tile.

A finite mask hides a key only beside a higher score. So the last ring counts for a query whose largest score is itself
a hidden one, and for no other.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.attention.operands import Strided
from tritops.engines.attention.scores import HIDING, Lengths, Modifiers
from tritops.engines.attention.statistics import MAXIMUM_PLANE, QueryIndex, plane_addresses
from tritops.engines.attention.survey import CELL, CLEAR, HIDDEN
from tritops.engines.language import Mask, Scalar, Tile, Tuple, offset_of

MAX_LENGTH = 1 << 29  # Sums of a few positions then fit in 32 bits.
_FAR = tl.constexpr(MAX_LENGTH)
_CELLS_AT_ONCE = tl.constexpr(64)  # One step covers 4,096 positions.
_QUERIES_AT_ONCE = tl.constexpr(1024)
MASKED_RING = tl.constexpr(2)


class Span(NamedTuple):
    """It is empty unless `start < stop`."""

    start: Scalar
    stop: Scalar


@triton.jit
def _size(span: Span) -> Scalar:
    return tl.maximum(span.stop - span.start, 0)


@triton.jit
def overlap(a: Span, b: Span) -> Span:
    return Span(tl.maximum(a.start, b.start), tl.minimum(a.stop, b.stop))


@triton.jit
def _hull(a: Span, b: Span) -> Span:
    return Span(tl.minimum(a.start, b.start), tl.maximum(a.stop, b.stop))


@triton.jit
def _around(index: Tile, chosen: Mask) -> Span:
    return Span(tl.min(tl.where(chosen, index, _FAR)), tl.max(tl.where(chosen, index + 1, 0)))


@triton.jit
def blocks_touching(span: Span, BLOCK: tl.constexpr) -> Span:
    return Span(span.start // BLOCK, tl.cdiv(span.stop, BLOCK))


@triton.jit
def _surveyed(
    cells: Strided, batch: Scalar, first: Scalar, lengths: Lengths, HELD: tl.constexpr, HOLDS_KEYS: tl.constexpr
) -> Tuple:
    """The clear and the unmasked positions. Clear cells count only if they make one run."""
    held_length = lengths.keys if HOLDS_KEYS else lengths.queries
    count = tl.cdiv(lengths.queries if HOLDS_KEYS else lengths.keys, CELL)
    held = (first // CELL + tl.arange(0, (HELD + CELL - 1) // CELL)).to(batch.dtype)[:, None]
    clear_start, clear_stop, clear_count = tl.zeros_like(count) + _FAR, tl.zeros_like(count), tl.zeros_like(count)
    start, stop = clear_start, clear_stop
    for base in range(0, count, _CELLS_AT_ONCE):
        cell = base + tl.arange(0, _CELLS_AT_ONCE)
        streamed = cell.to(batch.dtype)[None, :]
        offset = offset_of((batch, streamed, held) if HOLDS_KEYS else (batch, held, streamed), cells.strides)
        kinds = tl.load(cells.data + offset, (held * CELL < held_length) & (streamed < count), other=CLEAR + HIDDEN)
        is_clear = (tl.min(kinds & CLEAR, 0) != 0) & (cell < count)
        clear_start, clear_stop = _hull(Span(clear_start, clear_stop), _around(cell, is_clear))
        clear_count += tl.sum(is_clear.to(tl.int32))
        start, stop = _hull(Span(start, stop), _around(cell, tl.min(kinds & HIDDEN, 0) == 0))
    clear_stop = tl.where(clear_stop - clear_start == clear_count, clear_stop, 0)
    clear = Span(tl.minimum(clear_start, count) * CELL, clear_stop * CELL)
    return clear, Span(tl.minimum(start, count) * CELL, stop * CELL)


@triton.jit
def find_spans(
    batch: Scalar,
    first_held: Scalar,
    lengths: Lengths,
    modifiers: Modifiers,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
    HOLDS_KEYS: tl.constexpr,
) -> Tuple:
    """The three spans, in blocks, of the tile that starts at position `first_held`."""
    before = modifiers.keys_after if HOLDS_KEYS else modifiers.keys_before
    after = modifiers.keys_before if HOLDS_KEYS else modifiers.keys_after
    first = first_held.to(tl.int32)
    last, whole = first + HELD - 1, Span(tl.zeros_like(first), lengths.queries if HOLDS_KEYS else lengths.keys)
    in_window = overlap(whole, Span(first - before, last + after + 1))
    clear, unmasked = overlap(whole, Span(last - before, first + after + 1)), in_window
    if len(modifiers.cells) > 0:
        clear_cells, unmasked_cells = _surveyed(modifiers.cells, batch, first, lengths, HELD, HOLDS_KEYS)
        clear, unmasked = overlap(clear, clear_cells), overlap(unmasked, unmasked_cells)
    clear_blocks = Span(tl.cdiv(clear.start, STREAMED), clear.stop // STREAMED)
    return clear_blocks, blocks_touching(unmasked, STREAMED), blocks_touching(in_window, STREAMED)


@triton.jit
def _is_hidden(maximum: Tile) -> Mask:
    """Above this, a query gives weight to no hidden key whose score is below 49,000."""
    return maximum < HIDING / 4


@triton.jit
def any_is_hidden(maximum: Tile, exists: Mask) -> Scalar:
    """Whether any query of a tile has only hidden scores."""
    return tl.max((_is_hidden(maximum) & exists).to(tl.int32)) > 0


@triton.jit
def widened_for_queries(spans: Tuple, maximum: Tile) -> Tuple:
    """The two spans of a tile of queries whose maxima are known."""
    clear, unmasked, in_window = spans
    widens = any_is_hidden(maximum, True)
    start, stop = tl.where(widens, in_window.start, unmasked.start), tl.where(widens, in_window.stop, unmasked.stop)
    return clear, Span(start, stop)


@triton.jit
def widened_for_keys(
    spans: Tuple,
    saved: Strided,
    batch: Scalar,
    first_head: Scalar,
    heads: Scalar,
    length: Scalar,
    STREAMED: tl.constexpr,
) -> Tuple:
    """The two spans of a tile of keys. The outer one takes in the queries of these heads with only hidden scores."""
    clear, unmasked, in_window = spans
    start, stop = unmasked
    end = tl.minimum(in_window.stop * STREAMED, length)
    for head in range(heads):
        for base in range(in_window.start * STREAMED, end, _QUERIES_AT_ONCE):
            query = base + tl.arange(0, _QUERIES_AT_ONCE)
            at = QueryIndex(batch, first_head + head, query.to(batch.dtype), end)
            maximum = tl.load(plane_addresses(saved, MAXIMUM_PLANE, at), query < end, other=0)
            start, stop = _hull(Span(start, stop), _around(query // STREAMED, _is_hidden(maximum)))
    return clear, Span(start, stop)


@triton.jit
def ring_bounds(spans: Tuple) -> Tuple:
    """The steps at which each ring begins, and at which the last one ends."""
    bounds: Tuple = (tl.zeros_like(_size(spans[0])),)
    for RING in tl.static_range(len(spans)):
        bounds = bounds + (_size(spans[RING]),)
    return bounds


@triton.jit
def block_at(step: Scalar, spans: Tuple, RING: tl.constexpr) -> Scalar:
    """The block that a step of this ring takes. Without spans, steps are blocks."""
    if len(spans) == 0:
        block = step
    elif RING == 0:
        block = spans[RING].start + step
    else:
        inner, past_inner = spans[RING - 1], spans[RING].start + step
        block = tl.where(past_inner - _size(inner) < inner.start, past_inner - _size(inner), past_inner)
    return block
