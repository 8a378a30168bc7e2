"""The logarithm of the gamma function, and its first two derivatives."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import Substitute, formula
from tritops.engines.language import INFINITY, NAN, TYPES, Tile, Tuple, anywhere, convert
from tritops.ops.special.coefficients import DIGAMMA_FAR, DIGAMMA_NEAR, LOG_FACTORIAL, LOG_GAMMA, STIRLING, TRIGAMMA
from tritops.ops.special.half_turns import cos_pi, sine_over_pi
from tritops.ops.special.polynomial import polynomial
from tritops.runtime.errors import require
from tritops.runtime.planning.specs import Tensor

STIRLING_FROM = tl.constexpr(4)  # Below this the terms of Stirling's formula cancel.
STIRLING_CONSTANT = tl.constexpr((math.log(2 * math.pi) - 1) / 2)
LOG_PI = tl.constexpr(math.log(math.pi))
# Digamma's positive zero is the sum of these. The first two are exact in fp32.
ROOT, ROOT_REST, ROOT_TAIL = map(tl.constexpr, (1.4616321325302124, 1.243815006546356e-08, -1.2654465062537432e-16))


@triton.jit
def from_near_two(x: Tile, LIMIT: tl.constexpr) -> Tuple:
    """For x from -1/2 to LIMIT, Gamma(x) is `exp(logarithm)` over the product if x < 3/2, and else times it."""
    whole = libdevice.nearbyint(x)
    rest = x - whole
    product = tl.where(whole == 0, x * (1 + x), tl.where(whole == 1, x, 1))
    for k in tl.static_range(2, LIMIT):
        product = tl.where(whole > k, product * (rest + k), product)
    return rest * polynomial(rest, LOG_GAMMA), product


@triton.jit
def stirling_error(x: Tile) -> Tile:
    """What the logarithm of Stirling's formula lacks."""
    reciprocal = libdevice.rsqrt(x * x)  # In half the instructions of a quotient.
    return reciprocal * polynomial(reciprocal * reciprocal, STIRLING)


@formula(to_float=True)
def lgamma(x: Tile) -> Tile:
    """Near zero it is the logarithm of a factorial, whose two zeros are factors. Stirling's formula shares the log."""
    z = tl.abs(x)
    logarithm, n = libdevice.log(z), tl.where(z < 1, z, z - 1)
    regular = n * (n - 1) * polynomial(n, LOG_FACTORIAL) + 0.0  # At 1 the product is -0.
    result = tl.where(z < 1, regular - logarithm, regular)
    if anywhere((x < 0) | (x >= STIRLING_FROM)):
        stirling = (z - 0.5) * (logarithm - 1) + (stirling_error(z) + STIRLING_CONSTANT)
        result = tl.where(z < STIRLING_FROM, result, stirling)
        if anywhere(x < 0):
            # A small z would make this product underflow, so its logarithm is added instead.
            product = tl.where(z < 0.5, 1, z) * sine_over_pi(x)
            mirrored = -libdevice.log(tl.abs(product)) - tl.where(z < 0.5, result + logarithm, result)
            result = tl.where(x < 0, tl.where(x == tl.floor(x), INFINITY, mirrored), result)
    return result


def _check_dimension(dtype: torch.dtype, x: Tensor, dimension: int, _: object) -> Substitute:
    require(dimension >= 1 and x.dtype is not torch.bool)
    return mvlgamma, int(dimension), TYPES[dtype]


@formula(to_float=True, rule=_check_dimension, layout=torch.contiguous_format)
def mvlgamma(x: Tile, DIMENSION: tl.constexpr, DTYPE: tl.constexpr = None) -> Tile:
    """As in PyTorch, each argument is rounded to the tensor's dtype, which decides whether it is a pole."""
    total = tl.zeros(x.shape, x.dtype)
    for k in range(DIMENSION):
        total += lgamma(convert(x - 0.5 * k, DTYPE).to(x.dtype))
    return total + DIMENSION * (DIMENSION - 1) / 4 * LOG_PI


@formula(to_float=True)
def digamma(x: Tile) -> Tile:
    z = tl.where(x < 0, 1 - x, x)
    reciprocal = 1 / z
    shifted = tl.where(z < 1, z + 1, z)
    near = (shifted - ROOT - ROOT_REST - ROOT_TAIL) * polynomial(shifted, DIGAMMA_NEAR)
    far = libdevice.log(z) - reciprocal * polynomial(reciprocal, DIGAMMA_FAR)
    result = tl.where(z < 1, near - reciprocal, tl.where(z < 2, near, far))
    if anywhere(x < 0):
        result = tl.where(x < 0, tl.where(x == tl.floor(x), NAN, result - cos_pi(x) / sine_over_pi(x)), result)
    return result


@triton.jit
def trigamma(x: Tile) -> Tile:
    z = tl.where(x < 0, 1 - x, x)
    first, second, rest = 1 / z, 1 / (z + 1), 1 / (z + 2)
    result = rest * polynomial(rest, TRIGAMMA) + second * second + first * first
    if anywhere(x < 0):
        cosecant = 1 / sine_over_pi(x)
        result = tl.where(x < 0, cosecant * cosecant - result, result)
    return result
