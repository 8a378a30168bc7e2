"""Flash decoding: one query for each head, over a cache whose length only the device knows.

One query gives too few programs to fill a device, so the cache is cut into splits, and a second kernel merges their
softmaxes. The host fixes how many splits there are, and the device decides what each one covers.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.attention.online_softmax import Partials, Softmax, absorb, merge
from tritops.engines.attention.operands import Extent, Operand, Strided, load_tile, store_tile
from tritops.engines.attention.scores import Lengths, Modifiers, Options, ScoreIndex, masked_scores
from tritops.engines.gemm.tiling import MIN_DOT_SIDE
from tritops.engines.language import (
    INFINITY,
    NAN,
    Mask,
    Pointer,
    Scalar,
    flushing,
    kernel,
    offset_of,
    program_id,
    store,
    unravel,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.runtime.device import Device
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields, integer, number, pointer
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor

PROGRAMS_PER_CORE = 2  # One computes while the other waits for memory, and shared memory holds both at once.
UNSPLIT = 256  # So many positions are a few steps for one program, which should cost less than a second launch.
MAX_SPLITS = 64  # `merge_splits` holds all of a head's splits in registers.
TILE_BYTES = 16 << 10  # Of keys in one step. With the values and three stages, a program has 64 KiB in flight.
MAX_STREAMED = 128  # Narrow heads would otherwise get tiles that are longer than most splits.
MAX_HEADS = 64  # More would leave no registers for their scores.
MAX_SUMS = 4096  # A program's fp32 sums take 32 registers in each thread of four warps.

_NEW = tl.constexpr(MIN_DOT_SIDE)  # The new key and value are the first rows of the shortest tiles that `dot` takes.
_ABSENT: Any = ()  # In place of a record that the call does not have.


class Grid(NamedTuple):
    """The sizes that a program's id is unravelled by, innermost first. The batch is outermost."""

    splits: Scalar
    head_blocks: Scalar  # The tiles that a group of query heads takes. It is one unless the group is very large.
    kv_heads: Scalar


class TileSizes(NamedTuple):
    HEADS: tl.constexpr  # The query heads that a program holds.
    STREAMED: tl.constexpr  # The cached positions that it takes in each step.
    WIDTH: tl.constexpr  # The features of a head, padded to a power of two.


class Division(NamedTuple):
    """How the visible part of the cache is shared among the splits. Blocks have STREAMED positions."""

    has_room: Mask
    position: Scalar  # The new token's, or 0 if the cache has no room for it.
    first: Scalar  # The first position in the window.
    first_block: Scalar
    end_block: Scalar
    blocks_each: Scalar
    used: Scalar  # The splits that have work. The last of them also takes the new token.


@triton.jit
def _divide(length: Pointer, capacity: Scalar, keys_before: Scalar, splits: Scalar, STREAMED: tl.constexpr) -> Division:
    held = tl.load(length)
    has_room = (held >= 0) & (held < capacity)
    position = tl.where(has_room, held, 0).to(tl.int32)
    first = tl.maximum(position - keys_before, 0)
    first_block, end_block = first // STREAMED, tl.cdiv(position, STREAMED)
    blocks = tl.maximum(end_block - first_block, 1)
    blocks_each = tl.cdiv(blocks, splits)
    return Division(has_room, position, first, first_block, end_block, blocks_each, tl.cdiv(blocks, blocks_each))


