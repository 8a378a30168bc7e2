"""The multi-tensor kernels of Apex and TransformerEngine, with their flags. Arithmetic is fp32.

`tritops.compat` gives them their public names.
"""

from __future__ import annotations

import itertools
from typing import NoReturn

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor, pointwise
from tritops.engines.elementwise.multi_tensor import Epilogue
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import Mask, Pointer, Scalar, Tile, is_finite
from tritops.engines.reduction import list_norms
from tritops.ops.optim import adam, sgd
from tritops.ops.optim.amp import flag_non_finite, is_single, unscale
from tritops.ops.optim.update import Update
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, pointer
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import custom_op

DTYPES = HALVES | {torch.float32}


class ListError(ValueError, RuntimeError):
    """Lists that a multi-tensor op cannot take. Code written for Apex or TransformerEngine catches RuntimeError."""


def _refuse(flag: torch.Tensor, *arguments: object) -> NoReturn:
    """PyTorch has no such kernels to hand back to, so say why ours did not take the call."""
    lists = [value for value in arguments if isinstance(value, list) and value]
    tensors = [flag, *(tensor for tensors in lists for tensor in tensors)]
    tensors += [value for value in arguments if isinstance(value, torch.Tensor)]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise ListError(f"the tensors and noop_flag must be on one device, not on {sorted(devices)}")
    if flag.dtype is not torch.int32 or flag.numel() != 1:
        raise ListError(f"noop_flag must be one int32, not {flag.numel()} of {flag.dtype}")
    if unsupported := {str(x.dtype) for tensors in lists for x in tensors if x.dtype not in DTYPES | {torch.int16}}:
        raise ListError(f"the lists must hold float32, float16 or bfloat16, not {sorted(unsupported)}")
    raise RuntimeError(
        f"tritops cannot run this multi-tensor op on {flag.device}: either the device has no backend, or a list has "
        "the wrong dtype for its place, or the tensors are not plain and dense, or they overlap"
    )


def _groups(flag: Tensor, *lists: list[Tensor], integers: list[Tensor] | None = None) -> list[list[list[Tensor]]]:
    """Check the lists, and split them into groups within which each has one dtype. An empty list stays empty.

    A member's tensors need only agree in size, not in shape, if they are contiguous. All but `integers` hold floats.
    """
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
    plan: Builder,
    flag: Tensor,
    sources: list[Tensor],
    targets: list[Tensor],
    factor_tensor: Tensor | None,
    factor: Number,
) -> None:
    require(flag.alias_group is None)
    require(factor_tensor is None or (factor_tensor.numel == 1 and factor_tensor.alias_group is None))
    functor, epilogue = typed(unscale, 2, torch.float32), Epilogue(flag_non_finite, (flag,))
    for inputs, outputs in _groups(flag, sources, targets):
        for source, target in zip(inputs, outputs):
            in_place = source.alias_group is not None and source.alias_group == target.alias_group
            require(not in_place or source.strides == target.strides)
        multi_tensor.apply(plan, functor, [outputs], [inputs, factor_tensor or factor], epilogue)


@triton.jit
def _store_partial_and_flag(terms: Tile, mask: Mask, chunk: Scalar, partials: Pointer, flag: Pointer) -> None:
    sum_of_squares = list_norms.reduce_terms(terms, mask, "2")
    tl.store(partials + chunk, sum_of_squares)
    tl.store(flag, 1, ~is_finite(sum_of_squares))


