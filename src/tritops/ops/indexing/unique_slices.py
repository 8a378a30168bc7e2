"""The distinct slices of a tensor along a dimension, or its runs of equal ones. Each waits for the device once."""

from __future__ import annotations

import torch
import triton

from tritops.engines.elementwise import arange, pointwise
from tritops.engines.indexing import compaction, gather
from tritops.engines.indexing.compaction import UniqueOperands, ValueOperands, starts_run
from tritops.engines.indexing.gather import Selection
from tritops.engines.language import Tile, Tuple
from tritops.engines.layout import wrap_dim
from tritops.engines.reduction import combiners, reduce, scan
from tritops.engines.sort import sorting
from tritops.ops.indexing.selecting import Planned
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.specs import Tensor, dense_strides
from tritops.runtime.registry import op, step

MAX_KEYS = 32  # Each element of a slice costs a sort.
FEW_KEYS = 2  # Up to here those sorts beat PyTorch's one, which compares whole slices.


def _to_front(dim: int, ndim: int) -> list[int]:
    return [dim, *range(dim), *range(dim + 1, ndim)]


def _select(plan: Builder, x: Tensor, positions: Tensor) -> Tensor:
    result = plan.empty(x.shape, x.dtype)
    gather.read(plan, result, x, Selection.slices(0, positions, x.shape))
    return result


def _lexicographic(plan: Builder, rows: Tensor, order: Tensor) -> Tensor:
    """A stable sort by each column, from the last."""
    require(rows.shape[1] <= MAX_KEYS, "large slices")
    plan.slower_if(rows.shape[1] > FEW_KEYS, "wide slices")
    for column in reversed(rows.permute((1, 0)).unbind()):
        moves = plan.empty(order.shape, order.dtype)
        sorting.sort(plan, None, moves, _select(plan, column, order), 0)
        order = _select(plan, order, moves)
    return order


@triton.jit
def _differs(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    x, y = values
    return (x != y).to(x.dtype)


def _number_runs(plan: Builder, rows: Tensor) -> Tensor:
    count = rows.shape[0]
    runs = pointwise.fill(plan, plan.empty((count,), torch.int32), 0)
    if count > 1:
        reduction = reduce.Reduction(combiners.MAXIMUM, opmath(rows.dtype), term=_differs)
        neighbours = [rows.narrow(0, first, count - 1) for first in (0, 1)]
        reduce.apply(plan, reduction, [runs.narrow(0, 1, count - 1).unsqueeze(1)], neighbours, [1])
        scan.apply(plan, combiners.SUM, [runs], runs, 0, runs.dtype)
    return runs


def _find_runs(
    plan: Builder, x: Tensor, dim: int, sorts: bool, return_inverse: bool, return_counts: bool
) -> list[Tensor]:
    """Where each run's first slice is in `x`, the inverse, the counts and the compaction's `ends`."""
    require(x.ndim and x.numel, "empty")
    slices = pointwise.contiguous(plan, x.permute(_to_front(wrap_dim(dim, x.ndim), x.ndim)))
    require((count := slices.shape[0]) < INT32_LIMIT, "too many positions")
    rows, order = slices.view((count, x.numel // count)), arange.apply(plan, plan.empty((count,), torch.int32), 0, 1)
    if sorts:
        order = _lexicographic(plan, rows, order)
        rows = _select(plan, rows, order)
    # The CPU's kernel returns both, whatever it is asked for.
    inverse, counts = (
        plan.empty((count if asked or plan.device.is_cpu else 0,), torch.int64)
        for asked in (return_inverse, return_counts)
    )
    runs, firsts = _number_runs(plan, rows), plan.empty(order.shape, order.dtype)
    starts, ends = (
        plan.empty(runs.shape, torch.int32) if counts.numel else None,
        compaction.count(plan, starts_run, runs),
    )
    operands = UniqueOperands(ValueOperands(firsts, order), starts, inverse if inverse.numel else None, order)
    compaction.write(plan, starts_run, runs, ends, compaction.write_unique, operands)
    if starts:
        compaction.measure_runs(plan, counts, starts, ends)
    return [firsts, inverse, counts, ends]


@step("slices_at(Tensor x, int dim, Tensor positions, int count) -> Tensor")
def slices_at(plan: Builder, x: Tensor, dim: int, positions: Tensor, count: int) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    result = plan.empty(shape, x.dtype, dense_strides(shape, _to_front(dim, x.ndim) if plan.device.is_cpu else None))
    gather.read(plan, result, x, Selection.slices(dim, positions.narrow(0, 0, count), shape))
    return result


def _finish(steps: Steps, planned: Planned, x: torch.Tensor, dim: int, *options: bool) -> tuple[torch.Tensor, ...]:
    require(not steps.outs, "out= is not supported")
    firsts, inverse, counts, ends = planned
    count = int(ends[-1].item())
    return steps.run(slices_at, x, dim, firsts, count), inverse, counts.resize_(min(count, len(counts)))


@op("unique_dim", continuation=_finish)
def unique_dim(
    plan: Builder, x: Tensor, dim: int, is_sorted: bool, return_inverse: bool, return_counts: bool
) -> list[Tensor]:
    return _find_runs(plan, x, dim, True, return_inverse, return_counts)


@op("unique_dim_consecutive", continuation=_finish)
def unique_dim_consecutive(
    plan: Builder, x: Tensor, dim: int, return_inverse: bool, return_counts: bool
) -> list[Tensor]:
    return _find_runs(plan, x, dim, False, return_inverse, return_counts)
