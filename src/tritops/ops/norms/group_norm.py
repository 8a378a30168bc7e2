"""Group norm: layer norm on small groups, and otherwise reductions for their statistics, then a pass that maps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Function, Scalar, Tile, Tuple
from tritops.engines.layout import suggested_order
from tritops.engines.reduction import combiners, reduce, rows
from tritops.engines.reduction.reduce import Reduction
from tritops.engines.reduction.rows import RowOp
from tritops.ops.norms.layer_norm import LAYER_NORM
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, number
from tritops.runtime.planning.specs import Number, Tensor, dense_strides
from tritops.runtime.registry import op

BATCH, GROUP, MEMBER, POSITION = range(4)  # The dimensions of `Groups`. A member is one of a group's channels.
FEW_POSITIONS = 16  # A shorter row takes less time to map than to find its scale and shift.
# Up to this size a group stays in registers, as a row of layer norm. Each element then finds its own weight and bias.
ONE_PASS, ONE_PASS_FP32 = 2048, 8192


@triton.jit
def _statistics(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """Both come twice: to be saved in the parameters' dtype, and unrounded for the second pass."""
    count, mean, m2 = state
    (eps,) = extras
    rstd = libdevice.rsqrt(m2 / count + eps)
    return mean, rstd, mean, rstd


@triton.jit
def group_norm(x: Tile, mean: Tile, rstd: Tile, weight: Tile, bias: Tile) -> Tile:
    return (x - mean) * (rstd * weight) + bias


