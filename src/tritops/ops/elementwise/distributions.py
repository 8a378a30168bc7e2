"""The Cauchy, geometric and log-normal distributions, and uniform integers. On NVIDIA the numbers are PyTorch's.

In a formula, `u` is a uniform random number between 0 and 1, and `z` is a standard normal one. With CUDA set, it uses
the same approximate functions as PyTorch's fp32 kernels.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import Functor
from tritops.engines.language import Function, Scalar, Tile, divide
from tritops.engines.random import distribution, philox
from tritops.engines.random.philox import PI
from tritops.ops.random import fill_with, normal
from tritops.runtime.dtypes import FLOATS, LIMITS, NUMERIC
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

WIDE_SPAN = 1 << 28  # From here PyTorch draws 64 bits, since a remainder of 32 would favour some values by over 5%.


def _typed(plan: Builder, formula: Function, inputs: int, x: Tensor) -> Functor:
    approximates = distribution.matches_pytorch(plan) and x.dtype is not torch.float64
    return pointwise.typed(formula, inputs, distribution.precision(x.dtype), approximates)


@triton.jit
def cauchy(median: Scalar, sigma: Scalar, u: Tile, CUDA: tl.constexpr) -> Tile:
    if u.dtype == tl.float32:  # The tangent's poles are kept out of reach.
        u = tl.minimum(tl.maximum(u, 2.0**-23), 1 - 2.0**-23)
    if CUDA:
        tangent = libdevice.fast_tanf((u - 0.5) * PI)
    else:
        tangent = libdevice.tan((u - 0.5) * PI)
    return tl.fma(tangent, sigma, median)


@op("cauchy_")
def cauchy_(plan: Builder, x: Tensor, median: Number, sigma: Number, generator: None) -> Tensor:
    require(x.dtype in FLOATS and sigma.within(0, math.inf) and not sigma.equals(0))
    return fill_with(plan, x, _typed(plan, cauchy, 3, x), [median, sigma])


@triton.jit
def geometric(p: Scalar, u: Tile, CUDA: tl.constexpr) -> Tile:
    if CUDA:
        trials = divide(libdevice.fast_logf(u), libdevice.fast_logf(1 - p))
    else:
        trials = divide(libdevice.log(u), libdevice.log1p(-p))
    return tl.ceil(trials)


@op("geometric_")
def geometric_(plan: Builder, x: Tensor, p: Number, generator: None) -> Tensor:
    require(x.dtype in NUMERIC and p.within(0, 1) and not p.equals(0) and not p.equals(1))
    return fill_with(plan, x, _typed(plan, geometric, 2, x), [p])


@triton.jit
def log_normal(mean: Scalar, std: Scalar, z: Tile, CUDA: tl.constexpr) -> Tile:
    if CUDA:
        x = libdevice.fast_expf(normal(mean, std, z))
    else:
        x = libdevice.exp(normal(mean, std, z))
    return x


@op("log_normal_")
def log_normal_(plan: Builder, x: Tensor, mean: Number, std: Number, generator: None) -> Tensor:
    require(x.dtype in FLOATS and std.within(0, math.inf) and not std.equals(0))
    return fill_with(plan, x, _typed(plan, log_normal, 3, x), [mean, std], philox.normal)


@triton.jit
def uniform_integer(first: Scalar, last: Scalar, bits: Tile) -> Tile:
    UNSIGNED: tl.constexpr = tl.uint64 if bits.dtype == tl.int64 else tl.uint32
    return first + (bits.to(UNSIGNED) % (last - first + 1).to(UNSIGNED)).to(tl.int64)


def whole_numbers(dtype: torch.dtype) -> tuple[int, int]:
    """The range in which a dtype holds every whole number."""
    if dtype in FLOATS:
        most = round(2 / torch.finfo(dtype).eps)
        return -most, most
    least, greatest = LIMITS.get(dtype, (0, 1))
    return int(least), int(greatest)


# The overload without bounds stays with PyTorch, because the executors draw their seeds with it.
@op("random_.from")
def random_(plan: Builder, x: Tensor, first: int, end: int | None, generator: None) -> Tensor:
    least, most = whole_numbers(x.dtype)
    last = most if end is None else end - 1
    require(least <= first <= last <= most and first < most, "unsupported range")
    require(end is not None or first > LIMITS[torch.int64][0], "unsupported range")
    bits = torch.int64 if last - first + 1 >= WIDE_SPAN else torch.int32
    dtypes = torch.int64, torch.int64, bits
    return fill_with(plan, x, Functor(uniform_integer, dtypes, dtypes), [first, last], philox.integers, bits)


@op("random_.to")
def random_below_(plan: Builder, x: Tensor, end: int, generator: None) -> Tensor:
    return random_(plan, x, 0, end, generator)
