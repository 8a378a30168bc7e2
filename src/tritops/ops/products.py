"""The matrix products that cuBLAS does badly. It keeps all the others."""

from __future__ import annotations

import torch

from tritops.engines import matmul
from tritops.engines.layout import broadcast
from tritops.runtime.builder import Builder, number
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.registry import op
from tritops.runtime.specs import Number, Tensor

MIN_SIDE = 512  # With a shorter side, padding an operand takes as long as the product that it speeds up.
# By the alignment of the worst operand, in elements: the fewest tiles a core and multiply-adds at which we win. cuBLAS
# runs at a sixth of its speed for single elements and a third for pairs, but fills the chip by splitting the sum.
WORTHWHILE = {1: (1 / 3, 2e9), 2: (1, 1e10)}


def _result(plan: Builder, a: Tensor, b: Tensor) -> Tensor:
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and a.dtype is b.dtype)
    require(a.dtype in HALVES, "PyTorch is faster: not half precision")
    require(a.numel and b.numel, "empty")
    result = plan.output((a.shape[0], b.shape[1]), a.dtype)
    alignment = min(map(matmul.alignment, (a, b, result)))
    plan.slower_if(alignment not in WORTHWHILE, "aligned")
    tiles, work = WORTHWHILE.get(alignment, (0, 0))
    too_few = result.numel < tiles * plan.device.cores * matmul.TILE[0] * matmul.TILE[1]
    plan.slower_if(too_few or min(*a.shape, *b.shape) < MIN_SIDE or result.numel * a.shape[1] < work, "small")
    return result


@op("mm")
def mm(plan: Builder, a: Tensor, b: Tensor) -> Tensor:
    result = _result(plan, a, b)
    matmul.product(plan, result, a, b)
    return result


@op("addmm")
def addmm(plan: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    result = _result(plan, a, b)
    require(addend.dtype is a.dtype and broadcast([result, addend]) == result.shape)
    require(not beta.equals(0) and not alpha.equals(0), "a term is ignored")
    matmul.product(plan, result, a, b, (addend, number(beta, torch.float32), number(alpha, torch.float32)))
    return result
