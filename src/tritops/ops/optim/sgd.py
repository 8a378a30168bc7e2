"""SGD with momentum: the one formula, and the op that `torch.optim` calls with `fused=True`."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritops.engines.language import Scalar, Tile, Tuple, divide
from tritops.ops.optim.update import Update, aten_update, current_weight, random_bits, round_stochastically
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def sgd(
    position: Tile,
    param: Tile,
    weight: Tile,
    grad: Tile,
    velocity: Tile,
    step: Scalar,
    grad_scale: Scalar,
    grad_factor: Scalar,
    lr: Scalar,
    momentum: Scalar,
    undamped: Scalar,
    weight_decay: Scalar,
    is_first: Scalar,
    FOLLOW: tl.constexpr,
    SCALED: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    DECAY: tl.constexpr,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
) -> Tuple:
    """`weight` is the master if there is one, and otherwise the parameter. `undamped` is 1 - dampening."""
    if FOLLOW:
        weight = current_weight(weight, param)
    if SCALED:
        grad = divide(grad, grad_scale)
    unscaled = grad * grad_factor
    grad *= grad_factor * (1 - 2 * MAXIMIZE)

    if DECAY == "before momentum":
        grad += weight_decay * weight
    if MOMENTUM:
        # An op has either a step count or a flag. The one that it lacks is 1, and passes its test.
        velocity = tl.where((step == 1) & (is_first != 0), grad, momentum * velocity + undamped * grad)
        if NESTEROV:
            grad += momentum * velocity
        else:
            grad = velocity
        if STOCHASTIC:
            velocity = round_stochastically(velocity, random_bits(position, step))
    if DECAY == "after momentum":
        grad += weight_decay * weight
    weight -= lr * grad
    return weight, weight, weight, velocity, unscaled  # The weight goes to the parameter, its master and its copy.


def apply(
    plan: Builder,
    update: Update,
    velocities: list[Tensor],
    momentum: Number,
    dampening: Number,
    nesterov: bool,
    has_momentum: bool,
    is_first: float | None = None,
    decay_after: bool = False,
    copies: list[Tensor] | None = None,
) -> None:
    """One step. The `velocities` are PyTorch's momentum buffers, and `copies` get the new parameters too."""
    undamped = number(dampening, opmath(update.params[0].dtype), complement=True)
    decay = None if update.weight_decay.equals(0) else "after momentum" if decay_after else "before momentum"
    update.launch(
        plan,
        sgd,
        state=[velocities or 0.0],
        new_state=[copies or None, velocities if has_momentum else None],
        scalars=[momentum, undamped, update.weight_decay, is_first],
        options=[decay, has_momentum, nesterov],
    )


@op("_fused_sgd_", "_fused_sgd_.tensor_lr", host_scalars=True)
def plan_fused(
    plan: Builder,
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    weight_decay: Number,
    momentum: Number,
    lr: Tensor | Number,
    dampening: Number,
    nesterov: bool,
    maximize: bool,
    is_first: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    has_momentum = bool(velocities)
    update = aten_update(
        [params, grads] + [velocities] * has_momentum, lr, weight_decay, maximize, grad_scale, found_inf
    )
    require(momentum.within(0, math.inf) and momentum.equals(0) != has_momentum and (has_momentum or not is_first))
    apply(plan, update, velocities, momentum, dampening, nesterov, has_momentum, float(is_first))
