"""RMS norm and layer norm of an input plus a residual, with each tensor in a dtype of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.language import TYPES, Scalar, Tile, Tuple, convert, widen
from tritops.engines.reduction import combiners, rows
from tritops.engines.reduction.rows import RowOp
from tritops.ops.norms.layer_norm import Normalised, layer_norm, rms_norm
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import layer_op


class Options(NamedTuple):
    CENTRED: tl.constexpr  # Layer norm, and not RMS norm.
    TOTAL_DTYPE: tl.constexpr  # Of x plus the residual, or None if there is no residual.


@triton.jit
def _total(values: Tuple, options: Options) -> Tile:
    """The sum is normalised as it is stored, rounded, because that is what the backward pass reads."""
    if options.TOTAL_DTYPE is None:
        total, _, _, _ = values
    else:
        x, _, _, _, residual = values
        total = widen(convert(x + residual, options.TOTAL_DTYPE))
    return total


@triton.jit
def _term(values: Tuple, extras: Tuple, options: Options) -> Tile:
    total = _total(values, options)
    return total if options.CENTRED else total * total


@triton.jit
def mixed_norm(values: Tuple, statistics: Tuple, width: Scalar, options: Options) -> Tuple:
    _, weight, bias, eps = values[:4]  # A residual may follow.
    total = _total(values, options)
    if options.CENTRED:
        result, mean, rstd = layer_norm((total, weight, bias, eps), statistics, width, ())
        results: Tuple = (result, total, rstd, mean)
    else:
        result, rstd = rms_norm((total, weight, eps), statistics, width, ())
        results = (result, total, rstd)
    return results


def _check(x: torch.Tensor, residual: torch.Tensor | None, shape: Sequence[int], **others: torch.Tensor | None) -> None:
    for name, tensor in {"the input": x, "residual": residual, **others}.items():
        if tensor is not None and tensor.dtype not in FLOATS:
            raise TypeError(f"a norm takes floating-point tensors, but {name} is {tensor.dtype}")
    if not shape or list(x.shape[-len(shape) :]) != list(shape):
        raise ValueError(f"normalized_shape {list(shape)} is not the end of the input's shape {list(x.shape)}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual has shape {list(residual.shape)}, but the input has {list(x.shape)}")
    for name, tensor in others.items():
        if tensor is not None and list(tensor.shape) != list(shape):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but normalized_shape is {list(shape)}")


def _as_matrix(x: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[: -len(shape)]), math.prod(shape)).to(dtype)


def _shaped(x: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return x.reshape(shape).to(dtype, memory_format=torch.contiguous_format, copy=True)


def _norm_in_torch(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    shape: list[int],
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    _check(x, residual, shape, weight=weight, bias=bias)
    if dtype not in FLOATS:
        raise TypeError(f"a norm's result must be floating-point, not {dtype}")
    total = x if residual is None else (x + residual).contiguous()
    result = _as_matrix(total, shape, opmath(total.dtype))
    means = [result.mean(1, keepdim=True)] if centred else []
    result = result - means[0] if centred else result
    rstd = (result.square().mean(1, keepdim=True) + eps).rsqrt()
    result = result * rstd if weight is None else result * rstd * weight.flatten()
    result = result + bias.flatten() if centred and bias is not None else result
    return _shaped(result, x.shape, dtype), None if residual is None else total, torch.stack([rstd, *means])


def _compute_dtype(*operands: Tensor | torch.dtype | None) -> torch.dtype:
    """The dtype to compute in. The call is handed back unless that is the same for all the operands."""
    dtypes = [x.dtype if isinstance(x, Tensor) else x for x in operands if x]
    require(FLOATS.issuperset(dtypes), "unsupported dtype")
    require(len(set(map(opmath, dtypes))) == 1, "dtypes differ")
    return opmath(dtypes[0])


def _normalise(
    call: Normalised,
    result: Tensor,
    total: Tensor | None,
    statistics: Sequence[Tensor],
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
    centred: bool,
) -> None:
    """Write the result, the `total` of the input and the residual, and the statistics, which are columns."""
    require(residual is None or residual.shape == call.x.shape)
    inputs = [call.matrix(call.x), call.per_column(weight), call.per_column(bias, -0.0), number(eps, call.compute)]
    inputs += [call.matrix(residual)] if residual else []
    combiner = combiners.MOMENTS if centred else combiners.SUM
    row_op = RowOp(mixed_norm, combiner, _term, Options(centred, total and TYPES[total.dtype]), tile_outputs=2)
    rows.apply(call.plan, row_op, [call.matrix(result), total and call.matrix(total), *statistics], inputs, 1)


@layer_op(
    "norm(Tensor x, Tensor? residual, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool centred, "
    "ScalarType dtype) -> (Tensor result, Tensor? total, Tensor statistics)",
    _norm_in_torch,
    differentiable=True,
)
def norm(
    plan: Builder,
    x: Tensor,
    residual: Tensor | None,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
    centred: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The statistics are each slice's rstd and, if `centred`, its mean. Only then is a bias added."""
    call, result = Normalised(plan, x, shape, weight, bias, mixed=True), plan.output(x.shape, dtype)
    total = residual and plan.output(x.shape, torch.promote_types(x.dtype, residual.dtype))
    statistics = plan.output((1 + centred, call.height, 1), _compute_dtype(x, residual, weight, bias, dtype))
    _normalise(call, result, total, statistics.unbind(), residual, weight, bias, eps, centred)
    return result, total, statistics


