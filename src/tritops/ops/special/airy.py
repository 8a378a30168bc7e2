"""Airy's function, which oscillates on the left and decays on the right, both by 2/3 |x|^(3/2)."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.language import INFINITY, NAN, Tile, Tuple, constant, square_root
from tritops.ops.special.coefficients import AIRY_COSINE, AIRY_DECAY, AIRY_NEAR, AIRY_SINE
from tritops.ops.special.half_turns import PI, cos_pi, sine_over_pi
from tritops.ops.special.polynomial import polynomial, special

# Their sum is 2 / (3 pi), and the first is exact in fp32.
HALF_TURNS, HALF_TURNS_REST = map(tl.constexpr, (0.21220658719539642, 3.5937973576853348e-09))
VANISHES_FROM = tl.constexpr(128)  # Even in fp64.


@triton.jit
def _three_halves_power(x: Tile, root: Tile) -> Tuple:
    """The power, and its rounding error, which a phase or an exponent would magnify."""
    power = x * root
    return power, tl.fma(x, root, power * -1) + 0.5 * root * tl.fma(root * -1, root, x)


@special
def special_airy_ai(x: Tile) -> Tile:
    size = tl.abs(x)
    root = square_root(size)
    power, error = _three_halves_power(size, root)
    reciprocal = 1.5 / power

    whole_turns = libdevice.nearbyint(power * HALF_TURNS * 0.5)
    phase = tl.fma(power, constant(HALF_TURNS, x), -2 * whole_turns) + (power * HALF_TURNS_REST + error * HALF_TURNS)
    cosine, sine = cos_pi(phase), sine_over_pi(phase) * PI
    wave = polynomial(reciprocal, AIRY_COSINE) * cosine + polynomial(reciprocal, AIRY_SINE) * sine

    exponent = power * (2 / 3)
    exponent_error = (tl.fma(exponent, constant(-1.5, x), power) + error) * (2 / 3)
    decay = polynomial(reciprocal, AIRY_DECAY) * (1 - exponent_error) * libdevice.exp(exponent * -1)

    far = tl.where(x < 0, wave, tl.where(x > VANISHES_FROM, 0, decay)) * libdevice.rsqrt(root)
    return tl.where(x == INFINITY, NAN, tl.where((x >= -2) & (x <= 1), polynomial(x, AIRY_NEAR), far))
