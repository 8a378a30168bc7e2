"""Exact counts of the calls that were served and handed back, whichever executor saw them, and the time they took."""

import collections
import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tritops.runtime.process.locks import fork_safe_lock

_CAPACITY = 1 << 16  # Reasons are fixed phrases, so ops times reasons stays far below this.

native_counts = (ctypes.c_int64 * _CAPACITY)()  # The native executor adds to these under its mutex.
nanoseconds = (ctypes.c_int64 * _CAPACITY)()  # Both executors add to these while `timing` is set.
timing = ctypes.c_int64()
_python_counts: collections.Counter[int] = collections.Counter()
_at_reset: dict[int, int] = {}
_ids: dict[tuple[str, str | None], int] = {}
_lock = fork_safe_lock()


@dataclass
class OpStats:
    """One ATen name's calls since the last reset. `reasons` counts the hand-backs by cause."""

    served: int = 0
    reasons: dict[str, int] = field(default_factory=dict)

    @property
    def handed_back(self) -> int:
        return sum(self.reasons.values())


@functools.cache
def counter_for(name: str, reason: str | None = None) -> int:
    with _lock:
        return _ids.setdefault((name, reason), len(_ids))


def count(counter: int) -> None:
    with _lock:
        _python_counts[counter] += 1


def _total(counter: int) -> int:
    return native_counts[counter] + _python_counts[counter]


def stats() -> dict[str, OpStats]:
    """A snapshot, by ATen name, of the ops called since the last `reset_stats()`."""
    records: dict[str, OpStats] = {}
    with _lock:
        for (name, reason), counter in _ids.items():
            if name and (calls := _total(counter) - _at_reset.get(counter, 0)):
                record = records.setdefault(name, OpStats())
                if reason is None:
                    record.served = calls
                else:
                    record.reasons[reason] = calls
    return dict(sorted(records.items()))


def time_calls(on: bool) -> None:
    """Have the executors time each call on the host, which costs about 50 ns."""
    timing.value = on


def add_time(counter: int, since: int) -> None:
    """`since` comes from `clock`."""
    if timing.value:
        with _lock:
            nanoseconds[counter] += clock() - since


def host_seconds() -> dict[str, float]:
    """The host's time in each op of `stats()`, hand-backs included, and planning and compiling not."""
    seconds: dict[str, float] = {}
    with _lock:
        for (name, _), counter in _ids.items():
            if name and nanoseconds[counter]:
                seconds[name] = seconds.get(name, 0) + nanoseconds[counter] / 1e9
    return seconds


class Overhead(NamedTuple):
    """What calls have waited for. Compiling includes reading a kernel from Triton's cache."""

    plans: int
    planning_seconds: float
    kernels: int
    compile_seconds: float


class _Thread(threading.local):
    overhead = 0  # Nanoseconds.


_thread = _Thread()
_overhead: collections.Counter[str] = collections.Counter()


def clock() -> int:
    """Nanoseconds, which stand still over this thread's planning and compiling."""
    return time.perf_counter_ns() - _thread.overhead


@contextlib.contextmanager
def _as_overhead(counted: str, count: int, timed: str) -> Iterator[None]:
    began = clock()
    try:
        yield
    finally:
        spent = clock() - began
        _thread.overhead += spent
        with _lock:
            _overhead.update({counted: count, timed: spent})


def planning() -> contextlib.AbstractContextManager[None]:
    return _as_overhead("plans", 1, "planning")


def compiling(kernels: int) -> contextlib.AbstractContextManager[None]:
    return _as_overhead("kernels", kernels, "compiling")


def waiting() -> contextlib.AbstractContextManager[None]:
    """For another thread, which counts its own compiling."""
    return _as_overhead("waits", 1, "waiting")


def overhead() -> Overhead:
    return Overhead(_overhead["plans"], _overhead["planning"] / 1e9, _overhead["kernels"], _overhead["compiling"] / 1e9)


def reset_stats() -> None:
    with _lock:
        _overhead.clear()
        nanoseconds[: len(_ids)] = [0] * len(_ids)
        _at_reset.update((counter, _total(counter)) for counter in _ids.values())
