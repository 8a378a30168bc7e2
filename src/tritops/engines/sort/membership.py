"""Whether each element is among some others: by a linear search of a few, or by a binary search of many."""

from __future__ import annotations

import torch
import triton.language as tl

from tritops.engines.indexing.compaction import hinted_pointer
from tritops.engines.language import TYPES, Pointer, Scalar, convert, kernel, program_id, widen
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.engines.sort import sorting
from tritops.runtime.planning.builder import Builder, integer, pointer
from tritops.runtime.planning.specs import Tensor

MAX_LINEAR_SEARCH = 64  # Up to here a linear search costs less than a sort's launch and scattered loads.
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
    """A program reads one block of the elements once, and searches the `count` members for all of them together."""
    position = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    x = widen(convert(tl.load(elements + position, position < numel, other=0), COMMON))
    if SORTED:
        low, remaining = tl.zeros((BLOCK,), tl.int32), count
        while remaining > 1:  # The last member that is at most `x` is one of the `remaining` from `low` on.
            middle = low + remaining // 2
            low = tl.where(widen(convert(tl.load(members + middle), COMMON)) <= x, middle, low)
            remaining -= remaining // 2
        found = widen(convert(tl.load(members + low), COMMON)) == x
    else:
        found = tl.zeros((BLOCK,), tl.int1)
        for index in range(count):
            found |= widen(convert(tl.load(members + index), COMMON)) == x
    tl.store(result + position, found != (invert != 0), position < numel)


def apply(plan: Builder, result: Tensor, elements: Tensor, members: Tensor, common: torch.dtype, invert: bool) -> None:
    """All are contiguous. Values are compared as `common`, a cast to which keeps them in order."""
    count, block = members.numel, plan.device.block(4, PER_THREAD)
    if count > MAX_LINEAR_SEARCH:
        unsorted, members = members.view((count,)), plan.empty((count,), members.dtype)
        sorting.sort(plan, members, None, unsorted, 0)
    plan.launch(
        find,
        ceil_div(result.numel, block),
        hinted_pointer(result),
        hinted_pointer(elements),
        pointer(members, 1),
        integer(result.numel, 1 if result.numel <= SMALL else PER_THREAD),
        count,
        int(invert),
        COMMON=TYPES[common],
        SORTED=count > MAX_LINEAR_SEARCH,
        BLOCK=block,
        WIDE=needs_wide(result),
    )
