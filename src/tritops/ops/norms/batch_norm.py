"""Batch norm in any layout: one reduction for each channel's statistics, then one pointwise pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.language import Scalar, Tile, Tuple
from tritops.engines.layout import ceil_div, strides_like, suggested_order
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.reduce import Reduction
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, number
from tritops.runtime.planning.specs import VECTOR_BYTES, Number, Shape, Tensor, dense_strides
from tritops.runtime.registry import op

CUDNN, MIOPEN = "cuDNN", "MIOpen"  # The libraries whose leaves stand in for the native ones.
ON_ROCM = ("amd", "hygon")
HOST_BOUND_BYTES = 8 << 20  # See `leave_resident_to_cudnn`.
RUNNING = ("running_mean", "running_var")


@triton.jit
def _statistics(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The two saved statistics, the scale that `batch_norm` takes, and the new running statistics."""
    _, mean, m2 = state
    count, eps, momentum, weight, running_mean, running_variance = extras
    rstd = libdevice.rsqrt(m2 / count + eps)
    running_mean = (1 - momentum) * running_mean + momentum * mean
    running_variance = (1 - momentum) * running_variance + momentum * (m2 / (count - 1))
    return mean, rstd, rstd * weight, running_mean, running_variance


@triton.jit
def batch_norm(x: Tile, mean: Tile, scale: Tile, bias: Tile) -> Tile:
    return (x - mean) * scale + bias


@triton.jit
def batch_norm_frozen(x: Tile, mean: Tile, variance: Tile, weight: Tile, bias: Tile, eps: Scalar) -> Tile:
    """In evaluation mode, with the running statistics."""
    return batch_norm(x, mean, libdevice.rsqrt(variance + eps) * weight, bias)


@triton.jit
def batch_norm_saved(mean: Tile, variance: Tile, eps: Scalar) -> Tuple:
    return mean, libdevice.rsqrt(variance + eps)


