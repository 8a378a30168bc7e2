"""The ops behind `tritops.optim`: one read of the gradients, then one pass that unscales, clips and updates.

`optim_measure` gives two numbers that add up across lists and ranks: the sum of the squares of the unscaled gradients,
and a count that is non-zero if any was not finite. An update takes them, and returns the gradients' norm and whether
it skipped the step, as a bool and in fp32.
"""

from __future__ import annotations

import triton

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import Scalar, Tile
from tritops.engines.reduction import list_norms
from tritops.engines.reduction.list_norms import Decision
from tritops.ops.optim import adam, sgd, step_fallback
from tritops.ops.optim.amp import is_single
from tritops.ops.optim.update import Update
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import custom_op


@custom_op("optim_measure(Tensor[] grads, Tensor? scale) -> Tensor", step_fallback.measure)
def plan_measure(plan: Builder, grads: list[Tensor], scale: Tensor | None) -> Tensor:
    require(grads and all(grad.dtype in FLOATS for grad in grads) and (scale is None or is_single(scale)))
    return list_norms.measure_gradients(plan, grads, scale)


def _check_measured(measured: Tensor | None) -> None:
    require(measured is None or (measured.shape == (2,) and measured.is_contiguous()))


@triton.jit
def clip(grad: Tile, factor: Scalar) -> Tile:
    return grad * factor


@custom_op("optim_clip_(Tensor(a!)[] grads, Tensor measured, float max_norm) -> Tensor", step_fallback.clip)
def plan_clip(plan: Builder, grads: list[Tensor], measured: Tensor, max_norm: Number) -> Tensor:
    _check_measured(measured)
    decision = list_norms.decide(plan, [], measured, scale=None, found_inf=None, check=False, max_norm=max_norm)
    for group in multi_tensor.group_by_dtype(grads):
        members = [grads[index] for index in group]
        functor = typed(clip, 2, opmath(members[0].dtype))
        # A factor of 1 would change nothing, so it also serves as the flag that skips the pass.
        multi_tensor.apply(plan, functor, [members], [members, decision.factor], skip=decision.factor)
    plan.bump(grads)
    return decision.norm


def _begin(
    plan: Builder,
    lists: list[list[Tensor]],
    steps: list[Tensor],
    measured: Tensor | None,
    scale: Tensor | None,
    found_inf: Tensor | None,
    check: bool,
    max_norm: Number | None,
    lr: Tensor | Number,
    weight_decay: Number,
    maximize: bool,
    stochastic: bool,
) -> tuple[Update, Decision]:
    """`lists` are the parameters, gradients, master weights and state, each of one dtype or empty."""
    params, grads, masters, *_ = lists
    require(all(map(is_single, [*steps, *filter(None, (scale, found_inf))])))
    _check_measured(measured)
    decision = list_norms.decide(plan, steps, measured, scale, found_inf, check, max_norm)
    used = list(filter(None, lists))
    multi_tensor.check_lists(*used, steps)
    require(len(multi_tensor.group_by_dtype(*used)) == 1 and all(tensors[0].dtype in FLOATS for tensors in used))
    plan.bump(params)
    update = Update(
        params=params,
        grads=grads,
        lr=lr,
        weight_decay=weight_decay,
        masters=masters,
        step=multi_tensor.ScalarList(steps),
        grad_factor=decision.factor,
        maximize=maximize,
        stochastic=stochastic,
        skip=decision.skipped,
    )
    return update, decision


_LISTS = "Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] masters, Tensor(c!)[] steps"
_BEGIN = "Tensor? measured, Tensor? scale, Tensor? found_inf, bool check, float? max_norm, Tensor? lr_tensor, float lr"


@custom_op(
    f"optim_adam_({_LISTS}, Tensor(d!)[] means, Tensor(e!)[] squares, Tensor(f!)[] peaks, {_BEGIN}, float beta1, "
    "float beta2, float decay, float eps, bool decoupled, bool maximize, bool stochastic) -> (Tensor, Tensor, Tensor)",
    step_fallback.adam,
)
def plan_adam(
    plan: Builder,
    params: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor],
    steps: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    measured: Tensor | None,
    scale: Tensor | None,
    found_inf: Tensor | None,
    check: bool,
    max_norm: Number | None,
    lr_tensor: Tensor | None,
    lr: Number,
    beta1: Number,
    beta2: Number,
    weight_decay: Number,
    eps: Number,
    decoupled: bool,
    maximize: bool,
    stochastic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    lists = [params, grads, masters, exp_avgs, exp_avg_sqs, max_exp_avg_sqs]
    settings = lr_tensor or lr, weight_decay, maximize, stochastic
    update, decision = _begin(plan, lists, steps, measured, scale, found_inf, check, max_norm, *settings)
    adam.apply(plan, update, exp_avgs, exp_avg_sqs, (beta1, beta2), eps, decoupled, max_exp_avg_sqs)
    return decision.norm, decision.skipped, decision.overflow


@custom_op(
    f"optim_sgd_({_LISTS}, Tensor(d!)[] velocities, {_BEGIN}, float momentum, float dampening, float decay, "
    "bool nesterov, bool maximize, bool stochastic) -> (Tensor, Tensor, Tensor)",
    step_fallback.sgd,
)
def plan_sgd(
    plan: Builder,
    params: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor],
    steps: list[Tensor],
    velocities: list[Tensor],
    measured: Tensor | None,
    scale: Tensor | None,
    found_inf: Tensor | None,
    check: bool,
    max_norm: Number | None,
    lr_tensor: Tensor | None,
    lr: Number,
    momentum: Number,
    dampening: Number,
    weight_decay: Number,
    nesterov: bool,
    maximize: bool,
    stochastic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    lists, settings = [params, grads, masters, velocities], (lr_tensor or lr, weight_decay, maximize, stochastic)
    update, decision = _begin(plan, lists, steps, measured, scale, found_inf, check, max_norm, *settings)
    sgd.apply(plan, update, velocities, momentum, dampening, nesterov, has_momentum=bool(velocities))
    return decision.norm, decision.skipped, decision.overflow
