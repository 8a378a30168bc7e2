"""TransformerEngine's list functions for fp8. Values are encoded by integer arithmetic, so any device can."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.multi_tensor import ByMember, ScalarList
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import INFINITY, Scalar, Tile, Tuple, constant, divide, is_finite, larger
from tritops.engines.low_precision.float8 import encode
from tritops.engines.reduction import list_norms
from tritops.ops.optim.adam import adam
from tritops.ops.optim.amp import is_single
from tritops.ops.optim.apex.lists import all_of, flattened, refuse, refuse_lists, split_by_dtype
from tritops.ops.optim.update import decay_mode
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import custom_op


class Format(NamedTuple):
    mantissa_bits: int
    least_exponent: int  # Of a normal number.
    largest: float


E4M3, E5M2 = Format(3, -6, 448.0), Format(2, -14, 57344.0)
_LARGEST_FP32 = tl.constexpr(torch.finfo(torch.float32).max)
_INVERSE_OF_LARGEST_E4M3 = tl.constexpr(1 / E4M3.largest)


@triton.jit
def scale_and_inverse(amax: Tile, largest: Scalar, floor: Scalar, POWER_OF_TWO: tl.constexpr) -> Tuple:
    """The scale that takes `amax` to `largest`. It is 1 if there is none, and never infinite."""
    amax = tl.where(amax < floor, floor, amax)
    scale = divide(largest, amax)
    scale = tl.where(tl.abs(scale) == INFINITY, constant(_LARGEST_FP32, scale), scale)
    if POWER_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    scale = tl.where(is_finite(amax) & (amax != 0), scale, 1)
    return scale, divide(constant(1, scale), scale)


@custom_op(
    "apex_fp8_scales_(Tensor flag, Tensor[] amaxes, Tensor(a!)[] scales, Tensor(b!)[] inverses, float largest, "
    "float floor, bool power_of_two) -> ()",
    refuse,
)
def plan_scales(
    plan: Builder,
    flag: Tensor,
    amaxes: list[Tensor],
    scales: list[Tensor],
    inverses: list[Tensor],
    largest: Number,
    floor: Number,
    power_of_two: bool,
) -> None:
    require(all_of({torch.float32}, amaxes, scales, inverses))
    [[amaxes, *outputs]] = split_by_dtype(flag, amaxes, scales, inverses)
    multi_tensor.apply(
        plan, typed(scale_and_inverse, 3, torch.float32, power_of_two), outputs, [amaxes, largest, floor]
    )


@triton.jit
def inverse_scale_e8m0(amax: Tile) -> Tile:
    """The biased exponent of the least power of two that is at least `amax / 448`. NaN is 255, and 254 the largest."""
    ratio = tl.abs(amax) * constant(_INVERSE_OF_LARGEST_E4M3, amax)
    bits = ratio.to(tl.uint32, bitcast=True)
    exponent = tl.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23)  # Code 0 is 2^-127, which is subnormal in fp32.
    return tl.where(ratio == ratio, tl.minimum(exponent, 254), 255)


@custom_op("apex_e8m0_scales_(Tensor[] amaxes, Tensor(a!)[] inverses) -> ()", refuse_lists)
def plan_e8m0_scales(plan: Builder, amaxes: list[Tensor], inverses: list[Tensor]) -> None:
    require(all_of({torch.bfloat16}, amaxes) and all_of({torch.uint8}, inverses))
    amaxes, inverses = flattened(amaxes, inverses)
    multi_tensor.apply(plan, typed(inverse_scale_e8m0, 1, torch.float32), [inverses], [amaxes])


@triton.jit
def adam_fp8(
    grad: Tile,
    exp_avg: Tile,
    exp_avg_sq: Tile,
    weight: Tile,
    scale: Scalar,
    step: Scalar,
    lr: Scalar,
    weight_decay: Scalar,
    rate1: Scalar,
    rate2: Scalar,
    eps: Scalar,
    DECAY: tl.constexpr,
    CORRECTED: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    LARGEST: tl.constexpr,
) -> Tuple:
    """The last result holds the magnitudes for the amax, which NaN leaves alone."""
    weight, exp_avg, exp_avg_sq, _ = adam(
        weight,
        grad,
        exp_avg,
        exp_avg_sq,
        exp_avg_sq,
        step,
        lr,
        weight_decay,
        rate1,
        rate2,
        eps,
        DECAY,
        False,
        CORRECTED,
    )
    code = encode(weight * scale, MANTISSA_BITS, LEAST_EXPONENT, LARGEST)
    return code, exp_avg, exp_avg_sq, weight, (tl.where(weight == weight, tl.abs(weight), 0),)


@triton.jit
def record_amax(amax: Tile, scale: Tile, measured: Scalar) -> Tuple:
    return larger(amax, measured), divide(constant(1, scale), scale)


@custom_op(
    "apex_adam_fp8_(Tensor flag, Tensor[] grads, Tensor(a!)[] codes, Tensor(b!)[] means, Tensor(c!)[] squares, "
    "Tensor(d!)[] masters, Tensor[] scales, Tensor(e!)[] amaxes, Tensor(f!)[] inverses, float lr, float step, "
    "float beta1, float beta2, float eps, float decay, bool decoupled, bool corrected, bool e5m2) -> ()",
    refuse,
)
def plan_adam(
    plan: Builder,
    flag: Tensor,
    grads: list[Tensor],
    codes: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    masters: list[Tensor],
    scales: list[Tensor],
    amaxes: list[Tensor],
    inverses: list[Tensor],
    lr: Number,
    step: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
    decoupled: bool,
    corrected: bool,
    e5m2: bool,
) -> None:
    """One pass updates the masters, encodes them and measures them."""
    require(all_of({torch.uint8}, codes) and len(scales) == len(grads))
    require(all(map(is_single, [*scales, *amaxes, *inverses])))
    singles = flattened(scales, amaxes, inverses)
    groups = split_by_dtype(flag, grads, codes, exp_avgs, exp_avg_sqs, masters, integers=codes, scalars=singles)
    decay = decay_mode(weight_decay, decoupled)
    rates = [number(beta, torch.float32, complement=True) for beta in (beta1, beta2)]
    for grads, codes, *state, scales, amaxes, inverses in groups:
        inputs: list[multi_tensor.Input] = [grads, *state, ScalarList(scales), step, lr, weight_decay, *rates, eps]
        functor = typed(adam_fp8, len(inputs), torch.float32, decay, corrected, *(E5M2 if e5m2 else E4M3))
        measured = plan.empty((1, len(grads)), torch.float32)
        launch = functools.partial(multi_tensor.apply, plan, functor, [codes, *state], inputs)
        list_norms.reduce_each(plan, measured, grads, "inf", launch)
        record = typed(record_amax, 3, torch.float32)
        multi_tensor.apply(plan, record, [amaxes, inverses], [amaxes, scales, ByMember(*measured.unbind())])
