"""Samplers that take as many random numbers as they need: gamma, Poisson and binomial.

Each element gets a `key` of 64 random bits, which seeds a Philox stream of its own. So a call advances the generator by
a fixed amount, and a sample does not depend on how long its neighbours take. A tile loops until all its elements are
done, and each test is written so that NaN ends the loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.pointwise import Functor
from tritops.engines.language import Function, Mask, Scalar, Tile, Tuple, square_root
from tritops.engines.random import distribution, philox
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

PER_THREAD = 2  # One counter's keys. Eight elements would spill registers, and wait longer for the slowest.
_LEAST_MEAN = tl.constexpr(10)  # Hörmann's hats hold from this mean on. Below it, counting arrivals is quick.
_TWO_PI = tl.constexpr(2 * math.pi)
_FIRST_STIRLING_ERROR = tl.constexpr(1 - math.log(2 * math.pi) / 2)
_OWN, _SPARE, _ARRIVALS = map(tl.constexpr, range(3))  # An element's independent streams.


@triton.jit
def _keys(bits: Tuple, DTYPE: tl.constexpr, CURAND: tl.constexpr) -> Tuple:
    a, b, c, d = bits
    return a.to(DTYPE) << 32 | b.to(DTYPE), c.to(DTYPE) << 32 | d.to(DTYPE)


def apply(plan: Builder, formula: Function, result: Tensor, inputs: Sequence[Tensor], *options: object) -> Tensor:
    """The formula takes the inputs, the keys and a mask of the elements that exist."""
    dtypes = (*[distribution.precision(result.dtype)] * len(inputs), torch.int64, torch.bool)
    functor = Functor(formula, dtypes, dtypes, options)
    distribution.apply(plan, functor, [result], inputs, torch.int64, distribution=_keys, per_thread=PER_THREAD)
    return result


@triton.jit
def _words(key: Tile, stream: tl.constexpr, attempt: Scalar) -> Tuple:
    zero = tl.zeros(key.shape, tl.uint32)
    return tl.philox(key, zero + attempt, zero + stream, zero, zero)


@triton.jit
def _any(mask: Mask) -> Scalar:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _deviance(x: Tile, mean: Tile, excess: Tile) -> Tile:
    """`x log(x / mean) - excess`, where the excess is `x - mean`. Near the mean it takes Loader's series."""
    v = excess / (x + mean)
    square = v * v
    series = excess * v + 2 * x * v * square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square / 9)))
    return tl.where(square < 0.01, series, x * tl.log(x / mean) - excess)


@triton.jit
def _log_poisson(k: Tile, mean: Tile, excess: Tile) -> Tile:
    """The logarithm of the probability of k, by Stirling's series."""
    inverse = 1 / k
    square = inverse * inverse
    error = tl.where(k == 1, _FIRST_STIRLING_ERROR, inverse * (1 / 12 - square * (1 / 360 - square / 1260)))
    return tl.where(k == 0, -mean, -_deviance(k, mean, excess) - error - tl.log(_TWO_PI * k) / 2)


@triton.jit
def gamma(shape: Tile, key: Tile, pending: Mask) -> Tuple:
    """Marsaglia and Tsang's method. The sample is the first result times the exponential of the second, which is 0 for
    a shape of 1 or more, and may lie far below the least float's logarithm for a smaller one."""
    shape = tl.where(pending, shape, 1)
    d = tl.where(shape < 1, shape + 1, shape) - 1 / 3
    spread = 1 / (3 * square_root(d))
    sample, attempt = tl.where(shape >= 0, d, float("nan")), 0
    pending &= (shape >= 0) & (shape < float("inf"))
    while _any(pending):
        bits = _words(key, _OWN, attempt)
        step = spread * philox.normal(bits, d.dtype, False)[0]
        if d.dtype == tl.float64:  # The normal number took all four words.
            bits = _words(key, _SPARE, attempt + 1)
        uniforms = philox.uniform(bits, d.dtype, False)
        growth = d * step * (3 + step * (3 + step))  # Rounding 1 + step would blur a large shape's samples.
        proposal = tl.where(step > -0.25, d + growth, d * (1 + step) * (1 + step) * (1 + step))
        log_ratio = 4.5 * d * step * step - _deviance(d, proposal, -growth)
        sample = tl.where(pending, proposal, sample)
        pending &= (step <= -1) | (tl.log(uniforms[len(uniforms) - 1]) > log_ratio)
        attempt += 1
    u = philox.uniform(_words(key, _SPARE, 0), d.dtype, False)[0]
    return sample, tl.where(shape < 1, libdevice.log(u) / tl.abs(shape), 0)


