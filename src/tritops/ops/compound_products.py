"""The rarer products: summed over a batch, with an activation, of integers, and in groups."""

from __future__ import annotations

import functools
import math

import torch
import triton

from tritops.engines.elementwise import pointwise
from tritops.engines.gemm import grouped, matmul
from tritops.engines.language import Tuple
from tritops.engines.reduction import combiners, reduce
from tritops.ops.elementwise.activations import gelu, relu
from tritops.ops.elementwise.arithmetic import mul
from tritops.ops.products import add_product, add_product_in_place
from tritops.runtime.dtypes import HALVES, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor
from tritops.runtime.registry import Planner, op

FEW_ROWS = 4  # Widening an int8 weight and reading that moves five times its bytes.
# Each of these keeps a kernel in fp8 busy for about half as long as PyTorch takes on the host to start its own.
BRIEF_MULTIPLY_ADDS, BRIEF_DEPTH, BRIEF_BYTES = 1 << 30, 4096, 16 << 20
SLOWNESS = {1: 1, 2: 2, 4: 16}  # Of a multiply-add, by the operands' size. Those of fp32 are not the matrix units'.


def addbmm(addmm: Planner, plan: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    """One product, whose sum runs along the batch too."""
    require(a.ndim == b.ndim == 3 and (a.shape[0], a.shape[2]) == b.shape[:2])
    (batch, m, k), n = a.shape, b.shape[2]
    a, b = pointwise.contiguous(plan, a.permute((1, 0, 2))), pointwise.contiguous(plan, b)
    return addmm((2, 2), plan, addend, a.view((m, batch * k)), b.view((batch * k, n)), beta, alpha)


op("addbmm")(functools.partial(addbmm, add_product))
op("addbmm_")(functools.partial(addbmm, add_product_in_place))


@op("_addmm_activation")
def addmm_activation(
    plan: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number, use_gelu: bool
) -> Tensor:
    """A GPU's GELU here is the approximation with tanh."""
    result = add_product((2, 2), plan, addend, a, b, beta, alpha)
    formula, *options = (gelu, "none" if plan.device.is_cpu else "tanh") if use_gelu else (relu,)
    pointwise.apply(plan, pointwise.typed(formula, 1, opmath(a.dtype), *options), [result], [result])
    return result


@op("_int_mm")
def int_mm(plan: Builder, a: Tensor, b: Tensor) -> Tensor:
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0])
    require(a.dtype is b.dtype is torch.int8, "unsupported dtype")
    require(a.numel and b.numel, "empty")
    require(plan.device.is_cpu or (a.shape[0] > 16 and b.shape[0] % 8 == b.shape[1] % 8 == 0))
    result = plan.output((a.shape[0], b.shape[1]), torch.int32)
    matmul.integer_product(plan, *(x.unsqueeze(0) for x in (result, a, b)))
    return result


@triton.jit
def _scaled_sum(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    return (state[0] * extras[0],)


@op("_weight_int8pack_mm")
def int8_weight_mm(plan: Builder, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """`x @ weight.T * scales`. A few rows read the weight as it lies, and more repay a copy that `tl.dot` takes."""
    require(x.dtype in (*HALVES, torch.float32) and scales.dtype is x.dtype and weight.dtype is torch.int8)
    require(x.ndim == weight.ndim == 2 and (*scales.shape, x.shape[1]) == weight.shape)
    require(x.numel and weight.numel, "empty")
    require(all(each.is_contiguous() for each in (x, weight, scales)), "unsupported layout")
    result = plan.output((x.shape[0], weight.shape[0]), x.dtype)
    if x.shape[0] <= FEW_ROWS:
        inputs = [weight.view((x.shape[0], *weight.shape), (0, *weight.strides)), x.unsqueeze(1)]
        reduction = reduce.Reduction(combiners.SUM, torch.float32, _scaled_sum, reduce.product)
        reduce.apply(plan, reduction, [result.unsqueeze(2)], inputs, [2], [scales.unsqueeze(1)])
        return result
    weight = pointwise.copy(plan, plan.empty(weight.shape, x.dtype), weight)
    sums = plan.empty(result.shape, torch.float32)
    plan.flags = plan.flags._replace(tf32=False)  # PyTorch's kernel is no matrix product, and ignores that flag.
    matmul.product(plan, sums.unsqueeze(0), x.unsqueeze(0), weight.transposed().unsqueeze(0))
    pointwise.apply(plan, pointwise.typed(mul, 2, torch.float32), [result], [sums, scales])
    return result


def _has_aligned_lines(x: Tensor) -> bool:
    """PyTorch takes only rows or columns that are contiguous, and start at multiples of 16 bytes."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    pitch = across if down == 1 and across >= rows else down if across == 1 and down >= columns else 1
    return x.aligned and pitch * x.dtype.itemsize % VECTOR_BYTES == 0


def is_brief(result: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether the host takes longer over a product than the device, however its operands are cut into groups."""
    depth = a.shape[-1] * SLOWNESS[a.dtype.itemsize]
    sums = math.prod(result.shape[-2:]) if a.ndim == b.ndim == 2 else result.numel
    moved = sum(x.numel * x.dtype.itemsize for x in (result, a, b))
    return depth <= BRIEF_DEPTH and sums * depth <= BRIEF_MULTIPLY_ADDS and moved <= BRIEF_BYTES


@op("_grouped_mm")
def grouped_mm(
    plan: Builder, a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    """The ends cut a matrix that meets a batch into groups, or else the side that two matrices share."""
    require(a.dtype in (*HALVES, torch.float32) and b.dtype is a.dtype and dtype in (None, a.dtype) and bias is None)
    require({a.ndim, b.ndim} <= {2, 3} and a.shape[-1] == b.shape[-2] and (ends is None) == (a.ndim == b.ndim == 3))
    require(a.numel and b.numel and (ends is None or ends.numel), "empty")
    require(_has_aligned_lines(a) and _has_aligned_lines(b))
    require(b.shape[-1] * b.dtype.itemsize % VECTOR_BYTES == 0, "unsupported layout")  # Some builds pad the result.
    require(ends is None or (ends.dtype is torch.int32 and ends.ndim == 1 and ends.is_contiguous()))
    groups, sides = ends.numel if ends else a.shape[0], (a.shape[-2], b.shape[-1])
    require(all(x.shape[0] == groups for x in (a, b) if x.ndim == 3))
    result = plan.output((groups, *sides) if a.ndim == b.ndim else sides, a.dtype)
    plan.slower_if(not is_brief(result, a, b), "large")
    if ends is None:
        matmul.product(plan, result, a, b)
    elif a.ndim == b.ndim:
        grouped.check(plan, ends, b.shape[0])
        grouped.outer_product(plan, result, a.transposed(), b, ends, None, None)
    else:
        rows, left, right = (result, a, b) if a.ndim == 2 else map(Tensor.transposed, (result, b, a))
        grouped.check(plan, ends, rows.shape[0])
        grouped.product(plan, rows, left, right, None, ends, None)
    return result
