"""The ops behind `tritops.optim`: one read of the gradients, then one pass that unscales, clips and updates.

`optim_measure` gives two numbers that add up across lists and ranks: the sum of the squares of the unscaled gradients,
and a count that is non-zero if any was not finite. An update takes them, and returns the norm and whether it skipped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.pointwise import Functor, typed
from tritops.engines.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Tuple,
    divide,
    is_finite,
    kernel,
    program_id,
    smaller,
    square_root,
)
from tritops.engines.layout import ceil_div
from tritops.ops.optim import step_fallback
from tritops.ops.optim.adam import adam_update, bias_correction, current_weight
from tritops.ops.optim.amp import is_single
from tritops.ops.optim.sgd import sgd_direction
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number, pointer
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import custom_op

TOTAL_WARPS = 32
TOTAL_PER_THREAD = 16
CLIP_EPS = tl.constexpr(step_fallback.CLIP_EPS)


@triton.jit
def measure(grad: Tile, scale: Scalar) -> Tuple:
    return grad * divide(tl.full((), 1, scale.dtype), scale), grad


@triton.jit
def _keep_energy(targets: Tuple, result: Tuple, mask: Mask, chunk: Scalar) -> None:
    """A chunk's sum of squares, negated if a gradient is not finite. Finite ones can overflow the sum too."""
    unscaled, grad = result
    if mask is not None:
        unscaled, grad = tl.where(mask, unscaled, 0), tl.where(mask, grad, 0)
    energy = tl.sum(unscaled * unscaled)
    if not is_finite(energy):
        energy = tl.where(tl.min(is_finite(grad).to(tl.int32)) == 0, -energy, energy)
    tl.store(targets[0] + chunk, energy)


@kernel
def measure_total(measured: Pointer, partials: Pointer, count: Scalar, BLOCK: tl.constexpr) -> None:
    total, bad = tl.zeros((BLOCK,), partials.dtype.element_ty), tl.zeros((BLOCK,), tl.int32)
    for done in range(0, count, BLOCK):
        index = done + tl.arange(0, BLOCK)
        partial = tl.load(partials + index, index < count, other=0)
        total += tl.abs(partial)
        bad |= (~(partial >= 0)).to(tl.int32)
    tl.store(measured, tl.sum(total))
    tl.store(measured + 1, tl.max(bad))


