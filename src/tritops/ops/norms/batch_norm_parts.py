"""Batch norm's other entry points, and the steps between which `SyncBatchNorm` exchanges its statistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import Scalar, Tile, Tuple
from tritops.engines.layout import channels_last, strides_like, suggested_order
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.reduce import Reduction
from tritops.ops.hand_back_rules import HOST_BOUND_ELEMENTS
from tritops.ops.norms import batch_norm
from tritops.ops.norms.batch_norm import RUNNING, Channels
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


def _check_library(plan: Builder, x: Tensor, tensors: int) -> None:
    """On a GPU PyTorch picks a library's kernel or its own, which lay out other inputs' results differently."""
    require(plan.device.is_cpu or x.is_contiguous(suggested_order(x)), "unsupported layout")
    if x.dtype is not torch.bfloat16:  # cuDNN lacks it.
        batch_norm.leave_resident_to_cudnn(plan, x, tensors)


@op("_batch_norm_with_update")
def with_update(
    plan: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    momentum: Number,
    eps: Number,
) -> list[Tensor]:
    _check_library(plan, x, 1)
    results = batch_norm.forward(plan, x, weight, bias, running_mean, running_variance, True, momentum, eps)
    return [*results, plan.output((0,), torch.uint8)]


@op("batch_norm_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    training: bool,
    eps: Number,
    wanted: Sequence[bool],
    reserve: Tensor,
) -> list[Tensor | None]:
    _check_library(plan, x, 2)
    require(plan.device.is_cpu or (training and all(wanted)), "the results depend on the device's library")
    return batch_norm.backward(plan, grad, x, weight, running_mean, running_variance, mean, rstd, training, eps, wanted)


@triton.jit
def _moved(moments: Tuple, extras: Tuple) -> Tuple:
    """The running mean and variance after a step towards a batch's. The last extras are they and the momentum."""
    count, mean, m2 = moments
    momentum, running_mean, running_variance = extras[len(extras) - 3 :]
    kept = 1 - momentum
    return kept * running_mean + momentum * mean, kept * running_variance + momentum * (m2 / (count - 1))


