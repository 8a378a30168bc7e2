"""Counts or weighs the elements that fall in each bin, with atomics.

Atomics on one address wait for each other. So where the bins are few there are several copies, which are then added up.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing.compaction import hinted_pointer
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, divide, kernel, program_id
from tritops.engines.layout import ceil_div, needs_wide
from tritops.engines.reduction import combiners, reduce
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import Tensor

WARPS = 4
PER_THREAD = 8
COUNTERS = 1 << 20  # In all copies together, which so stay in the L2 cache.
ELEMENTS_PER_COUNTER = 8  # With fewer, clearing and adding up the copies would cost as much as the counting.


class Range(NamedTuple):
    """What the bins divide equally. The last bin includes `high`."""

    low: Scalar
    high: Scalar


@triton.jit
def _bin_in_range(x: Tile, mask: Mask, bins: Scalar, edges: Range) -> Tuple:
    """This rounds as PyTorch does, which decides the bin of an element on an edge."""
    x = x.to(edges.low.dtype)
    scaled, span = (x - edges.low) * bins.to(x.dtype), tl.full(x.shape, edges.high - edges.low, x.dtype)
    found = divide(scaled, span) if x.dtype.is_floating() else scaled // span
    return tl.minimum(found.to(tl.int32), bins - 1), mask & (x >= edges.low) & (x <= edges.high)


@kernel
def histogram(
    pid: Scalar,
    totals: Pointer,
    elements: Pointer,
    weights: Pointer,
    numel: Scalar,
    bins: Scalar,
    copies: Scalar,
    edges: Range,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program reads one block once, and adds it to one copy. With no `edges`, an element is the number of its bin."""
    block = program_id(pid, WIDE)
    position = block * BLOCK + tl.arange(0, BLOCK)
    found, mask = tl.load(elements + position, position < numel, other=0), position < numel
    if edges is not None:
        found, mask = _bin_in_range(found, mask, bins, edges)
    found = found.to(tl.int32)
    weight = 1 if weights is None else tl.load(weights + position, mask).to(totals.dtype.element_ty)
    tl.atomic_add(totals + block % copies * bins + found, weight, mask & (found >= 0) & (found < bins), sem="relaxed")


def apply(
    plan: Builder, result: Tensor, elements: Tensor, weights: Tensor | None = None, edges: Range | None = None
) -> None:
    """All are contiguous. Weights are added in the result's dtype, which must then be fp32 or fp64."""
    bins, numel, block = result.numel, elements.numel, plan.device.block(WARPS, PER_THREAD)
    require(bins < INT32_LIMIT, "too many bins")
    programs, counter = ceil_div(numel, block), torch.int32 if numel < INT32_LIMIT else torch.int64
    copies = greatest(least(programs, least(COUNTERS, numel // ELEMENTS_PER_COUNTER) // bins), 1)
    dtype = result.dtype if weights or (copies == 1 and result.dtype is torch.int64) else counter
    directly = copies == 1 and dtype is result.dtype
    totals = pointwise.fill(plan, result if directly else plan.empty((copies, bins), dtype), 0)
    arguments = totals, hinted_pointer(elements), weights and hinted_pointer(weights), numel, bins, copies, edges
    plan.launch(histogram, programs, *arguments, warps=WARPS, BLOCK=block, WIDE=needs_wide(elements))
    if not directly:
        reduce.apply(plan, reduce.Reduction(combiners.SUM, dtype), [result.unsqueeze(0)], [totals], [0])
