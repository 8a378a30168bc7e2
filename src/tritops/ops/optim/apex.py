"""The multi-tensor kernels of Apex and TransformerEngine, with their flags. Arithmetic is fp32.

`tritops.compat` gives them their public names.
"""

from __future__ import annotations

import itertools
from typing import Any, NoReturn

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor, pointwise
from tritops.engines.elementwise.pointwise import Functor, typed
from tritops.engines.language import Mask, Scalar, Tile, Tuple, is_finite
from tritops.ops.optim import list_norms
from tritops.ops.optim.adam import adam_update, bias_correction, current_weight
from tritops.ops.optim.amp import is_single, raise_flag, unscale
from tritops.ops.optim.sgd import sgd_direction
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number, pointer
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import custom_op

DTYPES = HALVES | {torch.float32}


class ListError(ValueError, RuntimeError):
    """Lists that a multi-tensor op cannot take. Code written for Apex or TransformerEngine catches RuntimeError."""


def _refuse(flag: torch.Tensor, *arguments: Any) -> NoReturn:
    """PyTorch has no such kernels to hand back to, so say why ours did not take the call."""
    lists = [value for value in arguments if isinstance(value, list) and value]
    tensors = [flag, *(tensor for tensors in lists for tensor in tensors)]
    tensors += [value for value in arguments if isinstance(value, torch.Tensor)]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise ListError(f"the tensors and noop_flag must be on one device, not on {sorted(devices)}")
    if flag.dtype is not torch.int32 or flag.numel() != 1:
        raise ListError(f"noop_flag must be one int32, not {flag.numel()} of {flag.dtype}")
    if odd := {str(x.dtype) for tensors in lists for x in tensors if x.dtype not in DTYPES | {torch.int16}}:
        raise ListError(f"the lists must hold float32, float16 or bfloat16, not {sorted(odd)}")
    raise RuntimeError(
        f"tritops cannot run this multi-tensor op on {flag.device}: either the device has no backend, or a list has "
        "the wrong dtype for its place, or the tensors are not plain and dense, or they overlap"
    )


def _groups(flag: Tensor, *lists: list[Tensor], integers: list[Tensor] | None = None) -> list[list[list[Tensor]]]:
    """The lists, split so that each has one dtype. Contiguous members need only agree in size, not in shape."""
    used = list(filter(None, lists))
    multi_tensor.check_lists(*used)
    require(is_single(flag, torch.int32) and all(x.dtype in DTYPES for xs in used if xs is not integers for x in xs))
    members = [
        [x.view((x.numel,)) for x in member] if all(x.is_contiguous() for x in member) else member
        for member in zip(*used)
    ]
    split = []
    for group in multi_tensor.group_by_dtype(*used):
        columns = iter(zip(*[members[index] for index in group]))
        split.append([list(next(columns)) if tensors else [] for tensors in lists])
    return split


@custom_op(
    "apex_scale_(Tensor(a!) flag, Tensor[] sources, Tensor(b!)[] targets, Tensor? factor_tensor, float factor) -> ()",
    _refuse,
    checks_aliases=True,
)
def plan_scale(
    plan: Builder, flag: Tensor, sources: list[Tensor], targets: list[Tensor], tensor: Tensor | None, factor: Number
) -> None:
    require(flag.alias_group is None and (tensor is None or (tensor.numel == 1 and tensor.alias_group is None)))
    for source, target in _groups(flag, sources, targets):
        require(
            all(
                a.alias_group is None or a.alias_group != b.alias_group or a.strides == b.strides
                for a, b in zip(source, target)
            )
        )
        sink = multi_tensor.Sink(raise_flag, (flag,))
        multi_tensor.apply(plan, typed(unscale, 2, torch.float32), [target], [source, tensor or factor], sink)


@triton.jit
def _keep_and_flag(targets: Tuple, terms: Tile, mask: Mask, chunk: Scalar) -> None:
    energy = list_norms.fold(terms, mask, "2")
    tl.store(targets[0] + chunk, energy)
    tl.store(targets[1], 1, ~is_finite(energy))


@custom_op("apex_l2norm(Tensor(a!) flag, Tensor[] tensors, Tensor? factor, bool each) -> (Tensor, Tensor)", _refuse)
def plan_l2norm(
    plan: Builder, flag: Tensor, tensors: list[Tensor], factor: Tensor | None, each: bool
) -> tuple[Tensor, Tensor]:
    require(_groups(flag, tensors) and (factor is None or factor.numel == 1))
    first = multi_tensor.first_chunks(plan, tensors)
    partials, done = plan.empty((first[-1],), torch.float32), 0
    for _, run in itertools.groupby(
        tensors, lambda tensor: tensor.dtype
    ):  # Runs keep the partials in the list's order.
        members = list(run)
        sink = multi_tensor.Sink(_keep_and_flag, (pointer(partials.narrow(0, first[done], 1), 1), flag))
        multi_tensor.apply(plan, typed(list_norms.norm_term, 2, torch.float32, "2"), [], [members, factor or 1.0], sink)
        done += len(members)
    total, norms = plan.empty((1,), torch.float32), plan.empty((len(tensors) * each,), torch.float32)
    list_norms.fold_members(plan, total, partials, [0, first[-1]], "2")
    list_norms.fold_members(plan, norms, partials, first, "2")
    return total, norms


