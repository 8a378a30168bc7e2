"""Ops that keep some of their input, so that the data decides the result's size. Each waits for the device once."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import compaction
from tritops.engines.indexing.compaction import is_nonzero, starts_run
from tritops.engines.layout import broadcast
from tritops.engines.sort import sorting
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps, start_of
from tritops.runtime.planning.builder import Builder, pointer
from tritops.runtime.planning.specs import Shape, Tensor
from tritops.runtime.registry import op, step

Found = list[torch.Tensor]
MAX_DIMS = 16  # Past this, some of PyTorch's kernels raise.
MIN_ELEMENTS = 1 << 24  # Below this, the time that Python takes between the plans is most of the call's.


def _laid_out(plan: Builder, x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to `shape`, and contiguous."""
    dense = pointwise.contiguous(plan, x) if x.shape == shape else pointwise.copy(plan, plan.empty(shape, x.dtype), x)
    require(dense.numel, "empty")
    plan.slower_if(dense.numel < MIN_ELEMENTS, "few elements")
    return dense


def _total(ends: torch.Tensor) -> int:
    return int(ends[-1].item())


@step("coordinates(Tensor(a!) result, Tensor x, Tensor ends) -> ()")
def coordinates(plan: Builder, result: Tensor, x: Tensor, ends: Tensor) -> None:
    operands = pointer(result, 1), compaction.total(ends), x.shape[:0:-1]
    compaction.write(plan, is_nonzero, x, ends, compaction.write_coordinates, *operands)


def _list_nonzero(steps: Steps, found: Found, x: torch.Tensor) -> torch.Tensor:
    count = _total(found[-1])
    result = steps.output((count, x.ndim), torch.int64, (1, max(count, 1)))
    if result.numel():
        steps.run(coordinates, start_of(result), *found)
    return result


@op("nonzero", continuation=_list_nonzero)
def nonzero(plan: Builder, x: Tensor) -> list[Tensor]:
    require(x.ndim <= MAX_DIMS)
    plan.needs(torch.int64)
    x = _laid_out(plan, x, x.shape)
    return [x, compaction.count(plan, is_nonzero, x)]


@step("selected(Tensor(a!) result, Tensor x, Tensor mask, Tensor ends) -> ()")
def selected(plan: Builder, result: Tensor, x: Tensor, mask: Tensor, ends: Tensor) -> None:
    compaction.write(plan, is_nonzero, mask, ends, compaction.write_values, pointer(result, 1), compaction.hinted(x))


def _list_selected(steps: Steps, found: Found, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    result = steps.output((_total(found[-1]),), x.dtype)
    if result.numel():
        steps.run(selected, start_of(result), *found)
    return result


@op("masked_select", continuation=_list_selected)
def masked_select(plan: Builder, x: Tensor, mask: Tensor) -> list[Tensor]:
    require(mask.dtype is torch.bool)
    plan.needs(x.dtype)
    shape = broadcast([x, mask])
    x, mask = _laid_out(plan, x, shape), _laid_out(plan, mask, shape)
    return [x, mask, compaction.count(plan, is_nonzero, mask)]


def _trim_unique(steps: Steps, found: Found, *arguments: object) -> tuple[torch.Tensor, ...]:
    """As on CUDA, the results had room for every element, and keep it."""
    require(not steps.outs, "out= is not supported")
    values, inverse, counts, ends = found
    count = _total(ends)
    return (values.resize_(count), inverse, counts.resize_(min(count, len(counts))))[: len(arguments) - 1]


@op("_unique", "_unique2", continuation=_trim_unique)
def unique(plan: Builder, x: Tensor, in_order: bool, with_inverse: bool, with_counts: bool = False) -> list[Tensor]:
    require(x.dtype is not torch.bool or plan.device.is_cpu, "bools need no sort")
    require(x.numel, "empty")
    flat = pointwise.contiguous(plan, x).view((x.numel,))
    ordered, values = plan.empty(flat.shape, x.dtype), plan.empty(flat.shape, x.dtype)
    inverse = plan.empty(x.shape if with_inverse else (0,), torch.int64)
    counts = plan.empty(flat.shape if with_counts else (0,), torch.int64)
    order = plan.empty(flat.shape, torch.int32) if with_inverse else None
    starts = [plan.empty(flat.shape, torch.int32)] if with_counts else []
    sorting.sort(plan, ordered, order, flat, 0)
    ends = compaction.count(plan, starts_run, ordered)
    operands = values, ordered, starts, (inverse, order) if order else ()
    compaction.write(plan, starts_run, ordered, ends, compaction.write_runs, *operands)
    if starts:
        compaction.measure_runs(plan, counts, starts[0], ends)
    return [values, inverse, counts, ends]
