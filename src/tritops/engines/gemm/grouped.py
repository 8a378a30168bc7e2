"""Grouped GEMM: consecutive groups of rows, each times its own matrix, and the gradients of those matrices and biases.

The groups' ends are on the device, so a launch has enough programs for any grouping. A matrix of rows may come with
`tokens`, and its row r is then read from row `tokens[r]`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.grouping import bounds
from tritops.engines.gemm.matmul import (
    BLOCK_M,
    GROUP_M,
    Matrices,
    MatrixShape,
    alignment,
    config_for,
    load,
    locate,
    operand,
)
from tritops.engines.gemm.split_k import steps_of_split
from tritops.engines.gemm.tiling import BATCH, COLUMNS, ROWS, Config, GemmShape
from tritops.engines.language import (
    TYPES,
    Function,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    dot,
    grouped_order,
    kernel,
    program_id,
    store,
    unravel,
    widen,
)
from tritops.engines.layout import SMALL, ceil_div, needs_wide, power_of_two
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, constant_fields
from tritops.runtime.planning.sizes import least
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor

UNALIGNED_BLOCK = GemmShape(1, 64, 64, 32)  # Each element then has an address of its own, and these fill the registers.
SUM_COLUMNS = 64  # Of a tile of `grouped_sum`. Half-precision rows fill a cache line, and few groups fill the chip.


@triton.jit
def find_tile(ends: Pointer, groups: Scalar, tile: Scalar, HEIGHT: tl.constexpr, GROUPS: tl.constexpr) -> Tuple:
    """The group of the tile with this number, the tile's first row and the group's end, which is 0 for a spare tile."""
    every = tl.arange(0, GROUPS)
    starts, stops = bounds(ends, every, every < groups)
    tiles = tl.cdiv(stops - starts, HEIGHT)
    passed = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(passed.to(tl.int32))
    start, end = bounds(ends, group, group < groups)
    return group.to(tile.dtype), start + (tile - tl.sum(tl.where(passed, tiles, 0))) * HEIGHT, end


@triton.jit
def source_rows(x: Matrices, tokens: Pointer, rows: Tile, end: Scalar) -> Tile:
    """Which rows of `x` to read. From `end` on, it is one that `load` masks."""
    if tokens is None:
        sources = tl.where(rows < end, rows, x.shape.rows)
    else:
        sources = tl.load(tokens + rows, rows < end, other=x.shape.rows).to(rows.dtype)
    return sources


@triton.jit
def _gates_and_values(first: Scalar, half: Scalar, PAIRS: tl.constexpr) -> Tile:
    """Columns of the two halves in turn. A thread holds neighbouring sums, so it gets a gate and its value."""
    lane = tl.arange(0, 2 * PAIRS)
    pair = first + lane // 2
    return tl.where(pair < half, pair + lane % 2 * half, 2 * half)


@kernel
def grouped_product(
    pid: Scalar,
    ends: Pointer,
    tokens: Pointer,
    groups: Scalar,
    tiles_m: Scalar,
    result: Matrices,
    a: Matrices,
    b: Matrices,
    bias: Matrices,
    block: GemmShape,
    COMPUTE: tl.constexpr,
    TF32: tl.constexpr,
    GATE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_M: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one output tile, whose rows are all of one group. It reads memory as `matmul` does, and never
    the matrix of an empty group. An absent bias is `()`. With a GATE, `b` is twice as wide as the result."""
    tile_m, tile_n = grouped_order(program_id(pid, WIDE), tiles_m, tl.cdiv(result.shape.columns, block.n), GROUP_M)
    group, first, end = find_tile(ends, groups, tile_m, block.m, GROUPS)
    if first < end:
        rows, columns = first + tl.arange(0, block.m), tile_n * block.n + tl.arange(0, block.n)
        sources = source_rows(a, tokens, rows, end)
        read = columns if GATE is None else _gates_and_values(tile_n * block.n, result.shape.columns, block.n)
        accumulator = tl.zeros((block.m, read.shape[0]), COMPUTE)
        for step in range(steps_of_split(tl.cdiv(a.shape.columns, block.k), 0, 1, USES_DOT=True)):
            inner = step * block.k + tl.arange(0, block.k).to(rows.dtype)
            accumulator = dot(load(a, 0, sources, inner), load(b, group, inner, read), accumulator, TF32)
        if len(bias) > 0:
            accumulator += widen(load(bias, group, tl.arange(0, 1), read))
        if GATE is not None:
            gate, value = tl.split(tl.reshape(accumulator, (block.m, block.n, 2)))
            accumulator = GATE(gate, value)
        addresses, mask = locate(result, 0, rows, columns)
        store(addresses, accumulator, mask & (rows[:, None] < end))