@triton.jit
def _channel_terms(values: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    grad, x = values
    mean, _, _, _ = extras
    return grad * (x - mean), grad


@triton.jit
def _channel_sums(state: Tuple, extras: Tuple, options: Tuple) -> Tuple:
    """A channel's terms of the parameters' gradients, then those of its group's slope and offset."""
    _, rstd, weight, count = extras
    sum_of_products, grad_bias = state
    grad_weight, scale = sum_of_products * rstd, rstd * weight / count
    return grad_weight, grad_bias, grad_weight * rstd * scale, grad_bias * scale


@triton.jit
def group_norm_backward(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    """With h the normalised input and g = grad * weight, dx = rstd * (g - h * mean(g h) - mean(g)).

    The last two terms are a line in x - mean, with a `slope` and an `offset` for each group.
    """
    grad, x, mean, rstd, weight, slope, offset = values
    return (grad * (rstd * weight) - (x - mean) * slope - offset,)


class Groups:
    """A call's tensors as batch by group by member by position."""

    def __init__(self, plan: Builder, x: Tensor, sizes: Sequence[int], *parameters: Tensor | None) -> None:
        batch, channels, positions, groups = sizes
        require(x.dtype in FLOATS, "unsupported dtype")
        require(x.shape[:2] == (batch, channels) and math.prod(x.shape[2:]) == positions)
        require(groups > 0 and channels % groups == 0)
        require(x.numel, "empty")
        self.plan, self.x, self.compute = plan, x, opmath(x.dtype)
        self.shape = batch, groups, channels // groups, positions
        given = list(filter(None, parameters))
        self.dtype = given[0].dtype if given else x.dtype
        # Only the CPU's kernel takes fp32 parameters for a half-precision input, or channels last.
        dtypes = (x.dtype, self.compute) if plan.device.is_cpu else (x.dtype,)
        require(self.dtype in dtypes and all(p.dtype is self.dtype for p in given), "dtypes differ")
        require(all(p.shape == (channels,) and p.is_contiguous() for p in given))
        self.order = suggested_order(x) if plan.device.is_cpu else range(x.ndim)

    def output(self) -> Tensor:
        return self.plan.output(self.x.shape, self.x.dtype, dense_strides(self.x.shape, self.order))

    def full_size(self, tensor: Tensor) -> Tensor:
        require(tensor.shape == self.x.shape and tensor.dtype is self.x.dtype and tensor.is_contiguous(self.order))
        order = None if self.order[1] == 1 else (BATCH, POSITION, GROUP, MEMBER)  # Channels first, or last.
        return tensor.view(self.shape, dense_strides(self.shape, order))

    def per_group(self, tensor: Tensor) -> Tensor:
        require(tensor.shape == self.shape[:2] and tensor.dtype is self.dtype and tensor.is_contiguous())
        return tensor.view((*self.shape[:2], 1, 1))

    def per_channel(self, tensor: Tensor) -> Tensor:
        return tensor.view((1, self.shape[GROUP], self.shape[MEMBER], 1))

    def parameter(self, tensor: Tensor | None, default: float) -> Tensor | Argument:
        return self.per_channel(tensor) if tensor else number(default, self.compute)

    def scratch(self, count: int, members: int = 1) -> list[Tensor]:
        """Several tensors with a value for each of a group's `members`, in one allocation."""
        shape = (*self.shape[:2], members, 1)
        room = self.plan.empty((count, *shape), self.compute)
        return [room.view(shape, None, k * room.strides[0]) for k in range(count)]

    def map(self, formula: Function, result: Tensor, inputs: Sequence[Tensor | Argument]) -> None:
        """Few positions are taken together with their group's other members, so that a row is worth its set-up."""
        dims = [MEMBER, POSITION] if self.shape[POSITION] < FEW_POSITIONS else [POSITION]
        rows.map_rows(self.plan, RowOp(formula), [self.full_size(result)], inputs, dims)


@op("native_group_norm")
def forward(
    plan: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    eps: Number,
) -> list[Tensor]:
    call = Groups(plan, x, (batch, channels, positions, groups), weight, bias)
    x, compute, result = call.full_size(x), call.compute, call.output()
    saved = [plan.output((batch, groups), call.dtype) for _ in range(2)]
    affine = call.parameter(weight, 1.0), call.parameter(bias, -0.0)
    if channels // groups * positions <= (ONE_PASS_FP32 if x.dtype is torch.float32 else ONE_PASS):
        outputs = [call.full_size(result), *map(call.per_group, saved)]
        rows.apply(plan, LAYER_NORM, outputs, [x, *affine, number(eps, compute)], MEMBER, POSITION)
        return [result, *saved]
    statistics = [*map(call.per_group, saved), *([] if call.dtype is compute else call.scratch(2))]
    moments = Reduction(combiners.MOMENTS, compute, _statistics)
    reduce.apply(plan, moments, statistics, [x], [MEMBER, POSITION], [number(eps, compute)])
    functor = pointwise.typed(group_norm, 5, compute)
    pointwise.apply(plan, functor, [call.full_size(result)], [x, *statistics[-2:], *affine])
    return [result, *saved]


@op("native_group_norm_backward")
def backward(
    plan: Builder,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    wanted: list[bool],
) -> list[Tensor | None]:
    call = Groups(plan, x, (batch, channels, positions, groups), weight)
    require(weight or not any(wanted[1:]), "no weight")
    grad, x, compute, members = call.full_size(grad), call.full_size(x), call.compute, channels // groups
    factors = [call.per_group(mean), call.per_group(rstd), call.parameter(weight, 1.0)]
    result = call.output() if wanted[0] else None
    grad_parameters = [plan.output((channels,), call.dtype) if needed else None for needed in wanted[1:]]
    terms, extras = call.scratch(4, members), [*factors, number(members * positions, compute)]
    by_channel = Reduction(combiners.TWO_SUMS, compute, _channel_sums, _channel_terms)
    reduce.apply(plan, by_channel, terms, [grad, x], [POSITION], extras)
    parameter_terms, line_terms = terms[:2], terms[2:]
    add_up = Reduction(combiners.TWO_SUMS, compute, term=reduce.as_is)
    if any(grad_parameters):
        per_channel = [total and call.per_channel(total) for total in grad_parameters]
        reduce.apply(plan, add_up, per_channel, parameter_terms, [BATCH])
    if result:
        line = call.scratch(2)
        reduce.apply(plan, add_up, line, line_terms, [MEMBER])
        call.map(group_norm_backward, result, [grad, x, *factors, *line])
    return [result, *grad_parameters]
