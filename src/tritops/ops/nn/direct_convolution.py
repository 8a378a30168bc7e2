"""The convolutions that ATen has for itself, and calls when cuDNN is off or does not fit."""

from __future__ import annotations

import functools
import math

from tritops.ops.nn.convolution import convolution, convolution_backward
from tritops.runtime.dtypes import HALVES
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op

MAX_SAMPLE_WORK = 1 << 25  # Multiply-adds. Up to here PyTorch's launches for a sample take longer than our product.
MAX_DEPTHWISE_WORK = 1 << 23  # Up to here a call takes the host's time. PyTorch's kernel is the faster one.
MAX_DEPTHWISE_TAPS = 9  # With more, even a small call waits for the device.
LAUNCHES_PER_SAMPLE = 2  # PyTorch's, for a transposed convolution. Ours has one for each phase of the strides.


def _without_cudnn(plan: Builder, rank: int, x: Tensor, weight: Tensor, taps: list[int], *settings: list[int]) -> None:
    """That flag decides the results' layout, and whether they may use TF32."""
    require(x.ndim == weight.ndim == rank + 2, "no batch")
    require(weight.shape[2:] == tuple(taps) and all(len(setting) == rank for setting in settings))
    require(x.is_contiguous() and weight.is_contiguous(), "unsupported layout")
    plan.flags = plan.flags._replace(cudnn=False)


def _leave_large_products(plan: Builder, weight: Tensor, image: Tensor) -> None:
    """PyTorch unfolds each sample for cuBLAS, which we beat only on halves. The filter visits `image`'s pixels."""
    saves_unfolding = weight.dtype in HALVES and math.prod(weight.shape[2:]) > 1
    plan.slower_if(not saves_unfolding and weight.numel * math.prod(image.shape[2:]) > MAX_SAMPLE_WORK, "large samples")


def plain(
    rank: int,
    depthwise: bool,
    plan: Builder,
    x: Tensor,
    weight: Tensor,
    taps: list[int],
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int] | None = None,
) -> Tensor:
    dilation = [1] * rank if dilation is None else dilation
    _without_cudnn(plan, rank, x, weight, taps, stride, padding, dilation)
    result = convolution(plan, x, weight, bias, stride, padding, dilation, False, [0], x.shape[1] if depthwise else 1)
    if depthwise:
        area = math.prod(taps)
        plan.slower_if(area > MAX_DEPTHWISE_TAPS or area * result.numel > MAX_DEPTHWISE_WORK, "many taps")
    else:
        _leave_large_products(plan, weight, result)
    return result


def transposed(
    rank: int,
    plan: Builder,
    x: Tensor,
    weight: Tensor,
    taps: list[int],
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    dilation: list[int],
) -> Tensor:
    _without_cudnn(plan, rank, x, weight, taps, stride, padding, output_padding, dilation)
    plan.slower_if(math.prod(stride) > LAUNCHES_PER_SAMPLE * x.shape[0], "few samples")
    _leave_large_products(plan, weight, x)
    return convolution(plan, x, weight, bias, stride, padding, dilation, True, output_padding, 1)


op("_slow_conv2d_forward", "slow_conv_dilated2d")(functools.partial(plain, 2, False))
op("slow_conv_dilated3d")(functools.partial(plain, 3, False))
op("_conv_depthwise2d")(functools.partial(plain, 2, True))
op("conv_depthwise3d")(functools.partial(plain, 3, True))
op("slow_conv_transpose2d")(functools.partial(transposed, 2))
op("slow_conv_transpose3d")(functools.partial(transposed, 3))


@op("_slow_conv2d_backward.output_mask")
def backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    taps: list[int],
    stride: list[int],
    padding: list[int],
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    _without_cudnn(plan, 2, x, weight, taps, stride, padding)
    _leave_large_products(plan, weight, grad)
    return convolution_backward(plan, grad, x, weight, None, stride, padding, [1], False, [0], 1, wanted)
