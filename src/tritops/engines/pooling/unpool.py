"""Writes pooled values where their indices point, into planes that are otherwise zero."""

from __future__ import annotations

import triton.language as tl

from tritops.engines.indexing.gather import checked
from tritops.engines.language import Pointer, Scalar, kernel, program_id
from tritops.engines.layout import SMALL, ceil_div, needs_wide
from tritops.runtime.planning.builder import Builder, integer
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 8
PER_THREAD = 4
ZERO_VECTORS = 4  # If a thread zeroed only PER_THREAD elements, Triton would lay the loads out like those stores.
SLAB_PER_THREAD = 16  # Elements zeroed before the barrier: all programs' slabs must still be in the L2 cache after it.
MAX_PLANE_BYTES = 1 << 17  # Larger planes leave the cache before they are written.
SMALL_PLANE = 1 << 13  # Elements. One program writes this many in the time of a launch.


@kernel
def unpool(
    pid: Scalar,
    result: Pointer,
    pooled: Pointer,
    indices: Pointer,
    planes: Scalar,
    planes_per_program: Scalar,
    area: Scalar,
    pooled_area: Scalar,
    ADDS: tl.constexpr,
    ZERO_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program zeroes a few whole planes, and writes their values while they are in the cache. It reads each once."""
    first = program_id(pid, WIDE) * planes_per_program
    count = tl.minimum(planes_per_program, planes - first)
    result, pooled, indices = result + first * area, pooled + first * pooled_area, indices + first * pooled_area
    for done in range(0, count * area, ZERO_BLOCK):
        offset = done + tl.arange(0, ZERO_BLOCK)
        tl.store(result + offset, 0, offset < count * area)
    tl.debug_barrier()
    for done in range(0, count * pooled_area, BLOCK):
        offset = done + tl.arange(0, BLOCK)
        mask = offset < count * pooled_area
        index, x = tl.load(indices + offset, mask, other=0), tl.load(pooled + offset, mask)
        target, mask = result + offset // pooled_area * area + index, checked(index, area, mask)
        if ADDS:
            tl.atomic_add(target, x, mask, sem="relaxed")
        else:
            tl.store(target, x, mask)


def suits(plan: Builder, result: Tensor, planes: int) -> bool:
    """Whether a program can take whole planes and still leave no core idle for long."""
    area = result.numel // planes
    fills_cores = planes >= plan.device.cores or area <= SMALL_PLANE
    return result.is_contiguous() and fills_cores and area * result.dtype.itemsize <= MAX_PLANE_BYTES


def apply(plan: Builder, result: Tensor, pooled: Tensor, indices: Tensor, planes: int, adds: bool) -> None:
    """All are contiguous. With `adds`, values that have the same index add up, and are of 32 bits or more."""
    device, area, vector = plan.device, result.numel // planes, VECTOR_BYTES // result.dtype.itemsize
    per_program = greatest(least(device.block(WARPS, SLAB_PER_THREAD) // area, planes // device.cores), 1)
    plan.launch(
        unpool,
        ceil_div(planes, per_program),
        result,
        pooled,
        indices,
        planes,
        per_program,
        integer(area, vector if result.numel > SMALL else 1),
        pooled.numel // planes,
        warps=WARPS,
        ADDS=adds,
        ZERO_BLOCK=device.block(WARPS, ZERO_VECTORS * vector),
        BLOCK=device.block(WARPS, PER_THREAD),
        WIDE=needs_wide(result, pooled),
    )
