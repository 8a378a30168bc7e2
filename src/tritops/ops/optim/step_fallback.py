"""The ops of step.py in PyTorch's own, for devices that have no backend. These too never wait for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tritops.runtime.dtypes import opmath

CLIP_EPS = 1e-6  # As in `torch.nn.utils.clip_grad_norm_`.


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


def _begin(
    like: Tensor,
    measured: Tensor | None,
    scale: Tensor | None,
    found_inf: Tensor | None,
    check: bool,
    max_norm: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    one = like.new_ones((), dtype=torch.float32)
    norm, skipped = one.new_empty(0), one == 0 if found_inf is None else found_inf.reshape(()) != 0
    factor = one if scale is None else 1 / scale.reshape(())
    if measured is not None:
        norm, skipped = measured[0].sqrt(), skipped | ((measured[1] != 0) & check)
        if max_norm is not None:
            factor = factor * (max_norm / (norm + CLIP_EPS)).clamp(max=1)
    return norm, skipped, factor


def clip(grads: Sequence[Tensor], measured: Tensor, max_norm: float) -> Tensor:
    norm, _, factor = _begin(measured, measured, None, None, False, max_norm)
    for grad in grads:
        grad.mul_(factor)
    return norm


def _round_at_random(x: Tensor, step: Tensor, shift: int) -> Tensor:
    low = (1 << 32) - 1
    bits = (torch.arange(x.numel(), device=x.device) * 0x9E3779B1 + step.long() * 0x7FEB352D) & low
    bits = ((bits ^ bits >> 16) * 0x85EBCA6B) & low
    bits = ((bits ^ bits >> 13) * 0xC2B2AE35) & low
    noise = ((bits ^ bits >> 16) >> shift & 0xFFFF).int().view(x.shape)
    return torch.where(x.isnan(), x, ((x.float().view(torch.int32) + noise) >> 16 << 16).view(torch.float32))


def _check_state(param: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.shape != param.shape:
            raise ValueError(f"a parameter of shape {tuple(param.shape)} has a gradient or state of another shape")
        if other.device != param.device:
            raise ValueError(f"a parameter is on {param.device} and its state on {other.device}: move the state back")


def _update(
    rule: Callable[..., Sequence[Tensor]], lists: Sequence[Sequence[Tensor]], begin: Sequence[Any], stochastic: bool
) -> tuple[Tensor, ...]:
    """`rule(lr, step, weight, grad, *moments)` gives the new weight and moments."""
    params, grads, masters, steps, *moments = lists
    check_dense(grads)
    moments = [tensors for tensors in moments if tensors]
    for member in zip(params, grads, masters or params, *moments, strict=True):
        _check_state(*member)
    norm, skipped, factor = _begin(params[0], *begin[:5])
    lr_tensor, lr = begin[5:]
    for param, grad, master, step, *state in zip(params, grads, masters or params, steps, *moments):
        device, dtype = param.device, opmath(param.dtype)
        step.add_(~skipped.to(step.device))
        weight, count, skip = param.to(dtype), step.to(device), skipped.to(device)
        if masters:  # A parameter that its master no longer rounds to has been written since the last step.
            weight = torch.where(master.to(param.dtype) == param, master, weight)
        rate = lr if lr_tensor is None else lr_tensor.reshape(()).to(device)
        grad = grad.to(dtype) * factor.to(device, dtype)
        weight, *new_state = rule(rate, count, weight, grad, *(x.to(dtype) for x in state))
        if stochastic:
            new_state = [_round_at_random(x, count, 16 * (index > 0)) for index, x in enumerate(new_state)]
        for old, new in zip((master, *state), (weight, *new_state)):
            old.copy_(torch.where(skip, old, new))
        if masters:
            param.copy_(torch.where(skip, param, master))
    torch.autograd.graph.increment_version(params)
    return norm, skipped, skipped.float()


def adam(*arguments: Any) -> tuple[Tensor, ...]:
    beta1, beta2, decay, eps, decoupled, maximize, stochastic = arguments[14:]

    def rule(lr: Any, step: Tensor, weight: Tensor, grad: Tensor, *moments: Tensor) -> list[Tensor]:
        mean, square, *peak = moments
        grad = -grad if maximize else grad
        if decay:
            weight, grad = (weight * (1 - lr * decay), grad) if decoupled else (weight, grad + decay * weight)
        state = [mean.lerp(grad, 1 - beta1), beta2 * square + (1 - beta2) * grad * grad]
        state += [torch.maximum(old, state[1]) for old in peak]
        first, second = (-torch.expm1(step.to(grad.dtype) * math.log(beta or 1e-300)) for beta in (beta1, beta2))
        return [weight - lr / first * state[0] / ((state[-1] / second).sqrt() + eps), *state]

    return _update(rule, arguments[:7], arguments[7:14], stochastic)


def sgd(*arguments: Any) -> tuple[Tensor, ...]:
    momentum, dampening, decay, nesterov, maximize, stochastic = arguments[12:]

    def rule(lr: Any, step: Tensor, weight: Tensor, grad: Tensor, *velocity: Tensor) -> list[Tensor]:
        grad = -grad if maximize else grad
        grad = grad + decay * weight if decay else grad
        state = [torch.where(step == 1, grad, momentum * old + (1 - dampening) * grad) for old in velocity]
        if state:
            grad = grad + momentum * state[0] if nesterov else state[0]
        return [weight - lr * grad, *state]

    return _update(rule, arguments[:5], arguments[5:12], stochastic)
