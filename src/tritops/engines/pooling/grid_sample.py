"""Interpolation of images and volumes at the points of a grid, and its gradients.

A point reads a few neighbouring elements along each axis, its taps. All channels have the same taps, so a thread finds
those of its points once and then loops over channels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    divide,
    kernel,
    offset_of,
    program_id,
    store,
    unravel,
    unravel_unsigned,
    widen,
)
from tritops.engines.layout import ceil_div, channels_last, needs_wide, power_of_two
from tritops.runtime.compilation.variants import const
from tritops.runtime.dtypes import HALVES, opmath
from tritops.runtime.planning.builder import Builder, constant_fields, integer, pointer
from tritops.runtime.planning.sizes import gcd, greatest, least
from tritops.runtime.planning.specs import Tensor, dense_strides

WARPS = 4
LOADS_PER_THREAD = 8  # In flight for one channel. A thread takes as many points as have this many taps.
PROGRAMS_PER_CORE = 16  # With fewer, programs share out the channels, and each finds the taps again.
MIN_LANES, MAX_LANES = 8, 32  # A sector and a line of fp32.
LANES_PER_THREAD = 4  # The widest atomic.
THREADS_PER_CORE = 1024  # Fewer leave a gradient waiting for each channel in turn.
MIN_TERMS = 1 << 22  # Fewer atomics take less time than the copies' launches.
MIN_TERMS_PER_ELEMENT = 2  # Fewer for each element of the source take less time than copying it.
SHARPNESS = tl.constexpr(-0.75)  # The parameter of Keys's cubic filter.
OUTSIDE = tl.constexpr(-2)  # A coordinate whose taps all lie before the first element.


class Mode(NamedTuple):
    TAPS: tl.constexpr  # Along each axis: 1 for the nearest element, 2 for linear interpolation and 4 for cubic.
    PADDING: tl.constexpr  # 0 for zeros, 1 for the border's value and 2 for reflection, as in ATen.
    ALIGN_CORNERS: tl.constexpr


class Image(NamedTuple):
    """A tensor as a kernel gets it. For the grid, the channels are the components of a point."""

    data: Pointer
    batch_stride: Scalar
    channel_stride: Scalar
    strides: Tuple  # Innermost first, like the components.


class Tap(NamedTuple):
    """One of a point's neighbours along one axis."""

    element: Tile
    inside: Mask
    weight: Tile
    slope: Tile  # The derivative of the weight by the grid's component.


@triton.jit
def _padded(x: Tile, size: Scalar, mode: Mode, DROPS_NAN: tl.constexpr) -> Tuple:
    """Where padding takes a coordinate, which then fits in an integer, and that map's derivative."""
    slope, last = tl.full(x.shape, 1, x.dtype), (size - 1).to(x.dtype)
    if mode.PADDING == 2:
        MARGIN: tl.constexpr = 0.0 if mode.ALIGN_CORNERS else 0.5
        distance, span = tl.abs(x + MARGIN), tl.full(x.shape, last + 2 * MARGIN, x.dtype)
        rest, flipped = libdevice.fmod(distance, span), tl.floor(divide(distance, span)).to(tl.int32) % 2 != 0
        slope = tl.where(flipped == (x + MARGIN < 0), slope, -slope)
        x = tl.where(span > 0, tl.where(flipped, span - rest, rest) - MARGIN, 0)
    if mode.PADDING == 0:
        padded = tl.where((x > OUTSIDE) & (x < last - OUTSIDE), x, OUTSIDE)
    else:
        slope = tl.where((x > 0) & (x < last), slope, 0)
        padded = tl.where(x > 0, tl.minimum(x, last), 0)
        if DROPS_NAN:
            padded = tl.where(x == x, padded, OUTSIDE)
    return padded, slope


@triton.jit
def _tap(x: Tile, size: Scalar, weight: Tile, slope: Tile) -> Tap:
    element = x.to(size.dtype)
    return Tap(element, (element >= 0) & (element < size), weight, slope)


