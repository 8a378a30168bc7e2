"""Applies a band along each of a tensor's last axes. Every output gathers its inputs, so no gradient needs atomics.

A plane is what one channel holds. All planes are mapped alike, so a thread looks up a position's runs and weights once
and uses them for several planes: distant ones in a contiguous tensor, and a vector of them with channels last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, store, unravel
from tritops.engines.layout import SMALL, ceil_div, channels_last, needs_wide, power_of_two
from tritops.engines.pooling.interpolation import Band
from tritops.runtime.compilation.variants import const, word
from tritops.runtime.device import Device
from tritops.runtime.dtypes import TRITON_NAMES, dtype_name
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, constants, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor, dense_strides

WARPS = 4
UNROLLED_TAPS = 9  # All of a 3 by 3 window is in flight at once. More would cost occupancy.
TAPS_PER_LANE = 4  # Lanes share a longer run, so that a warp's load touches few lines.
LINE_INTERLEAVED = 8  # With channels last a tile is one 128-byte line deep, and so spans many overlapping windows.
FEW_PLANES = 8  # Up to here, as in an RGB image, threads lie along positions in either layout.
LARGE_TABLE = 1 << 18  # Entries. Past this a table takes milliseconds to make, and crowds other plans out of the cache.
MAX_TABLE = 1 << 24  # Up to here fp32 holds an index exactly.


@triton.jit
def unravel_unsigned(index: Tile, sizes: Tuple) -> Tuple:
    """`unravel` for an index that is not negative, in half the instructions."""
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    coordinates: Tuple = ()
    for dim in tl.static_range(len(sizes)):
        coordinates = coordinates + ((index.to(UNSIGNED) % sizes[dim].to(UNSIGNED)).to(index.dtype),)
        index = (index.to(UNSIGNED) // sizes[dim].to(UNSIGNED)).to(index.dtype)
    return coordinates + (index,)


@triton.jit
def _load(at: Pointer, mask: Mask, INTERLEAVED: tl.constexpr) -> Tile:
    """Where no dimension is known to be contiguous, Triton 3.6 lays threads along the first. So it sees only one."""
    if INTERLEAVED:
        x = tl.load(at, mask, other=0)
    else:
        mask = mask & tl.full(at.shape, 1, tl.int1)
        x = tl.load(tl.reshape(at, (at.numel,)), tl.reshape(mask, (at.numel,)), other=0)
        x = tl.reshape(x, at.shape)
    return x


@triton.jit
def _weighted(
    at: Pointer, mask: Mask, runs: Tuple, axes: Tuple, AXIS: tl.constexpr, INTERLEAVED: tl.constexpr, SELF: tl.constexpr
) -> Tile:
    """The weighted sum over this axis and those inside it.

    An axis is its table, outputs, stride in the source and taps, then how many taps are unrolled and side by side.
    SELF is this function: Triton 3.4 cannot hash one that names itself.
    """
    weights, count = runs[AXIS]
    UNROLL: tl.constexpr = axes[AXIS][4]
    LANES: tl.constexpr = axes[AXIS][5]
    total = tl.zeros(at.shape, weights.dtype.element_ty) * -1  # Only a sum that starts at -0 can copy a -0.
    for done in range(0, axes[AXIS][3], UNROLL * LANES):
        for k in tl.static_range(UNROLL):
            tap = done + k * LANES
            if LANES > 1:
                tap += tl.arange(0, LANES)[None, :]
            weight = _load(weights + tap * axes[AXIS][1], tap < count, INTERLEAVED)
            moved, inside = at + tap * axes[AXIS][2], mask & (tap < count)
            if AXIS > 0:
                term = SELF(moved, inside, runs, axes, AXIS - 1, INTERLEAVED, SELF)
            else:
                term = _load(moved, inside, INTERLEAVED)
            total += weight * term.to(total.dtype)
    return total


@kernel
def resample(
    pid: Scalar,
    result: Tuple,
    source: Tuple,
    planes: Scalar,
    positions: Scalar,
    sizes: Tuple,
    axes: Tuple,
    shape: Tuple,
    INTERLEAVED: tl.constexpr,
    WHOLE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A tile is planes by positions by lanes, and tiles follow memory. Inputs that windows share come from cache.

    The result has strides for a plane and a position, and the source for a plane and a batch. With WHOLE, no tile
    reaches past the last plane.
    """
    if INTERLEAVED:
        stack, patch = unravel(program_id(pid, WIDE), (tl.cdiv(planes, shape[0]),))
    else:
        patch, stack = unravel(program_id(pid, WIDE), (tl.cdiv(positions, shape[1]),))
    plane = stack * shape[0] + tl.arange(0, shape[0])[:, None, None]
    position = patch * shape[1] + tl.arange(0, shape[1])[:, None]
    coordinates, inside = unravel_unsigned(position, sizes), position < positions
    offset = tl.zeros(position.shape, position.dtype)
    if len(coordinates) > len(axes):
        offset = coordinates[len(axes)] * source[2]
    runs: Tuple = ()
    for k in tl.static_range(len(axes)):
        column = axes[k][0] + coordinates[k]
        offset += _load(column, inside, INTERLEAVED).to(tl.int32) * axes[k][2]
        count = _load(column + axes[k][1], inside, INTERLEAVED).to(tl.int32)
        runs = runs + ((column + 2 * axes[k][1], count),)
    inside = inside[None, :, :]
    if not WHOLE:
        inside = inside & (plane < planes)
    corner = tl.broadcast_to(source[0] + (offset + plane * source[1]), (shape[0], shape[1], shape[2]))
    total = _weighted(corner, inside, runs, axes, len(axes) - 1, INTERLEAVED, _weighted)
    if shape[2] > 1:
        total = tl.sum(total, 2, keep_dims=True)
    store(result[0] + (plane * result[1] + position * result[2]), total, inside)


