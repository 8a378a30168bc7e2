"""A result file: timings and verdicts, with the environment that gave them."""

from __future__ import annotations

import collections
import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritops.runtime import storage

FORMAT, VERSION = "tritops-results", 1
TIME = "us"

PASSED, FAILED, CRASHED, TIMED_OUT = "passed", "failed", "crashed", "timed out"
UNCHECKED = "unchecked"  # The backend serves none of the calls, or PyTorch has no kernel here to compare with.


@dataclass
class Verdict:
    op: str
    status: str
    served: int = 0
    others: dict[str, int] = field(default_factory=dict)  # The calls that were not compared, by reason.
    failures: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.status in (PASSED, UNCHECKED)


@dataclass
class Row:
    """One piece of work on both libraries. A row with an `error` has no times."""

    op: str
    stock: float | None = None
    ours: float | None = None
    dtype: str = ""
    shape: str = ""
    suite: str = "ops"
    unit: str = TIME
    noise: float = 0.0  # The range of the middle half of our rounds, as a share of their median.
    stock_device: float | None = None
    ours_device: float | None = None
    moved: int | None = None  # The fewest bytes that the work must move.
    floor: float | None = None  # The time that those take at the copy bandwidth.
    served: int = 0  # Calls in one run of the work.
    handed_back: int = 0
    peers: dict[str, float] = field(default_factory=dict)
    note: str = ""
    error: str = ""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.suite, self.op, self.dtype, self.shape


@dataclass
class Results:
    environment: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    complete: bool = False  # A run that is interrupted leaves what it has.

    @property
    def ok(self) -> bool:
        return all(verdict.ok for verdict in self.verdicts) and not any(row.error for row in self.rows)

    def content(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}

    def save(self, path: Path | None) -> None:
        if path:
            storage.write(path, FORMAT, VERSION, **dataclasses.asdict(self))


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_sound(row: Row) -> bool:
    texts = all(isinstance(text, str) for text in (*row.key, row.unit, row.note, row.error))
    optional = row.stock, row.ours, row.stock_device, row.ours_device, row.moved, row.floor
    numbers = [*(value for value in optional if value is not None), *row.peers.values(), row.noise + 1]
    return texts and all(map(_is_positive, numbers)) and bool(row.error or (row.stock and row.ours))


def load(path: Path) -> Results:
    content = storage.read(path, FORMAT, VERSION)
    try:
        rows, verdicts = [Row(**row) for row in content["rows"]], [Verdict(**entry) for entry in content["verdicts"]]
        results = Results({**content["environment"]}, rows, verdicts, bool(content["complete"]))
        counts = collections.Counter(row.key for row in rows)
        damaged = [row.op for row in rows if not _is_sound(row) or counts[row.key] > 1]
        damaged += [v.op for v in verdicts if not (isinstance(v.others, dict) and isinstance(v.failures, list))]
    except (KeyError, TypeError, AttributeError) as error:
        raise storage.FileError(f"{path} is damaged: a field is missing or of the wrong kind ({error})") from None
    if damaged:
        raise storage.FileError(
            f"{path} is damaged: an entry for {damaged[0]!r} is repeated, or has an impossible value"
        )
    return results