def _add_rms_norm_in_torch(
    x: torch.Tensor, residual: torch.Tensor, shape: list[int], weight: torch.Tensor | None, eps: float
) -> None:
    _check(x, residual, shape, weight=weight)
    total = (x + residual).to(residual.dtype)
    x.copy_(_norm_in_torch(total, None, shape, weight, None, eps, False, x.dtype)[0])
    residual.copy_(total)


@layer_op(
    "add_rms_norm_(Tensor(a!) x, Tensor(b!) residual, SymInt[] shape, Tensor? weight, float eps) -> ()",
    _add_rms_norm_in_torch,
)
def add_rms_norm_(
    plan: Builder, x: Tensor, residual: Tensor, shape: list[int], weight: Tensor | None, eps: Number
) -> None:
    require(x.is_contiguous() and residual.is_contiguous(), "not contiguous")
    _compute_dtype(x, residual, weight)
    _normalise(Normalised(plan, x, shape, weight, mixed=True), x, residual, [], residual, weight, None, eps, False)
    plan.bump([x, residual])


def _norm_backward_in_torch(
    grad: torch.Tensor,
    carried: torch.Tensor | None,
    total: torch.Tensor,
    shape: list[int],
    statistics: torch.Tensor,
    weight: torch.Tensor | None,
    *dtypes: torch.dtype | None,
) -> tuple[torch.Tensor | None, ...]:
    matrix = functools.partial(_as_matrix, shape=shape, dtype=statistics.dtype)
    rstd, mean, centred = statistics[0], statistics[-1], statistics.shape[0] == 2
    grad, normalised = matrix(grad), (matrix(total) - mean if centred else matrix(total)) * rstd
    weighted = grad if weight is None else grad * weight.flatten()
    grad_x = weighted - normalised * (weighted * normalised).mean(1, keepdim=True)
    grad_x = (grad_x - weighted.mean(1, keepdim=True) if centred else grad_x) * rstd
    grad_x = grad_x if carried is None else grad_x + matrix(carried)
    results = (grad_x, total.shape), (grad_x, total.shape), ((grad * normalised).sum(0), shape), (grad.sum(0), shape)
    return tuple(_shaped(*result, dtype) if dtype else None for result, dtype in zip(results, dtypes))


@layer_op(
    "norm_backward(Tensor grad, Tensor? carried, Tensor total, SymInt[] shape, Tensor statistics, Tensor? weight, "
    "ScalarType? of_x, ScalarType? of_residual, ScalarType? of_weight, ScalarType? of_bias) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _norm_backward_in_torch,
)
def norm_backward(
    plan: Builder,
    grad: Tensor,
    carried: Tensor | None,
    total: Tensor,
    shape: list[int],
    statistics: Tensor,
    weight: Tensor | None,
    *dtypes: torch.dtype | None,
) -> list[Tensor | None]:
    """`carried` is the gradient of the sum. A gradient is made only if it has a dtype."""
    call = Normalised(plan, total, shape, weight, mixed=True)
    _compute_dtype(grad, carried, total, statistics, weight, *dtypes)
    require(grad.shape == (carried or grad).shape == total.shape and statistics.shape[:1] in ((1,), (2,)))
    shapes = total.shape, total.shape, shape, shape  # Of x, the residual, the weight and the bias.
    results = [plan.output(sizes, dtype) if dtype else None for sizes, dtype in zip(shapes, dtypes)]
    rstd, *mean = statistics.unbind()
    call.write_gradients(results[:2], results[2:], grad, mean[0] if mean else None, rstd, weight, carried)
    return results
