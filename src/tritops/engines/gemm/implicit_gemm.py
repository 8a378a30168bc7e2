"""Implicit GEMM: products of `ImplicitMatrices`, accumulated in at least fp32 and in a fixed order."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.implicit_matrix import ImplicitMatrices, ImplicitOperand, Span, load, locate
from tritops.engines.gemm.split_k import splits_by_waves, start_of_step, steps_of_split, sum_along_k
from tritops.engines.gemm.tiling import BATCH, COLUMNS, MIN_DOT_SIDE, ROWS, Config, GemmShape, stages_that_fit
from tritops.engines.language import Scalar, Tile, Tuple, dot, kernel, program_id, store, unravel, widen
from tritops.engines.layout import ceil_div, power_of_two
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.dtypes import HALVES, opmath
from tritops.runtime.planning.builder import Builder, constant_fields, integer
from tritops.runtime.planning.specs import VECTOR_BYTES

WARPS = 4
LINE = 128  # Bytes that a tile reads in one run.
STAGES = 3  # With these, two programs of the default tile share a core, and one stores while the other multiplies.
MAX_SERIAL_K = 128  # `tl.dot` adds fp32 term by term. Small calls split a longer sum among lanes, which rounds less.
MIN_TF32_WORK = 1 << 27  # Fewer multiply-adds take only microseconds at full precision.


@triton.jit
def _tile_and_split(pid: Scalar, blocks: GemmShape, M_FIRST: tl.constexpr) -> Tuple:
    """Programs run along the batch, then the shorter of M and N, so neighbours read the same part of the longer."""
    if M_FIRST:
        tile_batch, tile_m, tile_n, split = unravel(program_id(pid), (blocks.batch, blocks.m, blocks.n))
    else:
        tile_batch, tile_n, tile_m, split = unravel(program_id(pid), (blocks.batch, blocks.n, blocks.m))
    return tile_batch, tile_m, tile_n, split


@triton.jit
def _add_bias_and_store(
    accumulator: Tile, result: ImplicitOperand, bias: ImplicitOperand, spans: Tuple, split: Scalar, batch_size: Scalar
) -> None:
    """With split-K the first split adds the bias, and the result is a workspace with a whole batch for each split."""
    batch, rows, columns = spans
    if len(bias) > 0:
        accumulator += tl.where(split == 0, widen(load(bias, spans)), 0)
    addresses, mask = locate(result, (Span(split * batch_size + batch.start, batch.offsets), rows, columns))
    store(addresses, accumulator, mask & (batch.start + batch.offsets < batch_size))


@kernel
def implicit_gemm(
    pid: Scalar,
    result: ImplicitOperand,
    a: ImplicitOperand,
    b_transposed: ImplicitOperand,
    bias: ImplicitOperand,
    blocks: GemmShape,
    splits: Scalar,
    batch_size: Scalar,
    block: GemmShape,
    M_FIRST: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """A program takes one output tile, or one split of its sum along K, and multiplies with `tl.dot`. So `a` is read
    once for each column of tiles, and `b` once for each row.

    `b` comes transposed because `locate` is cheapest in a loop along an operand's columns. `blocks` counts the blocks
    along each side of the problem, and an absent bias is `()`.
    """
    tile_batch, tile_m, tile_n, split = _tile_and_split(pid, blocks, M_FIRST)
    batch, k_offsets = Span(tile_batch, 0), tl.arange(0, block.k)
    rows = Span(tile_m * block.m, tl.arange(0, block.m)[:, None])
    columns = Span(tile_n * block.n, tl.arange(0, block.n)[None, :])
    accumulator = tl.zeros((block.m, block.n), tl.float32)
    for step in range(steps_of_split(blocks.k, split, splits, USES_DOT=True)):
        k_start = start_of_step(step, split, splits, block.k)
        a_tile = load(a, (batch, rows, Span(k_start, k_offsets[None, :])))
        b_tile = load(b_transposed, (batch, columns, Span(k_start, k_offsets[:, None])))
        accumulator = dot(a_tile, b_tile, accumulator, TF32)
    _add_bias_and_store(accumulator, result, bias, (batch, rows, columns), split, batch_size)


@kernel
def implicit_gemm_fma(
    pid: Scalar,
    result: ImplicitOperand,
    a: ImplicitOperand,
    b_transposed: ImplicitOperand,
    bias: ImplicitOperand,
    blocks: GemmShape,
    splits: Scalar,
    batch_size: Scalar,
    block: GemmShape,
    M_FIRST: tl.constexpr,
) -> None:
    """As `implicit_gemm`, but with elementwise multiply-adds, and a program may take several matrices of the batch.

    The accumulator's axes are M, N, K and the batch. It is summed along K only once, after the loop.
    """
    tile_batch, tile_m, tile_n, split = _tile_and_split(pid, blocks, M_FIRST)
    batch = Span(tile_batch * block.batch, tl.arange(0, block.batch)[None, None, None, :])
    rows = Span(tile_m * block.m, tl.arange(0, block.m)[:, None, None, None])
    columns = Span(tile_n * block.n, tl.arange(0, block.n)[None, :, None, None])
    accumulator = widen(tl.zeros((block.m, block.n, block.k, block.batch), a.data.dtype.element_ty))
    for step in range(steps_of_split(blocks.k, split, splits, USES_DOT=False)):
        inner = Span(start_of_step(step, split, splits, block.k), tl.arange(0, block.k)[None, None, :, None])
        accumulator += widen(load(a, (batch, rows, inner))) * widen(load(b_transposed, (batch, columns, inner)))
    _add_bias_and_store(tl.sum(accumulator, 2, keep_dims=True), result, bias, (batch, rows, columns), split, batch_size)


# "contract" is its name in tuning files. The rows and columns are the block's M and N.
IMPLICIT_GEMM = Tunable("contract", implicit_gemm, warps=(WARPS, 8), rows=(128, 256), columns=(128, 256))


def _splits(plan: Builder, problem: GemmShape, block: GemmShape, programs_per_core: int) -> int:
    wave = plan.device.cores * programs_per_core
    return splits_by_waves(wave, problem.output_tiles(block), ceil_div(problem.k, block.k))


def _dot_config(plan: Builder, problem: GemmShape, dtype: torch.dtype, small: bool, tf32: bool) -> Config:
    device, itemsize = plan.device, dtype.itemsize
    if small:
        warps, sides = WARPS, [device.lanes, 32, device.lanes]
    elif dtype in HALVES or tf32:
        warps, block_m, block_n = plan.choose(IMPLICIT_GEMM, dtype, *problem)
        sides = [block_m, block_n, LINE // itemsize]
    else:  # Without matrix units the product is unrolled, and a larger one takes long to compile.
        warps, sides = WARPS, [64, 64, MIN_DOT_SIDE]
    if not small:
        sides = [min(side, max(power_of_two(size), MIN_DOT_SIDE)) for side, size in zip(sides, problem.sides)]
    block = GemmShape(1, *sides)

    def fits(block: GemmShape) -> bool:
        """The largest of the three tiles must fit the registers, and one stage must fit shared memory."""
        _, middle, longest = sorted(block.sides)
        return middle * longest <= device.block(warps, 128) and bool(stages_that_fit(STAGES, device, block, itemsize))

    while not fits(block):
        block = block.halve_longest_side()
    stages = 1 if small else stages_that_fit(STAGES, device, block, itemsize)
    programs_per_core = 2 if block.m * block.n <= 128 * 128 else 1
    return Config(block, warps, stages, _splits(plan, problem, block, programs_per_core))


def _skinny_block(plan: Builder, problem: GemmShape, a: ImplicitMatrices) -> GemmShape:
    """A thread holds four rows. The lanes run along the batch if that is innermost, then along the longer of M, K."""
    itemsize = a.tensor.dtype.itemsize
    batch_is_innermost = a.stride(BATCH) <= min(a.stride(ROWS), a.stride(COLUMNS))
    batch = min(power_of_two(problem.batch), LINE // itemsize) if batch_is_innermost else 1
    lanes = plan.device.block(WARPS, 4 * min(batch, VECTOR_BYTES // itemsize)) // (4 * batch)
    return GemmShape(batch, m=4 * lanes, n=1, k=1) if problem.m >= problem.k else GemmShape(batch, m=4, n=1, k=lanes)


def _fma_config(plan: Builder, problem: GemmShape, a: ImplicitMatrices, skinny: bool) -> Config:
    if skinny:
        block, programs_per_core = _skinny_block(plan, problem, a), 8
    else:  # K is as long as gives each thread 32 sums.
        block, programs_per_core = GemmShape(1, m=32, n=16, k=plan.device.block(WARPS, 32) // (32 * 16)), 2
    return Config(block, WARPS, stages=1, splits=_splits(plan, problem, block, programs_per_core))


def product(
    plan: Builder,
    result: ImplicitMatrices,
    a: ImplicitMatrices,
    b: ImplicitMatrices,
    bias: ImplicitMatrices | None,
    *,
    small: bool,
    skinny: bool,
    tf32: bool,
) -> None:
    """`result = a @ b + bias`. Small calls share a kernel, and `skinny` matrices are too narrow for `tl.dot`."""
    # Lanes store along the columns, so a column-major result is computed as its transpose.
    if not small and not skinny and result.stride(ROWS) < result.stride(COLUMNS):
        result, a, b, bias = result.t, b.t, a.t, bias and bias.t
    dtype, problem = a.tensor.dtype, GemmShape.of(result.shape, a.shape)
    if skinny or dtype is torch.float64 or (small and dtype is torch.float32 and problem.k > MAX_SERIAL_K):
        chosen, config, options = implicit_gemm_fma, _fma_config(plan, problem, a, skinny), {}
    else:
        tf32 = tf32 and dtype is torch.float32 and math.prod(problem) >= MIN_TF32_WORK
        chosen, config, options = implicit_gemm, _dot_config(plan, problem, dtype, small, tf32), {"TF32": tf32}
    block, warps, stages, splits = config
    output, shape = result, result.tensor.shape
    workspace = plan.empty((splits, *shape), opmath(dtype)) if splits > 1 else None
    if workspace:
        output = replace(result, tensor=workspace.view((splits * problem.batch, *shape[1:])))
    plan.launch(
        chosen,
        problem.output_tiles(block) * splits,
        output.operand((block.batch, block.m, block.n), small),
        a.operand((block.batch, block.m, block.k), small),
        b.t.operand((block.batch, block.n, block.k), small),
        bias.operand((block.batch, block.m, block.n), small, broadcast=True) if bias else (),
        GemmShape(*map(ceil_div, problem, block)),
        splits,
        integer(problem.batch, min(block.batch, VECTOR_BYTES // dtype.itemsize)),
        constant_fields(block),
        warps=warps,
        stages=stages,
        M_FIRST=problem.m < problem.n and not small,
        **options,
    )
    if workspace:
        sum_along_k(plan, result.tensor, [workspace], 0)
