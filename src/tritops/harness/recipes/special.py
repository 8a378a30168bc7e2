"""Special functions. Most have no half precision, and PyTorch's take a step for each unit of some arguments."""

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, add, recipe
from tritops.harness.conformance.agreement import Arguments, Run, tensors_in

SINGLE = (torch.float32,)

add("special_ndtri", fit=lambda make: {"self": make.probabilities(*make.shape)}, dtypes=SINGLE)
add("special_erfcx", "special_log_ndtr", "special_*bessel_*", dtypes=SINGLE, promotes=True)
add("digamma", "lgamma", "i0", "special_i[01]*", promotes=True)
add("mvlgamma", "mvlgamma_", fit=lambda make: {"self": 1 + 4 * make.positive(*make.shape), "p": 3})


def _rounded_angle(arguments: Arguments, result: Tensor) -> Tensor:
    """Even in fp64 PyTorch rounds pi x before it takes the sine, so its sinc of a huge integer is not zero."""
    (x, *_), _ = arguments
    return (1 / (torch.pi * x.to("cpu", torch.float64).abs())).clamp(max=2.0**-52)


add("sinc", "sinc_", promotes=True, slack=_rounded_angle)


def _wave_error(arguments: Arguments, result: Tensor) -> Tensor:
    """PyTorch's own, even in fp64: up to 2e-6 where its asymptotic forms begin, and a phase that is rounded."""
    (x, *_), _ = arguments
    size = x.to("cpu", torch.float64).abs()
    return 2e-6 * ((size > 2) & (size < 16)) + 2 * (size * 2.0**-52).clamp(max=1) / size.clamp(min=1).sqrt()


def _airy_error(arguments: Arguments, result: Tensor) -> Tensor:
    """The same two faults, on the side that oscillates."""
    (x, *_), _ = arguments
    size = x.to("cpu", torch.float64).neg().clamp(min=1)
    return 4e-6 * ((size > 2) & (size < 5)) + 2 * (size > 2) * (size**1.5 * 2.0**-52).clamp(max=1) / size**0.25


add("special_bessel_[jy][01]", dtypes=SINGLE, promotes=True, slack=_wave_error)
add("special_airy_ai", dtypes=SINGLE, promotes=True, slack=_airy_error)


def _truncated_series(arguments: Arguments, result: Tensor) -> Tensor | float:
    """PyTorch's trigamma has nine right digits."""
    return 1e-9 * result.abs() if _is_trigamma(arguments) else 0


def _is_trigamma(arguments: Arguments) -> bool:
    return 1 in [x for x in arguments[0] if isinstance(x, int)]


def _with_true_poles(ours: Run, stock: Run) -> Run:
    """At a negative integer PyTorch's trigamma divides by a sine that is only nearly zero. Ours is infinite."""
    if _is_trigamma(stock.arguments):
        result, x = stock.result, tensors_in(stock.arguments)[0]
        if x.data_ptr() == result.data_ptr():  # In place, the input is gone.
            poles = ours.result.to(result.device).isposinf() & (result > 1e4)
        else:
            poles = (x < 0) & (x % 1 == 0)
        result.data.masked_fill_(poles, torch.inf)
    return stock


@recipe("polygamma", "polygamma_", reconcile=_with_true_poles, slack=_truncated_series)
def polygamma(make: Inputs) -> NamedArguments:
    return {"self": 4 * make.terms(*make.shape), "n": 2 if make.dtype is torch.bfloat16 else 1}


def _with_true_limits(ours: Run, stock: Run) -> Run:
    """A huge exponent makes PyTorch multiply zero by infinity, or on the left subtract one infinity from another."""
    s, q = (torch.as_tensor(x, dtype=torch.float64).to(stock.result.device) for x in stock.arguments[0][:2])
    result, lost = stock.result.data, stock.result.isnan() & s.isfinite() & q.isfinite()
    result.masked_fill_(lost & (s > 1e12) & (q > 1), 0)
    result.copy_(torch.where(lost & (s > 1) & (s % 2 == 1) & (q < 0), (0.5 - q % 1) * torch.inf, result))
    return stock


@recipe("special_zeta", dtypes=SINGLE, promotes=True, reconcile=_with_true_limits)
def zeta(make: Inputs) -> NamedArguments:
    return {"self": 1 + 4 * make.positive(*make.shape), "other": 4 * make.positive(*make.shape)}


@recipe("igamma*", dtypes=SINGLE)
def incomplete_gamma(make: Inputs) -> NamedArguments:
    return {"self": 8 * make.positive(*make.shape), "other": 8 * make.positive(*make.shape)}


@recipe("special_*_polynomial_*", dtypes=SINGLE, promotes=True)
def polynomial(make: Inputs) -> NamedArguments:
    return {"x": make.terms(*make.shape), "n": make.indices(13, *make.shape).int()}


def _without_endless_degrees(arguments: Arguments) -> None:
    """A GPU takes a step for each of 2^63 degrees unless the values overflow, and they stay near exp(x / 2)."""
    (x, n), _ = arguments
    if (
        isinstance(x, Tensor)
        and isinstance(n, Tensor)
        and n.is_floating_point()
        and n.shape == x.shape
        and not x.is_cpu
    ):
        if (endless := (n >= 2.0**63) & (x > 0) & (x < 1500)).any():
            n.masked_fill_(endless, 1000)


add("special_laguerre_polynomial_l", fit=polynomial, dtypes=SINGLE, promotes=True, shorten=_without_endless_degrees)