@triton.jit
def apex_adam(
    remainder: Tile,
    stored: Tile,
    weight: Tile,
    grad: Tile,
    mean: Tile,
    square: Tile,
    step: Scalar,
    factor: Scalar,
    lr: Scalar,
    rate1: Scalar,
    rate2: Scalar,
    decay: Scalar,
    eps: Scalar,
    DECAY: tl.constexpr,
    CORRECTED: tl.constexpr,
    SPLIT: tl.constexpr,
    FOLLOW: tl.constexpr,
) -> Tuple:
    """With SPLIT, the fp32 weight is a bf16 parameter, rounded to nearest, plus a signed remainder in its low bits."""
    if SPLIT:
        joined = (weight.to(tl.int32, bitcast=True) + remainder).to(tl.float32, bitcast=True)
        weight = tl.where(joined == joined, joined, weight)  # A zero written over a negative remainder would give NaN.
    if FOLLOW:
        weight = current_weight(weight, stored)
    corrections = tl.full((), 1, tl.float32), tl.full((), 1, tl.float32)
    if CORRECTED:
        corrections = bias_correction(rate1, step), bias_correction(rate2, step)
    grad *= factor
    weight, mean, square, _ = adam_update(
        weight, grad, mean, square, square, corrections, lr, rate1, rate2, decay, eps, DECAY, False
    )
    param = weight
    if SPLIT:
        bits = weight.to(tl.int32, bitcast=True)
        remainder = bits << 16 >> 16
        param = tl.where(weight == weight, (bits - remainder).to(tl.float32, bitcast=True), weight)
    return param, weight, remainder, mean, square, grad


@custom_op(
    "apex_adam_(Tensor flag, Tensor(a!)[] grads, Tensor(b!)[] params, Tensor(c!)[] means, Tensor(d!)[] squares, "
    "Tensor(e!)[] masters, Tensor(f!)[] remainders, Tensor? lr_tensor, Tensor? step_tensor, Tensor? factor, float lr, "
    "float step, float beta1, float beta2, float eps, float decay, bool decoupled, bool corrected, "
    "bool follow=False) -> ()",
    _refuse,
)
def plan_adam(plan: Builder, flag: Tensor, *arguments: Any) -> None:
    """With a `factor` it is the capturable form, which writes the unscaled gradients back and obeys the flag.

    With `follow`, masters take up what has been written to the parameters. Otherwise those are outputs alone.
    """
    lists, (lr_tensor, step_tensor, factor) = arguments[:6], arguments[6:9]
    lr, step, beta1, beta2, eps, decay, decoupled, corrected, follow = arguments[9:]
    require(all(x is None or x.numel == 1 for x in (lr_tensor, step_tensor, factor)))
    rates = [number(beta, torch.float32, complement=True) for beta in (beta1, beta2)]
    scalars = [step_tensor or step, factor or 1.0, lr_tensor or lr, *rates, decay, eps]
    for grads, params, means, squares, masters, remainders in _groups(flag, *lists, integers=lists[5]):
        require(not remainders or (params[0].dtype, remainders[0].dtype) == (torch.bfloat16, torch.int16))
        follows, decay_kind = bool(follow and masters), None if decay.equals(0) else "decoupled" if decoupled else "l2"
        types = (torch.int32, params[0].dtype if follows else torch.float32) + (torch.float32,) * 11
        multi_tensor.apply(
            plan,
            Functor(apex_adam, types, types, (decay_kind, corrected, bool(remainders), follows)),
            [params, masters or None, remainders or None, means, squares, grads if factor else None],
            [remainders or 0, params if follows else 0.0, masters or params, grads, means, squares, *scalars],
            skip=flag if factor else None,
        )


@triton.jit
def apex_sgd(
    param: Tile,
    grad: Tile,
    velocity: Tile,
    factor: Scalar,
    lr: Scalar,
    momentum: Scalar,
    intake: Scalar,
    decay: Scalar,
    is_first: Scalar,
    DECAY: tl.constexpr,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
) -> Tuple:
    grad *= factor
    if DECAY == "before":
        grad += decay * param
    if MOMENTUM:
        grad, velocity = sgd_direction(grad, velocity, is_first != 0, momentum, intake, NESTEROV)
    if DECAY == "after":
        grad += decay * param
    param -= lr * grad
    return param, param, velocity


@custom_op(
    "apex_sgd_(Tensor flag, Tensor[] grads, Tensor(a!)[] params, Tensor(b!)[] velocities, Tensor(c!)[] copies, "
    "float decay, float momentum, float dampening, float lr, bool nesterov, bool is_first, bool decay_after, "
    "float factor) -> ()",
    _refuse,
)
def plan_sgd(plan: Builder, flag: Tensor, *arguments: Any) -> None:
    decay, momentum, dampening, lr, nesterov, is_first, decay_after, factor = arguments[4:]
    groups, skip = _groups(flag, *arguments[:4]), plan.empty(flag.shape, torch.bool)
    pointwise.copy(plan, skip, flag)  # Any value but zero skips this op, where the engine skips for 1 alone.
    options = None if decay.equals(0) else "after" if decay_after else "before", not momentum.equals(0), nesterov
    scalars = [factor, lr, momentum, number(dampening, torch.float32, complement=True), decay, float(is_first)]
    for grads, params, velocities, copies in groups:
        outputs = [params, copies or None, velocities if options[1] else None]
        functor = typed(apex_sgd, 9, torch.float32, *options)
        multi_tensor.apply(plan, functor, outputs, [params, grads, velocities, *scalars], skip=skip)
