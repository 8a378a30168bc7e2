"""Quantization to int8, or to float8_e4m3fn, with a scale for each row, group of columns or tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import INFINITY, Function, Mask, Scalar, Tile, Tuple, constant, divide, larger, smaller
from tritops.engines.low_precision.float8 import encode
from tritops.engines.reduction import reduce, rows
from tritops.engines.reduction.combiners import MAXIMUM, Combiner
from tritops.ops.serving.activations import check_halves, glu_in_torch, halves, swiglu
from tritops.ops.serving.declaration import ACTIVATION_DTYPES, AnyTensor, checked_op, expect
from tritops.runtime.planning.builder import Argument, Builder, number
from tritops.runtime.planning.specs import Number, Tensor, dense_strides

SCALING = "ScalarType dtype, SymInt? group, float floor, Tensor? bound, bool power_of_two, bool column_major"

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}
_LARGEST_FP8 = tl.constexpr(LARGEST[FP8])
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it rounds to a whole number, and leaves that in the low bits.


class Scaling(NamedTuple):
    """A scale is its group's largest magnitude, at most `bound` and at least `floor`, over the largest code."""

    dtype: torch.dtype
    group: int | None  # None is the whole row.
    floor: Any
    bound: Any
    power_of_two: bool  # Whether the scale is rounded up to one.
    column_major: bool

    def groups(self, width: int) -> tuple[int, int]:
        """Their number in a row, and their size."""
        return (1, width) if self.group is None else (width // self.group, self.group)


class Format(NamedTuple):
    """What the formulas are compiled for."""

    CODING: str
    POWER_OF_TWO: bool = False
    SOURCE: Function = pointwise.identity  # What to quantize, as a formula of the inputs.
    ROUNDED_TO: tl.dtype | None = None  # The dtype of a residual.


@triton.jit
def scale_for(magnitude: Tile, floor: Scalar, bound: Scalar, options: Format) -> Tile:
    largest = constant(127 if options.CODING == "int8" else _LARGEST_FP8, magnitude)
    scale = divide(larger(smaller(magnitude, bound), floor), largest)
    if options.POWER_OF_TWO:
        raised = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scale = tl.where(scale == scale, raised.to(tl.float32, bitcast=True), scale)
    return scale


@triton.jit
def codes_of(x: Tile, scale: Tile, CODING: tl.constexpr) -> Tile:
    """The nearest codes to `x / scale`, which saturate.

    A step of Newton's method makes a product with the inverse round as the quotient does, and costs far less.
    """
    inverse, limit = divide(constant(1, scale), scale), tl.abs(scale) * (2 * _LARGEST_FP8)
    x = larger(smaller(x, limit), -limit)
    estimate = x * inverse
    quotient = tl.fma(tl.fma(-estimate, scale, x), inverse, estimate)
    if CODING == "native fp8":
        codes = quotient.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif CODING == "fp8":
        codes = encode(quotient, MANTISSA_BITS=3, LEAST_EXPONENT=-6, LARGEST=_LARGEST_FP8)
    else:
        codes = (tl.minimum(tl.maximum(quotient, -128.0), 127.0) + _ROUNDER).to(tl.int32, bitcast=True)
    return codes


@triton.jit
def largest_of_tile(term: Tile, mask: Mask, count: Scalar) -> Tuple:
    return (tl.reduce(term, 1, larger, keep_dims=True),)


@triton.jit
def _magnitude(values: Tuple, extras: Tuple, options: Format) -> Tile:
    return tl.abs(options.SOURCE(values[0], *values[3:]))


@triton.jit
def quantize_rows(values: Tuple, statistics: Tuple, width: Scalar, options: Format) -> Tuple:
    x, floor, bound = values[:3]
    scale = scale_for(statistics[0], floor, bound, options)
    return codes_of(options.SOURCE(x, *values[3:]), scale, options.CODING), scale


_LARGEST_MAGNITUDE = Combiner(larger, reduce_tile=largest_of_tile)


def coding(plan: Builder, dtype: torch.dtype) -> str:
    """A device that multiplies fp8 also converts to it, in one instruction for the dozen of `encode`."""
    return "int8" if dtype is torch.int8 else "native fp8" if dtype in plan.device.float8_dots else "fp8"


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in LARGEST:
        raise TypeError(f"tritops quantizes to {FP8} or {torch.int8}, not to {dtype}")


def limits(scaling: Scaling) -> list[Tensor | Argument]:
    bound = scaling.bound.view(()) if scaling.bound else number(INFINITY.value, torch.float32)
    return [number(scaling.floor, torch.float32), bound]


def outputs_for(plan: Builder, x: Tensor, scaling: Scaling) -> list[Tensor]:
    """The codes and the scales."""
    shape = *x.shape[:-1], scaling.groups(x.shape[-1])[0]
    strides = dense_strides(shape, (1, 0) if scaling.column_major else None)
    return [plan.output(x.shape, scaling.dtype), plan.output(shape, torch.float32, strides)]


def apply(
    plan: Builder,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    scaling: Scaling,
    source: Function = pointwise.identity,
) -> None:
    """Quantize `source(*inputs)`. The first input has the full shape, and the others may have a single column."""
    codes, scales = outputs
    if not codes.numel:
        return
    count, size = scaling.groups(codes.shape[-1])

    def in_groups(x: Tensor) -> Tensor:
        if x.shape[-1] == 1:
            return x.unsqueeze(x.ndim)
        return x.view((*x.shape[:-1], count, size), (*x.strides[:-1], size * x.strides[-1], x.strides[-1]))

    first, *others = map(in_groups, inputs)
    options = Format(coding(plan, scaling.dtype), scaling.power_of_two, source)
    op = rows.RowOp(quantize_rows, _LARGEST_MAGNITUDE, _magnitude, options)
    rows.apply(
        plan, op, [in_groups(codes), scales.unsqueeze(scales.ndim)], [first, *limits(scaling), *others], codes.ndim
    )


def check_scaling(x: AnyTensor, width: int, scaling: Scaling) -> None:
    check_dtype(scaling.dtype)
    if scaling.group is not None and (scaling.group < 1 or width % scaling.group):
        raise ValueError(f"cannot cut rows of {width} into groups of {scaling.group}")
    if scaling.column_major and x.ndim != 2:
        raise ValueError(f"for column-major scales the input must be a matrix, not {tuple(x.shape)}")
    _check_single("scale_ub", scaling.bound)


def _check_single(name: str, x: AnyTensor | None) -> None:
    expect(name, x, [torch.float32], None if x is None else [1] * x.ndim)


def check_rows(x: AnyTensor) -> None:
    expect("the input", x, ACTIVATION_DTYPES, None)
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"the input must have rows that are not empty; found {tuple(x.shape)}")


