"""Large calls on seeded random shapes, so that no tiling rule can have been fitted to them."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tritops.harness.cases.timed_call import Call, TimedCall, shape_label
from tritops.harness.suites.calls import randn
from tritops.runtime.planning.specs import Shape

EACH = 12  # Calls of each kind: every rank in every dtype, twice.
DTYPES = torch.bfloat16, torch.float32
TINY = 2, 3, 7
COMMON = 16, 24, 32, 64, 96, 128, 256, 512, 768, 1000, 1024, 1280, 2048, 4096, 11008


class Elements(NamedTuple):
    fewest: int
    most: int


LARGE = Elements(4_000_000, 90_000_000)
INTERPRETED = Elements(400, 9000)


class Form(NamedTuple):
    """A call's random choices other than its input: how to name them, and how to make the call on an input."""

    label: str
    on: Callable[[Tensor], Call]


def _extent(rng: random.Random, most: int) -> int:
    """Tiny, odd, common in models, or huge."""

    def between(low: float, high: float) -> int:
        return round(low * (high / low) ** rng.random())

    kinds = rng.choice(TINY), between(9, 4096) | 1, rng.choice(COMMON), between(16384, max(most // 2, 16384))
    return rng.choices(kinds, weights=(3, 3, 3, 1))[0]


def _shape(rng: random.Random, rank: int, elements: Elements) -> Shape:
    """Every axis has the same distribution. Shapes are sampled until one has a number of elements in range."""
    while True:
        shape = tuple(_extent(rng, elements.most) for _ in range(rank))
        if elements.fewest <= math.prod(shape) <= elements.most:
            return shape


def _pointwise(rng: random.Random, shape: Shape) -> Form:
    function = rng.choice((torch.add, torch.mul, torch.div, torch.maximum))
    broadcast = rng.sample(range(len(shape)), rng.randrange(1, len(shape)))
    other = [1 if dim in broadcast else extent for dim, extent in enumerate(shape)]
    return Form(
        f"{function.__name__} {shape_label(other)}", lambda x: partial(function, x, randn(*other, dtype=x.dtype))
    )


def _permute(rng: random.Random, shape: Shape) -> Form:
    order = list(range(len(shape)))
    while order == sorted(order):
        rng.shuffle(order)
    return Form(f"order {order}", lambda x: partial(Tensor.contiguous, x.permute(order)))


def _cat(rng: random.Random, shape: Shape) -> Form:
    """Two parts that make up the shape."""
    dim = rng.randrange(len(shape))
    cut = rng.randrange(1, shape[dim])
    return Form(
        f"dim {dim}, joined at {cut}",
        lambda x: partial(torch.cat, [part.contiguous() for part in x.tensor_split([cut], dim)], dim),
    )


def _along(function: Callable[..., Tensor], rng: random.Random, shape: Shape) -> Form:
    dim = rng.randrange(len(shape))
    return Form(f"dim {dim}", lambda x: partial(function, x, dim))


def _affine(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return randn(x.shape[dim], dtype=x.dtype), randn(x.shape[dim], dtype=x.dtype)


def _layer_norm(rng: random.Random, shape: Shape) -> Form:
    return Form("last dim", lambda x: partial(functional.layer_norm, x, shape[-1:], *_affine(x, -1)))


def _group_norm(rng: random.Random, shape: Shape) -> Form:
    groups = rng.choice([count for count in range(1, 33) if shape[1] % count == 0])
    return Form(f"groups {groups}", lambda x: partial(functional.group_norm, x, groups, *_affine(x, 1)))


def _max_pool(rng: random.Random, shape: Shape) -> Form:
    window, stride, padding = rng.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1)))
    # `max_pool2d` makes the indices too. Asking for them has the floor count their bytes.
    pool = partial(functional.max_pool2d, return_indices=True)
    return Form(f"window {window}, stride {stride}", lambda x: partial(pool, x, window, stride, padding))


class Kind(NamedTuple):
    form: Callable[[random.Random, Shape], Form]
    ranks: tuple[int, ...] = (2, 3, 4)


KINDS = {
    "broadcast": Kind(_pointwise),
    "permute": Kind(_permute),
    "cat": Kind(_cat),
    **{
        name: Kind(partial(_along, getattr(torch, name)))
        for name in ("sum", "mean", "amax", "var", "argmax", "cumsum", "softmax", "log_softmax")
    },
    "layer_norm": Kind(_layer_norm),
    "group_norm": Kind(_group_norm, (3, 4)),
    "max_pool2d": Kind(_max_pool, (3, 4)),
}


def _timed(name: str, dtype: torch.dtype, shape: Shape, form: Form) -> TimedCall:
    """It holds no memory until it is made."""
    return TimedCall(name, lambda: form.on(randn(*shape, dtype=dtype)), dtype, shape, f", {form.label}")


def calls(seed: int, elements: Elements = LARGE, each: int = EACH) -> Iterator[TimedCall]:
    """Each kind has a separate random generator, so a smaller `each` gives a subset of the same calls."""
    for name, kind in KINDS.items():
        rng = random.Random(f"{name} {seed}")
        for index in range(each):
            shape = _shape(rng, kind.ranks[index // len(DTYPES) % len(kind.ranks)], elements)
            yield _timed(name, DTYPES[index % len(DTYPES)], shape, kind.form(rng, shape))
