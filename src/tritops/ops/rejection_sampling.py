"""Gamma, Dirichlet, Poisson and binomial samples. They follow PyTorch's generator, but are never PyTorch's numbers."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.language import Mask, Scalar, Tile, Tuple, constant, larger, smaller
from tritops.engines.layout import at_least_1d, broadcast
from tritops.engines.random import rejection
from tritops.engines.random.distribution import precision
from tritops.engines.reduction import rows
from tritops.engines.reduction.combiners import ONLINE_SOFTMAX
from tritops.ops.reduction.softmax import softmax
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


def _result_like(plan: Builder, x: Tensor) -> Tensor:
    require(x.dtype in FLOATS, "unsupported dtype")
    require(x.numel, "empty")
    return plan.output(x.shape, x.dtype)


@triton.jit
def gamma(shape: Tile, key: Tile, exists: Mask, TINY: tl.constexpr) -> Tile:
    sample, log_factor = rejection.gamma(shape, key, exists)
    return larger(sample * libdevice.exp(log_factor), constant(TINY, sample))


@op("_standard_gamma")
def standard_gamma(plan: Builder, shape: Tensor, generator: None) -> Tensor:
    return rejection.apply(plan, gamma, _result_like(plan, shape), [shape], torch.finfo(shape.dtype).tiny)


@triton.jit
def log_gamma(shape: Tile, key: Tile, exists: Mask) -> Tile:
    """It is finite even for a shape of 0, so that a row of those has equal shares."""
    sample, log_factor = rejection.gamma(shape, key, exists)
    return larger(libdevice.log(sample) + log_factor, constant(-1e30, sample))


@triton.jit
def shares(values: Tuple, statistics: Tuple, width: Scalar, options: Tuple) -> Tuple:
    (share,) = softmax(values, statistics, width, options)
    least, most = options
    return (smaller(larger(share, constant(least, share)), constant(most, share)),)


@op("_sample_dirichlet")
def dirichlet(plan: Builder, concentration: Tensor, generator: None) -> Tensor:
    """The softmax of the logarithms of gamma samples, since a whole row of the samples themselves may underflow."""
    result, info = _result_like(plan, concentration), torch.finfo(concentration.dtype)
    logarithms = rejection.apply(plan, log_gamma, plan.empty(result.shape, precision(result.dtype)), [concentration])
    row_op = rows.RowOp(shares, ONLINE_SOFTMAX, options=(info.tiny, 1 - info.eps), may_split=True)
    rows.apply(plan, row_op, [at_least_1d(result)], [at_least_1d(logarithms)], max(result.ndim - 1, 0))
    return result


@triton.jit
def poisson(rate: Tile, key: Tile, exists: Mask) -> Tile:
    tl.device_assert((rate >= 0) | ~exists, "invalid Poisson rate, expected rate to be non-negative")
    return rejection.poisson(rate, key, exists)


@op("poisson")
def plan_poisson(plan: Builder, rate: Tensor, generator: None) -> Tensor:
    return rejection.apply(plan, poisson, _result_like(plan, rate), [rate])


@triton.jit
def binomial(count: Tile, p: Tile, key: Tile, exists: Mask) -> Tile:
    """It counts the rarer outcome. As in PyTorch, a count or a probability out of range is taken for the nearest."""
    is_certain = (count <= 0) | (p <= 0) | (p >= 1)
    rarer = rejection.binomial(tl.floor(count), smaller(p, 1 - p), key, exists & ~is_certain)
    return tl.where(count <= 0, 0, tl.where(p > 0.5, count - rarer, rarer))


@op("binomial")
def plan_binomial(plan: Builder, count: Tensor, p: Tensor, generator: None) -> Tensor:
    require(p.dtype is count.dtype and broadcast([count, p]) == count.shape)
    return rejection.apply(plan, binomial, _result_like(plan, count), [count, p])
