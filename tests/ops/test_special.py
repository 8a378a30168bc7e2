"""The special functions against mpmath over their whole domains, and against PyTorch at the edges."""

import functools
import math
import re
from collections.abc import Callable
from math import inf, nan
from typing import NamedTuple

import mpmath as mp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritops
from tests.engines.targets import build, variants_for
from tests.engines.test_properties import assert_served, broadcast_views, shapes, views
from tests.fusion.comparing import assert_fuses
from tests.support import DEVICE, ON_GPU, assert_values, examples, fused_by_us, randn, served, tensor
from tools import fit_coefficients
from tritops.harness.cases.recipe import recipe_for
from tritops.ops.special import airy, gamma
from tritops.runtime.triton_private import inlined_ir

aten = torch.ops.aten
DTYPES = [torch.float32, torch.float64]
UNITS = 6  # Of the dtype's epsilon, relative to the result.


def between(low, high):
    return lambda count, dtype: torch.empty(count, dtype=torch.float64).uniform_(low, high).to(dtype)


def sizes(low=0.0, high=inf):
    """Evenly spread in the exponent, by default over all positive numbers, subnormal ones included."""

    def draw(count, dtype):
        info = torch.finfo(dtype)
        exponents = between(math.log2(max(low, info.tiny / 1024)), math.log2(min(high, info.max / 2)))
        return exponents(count, torch.float64).exp2().to(dtype)

    return draw


def around(*centres):
    def draw(count, dtype):
        offsets = sizes(torch.finfo(dtype).eps, 0.4)(count, torch.float64) * (torch.arange(count) % 2 * 2 - 1)
        return (offsets + torch.tensor(centres, dtype=torch.float64)[torch.randint(len(centres), [count])]).to(dtype)

    return draw


def negated(points):
    return lambda count, dtype: -points(count, dtype)


def complement(points):
    return lambda count, dtype: 1 - points(count, dtype)


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e9 else 1 / (x * mp.sqrt(mp.pi))


def log_ndtr(x):
    if x < 0:
        return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2
    return mp.log1p(-mp.ncdf(-x))


def ndtri(p):
    if p > 0.01:
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), -mp.sqrt(-2 * mp.log(p)))


def digamma(x):
    return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.cospi(x) / mp.sinpi(x) * mp.pi


def wave(x):
    return 1 / mp.sqrt(abs(x)) if abs(x) > 0.5 else 0


def scaled(function, sign):
    return lambda x: function(x) * mp.exp(sign * abs(x))


class Function(NamedTuple):
    exact: Callable
    domain: list
    envelope: Callable = lambda x: 0  # Around the zeros of a function that oscillates, the error is relative to this.


