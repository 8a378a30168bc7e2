"""`test`, `bench` and `tune`: the commands that run ops on a device."""

import contextlib
import dataclasses
import enum
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tritops.cli.common import (
    FAILURE,
    INTERRUPTED,
    Backend,
    Everything,
    Json,
    Ops,
    Quick,
    Rehearse,
    expanded,
    finite,
    progress,
    reading_arguments,
    refuse_to_overwrite,
    show,
    show_json,
)
from tritops.reports.document import Cell, Document, Table
from tritops.reports.results import Results
from tritops.reports.summary import summarise
from tritops.runtime.process import storage

if TYPE_CHECKING:
    from tritops.dispatch.switch import Setting
    from tritops.harness.cases.from_schema import Case

Out = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", callback=expanded, help="Keep the results here, as they come.")
]
Shapes = Annotated[
    Path | None,
    typer.Option("--shapes", metavar="FILE", callback=expanded, help="YAML that maps ops to lists of shapes."),
]
Dtypes = Annotated[list[str] | None, typer.Option("--dtype", help="Instead of the op's usual ones. May be repeated.")]


class Reference(str, enum.Enum):
    device = "device"
    cpu = "cpu"


@contextlib.contextmanager
def _collecting(setting: "Setting", out: Path | None, json: bool) -> Iterator[Results]:
    """Results that are saved and shown at the end, however the run ends. They decide the exit status."""
    from tritops.harness import environment

    results = Results(environment.describe(setting))
    if out:
        storage.check_writable(out)
        if out.is_file():  # If this run dies early, the one before must not pass for it.
            results.save(out)
    with contextlib.suppress(KeyboardInterrupt):
        yield results
        results.complete = True
    results.verdicts.sort(key=lambda verdict: verdict.op)
    results.save(out)
    show_json(results.content()) if json else show(summarise(results))
    raise typer.Exit(INTERRUPTED if not results.complete else 0 if results.ok else FAILURE)


def _indices(devices: str, setting: "Setting") -> list[int]:
    import torch

    count = 1 if setting.target.platform.device_type == "cpu" else torch.accelerator.device_count()
    known = {str(index): index for index in range(count)}
    wanted = list(known) if devices == "all" else [part.strip() for part in devices.split(",")]
    if not set(wanted) <= set(known):
        raise ValueError(f"--devices takes 'all' or indices from 0 to {count - 1} between commas, not {devices!r}")
    return [known[part] for part in wanted]


def test(
    ops: Ops = None,
    backend: Backend = None,
    rehearse: Rehearse = False,
    quick: Quick = False,
    reference: Annotated[Reference, typer.Option(help="Where PyTorch's answers come from.")] = Reference.device,
    devices: Annotated[str, typer.Option(help="Indices between commas, or 'all'.")] = "0",
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Workers for each device.")] = 1,
    timeout: Annotated[float, typer.Option(min=0.1, max=1e6, callback=finite, help="Seconds for each op.")] = 900,
    out: Out = None,
    json: Json = False,
) -> None:
    """Check ops against PyTorch. A crash or a hang is that op's result, and the rest go on."""
    from tritops.dispatch import selection
    from tritops.harness import environment
    from tritops.harness.conformance import workers

    with reading_arguments():
        names, setting = selection.names(ops or None), environment.resolve(backend, rehearse, everything=True)
        indices = _indices(devices, setting) * jobs
    job = workers.Job(backend, rehearse, quick, reference is Reference.cpu)
    with _collecting(setting, out, json) as results, progress(len(names)) as step:
        step("starting")
        with contextlib.closing(workers.verdicts(names, job, indices, timeout)) as verdicts:
            for verdict in verdicts:
                results.verdicts.append(verdict)
                results.save(out)
                step(f"{verdict.op} {verdict.status}")


def _cases(
    ops: list[str] | None, file: Path | None, dtypes: list[str] | None, setting: "Setting", quick: bool
) -> list["Case"]:
    from tritops.dispatch import selection
    from tritops.harness import environment
    from tritops.harness.cases import shapes

    user_shapes, wanted = shapes.read(file) if file else {}, [shapes.parse_dtype(name) for name in dtypes or ()]
    names = sorted(user_shapes) if user_shapes and not ops else selection.names(ops or None)
    device = environment.current_device(setting)
    return [case for name in names for case in shapes.choose(name, device, wanted, user_shapes, quick)]