def _check(x: AnyTensor, gated: bool, *scaling: Any) -> None:
    check_rows(x)
    if gated:
        check_halves(x, "silu")
    check_scaling(x, x.shape[-1] // (1 + gated), Scaling(*scaling))


def _codes_in_torch(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    quotient = x.new_empty(x.shape, dtype=torch.float32).copy_(x.float() / scale)
    return (quotient.clamp(-LARGEST[FP8], LARGEST[FP8]) if dtype is FP8 else quotient.round().clamp(-128, 127)).to(
        dtype
    )


def in_torch(x: torch.Tensor, scaling: Scaling) -> tuple[torch.Tensor, torch.Tensor]:
    groups = x.float().unflatten(-1, scaling.groups(x.shape[-1]))
    magnitude = groups.abs().amax(-1)
    magnitude = magnitude if scaling.bound is None else magnitude.minimum(scaling.bound.view(()))
    scales = magnitude.clamp(min=scaling.floor) / magnitude.new_full((), LARGEST[scaling.dtype])
    if scaling.power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    laid_out = scales.new_empty(scales.shape[::-1]).T if scaling.column_major else scales.new_empty(scales.shape)
    return _codes_in_torch(groups, scales[..., None], scaling.dtype).flatten(-2), laid_out.copy_(scales)


def _quantize_in_torch(x: torch.Tensor, gated: bool, *scaling: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return in_torch(glu_in_torch(x.float(), "silu") if gated else x, Scaling(*scaling))


@checked_op(f"quantize(Tensor x, bool gated, {SCALING}) -> (Tensor, Tensor)", _check, _quantize_in_torch, float8=True)
def quantize(plan: Builder, x: Tensor, gated: bool, *arguments: Any) -> list[Tensor]:
    inputs, scaling = halves(x) if gated else [x], Scaling(*arguments)
    outputs = outputs_for(plan, inputs[0], scaling)
    apply(plan, outputs, inputs, scaling, swiglu if gated else pointwise.identity)
    return outputs


def _check_static(x: AnyTensor, scale: AnyTensor, dtype: torch.dtype) -> None:
    check_dtype(dtype)
    expect("the input", x, ACTIVATION_DTYPES, None)
    _check_single("scale", scale)


def _static_in_torch(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _codes_in_torch(x, scale.view(()), dtype)


@checked_op(
    "quantize_static(Tensor x, Tensor scale, ScalarType dtype) -> Tensor", _check_static, _static_in_torch, float8=True
)
def quantize_static(plan: Builder, x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    codes = plan.output(x.shape, dtype)
    pointwise.apply(
        plan, pointwise.typed(codes_of, 2, torch.float32, coding(plan, dtype)), [codes], [x, scale.view(())]
    )
    return codes


@triton.jit
def _tensor_scale(state: Tuple, extras: Tuple, options: Format) -> Tuple:
    return (scale_for(state[0], *extras, options),)


def _scale_in_torch(x: torch.Tensor, floor: float) -> torch.Tensor:
    magnitude = torch.nn.functional.pad(x.flatten().abs().float(), (0, 1), value=floor).amax(0, keepdim=True)
    return magnitude / magnitude.new_full((), LARGEST[FP8])


@checked_op("fp8_scale(Tensor x, float floor) -> Tensor", lambda x, _: check_rows(x), _scale_in_torch)
def fp8_scale(plan: Builder, x: Tensor, floor: Number) -> Tensor:
    """One scale for the whole tensor."""
    scale = plan.output([1], torch.float32)
    source = x if x.numel else pointwise.fill(plan, plan.empty([1], x.dtype), 0.0)
    reduction = reduce.Reduction(MAXIMUM, torch.float32, _tensor_scale, _magnitude, Format("fp8"))
    extras = [number(limit, torch.float32) for limit in (floor, INFINITY.value)]
    reduce.apply(plan, reduction, [scale.view([1] * source.ndim)], [source], range(source.ndim), extras)
    return scale
