"""The two ops behind GradScaler."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor, pointwise
from tritops.engines.elementwise.pointwise import Functor, typed
from tritops.engines.language import Mask, Scalar, Tile, Tuple, is_finite
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


def is_single(tensor: Tensor | Number | None, dtype: torch.dtype = torch.float32) -> bool:
    return isinstance(tensor, Tensor) and tensor.numel == 1 and tensor.dtype is dtype


@triton.jit
def raise_flag(targets: Tuple, x: Tile, mask: Mask, chunk: Scalar) -> None:
    """Set a flag if the chunk has an infinity or a NaN. Programs only ever store 1, so their order cannot matter."""
    bad = ~is_finite(x)
    if mask is not None:
        bad &= mask
    tl.store(tl.broadcast_to(targets[0], x.shape), 1, bad)


@triton.jit
def unscale(x: Tile, inverse_scale: Scalar) -> Tuple:
    """The flag tests the input: a finite gradient that overflows when unscaled does not raise it."""
    return x * inverse_scale, x


def _unscale_list(plan: Builder, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    functor = typed(unscale, 2, opmath(grads[0].dtype))
    multi_tensor.apply(plan, functor, [grads], [grads, inverse_scale], multi_tensor.Sink(raise_flag, (found_inf,)))


@op("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(
    plan: Builder,
    grads: list[Tensor],
    found_inf: Tensor,
    inverse_scale: Tensor,
    each: Callable[..., None] = _unscale_list,
) -> None:
    """A specialist may bring its own function for `each` list of one dtype."""
    require(is_single(found_inf) and is_single(inverse_scale) and all(grad.dtype in FLOATS for grad in grads))
    for group in multi_tensor.group_by_dtype(grads):
        each(plan, [grads[index] for index in group], found_inf, inverse_scale)


@triton.jit
def update_scale(
    scale: Tile, streak: Tile, found_inf: Tile, growth: Scalar, backoff: Scalar, interval: Scalar
) -> Tuple:
    due = streak + 1 == interval
    grown = (scale * growth).to(tl.float32)
    kept = tl.where(due & is_finite(grown), grown, scale.to(tl.float32))
    overflowed = found_inf != 0
    return tl.where(overflowed, (scale * backoff).to(tl.float32), kept), tl.where(overflowed | due, 0, streak + 1)


@op("_amp_update_scale_")
def amp_update_scale(
    plan: Builder, scale: Tensor, streak: Tensor, found_inf: Tensor, growth: Number, backoff: Number, interval: int
) -> Tensor:
    require(is_single(scale) and is_single(streak, torch.int32) and is_single(found_inf))
    types = (torch.float64, torch.int64, torch.float32, torch.float64, torch.float64, torch.int64)
    state = [scale.view((1,)), streak.view((1,))]
    inputs = [*state, found_inf.view((1,)), growth, backoff, interval]
    pointwise.apply(plan, Functor(update_scale, types, types), state, inputs)  # type: ignore[arg-type]
    return scale
