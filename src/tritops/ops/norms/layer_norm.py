"""Layer norm and RMS norm, which is layer norm without the centring, and their backwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Scalar, Tuple
from tritops.engines.reduction import combiners, reduce, rows
from tritops.engines.reduction.reduce import Reduction
from tritops.engines.reduction.rows import RowOp
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@triton.jit
def layer_norm(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    x, weight, bias, eps = values
    _, mean, m2 = statistics
    rstd = libdevice.rsqrt(m2 / width + eps)
    return (x - mean) * rstd * weight + bias, mean, rstd


@triton.jit
def rms_norm(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    x, weight, eps = values
    (sum_of_squares,) = statistics
    rstd = libdevice.rsqrt(sum_of_squares / width + eps)
    return x * rstd * weight, rstd


LAYER_NORM = RowOp(layer_norm, combiners.MOMENTS, may_split=True)
RMS_NORM = RowOp(rms_norm, combiners.SUM, reduce.square, may_split=True)


class BackwardOptions(NamedTuple):
    CENTRED: tl.constexpr


@triton.jit
def _backward_terms(values: Tuple, extras: Tuple, options: BackwardOptions) -> Tuple:
    """g h and g, as `norm_backward` defines them."""
    grad, x, mean, rstd, weight, _ = values
    return grad * weight * ((x - mean) * rstd), grad * weight


@triton.jit
def norm_backward(values: Tuple, statistics: Tuple, width: Scalar, options: BackwardOptions) -> Tuple:
    """With h the normalised input and g = grad * weight, dx = rstd * (g - h * mean(g h) - mean(g)).

    Without centring there is no last term. `carried` is the gradient that reached x by the residual connection. The
    results are dx twice, for two dtypes, and the terms of the weight's and bias's gradients.
    """
    grad, x, mean, rstd, weight, carried = values
    sum_of_gh, sum_of_g = statistics
    normalised = (x - mean) * rstd
    projected = grad * weight - normalised * (sum_of_gh / width)
    if options.CENTRED:
        projected -= sum_of_g / width
    grad_x = projected * rstd + carried
    return grad_x, grad_x, grad * normalised, grad


@triton.jit
def _parameter_terms(values: Tuple, extras: Tuple, options: BackwardOptions) -> Tuple:
    """The terms of the weight's and bias's gradients, where a separate launch sums them."""
    if options.CENTRED:
        grad, x, rstd, mean = values
        x = x - mean
    else:
        grad, x, rstd = values
    return grad * x * rstd, grad


class Normalised:
    """A call's tensors as matrices, with one row for each slice that is normalised.

    With `mixed`, the parameters may have other dtypes than the input.
    """

    def __init__(
        self, plan: Builder, x: Tensor, shape: Sequence[int], *parameters: Tensor | None, mixed: bool = False
    ) -> None:
        require(x.dtype in FLOATS, "unsupported dtype")
        require(shape and x.shape[-len(shape) :] == tuple(shape))
        require(x.numel, "empty")
        require(all(p is None or p.shape == tuple(shape) for p in parameters))
        require(mixed or all(p is None or p.dtype is x.dtype for p in parameters), "dtypes differ")
        self.plan, self.x, self.compute = plan, x, opmath(x.dtype)
        self.width = math.prod(shape)
        self.height = x.numel // self.width
        self.statistics_shape = (*x.shape[: -len(shape)], *[1] * len(shape))

    def matrix(self, tensor: Tensor) -> Tensor:
        return pointwise.contiguous(self.plan, tensor).view((self.height, self.width))

    def per_row(self, tensor: Tensor) -> Tensor:
        require(tensor.numel == self.height and tensor.dtype in (self.x.dtype, self.compute))
        return pointwise.contiguous(self.plan, tensor).view((self.height, 1))

    def per_column(self, tensor: Tensor | None, default: float = 1.0) -> Tensor | Argument:
        if tensor is None:
            return number(default, self.compute)
        return pointwise.contiguous(self.plan, tensor).view((self.width,))

    def forward(self, row_op: RowOp, statistics: Sequence[torch.dtype], *parameters: Tensor | Argument) -> list[Tensor]:
        """The result, and then a saved statistic in each of the given dtypes."""
        result = self.plan.output(self.x.shape, self.x.dtype)
        saved = [self.plan.output(self.statistics_shape, dtype) for dtype in statistics]
        outputs = [self.matrix(result), *map(self.per_row, saved)]
        rows.apply(self.plan, row_op, outputs, [self.matrix(self.x), *parameters], 1)
        return [result, *saved]

    def backward(
        self,
        grad: Tensor,
        mean: Tensor | None,
        rstd: Tensor,
        parameters: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """The gradients of the input and of each parameter, where they are `wanted`. RMS norm has no `mean`."""
        require(grad.shape == self.x.shape and grad.dtype is self.x.dtype)
        require(all(p or not needed for p, needed in zip(parameters, wanted[1:])))
        results = [
            self.plan.output(like.shape, like.dtype) if like and needed else None
            for like, needed in zip([self.x, *parameters], wanted)
        ]
        self.write_gradients([results[0], None], results[1:], grad, mean, rstd, parameters[0])
        return results

    def write_gradients(
        self,
        of_input: rows.Outputs,
        of_parameters: rows.Outputs,
        grad: Tensor,
        mean: Tensor | None,
        rstd: Tensor,
        weight: Tensor | None,
        carried: Tensor | None = None,
    ) -> None:
        """The input's gradient goes to either or both of two tensors. See `norm_backward` for `carried`."""
        plan, grad_inputs = self.plan, [result and self.matrix(result) for result in of_input]
        grad_parameters = [result and result.view((1, self.width)) for result in of_parameters]
        grad, x, rstd, mean = self.matrix(grad), self.matrix(self.x), self.per_row(rstd), mean and self.per_row(mean)
        options = BackwardOptions(CENTRED=mean is not None)
        row_op = RowOp(norm_backward, combiners.TWO_SUMS, _backward_terms, options, tile_outputs=2)
        inputs = [grad, x, mean or number(0.0, self.compute), rstd, self.per_column(weight)]
        inputs.append(self.matrix(carried) if carried else number(-0.0, self.compute))
        if any(grad_inputs) and any(grad_parameters) and rows.can_sum(plan, x):
            partials = rows.apply_with_sums(plan, row_op, grad_inputs, inputs)
            terms = [
                partials.view((partials.shape[0], self.width), (2 * self.width, 1), k * self.width) for k in (0, 1)
            ]
            add_up = Reduction(combiners.TWO_SUMS, self.compute, term=reduce.as_is)
            return reduce.apply(plan, add_up, grad_parameters, terms, [0])
        if any(grad_inputs):
            rows.apply(plan, row_op, grad_inputs, inputs, 1)
        if any(grad_parameters):
            terms = [grad, x, rstd, *filter(None, [mean])]
            reduction = Reduction(combiners.TWO_SUMS, self.compute, term=_parameter_terms, options=options)
            reduce.apply(plan, reduction, grad_parameters, terms, [0])


@op("native_layer_norm")
def native_layer_norm(
    plan: Builder, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: Number
) -> list[Tensor]:
    call = Normalised(plan, x, shape, weight, bias)
    parameters = call.per_column(weight), call.per_column(bias, -0.0), number(eps, call.compute)
    statistics = [x.dtype if plan.device.is_cpu else call.compute] * 2
    return call.forward(LAYER_NORM, statistics, *parameters)


@op("native_layer_norm_backward")
def native_layer_norm_backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> list[Tensor | None]:
    return Normalised(plan, x, shape, weight, bias).backward(grad, mean, rstd, [weight, bias], wanted)


@op("_fused_rms_norm")
def fused_rms_norm(
    plan: Builder, x: Tensor, shape: list[int], weight: Tensor | None, eps: Number | None
) -> list[Tensor]:
    call = Normalised(plan, x, shape, weight)
    parameters = call.per_column(weight), number(eps or torch.finfo(call.compute).eps, call.compute)
    return call.forward(RMS_NORM, [call.compute], *parameters)


@op("_fused_rms_norm_backward")
def fused_rms_norm_backward(
    plan: Builder, grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> list[Tensor | None]:
    return Normalised(plan, x, shape, weight).backward(grad, None, rstd, [weight], wanted)
