"""Ops that number the selected elements of a tensor, or the runs in one."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import compaction
from tritops.engines.indexing.compaction import (
    BoundedOperands,
    SpreadOperands,
    UniqueOperands,
    ValueOperands,
    is_nonzero,
    starts_run,
)
from tritops.engines.indexing.gather import INDEX_DTYPES
from tritops.engines.layout import broadcast
from tritops.engines.reduction import combiners, reduce, scan
from tritops.engines.sort import search
from tritops.ops.indexing.selecting import MAX_DIMS, MIN_ELEMENTS, Planned, finish_unique
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, number, pointer
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op, step

CACHED_ELEMENTS = 1 << 22  # PyTorch reads once and we read twice, the second time from the L2 cache up to here.


@op("masked_scatter_")
def masked_scatter_(plan: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(mask.dtype is torch.bool and source.dtype is x.dtype and broadcast([x, mask]) == x.shape)
    require(x.numel and source.numel, "empty")
    pointwise.check_overlap(x, [])
    mask = pointwise.contiguous(plan, mask.view(x.shape, mask.broadcast_strides(x.shape)))
    dense, source = pointwise.contiguous(plan, x), pointwise.contiguous(plan, source)
    operands = SpreadOperands(pointer(dense, 1), pointer(source, 1), source.numel)
    ends = compaction.count(plan, is_nonzero, mask)
    compaction.write(plan, is_nonzero, mask, ends, compaction.spread_values, operands)
    return x if dense is x else pointwise.copy(plan, x, dense)


@op("nonzero_static")
def nonzero_static(plan: Builder, x: Tensor, size: int, fill_value: int) -> Tensor:
    require(size >= 0 and x.ndim <= MAX_DIMS)
    require(x.numel, "empty")
    result = plan.output((size, x.ndim), torch.int64, None if plan.device.is_cpu else (1, size))
    if not result.numel:
        return result
    plan.slower_if(max(x.numel, result.numel) > CACHED_ELEMENTS, "many elements")
    pointwise.apply(
        plan, pointwise.typed(pointwise.identity, 1, torch.int64), [result], [number(fill_value, torch.int64)]
    )
    x, operands = (
        pointwise.contiguous(plan, x),
        BoundedOperands(pointer(result, 1), size, result.strides, x.shape[:0:-1]),
    )
    ends = compaction.count(plan, is_nonzero, x)
    compaction.write(plan, is_nonzero, x, ends, compaction.write_first_coordinates, operands)
    return result


@op("unique_consecutive", continuation=finish_unique)
def unique_consecutive(
    plan: Builder, x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> list[Tensor]:
    require(dim is None or (dim == 0 and x.ndim == 1), "runs of slices")
    require(x.numel, "empty")
    require(x.numel < INT32_LIMIT, "too many positions")
    plan.slower_if(x.numel < MIN_ELEMENTS, "few elements")
    flat, values = pointwise.contiguous(plan, x).view((x.numel,)), plan.empty((x.numel,), x.dtype)
    inverse = plan.empty(x.shape if return_inverse else (0,), torch.int64)
    counts = plan.empty(flat.shape if return_counts else (0,), torch.int64)
    starts, ends = (
        plan.empty(flat.shape, torch.int32) if return_counts else None,
        compaction.count(plan, starts_run, flat),
    )
    elements = ValueOperands(values, compaction.hinted_pointer(flat))
    operands = UniqueOperands(elements, starts, inverse if return_inverse else None, order=None)
    compaction.write(plan, starts_run, flat, ends, compaction.write_unique, operands)
    if starts:
        compaction.measure_runs(plan, counts, starts, ends)
    return [values, inverse, counts, ends]


@step("numbered_runs(Tensor(a!) result, Tensor ends, Tensor shortest) -> ()")
def numbered_runs(plan: Builder, result: Tensor, ends: Tensor, shortest: Tensor) -> None:
    search.number_runs(plan, result, ends, shortest)


def _finish_repeats(steps: Steps, planned: Planned, repeats: torch.Tensor, size: int | None) -> torch.Tensor:
    """With a size, nothing waits for the device, and the kernel checks the repeats."""
    ends, shortest, summary = planned
    if not size:
        total, least = summary.tolist()
        require(least >= 0 and size in (None, total))
        size = total
    result = steps.output((size,), repeats.dtype)
    steps.run(numbered_runs, result, ends, shortest)
    return result


@op("repeat_interleave.Tensor", continuation=_finish_repeats)
def repeat_interleave(plan: Builder, repeats: Tensor, size: int | None) -> list[Tensor]:
    """The running sums of the repeats, the least repeat, and a view of the last sum and that repeat together."""
    require(repeats.dtype in INDEX_DTYPES and repeats.ndim == 1 and (size is None or size >= 0))
    require(repeats.numel, "empty")
    count = repeats.numel
    words = plan.empty((count + 1,), torch.int64)
    ends, shortest = words.narrow(0, 0, count), words.narrow(0, count, 1)
    scan.apply(plan, combiners.SUM, [ends], repeats, 0, torch.int64)
    reduce.apply(plan, reduce.Reduction(combiners.MINIMUM, repeats.dtype), [shortest], [repeats], [0])
    return [plan.detach(view) for view in (ends, shortest, words.narrow(0, count - 1, 2))]
