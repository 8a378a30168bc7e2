"""The language models under `enable()` and `patch`, beside the same instance with neither."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch

from tritops.harness.benchmarks.timing import Bench, Side, Work
from tritops.harness.suites import models
from tritops.patching import patch, unpatch
from tritops.reports.results import Row
from tritops.runtime.dtypes import dtype_name


@contextlib.contextmanager
def _patched(bench: Bench, model: torch.nn.Module, defer_logits: bool | None = None) -> Iterator[None]:
    with bench.enabled():
        patch(model, defer_logits=defer_logits)
        try:
            yield
        finally:
            unpatch(model)


def _row(bench: Bench, name: str, model: torch.nn.Module, work: Work, defer_logits: bool | None = None) -> Row:
    ours = functools.partial(_patched, bench, model, defer_logits)
    row = bench.row(name, [Side(work), Side(work, ours)], rounds=5)
    stock = models.peak_bytes(work)
    with ours():
        peak = models.peak_bytes(work)
    row.note = f"peak memory {peak / 1e9:.2f} GB against {stock / 1e9:.2f}, {peak / stock - 1:+.1%}"
    return row


def _training(bench: Bench, name: str, workload: models.Workload) -> Iterator[Row]:
    work = models.training(workload, model := models.build(workload))
    yield _row(bench, name, model, work)
    yield _row(bench, f"{name}, defer_logits=True", model, work, True)


def steps(bench: Bench) -> Iterator[Row]:
    for name in ("GPT-2", "Llama"):
        yield from _training(bench, name, models.WORKLOADS[name])
    yield from _training(bench, "Llama, 151,936 words", models.LARGE_VOCABULARY)
    model = models.build(models.WORKLOADS["Llama"])
    yield _row(bench, "Llama decode", model, models.decoding(model))


def losses(bench: Bench) -> Iterator[Row]:
    for name, dtype in itertools.product(("GPT-2", "Llama"), (torch.float16, torch.bfloat16)):
        row = models.loss_row(name, functools.partial(_patched, bench), dtype)
        yield dataclasses.replace(row, dtype=dtype_name(dtype))
