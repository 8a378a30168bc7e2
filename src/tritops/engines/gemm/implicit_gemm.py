"""Products of gathered matrices, accumulated in at least fp32 and in a fixed order.

A program takes one tile of the result. Where those are too few to fill the chip, several programs take turns along
the sum, and a second launch adds up their shares.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.gemm.implicit_matrix import Stack, locate, read
from tritops.engines.gemm.matmul import LEAST_SIDE
from tritops.engines.language import Scalar, Tile, Tuple, kernel, multiply, program_id, store, unravel, widen
from tritops.engines.layout import ceil_div, power_of_two
from tritops.engines.reduction import combiners, reduce
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.dtypes import HALVES, opmath
from tritops.runtime.planning.builder import Builder, constants, integer
from tritops.runtime.planning.specs import VECTOR_BYTES

WARPS = 4
LINE = 128  # Bytes that a tile reads in one run.
STAGES = 3  # With these, two programs of the default tile share a core, and one stores while the other multiplies.
MIN_STEPS = 4  # A shorter share of the sum does not fill the pipeline.
FOLD_STEPS = 10  # Writing a share and reading it again takes about as long as this many steps.
MAX_CHAIN = 128  # `tl.dot` adds fp32 term by term. Small calls split a longer sum among lanes, which rounds less.
MIN_TF32_WORK = 1 << 27  # Fewer multiply-adds take only microseconds at full precision.


@triton.jit
def _place(pid: Scalar, counts: Tuple, ROWS_FIRST: tl.constexpr) -> Tuple:
    """A program's tile of matrices, rows and columns, and its share. Neighbours read the same part of the long side."""
    if ROWS_FIRST:
        matrix, down, across, share = unravel(program_id(pid), (counts[0], counts[1], counts[2]))
    else:
        matrix, across, down, share = unravel(program_id(pid), (counts[0], counts[2], counts[1]))
    return matrix, down, across, share


@triton.jit
def _finish(total: Tile, result: Tuple, addend: Tuple, spans: Tuple, share: Scalar, matrices: Scalar) -> None:
    """Each share has its own matrices in the result."""
    if len(addend) > 0:
        total += tl.where(share == 0, widen(read(addend, spans)), 0)
    at, mask = locate(result, ((share * matrices + spans[0][0], spans[0][1]), spans[1], spans[2]))
    store(at, total, mask & (spans[0][0] + spans[0][1] < matrices))


