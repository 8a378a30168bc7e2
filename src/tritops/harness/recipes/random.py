"""Random ops. Their numbers need not be PyTorch's, so they are checked for their support and their distribution."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import MAX_SIGMAS, Reconcile, Run, expect, replicate
from tritops.ops.elementwise.distributions import whole_numbers

LEVELS = (0.01, 0.25, 0.5, 0.75, 0.99)  # The quantiles at which a distribution is checked.
FILLS = Shapes(((3, 5), (72, 512), (5, 9001)), ((32, 128), (4096, 1024), (16384, 4096)))


def _distributed_as(check: Callable[..., None]) -> Reconcile:
    """`check` takes our result and the call's arguments. PyTorch's result then gets our values, in its own layout."""

    def reconcile(ours: Run, stock: Run) -> Run:
        values, (args, kwargs) = ours.result.detach().cpu(), replicate(stock.arguments, "cpu")
        expect(values.shape == stock.result.shape, "the shapes differ")
        expect(torch.equal(values.isnan(), stock.result.isnan().cpu()), "a value is NaN on one side only")
        if values.numel():
            check(values, *args, **kwargs)
        stock.result.data.copy_(values)  # Through `data`, which leaves the version counter alone.
        return stock

    return reconcile


def _excess(events: Tensor, probability: Tensor | float) -> float:
    """How many standard deviations more of some independent events happened than were due."""
    probabilities = torch.as_tensor(probability, dtype=torch.float64, device="cpu").clamp(0, 1).expand(events.shape)
    return float((events.sum() - probabilities.sum()) / ((probabilities * (1 - probabilities)).sum().sqrt() + 1))


def _expect_quantiles(values: Tensor, quantile: Callable[[float], Any], scale: float = 0) -> None:
    """Rounding moves a value by up to a unit in its last place, or in that of `scale`."""
    info, values = torch.finfo(values.dtype), values.double()
    for level in LEVELS:
        cut = quantile(level)
        slack = 2 * info.eps * (abs(cut) + scale + info.tiny)
        below, above = (values < cut - slack) & values.isfinite(), (values > cut + slack) & values.isfinite()
        expect(max(_excess(below, level), _excess(above, 1 - level)) <= MAX_SIGMAS, f"the {level} quantile is off")


def _uniform(values: Tensor, x: Tensor, low: float = 0, high: float = 1, **_: object) -> None:
    least, most = values.new_tensor([low, high])
    expect(((values == least) | ((values > least) & (values < most))).all(), "a value is out of range")
    _expect_quantiles(values, lambda level: low + level * (high - low), max(-low, high))


def _normal_around(values: Tensor, mean: Tensor, std: float = 1, **_: object) -> None:
    _expect_quantiles(values, lambda level: mean.double() + std * statistics.NormalDist().inv_cdf(level))


def _normal(values: Tensor, x: Tensor, mean: float = 0, std: float = 1, **_: object) -> None:
    _normal_around(values, values.new_tensor(mean, dtype=torch.float64), std)


def _exponential(values: Tensor, x: Tensor, rate: float = 1, **_: object) -> None:
    expect((values > 0 if rate <= 1 else values >= 0).all(), "a value is out of range")
    _expect_quantiles(values, lambda level: -math.log1p(-level) / rate)


def _cauchy(values: Tensor, x: Tensor, median: float = 0, sigma: float = 1, **_: object) -> None:
    _expect_quantiles(values, lambda level: median + sigma * math.tan(math.pi * (level - 0.5)))


def _log_normal(values: Tensor, x: Tensor, mean: float = 1, std: float = 2, **_: object) -> None:
    expect((values >= 0).all(), "a value is out of range")
    _expect_quantiles(values, lambda level: math.exp(mean + std * statistics.NormalDist().inv_cdf(level)))


def _geometric(values: Tensor, x: Tensor, p: float, **_: object) -> None:
    trials = values.double()
    expect(((trials >= 0) & (trials == trials.round())).all(), "a value is not a count")  # cuRAND's 1.0 gives 0.
    for most in (0, 1, 2, 5, 20):
        expect(abs(_excess(trials > most, (1 - p) ** most)) <= MAX_SIGMAS, f"the share above {most} is off")


def _integers(values: Tensor, x: Tensor, *bounds: Any, **_: object) -> None:
    (first, end), whole = (0, *bounds)[-2:], values.long()
    end = whole_numbers(values.dtype)[1] + 1 if end is None else end
    expect(((whole == values) & (whole >= first) & (whole <= end - 1)).all(), "a value is out of range")
    for cut in (first + (end - first) * part // 16 for part in range(1, 16)):
        expect(abs(_excess(whole < cut, (cut - first) / (end - first))) <= MAX_SIGMAS, "it is not uniform")


def _bernoulli(values: Tensor, x: Tensor, p: Tensor | float = 0.5, **_: object) -> None:
    probabilities = torch.as_tensor(p, dtype=torch.float64, device="cpu").expand(values.shape)
    expect(
        (((values == 0) & (probabilities < 1)) | ((values == 1) & (probabilities > 0))).all(), "a value is impossible"
    )
    for part in (probabilities < 0.5, probabilities >= 0.5):
        expect(abs(_excess(values[part] == 1, probabilities[part])) <= MAX_SIGMAS, "the share of ones is not p")


def _multinomial(values: Tensor, p: Tensor, samples: int, replacement: bool = False, **_: object) -> None:
    probabilities = p.double() / p.double().sum(-1, keepdim=True)
    expect(((values >= 0) & (values < p.shape[-1])).all(), "a category does not exist")
    possible = probabilities.gather(-1, values) > 0
    if not replacement:  # Impossible categories follow once the others are used up, and only the first draw is by p.
        possible |= torch.arange(samples, device="cpu") >= (p > 0).sum(-1, keepdim=True)
        expect(values.sort().values.diff().all(), "a category is drawn twice")
        values = values[..., :1]
    expect(possible.all(), "a category is impossible")
    for early in (probabilities > probabilities.mean(), *(probabilities.cumsum(-1) < level for level in LEVELS)):
        excess = _excess(early.gather(-1, values), (probabilities * early).sum(-1, keepdim=True))
        expect(abs(excess) <= MAX_SIGMAS, "the categories do not follow their weights")


def _permutation(values: Tensor, count: int, **_: object) -> None:
    """Both counts vary less than those of independent events would."""
    values, half = values.long(), count // 2
    expect(torch.equal(values.sort().values, torch.arange(count, device="cpu")), "it is no permutation")
    excesses = _excess(values.diff() > 0, 0.5), _excess(values[:half] < half, half / count)
    expect(max(map(abs, excesses)) <= MAX_SIGMAS, "the order is not random")


def _fills(name: str, check: Callable[..., None], arguments: dict[str, float], **fields: Any) -> None:
    add(name, fit=lambda make: arguments, shapes=FILLS, reconcile=_distributed_as(check), **fields)


_fills("uniform_", _uniform, {"from": -1.0, "to": 3.0}, unread=("self",))
_fills("normal_", _normal, {"mean": 1.0, "std": 2.0}, unread=("self",))
_fills("normal", _normal_around, {"std": 2.0})
_fills("exponential_", _exponential, {"lambd": 0.5}, unread=("self",))
_fills("cauchy_", _cauchy, {"median": 1.0, "sigma": 2.0}, unread=("self",))
_fills("log_normal_", _log_normal, {"mean": 0.5, "std": 0.5}, unread=("self",))
_fills("geometric_", _geometric, {"p": 0.2}, unread=("self",))
_fills("random_", _integers, {"from": -3, "to": 100}, unread=("self",), overload="from")
_fills("bernoulli_", _bernoulli, {"p": 0.3}, unread=("self",), overload="float", entries=("nn.functional.dropout2d",))
_fills("bernoulli", lambda values, p, **_: _bernoulli(values, p, p), {})


@recipe(
    "multinomial",
    shapes=Shapes(((300, 5), (72, 512), (5, 9001)), ((1, 50257), (256, 128256), (4096, 1024), (512, 8192))),
    reconcile=_distributed_as(_multinomial),
)
def multinomial(make: Inputs) -> NamedArguments:
    """One token from each vocabulary, a few distinct ones from a long row, or else many with replacement."""
    width = make.shape[-1]
    return {"num_samples": 1 if width > 10_000 else 8 if width > 1024 else 64, "replacement": width <= 1024}


@recipe(
    "randperm",
    shapes=Shapes(((5,), (1000,), (40_000,)), ((1000,), (1_281_167,), (1 << 24,))),
    dtypes=(torch.int64,),
    overload="",
    reconcile=_distributed_as(_permutation),
)
def randperm(make: Inputs) -> NamedArguments:
    return {"n": math.prod(make.shape), "dtype": make.dtype, "device": torch.device(make.device)}


def _with_our_slopes(ours: Run, stock: Run) -> Run:
    """The slopes are the second argument. In place the input is gone, so PyTorch's slopes must give it back."""
    (x, noise, *rest), _ = stock.arguments
    lower, upper = rest[:2]
    slopes = ours.arguments[0][1].detach().to(noise.device)
    negative = (noise != 1) | (stock.result <= 0)  # A slope may round to 1.
    expect((slopes[~negative] == 1).all(), "a positive element has a slope")
    least, most = slopes.new_tensor([lower, upper])
    expect(((slopes >= least) & (slopes <= most))[negative].all(), "a slope is out of range")
    _expect_quantiles(slopes[negative].cpu(), lambda level: lower + level * (upper - lower))
    if x.data_ptr() == stock.result.data_ptr():
        found = ours.result.detach().to(x.device)
        error = (found.double() * noise - x.double() * slopes).abs()
        info = torch.finfo(x.dtype)
        expect(not (error > 2 * info.eps * ((found * noise).abs() + info.tiny)).any(), "a result is not by its slope")
    else:
        found = x.detach() * slopes
    stock.result.data.copy_(found)
    noise.data.copy_(slopes)
    return stock


@recipe(
    "rrelu_with_noise*",
    shapes=FILLS,
    transposes=False,
    reconcile=_with_our_slopes,
    entries=("nn.functional.rrelu",),
    unread=("noise",),
)
def rrelu(make: Inputs) -> NamedArguments:
    return {"self": make.terms(*make.shape), "training": True}


add("_masked_scale", fit=lambda make: {"mask": make.indices(2, *make.shape).byte()})