@triton.jit
def _gradient_terms(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    grad, x = values
    mean, _, _, _ = extras
    return grad, grad * (x - mean)


@triton.jit
def _gradient_factors(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """The parameters' gradients, then the three factors of `batch_norm_backward`."""
    grad_bias, sum_of_products = state
    _, rstd, weight, count = extras
    grad_weight = sum_of_products * rstd
    offset, slope = grad_bias / count, sum_of_products * rstd * rstd / count
    return grad_weight, grad_bias, offset, slope, rstd * weight


@triton.jit
def batch_norm_backward(grad: Tile, x: Tile, mean: Tile, offset: Tile, slope: Tile, scale: Tile) -> Tile:
    return (grad - offset - (x - mean) * slope) * scale


@triton.jit
def batch_norm_frozen_backward(grad: Tile, scale: Tile) -> Tile:
    return grad * scale


def leave_resident_to_cudnn(plan: Builder, x: Tensor, tensors: int) -> None:
    """cuDNN reads once what fits in registers and shared memory. Under a few megabytes its time on the host outweighs
    that."""
    device, nbytes = plan.device, x.numel * x.dtype.itemsize
    fits = HOST_BOUND_BYTES < nbytes <= 2 * device.cores * device.shared_bytes // tensors
    plan.slower_if(fits, "cuDNN keeps it on the chip")


class Channels:
    """A call's input, and its per-channel vectors as views that broadcast against it."""

    def __init__(self, plan: Builder, x: Tensor, vectors: Sequence[Tensor | None], library: str | None) -> None:
        require(x.dtype in FLOATS and x.ndim >= 2)
        require(x.numel, "empty")
        self.plan, self.x, self.compute, self.library = plan, x, opmath(x.dtype), library
        given = list(filter(None, vectors))
        self.dtype = given[0].dtype if given else x.dtype
        require(all(vector.shape == x.shape[1:2] for vector in given))
        require(self.dtype in (x.dtype, self.compute) and all(v.dtype is self.dtype for v in given), "dtypes differ")
        require(not library or (self.dtype is self.compute and x.is_contiguous(suggested_order(x))))
        require(not (library == CUDNN and x.dtype is torch.bfloat16), "unsupported dtype")
        self.dims = [0, *range(2, x.ndim)]
        self.count = x.numel // x.shape[1]

    def broadcast(self, vector: Tensor) -> Tensor:
        return vector.view((1, *vector.shape, *[1] * (self.x.ndim - 2)), (0, *vector.strides, *[0] * (self.x.ndim - 2)))

    def operand(self, vector: Tensor | None, default: float) -> Tensor | Argument:
        return self.broadcast(vector) if vector else number(default, self.compute)

    def scratch(self, count: int) -> list[Tensor]:
        """Aligned vectors in one allocation, since each costs a small call a microsecond."""
        channels = self.x.shape[1]
        vectors = self.plan.empty((count, ceil_div(channels, VECTOR_BYTES) * VECTOR_BYTES), self.compute)
        return [*map(self.broadcast, vectors.narrow(1, 0, channels).unbind())]

    def strides(self, like: Tensor) -> Shape:
        """The result's strides, as the kernel that is replaced would choose them."""
        if self.library or self.plan.device.is_cpu:
            return dense_strides(like.shape, suggested_order(like))
        return strides_like(like)


def forward(
    plan: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Number,
    eps: Number,
    library: str | None = None,
) -> list[Tensor]:
    call = Channels(plan, x, [weight, bias, running_mean, running_variance], library)
    require((running_mean is None) == (running_variance is None) and (training or running_mean))
    require(not training or call.count > 1, "one value a channel")
    compute, is_cpu = call.compute, plan.device.is_cpu
    result = plan.output(x.shape, x.dtype, call.strides(x))
    length = x.shape[1] if training or not (library or is_cpu) else 0
    saved = [plan.output((length,), call.dtype if is_cpu else compute) for _ in range(2)]
    mean, rstd = map(call.broadcast, saved)
    running = [call.operand(running_mean, 0.0), call.operand(running_variance, 0.0)]
    scale, shift, epsilon = call.operand(weight, 1.0), call.operand(bias, -0.0), number(eps, compute)
    if not training:
        pointwise.apply(plan, typed(batch_norm_saved, 3, compute), [mean, rstd], [*running, epsilon])
        pointwise.apply(plan, typed(batch_norm_frozen, 6, compute), [result], [x, *running, scale, shift, epsilon])
        return [result, *saved]
    require(mean.dtype is compute, "statistics in half precision")
    if library == CUDNN and not x.is_contiguous():
        leave_resident_to_cudnn(plan, x, 1)
    [factor] = call.scratch(1)
    outputs = [mean, rstd, factor, *[vector if isinstance(vector, Tensor) else None for vector in running]]
    extras = [number(call.count, compute), epsilon, number(momentum, compute), scale, *running]
    reduce.apply(plan, Reduction(combiners.MOMENTS, compute, _statistics), outputs, [x], call.dims, extras)
    pointwise.apply(plan, typed(batch_norm, 4, compute), [result], [x, mean, factor, shift])
    return [result, *saved]


op("native_batch_norm", "_native_batch_norm_legit", writes=RUNNING)(forward)


@op("_native_batch_norm_legit.no_stats")
def without_running(
    plan: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: Number, eps: Number
) -> list[Tensor]:
    return forward(plan, x, weight, bias, None, None, training, momentum, eps)


@op("cudnn_batch_norm", writes=RUNNING)
def cudnn_batch_norm(
    plan: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> list[Tensor]:
    """cuDNN's reserve space holds nothing for a plain batch norm, so cuDNN's backward can follow this forward."""
    results = forward(plan, x, weight, bias, running_mean, running_variance, training, momentum, eps, CUDNN)
    return [*results, plan.output((0,), torch.uint8)]


@op("native_batch_norm_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    saved_mean: Tensor | None,
    saved_rstd: Tensor | None,
    training: bool,
    eps: Number,
    wanted: Sequence[bool],
    library: str | None = None,
) -> list[Tensor | None]:
    call = Channels(plan, x, [weight, running_mean, running_variance], library)
    statistics = list(filter(None, (saved_mean, saved_rstd) if training else (running_mean, running_variance)))
    require(len(statistics) == 2 and all(v.shape == x.shape[1:2] and v.dtype in FLOATS for v in statistics))
    require(grad.shape == x.shape and grad.dtype is x.dtype and (weight or not any(wanted[1:])))
    if library == CUDNN and not x.is_contiguous():
        leave_resident_to_cudnn(plan, x, 2)
    compute, (mean, rstd) = call.compute, map(call.broadcast, statistics)
    require(not training or mean.dtype is rstd.dtype is compute, "statistics in half precision")
    if not training:
        saved = call.scratch(2)
        pointwise.apply(plan, typed(batch_norm_saved, 3, compute), saved, [mean, rstd, number(eps, compute)])
        mean, rstd = saved
    result = plan.output(x.shape, x.dtype, call.strides(x)) if wanted[0] else None
    grad_parameters = [plan.output(x.shape[1:2], call.dtype) if needed else None for needed in wanted[1:]]
    offset, slope, scale = call.scratch(3)
    reduction = Reduction(combiners.TWO_SUMS, compute, _gradient_factors, _gradient_terms)
    extras = [mean, rstd, call.operand(weight, 1.0), number(call.count, compute)]
    outputs = [*[vector and call.broadcast(vector) for vector in grad_parameters], offset, slope, scale]
    reduce.apply(plan, reduction, outputs, [grad, x], call.dims, extras)
    if result and training:
        pointwise.apply(plan, typed(batch_norm_backward, 6, compute), [result], [grad, x, mean, offset, slope, scale])
    elif result:
        pointwise.apply(plan, typed(batch_norm_frozen_backward, 2, compute), [result], [grad, scale])
    return [result, *grad_parameters]


@op("cudnn_batch_norm_backward")
def cudnn_backward(
    plan: Builder,
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    eps: Number,
    reserve: Tensor,
) -> list[Tensor | None]:
    return backward(plan, grad, x, weight, running_mean, running_variance, mean, rstd, True, eps, [True] * 3, CUDNN)


def _require_miopen_arguments(x: Tensor, vectors: Sequence[Tensor | None]) -> None:
    require(x.ndim < 6 and all(vector.is_contiguous() for vector in vectors if vector))
    require(x.dtype is not torch.float64, "unsupported dtype")


@op("miopen_batch_norm", writes=RUNNING, backends=ON_ROCM)
def miopen_batch_norm(
    plan: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> list[Tensor]:
    """MIOpen too saves the mean and the inverse deviation, so either side's backward can follow either forward."""
    require(bias)
    _require_miopen_arguments(x, [weight, bias, running_mean, running_variance])
    return forward(plan, x, weight, bias, running_mean, running_variance, training, momentum, eps, MIOPEN)


@op("miopen_batch_norm_backward", backends=ON_ROCM)
def miopen_backward(
    plan: Builder,
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    eps: Number,
) -> list[Tensor | None]:
    _require_miopen_arguments(x, [weight, mean, rstd])
    return backward(plan, grad, x, weight, running_mean, running_variance, mean, rstd, True, eps, [True] * 3, MIOPEN)
