"""The negative log-likelihood, which `cross_entropy` calls after `log_softmax`."""

from __future__ import annotations

import torch

from tritops.engines.reduction import nll
from tritops.engines.reduction.nll import MEAN, SUM
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> nll.Targets:
    require(x.dtype in FLOATS and target.dtype is torch.int64, "unsupported dtype")
    require(x.numel, "empty")
    require(x.ndim in (1, 2) and target.shape == x.shape[:-1] and reduction in range(3))
    require(weight is None or (weight.shape == x.shape[-1:] and weight.dtype is x.dtype))
    return nll.targets_of(target, x.shape[-1], weight, ignore_index)


@op("nll_loss_forward")
def forward(
    plan: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    targets = _targets(x, target, weight, reduction, ignore_index)
    reduction = reduction or SUM.value * (x.ndim == 1)  # A single row has a total weight even if it is not reduced.
    loss, total_weight = plan.output(() if reduction else target.shape, x.dtype), plan.output((), x.dtype)
    nll.forward(plan, loss, total_weight, x, targets, reduction)
    return loss, total_weight


@op("nll_loss_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    targets = _targets(x, target, weight, reduction, ignore_index)
    require(grad.dtype is total_weight.dtype is x.dtype and total_weight.numel == 1)
    require(grad.shape == (() if reduction else target.shape))
    result = plan.output(x.shape, x.dtype)
    nll.backward(plan, result, grad, total_weight if reduction == MEAN.value else None, targets)
    return result
