"""Times a single call beside PyTorch and the peers, and makes its row."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tritops.harness.benchmarks import timing
from tritops.harness.benchmarks.peers import PEERS
from tritops.harness.benchmarks.timing import Bench, Side
from tritops.harness.cases.from_schema import Case
from tritops.harness.cases.timed_call import Call, TimedCall
from tritops.reports.results import Row
from tritops.runtime.dtypes import dtype_name

SLOW_CALL = 50_000  # µs. PyTorch's scan along a long outer axis is serial, and its rounds would take minutes.


class Method(NamedTuple):
    """How a suite's calls are timed."""

    rounds: int = timing.ROUNDS
    host_bound: bool = False  # Host time is what counts, so the row gets no bandwidth floor and no peers.
    may_be_slow: bool = False  # PyTorch is timed only once if it takes SLOW_CALL or longer.


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]


def _add_peers(bench: Bench, row: Row, call: Call) -> None:
    for name in bench.peers:
        try:
            if side := PEERS[name].call(call):
                row.peers[name] = timing.race([side], bench.rounds())[0].median
        except Exception as error:  # A peer's failure is not ours.
            row.note += f"{name} failed: {one_line(error)} "


def _labelled(row: Row, timed: TimedCall) -> Row:
    return dataclasses.replace(row, dtype=dtype_name(timed.dtype) if timed.dtype else "", shape=timed.label)


def time_call(bench: Bench, timed: TimedCall, method: Method) -> Row:
    call = timed.make()
    moved = None if method.host_bound else timed.bytes_moved(call)
    if method.may_be_slow and (once := timing.wall(call, 1)) >= SLOW_CALL:
        row = bench.row(timed.name, [Side(lambda: None), Side(call, bench.enabled)], moved, rounds=method.rounds)
        row.stock, row.note = once, "PyTorch was timed once. "
    else:
        row = bench.compare(timed.name, call, moved=moved, rounds=method.rounds)
    if not method.host_bound:
        _add_peers(bench, row, call)
    return _labelled(row, timed)


def time_or_report(bench: Bench, timed: TimedCall, method: Method) -> Row:
    """`time_call` for a generated call, which may be invalid or too large. An error becomes its row."""
    try:
        return time_call(bench, timed, method)
    except Exception as error:
        return _labelled(Row(timed.name, error=one_line(error)), timed)


def time_case(bench: Bench, case: Case) -> Row:
    row = time_or_report(bench, case.timed(bench.device), Method())
    if not (row.error or row.served or row.handed_back):
        row.note += "It is off, so both times are PyTorch's; try --everything. "
    return row


def add_device_times(bench: Bench, case: Case, row: Row) -> None:
    """This attaches the profiler, so it comes after every wall time. A profiler that sees no kernel gives no time."""
    try:
        call = case.timed(bench.device).make()
        stock, ours = timing.race([Side(call), Side(call, bench.enabled)], 1, timing.on_device)
        row.stock_device, row.ours_device = stock.median or None, ours.median or None
    except Exception as error:
        row.note += f"no device time: {one_line(error)}"