@triton.jit
def _cubic(distance: Tile, NEAR: tl.constexpr) -> Tuple:
    """The filter and its derivative, at a distance of up to 1 if NEAR, and otherwise of 1 to 2."""
    if NEAR:
        weight = ((SHARPNESS + 2) * distance - (SHARPNESS + 3)) * distance * distance + 1
        slope = (3 * (SHARPNESS + 2) * distance - 2 * (SHARPNESS + 3)) * distance
    else:
        weight = SHARPNESS * (distance - 1) * (distance - 2) * (distance - 2)
        slope = SHARPNESS * (distance - 2) * (3 * distance - 4)
    return weight, slope


@triton.jit
def _taps(component: Tile, size: Scalar, mode: Mode, BACKWARD: tl.constexpr) -> Tuple:
    """A point's taps along one axis. Cubic interpolation pads each tap, and the others pad the point."""
    scale = (size - mode.ALIGN_CORNERS).to(component.dtype) * 0.5
    x = tl.fma(component + 1, scale, tl.full((), 0.0 if mode.ALIGN_CORNERS else -0.5, component.dtype))
    taps: Tuple = ()
    if mode.TAPS == 4:
        floor = tl.floor(x)
        if mode.PADDING != 0:
            # Where all four taps are one element, their slopes would cancel only up to rounding.
            past_border = ((floor <= -2) | (floor >= size)) & (mode.PADDING == 1)
            scale = tl.where(past_border | (size == 1), 0, scale)
        for k in tl.static_range(-1, 3):
            weight, slope = _cubic(x - floor - k if k <= 0 else k - (x - floor), k == 0 or k == 1)
            element, _ = _padded(floor + k, size, mode, False)
            taps = taps + (_tap(element, size, weight, slope * (scale if k <= 0 else -scale)),)
    else:
        x, slope = _padded(x, size, mode, BACKWARD)
        if mode.TAPS == 2:
            floor = tl.floor(x)
            taps = _tap(floor, size, floor + 1 - x, -scale * slope), _tap(floor + 1, size, x - floor, scale * slope)
        else:
            taps = (_tap(libdevice.nearbyint(x), size, tl.full(x.shape, 1, x.dtype), tl.zeros_like(x)),)
    return taps


@triton.jit
def _point_address(image: Image, point: Tuple) -> Pointer:
    """In the first channel. A point's coordinates are innermost first, and end with the batch."""
    return image.data + (offset_of(point, image.strides) + point[len(point) - 1] * image.batch_stride)


@triton.jit
def _all_taps(grid: Image, point: Tuple, mask: Mask, sizes: Tuple, mode: Mode, BACKWARD: tl.constexpr) -> Tuple:
    """For each axis, the taps of these points."""
    axes: Tuple = ()
    for axis in tl.static_range(len(sizes)):
        component = widen(tl.load(_point_address(grid, point) + axis * grid.channel_stride, mask, other=0))
        axes = axes + (_taps(component, sizes[axis], mode, BACKWARD),)
    return axes


