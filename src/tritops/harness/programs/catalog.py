"""The programs by name."""

from __future__ import annotations

import importlib
from typing import NamedTuple

import torch

from tritops.harness.programs.program import Program, Trial

WARM_UP = 5  # The steps that the total leaves out.


class Entry(NamedTuple):
    module: str  # It is imported late, since only some programs need transformers.
    function: str
    steps: int  # A few seconds' worth on a GPU.

    def default_steps(self, device: str, quick: bool = False) -> int:
        if device == "cpu":
            return WARM_UP + 2
        return WARM_UP + (self.steps - WARM_UP) // (3 if quick else 1)

    def build(self, trial: Trial) -> Program:
        builder = getattr(importlib.import_module(f"{__package__}.{self.module}"), self.function)
        torch.manual_seed(trial.seed)
        return builder(trial)


PROGRAMS = {
    "graphs": Entry("graphs", "training", 205),
    "recommender": Entry("recommender", "training", 205),
    "sampling": Entry("language", "sampling", 45),
    "experts": Entry("language", "experts", 35),
    "bert": Entry("language", "bert", 29),
    "llama": Entry("language", "llama", 29),
}