@custom_op("apex_l2norm(Tensor(a!) flag, Tensor[] tensors, Tensor? factor, bool each) -> (Tensor, Tensor)", _refuse)
def plan_l2norm(
    plan: Builder, flag: Tensor, tensors: list[Tensor], factor: Tensor | None, per_tensor: bool
) -> tuple[Tensor, Tensor]:
    require(_groups(flag, tensors) and (factor is None or factor.numel == 1))
    first = multi_tensor.first_chunks(plan, tensors)
    partials, done = plan.empty((first[-1],), torch.float32), 0
    functor = typed(list_norms.norm_term, 2, torch.float32, "2")
    # Only neighbours of one dtype share a launch, which keeps the partials in the list's order.
    for _, neighbours in itertools.groupby(tensors, lambda tensor: tensor.dtype):
        members = list(neighbours)
        epilogue = Epilogue(_store_partial_and_flag, (pointer(partials.narrow(0, first[done], 1), 1), flag))
        multi_tensor.apply(plan, functor, [], [members, factor or 1.0], epilogue)
        done += len(members)
    total, norms = plan.empty((1,), torch.float32), plan.empty((len(tensors) * per_tensor,), torch.float32)
    list_norms.finish(plan, total, partials, [0, first[-1]], "2")
    list_norms.finish(plan, norms, partials, first, "2")
    return total, norms


@custom_op(
    "apex_adam_(Tensor flag, Tensor(a!)[] grads, Tensor(b!)[] params, Tensor(c!)[] means, Tensor(d!)[] squares, "
    "Tensor(e!)[] masters, Tensor(f!)[] remainders, Tensor? lr_tensor, Tensor? step_tensor, Tensor? factor, float lr, "
    "float step, float beta1, float beta2, float eps, float decay, bool decoupled, bool corrected, "
    "bool follow=False) -> ()",
    _refuse,
)
def plan_adam(
    plan: Builder,
    flag: Tensor,
    grads: list[Tensor],
    params: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    masters: list[Tensor],
    remainders: list[Tensor],
    lr_tensor: Tensor | None,
    step_tensor: Tensor | None,
    factor: Tensor | None,
    lr: Number,
    step: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
    decoupled: bool,
    bias_correction: bool,
    follow: bool,
) -> None:
    """With a `factor` it is the capturable form, which writes the unscaled gradients back and obeys the flag.

    With `follow`, masters take up what has been written to the parameters. Otherwise the parameters are not read.
    """
    require(all(x is None or x.numel == 1 for x in (lr_tensor, step_tensor, factor)))
    groups = _groups(flag, grads, params, exp_avgs, exp_avg_sqs, masters, remainders, integers=remainders)
    for grads, params, exp_avgs, exp_avg_sqs, masters, remainders in groups:
        require(not remainders or (params[0].dtype, remainders[0].dtype) == (torch.bfloat16, torch.int16))
        update = Update(
            params=params,
            grads=grads,
            lr=lr_tensor or lr,
            weight_decay=weight_decay,
            masters=masters,
            follow=follow,
            step=step_tensor or step,
            grad_factor=factor or 1.0,
            write_grads=factor is not None,
            skip=flag if factor else None,
        )
        settings = (beta1, beta2), eps, decoupled
        adam.apply(
            plan, update, exp_avgs, exp_avg_sqs, *settings, remainders=remainders, bias_correction=bias_correction
        )


@custom_op(
    "apex_sgd_(Tensor flag, Tensor[] grads, Tensor(a!)[] params, Tensor(b!)[] velocities, Tensor(c!)[] copies, "
    "float decay, float momentum, float dampening, float lr, bool nesterov, bool is_first, bool decay_after, "
    "float factor) -> ()",
    _refuse,
)
def plan_sgd(
    plan: Builder,
    flag: Tensor,
    grads: list[Tensor],
    params: list[Tensor],
    velocities: list[Tensor],
    copies: list[Tensor],
    weight_decay: Number,
    momentum: Number,
    dampening: Number,
    lr: Number,
    nesterov: bool,
    is_first: bool,
    decay_after: bool,
    factor: Number,
) -> None:
    groups, skip = _groups(flag, grads, params, velocities, copies), plan.empty(flag.shape, torch.bool)
    pointwise.copy(plan, skip, flag)  # Any value but zero skips this op, whereas the engine skips only for 1.
    settings = momentum, dampening, nesterov, not momentum.equals(0), float(is_first), decay_after
    for grads, params, velocities, copies in groups:
        update = Update(params=params, grads=grads, lr=lr, weight_decay=weight_decay, grad_factor=factor, skip=skip)
        sgd.apply(plan, update, velocities, *settings, copies)
