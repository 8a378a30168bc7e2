"""SGD with momentum, as `torch.optim` calls it with `fused=True`."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import Mask, Scalar, Tile, Tuple, divide
from tritops.ops.optim.adam import check_step
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def sgd_direction(
    grad: Tile, velocity: Tile, is_first: Mask, momentum: Scalar, intake: Scalar, NESTEROV: tl.constexpr
) -> Tuple:
    """The direction of a step with momentum, and the new velocity. `intake` is 1 - dampening."""
    velocity = tl.where(is_first, grad, momentum * velocity + intake * grad)
    if NESTEROV:
        direction = grad + momentum * velocity
    else:
        direction = velocity
    return direction, velocity


@triton.jit
def fused_sgd(
    param: Tile,
    grad: Tile,
    velocity: Tile,
    scale: Scalar,
    lr: Scalar,
    momentum: Scalar,
    intake: Scalar,
    decay: Scalar,
    is_first: Scalar,
    DECAYS: tl.constexpr,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    SCALED: tl.constexpr,
) -> Tuple:
    if SCALED:
        grad = divide(grad, scale)
    direction = grad * (1 - 2 * MAXIMIZE)
    if DECAYS:
        direction += decay * param
    if MOMENTUM:
        direction, velocity = sgd_direction(direction, velocity, is_first != 0, momentum, intake, NESTEROV)
    return param - lr * direction, velocity, grad


@op("_fused_sgd_", "_fused_sgd_.tensor_lr", host_scalars=True)
def plan_sgd(
    plan: Builder,
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    decay: Number,
    momentum: Number,
    lr: Tensor | Number,
    dampening: Number,
    nesterov: bool,
    maximize: bool,
    is_first: bool,
    scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    check_step([params, grads] + [velocities] * bool(velocities), lr, scale, found_inf)
    require(momentum.within(0, math.inf) and momentum.equals(0) != bool(velocities) and (velocities or not is_first))
    dtype = opmath(params[0].dtype)
    options = not decay.equals(0), bool(velocities), nesterov, maximize, scale is not None
    scalars = [scale or 1.0, lr, momentum, number(dampening, dtype, complement=True), decay, float(is_first)]
    multi_tensor.apply(
        plan,
        typed(fused_sgd, 9, dtype, *options),
        [params, velocities or None, grads if scale else None],
        [params, grads, velocities or 0.0, *scalars],
        skip=found_inf,
    )
