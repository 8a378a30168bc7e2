"""Products of matrices and vectors, and the rules for which of them cuBLAS keeps."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from tritops.engines.gemm import matmul
from tritops.engines.gemm.epilogue import Epilogue
from tritops.engines.gemm.tiling import GemmShape
from tritops.engines.layout import broadcast
from tritops.ops.recurring_shapes import first_shapes
from tritops.runtime.dtypes import FLOATS, HALVES, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Shape, Tensor
from tritops.runtime.registry import op


class _Threshold(NamedTuple):
    tiles_per_core: float
    multiply_adds: float


MIN_SIDE = 512  # With a shorter side, padding an operand takes as long as the product that it speeds up.
# The least work at which we win, by the alignment of the worst operand in elements. cuBLAS runs at a sixth of its speed
# for single elements and a third for pairs, but fills the chip with split-K.
MIN_WORK_BY_ALIGNMENT = {1: _Threshold(1 / 3, 2e9), 2: _Threshold(1, 1e10)}
MAX_NARROW_WIDTH = 256  # Wider layers take so many kernels, at a long compile each, that the stalls outweigh the gain.
MAX_NARROW_WORK = 10**9  # Multiply-adds in which our kernel loses less than cuBLAS spends on a new shape.

Ranks = tuple[int, int]  # Of the two operands.


def _narrow_layer(problem: GemmShape, dtype: torch.dtype) -> tuple[Hashable, Shape] | None:
    """The kind and the length of a narrow fp32 linear layer. The length is M, or K in the weight's gradient."""
    if dtype is not torch.float32 or problem.batch != 1 or math.prod(problem.sides) > MAX_NARROW_WORK:
        return None
    along_m = problem.m > problem.k
    length, widths = (problem.m, (problem.n, problem.k)) if along_m else (problem.k, (problem.n, problem.m))
    narrow = all(width <= MAX_NARROW_WIDTH and width % 16 == 0 and 4 * width <= length for width in widths)
    return (("product", along_m, *widths), (length,)) if narrow else None


def _leave_to_cublas(plan: Builder, result: Tensor, a: Tensor, b: Tensor) -> None:
    """cuBLAS keeps all but four kinds of product: small ones with few rows and narrow ones of changing length, for
    which it would take longer to choose a kernel than to run it, large half-precision ones whose rows are not aligned
    to 16 bytes, and those of a half-precision weight with one vector."""
    if matmul.matvec_operands(a, b) or matmul.has_few_rows(a, b):
        return None
    problem = GemmShape.of(result.shape, a.shape)
    if layer := _narrow_layer(problem, a.dtype):
        kind, length = layer
        return plan.slower_if(length in first_shapes(kind, length), "a shape that is likely to recur")
    plan.slower_if(a.dtype not in HALVES, "not half precision")
    alignment = min(map(matmul.alignment, (a, b, result)))
    plan.slower_if(alignment not in MIN_WORK_BY_ALIGNMENT, "aligned")
    least = MIN_WORK_BY_ALIGNMENT.get(alignment, _Threshold(0, 0))
    few_tiles = result.numel < least.tiles_per_core * plan.device.cores * matmul.BLOCK_M * matmul.BLOCK_N
    plan.slower_if(
        few_tiles or min(problem.m, problem.k, problem.n) < MIN_SIDE or math.prod(problem) < least.multiply_adds,
        "small",
    )


def _batched(x: Tensor, as_column: bool) -> Tensor:
    """As a batch of matrices, with a vector as one column or one row."""
    x = x.unsqueeze(x.ndim) if as_column else x
    return x.view((1,) * (3 - x.ndim) + x.shape, (0,) * (3 - x.ndim) + x.strides)


def _result_shape(ranks: Ranks, a: Tensor, b: Tensor) -> Sequence[int]:
    require((a.ndim, b.ndim) == ranks and a.dtype is b.dtype)
    require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[max(b.ndim - 2, 0)])
    require(a.dtype in FLOATS, "unsupported dtype")
    require(a.numel and b.numel, "empty")
    return a.shape[:-1] + b.shape[1:][-1:]


def _operands(plan: Builder, result: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All three as batches of matrices, unless cuBLAS keeps the call."""
    by_vector = b.ndim == 1
    operands = _batched(result, by_vector), _batched(a, False), _batched(b, by_vector)
    _leave_to_cublas(plan, *operands)
    return operands


def _gemm(plan: Builder, result: Tensor, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    """`result = alpha * (a @ b) + beta * addend`."""
    operands, compute = _operands(plan, result, a, b), opmath(a.dtype)
    require(addend.dtype is a.dtype and broadcast([result, addend]) == result.shape)
    require(not alpha.equals(0), "a term is ignored")
    addend = _batched(addend.view(result.shape, addend.broadcast_strides(result.shape)), as_column=b.ndim == 1)
    if beta.equals(0):  # As in BLAS, a beta of zero hides even a NaN.
        epilogue = Epilogue(number(alpha, compute))
    else:
        epilogue = Epilogue(number(alpha, compute), number(beta, compute), addend)
    matmul.product(plan, *operands, epilogue)
    return result


def product(ranks: Ranks, plan: Builder, a: Tensor, b: Tensor) -> Tensor:
    result = plan.output(_result_shape(ranks, a, b), a.dtype)
    matmul.product(plan, *_operands(plan, result, a, b))
    return result


def add_product(
    ranks: Ranks, plan: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number
) -> Tensor:
    return _gemm(plan, plan.output(_result_shape(ranks, a, b), a.dtype), addend, a, b, beta, alpha)


def add_product_in_place(
    ranks: Ranks, plan: Builder, result: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number
) -> Tensor:
    require(result.shape == _result_shape(ranks, a, b) and not result.may_overlap_itself())
    return _gemm(plan, result, result, a, b, beta, alpha)


op("dot", "vdot")(functools.partial(product, (1, 1)))
for _plain, _added, _ranks in (("mv", "addmv", (2, 1)), ("mm", "addmm", (2, 2)), ("bmm", "baddbmm", (3, 3))):
    op(_plain)(functools.partial(product, _ranks))
    op(_added)(functools.partial(add_product, _ranks))
    op(f"{_added}_")(functools.partial(add_product_in_place, _ranks))
