"""The rotary embedding, which rotates pairs of features: one from the first half of a head and one from the second."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Tile, Tuple
from tritops.engines.layout import broadcast, strides_like
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import layer_op


@triton.jit
def rotary(x: Tile, y: Tile, cos_x: Tile, cos_y: Tile, sin_x: Tile, sin_y: Tile, TRANSPOSED: tl.constexpr) -> Tuple:
    """`x` and `y` are a pair of features. The transposed rotation gives the gradient."""
    if TRANSPOSED:
        rotated = (x * cos_x + y * sin_y, y * cos_y - x * sin_x)
    else:
        rotated = (x * cos_x - y * sin_x, y * cos_y + x * sin_y)
    return rotated


def rotate_half(x: torch.Tensor) -> torch.Tensor:
    """Each pair of features (x, y) as (-y, x). The transformers library calls this `rotate_half`."""
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _rotate_in_torch(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, transposed: bool) -> torch.Tensor:
    if not FLOATS.issuperset(dtypes := [x.dtype, cos.dtype, sin.dtype]):
        raise TypeError(f"a rotary embedding takes floating-point tensors, not {dtypes}")
    if not x.ndim or x.shape[-1] % 2 or cos.shape != sin.shape or cos.shape[-1:] != x.shape[-1:]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, cos, sin))
        raise ValueError(f"cos and sin must have one shape, which ends in the heads' even width; found {shapes}")
    wide, cos, sin = x.to(opmath(x.dtype)), cos.expand_as(x), sin.expand_as(x)
    rotated = wide * cos + (-rotate_half(wide * sin) if transposed else rotate_half(wide) * sin)
    return torch.empty_like(x).copy_(rotated)


def _rotary_in_torch(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, transposed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    return _rotate_in_torch(query, cos, sin, transposed), _rotate_in_torch(key, cos, sin, transposed)


def _halves(*tensors: Tensor) -> list[Tensor]:
    """Views of the first and the second half of each tensor's last dimension."""
    return [x.narrow(x.ndim - 1, k * x.shape[-1] // 2, x.shape[-1] // 2) for x in tensors for k in (0, 1)]


def _rotate(plan: Builder, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    require(FLOATS.issuperset([x.dtype, cos.dtype, sin.dtype]), "unsupported dtype")
    require(x.ndim and x.shape[-1] % 2 == 0 and cos.shape == sin.shape and cos.shape[-1:] == x.shape[-1:])
    require(broadcast([x, cos]) == x.shape)
    result = plan.output(x.shape, x.dtype, strides_like(x))
    functor = pointwise.typed(rotary, 6, opmath(x.dtype), transposed)
    pointwise.apply(plan, functor, _halves(result), _halves(x, cos, sin))
    return result


@layer_op(
    "rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, bool transposed) -> (Tensor, Tensor)",
    _rotary_in_torch,
    differentiable=True,
)
def forward(plan: Builder, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> list[Tensor]:
    return [_rotate(plan, x, cos, sin, transposed) for x in (query, key)]
