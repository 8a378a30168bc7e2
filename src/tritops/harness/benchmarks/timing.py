"""Times work with the library off and on, in alternating rounds."""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import tritops
from tritops.dispatch import switch
from tritops.reports.results import Row

Work = Callable[[], object]
Clock = Callable[[Work, int], float]  # From work and a number of calls to the microseconds for each.
Context = contextlib.AbstractContextManager[object]

ROUNDS = 7
QUICK_ROUNDS = 3
ROUND_SECONDS = 0.02  # Long enough that the synchronisation at both ends is under a thousandth of it.
PROFILED_CALLS = 5


@functools.cache
def accelerator() -> str:
    """The type of device that the suites run on."""
    return getattr(torch.accelerator.current_accelerator(check_available=True), "type", "cpu")


def synchronize() -> None:
    if accelerator() != "cpu":
        torch.accelerator.synchronize()


def wall(work: Work, calls: int) -> float:
    """Microseconds for each of `calls` back-to-back calls, synchronised at both ends."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def device_times(work: Work, calls: int) -> collections.Counter[str]:
    """Microseconds in each kind of kernel or copy. The profiler slows the host for good, so use this last."""
    kind = {"cuda": "CUDA", "xpu": "XPU"}.get(accelerator(), "PrivateUse1")
    synchronize()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        wall(work, calls)
    times: collections.Counter[str] = collections.Counter()
    for event in profile.events() or ():
        if event.device_type != torch.autograd.DeviceType.CPU:
            times[event.name] += event.device_time
    return times


def on_device(work: Work, calls: int) -> float:
    """Microseconds of kernels and copies for each call."""
    calls = min(calls, PROFILED_CALLS)
    return device_times(work, calls).total() / calls


@functools.cache
def bandwidth(device: str) -> float:
    """Bytes read and written in a microsecond by PyTorch's own copy: of a gigabyte, or on the host a sixteenth."""
    source = torch.rand(1 << (24 if device == "cpu" else 28), device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / min(wall(copy, 20) for _ in range(3))


class Side(NamedTuple):
    """One competitor: work, and the context in which it is timed."""

    work: Work
    setting: Callable[[], Context] = contextlib.nullcontext


class Timing(NamedTuple):
    median: float  # Microseconds for one run of the work.
    noise: float  # The rounds' interquartile range, as a share of the median.
    served: int  # Calls in one run of the work.
    handed_back: int


def race(sides: Sequence[Side], rounds: int, clock: Clock = wall) -> list[Timing]:
    """Time each side. They alternate from round to round, so that a drift in clock speed or load affects all alike."""
    calls, counts = [], []
    for work, setting in sides:
        with setting():
            wall(work, 2)
            calls.append(max(int(ROUND_SECONDS * 1e6 / wall(work, 3)), 3))
            tritops.reset_stats()
            work()
        records = tritops.stats().values()
        counts.append((sum(record.served for record in records), sum(record.handed_back for record in records)))
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for (work, setting), count, samples in zip(sides, calls, times):
            with setting():
                work()
                samples.append(clock(work, count))
    quartiles = [statistics.quantiles(samples, method="inclusive") if rounds > 1 else samples * 3 for samples in times]
    return [Timing(mid, (high - low) / (mid or 1), *count) for (low, mid, high), count in zip(quartiles, counts)]


class Bench:
    """The options of one `tritops bench` run. `switch_options` are the flags that give a subprocess its setting."""

    def __init__(
        self,
        setting: switch.Setting,
        quick: bool = False,
        seed: int | None = None,
        peers: Sequence[str] = (),
        switch_options: Sequence[str] = (),
    ) -> None:
        self.setting, self.quick, self.device = setting, quick, setting.target.platform.device_type
        self.seed, self.peers, self.switch_options = seed, peers, switch_options
        self.enabled = functools.partial(switch.applied, setting)

    def rounds(self, wanted: int = ROUNDS) -> int:
        return min(wanted, QUICK_ROUNDS) if self.quick else wanted

    def compare(
        self,
        name: str,
        stock: Work,
        ours: Work | None = None,
        moved: int | None = None,
        clock: Clock = wall,
        rounds: int = ROUNDS,
    ) -> Row:
        """The median round of `stock` as it is, and of `ours` or else `stock` with the library on.

        A separate `ours` calls custom ops, so no ATen op is replaced for it: the setting only chooses its backend.
        """
        custom_ops_only = functools.partial(switch.applied, self.setting.only())
        sides = Side(stock), Side(ours, custom_ops_only) if ours else Side(stock, self.enabled)
        return self.row(name, sides, moved, clock, rounds)

    def row(
        self, name: str, sides: Sequence[Side], moved: int | None = None, clock: Clock = wall, rounds: int = ROUNDS
    ) -> Row:
        stock, ours = race(sides, self.rounds(rounds), clock)
        row = Row(name, stock.median, ours.median, noise=ours.noise, served=ours.served, handed_back=ours.handed_back)
        if moved:
            row.moved, row.floor = moved, moved / bandwidth(self.device)
        return row
