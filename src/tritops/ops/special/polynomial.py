"""What the special functions share: their dtypes, and polynomials with as many terms as a dtype needs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Tile, constant

NO_HALVES = frozenset({torch.float32, torch.float64})  # PyTorch has most special functions in these alone.

special = formula(dtypes=NO_HALVES, to_float=True)


@dataclass(frozen=True)
class Fit:
    """The coefficients of ascending powers of `x - centre`, for fp32 and for fp64.

    A kernel must call its methods through a local name, since Triton cannot hash a global's.
    """

    centre: float
    single: tuple[float, ...]
    double: tuple[float, ...]

    def degree(self, dtype: tl.dtype) -> int:
        return len(self.double if dtype == tl.float64 else self.single) - 1

    def coefficient(self, dtype: tl.dtype, power: int) -> float:
        return (self.double if dtype == tl.float64 else self.single)[power]


@triton.jit
def polynomial(x: Tile, FIT: tl.constexpr) -> Tile:
    DEGREE: tl.constexpr = FIT.value.degree(x.dtype)
    offset = x - FIT.value.centre
    total = constant(FIT.value.coefficient(x.dtype, DEGREE), x)
    for power in tl.static_range(DEGREE - 1, -1, -1):
        total = total * offset + FIT.value.coefficient(x.dtype, power)
    return total
