"""Random numbers, on PyTorch's generator. On NVIDIA they equal PyTorch's, except in multinomial and randperm.

A planner gets None for its `generator=`. The executors read that generator's state and advance it on each call.
In a formula, `u` is a uniform random number between 0 and 1, and `z` is a standard normal one.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import Functor, Operand
from tritops.engines.language import TYPES, Function, Mask, Scalar, Tile, constant, convert, divide, widen
from tritops.engines.layout import broadcast
from tritops.engines.random import distribution, permutation, philox, sampling
from tritops.engines.random.distribution import precision
from tritops.engines.random.sampling import check_probabilities
from tritops.runtime.dtypes import FLOATS, INTEGERS, LIMITS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import INT32_LIMIT, Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

MAX_CATEGORIES = 1 << 24  # PyTorch's limit.
# Up to here a dtype holds every whole number. CUDA has no permutations in bf16.
LARGEST_INDEX = {torch.float16: 2**11, torch.float32: 2**24, torch.float64: 2**53}
# PyTorch's kernel for a tensor of probabilities has a thread for every four, and asks for 10 words, rounded up.
BERNOULLI_TENSOR_LAYOUT = distribution.Layout(vector=4, increment=12)


def fill_with(
    plan: Builder,
    x: Tensor,
    functor: Functor,
    inputs: list[Operand],
    transform: Function = philox.uniform,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`dtype` is that of the random numbers, if they are not floats."""
    pointwise.check_overlap(x, [])
    distribution.require_match(plan, x.extent * x.dtype.itemsize < 2**31)  # PyTorch splits a larger call into several.
    dtype = dtype or precision(x.dtype)
    distribution.apply(plan, functor, [x], inputs, dtype, distribution.grid_stride(plan, x.numel, dtype), transform)
    return x


