"""GEMM of fp8 matrices with fp32 scales, whole or in groups. The sum runs along the rows of both operands."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm import grouped
from tritops.engines.gemm.grouped import find_tile, source_rows
from tritops.engines.gemm.grouping import bounds
from tritops.engines.gemm.matmul import BLOCK_M, GROUP_M, Matrices, config_for, load, locate, operand
from tritops.engines.gemm.split_k import steps_of_split
from tritops.engines.gemm.tiling import COLUMNS, Config, GemmShape, stages_that_fit
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    grouped_order,
    kernel,
    program_id,
    store,
    unravel,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two
from tritops.engines.low_precision.float8 import FORMATS, from_float8, to_float8
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields
from tritops.runtime.planning.sizes import least
from tritops.runtime.planning.specs import Tensor

SCALE_BLOCK = 128  # The side of a block that has a scale of its own.
MAX_BLOCK_N = 128  # A step's product, or its widened operands, need registers beside the sums.
STAGES = 4  # A tile that is cut to that width has shorter steps, so more of them must be in flight.
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_VECTOR = tl.constexpr(16)  # Groups along K start at multiples of this.
_LARGEST_E4M3 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


class Scaled(NamedTuple):
    """A batch of matrices and their scales, which have one column, or one for each SCALE_BLOCK columns."""

    matrices: Tensor
    scales: Tensor
    height: int = 1  # The rows that share a scale.


class Groups(NamedTuple):
    """Consecutive parts of a matrix, each of which stands for one of a batch."""

    ends: Tensor
    along: Literal["m", "k"]
    tokens: Tensor | None = None  # Along M, the row of the first operand that each row of the result is made from.
    trusted: bool = False  # The plan has made the ends itself.


class _Form(NamedTuple):
    FORMAT: tl.constexpr
    HEIGHT: tl.constexpr


@triton.jit
def _load_float8(addresses: Pointer, mask: Mask, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> Tile:
    """In the type that the matrix units take. fp16 holds every fp8 value."""
    if NATIVE:
        tile = tl.load(addresses.to(tl.pointer_type(FORMAT)), mask, other=0.0)
    else:
        tile = from_float8(tl.load(addresses, mask, other=0), FORMAT).to(tl.float16)
    return tile


@triton.jit
def _load_scales(scales: Matrices, batch: Scalar, rows: Tile, column: Scalar, HEIGHT: tl.constexpr) -> Tile:
    batch_stride, row_stride, column_stride = scales.strides
    addresses = scales.data + batch * batch_stride + rows // HEIGHT * row_stride + column * column_stride
    return tl.load(addresses, rows // HEIGHT < scales.shape.rows, other=0)


@kernel
def scaled_matmul(
    pid: Scalar,
    ends: Pointer,
    tokens: Pointer,
    groups: Scalar,
    tiles_m: Scalar,
    result: Matrices,
    a: Matrices,
    b: Matrices,
    a_scales: Matrices,
    b_scales: Matrices,
    bias: Matrices,
    block: GemmShape,
    a_form: _Form,
    b_form: _Form,
    ALONG: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    NATIVE: tl.constexpr,
    FAST: tl.constexpr,
    GROUP_M: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one output tile, which is all of one group, and reads memory as `matmul` does.

    Matrix units may sum fp8 products in fewer bits than fp32 has. Unless FAST, they only do so within one step.
    """
    tiles_n = tl.cdiv(result.shape.columns, block.n)
    tile, batch = unravel(program_id(pid, WIDE), (tiles_m * tiles_n,))
    tile_m, tile_n = grouped_order(tile, tiles_m, tiles_n, GROUP_M)
    if ALONG == "m":
        batch, first, last = find_tile(ends, groups, tile_m, block.m, GROUPS)
    else:
        first, last = tile_m * block.m, result.shape.rows
    if ALONG == "k":
        start, end = bounds(ends, batch, batch >= 0)
        start, end = start // _VECTOR * _VECTOR, end // _VECTOR * _VECTOR  # So the compiler sees whole vectors.
    else:
        start, end = 0, a.shape.columns
    if first < last:
        rows, columns = first + tl.arange(0, block.m), tile_n * block.n + tl.arange(0, block.n)
        sources = rows if tokens is None else source_rows(a, tokens, rows, last)
        read = tl.minimum(columns, b.shape.rows - 1)  # Spare columns are never stored, so they need no masks.
        total = tl.zeros((block.m, block.n), tl.float32)
        for step in range(steps_of_split(tl.cdiv(end - start, block.k), 0, 1, USES_DOT=True)):
            inner = start + step * block.k + tl.arange(0, block.k).to(columns.dtype)
            a_addresses, a_mask = locate(a, batch, sources, inner)
            b_addresses, _ = locate(b, batch, read, inner)  # `end` masks it, and has been checked against the depth.
            left = _load_float8(a_addresses, a_mask & (inner[None, :] < end), a_form.FORMAT, NATIVE)
            right = tl.trans(_load_float8(b_addresses, inner[None, :] < end, b_form.FORMAT, NATIVE))
            if BLOCKWISE:
                depth = step * block.k // _SCALE_BLOCK
                by_row = _load_scales(a_scales, batch, sources, depth, a_form.HEIGHT)[:, None]
                if b_form.HEIGHT % block.n == 0:  # The columns share a scale, so a sum takes one multiply-add.
                    shared = _load_scales(b_scales, batch, tile_n * block.n, depth, b_form.HEIGHT)
                    total += tl.dot(left, right) * (by_row * shared)
                else:
                    by_column = _load_scales(b_scales, batch, columns, depth, b_form.HEIGHT)[None, :]
                    total += tl.dot(left, right) * by_row * by_column
            elif NATIVE and not FAST:
                total = tl.dot(left, right, total, max_num_imprecise_acc=block.k)
            else:
                total = tl.dot(left, right, total)
        if not BLOCKWISE:
            total *= _load_scales(a_scales, batch, sources, 0, a_form.HEIGHT)[:, None]
            total *= _load_scales(b_scales, batch, columns, 0, b_form.HEIGHT)[None, :]
        if len(bias) > 0:
            total += widen(load(bias, 0, tl.arange(0, 1), columns))
        addresses, mask = locate(result, batch, rows, columns)
        mask &= rows[:, None] < last
        if result.data.dtype.element_ty == tl.uint8:
            store(addresses, to_float8(total, tl.float8e4nv, _LARGEST_E4M3), mask)
        else:
            store(addresses, total, mask)


