"""Softmax and log-softmax along any dimension, with their backwards."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl

from tritops.engines.language import Scalar, Tuple
from tritops.engines.layout import at_least_1d, wrap_dim
from tritops.engines.reduction import reduce, rows
from tritops.engines.reduction.combiners import ONLINE_SOFTMAX, SUM, shift_of
from tritops.engines.reduction.rows import RowOp
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@triton.jit
def softmax(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    maximum, sum_exp = statistics
    return (tl.exp(values[0] - shift_of(maximum)) * (1 / sum_exp),)


@triton.jit
def log_softmax(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    maximum, sum_exp = statistics
    return (values[0] - maximum - tl.log(sum_exp),)


@triton.jit
def softmax_backward(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """The statistic is the sum of grad * output."""
    grad, output = values
    return (output * (grad - statistics[0]),)


@triton.jit
def log_softmax_backward(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """The statistic is the sum of grad."""
    grad, output = values
    return (grad - tl.exp(output) * statistics[0],)


def _along(plan: Builder, row_op: RowOp, inputs: list[Tensor], dim: int, dtype: torch.dtype) -> Tensor:
    require(inputs[0].dtype in FLOATS, "unsupported dtype")
    dim, result = wrap_dim(dim, inputs[0].ndim), plan.output(inputs[0].shape, dtype)
    if result.numel:
        rows.apply(plan, row_op, [at_least_1d(result)], [at_least_1d(x) for x in inputs], dim)
    return result


def _forward(row_op: RowOp, plan: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    require(not half_to_float or x.dtype is torch.float16)
    return _along(plan, row_op, [x], dim, torch.float32 if half_to_float else x.dtype)


def _backward(row_op: RowOp, plan: Builder, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    require(grad.shape == output.shape and grad.dtype is output.dtype)
    require(dtype is grad.dtype or (grad.dtype, dtype) == (torch.float32, torch.float16))
    return _along(plan, row_op, [grad, output], dim, dtype)


op("_softmax")(functools.partial(_forward, RowOp(softmax, ONLINE_SOFTMAX, may_split=True)))
op("_log_softmax")(functools.partial(_forward, RowOp(log_softmax, ONLINE_SOFTMAX, may_split=True)))
op("_softmax_backward_data")(functools.partial(_backward, RowOp(softmax_backward, SUM, reduce.product, may_split=True)))
op("_log_softmax_backward_data")(functools.partial(_backward, RowOp(log_softmax_backward, SUM)))
