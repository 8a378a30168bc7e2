"""Weighted sums of a stack of tensors, which `matrix_exp` makes of a matrix's powers."""

from __future__ import annotations

from tritops.engines.gemm.split_k import sum_along_k
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@op("_compute_linear_combination")
def linear_combination(plan: Builder, stack: Tensor, weights: Tensor) -> Tensor:
    """Result i is the sum of `weights[i, j] * stack[j]`."""
    require(stack.dtype in FLOATS and weights.dtype is stack.dtype, "unsupported dtype")
    require(weights.ndim == 2 and weights.shape[1:] == stack.shape[:1])
    require(stack.numel and weights.numel, "empty")
    require(not plan.outs, "out= is not supported")  # That form adds to what `out` holds.
    sums, ones = weights.shape[0], (1,) * (stack.ndim - 1)
    inputs = [
        stack.view((sums, *stack.shape), (0, *stack.strides)),
        weights.view(weights.shape + ones, weights.strides + ones),
    ]
    result = plan.output((sums, *stack.shape[1:]), stack.dtype)
    sum_along_k(plan, result, inputs, 1)
    return result
