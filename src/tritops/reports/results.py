"""A result file: timings and verdicts, with the environment that gave them."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tritops.runtime.process import storage

FORMAT, VERSION = "tritops-results", 1
TIME = "us"
MILLISECONDS = "ms"  # For times that explain another row. Means and comparisons leave them out.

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


class RowKey(NamedTuple):
    """What matches a row with the same one in another file."""

    suite: str
    op: str
    dtype: str
    shape: str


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
    def key(self) -> RowKey:
        return RowKey(self.suite, self.op, self.dtype, self.shape)


@dataclass
class Results:
    environment: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    complete: bool = False  # A run that is interrupted leaves what it has.

    @property
    def ok(self) -> bool:
        return all(verdict.ok for verdict in self.verdicts) and not any(row.error for row in self.rows)

    def add(self, row: Row) -> None:
        """A row with a figure such as NaN has failed. Kept as it is, it would pass, and spoil the file."""
        if fault := _impossible_figure(row):
            row = Row(row.op, dtype=row.dtype, shape=row.shape, suite=row.suite, unit=row.unit, error=fault)
        self.rows.append(row)

    def content(self) -> dict[str, object]:
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}

    def save(self, path: Path | None) -> None:
        if path:
            storage.write(path, FORMAT, VERSION, **dataclasses.asdict(self))


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _impossible_figure(row: Row) -> str | None:
    needed = () if row.error else ("stock", "ours")
    names = "stock", "ours", "stock_device", "ours_device", "moved", "floor"
    figures = [(name, value) for name in names if (value := getattr(row, name)) is not None or name in needed]
    figures += [*row.peers.items(), *[("noise", row.noise)] * (row.noise != 0)]
    return next((f"its figure {name!r} is {value!r}" for name, value in figures if not _is_positive(value)), None)


def _damage(results: Results) -> Iterator[str]:
    if not isinstance(results.complete, bool):
        yield f"'complete' is {results.complete!r}, not true or false"
    for row in results.rows:
        if not all(isinstance(text, str) for text in (*row.key, row.unit, row.note, row.error)):
            yield f"a row of {row.op!r} has a field that should be text"
        if fault := _impossible_figure(row):
            yield f"a row of {row.op!r} is impossible, as {fault}"
    for verdict in results.verdicts:
        if not all(map(isinstance, dataclasses.astuple(verdict), (str, str, int, dict, list))):
            yield f"the verdict on {verdict.op!r} has a field of the wrong kind"
    entries = collections.Counter([*(row.key for row in results.rows), *((v.op,) for v in results.verdicts)])
    yield from (f"the entry for {' '.join(key).strip()!r} is repeated" for key, count in entries.items() if count > 1)


def load(path: Path) -> Results:
    content = storage.read(path, FORMAT, VERSION)
    try:
        rows, verdicts = [Row(**row) for row in content["rows"]], [Verdict(**entry) for entry in content["verdicts"]]
        results = Results({**content["environment"]}, rows, verdicts, content["complete"])
        damage = next(_damage(results), None)
    except (KeyError, TypeError, AttributeError) as error:
        damage = f"a field is missing or of the wrong kind ({error})"
    if damage:
        raise storage.FileError(f"{path} is damaged: {damage}")
    return results
