"""The suite `programs`. Each side runs in a separate process, so that none finds a cache that another has filled."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from tritops.harness.benchmarks.timing import Bench
from tritops.harness.programs.catalog import PROGRAMS, WARM_UP
from tritops.harness.programs.worker import OURS, STOCK, Record
from tritops.reports.results import MILLISECONDS, Row

TIME_LIMIT = 1800  # Seconds for one side. torch.compile takes minutes over a whole model.
SINGLE_STEPS = {"first": "first_seconds", "median": "median_seconds", "slowest": "slowest_seconds"}


class SideFailed(Exception):
    pass


def _run(name: str, side: str, options: list[str]) -> Record:
    """The empty cache is made here, so that it goes even if the worker is killed."""
    with tempfile.TemporaryDirectory(prefix="tritops-kernels-", ignore_cleanup_errors=True) as empty:
        command = [sys.executable, "-m", str(__package__), name, side, f"--kernel-cache={empty}", *options]
        try:
            ended = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIME_LIMIT)
        except subprocess.TimeoutExpired:
            raise SideFailed(f"{side} failed: no result within {TIME_LIMIT} s") from None
    records = [line for line in ended.stdout.splitlines() if line.startswith('{"program"')]
    if ended.returncode or not records:
        _, _, traceback = ended.stderr.rpartition("Traceback (most recent call last):")
        causes = [line for line in traceback.splitlines() if line[:1].strip()]
        cause = next((line for line in causes if "error" in line.lower()), causes[-1] if causes else "it said nothing")
        raise SideFailed(f"{side} failed with status {ended.returncode}: {cause[:300]}")
    return json.loads(records[-1])


def _rows(bench: Bench, name: str) -> Iterator[Row]:
    """The total, which is what comparisons and means use, and then three single steps."""
    steps, seed = PROGRAMS[name].default_steps(bench.device, bench.quick), bench.seed or 0
    options = [f"--steps={steps}", f"--seed={seed}", *bench.switch_options]
    label = f"steps {WARM_UP + 1} to {steps}, seed {seed}"
    try:
        stock, ours = _run(name, STOCK, options), _run(name, OURS, options)
    except SideFailed as failure:
        yield Row(name, shape=label, error=str(failure))
        return
    peers, notes = {}, []
    for peer in bench.peers:
        try:
            if "skipped" in (record := _run(name, peer, options)):
                notes.append(record["skipped"])
            else:
                peers[peer] = record
        except SideFailed as failure:  # A peer's failure is not ours.
            notes.append(str(failure))

    def row(figure: str, scale: float, **fields: Any) -> Row:
        theirs = {peer: record[figure] * scale for peer, record in peers.items()}
        return Row(name, stock[figure] * scale, ours[figure] * scale, peers=theirs, **fields)

    counts = {"served": ours["served"], "handed_back": ours["handed_back"]}
    yield row("total_seconds", 1e6, shape=label, note="; ".join(notes), **counts)
    for which, figure in SINGLE_STEPS.items():
        yield row(figure, 1e3, shape=f"{which} step", suite="programs, single steps", unit=MILLISECONDS)


def rows(bench: Bench) -> Iterator[Row]:
    for name in PROGRAMS:
        yield from _rows(bench, name)