@flushing
@kernel
def attend_split(
    pid: Scalar,
    length: Pointer,
    scale: Scalar,
    result: Operand,
    partials: Partials,
    q: Operand,
    k: Operand,
    v: Operand,
    key_cache: Operand,
    value_cache: Operand,
    mask: Strided,
    modifiers: Modifiers,
    grid: Grid,
    tile: TileSizes,
    options: Options,
    WIDE: tl.constexpr,
) -> None:
    """A program holds the query heads that share a head of the cache, and streams one split of that head past them.

    In `q` and `result`, those heads stand where positions would. Each visible position of the cache is read once, and
    no other is: a position is hidden from a load or a store by replacing it with the capacity. The new token's position
    is written by one program and read by none, since its key and value come from `k` and `v`.
    """
    split, head_block, kv_head, batch = unravel(program_id(pid, WIDE), grid)
    group_size, capacity = q.extent.length, key_cache.extent.length
    member, row = head_block * tile.HEADS + tl.arange(0, tile.HEADS), tl.arange(0, _NEW).to(batch.dtype)
    head = kv_head * group_size + tl.minimum(member, group_size - 1)
    # These loads come before the first use of the length, so that all wait for memory together.
    queries = load_tile(q, batch, kv_head, member, tile.WIDTH)
    new_key, new_value = load_tile(k, batch, kv_head, row, tile.WIDTH), load_tile(v, batch, kv_head, row, tile.WIDTH)
    maximum, total = tl.full((tile.HEADS,), -INFINITY, tl.float32), tl.zeros((tile.HEADS,), tl.float32)
    if len(modifiers.sinks) > 0:  # A sink is the first split's first score, of a key whose value is zero.
        sink = tl.load(modifiers.sinks.data + offset_of((head,), modifiers.sinks.strides))
        maximum, total = tl.where(split == 0, sink.to(tl.float32), maximum), tl.where(split == 0, 1, total)
    division = _divide(length, capacity, modifiers.keys_before, grid.splits, tile.STREAMED)
    if split < division.used:
        softmax = Softmax(maximum, total, tl.zeros((tile.HEADS, tile.WIDTH), tl.float32))
        lengths, start = Lengths(capacity, capacity), division.first_block + split * division.blocks_each
        for block in range(start, tl.minimum(start + division.blocks_each, division.end_block)):
            key = (block * tile.STREAMED + tl.arange(0, tile.STREAMED)).to(batch.dtype)
            visible = (key >= division.first) & (key < division.position)
            keys = load_tile(key_cache, batch, kv_head, tl.where(visible, key, capacity), tile.WIDTH)
            values = load_tile(value_cache, batch, kv_head, tl.where(visible, key, capacity), tile.WIDTH)
            at = ScoreIndex(batch, head[:, None], division.position, key[None, :])
            scores, _derivatives = masked_scores(queries, keys, at, lengths, mask, scale, modifiers, options, False)
            softmax = absorb(softmax, tl.where(visible[None, :], scores, -INFINITY), values, options)
        if split == division.used - 1:
            slot = tl.where((row == 0) & division.has_room, division.position + row, capacity)
            new_at = ScoreIndex(batch, head[:, None], division.position, slot[None, :])
            score, _unused = masked_scores(queries, new_key, new_at, lengths, mask, scale, modifiers, options, False)
            softmax = absorb(softmax, tl.where((row == 0)[None, :], score, -INFINITY), new_value, options)
            if head_block == 0:
                store_tile(key_cache, batch, kv_head, slot, new_key)
                store_tile(value_cache, batch, kv_head, slot, new_value)
        denominator = tl.where(division.has_room, softmax.total, NAN)
        if len(partials) == 0:
            store_tile(result, batch, kv_head, member, softmax.sums * (1 / denominator)[:, None])
        else:
            index, exists = (batch * grid.kv_heads * group_size + head) * grid.splits + split, member < group_size
            feature = tl.arange(0, tile.WIDTH)
            tl.store(partials.maxima + index, softmax.maximum, exists)
            tl.store(partials.totals + index, denominator, exists)
            tl.store(partials.sums + index[:, None] * tile.WIDTH + feature[None, :], softmax.sums, exists[:, None])


