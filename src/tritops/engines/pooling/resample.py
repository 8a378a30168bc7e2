"""Weighted sums over a window along each of a tensor's last axes: average pooling, interpolation and their gradients.

Every output gathers its inputs, so no gradient needs atomics. A plane is what one channel holds, and a position is one
output of a plane. All planes have the same windows, so a thread looks up a position's windows and weights once and uses
them for several planes: distant ones in a contiguous tensor, and a vector of them with channels last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    kernel,
    program_id,
    store,
    unravel,
    unravel_unsigned,
)
from tritops.engines.layout import SMALL, ceil_div, channels_last, needs_wide, power_of_two
from tritops.engines.pooling.interpolation import InterpolationWindow
from tritops.runtime.compilation.variants import Const, const, word
from tritops.runtime.device import Device
from tritops.runtime.dtypes import TRITON_NAMES, dtype_name
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, constant_fields, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor, dense_strides

WARPS = 4
UNROLLED_TAPS = 9  # All of a 3 by 3 window is in flight at once. More would cost occupancy.
TAPS_PER_LANE = 4  # Lanes share a longer window, so that a warp's load touches few lines.
VECTORS_PER_LINE = 8  # With channels last a tile is one 128-byte line deep, and so spans many overlapping windows.
FEW_PLANES = 8  # Up to here, as in an RGB image, threads lie along positions in either layout.
LARGE_TABLE = 1 << 18  # Entries. Past this a table takes milliseconds to make, and crowds other plans out of the cache.
MAX_TABLE = 1 << 24  # Up to here fp32 holds an index exactly.


class Result(NamedTuple):
    data: Pointer
    plane_stride: Scalar
    position_stride: Scalar


class Source(NamedTuple):
    data: Pointer
    plane_stride: Scalar
    batch_stride: Scalar  # With channels last the batch is part of the position. Otherwise it is part of the plane.


class ResampledAxis(NamedTuple):
    """An `InterpolationWindow` as the kernel gets it."""

    table: Pointer  # See `InterpolationWindow.table`.
    outputs: Scalar  # Also the length of the table's rows.
    stride: Scalar  # In the source.
    taps: Scalar
    UNROLL: tl.constexpr  # The taps that a thread loads in one iteration.
    LANES: tl.constexpr  # The threads that share a window, and take neighbouring taps.


class Tiling(NamedTuple):
    """The sides of a program's tile."""

    PLANES: tl.constexpr
    POSITIONS: tl.constexpr
    LANES: tl.constexpr  # Those of the innermost axis. The other axes have one.


@triton.jit
def _load(address: Pointer, mask: Mask, ALONG_PLANES: tl.constexpr) -> Tile:
    """Where no dimension is known to be contiguous, Triton 3.6 lays threads along the first, which is the planes.

    To lay them along the positions, the tile is flattened for the load.
    """
    if ALONG_PLANES:
        x = tl.load(address, mask, other=0)
    else:
        mask = mask & tl.full(address.shape, 1, tl.int1)
        x = tl.load(tl.reshape(address, (address.numel,)), tl.reshape(mask, (address.numel,)), other=0)
        x = tl.reshape(x, address.shape)
    return x


@triton.jit
def _weighted_sum(
    corner: Pointer,
    mask: Mask,
    windows: Tuple,
    axes: Tuple,
    AXIS: tl.constexpr,
    ALONG_PLANES: tl.constexpr,
    SELF: tl.constexpr,
) -> Tile:
    """The sum over this axis and, by recursion, over those inside it. Each lane gets a partial sum.

    SELF is this function: Triton 3.4 cannot hash one that names itself.
    """
    weights, length = windows[AXIS]
    UNROLL: tl.constexpr = axes[AXIS].UNROLL
    LANES: tl.constexpr = axes[AXIS].LANES
    total = tl.zeros(corner.shape, weights.dtype.element_ty) * -1  # Only a sum that starts at -0 can copy a -0.
    for done in range(0, axes[AXIS].taps, UNROLL * LANES):
        for k in tl.static_range(UNROLL):
            tap = done + k * LANES
            if LANES > 1:
                tap += tl.arange(0, LANES)[None, :]
            weight = _load(weights + tap * axes[AXIS].outputs, tap < length, ALONG_PLANES)
            address, inside = corner + tap * axes[AXIS].stride, mask & (tap < length)
            if AXIS > 0:
                term = SELF(address, inside, windows, axes, AXIS - 1, ALONG_PLANES, SELF)
            else:
                term = _load(address, inside, ALONG_PLANES)
            total += weight * term.to(total.dtype)
    return total


