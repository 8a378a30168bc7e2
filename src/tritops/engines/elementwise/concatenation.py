"""Joins a few contiguous tensors whose pieces end off the vector grid, in the order of the result's memory.

Copying each part by itself would write the sectors that they share twice, and far apart in time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.runtime.planning.builder import Builder, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4


@triton.jit
def _join_block(result: Pointer, parts: Tuple, by_width: Tuple, index: Tile, mask: Mask) -> None:
    column, row = unravel_by(index, by_width)
    for k in tl.static_range(len(parts)):
        base, start, width = parts[k]
        in_part = base + (row * width + column - start)
        if k == 0:
            at = in_part
        else:
            at = tl.where(column >= start, in_part, at)
    tl.store(result + index, tl.load(at, mask), mask)


@kernel
def join(pid: Scalar, result: Pointer, parts: Tuple, numel: Scalar, by_width: Tuple, BLOCK: tl.constexpr) -> None:
    """The result is a matrix, and each part has some of its columns. Only the last block needs a mask."""
    index = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
    if (program_id(pid) + 1) * BLOCK <= numel:
        _join_block(result, parts, by_width, index, None)
    else:
        _join_block(result, parts, by_width, index, index < numel)


def suits(plan: Builder, result: Tensor, parts: Sequence[Tensor], dim: int) -> bool:
    """The kernel chooses among pointers, which takes a compiler that allows computed addresses."""
    alike = all(x.dtype is result.dtype and x.is_contiguous() for x in (result, *parts))
    if not (alike and plan.device.pointer_tables) or result.numel <= SMALL or needs_wide(result):
        return False
    return any(math.prod(part.shape[dim:]) * part.dtype.itemsize % VECTOR_BYTES for part in parts)


def apply(plan: Builder, result: Tensor, parts: Sequence[Tensor], dim: int) -> None:
    widths = [math.prod(part.shape[dim:]) for part in parts]
    *starts, total = 0, *itertools.accumulate(widths)
    block = plan.device.block(WARPS, 8)
    pieces = [(pointer(part, 1), start, width) for part, start, width in zip(parts, starts, widths)]
    arguments = result, pieces, result.numel, divisors([total], plain=False)
    plan.launch(join, ceil_div(result.numel, block), *arguments, warps=WARPS, BLOCK=block)