@kernel
def grouped_outer_product(
    pid: Scalar,
    ends: Pointer,
    a_tokens: Pointer,
    b_tokens: Pointer,
    result: Matrices,
    a: Matrices,
    b: Matrices,
    block: GemmShape,
    COMPUTE: tl.constexpr,
    TF32: tl.constexpr,
    GROUP_M: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one tile of one group's result, and sums along that group's rows. It reads memory as `matmul`
    does. Each step loads the next one's tokens, so that no load of a tile waits for them."""
    tiles_m, tiles_n = tl.cdiv(result.shape.rows, block.m), tl.cdiv(result.shape.columns, block.n)
    tile, group = unravel(program_id(pid, WIDE), (tiles_m * tiles_n,))
    tile_m, tile_n = grouped_order(tile, tiles_m, tiles_n, GROUP_M)
    rows, columns = tile_m * block.m + tl.arange(0, block.m), tile_n * block.n + tl.arange(0, block.n)
    start, end = bounds(ends, group, group >= 0)
    inner = start + tl.arange(0, block.k).to(rows.dtype)
    a_rows, b_rows = source_rows(a, a_tokens, inner, end), source_rows(b, b_tokens, inner, end)
    accumulator = tl.zeros((block.m, block.n), COMPUTE)
    for step in range(steps_of_split(tl.cdiv(end - start, block.k), 0, 1, USES_DOT=True)):
        accumulator = dot(tl.trans(load(a, 0, a_rows, rows)), load(b, 0, b_rows, columns), accumulator, TF32)
        following = inner + (step + 1) * block.k
        a_rows, b_rows = source_rows(a, a_tokens, following, end), source_rows(b, b_tokens, following, end)
    addresses, mask = locate(result, group, rows, columns)
    store(addresses, accumulator, mask)


@kernel
def grouped_sum(
    pid: Scalar,
    ends: Pointer,
    result: Matrices,
    x: Matrices,
    block: MatrixShape,
    COMPUTE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program sums a few columns down one group's rows. Each element is read once."""
    tile, group = unravel(program_id(pid, WIDE), (tl.cdiv(x.shape.columns, block.columns),))
    columns = tile * block.columns + tl.arange(0, block.columns)
    start, end = bounds(ends, group, group >= 0)
    total = tl.zeros((block.rows, block.columns), COMPUTE)
    for first in range(start, end, block.rows):
        total += widen(load(x, 0, source_rows(x, None, first + tl.arange(0, block.rows).to(tile.dtype), end), columns))
    addresses, mask = locate(result, group, tl.arange(0, 1), columns)
    store(addresses, tl.sum(total, 0, keep_dims=True), mask)


@kernel
def check_ends(ends: Pointer, groups: Scalar, rows: Scalar, BLOCK: tl.constexpr) -> None:
    """One program reads the ends, and stops the device unless they ascend within the rows."""
    for first in range(0, groups, BLOCK):
        group = first + tl.arange(0, BLOCK)
        start, end = bounds(ends, group, group < groups)
        tl.device_assert((start <= end) & (end <= rows), "index out of bounds: the groups' offsets must ascend")


def check(plan: Builder, ends: Tensor, rows: int) -> None:
    """For ends that a caller made, which the other kernels would take on trust."""
    plan.launch(check_ends, 1, ends, ends.numel, rows, BLOCK=plan.device.block(4, 1))


def _uses_tf32(plan: Builder, x: Tensor) -> bool:
    return plan.flags.tf32 and x.dtype is torch.float32


def _config(plan: Builder, problem: GemmShape, *matrices: Tensor) -> Config:
    """That of `matmul` without split-K. Rows that cannot be read in whole vectors are not padded: tiles shrink."""
    first, *_ = matrices
    config = config_for(plan, problem, first.dtype, _uses_tf32(plan, first), can_split=False)
    if all(alignment(x) * x.dtype.itemsize == VECTOR_BYTES and 1 in x.strides[ROWS:] for x in matrices):
        return config
    return config._replace(block=GemmShape(*map(min, config.block, UNALIGNED_BLOCK)), warps=4)


def _are_small(*tensors: Tensor) -> bool:
    return all(x.numel <= SMALL for x in tensors)


def product(
    plan: Builder,
    result: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    ends: Tensor,
    tokens: Tensor | None,
    gate: Function | None = None,
) -> None:
    """Write `a[rows] @ b[group] + bias[group]` to each group's rows of `result`, or `gate` of its two halves."""
    rows, (groups, k, n) = result.shape[0], b.shape
    require(power_of_two(groups) <= plan.device.max_block, "too many experts")
    if not rows:
        return
    # Groups differ in size, so tiles are chosen for more rows than the average: a second tile reads the matrix again.
    filled = least(groups, rows)
    average = ceil_div(rows, filled)
    typical = GemmShape(filled, average + least(average, BLOCK_M // 2), n, k)
    matrices, small = (result.unsqueeze(BATCH), a.unsqueeze(BATCH), b), _are_small(result, a, b)
    block, warps, stages, _ = _config(plan, typical, *matrices)
    tiles_m = (rows + filled * (block.m - 1)) // block.m  # At worst, the last tile of each group has one row.
    plan.launch(
        grouped_product,
        tiles_m * ceil_div(n, block.n),
        ends,
        tokens,
        groups,
        tiles_m,
        *(operand(x, small) for x in matrices),
        operand(bias.unsqueeze(ROWS), small) if bias else (),
        constant_fields(block._replace(n=block.n // 2) if gate else block),
        warps=warps,
        stages=stages,
        COMPUTE=TYPES[opmath(a.dtype)],
        TF32=_uses_tf32(plan, a),
        GATE=gate,
        GROUPS=power_of_two(groups),
        GROUP_M=GROUP_M,
        WIDE=needs_wide(result, a, b, bias or b),
    )


def outer_product(
    plan: Builder, result: Tensor, a: Tensor, b: Tensor, ends: Tensor, a_tokens: Tensor | None, b_tokens: Tensor | None
) -> None:
    """Write `a[rows].T @ b[rows]` to each group's matrix in `result`. That of an empty group is zero."""
    groups, m, n = result.shape
    problem = GemmShape(groups, m, n, ceil_div((a_tokens or a).shape[0], groups))
    matrices, small = (result, a.unsqueeze(BATCH), b.unsqueeze(BATCH)), _are_small(result, a, b)
    block, warps, stages, _ = _config(plan, problem, *matrices)
    plan.launch(
        grouped_outer_product,
        problem.output_tiles(block),
        ends,
        a_tokens,
        b_tokens,
        *(operand(x, small) for x in matrices),
        constant_fields(block),
        warps=warps,
        stages=stages,
        COMPUTE=TYPES[opmath(a.dtype)],
        TF32=_uses_tf32(plan, a),
        GROUP_M=GROUP_M,
        WIDE=needs_wide(result, a, b),
    )


def sum_rows(plan: Builder, result: Tensor, x: Tensor, ends: Tensor) -> None:
    """Write the sum of each group's rows to its row of `result`."""
    result, x = result.unsqueeze(ROWS), x.unsqueeze(BATCH)
    block = MatrixShape(plan.device.block(8, 32) // SUM_COLUMNS, SUM_COLUMNS)
    plan.launch(
        grouped_sum,
        result.shape[BATCH] * ceil_div(result.shape[COLUMNS], block.columns),
        ends,
        *(operand(each, _are_small(result, x)) for each in (result, x)),
        constant_fields(block),
        warps=8,
        COMPUTE=TYPES[opmath(x.dtype)],
        WIDE=needs_wide(result, x),
    )
