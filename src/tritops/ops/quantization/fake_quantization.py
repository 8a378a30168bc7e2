"""Rounding to a grid of integer levels and back, with a scale and a zero point for the tensor or for each channel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import Functor, Operand
from tritops.engines.language import Function, Scalar, Tile, Tuple, constant, divide
from tritops.engines.layout import strides_like
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

MAX_LEVEL = 1 << 23  # Levels are held in fp32, which is exact for them and their differences up to here.


@triton.jit
def level_of(x: Tile, scale: Tile, zero_point: Tile) -> Tile:
    """Before it is clamped. Multiplying by the rounded reciprocal decides ties as PyTorch does."""
    return libdevice.nearbyint(x * divide(constant(1, scale), scale)) + zero_point


@triton.jit
def clamped(level: Tile, low: Scalar, high: Scalar) -> Tile:
    """NaN goes to the lowest level."""
    return tl.minimum(tl.maximum(level, low), high)


@triton.jit
def fake_quantize(x: Tile, scale: Tile, zero_point: Tile, low: Scalar, high: Scalar) -> Tuple:
    """The result, and the mask of the elements that were not clamped, which is all that the backward needs."""
    level = level_of(x, scale, zero_point)
    return (clamped(level, low, high) - zero_point) * scale, (level >= low) & (level <= high)


@triton.jit
def fake_quantize_if(x: Tile, scale: Tile, zero_point: Tile, enabled: Scalar, low: Scalar, high: Scalar) -> Tuple:
    result, inside = fake_quantize(x, scale, zero_point, low, high)
    return tl.where(enabled != 0, result, x), inside | (enabled == 0)


@triton.jit
def fake_quantize_checked(x: Tile, scale: Tile, zero_point: Tile, low: Scalar, high: Scalar) -> Tuple:
    tl.device_assert((zero_point >= low) & (zero_point <= high), "zero_point must be between quant_min and quant_max")
    return fake_quantize(x, scale, zero_point, low, high)


def check_levels(low: int, high: int) -> None:
    require(-MAX_LEVEL <= low <= high <= MAX_LEVEL, "unsupported range")


def single(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter of the whole tensor."""
    require(x.dtype is dtype, "unsupported dtype")
    require(x.numel == 1)
    return x.view(())


def along(x: Tensor, axis: int, vector: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter of each channel, with ones in the other dimensions of x."""
    require(vector.dtype is dtype, "unsupported dtype")
    require(0 <= axis < x.ndim and vector.shape == (x.shape[axis],))
    shape = [size if dim == axis else 1 for dim, size in enumerate(x.shape)]
    return vector.view(shape, vector.strides * x.ndim)


def quantize(
    plan: Builder, formula: Function, x: Tensor, parameters: Sequence[Operand], with_mask: bool = True
) -> list[Tensor]:
    require(opmath(x.dtype) is torch.float32, "unsupported dtype")
    require(x.numel, "empty")
    results = [plan.output(x.shape, dtype, strides_like(x)) for dtype in [x.dtype, *[torch.bool] * with_mask]]
    dtypes = (torch.float32,) * (1 + len(parameters))
    pointwise.apply(
        plan, Functor(formula, dtypes, dtypes, zeroed=formula is fake_quantize_checked), results, [x, *parameters]
    )
    return results


@op("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(plan: Builder, x: Tensor, scale: Number, zero_point: int, low: int, high: int) -> list[Tensor]:
    check_levels(low, high)
    require(low <= zero_point <= high)
    return quantize(plan, fake_quantize, x, [scale, zero_point, low, high])


@op("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def per_tensor_on_device(
    plan: Builder, x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int
) -> list[Tensor]:
    check_levels(low, high)
    parameters = single(scale, torch.float32), single(zero_point, torch.int32), single(enabled, torch.int64)
    return quantize(plan, fake_quantize_if, x, [*parameters, low, high])


@op("fake_quantize_per_channel_affine_cachemask")
def per_channel(
    plan: Builder, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int
) -> list[Tensor]:
    """PyTorch checks the zero points on the host. Our kernel does, so the zeros past the end must pass too."""
    check_levels(low, high)
    require(low <= 0 <= high, "unsupported range")
    parameters = along(x, axis, scale, torch.float32), along(x, axis, zero_point, torch.int32)
    return quantize(plan, fake_quantize_checked, x, [*parameters, low, high])
