"""Splits the packed projection of `nn.MultiheadAttention`'s fast path into the heads of queries, keys and values."""

from __future__ import annotations

import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import TYPES, Scalar, Tile, Tuple, constant, convert, divide, square_root, widen
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@triton.jit
def biased_heads(
    q: Tile, k: Tile, v: Tile, q_bias: Tile, k_bias: Tile, v_bias: Tile, width: Scalar, DTYPE: tl.constexpr
) -> Tuple:
    """PyTorch rounds a head's width, and then the queries' scale, to the tensors' dtype."""
    scale = divide(constant(1, width), square_root(widen(convert(width, DTYPE))))
    return (q + q_bias) * widen(convert(scale, DTYPE)), k + k_bias, v + v_bias


@op("_transform_bias_rescale_qkv")
def split_heads(plan: Builder, packed: Tensor, bias: Tensor, heads: int) -> list[Tensor]:
    require(packed.dtype in FLOATS and bias.dtype is packed.dtype, "unsupported dtype")
    require(packed.ndim == 3 and bias.shape == packed.shape[2:] and heads > 0 and bias.numel % (3 * heads) == 0)
    require(packed.numel, "empty")
    batch, tokens, _ = packed.shape
    shape = batch, heads, tokens, (width := bias.numel // (3 * heads))

    def parts(x: Tensor) -> list[Tensor]:
        by_batch, by_token, step = x.broadcast_strides(packed.shape)
        return x.view((3, *shape), (heads * width * step, by_batch, width * step, by_token, step)).unbind()

    results = [plan.output(shape, packed.dtype) for _ in range(3)]
    inputs: list[pointwise.Operand] = [*parts(packed), *parts(bias), width]
    functor = pointwise.typed(biased_heads, len(inputs), opmath(packed.dtype), TYPES[packed.dtype])
    pointwise.apply(plan, functor, results, inputs)
    return results
