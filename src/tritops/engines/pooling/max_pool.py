"""Maxima over windows of a volume, and their gradients, without atomics.

Tensors have five dimensions here: batch, channel and three axes. Pooling in two dimensions has a middle axis of one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritops.engines.division import divisors, unravel_by
from tritops.engines.language import (
    INFINITY,
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    kernel,
    offset_of,
    program_id,
    store,
    unravel,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, channels_last, needs_wide, stride_arguments
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder, constants, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

WARPS = 4
UNROLLED_LOADS = 16  # Loads that a thread has in flight; more would spill registers.
MAX_COVER = 32  # The windows that may share an element, each of which is an unrolled load in the backward kernels.
SCATTER_WARPS = 16
SLAB_PER_THREAD = 32  # Elements zeroed before the barrier: all programs' slabs must still be in the L2 cache after it.


class Axis(NamedTuple):
    """How windows lie along `size` elements. Without a `taps` they adapt, to cover it evenly."""

    size: int
    windows: int
    taps: int = 0
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def longest(self) -> int:
        """At least as many elements as any window has."""
        if self.taps:
            return self.taps
        step = gcd(self.size, self.windows)
        return ceil_div(self.size + self.windows - step, self.windows)

    @property
    def cover(self) -> int:
        """At least as many windows as share any element."""
        if self.taps:
            return ceil_div((self.taps - 1) * self.dilation + 1, self.stride)
        return Axis(self.windows, self.size).longest

    def arguments(self, small: bool) -> tuple[Any, ...]:
        """A large call's window is compiled in, so that dividing by its stride is a multiplication."""
        if self.size == self.windows == 1 and not self.taps:
            return const(1), const(1)
        return (self.size, self.windows, *(self[2:] if small else map(const, self[2:]))) if self.taps else self[:2]


@triton.jit
def _start(window: Tile, axis: Tuple) -> Tile:
    """A window's first element, past any padding."""
    if len(axis) == 2:
        start = window * axis[0] // axis[1]
    else:
        start = window * axis[3] - axis[4]
        start += tl.cdiv(tl.maximum(-start, 0), axis[5]) * axis[5]
    return start


@triton.jit
def _length(window: Tile, axis: Tuple) -> Tile:
    """How many elements a window has, without padding."""
    if len(axis) == 2:
        length = ((window + 1) * axis[0] + axis[1] - 1) // axis[1] - _start(window, axis)
    else:
        stop = tl.minimum(window * axis[3] - axis[4] + (axis[2] - 1) * axis[5] + 1, axis[0])
        length = tl.cdiv(stop - _start(window, axis), axis[5])
    return length


