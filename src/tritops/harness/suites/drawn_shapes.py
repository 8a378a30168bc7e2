"""Large calls on shapes that are drawn from a seed, so that no tiling rule can have been fitted to them."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tritops.harness.suites.calls import Call, randn

EACH = 12  # Calls of each kind: every rank in every dtype, twice.
DTYPES = torch.bfloat16, torch.float32
TINY = 2, 3, 7
USUAL = 16, 24, 32, 64, 96, 128, 256, 512, 768, 1000, 1024, 1280, 2048, 4096, 11008


class Elements(NamedTuple):
    fewest: int
    most: int


LARGE = Elements(4_000_000, 90_000_000)
INTERPRETED = Elements(400, 9000)


class Form(NamedTuple):
    """What is drawn for a call besides its input."""

    label: str
    on: Callable[[Tensor], Call]


Shape = tuple[int, ...]


def _extent(choose: random.Random, most: int) -> int:
    """Tiny, odd, usual in models, or huge."""

    def between(low: float, high: float) -> int:
        return round(low * (high / low) ** choose.random())

    kinds = choose.choice(TINY), between(9, 4096) | 1, choose.choice(USUAL), between(16384, max(most // 2, 16384))
    return choose.choices(kinds, weights=(3, 3, 3, 1))[0]


def _shape(choose: random.Random, rank: int, elements: Elements) -> Shape:
    """Every axis is drawn alike, until their product is in range."""
    while True:
        shape = tuple(_extent(choose, elements.most) for _ in range(rank))
        if elements.fewest <= math.prod(shape) <= elements.most:
            return shape


def _pointwise(choose: random.Random, shape: Shape) -> Form:
    function = choose.choice((torch.add, torch.mul, torch.div, torch.maximum))
    spread = choose.sample(range(len(shape)), choose.randrange(1, len(shape)))
    other = [1 if dim in spread else extent for dim, extent in enumerate(shape)]
    return Form(f"{function.__name__} {_text(other)}", lambda x: partial(function, x, randn(*other, dtype=x.dtype)))


def _permute(choose: random.Random, shape: Shape) -> Form:
    order = list(range(len(shape)))
    while order == sorted(order):
        choose.shuffle(order)
    return Form(f"order {order}", lambda x: partial(Tensor.contiguous, x.permute(order)))


def _cat(choose: random.Random, shape: Shape) -> Form:
    """Two parts that make up the shape."""
    dim = choose.randrange(len(shape))
    cut = choose.randrange(1, shape[dim])
    return Form(
        f"dim {dim}, joined at {cut}",
        lambda x: partial(torch.cat, [part.contiguous() for part in x.tensor_split([cut], dim)], dim),
    )


def _along(function: Callable[..., Tensor], choose: random.Random, shape: Shape) -> Form:
    dim = choose.randrange(len(shape))
    return Form(f"dim {dim}", lambda x: partial(function, x, dim))


def _affine(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return randn(x.shape[dim], dtype=x.dtype), randn(x.shape[dim], dtype=x.dtype)


def _layer_norm(choose: random.Random, shape: Shape) -> Form:
    return Form("last dim", lambda x: partial(functional.layer_norm, x, shape[-1:], *_affine(x, -1)))


def _group_norm(choose: random.Random, shape: Shape) -> Form:
    groups = choose.choice([count for count in range(1, 33) if shape[1] % count == 0])
    return Form(f"groups {groups}", lambda x: partial(functional.group_norm, x, groups, *_affine(x, 1)))


def _max_pool(choose: random.Random, shape: Shape) -> Form:
    window, stride, padding = choose.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1)))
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


def _text(shape: Shape | list[int]) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Drawn:
    """A call that holds no memory until it is made."""

    name: str
    dtype: torch.dtype
    shape: Shape
    form: Form

    @property
    def label(self) -> str:
        return f"{_text(self.shape)}, {self.form.label}"

    def call(self) -> Call:
        return self.form.on(randn(*self.shape, dtype=self.dtype))


def calls(seed: int, elements: Elements = LARGE, each: int = EACH) -> Iterator[Drawn]:
    """Each kind has its own stream of draws, so a smaller `each` gives some of the same calls."""
    for name, kind in KINDS.items():
        choose = random.Random(f"{name} {seed}")
        for index in range(each):
            shape = _shape(choose, kind.ranks[index // len(DTYPES) % len(kind.ranks)], elements)
            yield Drawn(name, DTYPES[index % len(DTYPES)], shape, kind.form(choose, shape))
