"""Convolutions in one, two and three dimensions, plain and transposed, with their gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from tritops.engines.gemm.convolution import Axis, Convolution
from tritops.engines.layout import channels_last, suggested_order
from tritops.engines.reduction import combiners, reduce
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.specs import Tensor, dense_strides
from tritops.runtime.registry import op


def _as_2d(tensor: Tensor) -> Tensor:
    """ATen's view of a 1-D input as an image of one row."""
    if tensor.ndim > 3:
        return tensor
    (batch, channels, length), strides = tensor.shape, tensor.strides
    return tensor.view((batch, channels, 1, length), (*strides[:2], length * strides[2], strides[2]))


def _has_channels_last(tensor: Tensor) -> bool:
    return suggested_order(_as_2d(tensor))[-1] == 1


def _still_channels_last(tensor: Tensor, wanted: bool) -> bool:
    """What its strides suggest once it has been made contiguous, with or without channels last."""
    tensor = _as_2d(tensor)
    order = channels_last(tensor.ndim) if wanted else None
    return _has_channels_last(
        tensor if tensor.is_contiguous(order) else tensor.view(tensor.shape, dense_strides(tensor.shape, order))
    )


def _output_size(size: int, taps: int, axis: Axis, transposed: bool, output_padding: int) -> int:
    stride, padding, dilation = axis
    require(min(stride, dilation) > 0 and padding >= 0)
    require(0 <= output_padding < (max(stride, dilation) if transposed else 1))
    growth = 2 * padding - dilation * (taps - 1) - 1  # The padding, less the dilated filter's length.
    output_size = (size - 1) * stride - growth + output_padding if transposed else (size + growth) // stride + 1
    require(output_size > 0)
    require(max(size, output_size) + 2 * padding + stride + dilation < INT32_LIMIT, "volume too large")
    return output_size


class _Call:
    """The checked arguments that the op shares with its backward, and the shape and layout of its results."""

    def __init__(
        self,
        plan: Builder,
        x: Tensor,
        weight: Tensor,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
        output_padding: list[int],
        groups: int,
    ) -> None:
        require(x.dtype in FLOATS, "unsupported dtype")
        require(weight.dtype is x.dtype and x.ndim == weight.ndim and x.ndim in (3, 4, 5))
        require(x.numel and weight.numel, "empty")
        require(groups > 0 and weight.shape[0] % groups == 0)
        in_channels, out_channels = weight.shape[1] * groups, weight.shape[0]
        if transposed:
            in_channels, out_channels = out_channels, in_channels
        require(x.shape[1] == in_channels)
        rank, settings = x.ndim - 2, (stride, padding, dilation, output_padding)
        require(all(len(values) in (1, rank) for values in settings))
        self._plan, self._x, self._weight, self._groups, self._transposed = plan, x, weight, groups, transposed
        self._axes = [Axis(stride=1, padding=0, dilation=1)] if rank == 1 else []  # For the row that `_as_2d` adds.
        self.shape = [x.shape[0], out_channels]
        # A setting with one value applies to every axis.
        axes = map(Axis, stride * rank, padding * rank, dilation * rank)
        for size, taps, axis, extra in zip(x.shape[2:], weight.shape[2:], axes, output_padding * rank):
            self._axes.append(axis)
            self.shape.append(_output_size(size, taps, axis, transposed, extra))
        # cuDNN takes no output padding of a whole stride.
        self._uses_cudnn = plan.flags.cudnn and not any(map(operator.ge, output_padding * rank, stride * rank))
        self.is_channels_last = self._chooses_channels_last()

    def _allows_tf32(self) -> bool:
        """Without cuDNN ATen multiplies matrices. Its CPU kernels and its depthwise ones keep all of fp32."""
        flags, depthwise = self._plan.flags, 1 < self._groups == self._x.shape[1] and not self._transposed
        return not (self._plan.device.is_cpu or depthwise) and (flags.conv_tf32 if self._uses_cudnn else flags.tf32)

    def _chooses_channels_last(self) -> bool:
        """ATen makes a 1-D input contiguous first, and keeps channels last for cuDNN alone, except in fp64."""
        x = self._x if self._x.ndim > 3 or self._x.is_contiguous() else self._x.view(self._x.shape)
        if not (_has_channels_last(x) or _has_channels_last(self._weight)):
            return False
        if not self._plan.device.is_cpu:
            return self._uses_cudnn and x.dtype is not torch.float64
        require(x.ndim < 5, "the layout depends on the CPU's library")
        return True

    def gradient_layouts(self, grad: Tensor) -> tuple[bool, bool]:
        """Whether the gradients of the input and of the weight have channels last. cuDNN's caller decides again for
        each, and by then an operand that is contiguous in both ways may say otherwise."""
        if not self.is_channels_last or self._plan.device.is_cpu:
            return self.is_channels_last, self.is_channels_last
        x_is_last = _still_channels_last(self._x if self._x.ndim > 3 else self._x.view(self._x.shape), True)
        grad_is_last = _still_channels_last(grad, x_is_last)
        return grad_is_last or _has_channels_last(self._weight), grad_is_last or x_is_last

    def output(self, shape: Sequence[int], is_channels_last: bool) -> Tensor:
        order = channels_last(len(shape)) if is_channels_last else None
        return self._plan.output(shape, self._x.dtype, dense_strides(shape, order))

    def engine(self, output: Tensor) -> Convolution:
        """A transposed convolution is the input's gradient of a plain one, whose input and output are swapped."""
        x, y = (output, self._x) if self._transposed else (self._x, output)
        x, weight, y = map(_as_2d, (x, self._weight, y))
        tf32 = self._allows_tf32()
        return Convolution(self._plan, x, weight, y, self._axes, self._groups, self.is_channels_last, tf32)