@triton.jit
def _covering(element: Tile, axis: Tuple) -> Tuple:
    """The first and last windows that reach an element."""
    if len(axis) == 2:
        first, last = element * axis[1] // axis[0], ((element + 1) * axis[1] - 1) // axis[0]
    else:
        first = tl.cdiv(tl.maximum(element + axis[4] - (axis[2] - 1) * axis[5], 0), axis[3])
        last = tl.minimum((element + axis[4]) // axis[3], axis[1] - 1)
    return first, last


@triton.jit
def _place(index: Tile, sizes: Tuple, ranks: Tuple) -> Tuple:
    """Batch, channel and axis coordinates of a flat index that runs in memory order."""
    found = unravel_by(index, sizes)
    return found[ranks[0]], found[ranks[1]], found[ranks[2]], found[ranks[3]], found[ranks[4]]


@triton.jit
def _at(tensor: Tuple, n: Tile, c: Tile, d: Tile, h: Tile, w: Tile) -> Pointer:
    return tensor[0] + (n * tensor[1][0] + c * tensor[1][1] + d * tensor[1][2] + h * tensor[1][3] + w * tensor[1][4])


@triton.jit
def _result_at(tensor: Tuple, index: Tile, place: Tuple) -> Pointer:
    """A tensor without strides lies in the order of the flat index."""
    if len(tensor) == 1:
        at = tensor[0] + index
    else:
        at = _at(tensor, place[0], place[1], place[2], place[3], place[4])
    return at


@kernel
def max_pool(
    pid: Scalar,
    values: Tuple,
    indices: Tuple,
    source: Tuple,
    numel: Scalar,
    sizes: Tuple,
    ranks: Tuple,
    axes: Tuple,
    longest: Tuple,
    steps: Tuple,
    unroll: Tuple,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A thread scans whole windows in PyTorch's order, so the first maximum and the last NaN win."""
    index = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    mask = index < numel
    n, c, od, oh, ow = _place(index, sizes, ranks)
    d0, h0, w0 = _start(od, axes[0]), _start(oh, axes[1]), _start(ow, axes[2])
    depth, height, width = _length(od, axes[0]), _length(oh, axes[1]), _length(ow, axes[2])
    best = widen(tl.full((BLOCK,), -INFINITY, source[0].dtype.element_ty))
    found = tl.zeros((BLOCK,), tl.int32)  # Relative to the window's corner, so it is the same for all lanes at a step.
    corner, zero = _at(source, n, c, d0, h0, w0), tl.zeros((), index.dtype)  # Offsets are as wide as the index.
    for d_base in range(0, longest[0], unroll[0]):
        for h_base in range(0, longest[1], unroll[1]):
            for w_base in range(0, longest[2], unroll[2]):
                for k in tl.static_range(unroll[0] * unroll[1] * unroll[2]):
                    d = d_base + k // (unroll[1] * unroll[2])
                    h = h_base + k // unroll[2] % unroll[1]
                    w = w_base + k % unroll[2]
                    inside = mask & (d < depth) & (h < height) & (w < width)
                    at = corner + offset_of(
                        (zero + d * steps[0], zero + h * steps[1], zero + w * steps[2]), source[1][2:]
                    )
                    x = widen(tl.load(at, inside, other=-INFINITY))
                    wins = (x > best) | (x != x)
                    best = tl.where(wins, x, best)
                    found = tl.where(
                        wins, (d * steps[0] * axes[1][0] + h * steps[1]) * axes[2][0] + w * steps[2], found
                    )
    store(_result_at(values, index, (n, c, od, oh, ow)), best, mask)
    store(_result_at(indices, index, (n, c, od, oh, ow)), (d0 * axes[1][0] + h0) * axes[2][0] + w0 + found, mask)


@triton.jit
def _gradient_at(place: Tuple, mask: Mask, grad: Tuple, indices: Tuple, axes: Tuple, cover: Tuple) -> Tile:
    """The sum, in a fixed order and at least fp32, over the windows that chose an element."""
    n, c, d, h, w = place
    d0, d1 = _covering(d, axes[0])
    h0, h1 = _covering(h, axes[1])
    w0, w1 = _covering(w, axes[2])
    element = (d * axes[1][0] + h) * axes[2][0] + w
    total = widen(tl.zeros(mask.shape, grad[0].dtype.element_ty))
    for k in tl.static_range(cover[0] * cover[1] * cover[2]):
        od, oh, ow = d0 + k // (cover[1] * cover[2]), h0 + k // cover[2] % cover[1], w0 + k % cover[2]
        inside = mask & (od <= d1) & (oh <= h1) & (ow <= w1)
        chosen = tl.load(_at(indices, n, c, od, oh, ow), inside, other=-1).to(tl.int32) == element
        total += tl.where(chosen, widen(tl.load(_at(grad, n, c, od, oh, ow), inside)), 0)
    return total


@kernel
def max_pool_gather(
    pid: Scalar,
    result: Pointer,
    grad: Tuple,
    indices: Tuple,
    numel: Scalar,
    sizes: Tuple,
    ranks: Tuple,
    axes: Tuple,
    cover: Tuple,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Every element asks the windows that reach it. With channels last, a vector of channels shares the arithmetic."""
    index = program_id(pid, WIDE) * BLOCK + tl.arange(0, BLOCK)
    mask = index < numel
    store(result + index, _gradient_at(_place(index, sizes, ranks), mask, grad, indices, axes, cover), mask)


@triton.jit
def _layer_offset(layer: Scalar, axes: Tuple, area: Scalar) -> Scalar:
    """Where the elements owned by a layer of windows begin. Layers are counted through all batches and channels."""
    window = layer % axes[0][1]
    start = tl.where(window == 0, 0, tl.minimum(_start(window, axes[0]), axes[0][0]))
    return (layer // axes[0][1] * axes[0][0] + start) * area


@kernel
def max_pool_scatter(
    pid: Scalar,
    result: Pointer,
    grad: Tuple,
    indices: Tuple,
    channels: Scalar,
    layers: Scalar,
    span: Scalar,
    area: Scalar,
    axes: Tuple,
    cover: Tuple,
    ZEROS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program owns the contiguous slab under `span` layers of windows. It zeroes it, then adds what was chosen."""
    first = program_id(pid, WIDE) * span
    last = tl.minimum(first + span, layers)
    begin, end = _layer_offset(first, axes, area), _layer_offset(last, axes, area)
    for done in range(0, end - begin, ZEROS):
        offset = begin + done + tl.arange(0, ZEROS)
        tl.store(result + offset, 0, offset < end)
    tl.debug_barrier()
    per_layer = axes[1][1] * axes[2][1]
    lowest = first - tl.minimum(first % axes[0][1], cover[0] - 1)  # Earlier windows may reach into this slab.
    for done in range(0, (last - lowest) * per_layer, BLOCK):
        index = lowest * per_layer + done + tl.arange(0, BLOCK)
        mask = index < last * per_layer
        ow, oh, od, c, n = unravel(index, (axes[2][1], axes[1][1], axes[0][1], channels))
        element = tl.load(_at(indices, n, c, od, oh, ow), mask, other=0).to(tl.int32)
        target = (n * channels + c) * axes[0][0] * area + element
        mask = mask & (target >= begin) & (target < end) & (element >= 0)
        if cover[0] * cover[1] * cover[2] == 1:
            total = tl.load(_at(grad, n, c, od, oh, ow), mask)
        else:
            w, h, d = unravel(element, (axes[2][0], axes[1][0]))
            total = _gradient_at((n, c, d, h, w), mask, grad, indices, axes, cover)
        store(result + target, total, mask)


class _Hints:
    """How much a call's kernel is told at compile time: nothing for a small one, so that those share kernels."""

    def __init__(self, volume: Tensor) -> None:
        self.small, vector = volume.numel <= SMALL, VECTOR_BYTES // volume.dtype.itemsize
        self.order = channels_last(5) if volume.strides[1] == 1 and not volume.is_contiguous() else range(5)
        # Neighbouring elements share their windows only when channels are innermost.
        self.vector = vector if self.order[-1] == 1 and volume.shape[1] % vector == 0 and not self.small else 1

    def walk(self, shape: Sequence[int], wide: bool) -> tuple[Any, ...]:
        """The numel, sizes and ranks of `_place`."""
        inner = list(reversed(self.order))
        # The compiler sees whole vectors only through a plain division.
        plain = self.small or self.vector > 1 or wide
        sizes: list[tuple[Any, ...]] = []
        for dim in inner[:-1]:
            if shape[dim] == 1 and not self.small:
                sizes += divisors([const(1)], plain=True)
            else:
                sizes += divisors([integer(shape[dim], self.vector if dim == 1 else 1) if plain else shape[dim]], plain)
        return integer(math.prod(shape), self.vector), sizes, [const(inner.index(dim)) for dim in range(5)]

    def is_in_order(self, tensor: Tensor) -> bool:
        return not self.small and tensor.is_contiguous(self.order)

    def strided(self, tensor: Tensor) -> tuple[Any, ...]:
        if self.small:
            return pointer(tensor, 1), tensor.strides
        strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.strides)]
        return tensor, stride_arguments(strides, self.vector, 1 if strides[1] == 1 else 4)


def _check(axes: Sequence[Axis]) -> None:
    require(math.prod(axis.size for axis in axes) < INT32_LIMIT, "volume too large")
    require(all(axis.size * (axis.windows + 1) < INT32_LIMIT for axis in axes), "volume too large")


def maxima(plan: Builder, values: Tensor, indices: Tensor, source: Tensor, axes: Sequence[Axis]) -> None:
    _check(axes)
    hints = _Hints(source)
    unroll, budget = [1, 1, 4], UNROLLED_LOADS // min(hints.vector, 2)
    # An outer axis unrolls only if the inner ones do so whole, which keeps the scan in order.
    for dim in () if hints.small else (2, 1, 0):
        unroll[dim] = min(axes[dim].longest, budget)
        budget = budget // unroll[dim] if unroll[dim] == axes[dim].longest else 1
    block = plan.device.block(WARPS, hints.vector if hints.vector > 1 or hints.small else 2)
    plan.launch(
        max_pool,
        ceil_div(values.numel, block),
        *[(pointer(x, hints.vector),) if hints.is_in_order(x) else hints.strided(x) for x in (values, indices)],
        hints.strided(source),
        *hints.walk(values.shape, wide := needs_wide(values, source)),
        [axis.arguments(hints.small) for axis in axes],
        [const(n) if axis.longest == n and not hints.small else axis.longest for axis, n in zip(axes, unroll)],
        [axis.dilation if hints.small and axis.taps else const(axis.dilation) for axis in axes],
        constants(*unroll),
        warps=WARPS,
        BLOCK=block,
        WIDE=wide,
    )


def gradient(plan: Builder, result: Tensor, grad: Tensor, indices: Tensor, axes: Sequence[Axis]) -> None:
    """Write all of a dense `result`. Each index must lie in its own window, as the forward op's do."""
    _check(axes)
    require(math.prod(axis.cover for axis in axes) <= MAX_COVER, "windows overlap too much")
    hints, wide = _Hints(result), needs_wide(result, grad, indices)
    cover = [max(axis.cover, 3 if axis.taps and hints.small else 1) for axis in axes]
    operands = hints.strided(grad), hints.strided(indices)
    windows = [axis.arguments(hints.small) for axis in axes], constants(*cover)
    layers, slab = math.prod(grad.shape[:3]), plan.device.block(SCATTER_WARPS, SLAB_PER_THREAD)
    few = layers < plan.device.cores and result.numel > layers * slab
    plan.slower_if(few and not axes[0].taps and result.numel > plan.device.cores * slab, "few planes")
    if few or hints.small or not result.is_contiguous() or axes[0].dilation > 1:
        block = plan.device.block(WARPS, hints.vector)
        arguments = result, *operands, *hints.walk(result.shape, wide), *windows
        plan.launch(max_pool_gather, ceil_div(result.numel, block), *arguments, warps=WARPS, BLOCK=block, WIDE=wide)
        return
    threads, vector = plan.device.block(SCATTER_WARPS, 1), VECTOR_BYTES // result.dtype.itemsize
    span = max(1, min(slab * layers // result.numel, layers // plan.device.cores))
    plan.launch(
        max_pool_scatter,
        ceil_div(layers, span),
        result,
        *operands,
        result.shape[1],
        layers,
        span,
        integer(axes[1].size * axes[2].size, vector),
        *windows,
        warps=SCATTER_WARPS,
        ZEROS=plan.device.block(SCATTER_WARPS, vector),
        BLOCK=threads,
        WIDE=wide,
    )