@flushing
@kernel
def merge_splits(
    pid: Scalar,
    result: Pointer,
    length: Pointer,
    capacity: Scalar,
    keys_before: Scalar,
    splits: Scalar,
    width: Scalar,
    partials: Partials,
    STREAMED: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program reads the used splits of one head once, and sums them in a fixed order. The others were not written."""
    head, split, feature = program_id(pid), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    index, is_used = head * splits + split, split < _divide(length, capacity, keys_before, splits, STREAMED).used
    maxima = tl.load(partials.maxima + index, is_used, other=-INFINITY)
    totals = tl.load(partials.totals + index, is_used, other=0)
    sums = tl.load(partials.sums + index[:, None] * WIDTH + feature[None, :], is_used[:, None], other=0)
    softmax = merge(Softmax(maxima, totals, sums), BASE_E=True)
    merged = softmax.sums * (1 / softmax.total)
    store(result + head * width + feature, merged, feature < width)


def _tiling(device: Device, group_size: int, width: int, itemsize: int, mask_itemsize: int) -> tuple[TileSizes, int]:
    """The tiles and the stages. Stages are given up, and then tiles shortened, until they fit the device."""
    width = int(max(power_of_two(width), MIN_DOT_SIDE))
    most_heads = MAX_SUMS // width if itemsize == 2 else MIN_DOT_SIDE  # An fp32 product's operands take registers too.
    heads = int(max(min(power_of_two(group_size), most_heads, MAX_HEADS), MIN_DOT_SIDE))
    streamed, stages = min(TILE_BYTES // (width * itemsize), MAX_STREAMED, device.max_block // max(width, heads)), 3

    def shared_bytes() -> int:
        held = (heads + 2 * MIN_DOT_SIDE) * width * itemsize
        return held + stages * streamed * (2 * width * itemsize + heads * mask_itemsize)

    while shared_bytes() > device.shared_bytes and streamed >= MIN_DOT_SIDE:
        streamed, stages = (streamed, stages - 1) if stages > 1 else (streamed // 2, stages)
    require(streamed >= MIN_DOT_SIDE and heads * width <= device.max_block, "the heads are too wide")
    return TileSizes(heads, streamed, width), stages


def _splits(device: Device, programs: int, reach: int, tile: TileSizes) -> int:
    """As many as fill the device without a second wave, if `programs` share each and `reach` positions may be seen."""
    if reach <= UNSPLIT:
        return 1
    most = least(ceil_div(reach, tile.STREAMED), min(MAX_SPLITS, device.max_block // tile.WIDTH))
    return greatest(least(PROGRAMS_PER_CORE * device.cores // programs, most), 1)


class Decoding(NamedTuple):
    """One call. Its operands are indexed by batch, head, position and feature, and its mask has the scores' shape."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_cache: Tensor
    value_cache: Tensor
    length: Tensor
    mask: Tensor | None
    sinks: Tensor | None
    scale: Number
    softcap: Number | None
    window: int | None

    def _strided(self, x: Tensor) -> Strided:
        """Small calls get no hints, so that they share few kernels."""
        if self.key_cache.numel <= SMALL:
            return Strided(pointer(x, 1), x.strides)
        return Strided(x, stride_arguments(x.strides, VECTOR_BYTES // x.dtype.itemsize, inner=3))

    def _operand(self, x: Tensor, tile: TileSizes, length_divisor: int = 1) -> Operand:
        *_, length, width = x.shape
        if self.key_cache.numel <= SMALL:
            return Operand(*self._strided(x), Extent(length, width))
        extent = Extent(integer(length, length_divisor), None if width == tile.WIDTH else integer(width, 8))
        return Operand(*self._strided(x), extent)

    def _grouped(self, x: Tensor) -> Tensor:
        """A tensor of one position, by batch, head of the cache, head within that one's group, and feature."""
        (batches, heads, _, width), kv_heads = x.shape, self.k.shape[1]
        by_batch, by_head, _, by_feature = x.strides
        group_size = heads // kv_heads
        return x.view((batches, kv_heads, group_size, width), (by_batch, by_head * group_size, by_head, by_feature))

    def _modifiers(self, reach: int) -> Modifiers:
        return Modifiers(
            softcap=number(self.softcap or 1.0, torch.float32),
            keys_before=reach - 1,
            keys_after=0,
            mask_value=number(-math.inf, torch.float32),
            sinks=Strided(pointer(self.sinks, 1), self.sinks.strides) if self.sinks else _ABSENT,
            bias=_ABSENT,
            cells=_ABSENT,
        )

    def apply(self, plan: Builder, result: Tensor) -> None:
        """`result` is dense by batch, head and feature."""
        q, mask, caches, length = self.q, self.mask, (self.key_cache, self.value_cache), pointer(self.length, 1)
        (batches, heads, _, width), (_, kv_heads, capacity, _) = q.shape, self.key_cache.shape
        tile, stages = _tiling(
            plan.device, heads // kv_heads, width, q.dtype.itemsize, mask.dtype.itemsize if mask else 0
        )
        head_blocks = ceil_div(heads // kv_heads, tile.HEADS)
        reach = capacity if self.window is None else least(self.window, capacity)
        splits = _splits(plan.device, programs := batches * kv_heads * head_blocks, reach, tile)
        rows = batches * heads * splits
        sizes = (rows, rows, rows * tile.WIDTH) if splits > 1 else ()
        buffers = [plan.empty((size,), torch.float32) for size in sizes]
        partials = Partials(*buffers) if buffers else ()
        tf32 = plan.flags.tf32 and q.dtype is torch.float32
        plan.launch(
            attend_split,
            programs * splits,
            length,
            number(self.scale, torch.float32),
            () if partials else self._operand(self._grouped(result), tile),
            partials,
            *(self._operand(self._grouped(x), tile) for x in (q, self.k, self.v)),
            *(self._operand(cache, tile, VECTOR_BYTES) for cache in caches),  # The capacity bounds a mask's loads.
            self._strided(mask) if mask else (),
            self._modifiers(reach),
            Grid(splits, head_blocks, kv_heads),
            constant_fields(tile),
            constant_fields(
                Options(tf32, CAUSAL=False, BASE_E=True, CUDNN_STATISTICS=False, CAPPED=bool(self.softcap))
            ),
            warps=8 if q.dtype is torch.float32 and tile.WIDTH > 64 else 4,  # Four would run out of registers.
            stages=stages,
            WIDE=needs_wide(q, self.k, self.v, *caches, mask or q, self.sinks or q),
        )
        if partials:
            plan.launch(
                merge_splits,
                batches * heads,
                result,
                length,
                capacity,
                reach - 1,
                splits,
                width,
                partials,
                STREAMED=tile.STREAMED,
                SPLITS=max(power_of_two(splits), MIN_DOT_SIDE),  # Fewer would only make more variants.
                WIDTH=tile.WIDTH,
            )
