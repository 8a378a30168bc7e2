"""The randomized leaky ReLU, and the older dropout whose mask is of bytes. On NVIDIA the numbers are PyTorch's."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.formulas import formula
from tritops.engines.elementwise.pointwise import Functor
from tritops.engines.language import TYPES, Scalar, Tile, Tuple, convert, widen
from tritops.engines.layout import strides_like
from tritops.engines.random import distribution
from tritops.ops.nn.dropout import dropout, dropout_layout
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def rrelu(x: Tile, lower: Scalar, span: Scalar, u: Tile, DTYPE: tl.constexpr) -> Tuple:
    """The result and the slopes. PyTorch rounds the random number to the tensor's dtype, and then the slope."""
    slope = widen(convert(tl.fma(convert(u, DTYPE).to(span.dtype), span, lower), DTYPE))
    return tl.where(x <= 0, x * slope, x), tl.where(x <= 0, slope, 1)


def _rrelu(
    plan: Builder, result: Tensor, x: Tensor, noise: Tensor, lower: float, upper: float, training: bool
) -> Tensor:
    require(training, "nothing to draw")
    require(x.dtype in FLOATS and (noise.dtype, noise.shape) == (x.dtype, x.shape) and lower <= upper)
    require(result.is_contiguous() and noise.is_contiguous() and noise.alias_group is None, "unsupported layout")
    distribution.require_match(plan, x.numel < INT32_LIMIT)
    compute = opmath(x.dtype)
    bounds = torch.float64 if distribution.matches_pytorch(plan) else compute
    dtypes, layout = (compute, bounds, bounds, compute), distribution.grid_stride(plan, x.numel, compute)
    functor = Functor(rrelu, dtypes, dtypes, (TYPES[x.dtype],))
    distribution.apply(plan, functor, [result, noise], [x, float(lower), float(upper - lower)], compute, layout)
    return result


@op("rrelu_with_noise", exact=("lower", "upper"))  # Landmarks cannot tell which of two bounds is the lower.
def rrelu_with_noise(
    plan: Builder, x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, generator: None
) -> Tensor:
    return _rrelu(plan, plan.output(x.shape, x.dtype), x, noise, lower, upper, training)


@op("rrelu_with_noise_", exact=("lower", "upper"))
def rrelu_with_noise_(
    plan: Builder, x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, generator: None
) -> Tensor:
    return _rrelu(plan, x, x, noise, lower, upper, training)


@op("_fused_dropout")
def fused_dropout(plan: Builder, x: Tensor, keep_probability: Number, generator: None) -> list[Tensor]:
    require(x.dtype in FLOATS and keep_probability.within(0, 1) and not keep_probability.equals(0))
    result, kept = (plan.output(x.shape, dtype, strides_like(x)) for dtype in (x.dtype, torch.uint8))
    functor, layout = pointwise.typed(dropout, 3, opmath(x.dtype)), dropout_layout(plan, x, result)
    distribution.apply(plan, functor, [result, kept], [x, keep_probability], torch.float32, layout)
    return [result, kept]


def _check_mask(dtype: torch.dtype, x: Tensor, kept: Tensor | Number, scale: Number) -> None:
    require(kept.dtype is torch.uint8)


@formula("_masked_scale", dtypes=FLOATS, same_dtype=True, rule=_check_mask, layout=torch.channels_last)
def masked_scale(x: Tile, kept: Scalar, scale: Scalar) -> Tile:
    return x * kept * scale
