"""Whether each element is among some others: by trying a few in turn, or by a binary search of many."""

from __future__ import annotations

import torch
import triton.language as tl

from tritops.engines.indexing.compaction import hinted
from tritops.engines.language import TYPES, Pointer, Scalar, convert, kernel, program_id, widen
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.engines.sort import sorting
from tritops.runtime.planning.builder import Builder, integer, pointer
from tritops.runtime.planning.specs import Tensor

MAX_TRIED = 64  # Up to here trying them all costs less than a sort's launch and a search's scattered loads.
PER_THREAD = 8


@kernel
def find(
    pid: Scalar,
    result: Pointer,
    elements: Pointer,
    members: Pointer,
    numel: Scalar,
    count: Scalar,
    invert: Scalar,
    COMMON: tl.constexpr,
    SORTED: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    position = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    x = widen(convert(tl.load(elements + position, position < numel, other=0), COMMON))
    if SORTED:
        low, left = tl.zeros((BLOCK,), tl.int32), count
        while left > 1:  # The last member that is at most `x` lies among the `left` from `low` on.
            middle = low + left // 2
            low = tl.where(widen(convert(tl.load(members + middle), COMMON)) <= x, middle, low)
            left -= left // 2
        found = widen(convert(tl.load(members + low), COMMON)) == x
    else:
        found = tl.zeros((BLOCK,), tl.int1)
        for index in range(count):
            found |= widen(convert(tl.load(members + index), COMMON)) == x
    tl.store(result + position, found != (invert != 0), position < numel)


def apply(plan: Builder, result: Tensor, elements: Tensor, members: Tensor, common: torch.dtype, invert: bool) -> None:
    """All are contiguous. Values are compared as `common`, a cast to which keeps them in order."""
    count, block = members.numel, plan.device.block(4, PER_THREAD)
    if count > MAX_TRIED:
        unsorted, members = members.view((count,)), plan.empty((count,), members.dtype)
        sorting.sort(plan, members, None, unsorted, 0)
    plan.launch(
        find,
        ceil_div(result.numel, block),
        hinted(result),
        hinted(elements),
        pointer(members, 1),
        integer(result.numel, 1 if result.numel <= SMALL else PER_THREAD),
        count,
        int(invert),
        COMMON=TYPES[common],
        SORTED=count > MAX_TRIED,
        BLOCK=block,
        WIDE=needs_wide(result),
    )
