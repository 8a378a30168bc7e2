"""Ops that keep some of their input, so that the data decides the result's size. Each waits for the device once."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import compaction
from tritops.engines.indexing.compaction import (
    CoordinateOperands,
    UniqueOperands,
    ValueOperands,
    is_nonzero,
    starts_run,
)
from tritops.engines.layout import broadcast
from tritops.engines.sort import sorting
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps, start_of
from tritops.runtime.planning.builder import Builder, pointer
from tritops.runtime.planning.specs import Shape, Tensor
from tritops.runtime.registry import op, step

Planned = list[torch.Tensor]  # What an op's planner returned, as its continuation gets it.
MAX_DIMS = 16  # Past this, some of PyTorch's kernels raise.
MIN_ELEMENTS = 1 << 24  # Below this, the time that Python takes between the plans is most of the call's.


def _expand_contiguous(plan: Builder, x: Tensor, shape: Shape) -> Tensor:
    dense = pointwise.contiguous(plan, x) if x.shape == shape else pointwise.copy(plan, plan.empty(shape, x.dtype), x)
    require(dense.numel, "empty")
    plan.slower_if(dense.numel < MIN_ELEMENTS, "few elements")
    return dense


def _total(ends: torch.Tensor) -> int:
    """The number of selected elements. Reading it waits for the device."""
    return int(ends[-1].item())


@step("coordinates(Tensor(a!) result, Tensor x, Tensor ends) -> ()")
def coordinates(plan: Builder, result: Tensor, x: Tensor, ends: Tensor) -> None:
    operands = CoordinateOperands(pointer(result, 1), compaction.total(ends), x.shape[:0:-1])
    compaction.write(plan, is_nonzero, x, ends, compaction.write_coordinates, operands)


def _finish_nonzero(steps: Steps, planned: Planned, x: torch.Tensor) -> torch.Tensor:
    dense, ends = planned
    count = _total(ends)
    result = steps.output((count, x.ndim), torch.int64, (1, max(count, 1)))
    if result.numel():
        steps.run(coordinates, start_of(result), dense, ends)
    return result


@op("nonzero", continuation=_finish_nonzero)
def nonzero(plan: Builder, x: Tensor) -> list[Tensor]:
    require(x.ndim <= MAX_DIMS)
    plan.needs(torch.int64)
    x = _expand_contiguous(plan, x, x.shape)
    return [x, compaction.count(plan, is_nonzero, x)]


@step("selected(Tensor(a!) result, Tensor x, Tensor mask, Tensor ends) -> ()")
def selected(plan: Builder, result: Tensor, x: Tensor, mask: Tensor, ends: Tensor) -> None:
    operands = ValueOperands(pointer(result, 1), compaction.hinted_pointer(x))
    compaction.write(plan, is_nonzero, mask, ends, compaction.write_values, operands)


def _finish_masked_select(steps: Steps, planned: Planned, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    dense, dense_mask, ends = planned
    result = steps.output((_total(ends),), x.dtype)
    if result.numel():
        steps.run(selected, start_of(result), dense, dense_mask, ends)
    return result


@op("masked_select", continuation=_finish_masked_select)
def masked_select(plan: Builder, x: Tensor, mask: Tensor) -> list[Tensor]:
    require(mask.dtype is torch.bool)
    plan.needs(x.dtype)
    shape = broadcast([x, mask])
    x, mask = _expand_contiguous(plan, x, shape), _expand_contiguous(plan, mask, shape)
    return [x, mask, compaction.count(plan, is_nonzero, mask)]


def finish_unique(steps: Steps, planned: Planned, *arguments: object) -> tuple[torch.Tensor, ...]:
    """As on CUDA, the results keep storage for every element. `_unique` lacks the last argument and the counts."""
    require(not steps.outs, "out= is not supported")
    values, inverse, counts, ends = planned
    count = _total(ends)
    return (values.resize_(count), inverse, counts.resize_(min(count, len(counts))))[: len(arguments) - 1]


@op("_unique", "_unique2", continuation=finish_unique)
def unique(
    plan: Builder, x: Tensor, is_sorted: bool, return_inverse: bool, return_counts: bool = False
) -> list[Tensor]:
    require(x.dtype is not torch.bool or plan.device.is_cpu, "bools need no sort")
    require(x.numel, "empty")
    flat = pointwise.contiguous(plan, x).view((x.numel,))
    sorted_x, values = plan.empty(flat.shape, x.dtype), plan.empty(flat.shape, x.dtype)
    inverse = plan.empty(x.shape if return_inverse else (0,), torch.int64)
    counts = plan.empty(flat.shape if return_counts else (0,), torch.int64)
    order = plan.empty(flat.shape, torch.int32) if return_inverse else None
    starts = plan.empty(flat.shape, torch.int32) if return_counts else None
    sorting.sort(plan, sorted_x, order, flat, 0)
    ends = compaction.count(plan, starts_run, sorted_x)
    operands = UniqueOperands(ValueOperands(values, sorted_x), starts, inverse if return_inverse else None, order)
    compaction.write(plan, starts_run, sorted_x, ends, compaction.write_unique, operands)
    if starts:
        compaction.measure_runs(plan, counts, starts, ends)
    return [values, inverse, counts, ends]
