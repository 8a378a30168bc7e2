"""A stable counting sort of token-expert pairs by expert, without atomics."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.gemm import counting
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import needs_wide
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor


class Grouping(NamedTuple):
    """Where the pairs go, as contiguous int32. A pair whose index names no expert is dropped: it joins the last group,
    its place is `~row`, which is negative, and its token is the one after the last, which reads as zeros."""

    tokens: Tensor  # (rows,): the token of each sorted row.
    places: Tensor  # (tokens, top k): the row of each pair.
    ends: Tensor  # (experts,): the row after each group's last.


@triton.jit
def bounds(ends: Pointer, group: Tile, mask: Mask) -> Tuple:
    """A group's first row, and the one after its last."""
    return tl.load(ends + group - 1, mask & (group > 0), other=0), tl.load(ends + group, mask, other=0)


@kernel
def sort_by_expert(
    pid: Scalar,
    tokens: Pointer,
    places: Pointer,
    ends: Pointer,
    pairs: counting.Pairs,
    block: counting.Block,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one span. It reads every span's counts, and sorts its own pairs a tile at a time."""
    span, group = program_id(pid, WIDE), tl.arange(0, block.GROUPS)
    earlier, total = counting.totals(pairs, span, block)
    end = tl.cumsum(total, 0)
    tl.store(ends + group, end, (group < pairs.groups) & (span == 0))
    free = end - total + earlier
    for turn in range(pairs.span_tiles):
        numbers, rows, exists, free = counting.place(pairs, span * pairs.span_tiles + turn, free, block)
        _groups, kept = counting.groups_of(pairs, numbers, block)
        tl.store(tokens + rows, tl.where(kept, numbers // block.TOP_K, pairs.indices.shape.rows).to(tl.int32), exists)
        tl.store(places + numbers, tl.where(kept, rows, -1 - rows), exists)


def sort(plan: Builder, result: Grouping, indices: Tensor, expert_map: Tensor | None = None) -> None:
    """`indices` is (tokens, top k). With a contiguous map from those to experts, `ends` has one more group, for the
    dropped pairs alone."""
    pairs, block, warps = counting.count(plan, indices, result.ends.numel, keeps_dropped=True, names=expert_map)
    plan.launch(sort_by_expert, pairs.spans, *result, pairs, block, warps=warps, WIDE=needs_wide(indices))
