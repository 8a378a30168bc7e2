"""Convolutions in one, two and three dimensions, plain and transposed, with their gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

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
    """ATen's view of a sequence as an image of one row."""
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
        channels = weight.shape[0], weight.shape[1] * groups
        require(x.shape[1] == channels[not transposed])
        rank, settings = x.ndim - 2, (stride, padding, dilation, output_padding)
        require(all(len(values) in (1, rank) for values in settings))
        self._plan, self._x, self._weight, self._groups, self.transposed = plan, x, weight, groups, transposed
        self._axes, self.shape = [Axis(1, 0, 1)] * (rank == 1), [x.shape[0], channels[transposed]]
        for size, taps, step, pad, gap, extra in zip(x.shape[2:], weight.shape[2:], *(v * rank for v in settings)):
            require(min(step, gap) > 0 and pad >= 0 and 0 <= extra < (max(step, gap) if transposed else 1))
            spare = 2 * pad - gap * (taps - 1) - 1
            count = (size - 1) * step - spare + extra if transposed else (size + spare) // step + 1
            require(count > 0)
            require(max(size, count) + 2 * pad + step + gap < INT32_LIMIT, "volume too large")
            self._axes.append(Axis(step, pad, gap))
            self.shape.append(count)
        # cuDNN takes no output padding of a whole stride.
        self._uses_cudnn = plan.flags.cudnn and not any(map(operator.ge, output_padding * rank, stride * rank))
        self._channels_last = self._is_channels_last()

    def _allows_tf32(self) -> bool:
        """Without cuDNN ATen multiplies matrices. Its CPU kernels and its depthwise ones keep all of fp32."""
        flags, depthwise = self._plan.flags, 1 < self._groups == self._x.shape[1] and not self.transposed
        return not (self._plan.device.is_cpu or depthwise) and (flags.conv_tf32 if self._uses_cudnn else flags.tf32)

    def _is_channels_last(self) -> bool:
        """ATen makes a sequence contiguous first, and keeps channels last for cuDNN alone, except in fp64."""
        x = self._x if self._x.ndim > 3 or self._x.is_contiguous() else self._x.view(self._x.shape)
        if not (_has_channels_last(x) or _has_channels_last(self._weight)):
            return False
        if not self._plan.device.is_cpu:
            return self._uses_cudnn and x.dtype is not torch.float64
        require(x.ndim < 5, "the layout depends on the CPU's library")
        return True

    def gradient_layouts(self, grad: Tensor) -> tuple[bool, bool]:
        """Whether the input's and the weight's have channels last. cuDNN's caller decides again for each, and by then
        an operand that is contiguous in both ways may say otherwise."""
        if not self._channels_last or self._plan.device.is_cpu:
            return self._channels_last, self._channels_last
        x = _still_channels_last(self._x if self._x.ndim > 3 else self._x.view(self._x.shape), True)
        grad_too = _still_channels_last(grad, x)
        return grad_too or _has_channels_last(self._weight), grad_too or x

    def output(self, shape: Sequence[int], last: bool | None = None) -> Tensor:
        order = channels_last(len(shape)) if (self._channels_last if last is None else last) else None
        return self._plan.output(shape, self._x.dtype, dense_strides(shape, order))

    def engine(self, y: Tensor) -> Convolution:
        source, target = (y, self._x) if self.transposed else (self._x, y)
        source, weight, target = map(_as_2d, (source, self._weight, target))
        planar, tf32 = not self._channels_last, self._allows_tf32()
        return Convolution(self._plan, source, weight, target, self._axes, self._groups, planar, tf32)


@op("convolution")
def convolution(plan: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    call = _Call(plan, x, weight, *settings)
    require(bias is None or (bias.dtype is x.dtype and bias.shape == (call.shape[1],)))
    result = call.output(call.shape)
    engine = call.engine(result)
    (engine.transposed if call.transposed else engine.forward)(_as_2d(result), _as_2d(x), _as_2d(weight), bias)
    return result


@op("convolution_backward")
def convolution_backward(
    plan: Builder, grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: list[int] | None, *settings_and_mask: Any
) -> tuple[Tensor | None, ...]:
    *settings, wanted = settings_and_mask
    call = _Call(plan, x, weight, *settings)
    require(grad.dtype is x.dtype and grad.shape == tuple(call.shape) and len(wanted) == 3)
    # oneDNN then returns the weight's gradient unasked, and the CPU's other kernels do not.
    require(wanted[1] or not wanted[2] or not plan.device.is_cpu, "the results depend on the CPU's library")
    layouts = call.gradient_layouts(grad)
    grad_x = call.output(x.shape, layouts[0]) if wanted[0] else None
    grad_weight = call.output(weight.shape, layouts[1]) if wanted[1] else None
    grad_bias = plan.output(grad.shape[1:2], x.dtype) if wanted[2] else None
    engine = call.engine(grad)
    if grad_x:
        (engine.forward if call.transposed else engine.transposed)(*map(_as_2d, (grad_x, grad, weight)))
    if grad_weight:
        source, target = (grad, x) if call.transposed else (x, grad)
        engine.weight_gradient(*map(_as_2d, (grad_weight, source, target)))
    if grad_bias:
        kept, dims = (1, grad.shape[1], *[1] * (grad.ndim - 2)), [0, *range(2, grad.ndim)]
        reduce.apply(plan, reduce.Reduction(combiners.SUM, opmath(x.dtype)), [grad_bias.view(kept)], [grad], dims)
    return grad_x, grad_weight, grad_bias
