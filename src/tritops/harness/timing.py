"""Times one function with the library off and on, in alternating rounds."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import tritops

Work = Callable[[], Any]

ROUNDS = 7
ROUND_SECONDS = 0.02  # Long enough that the synchronisation at both ends is under a thousandth of it.


@dataclass
class Row:
    """Times are in microseconds. `served` and `handed_back` count our calls during one run of the work."""

    name: str
    stock: float
    ours: float
    floor: float | None = None
    served: int = 0
    handed_back: int = 0
    note: str = ""


def wall(work: Work, calls: int) -> float:
    """Microseconds for each of `calls` back-to-back calls, synchronised at both ends."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def on_device(work: Work, calls: int) -> float:
    """Microseconds of kernels and copies for each call. The profiler slows the host for good, so use this last."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall(work, min(calls, 5))
    events = [event for event in profile.events() or () if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in events) / min(calls, 5)


@functools.cache
def bandwidth() -> float:
    """Bytes read and written in a microsecond by PyTorch's own copy of a gigabyte."""
    source = torch.rand(1 << 28, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / min(wall(copy, 20) for _ in range(3))


def compare(
    name: str,
    stock: Work,
    ours: Work | None = None,
    moved: int | None = None,
    clock: Callable[[Work, int], float] = wall,
    rounds: int = ROUNDS,
    min_calls: int = 3,
) -> Row:
    """The median round of `stock` as it is, and of `ours`, or else of `stock` with the library on."""
    sides: list[tuple[Work, Any]] = [
        (stock, contextlib.nullcontext),
        (ours, contextlib.nullcontext) if ours else (stock, tritops.enabled),
    ]
    calls, times = [], ([], [])  # type: ignore[var-annotated]
    for work, setting in sides:
        with setting():
            wall(work, 2)
            calls.append(max(int(ROUND_SECONDS * 1e6 / wall(work, 3)), min_calls))
            tritops.reset_stats()
            work()
    records = tritops.stats().values()
    for _ in range(rounds):
        for (work, setting), count, kept in zip(sides, calls, times):
            with setting():
                work()
                kept.append(clock(work, count))
    served, handed_back = sum(record.served for record in records), sum(record.handed_back for record in records)
    floor = moved / bandwidth() if moved else None
    return Row(name, statistics.median(times[0]), statistics.median(times[1]), floor, served, handed_back)
