"""`tritops check`: its verdicts on stand-in commands that give set results, and on our own source."""

import json
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.support import BACKEND, finish, start
from tritops.reports import change
from tritops.reports.results import CRASHED, PASSED, UNCHECKED, Results, Row, Verdict

ROOT = Path(__file__).parents[2]


def git(folder, *arguments):
    identity = "-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false"
    return subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, timeout=60
    ).stdout


def commit(folder):
    git(folder, "init"), git(folder, "add", "src"), git(folder, "commit", "-m", "Base")


STAND_IN = """
import json, pathlib, sys
answer, status = json.loads(pathlib.Path(__file__).with_name("answers.json").read_text())[sys.argv[1]]
print(json.dumps(answer), file=open(sys.argv[-1], "w") if "--out" in sys.argv else None)
sys.exit(status)
"""


def ran(*entries, complete=True, status=None):
    rows, verdicts = ([entry for entry in entries if isinstance(entry, kind)] for kind in (Row, Verdict))
    results = Results({}, rows, verdicts, complete)
    return results.content(), status or int(not results.ok)


ADD, ADD_ = Verdict("add", PASSED), Verdict("add_", PASSED)
TIMES = Row("add", 2, 1), Row("add_", 2, 1)
DEFAULT_ANSWERS = {"ops": ([{"op": "add"}], 0), "test": ran(ADD, ADD_), "bench": ran(*TIMES)}
WITHOUT_THE_OP = {"ops": ([], 0)}


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Checks a change of a stand-in command's answers, and gives the report's text and whether it passed."""
    (package := tmp_path / "src/tritops").mkdir(parents=True)
    (package / "__init__.py").touch(), (package / "__main__.py").write_text(STAND_IN)
    monkeypatch.chdir(tmp_path)

    def run(before, after, op="add", base="HEAD"):
        (package / "answers.json").write_text(json.dumps(DEFAULT_ANSWERS | before))
        commit(tmp_path)
        (package / "answers.json").write_text(json.dumps(DEFAULT_ANSWERS | after))
        document, passed = change.check(change.Request(op, base, [], 0.95, 60), lambda _: None)
        return " ".join([document.title, *document.paragraphs, *(table.title for table in document.filled)]), passed

    return run


@pytest.mark.parametrize("before", [{}, {"test": ran(ADD, Verdict("add_", CRASHED))}, WITHOUT_THE_OP])
def test_a_sound_change_passes(judge, before):
    report, passed = judge(before, {})
    assert passed and report.startswith("add: passed")
    assert ("The op is new" in report) == ("Before and after" not in report) == (before is WITHOUT_THE_OP)


@pytest.mark.parametrize(
    "before, after, cause",
    [
        ({}, {"test": ran(ADD, Verdict("add_", CRASHED))}, "does not give PyTorch's answers (add_ crashed)"),
        ({}, {"test": ran(Verdict("add", UNCHECKED))}, "no call of the op could be checked"),
        ({}, {"test": ran(ADD_, Verdict("add", UNCHECKED))}, "now unchecked: add"),
        ({}, {"test": ran(ADD)}, "verdicts that are missing after: add_"),
        ({}, {"test": ran(ADD, ADD_, complete=False)}, "test is incomplete after"),
        ({"bench": ran(*TIMES, complete=False)}, {}, "bench is incomplete before"),
        ({}, {"bench": ran(*TIMES, status=139)}, "bench fails after the change: status 139"),
        ({}, {"bench": ran(TIMES[0])}, "rows that are missing after: add_"),
        ({}, {"bench": ran(TIMES[0], Row("add_", 2, float("nan")))}, "'ours' is nan"),
        ({"bench": ran()}, {}, "no row in common"),
        ({}, {"bench": ran(TIMES[0], Row("add_", 2, 4))}, "is 0.500, which is below 0.95"),
        (WITHOUT_THE_OP, {"bench": ran()}, "was not timed"),
        (WITHOUT_THE_OP, {"bench": ran(Row("add", error="no memory"))}, "a benchmark of the op fails"),
        ({}, {"ops": ([], "SyntaxError: here")}, "ops fails after the change: SyntaxError"),
    ],
)
def test_a_failure_names_its_cause(judge, before, after, cause):
    report, passed = judge(before, after)
    assert not passed and report.startswith("add: failed") and cause in report


@pytest.mark.parametrize(
    "arguments, message",
    [({"base": "absent"}, "git knows no commit 'absent'"), ({"op": "addd"}, r"did you mean add\?")],
)
def test_misuse_is_named(judge, arguments, message):
    with pytest.raises(ValueError, match=message):
        judge({}, {}, **arguments)


# ---- our own source


@pytest.fixture
def check(tmp_path):
    """Runs the command in a repository whose one commit is our source, with one more file of ops."""
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    commit(tmp_path)

    def run(line, source, status):
        (tmp_path / "src/tritops/ops/added.py").write_text(textwrap.dedent(source))
        before = git(tmp_path, "status", "--porcelain", "--ignored", "src")
        output = finish(start("-m", "tritops", "check", *line.split(), cwd=tmp_path, TRITOPS_BACKEND=BACKEND), status)
        assert git(tmp_path, "status", "--porcelain", "--ignored", "src") == before
        return output

    return run


NEW_OP = """
    from __future__ import annotations

    import triton.language as tl

    from tritops.engines.elementwise.formulas import formula
    from tritops.engines.language import Tile
    from tritops.runtime.dtypes import FLOATS


    @formula(dtypes=FLOATS)
    def deg2rad(x: Tile) -> Tile:
        return x * tl.full((), 0.017453292519943295, x.dtype)
"""
SLOWDOWN = """
    from tritops.runtime.planning.builder import Builder

    launch = Builder.launch
    Builder.launch = lambda *arguments, **named: [launch(*arguments, **named) for _ in range(10)]
"""


def test_a_new_op_is_tested_and_timed(check):
    report = check("deg2rad_ --quick", NEW_OP, 0)
    assert r"# deg2rad\_: passed" in report and "The op is new" in report and "Before and after" not in report


def test_a_planted_slowdown_and_a_wrong_result_are_caught(check, tmp_path, pytestconfig):
    if not pytestconfig.getoption("--full"):
        pytest.skip("needs --full")
    check("zero_ --quick --base HEAD --out report.md", SLOWDOWN, 1)
    report = (tmp_path / "report.md").read_text()
    assert "which is below 0.95" in report and "## Before and after" in report and "| slower |" in report
    report = check("deg2rad_ --quick", NEW_OP.replace("0.0174", "0.0184"), 1)
    assert "does not give PyTorch's answers" in report and "## Failures" in report
