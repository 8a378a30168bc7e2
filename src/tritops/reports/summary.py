"""One result file as a document."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Sequence

from tritops.reports.document import Cell, Chart, Document, Table
from tritops.reports.results import MILLISECONDS, TIME, Results, Row, Verdict

SHOWN_FAILURES = 3


def by_op(ratios: Iterable[tuple[str, float]]) -> dict[str, float]:
    groups = collections.defaultdict(list)
    for op, ratio in ratios:
        groups[op].append(ratio)
    return {op: statistics.geometric_mean(group) for op, group in groups.items()}


def setting_of(results: Results) -> list[str]:
    lines = ["; ".join(f"{name}: {value}" for name, value in results.environment.items()) + "."]
    if results.rows and "interpreter" in str(results.environment.get("device")):
        lines.append("The interpreter's times say nothing of an accelerator.")
    return lines + ["The run was interrupted, so these results are partial."] * (not results.complete)


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _busy(row: Row) -> float | None:
    """Our device time if it was measured, or else our wall time."""
    return row.ours_device or row.ours


def _timings(suite: str, rows: Sequence[Row]) -> Table:
    unit = "µs" if rows[0].unit == TIME else rows[0].unit
    peers = list(dict.fromkeys(name for row in rows for name in row.peers))
    headers = ["op", "dtype", "shape", f"PyTorch {unit}", f"tritops {unit}", "speed-up", "PyTorch device µs"]
    headers += [
        "tritops device µs",
        *(f"{name} {unit}" for name in peers),
        "GB/s",
        "floor µs",
        "share of floor",
        "note",
    ]
    lines: list[list[Cell]] = []
    ratios = []
    for row in rows:
        ratio, busy = _ratio(row.stock, row.ours) if row.unit in (TIME, MILLISECONDS) else None, _busy(row)
        ratios += [(row.op, ratio)] if ratio and row.unit == TIME else []
        note = "failed" * bool(row.error) or row.note or "handed back" * bool(row.handed_back and not row.served)
        times = [row.stock, row.ours, ratio, row.stock_device, row.ours_device, *map(row.peers.get, peers)]
        traffic = [_ratio(row.moved and row.moved / 1000, busy), row.floor, _ratio(row.floor, busy)]
        lines.append([row.op, row.dtype, row.shape, *times, *traffic, note])
    return Table(
        f"Suite {suite}",
        headers,
        lines,
        Chart("Times as fast as PyTorch, in geometric mean for each op.", by_op(ratios)),
    )


def verdict_tables(verdicts: Sequence[Verdict], title: str = "Conformance") -> list[Table]:
    def others(verdict: Verdict) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in verdict.others.items())

    rows: list[list[Cell]] = [[v.op, v.status, v.served, others(v)] for v in verdicts]
    failures = [[v.op, failure] for v in verdicts for failure in v.failures[:SHOWN_FAILURES]]
    return [
        Table(title, ["op", "result", "calls checked", "not checked"], rows),
        Table("Failures", ["op", "cause"], failures),
    ]


def timing_tables(rows: Sequence[Row]) -> list[Table]:
    suites = dict.fromkeys(row.suite for row in rows)
    errors = Table(
        "Failed rows",
        ("op", "dtype", "shape", "cause"),
        [[row.op, row.dtype, row.shape, row.error] for row in rows if row.error],
    )
    return [*(_timings(suite, [row for row in rows if row.suite == suite]) for suite in suites), errors]


def _headline(suite: str, rows: Sequence[Row]) -> str | None:
    ratios = [(ratio, row) for row in rows if (ratio := _ratio(row.stock, row.ours))]
    if not ratios:
        return None
    mean, (least, worst) = statistics.geometric_mean(r for r, _ in ratios), min(ratios, key=lambda pair: pair[0])
    text = f"Suite {suite}: {mean:.3g} times as fast as PyTorch in geometric mean, "
    text += f"over {len(ratios)} of {len(rows)} rows."
    if floors := [ratio for row in rows if (ratio := _ratio(_busy(row), row.floor))]:
        text += f" It takes {statistics.geometric_mean(floors):.3g} times the floor in geometric mean."
    if len(ratios) > 1:
        label = " ".join(filter(None, (worst.op, worst.dtype, worst.shape)))
        text += f" The worst row has {least:.3g} of PyTorch's speed: {label}."
    return text


def summarise(results: Results) -> Document:
    paragraphs = setting_of(results)
    if counts := collections.Counter(str(verdict.status) for verdict in results.verdicts):
        paragraphs.append("Ops: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    for suite in dict.fromkeys(row.suite for row in results.rows):
        rows = [row for row in results.rows if row.suite == suite and row.unit == TIME]
        paragraphs += filter(None, [_headline(suite, rows)])
    return Document("tritops results", paragraphs, [*verdict_tables(results.verdicts), *timing_tables(results.rows)])