@triton.jit
def uniform(low: Scalar, high: Scalar, u: Tile, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> Tile:
    """A value that rounds to the upper bound wraps round to the lower one. CUDA's kernel rounds the span too."""
    if CUDA:
        x = widen(convert(tl.fma(u, widen(convert(high - low, DTYPE)), low), DTYPE))
        inside = x != high
    else:
        x = widen(convert(low + u * (high - low), DTYPE))
        inside = x < high
    return tl.where(inside, x, low)


@op("uniform_", exact=("from", "to"))  # Landmarks cannot tell which of two bounds is the lower.
def uniform_(plan: Builder, x: Tensor, low: float, high: float, generator: None) -> Tensor:
    require(x.dtype in FLOATS, "unsupported dtype")
    least, most = LIMITS[x.dtype]
    require(least <= low <= high <= most and high - low <= most)
    compute, options = precision(x.dtype), (TYPES[x.dtype], distribution.matches_pytorch(plan))
    return fill_with(plan, x, Functor(uniform, (x.dtype, x.dtype, compute), (compute,) * 3, options), [low, high])


@triton.jit
def normal(mean: Scalar, std: Scalar, z: Tile) -> Tile:
    return tl.fma(z, std, mean)


@op("normal_")
def normal_(plan: Builder, x: Tensor, mean: Number, std: Number, generator: None) -> Tensor:
    require(x.dtype in FLOATS and std.within(0, math.inf))
    return fill_with(plan, x, pointwise.typed(normal, 3, precision(x.dtype)), [mean, std], philox.normal)


@triton.jit
def normal_plus_mean(mean: Tile, std: Scalar, z: Tile, DTYPE: tl.constexpr) -> Tile:
    """PyTorch samples around zero, rounds, and then adds."""
    return widen(convert(normal(constant(0, z), std, z), DTYPE)) + mean


@op("normal.Tensor_float")  # A tensor of deviations stays with PyTorch, which checks it on the host.
def normal_with_means(plan: Builder, mean: Tensor, std: Number, generator: None) -> Tensor:
    require(mean.dtype in FLOATS and std.within(0, math.inf))
    functor = pointwise.typed(normal_plus_mean, 3, precision(mean.dtype), TYPES[mean.dtype])
    return fill_with(plan, plan.output(mean.shape, mean.dtype), functor, [mean, std], philox.normal)


@triton.jit
def exponential(rate: Scalar, u: Tile, CUDA: tl.constexpr) -> Tile:
    """The logarithm is kept below zero, so that no sample is zero."""
    if u.dtype == tl.float64:
        logarithm, gap = libdevice.log(u), constant(2.0**-53, u)
    elif CUDA:
        logarithm, gap = libdevice.fast_logf(u), constant(2.0**-24, u)
    else:
        logarithm, gap = tl.log(u), constant(2.0**-24, u)
    return divide(constant(-1, u), rate) * tl.where(u >= 1 - gap, -gap, logarithm)


@op("exponential_")
def exponential_(plan: Builder, x: Tensor, rate: Number, generator: None) -> Tensor:
    require(x.dtype in FLOATS and rate.within(0, math.inf) and not rate.equals(0))
    functor = pointwise.typed(exponential, 2, precision(x.dtype), distribution.matches_pytorch(plan))
    return fill_with(plan, x, functor, [rate])


@triton.jit
def bernoulli(p: Scalar, u: Tile) -> Tile:
    return (u < p).to(tl.float32)


@triton.jit
def bernoulli_tensor(p: Tile, u: Tile, exists: Mask) -> Tile:
    check_probabilities((p >= 0) & (p <= 1), exists)
    return (u <= p).to(tl.float32)


@op("bernoulli_.float", "bernoulli_.Tensor")
def bernoulli_(plan: Builder, x: Tensor, p: Tensor | Number, generator: None) -> Tensor:
    if isinstance(p, Number):
        require(p.within(0, 1))
        return fill_with(plan, x, pointwise.typed(bernoulli, 2, precision(x.dtype)), [p])
    require(p.dtype in FLOATS and broadcast([x, p]) == x.shape)
    pointwise.check_overlap(x, [])
    distribution.require_match(plan, x.numel and x.is_contiguous())
    dtypes = precision(x.dtype), precision(x.dtype), torch.bool
    functor = Functor(bernoulli_tensor, dtypes, dtypes)
    distribution.apply(plan, functor, [x], [p], torch.float32, BERNOULLI_TENSOR_LAYOUT)
    return x


@op("bernoulli")
def bernoulli_like(plan: Builder, p: Tensor, generator: None) -> Tensor:
    return bernoulli_(plan, plan.output(p.shape, p.dtype), p, generator)


@op("multinomial")
def multinomial(plan: Builder, p: Tensor, samples: int, replacement: bool, generator: None) -> Tensor:
    require(p.dtype in FLOATS and p.ndim in (1, 2) and samples > 0)
    require(p.numel, "empty")
    require(p.shape[-1] <= MAX_CATEGORIES and (replacement or samples <= p.shape[-1]))
    result = plan.output((*p.shape[:-1], samples), torch.int64)
    sample = sampling.with_replacement if replacement or samples == 1 else sampling.without_replacement
    sample(plan, *(x if x.ndim == 2 else x.unsqueeze(0) for x in (result, p)))
    return result


@op("randperm", "randperm.generator", "randperm.out", "randperm.generator_out")
def randperm(plan: Builder, count: int, *options: Any) -> Tensor:
    """The `options` are any generator and then, unless there is an `out=`, the dtype, layout, device and pinning."""
    dtype, _, _, pin_memory = (plan.outs[0].dtype, None, None, False) if plan.outs else options[-4:]
    dtype = dtype or torch.int64
    require(dtype in INTEGERS or dtype in LARGEST_INDEX, "unsupported dtype")
    require(0 <= count <= LARGEST_INDEX.get(dtype, LIMITS[dtype][1]) + 1 and not pin_memory)
    require(count < INT32_LIMIT, "too many elements")
    result = plan.output((count,), dtype)
    permutation.fill(plan, result)
    return result
