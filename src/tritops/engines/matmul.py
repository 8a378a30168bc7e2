"""Half-precision matrix products whose rows are off the 16-byte grid, where cuBLAS drops to a far slower kernel.

An operand that cannot be read in whole vectors is first copied to rows that are padded with zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tritops.engines.language import Pointer, Scalar, Tile, Tuple, kernel, program, store, unravel, widen
from tritops.engines.layout import ceil_div, needs_wide, stride_arguments
from tritops.runtime.builder import Argument, Builder, constants, integer
from tritops.runtime.device import Device
from tritops.runtime.specs import Tensor
from tritops.runtime.tuning import Tunable

VECTOR = 8
TILE = (128, 256, 64)
STAGES = 3
GROUP = 16  # Tiles are walked in bands this many high, so that the operands of one wave stay in the L2 cache.
PAD_WIDTH = 512


@kernel
def pad_rows(
    turn: Scalar,
    padded: Pointer,
    source: Tuple,
    height: Scalar,
    width: Scalar,
    pitch: Scalar,
    shape: Tuple,
    WIDE: tl.constexpr,
) -> None:
    across, down = unravel(program(turn, WIDE), (tl.cdiv(pitch, shape[1]),))
    row, column = down * shape[0] + tl.arange(0, shape[0])[:, None], across * shape[1] + tl.arange(0, shape[1])[None, :]
    values = tl.load(
        source[0] + (row * source[1][0] + column * source[1][1]), (row < height) & (column < width), other=0
    )
    tl.store(padded + (row * pitch + column), values, (row < height) & (column < pitch))


@triton.jit
def _load(operand: Tuple, row: Tile, column: Tile) -> Tile:
    """An operand is a pointer, its strides and its padded sizes."""
    at = operand[0] + (row[:, None] * operand[1][0] + column[None, :] * operand[1][1])
    return tl.load(at, (row[:, None] < operand[2][0]) & (column[None, :] < operand[2][1]), other=0)


@kernel
def matmul(
    turn: Scalar,
    result: Pointer,
    a: Tuple,
    b: Tuple,
    addend: Tuple,
    height: Scalar,
    width: Scalar,
    depth: Scalar,
    tile: Tuple,
    GROUP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One tile of `a @ b`, accumulated in fp32. An addend is a matrix with its strides, then beta and alpha."""
    within, band = unravel(program(turn, WIDE), (GROUP * tl.cdiv(width, tile[1]),))
    down, across = unravel(within, (tl.minimum(tl.cdiv(height, tile[0]) - band * GROUP, GROUP),))
    row = (band * GROUP + down) * tile[0] + tl.arange(0, tile[0])
    column = across * tile[1] + tl.arange(0, tile[1])
    total = tl.zeros((tile[0], tile[1]), tl.float32)
    for step in range(tl.cdiv(depth, tile[2])):
        inner = (step * tile[2] + tl.arange(0, tile[2])).to(row.dtype)
        total = tl.dot(_load(a, row, inner), _load(b, inner, column), total)
    if len(addend) > 0:
        total = addend[1] * widen(_load(addend[0], row, column)) + addend[2] * total
    store(result + (row[:, None] * width + column[None, :]), total, (row[:, None] < height) & (column[None, :] < width))


MATMUL = Tunable("matmul", matmul, warps=(8, 4), rows=(TILE[0], 64), columns=(TILE[1], 128), depth=(TILE[2], 32))


def _stage_bytes(tile: Sequence[int]) -> int:
    return 2 * (tile[0] + tile[1]) * tile[2]


def _fitted(device: Device, tile: list[int]) -> list[int]:
    """Halve the longest side until the operands' tiles and the result's fit the device."""
    while math.prod(sorted(tile)[1:]) > device.max_block or _stage_bytes(tile) > device.shared_bytes:
        tile[tile.index(max(tile))] //= 2
    return tile


def _inner(matrix: Tensor) -> int:
    return int(matrix.strides[1] <= matrix.strides[0])


def alignment(matrix: Tensor) -> int:
    """The widest access, in elements, that suits every row."""
    inner = _inner(matrix)
    return math.gcd(matrix.alignment // matrix.dtype.itemsize, matrix.shape[inner], matrix.strides[1 - inner])


def _operand(matrix: Tensor) -> tuple[Any, ...]:
    inner = _inner(matrix)
    sizes = [integer(size, VECTOR if dim == inner else 1) for dim, size in enumerate(matrix.shape)]
    return matrix, stride_arguments(matrix.strides, VECTOR, inner), sizes


def _padded(plan: Builder, matrix: Tensor) -> Tensor:
    if not _inner(matrix):
        return _padded(plan, matrix.permute((1, 0))).permute((1, 0))
    if alignment(matrix) == VECTOR and matrix.strides[1] == 1:
        return matrix
    height, width = matrix.shape
    padded = plan.empty((height, ceil_div(width, 8 * VECTOR) * 8 * VECTOR), matrix.dtype)  # Whole 128-byte lines.
    rows = ceil_div(plan.device.block(4, 16), PAD_WIDTH)
    plan.launch(
        pad_rows,
        ceil_div(height, rows) * ceil_div(padded.shape[1], PAD_WIDTH),
        padded,
        (matrix, stride_arguments(matrix.strides, 1, 1)),
        height,
        width,
        integer(padded.shape[1], VECTOR),
        constants(rows, PAD_WIDTH),
        WIDE=needs_wide(padded, matrix),
    )
    return padded


def product(
    plan: Builder, result: Tensor, a: Tensor, b: Tensor, addend: tuple[Tensor, Argument, Argument] | None = None
) -> None:
    """A contiguous `result = a @ b`, or `beta * matrix + alpha * (a @ b)` for an addend of (matrix, beta, alpha)."""
    (height, width), depth = result.shape, a.shape[1]
    a, b = _padded(plan, a), _padded(plan, b)
    extra: tuple[Any, ...] = ()
    if addend:
        extra = (
            (addend[0], stride_arguments(addend[0].broadcast_strides(result.shape), VECTOR, 1), (height, width)),
            *addend[1:],
        )
    warps, *tile = plan.choose(MATMUL, result.dtype, height, width, depth)
    tile = _fitted(plan.device, tile)
    plan.launch(
        matmul,
        ceil_div(height, tile[0]) * ceil_div(width, tile[1]),
        result,
        _operand(a),
        _operand(b),
        extra,
        height,
        integer(width, VECTOR),
        depth,
        constants(*tile),
        warps=warps,
        stages=min(STAGES, plan.device.shared_bytes // _stage_bytes(tile)),
        GROUP=GROUP,
        WIDE=needs_wide(result, a, b, *(addend or ())[:1]),
    )
