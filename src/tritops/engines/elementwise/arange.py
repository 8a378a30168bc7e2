"""Fills a vector with evenly spaced numbers."""

from __future__ import annotations

import triton.language as tl

from tritops.engines.language import Pointer, Scalar, kernel, program_id, store
from tritops.engines.layout import ceil_div, needs_wide
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Builder, integer, number
from tritops.runtime.planning.specs import Tensor

WARPS = 4
PER_THREAD = 8


@kernel
def arange(
    pid: Scalar, result: Pointer, start: Scalar, step: Scalar, numel: Scalar, BLOCK: tl.constexpr, WIDE: tl.constexpr
) -> None:
    """A program writes one block, and reads nothing."""
    index = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    store(result + index, start + step * index.to(step.dtype), index < numel)


def apply(plan: Builder, result: Tensor, start: float, step: float) -> Tensor:
    [numel], block, dtype = result.shape, plan.device.block(WARPS, PER_THREAD), opmath(result.dtype)
    arguments = result, number(start, dtype), number(step, dtype), integer(numel, PER_THREAD)
    plan.launch(arange, ceil_div(numel, block), *arguments, warps=WARPS, BLOCK=block, WIDE=needs_wide(result))
    return result