@kernel
def check_depths(ends: Pointer, groups: Scalar, BLOCK: tl.constexpr) -> None:
    """One program reads the ends, and stops the device unless they lie between vectors."""
    for first in range(0, groups, BLOCK):
        group = first + tl.arange(0, BLOCK)
        end = tl.load(ends + group, group < groups, other=0)
        tl.device_assert(end % _VECTOR == 0, "the groups' offsets along K must be multiples of 16")


def _config(plan: Builder, problem: GemmShape, native: bool, fast: bool, short: bool) -> Config:
    """That of half precision. Tiles that stay in fp8 have the same bytes, so twice the depth.

    A step has one scale for each row, so it must lie within a block, whatever depth the plan prefers.
    `short` tiles have half the height and a stage less, so that several share a core.
    """
    config = config_for(plan, problem, torch.float16, tf32=False, can_split=False)
    _, m, n, k = config.block
    block = GemmShape(1, m, n if native and fast else min(n, MAX_BLOCK_N), min(2 * k if native else k, SCALE_BLOCK))
    require(max(block.m, block.n) * block.k <= plan.device.max_block, "tiles too large")
    if native and m == BLOCK_M and block.n < n:
        block = block._replace(m=m // 2) if short else block
        stages = stages_that_fit(STAGES - 1 if short else STAGES, plan.device, block, 1)
        config = config._replace(warps=4, stages=stages)
    # With more than 16 rows to a warp, ptxas waits for each matrix instruction of a step's own sum in turn.
    return config._replace(block=block, warps=max(config.warps, block.m // 16))


def product(
    plan: Builder,
    result: Tensor,
    a: Scaled,
    b: Scaled,
    fast: bool,
    bias: Tensor | None = None,
    groups: Groups | None = None,
) -> None:
    """Write `a @ b.T + bias` to a batch of matrices. One that is cut into groups is a batch of one.

    A result in fp8 must be e4m3fn, and saturates.
    """
    batch, m, n, k = problem = GemmShape.of(result.shape, a.matrices.shape)
    count, along = (groups.ends.numel, groups.along) if groups else (1, None)
    if groups and not groups.trusted:
        grouped.check(plan, groups.ends, m if along == "m" else k)
    if groups and along == "k":
        plan.launch(check_depths, 1, groups.ends, count, BLOCK=plan.device.block(4, 1))
    filled = least(count, m) if along == "m" else 1
    if along == "m":
        require(power_of_two(count) <= plan.device.max_block, "too many experts")
        problem = GemmShape(filled, ceil_div(m, filled), n, k)
    native = {a.matrices.dtype, b.matrices.dtype} <= plan.device.float8_dots
    blockwise = a.scales.shape[COLUMNS] > 1
    block, warps, stages, _ = _config(plan, problem, native, fast and not blockwise, blockwise and along == "m")
    tiles_m = (m + filled * (block.m - 1)) // block.m  # At worst, the last tile of each group has one row.
    matrices = result, a.matrices, b.matrices
    small = all(x.numel <= SMALL for x in matrices)
    plan.launch(
        scaled_matmul,
        batch * tiles_m * ceil_div(n, block.n),
        groups and groups.ends,
        groups and groups.tokens,
        count,
        tiles_m,
        *(operand(x, small) for x in matrices),
        *(operand(x.scales, small=True) for x in (a, b)),
        operand(bias.view((1, 1, n), (0, 0, 1)), small=True) if bias else (),
        constant_fields(block),
        *(constant_fields(_Form(FORMATS[x.matrices.dtype], x.height)) for x in (a, b)),
        warps=warps,
        stages=stages,
        ALONG=along,
        GROUPS=power_of_two(count) if along == "m" else 1,
        BLOCKWISE=blockwise,
        NATIVE=native,
        FAST=fast,
        GROUP_M=GROUP_M,
        WIDE=needs_wide(*matrices, a.scales, b.scales),
    )
