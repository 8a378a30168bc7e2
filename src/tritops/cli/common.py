"""What the subcommands share: options, exit statuses, errors, progress and output."""

import contextlib
import json
import math
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from tritops.reports import document
from tritops.reports.document import Document
from tritops.runtime.process import settings, storage

FAILURE, MISUSE, INTERRUPTED = 1, 2, 130

Ops = Annotated[list[str] | None, typer.Argument(help="Names or globs. All ops by default.", show_default=False)]
Backend = Annotated[str | None, typer.Option("--backend", help="Instead of the detected one.")]
Rehearse = Annotated[bool, typer.Option("--rehearse", help="Run the backend's plans on the device at hand.")]
Everything = Annotated[bool, typer.Option("--everything", help="Also serve the calls that PyTorch runs faster.")]
Quick = Annotated[bool, typer.Option("--quick", help="Fewer samples, dtypes, shapes and rounds.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def expanded(path: Path | None) -> Path | None:
    """The callback of every path on the command line."""
    return path and settings.expanded(path)


def finite(number: float | None) -> float | None:
    """The callback of every real number. NaN lies within any range, and no speed-up is below it."""
    if number is not None and not math.isfinite(number):
        raise typer.BadParameter(f"{number} is not a finite number")
    return number


def refuse_to_overwrite(out: Path | None, *inputs: Path | None) -> None:
    if out and out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
        raise storage.FileError(f"{out} is an input of this command, and its output would overwrite it")


def print_error(message: str) -> None:
    print(f"error: {document.plain(message)}", file=sys.stderr)


@contextlib.contextmanager
def reading_arguments() -> Iterator[None]:
    """An error in here is the user's mistake, so it is shown as one line."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        print_error(str(error))
        raise typer.Exit(MISUSE) from None


@contextlib.contextmanager
def progress(total: int | None) -> Iterator[Callable[[str], None]]:
    """A bar on the terminal. Calling the result begins a step. SIGTERM interrupts it as Ctrl-C does."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # It is drawn at each step and not by a thread, which would disturb timings.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    task, begun, interrupted = bar.add_task("", total=total), 0, False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def step(description: str) -> None:
        nonlocal begun
        if interrupted:  # Python drops an exception that is raised in a finaliser or as a C callback begins.
            raise KeyboardInterrupt
        bar.update(task, description=escape(description), completed=begun, refresh=True)
        begun += 1

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with bar:
            yield step
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def write(text: str, file: TextIO) -> None:
    """As UTF-8 whatever the locale, like our files."""
    file.flush()
    file.buffer.write(text.encode())
    file.flush()


def show(content: Document, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    if file.isatty():
        document.show(content, Console(file=file))
    else:
        write(document.as_text(content), file)


def show_json(content: object) -> None:
    print(json.dumps(content, indent=1))
