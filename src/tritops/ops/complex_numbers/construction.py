"""Complex tensors from their parts, from polar coordinates, and as conjugates."""

from __future__ import annotations

import torch
from triton.language.extra import libdevice

from tritops.engines.elementwise.complex_formulas import complex_formula
from tritops.engines.elementwise.complex_parts import Complex
from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Tile
from tritops.ops.elementwise.arithmetic import neg
from tritops.runtime.errors import require
from tritops.runtime.planning.specs import Tensor


def _check_parts(part: torch.dtype, first: Tensor, second: Tensor) -> None:
    require(first.dtype is second.dtype, "dtypes differ")


@complex_formula(is_new=True, exact_out=True, rule=_check_parts)
def complex_(real: Tile, imag: Tile) -> Complex:
    return Complex(real, imag)


@complex_formula(is_new=True, exact_out=True, rule=_check_parts)
def polar(radius: Tile, angle: Tile) -> Complex:
    return Complex(radius * libdevice.cos(angle), radius * libdevice.sin(angle))


@complex_formula(exact_out=True)
def conj_physical(z: Complex) -> Complex:
    """PyTorch composes the functional form from the one with `out=`."""
    return Complex(z.real, neg(z.imag))


@formula("conj_physical", same_dtype=True)
def real_conjugate(x: Tile) -> Tile:
    return x
