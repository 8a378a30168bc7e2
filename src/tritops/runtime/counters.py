"""Exact counts of the calls that were served and handed back, whichever executor saw them."""

import collections
import ctypes
import functools
from dataclasses import dataclass, field

from tritops.runtime.locks import fork_safe_lock

_CAPACITY = 1 << 16  # Reasons are fixed phrases, so ops times reasons stays far below this.

native_counts = (ctypes.c_int64 * _CAPACITY)()  # native.cpp adds to these under its mutex.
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


def reset_stats() -> None:
    with _lock:
        _at_reset.update((counter, _total(counter)) for counter in _ids.values())
