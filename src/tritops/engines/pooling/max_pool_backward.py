"""The gradient of max pooling, without atomics.

Each element of the result is the sum of the gradients of the windows that chose it. One kernel gathers that sum for
every element. The other zeroes the result, and computes the sum only for the elements that were chosen.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from tritops.engines.language import Mask, Pointer, Scalar, Tile, kernel, program_id, store, unravel, widen
from tritops.engines.layout import ceil_div, needs_wide
from tritops.engines.pooling.volumes import (
    DHW,
    NCDHW,
    FlatOrder,
    Hints,
    Volume,
    address,
    coordinates_of,
    require_32_bits,
)
from tritops.engines.pooling.windows import Axis, KernelAxis, covering_windows, window_start
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields, integer
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

GATHER_WARPS = 4
SCATTER_WARPS = 16
MAX_OVERLAP = 32  # The windows that may share an element, each of which is an unrolled load.
SMALL_OVERLAP = 3  # Small calls unroll at least this many sliding windows along an axis, so that they share kernels.
SLAB_PER_THREAD = 32  # Elements zeroed before the barrier: all programs' slabs must still be in the L2 cache after it.


@triton.jit
def _gradient_at(element: NCDHW, mask: Mask, grad: Volume, indices: Volume, axes: DHW, overlap: DHW) -> Tile:
    """The sum over the windows that chose an element, in a fixed order and in at least fp32."""
    first_d, last_d = covering_windows(element.depth, axes.depth)
    first_h, last_h = covering_windows(element.height, axes.height)
    first_w, last_w = covering_windows(element.width, axes.width)
    in_channel = (element.depth * axes.height.size + element.height) * axes.width.size + element.width
    total = widen(tl.zeros(mask.shape, grad.data.dtype.element_ty))
    for k in tl.static_range(overlap.depth * overlap.height * overlap.width):
        d = first_d + k // (overlap.height * overlap.width)
        h = first_h + k // overlap.width % overlap.height
        w = first_w + k % overlap.width
        window = NCDHW(element.batch, element.channel, d, h, w)
        inside = mask & (d <= last_d) & (h <= last_h) & (w <= last_w)
        chosen = tl.load(address(indices, window), inside, other=-1).to(tl.int32) == in_channel
        total += tl.where(chosen, widen(tl.load(address(grad, window), inside)), 0)
    return total


@kernel
def max_pool_gather(
    pid: Scalar,
    result: Pointer,
    grad: Volume,
    indices: Volume,
    order: FlatOrder,
    axes: DHW,
    overlap: DHW,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program writes one block of the result. Each element reads the index and gradient of every window over it.

    With channels last, a vector of channels shares the arithmetic that finds those windows.
    """
    index = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    mask = index < order.numel
    store(result + index, _gradient_at(coordinates_of(index, order), mask, grad, indices, axes, overlap), mask)


@triton.jit
def _slab_start(first_slice: Scalar, depth: KernelAxis, area: Scalar) -> Scalar:
    """The offset in the result at which a slice's windows start, or its channel does if it is the first there."""
    window = first_slice % depth.windows
    start = tl.where(window == 0, 0, tl.minimum(window_start(window, depth), depth.size))
    return (first_slice // depth.windows * depth.size + start) * area


@kernel
def max_pool_scatter(
    pid: Scalar,
    result: Pointer,
    grad: Volume,
    indices: Volume,
    channels: Scalar,
    slices: Scalar,
    slices_per_program: Scalar,
    area: Scalar,
    axes: DHW,
    overlap: DHW,
    ZERO_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program zeroes one contiguous slab of the result, then writes the elements in it that a window chose.

    A slice is all the windows at one depth of one channel, and slices are numbered through all batches and channels.
    The slab runs from the start of the program's first slice to that of the next program's. Where windows do not
    overlap, each index and each gradient is read once. `area` is the result's height times its width.
    """
    first = program_id(pid, WIDE) * slices_per_program
    stop = tl.minimum(first + slices_per_program, slices)
    begin, end = _slab_start(first, axes.depth, area), _slab_start(stop, axes.depth, area)
    for done in range(0, end - begin, ZERO_BLOCK):
        offset = begin + done + tl.arange(0, ZERO_BLOCK)
        tl.store(result + offset, 0, offset < end)
    tl.debug_barrier()
    per_slice = axes.height.windows * axes.width.windows
    # The windows of earlier slices may reach into this slab.
    earliest = first - tl.minimum(first % axes.depth.windows, overlap.depth - 1)
    for done in range(0, (stop - earliest) * per_slice, BLOCK):
        index = earliest * per_slice + done + tl.arange(0, BLOCK)
        mask = index < stop * per_slice
        w, h, d, channel, batch = unravel(
            index, (axes.width.windows, axes.height.windows, axes.depth.windows, channels)
        )
        window = NCDHW(batch, channel, d, h, w)
        chosen = tl.load(address(indices, window), mask, other=0).to(tl.int32)
        target = (batch * channels + channel) * axes.depth.size * area + chosen
        mask = mask & (target >= begin) & (target < end) & (chosen >= 0)
        if overlap.depth * overlap.height * overlap.width == 1:
            total = tl.load(address(grad, window), mask)
        else:
            # All the windows that chose an element store the same sum, so their order does not matter.
            w, h, d = unravel(chosen, (axes.width.size, axes.height.size))
            total = _gradient_at(NCDHW(batch, channel, d, h, w), mask, grad, indices, axes, overlap)
        store(result + target, total, mask)


def apply(plan: Builder, result: Tensor, grad: Tensor, indices: Tensor, axes: Sequence[Axis]) -> None:
    """Write all of a dense `result`. Each index must lie in its window, as those of the forward op do."""
    require_32_bits(axes)
    require(math.prod(axis.max_overlap for axis in axes) <= MAX_OVERLAP, "windows overlap too much")
    hints, wide, device = Hints(result), needs_wide(result, grad, indices), plan.device
    overlap = [max(axis.max_overlap, SMALL_OVERLAP if not axis.is_adaptive and hints.small else 1) for axis in axes]
    operands = hints.strided(grad), hints.strided(indices)
    windows = DHW._make(axis.for_kernel(hints.small) for axis in axes), constant_fields(DHW(*overlap))
    (depth, height, width), (batch, channels, pooled_depth, _, _) = axes, grad.shape
    slices, slab = batch * channels * pooled_depth, device.block(SCATTER_WARPS, SLAB_PER_THREAD)
    # A slice is never split among programs, so a few large ones would leave cores idle.
    few = slices < device.cores and result.numel > slices * slab
    plan.slower_if(few and depth.is_adaptive and result.numel > device.cores * slab, "few planes")
    if few or hints.small or not result.is_contiguous() or depth.dilation > 1:
        block = device.block(GATHER_WARPS, hints.vector)
        arguments = result, *operands, hints.flat_order(result.shape, wide), *windows
        programs = ceil_div(result.numel, block)
        plan.launch(max_pool_gather, programs, *arguments, warps=GATHER_WARPS, BLOCK=block, WIDE=wide)
        return
    vector = VECTOR_BYTES // result.dtype.itemsize
    slices_per_program = max(1, min(slab * slices // result.numel, slices // device.cores))
    plan.launch(
        max_pool_scatter,
        ceil_div(slices, slices_per_program),
        result,
        *operands,
        channels,
        slices,
        slices_per_program,
        integer(height.size * width.size, vector),
        *windows,
        warps=SCATTER_WARPS,
        ZERO_BLOCK=device.block(SCATTER_WARPS, vector),
        BLOCK=device.block(SCATTER_WARPS, 1),
        WIDE=wide,
    )
