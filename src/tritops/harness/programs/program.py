"""What a program is, and what it is built from."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Trial:
    """Equal trials give a program the same weights, data and shapes."""

    device: str
    steps: int
    seed: int

    def size(self, real: int, tiny: int) -> int:
        """A CPU gets sizes that the interpreter can finish."""
        return tiny if self.device == "cpu" else real

    def random_sizes(self, low: int, high: int, each: int = 1) -> list[int]:
        """`each` sizes for every step, from `low` up to `high`. None is repeated until all have been used."""
        rng, count = random.Random(self.seed), self.steps * each
        sizes: list[int] = []
        while len(sizes) < count:
            sizes += rng.sample(range(low, high), high - low)
        return sizes[:count]


class Program(NamedTuple):
    model: torch.nn.Module
    step: Callable[[int], torch.Tensor]  # From the step's index to its loss, or to the tokens that it sampled.


def train_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, loss: torch.Tensor, clip: float | None = None
) -> torch.Tensor:
    optimizer.zero_grad()
    loss.backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return loss.detach()
