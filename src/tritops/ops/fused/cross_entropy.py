"""Cross-entropy straight from logits, which may arrive one slice of the classes at a time.

A row's summary is its peak, its mass (the sum of e^(z - peak)) and its score (the sum of q z, where q is the smoothed
target). Its loss is peak - score + log(mass), and its gradient e^(z - peak) / mass - q.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.gather import checked
from tritops.engines.language import Mask, Scalar, Tile, Tuple, constant
from tritops.engines.reduction import combiners, reduce, rows
from tritops.engines.reduction.reduce import Reduction
from tritops.engines.reduction.rows import RowOp
from tritops.ops.nn.losses import MEAN, NONE
from tritops.ops.reduction.softmax import merge_masses, peak_and_mass
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, integer, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import layer_op

NOTHING_YET = (-math.inf, 0.0, 0.0)  # The summary of no classes.
RULES = "int ignore_index, float smoothing, int reduction"
RESULTS = "(Tensor loss, Tensor summary, Tensor? count)"


@triton.jit
def _weighted(x: Tile, values: Tuple, options: Tuple) -> Tile:
    """q x. The values begin as `_operands` lists them. Only if the option is off, for no smoothing, may x be -inf."""
    column, target, first, classes, smoothing = values[1], values[2], values[3], values[4], values[6]
    weighted = tl.where(column == (target - first).to(column.dtype), x, 0)
    if options[0]:
        weighted = weighted * (1 - smoothing) + x * (smoothing / classes)
    return weighted


@triton.jit
def _summarise(values: Tuple, mask: Mask, count: Scalar, options: Tuple) -> Tuple:
    score = tl.sum(_weighted(values[0], values, options), 1, keep_dims=True)
    return peak_and_mass(values, mask, count, ()) + (score,)


@triton.jit
def _merge(a: Tuple, b: Tuple) -> Tuple:
    return merge_masses(a, b) + (a[2] + b[2],)


@triton.jit
def cross_entropy(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """The last three values are the summary of the earlier classes."""
    peak, mass, score = _merge(statistics, (values[7], values[8], values[9]))
    counts = checked(values[2], values[4], values[2] != values[5])
    return peak, mass, score, tl.where(counts, peak - score + tl.log(mass), 0), counts


@triton.jit
def cross_entropy_backward(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """The loss scale arrives in `grad`, and is applied before anything is rounded to half precision."""
    peak, mass, grad, count = values[7], values[8], values[9], values[10]
    slope = tl.exp(values[0] - peak) * (1 / mass) - _weighted(constant(1, peak), values, options)
    return (tl.where(values[2] != values[5], slope * (grad / count), 0),)


@triton.jit
def _mean(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    return state[0] / state[1], state[1]


def check(logits: torch.Tensor, target: torch.Tensor, smoothing: float) -> None:
    """`logits` may be any tensor that has their dtype and rows."""
    if logits.dtype not in FLOATS or target.dtype is not torch.int64:
        raise TypeError(
            f"cross-entropy takes a floating-point input and int64 targets, not {logits.dtype} and {target.dtype}"
        )
    if not logits.ndim or logits.shape[:-1] != target.shape:
        shapes = f"{list(target.shape)} for an input of {list(logits.shape)}"
        rule = "the input's without its last dimension, or without the class_dim that cross_entropy is given"
        raise ValueError(f"the targets' shape must be {rule}, not {shapes}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {smoothing}")


def _shares_in_torch(z: torch.Tensor, target: torch.Tensor, first: int, classes: int, smoothing: float) -> torch.Tensor:
    hits = torch.arange(z.shape[-1], device=z.device) + first == target.unsqueeze(-1)
    return hits.to(z.dtype) * (1 - smoothing) + smoothing / classes


def _slice_in_torch(
    logits: torch.Tensor,
    target: torch.Tensor,
    earlier: torch.Tensor | None,
    first: int,
    classes: int,
    ignored: int,
    smoothing: float,
    reduction: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    check(logits, target, smoothing)
    if not classes:
        raise ValueError("cross-entropy needs at least one class")
    z, counts = logits.to(opmath(logits.dtype)), target != ignored
    z.new_zeros(()).expand(classes).gather(0, (target * counts).flatten())  # It raises for a target out of range.
    peak, mass, score = [z.new_full(target.shape, x) for x in NOTHING_YET] if earlier is None else earlier
    before, peak = peak, torch.maximum(peak, z.amax(-1))
    shift, shares = peak.masked_fill(peak == -math.inf, 0), _shares_in_torch(z, target, first, classes, smoothing)
    mass = mass * (before - shift).exp() + (z - shift.unsqueeze(-1)).exp().sum(-1)
    score = score + torch.where(shares != 0, shares * z, 0).sum(-1)
    losses, summary = torch.where(counts, peak - score + mass.log(), 0), torch.stack((peak, mass, score)).contiguous()
    if reduction == MEAN.value:
        return losses.sum() / (count := counts.sum().to(z.dtype)), summary, count
    return losses.contiguous() if reduction == NONE.value else losses.sum(), summary, None


def _whole_in_torch(logits: torch.Tensor, target: torch.Tensor, *rules: Any) -> tuple[torch.Tensor | None, ...]:
    return _slice_in_torch(logits, target, None, 0, logits.shape[-1] if logits.ndim else 0, *rules)


def _backward_in_torch(
    grad: torch.Tensor,
    logits: torch.Tensor,
    target: torch.Tensor,
    summary: torch.Tensor,
    count: torch.Tensor | None,
    first: int,
    classes: int,
    ignored: int,
    smoothing: float,
) -> torch.Tensor:
    z, (peak, mass, _) = logits.to(summary.dtype), summary.unsqueeze(-1)
    slope = (z - peak).exp() / mass - _shares_in_torch(z, target, first, classes, smoothing)
    slope = slope * (grad if count is None else grad / count).unsqueeze(-1)
    return torch.where((target != ignored).unsqueeze(-1), slope, 0).to(logits.dtype).contiguous()


def _by_row(*tensors: Tensor) -> list[Tensor]:
    return [x.unsqueeze(x.ndim) for x in tensors]


def _operands(
    logits: Tensor, target: Tensor, summary: Tensor | None, first: int, classes: int, ignored: int, smoothing: Number
) -> list[rows.Input]:
    require(logits.dtype in FLOATS and target.dtype is torch.int64, "unsupported dtype")
    require(logits.ndim and logits.shape[:-1] == target.shape and smoothing.within(0, 1))
    require(summary is None or (summary.shape, summary.dtype) == ((3, *target.shape), opmath(logits.dtype)))
    require(logits.numel, "empty")
    numbers = integer(first), integer(classes), integer(ignored, wide=True), number(smoothing, opmath(logits.dtype))
    return [logits, rows.COLUMN, *_by_row(target), *numbers]


@layer_op(
    f"cross_entropy_slice(Tensor logits, Tensor target, Tensor? earlier, int first, int classes, {RULES}) -> {RESULTS}",
    _slice_in_torch,
)
def forward(
    plan: Builder,
    logits: Tensor,
    target: Tensor,
    earlier: Tensor | None,
    first: int,
    classes: int,
    ignored: int,
    smoothing: Number,
    reduction: int,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`logits` are of the classes from `first` on, and `earlier` summarises those before. Only a mean has a count."""
    inputs, compute = _operands(logits, target, earlier, first, classes, ignored, smoothing), opmath(logits.dtype)
    inputs += _by_row(*earlier.unbind()) if earlier else [number(x, compute) for x in NOTHING_YET]
    summary = plan.output((3, *target.shape), compute)
    terms = [plan.empty(target.shape, compute) for _ in range(1 if reduction == NONE.value else 2)]
    row_op = RowOp(_summarise, _merge, cross_entropy, (not smoothing.equals(0),), tiles=0)
    rows.apply(plan, row_op, _by_row(*summary.unbind(), *terms), inputs, target.ndim)
    if reduction == NONE.value:
        return terms[0], summary, None
    loss, count = plan.output((), compute), plan.output((), compute) if reduction == MEAN.value else None
    total = Reduction(combiners.TWO_SUMS, compute, _mean if count else reduce.as_is, reduce.as_is)
    reduce.apply(plan, total, [x and x.view((1,)) for x in (loss, count)], [x.view((x.numel,)) for x in terms], [0])
    return loss, summary, count


@layer_op(f"cross_entropy(Tensor logits, Tensor target, {RULES}) -> {RESULTS}", _whole_in_torch, differentiable=True)
def whole(plan: Builder, logits: Tensor, target: Tensor, *rules: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    require(logits.ndim)
    return forward(plan, logits, target, None, 0, logits.shape[-1], *rules)


@layer_op(
    "cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor summary, Tensor? count, int first, "
    "SymInt classes, int ignore_index, float smoothing) -> Tensor",
    _backward_in_torch,
)
def backward(
    plan: Builder,
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    summary: Tensor,
    count: Tensor | None,
    first: int,
    classes: int,
    ignored: int,
    smoothing: Number,
) -> Tensor:
    inputs = _operands(logits, target, summary, first, classes, ignored, smoothing)
    require(grad.shape in ((), target.shape) and (count is None or not count.shape))
    inputs += [*_by_row(*summary.unbind()[:2], grad), count or number(1.0, summary.dtype)]
    result = plan.output(logits.shape, logits.dtype)
    row_op = RowOp(rows.no_summary, rows.add, cross_entropy_backward, (not smoothing.equals(0),))
    rows.apply(plan, row_op, [result], inputs, target.ndim)
    return result
