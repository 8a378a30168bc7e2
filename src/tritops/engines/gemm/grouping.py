"""A stable counting sort of token-expert pairs by expert, in one launch and without atomics."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.gemm.matmul import Matrices, operand
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import needs_wide
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

WARPS, PER_THREAD = 16, 8  # There are few programs, and each waits for one load after another, so they are wide.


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


@triton.jit
def groups_of(indices: Matrices, pairs: Tile, experts: Scalar, TOP_K: tl.constexpr, names: Tuple) -> Tuple:
    """Each pair's group, and whether it is kept. Lanes past the last pair get a group that no program has.

    `names` may be a map's address and length. An index is then looked up there, and the last group has no expert.
    """
    _, token_stride, slot_stride = indices.strides
    exists = pairs < indices.shape.rows * TOP_K
    index = tl.load(indices.data + pairs // TOP_K * token_stride + pairs % TOP_K * slot_stride, exists, other=0)
    if len(names) > 0:
        table, length = names
        index = tl.load(table + index, (index >= 0) & (index < length), other=-1)
        index = tl.where(index < experts - 1, index, -1)
    kept = (index >= 0) & (index < experts)
    return tl.where(exists, tl.where(kept, index.to(tl.int32), experts - 1), experts), kept


@kernel
def sort_by_expert(
    pid: Scalar,
    tokens: Pointer,
    places: Pointer,
    ends: Pointer,
    experts: Scalar,
    indices: Matrices,
    names: Tuple,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one expert, and reads every index twice, mostly from the L2 cache: to count the pairs of earlier
    experts, and then to number its own."""
    expert = program_id(pid, WIDE)
    lanes, count = tl.arange(0, BLOCK).to(expert.dtype), indices.shape.rows * TOP_K
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        groups, _kept = groups_of(indices, first + lanes, experts, TOP_K, names)
        earlier += (groups < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, count, BLOCK):
        pairs = first + lanes
        groups, kept = groups_of(indices, pairs, experts, TOP_K, names)
        own = groups == expert
        rows = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens + rows, tl.where(kept, pairs // TOP_K, indices.shape.rows).to(tl.int32), own)
        tl.store(places + pairs, tl.where(kept, rows, -1 - rows), own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends + expert, end)


def sort(plan: Builder, result: Grouping, indices: Tensor, expert_map: Tensor | None = None) -> None:
    """`indices` is (tokens, top k). With a contiguous map from those to experts, `ends` has one more group, for the
    dropped pairs alone."""
    plan.launch(
        sort_by_expert,
        result.ends.numel,
        *result,
        result.ends.numel,
        operand(indices.unsqueeze(0), small=True),
        (expert_map, expert_map.numel) if expert_map else (),
        warps=WARPS,
        TOP_K=indices.shape[1],
        BLOCK=plan.device.block(WARPS, PER_THREAD),
        WIDE=needs_wide(indices),
    )