@op("convolution")
def convolution(
    plan: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    call = _Call(plan, x, weight, stride, padding, dilation, transposed, output_padding, groups)
    require(bias is None or (bias.dtype is x.dtype and bias.shape == (call.shape[1],)))
    result = call.output(call.shape, call.is_channels_last)
    engine = call.engine(result)
    (engine.transposed if transposed else engine.forward)(_as_2d(result), _as_2d(x), _as_2d(weight), bias)
    return result


@op("convolution_backward")
def convolution_backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor | None, ...]:
    call = _Call(plan, x, weight, stride, padding, dilation, transposed, output_padding, groups)
    require(grad.dtype is x.dtype and grad.shape == tuple(call.shape) and len(output_mask) == 3)
    wants_x, wants_weight, wants_bias = output_mask
    # Asked for the bias's gradient, oneDNN returns the weight's too, and the CPU's other kernels do not.
    require(wants_weight or not wants_bias or not plan.device.is_cpu, "the results depend on the CPU's library")
    x_channels_last, weight_channels_last = call.gradient_layouts(grad)
    grad_x = call.output(x.shape, x_channels_last) if wants_x else None
    grad_weight = call.output(weight.shape, weight_channels_last) if wants_weight else None
    grad_bias = plan.output(grad.shape[1:2], x.dtype) if wants_bias else None
    engine = call.engine(grad)
    if grad_x:
        (engine.forward if transposed else engine.transposed)(*map(_as_2d, (grad_x, grad, weight)))
    if grad_weight:
        images = (grad, x) if transposed else (x, grad)
        engine.weight_gradient(*map(_as_2d, (grad_weight, *images)))
    if grad_bias:
        kept, dims = (1, grad.shape[1], *[1] * (grad.ndim - 2)), [0, *range(2, grad.ndim)]
        reduce.apply(plan, reduce.Reduction(combiners.SUM, opmath(x.dtype)), [grad_bias.view(kept)], [grad], dims)
    return grad_x, grad_weight, grad_bias