@custom_op("optim_measure(Tensor[] grads, Tensor? scale) -> Tensor", step_fallback.measure)
def plan_measure(plan: Builder, grads: list[Tensor], scale: Tensor | None) -> Tensor:
    require(grads and all(grad.dtype in FLOATS for grad in grads) and (scale is None or is_single(scale)))
    dtype = torch.float64 if any(grad.dtype is torch.float64 for grad in grads) else torch.float32
    partials, done = plan.empty((multi_tensor.first_chunks(plan, grads)[-1],), dtype), 0
    for group in multi_tensor.group_by_dtype(grads):
        members = [grads[index] for index in group]
        sink = multi_tensor.Sink(_keep_energy, (pointer(partials.narrow(0, done, 1), 1),))
        multi_tensor.apply(plan, typed(measure, 2, opmath(members[0].dtype)), [], [members, scale or 1.0], sink)
        done += multi_tensor.first_chunks(plan, members)[-1]
    measured, block = plan.empty((2,), dtype), plan.device.block(TOTAL_WARPS, TOTAL_PER_THREAD * 4 // dtype.itemsize)
    plan.launch(measure_total, 1, measured, partials, done, warps=TOTAL_WARPS, BLOCK=min(block, 1 << 14))
    return measured


@kernel
def step_begin(
    pid: Scalar,
    norm: Pointer,
    skipped: Pointer,
    overflow: Pointer,
    factor: Pointer,
    steps: Pointer,
    count: Scalar,
    measured: Pointer,
    scale: Pointer,
    found_inf: Pointer,
    max_norm: Scalar,
    CHECK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Decide whether to skip and what to multiply the gradients by, and advance the step counts in a table."""
    skip = tl.full((), 0, tl.int1)
    multiplier = tl.full((), 1, factor.dtype.element_ty)
    if scale is not None:
        multiplier = divide(multiplier, tl.load(scale).to(multiplier.dtype))
    if found_inf is not None:
        skip |= tl.load(found_inf) != 0
    if measured is not None:
        length = square_root(tl.load(measured))
        tl.store(norm, length)
        if CHECK:
            skip |= tl.load(measured + 1) != 0
        if max_norm is not None:
            multiplier *= smaller(divide(max_norm, length + CLIP_EPS), tl.full((), 1, length.dtype))
    tl.store(skipped, skip)
    tl.store(overflow, skip.to(tl.float32))
    tl.store(factor, multiplier)
    if steps is not None:
        index = program_id(pid) * BLOCK + tl.arange(0, BLOCK)
        step = tl.load(steps + index, index < count).to(tl.pointer_type(tl.float32))
        tl.store(step, tl.load(step, index < count) + 1, (index < count) & ~skip)


@triton.jit
def _advance(step: Tile) -> Tile:
    return step + 1


class Begun(NamedTuple):
    norm: Tensor
    skipped: Tensor
    overflow: Tensor  # `skipped` in fp32.
    factor: Tensor


def _begin(
    plan: Builder,
    steps: Sequence[Tensor],
    measured: Tensor | None,
    scale: Tensor | None,
    found_inf: Tensor | None,
    check: bool,
    max_norm: Number | None,
) -> Begun:
    require(all(map(is_single, [*steps, *filter(None, (scale, found_inf))])))
    require(measured is None or (measured.shape == (2,) and measured.is_contiguous()))
    dtype, block = measured.dtype if measured else torch.float32, plan.device.block(4, 1)
    norm = plan.empty(() if measured else (0,), dtype)
    begun = Begun(norm, plan.empty((), torch.bool), plan.empty((), torch.float32), plan.empty((), dtype))
    table = plan.table(arguments=map(pointer, steps)) if steps and plan.device.pointer_tables else None
    arguments = *begun, table, len(steps), measured, scale, found_inf, max_norm and number(max_norm, dtype)
    plan.launch(step_begin, ceil_div(len(steps), block) if table else 1, *arguments, CHECK=check, BLOCK=block)
    if steps and not table:
        counts = list(steps)
        multi_tensor.apply(plan, typed(_advance, 1, torch.float32), [counts], [counts], skip=begun.skipped)
    return begun


@triton.jit
def clip(grad: Tile, factor: Scalar) -> Tile:
    return grad * factor


@custom_op("optim_clip_(Tensor(a!)[] grads, Tensor measured, float max_norm) -> Tensor", step_fallback.clip)
def plan_clip(plan: Builder, grads: list[Tensor], measured: Tensor, max_norm: Number) -> Tensor:
    begun = _begin(plan, [], measured, None, None, False, max_norm)
    for group in multi_tensor.group_by_dtype(grads):
        members = [grads[index] for index in group]
        functor = typed(clip, 2, opmath(members[0].dtype))
        multi_tensor.apply(plan, functor, [members], [members, begun.factor], skip=begun.factor)  # A factor of 1 skips.
    plan.bump(grads)
    return begun.norm


@triton.jit
def _noise(position: Tile, step: Scalar) -> Tile:
    """32 well-mixed bits that depend on position and step count alone, so that replicas and resumed runs agree."""
    bits = position.to(tl.uint32) * 0x9E3779B1 + step.to(tl.uint32) * 0x7FEB352D
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _round_at_random(x: Tile, noise: Tile) -> Tile:
    """To one of the two nearest bf16 values, the nearer one more often, so that small updates are kept on average."""
    single = x.to(tl.float32)
    bits = (single.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16 << 16
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), single)


@triton.jit
def step_adam(
    position: Tile,
    param: Tile,
    weight: Tile,
    grad: Tile,
    mean: Tile,
    square: Tile,
    peak: Tile,
    step: Scalar,
    factor: Scalar,
    lr: Scalar,
    rate1: Scalar,
    rate2: Scalar,
    decay: Scalar,
    eps: Scalar,
    MASTER: tl.constexpr,
    DECAY: tl.constexpr,
    AMSGRAD: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> Tuple:
    if MASTER:
        weight = current_weight(weight, param)
    corrections = bias_correction(rate1, step), bias_correction(rate2, step)
    grad *= factor * (1 - 2 * MAXIMIZE)
    weight, mean, square, peak = adam_update(
        weight, grad, mean, square, peak, corrections, lr, rate1, rate2, decay, eps, DECAY, AMSGRAD
    )
    if STOCHASTIC:
        noise = _noise(position, step)
        mean = _round_at_random(mean, noise)
        square, peak = _round_at_random(square, noise >> 16), _round_at_random(peak, noise >> 16)
    return weight, weight, mean, square, peak


@triton.jit
def step_sgd(
    position: Tile,
    param: Tile,
    weight: Tile,
    grad: Tile,
    velocity: Tile,
    step: Scalar,
    factor: Scalar,
    lr: Scalar,
    momentum: Scalar,
    intake: Scalar,
    decay: Scalar,
    MASTER: tl.constexpr,
    DECAYS: tl.constexpr,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> Tuple:
    if MASTER:
        weight = current_weight(weight, param)
    grad *= factor * (1 - 2 * MAXIMIZE)
    if DECAYS:
        grad += decay * weight
    if MOMENTUM:
        grad, velocity = sgd_direction(grad, velocity, step == 1, momentum, intake, NESTEROV)
        if STOCHASTIC:
            velocity = _round_at_random(velocity, _noise(position, step))
    weight -= lr * grad
    return weight, weight, velocity


def _update(
    plan: Builder,
    formula: Any,
    lists: Sequence[list[Tensor]],
    steps: list[Tensor],
    begun: Begun,
    scalars: list[Any],
    *options: Any,
) -> tuple[Tensor, ...]:
    """`lists` are the parameters, gradients, master weights and moments, each of one dtype or empty."""
    params, grads, masters, *moments = lists
    used = list(filter(None, lists))
    multi_tensor.check_lists(*used, steps)
    require(len(multi_tensor.group_by_dtype(*used)) == 1 and all(tensors[0].dtype in FLOATS for tensors in used))
    weights = (params, masters) if masters else (0.0, params)
    inputs = [multi_tensor.POSITION, *weights, grads, *(tensors or 0.0 for tensors in moments)]
    inputs += [multi_tensor.Each(steps), begun.factor, *scalars]
    position = torch.int64 if torch.int64 in plan.device.dtypes else torch.int32  # Only its low 32 bits are used.
    dtype = opmath(params[0].dtype)
    types = (position, params[0].dtype if masters else dtype) + (dtype,) * (len(inputs) - 2)
    outputs = [params, masters or None, *(tensors or None for tensors in moments)]
    functor = Functor(formula, types, types, (bool(masters), *options))
    multi_tensor.apply(plan, functor, outputs, inputs, skip=begun.skipped)
    plan.bump(params)
    return begun[:3]


_LISTS = "Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] masters, Tensor(c!)[] steps"
_BEGIN = "Tensor? measured, Tensor? scale, Tensor? found_inf, bool check, float? max_norm, Tensor? lr_tensor, float lr"


@custom_op(
    f"optim_adam_({_LISTS}, Tensor(d!)[] means, Tensor(e!)[] squares, Tensor(f!)[] peaks, {_BEGIN}, float beta1, "
    "float beta2, float decay, float eps, bool decoupled, bool maximize, bool stochastic) -> (Tensor, Tensor, Tensor)",
    step_fallback.adam,
)
def plan_adam(plan: Builder, *arguments: Any) -> tuple[Tensor, ...]:
    params, grads, masters, steps, means, squares, peaks, *begin = arguments[:12]
    lr_tensor, lr, beta1, beta2, decay, eps, decoupled, maximize, stochastic = arguments[12:]
    rates = [number(beta, opmath(params[0].dtype), complement=True) for beta in (beta1, beta2)]
    decay_kind = None if decay.equals(0) else "decoupled" if decoupled else "l2"
    lists, scalars = [params, grads, masters, means, squares, peaks], [lr_tensor or lr, *rates, decay, eps]
    begun = _begin(plan, steps, *begin)
    return _update(plan, step_adam, lists, steps, begun, scalars, decay_kind, bool(peaks), maximize, stochastic)


@custom_op(
    f"optim_sgd_({_LISTS}, Tensor(d!)[] velocities, {_BEGIN}, float momentum, float dampening, float decay, "
    "bool nesterov, bool maximize, bool stochastic) -> (Tensor, Tensor, Tensor)",
    step_fallback.sgd,
)
def plan_sgd(plan: Builder, *arguments: Any) -> tuple[Tensor, ...]:
    params, grads, masters, steps, velocities, *begin = arguments[:10]
    lr_tensor, lr, momentum, dampening, decay, *options = arguments[10:]
    scalars = [lr_tensor or lr, momentum, number(dampening, opmath(params[0].dtype), complement=True), decay]
    begun, lists = _begin(plan, steps, *begin), [params, grads, masters, velocities]
    return _update(plan, step_sgd, lists, steps, begun, scalars, not decay.equals(0), bool(velocities), *options)
