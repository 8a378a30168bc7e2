"""One result file as a document."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Sequence

from tritops.reports.document import Cell, Chart, Document, Table
from tritops.reports.results import TIME, Results, Row, Verdict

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


def _over(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _timings(suite: str, rows: Sequence[Row]) -> Table:
    unit = "µs" if rows[0].unit == TIME else rows[0].unit
    peers = list(dict.fromkeys(name for row in rows for name in row.peers))
    headers = ["op", "dtype", "shape", f"PyTorch {unit}", f"tritops {unit}", "speed-up", "PyTorch device µs"]
    headers += ["tritops device µs", *(f"{name} µs" for name in peers), "GB/s", "floor µs", "share of floor", "note"]
    lines: list[list[Cell]] = []
    ratios = []
    for row in rows:
        ratio, busy = _over(row.stock, row.ours) if row.unit == TIME else None, row.ours_device or row.ours
        ratios += [(row.op, ratio)] if ratio else []
        note = "failed" * bool(row.error) or row.note or "handed back" * bool(row.handed_back and not row.served)
        times = [row.stock, row.ours, ratio, row.stock_device, row.ours_device, *map(row.peers.get, peers)]
        traffic = [_over(row.moved and row.moved / 1000, busy), row.floor, _over(row.floor, busy)]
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
        "Failed rows", ("op", "dtype", "shape", "cause"), [[*row.key[1:], row.error] for row in rows if row.error]
    )
    return [*(_timings(suite, [row for row in rows if row.suite == suite]) for suite in suites), errors]


def summarise(results: Results) -> Document:
    paragraphs = setting_of(results)
    if counts := collections.Counter(str(verdict.status) for verdict in results.verdicts):
        paragraphs.append("Ops: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    for suite in dict.fromkeys(row.suite for row in results.rows):
        rows = [row for row in results.rows if row.suite == suite and row.unit == TIME]
        if ratios := [row.stock / row.ours for row in rows if row.stock and row.ours]:
            mean = f"{statistics.geometric_mean(ratios):.3g} times as fast as PyTorch in geometric mean"
            paragraphs.append(f"Suite {suite}: {mean}, over {len(ratios)} of {len(rows)} rows.")
    return Document("tritops results", paragraphs, [*verdict_tables(results.verdicts), *timing_tables(results.rows)])
