"""The two ops behind GradScaler: unscaling the gradients, and updating the scale."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor, pointwise
from tritops.engines.elementwise.multi_tensor import Epilogue
from tritops.engines.elementwise.pointwise import Functor, Operand, typed
from tritops.engines.language import Mask, Pointer, Scalar, Tile, Tuple, is_finite
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


def is_single(tensor: Tensor | Number | None, dtype: torch.dtype = torch.float32) -> bool:
    return isinstance(tensor, Tensor) and tensor.numel == 1 and tensor.dtype is dtype


@triton.jit
def flag_non_finite(x: Tile, mask: Mask, chunk: Scalar, flag: Pointer) -> None:
    """Set the flag if the chunk has an infinity or a NaN. Programs only ever store 1, so their order cannot matter."""
    non_finite = ~is_finite(x)
    if mask is not None:
        non_finite &= mask
    tl.store(tl.broadcast_to(flag, x.shape), 1, non_finite)


@triton.jit
def unscale(x: Tile, inverse_scale: Scalar) -> Tuple:
    """The epilogue tests the input, so a finite gradient that overflows when unscaled does not set the flag."""
    return x * inverse_scale, x


def _unscale_list(plan: Builder, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    functor = typed(unscale, 2, opmath(grads[0].dtype))
    multi_tensor.apply(plan, functor, [grads], [grads, inverse_scale], Epilogue(flag_non_finite, (found_inf,)))


@op("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(
    plan: Builder,
    grads: list[Tensor],
    found_inf: Tensor,
    inverse_scale: Tensor,
    each: Callable[[Builder, list[Tensor], Tensor, Tensor], None] = _unscale_list,
) -> None:
    """`each` launches the gradients of one dtype. A specialist may replace it."""
    require(is_single(found_inf) and is_single(inverse_scale) and all(grad.dtype in FLOATS for grad in grads))
    for group in multi_tensor.group_by_dtype(grads):
        each(plan, [grads[index] for index in group], found_inf, inverse_scale)


@triton.jit
def update_scale(
    scale: Tile, tracker: Tile, found_inf: Tile, growth: Scalar, backoff: Scalar, interval: Scalar
) -> Tuple:
    """The new scale, and the new count of steps since it last changed. A scale that would overflow does not grow."""
    due = tracker + 1 == interval
    grown = (scale * growth).to(tl.float32)
    kept = tl.where(due & is_finite(grown), grown, scale.to(tl.float32))
    overflowed = found_inf != 0
    return tl.where(overflowed, (scale * backoff).to(tl.float32), kept), tl.where(overflowed | due, 0, tracker + 1)


@op("_amp_update_scale_")
def amp_update_scale(
    plan: Builder, scale: Tensor, tracker: Tensor, found_inf: Tensor, growth: Number, backoff: Number, interval: int
) -> Tensor:
    require(is_single(scale) and is_single(tracker, torch.int32) and is_single(found_inf))
    types = (torch.float64, torch.int64, torch.float32, torch.float64, torch.float64, torch.int64)
    state = [scale.view((1,)), tracker.view((1,))]
    inputs: list[Operand] = [*state, found_inf.view((1,)), growth, backoff, interval]
    pointwise.apply(plan, Functor(update_scale, types, types), state, inputs)
    return scale
