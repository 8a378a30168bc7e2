"""Complex tensors as real ones, so that the engines need not know them.

The pointwise engine moves a complex64 element as one int64, and so in whole vectors. No integer is as wide as a
complex128 element, whose parts it moves as two strided tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import TYPES, Function, Mask, Tile
from tritops.runtime.dtypes import PARTS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import ComplexNumber, Number, Tensor

MAX_OPERANDS = 3

Operand: TypeAlias = Tensor | Number | ComplexNumber | float


class Complex(NamedTuple):
    real: Tile
    imag: Tile


def leave_wide_parts(plan: Builder, x: Tensor) -> None:
    """The parts of complex128 move separately, where PyTorch moves whole elements."""
    plan.slower_if(x.dtype is torch.complex128, "complex128")


def is_complex(x: object) -> bool:
    return isinstance(x, ComplexNumber) or (isinstance(x, Tensor) and x.dtype in PARTS)


def as_real(x: Tensor) -> Tensor:
    """As `torch.view_as_real`."""
    strides = *[2 * stride for stride in x.strides], 1
    return Tensor(PARTS[x.dtype], (*x.shape, 2), strides, x.register, x.aligned, 2 * x.offset)


def planes(x: Tensor) -> list[Tensor]:
    """The real parts and the imaginary parts."""
    return as_real(x).permute([x.ndim, *range(x.ndim)]).unbind()


def _moved_as(x: Tensor) -> list[Tensor]:
    if x.dtype is torch.complex64:
        return [Tensor(torch.int64, x.shape, x.strides, x.register, x.aligned, x.offset)]
    return planes(x) if x.dtype in PARTS else [x]


class _Input(NamedTuple):
    value: pointwise.Operand
    dtype: torch.dtype


_ABSENT = _Input(0, torch.int64)


def _inputs(x: Operand, part: torch.dtype, as_is: torch.dtype | None) -> list[_Input]:
    """Every operand is two of the pointwise engine's inputs, which `_operand` puts together again."""
    if isinstance(x, ComplexNumber):
        values: Sequence[pointwise.Operand] = x.real, x.imag
    elif as_is:
        return [_Input(x, as_is), _ABSENT]
    elif isinstance(x, Tensor) and x.dtype is torch.complex64:
        return [_Input(_moved_as(x)[0], torch.int64), _ABSENT]
    else:
        values = planes(x) if isinstance(x, Tensor) and x.dtype in PARTS else (x, 0.0)
    require(all(value.fits(part) for value in values if isinstance(value, Number)), "scalar out of range")
    return [_Input(value, part) for value in values]


@triton.jit
def _from_bits(bits: Tile, PART: tl.constexpr) -> Tile:
    return bits.to(tl.int32).to(tl.float32, bitcast=True).to(PART)


@triton.jit
def _to_bits(part: Tile) -> Tile:
    return part.to(tl.float32).to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _operand(first: Tile, second: Tile, PART: tl.constexpr) -> Complex:
    if second.dtype.is_floating():
        operand = Complex(first, second)
    elif first.dtype == tl.int64:
        operand = Complex(_from_bits(first, PART), _from_bits(first >> 32, PART))
    else:
        operand = first
    return operand


@triton.jit
def on_complex(
    x_first: Tile,
    x_second: Tile,
    y_first: Tile,
    y_second: Tile,
    z_first: Tile,
    z_second: Tile,
    FORMULA: tl.constexpr,
    OPERANDS: tl.constexpr,
    PART: tl.constexpr,
    PACKS: tl.constexpr,
) -> Tile:
    """The pointwise engine's formula, around a complex one."""
    x, y, z = _operand(x_first, x_second, PART), _operand(y_first, y_second, PART), _operand(z_first, z_second, PART)
    if OPERANDS == 1:
        result = FORMULA(x)
    elif OPERANDS == 2:
        result = FORMULA(x, y)
    else:
        result = FORMULA(x, y, z)
    if PACKS:
        stored = _to_bits(result.real) | (_to_bits(result.imag) << 32)
    else:
        stored = result
    return stored


def apply(
    plan: Builder,
    formula: Function,
    part: torch.dtype,
    output: Tensor,
    operands: Sequence[Operand],
    as_is: Sequence[torch.dtype | None] = (None,) * MAX_OPERANDS,
) -> Tensor:
    """The formula gets each operand as a `Complex` of `part`, or else as a real tile of its dtype in `as_is`.

    It returns a `Complex` if the output is complex.
    """
    leave_wide_parts(plan, output)
    inputs = [each for x, dtype in zip(operands, as_is) for each in _inputs(x, part, dtype)]
    values, dtypes = zip(*inputs, *[_ABSENT] * (2 * MAX_OPERANDS - len(inputs)))
    options = formula, len(operands), TYPES[part], output.dtype is torch.complex64
    pointwise.apply(plan, pointwise.Functor(on_complex, dtypes, dtypes, options), _moved_as(output), values)
    return output


@triton.jit
def _same(z: Complex) -> Complex:
    return z


@triton.jit
def _real_part(z: Complex) -> Tile:
    return z.real


@triton.jit
def is_nonzero(z: Complex) -> Mask:
    return (z.real != 0) | (z.imag != 0)


def cast(plan: Builder, target: Tensor, source: Operand) -> Tensor:
    """At least one of the two is complex."""
    if target.dtype in PARTS:
        return apply(plan, _same, PARTS[target.dtype], target, [source])
    assert isinstance(source, Tensor)
    plan.leave_by_default("PyTorch warns of a cast from complex to real")
    return apply(plan, is_nonzero if target.dtype is torch.bool else _real_part, PARTS[source.dtype], target, [source])
