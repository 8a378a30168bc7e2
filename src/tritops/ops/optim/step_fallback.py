"""The ops of step.py written in PyTorch ops, for devices that have no backend. They never wait for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.engines.reduction.list_norms import CLIP_EPS
from tritops.runtime.dtypes import opmath


def check_dense(grads: Iterable[Tensor]) -> None:
    if set(map(attrgetter("layout"), grads)) - {torch.strided}:
        raise RuntimeError("tritops.optim does not support sparse gradients; torch.optim.SparseAdam does")


def measure(grads: Sequence[Tensor], scale: Tensor | None) -> Tensor:
    check_dense(grads)
    rows = []
    for grad in grads:
        unscaled = grad.to(opmath(grad.dtype)) / (1 if scale is None else scale.reshape(()).to(grad.device))
        rows.append(torch.stack([unscaled.square().sum(), (~grad.isfinite()).any()]).to(grads[0].device))
    return torch.stack(rows).sum(0)


class Decision(NamedTuple):
    norm: Tensor
    skipped: Tensor
    factor: Tensor


def _decide(
    like: Tensor,
    measured: Tensor | None,
    scale: Tensor | None,
    found_inf: Tensor | None,
    check: bool,
    max_norm: float | None,
) -> Decision:
    one = like.new_ones((), dtype=torch.float32)
    norm, skipped = one.new_empty(0), one == 0 if found_inf is None else found_inf.reshape(()) != 0
    factor = one if scale is None else 1 / scale.reshape(())
    if measured is not None:
        sum_of_squares, non_finite = measured[0], measured[1]
        norm, skipped = sum_of_squares.sqrt(), skipped | ((non_finite != 0) & check)
        if max_norm is not None:
            factor = factor * (max_norm / (norm + CLIP_EPS.value)).clamp(max=1)
    return Decision(norm, skipped, factor)


def clip(grads: Sequence[Tensor], measured: Tensor, max_norm: float) -> Tensor:
    decision = _decide(measured, measured, scale=None, found_inf=None, check=False, max_norm=max_norm)
    for grad in grads:
        grad.mul_(decision.factor)
    return decision.norm


def _round_stochastically(x: Tensor, step: Tensor, shift: int) -> Tensor:
    """As `update.round_stochastically`, with `update.random_bits` shifted right by `shift`."""
    low = (1 << 32) - 1
    bits = (torch.arange(x.numel(), device=x.device) * 0x9E3779B1 + step.long() * 0x7FEB352D) & low
    bits = ((bits ^ bits >> 16) * 0x85EBCA6B) & low
    bits = ((bits ^ bits >> 13) * 0xC2B2AE35) & low
    random = ((bits ^ bits >> 16) >> shift & 0xFFFF).int().view(x.shape)
    return torch.where(x.isnan(), x, ((x.float().view(torch.int32) + random) >> 16 << 16).view(torch.float32))


def _check_state(param: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.shape != param.shape:
            raise ValueError(f"a parameter of shape {tuple(param.shape)} has a gradient or state of another shape")
        if other.device != param.device:
            raise ValueError(f"a parameter is on {param.device} and its state on {other.device}: move the state back")


def _update(
    rule: Callable[..., Sequence[Tensor]], lists: Sequence[Sequence[Tensor]], shared: Sequence[Any], stochastic: bool
) -> tuple[Tensor, ...]:
    """`rule(lr, step, weight, grad, *state)` gives the new weight and state.

    `shared` are the arguments from `measured` to `lr`, which both optimizers' schemas have.
    """
    params, grads, masters, steps, *states = lists
    measured, scale, found_inf, check, max_norm, lr_tensor, lr = shared
    check_dense(grads)
    states = [tensors for tensors in states if tensors]
    for member in zip(params, grads, masters or params, *states, strict=True):
        _check_state(*member)
    norm, skipped, factor = _decide(params[0], measured, scale, found_inf, check, max_norm)
    for param, grad, master, step, *state in zip(params, grads, masters or params, steps, *states):
        device, dtype = param.device, opmath(param.dtype)
        step.add_(~skipped.to(step.device))
        weight, count, skip = param.to(dtype), step.to(device), skipped.to(device)
        if masters:  # A parameter that its master no longer rounds to has been written since the last step.
            weight = torch.where(master.to(param.dtype) == param, master, weight)
        rate = lr if lr_tensor is None else lr_tensor.reshape(()).to(device)
        grad = grad.to(dtype) * factor.to(device, dtype)
        weight, *new_state = rule(rate, count, weight, grad, *(x.to(dtype) for x in state))
        if stochastic:
            new_state = [_round_stochastically(x, count, 16 * (index > 0)) for index, x in enumerate(new_state)]
        for old, new in zip((master, *state), (weight, *new_state)):
            old.copy_(torch.where(skip, old, new))
        if masters:
            param.copy_(torch.where(skip, param, master))
    torch.autograd.graph.increment_version(params)
    return norm, skipped, skipped.float()


def adam(*arguments: Any) -> tuple[Tensor, ...]:
    params, grads, masters, steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, *rest = arguments
    *shared, beta1, beta2, decay, eps, decoupled, maximize, stochastic = rest

    def rule(lr: Tensor | float, step: Tensor, weight: Tensor, grad: Tensor, *state: Tensor) -> list[Tensor]:
        exp_avg, exp_avg_sq, *maxima = state  # There is one maximum for AMSGrad, and otherwise none.
        grad = -grad if maximize else grad
        if decay:
            weight, grad = (weight * (1 - lr * decay), grad) if decoupled else (weight, grad + decay * weight)
        exp_avg, exp_avg_sq = exp_avg.lerp(grad, 1 - beta1), beta2 * exp_avg_sq + (1 - beta2) * grad * grad
        maxima = [torch.maximum(old, exp_avg_sq) for old in maxima]
        correction1, correction2 = (
            -torch.expm1(step.to(grad.dtype) * math.log(beta or 1e-300)) for beta in (beta1, beta2)
        )
        denominator = ((maxima[0] if maxima else exp_avg_sq) / correction2).sqrt() + eps
        return [weight - lr / correction1 * exp_avg / denominator, exp_avg, exp_avg_sq, *maxima]

    return _update(rule, [params, grads, masters, steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs], shared, stochastic)


def sgd(*arguments: Any) -> tuple[Tensor, ...]:
    params, grads, masters, steps, velocities, *rest = arguments
    *shared, momentum, dampening, decay, nesterov, maximize, stochastic = rest

    def rule(lr: Tensor | float, step: Tensor, weight: Tensor, grad: Tensor, *state: Tensor) -> list[Tensor]:
        grad = -grad if maximize else grad
        grad = grad + decay * weight if decay else grad
        if not state:
            return [weight - lr * grad]
        velocity = torch.where(step == 1, grad, momentum * state[0] + (1 - dampening) * grad)
        return [weight - lr * (grad + momentum * velocity if nesterov else velocity), velocity]

    return _update(rule, [params, grads, masters, steps, velocities], shared, stochastic)
