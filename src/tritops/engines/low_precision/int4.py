"""Weights of four bits in the layout of PyTorch's CUDA kernels, which follows NVIDIA's matrix instruction.

A packed weight has the shape (n / 8, k / depth, 32, depth / 32) in int32. Each of 8 rows has 4 of the 32 lanes, and
each run of 32 columns has a word in each of those. Column `8 * i + 2 * lane + odd` is its word's digit `i + 4 * odd`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.gemm.matmul import GROUP_M, Matrices, config_for, load, locate, operand
from tritops.engines.gemm.split_k import start_of_step, steps_of_split, sum_along_k
from tritops.engines.gemm.tiling import GemmShape
from tritops.engines.language import Pointer, Scalar, Tile, grouped_order, kernel, program_id, store, unravel, widen
from tritops.engines.layout import SMALL, needs_wide
from tritops.runtime.compilation.variants import const
from tritops.runtime.planning.builder import Builder, constant_fields
from tritops.runtime.planning.specs import Tensor

TILE_ROWS, ROW_LANES, RUN = 8, 4, 32  # A run is the columns that share a word of each lane.
MAX_BLOCK_N = 128  # The weight's tile passes through registers, beside the sums.


@triton.jit
def _spread(byte: Tile) -> Tile:
    return byte >> 4 | (byte & 15) << 16


@triton.jit
def pack_word(first: Tile, second: Tile, third: Tile, fourth: Tile) -> Tile:
    return _spread(first) | _spread(second) << 4 | _spread(third) << 8 | _spread(fourth) << 12


def pack(plan: Builder, packed: Tensor, pairs: Tensor) -> None:
    """Each byte of the contiguous `pairs` holds an even column in its upper half, and the next in its lower."""
    (tiles, depths, _, runs), (rows, pitch) = packed.shape, pairs.shape
    if rows % TILE_ROWS:
        padded = pointwise.fill(plan, plan.empty((tiles * TILE_ROWS, pitch), torch.uint8), 0)
        pointwise.copy(plan, padded.narrow(0, 0, rows), pairs)
        pairs = padded
    shape, strides = (
        (tiles, depths, TILE_ROWS, ROW_LANES, runs),
        (TILE_ROWS * pitch, runs * RUN // 2, pitch, 1, RUN // 2),
    )
    inputs = [pairs.view(shape, strides, offset) for offset in range(0, RUN // 2, ROW_LANES)]
    pointwise.apply(plan, pointwise.typed(pack_word, len(inputs), torch.int32), [packed.view(shape)], inputs)


@triton.jit
def _dequantized(
    packed: Pointer, scales: Pointer, rows: Tile, runs: Tile, n: Scalar, k: Scalar, group: Scalar, RUNS: tl.constexpr
) -> Tile:
    """These rows and runs of the weight, rounded to the scales' dtype. Each scale is followed by its group's middle."""
    row, run = rows[:, None, None], runs[None, :, None]
    mask = (row < n) & (run * 32 < k)
    lane = row % 8 * 4 + tl.arange(0, 4)[None, None, :]
    words = tl.load(packed + row // 8 * k + (run // RUNS * 32 + lane) * RUNS + run % RUNS, mask, other=0)
    pairs = tl.reshape(tl.join(words, words >> 16), (rows.shape[0], runs.shape[0], 1, 8))
    digits = tl.reshape(pairs >> 4 * tl.arange(0, 4)[None, None, :, None] & 15, (rows.shape[0], runs.shape[0], 32))
    scale = scales + (run * 32 // group * n + row) * 2
    weights = (digits - 8) * widen(tl.load(scale, mask, other=0)) + widen(tl.load(scale + 1, mask, other=0))
    return tl.reshape(weights.to(scales.dtype.element_ty), (rows.shape[0], runs.shape[0] * 32))


@kernel
def int4_matmul(
    pid: Scalar,
    packed: Pointer,
    scales: Pointer,
    group: Scalar,
    splits: Scalar,
    result: Matrices,
    x: Matrices,
    block: GemmShape,
    RUNS: tl.constexpr,
    GROUP_M: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one output tile, or one split of its sum along K, and reads memory as `matmul` does."""
    n, k = result.shape.columns, x.shape.columns
    tiles_m, tiles_n = tl.cdiv(result.shape.rows, block.m), tl.cdiv(n, block.n)
    tile, split = unravel(program_id(pid, WIDE), (tiles_m * tiles_n,))
    tile_m, tile_n = grouped_order(tile, tiles_m, tiles_n, GROUP_M)
    rows, columns = tile_m * block.m + tl.arange(0, block.m), tile_n * block.n + tl.arange(0, block.n)
    total = tl.zeros((block.m, block.n), tl.float32)
    for step in range(steps_of_split(tl.cdiv(k, block.k), split, splits, USES_DOT=True)):
        start = start_of_step(step, split, splits, block.k)
        weights = _dequantized(packed, scales, columns, start // 32 + tl.arange(0, block.k // 32), n, k, group, RUNS)
        total = tl.dot(load(x, 0, rows, start + tl.arange(0, block.k)), tl.trans(weights), total)
    addresses, mask = locate(result, split, rows, columns)
    store(addresses, total, mask)


def product(plan: Builder, result: Tensor, x: Tensor, packed: Tensor, scales: Tensor, group: int) -> None:
    """Write `x @ weight.T`. The contiguous `scales` have the shape (k / group, n, 2)."""
    result, x = result.unsqueeze(0), x.unsqueeze(0)
    _, m, n, _ = problem = GemmShape.of(result.shape, x.shape)
    block, warps, stages, splits = config_for(plan, problem, x.dtype, tf32=False)
    block = block._replace(n=min(block.n, MAX_BLOCK_N), k=max(block.k, RUN))
    output = plan.empty((splits, m, n), torch.float32) if splits > 1 else result
    plan.launch(
        int4_matmul,
        problem.output_tiles(block) * splits,
        packed,
        scales,
        group,
        splits if splits > 1 else const(1),
        *(operand(each, max(x.numel, result.numel) <= SMALL) for each in (output, x)),
        constant_fields(block),
        warps=warps,
        stages=stages,
        RUNS=int(packed.shape[-1]),
        GROUP_M=GROUP_M,
        WIDE=needs_wide(output, x, packed, scales),
    )
    if splits > 1:
        sum_along_k(plan, result, [output.unsqueeze(0)], 1)
