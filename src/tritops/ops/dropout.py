"""Dropout, on PyTorch's generator: the same seed gives the same mask, though not the mask that PyTorch would draw."""

from __future__ import annotations

import torch
import triton

from tritops.engines import noise, pointwise
from tritops.engines.formulas import formula
from tritops.engines.language import Mask, Scalar, Tile, Tuple
from tritops.engines.layout import strides_like
from tritops.runtime.builder import Builder, number
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.registry import op
from tritops.runtime.specs import Number, Tensor


@triton.jit
def dropout(x: Tile, keep: Scalar, u: Tile) -> Tuple:
    return x * (u < keep).to(x.dtype) * (1 / keep), u < keep


@op("native_dropout")
def native_dropout(plan: Builder, x: Tensor, p: Number, train: bool | None) -> tuple[Tensor, Tensor]:
    require(x.dtype in FLOATS and p.within(0, 1))
    require(train is not False and not p.equals(1), "nothing to draw")
    result, kept = (plan.output(x.shape, dtype, strides_like(x)) for dtype in (x.dtype, torch.bool))
    keep = number(p, opmath(x.dtype), complement=True)
    noise.apply(plan, pointwise.uniform(dropout, 3, opmath(x.dtype)), [result, kept], [x, keep])
    return result, kept


@formula(dtypes=FLOATS, same_dtype=True, layout=torch.channels_last)
def native_dropout_backward(grad: Tile, kept: Mask, scale: Scalar) -> Tile:
    return grad * kept.to(grad.dtype) * scale
