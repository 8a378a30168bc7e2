"""Batched GEMM on matrices with any strides. A product with few vectors goes to matvec.py or the reduce engine."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm import matvec
from tritops.engines.gemm.epilogue import NO_EPILOGUE, Epilogue, apply_epilogue
from tritops.engines.gemm.split_k import splits_to_fill, start_of_step, steps_of_split, sum_along_k
from tritops.engines.gemm.tiling import (
    BATCH,
    COLUMNS,
    MIN_DOT_SIDE,
    ROWS,
    Config,
    GemmShape,
    stage_bytes,
    stages_that_fit,
)
from tritops.engines.language import (
    TYPES,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    dot,
    grouped_order,
    kernel,
    offset_of,
    program_id,
    store,
    unravel,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.dtypes import HALVES, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64  # The default block, for 2-byte elements. Wider ones get a shorter K.
GROUP_M = 16  # Rows of tiles whose operands fit the L2 cache together.
MIN_BUSY = 0.7  # With this share of the cores busy, larger tiles gain more than the idle cores lose.
PAD_COLUMNS = 512  # Of a tile of `pad_rows`.
PAD_REUSE = 128  # An operand whose elements are used fewer times than this is read as it lies.
FEW_ROWS = 8
FEW_ROWS_BYTES = 16 << 20  # Of a weight, counted once for each row. The cache yields so many while a launch is made.


class MatrixShape(NamedTuple):
    rows: Scalar
    columns: Scalar


class Matrices(NamedTuple):
    """An operand as a kernel gets it."""

    data: Pointer
    strides: Tuple  # Between matrices, rows and columns.
    shape: MatrixShape


@triton.jit
def locate(matrices: Matrices, batch: Scalar, rows: Tile, columns: Tile) -> Tuple:
    """A tile's addresses and its mask."""
    addresses = matrices.data + offset_of((batch, rows[:, None], columns[None, :]), matrices.strides)
    return addresses, (rows[:, None] < matrices.shape.rows) & (columns[None, :] < matrices.shape.columns)


@triton.jit
def load(matrices: Matrices, batch: Scalar, rows: Tile, columns: Tile) -> Tile:
    addresses, mask = locate(matrices, batch, rows, columns)
    return tl.load(addresses, mask, other=0)


