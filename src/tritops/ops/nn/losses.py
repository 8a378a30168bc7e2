"""The negative log-likelihood, which `cross_entropy` calls after `log_softmax`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing.gather import checked
from tritops.engines.language import Pointer, Scalar, Tile, Tuple, kernel, program_id, store, widen
from tritops.engines.layout import at_least_1d, ceil_div
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, integer
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

NONE, MEAN, SUM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _targets(labels: Tuple, row: Tile, dtype: tl.constexpr) -> Tuple:
    """Each row's class, its weight, and whether it counts. `labels` comes from `_labels`."""
    target = tl.load(labels[0] + row * labels[1], row < labels[2], other=0)
    counts = checked(target, labels[3], (row < labels[2]) & (target != labels[4]))
    if len(labels) > 5:
        weight = tl.load(labels[5] + target * labels[6], counts, other=0)
    else:
        weight = counts.to(tl.float32).to(dtype)
    return target, widen(weight), counts


@kernel
def nll_loss(
    loss: Pointer, total_weight: Pointer, x: Tuple, labels: Tuple, REDUCTION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """It reads one element a row, so a single program does a whole reduction."""
    losses = widen(tl.zeros((BLOCK,), loss.dtype.element_ty))
    weights = losses
    for done in range(tl.program_id(0) * BLOCK, labels[2], tl.num_programs(0) * BLOCK):
        row = done + tl.arange(0, BLOCK).to(tl.int64)
        target, weight, counts = _targets(labels, row, loss.dtype.element_ty)
        term = tl.where(counts, -widen(tl.load(x[0] + row * x[1] + target * x[2], counts)) * weight, 0)
        if REDUCTION == NONE:
            store(loss + row, term, row < labels[2])
        else:
            losses += term
            weights += weight
    store(total_weight, tl.sum(weights), None)
    if REDUCTION == MEAN:
        store(loss, tl.sum(losses) / tl.sum(weights), None)
    elif REDUCTION == SUM:
        store(loss, tl.sum(losses), None)


@kernel
def nll_loss_backward(
    pid: Scalar,
    result: Pointer,
    grad: Pointer,
    stride: Scalar,
    total_weight: Pointer,
    labels: Tuple,
    BLOCK: tl.constexpr,
) -> None:
    row = program_id(pid).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target, weight, counts = _targets(labels, row, result.dtype.element_ty)
    slope = widen(tl.load(grad + row * stride, counts))
    if total_weight is not None:
        slope = slope / widen(tl.load(total_weight))
    store(result + row * labels[3] + target, -slope * weight, counts)


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[object, ...]:
    require(x.dtype in FLOATS and target.dtype is torch.int64, "unsupported dtype")
    require(x.numel, "empty")
    require(x.ndim in (1, 2) and target.shape == x.shape[:-1] and reduction in range(3))
    require(weight is None or (weight.shape == x.shape[-1:] and weight.dtype is x.dtype))
    labels = target, at_least_1d(target).strides[0], target.numel, x.shape[-1], integer(ignored, wide=True)
    return (*labels, weight, weight.strides[0]) if weight else labels


@op("nll_loss_forward")
def forward(
    plan: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    labels = _labels(x, target, weight, reduction, ignored)
    reduction = reduction or SUM.value * (x.ndim == 1)
    loss, total_weight = plan.output(() if reduction else target.shape, x.dtype), plan.output((), x.dtype)
    warps = 32 if reduction and target.numel > 32 * plan.device.lanes else 4
    block = plan.device.block(warps, 8)
    programs = 1 if reduction else min(ceil_div(target.numel, block), plan.device.grid)
    strided = x, *(0, *x.strides)[-2:]
    plan.launch(nll_loss, programs, loss, total_weight, strided, labels, warps=warps, REDUCTION=reduction, BLOCK=block)
    return loss, total_weight


@op("nll_loss_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    labels = _labels(x, target, weight, reduction, ignored)
    require(grad.dtype is total_weight.dtype is x.dtype and total_weight.numel == 1)
    require(grad.shape == (() if reduction else target.shape))
    result, block = pointwise.fill(plan, plan.output(x.shape, x.dtype), 0), plan.device.block(4, 1)
    arguments = result, grad, at_least_1d(grad).strides[0], total_weight if reduction == MEAN.value else None, labels
    plan.launch(nll_loss_backward, ceil_div(target.numel, block), *arguments, BLOCK=block)
    return result
