"""What one run of a program called, and where its time went."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritops.reports.document import Cell, Document, Table
from tritops.runtime.counters import OpStats, Overhead
from tritops.runtime.process import storage

FORMAT, VERSION = "tritops-calls", 1  # New figures get new fields at the top, so that older readers pass over them.


@dataclass
class Unserved:
    calls: int = 0
    device_seconds: float = 0.0


@dataclass
class DeviceTimes:
    ops: dict[str, float] = field(default_factory=dict)  # Seconds for each op that has a kernel here.
    without_kernel: dict[str, Unserved] = field(default_factory=dict)
    other_seconds: float = 0.0  # Work outside ATen's ops, such as another library's kernels or a replayed graph.
    ended_early: str | None = None  # When and why, if the profile covers only the start of the program.


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1e3


@dataclass
class Calls:
    counts: dict[str, OpStats]
    host_seconds: dict[str, float]
    overhead: Overhead
    device: DeviceTimes | None  # Only a profiled run has them.

    def save(self, path: Path, disagreement: str | None) -> None:
        device = self.device
        storage.write(
            path,
            FORMAT,
            VERSION,
            calls={name: dataclasses.asdict(record) for name, record in self.counts.items()},
            disagreement=disagreement,
            host_seconds=self.host_seconds,
            overhead=self.overhead._asdict(),
            device_seconds=device and device.ops,
            without_kernel=device and dataclasses.asdict(device)["without_kernel"],
            other_device_seconds=device and device.other_seconds,
            profile_ended_early=device and device.ended_early,
        )

    def _table(self) -> Table:
        """The ops that took longest come first: on the device if that is known, and otherwise on the host."""
        host, device = self.host_seconds, self.device.ops if self.device else {}
        rows: list[list[Cell]] = []
        for name in sorted({*self.counts, *device}, key=lambda op: (-device.get(op, 0), -host.get(op, 0), op)):
            record = self.counts.get(name, OpStats())
            reasons = ", ".join(f"{why} ({count:,})" for why, count in record.reasons.items())
            times = _milliseconds(host.get(name)), _milliseconds(device.get(name))
            rows.append([name, record.served, record.handed_back, *times, reasons if name in self.counts else "off"])
        return Table("Calls", ("op", "served", "handed back", "host ms", "device ms", "reasons"), rows)

    def document(self, remarks: Sequence[str] = ()) -> Document:
        records, (plans, planning, kernels, compiling) = self.counts.values(), self.overhead
        served, handed_back = sum(r.served for r in records), sum(r.handed_back for r in records)
        paragraphs = [
            *remarks,
            f"The calls took {sum(self.host_seconds.values()):.3f} s on the host, besides {planning:.3f} s making "
            f"{plans:,} plans and {compiling:.3f} s compiling or loading {kernels:,} kernels.",
        ]
        tables = [self._table()]
        if device := self.device:
            lacking = sorted(device.without_kernel.items(), key=lambda item: -item[1].device_seconds)
            rows: list[list[Cell]] = [[name, op.calls, _milliseconds(op.device_seconds)] for name, op in lacking]
            tables.append(Table("Ops with no kernel here", ("op", "calls", "device ms"), rows))
            paragraphs.append(
                f"The device spent {sum(device.ops.values()):.3f} s on them, "
                f"{sum(op.device_seconds for _, op in lacking):.3f} s on ops with no kernel here, "
                f"and {device.other_seconds:.3f} s on other work. The profiler adds to the host's times."
            )
            paragraphs += [f"Profiling ended {device.ended_early}."] * bool(device.ended_early)
        return Document(f"tritops served {served:,} calls and handed back {handed_back:,}.", paragraphs, tables)
