"""Softmax over the elements that a mask leaves, as in the fast path of `nn.MultiheadAttention`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.language import INFINITY, Scalar, Tile, Tuple
from tritops.engines.layout import at_least_1d, wrap_dim
from tritops.engines.reduction import rows
from tritops.engines.reduction.combiners import ONLINE_SOFTMAX, SUM
from tritops.engines.reduction.rows import RowOp
from tritops.ops.reduction.softmax import softmax, softmax_backward
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

BY_PAIR, BY_KEY, FULL = MASK_TYPES = range(3)  # For scores of (batch, head, query, key).


@triton.jit
def _score(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    x, hidden = values
    return tl.where(hidden != 0, -INFINITY, x)


@triton.jit
def masked_softmax(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    return softmax((_score(values, (), options),), statistics, width, options)


@triton.jit
def _product(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    grad, output, hidden = values
    return tl.where(hidden != 0, 0, grad * output)


@triton.jit
def masked_softmax_backward(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    grad, output, hidden = values
    return (tl.where(hidden != 0, 0, softmax_backward((grad, output), statistics, width, options)[0]),)


def _along(plan: Builder, row_op: RowOp, inputs: list[Tensor], mask: Tensor, dim: int | None) -> Tensor:
    x = inputs[0]
    require(x.dtype in FLOATS and mask.dtype is torch.bool)
    require(x.numel, "empty")
    require(x.is_contiguous(), "unsupported layout")  # CUDA's kernels take any other for a contiguous one.
    result, dim = plan.output(x.shape, x.dtype), wrap_dim(-1 if dim is None else dim, x.ndim)
    inputs = [*inputs, mask.view(x.shape, mask.broadcast_strides(x.shape))]
    rows.apply(plan, row_op, [at_least_1d(result)], [at_least_1d(each) for each in inputs], dim)
    return result


@op("_masked_softmax")
def forward(plan: Builder, x: Tensor, mask: Tensor, dim: int | None, mask_type: int | None) -> Tensor:
    require(mask_type in MASK_TYPES)
    if mask.shape != x.shape:
        require(x.ndim == 4 and x.shape[2] == x.shape[3] and mask_type != FULL)
        require(mask.shape == (x.shape[0 if mask_type == BY_KEY else 2], x.shape[3]))
        if mask_type == BY_KEY:
            require(x.shape[1] % 2 == 0, "an odd number of heads")  # CUDA raises for short rows.
            mask = mask.unsqueeze(1).unsqueeze(1)
    return _along(plan, RowOp(masked_softmax, ONLINE_SOFTMAX, _score, may_split=True), [x], mask, dim)


@op("_masked_softmax_backward")
def backward(plan: Builder, grad: Tensor, output: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    require(grad.shape == output.shape == mask.shape and grad.dtype is output.dtype)
    return _along(plan, RowOp(masked_softmax_backward, SUM, _product, may_split=True), [grad, output], mask, dim)
