"""A stable counting sort of token-expert pairs that pads each expert's run to whole blocks, in one launch."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.gemm.grouping import WARPS, groups_of
from tritops.engines.gemm.matmul import Matrices, operand
from tritops.engines.language import Pointer, Scalar, kernel, program_id
from tritops.engines.layout import needs_wide, power_of_two
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

PER_THREAD = 4  # With twice as many, the histogram spills on AMD.
MAX_EXPERTS = 4096  # Their counts are kept in registers.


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
    pairs: Pointer,
    block_experts: Pointer,
    used: Pointer,
    expert_map: Pointer,
    capacity: Scalar,
    blocks: Scalar,
    experts: Scalar,
    height: Scalar,
    indices: Matrices,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one expert and a share of the unused tail. It reads every index twice, mostly from the L2 cache:
    to count each expert's pairs, and then to number its own."""
    expert = program_id(pid)
    lanes, count = tl.arange(0, BLOCK).to(tl.int64 if WIDE else tl.int32), indices.shape.rows * TOP_K
    every = tl.arange(0, EXPERTS)
    counts, strays = tl.zeros((EXPERTS,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        groups, kept = groups_of(indices, first + lanes, experts, TOP_K, ())
        kept &= groups < experts
        counts += tl.histogram(tl.where(kept, groups, 0), EXPERTS)
        strays += tl.where(kept, 0, 1)
    padded = tl.cdiv(counts - tl.where(every == 0, tl.sum(strays), 0), height) * height
    start, total = tl.sum(tl.where(every < expert, padded, 0)), tl.sum(padded)
    end = start
    for first in range(0, count, BLOCK):
        groups, kept = groups_of(indices, first + lanes, experts, TOP_K, ())
        own = kept & (groups == expert)
        tl.store(pairs + end + tl.cumsum(own.to(tl.int32), 0) - 1, (first + lanes).to(tl.int32), own)
        end += tl.sum(own.to(tl.int32))
    if expert_map is None:
        name = expert
    else:
        name = tl.load(expert_map + expert).to(tl.int32)
    _fill(pairs, end, tl.cdiv(end, height) * height, BLOCK, count, BLOCK)
    _fill(block_experts, start // height, tl.cdiv(end, height), BLOCK, name, BLOCK)
    _fill(pairs, total + expert * BLOCK, capacity, experts * BLOCK, count, BLOCK)
    _fill(block_experts, total // height + expert * BLOCK, blocks, experts * BLOCK, -1, BLOCK)
    tl.store(used, total, expert == 0)


def sort(plan: Builder, result: Blocks, indices: Tensor, experts: int, height: int, expert_map: Tensor | None) -> None:
    """`indices` is (tokens, top k), and a block has `height` pairs. The contiguous map renames the blocks' experts."""
    require(power_of_two(experts) <= min(MAX_EXPERTS, plan.device.max_block), "too many experts")
    require(result.pairs.numel < 1 << 30, "too many tokens")
    is_short = indices.numel <= plan.device.block(4, 2)
    warps, per_thread = (4, 2) if is_short else (WARPS, PER_THREAD)
    plan.launch(
        sort_into_blocks,
        experts,
        *result,
        expert_map,
        result.pairs.numel,
        result.experts.numel,
        experts,
        height,
        operand(indices.unsqueeze(0), small=True),
        warps=warps,
        TOP_K=indices.shape[1],
        EXPERTS=max(power_of_two(experts), plan.device.lanes),
        BLOCK=plan.device.block(warps, per_thread),
        WIDE=needs_wide(indices),
    )
