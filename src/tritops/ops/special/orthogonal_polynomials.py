"""The polynomials of Chebyshev, Hermite, Laguerre and Legendre, of a degree that may differ from lane to lane."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.elementwise.formulas import formula
from tritops.engines.language import NAN, Mask, Tile, anywhere, divide, square_root
from tritops.ops.special.half_turns import PI, cos_pi, is_odd, sinc
from tritops.ops.special.polynomial import NO_HALVES

STEPS = tl.constexpr(4)  # Between two of a program's votes on whether to go on.
CLOSED_FROM = tl.constexpr(9)  # From this degree on, Chebyshev's closed forms are quicker than the recurrence.
ASYMPTOTIC_FROM = tl.constexpr(8192)  # From this degree on, two terms give Legendre's value at zero, even in fp64.
SATURATED = tl.constexpr(2.0**63)  # Stands for the largest int64, which no float holds.

family = formula(dtypes=NO_HALVES, to_float=True, loops=True)


@triton.jit
def _degree(n: Tile) -> Tile:
    """As PyTorch casts it to int64. Past that range NVIDIA's GPUs saturate, and an x86 CPU gives a negative degree."""
    return tl.where((n == n) & (n.to(tl.int64) >= 0), tl.minimum(libdevice.trunc(n), SATURATED), -1)


@triton.jit
def _is_odd_degree(degree: Tile) -> Mask:
    return is_odd(degree) | (degree == SATURATED)


@triton.jit
def _recurrence(x: Tile, degree: Tile, first: Tile, NEXT: tl.constexpr) -> Tile:
    """`first` is the polynomial of degree one. A lane that has overflowed to NaN keeps no other waiting.

    For a saturated degree, PyTorch's loop ends in that way or not at all.
    """
    x, degree = tl.broadcast(x, degree)
    previous, current = tl.full(x.shape, 1, x.dtype), tl.where(degree == SATURATED, NAN, first)
    last, k = tl.where(degree == SATURATED, 0, degree).to(tl.int64), tl.full((), 1, tl.int64)
    while anywhere((k < last) & (current == current)):
        for _ in tl.static_range(STEPS):
            previous, current = current, tl.where(k < last, NEXT(x, k.to(x.dtype), current, previous), current)
            k += 1
    return tl.where(degree < 0, 0, tl.where(degree == 0, 1, current))


@triton.jit
def _next_chebyshev(x: Tile, k: Tile, current: Tile, previous: Tile) -> Tile:
    return (x + x) * current - previous


@triton.jit
def _closed_form(x: Tile, degree: Tile, KIND: tl.constexpr) -> Tile:
    """For |x| up to 1. The angle is that of |x|, which keeps it from pi, and mirroring swaps the last two kinds."""
    angle = libdevice.acos(tl.abs(x)) * (1 / PI)
    if KIND == "t":
        value = cos_pi(degree * angle)
    elif KIND == "u":
        value = (degree + 1) * divide(sinc((degree + 1) * angle), sinc(angle))
    else:
        third = divide(cos_pi((degree + 0.5) * angle), cos_pi(0.5 * angle))
        fourth = (2 * degree + 1) * divide(sinc((degree + 0.5) * angle), sinc(0.5 * angle))
        value = tl.where(x < 0 if KIND == "v" else x >= 0, fourth, third)
    return tl.where((x < 0) & _is_odd_degree(degree), -value, value)


@triton.jit
def _chebyshev(x: Tile, n: Tile, first: Tile, KIND: tl.constexpr) -> Tile:
    degree = _degree(n)
    closed = (degree >= CLOSED_FROM) & (tl.abs(x) <= 1)
    value = _recurrence(x, tl.where(closed, 0, degree), first, _next_chebyshev)
    if anywhere(closed):
        value = tl.where(closed, _closed_form(x, degree, KIND), value)
    return value


@family
def special_chebyshev_polynomial_t(x: Tile, n: Tile) -> Tile:
    return _chebyshev(x, n, x, "t")


@family
def special_chebyshev_polynomial_u(x: Tile, n: Tile) -> Tile:
    return _chebyshev(x, n, 2 * x, "u")


@family
def special_chebyshev_polynomial_v(x: Tile, n: Tile) -> Tile:
    return _chebyshev(x, n, 2 * x - 1, "v")


@family
def special_chebyshev_polynomial_w(x: Tile, n: Tile) -> Tile:
    return _chebyshev(x, n, 2 * x + 1, "w")


@family
def special_shifted_chebyshev_polynomial_t(x: Tile, n: Tile) -> Tile:
    return special_chebyshev_polynomial_t(2 * x - 1, n)


@family
def special_shifted_chebyshev_polynomial_u(x: Tile, n: Tile) -> Tile:
    return special_chebyshev_polynomial_u(2 * x - 1, n)


@family
def special_shifted_chebyshev_polynomial_v(x: Tile, n: Tile) -> Tile:
    return special_chebyshev_polynomial_v(2 * x - 1, n)


@family
def special_shifted_chebyshev_polynomial_w(x: Tile, n: Tile) -> Tile:
    return special_chebyshev_polynomial_w(2 * x - 1, n)


@triton.jit
def _next_physicists(x: Tile, k: Tile, current: Tile, previous: Tile) -> Tile:
    return (x + x) * current - (k + k) * previous


@triton.jit
def _next_probabilists(x: Tile, k: Tile, current: Tile, previous: Tile) -> Tile:
    return x * current - k * previous


@triton.jit
def _hermite(x: Tile, n: Tile, first: Tile, NEXT: tl.constexpr) -> Tile:
    """PyTorch gives up past a degree at which the values have long overflowed."""
    degree = _degree(n)
    return _recurrence(x, tl.where(degree > (512 if x.dtype == tl.float64 else 128), SATURATED, degree), first, NEXT)


@family
def special_hermite_polynomial_h(x: Tile, n: Tile) -> Tile:
    return _hermite(x, n, 2 * x, _next_physicists)


@family
def special_hermite_polynomial_he(x: Tile, n: Tile) -> Tile:
    return _hermite(x, n, x, _next_probabilists)


@triton.jit
def _next_laguerre(x: Tile, k: Tile, current: Tile, previous: Tile) -> Tile:
    return divide((k + k + (1 - x)) * current - k * previous, k + 1)


@family
def special_laguerre_polynomial_l(x: Tile, n: Tile) -> Tile:
    degree = _degree(n)
    return _recurrence(x, tl.where((x == 0) & (degree > 0), 0, degree), 1 - x, _next_laguerre)


@triton.jit
def _next_legendre(x: Tile, k: Tile, current: Tile, previous: Tile) -> Tile:
    return divide((k + k + 1) * x * current - k * previous, k + 1)


@family
def special_legendre_polynomial_p(x: Tile, n: Tile) -> Tile:
    """At the ends of the interval only the degree's parity counts.

    Zero takes no long loop either, since the lanes past a tensor's end hold it, and share a scalar degree.
    """
    degree = _degree(n)
    at_end = (tl.abs(x) == 1) & (degree > 0)
    asymptotic = (x == 0) & (degree >= ASYMPTOTIC_FROM)
    steps = tl.where(at_end, _is_odd_degree(degree).to(x.dtype), tl.where(asymptotic, 0, degree))
    reciprocal = 1 / (degree + 0.5)
    at_zero = cos_pi(0.5 * degree) * square_root(reciprocal * (2 / PI)) * (1 - reciprocal * reciprocal * (1 / 16))
    return tl.where(asymptotic, at_zero, _recurrence(x, steps, x, _next_legendre))
