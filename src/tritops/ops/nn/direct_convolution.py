"""The convolutions that ATen has for itself, and calls when cuDNN is off or does not fit."""

from __future__ import annotations

import functools

from tritops.ops.nn.convolution import convolution, convolution_backward
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


def _without_cudnn(plan: Builder, rank: int, x: Tensor, weight: Tensor, taps: list[int], *settings: list[int]) -> None:
    """That flag decides the results' layout, and whether they may use TF32."""
    require(x.ndim == weight.ndim == rank + 2, "no batch")
    require(weight.shape[2:] == tuple(taps) and all(len(setting) == rank for setting in settings))
    require(x.is_contiguous() and weight.is_contiguous(), "unsupported layout")
    plan.flags = plan.flags._replace(cudnn=False)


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
    return convolution(plan, x, weight, bias, stride, padding, dilation, False, [0], x.shape[1] if depthwise else 1)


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
    return convolution_backward(plan, grad, x, weight, None, stride, padding, [1], False, [0], 1, wanted)
