"""Batches of matrix products, with any strides.

A program takes one tile of the result. When there are too few tiles to fill the chip, several share each tile's sum and
the reduce engine adds their parts. A product with a vector is that engine's work alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import (
    TYPES,
    Scalar,
    Tile,
    Tuple,
    in_bands,
    kernel,
    multiply,
    offset_of,
    program_id,
    store,
    unravel,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two, stride_arguments
from tritops.engines.reduction import combiners, reduce
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.dtypes import HALVES, opmath
from tritops.runtime.planning.builder import Argument, Builder, constants, integer, pointer
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

TILE = (128, 256, 64)
LEAST_SIDE = 16  # Of a `tl.dot`.
BAND = 16  # Rows of tiles whose operands fit the L2 cache together.
FULL = 0.7  # With this share of the cores busy, larger tiles gain more than the idle cores lose.
MIN_STEPS = 8  # Less of the sum than this does not pay for writing a part and reading it again.
PAD_WIDTH = 512
PAD_REUSE = 128  # An operand that is used fewer times than this is read as it lies.


@triton.jit
def _locate(operand: Tuple, batch: Scalar, row: Tile, column: Tile) -> Tuple:
    """Addresses and their mask. An operand is a pointer, its three strides, and its height and width."""
    at = operand[0] + offset_of((batch, row[:, None], column[None, :]), operand[1])
    return at, (row[:, None] < operand[2][0]) & (column[None, :] < operand[2][1])


@triton.jit
def _load(operand: Tuple, batch: Scalar, row: Tile, column: Tile) -> Tile:
    at, mask = _locate(operand, batch, row, column)
    return tl.load(at, mask, other=0)


@kernel
def pad_rows(pid: Scalar, padded: Tuple, source: Tuple, tile: Tuple, WIDE: tl.constexpr) -> None:
    counts = tl.cdiv(padded[2][1], tile[1]), tl.cdiv(padded[2][0], tile[0])
    across, down, batch = unravel(program_id(pid, WIDE), counts)
    row, column = down * tile[0] + tl.arange(0, tile[0]), across * tile[1] + tl.arange(0, tile[1])
    at, mask = _locate(padded, batch, row, column)
    tl.store(at, _load(source, batch, row, column), mask)


@kernel
def matmul(
    pid: Scalar,
    result: Tuple,
    a: Tuple,
    b: Tuple,
    addend: Tuple,
    factors: Tuple,
    depth: Scalar,
    splits: Scalar,
    tile: Tuple,
    COMPUTE: tl.constexpr,
    TF32: tl.constexpr,
    BIAS: tl.constexpr,
    BAND: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One tile of `a @ b`, or one of `splits` parts of its sum, which then follow each other like batches.

    With BIAS the addend's rows are all the same.
    """
    height, width = tl.cdiv(result[2][0], tile[0]), tl.cdiv(result[2][1], tile[1])
    index, part = unravel(program_id(pid, WIDE), (height * width,))
    down, across = in_bands(index, height, width, BAND)
    split, batch = unravel(part, (splits,))
    row, column = down * tile[0] + tl.arange(0, tile[0]), across * tile[1] + tl.arange(0, tile[1])
    total = tl.zeros((tile[0], tile[1]), COMPUTE)
    steps = tl.cdiv(tl.cdiv(depth, tile[2]) - split, splits).to(tl.int32)
    # There is always a step. If the compiler sees a path around the loop, ptxas may wait for each product in turn.
    for step in range(tl.maximum(steps, 1)):
        inner = (step * splits + split) * tile[2] + tl.arange(0, tile[2])
        total = multiply(_load(a, batch, row, inner), _load(b, batch, inner, column), total, TF32)
    if len(addend) > 0:
        rows = tl.arange(0, 1) if BIAS else row
        factors = factors + (widen(_load(addend, batch, rows, column)),)
    at, mask = _locate(result, part, row, column)
    store(at, _scaled((total,), factors, ())[0], mask)


