"""Functions of a complex number, with the values that PyTorch's CUDA kernels give at zeros and infinities."""

from __future__ import annotations

import torch
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.complex_formulas import complex_formula
from tritops.engines.elementwise.complex_parts import Complex, is_nonzero
from tritops.engines.language import INFINITY, Tile, constant, divide, is_finite, square_root
from tritops.ops.complex_numbers.arithmetic import where
from tritops.ops.complex_numbers.construction import polar


@complex_formula(layout=torch.preserve_format)
def abs_(z: Complex) -> Tile:
    return libdevice.hypot(z.real, z.imag)


@complex_formula(layout=torch.contiguous_format)
def angle(z: Complex) -> Tile:
    return libdevice.atan2(z.imag, z.real)


@complex_formula(exact_out=True)
def sgn(z: Complex) -> Complex:
    radius, zero = abs_(z), constant(0, z.real)
    return where(is_nonzero(z), Complex(divide(z.real, radius), divide(z.imag, radius)), Complex(zero, zero))


@complex_formula()
def exp(z: Complex) -> Complex:
    radius = libdevice.exp(z.real)
    has_no_direction = (tl.abs(z.real) == INFINITY) & ~is_finite(z.imag)
    limit = Complex(radius, tl.where(z.real < 0, radius, z.imag * 0))
    return where(z.imag == 0, Complex(radius, z.imag), where(has_no_direction, limit, polar(radius, z.imag)))


@complex_formula()
def log(z: Complex) -> Complex:
    return Complex(libdevice.log(abs_(z)), angle(z))


@complex_formula()
def sqrt(z: Complex) -> Complex:
    """By polar coordinates, so the error of either part is relative to the magnitude of the whole."""
    root = polar(square_root(abs_(z)), angle(z) * 0.5)
    infinity, vanishing = constant(INFINITY, z.real), z.imag * 0
    root = where(z.real == INFINITY, Complex(infinity, vanishing), root)
    root = where(z.real == -INFINITY, Complex(tl.abs(vanishing), libdevice.copysign(infinity, z.imag)), root)
    return where(tl.abs(z.imag) == INFINITY, Complex(infinity, z.imag), root)
