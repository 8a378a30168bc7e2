"""Runs benchmark suites and prints each as a Markdown table."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator

import torch
import triton

import tritops
from tritops.harness import calls, lists, models, timing
from tritops.harness.timing import Row, compare


def _calls(cases: calls.Cases, rounds: int = timing.ROUNDS) -> Iterator[Row]:
    for name, call in cases:
        yield compare(name, call, moved=calls.bytes_moved(call), rounds=rounds)


def _small() -> Iterator[Row]:
    for name, call in calls.small():
        yield compare(name, call, rounds=15)


def _new_shapes() -> Iterator[Row]:
    """Each call meets a size for the first time, in a size class that has been compiled."""
    x = calls.randn(1 << 24)
    for name, call in {"add": lambda x: x + x, "softmax": lambda x: x.softmax(1), "sum": lambda x: x.sum(1)}.items():
        views = (x[: rows * 128].view(rows, 128) for rows in itertools.count(300))
        batches = [list(itertools.islice(views, 500)) for _ in range(3)]
        times = []
        for batch, switch in zip(batches, (tritops.disable, tritops.enable, tritops.enable)):
            switch()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for view in batch:
                call(view)
            times.append((time.perf_counter() - start) / len(batch) * 1e6)
        tritops.disable()
        yield Row(name, times[0], times[2])


SUITES: dict[str, Callable[[], Iterable[Row]]] = {
    "small": _small,
    "new-shapes": _new_shapes,
    "large": lambda: _calls(calls.large()),
    "sweep": lambda: _calls(calls.sweep(), rounds=3),
    "lists": lists.ops,
    "lists-moving": lambda: lists.ops(moving=True),
    "steps": lists.steps,
    "steps-moving": lambda: lists.steps(moving=True),
    "models": models.steps,
    "losses": lambda: map(models.losses, models.WORKLOADS),
    "lists-device": lambda: lists.ops(timing.on_device),  # Last, because it attaches the profiler.
}


def report(title: str, rows: Iterable[Row]) -> None:
    print(
        f"\n## {title}\n\n| | PyTorch | tritops | speed-up | floor | tritops / floor | |\n|---|--:|--:|--:|--:|--:|---|"
    )
    ratios = []
    for row in rows:
        floor = f"{row.floor:,.0f} | {row.ours / row.floor:.2f}" if row.floor else " | "
        note = row.note or ("handed back" if row.handed_back and not row.served else "")
        times = " | ".join(f"{t:,.{3 if t < 20 else 0}f}" for t in (row.stock, row.ours))
        print(f"| {row.name} | {times} | {row.stock / row.ours:.2f} | {floor} | {note} |", flush=True)
        ratios += [(row.stock / row.floor, row.ours / row.floor)] if row.floor else []
    if ratios:
        stock, ours = map(statistics.geometric_mean, zip(*ratios))
        print(f"\nGeometric mean, times the floor: PyTorch {stock:.2f}, tritops {ours:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tritops.harness", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--first-step", choices=models.WORKLOADS, help="time only this model's first step")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}. Times in µs.")
    if options.first_step:
        return report("first step", [models.first_step(options.first_step)])
    print(f"Copy bandwidth {timing.bandwidth() / 1e6:.2f} TB/s.")
    for name, suite in SUITES.items():
        if name in (options.suites or SUITES):
            report(name, suite())


if __name__ == "__main__":
    main()
