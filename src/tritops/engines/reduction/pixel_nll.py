"""The negative log-likelihood of every pixel in a batch of images. They are too many for one program to add up."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Pointer, Scalar, Tile, Tuple, kernel, offset_of, program_id, store, unravel, widen
from tritops.engines.layout import SMALL, at_least_1d, ceil_div
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.nll import MEAN, NONE, Targets, Vector, load_targets
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Builder, integer
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import Tensor

WARPS = 4
PER_THREAD = 4
PROGRAMS_PER_CORE = 32  # With fewer, programs share out a gradient's classes, and each reads the labels again.
MIN_RUN = 16  # With fewer classes a program reads about as much as it writes.
SECTOR = 32  # Bytes. Writing a part of one takes about twice as long, so planes that split them are zeroed first.
FEW_CLASSES = 32  # Up to here, writing into zeroed planes would touch most of their sectors again.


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
    pid: Scalar,
    result: Images,
    grad: Vector,
    total_weight: Pointer,
    targets: Targets,
    run_length: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """A program writes one block of pixels in a run of classes, zeros and all. Only a mean has a `total_weight`.

    Without a `run_length` it writes only the element of each pixel's own class.
    """
    run, block = unravel(program_id(pid), (1 if run_length is None else tl.cdiv(targets.classes, run_length),))
    pixel = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target, weight, valid = load_targets(targets, pixel, result.data.dtype.element_ty)
    grad_loss = widen(tl.load(grad.data + pixel * grad.stride, valid))
    if total_weight is not None:
        grad_loss = grad_loss / widen(tl.load(total_weight))
    term = -grad_loss * weight
    if run_length is None:
        store(_locate(result, pixel, target, targets.classes), term, valid)
    else:
        first_plane, target = _locate(result, pixel, 0, targets.classes), tl.where(valid, target, -1).to(tl.int32)
        for plane in range(run * run_length, tl.minimum((run + 1) * run_length, targets.classes)):
            address = first_plane + tl.cast(plane, tl.int64) * result.area
            store(address, tl.where(target == plane, term, 0), pixel < targets.rows)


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
    (_, classes, height, width), block = result.shape, plan.device.block(WARPS, PER_THREAD)
    plane_bytes = height * width * result.dtype.itemsize
    blocks, vector = ceil_div(targets.rows, block), PER_THREAD if result.numel > SMALL else 1
    run_length = least(greatest(classes * blocks // (PROGRAMS_PER_CORE * plan.device.cores), MIN_RUN), classes)
    few_wide_planes = classes <= FEW_CLASSES and plane_bytes > 8 * SECTOR
    writes_zeros = result.numel <= SMALL or plane_bytes % SECTOR == 0 or few_wide_planes
    if not writes_zeros:
        pointwise.fill(plan, result, 0)
    plan.launch(
        pixel_gradients,
        blocks * ceil_div(classes, run_length) if writes_zeros else blocks,
        Images(result, integer(height * width, vector)),
        Vector(grad, int(grad.ndim > 0)),
        total_weight,
        targets._replace(rows=integer(targets.rows, vector)),
        run_length if writes_zeros else None,
        warps=WARPS,
        BLOCK=block,
    )
