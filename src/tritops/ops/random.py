"""Random numbers, on PyTorch's generator: the same seed gives the same values, though not those of PyTorch's kernels.

A planner never sees its `generator=`. The executors draw from it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines import noise, pointwise, sampling
from tritops.engines.language import TYPES, Mask, Scalar, Tile, convert, widen
from tritops.engines.layout import broadcast
from tritops.engines.noise import precision, standard_normal
from tritops.engines.pointwise import Maths, Operand
from tritops.engines.sampling import check_probabilities
from tritops.runtime.builder import INT32_LIMIT, Builder
from tritops.runtime.dtypes import FLOATS, INTEGERS, LIMITS
from tritops.runtime.errors import require
from tritops.runtime.registry import op
from tritops.runtime.specs import Number, Tensor

MAX_CATEGORIES = 1 << 24  # PyTorch's limit.
# Up to here a dtype holds every whole number. CUDA has no permutations in bf16.
LARGEST_INDEX = {torch.float16: 2**11, torch.float32: 2**24, torch.float64: 2**53}


def _fill(plan: Builder, x: Tensor, formula: Any, *inputs: Operand, asserts: bool = False) -> Tensor:
    pointwise.check_overlap(x, [])
    dtypes = (precision(x.dtype),) * (len(inputs) + 1) + (torch.bool,) * asserts
    noise.apply(plan, Maths(formula, dtypes, dtypes), [x], inputs)
    return x


@triton.jit
def uniform(low: Scalar, high: Scalar, u: Tile, DTYPE: tl.constexpr) -> Tile:
    """As on CUDA, a value that rounds to the upper bound wraps round to the lower one."""
    x = widen(convert(low + u * (high - low), DTYPE))
    return tl.where(x < high, x, low)


@op("uniform_", exact=("from", "to"))  # Landmarks cannot tell which of two bounds is the lower.
def uniform_(plan: Builder, x: Tensor, low: float, high: float, generator: None) -> Tensor:
    require(x.dtype in FLOATS, "unsupported dtype")
    least, most = LIMITS[x.dtype]
    require(least <= low <= high <= most and high - low <= most)
    pointwise.check_overlap(x, [])
    wide = precision(x.dtype)
    noise.apply(plan, Maths(uniform, (x.dtype, x.dtype, wide), (wide,) * 3, (TYPES[x.dtype],)), [x], [low, high])
    return x


@triton.jit
def normal(mean: Tile, std: Scalar, u: Tile) -> Tile:
    return mean + std * standard_normal(u)


@op("normal_")
def normal_(plan: Builder, x: Tensor, mean: Tensor | Number, std: Number, generator: None) -> Tensor:
    require(x.dtype in FLOATS and std.within(0, math.inf))
    return _fill(plan, x, normal, mean, std)


@op("normal.Tensor_float")  # A tensor of deviations is left alone: PyTorch checks it on the host.
def normal_around(plan: Builder, mean: Tensor, std: Number, generator: None) -> Tensor:
    return normal_(plan, plan.output(mean.shape, mean.dtype), mean, std, generator)


@triton.jit
def exponential(rate: Scalar, u: Tile) -> Tile:
    return tl.log(u) * (-1 / rate)


@op("exponential_")
def exponential_(plan: Builder, x: Tensor, rate: Number, generator: None) -> Tensor:
    require(x.dtype in FLOATS and rate.within(0, math.inf) and not rate.equals(0))
    return _fill(plan, x, exponential, rate)


@triton.jit
def bernoulli(p: Scalar, u: Tile) -> Tile:
    return (u < p).to(tl.float32)


@triton.jit
def bernoulli_each(p: Tile, u: Tile, exists: Mask) -> Tile:
    check_probabilities((p >= 0) & (p <= 1), exists)
    return bernoulli(p, u)


@op("bernoulli_.float", "bernoulli_.Tensor")
def bernoulli_(plan: Builder, x: Tensor, p: Tensor | Number, generator: None) -> Tensor:
    if isinstance(p, Number):
        require(p.within(0, 1))
        return _fill(plan, x, bernoulli, p)
    require(p.dtype in FLOATS and broadcast([x, p]) == x.shape)
    return _fill(plan, x, bernoulli_each, p, asserts=True)


@op("bernoulli")
def bernoulli_like(plan: Builder, p: Tensor, generator: None) -> Tensor:
    return bernoulli_(plan, plan.output(p.shape, p.dtype), p, generator)


@op("multinomial")
def multinomial(plan: Builder, p: Tensor, samples: int, replacement: bool, generator: None) -> Tensor:
    require(p.dtype in FLOATS and p.ndim in (1, 2) and samples > 0)
    require(p.numel, "empty")
    require(p.shape[-1] <= MAX_CATEGORIES and (replacement or samples <= p.shape[-1]))
    result = plan.output((*p.shape[:-1], samples), torch.int64)
    draw = sampling.categories if replacement or samples == 1 else sampling.distinct_categories
    draw(plan, *(x if x.ndim == 2 else x.unsqueeze(0) for x in (result, p)))
    return result


@op("randperm", "randperm.generator", "randperm.out", "randperm.generator_out")
def randperm(plan: Builder, count: int, *options: Any) -> Tensor:
    dtype, _, _, pin_memory = (plan.outs[0].dtype, None, None, False) if plan.outs else options[-4:]
    dtype = dtype or torch.int64
    require(dtype in INTEGERS or dtype in LARGEST_INDEX, "unsupported dtype")
    require(0 <= count <= LARGEST_INDEX.get(dtype, LIMITS[dtype][1]) + 1 and not pin_memory)
    require(count < INT32_LIMIT, "too many elements")
    result = plan.output((count,), dtype)
    sampling.permutation(plan, result)
    return result