@triton.jit
def _arrivals(rate: Tile, horizon: Tile, key: Tile, pending: Mask, WHOLE: tl.constexpr) -> Tile:
    """Counts exponential waits, or WHOLE and so geometric ones, up to the horizon. A short wait comes of a small
    uniform number, whose spacing is finest, so that rare events keep their probability."""
    count, time, attempt = tl.zeros(key.shape, rate.dtype), tl.zeros(key.shape, rate.dtype), 0
    while _any(pending):
        uniforms = philox.uniform(_words(key, _ARRIVALS, attempt), rate.dtype, False)
        for k in tl.static_range(len(uniforms)):
            wait = -libdevice.log1p(-uniforms[k]) / rate
            time += tl.ceil(wait) if WHOLE else wait
            pending &= time <= horizon
            count += pending.to(rate.dtype)
        attempt += 1
    return count


@triton.jit
def _proposal(a: Tile, b: Tile, centre: Tile, key: Tile, attempt: Scalar) -> Tuple:
    """Hörmann's transformed rejection: a whole number near the centre, and the log of a random height under the hat."""
    u, v = philox.uniform(_words(key, _OWN, attempt), b.dtype, False)[:2]
    margin = tl.minimum(u, 1 - u)
    return tl.floor((2 * a / margin + b) * (u - 0.5) + centre), tl.log(v / (a / (margin * margin) + b))


@triton.jit
def poisson(mean: Tile, key: Tile, exists: Mask) -> Tile:
    """Hörmann's PTRS. Proposals are offsets from the mean's whole part, which stay exact however large that is."""
    mean = tl.where(exists, mean, 0)
    sample = tl.where(mean < _LEAST_MEAN, _arrivals(mean, 1, key, (mean > 0) & (mean < _LEAST_MEAN), False), mean)
    whole, b = tl.floor(mean), 0.931 + 2.53 * square_root(mean)
    a, log_area = -0.059 + 0.02483 * b, tl.log(1.1239 + 1.1328 / (b - 3.4))
    pending, attempt = (mean >= _LEAST_MEAN) & (mean < float("inf")), 0
    while _any(pending):
        offset, log_height = _proposal(a, b, mean - whole + 0.43, key, attempt)
        sample = tl.where(pending, whole + offset, sample)
        pending &= (sample < 0) | (log_height + log_area > _log_poisson(sample, mean, offset - (mean - whole)))
        attempt += 1
    return sample


@triton.jit
def _log_binomial(k: Tile, trials: Tile, mean: Tile, excess: Tile) -> Tile:
    """Up to a constant: the successes and the failures are Poisson, given their sum."""
    return _log_poisson(k, mean, excess) + _log_poisson(trials - k, trials - mean, -excess)


@triton.jit
def binomial(trials: Tile, p: Tile, key: Tile, exists: Mask) -> Tile:
    """Hörmann's BTRS, for a p of at most one half."""
    mean = tl.where(exists, trials * p, 0)
    few = _arrivals(-libdevice.log1p(-tl.where(exists, p, 0)), trials, key, (mean > 0) & (mean < _LEAST_MEAN), True)
    sample, whole, deviation = tl.where(mean < _LEAST_MEAN, few, mean), tl.floor(mean), square_root(mean * (1 - p))
    b, fraction = 1.15 + 2.53 * deviation, mean - whole
    a, mode = -0.0873 + 0.0248 * b + 0.01 * p, tl.floor(fraction + p)
    log_area = tl.log((2.83 + 5.1 / b) * deviation) + _log_binomial(whole + mode, trials, mean, mode - fraction)
    pending, attempt = (mean >= _LEAST_MEAN) & (mean < float("inf")), 0
    while _any(pending):
        offset, log_height = _proposal(a, b, fraction + 0.5, key, attempt)
        sample = tl.where(pending, whole + offset, sample)
        too_high = log_height + log_area > _log_binomial(sample, trials, mean, offset - fraction)
        pending &= (sample < 0) | (sample > trials) | too_high
        attempt += 1
    return sample
