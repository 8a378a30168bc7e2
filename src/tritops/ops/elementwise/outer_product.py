"""A matrix plus the outer product of two vectors."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise.formulas import Formula, planner_of
from tritops.engines.language import Scalar, Tile
from tritops.engines.layout import broadcast
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def addr(x: Tile, column: Tile, row: Tile, beta: Scalar, alpha: Scalar) -> Tile:
    """With a `beta` of zero, not even a NaN in the matrix counts."""
    product = alpha * column * row
    return tl.where(beta == 0, product, beta * x + product)


def _check_factors(dtype: torch.dtype, x: Tensor, column: Tensor, row: Tensor, *factors: Number) -> None:
    require(all(z.kind is int or (dtype is torch.bool if z.kind is bool else dtype in FLOATS) for z in factors))


_ADDR = Formula(addr, rounds=True, rule=_check_factors)


def _operands(x: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
    require(left.ndim == right.ndim == 1)
    column, row, shape = left.unsqueeze(1), right.unsqueeze(0), (left.numel, right.numel)
    require(broadcast([column, row, x]) == shape)
    return [x.view(shape, x.broadcast_strides(shape)), column, row]


@op("addr")
def plan_addr(plan: Builder, x: Tensor, left: Tensor, right: Tensor, beta: Number, alpha: Number) -> Tensor:
    return planner_of(_ADDR)(plan, *_operands(x, left, right), beta, alpha)


@op("addr_")
def plan_addr_(plan: Builder, x: Tensor, left: Tensor, right: Tensor, beta: Number, alpha: Number) -> Tensor:
    return planner_of(_ADDR, in_place=True)(plan, x, *_operands(x, left, right)[1:], beta, alpha)
