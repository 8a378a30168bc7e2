"""Derives the polynomials of the special functions, and writes them to ops/special/coefficients.py.

    python -m tools.fit_coefficients

Each is a Chebyshev interpolant, cut off where the rest is below the last place, and rewritten for Horner's rule.
"""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

TARGET = Path(__file__).parents[1] / "src/tritops/ops/special/coefficients.py"
NODES = 56  # More than any fit has terms.
DIGITS = 50
HEADER = '''"""Written by tools/fit_coefficients.py, which defines each function. Do not edit."""

import triton.language as tl

from tritops.ops.special.polynomial import Fit

# fmt: off
'''

Real = mp.mpf
Function = Callable[[Real], Real]


class Problem(NamedTuple):
    function: Function
    low: float
    high: float
    about_zero: bool = False  # Powers of the variable itself, for a function that must be exact at zero.


def of_root(function: Function) -> Function:
    return lambda square: function(mp.sqrt(square))


def of_reciprocal(function: Function) -> Function:
    return lambda reciprocal: function(1 / reciprocal)


def log_stirling(x: Real) -> Real:
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def erfcx_of_ratio(ratio: Real) -> Real:
    x = 4 * ratio / (1 - ratio)
    return (x + 0.5) * mp.exp(x * x) * mp.erfc(x)


def erfinv_centre(w: Real) -> Real:
    y = mp.sqrt(-mp.expm1(-w))
    return (mp.erfinv(y) / y - mp.sqrt(mp.pi) / 2) / w


def erfinv_tail(v: Real) -> Real:
    """The variable is the -1/4th power of `w = -log(1 - y^2)`."""
    w = v**-4
    log_tail = -w - mp.log(1 + mp.sqrt(-mp.expm1(-w)))
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) - log_tail, mp.sqrt(w)) / mp.sqrt(w)


def amplitudes(name: str, wave: Callable[[Real], mp.mpc], start: float) -> dict[str, Problem]:
    """For a wave that is `(cosine - i sine) e^(ix) / sqrt(x)` from `start` on."""

    def amplitude(reciprocal: Real) -> mp.mpc:
        return wave(1 / reciprocal) * mp.expj(-1 / reciprocal) / mp.sqrt(reciprocal)

    return {
        f"{name}_COSINE": Problem(lambda t: amplitude(t).real, 0, 1 / start),
        f"{name}_SINE": Problem(lambda t: -amplitude(t).imag, 0, 1 / start),
    }


def airy_wave(phase: Real) -> mp.mpc:
    """Scaled so that its amplitudes are those of Ai(-x) x^(1/4)."""
    x = mp.cbrt(1.5 * phase) ** 2
    return mp.mpc(mp.airyai(-x), -mp.airybi(-x)) * mp.root(x, 4) / mp.sqrt(phase)


def airy_decay(exponent: Real) -> Real:
    x = mp.cbrt(1.5 * exponent) ** 2
    return mp.airyai(x) * mp.root(x, 4) * mp.exp(exponent)


def problems() -> dict[str, Problem]:
    i, j, k, y, root = mp.besseli, mp.besselj, mp.besselk, mp.bessely, mp.findroot(mp.digamma, 1.5)
    return {
        "SINC": Problem(of_root(mp.sincpi), 0, 0.25, True),
        "LOG_GAMMA": Problem(lambda t: mp.loggamma(2 + t) / t, -0.5, 0.5),
        "LOG_FACTORIAL": Problem(lambda n: mp.loggamma(1 + n) / (n * (n - 1)), 0, 3),
        "STIRLING": Problem(of_root(of_reciprocal(log_stirling)), 0, 1 / 16, True),
        "DIGAMMA_NEAR": Problem(lambda x: mp.digamma(x) / (x - root), 1, 2),
        "DIGAMMA_FAR": Problem(of_reciprocal(lambda x: x * (mp.log(x) - mp.digamma(x))), 0, 0.5),
        "TRIGAMMA": Problem(of_reciprocal(lambda x: x * mp.psi(1, x)), 0, 0.5),
        "ATANH": Problem(of_root(lambda x: (mp.atanh(x) - x) / x**3), 0, 0.3, True),
        "ERFCX": Problem(erfcx_of_ratio, 0, 1),
        "ERFINV_CENTRE": Problem(erfinv_centre, 0, 16),
        "ERFINV_TAIL": Problem(erfinv_tail, 0.1875, 0.5),
        "I0_NEAR": Problem(of_root(lambda x: i(0, x)), 0, 64, True),
        "I1_NEAR": Problem(of_root(lambda x: i(1, x) / x), 0, 64, True),
        "I0_FAR": Problem(of_reciprocal(lambda x: i(0, x) * mp.exp(-x) * mp.sqrt(x)), 0, 0.125),
        "I1_FAR": Problem(of_reciprocal(lambda x: i(1, x) * mp.exp(-x) * mp.sqrt(x)), 0, 0.125),
        "K0_NEAR": Problem(of_root(lambda x: k(0, x) + mp.log(x) * i(0, x)), 0, 1, True),
        "K1_NEAR": Problem(of_root(lambda x: x * (k(1, x) - mp.log(x) * i(1, x))), 0, 1, True),
        "K0_FAR": Problem(of_reciprocal(lambda x: k(0, x) * mp.exp(x) * mp.sqrt(x)), 0, 1),
        "K1_FAR": Problem(of_reciprocal(lambda x: k(1, x) * mp.exp(x) * mp.sqrt(x)), 0, 1),
        "J0_NEAR": Problem(of_root(lambda x: j(0, x)), 0, 4, True),
        "J1_NEAR": Problem(of_root(lambda x: j(1, x) / x), 0, 4, True),
        "Y0_NEAR": Problem(of_root(lambda x: y(0, x) - 2 / mp.pi * mp.log(x) * j(0, x)), 0, 4, True),
        "Y1_NEAR": Problem(of_root(lambda x: (y(1, x) - 2 / mp.pi * (mp.log(x) * j(1, x) - 1 / x)) / x), 0, 4, True),
        **amplitudes("ORDER_0", lambda x: mp.mpc(j(0, x), y(0, x)), 2),
        **amplitudes("ORDER_1", lambda x: mp.mpc(j(1, x), y(1, x)), 2),
        "AIRY_NEAR": Problem(mp.airyai, -2, 1, True),
        "AIRY_DECAY": Problem(of_reciprocal(airy_decay), 0, 1.5),
        **amplitudes("AIRY", airy_wave, 32 / 17),
    }


