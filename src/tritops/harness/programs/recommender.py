"""A click predictor in the manner of DLRM, whose bags hold a new number of ids at every step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from tritops.harness.programs.program import Program, Trial, train_step

COUNTERS = 13  # The dense features of a sample.


class Predictor(nn.Module):
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum", sparse=k % 2 == 0) for k in range(tables))
        self.bottom = nn.Sequential(nn.Linear(COUNTERS, width), nn.ReLU())
        self.first, self.second = torch.tril_indices(tables + 1, tables + 1, -1)
        self.top = nn.Sequential(nn.Linear(width + len(self.first), 4 * width), nn.PReLU(), nn.Linear(4 * width, 1))

    def forward(self, counters: Tensor, bags: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        dense = self.bottom(counters.log1p())
        vectors = torch.stack([dense, *(0.1 * table(*bag) for table, bag in zip(self.tables, bags))], 1)
        pairs = (vectors @ vectors.mT)[:, self.first, self.second]
        return self.top(torch.cat([dense, pairs], 1)).squeeze(1)


def training(trial: Trial) -> Program:
    tables, rows, width, batch = trial.size(8, 2), trial.size(200_000, 30), trial.size(64, 4), trial.size(4096, 6)
    fewest, most = 4 * batch, 12 * batch
    with torch.device(trial.device):
        model = Predictor(tables, rows, width)
        ids = (torch.rand(tables, most) ** 4 * rows).long()  # A few ids are far more popular than the rest.
        counters, clicks = torch.rand(batch, COUNTERS), (torch.rand(batch) < 0.3).float()
    optimizer, id_counts = torch.optim.Adagrad(model.parameters(), 0.01), trial.random_sizes(fewest, most, each=tables)

    def step(index: int) -> Tensor:
        bags = [
            (ids[table, :count], torch.arange(batch, device=trial.device) * count // batch)
            for table, count in enumerate(id_counts[index * tables : (index + 1) * tables])
        ]
        return train_step(model, optimizer, functional.binary_cross_entropy_with_logits(model(counters, bags), clicks))

    return Program(model, step)
