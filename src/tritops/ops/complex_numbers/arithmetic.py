"""Complex sums, products, quotients and comparisons, in the steps that PyTorch's CUDA kernels take.

As there, a real operand is first given an imaginary part of zero, so that an infinity beside it makes a NaN.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise.complex_formulas import Coefficient, Substitute, Value, complex_formula
from tritops.engines.elementwise.complex_parts import Complex
from tritops.engines.language import INFINITY, Mask, constant, divide, is_finite
from tritops.ops.elementwise.arithmetic import neg as negated
from tritops.runtime.errors import require
from tritops.runtime.planning.specs import ComplexNumber, Number, Tensor


@complex_formula(exact_out=True)
def where(condition: Mask, x: Complex, y: Complex) -> Complex:
    return Complex(tl.where(condition, x.real, y.real), tl.where(condition, x.imag, y.imag))


@complex_formula()
def eq(x: Complex, y: Complex) -> Mask:
    return (x.real == y.real) & (x.imag == y.imag)


@complex_formula()
def ne(x: Complex, y: Complex) -> Mask:
    return (x.real != y.real) | (x.imag != y.imag)


@complex_formula(exact_out=True)
def neg(z: Complex) -> Complex:
    return Complex(negated(z.real), negated(z.imag))


@complex_formula()
def mul(x: Complex, y: Complex) -> Complex:
    """Compilers fuse one product of each part in PyTorch's, so two that overflow give an infinity and no NaN."""
    return Complex(tl.fma(x.real, y.real, negated(x.imag * y.imag)), tl.fma(x.real, y.imag, x.imag * y.real))


def _is_bool(x: Value) -> bool:
    return x.kind is bool if isinstance(x, Number) else isinstance(x, Tensor) and x.dtype is torch.bool


def _check_alpha(part: torch.dtype, x: Value, y: Value, alpha: Value) -> None:
    require(not _is_bool(alpha))


@complex_formula(rule=_check_alpha)
def add(x: Complex, y: Complex, alpha: Coefficient) -> Complex:
    scaled = mul(alpha, y)
    return Complex(x.real + scaled.real, x.imag + scaled.imag)


def _check_subtraction(part: torch.dtype, x: Value, y: Value, alpha: Number | ComplexNumber) -> None:
    require(not any(map(_is_bool, (x, y, alpha))))
    # PyTorch negates alpha in its own type, which decides the sign of a zero in it.
    require(not (alpha.imag if isinstance(alpha, ComplexNumber) else alpha).equals(0), "unsupported argument")


@complex_formula(rule=_check_subtraction)
def sub(x: Complex, y: Complex, alpha: Coefficient) -> Complex:
    return add(x, y, Complex(negated(alpha.real), 0 - alpha.imag))


@complex_formula(rule=_check_subtraction, layout=(1, 0))
def rsub(x: Complex, y: Complex, alpha: Coefficient) -> Complex:
    return sub(y, x, alpha)


def _choose_division(part: torch.dtype, x: Value, y: Value) -> Substitute | None:
    """A number is inverted in fp64, whatever the dtype."""
    if isinstance(y, Tensor):
        return None
    return Substitute(_times_inverse if part is torch.float64 else _times_rounded_inverse, torch.float64)


@complex_formula(rule=_choose_division)
def div(x: Complex, y: Complex) -> Complex:
    """Smith's method, which scales by the divisor's larger part so that no square overflows."""
    real_is_larger = tl.abs(y.real) >= tl.abs(y.imag)
    larger, smaller = tl.where(real_is_larger, y.real, y.imag), tl.where(real_is_larger, y.imag, y.real)
    ratio = divide(smaller, larger)
    scale = divide(constant(1, ratio), larger + smaller * ratio)
    real = tl.where(real_is_larger, x.real + x.imag * ratio, x.real * ratio + x.imag) * scale
    imag = tl.where(real_is_larger, x.imag - x.real * ratio, x.imag * ratio - x.real) * scale
    return where((y.real == 0) & (y.imag == 0), Complex(x.real * INFINITY, x.imag * INFINITY), Complex(real, imag))


@triton.jit
def _inverse(z: Complex) -> Complex:
    return div(Complex(constant(1, z.real), constant(0, z.real)), z)


@triton.jit
def _times_inverse(x: Complex, y: Complex) -> Complex:
    return mul(x, _inverse(y))


@triton.jit
def _rounded(z: Complex) -> Complex:
    return Complex(z.real.to(tl.float32), z.imag.to(tl.float32))


@triton.jit
def _times_rounded_inverse(x: Complex, y: Complex) -> Complex:
    return mul(_rounded(x), _rounded(_inverse(y)))


@complex_formula()
def reciprocal(z: Complex) -> Complex:
    """One infinite part gives two positive zeros."""
    real_alone = (tl.abs(z.real) == INFINITY) & is_finite(z.imag)
    imag_alone = (tl.abs(z.imag) == INFINITY) & is_finite(z.real)
    zero = constant(0, z.real)
    return where(real_alone | imag_alone, Complex(zero, zero), _inverse(z))