def in_powers(series: Sequence[Real], scale: Real, shift: Real) -> list[Real]:
    """A Chebyshev series in `scale * x + shift`, by Clenshaw's recurrence on polynomials in x."""
    variable = np.polynomial.Polynomial(np.array([shift, scale], dtype=object))
    current = previous = variable * 0
    for coefficient in series[:0:-1]:
        current, previous = 2 * variable * current - previous + coefficient, current
    return list((variable * current - previous + series[0]).coef)


def fit(problem: Problem) -> tuple[float, list[Real], list[Real]]:
    """The centre, and the coefficients for fp32 and for fp64."""
    middle, radius = (Real(problem.high) + problem.low) / 2, (Real(problem.high) - problem.low) / 2
    angles = [mp.pi * (node + 0.5) / NODES for node in range(NODES)]
    values = [problem.function(middle + radius * mp.cos(angle)) for angle in angles]
    series = [mp.fdot(values, [mp.cos(k * angle) for angle in angles]) * (2 if k else 1) / NODES for k in range(NODES)]
    size = max(min(map(abs, values)), abs(values[-1]) / 4)  # Relative accuracy ends near a zero.
    centre = 0.0 if problem.about_zero else float(np.float32(middle))

    def truncated(digits: int) -> list[Real]:
        terms = next(n for n in range(2, NODES - 4) if mp.fsum(map(abs, series[n:])) < size * 2.0 ** -(digits + 1))
        return in_powers(series[:terms], 1 / radius, (centre - middle) / radius)

    return centre, truncated(24), truncated(53)


def uniform_expansion(terms: int) -> list[Real]:
    """The Taylor series of `eta / mu`, where `eta^2 / 2 = mu - log(1 + mu)`, so that `mu mu' = eta (1 + mu)`."""
    mu, quotient = [Real(0), Real(1)], [Real(1)]
    for n in range(2, terms + 1):
        mu.append(mu[n - 1] / (n + 1) - mp.fsum(mu[k] * mu[n + 1 - k] for k in range(2, n)) / 2)
        quotient.append(-mp.fsum(mu[k + 1] * quotient[n - 1 - k] for k in range(1, n)))
    return quotient


def euler_maclaurin(terms: int) -> list[Real]:
    return [mp.bernoulli(2 * k) / mp.factorial(2 * k) for k in range(1, terms + 1)]


def entry(name: str, centre: float, single: Sequence[Real], double: Sequence[Real]) -> str:
    lists = ", ".join(str(np.float32(x)) for x in single), ", ".join(repr(float(x)) for x in double)
    rows = [textwrap.fill(f"({each}),", 120, initial_indent=" " * 4, subsequent_indent=" " * 5) for each in lists]
    return "\n".join([f"{name} = tl.constexpr(Fit({centre},", *rows]).removesuffix(",") + "))\n"


def source() -> str:
    with mp.workdps(DIGITS):
        entries = [entry(name, *fit(problem)) for name, problem in problems().items()]
        entries.append(entry("UNIFORM_EXPANSION", 0.0, uniform_expansion(13), uniform_expansion(29)))
        entries.append(entry("EULER_MACLAURIN", 0.0, euler_maclaurin(4), euler_maclaurin(8)))
    return HEADER + "".join(entries)


if __name__ == "__main__":
    TARGET.write_text(source(), "utf-8")
