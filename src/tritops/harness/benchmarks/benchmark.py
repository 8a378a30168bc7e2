"""Times cases, turning whatever goes wrong with one into its row."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tritops.harness.benchmarks import timing
from tritops.harness.benchmarks.peers import PEERS, Peer
from tritops.harness.benchmarks.timing import Bench, Side
from tritops.harness.cases.from_schema import Case
from tritops.reports.results import Row
from tritops.runtime.dtypes import dtype_name


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]


def add_peers(bench: Bench, row: Row, side_of: Callable[[Peer], Side | None]) -> Row:
    for name in bench.peers:
        try:
            if side := side_of(PEERS[name]):
                row.peers[name] = timing.race([side], bench.rounds())[0].median
        except Exception as error:  # A peer's failure is not ours.
            row.note += f"{name} failed: {one_line(error)} "
    return row


def time_case(bench: Bench, case: Case) -> Row:
    try:
        arguments = case.arguments(bench.device)
        work = case.call(arguments)
        row = bench.compare(case.name, work, moved=case.bytes_moved(arguments, work()))
    except Exception as error:
        row = Row(case.name, error=one_line(error))
    else:
        add_peers(bench, row, lambda peer: peer.side(case, arguments))
    return dataclasses.replace(row, dtype=dtype_name(case.dtype), shape=case.label)


def add_device_times(bench: Bench, case: Case, row: Row) -> None:
    """This attaches the profiler, so it comes after every wall time. A profiler that sees no kernel gives no time."""
    try:
        work = case.call(case.arguments(bench.device))
        stock, ours = timing.race([Side(work), Side(work, bench.enabled)], 1, timing.on_device)
        row.stock_device, row.ours_device = stock.median or None, ours.median or None
    except Exception as error:
        row.note += f"no device time: {one_line(error)}"