@kernel
def resample(
    pid: Scalar,
    result: Result,
    source: Source,
    planes: Scalar,
    positions: Scalar,
    sizes: Tuple,
    axes: Tuple,
    tile: Tiling,
    ALONG_PLANES: tl.constexpr,
    EVEN_PLANES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one tile of planes by positions, and reads an input once for each window that holds it.

    Programs follow the order of memory, so the inputs that windows share come from cache. `sizes` unravels a position,
    and `axes` has a `ResampledAxis` for each axis, both innermost first. With ALONG_PLANES, neighbouring threads and
    programs take neighbouring planes. With EVEN_PLANES, no tile reaches past the last plane.
    """
    if ALONG_PLANES:
        plane_block, position_block = unravel(program_id(pid, WIDE), (tl.cdiv(planes, tile.PLANES),))
    else:
        position_block, plane_block = unravel(program_id(pid, WIDE), (tl.cdiv(positions, tile.POSITIONS),))
    plane = plane_block * tile.PLANES + tl.arange(0, tile.PLANES)[:, None, None]
    position = position_block * tile.POSITIONS + tl.arange(0, tile.POSITIONS)[:, None]
    coordinates, mask = unravel_unsigned(position, sizes), position < positions
    offset = tl.zeros(position.shape, position.dtype)
    if len(coordinates) > len(axes):  # The coordinate that follows the axes is the batch.
        offset = coordinates[len(axes)] * source.batch_stride
    windows: Tuple = ()
    for k in tl.static_range(len(axes)):
        # This output's column of the table has its first input, the number of its inputs, and then their weights.
        column = axes[k].table + coordinates[k]
        offset += _load(column, mask, ALONG_PLANES).to(tl.int32) * axes[k].stride
        length = _load(column + axes[k].outputs, mask, ALONG_PLANES).to(tl.int32)
        weights = column + 2 * axes[k].outputs
        windows = windows + ((weights, length),)
    mask = mask[None, :, :]
    if not EVEN_PLANES:
        mask = mask & (plane < planes)
    corner = source.data + (offset + plane * source.plane_stride)
    corner = tl.broadcast_to(corner, (tile.PLANES, tile.POSITIONS, tile.LANES))
    total = _weighted_sum(corner, mask, windows, axes, len(axes) - 1, ALONG_PLANES, _weighted_sum)
    if tile.LANES > 1:
        total = tl.sum(total, 2, keep_dims=True)
    store(result.data + (plane * result.plane_stride + position * result.position_stride), total, mask)


def _tiling(
    device: Device, windows: Sequence[InterpolationWindow], planes: int, positions: int, vector: int, planes_last: bool
) -> Tiling:
    """The tile of a large call. The windows are innermost first."""
    inner, taps = windows[0], math.prod(window.taps for window in windows)
    spacing = power_of_two(min(inner.taps, ceil_div(inner.inputs, inner.outputs)))  # Between neighbouring windows.
    lanes = max(min(spacing // TAPS_PER_LANE, device.lanes // (VECTORS_PER_LINE if planes_last else 1)), 1)
    # The fewer taps an output has, the more outputs a thread needs to keep memory busy, if there are enough.
    per_thread = max(vector, 4) * (4 if taps == 1 else 2 if taps <= 4 else 1)
    available = power_of_two(planes * positions * lanes // (device.cores * device.block(4 * WARPS, 1)))
    area = device.block(WARPS, max(min(per_thread, available), vector)) // lanes
    if planes_last:
        depth = min(power_of_two(planes), max(VECTORS_PER_LINE * vector, 32), area)
    else:
        depth = min(area // min(power_of_two(positions), device.block(WARPS, 1) // lanes), power_of_two(planes))
    return Tiling(depth, area // depth, lanes)


def _table(plan: Builder, window: InterpolationWindow, result: Tensor) -> Argument:
    """A pointer to the window's table on the device. Its indices are floats, like its weights."""
    entries, dtype = (window.taps + 2) * window.outputs, torch.promote_types(result.dtype, torch.float32)
    require(max(entries, window.inputs) <= MAX_TABLE, "axis too long")
    plan.slower_if(entries > LARGE_TABLE, "a long axis")
    slots = plan.table(window.table().astype(dtype_name(dtype)).tobytes()).slots
    return Argument(word("*" + TRITON_NAMES[dtype], dtype.itemsize), slots)


def apply(plan: Builder, result: Tensor, source: Tensor, windows: Sequence[InterpolationWindow]) -> Tensor:
    """Write all of `result`, which is contiguous or has channels last. The last window is for the last axis."""
    if not result.numel:
        return result
    rank, windows = len(windows), windows[::-1]
    # A result of one position is in both layouts at once, and then the source decides.
    single = result.ndim == rank + 2 and math.prod(result.shape[2:]) == 1
    planes_last = not result.is_contiguous() or (single and source.strides[1] == 1 and not source.is_contiguous())
    order = channels_last(result.ndim) if planes_last else None
    source, strides = pointwise.contiguous(plan, source, order), dense_strides(source.shape, order)
    planes = result.shape[1] if planes_last else math.prod(result.shape[:-rank])
    positions, wide = result.numel // planes, needs_wide(result, source)
    small = max(result.numel, source.numel) <= SMALL
    vector = gcd(planes, VECTOR_BYTES // result.dtype.itemsize) if planes_last and not small else 1

    def stride(step: int, innermost: bool = False) -> Const | Argument:
        return const(1) if innermost and not small else integer(step, vector, wide)

    if small:
        tile = Tiling(FEW_PLANES, plan.device.block(WARPS, 4) // FEW_PLANES, 1)
    else:
        tile = _tiling(plan.device, windows, planes, positions, vector, planes_last)
    axes, budget = [], 1 if small else UNROLLED_TAPS
    for k, window in enumerate(windows):
        lanes = 1 if k else tile.LANES
        steps = ceil_div(window.taps, lanes)
        unroll = max(count for count in range(1, budget + 1) if steps % count == 0)
        # An axis that is unrolled whole needs no loop, and leaves the rest of the budget to the next one.
        budget = budget // unroll if unroll == steps else 1
        taps = const(unroll * lanes) if unroll == steps and not small else window.taps
        step = stride(strides[-1 - k], innermost=not (k or planes_last))
        table = _table(plan, window, result)
        axes.append(ResampledAxis(table, window.outputs, step, taps, const(unroll), const(lanes)))
    plan.launch(
        resample,
        ceil_div(planes, tile.PLANES) * ceil_div(positions, tile.POSITIONS),
        Result(
            pointer(result, vector),
            plane_stride=stride(1 if planes_last else positions, innermost=planes_last),
            position_stride=stride(planes if planes_last else 1, innermost=not planes_last),
        ),
        Source(pointer(source, vector), stride(strides[-1 - rank], innermost=planes_last), stride(strides[0])),
        integer(planes, vector),
        positions,
        [window.outputs for window in windows][: rank if planes_last or small else -1],
        axes,
        constant_fields(tile),
        warps=WARPS,
        ALONG_PLANES=planes_last and not small and (vector > 1 or planes > FEW_PLANES),
        EVEN_PLANES=planes % tile.PLANES == 0 and not small,
        WIDE=wide,
    )
    return result


def along(
    plan: Builder, result: Tensor, source: Tensor, dim: int, window: InterpolationWindow, order: Sequence[int]
) -> None:
    """One dimension of tensors that are both dense in `order`. Whatever lies inside it counts as channels."""
    place = list(order).index(dim)
    outer, inner = (math.prod(source.shape[each] for each in dims) for dims in (order[:place], order[place + 1 :]))
    shapes = [(outer, inner, size) for size in (window.outputs, window.inputs)]
    views = [x.view(shape, dense_strides(shape, channels_last(3))) for x, shape in zip((result, source), shapes)]
    apply(plan, views[0], views[1], [window])
