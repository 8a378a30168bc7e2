"""RMSNorm, after an optional residual, straight into quantized rows."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.language import TYPES, Mask, Scalar, Tile, Tuple, larger
from tritops.engines.reduction import rows
from tritops.engines.reduction.combiners import Combiner
from tritops.ops.serving import quantization
from tritops.ops.serving.declaration import ACTIVATION_DTYPES, AnyTensor, checked_op, expect
from tritops.ops.serving.quantization import SCALING, Format, Scaling, codes_of, largest_of_tile, scale_for
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import Number, Tensor


@triton.jit
def _total(values: Tuple, options: Format) -> Tile:
    """What is normalised is the sum as it is stored. A residual is the last of the values."""
    total = values[0]
    if options.ROUNDED_TO is not None:
        total = (total + values[len(values) - 1]).to(options.ROUNDED_TO).to(tl.float32)
    return total


@triton.jit
def _square_and_magnitude(values: Tuple, extras: Tuple, options: Format) -> Tuple:
    """The norm only scales a row, so its largest magnitude can be found in the same pass as its squares."""
    _x, weight = values[:2]
    total = _total(values, options)
    return total * total, tl.abs(total * weight)


@triton.jit
def _reduce_tile(term: Tuple, mask: Mask, count: Scalar) -> Tuple:
    square, magnitude = term
    return (tl.sum(square, 1, keep_dims=True),) + largest_of_tile(magnitude, mask, count)


@triton.jit
def _combine(squares_a: Tile, magnitude_a: Tile, squares_b: Tile, magnitude_b: Tile) -> Tuple:
    return squares_a + squares_b, larger(magnitude_a, magnitude_b)


@triton.jit
def rms_norm_quantize(values: Tuple, statistics: Tuple, width: Scalar, options: Format) -> Tuple:
    _x, weight, eps, floor, bound = values[:5]
    squares, magnitude = statistics
    total, rstd = _total(values, options), tl.rsqrt(squares / width + eps)
    scale = scale_for(magnitude * rstd, floor, bound, options)
    return codes_of(total * weight * rstd, scale, options.CODING), total, scale, rstd


@triton.jit
def _normalised(total: Tile, weight: Tile, rstd: Tile) -> Tile:
    return total * weight * rstd


_SQUARES_AND_MAGNITUDE = Combiner(_combine, (None, None), reduce_tile=_reduce_tile)


def _check(x: AnyTensor, weight: AnyTensor, residual: AnyTensor | None, _eps: object, *scaling: Any) -> None:
    quantization.check_rows(x)
    expect("weight", weight, ACTIVATION_DTYPES, x.shape[-1:])
    expect("residual", residual, [x.dtype], x.shape)
    quantization.check_scaling(x, x.shape[-1], Scaling(*scaling))


def _in_torch(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float, *scaling: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    total = (x if residual is None else residual.add_(x)).float()
    rstd = (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    return quantization.in_torch(total * weight * rstd, Scaling(*scaling))


@checked_op(
    f"rms_norm_quantize(Tensor x, Tensor weight, Tensor(a!)? residual, float eps, {SCALING}) -> (Tensor, Tensor)",
    _check,
    _in_torch,
    float8=True,
)
def plan_norm(
    plan: Builder, x: Tensor, weight: Tensor, residual: Tensor | None, eps: Number, *arguments: Any
) -> list[Tensor]:
    """Groups take a second launch, since the row engine keeps statistics only for whole rows."""
    scaling = Scaling(*arguments)
    codes, scales = outputs = quantization.outputs_for(plan, x, scaling)
    if not x.numel:
        return outputs
    coding = quantization.coding(plan, scaling.dtype)
    options = Format(coding, scaling.power_of_two, ROUNDED_TO=residual and TYPES[residual.dtype])
    op = rows.RowOp(rms_norm_quantize, _SQUARES_AND_MAGNITUDE, _square_and_magnitude, options, tile_outputs=2)
    inputs = [x, weight, number(eps, torch.float32), *quantization.limits(scaling), *filter(None, [residual])]
    if scales.shape[-1] == 1:
        rows.apply(plan, op, [codes, residual, scales, None], inputs, x.ndim - 1)
        return outputs
    # Longer groups may be peeled, which takes the weight for an input that is laid out as the rows are.
    require(x.shape[-1] // scales.shape[-1] <= rows.UNALIGNED_RESIDENT, "groups too long")
    rstd = plan.empty((*x.shape[:-1], 1), torch.float32)
    rows.apply(plan, op, [None, residual, None, rstd], inputs, x.ndim - 1)
    quantization.apply(plan, outputs, [residual or x, weight, rstd], scaling, _normalised)
    return outputs
