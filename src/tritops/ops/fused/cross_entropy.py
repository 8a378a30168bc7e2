"""Cross-entropy straight from logits, which may arrive one slice of the classes at a time.

A row's summary is the maximum of its logits z, sum_exp (the sum of e^(z - maximum)) and its score (the sum of q z,
where q is the smoothed target). Its loss is maximum - score + log(sum_exp), and its gradient is softmax(z) - q.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.gather import checked
from tritops.engines.language import Mask, Scalar, Tile, Tuple, constant
from tritops.engines.reduction import combiners, reduce, rows
from tritops.engines.reduction.combiners import Combiner, combine_softmax, softmax_tile
from tritops.engines.reduction.nll import MEAN, NONE
from tritops.engines.reduction.reduce import Reduction
from tritops.engines.reduction.rows import RowOp
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, integer, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import layer_op

EMPTY_SUMMARY = (-math.inf, 0.0, 0.0)  # The summary of no classes.
RULES = "int ignore_index, float smoothing, int reduction"
RESULTS = "(Tensor loss, Tensor summary, Tensor? count)"


class Inputs(NamedTuple):
    """The inputs with which both the forward and the backward begin."""

    logits: Tile
    column: Tile
    target: Tile
    first: Scalar  # The class of the first column.
    classes: Scalar
    ignore_index: Scalar
    smoothing: Scalar


SHARED = tl.constexpr(len(Inputs._fields))


class Options(NamedTuple):
    SMOOTHS: tl.constexpr


@triton.jit
def _times_target(x: Tile, inputs: Inputs, options: Options) -> Tile:
    """q x. Only without smoothing may x be -inf."""
    weighted = tl.where(inputs.column == (inputs.target - inputs.first).to(inputs.column.dtype), x, 0)
    if options.SMOOTHS:
        weighted = weighted * (1 - inputs.smoothing) + x * (inputs.smoothing / inputs.classes)
    return weighted


@triton.jit
def _term(values: Tuple, extras: Tuple, options: Options) -> Tuple:
    inputs = Inputs(*values[:SHARED])
    return inputs.logits, _times_target(inputs.logits, inputs, options)


@triton.jit
def _summarise_tile(term: Tuple, mask: Mask, count: Scalar) -> Tuple:
    logits, weighted = term
    score = tl.sum(weighted, 1, keep_dims=True)
    return softmax_tile(logits, mask, count) + (score,)


@triton.jit
def _combine(maximum_a: Tile, sum_a: Tile, score_a: Tile, maximum_b: Tile, sum_b: Tile, score_b: Tile) -> Tuple:
    return combine_softmax(maximum_a, sum_a, maximum_b, sum_b) + (score_a + score_b,)


SUMMARY = Combiner(_combine, (None, None, None), reduce_tile=_summarise_tile)


@triton.jit
def cross_entropy(values: Tuple, statistics: Tuple, width: Scalar, options: Options) -> Tuple:
    """The further inputs are the summary of the earlier classes. The last result is whether the row counts."""
    inputs, earlier = Inputs(*values[:SHARED]), values[SHARED:]
    maximum, sum_exp, score = _combine(*statistics, *earlier)
    valid = checked(inputs.target, inputs.classes, inputs.target != inputs.ignore_index)
    return maximum, sum_exp, score, tl.where(valid, maximum - score + tl.log(sum_exp), 0), valid


@triton.jit
def cross_entropy_backward(values: Tuple, statistics: Tuple, width: Scalar, options: Options) -> Tuple:
    """The loss scale arrives in `grad`, and is applied before anything is rounded to half precision."""
    inputs = Inputs(*values[:SHARED])
    maximum, sum_exp, grad, count = values[SHARED:]
    probability = tl.exp(inputs.logits - maximum) * (1 / sum_exp)
    grad_z = probability - _times_target(constant(1, maximum), inputs, options)
    return (tl.where(inputs.target != inputs.ignore_index, grad_z * (grad / count), 0),)


@triton.jit
def _mean(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    total, count = state
    return total / count, count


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


def _smoothed_target_in_torch(
    z: torch.Tensor, target: torch.Tensor, first: int, classes: int, smoothing: float
) -> torch.Tensor:
    hits = torch.arange(z.shape[-1], device=z.device) + first == target.unsqueeze(-1)
    return hits.to(z.dtype) * (1 - smoothing) + smoothing / classes


def _slice_in_torch(
    logits: torch.Tensor,
    target: torch.Tensor,
    earlier: torch.Tensor | None,
    first: int,
    classes: int,
    ignore_index: int,
    smoothing: float,
    reduction: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    check(logits, target, smoothing)
    if not classes:
        raise ValueError("cross-entropy needs at least one class")
    z, valid = logits.to(opmath(logits.dtype)), target != ignore_index
    z.new_zeros(()).expand(classes).gather(0, (target * valid).flatten())  # It raises for a target out of range.
    maximum, sum_exp, score = [z.new_full(target.shape, x) for x in EMPTY_SUMMARY] if earlier is None else earlier
    before, maximum = maximum, torch.maximum(maximum, z.amax(-1))
    shift = maximum.masked_fill(maximum == -math.inf, 0)
    q = _smoothed_target_in_torch(z, target, first, classes, smoothing)
    sum_exp = sum_exp * (before - shift).exp() + (z - shift.unsqueeze(-1)).exp().sum(-1)
    score = score + torch.where(q != 0, q * z, 0).sum(-1)
    losses = torch.where(valid, maximum - score + sum_exp.log(), 0)
    summary = torch.stack((maximum, sum_exp, score)).contiguous()
    if reduction == MEAN.value:
        return losses.sum() / (count := valid.sum().to(z.dtype)), summary, count
    return losses.contiguous() if reduction == NONE.value else losses.sum(), summary, None


def _whole_in_torch(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int, smoothing: float, reduction: int
) -> tuple[torch.Tensor | None, ...]:
    classes = logits.shape[-1] if logits.ndim else 0
    return _slice_in_torch(logits, target, None, 0, classes, ignore_index, smoothing, reduction)


def _backward_in_torch(
    grad: torch.Tensor,
    logits: torch.Tensor,
    target: torch.Tensor,
    summary: torch.Tensor,
    count: torch.Tensor | None,
    first: int,
    classes: int,
    ignore_index: int,
    smoothing: float,
) -> torch.Tensor:
    z, (maximum, sum_exp, _) = logits.to(summary.dtype), summary.unsqueeze(-1)
    grad_z = (z - maximum).exp() / sum_exp - _smoothed_target_in_torch(z, target, first, classes, smoothing)
    grad_z = grad_z * (grad if count is None else grad / count).unsqueeze(-1)
    return torch.where((target != ignore_index).unsqueeze(-1), grad_z, 0).to(logits.dtype).contiguous()


def _per_row(*tensors: Tensor) -> list[Tensor]:
    return [x.unsqueeze(x.ndim) for x in tensors]


def _operands(
    logits: Tensor,
    target: Tensor,
    summary: Tensor | None,
    first: int,
    classes: int,
    ignore_index: int,
    smoothing: Number,
) -> list[rows.Input]:
    require(logits.dtype in FLOATS and target.dtype is torch.int64, "unsupported dtype")
    require(logits.ndim and logits.shape[:-1] == target.shape and smoothing.within(0, 1))
    require(summary is None or (summary.shape, summary.dtype) == ((3, *target.shape), opmath(logits.dtype)))
    require(logits.numel, "empty")
    inputs = Inputs(
        logits,
        rows.COLUMN,
        target.unsqueeze(target.ndim),
        first=integer(first),
        classes=integer(classes),
        ignore_index=integer(ignore_index, wide=True),
        smoothing=number(smoothing, opmath(logits.dtype)),
    )
    return list(inputs)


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
    ignore_index: int,
    smoothing: Number,
    reduction: int,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`logits` are of the classes from `first` on, and `earlier` summarises those before. Only a mean has a count."""
    inputs, compute = _operands(logits, target, earlier, first, classes, ignore_index, smoothing), opmath(logits.dtype)
    inputs += _per_row(*earlier.unbind()) if earlier else [number(x, compute) for x in EMPTY_SUMMARY]
    summary = plan.output((3, *target.shape), compute)
    # Each row's loss and, if they are to be reduced, whether it counts.
    terms = [plan.empty(target.shape, compute) for _ in range(1 if reduction == NONE.value else 2)]
    row_op = RowOp(cross_entropy, SUMMARY, _term, Options(SMOOTHS=not smoothing.equals(0)), tile_outputs=0)
    rows.apply(plan, row_op, _per_row(*summary.unbind(), *terms), inputs, target.ndim)
    if reduction == NONE.value:
        return terms[0], summary, None
    loss, count = plan.output((), compute), plan.output((), compute) if reduction == MEAN.value else None
    total = Reduction(combiners.TWO_SUMS, compute, _mean if count else reduce.as_is, reduce.as_is)
    reduce.apply(plan, total, [x and x.view((1,)) for x in (loss, count)], [x.view((x.numel,)) for x in terms], [0])
    return loss, summary, count


@layer_op(f"cross_entropy(Tensor logits, Tensor target, {RULES}) -> {RESULTS}", _whole_in_torch, differentiable=True)
def whole(
    plan: Builder, logits: Tensor, target: Tensor, ignore_index: int, smoothing: Number, reduction: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    require(logits.ndim)
    return forward(plan, logits, target, None, 0, logits.shape[-1], ignore_index, smoothing, reduction)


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
    ignore_index: int,
    smoothing: Number,
) -> Tensor:
    inputs = _operands(logits, target, summary, first, classes, ignore_index, smoothing)
    require(grad.shape in ((), target.shape) and (count is None or not count.shape))
    maximum, sum_exp, _ = summary.unbind()
    inputs += [*_per_row(maximum, sum_exp, grad), count or number(1.0, summary.dtype)]
    result = plan.output(logits.shape, logits.dtype)
    row_op = RowOp(cross_entropy_backward, options=Options(SMOOTHS=not smoothing.equals(0)))
    rows.apply(plan, row_op, [result], inputs, target.ndim)
    return result
