"""How much faster one result file is than another."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from tritops.reports import summary
from tritops.reports.document import Cell, Chart, Document, Table
from tritops.reports.results import PASSED, TIME, Results, Row

MIN_NOISE = 0.02  # Even rounds that agree within one process differ by this much from the next process's.
SHOWN_NAMES = 5


class Match(NamedTuple):
    op: str
    dtype: str
    shape: str
    before: float
    after: float
    noise: float

    @property
    def speed_up(self) -> float:
        return self.before / self.after

    @property
    def is_noise(self) -> bool:
        return abs(math.log(self.speed_up)) <= math.log1p(self.noise)

    @property
    def change(self) -> str:
        return "within noise" if self.is_noise else "faster" if self.speed_up > 1 else "slower"


def _name(row: Row) -> str:
    return row.op if row.suite == "ops" else f"{row.suite}: {row.op}"


def _label(row: Row) -> str:
    return " ".join(filter(None, (_name(row), row.dtype, row.shape)))


def _listing(kind: str, names: list[str]) -> Iterator[str]:
    if names:
        rest = f" and {len(names) - SHOWN_NAMES} more" * (len(names) > SHOWN_NAMES)
        yield f"{kind}: {', '.join(names[:SHOWN_NAMES])}{rest}"


def _faults(before: Results, after: Results) -> Iterator[str]:
    """What fails a gate whatever the speed-up. A failure that both runs share is no news."""
    for when, side in ("first", before), ("second", after):
        if not side.complete:
            yield f"the {when} run is incomplete"
    old_statuses, statuses = ({v.op: v.status for v in side.verdicts} for side in (before, after))
    failed = [f"{v.op} ({v.status})" for v in after.verdicts if not v.ok and old_statuses.get(v.op) != v.status]
    yield from _listing("verdicts that newly fail", failed)
    yield from _listing("verdicts that are missing after", [op for op in old_statuses if op not in statuses])
    unchecked = [v.op for v in after.verdicts if v.ok and v.status != PASSED and old_statuses.get(v.op) == PASSED]
    yield from _listing("ops that passed and are now unchecked", unchecked)
    old_errors, keys = {row.key for row in before.rows if row.error}, {row.key for row in after.rows}
    failed = [_label(row) for row in after.rows if row.error and row.key not in old_errors]
    yield from _listing("rows that fail and did not before", failed)
    missing = [_label(row) for row in before.rows if not row.error and row.key not in keys]
    yield from _listing("rows that are missing after", missing)


class Comparison:
    """Rows are matched on suite, op, dtype and shape. Only those that both files timed are averaged."""

    def __init__(self, before: Results, after: Results) -> None:
        self.before, self.after = before, after
        self.faults = list(_faults(before, after))
        self.matches: list[Match] = []
        self.left_out: list[list[Cell]] = []
        first, second = ({row.key: row for row in side.rows if row.unit == TIME} for side in (before, after))
        alike = all(before.environment.get(key) == after.environment.get(key) for key in ("device", "torch"))
        for key, row in (first | second).items():
            a, b = first.get(key), second.get(key)
            if a and b and a.ours and b.ours and a.stock and b.stock and not (a.error or b.error):
                # On one kind of machine, as much of a change as PyTorch's own time shares is the machine's.
                drift = max((b.stock / a.stock if b.ours > a.ours else a.stock / b.stock) - 1, 0) * alike
                noise = max(a.noise + b.noise + drift, MIN_NOISE)
                self.matches.append(Match(_name(row), row.dtype, row.shape, a.ours, b.ours, noise))
                continue
            errors = [
                f"failed {when}: {side.error}" for when, side in (("before", a), ("after", b)) if side and side.error
            ]
            why = "; ".join(errors) or ("only before" if a else "only after")
            self.left_out.append([_name(row), row.dtype, row.shape, why])

    def mean(self, beyond_noise: bool = False) -> float | None:
        ratios = [1 if beyond_noise and match.is_noise else match.speed_up for match in self.matches]
        return statistics.geometric_mean(ratios) if ratios else None

    def objection(self, least: float) -> str | None:
        """Why the second file does not pass a gate, if it does not."""
        causes = list(self.faults)
        if (mean := self.mean(beyond_noise=True)) is None:
            causes.append("the two runs have no row in common that both timed")
        elif not mean >= least:
            causes.append(f"the speed-up beyond noise is {mean:.3f}, which is below {least:g}")
        return "; ".join(causes) or None

    def content(self) -> dict[str, object]:
        return {
            "faults": self.faults,
            "speed_up": self.mean(),
            "speed_up_beyond_noise": self.mean(beyond_noise=True),
            "matched": [m._asdict() | {"speed_up": m.speed_up, "is_noise": m.is_noise} for m in self.matches],
            "left_out": [dict(zip(("op", "dtype", "shape", "why"), row)) for row in self.left_out],
        }

    def document(self) -> Document:
        headline = "No row was timed in both runs."
        if self.matches:
            headline = (
                f"After is {self.mean():.3f} times as fast as before, in geometric mean over {len(self.matches)} rows, "
                f"or {self.mean(beyond_noise=True):.3f} if a change within the noise counts as none."
            )
        sides = ("Before", self.before), ("After", self.after)
        paragraphs = [headline, *(f"Fault: {fault}." for fault in self.faults)]
        paragraphs += [f"{when}: {' '.join(summary.setting_of(side))}" for when, side in sides]
        rows: list[list[Cell]] = [
            [m.op, m.dtype, m.shape, m.before, m.after, m.speed_up, f"{m.noise:.0%}", m.change] for m in self.matches
        ]
        chart = Chart(
            "Times as fast as before, in geometric mean for each op.",
            summary.by_op((m.op, m.speed_up) for m in self.matches),
        )
        headers = "op", "dtype", "shape", "before µs", "after µs", "speed-up", "noise", "change"
        left_out = Table("Not averaged", ("op", "dtype", "shape", "why"), self.left_out)
        return Document("tritops comparison", paragraphs, [Table("Before and after", headers, rows, chart), left_out])
