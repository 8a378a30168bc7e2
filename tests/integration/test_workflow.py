"""The pull-request workflow, against a stand-in for GitHub's API on the loopback interface."""

import http.server
import json
import re
import runpy
import sys
import threading
from pathlib import Path

import pytest

from tritops import backends
from tritops.runtime.process.storage import read_yaml

GITHUB = Path(__file__).parents[2] / ".github"
HEAD, BASE = "a" * 40, "b" * 40


@pytest.fixture
def workflow(tmp_path, monkeypatch):
    """Runs one step for a comment, and returns the job's outputs and the comments that were posted."""
    answers, posted = {}, []

    class Api(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.end_headers()
            self.wfile.write(json.dumps(answers[self.path.removeprefix("/repos/owner/name/")]).encode())

        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["body"])
            self.do_GET()

    def run(*step, body="/test add:h100", permission="write", pushed="2026-01-01T09:00:00Z", outcome="failure"):
        answers["collaborators/someone/permission"], answers["issues/7/comments"] = {"permission": permission}, {}
        answers["pulls/7"] = {"head": {"sha": HEAD, "repo": {"pushed_at": pushed}}, "base": {"sha": BASE}}
        comment = {"body": body, "user": {"login": "someone"}, "created_at": "2026-01-01T10:00:00Z"}
        (tmp_path / "event").write_text(json.dumps({"comment": comment, "issue": {"number": 7, "pull_request": {}}}))
        (tmp_path / "outputs").touch()
        address = f"http://127.0.0.1:{server.server_port}"
        github = {"API_URL": address, "SERVER_URL": address, "REPOSITORY": "owner/name", "TOKEN": "none", "RUN_ID": 1}
        github |= {"EVENT_PATH": tmp_path / "event", "OUTPUT": tmp_path / "outputs"}
        environment = {f"GITHUB_{name}": value for name, value in github.items()}
        for name, value in (environment | {"HEAD_SHA": HEAD, "OUTCOME": outcome, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(sys, "argv", ["op_check.py", *map(str, step)])
        runpy.run_path(str(GITHUB / "op_check.py"), run_name="__main__")
        return dict(line.split("=") for line in (tmp_path / "outputs").read_text().splitlines()), posted

    with http.server.HTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield run
        server.shutdown()


@pytest.mark.parametrize("body", ["/test add:h100", "/test  ADD:H100 \r\nThanks!\r\nop=other"])
def test_a_writers_comment_starts_a_job(workflow, body):
    job = {"op": "add", "runner": "h100", "backend": "nvidia", "head": HEAD, "base": BASE}
    assert workflow("request", body=body) == (job, [])


@pytest.mark.parametrize("change", [{"permission": "read"}, {"permission": "none"}, {"body": "/testing is hard"}])
def test_other_comments_are_ignored(workflow, change):
    assert workflow("request", **change) == ({}, [])


@pytest.mark.parametrize(
    "change, answer",
    [
        *(
            ({"body": f"/test {text}"}, "Write")
            for text in ("", "add", "$(id):h100", "add:h100; ls", "--out:h100", "*:h100")
        ),
        ({"body": "/test add:ubuntu-latest"}, "The runners are `h100`"),
        ({"pushed": "2026-01-01T10:00:03Z"}, "has changed since the comment"),
    ],
)
def test_a_bad_request_is_answered_and_runs_nothing(workflow, change, answer):
    outputs, [posted] = workflow("request", **change)
    assert not outputs and answer in posted


def test_the_report_is_posted_as_text(workflow, tmp_path):
    (tmp_path / "report.md").write_text("| add | 1.00 |\n@everyone <img src=x> ![a](b) &#64;x\n" + "x" * 100_000)
    _, [posted] = workflow("report", tmp_path / "report.md")
    assert "| add | 1.00 |" in posted and HEAD in posted and len(posted) < 65_536
    assert not re.search(r"@everyone|<img|a\]\(|&#", posted)


def test_a_job_without_a_report_is_a_failure(workflow, tmp_path):
    assert "ended without a report" in workflow("report", tmp_path / "absent")[1][0]


@pytest.mark.parametrize(
    "outcome, report, cause",
    [
        ("success", "", "without a report"),
        ("success", "# add: failed\n", "does not say that the op passed"),
        ("cancelled", "# add: passed\n", "outcome is cancelled"),
    ],
)
def test_a_pass_needs_both_the_job_and_its_report(workflow, tmp_path, outcome, report, cause):
    (file := tmp_path / "report.md").write_text(report)
    with pytest.raises(SystemExit, match=cause):
        workflow("report", file, outcome=outcome)
    file.write_text("# add: passed\n")
    _, [failed, passed] = workflow("report", file, outcome="success")
    assert f"{HEAD} failed: " in failed and cause in failed and f"{HEAD} passed." in passed


def test_only_a_job_that_cannot_write_runs_the_pull_requests_code():
    definition = read_yaml(GITHUB / "workflows/op-check.yml")
    assert definition["permissions"] == {}
    for name, job in definition["jobs"].items():
        checkouts = [step["with"] for step in job["steps"] if "checkout" in step.get("uses", "")]
        assert all(
            ("ref" in checkout) == (name == "check") and not checkout["persist-credentials"] for checkout in checkouts
        )
        assert not any("${{" in step.get("run", "") for step in job["steps"])
        assert "comment" not in json.dumps(job["steps"])
    check = definition["jobs"]["check"]
    assert check["permissions"] == {"contents": "read"} and not re.search("token|secrets", json.dumps(check))


def test_every_runner_has_a_backend():
    assert set(json.loads((GITHUB / "runners.json").read_text()).values()) <= set(backends.available())
