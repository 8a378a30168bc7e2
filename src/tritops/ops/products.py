"""Products of matrices and vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence

import torch

from tritops.engines.gemm import matmul
from tritops.engines.layout import broadcast
from tritops.ops.recurring_shapes import first_shapes
from tritops.runtime.dtypes import FLOATS, HALVES, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Shape, Tensor
from tritops.runtime.registry import op

MIN_SIDE = 512  # With a shorter side, padding an operand takes as long as the product that it speeds up.
# By the alignment of the worst operand, in elements: the fewest tiles a core and multiply-adds at which we win. cuBLAS
# runs at a sixth of its speed for single elements and a third for pairs, but fills the chip by splitting the sum.
WORTHWHILE = {1: (1 / 3, 2e9), 2: (1, 1e10)}
NARROW = 256  # Wider layers take so many kernels, at a long compile each, that the stalls outweigh the gain.
CHANGING_WORK = 10**9  # Multiply-adds in which our kernel loses less than cuBLAS spends on a new shape.

Ranks = tuple[int, int]


def _narrow_layer(result: Tensor, a: Tensor) -> tuple[Hashable, Shape] | None:
    """The kind and the length of a narrow fp32 layer, or of one of its gradients."""
    sides = (*result.shape[1:], a.shape[2])
    if a.dtype is not torch.float32 or result.shape[0] != 1 or math.prod(sides) > CHANGING_WORK:
        return None
    long = 0 if sides[0] > sides[2] else 2
    widths = sides[1], sides[2 - long]
    narrow = all(width <= NARROW and width % 16 == 0 and 4 * width <= sides[long] for width in widths)
    return (("product", long, *widths), (sides[long],)) if narrow else None


def _leave_to_cublas(plan: Builder, result: Tensor, a: Tensor, b: Tensor) -> None:
    """It keeps all but large half-precision products whose rows are off the 16-byte grid, and small ones for
    which it would take longer to choose a kernel than to run it."""
    if layer := _narrow_layer(result, a):
        kind, length = layer
        return plan.slower_if(length in first_shapes(kind, length), "a shape that is likely to recur")
    plan.slower_if(a.dtype not in HALVES, "not half precision")
    alignment = min(map(matmul.alignment, (a, b, result)))
    plan.slower_if(alignment not in WORTHWHILE, "aligned")
    tiles, work = WORTHWHILE.get(alignment, (0, 0))
    too_few = result.numel < tiles * plan.device.cores * matmul.TILE[0] * matmul.TILE[1]
    plan.slower_if(too_few or min(*a.shape[1:], b.shape[2]) < MIN_SIDE or result.numel * a.shape[2] < work, "small")


def _batched(x: Tensor, column: bool) -> Tensor:
    """As a batch of matrices, with a vector as one column or one row."""
    x = x.unsqueeze(x.ndim) if column else x
    return x.view((1,) * (3 - x.ndim) + x.shape, (0,) * (3 - x.ndim) + x.strides)


def _result_shape(ranks: Ranks, a: Tensor, b: Tensor) -> Sequence[int]:
    require((a.ndim, b.ndim) == ranks and a.dtype is b.dtype)
    require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[max(b.ndim - 2, 0)])
    require(a.dtype in FLOATS, "unsupported dtype")
    require(a.numel and b.numel, "empty")
    return a.shape[:-1] + b.shape[1:][-1:]


def _multiply(plan: Builder, result: Tensor, a: Tensor, b: Tensor, *added: Tensor | Number) -> Tensor:
    by_vector = b.ndim == 1
    operands = _batched(result, by_vector), _batched(a, False), _batched(b, by_vector)
    _leave_to_cublas(plan, *operands)
    match added:
        case Tensor() as addend, Number() as beta, Number() as alpha:
            require(addend.dtype is a.dtype and broadcast([result, addend]) == result.shape)
            require(not alpha.equals(0), "a term is ignored")
            factors = [number(factor, opmath(a.dtype)) for factor in (alpha, beta)]
            addend = _batched(addend.view(result.shape, addend.broadcast_strides(result.shape)), by_vector)
            # As in BLAS, a beta of zero hides even a NaN.
            matmul.product(plan, *operands, *((factors[:1], None) if beta.equals(0) else (factors, addend)))
        case _:
            matmul.product(plan, *operands)
    return result


def product(ranks: Ranks, plan: Builder, a: Tensor, b: Tensor) -> Tensor:
    return _multiply(plan, plan.output(_result_shape(ranks, a, b), a.dtype), a, b)


def add_product(
    ranks: Ranks, plan: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number
) -> Tensor:
    return _multiply(plan, plan.output(_result_shape(ranks, a, b), a.dtype), a, b, addend, beta, alpha)


def add_product_in_place(
    ranks: Ranks, plan: Builder, result: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number
) -> Tensor:
    require(result.shape == _result_shape(ranks, a, b) and not result.may_overlap_itself())
    return _multiply(plan, result, a, b, result, beta, alpha)


op("dot", "vdot")(functools.partial(product, (1, 1)))
for _plain, _added, _ranks in (("mv", "addmv", (2, 1)), ("mm", "addmm", (2, 2)), ("bmm", "baddbmm", (3, 3))):
    op(_plain)(functools.partial(product, _ranks))
    op(_added)(functools.partial(add_product, _ranks))
    op(f"{_added}_")(functools.partial(add_product_in_place, _ranks))
