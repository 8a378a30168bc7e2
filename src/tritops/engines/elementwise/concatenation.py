"""Concatenates a few contiguous tensors whose rows are not whole vectors, in the order of the result's memory.

Copying each part by itself would write the memory sectors that parts share twice, and far apart in time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.runtime.planning.builder import Builder, pointer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4
PER_THREAD = 8


class Part(NamedTuple):
    """An input, as a matrix that fills `width` of the result's columns from `start` on."""

    data: Pointer
    start: Scalar
    width: Scalar


@triton.jit
def _join_block(result: Pointer, parts: Tuple, row_length: Tuple, index: Tile, mask: Mask) -> None:
    """Each element is loaded from the last part that starts at or before its column."""
    column, row = unravel_by(index, row_length)
    for k in tl.static_range(len(parts)):
        in_part = parts[k].data + (row * parts[k].width + column - parts[k].start)
        if k == 0:
            address = in_part
        else:
            address = tl.where(column >= parts[k].start, in_part, address)
    tl.store(result + index, tl.load(address, mask), mask)


@kernel
def join(pid: Scalar, result: Pointer, parts: Tuple, numel: Scalar, row_length: Tuple, BLOCK: tl.constexpr) -> None:
    """A program writes one block of the result, and reads each of its elements once. Only the last block is masked.

    The result is seen as a matrix whose rows span the concatenated dimension. `row_length` holds one `Divisor`.
    """
    index = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
    if (program_id(pid) + 1) * BLOCK <= numel:
        _join_block(result, parts, row_length, index, None)
    else:
        _join_block(result, parts, row_length, index, index < numel)


def suits(plan: Builder, result: Tensor, parts: Sequence[Tensor], dim: int) -> bool:
    """Whether to use `apply`. Its kernel chooses among pointers, so the compiler must allow computed addresses."""
    alike = all(x.dtype is result.dtype and x.is_contiguous() for x in (result, *parts))
    if not (alike and plan.device.pointer_tables) or result.numel <= SMALL or needs_wide(result):
        return False
    return any(math.prod(part.shape[dim:]) * part.dtype.itemsize % VECTOR_BYTES for part in parts)


def apply(plan: Builder, result: Tensor, parts: Sequence[Tensor], dim: int) -> None:
    widths = [math.prod(part.shape[dim:]) for part in parts]
    *starts, row_length = 0, *itertools.accumulate(widths)
    block = plan.device.block(WARPS, PER_THREAD)
    matrices = [Part(pointer(part, 1), start, width) for part, start, width in zip(parts, starts, widths)]
    arguments = result, matrices, result.numel, divisors([row_length], plain=False)
    plan.launch(join, ceil_div(result.numel, block), *arguments, warps=WARPS, BLOCK=block)
