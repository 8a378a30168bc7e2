"""Weight norm, which scales each slice of a direction `v` to the length `g`, and its backward."""

from __future__ import annotations

import triton

from tritops.engines.language import Scalar, Tuple, square_root
from tritops.engines.reduction import combiners, reduce, rows
from tritops.engines.reduction.rows import RowOp
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

CACHED_BYTES = 1 << 25  # Up to here PyTorch's second reading is free, and our large tiles gain nothing.


@triton.jit
def weight_norm(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """The statistic is the sum of squares of v."""
    v, g = values
    norm = square_root(statistics[0])
    return v * (g / norm), norm


@triton.jit
def weight_norm_backward(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """The part of the gradient along the direction goes to the length, and the rest to the direction.

    The statistic is the sum of grad * v.
    """
    grad, v, g, norm = values
    along = statistics[0] / norm
    return (grad - v * (along / norm)) * (g / norm), along


def _apply(plan: Builder, row_op: RowOp, outputs: list[Tensor], inputs: list[Tensor], dim: int) -> list[Tensor]:
    """Each tensor is like the first input, or has one element for each of its slices."""
    slices = inputs[0].shape[dim]

    def matrix(x: Tensor) -> Tensor:
        require(x.is_contiguous(), "not contiguous")
        return x.view((x.numel // slices, slices) if dim else (slices, x.numel // slices))

    rows.apply(plan, row_op, list(map(matrix, outputs)), list(map(matrix, inputs)), 0 if dim else 1)
    return outputs


def _check(v: Tensor, g: Tensor, dim: int) -> None:
    require(v.dtype in FLOATS and g.dtype is v.dtype, "unsupported dtype")
    require(v.ndim and dim in (0, v.ndim - 1) and g.numel == v.shape[dim])
    require(v.numel, "empty")


@op("_weight_norm_interface")
def forward(plan: Builder, v: Tensor, g: Tensor, dim: int) -> list[Tensor]:
    _check(v, g, dim)
    cached = v.dtype.itemsize > 2 and v.numel * v.dtype.itemsize <= CACHED_BYTES
    plan.slower_if(cached and v.numel // v.shape[dim] > rows.UNALIGNED_RESIDENT, "long slices in the cache")
    outputs = [plan.output(v.shape, v.dtype), plan.output(g.shape, opmath(g.dtype))]
    return _apply(plan, RowOp(weight_norm, combiners.SUM, reduce.square), outputs, [v, g], dim)


@op("_weight_norm_interface_backward")
def backward(plan: Builder, grad: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int) -> list[Tensor]:
    _check(v, g, dim)
    require((grad.shape, grad.dtype, norm.shape, norm.dtype) == (v.shape, v.dtype, g.shape, opmath(g.dtype)))
    outputs = [plan.output(v.shape, v.dtype), plan.output(g.shape, g.dtype)]
    return _apply(plan, RowOp(weight_norm_backward, combiners.SUM, reduce.product), outputs, [grad, v, g, norm], dim)
