"""Dropout, on PyTorch's generator. On NVIDIA the mask is the same as PyTorch's."""

from __future__ import annotations

import torch
import triton

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Mask, Scalar, Tile, Tuple, constant, divide
from tritops.engines.layout import strides_like
from tritops.engines.random import distribution
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.sizes import gcd
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def dropout(x: Tile, keep_probability: Scalar, u: Tile) -> Tuple:
    kept = u < keep_probability
    return x * kept.to(x.dtype) * divide(constant(1, keep_probability), keep_probability), kept


def dropout_layout(plan: Builder, x: Tensor, result: Tensor) -> distribution.Layout:
    """PyTorch takes a dense tensor in the widest vectors that divide it, and any other by its logical index."""
    vector = gcd(x.numel, VECTOR_BYTES // x.dtype.itemsize) if x.is_dense() else 1
    # A signature does not tell which narrower vectors a misaligned address allows.
    distribution.require_match(plan, x.aligned if vector > 1 else result.is_contiguous())
    return distribution.grid_stride(plan, x.numel, torch.float32, vector)


@op("native_dropout")
def native_dropout(plan: Builder, x: Tensor, p: Number, train: bool | None) -> tuple[Tensor, Tensor]:
    require(x.dtype in FLOATS and p.within(0, 1))
    require(train is not False and not p.equals(1), "nothing to draw")
    result, kept = (plan.output(x.shape, dtype, strides_like(x)) for dtype in (x.dtype, torch.bool))
    functor = pointwise.typed(dropout, 3, opmath(x.dtype))
    keep_probability = number(p, opmath(x.dtype), complement=True)
    distribution.apply(
        plan, functor, [result, kept], [x, keep_probability], torch.float32, dropout_layout(plan, x, result)
    )
    return result, kept


@formula(dtypes=FLOATS, same_dtype=True, layout=torch.channels_last)
def native_dropout_backward(grad: Tile, kept: Mask, scale: Scalar) -> Tile:
    return grad * kept.to(grad.dtype) * scale