@kernel
def contract(
    pid: Scalar,
    result: Tuple,
    a: Tuple,
    b: Tuple,
    addend: Tuple,
    counts: Tuple,
    matrices: Scalar,
    tile: Tuple,
    ROWS_FIRST: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """On `tl.dot`, with `b` transposed. `counts` has the tiles along each of four sides, and then the shares."""
    first, down, across, share = _place(pid, counts, ROWS_FIRST)
    matrix, lanes = (first, 0), tl.arange(0, tile[3])
    row = down * tile[1], tl.arange(0, tile[1])[:, None]
    column = across * tile[2], tl.arange(0, tile[2])[None, :]
    total = tl.zeros((tile[1], tile[2]), tl.float32)
    for step in range(tl.maximum(tl.cdiv(counts[3] - share, counts[4]), 1)):  # See `matmul`.
        start = (step * counts[4] + share) * tile[3]
        left = read(a, (matrix, row, (start, lanes[None, :])))
        right = read(b, (matrix, column, (start, lanes[:, None])))
        total = multiply(left, right, total, TF32)
    _finish(total, result, addend, (matrix, row, column), share, matrices)


@kernel
def contract_directly(
    pid: Scalar,
    result: Tuple,
    a: Tuple,
    b: Tuple,
    addend: Tuple,
    counts: Tuple,
    matrices: Scalar,
    tile: Tuple,
    ROWS_FIRST: tl.constexpr,
) -> None:
    """As `contract`, but element by element and for several matrices at once. Lanes keep their own sums to the end."""
    first, down, across, share = _place(pid, counts, ROWS_FIRST)
    matrix = first * tile[0], tl.arange(0, tile[0])[None, None, None, :]
    row = down * tile[1], tl.arange(0, tile[1])[:, None, None, None]
    column = across * tile[2], tl.arange(0, tile[2])[None, :, None, None]
    total = widen(tl.zeros((tile[1], tile[2], tile[3], tile[0]), a[0].dtype.element_ty))
    for step in range(tl.cdiv(counts[3] - share, counts[4])):
        inner = (step * counts[4] + share) * tile[3], tl.arange(0, tile[3])[None, None, :, None]
        total += widen(read(a, (matrix, row, inner))) * widen(read(b, (matrix, column, inner)))
    _finish(tl.sum(total, 2, keep_dims=True), result, addend, (matrix, row, column), share, matrices)


CONTRACT = Tunable("contract", contract, warps=(WARPS, 8), rows=(128, 256), columns=(128, 256))


class _Tiling(NamedTuple):
    kernel: Any
    tile: list[int]  # Matrices, rows, columns and depth.
    per_core: int  # Programs that a core runs side by side.
    options: dict[str, Any]


def _dot_tiling(plan: Builder, dtype: torch.dtype, sizes: list[int], small: bool, tf32: bool) -> _Tiling:
    device, tf32 = plan.device, tf32 and dtype is torch.float32 and math.prod(sizes) >= MIN_TF32_WORK
    if small:
        warps, tile = WARPS, [device.lanes, 32, device.lanes]
    elif dtype in HALVES or tf32:
        warps, *tile = *plan.choose(CONTRACT, dtype, *sizes), LINE // dtype.itemsize
    else:  # Without matrix units the product is unrolled, and a larger one takes long to compile.
        warps, tile = WARPS, [64, 64, LEAST_SIDE]
    if not small:
        tile = [min(side, max(power_of_two(size), LEAST_SIDE)) for side, size in zip(tile, sizes[1:])]

    def stages() -> int:
        return min(STAGES, device.shared_bytes // ((tile[0] + tile[1]) * tile[2] * dtype.itemsize))

    while math.prod(sorted(tile)[1:]) > device.block(warps, 128) or not stages():
        tile[tile.index(max(tile))] //= 2
    options = {"warps": warps, "stages": 1 if small else stages(), "TF32": tf32}
    return _Tiling(contract, [1, *tile], 2 if tile[0] * tile[1] <= 128 * 128 else 1, options)


def _direct_tiling(plan: Builder, a: Stack, sizes: list[int], thin: bool) -> _Tiling:
    """A thread holds four rows. The lanes run along the matrices if those are innermost, then along the long side."""
    if not thin:
        return _Tiling(contract_directly, [1, 32, 16, plan.device.block(WARPS, 32) // 512], 2, {})
    itemsize = a.tensor.dtype.itemsize
    matrices = min(power_of_two(sizes[0]), LINE // itemsize) if a.step(0) <= min(a.step(1), a.step(2)) else 1
    lanes = plan.device.block(WARPS, 4 * min(matrices, VECTOR_BYTES // itemsize)) // (4 * matrices)
    tile = [matrices, 4 * lanes, 1, 1] if sizes[1] >= sizes[3] else [matrices, 4, 1, lanes]
    return _Tiling(contract_directly, tile, 8, {})


def _shares(tiles: int, steps: int, at_once: int) -> int:
    """Into how many shares the sum is best split, if the chip runs programs in waves of `at_once`."""

    def time(shares: int) -> int:
        return ceil_div(tiles * shares, at_once) * (ceil_div(steps, shares) + FOLD_STEPS * (shares > 1))

    return min((max(min(waves * at_once // tiles, steps // MIN_STEPS), 1) for waves in range(4)), key=time)


def product(
    plan: Builder, result: Stack, a: Stack, b: Stack, addend: Stack | None, *, small: bool, thin: bool, tf32: bool
) -> None:
    """`result = a @ b + addend`. Small calls share a kernel, and `thin` matrices are too narrow for `tl.dot`."""
    if not small and not thin and result.step(1) < result.step(2):  # Lanes store along the columns.
        result, a, b, addend = result.t, b.t, a.t, addend and addend.t
    dtype, sizes = a.tensor.dtype, [*result.shape, a.shape[2]]
    direct = thin or dtype is torch.float64 or (small and dtype is torch.float32 and sizes[3] > MAX_CHAIN)
    tiling = _direct_tiling(plan, a, sizes, thin) if direct else _dot_tiling(plan, dtype, sizes, small, tf32)
    matrices, rows, columns, depth = tiling.tile
    counts = list(map(ceil_div, sizes, tiling.tile))
    tiles = math.prod(counts[:3])
    shares = _shares(tiles, counts[3], plan.device.cores * tiling.per_core)
    target, whole = result, result.tensor
    if shares > 1:
        partials = plan.empty((shares, *whole.shape), opmath(dtype))
        target = Stack(partials.view((shares * sizes[0], *whole.shape[1:])), result.rank, transposed=result.transposed)
    plan.launch(
        tiling.kernel,
        tiles * shares,
        target.operand((matrices, rows, columns), small),
        a.operand((matrices, rows, depth), small),
        b.t.operand((matrices, columns, depth), small),
        addend.operand((matrices, rows, columns), small, broadcast=True) if addend else (),
        [*counts, shares],
        integer(sizes[0], min(matrices, VECTOR_BYTES // dtype.itemsize)),
        constants(*tiling.tile),
        ROWS_FIRST=sizes[1] < sizes[2] and not small,
        **tiling.options,
    )
    if shares > 1:
        reduce.apply(plan, reduce.Reduction(combiners.SUM, partials.dtype), [whole.unsqueeze(0)], [partials], [0])
