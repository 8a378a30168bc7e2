"""`report`, `compare` and `check`: the commands that judge results."""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from tritops.cli.common import (
    FAILURE,
    Backend,
    Json,
    Quick,
    Rehearse,
    expanded,
    finite,
    print_error,
    progress,
    reading_arguments,
    refuse_to_overwrite,
    show,
    show_json,
    write,
)
from tritops.reports import change, results
from tritops.reports.comparison import Comparison
from tritops.reports.document import FORMATS, Document
from tritops.reports.summary import summarise
from tritops.runtime.process import storage


class Style(str, enum.Enum):
    text = "text"
    markdown = "markdown"
    csv = "csv"
    html = "html"


Format = Annotated[Style, typer.Option("--format", case_sensitive=False)]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", callback=expanded, help="Write here instead of printing.")
]
File = Annotated[
    Path,
    typer.Argument(callback=expanded, help="A result file of `tritops bench` or `tritops test`.", show_default=False),
]
GATE = "Fail if the speed-up beyond the noise is below this, a run is incomplete, or a result newly fails or is gone."


def _emit(document: Document, style: Style, out: Path | None) -> None:
    if out:
        storage.write_text(out, FORMATS[style.value](document))
    elif style is Style.text:
        show(document)
    else:
        write(FORMATS[style.value](document), sys.stdout)


def report(file: File, style: Format = Style.text, out: Out = None) -> None:
    """Show a result file."""
    document = summarise(results.load(file))
    refuse_to_overwrite(out, file)
    _emit(document, style, out)


def compare(
    before: File,
    after: File,
    fail_below: Annotated[float | None, typer.Option(min=0, callback=finite, help=GATE)] = None,
    style: Format = Style.text,
    out: Out = None,
    json: Json = False,
) -> None:
    """Show how many times as fast the second result file is as the first."""
    comparison = Comparison(results.load(before), results.load(after))
    refuse_to_overwrite(out, before, after)
    if json:
        show_json(comparison.content())
    if out or not json:
        _emit(comparison.document(), style, out)
    if fail_below is not None and (objection := comparison.objection(fail_below)):
        print_error(objection)
        raise typer.Exit(FAILURE)


def check(
    op: Annotated[str, typer.Argument(help="An ATen name.", show_default=False)],
    base: Annotated[str, typer.Option(metavar="REV", help="The commit to compare the working tree with.")] = "HEAD",
    backend: Backend = None,
    rehearse: Rehearse = False,
    quick: Quick = False,
    fail_below: Annotated[float, typer.Option(min=0, callback=finite, help=GATE)] = 0.95,
    timeout: Annotated[
        float, typer.Option(min=1, max=1e6, callback=finite, help="Seconds for each test or benchmark.")
    ] = 1800,
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", callback=expanded, help="A folder for the result files.")
    ] = None,
    out: Out = None,
) -> None:
    """Test and time an op in the working tree and at a commit, and write a Markdown report."""
    options = [f"--backend={backend}"] * bool(backend) + ["--rehearse"] * rehearse + ["--quick"] * quick
    if out:
        storage.check_writable(out)
    if keep and not keep.is_dir():
        raise storage.FileError(f"{keep} is not a folder")
    with reading_arguments(), progress(change.STEPS) as step:
        document, passed = change.check(change.Request(op, base, options, fail_below, timeout, keep), step)
    _emit(document, Style.markdown, out)
    raise typer.Exit(0 if passed else FAILURE)
