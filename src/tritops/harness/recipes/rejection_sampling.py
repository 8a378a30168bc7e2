"""Samplers whose distributions have no quantiles in closed form, so each sample is compared with PyTorch's."""

from collections.abc import Callable

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Fit, Inputs, Shapes, add
from tritops.harness.conformance.agreement import MAX_SIGMAS, Run, expect, tensors_in

SAMPLES = Shapes(((3, 5), (24, 200)), ((32, 128), (4096, 1024), (16384, 4096)))


def _expect_even_odds(a: Tensor, b: Tensor, message: str) -> None:
    """The sign test: of two draws from one distribution, either is as likely to be the greater."""
    above, below = int((a > b).sum()), int((a < b).sum())
    expect(abs(above - below) <= MAX_SIGMAS * (above + below) ** 0.5, message)


def _sampler(name: str, mean: Callable[..., Tensor], fit: Fit) -> None:
    """`mean` takes the call's tensors."""

    def reconcile(ours: Run, stock: Run) -> Run:
        expect(ours.result.shape == stock.result.shape, "the shapes differ")
        a, b, *parameters = (
            x.detach().cpu().double() for x in tensors_in((ours.result, stock.result, stock.arguments[0]))
        )
        expect(torch.equal(a.isnan(), b.isnan()) and not (a < 0).any(), "a value is impossible")
        centre = mean(*parameters)
        _expect_even_odds(a, b, "the samples are shifted")
        _expect_even_odds((a - centre).abs(), (b - centre).abs(), "the samples have another spread")
        stock.result.data.copy_(a)  # Through `data`, which leaves the version counter alone.
        return stock

    add(name, fit=fit, shapes=SAMPLES, dtypes=(torch.float32,), reconcile=reconcile)


def _sizes(make: Inputs) -> Tensor:
    """On both sides of each sampler's change of method."""
    return make.uniform(-2, 8, *make.shape).exp2().to(make.dtype)


_sampler("_standard_gamma", lambda shape: shape, lambda make: {"self": _sizes(make)})
_sampler("_sample_dirichlet", lambda weights: weights / weights.sum(-1, True), lambda make: {"self": _sizes(make)})
_sampler("poisson", lambda rate: rate, lambda make: {"self": _sizes(make)})
_sampler("binomial", torch.mul, lambda make: {"count": _sizes(make).ceil(), "prob": make.probabilities(*make.shape)})