class _Tiling(NamedTuple):
    planes: int
    positions: int
    lanes: int  # Threads that share a run of the innermost axis.


def _tiling(device: Device, bands: Sequence[Band], planes: int, positions: int, vector: int, deep: bool) -> _Tiling:
    """`deep` says that planes are innermost in memory."""
    inner, taps = bands[0], math.prod(band.taps for band in bands)
    apart = power_of_two(min(inner.taps, ceil_div(inner.inputs, inner.outputs)))
    lanes = max(min(apart // TAPS_PER_LANE, device.lanes // (LINE_INTERLEAVED if deep else 1)), 1)
    # The fewer taps an output has, the more outputs a thread needs to keep memory busy, if there are enough.
    per_thread = max(vector, 4) * (4 if taps == 1 else 2 if taps <= 4 else 1)
    available = power_of_two(planes * positions * lanes // (device.cores * device.block(4 * WARPS, 1)))
    area = device.block(WARPS, max(min(per_thread, available), vector)) // lanes
    if deep:
        depth = min(power_of_two(planes), max(LINE_INTERLEAVED * vector, 32), area)
    else:
        depth = min(area // min(power_of_two(positions), device.block(WARPS, 1) // lanes), power_of_two(planes))
    return _Tiling(depth, area // depth, lanes)


def _table(plan: Builder, band: Band, result: Tensor) -> Argument:
    entries, dtype = (band.taps + 2) * band.outputs, torch.promote_types(result.dtype, torch.float32)
    require(max(entries, band.inputs) <= MAX_TABLE, "axis too long")
    plan.slower_if(entries > LARGE_TABLE, "a long axis")
    slots = plan.table(band.table().astype(dtype_name(dtype)).tobytes()).slots
    return Argument(word("*" + TRITON_NAMES[dtype], dtype.itemsize), slots)


def apply(plan: Builder, result: Tensor, source: Tensor, bands: Sequence[Band]) -> Tensor:
    """Write all of `result`, which is contiguous or has channels last. The last band is for the last axis."""
    if not result.numel:
        return result
    rank, bands = len(bands), bands[::-1]
    # A result of one position is in both layouts at once, and then the source decides.
    single = result.ndim == rank + 2 and math.prod(result.shape[2:]) == 1
    deep = not result.is_contiguous() or (single and source.strides[1] == 1 and not source.is_contiguous())
    order = channels_last(result.ndim) if deep else None
    strides = dense_strides(source.shape, order)
    if not source.is_contiguous(order):
        source = pointwise.copy(plan, plan.empty(source.shape, source.dtype, strides), source)
    planes = result.shape[1] if deep else math.prod(result.shape[:-rank])
    positions, wide = result.numel // planes, needs_wide(result, source)
    small = max(result.numel, source.numel) <= SMALL
    vector = gcd(planes, VECTOR_BYTES // result.dtype.itemsize) if deep and not small else 1

    def stride(step: int, unit: bool = False) -> object:
        return const(1) if unit and not small else integer(step, vector, wide)

    if small:
        tiling = _Tiling(FEW_PLANES, plan.device.block(WARPS, 4) // FEW_PLANES, 1)
    else:
        tiling = _tiling(plan.device, bands, planes, positions, vector, deep)
    axes, budget = [], 1 if small else UNROLLED_TAPS
    for k, band in enumerate(bands):
        lanes = 1 if k else tiling.lanes
        steps = ceil_div(band.taps, lanes)
        unroll = max(count for count in range(1, budget + 1) if steps % count == 0)
        budget = budget // unroll if unroll == steps else 1
        taps = const(unroll * lanes) if unroll == steps and not small else band.taps
        step = stride(strides[-1 - k], not (k or deep))
        axes.append((_table(plan, band, result), band.outputs, step, taps, const(unroll), const(lanes)))
    plan.launch(
        resample,
        ceil_div(planes, tiling.planes) * ceil_div(positions, tiling.positions),
        (pointer(result, vector), stride(1 if deep else positions, deep), stride(planes if deep else 1, not deep)),
        (pointer(source, vector), stride(strides[-1 - rank], deep), stride(strides[0])),
        integer(planes, vector),
        positions,
        [band.outputs for band in bands][: rank if deep or small else -1],
        axes,
        constants(*tiling),
        warps=WARPS,
        INTERLEAVED=deep and not small and (vector > 1 or planes > FEW_PLANES),
        WHOLE=planes % tiling.planes == 0 and not small,
        WIDE=wide,
    )
    return result
