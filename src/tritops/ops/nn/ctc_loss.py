"""The CTC loss, with lengths that are known on the host. PyTorch's forms for tensors of lengths call these."""

from __future__ import annotations

import functools
import itertools

import torch

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing.gather import INDEX_DTYPES
from tritops.engines.reduction import ctc
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.sizes import greatest, least
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


def _batch(plan: Builder, x: Tensor, labels: Tensor, steps: list[int], lengths: list[int], blank: int) -> ctc.Batch:
    """The labels are a row for each sequence, or all sequences' joined. Only extremes are compared, for fewer plans."""
    require(x.dtype in (torch.float32, torch.float64) and labels.dtype in INDEX_DTYPES, "unsupported dtype")
    require(x.ndim == 3 and labels.ndim in (1, 2) and len(steps) == len(lengths) == x.shape[1])
    require(x.numel and labels.numel and functools.reduce(least, steps) > 0, "empty")
    require(0 <= blank < x.shape[2] and max(x.shape) < INT32_LIMIT)
    require(functools.reduce(greatest, steps) <= x.shape[0] and functools.reduce(least, lengths) >= 0)
    longest = functools.reduce(greatest, lengths)
    if labels.ndim == 1:
        *starts, total = 0, *itertools.accumulate(lengths)
        require(total == labels.numel)
    else:
        starts = [row * labels.shape[1] for row in range(len(lengths))]
        require(labels.shape[0] == len(lengths) and longest <= labels.shape[1])
    x, labels = pointwise.contiguous(plan, x), pointwise.contiguous(plan, labels)
    return ctc.batch_of(plan, x, labels, list(zip(steps, lengths, starts)), 2 * longest + 1, blank)


@op("_ctc_loss")
def ctc_loss(
    plan: Builder, x: Tensor, labels: Tensor, steps: list[int], lengths: list[int], blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    batch = _batch(plan, x, labels, steps, lengths, blank)
    losses, alphas = plan.output((batch.size,), x.dtype), plan.output((batch.size, batch.steps, batch.states), x.dtype)
    ctc.forward(plan, losses, alphas, batch)
    return losses, alphas


@op("_ctc_loss_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    labels: Tensor,
    steps: list[int],
    lengths: list[int],
    losses: Tensor,
    alphas: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    require(not plan.flags.deterministic, "no deterministic kernel")
    batch = _batch(plan, x, labels, steps, lengths, blank)
    require(grad.shape == losses.shape == (batch.size,) and alphas.shape == (batch.size, batch.steps, batch.states))
    require(grad.dtype is losses.dtype is alphas.dtype is x.dtype)
    result = plan.output(x.shape, x.dtype)
    grad, losses, alphas = (pointwise.contiguous(plan, each) for each in (grad, losses, alphas))
    ctc.backward(plan, result, grad, losses, alphas, batch, zero_infinity)
    return result