@triton.jit
def _mean_and_variance(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    _, mean, m2 = state
    return (mean, m2 / extras[0]) + _moved((extras[0], mean, m2), extras)


def _running(running: Sequence[Tensor | None], momentum: Number, compute: torch.dtype) -> list[Tensor | Argument]:
    """The extras that `_moved` takes."""
    require(all(running) or not any(running))
    return [number(momentum, compute), *(vector or number(0, compute) for vector in running)]


@op("batch_norm_update_stats", writes=RUNNING)
def update_statistics(
    plan: Builder, x: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, momentum: Number
) -> list[Tensor]:
    call = Channels(plan, x, [running_mean, running_variance], None)
    require(call.count > 1, "one value a channel")
    results = [plan.output(x.shape[1:2], call.dtype if plan.device.is_cpu else call.compute) for _ in range(2)]
    running = [vector and call.broadcast(vector) for vector in (running_mean, running_variance)]
    extras = [number(call.count, call.compute), *_running(running, momentum, call.compute)]
    reduction = Reduction(combiners.MOMENTS, call.compute, _mean_and_variance)
    reduce.apply(plan, reduction, [*map(call.broadcast, results), *running], [x], call.dims, extras)
    return results


@triton.jit
def _mean_and_rstd(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """As on CUDA, a constant channel with no epsilon gets zero."""
    _, mean, m2 = state
    count, eps = extras
    return mean, tl.where((m2 == 0) & (eps == 0), 0, libdevice.rsqrt(m2 / count + eps))


@op("batch_norm_stats")
def statistics(plan: Builder, x: Tensor, eps: Number) -> list[Tensor]:
    call = Channels(plan, x, [], None)
    results = [plan.output(x.shape[1:2], call.compute) for _ in range(2)]
    extras = [number(call.count, call.compute), number(eps, call.compute)]
    reduction = Reduction(combiners.MOMENTS, call.compute, _mean_and_rstd)
    reduce.apply(plan, reduction, [*map(call.broadcast, results)], [x], call.dims, extras)
    return results


@triton.jit
def _moments_of_rank(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The first extra is the epsilon."""
    mean, rstd, count = values
    deviation = 1 / rstd
    return count, mean, (deviation * deviation - extras[0]) * count


@triton.jit
def _join_rank(state: Tuple, term: Tuple, position: Tile, seen: Scalar) -> Tuple:
    return combiners.combine_moments(*state, *term)


MOMENTS_OF_RANKS = dataclasses.replace(combiners.MOMENTS, update=_join_rank, counts_terms=False)


@triton.jit
def _gathered(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    count, mean, m2 = state
    return (mean, libdevice.rsqrt(m2 / count + extras[0])) + _moved(state, extras)


@op("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts", writes=RUNNING)
def gather_statistics(
    plan: Builder,
    x: Tensor,
    means: Tensor,
    rstds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: Number,
    eps: Number,
    counts: Tensor | int,
) -> list[Tensor]:
    """Each rank has a row of statistics, and they are joined as the partial states of a split reduction are."""
    dtype = (running_mean or x).dtype
    require(dtype in FLOATS and means.dtype is rstds.dtype is opmath(dtype) and means.ndim == 2)
    require(means.numel, "empty")
    compute, (ranks, channels), vectors = means.dtype, means.shape, (running_mean, running_variance)
    require(rstds.shape == means.shape and all(v.shape == (channels,) and v.dtype is dtype for v in vectors if v))
    require(not isinstance(counts, Tensor) or (counts.shape == (ranks,) and counts.dtype is dtype))
    results = [plan.output((channels,), compute) for _ in range(2)]
    if not isinstance(counts, Tensor):
        count, counts = counts, plan.empty((ranks,), dtype)
        pointwise.apply(plan, typed(pointwise.identity, 1, compute), [counts], [count])
    inputs = [means, rstds, counts.view(means.shape, (*counts.strides, 0))]
    running = [vector and vector.unsqueeze(0) for vector in vectors]
    outputs = [*(result.unsqueeze(0) for result in results), *running]
    extras = [number(eps, compute), *_running(running, momentum, compute)]
    reduce.apply(plan, Reduction(MOMENTS_OF_RANKS, compute, _gathered, _moments_of_rank), outputs, inputs, [0], extras)
    return results


def _saved(call: Channels, *vectors: Tensor) -> list[Tensor]:
    require(all(vector.shape == call.x.shape[1:2] and vector.dtype is call.compute for vector in vectors))
    return [*map(call.broadcast, vectors)]


@triton.jit
def _normalized(x: Tile, mean: Tile, rstd: Tile, weight: Tile, bias: Tile) -> Tile:
    return batch_norm.batch_norm(x, mean, rstd * weight, bias)


@op("batch_norm_elemt")
def normalize(
    plan: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor, eps: Number
) -> Tensor:
    call, result = Channels(plan, x, [weight, bias], None), plan.output(x.shape, x.dtype, strides_like(x))
    inputs = [x, *_saved(call, mean, rstd), call.operand(weight, 1.0), call.operand(bias, -0.0)]
    pointwise.apply(plan, typed(_normalized, 5, call.compute), [result], inputs)
    return result


def _has_channels_last(*tensors: Tensor) -> bool:
    """Whether CUDA takes its kernels for that layout."""
    return all(
        (x.ndim in (4, 5) and x.is_contiguous(channels_last(x.ndim))) or (x.is_contiguous() and x.strides[1] == 1)
        for x in tensors
    )


@triton.jit
def _gradient_terms(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    grad, x = values
    return grad, grad * (x - extras[0])


@triton.jit
def _gradient_sums(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    total, of_products = state
    _mean, rstd = extras
    return total, of_products, of_products * rstd, total


@op("batch_norm_backward_reduce")
def backward_sums(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    wants_x: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> list[Tensor | None]:
    """With channels last CUDA returns all four whatever is wanted, and empty ones for a missing weight."""
    call, shape = Channels(plan, x, [weight], None), x.shape[1:2]
    require(grad.shape == x.shape and grad.dtype is x.dtype and (weight or not (wants_weight or wants_bias)))
    returns_all = _has_channels_last(grad, x) and all(v.is_contiguous() for v in (mean, rstd, weight) if v)
    sums = [plan.output(shape, call.compute) if wants_x or returns_all else None for _ in range(2)]
    layout = (shape, call.dtype) if weight else ((0,), call.compute)
    parameters = [plan.output(*layout) if wanted or returns_all else None for wanted in (wants_weight, wants_bias)]
    outputs = [call.broadcast(vector) if vector and vector.numel else None for vector in sums + parameters]
    reduction = Reduction(combiners.TWO_SUMS, call.compute, _gradient_sums, _gradient_terms)
    reduce.apply(plan, reduction, outputs, [grad, x], call.dims, _saved(call, mean, rstd))
    return sums + parameters


@triton.jit
def _gradient_factors(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The state is the elements of a channel on all ranks."""
    rstd, weight, total, of_products = extras
    count = state[0].to(rstd.dtype)
    return total / count, of_products * rstd * rstd / count, rstd * weight


@op("batch_norm_backward_elemt")
def backward_elements(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    of_products: Tensor,
    counts: Tensor,
) -> Tensor:
    call = Channels(plan, x, [weight], None)
    require(grad.shape == x.shape and grad.dtype is x.dtype)
    require(counts.dtype is torch.int32 and counts.numel and counts.is_contiguous())
    plan.slower_if(x.numel < HOST_BOUND_ELEMENTS, "few elements")
    interleaved = _has_channels_last(grad, x)
    require(interleaved or call.dtype is call.compute or not weight, "dtypes differ")
    mean, rstd, *sums = _saved(call, mean, rstd, total, of_products)
    result = plan.output(x.shape, x.dtype, strides_like(x) if interleaved else None)
    # Each channel adds the counts up for itself, along the dimension of the batch.
    by_channel = counts.view((counts.numel, *mean.shape[1:]), (1, *[0] * (x.ndim - 1)))
    factors, extras = call.scratch(3), [rstd, call.operand(weight, 1.0), *sums]
    reduce.apply(plan, Reduction(combiners.SUM, torch.int64, _gradient_factors), factors, [by_channel], [0], extras)
    functor = typed(batch_norm.batch_norm_backward, 6, call.compute)
    pointwise.apply(plan, functor, [result], [grad, x, mean, *factors])
    return result