def bench(
    ops: Ops = None,
    backend: Backend = None,
    rehearse: Rehearse = False,
    everything: Everything = False,
    quick: Quick = False,
    suite: Annotated[list[str] | None, typer.Option(help="A named suite, or 'all'. May be repeated.")] = None,
    shapes: Shapes = None,
    dtype: Dtypes = None,
    peer: Annotated[list[str] | None, typer.Option(help="compile, flaggems or liger. May be repeated.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="Draw the shapes of the suites sweep and programs.")
    ] = None,
    out: Out = None,
    json: Json = False,
) -> None:
    """Time ops or suites beside PyTorch, and against the memory bandwidth."""
    from tritops.harness import environment
    from tritops.harness.benchmarks import benchmark, catalog, peers, timing

    with reading_arguments():
        refuse_to_overwrite(out, shapes)
        for name in peer or ():
            peers.require_installed(name)
        setting = environment.resolve(backend, rehearse, everything)
        options = [f"--backend={backend}"] * bool(backend) + ["--rehearse"] * rehearse + ["--everything"] * everything
        chosen = catalog.named(suite or ())
        timer = timing.Bench(setting, quick, seed, list(dict.fromkeys(peer or ())), options)
        if seed is not None and not set(chosen) & set(catalog.SEEDED):
            raise ValueError(f"--seed needs one of the suites {' and '.join(catalog.SEEDED)}")
        if chosen and timer.device != timing.accelerator():
            raise ValueError(f"the suites run on {timing.accelerator()} here, and this backend on {timer.device}")
        cases = _cases(ops, shapes, dtype, setting, quick) if ops or shapes or not chosen else []
    if peer and (alone := [name for name in chosen if name not in catalog.WITH_PEERS]):
        print(f"note: no peer is timed in {', '.join(alone)}; try {', '.join(catalog.WITH_PEERS)}", file=sys.stderr)
    profiled = cases if timer.device != "cpu" else []
    with _collecting(setting, out, json) as results, progress(len(cases) + len(chosen) + len(profiled)) as step:
        for case in cases:
            step(f"{case.name} {case.label}")
            results.add(benchmark.time_case(timer, case))
            results.save(out)
        for name in chosen:
            step(f"suite {name}")
            for row in catalog.run(timer, name):
                results.add(row)
                results.save(out)
        for case, row in zip(profiled, results.rows):
            step(f"profiling {case.name} {case.label}")
            if not row.error:
                benchmark.add_device_times(timer, case, row)


def tune(
    ops: Ops = None,
    backend: Backend = None,
    rehearse: Rehearse = False,
    quick: Quick = False,
    shapes: Shapes = None,
    dtype: Dtypes = None,
    json: Json = False,
) -> None:
    """Search tile settings on scratch tensors, and keep the winners for later runs on this kind of device."""
    from tritops.harness import environment
    from tritops.harness.conformance import oracle
    from tritops.harness.tuner import Finding, Tuner
    from tritops.runtime.compilation import tuning

    with reading_arguments():
        setting = environment.resolve(backend, rehearse, everything=True)
        cases = _cases(ops, shapes, dtype, setting, quick)
    tuning.save([])  # A file that cannot be written says so before the search.
    cases += [] if quick else [dataclasses.replace(case, transposed=True) for case in cases]
    tuner, status = Tuner(setting), INTERRUPTED
    findings: list[Finding] = []
    errors: list[list[Cell]] = []
    with contextlib.suppress(KeyboardInterrupt), progress(len(cases)) as step:
        for case in cases:
            step(f"{case.name} {case.label}")
            try:
                found = list(tuner.tune(case))
            except oracle.ERRORS as error:
                errors.append([case.name, case.label, str(error).strip().partition("\n")[0]])
                continue
            if found:
                findings += found
                tuning.save(finding.winner for finding in found)
        status = FAILURE if errors else 0

    def settings(config: tuning.Config) -> str:
        return " ".join(f"{name}={value}" for name, value in config.items()) or "the default rules"

    if json:
        records = [{**winner._asdict(), "rejected": rejected} for winner, rejected in findings]
        show_json({"winners": records, "errors": errors})
    else:
        winners: list[list[Cell]] = [
            [winner.size_class, winner.kernel, settings(winner.config), winner.gain] for winner, _ in findings
        ]
        refused = [
            [winner.size_class, settings(config), why] for winner, rejected in findings for config, why in rejected
        ]
        tables = [
            Table("Winners", ("size class", "kernel", "settings", "gain"), winners),
            Table("Rejected", ("size class", "settings", "why"), refused),
            Table("Errors", ("op", "shape", "error"), errors),
        ]
        show(Document(f"Tuned {len(findings)} size classes", [f"The winners are in {tuning.path()}."], tables))
    raise typer.Exit(status)
