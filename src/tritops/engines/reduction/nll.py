"""The negative log-likelihood and its gradient, which touch only the target's element in each row."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing.gather import checked
from tritops.engines.language import Pointer, Scalar, Tile, Tuple, kernel, program_id, store, widen
from tritops.engines.layout import at_least_1d, ceil_div
from tritops.runtime.planning.builder import Builder, integer
from tritops.runtime.planning.specs import Tensor

NONE, MEAN, SUM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # ATen's codes for a loss's `reduction`.


class Vector(NamedTuple):
    data: Pointer
    stride: Scalar


class LogProbabilities(NamedTuple):
    data: Pointer
    row_stride: Scalar
    class_stride: Scalar


class Targets(NamedTuple):
    labels: Vector  # The class of each row.
    rows: Scalar
    classes: Scalar
    ignore_index: Scalar
    class_weights: Tuple  # A `Vector`, or empty if all weigh the same.


@triton.jit
def load_targets(targets: Targets, row: Tile, dtype: tl.constexpr) -> Tuple:
    """Each row's class, its weight, and whether it is valid, which an ignored row is not."""
    target = tl.load(targets.labels.data + row * targets.labels.stride, row < targets.rows, other=0)
    valid = checked(target, targets.classes, (row < targets.rows) & (target != targets.ignore_index))
    if len(targets.class_weights) > 0:
        weight = tl.load(targets.class_weights.data + target * targets.class_weights.stride, valid, other=0)
    else:
        weight = valid.to(tl.float32).to(dtype)
    return target, widen(weight), valid


@kernel
def nll_loss(
    loss: Pointer,
    total_weight: Pointer,
    x: LogProbabilities,
    targets: Targets,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each of n programs takes every n-th block of rows. One element a row is read, so a sum needs just one program."""
    losses = widen(tl.zeros((BLOCK,), loss.dtype.element_ty))
    weights = losses
    for start in range(tl.program_id(0) * BLOCK, targets.rows, tl.num_programs(0) * BLOCK):
        row = start + tl.arange(0, BLOCK).to(tl.int64)
        target, weight, valid = load_targets(targets, row, loss.dtype.element_ty)
        log_probability = widen(tl.load(x.data + row * x.row_stride + target * x.class_stride, valid))
        term = tl.where(valid, -log_probability * weight, 0)
        if REDUCTION == NONE:
            store(loss + row, term, row < targets.rows)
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
    pid: Scalar, result: Pointer, grad: Vector, total_weight: Pointer, targets: Targets, BLOCK: tl.constexpr
) -> None:
    """A program takes one block of rows, and writes one element in each. Only a mean has a `total_weight`."""
    row = program_id(pid).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target, weight, valid = load_targets(targets, row, result.dtype.element_ty)
    grad_loss = widen(tl.load(grad.data + row * grad.stride, valid))
    if total_weight is not None:
        grad_loss = grad_loss / widen(tl.load(total_weight))
    store(result + row * targets.classes + target, -grad_loss * weight, valid)


def _vector(x: Tensor) -> Vector:
    return Vector(x, at_least_1d(x).strides[0])


def targets_of(target: Tensor, classes: int, weight: Tensor | None, ignore_index: int) -> Targets:
    weights = _vector(weight) if weight else ()
    return Targets(_vector(target), target.numel, classes, integer(ignore_index, wide=True), weights)


def forward(plan: Builder, loss: Tensor, total_weight: Tensor, x: Tensor, targets: Targets, reduction: int) -> None:
    """`x` is rows by classes, or a single row."""
    warps = 32 if reduction and targets.rows > 32 * plan.device.lanes else 4
    block = plan.device.block(warps, 8)
    programs = 1 if reduction else min(ceil_div(targets.rows, block), plan.device.grid)
    view = LogProbabilities(x, x.strides[0] if x.ndim == 2 else 0, x.strides[-1])
    plan.launch(nll_loss, programs, loss, total_weight, view, targets, warps=warps, REDUCTION=reduction, BLOCK=block)


def backward(plan: Builder, result: Tensor, grad: Tensor, total_weight: Tensor | None, targets: Targets) -> None:
    """`result` is contiguous. The gradient is divided by `total_weight`, if there is one."""
    pointwise.fill(plan, result, 0)
    block = plan.device.block(4, 1)
    programs = ceil_div(targets.rows, block)
    plan.launch(nll_loss_backward, programs, result, _vector(grad), total_weight, targets, BLOCK=block)
