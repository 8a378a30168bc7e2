"""Which calls get a graph. A capture costs about as much as three calls, so it waits for signs that it will pay."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tritops.runtime.graphs.trial import Trial

MIN_CALLS = 3  # The first compiles, the second shows whether the device waits, and the third is captured.
COMMON_SHARE = 1 / 4  # Of all calls. A signature that is rarer than this must come more often first.
MIN_CALLS_IF_RARE = 16
MAX_GRAPHS = 32
MAX_SIGNATURES = 1024  # That are counted.
STALE_AFTER = 1024  # Calls. Only a graph that has gone unused for so long makes room for another.
PAUSE_SHARE = 1 / 8  # Shapes that gain nothing are dismissed for this share of their calls so far.
MAX_PAUSE = 32  # Calls.
COPIED_PER_SECOND = 1e12  # Bytes, on a fast device. The trial shows what a slower one does.
# A replay may keep the device this many times as long as the call kept the host, which is then free for other work.
MAX_REPLAY_RATIO = 1.25

NOT_REPEATED = "its shapes and addresses had not come often enough"
DEVICE_IS_BUSY = "the device did not have to wait for it"
FULL = f"it has {MAX_GRAPHS} graphs already"
TOO_LARGE = "copying its tensors would take longer than launching its kernels"
NO_GAIN = "its replays were timed, and were no faster"


@dataclass
class Entry:
    """What is known of the calls with one signature."""

    calls: int = 0
    last_call: int = 0
    is_host_bound: bool = False  # After its last run the device had finished before the host came back with more.
    host_seconds: float = math.inf  # The least that a run without a graph has taken.
    graph: Any = None  # Whatever the caller replays.
    trial: Trial | None = None  # While the graph is new.
    refusal: str | None = None

    def can_afford(self, copied_bytes: int) -> bool:
        return copied_bytes / COPIED_PER_SECOND < self.host_seconds

    def end_trial(self) -> None:
        """If its result is in. A graph that does not pay is dropped for good."""
        if (trial := self.trial) and (seconds := trial.seconds()) is not None:
            self.trial = None
            if seconds > MAX_REPLAY_RATIO * self.host_seconds:
                self.graph, self.refusal = None, NO_GAIN


@dataclass
class _History:
    """Of the calls with the same shapes, whatever else their signatures have."""

    calls: int = 0
    dismissed: int = 0  # Since the last one that was counted.
    entry: Entry | None = None  # Of that one.
    repeats: int = 0  # How many in a row have been taken for that entry's.

    def reason_to_pause(self) -> str | None:
        if self.entry is None or self.dismissed + 1 > min(PAUSE_SHARE * self.repeats, MAX_PAUSE):
            return None
        return self.entry.refusal or (None if self.entry.is_host_bound else DEVICE_IS_BUSY)


class Policy:
    """For the calls of one function. Each is counted, unless `dismissal` first gives a reason."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._histories: dict[Hashable, _History] = {}
        self._calls = 0

    def _history(self, shapes: Hashable) -> _History:
        if (history := self._histories.get(shapes)) is None:
            if len(self._histories) >= MAX_SIGNATURES:
                self._histories = {key: x for key, x in list(self._histories.items()) if x.entry and x.entry.graph}
            history = self._histories[shapes] = _History()
        return history

    def dismissal(self, shapes: Hashable) -> str | None:
        """Why a call needs no signature, which would slow a program that gains nothing from graphs."""
        history = self._history(shapes)
        history.calls += 1
        if history.entry and history.entry.graph:
            return None
        is_rare = history.calls <= MIN_CALLS_IF_RARE - MIN_CALLS and history.calls < COMMON_SHARE * self._calls
        if reason := NOT_REPEATED if is_rare else history.reason_to_pause():
            history.dismissed += 1
            self._calls += 1
        return reason

    def count(self, shapes: Hashable, signature: Hashable) -> Entry:
        """The calls of these shapes that were dismissed before it count as its own."""
        if (entry := self._entries.get(signature)) is None:
            if len(self._entries) >= MAX_SIGNATURES:
                self._entries = {key: each for key, each in list(self._entries.items()) if each.graph}
            entry = self._entries[signature] = Entry()
        history = self._history(shapes)
        calls, history.dismissed = 1 + history.dismissed, 0
        history.repeats, history.entry = calls + history.repeats * (entry is history.entry), entry
        self._calls += 1
        entry.calls += calls
        entry.last_call = self._calls
        return entry

    def graphs(self) -> list[Entry]:
        return [each for each in list(self._entries.values()) if each.graph]

    def objection(self, entry: Entry) -> str | None:
        """Why this signature is not to be captured now."""
        if entry.refusal:
            return entry.refusal
        if entry.calls < (MIN_CALLS if entry.calls >= COMMON_SHARE * self._calls else MIN_CALLS_IF_RARE):
            return NOT_REPEATED
        if not entry.is_host_bound:
            return DEVICE_IS_BUSY
        for stale in [each for each in self.graphs() if self._calls - each.last_call > STALE_AFTER]:
            stale.graph, stale.calls = None, 0
        return FULL if len(self.graphs()) >= MAX_GRAPHS else None

    def clear(self) -> None:
        for entry in self.graphs():
            entry.graph = None
        self._entries, self._histories = {}, {}
