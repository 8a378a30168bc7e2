"""`tune`: the command that fits the library to a device."""

import contextlib
import dataclasses
import itertools
import operator
from typing import TYPE_CHECKING, Annotated

import typer

from tritops.cli.common import (
    FAILURE,
    INTERRUPTED,
    Backend,
    Json,
    Ops,
    Quick,
    Rehearse,
    progress,
    reading_arguments,
    show,
    show_json,
)
from tritops.cli.measuring import Dtypes, Shapes, cases_for
from tritops.reports.document import Cell, Document, Table

if TYPE_CHECKING:
    from tritops.harness.tuner import Finding
    from tritops.runtime.compilation.tuning import Config
    from tritops.runtime.planning.rules import Measurement


def _settings(config: "Config") -> str:
    return " ".join(f"{name}={value}" for name, value in config.items()) or "the default rules"


def _tile_tables(findings: list["Finding"]) -> list[Table]:
    winners: list[list[Cell]] = [
        [winner.size_class, winner.kernel, _settings(winner.config), winner.gain] for winner, _ in findings
    ]
    refused = [[winner.size_class, _settings(config), why] for winner, rejected in findings for config, why in rejected]
    return [
        Table("Winners", ("size class", "kernel", "settings", "gain"), winners),
        Table("Rejected", ("size class", "settings", "why"), refused),
    ]


def tune(
    ops: Ops = None,
    backend: Backend = None,
    rehearse: Rehearse = False,
    quick: Quick = False,
    shapes: Shapes = None,
    dtype: Dtypes = None,
    json: Json = False,
    tiles: Annotated[bool, typer.Option(help="Search tile settings, which takes most of the time.")] = True,
) -> None:
    """Search tile settings and time ops against the vendor's, and keep both for later runs on this kind of device."""
    from tritops.harness import environment
    from tritops.harness.conformance import oracle
    from tritops.harness.tuner import Tuner
    from tritops.runtime.compilation import tuning
    from tritops.runtime.planning.rules import WRONG

    with reading_arguments():
        setting = environment.resolve(backend, rehearse, everything=True)
        cases = cases_for(ops, shapes, dtype, setting, quick)
    tuning.save([])  # A file that cannot be written says so before the search.
    cases += [] if quick else [dataclasses.replace(case, transposed=True) for case in cases]
    cases.sort(key=(by_name := operator.attrgetter("name")))
    tuner, status = Tuner(setting), INTERRUPTED
    findings: list[Finding] = []
    errors: list[list[Cell]] = []
    measured: set[str] = set()
    platform, remarks = setting.target.platform, [f"The results are in {tuning.path()}."]
    measures = not (platform.rehearsing or platform.backend.everything)
    if not measures:
        remarks.append("No op is timed against the vendor's in a rehearsal, or on a backend that serves everything.")
    with contextlib.suppress(KeyboardInterrupt), progress(len(cases)) as step:
        # An op's measurements are saved together, since its first sizes alone would give another rule.
        for name, of_op in itertools.groupby(cases, by_name):
            measurements: list[Measurement] = []
            for case in of_op:
                step(f"{case.name} {case.label}")
                try:
                    if found := list(tuner.tune(case)) if tiles else []:
                        findings += found
                        tuning.save(finding.winner for finding in found)
                    if measures and (measurement := tuner.measure(case)):
                        measurements.append(measurement)
                except oracle.ERRORS as error:
                    errors.append([case.name, case.label, str(error).strip().partition("\n")[0]])
            errors += [[name, each.call, "its result is wrong"] for each in measurements if each.outcome == WRONG]
            if measurements:
                tuning.save([], measurements)
                measured.add(name)
        status = FAILURE if errors else 0
    remarks += ["The search was interrupted."] * (status == INTERRUPTED)
    rules = environment.measured_rules(environment.resolve(backend)) if measured else {}
    served = {name: str(rules[name]) for name in sorted(measured)}
    if json:
        records = [{**winner._asdict(), "rejected": rejected} for winner, rejected in findings]
        show_json({"winners": records, "served": served, "errors": errors})
    else:
        tables = [
            *_tile_tables(findings),
            Table("Against the vendor's kernels", ("op", "calls served"), list(served.items())),
            Table("Errors", ("op", "shape", "error"), errors),
        ]
        title = f"Tuned {len(findings)} size classes and measured {len(measured)} ops"
        show(Document(title, remarks, tables))
    raise typer.Exit(status)