@kernel
def matmul(
    pid: Scalar,
    result: Matrices,
    a: Matrices,
    b: Matrices,
    addend: Matrices,
    scalars: Tuple,
    k: Scalar,
    splits: Scalar,
    block: GemmShape,
    COMPUTE: tl.constexpr,
    TF32: tl.constexpr,
    BIAS: tl.constexpr,
    GROUP_M: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one output tile, or one split of its sum along K. So `a` is read once for each column of tiles,
    and `b` once for each row. Tiles run in grouped order, so that most of those reads hit the L2 cache.

    With split-K the result is a workspace in which each matrix's splits follow one another. The `scalars` are the
    epilogue's, and an absent addend is `()`. With BIAS the addend's rows are all the same, and only one is loaded.
    """
    tiles_m, tiles_n = tl.cdiv(result.shape.rows, block.m), tl.cdiv(result.shape.columns, block.n)
    tile, result_batch = unravel(program_id(pid, WIDE), (tiles_m * tiles_n,))
    tile_m, tile_n = grouped_order(tile, tiles_m, tiles_n, GROUP_M)
    split, batch = unravel(result_batch, (splits,))
    rows, columns = tile_m * block.m + tl.arange(0, block.m), tile_n * block.n + tl.arange(0, block.n)
    accumulator = tl.zeros((block.m, block.n), COMPUTE)
    for step in range(steps_of_split(tl.cdiv(k, block.k), split, splits, USES_DOT=True)):
        inner = start_of_step(step, split, splits, block.k) + tl.arange(0, block.k)
        accumulator = dot(load(a, batch, rows, inner), load(b, batch, inner, columns), accumulator, TF32)
    if len(addend) > 0:
        operands = scalars + (widen(load(addend, batch, tl.arange(0, 1) if BIAS else rows, columns)),)
    else:
        operands = scalars
    addresses, mask = locate(result, result_batch, rows, columns)
    store(addresses, apply_epilogue(accumulator, operands), mask)


@kernel
def pad_rows(pid: Scalar, padded: Matrices, source: Matrices, block: MatrixShape, WIDE: tl.constexpr) -> None:
    """A program copies one tile, with zeros past the end of the source's rows. Each element is read once."""
    tiles = tl.cdiv(padded.shape.columns, block.columns), tl.cdiv(padded.shape.rows, block.rows)
    across, down, batch = unravel(program_id(pid, WIDE), tiles)
    rows = down * block.rows + tl.arange(0, block.rows)
    columns = across * block.columns + tl.arange(0, block.columns)
    addresses, mask = locate(padded, batch, rows, columns)
    tl.store(addresses, load(source, batch, rows, columns), mask)


# The rows, columns and depth are the block's M, N and K.
MATMUL = Tunable(
    "matmul", matmul, warps=(8, 4), stages=(3, 4), rows=(BLOCK_M, 64), columns=(BLOCK_N, 128), depth=(BLOCK_K, 32)
)


def config_for(plan: Builder, problem: GemmShape, dtype: torch.dtype, tf32: bool, can_split: bool = True) -> Config:
    """Start from the tuned block, and shrink it to fit the registers, to fill the chip and to fit shared memory."""
    device, itemsize, (batch, m, n, k) = plan.device, dtype.itemsize, problem
    if max(batch * m * n, batch * k * max(m, n)) <= SMALL:
        return Config(GemmShape(1, 32, 32, MIN_DOT_SIDE), warps=4, stages=1, splits=1)
    warps, stages, block_m, block_n, block_k = plan.choose(MATMUL, dtype, *problem)
    sides = min(block_m, power_of_two(m)), min(block_n, power_of_two(n)), block_k * 2 // itemsize
    block = GemmShape(1, *(max(side, MIN_DOT_SIDE) for side in sides))
    # A thread has registers for 128 sums if matrix units feed them straight from shared memory, and else for 32.
    per_thread = 128 if itemsize == 2 else 64 if tf32 else 32

    def splits(block: GemmShape) -> int:
        return splits_to_fill(device.cores, problem.output_tiles(block), k, block.k) if can_split else 1

    def programs(block: GemmShape) -> int:
        """The widest tile is only worth its registers unsplit. A narrower one may use split-K, and stay efficient."""
        return problem.output_tiles(block) * (splits(block) if max(block.sides) <= 128 else 1)

    while block.m * block.n > device.block(warps, per_thread):
        block = block.halve_m_or_n()
    while max(block.m, block.n) > 64 and programs(block) < MIN_BUSY * device.cores:
        block = block.halve_m_or_n()
    while max(block.m, block.n) * block.k > device.max_block or stage_bytes(block, itemsize) > device.shared_bytes:
        block = block.halve_longest_side()
    warps = warps if block.m * block.n > device.block(4, per_thread // 2) else 4
    # A smaller tile's step hides less of a load's latency, and least if it has its core to itself.
    stages += (block.m * block.n < BLOCK_M * BLOCK_N) * (1 + (problem.output_tiles(block) <= device.cores))
    return Config(block, warps, stages_that_fit(stages, device, block, itemsize), splits(block))


def _inner_dim(x: Tensor) -> int:
    """The dimension along which to read: COLUMNS for a row-major matrix, and ROWS for a column-major one."""
    return COLUMNS if x.shape[ROWS] == 1 or 0 < x.strides[COLUMNS] <= x.strides[ROWS] else ROWS


def alignment(x: Tensor) -> int:
    """The widest access, in elements, that suits every row of a batch of matrices."""
    inner = _inner_dim(x)
    strides = [stride for dim, stride in enumerate(x.strides) if dim != inner and x.shape[dim] > 1]
    return gcd(x.alignment // x.dtype.itemsize, x.shape[inner], *strides)


def operand(x: Tensor, small: bool = False) -> Matrices:
    """Small calls get no alignment hints, so that they share a kernel."""
    if small:
        return Matrices(pointer(x, 1), x.strides, MatrixShape(*x.shape[ROWS:]))
    inner, vector = _inner_dim(x), alignment(x)
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)]
    shape = MatrixShape(*(integer(x.shape[dim], vector if dim == inner else 1) for dim in (ROWS, COLUMNS)))
    return Matrices(x, stride_arguments(strides, vector, inner), shape)


def _padded(plan: Builder, x: Tensor, reuse: int) -> Tensor:
    """Half-precision rows that cannot be read in whole vectors are copied to ones that are padded with zeros."""
    inner, vector = _inner_dim(x), VECTOR_BYTES // x.dtype.itemsize
    aligned = alignment(x) == vector and x.strides[inner] == 1
    if aligned or x.dtype not in HALVES or reuse < PAD_REUSE:
        return x
    order = (BATCH, ROWS, COLUMNS) if inner == COLUMNS else (BATCH, COLUMNS, ROWS)
    source = x.permute(order)
    batch, rows, columns = source.shape
    padded_columns = ceil_div(columns, 8 * vector) * 8 * vector  # Whole 128-byte lines.
    padded = plan.empty((batch, rows, padded_columns), source.dtype)
    block = MatrixShape(ceil_div(plan.device.block(4, 16), PAD_COLUMNS), PAD_COLUMNS)
    plan.launch(
        pad_rows,
        batch * ceil_div(rows, block.rows) * ceil_div(padded_columns, block.columns),
        operand(padded),
        operand(source),
        constant_fields(block),
        WIDE=needs_wide(padded, source),
    )
    return padded.permute(order)


def _as_vector(x: Tensor) -> Tensor:
    """Of a batch with one row or one column."""
    return x.view((x.numel,), (x.strides[COLUMNS if x.shape[ROWS] == 1 else ROWS],))


def matvec_operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
    """The vector and the weight, if `a @ b` is a product for matvec.py."""
    if a.dtype not in HALVES or a.shape[BATCH] != 1 or 1 not in (a.shape[ROWS], b.shape[COLUMNS]):
        return None
    vector, matrix = (a, b.permute((BATCH, COLUMNS, ROWS))) if a.shape[ROWS] == 1 else (b, a)
    x, weight = _as_vector(vector), matrix.view(matrix.shape[ROWS:], matrix.strides[ROWS:])
    return (x, weight) if matvec.is_fast(*weight.shape) and matvec.can_read(x) and matvec.can_read(weight) else None


def has_few_rows(a: Tensor, b: Tensor) -> bool:
    """Whether `a @ b` is a linear layer with so little work that each row may read the weight for itself."""
    if a.shape[BATCH] != 1 or a.shape[ROWS] > FEW_ROWS or a.dtype is torch.float64:
        return False
    in_vectors = all(alignment(x) * x.dtype.itemsize == VECTOR_BYTES for x in (a, b))
    is_linear = a.strides[COLUMNS] == b.strides[ROWS] == 1 and in_vectors
    return is_linear and a.shape[ROWS] * b.numel * b.dtype.itemsize <= FEW_ROWS_BYTES


def product(plan: Builder, result: Tensor, a: Tensor, b: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> None:
    """Write `a @ b`, after the epilogue, to `result`. Every tensor is a batch of matrices."""
    batch, m, n, k = problem = GemmShape.of(result.shape, a.shape)
    if found := matvec_operands(a, b):
        x, weight = found
        epilogue = epilogue._replace(addend=epilogue.addend and _as_vector(epilogue.addend))
        return matvec.apply(plan, x, [matvec.Layer(_as_vector(result), [matvec.Product(weight, epilogue)])])
    if 1 in (m, n):
        # Both become (batch, k, m, n), with a one for the side that they lack. The matrix goes before the vector.
        inputs = [a.permute((BATCH, COLUMNS, ROWS)).unsqueeze(3), b.unsqueeze(2)]
        return sum_along_k(plan, result, inputs[::-1] if n > 1 else inputs, 1, epilogue)
    if has_few_rows(a, b):
        shape, weight = (batch, k, m, n), b.unsqueeze(2)
        inputs = [weight.view(shape, weight.broadcast_strides(shape)), a.permute((BATCH, COLUMNS, ROWS)).unsqueeze(3)]
        return sum_along_k(plan, result, inputs, 1, epilogue)
    tf32, small = plan.flags.tf32 and a.dtype is torch.float32, max(a.numel, b.numel, result.numel) <= SMALL
    block, warps, stages, splits = config_for(plan, problem, result.dtype, tf32)
    if not small:
        a, b = _padded(plan, a, reuse=n), _padded(plan, b, reuse=m)
    # With split-K the kernel writes bare partial sums, and the epilogue follows their reduction.
    workspace = plan.empty((batch * splits, m, n), opmath(a.dtype)) if splits > 1 else None
    output, fused = (workspace, NO_EPILOGUE) if workspace else (result, epilogue)
    plan.launch(
        matmul,
        problem.output_tiles(block) * splits,
        *(operand(x, small) for x in (output, a, b)),
        operand(fused.addend, small) if fused.addend else (),
        fused.scalars,
        k,
        splits if workspace else const(1),
        constant_fields(block),
        warps=warps,
        stages=stages,
        COMPUTE=TYPES[opmath(a.dtype)],
        TF32=tf32,
        BIAS=bool(fused.addend and not small and not fused.addend.strides[ROWS]),
        GROUP_M=GROUP_M,
        WIDE=needs_wide(output, a, b, epilogue.addend or result),
    )
    if workspace:
        sum_along_k(plan, result, [workspace.view((batch, splits, m, n))], 1, epilogue)


def integer_product(plan: Builder, result: Tensor, a: Tensor, b: Tensor) -> None:
    """`product` of int8 matrices in int32. Its tiles have the bytes of half-precision ones, so twice their depth."""
    problem, small = GemmShape.of(result.shape, a.shape), max(a.numel, b.numel, result.numel) <= SMALL
    block, warps, stages, _ = config_for(plan, problem, torch.float16, tf32=False, can_split=False)
    require(max(block.m, block.n) * 2 * block.k <= plan.device.max_block, "tiles too large")
    plan.launch(
        matmul,
        problem.output_tiles(block),
        *(operand(x, small) for x in (result, a, b)),
        (),
        (),
        problem.k,
        const(1),
        constant_fields(block._replace(k=2 * block.k)),
        warps=warps,
        stages=stages,
        COMPUTE=tl.int32,
        TF32=False,
        BIAS=False,
        GROUP_M=GROUP_M,
        WIDE=needs_wide(result, a, b),
    )
