"""Adam and AdamW: the one formula, and the ops that `torch.optim` calls with `fused=True`."""

from __future__ import annotations

import functools

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.multi_tensor import ScalarList
from tritops.engines.language import Scalar, Tile, Tuple, divide, larger, square_root
from tritops.ops.optim.amp import is_single
from tritops.ops.optim.update import (
    Update,
    aten_update,
    current_weight,
    optional_input,
    random_bits,
    round_stochastically,
)
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def _bias_correction(rate: Scalar, step: Scalar) -> Scalar:
    """1 - beta^step, from rate = 1 - beta. Rounding beta = 0.999 to fp32 first would cost three digits."""
    return -libdevice.expm1(step * libdevice.log1p(-rate))


@triton.jit
def _join(param: Tile, remainder: Tile) -> Tile:
    """An fp32 weight, from its bf16 value, rounded to nearest, and a signed remainder in its low 16 bits."""
    joined = (param.to(tl.int32, bitcast=True) + remainder).to(tl.float32, bitcast=True)
    return tl.where(joined == joined, joined, param)  # A zero written over a negative remainder would give NaN.


@triton.jit
def _split(weight: Tile) -> Tuple:
    """The inverse of `_join`."""
    bits = weight.to(tl.int32, bitcast=True)
    remainder = bits << 16 >> 16
    return tl.where(weight == weight, (bits - remainder).to(tl.float32, bitcast=True), weight), remainder


@triton.jit
def adam(
    remainder: Tile,
    position: Tile,
    param: Tile,
    weight: Tile,
    grad: Tile,
    exp_avg: Tile,
    exp_avg_sq: Tile,
    max_exp_avg_sq: Tile,
    step: Scalar,
    grad_scale: Scalar,
    grad_factor: Scalar,
    lr: Scalar,
    rate1: Scalar,
    rate2: Scalar,
    weight_decay: Scalar,
    eps: Scalar,
    FOLLOW: tl.constexpr,
    SCALED: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    DECAY: tl.constexpr,
    AMSGRAD: tl.constexpr,
    BIAS_CORRECTION: tl.constexpr,
    REMAINDER: tl.constexpr,
) -> Tuple:
    """`weight` is the master if there is one, and otherwise the parameter. The rates are 1 - beta."""
    if REMAINDER:
        weight = _join(weight, remainder)
    if FOLLOW:
        weight = current_weight(weight, param)
    if SCALED:
        grad = divide(grad, grad_scale)
    if BIAS_CORRECTION:
        correction1, correction2 = _bias_correction(rate1, step), _bias_correction(rate2, step)
    else:
        correction1, correction2 = tl.full((), 1, tl.float32), tl.full((), 1, tl.float32)
    unscaled = grad * grad_factor
    grad *= grad_factor * (1 - 2 * MAXIMIZE)

    if DECAY == "l2":
        grad += weight_decay * weight
    elif DECAY == "decoupled":
        weight -= lr * weight_decay * weight
    exp_avg += rate1 * (grad - exp_avg)
    exp_avg_sq = (1 - rate2) * exp_avg_sq + rate2 * grad * grad
    if AMSGRAD:
        max_exp_avg_sq = larger(max_exp_avg_sq, exp_avg_sq)
    else:
        max_exp_avg_sq = exp_avg_sq
    denominator = square_root(max_exp_avg_sq) * libdevice.rsqrt(correction2) + eps
    weight -= lr / correction1 * (exp_avg / denominator)

    if STOCHASTIC:
        random = random_bits(position, step)
        exp_avg = round_stochastically(exp_avg, random)
        exp_avg_sq = round_stochastically(exp_avg_sq, random >> 16)
        max_exp_avg_sq = round_stochastically(max_exp_avg_sq, random >> 16)
    if REMAINDER:
        param, remainder = _split(weight)
    else:
        param = weight
    return param, weight, remainder, exp_avg, exp_avg_sq, max_exp_avg_sq, unscaled


def apply(
    plan: Builder,
    update: Update,
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    betas: tuple[Number, Number],
    eps: Number,
    decoupled: bool,
    max_exp_avg_sqs: list[Tensor] | None = None,
    remainders: list[Tensor] | None = None,
    bias_correction: bool = True,
) -> None:
    """One step. With `max_exp_avg_sqs` it is AMSGrad, and `remainders` extend bf16 parameters to fp32."""
    rates = [number(beta, opmath(update.params[0].dtype), complement=True) for beta in betas]
    decay = None if update.weight_decay.equals(0) else "decoupled" if decoupled else "l2"
    update.launch(
        plan,
        adam,
        state=[exp_avgs, exp_avg_sqs, optional_input(max_exp_avg_sqs)],
        new_state=[remainders or None, exp_avgs, exp_avg_sqs, max_exp_avg_sqs or None],
        scalars=[*rates, update.weight_decay, eps],
        options=[decay, bool(max_exp_avg_sqs), bias_correction, bool(remainders)],
        integers=[optional_input(remainders)],
    )


def _plan_fused(
    decoupled: bool,
    plan: Builder,
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    lr: Tensor | Number,
    beta1: Number,
    beta2: Number,
    weight_decay: Number,
    eps: Number,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    lists = [params, grads, exp_avgs, exp_avg_sqs] + [max_exp_avg_sqs] * amsgrad
    update = aten_update(lists, lr, weight_decay, maximize, grad_scale, found_inf, ScalarList(steps))
    require(len(steps) == len(params) and all(map(is_single, steps)))
    apply(plan, update, exp_avgs, exp_avg_sqs, (beta1, beta2), eps, decoupled, max_exp_avg_sqs if amsgrad else [])


op("_fused_adam_", "_fused_adam_.tensor_lr", host_scalars=True)(functools.partial(_plan_fused, False))
op("_fused_adamw_", "_fused_adamw_.tensor_lr", host_scalars=True)(functools.partial(_plan_fused, True))
