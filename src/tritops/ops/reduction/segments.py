"""`segment_reduce`, which reduces consecutive slices along one dimension."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import arange, pointwise
from tritops.engines.indexing import bags, gather
from tritops.engines.indexing.bags import Bags
from tritops.engines.indexing.gather import INDEX_DTYPES, Selection
from tritops.engines.language import Tile, divide
from tritops.engines.layout import wrap_dim
from tritops.engines.reduction import combiners, scan
from tritops.engines.sort import search
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op, step

IDENTITIES: dict[bags.Reduction, float] = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}
MIN_ELEMENTS = 1 << 25  # Below this a call takes the host's time, of which PyTorch needs less.
MIN_SLICE = 64  # The gradient searches once for each slice, which narrower ones do not repay.


def _offsets(plan: Builder, x: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> Tensor:
    """Contiguous, with a row for each index of the dimensions before `axis`."""
    cuts = offsets or lengths
    require(x.dtype in FLOATS and x.ndim and not (offsets and lengths))
    require(cuts and cuts.dtype in INDEX_DTYPES)
    assert cuts
    require(cuts.ndim == wrap_dim(axis, x.ndim) + 1 and cuts.shape[:-1] == x.shape[: cuts.ndim - 1])
    require(x.numel and cuts.shape[-1] > bool(offsets), "empty")
    if offsets:
        return pointwise.contiguous(plan, offsets)
    last, count = cuts.ndim - 1, cuts.shape[-1]
    offsets = plan.empty((*cuts.shape[:-1], count + 1), torch.int64)
    pointwise.fill(plan, offsets.narrow(last, 0, 1), 0)
    scan.apply(plan, combiners.SUM, [offsets.narrow(last, 1, count)], cuts, last, torch.int64)
    return offsets


@step("reduced_segments(Tensor x, str reduce, Tensor offsets, Scalar? initial) -> Tensor")
def reduced_segments(
    plan: Builder, x: Tensor, reduce: bags.Reduction, offsets: Tensor, initial: Number | None
) -> Tensor:
    axis, count = offsets.ndim - 1, offsets.shape[-1] - 1
    lists, length, width = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    result = plan.output((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)
    table = pointwise.contiguous(plan, x).view((lists * length, width))
    segments = Bags(offsets.narrow(axis, 1, count), count + 1, count, length, FROM_START=False, TO_END=False)
    first = initial or IDENTITIES[reduce]
    empty = math.nan if reduce == "mean" and not initial else first
    bags.reduce(plan, result.view((lists * count, width)), table, segments, reduce, first, empty)
    return result


def _finish(
    steps: Steps,
    planned: list[torch.Tensor],
    x: torch.Tensor,
    reduce: str,
    lengths: torch.Tensor | None,
    _indices: None,
    _offsets: torch.Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> torch.Tensor:
    """Like PyTorch, this waits for the device to check lengths, unless the call is `unsafe`."""
    require(not steps.outs, "out= is not supported")
    [offsets] = planned
    if lengths is not None and not unsafe:
        require(((offsets[..., -1:] == x.shape[axis]) & (lengths >= 0)).all())
    return steps.run(reduced_segments, x, reduce, offsets, initial)


@op("segment_reduce", continuation=_finish)
def segment_reduce(
    plan: Builder,
    x: Tensor,
    reduce: str,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Number | None,
) -> list[Tensor]:
    require(reduce in IDENTITIES and indices is None and (initial is None or initial.fits(x.dtype)))
    offsets = _offsets(plan, x, lengths, offsets, axis)
    plan.slower_if(x.numel < MIN_ELEMENTS, "few elements")
    plan.slower_if(x.shape[offsets.ndim - 1] > bags.LONG_BAG * (offsets.shape[-1] - 1), "long segments")
    return [offsets]


@triton.jit
def _share(grad: Tile, start: Tile, stop: Tile, MEAN: tl.constexpr) -> Tile:
    if MEAN:
        grad = divide(grad, (stop - start).to(grad.dtype))
    return grad


@op("_segment_reduce_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    output: Tensor,
    x: Tensor,
    reduce: str,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: Number | None,
) -> Tensor:
    """Each position looks its segment's gradient up. Those before the first segment and past the last find zeros."""
    require(reduce in ("sum", "mean"), "unsupported reduction")
    plan.slower_if(offsets and x.numel < MIN_ELEMENTS, "few elements")  # Only from lengths has PyTorch more launches.
    offsets = _offsets(plan, x, lengths, offsets, axis)
    axis, count = offsets.ndim - 1, offsets.shape[-1] - 1
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    require(grad.dtype is x.dtype and grad.shape == output.shape == (*before, count, *after))
    plan.slower_if(math.prod(after) < MIN_SLICE, "narrow slices")

    def spread(by_segment: Tensor) -> Tensor:
        return by_segment.view((*by_segment.shape, *[1] * len(after)), (*by_segment.strides, *[0] * len(after)))

    shares = pointwise.fill(plan, plan.empty((*before, count + 2, *after), x.dtype), 0)
    types, ends = (opmath(x.dtype), torch.int64, torch.int64), [spread(offsets.narrow(axis, k, count)) for k in (0, 1)]
    functor = pointwise.Functor(_share, types, types, (reduce == "mean",))
    pointwise.apply(plan, functor, [shares.narrow(axis, 1, count)], [grad, *ends])

    positions = arange.apply(plan, plan.empty((x.shape[axis],), torch.int64), 0, 1)
    segment, result = plan.empty(x.shape[: axis + 1], torch.int32), plan.output(x.shape, x.dtype)
    positions = pointwise.contiguous(plan, positions.view(segment.shape, positions.broadcast_strides(segment.shape)))
    search.apply(plan, segment, positions, offsets, torch.int64, right=True)
    gather.read(plan, result, shares, Selection.along(axis, spread(segment), x.shape))
    return result
