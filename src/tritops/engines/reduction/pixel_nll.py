"""The negative log-likelihood of every pixel in a batch of images. They are too many for one program to add up."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Pointer, Scalar, Tile, Tuple, kernel, offset_of, program_id, store, unravel, widen
from tritops.engines.layout import at_least_1d, ceil_div
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.nll import MEAN, NONE, Targets, Vector, load_targets
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

WARPS = 4
PER_THREAD = 4


class Images(NamedTuple):
    """Contiguous, with a plane for each class."""

    data: Pointer
    area: Scalar


@triton.jit
def _locate(images: Images, pixel: Tile, target: Tile, classes: Scalar) -> Pointer:
    place, image = unravel(pixel, (images.area,))
    return images.data + offset_of((image * classes + target, place), (images.area, 1))


@kernel
def pixel_losses(
    pid: Scalar, losses: Pointer, weights: Pointer, x: Images, targets: Targets, BLOCK: tl.constexpr
) -> None:
    """A program reads one element for each pixel in a block. It writes their losses, or with `weights` two sums."""
    pixel = program_id(pid).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target, weight, valid = load_targets(targets, pixel, x.data.dtype.element_ty)
    loss = tl.where(valid, -widen(tl.load(_locate(x, pixel, target, targets.classes), valid)) * weight, 0)
    if weights is None:
        store(losses + pixel, loss, pixel < targets.rows)
    else:
        tl.store(losses + program_id(pid), tl.sum(loss))
        tl.store(weights + program_id(pid), tl.sum(weight))


@kernel
def pixel_gradients(
    pid: Scalar, result: Images, grad: Vector, total_weight: Pointer, targets: Targets, BLOCK: tl.constexpr
) -> None:
    """A program writes one element for each pixel in a block. Only a mean has a `total_weight`."""
    pixel = program_id(pid).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target, weight, valid = load_targets(targets, pixel, result.data.dtype.element_ty)
    grad_loss = widen(tl.load(grad.data + pixel * grad.stride, valid))
    if total_weight is not None:
        grad_loss = grad_loss / widen(tl.load(total_weight))
    store(_locate(result, pixel, target, targets.classes), -grad_loss * weight, valid)


@triton.jit
def _weighted_mean(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    loss, weight = state
    return loss / weight, weight


def forward(plan: Builder, loss: Tensor, total_weight: Tensor, x: Tensor, targets: Targets, reduction: int) -> None:
    """`x` is contiguous. As for rows, a loss that is not reduced has a total weight of zero."""
    images, block = Images(x, x.shape[2] * x.shape[3]), plan.device.block(WARPS, PER_THREAD)
    programs, compute = ceil_div(targets.rows, block), opmath(x.dtype)
    if reduction == NONE.value:
        pointwise.fill(plan, total_weight, 0)
        return plan.launch(pixel_losses, programs, loss, None, images, targets, warps=WARPS, BLOCK=block)
    partials = [plan.empty((programs,), compute) for _ in range(2)]
    plan.launch(pixel_losses, programs, *partials, images, targets, warps=WARPS, BLOCK=block)
    finish = _weighted_mean if reduction == MEAN.value else reduce.as_is
    sums = reduce.Reduction(combiners.TWO_SUMS, compute, finish, reduce.as_is)
    reduce.apply(plan, sums, [at_least_1d(loss), at_least_1d(total_weight)], partials, [0])


def backward(plan: Builder, result: Tensor, grad: Tensor, total_weight: Tensor | None, targets: Targets) -> None:
    """`result` and `grad` are contiguous. The gradient is divided by `total_weight`, if there is one."""
    images = Images(pointwise.fill(plan, result, 0), result.shape[2] * result.shape[3])
    arguments, block = (
        (images, Vector(grad, int(grad.ndim > 0)), total_weight, targets),
        plan.device.block(WARPS, PER_THREAD),
    )
    plan.launch(pixel_gradients, ceil_div(targets.rows, block), *arguments, warps=WARPS, BLOCK=block)