I0, I1, J0, J1, K0, K1, Y0, Y1 = (
    functools.partial(kind, order) for kind in (mp.besseli, mp.besselj, mp.besselk, mp.bessely) for order in (0, 1)
)
POSITIVE = [sizes(), between(0, 3), between(0, 20)]
REAL = [*POSITIVE, between(-20, 0)]
GROWING = [sizes(0, 8), between(-20, 20), between(20, 92), between(700, 720)]
DECAYING = [sizes(0, 800), between(0, 3), between(0, 20), between(80, 110)]
POLES = [negated(sizes(0, 1)), between(-30, 0), negated(sizes(30, 1e4))]
FUNCTIONS = {
    "sinc": Function(mp.sincpi, [*REAL, around(1, -2, 1000)]),
    "lgamma": Function(
        lambda x: mp.loggamma(x).real if x > 0 or x % 1 else mp.inf,
        [*POSITIVE, *POLES, around(1, 2)],
        lambda x: 1 + abs(mp.loggamma(-x)) if x < -0.5 else 0,
    ),
    "digamma": Function(
        digamma, [*POSITIVE, *POLES, around(1.4616321449683622)], lambda x: mp.log(3 - min(x, 0)) * (x < 0)
    ),
    "erfinv": Function(mp.erfinv, [sizes(0, 1), between(-1, 1), complement(sizes(1e-16, 0.1))]),
    "special_ndtri": Function(ndtri, [sizes(0, 1), between(0, 1), around(0.5), complement(sizes(1e-16, 0.1))]),
    "special_erfcx": Function(erfcx, [*POSITIVE, between(-10, 0), between(-27, -10)]),
    "special_log_ndtr": Function(log_ndtr, [negated(sizes()), between(-4, 4), between(0, 15), between(15, 40)]),
    "i0": Function(I0, GROWING),
    "special_i1": Function(I1, GROWING),
    "special_modified_bessel_i0": Function(I0, GROWING[1:2]),
    "special_modified_bessel_i1": Function(I1, GROWING[1:2]),
    "special_i0e": Function(scaled(I0, -1), REAL),
    "special_i1e": Function(scaled(I1, -1), REAL),
    "special_modified_bessel_k0": Function(K0, DECAYING),
    "special_modified_bessel_k1": Function(K1, DECAYING),
    "special_scaled_modified_bessel_k0": Function(scaled(K0, 1), POSITIVE),
    "special_scaled_modified_bessel_k1": Function(scaled(K1, 1), POSITIVE),
    "special_bessel_j0": Function(J0, REAL, wave),
    "special_bessel_j1": Function(J1, REAL, wave),
    "special_bessel_y0": Function(Y0, POSITIVE, wave),
    "special_bessel_y1": Function(Y1, POSITIVE, wave),
    "special_spherical_bessel_j0": Function(mp.sinc, REAL),
    "special_airy_ai": Function(
        mp.airyai,
        [between(-3, 3), between(-200, 0), between(0, 28), between(28, 110)],
        lambda x: wave(x) ** 0.5 * (x < 0) / 2,
    ),
}


@pytest.fixture
def count(request):
    """The points in each part of a domain."""
    return 200 if request.config.getoption("--full") else 16


def worst_error(ours, exact, *arguments, scale=lambda value, *at: abs(value)):
    """In epsilons of `scale`, or of the least normal number, and where it is. What overflows must be infinite."""
    info, errors = torch.finfo(ours.dtype), []
    with mp.workdps(45):
        for result, *point in zip(ours.tolist(), *(x.tolist() for x in arguments), strict=True):
            at = [*map(mp.mpf, point)]
            if abs(value := exact(*at)) > info.max:
                error = 0 if result == inf * mp.sign(value) else inf
            else:
                error = float(abs(result - value) / max(scale(value, *at), info.tiny) / info.eps)
            errors.append((inf if math.isnan(error) else error, point))
    return max(errors)


def points_of(domain, count, dtype):
    x = torch.cat([part(count, dtype) for part in domain])
    return x[(x > 0) | (x != x.floor())].to(DEVICE)  # The poles are among the edges.


def check(error, point, units=UNITS):
    assert error <= units, f"{error:.1f} epsilons at {point}"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(name, dtype, count):
    exact, domain, envelope = FUNCTIONS[name]
    x = points_of(domain, count, dtype)
    with served(name):
        ours = getattr(aten, name)(x)
    check(*worst_error(ours, exact, x, scale=lambda value, x: max(abs(value), envelope(x))))