@triton.jit
def _neighbour(image: Image, batch: Tile, mask: Mask, axes: Tuple, K: tl.constexpr, SLOPED: tl.constexpr) -> Tuple:
    """The address in the first channel, the mask and the weight of the K-th combination of one tap from each axis.

    Unless SLOPED is None, the weight is differentiated along that axis.
    """
    offset, product = batch * image.batch_stride, 1
    for axis in tl.static_range(len(axes)):
        element, inside, weight, slope = axes[axis][K // len(axes[0]) ** axis % len(axes[0])]
        offset, mask = offset + element.to(batch.dtype) * image.strides[axis], mask & inside
        product = product * (slope if axis == SLOPED else weight)
    return image.data + offset, mask, product


@kernel
def grid_sample(
    pid: Scalar,
    result: Image,
    source: Image,
    grid: Image,
    points: Scalar,
    channels: Scalar,
    channels_per_program: Scalar,
    grid_sizes: Tuple,
    sizes: Tuple,
    mode: Mode,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one block of points in a run of channels. Elements that nearby points share come from cache."""
    block, run = unravel(program_id(pid, WIDE), (tl.cdiv(points, BLOCK),))
    index = block * BLOCK + tl.arange(0, BLOCK)
    point, mask = unravel_unsigned(index, grid_sizes), index < points
    axes, first = _all_taps(grid, point, mask, sizes, mode, False), run * channels_per_program
    for channel in range(first, tl.minimum(first + channels_per_program, channels)):
        total = widen(tl.zeros((BLOCK,), source.data.dtype.element_ty)) * -1  # Only a sum from -0 can copy a -0.
        for k in tl.static_range(mode.TAPS ** len(sizes)):
            address, inside, weight = _neighbour(source, point[len(sizes)], mask, axes, k, None)
            total += weight * widen(tl.load(address + channel * source.channel_stride, inside, other=0))
        store(_point_address(result, point) + channel * result.channel_stride, total, mask)


@kernel
def grid_sample_backward(
    pid: Scalar,
    grad_source: Image,
    grad_grid: Image,
    grad: Image,
    source: Image,
    grid: Image,
    points: Scalar,
    channels: Scalar,
    grid_sizes: Tuple,
    sizes: Tuple,
    mode: Mode,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one block of points in all channels, and adds to `grad_source` atomically unless that is empty.

    The grid's gradient needs only one sum over the channels for each neighbour, of its value times the gradient.
    It takes LANES channels at a time.
    """
    index = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)[:, None]
    point, mask = unravel_unsigned(index, grid_sizes), index < points
    axes, batch = _all_taps(grid, point, mask, sizes, mode, True), point[len(sizes)]
    zeros = widen(tl.zeros((BLOCK, LANES), source.data.dtype.element_ty))
    sums: Tuple = ()
    for _k in tl.static_range(mode.TAPS ** len(sizes)):
        sums = sums + (zeros,)
    for first in range(tl.zeros((), index.dtype), channels, LANES):
        channel = first + tl.arange(0, LANES)[None, :]
        taken = mask & (channel < channels)
        incoming = widen(tl.load(_point_address(grad, point) + channel * grad.channel_stride, taken, other=0))
        added: Tuple = ()
        for k in tl.static_range(len(sums)):
            address, inside, weight = _neighbour(source, batch, taken, axes, k, None)
            value = widen(tl.load(address + channel * source.channel_stride, inside, other=0))
            added = added + (sums[k] + value * incoming,)
        sums = added
        if len(grad_source) > 0:
            for k in tl.static_range(len(sums)):
                address, inside, weight = _neighbour(grad_source, batch, taken, axes, k, None)
                tl.atomic_add(address + channel * grad_source.channel_stride, weight * incoming, inside, sem="relaxed")
    for axis in tl.static_range(len(sizes)):
        total = zeros
        if mode.TAPS > 1:
            for k in tl.static_range(len(sums)):
                address, inside, weight = _neighbour(source, batch, mask, axes, k, axis)
                total += weight * tl.where(inside, sums[k], 0)
        component = tl.sum(total, 1, keep_dims=True)
        store(_point_address(grad_grid, point) + axis * grad_grid.channel_stride, component, mask)


def _image(x: Tensor) -> Image:
    return Image(pointer(x, 1), x.strides[0], x.strides[1], x.strides[:1:-1])


def _interleaved_image(x: Tensor) -> Image:
    """With channels last, and with the hints that allow whole vectors of them."""
    batch_stride, _, *strides = (integer(stride, MIN_LANES) for stride in x.strides)
    return Image(pointer(x), batch_stride, const(1), strides[::-1])


def _components(grid: Tensor) -> Image:
    return _image(grid.permute([0, grid.ndim - 1, *range(1, grid.ndim - 1)]))


def _block(plan: Builder, source: Tensor, mode: Mode) -> int:
    return plan.device.block(WARPS, min(max(LOADS_PER_THREAD // mode.TAPS ** (source.ndim - 2), 1), 4))


def apply(plan: Builder, result: Tensor, source: Tensor, grid: Tensor, mode: Mode) -> Tensor:
    """Write all of `result`. No tensor may be empty."""
    points, channels, block = math.prod(grid.shape[:-1]), source.shape[1], _block(plan, source, mode)
    blocks = ceil_div(points, block)
    per_program = least(greatest(channels * blocks // (PROGRAMS_PER_CORE * plan.device.cores), 1), channels)
    plan.launch(
        grid_sample,
        blocks * ceil_div(channels, per_program),
        _image(result),
        _image(source),
        _components(grid),
        points,
        channels,
        per_program,
        grid.shape[-2:0:-1],
        source.shape[:1:-1],
        constant_fields(mode),
        warps=WARPS,
        BLOCK=block,
        WIDE=needs_wide(result, source, grid),
    )
    return result


def interleaves(source: Tensor, grid: Tensor, mode: Mode) -> bool:
    """Whether the source's gradient is better summed with channels last, even if that takes copies.

    Atomics take a turn for each sector that they touch, and in a single plane scattered points share none. But
    those of a smooth grid do, so the copies pay only in half precision or for the 16 taps of a bicubic point.
    """
    channels, taps = source.shape[1], math.prod(grid.shape[:-1]) * mode.TAPS ** (source.ndim - 2)
    pays = (source.dtype in HALVES or mode.TAPS == 4 or source.strides[1] == 1) and channels % MIN_LANES == 0
    return pays and taps * channels >= greatest(MIN_TERMS, MIN_TERMS_PER_ELEMENT * source.numel)


def threads_per_point(plan: Builder, source: Tensor, grid: Tensor) -> int:
    """In planes. Where the points are too few to fill the chip, several threads share out each one's channels."""
    wanted = THREADS_PER_CORE * plan.device.cores // math.prod(grid.shape[:-1])
    return power_of_two(least(least(wanted, source.shape[1]), MAX_LANES))


def backward(
    plan: Builder, grad_source: Tensor | None, grad_grid: Tensor, grad: Tensor, source: Tensor, grid: Tensor, mode: Mode
) -> None:
    """Write all of both gradients. That of a half-precision source is summed in an fp32 copy."""
    total, dtype, points = grad_source, opmath(source.dtype), math.prod(grid.shape[:-1])
    if grad_source and interleaves(source, grid, mode):
        order, image, vector = channels_last(source.ndim), _interleaved_image, LANES_PER_THREAD
        grad, source = (pointwise.contiguous(plan, x, order) for x in (grad, source))
        lanes = int(gcd(source.shape[1], MAX_LANES))
    else:
        order, image, vector, lanes = None, _image, 1, threads_per_point(plan, source, grid)
    if grad_source and (order or dtype is not source.dtype):
        total = plan.empty(source.shape, dtype, dense_strides(source.shape, order))
    if total:
        pointwise.fill(plan, total, 0)
    block = plan.device.block(WARPS, vector) // lanes
    plan.launch(
        grid_sample_backward,
        ceil_div(points, block),
        image(total) if total else (),
        _components(grad_grid),
        image(grad),
        image(source),
        _components(grid),
        points,
        integer(source.shape[1], vector),
        grid.shape[-2:0:-1],
        source.shape[:1:-1],
        constant_fields(mode),
        warps=WARPS,
        BLOCK=block,
        LANES=lanes,
        WIDE=needs_wide(grad, source, grid),
    )
    if grad_source and total and total is not grad_source:
        pointwise.copy(plan, grad_source, total)
