"""`histc` and `bincount`."""

from __future__ import annotations

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import histogram
from tritops.engines.reduction import combiners, reduce
from tritops.runtime.dtypes import HALVES, INTEGERS, LIMITS, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, number
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op, step

MIN_BINS = 1 << 16  # With fewer our atomics collide, while PyTorch may count in shared memory.
MIN_ELEMENTS = 1 << 22  # Below this, what we gain on the device does not repay our time on the host.


def _require_speed(plan: Builder, x: Tensor, bins: int) -> None:
    plan.slower_if(bins < MIN_BINS, "few bins")
    plan.slower_if(x.numel < max(MIN_ELEMENTS, histogram.ELEMENTS_PER_COUNTER * bins), "few elements")


def _as_fp32(value: float) -> float:
    return torch.tensor(float(value), dtype=torch.float32, device="cpu").item()


@op("histc", exact=("min", "max"))
def histc(plan: Builder, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    require(x.dtype in NUMERIC - HALVES and not (x.dtype in INTEGERS and plan.device.is_cpu), "unsupported dtype")
    require(x.numel, "empty")
    compute = torch.int64 if x.dtype in INTEGERS else x.dtype
    require(compute is not torch.int64 or not (isinstance(low, float) or isinstance(high, float)), "fractional bounds")
    require(low != high, "the range depends on the data")
    require(bins > 0 and LIMITS[compute][0] <= low < high <= LIMITS[compute][1])
    require(compute is not torch.float32 or _as_fp32(low) < _as_fp32(high))
    _require_speed(plan, x, bins)
    result, edges = plan.output((bins,), x.dtype), histogram.Range(number(low, compute), number(high, compute))
    histogram.apply(plan, result, x if x.is_dense() else pointwise.contiguous(plan, x), edges=edges)
    return result


@step("count_bins(Tensor(a!) result, Tensor x, Tensor? weights) -> ()")
def count_bins(plan: Builder, result: Tensor, x: Tensor, weights: Tensor | None) -> None:
    histogram.apply(plan, result, pointwise.contiguous(plan, x), weights and pointwise.contiguous(plan, weights))


def _finish_bincount(
    steps: Steps, planned: list[torch.Tensor], x: torch.Tensor, weights: torch.Tensor | None, at_least: int
) -> torch.Tensor:
    low, high = planned[0].tolist()
    require(low >= 0)
    require(max(high + 1, at_least) < INT32_LIMIT, "too many bins")
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    result = steps.output((max(high + 1, at_least),), dtype)
    steps.run(count_bins, result, x, weights)
    return result


@op("bincount", continuation=_finish_bincount)
def bincount(plan: Builder, x: Tensor, weights: Tensor | None, at_least: int) -> list[Tensor]:
    require(x.dtype in INTEGERS and x.ndim == 1 and at_least >= 0 and (weights is None or weights.shape == x.shape))
    require(x.numel, "empty")
    require(weights is None or not plan.flags.deterministic, "no deterministic kernel")
    _require_speed(plan, x, at_least)  # Any further bins depend on the data.
    extremes = plan.empty((2, 1), x.dtype)
    reduce.apply(plan, reduce.Reduction(combiners.EXTREMES, x.dtype), extremes.unbind(), [x], [0])
    return [plan.detach(extremes.view((2,)))]
