"""Gamma, Dirichlet, Poisson and binomial samples, against their exact distributions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.engines.test_properties import float_dtype, views
from tests.support import DEVICE, ON_GPU, examples, served, tensor

aten = torch.ops.aten
SAMPLERS = {
    "_standard_gamma": torch._standard_gamma,
    "_sample_dirichlet": torch._sample_dirichlet,
    "poisson": torch.poisson,
    "binomial": lambda count, **named: torch.binomial(count, torch.full_like(count, 0.4), **named),
}
ELSEWHERE = dict.fromkeys(SAMPLERS, "ops/test_rejection_sampling.py")
SINGLE, DOUBLE = torch.float32, torch.float64
BINS = 32


def large_calls(empty):
    x = empty(512, 1000, dtype=SINGLE)
    return [*((getattr(aten, name).default, x) for name in list(SAMPLERS)[:3]), (aten.binomial.default, x, x)]


@pytest.fixture
def draws(request):
    return 1 << (18 if request.config.getoption("--full") else 14)


def sample(name, *parameters):
    with served(name):
        return getattr(aten, name)(*parameters).cpu().double()


def assert_uniform(levels):
    """Pearson's test, with bins that halve towards both tails. A fair sample fails it once in a million."""
    tail = 2.0 ** -torch.arange(6, math.log2(len(levels)) - 4, dtype=DOUBLE)
    edges = torch.cat([torch.linspace(0, 1, BINS + 1, dtype=DOUBLE), tail, 1 - tail]).sort().values
    counts, due = torch.histogram(levels.clamp(0, 1), edges).hist, edges.diff() * len(levels)
    statistic = ((counts - due) ** 2 / due).sum()
    assert counts.sum() == len(levels) and torch.special.gammaincc(tensor_of((len(due) - 1) / 2), statistic / 2) > 1e-6


def tensor_of(value):
    return torch.tensor(value, dtype=DOUBLE)


def assert_follows(counts, log_probability, mean):
    """Each count stands for a uniform level within its step of the distribution function."""
    reach = 8 * math.sqrt(mean) + 20
    support = torch.arange(max(int(mean - reach), 0), int(mean + reach), dtype=DOUBLE)
    probabilities, places = log_probability(support).exp().nan_to_num(0), (counts - support[0]).long()
    assert torch.equal(support[places], counts) and (probabilities[places] > 0).all()
    assert_uniform(probabilities.cumsum(0)[places] - probabilities[places] * torch.rand_like(counts))


@pytest.mark.parametrize("shape, dtype", [(0.02, DOUBLE), (0.3, SINGLE), (1, SINGLE), (2.5, DOUBLE), (1e7, SINGLE)])
def test_gamma(shape, dtype, draws):
    assert_uniform(
        torch.special.gammainc(tensor_of(shape), sample("_standard_gamma", tensor(shape, dtype).expand(draws)))
    )


@pytest.mark.parametrize(
    "rate, dtype", [(0.01, SINGLE), (3, DOUBLE), (9.9, SINGLE), (10, SINGLE), (37.5, DOUBLE), (8e6, SINGLE)]
)
def test_poisson(rate, dtype, draws):
    counts = sample("poisson", tensor(rate, dtype).expand(draws))
    assert_follows(counts, lambda k: k * math.log(rate) - rate - (k + 1).lgamma(), rate)


@pytest.mark.parametrize(
    "n, p, dtype",
    [
        (1, 0.3, SINGLE),
        (19, 0.5, SINGLE),
        (20, 0.5, SINGLE),
        (90, 0.75, DOUBLE),
        (12, 0.9, DOUBLE),
        (1e7, 0.25, SINGLE),
        (1e7, 3e-7, SINGLE),
        (1e7, 2e-6, SINGLE),
    ],
)
def test_binomial(n, p, dtype, draws):
    def log_probability(k):
        return math.lgamma(n + 1) - (k + 1).lgamma() - (n - k + 1).lgamma() + k * math.log(p) + (n - k) * math.log1p(-p)

    assert_follows(sample("binomial", tensor(n, dtype).expand(draws), tensor(p, dtype)), log_probability, n * p)


def test_dirichlet(draws):
    """A share of weight 1 has the distribution function `1 - (1 - x)^rest`, and one whose rest is 1 has `x^weight`."""
    shares = sample("_sample_dirichlet", tensor([0.25, 1, 0.75]).expand(draws // 2, 3))
    torch.testing.assert_close(shares.sum(1), torch.ones_like(shares[:, 0]), rtol=1e-6, atol=0)
    assert_uniform(shares[:, 1])
    assert_uniform((shares[:, 0] / (shares[:, 0] + shares[:, 1])) ** 0.25)


def test_tiny_concentrations_choose_one_corner():
    shares = sample("_sample_dirichlet", tensor([1e-6, 3e-6]).expand(4000, 2))
    assert (shares.amax(1) > 0.99).double().mean() > 0.99 and abs(shares[:, 0].mean() - 0.25) < 0.04
    assert ((shares > 0) & (shares < 1)).all()


def test_the_ends_of_each_domain():
    inf, nan, tiny = math.inf, math.nan, torch.finfo(SINGLE).tiny
    cases = [
        ("_standard_gamma", [[0, 1e-30, 1e30, inf, nan, -3]], [tiny, tiny, 1e30, inf, nan, nan]),
        ("_sample_dirichlet", [[0, 0]], [0.5, 0.5]),
        ("poisson", [[0, 1e-30, 1e30, 3e38, inf]], [0, 0, 1e30, 3e38, inf]),
        ("binomial", [[0, -2, 7, 7, 7, 7, 7, 0], [0.7, 0.7, 0, 1, -1, 2, nan, nan]], [0, 0, 0, 7, 0, 7, nan, 0]),
        ("binomial", [[1e30, inf, nan], [0.25, 0.25, 0.25]], [2.5e29, inf, nan]),
    ]
    for name, parameters, expected in cases:
        ours = sample(name, *map(tensor, parameters))
        torch.testing.assert_close(ours, tensor_of(expected), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the CUDA context")
@pytest.mark.parametrize("rate", [-1, math.nan])
def test_an_invalid_rate_stops_the_kernel(rate):
    with pytest.raises(RuntimeError, match="invalid Poisson rate"):
        sample("poisson", tensor([1, rate]))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_generator_repeats_its_samples_and_moves_on(name, executor):
    x, generator = tensor(30).expand(3, 1000), torch.Generator(DEVICE)
    with served(name):
        first, second = SAMPLERS[name](x, generator=generator.manual_seed(5)), SAMPLERS[name](x, generator=generator)
        again = SAMPLERS[name](x, generator=generator.manual_seed(5))
    correlations = torch.cat([first, second]).corrcoef().triu(1)
    assert torch.equal(first, again) and correlations.abs().max() < 5 / math.sqrt(1000)


@pytest.mark.parametrize("name", SAMPLERS)
@examples(3)
@given(st.data(), st.sampled_from([[7, 3, 50], [], [1], [45, 70]]))
def test_samples_do_not_depend_on_the_layout_or_the_tiles(name, data, shape):
    x, results = data.draw(views(shape, float_dtype)).abs_().mul_(4).ceil_(), []
    for parameters, real_tiles in (x, False), (x.contiguous(), x.numel() < 2000):
        torch.manual_seed(1)
        with served(name, real_tiles=real_tiles):
            results.append(SAMPLERS[name](parameters))
    assert (results[0].shape, results[0].dtype) == (x.shape, x.dtype) and results[0].is_contiguous()
    torch.testing.assert_close(*results)
