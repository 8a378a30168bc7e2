"""The steps of a stable counting sort of token-expert pairs, whose work is linear in their number.

The pairs are cut into spans, at most one for each core. One launch counts each span's groups. A program of the next
adds up those counts to find where its span's pairs go. Pairs that fit in one tile need no first launch.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.matmul import Matrices, operand
from tritops.engines.language import Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import ceil_div, needs_wide, power_of_two
from tritops.engines.sort import bitonic
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, constant_fields
from tritops.runtime.planning.sizes import greatest
from tritops.runtime.planning.specs import Tensor

WARPS, PER_THREAD = 8, 2  # A tile four times as large takes three times as long to sort.
SHORT = 4, 2  # The same for a decoding step's pairs, which a smaller tile sorts in fewer steps.
MAX_GROUPS = 4096  # Their counts are kept in registers.


class Block(NamedTuple):
    TOP_K: tl.constexpr
    GROUPS: tl.constexpr
    SPANS: tl.constexpr  # Those whose counts are read at a time.
    BITS: tl.constexpr  # A tile has 2^BITS pairs, and a thread 2^THREAD_BITS.
    THREAD_BITS: tl.constexpr
    KEEPS_DROPPED: tl.constexpr  # A pair whose index names no expert joins the last group, or else is left out.


class Pairs(NamedTuple):
    """What is sorted, as a kernel gets it."""

    groups: Scalar
    spans: Scalar
    span_tiles: Scalar
    counts: Tuple  # The address of (spans, GROUPS) counts, or `()` if there is only one tile.
    names: Tuple  # A map's address and length, or `()`. An index is looked up there, and the last group has no expert.
    indices: Matrices


class Counted(NamedTuple):
    """What the launch that places the pairs needs."""

    pairs: Pairs
    block: Argument
    warps: int


@triton.jit
def groups_of(pairs: Pairs, numbers: Tile, block: Block) -> Tuple:
    """Each pair's group, and whether it names an expert. What is left out or past the end gets `pairs.groups`."""
    _, token_stride, slot_stride = pairs.indices.strides
    exists = numbers < pairs.indices.shape.rows * block.TOP_K
    offsets = numbers // block.TOP_K * token_stride + numbers % block.TOP_K * slot_stride
    index = tl.load(pairs.indices.data + offsets, exists, other=-1)
    if len(pairs.names) > 0:
        table, length = pairs.names
        index = tl.load(table + index, (index >= 0) & (index < length), other=-1)
        index = tl.where(index < pairs.groups - 1, index, -1)
    kept = (index >= 0) & (index < pairs.groups)
    others = pairs.groups - exists.to(tl.int32) if block.KEEPS_DROPPED else pairs.groups
    return tl.where(kept, index.to(tl.int32), others), kept


@triton.jit
def _read(pairs: Pairs, tile: Scalar, block: Block) -> Tuple:
    """A tile's groups, and the count of each."""
    groups, _kept = groups_of(pairs, (tile << block.BITS) + tl.arange(0, 1 << block.BITS), block)
    is_out = groups == pairs.groups
    counts = tl.histogram(tl.where(is_out, 0, groups), block.GROUPS)
    return groups, counts - tl.where(tl.arange(0, block.GROUPS) == 0, tl.sum(is_out.to(tl.int32)), 0)


@kernel
def count_groups(pid: Scalar, pairs: Pairs, block: Block, WIDE: tl.constexpr) -> None:
    """A program takes one span, and reads its indices once."""
    span, total = program_id(pid, WIDE), tl.zeros((block.GROUPS,), tl.int32)
    for turn in range(pairs.span_tiles):
        _groups, counts = _read(pairs, span * pairs.span_tiles + turn, block)
        total += counts
    tl.store(pairs.counts[0] + span * block.GROUPS + tl.arange(0, block.GROUPS), total)


@triton.jit
def totals(pairs: Pairs, span: Scalar, block: Block) -> Tuple:
    """Each group's count in the spans before this one, and in all of them."""
    if len(pairs.counts) > 0:
        earlier, total = (
            tl.zeros((block.SPANS, block.GROUPS), tl.int32),
            tl.zeros((block.SPANS, block.GROUPS), tl.int32),
        )
        for first in range(0, pairs.spans, block.SPANS):
            other = first + tl.arange(0, block.SPANS)[:, None]
            addresses = pairs.counts[0] + other * block.GROUPS + tl.arange(0, block.GROUPS)[None, :]
            counts = tl.load(addresses, other < pairs.spans, other=0)
            earlier, total = earlier + tl.where(other < span, counts, 0), total + counts
        earlier, total = tl.sum(earlier, 0), tl.sum(total, 0)
    else:
        _groups, total = _read(pairs, tl.zeros_like(span), block)
        earlier = tl.zeros_like(total)
    return earlier, total


@triton.jit
def place(pairs: Pairs, tile: Scalar, free: Tile, block: Block) -> Tuple:
    """From each group's first free row: a tile's sorted pairs, their rows, which have one, and the next free rows."""
    groups, counts = _read(pairs, tile, block)
    lane = tl.arange(0, 1 << block.BITS)
    keys = bitonic.sort((groups << block.BITS | lane,), block.BITS, block.BITS, block.THREAD_BITS)[0]
    groups, numbers = keys >> block.BITS, (tile << block.BITS) + (keys & ((1 << block.BITS) - 1))
    shifts = free - (tl.cumsum(counts, 0) - counts)
    rows = lane + tl.gather(shifts, tl.minimum(groups, block.GROUPS - 1), 0)
    return numbers, rows, groups < pairs.groups, free + counts


def count(plan: Builder, indices: Tensor, groups: int, keeps_dropped: bool, names: Tensor | None = None) -> Counted:
    """`indices` is (tokens, top k), and `names` a contiguous map from those to groups."""
    device, bins = plan.device, max(int(power_of_two(groups)), plan.device.lanes)
    require(bins <= min(MAX_GROUPS, device.max_block), "too many experts")
    require(indices.numel < 1 << 30, "too many tokens")
    warps, per_thread = SHORT if indices.numel <= device.block(*SHORT) else (WARPS, PER_THREAD)
    size = device.block(warps, per_thread)
    tiles = greatest(ceil_div(indices.numel, size), 1)
    span_tiles = ceil_div(tiles, device.cores)
    spans = ceil_div(tiles, span_tiles)
    counts = (plan.empty((spans, bins), torch.int32),) if tiles > 1 else ()
    source = operand(indices.unsqueeze(0), small=True)
    pairs = Pairs(groups, spans, span_tiles, counts, (names, names.numel) if names else (), source)
    bits = size.bit_length() - 1, per_thread.bit_length() - 1
    at_a_time = max(device.block(warps, 4 * per_thread) // bins, 1)  # They are read in vectors of four.
    block = constant_fields(Block(int(indices.shape[1]), bins, at_a_time, *bits, keeps_dropped))
    if counts:
        plan.launch(count_groups, spans, pairs, block, warps=warps, WIDE=needs_wide(indices))
    return Counted(pairs, block, warps)
