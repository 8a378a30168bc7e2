"""The `tritops` command. Each subcommand imports torch only when it runs, so that help and reports are quick."""

import sys
from typing import Annotated

import typer

from tritops.cli import measuring, program, reporting, status, tuning
from tritops.cli.common import MISUSE, print_error
from tritops.runtime.errors import UnsupportedTriton
from tritops.runtime.process import settings
from tritops.runtime.process.storage import FileError

app = typer.Typer(
    help="Run, test and time tritops. The exit status is 0 for a pass, 1 for a failure and 2 for misuse.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(status.info)
app.command()(status.ops)
app.command(context_settings={"allow_interspersed_args": False})(program.run)
for _command in (measuring.test, measuring.bench, tuning.tune, measuring.qualify):
    app.command()(_command)
for _report in (reporting.report, reporting.compare, reporting.check):
    app.command()(_report)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tritops {settings.version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Holds the options that come before a subcommand."""


def main() -> None:
    try:
        app(prog_name="tritops")
    except (FileError, UnsupportedTriton) as error:
        print_error(str(error))
        sys.exit(MISUSE)
