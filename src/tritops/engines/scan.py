"""Running sums along one dimension. A program walks a tile of rows from left to right, carrying their totals."""

from __future__ import annotations

import torch
import triton.language as tl

from tritops.engines.language import TYPES, Scalar, Tuple, convert, kernel, program, store, unravel
from tritops.engines.layout import ceil_div
from tritops.engines.matrix import Matrix, locate, read
from tritops.runtime.builder import Builder
from tritops.runtime.specs import Tensor
from tritops.runtime.tuning import Tunable


@kernel
def cumsum(
    turn: Scalar,
    result: Tuple,
    source: Tuple,
    extents: Tuple,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = program(turn, WIDE) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, row_mask = unravel(row, extents[1]), row < extents[0]
    carry = tl.zeros((ROWS, 1), COMPUTE)
    for done in range(0, extents[2], COLUMNS):
        column = done + tl.arange(0, COLUMNS)[None, :].to(row.dtype)
        terms = read(source, rows, row_mask, column, column < extents[2], ())
        terms = convert(convert(terms, result[0].dtype.element_ty), COMPUTE)
        store(locate(result, rows, column, ()), carry + tl.cumsum(terms, 1), row_mask & (column < extents[2]))
        carry += tl.sum(terms, 1, keep_dims=True)


SCAN = Tunable("cumsum", cumsum, warps=(4, 2, 8), per_thread=(16, 8, 32))


def running_sum(plan: Builder, result: Tensor, source: Tensor, dim: int, compute: torch.dtype) -> None:
    matrix = Matrix([source, result], [dim])
    warps, per_thread = SCAN.default if matrix.small else plan.choose(SCAN, *matrix.traits())
    area = plan.device.block(warps, per_thread * 4 // max(compute.itemsize, 4))
    rows, columns = matrix.tile(area, plan.device.cores * 2, line=8)
    plan.slower_if(matrix.height == 1 and matrix.width > 4 * area, "one long row")
    plan.launch(
        cumsum,
        ceil_div(matrix.height, rows),
        matrix.operand(result),
        matrix.operand(source),
        matrix.extents(),
        warps=warps,
        COMPUTE=TYPES[compute],
        ROWS=rows,
        COLUMNS=columns,
        WIDE=matrix.wide,
    )
