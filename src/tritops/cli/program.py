"""`run`: a user's program, unchanged, with the library on."""

import importlib.util
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

import tritops
from tritops.cli.common import (
    FAILURE,
    INTERRUPTED,
    Backend,
    Everything,
    Rehearse,
    expanded,
    reading_arguments,
    show,
    spare,
)
from tritops.dispatch import switch
from tritops.reports.document import Cell, Document, Table
from tritops.runtime import settings, storage

FORMAT, VERSION = "tritops-calls", 1
Names = Annotated[list[str] | None, typer.Option(metavar="OP", help="A name or glob. May be repeated.")]


def _locate(target: str, is_module: bool) -> None:
    """Set the import path as Python itself would."""
    sys.path[0] = os.getcwd() if is_module else str(Path(target).resolve().parent)
    if is_module and importlib.util.find_spec(target.partition(".")[0]) is None:
        raise ValueError(f"there is no module named {target}")
    if not is_module and not Path(target).exists():
        raise ValueError(f"{target} does not exist")


def _execute(command: list[str], is_module: bool, silent: tuple[type[BaseException], ...]) -> int | str | None:
    """The status that the program would have given Python."""
    sys.argv = list(command)
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
    except SystemExit as request:
        return request.code
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        if not isinstance(error, silent):
            traceback.print_exception(type(error), error, frames)
        return FAILURE
    return 0


def _calls(remarks: list[str]) -> Document:
    stats = tritops.stats()
    rows: list[list[Cell]] = [
        [name, record.served, record.handed_back, ", ".join(f"{why} ({n:,})" for why, n in record.reasons.items())]
        for name, record in sorted(stats.items(), key=lambda item: -item[1].served - item[1].handed_back)
    ]
    served, handed_back = sum(r.served for r in stats.values()), sum(r.handed_back for r in stats.values())
    title = f"tritops served {served:,} calls and handed back {handed_back:,}."
    return Document(title, remarks, [Table("Calls", ("op", "served", "handed back", "reasons"), rows)])


def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="The program and its arguments.")],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as for python -m.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Stop at the first call that PyTorch answers otherwise.")
    ] = False,
    include: Names = None,
    exclude: Names = None,
    backend: Backend = None,
    everything: Everything = False,
    rehearse: Rehearse = False,
    json: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=expanded, help="Also write the counts here, one file a rank."),
    ] = None,
) -> None:
    """Run a program with tritops on, then list the calls that were served and handed back."""
    from tritops.dispatch import python_route
    from tritops.harness import environment
    from tritops.harness.verify import Disagreement, Verifier

    verifier, rank = Verifier(), settings.variable("RANK")
    command = [os.path.expanduser(command[0]), *command[1:]]
    with reading_arguments():
        _locate(command[0], module)
        if json:
            storage.check_writable(json := json.absolute())  # The program may change its folder.
            spare(json, Path(command[0]))
        setting = switch.resolve(include or None, exclude, backend, everything, rehearse)
        if verify and setting is None:
            raise RuntimeError(environment.NO_ACCELERATOR)
    with switch.applied(python_route.observed(setting, verifier) if verify and setting else setting):
        status = _execute(command, module, (Disagreement,))
    sys.stdout.flush()
    unchecked = ", ".join(f"{name} ({count:,})" for name, count in verifier.unchecked.items())
    remarks = [f"{verifier.checked:,} calls agree with PyTorch."] * verify + [f"Not checked: {unchecked}."] * bool(
        unchecked
    )
    if rank in (None, "0"):
        show(_calls(remarks), sys.__stderr__)  # The program may have replaced sys.stderr.
    if verifier.first:
        print(f"tritops{f' on rank {rank}' * bool(rank)}: {verifier.first}", file=sys.stderr)
    if json:
        calls: dict[str, Any] = {name: vars(record) for name, record in tritops.stats().items()}
        path = json.with_stem(f"{json.stem}.{rank}") if rank else json
        storage.write(path, FORMAT, VERSION, calls=calls, disagreement=verifier.first and str(verifier.first))
    sys.exit(status or (FAILURE if verifier.first else 0))
