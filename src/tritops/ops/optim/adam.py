"""Adam and AdamW, as `torch.optim` calls them with `fused=True`."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import Scalar, Tile, Tuple, divide, larger, square_root
from tritops.ops.optim.amp import is_single
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def bias_correction(rate: Scalar, step: Scalar) -> Scalar:
    """1 - beta^step, from rate = 1 - beta. Rounding beta = 0.999 to fp32 first would cost three digits."""
    return -libdevice.expm1(step * libdevice.log1p(-rate))


@triton.jit
def current_weight(master: Tile, param: Tile) -> Tile:
    """The master where it still rounds to the parameter. Elsewhere the parameter has been written since, and wins."""
    written = param.to(master.dtype)
    return tl.where(master.to(param.dtype).to(master.dtype) == written, master, written)


@triton.jit
def adam_update(
    param: Tile,
    grad: Tile,
    mean: Tile,
    square: Tile,
    peak: Tile,
    corrections: Tuple,
    lr: Scalar,
    rate1: Scalar,
    rate2: Scalar,
    decay: Scalar,
    eps: Scalar,
    DECAY: tl.constexpr,
    AMSGRAD: tl.constexpr,
) -> Tuple:
    """The new parameter, moments and running peak of the second moment. The rates are 1 - beta."""
    if DECAY == "l2":
        grad += decay * param
    elif DECAY == "decoupled":
        param -= lr * decay * param
    mean += rate1 * (grad - mean)
    square = (1 - rate2) * square + rate2 * grad * grad
    if AMSGRAD:
        peak = larger(peak, square)
    else:
        peak = square
    spread = square_root(peak) * libdevice.rsqrt(corrections[1]) + eps
    return param - lr / corrections[0] * (mean / spread), mean, square, peak


@triton.jit
def fused_adam(
    param: Tile,
    grad: Tile,
    mean: Tile,
    square: Tile,
    peak: Tile,
    step: Scalar,
    scale: Scalar,
    lr: Scalar,
    rate1: Scalar,
    rate2: Scalar,
    decay: Scalar,
    eps: Scalar,
    DECAY: tl.constexpr,
    AMSGRAD: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    SCALED: tl.constexpr,
) -> Tuple:
    if SCALED:
        grad = divide(grad, scale)
    corrections = bias_correction(rate1, step), bias_correction(rate2, step)
    uphill = grad * (1 - 2 * MAXIMIZE)
    return adam_update(param, uphill, mean, square, peak, corrections, lr, rate1, rate2, decay, eps, DECAY, AMSGRAD) + (
        grad,
    )


def check_step(lists: list[list[Tensor]], lr: Tensor | Number, scale: Tensor | None, found_inf: Tensor | None) -> None:
    """What ATen's fused optimizers ask of their arguments, except that layouts may differ."""
    multi_tensor.check_lists(*lists)
    tensors = [tensor for tensors in lists for tensor in tensors]
    require(all(isinstance(tensor, Tensor) and tensor.dtype is tensors[0].dtype for tensor in tensors), "dtypes differ")
    require(tensors[0].dtype in FLOATS and (isinstance(lr, Number) or is_single(lr)))
    require(all(tensor is None or is_single(tensor) for tensor in (scale, found_inf)))


def _plan_adam(
    decay_kind: str,
    plan: Builder,
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    peaks: list[Tensor],
    steps: list[Tensor],
    lr: Tensor | Number,
    beta1: Number,
    beta2: Number,
    decay: Number,
    eps: Number,
    amsgrad: bool,
    maximize: bool,
    scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    check_step([params, grads, means, squares] + [peaks] * amsgrad, lr, scale, found_inf)
    require(len(steps) == len(params) and all(map(is_single, steps)))
    dtype: torch.dtype = opmath(params[0].dtype)
    rates = number(beta1, dtype, complement=True), number(beta2, dtype, complement=True)
    options = (None if decay.equals(0) else decay_kind), amsgrad, maximize, scale is not None
    inputs = [params, grads, means, squares, peaks if amsgrad else 0.0, multi_tensor.Each(steps), scale or 1.0]
    multi_tensor.apply(
        plan,
        typed(fused_adam, 12, dtype, *options),
        [params, means, squares, peaks if amsgrad else None, grads if scale else None],
        [*inputs, lr, *rates, decay, eps],
        skip=found_inf,
    )


op("_fused_adam_", "_fused_adam_.tensor_lr", host_scalars=True)(functools.partial(_plan_adam, "l2"))
op("_fused_adamw_", "_fused_adamw_.tensor_lr", host_scalars=True)(functools.partial(_plan_adam, "decoupled"))