def hurwitz(s, q):
    """mpmath's own error is absolute."""
    with mp.workdps(45 + int(s * mp.log10(1 + abs(q)))):
        return mp.zeta(s, q) if q > 0 else mp.fsum((q + k) ** -s for k in range(int(-q) + 1)) + mp.zeta(s, q % 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", [1, 2, 3, 6, 20])
def test_the_accuracy_of_polygamma(order, dtype, count):
    """The sum is taken before the factorial, and so must not underflow. On the left its terms may cancel."""
    x = points_of([sizes(0, 10 ** (36 / order)), between(0, 12), between(-12, 0)], count // 2, dtype)
    with served("polygamma"):
        ours = torch.polygamma(order, x)
    factor = -((-1) ** order) * mp.factorial(order)

    def scale(value, x):
        return max(abs(value), abs(factor) * 2 ** (order + 1) * (x < 0))

    check(*worst_error(ours, lambda x: factor * hurwitz(order + 1, x), x, scale=scale))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_accuracy_of_zeta(dtype, count):
    s = 1 + torch.cat([part(count, dtype) for part in (sizes(1e-6, 2), between(0, 8), sizes(1, 60))]).to(DEVICE)
    q = torch.cat([part(count, dtype) for part in (sizes(1e-30, 1e30), between(0, 12), sizes(0.1, 100))]).to(DEVICE)
    with served("special_zeta"):
        ours = torch.special.zeta(s, q)
    check(*worst_error(ours, hurwitz, s, q))


@functools.cache
def gamma_tails(a, x):
    """The smaller by its own series or integral, which mpmath cannot do for a large shape."""
    if x < a:
        weight = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1))
        lower = weight * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        return lower, 1 - lower
    if a < 100:
        upper = mp.gammainc(a, x, regularized=True)
    else:
        with mp.workdps(400):
            upper = 1 - mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    return 1 - upper, upper


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("upper", [False, True])
def test_the_accuracy_of_the_incomplete_gamma_functions(upper, dtype, count):
    """From a shape of 12 on a tail is an exponential, whose error grows with its exponent."""
    large, huge = sizes(12, 300)(count, dtype), sizes(300, 1e5)(count // 4, dtype)
    pairs = [
        (sizes(1e-20, 1)(count, dtype), sizes(1e-20, 100)(count, dtype)),
        (between(0, 2)(count, dtype), between(0, 2)(count, dtype)),
        (between(0, 12)(count, dtype), sizes(0.5, 200)(count, dtype)),
        (large, large * sizes(0.1, 4)(count, dtype)),
        (huge, huge + huge.sqrt() * between(-6, 6)(count // 4, dtype)),
    ]
    a, x = (torch.cat(parts).to(DEVICE) for parts in zip(*pairs))
    with served(name := "igammac" if upper else "igamma"):
        ours = getattr(torch, name)(a, x)

    def scale(value, a, x):
        return value * (1 - mp.log(value) * (a >= 12)) if value > 0 else 0

    check(*worst_error(ours, lambda a, x: gamma_tails(a, x)[upper], a, x, scale=scale))


def chebyshev_u(n, x):
    return mp.chebyu(n, x) if n >= 0 else 0


CHEBYSHEV = {
    "t": mp.chebyt,
    "u": chebyshev_u,
    "v": lambda n, x: chebyshev_u(n, x) - chebyshev_u(n - 1, x),
    "w": lambda n, x: chebyshev_u(n, x) + chebyshev_u(n - 1, x),
}
POLYNOMIALS = {
    **{f"special_chebyshev_polynomial_{kind}": exact for kind, exact in CHEBYSHEV.items()},
    **{
        f"special_shifted_chebyshev_polynomial_{kind}": lambda n, x, exact=exact: exact(n, 2 * x - 1)
        for kind, exact in CHEBYSHEV.items()
    },
    "special_hermite_polynomial_h": mp.hermite,
    "special_hermite_polynomial_he": lambda n, x: mp.hermite(n, x / mp.sqrt(2)) / mp.sqrt(2) ** n,
    "special_laguerre_polynomial_l": lambda n, x: mp.laguerre(n, 0, x),
    "special_legendre_polynomial_p": mp.legendre,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", POLYNOMIALS)
def test_the_accuracy_of_polynomials(name, dtype, count):
    """Each step rounds, and moves the result as a change in the last place of x would. No zero is the next degree's."""
    exact = POLYNOMIALS[name]
    x = torch.cat([between(-1, 1)(count, dtype), between(-3, 5)(count, dtype)]).to(DEVICE)
    n = torch.randint(20, x.shape, device=DEVICE)
    with served(name):
        ours = getattr(aten, name)(x, n)

    def scale(value, x, n):
        slope = (exact(n, x + 1e-20) - value) * 1e20
        return (1 + n) * (abs(value) + abs(exact(max(n - 1, 0), x))) + abs(slope)

    check(*worst_error(ours, lambda x, n: exact(n, x), x, n, scale=scale), units=3)


EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, inf, -inf, nan]


def assert_same_edges(name, *arguments):
    expected = getattr(aten, name)(*arguments)
    with served(name):
        ours = getattr(aten, name)(*arguments)
    torch.testing.assert_close(ours, expected, equal_nan=True, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_edges(name, dtype):
    assert_same_edges(name, tensor(EDGES, dtype))


@pytest.mark.parametrize("name", ["igamma", "igammac", "special_zeta"])
def test_the_edges_of_two_arguments(name):
    edges = tensor([*EDGES, 3.0, -1.5])
    assert_same_edges(name, edges[:, None], edges)


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_the_edges_of_polynomials(name):
    assert_same_edges(name, tensor(EDGES)[:, None], tensor([-1, -0.5, 0, 1, 2, 2.9, 3, 4, 9, 10]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", POLYNOMIALS)
def test_a_degree_past_int64_is_cast_as_the_device_casts_it(name, dtype):
    assert_same_edges(name, tensor([-3, 1e4, inf, nan], dtype)[:, None], tensor([1e20, -1e20, inf, -inf, nan], dtype))


@pytest.mark.parametrize("name", ["special_chebyshev_polynomial_t", "special_legendre_polynomial_p"])
def test_the_parity_of_an_infinite_degree(name):
    assert_same_edges(name, tensor([1, -1]), tensor([inf, inf]))


def test_an_infinite_degree_takes_no_loop_where_pytorch_never_ends():
    with served("special_laguerre_polynomial_l"):
        ours = torch.special.laguerre_polynomial_l(tensor([0.5], torch.float64), inf)
    assert_values(ours, [nan if ON_GPU else 0])


def test_the_samples_on_which_pytorch_would_never_end_are_shortened():
    x, n = tensor([501, -501, 1e4, 501]), tensor([1e20, 1e20, 1e20, 7])
    recipe_for("special_laguerre_polynomial_l").shorten(((x, n), {}))
    assert_values(n, [1000 if ON_GPU else 1e20, 1e20, 1e20, 7])


def test_zeta_of_integers_underflows_to_zero():
    with served("special_zeta"):
        assert torch.special.zeta(tensor([127], torch.uint8), tensor([127], torch.uint8)).item() == 0


def test_polygamma_is_infinite_at_its_poles():
    poles = tensor([0, -1, -7])
    with served("polygamma"):
        assert [torch.polygamma(order, poles).tolist() for order in (1, 2, 3)] == [[inf] * 3, [-inf] * 3, [inf] * 3]


def test_zeta_between_two_poles():
    """For an odd exponent their terms cancel halfway, and elsewhere the nearer decides how the sum overflows."""
    with served("special_zeta"):
        ours = torch.special.zeta(tensor([7, 501, 501]), tensor([-9.5, -9.25, -9.75]))
    assert_values(ours, [float(hurwitz(7, 10.5)), -inf, inf])


def test_a_huge_degree_takes_no_loop():
    x, n = tensor([0.3, 1, -1, 1.5], torch.float64), tensor([1e9, 1e15, 1e15 + 1, 1e15], torch.float64)
    with served("special_chebyshev_polynomial_t"):
        ours = torch.special.chebyshev_polynomial_t(x, n)
    expected = tensor([math.cos(1e9 * math.acos(0.3)), 1, -1, nan], torch.float64)
    torch.testing.assert_close(ours, expected, equal_nan=True, rtol=0, atol=1e-6)


def test_the_spare_lanes_of_a_huge_scalar_degree_take_no_loop():
    with served("special_legendre_polynomial_p"):
        ours = torch.special.legendre_polynomial_p(tensor([1, -1, 3], torch.float64), 10**15 + 1)
    assert_values(ours, [1, -1, nan])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_high_degree_of_legendre_at_zero(dtype):
    def exact(n):
        return mp.cospi(n / 2) * mp.binomial(n, n / 2) / 2**n

    n = tensor([8192, 8193, 8194, 100_002, 2**40], dtype)
    with served("special_legendre_polynomial_p"):
        ours = torch.special.legendre_polynomial_p(torch.zeros_like(n), n)
    check(*worst_error(ours, exact, n))


def test_a_huge_degree_stays_within_the_waves():
    """The phase is lost in fp32. A fused multiply-add, which the interpreter lacks, would lose the height too."""
    x, n = torch.linspace(-0.8, 0.8, 50, device=DEVICE), tensor(1e12)
    with served("special_chebyshev_polynomial_u"):
        ours = torch.special.chebyshev_polynomial_u(x, n)
    assert (ours.abs() <= (1 - x * x).rsqrt()).all()
    [variant] = variants_for("sm_90", aten.special_chebyshev_polynomial_u.default, x, n)
    ptx = build(variant, "sm_90").asm["ptx"]
    wholes = set(re.findall(r"cvt\.rni\.f32\.f32\s+(%\w+)", ptx))
    assert wholes and not wholes & set(re.findall(r"neg\.f32\s+%\w+, (%\w+)", ptx))  # Such an addend is negated first.


@pytest.mark.parametrize("name", ["igammac", "special_zeta", "special_chebyshev_polynomial_u"])
def test_no_result_depends_on_its_neighbours(name):
    x, y = tensor([0.25, 0.5, 3, 30, 30]), tensor([0.75, 12, -1.5, 2, 31])
    with served(name):
        together, apart = getattr(aten, name)(x, y), torch.stack([*map(getattr(aten, name), x, y)])
    torch.testing.assert_close(together, apart, equal_nan=True, rtol=0, atol=0)


@examples(10)
@given(st.data(), shapes(), st.sampled_from(["lgamma", "digamma", "erfinv", "i0", "special_i1e", "sinc"]))
def test_any_layout_and_dtype(data, shape, name):
    assert_served(getattr(aten, name).default, data.draw(views(shape)))


@examples(8)
@given(st.data(), shapes(), st.sampled_from([name for name in POLYNOMIALS if "shifted" not in name]))
def test_degrees_broadcast(data, shape, name):
    x, n = data.draw(views(shape, st.sampled_from(DTYPES))), data.draw(broadcast_views(shape, st.just(torch.int32)))
    assert_served(getattr(aten, name).default, x, n)


def test_they_fuse_with_their_gradients():
    def density(x, scale):
        shape = x.abs() + 0.5
        return shape.lgamma() + shape.digamma() * torch.special.i0e(scale) + torch.igamma(shape.detach(), scale.abs())

    assert_fuses(density, randn(5, 9), randn(9))
    assert set(tritops.stats()) == {"fused"}


def test_a_polynomial_stays_out_of_a_fused_kernel_whose_spare_lanes_would_have_a_huge_degree():
    def expansion(x, ones):
        return torch.special.legendre_polynomial_p(x.tanh() / 2, (1 - ones) * 1e15 + 3) * 2 + 1

    x, ones = randn(5, 9), torch.ones(5, 9, device=DEVICE)
    with fused_by_us("fused"):
        result = tritops.fuse(expansion)(x, ones)
    torch.testing.assert_close(result, expansion(x, ones))


@pytest.mark.parametrize("name", [*FUNCTIONS, "igammac", "special_zeta", "special_chebyshev_polynomial_w"])
def test_no_constant_of_an_fp64_kernel_went_through_fp32(name):
    """The compiler rounds a literal in some places where the interpreter does not."""
    overload, x = getattr(aten, name).default, tensor([1, 2], torch.float64)
    [variant] = variants_for("sm_90", overload, *[x] * len(overload._schema.arguments))
    literals = re.findall(r"arith.constant (?:dense<)?(-?\d+\.[\d.eE+-]+)", inlined_ir(variant))
    rounded = {x for x in map(float, literals) if x == tensor(x).item() and math.frexp(x)[0] * 2**12 % 1}
    meant = [gamma.ROOT, gamma.ROOT_REST, airy.HALF_TURNS]
    assert literals and rounded <= {x.value for x in meant}


def test_the_coefficients_are_what_their_generator_writes():
    assert fit_coefficients.source() == fit_coefficients.TARGET.read_text("utf-8")


def test_the_zeros_of_lgamma_are_positive():
    with served("lgamma"):
        zeros = tensor([1, 2]).lgamma()
    assert not zeros.any() and not zeros.signbit().any()
