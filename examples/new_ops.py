"""Three ops that tritops lacks, added from outside it and checked against PyTorch."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tritops
from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import Scalar, Tile, Tuple
from tritops.engines.layout import wrap_dim
from tritops.engines.reduction import combiners, reduce
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@formula(dtypes=FLOATS, rounds=True)
def hardshrink(x: Tile, bound: Scalar) -> Tile:
    return tl.where((x >= -bound) & (x <= bound), 0, x)


def check_bound(dtype: torch.dtype, x: Tensor, bound: Number) -> None:
    require(bound.within(0, math.inf) and not bound.equals(math.inf))


@formula(dtypes=FLOATS, rounds=True, rule=check_bound)
def softshrink(x: Tile, bound: Scalar) -> Tile:
    return tl.where(tl.abs(x) <= bound, 0, tl.where(x > 0, x - bound, x + bound))


@triton.jit
def zero_for_nan(values: Tuple, extras: Tuple, options: Tuple) -> Tile:
    (x,) = values
    return tl.where(x == x, x, 0)


@op("nansum")
def nansum(plan: Builder, x: Tensor, dims: list[int] | None, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    require(x.dtype in FLOATS and dtype in (None, x.dtype), "unsupported dtype")
    require(x.ndim and x.numel, "empty")
    reduced = [wrap_dim(dim, x.ndim) for dim in dims or range(x.ndim)]
    require(len(set(reduced)) == len(reduced))
    with_ones = [1 if dim in reduced else size for dim, size in enumerate(x.shape)]
    result = plan.output([size for dim, size in enumerate(with_ones) if keepdim or dim not in reduced], x.dtype)
    reduction = reduce.Reduction(combiners.SUM, opmath(x.dtype), term=zero_for_nan)
    reduce.apply(plan, reduction, [result.view(with_ones)], [x], reduced)
    return result


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    x = torch.randn(5, 300, 7, device="cuda" if on_gpu else "cpu").log()
    expected = x.hardshrink(0.3), F.softshrink(x, 0.3), x.nansum(1)
    with tritops.enabled(["hardshrink", "softshrink", "nansum"], backend=None if on_gpu else "interpreter"):
        found = x.hardshrink(0.3), F.softshrink(x, 0.3), x.nansum(1)
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=1e-5)
    print(tritops.stats())