@triton.jit
def _scaled(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The extras are alpha, beta and the addend, or as many of them as matter."""
    total = state[0]
    if len(extras) > 0:
        total = total * extras[0]
    if len(extras) > 1:
        total = total + extras[1] * extras[2]
    return (total,)


@triton.jit
def _term(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    return values[0] * values[1]


MATMUL = Tunable(
    "matmul", matmul, warps=(8, 4), stages=(3, 4), rows=(TILE[0], 64), columns=(TILE[1], 128), depth=(TILE[2], 32)
)


class _Tiling(NamedTuple):
    tile: Sequence[int]
    warps: int
    stages: int
    splits: int


def _tiling(plan: Builder, result: Tensor, depth: int, tf32: bool) -> _Tiling:
    device, (batches, height, width), itemsize = plan.device, result.shape, result.dtype.itemsize
    if max(result.numel, batches * depth * max(height, width)) <= SMALL:
        return _Tiling((32, 32, LEAST_SIDE), 4, 1, 1)
    warps, stages, rows, columns, step = plan.choose(MATMUL, result.dtype, batches, height, width, depth)
    tile = [min(rows, power_of_two(height)), min(columns, power_of_two(width)), step * 2 // itemsize]
    tile = [max(side, LEAST_SIDE) for side in tile]
    # A thread has registers for 128 sums if matrix units feed them straight from shared memory, and else for 32.
    per_thread = 128 if itemsize == 2 else 64 if tf32 else 32

    def tiles() -> int:
        return batches * ceil_div(height, tile[0]) * ceil_div(width, tile[1])

    def stage_bytes() -> int:
        return (tile[0] + tile[1]) * tile[2] * itemsize

    def splits() -> int:
        return max(min(device.cores // tiles(), depth // (tile[2] * MIN_STEPS)), 1)

    while tile[0] * tile[1] > device.block(warps, per_thread):
        tile[int(tile[1] > tile[0])] //= 2
    # The widest tile is only worth its registers whole. A narrower one may share its sum, and so stay efficient.
    while max(tile[:2]) > 64 and tiles() * (splits() if max(tile) <= 128 else 1) < FULL * device.cores:
        tile[int(tile[1] > tile[0])] //= 2
    while max(tile[:2]) * tile[2] > device.max_block or stage_bytes() > device.shared_bytes:
        tile[tile.index(max(tile))] //= 2
    warps = warps if tile[0] * tile[1] > device.block(4, per_thread // 2) else 4
    # A smaller tile's step hides less of a load's latency, and least if it has its core to itself.
    stages += (tile[0] * tile[1] < TILE[0] * TILE[1]) * (1 + (tiles() <= device.cores))
    return _Tiling(tile, warps, min(stages, device.shared_bytes // stage_bytes()), splits())


def _inner(matrices: Tensor) -> int:
    """The dimension along which to read."""
    return 2 if matrices.shape[1] == 1 or 0 < matrices.strides[2] <= matrices.strides[1] else 1


def alignment(matrices: Tensor) -> int:
    """The widest access, in elements, that suits every row."""
    inner = _inner(matrices)
    steps = [stride for dim, stride in enumerate(matrices.strides) if dim != inner and matrices.shape[dim] > 1]
    return gcd(matrices.alignment // matrices.dtype.itemsize, matrices.shape[inner], *steps)


def _operand(matrices: Tensor, hinted: bool = True) -> tuple[Any, ...]:
    if not hinted:
        return pointer(matrices, 1), matrices.strides, matrices.shape[1:]
    inner, vector = _inner(matrices), alignment(matrices)
    strides = [stride if size > 1 else 0 for size, stride in zip(matrices.shape, matrices.strides)]
    sizes = [integer(matrices.shape[dim], vector if dim == inner else 1) for dim in (1, 2)]
    return matrices, stride_arguments(strides, vector, inner), sizes


def _padded(plan: Builder, matrices: Tensor, reuse: int) -> Tensor:
    """Half-precision rows that cannot be read in whole vectors are copied to ones that are padded with zeros."""
    inner, vector = _inner(matrices), VECTOR_BYTES // matrices.dtype.itemsize
    aligned = alignment(matrices) == vector and matrices.strides[inner] == 1
    if aligned or matrices.dtype not in HALVES or reuse < PAD_REUSE:
        return matrices
    order = (0, 3 - inner, inner)
    source = matrices.permute(order)
    batches, height, width = source.shape
    padded = plan.empty((batches, height, ceil_div(width, 8 * vector) * 8 * vector), source.dtype)  # 128-byte lines.
    rows = ceil_div(plan.device.block(4, 16), PAD_WIDTH)
    plan.launch(
        pad_rows,
        batches * ceil_div(height, rows) * ceil_div(padded.shape[2], PAD_WIDTH),
        _operand(padded),
        _operand(source),
        constants(rows, PAD_WIDTH),
        WIDE=needs_wide(padded, source),
    )
    return padded.permute(order)


def _summed(plan: Builder, result: Tensor, terms: Sequence[Tensor], extras: Sequence[Tensor | Argument]) -> None:
    """The sum over the second of four dimensions, of one tensor or of the product of two."""
    how = reduce.Reduction(combiners.SUM, opmath(result.dtype), _scaled, _term if len(terms) == 2 else reduce.first)
    extras = [x.unsqueeze(1) if isinstance(x, Tensor) else x for x in extras]
    reduce.apply(plan, how, [result.unsqueeze(1)], terms, [1], extras)


def product(
    plan: Builder, result: Tensor, a: Tensor, b: Tensor, factors: Sequence[Argument] = (), addend: Tensor | None = None
) -> None:
    """`result = alpha * (a @ b) + beta * addend`, in three dimensions. The factors are alpha, and beta if needed."""
    (batches, height, width), depth = result.shape, a.shape[2]
    extras: list[Tensor | Argument] = [*factors, *filter(None, [addend])]
    if 1 in (height, width):
        terms = [a.permute((0, 2, 1)).unsqueeze(3), b.unsqueeze(2)]
        return _summed(plan, result, terms[::-1] if width > 1 else terms, extras)
    tf32, hinted = plan.flags.tf32 and a.dtype is torch.float32, max(a.numel, b.numel, result.numel) > SMALL
    tile, warps, stages, splits = _tiling(plan, result, depth, tf32)
    if hinted:
        a, b = _padded(plan, a, width), _padded(plan, b, height)
    parts = plan.empty((batches * splits, height, width), opmath(a.dtype)) if splits > 1 else None
    plan.launch(
        matmul,
        batches * splits * ceil_div(height, tile[0]) * ceil_div(width, tile[1]),
        *(_operand(x, hinted) for x in (parts or result, a, b)),
        _operand(addend, hinted) if addend and not parts else (),
        () if parts else list(factors),
        depth,
        splits if parts else const(1),
        constants(*tile),
        warps=warps,
        stages=stages,
        COMPUTE=TYPES[opmath(a.dtype)],
        TF32=tf32,
        BIAS=bool(addend and hinted and not parts and not addend.strides[1]),
        BAND=BAND,
        WIDE=needs_wide(parts or result, a, b, addend or result),
    )
    if parts:
        _summed(plan, result, [parts.view((batches, splits, height, width))], extras)
