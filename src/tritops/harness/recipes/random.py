"""Random ops. Their numbers need not be PyTorch's, so they are checked for their support and their distribution."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe
from tritops.harness.conformance.agreement import MAX_SIGMAS, Reconcile, Run, expect, replicate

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
