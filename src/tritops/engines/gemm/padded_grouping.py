"""A stable counting sort of token-expert pairs that pads each expert's run to whole blocks."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.gemm import counting
from tritops.engines.language import Pointer, Scalar, kernel, program_id
from tritops.engines.layout import needs_wide
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import Tensor


class Blocks(NamedTuple):
    """Contiguous int32. A pair whose index names no expert is left out."""

    pairs: Tensor  # Each pair's position among the flattened indices. Padding is the number of pairs.
    experts: Tensor  # Of each block, and -1 for those that are not used.
    used: Tensor  # One number: the length of the blocks that are used.


@triton.jit
def _fill(target: Pointer, start: Scalar, end: Scalar, step: Scalar, value: Scalar, BLOCK: tl.constexpr) -> None:
    for first in range(start, end, step):
        position = first + tl.arange(0, BLOCK)
        tl.store(target + position, value, position < end)


@kernel
def sort_into_blocks(
    pid: Scalar,
    ordered: Pointer,
    block_experts: Pointer,
    used: Pointer,
    expert_map: Pointer,
    capacity: Scalar,
    blocks: Scalar,
    height: Scalar,
    programs: Scalar,
    pairs: counting.Pairs,
    block: counting.Block,
    WIDE: tl.constexpr,
) -> None:
    """A program reads every span's counts. It sorts one span if there is one left, a tile at a time, and pads a share
    of the experts and of the unused tail."""
    BLOCK: tl.constexpr = 1 << block.BITS
    program, span, count = program_id(pid), program_id(pid, WIDE), pairs.indices.shape.rows * block.TOP_K
    earlier, counts = counting.totals(pairs, span, block)
    padded = tl.cdiv(counts, height) * height
    starts, total = tl.cumsum(padded, 0) - padded, tl.sum(padded)
    if span < pairs.spans:
        free = starts + earlier
        for turn in range(pairs.span_tiles):
            numbers, rows, exists, free = counting.place(pairs, span * pairs.span_tiles + turn, free, block)
            tl.store(ordered + rows, numbers.to(tl.int32), exists)
    for expert in range(program, pairs.groups, programs):
        own = tl.arange(0, block.GROUPS) == expert
        start, end = tl.sum(tl.where(own, starts, 0)), tl.sum(tl.where(own, starts + counts, 0))
        if expert_map is None:
            name = expert
        else:
            name = tl.load(expert_map + expert).to(tl.int32)
        _fill(ordered, end, tl.cdiv(end, height) * height, BLOCK, count, BLOCK)
        _fill(block_experts, start // height, tl.cdiv(end, height), BLOCK, name, BLOCK)
    _fill(ordered, total + program * BLOCK, capacity, programs * BLOCK, count, BLOCK)
    _fill(block_experts, total // height + program * BLOCK, blocks, programs * BLOCK, -1, BLOCK)
    tl.store(used, total, program == 0)


def sort(plan: Builder, result: Blocks, indices: Tensor, experts: int, height: int, expert_map: Tensor | None) -> None:
    """`indices` is (tokens, top k), and a block has `height` pairs. The contiguous map renames the blocks' experts."""
    require(result.pairs.numel < 1 << 30, "too many tokens")
    pairs, block, warps = counting.count(plan, indices, experts, keeps_dropped=False)
    programs = greatest(pairs.spans, least(experts, plan.device.cores))
    sizes = result.pairs.numel, result.experts.numel, height, programs
    plan.launch(
        sort_into_blocks, programs, *result, expert_map, *sizes, pairs, block, warps=warps, WIDE=needs_wide(indices)
    )
