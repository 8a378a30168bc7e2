"""Judges a change to one op: each side's own `tritops` command tests and times it, in a process of its own."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tritops.reports import results, summary
from tritops.reports.comparison import Comparison
from tritops.reports.document import Document
from tritops.reports.results import PASSED, Results
from tritops.runtime.process import settings, storage

STEPS = 6  # `ops`, `test` and `bench`, on each side.
_TRITOPS = sys.executable, "-m", "tritops"


class Request(NamedTuple):
    op: str
    base: str
    options: Sequence[str]  # For both `test` and `bench`.
    least: float  # The lowest speed-up that passes.
    seconds: float  # For each step.
    keep: Path | None = None  # A folder for the result files.


class Broken(Exception):
    """One side could not be run."""


def _git(*arguments: str, problem: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise ValueError("check needs git, which is not installed") from None
    if done.returncode:
        raise ValueError(problem)
    return done.stdout.strip()


class _Side:
    def __init__(self, name: str, source: Path, folder: Path, request: Request, step: Callable[[str], None]) -> None:
        self.name, self._folder, self._request, self._step = name, folder, request, step
        path = os.pathsep.join(filter(None, (str(source), settings.variable("PYTHONPATH"))))
        self._environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        self._step(f"{arguments[0]}, {self.name}")
        command, seconds = [*_TRITOPS, *arguments], self._request.seconds
        with subprocess.Popen(
            command, cwd=self._folder, env=self._environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                output, errors = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                raise Broken(f"tritops {arguments[0]} took more than {seconds:g} s {self.name} the change") from None
            finally:
                _end(process)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def _broken(self, done: subprocess.CompletedProcess[str], how: str = "fails") -> Broken:
        cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        subcommand = done.args[len(_TRITOPS)]
        return Broken(f"tritops {subcommand} {how} {self.name} the change: {cause}")

    def ops(self) -> list[str]:
        if (done := self._run("ops", "--json")).returncode:
            raise self._broken(done)
        return [entry["op"] for entry in json.loads(done.stdout)]

    def measure(self, command: str, *options: str) -> Results:
        file = self._folder / f"{command}-{self.name}.json"
        file.unlink(missing_ok=True)
        done = self._run(command, self._request.op, *self._request.options, *options, "--out", str(file))
        if not file.exists():
            raise self._broken(done)
        try:
            found = results.load(file)
        except storage.FileError as error:
            raise Broken(f"tritops {command} gives unusable results {self.name} the change: {error}") from None
        if not found.complete:
            raise self._broken(done, "is incomplete")
        if done.returncode != (0 if found.ok else 1):  # It crashed after its last result.
            raise self._broken(done)
        return found


def _end(process: subprocess.Popen[str]) -> None:
    """Ask first, so that the command stops its own workers."""
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()


def _judge(before: _Side, after: _Side, request: Request, document: Document) -> str | None:
    """Fill the document, and return what is wrong with the change."""
    if request.op not in (known := after.ops()):
        hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(request.op, known, 1))
        raise ValueError(f"the working tree has no op named {request.op!r}{hint}")
    tested = after.measure("test")
    document.paragraphs += summary.setting_of(tested)
    document.tables += summary.verdict_tables(tested.verdicts, "Conformance after")
    if not tested.ok:
        failed = ", ".join(f"{verdict.op} {verdict.status}" for verdict in tested.verdicts if not verdict.ok)
        return f"the op does not give PyTorch's answers ({failed})"
    if not any(verdict.status == PASSED for verdict in tested.verdicts):
        return "no call of the op could be checked on this backend"
    is_new = request.op not in before.ops()
    timed = after.measure("bench", "--everything")
    if is_new:
        document.paragraphs.append("The op is new, so it is timed beside PyTorch alone.")
        document.tables += summary.timing_tables(timed.rows)
        return "a benchmark of the op fails" if not timed.ok else None if timed.rows else "the op was not timed"
    # The two timings come one straight after the other, so that the machine changes least between them.
    old_timed, old_verdicts = before.measure("bench", "--everything"), before.measure("test").verdicts
    comparison = Comparison(
        dataclasses.replace(old_timed, verdicts=old_verdicts), dataclasses.replace(timed, verdicts=tested.verdicts)
    )
    document.tables += summary.verdict_tables(old_verdicts, "Conformance before")[:1]
    compared = comparison.document()
    document.paragraphs.append(compared.paragraphs[0])
    document.tables += [*compared.tables, *summary.timing_tables(timed.rows)]
    return comparison.objection(request.least)


def check(request: Request, step: Callable[[str], None]) -> tuple[Document, bool]:
    """The report, and whether the change passes. The base is unpacked elsewhere, and the checkout is only read."""
    root = Path(_git("rev-parse", "--show-toplevel", problem="check must run inside a git checkout of tritops"))
    if not (root / "src" / "tritops").is_dir():
        raise ValueError(f"{root} is not a checkout of tritops")
    revision = "rev-parse", "--verify", "--end-of-options", f"{request.base}^{{commit}}"
    commit = _git(*revision, problem=f"git knows no commit {request.base!r}")
    document = Document("")
    with tempfile.TemporaryDirectory() as scratch:
        archive, folder = Path(scratch, "base.zip"), request.keep.resolve() if request.keep else Path(scratch)
        _git(
            "-C",
            str(root),
            "archive",
            "-o",
            str(archive),
            commit,
            "src/tritops",
            problem=f"{request.base} has no tritops",
        )
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(scratch)
        sides = ("before", Path(scratch, "src")), ("after", root / "src")
        before, after = (_Side(name, source, folder, request, step) for name, source in sides)
        try:
            objection = _judge(before, after, request, document)
        except Broken as error:
            objection = str(error)
    document.title = f"{request.op}: {'failed' if objection else 'passed'}"
    document.paragraphs.insert(0, f"Cause: {objection}." if objection else "The op gives PyTorch's answers.")
    document.paragraphs.append(f"The base is {commit[:12]}.")
    return document, not objection
