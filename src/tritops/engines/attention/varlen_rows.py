"""The tile of queries that a program holds, and its scores.

A row is one head of one query. The heads that share a head of keys are adjacent rows, so they share one read of it,
and a single query fills a tile as far as it can.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.attention.operands import Strided
from tritops.engines.attention.scores import Lengths, Modifiers, Options, ScoreIndex, masked_scores
from tritops.engines.attention.sequences import Sequence, load_for, visible_spans
from tritops.engines.language import Mask, Scalar, Tile, Tuple, unravel


class Grid(NamedTuple):
    kv_heads: Scalar
    splits: Scalar
    tiles: Scalar  # Of all sequences, for one head of keys.
    group_size: Scalar  # The query heads that share it.


class Rows(NamedTuple):
    exists: Mask
    query: Tile  # Counted from the start of its sequence.
    head: Tile
    position: Tile  # Among the keys. The last query is level with the last key.


@triton.jit
def longest_first(turn: Scalar, tiles: Scalar) -> Scalar:
    """The last queries have the most keys under a causal mask. The very last tile is padding, and comes at the end."""
    return (2 * tiles - 2 - turn) % tiles


@triton.jit
def rows_from(first_row: Scalar, kv_head: Scalar, grid: Grid, lengths: Lengths, HELD: tl.constexpr) -> Rows:
    member, query = unravel(first_row + tl.arange(0, HELD), (grid.group_size,))
    head = kv_head * grid.group_size + member
    return Rows(query < lengths.queries, query.to(head.dtype), head, query + (lengths.keys - lengths.queries))


@triton.jit
def keys_in_sight(first_row: Scalar, grid: Grid, lengths: Lengths, modifiers: Modifiers, HELD: tl.constexpr) -> Tuple:
    """`visible_spans` for a tile of rows."""
    first, last = (
        first_row // grid.group_size,
        tl.minimum((first_row + HELD - 1) // grid.group_size, lengths.queries - 1),
    )
    lead = lengths.keys - lengths.queries
    return visible_spans(first + lead, last + lead, modifiers.keys_before, modifiers.keys_after, lengths.keys)


@triton.jit
def slopes_of(slopes: Strided, sequence: Sequence, head: Tile) -> Tuple:
    """ALiBi's slopes as a tuple of one tile, or of none."""
    found: Tuple = ()
    if len(slopes) > 0:
        found = (load_for(slopes, sequence, (head,)).to(tl.float32),)
    return found


@triton.jit
def biased_scores(
    rows: Tile,
    columns: Tile,
    at: ScoreIndex,
    lengths: Lengths,
    scale: Scalar,
    slope: Tuple,
    modifiers: Modifiers,
    options: Options,
    BOUNDARY: tl.constexpr,
) -> Tuple:
    """`masked_scores` with ALiBi's bias, which needs them in base e."""
    scores, derivatives = masked_scores(rows, columns, at, lengths, (), scale, modifiers, options, BOUNDARY)
    if len(slope) > 0:
        scores -= slope[0] * tl.abs(at.query - at.key).to(tl.float32)
    return scores, derivatives
